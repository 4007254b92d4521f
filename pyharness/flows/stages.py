"""A pipeline's stages as steps: a single call, a map, a loop, or either end of a stream."""

import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Mapping,
)
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from types import GenericAlias
from typing import Any, get_args, get_origin

from pydantic_core import from_json

from pyharness.errors import HarnessError, IllegalTransition, NotReached, Unstorable, UsageError
from pyharness.flows.binding import INPUT, Given, Source, bind
from pyharness.flows.flow import Derived, names
from pyharness.flows.streams import Rewound, Stream
from pyharness.kernel.annotations import is_frozen
from pyharness.kernel.calling import Arguments
from pyharness.kernel.codec import Codec, encode, masked
from pyharness.kernel.context import Context
from pyharness.kernel.failures import as_error
from pyharness.kernel.signatures import unwrap
from pyharness.kernel.step import DEFAULT_TIMEOUT, Effect, Step, perform
from pyharness.kernel.supervision import OnError, Restart
from pyharness.kernel.tool import Tool

_STREAMS = (AsyncIterator, AsyncIterable, AsyncGenerator)


@dataclass(frozen=True, kw_only=True)
class Declared:
    """The arguments of `Pipeline.add`."""

    tool: Tool[..., Any]
    after: list[str]
    inputs: Mapping[str, Given]
    when: Callable[..., Any] | None
    to: list[str]
    each: str | None
    limit: int | None
    until: Callable[[Any], Any] | None
    max_rounds: int
    carry: str | None
    buffer: int
    skips: bool  # a failure makes it a branch that was not taken


@dataclass(slots=True)
class Call:
    """The argument of a stage's step."""

    values: dict[str, Any]
    reads: dict[str, Stream] = field(default_factory=dict)  # by parameter
    writes: Stream | None = None
    last: Any = None  # a loop's latest round
    ignored: bool = False  # it failed, and its policy let that pass


class _Outputs(Codec):
    """A loop or a stream whose failure is ignored gives what it had."""

    def ignored(self, argument: Call) -> tuple[Any, bytes]:
        argument.ignored = True
        return self.given(argument.writes.chunks if argument.writes else argument.last, argument)


class _Arguments(Codec):
    """What a stage is called with, recorded only for a gate: what was approved is what runs."""

    def __init__(self, contracts: Mapping[str, Codec]) -> None:
        self._contracts = contracts

    def dump(self, value: Mapping[str, Any]) -> bytes:
        return encode({name: from_json(self._contracts[name].dump(part)) for name, part in value.items()})

    def load(self, data: bytes) -> dict[str, Any]:
        parts = from_json(data).items()
        return {name: self._contracts.get(name, Codec()).load(encode(part)) for name, part in parts}


class Stage:
    def __init__(
        self, declared: Declared, switches: list[str], stages: Collection[str], effect: Effect
    ) -> None:
        tool, self.declared, self.switches = declared.tool, declared, switches
        self.name, parameters = tool.name, tool.signature.parameters
        self.after = names([*declared.after, *switches])
        if unknown := [name for name in (*declared.after, *declared.to) if name not in stages]:
            raise UsageError(f"{self.name} names {unknown[0]!r}, which is no stage: add it, or mend the name")
        inputs = declared.inputs
        if tool.inner and not inputs and declared.after:
            if len(declared.after) > 1:
                raise UsageError(f'{self.name} follows several stages: give it inputs={{"input": ...}}')
            inputs = {INPUT: declared.after[0]}
        self.sources = bind(self.name, parameters, declared.after, inputs, stages)
        self.when = declared.when and Source(declared.when, stages, f"when= of {self.name}")
        used = [name for source in (*self.sources.values(), self.when) if source for name in source.names]
        self.needs = [name for name in names([*self.after, *used]) if name != INPUT]
        self.parameters = {parameter.name: parameter for parameter in parameters}
        if declared.each not in (None, *self.sources) or declared.carry not in (None, *self.parameters):
            raise UsageError(
                f"each= and carry= of {self.name} must be among its parameters, {[*self.sources]}"
            )
        self.streamed = {
            name: source.whole or ""
            for name, source in self.sources.items()
            if _chunk_type(self.parameters[name].annotation)
        }
        self.contracts = {
            name: Codec(_chunk_type(parameter.annotation) or parameter.annotation)
            for name, parameter in self.parameters.items()
        }
        self.streams = inspect.isasyncgenfunction(unwrap(tool.function)[0])
        self._make_steps(effect)

    def _make_steps(self, effect: Effect) -> None:
        declared, returns = self.declared, self.declared.tool.signature.returns()
        if self.streams:
            self._chunks = Codec(_chunk_type(returns) or Any)
            returns = GenericAlias(list, self._chunks.annotation)
        one = declared.tool.as_step("stage", _Outputs(returns).prepare(), self._unpack, effect)
        self._call = one.action
        if self.streamed and (one.effect != "read" or one.gates):
            raise UsageError(f'{self.name} reads a stream, so it may start again: give it effect="read"')
        if (self.streams or self.streamed) and (declared.each or declared.until):
            raise UsageError(f"{self.name} cannot stream and also have each= or until=: use two stages")
        action = self._read if self.streamed else self._write if self.streams else self._call
        one = replace(
            one, action=self._switch if declared.to else action, timeout=one.timeout or DEFAULT_TIMEOUT
        )
        self.step = self._one = one
        if declared.each:
            item = returns if declared.skips or not one.on_error else returns | None
            items = Derived(GenericAlias(list, item))
            self.step = Step(kind="stage", name=self.name, action=self._map, codec=items, composite=True)
        elif declared.until:
            retries, final = _split(one.on_error)
            self._one = replace(one, on_error=retries)
            self.step = Step(
                kind="stage",
                name=self.name,
                action=self._loop,
                codec=one.codec,
                composite=True,
                on_error=final,
            )
        self.output = Codec(self.step.codec.annotation)
        self.frozen = is_frozen(self.output.annotation)

    async def perform(self, ctx: Context, output: Callable[[str], Any], call: Call) -> Any:
        """An argument that cannot be made, or that breaks the contract, is a failure of this stage."""
        try:
            for name, source in self.sources.items():
                if name in call.reads:
                    continue
                value, parameter = source.get(output), self.parameters[name]
                if value is not None or parameter.default is parameter.empty:
                    call.values[name] = value if name == self.declared.each else self._checked(name, value)
        except Exception as raised:
            return await self.fail(ctx, call, as_error(raised, f"an input of {self.name}", ctx.run.id))
        return await self._perform(ctx, self.step, 0, call)

    def fail(self, ctx: Context, call: Call, error: HarnessError, item: int | None = None) -> Awaitable[Any]:
        """Fail before the function is called, so nothing has happened. The policy has its say."""

        async def action(ctx: Context, call: Call) -> None:
            raise error

        error.retryable = False
        step = self.step if item is None else self._one
        step = replace(step, action=action, effect="read", gates=None, composite=False)
        return self._perform(ctx, step, item or 0, call)

    def _perform(self, ctx: Context, step: Step, index: int, call: Call) -> Awaitable[Any]:
        shown = None
        if step.gates:
            codec = _Arguments(self.contracts)
            shown = ctx.as_recorded(step, index, codec, codec.dump(call.values))
        if ctx.past and (past := ctx.past.get(f"{ctx.prefix}{self.name}#{index}")):
            call.ignored = past.fallback is not None
        return perform(ctx, step, index, call, shown)

    def _checked(self, name: str, value: Any) -> Any:
        try:
            return self.contracts[name].check(value)
        except Unstorable as error:
            hint = "; after a stage that gave nothing, allow None or give a default" if value is None else ""
            raise Unstorable(f"{self.name} cannot take its `{name}`: {error.message}{hint}") from None

    def _unpack(self, call: Call) -> Arguments:
        values = dict(call.values)
        first = [p for p in self.parameters.values() if p.kind is p.POSITIONAL_ONLY]
        return tuple(values.pop(p.name, p.default) for p in first), values

    async def _switch(self, ctx: Context, call: Call) -> Any:
        chosen = await self._call(ctx, call)
        for name in branches(chosen):
            if name not in self.declared.to:
                legal = ", ".join(self.declared.to)
                raise IllegalTransition(
                    f"{self.name} cannot go to {name!r:.200}: its legal targets are {legal}"
                )
        return chosen

    async def _map(self, ctx: Context, call: Call) -> list[Any]:
        each = self.declared.each or ""
        items = call.values.get(each)
        if not isinstance(items, list | tuple | range | None):
            raise Unstorable(f"each= of {self.name} needs a list or a tuple, not a {type(items).__name__}")
        ctx.enter()

        async def one(index: int, item: Any) -> list[Any]:
            own = Call(dict(call.values))
            try:
                own.values[each] = self._checked(each, item)
            except Unstorable as error:
                result = await self.fail(ctx, own, error, index)
            else:
                result = await self._perform(ctx, self._one, index, own)
            return [] if own.ignored and self.declared.skips else [result]

        return [
            result for kept in await ctx.together(one, items or (), self.declared.limit) for result in kept
        ]

    async def _loop(self, ctx: Context, call: Call) -> Any:
        until, carry, values = self.declared.until, self.declared.carry, call.values
        assert until is not None
        ctx.enter()
        for round in range(self.declared.max_rounds):
            last = call.last = await self._perform(ctx, self._one, round, Call(values))
            # A later round in the journal is the verdict on this one, except to a replay.
            if (not ctx.past or ctx.run.stand_in) and until(last):
                return last
            if carry:
                values = values | {carry: self._checked(carry, self.copy(last))}
        raise NotReached(
            f"{self.name} did not meet until= in max_rounds={self.declared.max_rounds}: "
            'allow more, or go on with the last by on_error="ignore"'
        )

    async def _write(self, ctx: Context, call: Call) -> list[Any]:
        stream, codec, mask = call.writes, self._chunks, ctx.run.mask
        assert stream is not None
        stream.restart()
        async with aclosing(await self._call(ctx, call)) as chunks:
            async for chunk in chunks:
                data = codec.store(chunk, None)[1]
                await stream.put(codec.load(masked(data, mask) if mask else data))
        return list(stream.chunks)

    async def _read(self, ctx: Context, call: Call) -> Any:
        async def checked(name: str) -> AsyncIterator[Any]:
            async for chunk in call.reads[name].read(self.name, seen[name]):
                yield self._checked(name, chunk)

        while True:
            seen = {name: stream.chunks for name, stream in call.reads.items()}
            reading = replace(call, values=call.values | {name: checked(name) for name in seen})
            try:
                value = await (self._write if self.streams else self._call)(ctx, reading)
                for stream in call.reads.values():
                    stream.leave(self.name)
                for name, stream in call.reads.items():
                    await stream.settle(self.name, seen[name])
                return value
            except Rewound:
                if ctx.composite:
                    raise NotReached(
                        f"a stream that {self.name} reads began again, after it had called other steps on it"
                    ) from None

    def copy(self, value: Any) -> Any:
        """An output for one taker, who may change it in place."""
        return value if self.frozen or value is None else self.output.load(self.output.dump(value))


def branches(chosen: Any) -> Collection[Any]:
    """What a switch chose: a name, several, or none."""
    return (
        chosen if isinstance(chosen, list | tuple | set | frozenset) else () if chosen is None else [chosen]
    )


def _chunk_type(annotation: Any) -> Any:
    """The T of `AsyncIterator[T]`, and otherwise None."""
    return (*get_args(annotation), Any)[0] if (get_origin(annotation) or annotation) in _STREAMS else None


def _split(on_error: OnError | None) -> tuple[Any, Any]:
    """A policy as the part that tries a round again, and the part that then gives the loop its value."""
    if isinstance(on_error, Mapping):
        halves = {kind: _split(policy) for kind, policy in on_error.items()}
        return {kind: half[0] for kind, half in halves.items()}, {
            kind: half[1] for kind, half in halves.items()
        }
    if isinstance(on_error, Restart):
        return replace(on_error, then="escalate"), on_error.then
    return on_error and "escalate", on_error
