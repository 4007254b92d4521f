"""The caller's handle on a run: await it, iterate over it, and steer it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any

from pyharness.errors import Cancelled, UsageError
from pyharness.kernel import notes
from pyharness.kernel.events import RunEvent
from pyharness.kernel.lifecycle import Driver
from pyharness.kernel.result import Result, Status


class Run:
    """Cancelling the last task that awaits a run, or iterates over it, cancels the run."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._run = driver, driver.run
        self.run_id = driver.run.id
        self._task = driver.run.host.spawn(driver.drive())
        self._waiters = 0

    def __repr__(self) -> str:
        return f"Run(run_id={self.run_id!r}, status={self.status.value!r})"

    @property
    def status(self) -> Status:
        if self._task.done() and not self._task.cancelled():
            return Status.FAILED if self._task.exception() else self._task.result().status
        return Status(self._run.journal.status if self._run.opened else "initializing")

    def cancel(self, reason: str = "the run was cancelled") -> None:
        """End the run now, from any thread. A write that has started still finishes, and is recorded."""
        self._on_loop(lambda: self._run.halt(Cancelled(reason)))

    def commit(self) -> None:
        """Let a speculative run write and join its session."""
        self._on_loop(self._driver.commit)

    def pause(self) -> None:
        """Start no further step. The run returns as paused, and `harness.resume` continues it."""
        self._run.pausing = True

    async def heard(self, text: str) -> None:
        """Report what the user really heard of this run's text. The last report stands."""
        while not (self._run.opened or self._task.done()):
            await asyncio.wait([self._task], timeout=0.01)
        await notes.heard(self._run.host, self.run_id, text, self._run)

    def __await__(self) -> Generator[Any, None, Result]:
        return self._wait().__await__()

    async def _wait(self) -> Result:
        run = self._run
        if not (run.opened or run.ending):
            run.awaiter = asyncio.current_task(run.host.loop)
            if run.session is not None:
                run.session.wake(run)
        self._waiters += 1
        try:
            return await asyncio.shield(self._task)
        except asyncio.CancelledError:
            if self._waiters == 1:
                self.cancel("the task that awaited the run was cancelled")
            raise
        finally:
            self._waiters -= 1

    async def __aiter__(self) -> AsyncIterator[RunEvent]:
        queue, loop = self._run.events, self._run.host.loop
        if queue is None:
            raise UsageError("only a run that harness.start() began has events to read")
        entries, reader = queue.entries, asyncio.current_task()
        try:
            while entries or not queue.closed:
                if entries:
                    yield queue.take()
                elif queue.waiter is None or queue.waiter.done():
                    queue.waiter = loop.create_future()
                    await queue.waiter
                else:
                    raise UsageError("a run has one reader of its events at a time")
        except (asyncio.CancelledError, GeneratorExit) as leaving:
            # A reader that is cancelled in the body of its loop leaves just as one does by `break`.
            if not isinstance(leaving, GeneratorExit) or (reader is not None and reader.cancelling()):
                self.cancel("the task that read the run's events was cancelled")
            raise
        if self._run.ending is not None and not self._run.opened:
            await self  # raises what kept it from beginning

    def _on_loop(self, action: Callable[[], object]) -> None:
        loop = self._run.host.loop
        if asyncio._get_running_loop() is loop:
            action()
        elif not loop.is_closed():
            loop.call_soon_threadsafe(action)
