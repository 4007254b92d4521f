"""One connection that outlasts restarts of the server. No error from here holds the URL's password."""

import os
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, TypeAlias, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pyharness.errors import StoreError, UsageError

T = TypeVar("T")
Db: TypeAlias = "psycopg.Connection[tuple[Any, ...]]"
FORMAT = 1
_SETTINGS = """SELECT set_config('default_transaction_isolation', 'read committed', false),
    set_config('idle_in_transaction_session_timeout', %s, false), set_config('jit', 'off', false),
    CASE current_setting('synchronous_commit') WHEN 'off'
        THEN set_config('synchronous_commit', 'on', false) END"""


@dataclass(kw_only=True)
class Server:
    """What the connections of one store share."""

    options: dict[str, Any] = field(repr=False)
    create: bool
    lease: float
    patience: float
    reached: bool = False  # until then, a failure is more likely a mistake than an outage


def connection_options(url: str, lease: float) -> dict[str, Any]:
    # libpq would take the rest of a password with @ or / in it for a host or a database, and show it.
    try:
        given = conninfo_to_dict(url)
        sound = re.fullmatch(r"postgres(ql)?://([^@/]*@)?[^@]*", url)
        if not (sound and re.fullmatch("[0-9,]*", str(given.get("port", "")))):
            raise ValueError
    except (psycopg.Error, ValueError):
        raise UsageError(
            "the store's URL is malformed: write postgresql://user:password@host:port/database, "
            "with any @, /, % or & in a value percent-encoded"
        ) from None
    # Without these, a network that goes silent would hold a call for hours.
    waits = {"connect_timeout": 5, "keepalives_idle": 5, "keepalives_interval": 1}
    waits["tcp_user_timeout"] = int(max(lease, 10) * 1000)
    return {"fallback_application_name": "pyharness", **waits, **given, "client_encoding": "UTF8"}


def one(db: Db, query: str, *values: object) -> tuple[Any, ...]:
    """The first row of a query that has one."""
    return db.execute(query, values, binary=True).fetchall()[0]


class Link:
    """For one thread at a time."""

    def __init__(self, server: Server, prepare: Callable[[Db], None] = lambda db: None) -> None:
        self._server, self._prepare = server, prepare
        self._db: Db | None = None
        self._down_since: float | None = None

    def call(self, work: Callable[[Db], T], *, repeat: bool = True) -> T:
        """Do `work`, and again if the connection is lost. It may have taken effect the first time."""
        while True:
            try:
                value = work(self._db or self._connect())
            except psycopg.Error as error:
                # The detail of a server's error can quote a row.
                reason = error.diag.message_primary or " ".join(str(error).split())
                if isinstance(error, psycopg.DataError):
                    raise UsageError(f"PostgreSQL: {reason}") from None
                if not (self._db.closed if self._db else isinstance(error, psycopg.OperationalError)):
                    raise StoreError(f"PostgreSQL: {reason}") from None
                was_open, self._db = self._db is not None, None
                self._down_since = self._down_since or time.monotonic()
                patient = time.monotonic() - self._down_since < self._server.patience
                if not (repeat and patient and self._server.reached):
                    raise StoreError(f"cannot reach PostgreSQL: {reason}") from None
                time.sleep(0 if was_open else 0.1)
            else:
                self._down_since = None
                return value

    def _connect(self) -> Db:
        db = psycopg.connect(autocommit=True, **self._server.options)
        try:
            if db.info.server_version < 14_00_00 or db.info.parameter_status("server_encoding") != "UTF8":
                raise StoreError("a store needs PostgreSQL 14 or newer, and a database encoded in UTF8")
            db.execute(_SETTINGS, [f"{self._server.lease}s"])
            _check_format(db, self._server.create and not self._server.reached)
            self._prepare(db)
        except BaseException:
            db.close()
            raise
        self._db, self._server.reached = db, True
        return db

    def close(self) -> None:
        if self._db is not None:
            self._db.close()

    def forget(self) -> None:
        """In a forked child: let go of the parent's socket, without a word to the server."""
        if self._db is not None and not self._db.closed:
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), self._db.fileno(), inheritable=False)
            self.close()


class Reader:
    """Answers in the order asked. In the loop's own executor, a read would queue behind slow tools."""

    def __init__(self, server: Server) -> None:
        self.link = Link(server)
        self._thread = ThreadPoolExecutor(1, "pyharness-postgres-read")

    def fetch(self, query: str, values: Any) -> Future[list[tuple[Any, ...]]]:
        return self._thread.submit(
            self.link.call, lambda db: db.execute(query, values, binary=True).fetchall()
        )

    def close(self) -> None:
        try:
            self._thread.submit(self.link.close)
        except RuntimeError:  # Python is exiting, and has ended the thread
            self.link.close()
        self._thread.shutdown(wait=False)


def _check_format(db: Db, create: bool) -> None:
    tables = "SELECT array(SELECT tablename::text FROM pg_tables WHERE schemaname = 'pyharness')"
    if create and not one(db, tables)[0]:
        with db.transaction():
            db.execute("SELECT pg_advisory_xact_lock(1887004769, -1)")  # other workers may be starting too
            if not one(db, tables)[0]:
                # IF NOT EXISTS would need the right to make schemas, even if an administrator has made it.
                if not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'pyharness'").fetchall():
                    db.execute("CREATE SCHEMA pyharness")
                db.execute(files(__package__).joinpath("schema.sql").read_bytes())
    if "format" not in one(db, tables)[0]:
        raise StoreError(f"the database {db.info.dbname} has no pyharness store; check the URL")
    if (found := one(db, "SELECT max(version) FROM pyharness.format")[0]) != FORMAT:
        raise StoreError(
            f"the store has format {found}, and this release reads format {FORMAT}; upgrade pyharness"
        )
