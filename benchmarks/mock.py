"""A chat-completions server that costs next to nothing, run in a process of its own.

Replies are shaped like llama.cpp's: one HTTP chunk for each event, on a connection that is kept alive. They
are encoded once, and no request is parsed as JSON, so that the client is what gets timed. The first segment
of the URL's path chooses the script:

    /answer   a short answer            /tools   one call of each tool, a turn at a time, then the answer
    /burst    500 tokens in one write   /paced   100 tokens at 50 a second
    /stall    one token, then silence   /seen    what arrived since the last look, for checking the work
    /cut      one token, then a close   /traces  a collector, which counts spans
"""

import contextlib
import json
import re
import selectors
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .fixture import ANSWER, TOOLS, tokens

BURST_TOKENS = 500
PACED_TOKENS = 100
PACE = 1 / 50

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def _chunk(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def _event(**fields: Any) -> bytes:
    envelope = {
        "created": 1798895633,
        "id": "chatcmpl-nAYGhQuksjvu8wQj4g9OFdxnQQFuuPYh",
        "model": "mock",
        "system_fingerprint": "b1-3c585b3",
        "object": "chat.completion.chunk",
    }
    return _chunk(json.dumps(fields | envelope, separators=(",", ":")))


def _delta(delta: dict[str, Any], finish: str | None = None) -> bytes:
    return _event(choices=[{"finish_reason": finish, "index": 0, "delta": delta}])


def _reply(deltas: list[dict[str, Any]], finish: str) -> list[bytes]:
    """One piece of the HTTP response for each delta."""
    usage = {"completion_tokens": len(deltas), "prompt_tokens": 372, "total_tokens": 372 + len(deltas)}
    pieces = [_delta(delta) for delta in deltas]
    pieces[0] = _HEAD + _delta({"role": "assistant", "content": None}) + pieces[0]
    pieces[-1] += _delta({}, finish) + _event(choices=[], usage=usage) + _chunk("[DONE]") + b"0\r\n\r\n"
    return pieces


def _text(count: int) -> list[bytes]:
    return _reply([{"content": token} for token in tokens(count)], "stop")


def _tool_call(turn: int) -> list[bytes]:
    function = {"name": TOOLS[turn].__name__, "arguments": '{"'}
    parts = [{"id": f"call_{turn}", "type": "function", "function": function}]
    parts += [{"function": {"arguments": piece}} for piece in ('key":"', f"K{turn}", '"}')]
    return _reply([{"tool_calls": [{"index": 0} | part]} for part in parts], "tool_calls")


class _Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.pieces: list[bytes] = []
        self.missing = 0
        self.script = b""

    def send(self, data: bytes) -> bool:
        try:
            self.socket.sendall(data)
        except OSError:  # A client may hang up at any time.
            return False
        return True


class _Server:
    def __init__(self, certificate: str | None = None) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        if certificate:
            import ssl  # Here, so that it is no part of the memory of a client that imports this module.

            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(certificate)
            self.listener = context.wrap_socket(self.listener, server_side=True)
        self.selector = selectors.DefaultSelector()
        self.answer = b"".join(_text(len(ANSWER)))
        self.burst = b"".join(_text(BURST_TOKENS))
        self.turns = [b"".join(_tool_call(turn)) for turn in range(len(TOOLS))] + [self.answer]
        self.paced = _text(PACED_TOKENS)
        # Every stream has the same pace, so first in is first due.
        self.due: deque[tuple[float, _Connection, int]] = deque()
        self.requests = self.spans = 0
        self.last = [b""]
        self.arrived = self.closed = 0.0

    def serve(self) -> None:
        """Serve until standard input closes, as it does when the parent ends in any way."""
        self.selector.register(self.listener, selectors.EVENT_READ)
        self.selector.register(sys.stdin, selectors.EVENT_READ)
        print(self.listener.getsockname()[1], flush=True)
        while True:
            for key, _ in self.selector.select(self.due[0][0] - time.monotonic() if self.due else None):
                if key.data:
                    self.read(key.data)
                elif key.fileobj is self.listener:
                    sock = self.listener.accept()[0]
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self.selector.register(sock, selectors.EVENT_READ, _Connection(sock))
                else:
                    return
            now = time.monotonic()
            while self.due and self.due[0][0] <= now:
                self.pace(*self.due.popleft())

    def pace(self, when: float, connection: _Connection, index: int) -> None:
        if connection.send(self.paced[index]) and index + 1 < PACED_TOKENS:
            self.due.append((when + PACE, connection, index + 1))

    def read(self, connection: _Connection) -> None:
        try:
            data = connection.socket.recv(120_000)  # Larger buffers would be mapped afresh for each read.
        except OSError:
            data = b""
        if not data:
            if connection.script == b"stall":
                self.closed = time.monotonic()
            self.selector.unregister(connection.socket)
            connection.socket.close()
            return
        if not connection.missing:
            data = b"".join(connection.pieces) + data
            head, found, body = data.partition(b"\r\n\r\n")
            connection.pieces = [] if found else [data]
            if not found:
                return
            length = _LENGTH.search(head)
            connection.script = head.split(b"/", 2)[1]
            connection.missing = int(length[1]) if length else 0
            data = body
        connection.pieces.append(data)
        connection.missing -= len(data)
        if not connection.missing:
            pieces, connection.pieces = connection.pieces, []
            self.respond(connection, pieces)

    def respond(self, connection: _Connection, body: list[bytes]) -> None:
        now = time.monotonic()
        match connection.script:
            case b"answer":
                connection.send(self.answer)
            case b"tools":
                connection.send(self.turns[b"".join(body).count(b'"tool_call_id"')])
            case b"burst":
                connection.send(self.burst)
            case b"paced":
                self.pace(now, connection, 0)
            case b"stall":
                connection.send(self.paced[0])
            case b"cut":
                if connection.send(self.paced[0]):
                    connection.socket.shutdown(socket.SHUT_WR)
            case b"traces":
                self.spans += b"".join(body).count(b'"spanId"')
                connection.send(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
                return
            case b"seen":
                last = b"".join(self.last).decode()
                report = {
                    "requests": self.requests,
                    "spans": self.spans,
                    "last": last,
                    "arrived": self.arrived,
                    "closed": self.closed,
                }
                connection.send(json.dumps(report).encode() + b"\n")
                self.requests = self.spans = 0
                return
            case _:
                connection.send(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        self.requests += 1
        self.last, self.arrived = body, now


@contextlib.contextmanager
def running(*certificate: str) -> Iterator[str]:
    """Start the server in another process, and give its URL. A PEM file with its key turns TLS on."""
    command = [sys.executable, "-m", __name__, *certificate]
    root = Path(__file__).parent.parent
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root) as process:
        assert process.stdout
        yield f"{'https' if certificate else 'http'}://127.0.0.1:{int(process.stdout.readline())}"


def seen(url: str) -> dict[str, Any]:
    """The count of `requests` since the last look, the `last` one's body and when it `arrived`, and when a
    stalled stream was last `closed`. Times are of `time.monotonic`, which processes share."""
    # Not urllib, which would add its own imports to the memory that is being measured.
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as sock:
        sock.sendall(b"GET /seen/ HTTP/1.1\r\n\r\n")
        return json.loads(sock.makefile("rb").readline())


if __name__ == "__main__":
    _Server(*sys.argv[1:]).serve()
