"""A speculative run writes nothing and joins no session until it is committed."""

import asyncio

from pyharness.errors import Cancelled, HarnessError
from pyharness.kernel.endings import say_fallback
from pyharness.kernel.execution import Ending, Execution
from pyharness.kernel.opening import Request, join_session

SPECULATION_SECONDS = 30.0


class Speculation:
    _watching: "asyncio.Task[None] | None" = None

    def __init__(self, run: Execution, request: Request) -> None:
        self._run, self._request = run, request
        self._asked = asyncio.Event()
        run.committed = False

    def commit(self) -> None:
        self._run.committed = True
        self._asked.set()

    def begin(self) -> None:
        gate = self._run.gate = self._run.host.loop.create_future()
        self._watching = self._run.host.spawn(self._open_when_committed(gate))

    def close(self) -> None:
        if self._watching is not None:
            self._watching.cancel()

    async def _open_when_committed(self, gate: "asyncio.Future[None]") -> None:
        run, on_busy = self._run, self._request.on_busy
        try:
            async with asyncio.timeout(SPECULATION_SECONDS):
                await self._asked.wait()
            if run.session is not None:
                await run.session.enter(run, on_busy)
            run.append("committed", "run", "", b"{}", 0.0)
            join_session(run, on_busy)
            gate.set_result(None)
        except TimeoutError:
            run.stop("terminated", Cancelled(f"commit() was not called within {SPECULATION_SECONDS:g} s"))
        except HarnessError as error:
            run.stop("terminated", error)

    async def conclude(self, ending: Ending) -> Ending:
        """A run that has come to its end keeps that ending only if it is committed."""
        run, gate = self._run, self._run.gate
        if gate is None or gate.done() or self._watching is None:
            return ending
        if not (isinstance(ending.error, Cancelled) or ending.status == "paused" or self._watching.done()):
            run.ending = None  # so that it can still be stopped
            run.clear_alarm()
            if run.events is not None and not run.committed:
                # Its reader may be waiting for the end of the text before it commits.
                say_fallback(run, self._request.runnable, ending)
                run.events.close()
            try:
                await asyncio.shield(gate)
                return ending
            except asyncio.CancelledError:
                ending = run.ending or Ending("paused")
        return ending if ending.status == "terminated" else Ending("terminated", run.never_began())
