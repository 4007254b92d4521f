"""A model call as a step: which endpoint, what it may spend, and what is recorded of it."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from time import monotonic
from typing import Any, TypeAlias

from pyharness._core import Reply, text_message
from pyharness.agent.voice import Voice
from pyharness.errors import ModelError, TruncatedReply, UsageError
from pyharness.kernel.calling import caller
from pyharness.kernel.codec import Codec, encode
from pyharness.kernel.context import Context
from pyharness.kernel.limits import Meter
from pyharness.kernel.step import Step
from pyharness.kernel.supervision import OnError
from pyharness.model import Endpoint

Model: TypeAlias = Endpoint | Sequence[Endpoint] | Callable[[Context], Any]
Choice: TypeAlias = tuple[Endpoint, Step, bytes]  # and the opening of its step's input

BYTES_PER_TOKEN = 5  # more than most text has, as an estimate must not end a run that fits its budget
MAX_CAP = 4096  # servers refuse a large max_tokens, so a larger allowance is kept by cutting the stream


def share(*weighted: tuple[Endpoint | Sequence[Endpoint], float]) -> Model:
    """A model that gives each endpoint its share of sessions, as in `share((old, 9), (new, 1))`."""
    total = sum(weight for _, weight in weighted)
    if total <= 0 or any(weight < 0 for _, weight in weighted):
        raise UsageError("share() takes pairs of an endpoint and a weight, of which one is above 0")

    async def pick(ctx: Context) -> Endpoint | Sequence[Endpoint]:
        point = int.from_bytes(sha256((ctx.session or ctx.run_id).encode()).digest()[:6]) / 2**48 * total
        for model, weight in weighted:
            if (point := point - weight) < 0:
                return model
        return weighted[-1][0]

    return pick


class Models:
    """The endpoints to try, in order. Only the last is retried: for the others, the next is the retry."""

    def __init__(self, model: Model, on_error: OnError | None) -> None:
        self._on_error = on_error
        self._pick = caller(model, None) if callable(model) else None
        self.fixed = None if callable(model) else self._choices(model)

    async def pick(self, ctx: Context) -> list[Choice]:
        assert self._pick is not None
        return self._choices(await self._pick(ctx, ctx))

    def _choices(self, model: object) -> list[Choice]:
        endpoints: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        if not endpoints or not all(isinstance(endpoint, Endpoint) for endpoint in endpoints):
            raise UsageError(
                "a model is an Endpoint(base_url, model), a list of them, or a function that picks"
            )
        choices = []
        for position, endpoint in enumerate(endpoints, 1):
            step = Step(
                kind="model",
                name="model",
                action=_complete,
                codec=_REPLIES,
                timeout=endpoint.timeout,
                on_error=self._on_error if position == len(endpoints) else "escalate",
                circuit=f"{endpoint.url} {endpoint.model}",
            )
            choices.append((endpoint, step, b'{"model":%b' % encode(endpoint.name)))
        return choices


@dataclass(slots=True)
class Call:
    """One request, and the listener to its reply."""

    agent: str
    labels: bytes  # the opening of its outcome
    endpoint: Endpoint
    messages: list[bytes]
    tools: bytes
    schema: bytes
    voice: Voice
    speaks: bool
    floor: int  # tokens that the prompt is known to have
    meter: Meter | None
    received: int = 0  # characters
    estimate: tuple[int, int] = (0, 0)  # tokens in and out that the meter has been charged for it

    def text(self, text: str, /) -> None:
        self.received += len(text)
        if self.speaks:
            self.voice.say(text)
        if self.meter is not None:
            self._meter_stream(self.meter)

    def reasoning(self, text: str, /) -> None:
        self.received += len(text)
        self.voice.think(text)
        if self.meter is not None:
            self._meter_stream(self.meter)

    def calls_begin(self) -> None:
        self.voice.flush()

    def prompt_tokens(self) -> int:
        return max(self.floor, (sum(map(len, self.messages)) + len(self.tools)) // BYTES_PER_TOKEN)

    def charge(self, meter: Meter, tokens_in: int, tokens_out: int, cached: int = 0) -> None:
        """Make these the tokens that this call counts for."""
        meter.add(self.endpoint, tokens_in - self.estimate[0], tokens_out - self.estimate[1], cached)
        self.estimate = tokens_in, tokens_out

    def _meter_stream(self, meter: Meter) -> None:
        self.charge(meter, self.estimate[0], self.received // BYTES_PER_TOKEN)
        left, limit = meter.allowance(self.endpoint)
        if left < 0:
            self.voice.run.halt(meter.budget.exceeded(limit))


async def _complete(ctx: Context, call: Call) -> Reply:
    run, meter, cap, limit = ctx.run, ctx.run.meter, None, ""
    call.voice.begin_call()
    call.received, call.estimate = 0, (0, 0)
    if meter is not None:
        call.charge(meter, call.prompt_tokens(), 0)
        try:
            left, limit = meter.allowance(call.endpoint)
        except UsageError as error:
            raise run.stop("failed", error) from None
        if left <= 0:
            raise run.stop("terminated", run.budget.exceeded(limit, ", which the next model call would pass"))
        cap = left if left < (call.endpoint.max_tokens or MAX_CAP) else None
    try:
        reply = await run.host.client.complete(
            call.endpoint,
            call.messages,
            tools=call.tools,
            response_format=call.schema,
            max_tokens=cap,
            listener=call,
        )
    except (ModelError, asyncio.CancelledError) as error:
        _note_failure(ctx, call, getattr(error, "reply", None))
        if cap is not None and isinstance(error, TruncatedReply):
            raise run.stop("terminated", run.budget.exceeded(limit)) from error
        raise
    run.yielded = monotonic()  # the loop has had its turn, so the next step need not give it one
    if meter is not None:
        call.charge(meter, reply.input_tokens, reply.output_tokens, reply.cached_tokens)
    return reply


def _note_failure(ctx: Context, call: Call, partial: Reply | None) -> None:
    """A call that fails has still spent tokens, and may have been heard."""
    tokens = (0, 0, 0)
    if partial is not None:
        tokens = partial.input_tokens, partial.output_tokens, partial.cached_tokens
    elif call.received:
        tokens = call.prompt_tokens(), call.received // BYTES_PER_TOKEN + 1, 0
    if call.meter is not None:
        call.charge(call.meter, *tokens)
    ctx.notes = {"agent": call.agent}
    if any(tokens):
        estimated = partial is None or partial.estimated
        ctx.notes["usage"] = dict(
            zip(("input", "output", "cached"), tokens, strict=True), estimated=estimated
        )
        if call.endpoint.price is not None:
            ctx.notes["cost"] = f"{call.endpoint.price.cost(*tokens):f}"
    if call.voice.delivered:
        ctx.notes["text"] = "".join(call.voice.delivered)


class _Replies(Codec):
    def store(self, value: Any, argument: Call) -> tuple[Any, bytes]:
        if not isinstance(value, Reply):  # a policy's default answer
            message = text_message("assistant", value if isinstance(value, str) else encode(value).decode())
            value = Reply.decode(
                b'{"message":%b,"usage":{"input":0,"output":0},"first_token_us":0}' % message
            )
            if argument.speaks and value.text:
                argument.voice.say(value.text)
        labels, price = argument.labels, argument.endpoint.price
        if price is not None:
            cost = price.cost(value.input_tokens, value.output_tokens, value.cached_tokens)
            labels += b'"cost":"%b",' % f"{cost:f}".encode()
        return value, labels + value.encode()[1:]

    def ignored(self, argument: Call) -> tuple[Any, bytes]:
        return self.store("", argument)

    def dump(self, value: Reply) -> bytes:
        return value.encode()

    def load(self, data: bytes) -> Reply:
        return Reply.decode(data)


_REPLIES = _Replies()
