"""The `Store` protocol on PostgreSQL. All that touches the network happens in a thread, opening included."""

import asyncio
import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from pyharness._core import Journal, RunInfo, Tap, check_indexed, run_info
from pyharness.errors import UsageError
from pyharness.integrations.postgres import custody
from pyharness.integrations.postgres.link import Db, Link, Reader, Server, connection_options
from pyharness.integrations.postgres.writer import NAMED, Writer
from pyharness.journal import erasure, flush
from pyharness.journal.keys import Key, signer_for
from pyharness.journal.store import feed

T = TypeVar("T")
_INFO = "pyharness.archived(r), pyharness.alive(owner)"
_SESSION = f"""SELECT first, latest, {_INFO} FROM (SELECT
        (SELECT run FROM pyharness.runs WHERE session = %(name)s AND position IS NOT NULL
         ORDER BY position LIMIT 1) AS first,
        (SELECT coalesce(max(version), 0) FROM pyharness.runs
         WHERE session = %(name)s AND position IS NOT NULL) AS latest
    ) AS s LEFT JOIN pyharness.runs AS r
        ON session = %(name)s AND position IS NOT NULL AND version > %(since)s
    ORDER BY position"""
_SEGMENTS = f"""SELECT cursor, run, data FROM (
        SELECT *, sum(length(data)) OVER (ORDER BY cursor) - length(data) AS before
        FROM (SELECT * FROM pyharness.segments WHERE cursor > %s AND cursor <= %s
              ORDER BY cursor LIMIT %s) AS s
    ) AS s WHERE before < {custody.PAGE} ORDER BY cursor"""
_INSERTING = """SELECT virtualtransaction FROM pg_locks
    WHERE relation = 'pyharness.segments'::regclass AND mode = 'RowExclusiveLock'
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""


class PostgresStore:
    """A `Store` in the schema `pyharness` of a database.

    A worker that is silent for `lease` seconds counts as dead. A call waits up to `patience` seconds for
    a server that has gone away.
    """

    remote = True

    def __init__(
        self,
        url: str,
        *,
        key: Key | None = None,
        create: bool = True,
        lease: float = 10.0,
        patience: float = 30.0,
    ) -> None:
        if not (0.1 <= lease <= 86400 and 0 <= patience < math.inf):
            raise UsageError("lease= takes from 0.1 to 86,400 seconds, and patience= any number from 0")
        self._server = Server(
            options=connection_options(url, lease), create=create, lease=lease, patience=patience
        )
        self._signer = None if key is None else signer_for(key)
        self._start()
        _watch_forks()
        _stores.add(self)

    def _start(self) -> None:
        self._writer = Writer(self._server, self._signer)
        # A turn waits for look-ups, so those have a connection where nothing long gets ahead of them.
        self._lookups, self._bulk = Reader(self._server), Reader(self._server)
        self._finalizer = weakref.finalize(self, _close, self._writer, self._lookups, self._bulk)

    async def _write(self, work: Callable[[Db], T]) -> T:
        return await asyncio.wrap_future(self._writer.submit(functools.partial(self._writer.link.call, work)))

    async def _rows(self, query: str, values: Any, reader: Reader | None = None) -> list[tuple[Any, ...]]:
        self._writer.outbox.check_open()
        return await asyncio.wrap_future((reader or self._bulk).fetch(query, values))

    async def _infos(self, clause: str, reader: Reader | None = None, **values: object) -> list[RunInfo]:
        rows = await self._rows(f"SELECT {_INFO} FROM pyharness.runs AS r WHERE {clause}", values, reader)
        return [run_info(*row) for row in rows]

    def begin(self, alias: str | None, session: str | None) -> Journal:
        if "\0" in f"{alias}{session}":  # it would fail the commit of every run beside it
            raise UsageError("PostgreSQL cannot keep a run id or a session name with a NUL character in it")
        self._writer.start()
        return self._writer.outbox.begin(alias, session)

    async def claim(self, run: str, *, foreground: bool = False, steal: bool = False) -> Journal:
        writer = self._writer
        return await asyncio.wrap_future(writer.submit(lambda: writer.claim(run, foreground, steal)))

    async def flush(self, journal: Journal, *, release: bool = False) -> None:
        await flush.flush(journal, release)

    async def find(self, run_id: str) -> RunInfo | None:
        return next(iter(await self._infos(NAMED, self._lookups, name=run_id)), None)

    async def read(self, runs: Sequence[str]) -> list[bytes]:
        query = """SELECT (SELECT string_agg(data, '' ORDER BY cursor) FROM pyharness.segments WHERE run = id)
            FROM unnest(%s::text[]) WITH ORDINALITY AS wanted (id, place) ORDER BY place"""
        return [data or b"" for (data,) in await self._rows(query, [list(runs)])]

    async def runs(
        self, *, statuses: Sequence[str] = (), session: str | None = None, limit: int | None = None
    ) -> list[RunInfo]:
        where = "true" if session is None else "session = %(session)s"
        if statuses:
            where += " AND status = ANY(%(statuses)s)"
            where += "" if "completed" in statuses else " AND status <> 'completed'"  # which has an index
        clause = f"{where} ORDER BY run DESC LIMIT %(limit)s"
        return await self._infos(clause, session=session, statuses=list(statuses), limit=limit)

    async def pending(self) -> list[RunInfo]:
        return await self._infos("pending ORDER BY run")

    async def session(self, name: str, since: int) -> tuple[str | None, int, list[RunInfo]]:
        rows = await self._rows(_SESSION, {"name": name, "since": since}, self._lookups)
        return rows[0][0], rows[0][1], [run_info(row, live) for _, _, row, live in rows if row]

    async def reserve(
        self, key: str, run: str, step: str, replacing: tuple[str, str] | None
    ) -> tuple[str, str]:
        check_indexed("business key", key)
        return await self._write(lambda db: custody.reserve(db, key, (run, step), replacing))

    async def segments(self, after: int, *, limit: int = 256) -> list[tuple[int, str, bytes]]:
        page = await self._rows(_SEGMENTS, [after, 2**63 - 1, limit])
        if page and page[-1][0] - after > len(page):
            # A cursor is missing. Whoever drew it has rolled back or is inserting now, so outwait those.
            inserting = set(await self._rows(_INSERTING, None))
            while inserting:
                await asyncio.sleep(0.005)
                inserting &= set(await self._rows(_INSERTING, None))
            page = await self._rows(_SEGMENTS, [after, page[-1][0], limit])
        return page

    def tap(self, max_bytes: int) -> Tap:
        return self._writer.outbox.tap(max_bytes)

    async def dump(
        self, sink: Callable[[bytes], None], *, session: str | None = None, run: str | None = None
    ) -> None:
        def work(give: Callable[[bytes], None]) -> None:
            link = Link(self._server)  # of its own, so that short reads do not wait for it
            try:
                link.call(lambda db: custody.dump(db, (session, run), give), repeat=False)
            finally:
                link.close()

        self._writer.outbox.check_open()
        await feed(work, sink)

    async def load(self, runs: Sequence[bytes]) -> int:
        return await self._write(lambda db: custody.load(db, runs))

    async def erase(
        self, *, session: str | None = None, run: str | None = None, older_than: timedelta | None = None
    ) -> int:
        writer = self._writer
        subjects, before_us = await erasure.choose(self, session, run, older_than)
        if before_us is not None:
            subjects = await self._rows(custody.EXPIRED, {"before": before_us})

        async def erase(subject: erasure.Subject) -> int:
            return await self._write(
                lambda db: custody.erase(db, writer.outbox, writer.owner, subject, before_us)
            )

        return sum([await erase(subject) for subject in subjects])

    async def close(self) -> None:
        await asyncio.to_thread(self._finalizer)


def _close(writer: Writer, *readers: Reader) -> None:
    for reader in readers:
        reader.close()
    writer.close()


_stores: weakref.WeakSet[PostgresStore] = weakref.WeakSet()


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    """The child becomes an owner of its own. The parent keeps its runs, and its lock dies with it."""
    flush.forget_loops()
    for store in list(_stores):
        if store._finalizer.detach():
            store._writer.outbox.close()
            for link in (store._writer.link, store._lookups.link, store._bulk.link):
                link.forget()
            store._start()
