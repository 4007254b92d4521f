"""The front door: starts, resumes and inspects runs on one store."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack

from pyharness._core import LoopDetector, RunInfo, encode_history, read_run
from pyharness.blocking import Bridge, refuse
from pyharness.errors import HarnessError, Unstorable, UsageError
from pyharness.journal import Key, Store, open_store
from pyharness.kernel import notes, snapshot
from pyharness.kernel.breakers import Breaker
from pyharness.kernel.codec import Mask, masked
from pyharness.kernel.context import accept
from pyharness.kernel.events import EventQueue
from pyharness.kernel.execution import Execution, log
from pyharness.kernel.host import Host, Settings
from pyharness.kernel.lifecycle import Driver
from pyharness.kernel.limits import DEFAULT_BUDGET, Budget
from pyharness.kernel.opening import Request
from pyharness.kernel.result import Pending, Result, pending_in
from pyharness.kernel.run import Run
from pyharness.kernel.sessions import EXECUTING, OnBusy, session_name
from pyharness.kernel.snapshot import Snapshot
from pyharness.kernel.tool import Runnable, as_runnable
from pyharness.model import Endpoint

if TYPE_CHECKING:
    from pyharness.observe.pump import Observer

T = TypeVar("T")
Target = Runnable | Callable[..., Any]
UNFINISHED = (*EXECUTING, "waiting_input", "paused", "failed")
MAX_ID = 1024
_CLOSED = "the harness is closed: make a new one"


class RunOptions(TypedDict, total=False):
    run_id: str | None
    session: str | None
    user: str | None
    on_busy: OnBusy
    history: Sequence[Mapping[str, Any]] | None
    deps: Any
    budget: Budget | None


class Harness:
    """Use it as `async with`, or as `with` for the blocking calls. It serves one event loop at a time."""

    def __init__(
        self,
        store: str | os.PathLike[str] | Store,
        *,
        key: Key | None = None,
        app: str | None = None,
        breaker: Breaker | None = None,
        loops: LoopDetector | None = None,
        mask: Mask | None = None,
        session_ttl: float | None = None,
        watch_errors: Callable[[HarnessError], object] | None = None,
        observers: "Sequence[Observer]" = (),
    ) -> None:
        if session_ttl is not None and not (isinstance(session_ttl, int | float) and session_ttl > 0):
            raise UsageError(f"session_ttl={session_ttl!r} is not a number of seconds above 0")
        self._owns_store = isinstance(store, str | os.PathLike)
        if isinstance(store, str | os.PathLike):
            store = open_store(store, key=key)
        elif not hasattr(store, "begin"):
            raise UsageError(f'Harness takes a path, ":memory:" or a store, not a {type(store).__name__}')
        elif key is not None:
            raise UsageError("with a store of your own, give key= to that store")
        self.store: Store = store
        self._pump = None
        if observers:
            from pyharness.observe.pump import Pump

            self._pump = Pump(store, observers)
        self._settings = Settings(
            app=app,
            breaker=breaker or Breaker(),
            loops=loops or LoopDetector(),
            mask=mask,
            session_ttl=session_ttl,
            watch_errors=watch_errors,
            trace_context=self._pump.trace_context if self._pump else None,
        )
        self._closed = False
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._bound: Host | None = None
        self._live: dict[str, Run] = {}
        self._bridge = Bridge()

    def _leave_parent(self) -> None:
        """After a fork, the runs, the loop and the connections are the parent's."""
        if self._pid != os.getpid():
            self._reset()

    @property
    def _host(self) -> Host:
        host, loop = self._bound, asyncio._get_running_loop()
        if host is not None and host.loop is loop and not self._closed:
            return host
        if self._closed:
            raise UsageError(_CLOSED)
        if loop is None:
            raise UsageError(
                "there is no event loop here: call this in async code, or use harness.run_sync()"
            )
        self._leave_parent()
        if self._bound is not None and not self._bound.loop.is_closed():
            raise UsageError(
                "the harness serves another event loop: use run_sync(), or a harness for each loop"
            )
        self._bound = Host(self.store, self._settings)
        if self._pump is not None:
            self._pump.start(self._bound.circuits.open)
        return self._bound

    def start(
        self, runnable: Target, input: Any = None, *, speculative: bool = False, **options: Unpack[RunOptions]
    ) -> Run:
        """Begin a run, and return at once."""
        return self._start(runnable, input, speculative, EventQueue(), **options)

    async def run(self, runnable: Target, input: Any = None, **options: Unpack[RunOptions]) -> Result:
        """Run to the end, or until a decision is needed."""
        return await self._start(runnable, input, False, None, **options)

    def run_sync(self, runnable: Target, input: Any = None, **options: Unpack[RunOptions]) -> Result:
        """`run`, for scripts and threaded servers."""
        return self.wait(self.run(runnable, input, **options))

    def start_resume(
        self, runnable: Target, run_id: str, *, deps: Any = None, budget: Budget | None = None
    ) -> Run:
        """`resume`, with the run's events to iterate over."""
        live = self._live.get(run_id)
        if live is not None and live._run.ending is None and not live._run.pausing:
            return live
        run = Execution(
            self._host, run_id, _checked(budget) if budget else DEFAULT_BUDGET, deps, EventQueue()
        )
        return self._launch(Driver(run, Request(as_runnable(runnable), run_id)))

    async def resume(
        self, runnable: Target, run_id: str, *, deps: Any = None, budget: Budget | None = None
    ) -> Result:
        """Go on after a crash, a pause, a failure or a decision. What has finished does not run again."""
        return await self.start_resume(runnable, run_id, deps=deps, budget=budget)

    async def fork(
        self,
        runnable: Target,
        run_id: str,
        step: str,
        *,
        state: Mapping[str, Any] | None = None,
        writes: bool = False,
        deps: Any = None,
        budget: Budget | None = None,
    ) -> Result:
        """Run again from a step of a recorded run, as a new run. `state` changes fields of a graph's."""
        from pyharness.audit.forks import record_fork

        fork = await record_fork(self._host, as_runnable(runnable), run_id, step, state, writes)
        return await self.resume(runnable, fork, deps=deps, budget=budget)

    async def decide(
        self,
        run_id: str,
        pending_id: str,
        decision: notes.Decision,
        *,
        by: str,
        reason: str | None = None,
        result: Any = None,
    ) -> None:
        """Approve or reject a call, or say whether a write happened, with this `result`. The first stands."""
        await notes.decide(
            self._host, run_id, self._execution(run_id), pending_id, decision, by, reason, result
        )

    async def heard(self, run_id: str, text: str) -> None:
        """Report what the user really heard of a run's text."""
        live = self._live.get(run_id)
        await (live.heard(text) if live else notes.heard(self._host, run_id, text, None))

    async def terminate(self, run_id: str, reason: str = "the run was terminated") -> None:
        """End a run for good, wherever it is executing or waiting."""
        if (live := self._live.get(run_id)) is not None:
            live.cancel(reason)
            await asyncio.wait([live._task])
        await notes.terminate(self._host, run_id, reason)

    async def erase(
        self,
        run_id: str | None = None,
        *,
        session: str | None = None,
        user: str | None = None,
        older_than: timedelta | None = None,
    ) -> int:
        """Erase a run that has no session, a session, or all past an age. Returns how many runs went."""
        host, name = self._host, self._session(session, user)
        erased = await self.store.erase(run=run_id, session=name, older_than=older_than)
        for cached in list(host.sessions.values()):
            if erased and name in (None, cached.name) and not cached.users:
                cached.forget()
        return erased

    async def unfinished(self) -> list[RunInfo]:
        """The runs that can be resumed: crashed, paused, failed or waiting. Newest first."""
        return [info for info in await self.store.runs(statuses=UNFINISHED) if not (info.live or info.erased)]

    async def pending(self, run_id: str | None = None) -> list[Pending]:
        """What awaits a decision in one run, or in all."""
        host, found = self._host, []
        if run_id is not None and (run := self._execution(run_id)) is not None:
            return pending_in(read_run(run.journal.data(), True), run_id)
        for info in await self.store.pending() if run_id is None else [await host.find(run_id)]:
            found += pending_in(read_run(await host.read(info.id), info.live), info.alias or info.id)
        return found

    async def snapshot(
        self, run_id: str | None = None, *, session: str | None = None, user: str | None = None
    ) -> Snapshot:
        """Where a run, or a session, stands."""
        host = self._host
        if (name := self._session(session, user)) is not None:
            await asyncio.gather(*map(self.store.flush, list(host.journals.values())), return_exceptions=True)
            infos = (await self.store.session(name, 0))[2]
            runs = [snapshot.of_run(i.alias or i.id, await host.read(i.id), i.live) for i in infos]
            return snapshot.of_session(runs)
        if run_id is None:
            raise UsageError("give the id of a run, or session=")
        if (run := self._execution(run_id)) is not None:
            return snapshot.of_run(run_id, run.journal.data(), True)
        info = await host.find(run_id)
        return snapshot.of_run(run_id, await host.read(info.id), info.live)

    def open_breakers(self) -> list[str]:
        """The tools and endpoints whose circuit breaker is open."""
        return self._bound.circuits.open() if self._bound else []

    def warm(self, endpoint: Endpoint) -> None:
        """Open a connection ahead of the first turn."""
        self._host.client.warm(endpoint)

    def wait(self, awaitable: Awaitable[T]) -> T:
        """Block until one of this harness's calls is done, as in `harness.wait(harness.resume(...))`."""
        self._leave_parent()
        if self._closed:
            refuse(awaitable, _CLOSED)
        return self._bridge.wait(awaitable, self._bound.loop if self._bound else None)

    async def aclose(self, *, timeout: float = 10.0) -> None:
        """Pause the live runs, wait up to `timeout` seconds for started writes and as long for observers."""
        if self._closed:
            return
        host = self._host
        self._closed = host.closing = True
        try:
            for run in self._live.values():
                run._run.stop("paused")
            for chore in host.chores:
                chore.cancel()
            if host.tasks and (late := (await asyncio.wait(host.tasks, timeout=timeout))[1]):
                log.warning("closed with %d writes in flight: their outcomes are unknown", len(late))
                for task in late:
                    task.cancel()
                await asyncio.wait(late, timeout=1)
        finally:
            host.threads.shutdown(wait=False, cancel_futures=True)
            await host.client.aclose()
            try:
                if self._owns_store:
                    await self.store.close()
            finally:
                if self._pump is not None:
                    await asyncio.to_thread(self._pump.close, timeout)

    def close(self, *, timeout: float = 10.0) -> None:
        """`aclose`, for blocking code."""
        self._leave_parent()
        try:
            if not self._closed:
                self.wait(self.aclose(timeout=timeout))
        finally:
            self._bridge.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _start(
        self,
        target: Target,
        input: Any,
        speculative: bool,
        events: EventQueue | None,
        *,
        run_id: str | None = None,
        session: str | None = None,
        user: str | None = None,
        on_busy: OnBusy = "queue",
        history: Sequence[Mapping[str, Any]] | None = None,
        deps: Any = None,
        budget: Budget | None = None,
    ) -> Run:
        host, runnable = self._host, as_runnable(target)
        if on_busy not in ("queue", "interrupt", "reject"):
            raise UsageError(f'on_busy={on_busy!r} is not "queue", "interrupt" or "reject"')
        if run_id is not None and not (isinstance(run_id, str) and 0 < len(run_id) <= MAX_ID):
            raise UsageError(f"run_id= must be text of 1 to {MAX_ID} characters")
        if session is not None and history is not None:
            raise UsageError("give session= or history=, not both: a session keeps its own history")
        session = self._session(session, user)
        run = Execution(host, run_id or "", _checked(budget) if budget else DEFAULT_BUDGET, deps, events)
        try:
            run.input, stored = accept(runnable, input, run)
        except Unstorable as error:
            raise UsageError(f"{runnable.step.name} cannot take this input: {error}") from error
        if history:
            run.history = encode_history(history)
            if run.mask is not None:
                run.history = [masked(message, run.mask) for message in run.history]
        request = Request(runnable, run_id, stored, session, on_busy)
        if run_id is None:
            run.use(self.store.begin(None, session))
            run.id = run.journal.id
        elif (live := self._live.get(run_id)) is not None:
            live._driver.check_repeat(request, run)
            return live
        return self._launch(Driver(run, request, speculative=speculative))

    def _session(self, session: str | None, user: str | None) -> str | None:
        if session is None and user is not None:
            raise UsageError("user= scopes a session: give session= too")
        return None if session is None else session_name(session, user, self._settings.app)

    def _launch(self, driver: Driver) -> Run:
        run = self._live[driver.run.id] = Run(driver)

        def forget(task: "asyncio.Task[Result]") -> None:
            if self._live.get(run.run_id) is run:
                del self._live[run.run_id]

        run._task.add_done_callback(forget)
        return run

    def _execution(self, run_id: str) -> Execution | None:
        live = self._live.get(run_id)
        return live._run if live is not None and live._run.opened else None


def _checked(budget: object) -> Budget:
    if not isinstance(budget, Budget):
        raise UsageError(f"budget= takes a Budget, as in Budget(max_steps=20), not a {type(budget).__name__}")
    return budget
