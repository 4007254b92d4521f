"""The thread that makes all of a store's changes, on the connection whose lock says that the owner is alive.

The server ends that connection if it is silent for a lease, so a frozen worker loses its runs to the others.
"""

import contextlib
import json
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from pyharness._core import Journal, Outbox, Signer, segment_lines
from pyharness.errors import Conflict, HarnessError, UsageError
from pyharness.integrations.postgres.link import Db, Link, Server, one

T = TypeVar("T")
NAMED = "run = %(name)s OR alias = %(name)s ORDER BY run = %(name)s DESC LIMIT 1"  # an id before an alias
MAX_STATEMENT = 64 << 20  # bytes of events, where PostgreSQL takes 1 GB


class Writer:
    def __init__(self, server: Server, signer: Signer | None) -> None:
        self.outbox, self.link = Outbox(signer), Link(server, self._announce)
        self.owner = 0  # until the first write
        self.abandoned: list[tuple[str, int]] = []  # runs whose flush failed, with their epochs
        self._lease, self._beat = server.lease, min(1.0, server.lease / 4)
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._failure: HarnessError | None = None
        self._closing = threading.RLock()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="pyharness-postgres", daemon=True)

    def start(self) -> None:
        """Not before the first write: a forked child may be about to run another program."""
        with self._closing:
            self.outbox.check_open()
            if self._thread.ident is None:
                self._thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Run `job` in this thread, after all that has been appended so far is committed."""
        future: Future[T] = Future()
        with self._closing:
            self.start()
            self._jobs.append((future, job))
        self.outbox.hurry()
        return future

    def close(self) -> None:
        with self._closing:
            self.outbox.close()
            self._closed = True
        self.outbox.hurry()
        # The garbage collector can get here in any thread.
        if self._thread.ident not in (None, threading.get_ident()):
            self._thread.join()
            if self._failure is not None:
                raise self._failure

    def _announce(self, db: Db) -> None:
        db.execute("SELECT set_config('idle_session_timeout', %s, false)", [f"{self._lease}s"])
        # Every statement here is answered from an index, and planning one costs more than running it.
        db.execute("SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off")
        db.prepare_threshold = None  # psycopg drops all prepared statements at a rollback, if it has made any
        _checked(db.pgconn.prepare(b"commit", b"SELECT pyharness.commit($1, $2, $3)"))
        if self.owner:
            # This also waits for the connection before to end, and so for any commit of its to be settled.
            db.execute("SELECT pg_advisory_lock(%s)", [self.owner])
        while not self.owner:
            (now,) = one(db, "SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint")
            self.owner = now if one(db, "SELECT pg_try_advisory_lock(%s)", now)[0] else 0

    def _serve(self) -> None:
        beaten, last = time.monotonic(), False
        while not last:
            last, jobs = self._closed, len(self._jobs)
            self._commit(0 if last or jobs else self._beat)
            for _ in range(jobs):
                self._do(*self._jobs.popleft())
            if self.owner and time.monotonic() - beaten >= self._beat:
                beaten = time.monotonic()
                with contextlib.suppress(HarnessError):
                    self.link.call(self._release_abandoned, repeat=False)
        if self.owner:
            # Closing would drop the lock too, but only some time after it has returned.
            with contextlib.suppress(HarnessError):
                self.link.call(lambda db: db.execute("SELECT pg_advisory_unlock_all()"), repeat=False)
        self.link.close()

    def _do(self, future: Future[Any], job: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:  # a panic in Rust is no Exception
                future.set_exception(error)

    def _commit(self, wait: float) -> None:
        batches, failure = self.outbox.take(wait), None
        conflicts: list[str | None] = []
        try:
            while len(conflicts) < len(batches):
                conflicts += self.link.call(partial(self._store, batches[len(conflicts) :]))
        except Exception as error:
            failure = str(error)
            if self._closed and isinstance(error, HarnessError):
                self._failure = error
        abandoned = self.outbox.settle(conflicts, failure)
        if self.owner:
            self.abandoned += abandoned

    def _store(self, batches: list[tuple[bytes, bytes]], db: Db) -> list[str | None]:
        while len(batches) > 1 and sum(len(data) for _, data in batches) > MAX_STATEMENT:
            batches = batches[: len(batches) // 2]
        if self.abandoned:
            self._release_abandoned(db)
        described, events = zip(*batches, strict=True)
        values = [b"%d" % self.owner, b"[%b]" % b",".join(described), b"".join(events)]
        # Straight to libpq: a cursor would double the cost, and wait for the GIL several times.
        result = _checked(db.pgconn.exec_prepared(b"commit", values, [0, 0, 1]))
        conflicts: list[str | None] = json.loads(result.get_value(0, 0) or b"")
        return conflicts

    def _release_abandoned(self, db: Db) -> None:
        query = """UPDATE pyharness.runs SET owner = NULL, executing = false
            WHERE run = %s AND epoch >= %s AND owner = %s"""
        while self.abandoned:
            db.execute(query, [*self.abandoned[-1], self.owner])
            self.abandoned.pop()
        db.execute("SELECT")  # the sign of life

    def claim(self, name: str, foreground: bool, steal: bool) -> Journal:
        def find(db: Db) -> list[tuple[Any, ...]]:
            if self.abandoned:
                self._release_abandoned(db)
            return db.execute(
                f"SELECT run, epoch FROM pyharness.runs WHERE {NAMED}", {"name": name}
            ).fetchall()

        if not (found := self.link.call(find)):
            raise UsageError(f"this store has no run {name!r}")
        [(run, seen)] = found
        query = "SELECT conflict, pyharness.archived(r), (r).epoch FROM pyharness.claim(%s, %s, %s, %s, %s)"
        try:
            conflict, row, epoch = self.link.call(
                lambda db: one(db, query, self.owner, run, seen, foreground, steal)
            )
            if not conflict:
                return self.outbox.adopt(row, self.link.call(lambda db: lines_of(db, run)), epoch, foreground)
        except BaseException:
            self.abandoned.append((run, seen + 1))
            with contextlib.suppress(HarnessError):
                self.link.call(self._release_abandoned, repeat=False)
            raise
        raise Conflict(conflict)


def _checked(result: PGresult) -> PGresult:
    if result.status == ExecStatus.FATAL_ERROR:
        raise error_from_result(result)
    return result


def lines_of(db: Db, run: str) -> bytes:
    """A run's events with the seals between them."""
    query = "SELECT data, seal FROM pyharness.segments WHERE run = %s ORDER BY cursor"
    return b"".join(segment_lines(run, *segment) for segment in db.execute(query, [run], binary=True))
