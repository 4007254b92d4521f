"""A scripted model for tests: a real HTTP server on loopback, as strict about histories as real ones."""

import asyncio
import contextlib
import itertools
import json
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

from pyharness.errors import UsageError
from pyharness.model import Endpoint

__all__ = ["Call", "Cut", "Fail", "ScriptedEndpoint", "Stall", "Think", "assert_replays"]


@dataclass(frozen=True)
class Call:
    """A tool call. Arguments given as a str are sent as they are, valid or not."""

    name: str
    arguments: Mapping[str, Any] | str = "{}"
    id: str | None = None


@dataclass(frozen=True)
class Think:
    """Reasoning, in its own field."""

    text: str


@dataclass(frozen=True)
class Stall:
    """Sends nothing for some seconds, or until `release()`, or until the client closes."""

    seconds: float | None = None


@dataclass(frozen=True)
class Cut:
    """Closes the connection in the middle of the reply."""


@dataclass(frozen=True)
class Fail:
    """An error response; once the reply has begun, an error event inside it."""

    status: int
    message: str = ""
    retry_after: float | None = None


Json = dict[str, Any]
Part = str | Call | Think | Stall | Cut | Fail
Scripted = Part | Sequence[Part]

_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


class ScriptedEndpoint:
    """Plays one reply for each request. The script is a list of replies, or a function of the request.

    The server has its own thread, so blocking calls and subprocesses can use it. Other keywords are
    options of `endpoint`.
    """

    url: str
    endpoint: Endpoint

    def __init__(
        self,
        script: Iterable[Scripted] | Callable[[Json], Scripted] = (),
        *,
        usage: bool = True,
        model: str = "scripted",
        **options: Any,
    ) -> None:
        if isinstance(script, Part):
            raise UsageError("a script is a list of replies: put this one in a list")
        self.requests: list[Json] = []  # decoded bodies, in order of arrival
        self.disconnects = 0  # replies that the client left before their end
        self._function = script if callable(script) else None
        self._replies = deque(() if callable(script) else map(_parts, script))
        self._usage = usage
        self._model = model
        self._options = options
        self._call_ids = itertools.count(1)
        self._changed = asyncio.Event()
        self._released = asyncio.Semaphore(0)
        self._stop = asyncio.Event()

    def add(self, *replies: Scripted) -> None:
        self._replies.extend(map(_parts, replies))

    def release(self) -> None:
        """Ends one `Stall`: the oldest that is waiting, or else the next to begin."""
        self._loop.call_soon_threadsafe(self._released.release)

    async def wait_for_requests(self, count: int) -> None:
        await self._wait_until(lambda: len(self.requests) >= count)

    async def wait_for_disconnects(self, count: int) -> None:
        await self._wait_until(lambda: self.disconnects >= count)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(socket.create_server(("127.0.0.1", 0)))
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            self.endpoint = Endpoint(self.url, self._model, **self._options)
            undo.pop_all()
        started: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(listener, started)], daemon=True
        )
        self._thread.start()
        self._loop = started.result()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self.__exit__()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        async def watch() -> None:
            while not condition():
                self._changed.clear()
                await self._changed.wait()

        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(watch(), self._loop))

    async def _serve(self, listener: socket.socket, started: Future[asyncio.AbstractEventLoop]) -> None:
        server = await asyncio.start_server(self._converse, sock=listener, backlog=4096)
        started.set_result(asyncio.get_running_loop())
        await self._stop.wait()
        # Connections that are being accepted must be set up before the server closes, or they leak.
        asyncio.get_running_loop().remove_reader(listener)
        for _ in range(4):
            await asyncio.sleep(0)
        server.close()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ends = (EOFError, OSError, asyncio.LimitOverrunError, asyncio.CancelledError)
        with contextlib.suppress(*ends), contextlib.closing(writer):
            while True:
                line, *headers = (await reader.readuntil(b"\r\n\r\n")).lower().splitlines()
                lengths = [
                    int(each.partition(b":")[2]) for each in headers if each.startswith(b"content-length:")
                ]
                body = await reader.readexactly(sum(lengths))
                if line.startswith(b"get /v1/models"):
                    writer.write(_response(200, {"object": "list", "data": [{"id": self._model}]}))
                elif line.startswith(b"post /v1/chat/completions"):
                    await self._play(self._reply_to(body), len(body), reader, writer)
                else:
                    writer.write(_response(404, {"error": {"message": "no such route"}}))

    def _reply_to(self, body: bytes) -> list[Part]:
        try:
            request = json.loads(body)
            self.requests.append(request)
            self._changed.set()
            _check_history(request["messages"])
        except (ValueError, LookupError, TypeError) as fault:
            return [Fail(400, f"malformed request: {fault}")]
        if self._replies:
            parts = self._replies.popleft()
        elif self._function:
            try:
                parts = _parts(self._function(request))
            except Exception as error:
                return [Fail(400, f"the script raised {error!r}")]
        else:
            return [Fail(400, f"the script has no reply left for request {len(self.requests)}: add one")]
        # On real servers a schema constrains decoding, which leaves no way to write a call.
        return [part for part in parts if not (isinstance(part, Call) and request.get("response_format"))]

    async def _play(
        self, parts: list[Part], request_size: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        head, calls, tokens = _STREAM_HEAD, 0, 0
        for part in parts:
            deltas: list[Json] = []
            match part:
                case Stall(seconds):
                    await self._stall(seconds, reader)
                    continue
                case Fail(status, message, retry_after):
                    error = {"error": {"message": message, "code": status}}
                    writer.write(_response(status, error, retry_after) if head else _ending(error))
                    return
                case Cut():
                    writer.write(head)
                    raise EOFError
                case Think(text):
                    deltas = [{"reasoning_content": text}]
                case Call(name, arguments, id):
                    text = (
                        arguments if isinstance(arguments, str) else json.dumps(dict(arguments), default=str)
                    )
                    id = f"call{next(self._call_ids):05}" if id is None else id
                    opening = {"index": calls, "id": id, "type": "function", "function": {"name": name}}
                    rest = {"index": calls, "function": {"arguments": text}}
                    deltas = [{"tool_calls": [opening]}, {"tool_calls": [rest]}]
                    calls += 1
                case str():
                    deltas = [{"content": part}]
            if writer.is_closing():
                self._left()
            writer.write(
                head + b"".join(_event({"choices": [{"index": 0, "delta": each}]}) for each in deltas)
            )
            head, tokens = b"", tokens + len(deltas)
        last: Json = {
            "choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls" if calls else "stop"}]
        }
        if self._usage:
            last["usage"] = {"prompt_tokens": request_size // 4, "completion_tokens": tokens}
        writer.write(head + _ending(last))

    async def _stall(self, seconds: float | None, reader: asyncio.StreamReader) -> None:
        async def closed() -> None:
            with contextlib.suppress(OSError):
                await reader.read()

        waits = [asyncio.create_task(closed()), asyncio.create_task(self._released.acquire())]
        done, _ = await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        await asyncio.wait(waits)
        if waits[0] in done:
            self._left()

    def _left(self) -> None:
        self.disconnects += 1
        self._changed.set()
        raise EOFError


def assert_replays(runnable: Any, source: Any, run_id: str | None = None, **options: Any) -> None:
    """Fail if today's code diverges from a store or an archive. It takes what `audit.replay` does.

    It blocks, in any test: one that had to be awaited would pass whenever the `await` was forgotten.
    """
    from pyharness.audit import replay

    __tracebackhide__ = True
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(asyncio.run, replay(runnable, source, run_id, **options)).result()
    if found:
        raise AssertionError("\n".join(map(str, found)))


def _parts(reply: Scripted) -> list[Part]:
    parts = list(reply) if isinstance(reply, list | tuple) else [reply]
    for part in parts:
        if not isinstance(part, Part):
            raise UsageError(f"a reply is made of str, Call, Think, Stall, Cut and Fail, not {part!r}")
    return parts  # type: ignore[return-value]


def _check_history(messages: list[Json]) -> None:
    """Raises ValueError for a history that a server or a chat template would refuse."""
    open_calls: list[str] = []
    for at, message in enumerate(messages):
        role, calls = message["role"], message.get("tool_calls") or []
        if role == "tool":
            if message["tool_call_id"] not in open_calls:
                raise ValueError(f"messages[{at}] is a result for no open call")
            open_calls.remove(message["tool_call_id"])
        elif open_calls:
            break
        elif role not in ("user", "assistant") and (role, at) != ("system", 0):
            raise ValueError(f"messages[{at}] cannot have the role {role}")
        if not calls and not isinstance(message.get("content"), str | list):
            raise ValueError(f"messages[{at}] has no content")
        for call in calls:
            if not call["id"] or call["id"] in open_calls:
                raise ValueError(f"messages[{at}] has a call without an id of its own")
            if not isinstance(json.loads(call["function"]["arguments"]), dict):
                raise ValueError(f"messages[{at}] has arguments that are not a JSON object")
            open_calls.append(call["id"])
    if open_calls:
        raise ValueError(f"the call {open_calls[0]} has no result")
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        raise ValueError("the last message must be from the user or a tool")


def _response(status: int, document: Json, retry_after: float | None = None) -> bytes:
    body = json.dumps(document)
    wait = "" if retry_after is None else f"Retry-After: {retry_after}\r\n"
    head = f"HTTP/1.1 {status} Scripted\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n"
    return f"{head}{wait}\r\n{body}".encode()


def _event(data: Json | str) -> bytes:
    event = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
    return f"{len(event):x}\r\n{event}\r\n".encode()


def _ending(last: Json) -> bytes:
    return _event(last) + _event("[DONE]") + b"0\r\n\r\n"
