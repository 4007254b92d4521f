"""The default transport: pooled asyncio connections that push each read straight into the parser.

A request costs one write and one future. While a pool is in use it keeps a spare connection, so that
the request after a cancelled one, or after a server that closes every time, pays for no handshake.
"""

import asyncio
import contextlib
from contextvars import Context
from time import monotonic
from typing import Protocol, cast

from pyharness._core import Reader
from pyharness.errors import ModelError
from pyharness.model.address import Origin

CONNECT_SECONDS = 10
IDLE_SECONDS = 3.0  # with SWEEP_SECONDS, below the 5 s after which most servers drop a connection
SWEEP_SECONDS = 1.0
WARM_SECONDS = 60.0  # how long after its last use a pool goes on renewing its spare

_CLOSED = "the harness was closed during a model call: await its runs before closing it"


class Listener(Protocol):
    """Hears a reply as it arrives. Each method is called at most once for each read, and must not block."""

    def text(self, text: str, /) -> None: ...

    def reasoning(self, text: str, /) -> None: ...

    def calls_begin(self) -> None: ...


class Unreachable(Exception):
    """No byte of a response came. The cause says why."""


class Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self, pool: "Pool") -> None:
        self.pool = pool
        self.reader: Reader | None = None  # set until the last byte of a response has been read
        self.listener: Listener | None = None
        self.waiter: asyncio.Future[None] | None = None
        self.error: Exception | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.pool.connections.add(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.pool.buffer

    def buffer_updated(self, nbytes: int) -> None:
        reader, waiter = self.reader, self.waiter
        if reader is None or (waiter is not None and waiter.done()):
            self.transport.abort()  # nobody asked for these bytes, or wants them any longer
            return
        try:
            if not reader.feed(self.pool.buffer[:nbytes].tobytes(), self.listener):
                return
        except Exception as error:  # the listener's
            self._wake(error)
            self.transport.abort()
            return
        if not reader.keep_alive:
            self.transport.abort()
        elif waiter is not None:
            self.pool.idle[self] = monotonic()
        if reader.ended:
            self.reader = None
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self.pool.connections.discard(self)
        self.pool.idle.pop(self, None)
        self.error = exc
        try:
            if self.reader and self.reader.received and self.waiter and not self.waiter.done():
                self.reader.close(exc is None, self.listener)
        except Exception as error:  # the listener's
            self._wake(error)
        finally:
            self._wake()

    def _wake(self, error: Exception | None = None) -> None:
        waiter, self.waiter, self.listener = self.waiter, None, None
        if waiter is None or waiter.done():
            return
        if error is None:
            waiter.set_result(None)
        else:
            waiter.set_exception(error)


class Pool:
    """The connections to one origin. It takes itself out of `pools` when it has long been unused."""

    def __init__(self, origin: Origin, pools: dict[Origin, "Pool"]) -> None:
        self.buffer = memoryview(bytearray(1 << 16))  # shared: each read is parsed before the next begins
        self.connections: set[Connection] = set()
        self.idle: dict[Connection, float] = {}  # and since when, oldest first
        self._origin = origin
        self._pools = pools
        self._loop = asyncio.get_running_loop()
        self._connecting = 0
        self._spare: asyncio.Task[None] | None = None
        self._used = monotonic()
        self._closed = False
        # An empty context, here and for the spare, so that neither keeps one caller's variables alive.
        self._sweeper = self._loop.call_later(SWEEP_SECONDS, self._sweep, context=Context())

    async def exchange(self, request: bytes, reader: Reader, listener: Listener | None) -> None:
        """Returns when `reader` knows the outcome."""
        # A server may have closed a kept connection, and then the spare too. The last try is on a new one.
        for may_reuse in (True, True, False):
            reused = self._take() if may_reuse else None
            connection = reused or await self._connect()
            if reused or not connection.transport.is_closing():
                waiter: asyncio.Future[None] = asyncio.Future(loop=self._loop)
                connection.reader, connection.listener, connection.waiter = reader, listener, waiter
                try:
                    connection.transport.write(request)
                    if not self.idle:
                        self._open_spare()
                    await waiter
                except BaseException:
                    if connection.waiter is waiter:
                        connection.transport.abort()  # which is what stops the server generating
                    raise
            if self._closed:
                raise ModelError(_CLOSED)
            if reader.received:
                return
            if not reused:
                break
        raise Unreachable from connection.error or ConnectionError("it closed the connection without a reply")

    def warm(self) -> None:
        self._used = monotonic()
        if not self.idle:
            self._open_spare()

    async def aclose(self) -> None:
        self._closed = True
        self._sweeper.cancel()
        for connection in list(self.connections):
            connection.transport.abort()
        if self._spare:
            self._spare.cancel()
            await asyncio.wait([self._spare])
        await asyncio.sleep(0)  # the loop closes aborted sockets on its next turn

    def _take(self) -> Connection | None:
        now = self._used = monotonic()
        for connection, since in reversed(self.idle.items()):
            if now - since > IDLE_SECONDS + SWEEP_SECONDS:
                break  # the loop was held up, and the sweep with it
            if connection.reader is None and not connection.transport.is_closing():
                del self.idle[connection]
                return connection
        return None

    async def _connect(self) -> Connection:
        host, port, tls = self._origin
        self._connecting += 1
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, connection = await self._loop.create_connection(
                    lambda: Connection(self), host, port, ssl=tls
                )
        except OSError as error:
            raise Unreachable from error
        finally:
            self._connecting -= 1
        if self._closed:
            connection.transport.abort()
            raise ModelError(_CLOSED)
        return connection

    def _open_spare(self) -> None:
        async def connect() -> None:
            with contextlib.suppress(Unreachable):  # the next request will meet the fault and report it
                connection = await self._connect()
                if connection in self.connections:
                    self.idle[connection] = monotonic()

        if self._spare is None or self._spare.done():
            self._spare = self._loop.create_task(connect(), name="pyharness spare", context=Context())

    def _sweep(self) -> None:
        now = monotonic()
        for connection in [each for each, since in self.idle.items() if now - since > IDLE_SECONDS]:
            del self.idle[connection]
            connection.transport.abort()
        if now - self._used < WARM_SECONDS:
            if not self.idle:
                self._open_spare()
        elif not self.connections and not self._connecting:
            del self._pools[self._origin]
            return
        self._sweeper = self._loop.call_later(SWEEP_SECONDS, self._sweep)
