"""The agent's loop: ask the model, run the tools that it calls, and go on until it answers."""

import asyncio
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from pyharness._core import Reply, text_message
from pyharness.agent import summaries, window
from pyharness.agent.calls import Calls
from pyharness.agent.guards import both
from pyharness.agent.handoffs import in_team
from pyharness.agent.models import Call, Choice
from pyharness.agent.prompt import Rendered
from pyharness.agent.voice import Voice
from pyharness.errors import ContextOverflow, HarnessError, InvalidOutput, ToolError, UsageError
from pyharness.kernel.codec import encode
from pyharness.kernel.context import Context, all_or_none
from pyharness.kernel.step import Step, perform
from pyharness.model import Endpoint

if TYPE_CHECKING:
    from pyharness.agent.agent import Agent

CORRECTIONS = 2  # of an answer that does not fit the output type


async def converse(first: "Agent", ctx: Context, input: Any) -> Any:
    ctx.enter()
    talk = Conversation(first, ctx, input)
    agent = talk.agent
    calls = Calls(ctx, talk.voice, (first.loops or ctx.run.host.settings.loops).fresh())
    team, corrections = [agent.name], 0
    await talk.hand_to(agent)
    guard = both(first.input_guard, agent.input_guard)
    reply = await (talk.ask_while_guarding(guard, input) if guard else talk.ask())
    while True:
        if reply.calls:
            if talk.guarded:
                await talk.guard(None if agent.output.schema else reply.text or None)
            talk.turn += [reply.message, *await calls.run(agent, talk.number, reply.calls)]
            if calls.transfer is not None:
                agent = agent.colleagues[calls.transfer]
                team.append(agent.name)
                if loop := calls.detector.check_chain(team):
                    ctx.escalate(loop.message, priority="high", context={"agents": team, "input": input})
                if agent.input_guard is not None and agent.name not in team[:-1]:
                    await perform(ctx, agent.input_guard, talk.number + 1, input, b"null")
                await talk.hand_to(agent)
            reply = await talk.ask()
            continue
        try:
            answer = agent.output.parse(reply.text) if agent.output.schema else reply.text
        except ToolError as problem:
            if (corrections := corrections + 1) > CORRECTIONS:
                raise InvalidOutput(f"{agent.name} gave no valid output: {problem.message}") from None
            await talk.guard(None)
            talk.turn += [reply.message, text_message("user", agent.output.correction(problem))]
            reply = await talk.ask(answer_only=True)
        else:
            await talk.guard(answer)
            return answer


class Conversation:
    """The messages of one agent's turn, and the requests that are made of them."""

    _choices: list[Choice]
    _prompt: Rendered

    def __init__(self, first: "Agent", ctx: Context, input: Any) -> None:
        run, self.ctx, self.agent, self._first = ctx.run, ctx, first, first
        self._top = ctx.parent is None
        self.voice = Voice(run, audible=ctx.parent is None or first.speak or ctx.parent.speak, top=self._top)
        self._recall()
        if self._top and run.turns and first.colleagues:
            spoke = (turn.agent for turn in reversed(run.turns) if turn.agent and turn.name == first.name)
            self.agent = in_team(first, next(spoke, None))
        self.turn: list[bytes] = []
        if input is not None:
            text = input if isinstance(input, str) else first.accepts.dump(input).decode()
            self.turn.append(text_message("user", text))
        elif not self._earlier:
            raise UsageError(f"{first.name} has nothing to answer: give it an input")
        self._room = run.session.window if run.session and self._top else None
        self._tokens = 0  # of the last prompt
        self.number = -1  # of the latest model call

    def _recall(self) -> None:
        """Whoever speaks to the user has heard them. Any other agent sees only its input."""
        run = self.ctx.run
        self._turns = run.turns
        self._system: list[bytes] = []
        self._earlier: list[bytes] = []
        if self.voice.audible:
            self._earlier = [*run.history, *chain.from_iterable([turn.messages for turn in run.turns])]
            while self._earlier and self._earlier[0].startswith(b'{"role":"system"'):
                self._system.append(self._earlier.pop(0))
        self._packed = self._earlier

    async def hand_to(self, agent: "Agent") -> None:
        ctx, prompt, self.agent = self.ctx, agent.prompt, agent
        self._choices = agent.models.fixed or await agent.models.pick(ctx)
        self._prompt = prompt.fixed if prompt.fixed and ctx.run.mask is None else await prompt.render(ctx)
        self._guard = both(self._first.output_guard, agent.output_guard)
        self.guarded = self._guard is not None
        self._labels = b'{"agent":%b,%b' % (encode(agent.name), b'"guarded":true,' if self._guard else b"")
        known = ctx.run.session is not None and ctx.run.session.prompt == self._prompt.reference
        self._news, self._tokens = self._prompt.reference if known else self._prompt.in_full, 0

    async def ask(self, *, answer_only: bool = False) -> Reply:
        """The model's next reply, from the first endpoint that gives one."""
        ctx, agent, run, voice = self.ctx, self.agent, self.ctx.run, self.voice
        tools = b"" if answer_only else agent.toolbox.encoded
        speaks = voice.audible and not agent.output.schema
        voice.holds += self.guarded
        choices = iter(self._choices)
        endpoint, step, opening = next(choices)
        while True:
            self.number += 1
            if run.overtaken and self._top:
                self._end_unless_recorded()
            messages, dropped = self._messages()
            schema = b"" if tools else agent.output.schema
            call = Call(
                agent.name,
                self._labels,
                endpoint,
                messages,
                tools,
                schema,
                voice,
                speaks,
                self._tokens,
                run.meter,
            )
            news = b',"dropped":%d%b' % (dropped, self._news) if dropped else self._news
            count = (
                len(self._prompt.system) + len(self._system) + len(self._earlier) + len(self.turn) - dropped
            )
            live = not ctx.past
            try:
                reply: Reply = await perform(
                    ctx, step, self.number, call, b'%b,"messages":%d%b}' % (opening, count, news)
                )
            except HarnessError as error:
                if (
                    isinstance(error, ContextOverflow)
                    and not error.spoken
                    and self._shrink(messages, dropped)
                ):
                    continue
                if error.spoken or (choice := next(choices, None)) is None:
                    raise
                endpoint, step, opening = choice
                continue
            if live and self._news:
                self._news = b""
                if run.session is not None:
                    run.session.prompt = self._prompt.reference
            self._tokens = 0 if agent.window else reply.input_tokens
            if run.meter is not None and live and (allowance := run.meter.allowance(endpoint))[0] < 0:
                raise run.stop("terminated", run.budget.exceeded(allowance[1]))
            return reply

    async def ask_while_guarding(self, step: Step, input: Any) -> Reply:
        """The guard overlaps the request, and holds back its text and its calls."""

        async def guard() -> None:
            await perform(self.ctx, step, 0, input, b"null")
            self.voice.release()

        self.voice.holds += 1
        asking = asyncio.create_task(self.ask())
        await all_or_none([asking, asyncio.create_task(guard())])
        return asking.result()

    async def guard(self, output: Any) -> None:
        """Pass the latest reply's text, or the typed answer, through the output guards."""
        if self._guard is not None:
            await perform(self.ctx, self._guard, self.number, output, b"null")
            self.voice.release()

    def _end_unless_recorded(self) -> None:
        past = (self.ctx.past or {}).get(f"model#{self.number}")
        if past is None or past.retry or past.state == "started":
            raise self.ctx.run.stop("completed")

    def _messages(self) -> tuple[list[bytes], int]:
        """What the request holds, and how many earlier messages it leaves out."""
        if self._turns is not self.ctx.run.turns:  # a late report or outcome
            self._recall()
        agent, run, earlier, turn = self.agent, self.ctx.run, self._earlier, self.turn
        system = self._prompt.system + self._system
        if agent.window is None and self._room is None:
            if self.number == 1:  # a second request, so more are likely
                self._packed = window.pack(earlier)
            return [*system, *self._packed, *turn], 0
        summarising = bool(agent.summarise and self._top and run.session)
        summary, covered = summaries.latest(run) if summarising else ("", 0)
        if summary:
            system = [*system, text_message("system", f"Summary of the conversation so far: {summary}")]
        limits = (self._room, agent.window and agent.window * window.BYTES_PER_TOKEN)
        room = min(limit for limit in limits if limit is not None)
        room -= sum(map(len, self._prompt.system + self._system)) + len(agent.toolbox.encoded)
        rest, recent = sum(map(len, turn)) + len(summary), earlier[covered:]
        dropped = covered + window.cut(recent, rest, room)
        if summarising and (soon := covered + window.cut(recent, rest, room, ahead=room // 4)) > covered:
            endpoint = agent.summarise if isinstance(agent.summarise, Endpoint) else self._choices[0][0]
            run.afterwards = partial(summaries.summarise, agent, endpoint, run, soon, max(room, 1))
        if agent.window is not None:
            turn = window.shorten_turn(turn, room)
        return [*system, *earlier[dropped:], *turn], dropped + len(self.turn) - len(turn)

    def _shrink(self, sent: list[bytes], dropped: int) -> bool:
        """After an overflow, halve the window. Returns whether that leaves out anything more."""
        size = sum(map(len, sent)) + len(self.agent.toolbox.encoded)
        before, self._room, self._tokens = self._room, size // 2, 0
        while self._messages()[1] <= dropped:
            if self._room == 0:
                self._room = before
                return False
            self._room //= 2
        if self._top and (session := self.ctx.run.session) is not None:
            session.window = self._room
        return True
