"""The embedded store. Rust owns the database; this decides which thread calls it, and carries it over a fork.

Every call into SQLite holds one of the store's locks. A fork takes them all, so it never splits one.
"""

import asyncio
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import TypeVar

from pyharness._core import Journal, RunInfo, Sqlite, Tap
from pyharness.errors import StoreError, UsageError
from pyharness.journal import erasure, flush
from pyharness.journal.keys import Key, signer_for
from pyharness.journal.store import feed

T = TypeVar("T")


class SqliteStore:
    """A `Store` in one file, or in memory if `path` is ":memory:"."""

    remote = False

    def __init__(self, path: str | os.PathLike[str], *, key: Key | None = None, create: bool = True) -> None:
        memory = os.fspath(path) == ":memory:"
        signer = None if key is None else signer_for(key)
        self._inline = memory and key is None  # nothing to wait for, so no thread is worth its hop
        self._may_begin = key is not None
        self._reading = threading.RLock()
        self._writing = self._reading if memory else threading.RLock()  # memory has one connection
        self._dumping = self._reading if memory else threading.RLock()
        self._locks = (self._dumping, self._writing, self._reading)
        with _opening:
            _watch_forks()
            self._attach(Sqlite(None if memory else path, create, signer))
            _stores.add(self)

    def _attach(self, db: Sqlite) -> None:
        self._db = db
        # Not the loop's own executor, where a claim would queue behind slow tools.
        self._worker = ThreadPoolExecutor(1, "pyharness-claims")
        self._finalizer = weakref.finalize(self, db.close)

    async def _write(self, work: Callable[..., T], *arguments: object) -> T:
        def locked() -> T:
            with self._writing:
                return work(self._db, *arguments)

        if self._inline or not self._finalizer.alive:
            return locked()
        return await asyncio.get_running_loop().run_in_executor(self._worker, locked)

    def begin(self, alias: str | None, session: str | None) -> Journal:
        if not self._may_begin:
            with self._reading:
                if self._db.is_signed():  # one unsigned run would fail `verify --key` for good
                    raise UsageError("this store is signed, so give a key to sign what is added to it")
            self._may_begin = True
        return self._db.begin(alias, session)

    async def claim(self, run: str, *, foreground: bool = False, steal: bool = False) -> Journal:
        return await self._write(Sqlite.claim, run, foreground, steal)

    async def flush(self, journal: Journal, *, release: bool = False) -> None:
        if not self._inline:
            await flush.flush(journal, release)
        elif journal.request_flush(release):
            with self._writing:
                self._db.commit()
            journal.check()

    async def find(self, run_id: str) -> RunInfo | None:
        with self._reading:
            return self._db.find(run_id)

    async def read(self, runs: Sequence[str]) -> list[bytes]:
        with self._reading:
            return self._db.read(runs)

    async def runs(
        self, *, statuses: Sequence[str] = (), session: str | None = None, limit: int | None = None
    ) -> list[RunInfo]:
        with self._reading:
            return self._db.runs(statuses, session, limit)

    async def pending(self) -> list[RunInfo]:
        with self._reading:
            return self._db.pending()

    async def session(self, name: str, since: int) -> tuple[str | None, int, list[RunInfo]]:
        with self._reading:
            return self._db.session(name, since)

    async def reserve(
        self, key: str, run: str, step: str, replacing: tuple[str, str] | None
    ) -> tuple[str, str]:
        return await self._write(Sqlite.reserve, key, (run, step), replacing)

    async def segments(self, after: int, *, limit: int = 256) -> list[tuple[int, str, bytes]]:
        with self._reading:
            return self._db.segments(after, limit)

    def tap(self, max_bytes: int) -> Tap:
        return self._db.tap(max_bytes)

    async def dump(
        self, sink: Callable[[bytes], None], *, session: str | None = None, run: str | None = None
    ) -> None:
        def locked(give: Callable[[bytes], None]) -> None:
            with self._dumping:
                self._db.dump((session, run), give)

        await feed(locked, sink)

    async def load(self, runs: Sequence[bytes]) -> int:
        return await self._write(Sqlite.load, runs)

    async def erase(
        self, *, session: str | None = None, run: str | None = None, older_than: timedelta | None = None
    ) -> int:
        subjects, before_us = await erasure.choose(self, session, run, older_than)
        if before_us is not None:
            subjects = await self._write(Sqlite.expired, before_us)
        erased = 0
        try:
            for start in range(0, len(subjects), erasure.AT_ONCE):
                erased += await self._write(
                    Sqlite.erase, subjects[start : start + erasure.AT_ONCE], before_us
                )
        finally:
            await self._sweep()
        return erased

    async def _sweep(self) -> None:
        for _ in range(600):
            if await self._write(Sqlite.sweep):
                return
            await asyncio.sleep(0.1)
        raise StoreError("a long read keeps erased bytes in the store's log; erase again when it has ended")

    async def close(self) -> None:
        await self._write(lambda _: self._finalizer())
        self._worker.shutdown(wait=False)


_opening = threading.RLock()
_stores: weakref.WeakSet[SqliteStore] = weakref.WeakSet()
_suspended: list[SqliteStore] = []


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=functools.partial(_after_fork, child=False),
        after_in_child=functools.partial(_after_fork, child=True),
    )


def _before_fork() -> None:
    _opening.acquire()
    for store in list(_stores):
        for lock in store._locks:
            lock.acquire()
        _suspended.append(store)
        store._db.suspend()


def _after_fork(*, child: bool) -> None:
    if child:
        flush.forget_loops()
    while _suspended:
        store = _suspended.pop()
        if not child:
            store._db.resume()
        elif store._finalizer.detach():
            store._attach(store._db.forked())
        for lock in store._locks:
            lock.release()
    _opening.release()
