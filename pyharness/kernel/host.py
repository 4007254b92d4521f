"""What the runs of one harness share, and which runs it owns."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from pyharness._core import Journal, LoopDetector, RunInfo
from pyharness.errors import Conflict, HarnessError, UsageError
from pyharness.journal import Store
from pyharness.kernel.breakers import Breaker, Circuits
from pyharness.kernel.codec import Mask
from pyharness.kernel.sessions import EXECUTING, Sessions
from pyharness.model import Client

if TYPE_CHECKING:
    from pyharness.kernel.execution import Execution

T = TypeVar("T")
MAX_THREADS = 256
CLAIM_SECONDS = 2.0  # spent waiting for an owner who is only adding a note


@dataclass(frozen=True, kw_only=True)
class Settings:
    app: str | None
    breaker: Breaker
    loops: LoopDetector
    mask: Mask | None
    session_ttl: float | None
    watch_errors: Callable[[HarnessError], object] | None
    trace_context: Callable[[], dict[str, str]] | None = None


async def find_run(store: Store, run_id: str) -> RunInfo:
    if not isinstance(run_id, str):
        raise UsageError(f"give a run's id, as in result.run_id, not a {type(run_id).__name__}")
    info = await store.find(run_id)
    if info is None:
        raise UsageError(f"there is no run {run_id!r} in this store: `pyharness runs` lists them")
    return info


class Host:
    """Lives on one event loop."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.store, self.settings = store, settings
        self.loop = asyncio.get_running_loop()
        self.client = Client()
        self.circuits = Circuits()
        self.threads = ThreadPoolExecutor(MAX_THREADS, "pyharness-step")
        self.tasks: set[asyncio.Future[Any]] = set()
        self.chores: set[asyncio.Task[Any]] = set()  # those of them that closing cancels
        self.writes: dict[str, dict[asyncio.Task[Any], str]] = {}  # in flight: by run, with their paths
        self.executing: dict[str, Execution] = {}  # by generated id
        self.journals: dict[str, Journal] = {}
        self._holders: dict[str, int] = {}
        self.sessions = Sessions(store, self.journals)
        self.closing = False

    def spawn(self, work: Coroutine[Any, Any, T], *, chore: bool = False) -> "asyncio.Task[T]":
        """A task that closing the harness waits for or, if it is a chore, cancels."""
        task = self.loop.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        if chore:
            self.chores.add(task)
            task.add_done_callback(self.chores.discard)
        return task

    async def find(self, run_id: str) -> RunInfo:
        return await find_run(self.store, run_id)

    async def read(self, run: str) -> bytes:
        """A run's events, with those that this process has yet to flush."""
        journal = self.journals.get(run)
        return journal.data() if journal else (await self.store.read([run]))[0]

    def hold(self, journal: Journal) -> Journal:
        """Keep a run owned. Its execution, each write in flight and each note hold it once."""
        self.journals[journal.id] = journal
        self._holders[journal.id] = self._holders.get(journal.id, 0) + 1
        return journal

    async def release(self, journal: Journal, *, flush: bool = True) -> None:
        holders = self._holders[journal.id] = self._holders[journal.id] - 1
        if holders == 0:
            del self._holders[journal.id], self.journals[journal.id]
        if flush or holders == 0:
            await self.store.flush(journal, release=holders == 0)

    async def acquire(self, run: str, *, foreground: bool = False, steal: bool = False) -> Journal:
        deadline = monotonic() + CLAIM_SECONDS
        while run not in self.journals:
            try:
                return self.hold(await self.store.claim(run, foreground=foreground, steal=steal))
            except Conflict:
                info = await self.find(run)
                executed = foreground and info.live and info.status in EXECUTING
                if run not in self.journals and (executed or monotonic() > deadline):
                    raise
                await asyncio.sleep(0.005)
        return self.hold(self.journals[run])

    @asynccontextmanager
    async def amending(self, run: str, session: str | None, *, steal: bool = False) -> AsyncIterator[Journal]:
        """A run's journal, to add to outside its execution. What is added is stored on the way out."""
        cached = None if session is None else self.sessions.take(session)
        stored = self.loop.create_future()
        self.tasks.add(stored)  # so that closing waits for it
        try:
            async with cached.noting() if cached else nullcontext():
                journal = await self.acquire(run, steal=steal)
                try:
                    yield journal
                    if cached is not None:
                        cached.update(journal)
                finally:
                    await self.release(journal)
        finally:
            self.tasks.discard(stored)
            stored.cancel()
            if cached is not None:
                self.sessions.give_back(cached)
