"""Chunks on their way from a stage to the stages that read them as they come.

A reader's result stands only on the chunks that were recorded: if the writer starts again, so does it.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from pyharness.kernel.execution import Waiting


class Rewound(BaseException):
    """Unwinds a reader whose chunks came from an attempt that failed."""


class Stream:
    def __init__(self, buffer: int) -> None:
        self.buffer = buffer
        self.chunks: list[Any] = []  # replaced by each attempt
        self.readers: dict[str, int] = {}  # how many chunks each has taken
        self.ended = self.waiting = False
        self._changed = asyncio.Event()

    def restart(self) -> None:
        if self.chunks:
            self.chunks, self.readers = [], dict.fromkeys(self.readers, 0)
            self._notify()

    async def put(self, chunk: Any) -> None:
        """Returns when the slowest reader is less than `buffer` chunks behind."""
        self.chunks.append(chunk)
        self._notify()
        while self.readers and len(self.chunks) - min(self.readers.values()) >= self.buffer:
            await self._changed.wait()

    def end(self, recorded: list[Any] | None, *, waiting: bool = False) -> None:
        recorded = recorded or []
        if recorded[: len(self.chunks)] != self.chunks:
            self.restart()
        self.chunks += recorded[len(self.chunks) :]
        self.ended, self.waiting = True, waiting
        self._notify()

    def leave(self, reader: str) -> None:
        self.readers.pop(reader, None)
        self._notify()

    async def read(self, reader: str, chunks: list[Any]) -> AsyncIterator[Any]:
        taken = 0
        while await self._has(chunks, taken):
            taken = self.readers[reader] = taken + 1
            self._notify()
            yield chunks[taken - 1]

    async def settle(self, reader: str, chunks: list[Any]) -> None:
        """Wait until the chunks that a reader saw are recorded. It may have stopped before their end."""
        self.leave(reader)
        await self._has(chunks, 1 << 62)

    async def _has(self, chunks: list[Any], index: int) -> bool:
        while chunks is self.chunks and index >= len(chunks) and not self.ended:
            await self._changed.wait()
        if self.waiting:
            raise Waiting
        if chunks is not self.chunks:
            raise Rewound
        return index < len(chunks)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
