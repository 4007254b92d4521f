"""State machines: named nodes over a frozen state. Rust holds the table and finds what each node changed."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from inspect import iscoroutinefunction
from operator import attrgetter
from typing import Any, Self, Unpack

from pyharness._core import Machine, Position
from pyharness.errors import Terminated, UsageError
from pyharness.flows.flow import END, Flow, Shape, Target, check_count, check_plain, names
from pyharness.flows.state import States
from pyharness.kernel.codec import Codec
from pyharness.kernel.context import Context
from pyharness.kernel.recall import mismatch
from pyharness.kernel.step import Effect, Step, perform
from pyharness.kernel.tool import Options, Tool

Action = Callable[[Context, Position], Awaitable[Any]]


@dataclass(frozen=True)
class Node:
    tool: Tool[..., Any]
    to: list[str]
    route: Callable[[Any], str] | None
    max_visits: int | None
    otherwise: str | None
    input: Callable[[Any], Any] | None
    output: Callable[[Any, Any], Any] | None


class Graph(Flow):
    kind = "graph"

    def __init__(
        self,
        name: str,
        state: type,
        *,
        start: str,
        effect: Effect = "write",
        version: str | None = None,
        description: str = "",
        fallback: str | None = None,
    ) -> None:
        super().__init__(name, effect, version, description, fallback)
        self.start, self.accepts = start, States(state)
        self._nodes: dict[str, Node] = {}

    def add(
        self,
        name: str,
        node: Target,
        /,
        *,
        to: str | Iterable[str],
        route: Callable[[Any], str] | None = None,
        max_visits: int | None = None,
        otherwise: str | None = None,
        input: str | Callable[[Any], Any] | None = None,
        output: str | Callable[[Any, Any], Any] | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Add a node, which takes the state and returns the next. `route(state)` picks one of `to`.

        A move to a node that has had its `max_visits` goes to `otherwise`. A node that knows nothing of the
        state, such as an agent, gets `input` and gives `output`: each is a field's name or a function.
        """
        tool, targets = self._declare(name, node, options), names(to)
        if len(targets) != 1 and not (targets and route):
            raise UsageError(f"{name} has {len(targets)} targets: give to= one, or several and a route=")
        if otherwise is not None and max_visits is None:
            raise UsageError(f"otherwise= of {name} is taken after max_visits=: give that too")
        check_count(max_visits, "max_visits")
        if isinstance(input, str):
            input = attrgetter(self._field(input))
        if isinstance(output, str):
            output = partial(self._set, self._field(output))
        for option, function in (("route", route), ("input", input), ("output", output)):
            check_plain(function, option)
        self._check_contract(tool, takes_state=input is None, gives_state=output is None)
        self._tools[name] = tool
        self._nodes[name] = Node(tool, targets, route, max_visits, otherwise, input, output)
        return self

    def _field(self, name: str) -> str:
        if name not in (fields := [field.name for field in self.accepts.fields]):
            raise UsageError(f"the state of {self.name} has no field {name!r}, only {fields}")
        return name

    def _set(self, field: str, state: Any, value: Any) -> Any:
        return self.accepts.merge(state, {field: value})

    def _check_contract(self, tool: Tool[..., Any], *, takes_state: bool, gives_state: bool) -> None:
        inner, state = tool.inner, self.accepts.annotation
        if inner and takes_state and inner.accepts.annotation not in (state, Any):
            raise UsageError(f"{tool.name} does not take a {state.__name__}: say what it gets with input=")
        if inner and gives_state and inner.step.codec.annotation not in (state, Any):
            raise UsageError(f"{tool.name} gives no {state.__name__}: say where its result goes with output=")
        if not tool.takes_one:
            raise UsageError(f"{tool.name} must take one argument, the state, and may also take `ctx`")

    def _ordered(self) -> dict[str, Node]:
        if self.start not in self._nodes:
            raise UsageError(f"start={self.start!r} is no node: there are {[*self._nodes]}")
        return {self.start: self._nodes[self.start]} | self._nodes

    def _shape(self) -> Shape:
        nodes = self._ordered()
        ends = {name: names([*node.to, *filter(None, [node.otherwise])]) for name, node in nodes.items()}
        return [*nodes], [(name, target) for name in nodes for target in ends[name]]

    def _build(self) -> tuple[Callable[[Context, Any], Awaitable[Any]], Any]:
        nodes, states = self._ordered(), self.accepts
        table = [
            (name, node.to, node.max_visits, node.otherwise, node.tool.options.get("polling", False))
            for name, node in nodes.items()
        ]
        machine = Machine(table, [node.route for node in nodes.values()], states)
        moves = _Moves(machine, states)
        steps = [_step(node, moves, self.effect) for node in nodes.values()]
        steps += [
            Step(kind="node", name=f"{name}:route", action=_stay, codec=moves, on_error="escalate")
            for name in nodes
        ]
        agents = {name: node.tool.inner.step for name, node in nodes.items() if node.tool.inner}

        async def walk(ctx: Context, state: Any) -> Any:
            position = machine.begin(state)
            try:
                while (move := position.enter()) is not None:
                    step, visit, shown = steps[move[0]], move[1], None
                    if ctx.past:
                        _catch_up(ctx, f"{ctx.prefix}{step.name}#{visit}", agents.get(step.name))
                    if step.gates:
                        shown = ctx.as_recorded(step, visit, states, states.dump(position.state))
                    position = await perform(ctx, step, visit, position, shown)
            except Terminated as error:
                raise ctx.run.stop("terminated", error) from None
            if ctx.past:
                raise mismatch(ctx, f"the step {next(iter(ctx.past))}", END)
            return position.state

        return walk, states.annotation


class _Moves(Codec):
    """A node's result is a state. Its caller gets the next position, and the journal gets the change."""

    def __init__(self, machine: Machine, states: States) -> None:
        super().__init__(states.annotation)
        # The machine's own methods, so that a transition passes through no Python here.
        vars(self).update(store=machine.advance, restore=machine.replay)
        vars(self).update(check=states.check, dump=states.dump, load=states.load)
        self._states = states

    def given(self, value: Any, argument: Position) -> tuple[Any, bytes]:
        return self.store(self._states.changed(argument.take(), value), argument)

    def ignored(self, argument: Position) -> tuple[Any, bytes]:
        return self.given(None, argument)


def _step(node: Node, moves: _Moves, effect: Effect) -> Step:
    tool, pick, fold = node.tool, node.input, node.output
    step = tool.as_step("node", moves, effect=effect)
    call = step.action

    async def adapted(ctx: Context, position: Position) -> Any:
        state = position.take()
        value = await call(ctx, pick(state) if pick else state)
        if tool.inner and ctx.parent:
            ctx.parent.keep(tool.inner.step, value)
        return fold(state, value) if fold else value

    def argument(position: Position) -> tuple[tuple[Any], dict[str, Any]]:
        return (pick(position.state) if pick else position.state,), {}

    gates = step.gates and tool.as_step("node", moves, argument).gates
    if pick or fold or tool.inner:
        return replace(step, action=adapted, gates=gates)
    function = tool.function
    if iscoroutinefunction(function) and not step.may_call:  # the usual node, with no frame to spare
        return replace(step, action=lambda ctx, position: function(position.take()), gates=gates)
    return replace(step, action=lambda ctx, position: call(ctx, position.take()), gates=gates)


async def _stay(ctx: Context, position: Position) -> Any:
    """The action of a routing step: storing the same state asks the router again."""
    return position.state


def _catch_up(ctx: Context, path: str, inner: Step | None) -> None:
    """Before a step of a resumed run. It must be the recorded one, or a renamed write would run twice."""
    assert ctx.past
    if path not in ctx.past:
        raise mismatch(ctx, f"the step {next(iter(ctx.past))}", f"the step {path}")
    child = inner and ctx.run.recorded.get(f"{path}/", {}).get(f"{path}/{inner.name}#0")
    if inner and child and child.state == "finished" and not inner.codec.derived:
        ctx.keep(inner, inner.codec.restore(child.output or b"", None))
