"""What a run tells the code that iterates over it."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Literal

MAX_BACKLOG = 1024


@dataclass(frozen=True, slots=True)
class Text:
    """Words for the user: never reasoning, and never an inner agent's output."""

    text: str
    kind: Literal["answer", "filler", "fallback"] = "answer"


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Flush:
    """A pause follows: speak whatever text is buffered."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call is about to run. `arguments` is JSON."""

    step: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class ToolResult:
    """A call has ended. `result` is what the model is told."""

    step: str
    name: str
    result: str
    ok: bool


RunEvent = Text | Reasoning | Flush | ToolCall | ToolResult


class _Thoughts(list[str]):
    """Pieces of reasoning."""


class EventQueue:
    """Never blocks the run and never loses text.

    Pieces of text that wait are joined, and so are pieces of reasoning. Past `MAX_BACKLOG` entries
    only text is taken.
    """

    __slots__ = ("closed", "entries", "waiter")

    def __init__(self) -> None:
        # A list holds a run of answer text, which is joined when it is taken.
        self.entries: deque[RunEvent | list[str]] = deque()
        self.waiter: asyncio.Future[None] | None = None
        self.closed = False

    def put_text(self, text: str) -> None:
        entries = self.entries
        if entries and type(last := entries[-1]) is list:
            last.append(text)
        else:
            entries.append([text])
            self.wake()

    def put_reasoning(self, text: str) -> None:
        if self.entries and isinstance(last := self.entries[-1], _Thoughts):
            last.append(text)
        elif len(self.entries) < MAX_BACKLOG:
            self.entries.append(_Thoughts([text]))
            self.wake()

    def take(self) -> RunEvent:
        entry = self.entries.popleft()
        if not isinstance(entry, list):
            return entry
        return Text("".join(entry)) if type(entry) is list else Reasoning("".join(entry))

    def put(self, event: RunEvent) -> None:
        if len(self.entries) < MAX_BACKLOG or (isinstance(event, Text) and event.kind != "filler"):
            self.entries.append(event)
            self.wake()

    def close(self) -> None:
        self.closed = True
        self.wake()

    def wake(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)
