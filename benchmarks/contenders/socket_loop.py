"""The bare loop on asyncio's sockets: the floor for pure Python.

It does not even parse HTTP: it relies on the server never cutting a line in two with a chunk's framing.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from ..fixture import Ask, ChatSetup
from .bare import loop

IMPORTS = "import asyncio, json"


class Connection(asyncio.BufferedProtocol):
    buffer = memoryview(bytearray(1 << 18))  # Shared, as each read is used up at once.
    read: Callable[[str], None]
    done: asyncio.Future[bool]
    rest = b""

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.buffer

    def buffer_updated(self, nbytes: int) -> None:
        lines, _, self.rest = (self.rest + self.buffer[:nbytes]).rpartition(b"\n")
        for line in lines.decode().split("\n"):
            self.read(line)
        if (b"\n" + lines[-5:]).endswith(b"\n0\r\n\r"):
            self.done.set_result(True)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.done.done():
            self.done.set_result(False)


@asynccontextmanager
async def chat(setup: ChatSetup) -> AsyncIterator[Ask]:
    url = urlsplit(setup.base_url)
    head = f"POST {url.path}/chat/completions HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: ".encode()
    events = asyncio.get_running_loop()
    idle: list[tuple[asyncio.Transport, Connection]] = []

    async def post(body: bytes, read: Callable[[str], None]) -> None:
        reused = bool(idle)
        transport, connection = (
            idle.pop() if reused else await events.create_connection(Connection, url.hostname, url.port)
        )
        connection.read, connection.done = read, events.create_future()
        transport.write(b"%b%d\r\n\r\n%b" % (head, len(body), body))
        if not transport.is_closing() and await connection.done:
            idle.append((transport, connection))
        elif reused:  # llama.cpp closes sockets that it said it would keep.
            await post(body, read)

    yield loop(setup, post)
    for transport, _ in idle:
        transport.close()
