"""A speculative run writes nothing and joins no session until it is committed."""

import asyncio
import contextlib

from pyharness.errors import Cancelled, HarnessError
from pyharness.kernel.endings import say_fallback
from pyharness.kernel.execution import Ending, Execution
from pyharness.kernel.opening import Request, join_session
from pyharness.kernel.sessions import overtaken

SPECULATION_SECONDS = 30.0


class Speculation:
    """Of `commit()` and `cancel()`, the first decides whether the run is a turn of its session."""

    _expiry: asyncio.TimerHandle | None = None
    _joining: "asyncio.Task[None] | None" = None
    _closed = False
    _position = 0  # the session's, when the run read its history

    def __init__(self, run: Execution, request: Request) -> None:
        self._run, self._request = run, request
        self._asked = asyncio.Event()
        run.committed = False

    def begin(self) -> None:
        run, late = self._run, Cancelled(f"commit() was not called within {SPECULATION_SECONDS:g} s")
        run.gate = run.host.loop.create_future()
        self._expiry = run.host.loop.call_later(SPECULATION_SECONDS, run.halt, late)
        self._position = run.session.position if run.session else 0

    def commit(self) -> None:
        run = self._run
        if run.committed or self._closed or _discards(run.ending):
            return
        run.committed = True
        self._asked.set()
        if run.session is not None:
            run.session.line_up(run, self._request.on_busy)
        if run.gate is not None and self._expiry is not None:  # or it has yet to begin, as any other run
            self._expiry.cancel()
            self._joining = run.host.spawn(self._join(run.gate))

    def close(self) -> None:
        self._closed = True
        for waiting in (self._expiry, self._joining):
            if waiting is not None:
                waiting.cancel()

    async def _join(self, gate: "asyncio.Future[None]") -> None:
        run, session, on_busy = self._run, self._run.session, self._request.on_busy
        try:
            if session is not None:
                await session.wait_for_turn(run, on_busy)
                if session.position != self._position:
                    raise overtaken()  # in another process
            run.append("committed", "run", "", b"{}", 0.0)
            join_session(run, on_busy)
            gate.set_result(None)
        except HarnessError as error:
            run.stop("terminated", error)

    async def conclude(self, ending: Ending) -> Ending:
        """A run that has come to its end keeps that ending only if it is committed."""
        run, gate = self._run, self._run.gate
        if gate is None or gate.done():
            return ending
        run.clear_alarm()
        if not run.committed and not _discards(ending):
            run.ending = None  # so that it can still be discarded
            if run.events is not None:
                # Its reader may be waiting for the end of the text before it commits.
                say_fallback(run, self._request.runnable, ending)
                run.events.close()
            with contextlib.suppress(asyncio.CancelledError):
                await self._asked.wait()
        while self._joining is not None and not self._joining.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([self._joining])
        if gate.done():
            return ending
        ending = run.ending or ending
        return ending if ending.status == "terminated" else Ending("terminated", run.never_began())


def _discards(ending: Ending | None) -> bool:
    return ending is not None and (isinstance(ending.error, Cancelled) or ending.status == "paused")
