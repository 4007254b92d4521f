"""Runs the tool calls of one reply: reads together, then writes in order. Each gets exactly one result."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from pyharness._core import Loop, LoopDetector, call_result, result_message
from pyharness.agent.toolbox import RESULTS, Offered
from pyharness.agent.voice import Voice
from pyharness.errors import DuplicateWrite, HarnessError, LoopDetected, RepeatedCall, ToolError
from pyharness.kernel.codec import encode, masked
from pyharness.kernel.context import Context
from pyharness.kernel.events import ToolCall, ToolResult
from pyharness.kernel.execution import Waiting
from pyharness.kernel.recall import mismatch
from pyharness.kernel.step import Step, perform

if TYPE_CHECKING:
    from pyharness.agent.agent import Agent


async def _nothing(ctx: Context, argument: Any) -> None:
    """The action of a call that is always refused."""


# A name that a model made up is not a declared name, so it stays out of the step's address.
_UNKNOWN = Step(kind="tool", name="unknown tool", action=_nothing, codec=RESULTS)


@dataclass(slots=True)
class Requested:
    """A call, and what became of it."""

    id: str
    name: str
    index: str
    tool: Offered | None
    step: Step = _UNKNOWN
    input: bytes = b""
    arguments: Any = None
    refusal: HarnessError | None = None
    output: bytes = b""
    ok: bool = False


class Calls:
    """Lasts for a conversation's turn, as its loop detector does."""

    def __init__(self, ctx: Context, voice: Voice, detector: LoopDetector) -> None:
        self.ctx, self.voice, self.detector = ctx, voice, detector
        self.warned = False
        self._loop: Loop | None = None
        self.transfer: str | None = None  # the colleague whom the last reply chose

    async def run(self, agent: "Agent", number: int, calls: list[tuple[str, str, str]]) -> list[bytes]:
        batch, filler, timer = [], None, None
        for position, asked in enumerate(calls):
            batch.append(call := self._prepare(agent, f"{number}.{position}", asked))
            filler = filler or (call.tool.filler if call.tool else None)
        if self.voice.events is not None:
            self.voice.flush()
            if filler := filler or agent.filler:
                timer = self.voice.fill_after(agent.filler_after, filler)
        try:
            await (self._perform(batch[0]) if len(batch) == 1 else self._perform_all(batch))
        finally:
            if timer is not None:
                timer.cancel()
        self.transfer, results = None, []
        for call in batch:
            tool = call.tool if call.ok else None
            if not (tool.polling if tool else isinstance(call.refusal, RepeatedCall)):
                self.detector.record(call.name, call.input, call.output, error=None if call.ok else True)
            if tool and tool.transfers:
                self.transfer = call.arguments[1]["agent"]
            results.append(result_message(call.id, call.output))
        return results

    def _prepare(self, agent: "Agent", index: str, asked: tuple[str, str, str]) -> Requested:
        (call_id, name, text), ctx = asked, self.ctx
        tool = agent.toolbox.tools.get(name)
        call = Requested(call_id, name, index, tool)
        if tool is None:
            if ctx.past and f"{ctx.prefix}{name}#{index}" in ctx.past:
                raise mismatch(ctx, f"a call of the tool {name}", f"only {[*agent.toolbox.tools]}")
            call.input = encode({"name": name, "arguments": text})
            known = ", ".join(agent.toolbox.tools) or "none"
            call.refusal = ToolError(f"there is no tool called {name[:100]!r}. The tools are: {known}")
        else:
            call.step = tool.step
            if ctx.past and f"{ctx.prefix}{_UNKNOWN.name}#{index}" in ctx.past:
                return self._prepare_unknown(call, text)
            try:
                args, kwargs, call.input = tool.parameters.bind(text)
                call.arguments = args, kwargs
            except ToolError as error:
                call.input, call.refusal = encode(text), error
        if ctx.run.mask is not None:
            call.input = masked(call.input, ctx.run.mask)
        if loop := self.detector.check(name, call.input):
            # Without the call that was refused, the same cycle looks shorter.
            if self._loop is not None and {*loop.cycle} < {*self._loop.cycle}:
                loop = self._loop
            self._loop = loop
            if self.warned:
                call.refusal = LoopDetected(f"{loop.message}. {loop.suggestion}")
            else:
                call.refusal = RepeatedCall(
                    f"{loop.message}. This call was not run. Answer with what you have."
                )
        elif ctx.run.overtaken and ctx.parent is None:
            past = (ctx.past or {}).get(f"{name}#{index}")
            if past is None or past.state in ("failed", "not_happened"):
                # Later turns were told that it had not run, and may have made the call themselves.
                call.refusal = ToolError("this call was not run, as the conversation had moved on")
        return call

    def _prepare_unknown(self, call: Requested, text: str) -> Requested:
        """A tool that was added after the model asked for it: the refusal in the journal stands."""
        call.step, call.tool, call.refusal = _UNKNOWN, None, ToolError("there was no such tool")
        call.input = encode({"name": call.name, "arguments": text})
        return call

    async def _perform_all(self, batch: list[Requested]) -> None:
        reads = [call for call in batch if not (call.tool and call.tool.ordered)]
        try:
            await self.ctx.together(lambda _, call: self._perform(call), reads)
        except Waiting:
            waiting = True
        else:
            waiting = False
        hold, seen = False, set()
        for call in batch:
            if call.tool and call.tool.ordered:
                if (call.name, call.input) in seen and call.refusal is None:
                    call.refusal = DuplicateWrite(
                        "this repeats an earlier call of the same reply, so it ran once"
                    )
                seen.add((call.name, call.input))
                try:
                    await self._perform(call, hold)
                except Waiting:
                    hold = True
            hold = hold or not call.output
        if waiting or hold:
            raise Waiting

    async def _perform(self, call: Requested, hold: bool = False) -> None:
        ctx, events, path = self.ctx, self.voice.events, ""
        if events is not None or ctx.past:
            path = f"{ctx.prefix}{call.step.name}#{call.index}"
            past = ctx.past.get(path) if ctx.past else None
            if hold or (past is not None and past.state in ("finished", "failed") and not past.retry):
                events = None
        if events is not None:
            events.put(ToolCall(path, call.name, call.input.decode()))
        try:
            call.output = await perform(
                ctx, call.step, call.index, call.arguments, call.input, call.refusal, hold
            )
            call.ok, call.refusal = True, None
        except HarnessError as error:
            call.refusal, told = error, f"Error: {error.message}"
            self.warned = self.warned or isinstance(error, RepeatedCall)
            if call.tool and call.tool.may_nest:
                told = call_result(ctx.run.journal.data(), f"{ctx.prefix}{call.step.name}#{call.index}")
            call.output = encode(told)
        if events is not None:
            told = from_json(call.output) if call.output.startswith(b'"') else call.output.decode()
            events.put(ToolResult(path, call.name, told, call.ok))
