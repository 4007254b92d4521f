"""`pyharness doctor`: finds out what a server and a model really support, by trying each thing."""

import argparse
import asyncio
import contextlib
import json
from typing import Any

from pyharness._core import text_message, tool_message
from pyharness.cli.server import add_server_options, endpoint_from
from pyharness.cli.terminal import safe
from pyharness.errors import ModelError, ServerUnavailable
from pyharness.model import Client, Endpoint, Reply

_QUESTION = "What is the weather in Paris?"
_TOOLS = b"""[{"type": "function", "function": {
    "name": "get_weather", "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}}}]"""
_SCHEMA = b"""{"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"], "additionalProperties": false}"""


def register(verbs: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = verbs.add_parser("doctor", help="check what a server and a model support")
    add_server_options(parser)
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="for each request (120)"
    )
    parser.set_defaults(run=run)


async def run(args: argparse.Namespace) -> int:
    endpoint = endpoint_from(args, timeout=args.timeout, temperature=0)
    print(safe(f"{endpoint.model} at {endpoint.url}"))
    async with contextlib.aclosing(Client()) as client:
        doctor = _Doctor(client, endpoint)
        await doctor.examine()
    return 1 if doctor.failed else 0


class _Pieces:
    """Counts the reads that brought text or reasoning."""

    count = 0

    def text(self, text: str) -> None:
        self.count += 1

    reasoning = text

    def calls_begin(self) -> None:
        pass


class _Doctor:
    def __init__(self, client: Client, endpoint: Endpoint) -> None:
        self.client = client
        self.endpoint = endpoint
        self.failed = False

    async def examine(self) -> None:
        try:
            await self.streaming()
        except ModelError as error:
            self.report("FAIL", "server", error.message)
            return
        for check in (self.model, self.tools, self.schemas):
            try:
                await check()
            except ModelError as error:
                self.report("FAIL", check.__name__, error.message)

    def report(self, verdict: str, check: str, detail: str) -> None:
        self.failed |= verdict == "FAIL"
        print(f"{verdict:<5} {check:<12} {safe(' '.join(detail.split()))}", flush=True)

    async def ask(self, question: str, *more: bytes, **arguments: Any) -> Reply:
        try:
            async with asyncio.timeout(self.endpoint.timeout):
                return await self.client.complete(
                    self.endpoint, [text_message("user", question), *more], **arguments
                )
        except TimeoutError:
            raise ServerUnavailable(
                f"no whole reply in {self.endpoint.timeout:g} s: raise --timeout"
            ) from None

    async def streaming(self) -> None:
        pieces = _Pieces()
        first = await self.ask("What is the capital of France? Answer in one sentence.", listener=pieces)
        if pieces.count > 1:
            self.report("ok", "streaming", f"the reply came in {pieces.count} pieces")
        else:
            self.report("warn", "streaming", "the reply came in one piece: a proxy may be buffering it")
        # The first request may have had to load the model.
        second = await self.ask("What is the capital of Italy? Answer in one sentence.")
        times = f"{first.first_token_us / 1000:,.0f} ms, then {second.first_token_us / 1000:,.0f} ms"
        self.report("ok", "first token", times)
        if second.estimated:
            self.report("warn", "usage", "not reported, so budgets will estimate tokens from sizes")
        else:
            counts = (
                f"{second.input_tokens} tokens in ({second.cached_tokens} cached), {second.output_tokens} out"
            )
            self.report("ok", "usage", counts)
        if second.reasoning:
            self.report("ok", "reasoning", "the model reasons before it answers, which delays its first word")

    async def model(self) -> None:
        names = []
        with contextlib.suppress(ModelError, TimeoutError):
            async with asyncio.timeout(self.endpoint.timeout):
                names = await self.client.models(self.endpoint)
        if {self.endpoint.model, f"{self.endpoint.model}:latest"} & set(names):
            self.report("ok", "model", "the server lists it")
        else:
            self.report(
                "warn", "model", f"the server answers, but lists {', '.join(names[:20]) or 'no model'}"
            )

    async def tools(self) -> None:
        reply = await self.ask(_QUESTION, tools=_TOOLS)
        if not reply.calls:
            raise ModelError(await self.why_no_call(reply))
        _, name, arguments = reply.calls[0]
        if name != "get_weather" or not isinstance(_object(arguments).get("city"), str):
            raise ModelError(f"the call does not fit the tool: {name} {arguments:.200}")
        results = [tool_message(id, "Sunny, 21 degrees") for id, _, _ in reply.calls]
        answer = await self.ask(_QUESTION, reply.message, *results, tools=_TOOLS)
        if "21" not in answer.text and "sunny" not in answer.text.lower():
            raise ModelError(f"the model called the tool, but did not use its result: {answer.text:.200}")
        self.report("ok", "tools", f"it called {name} {arguments:.200} and used the result")

    async def why_no_call(self, reply: Reply) -> str:
        if "get_weather" in reply.text:
            return "the model wrote its call as text: start the server with a tool-call parser for this model"
        try:
            plain: Reply | None = await self.ask(_QUESTION, max_tokens=1)
        except ModelError as error:
            plain = error.reply
        if plain and not plain.estimated and plain.input_tokens == reply.input_tokens:
            return "the server left the tools out of the prompt: give it a chat template that has tools"
        return "the model answered without calling the tool: try a model that was trained for tools"

    async def schemas(self) -> None:
        # The question does not mention JSON, so only a server that applies the schema gives any.
        reply = await self.ask("Alice is 31 years old. What are her name and age?", response_format=_SCHEMA)
        found = _object(reply.text)
        if {key: type(value) for key, value in found.items()} != {"name": str, "age": int}:
            raise ModelError(f"the server did not hold the reply to a JSON schema: {reply.text:.200}")
        self.report("ok", "schemas", json.dumps(found, ensure_ascii=False)[:200])


def _object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}
