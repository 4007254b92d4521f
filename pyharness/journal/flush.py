"""Waits on an event loop for a store's writer, which wakes it through a file descriptor.

Each loop has one bell, whatever the store, so a store is tied to no loop.
"""

import asyncio
import contextvars
import itertools
import weakref

from pyharness._core import Bell, Journal


class _Waiting:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = Bell()
        self.tokens = itertools.count()
        self.futures: dict[int, asyncio.Future[None]] = {}
        # The loop would keep the context of whichever run came first.
        contextvars.Context().run(loop.add_reader, self.bell.fileno(), self._ring)

    def _ring(self) -> None:
        for token in self.bell.collect():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_loops: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiting] = weakref.WeakKeyDictionary()


async def flush(journal: Journal, release: bool) -> None:
    """Have the writer commit now, and wait for it. Cancelling stops the waiting, not the commit."""
    loop = asyncio.get_running_loop()
    waiting = _loops.get(loop) or _loops.setdefault(loop, _Waiting(loop))
    token = next(waiting.tokens)
    if journal.request_flush(release, waiting.bell, token):
        future = waiting.futures[token] = loop.create_future()
        try:
            await future
        finally:
            del waiting.futures[token]
        journal.check()


def forget_loops() -> None:
    """In the child of a fork, whose bells would ring in the parent."""
    _loops.clear()
