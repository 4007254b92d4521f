"""A server that sends exactly the bytes it is given, and helpers to write them."""

import asyncio
import contextlib
import json
import re

from pyharness._core import Reader, text_message
from pyharness.model import Endpoint

HI = [text_message("user", "Hi")]
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
DONE = b"data: [DONE]\n\n"
CLOSE = object()  # in a response: close the connection here


def event(data):
    return b"data: %b\n\n" % json.dumps(data, ensure_ascii=False).encode()


def delta(finish=None, **fields):
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]})


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def stream(*events):
    return HEAD + b"".join(map(chunk, events)) + LAST_CHUNK


def answer(*pieces):
    return stream(*(delta(content=piece) for piece in pieces), delta("stop"), DONE)


def document(status, body, headers=""):
    body = body.encode() if isinstance(body, str) else json.dumps(body).encode()
    return f"HTTP/1.1 {status} X\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


class Heard:
    """A listener that keeps what it is told."""

    def __init__(self):
        self.events = []
        self.began = asyncio.Event()

    def text(self, text):
        self.events.append(("text", text))
        self.began.set()

    def reasoning(self, text):
        self.events.append(("reasoning", text))

    def calls_begin(self):
        self.events.append(("calls", "begin"))

    def all(self, kind):
        return "".join(text for each, text in self.events if each == kind)


def parse(pieces, **options):
    """Feeds the parser exactly these reads, which a socket cannot promise."""
    reader, heard = Reader(**options), Heard()
    for piece in pieces:
        reader.feed(piece, heard)
    reader.close(True, heard)
    return reader.take_reply(), reader.failure, heard


class Caller:
    def __init__(self, client, transport):
        self.client, self.transport = client, transport

    async def __call__(self, url, messages=HI, listener=None, **options):
        endpoint = Endpoint(url, "smol", transport=self.transport, **options)
        return await self.client.complete(endpoint, messages, listener=listener)

    async def given(self, *responses, **options):
        async with RawServer(*responses) as server:
            return await self(server.url, **options)


class RawServer:
    """Each response is bytes, or an iterable of bytes, `CLOSE` and events to wait for."""

    def __init__(self, *responses, tls=None):
        self.responses, self.tls = list(responses), tls
        self.requests = []  # the connection's number, the head and the body
        self.opened = self.closed = 0
        self._changed = asyncio.Event()
        self._handlers = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._converse, "127.0.0.1", 0, ssl=self.tls)
        self.url = f"http{'s' if self.tls else ''}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/v1"
        return self

    async def __aexit__(self, *exc_info):
        for _ in range(8):  # a connection that is being accepted would otherwise be left open
            await asyncio.sleep(0)
        self._server.close()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers)

    async def until(self, condition):
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _converse(self, reader, writer):
        self._handlers.append(asyncio.current_task())
        number, self.opened = self.opened, self.opened + 1
        self._changed.set()
        with contextlib.suppress(EOFError, OSError, asyncio.CancelledError), contextlib.closing(writer):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                length = re.search(r"(?i)content-length: (\d+)", head)
                self.requests.append(
                    (number, head, await reader.readexactly(int(length[1]) if length else 0))
                )
                self._changed.set()
                response = self.responses.pop(0) if self.responses else [CLOSE]
                for piece in [response] if isinstance(response, bytes) else response:
                    if piece is CLOSE:
                        raise EOFError
                    if isinstance(piece, asyncio.Event):
                        await piece.wait()
                    else:
                        writer.write(piece)
                        await writer.drain()
                        await asyncio.sleep(0)
        self.closed += 1
        self._changed.set()
