"""Decides which of an agent's words reach the user, and when."""

import asyncio

from pyharness.kernel.events import Flush, RunEvent, Text
from pyharness.kernel.execution import Execution


class Voice:
    """Text is held while any guard has yet to pass it."""

    def __init__(self, run: Execution, *, audible: bool, top: bool) -> None:
        self.run, self.audible, self._top = run, audible, top
        self.events = run.events if audible else None
        self.holds = 0
        self.delivered: list[str] = []  # of the current model call
        self._held: list[str] = []
        self._pause = False

    def begin_call(self) -> None:
        self.delivered, self._held, self._pause = [], [], True

    def say(self, text: str) -> None:
        if self.holds:
            self._held.append(text)
            return
        self.delivered.append(text)
        if self._pause:
            text, self._pause = self.run.spaced(text), False
        self.run.last_text = text
        if not self._top:
            self.run.say(text)
        elif self.events is not None:
            self.events.put_text(text)

    def release(self) -> None:
        self.holds -= 1
        if not self.holds and self._held:
            text, self._held = "".join(self._held), []
            self.say(text)

    def think(self, text: str) -> None:
        if self.events is not None and not self.holds:
            self.events.put_reasoning(text)

    def emit(self, event: RunEvent) -> None:
        if self.events is not None:
            self.events.put(event)

    def flush(self) -> None:
        if self.delivered and not self._pause:
            self._pause = True
            self.emit(Flush())

    def fill_after(self, seconds: float, line: str) -> asyncio.TimerHandle:
        run, said = self.run, len(self.run.said)

        def fill() -> None:
            if len(run.said) == said and not run.ending:  # or the call is speaking for itself
                run.last_text = run.spaced(line)
                self.emit(Text(run.last_text, "filler"))
                self.emit(Flush())

        return run.host.loop.call_later(seconds, fill)
