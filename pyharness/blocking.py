"""Lets blocking code wait for async calls, on a running loop or else on one in a thread of its own."""

import asyncio
import threading
from collections.abc import Awaitable
from typing import NoReturn, TypeVar

from pyharness.errors import UsageError

T = TypeVar("T")


class Bridge:
    """Many threads may wait at once. Its thread does not survive a fork, so a child needs its own."""

    def __init__(self) -> None:
        self._own: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._changing = threading.Lock()

    def wait(self, awaitable: Awaitable[T], loop: asyncio.AbstractEventLoop | None) -> T:
        async def call() -> T:
            return await awaitable

        if loop is None or not loop.is_running():
            loop = self._start()
        if loop is asyncio._get_running_loop():
            refuse(awaitable, "a blocking call would stall the harness's own loop: use await here")
        future = asyncio.run_coroutine_threadsafe(call(), loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C

    def stop(self) -> None:
        with self._changing:
            own, self._own = self._own, None
        if own is not None:
            loop, thread = own
            asyncio.run_coroutine_threadsafe(_finish(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    def _start(self) -> asyncio.AbstractEventLoop:
        with self._changing:
            if self._own is None:
                loop = asyncio.new_event_loop()
                thread = threading.Thread(target=loop.run_forever, name="pyharness-loop", daemon=True)
                thread.start()
                self._own = loop, thread
            return self._own[0]


def refuse(awaitable: Awaitable[object], why: str) -> NoReturn:
    getattr(awaitable, "close", lambda: None)()  # or Python would add a warning of its own
    raise UsageError(why)


async def _finish() -> None:
    """Answer the threads that still wait, as they would otherwise wait for ever."""
    if left := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in (await asyncio.wait(left, timeout=1))[1]:
            task.cancel()
        await asyncio.wait(left, timeout=1)
