"""One model call: the request, the reply or a named failure. Retries and time-outs are the caller's."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable

from pyharness._core import Reader, Reply, chat_request
from pyharness.errors import MalformedStream, ModelError, UnknownModel
from pyharness.model import failures
from pyharness.model.address import Origin
from pyharness.model.endpoint import Endpoint
from pyharness.model.transport import Listener, Pool, Unreachable

_SCHEMA_FIELDS = {
    "openai": b',"response_format":{"type":"json_schema","json_schema":{"name":"output","schema":%b}}',
    "tgi": b',"response_format":{"type":"json","value":%b}',
}
_LISTING_SECONDS = 2  # spent on finding names to offer for an unknown model


class Client:
    """Owns the connections to any number of endpoints, on one event loop."""

    def __init__(self) -> None:
        self._pools: dict[Origin, Pool] = {}

    async def complete(
        self,
        endpoint: Endpoint,
        messages: list[bytes],
        *,
        tools: bytes = b"",
        response_format: bytes = b"",
        max_tokens: int | None = None,
        listener: Listener | None = None,
    ) -> Reply:
        """`tools` is a JSON array and `response_format` a JSON schema. Cancelling closes the socket."""
        fields = [endpoint._fields]
        think_tags = endpoint.think_tags
        if tools and tools != b"[]":
            fields += (endpoint._tool_fields, tools)
        if response_format:
            fields.append(_SCHEMA_FIELDS[endpoint.schema_format] % response_format)
            if think_tags != "off":  # a schema may force JSON from the first token, with no tag before it
                think_tags = "json"
        limit = endpoint.max_tokens
        if max_tokens is not None:
            limit = max(1, min(max_tokens, limit or 2**31 - 1))
        if limit:
            fields.append(b',"max_tokens":%d' % limit)
        head = endpoint._address.chat_head if endpoint.transport is None else b""
        request = chat_request(head, messages, fields)
        reader = Reader(len(request) - len(head), limit, think_tags, endpoint.new_call_ids)
        try:
            await self._exchange(endpoint, "/chat/completions", request, reader, listener)
        except Unreachable as error:
            raise failures.unreachable(endpoint, error.__cause__) from None

        reply, failure = reader.take_reply(), reader.failure
        if reply and reader.is_ollama:
            failure = _silent_overflow(messages, reply) or failure
        if reply and not failure:
            return reply
        raise await self._explain(endpoint, reader, reply, *failure or ("empty", ""))

    async def models(self, endpoint: Endpoint) -> list[str]:
        """The names that the server lists."""
        request = b"" if endpoint.transport else endpoint._address.head("GET", "/models") + b"\r\n"
        reader = Reader()
        try:
            await self._exchange(endpoint, "/models", request, reader, None)
        except Unreachable as error:
            raise failures.unreachable(endpoint, error.__cause__) from None
        if reader.status != 200 and reader.failure:
            raise failures.failed(endpoint, reader, *reader.failure)
        try:
            return [str(model["id"]) for model in json.loads(reader.document)["data"] or ()]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise MalformedStream(
                f"{endpoint.url}/models is not a list of models: check the base URL"
            ) from None

    def warm(self, endpoint: Endpoint) -> None:
        """Opens a connection in the background, unless one is ready."""
        if endpoint.transport is None:
            self._pool(endpoint).warm()

    async def aclose(self) -> None:
        """Closes the connections that it opened. A transport given to an endpoint is its owner's to close."""
        while self._pools:
            await self._pools.popitem()[1].aclose()

    async def _explain(
        self, endpoint: Endpoint, reader: Reader, reply: Reply | None, kind: str, detail: str
    ) -> ModelError:
        error = failures.failed(endpoint, reader, kind, detail)
        error.reply = reply
        if isinstance(error, UnknownModel):
            names = []
            with contextlib.suppress(ModelError, TimeoutError):
                async with asyncio.timeout(_LISTING_SECONDS):
                    names = await self.models(endpoint)
            error.args = (failures.unknown_model(endpoint, names),)
        return error

    def _pool(self, endpoint: Endpoint) -> Pool:
        origin = endpoint._address.origin
        return self._pools.get(origin) or self._pools.setdefault(origin, Pool(origin, self._pools))

    def _exchange(
        self, endpoint: Endpoint, route: str, request: bytes, reader: Reader, listener: Listener | None
    ) -> Awaitable[None]:
        if endpoint.transport is None:
            return self._pool(endpoint).exchange(request, reader, listener)
        from pyharness.model.httpx_transport import exchange

        return exchange(endpoint.transport, endpoint._address, route, request or None, reader, listener)


def _silent_overflow(messages: list[bytes], reply: Reply) -> tuple[str, str] | None:
    """Ollama cuts a prompt that does not fit, and answers what is left. A word is at least one token."""
    if sum(message.count(b" ") for message in messages) <= reply.input_tokens:
        return None
    words = sum(len(message.split()) for message in messages)
    return (
        ("overflow", f"it read {reply.input_tokens} tokens of {words} words")
        if words > reply.input_tokens
        else None
    )
