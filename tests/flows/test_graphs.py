import asyncio
import gc
import json
import subprocess
import sys
import weakref
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel, ConfigDict, Field

from pyharness import END, Agent, Budget, Context, Default, Graph, Harness, Restart, ToolError, audit, errors
from pyharness._core import read_events
from pyharness.audit.travel import states_in


@dataclass(frozen=True)
class State:
    n: int = 0
    said: tuple[str, ...] = ()
    log: list[str] = field(default_factory=list)
    rows: list[dict] = field(default_factory=list)
    index: dict[str, Decimal] = field(default_factory=dict)
    extra: Any = None


async def count(state):
    return replace(state, n=state.n + 1)


async def stay(state):
    return state


def rally(node=count, until=4, **options):
    graph = Graph("rally", State, start="ping", effect="read").add("ping", node, to=["pong"], **options)
    return graph.add("pong", node, to=["ping", END], route=lambda state: END if state.n >= until else "ping")


def single(node, state=State, **options):
    return Graph("one", state, start="a", effect="read").add("a", node, to=END, **options)


def changes(result):
    events = read_events(result.record)
    return [json.loads(e.payload) for e in events if e.kind == "node" and e.type == "finished"]


async def test_each_outcome_holds_only_the_change_and_the_route(harness):
    async def speak(state):
        state.log.append("in place")
        state.rows.append({"n": state.n})
        state.index[f"k{state.n}"] = Decimal("1.10")
        return replace(state, n=state.n + 1, said=(*state.said, "hi"))

    graph, first = rally(speak), State(said=("old",))
    result = await harness.run(graph, first)
    added = {"said": ["hi"], "log": ["in place"], "rows": [{"n": 3}], "index": {"k3": "1.10"}}
    assert changes(result)[-1] == {"set": {"n": 4}, "add": added, "to": "END"}
    assert (await harness.resume(graph, result.run_id)).output == result.output
    assert len(result.output.log) == 4
    assert first == State(said=("old",))
    assert await audit.replay(graph, harness.store, result.run_id) == []


async def test_a_change_deep_in_a_field_is_not_lost(harness):
    def edit(state):
        state.rows[0]["seen"] = True
        state.log[0] = "b"
        return state

    result = await harness.run(single(edit), State(rows=[{}], log=["a"]))
    assert (await harness.resume(single(stay), result.run_id)).output == State(
        rows=[{"seen": True}], log=["b"]
    )


@pytest.mark.parametrize("policy", [Restart(delay=0), "ignore", Default({"n": 0})])
async def test_what_a_failed_attempt_changed_in_place_is_undone(harness, policy):
    failures = [OSError()]

    async def flaky(state):
        if failures:
            state.log.append("half")
            state.rows.append({})
            raise failures.pop()
        return state

    graph = Graph("g", State, start="a", effect="read").add("a", stay, to="b")
    assert (await harness.run(graph.add("b", flaky, to=END, on_error=policy), State())).output == State()


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ({"a": ["typo"]}, 'a leads to "typo"'),
        ({"a": [END], "b": [END]}, "no edge leads from a to b"),
        ({"a": ["b", END], "b": ["c"], "c": ["b"]}, "no way to the end from b, c"),
        ({"b": [END]}, "start='a' is no node"),
        ({}, "is empty"),
    ],
)
async def test_an_unsound_graph_is_refused_before_it_runs(harness, edges, message):
    graph = Graph("g", State, start="a")
    for name, to in edges.items():
        graph.add(name, stay, to=to, route=str)
    with pytest.raises(errors.UsageError, match=message):
        await harness.run(graph, State())
    assert await harness.store.runs() == []


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: single(stay).add("a", stay, to=END), "already"),
        (lambda: single(stay).add("b", stay, to=["a", END]), "route="),
        (lambda: single(stay, route=stay), "plain, quick function"),
        (lambda: single(lambda a, b: a), "one argument"),
        (lambda: single(stay, output="typo"), "no field 'typo'"),
        (lambda: single(stay, state=dict), "frozen"),
    ],
)
def test_a_mistake_shows_where_it_is_made(build, message):
    with pytest.raises(errors.UsageError, match=message):
        build()


@pytest.mark.parametrize(
    ("route", "message"), [(lambda s: "c", "targets are b, END"), (lambda s: 1 / 0, "Zero")]
)
async def test_a_write_whose_router_fails_is_done_and_is_not_repeated(harness, route, message):
    calls = []

    def build(route):
        graph = Graph("g", State, start="a").add("b", count, to=END)
        return graph.add("a", lambda s: calls.append(1) or replace(s, n=5), to=["b", END], route=route)

    result = await harness.run(build(route), State())
    assert (result.status, result.pending, changes(result)) == ("failed", [], [{"set": {"n": 5}}])
    assert message in str(result.error)
    assert (await harness.resume(build(lambda s: "b"), result.run_id)).output.n == 6
    assert (await harness.resume(build(lambda s: END), result.run_id)).output.n == 6
    assert calls == [1]


@pytest.mark.parametrize("names", [("charge", "ship"), ("pay", "send")])
async def test_a_renamed_node_stops_a_resume(harness, names):
    calls = []

    def build(first, second):
        graph = Graph("g", State, start=first).add(first, lambda s: calls.append(1) or s, to=second)
        return graph.add(second, lambda s: calls.append(2) or s, to=END, approval=True)

    waiting = await harness.run(build("pay", "ship"), State())
    assert waiting.pending[0].arguments["n"] == 0
    result = await harness.resume(build(*names), waiting.run_id)
    assert isinstance(result.error, errors.ReplayMismatch)
    await harness.decide(waiting.run_id, waiting.pending[0].id, "approve", by="me")
    assert calls == [1]
    assert (await harness.resume(build("pay", "ship"), waiting.run_id)).status == "completed"
    assert calls == [1, 2]


@pytest.mark.parametrize(("given", "n"), [(None, 0), ({"n": 7}, 7), (State(n=8), 8)])
async def test_a_settled_write_gives_its_changes(harness, given, n):
    graph = single(lambda state: 1 / 0, effect="write")
    result = await harness.run(graph, State(said=("x",)))
    await harness.decide(result.run_id, result.pending[0].id, "happened", by="me", result=given)
    assert (await harness.resume(graph, result.run_id)).output.n == n


async def test_a_late_outcome_does_not_change_the_state(harness):
    go, done = asyncio.Event(), asyncio.Event()

    async def slow(state):
        await go.wait()
        state.log.append("late")
        done.set()
        return replace(state, n=99)

    async def after(state):
        go.set()
        await done.wait()
        return await count(state)

    graph = Graph("g", State, start="a").add("a", slow, to="b", timeout=0.5, on_error="ignore")
    result = await harness.run(graph.add("b", after, to=END), State())
    assert result.output == (await harness.resume(graph, result.run_id)).output == State(n=1)


async def test_the_same_node_with_the_same_state_is_a_loop(harness):
    async def toggle(state):
        return replace(state, said=() if state.said else ("on",))

    result = await harness.run(rally(toggle), State())
    assert (result.status, len(result.steps)) == ("terminated", 2)
    assert isinstance(result.error, errors.LoopDetected)
    assert "ping -> pong -> ping" in result.error.message
    polled = await harness.run(rally(stay, polling=True), State(), budget=Budget(max_steps=20))
    assert "Budget(max_steps=" in polled.error.message


async def test_a_bounded_loop_takes_its_way_out(harness):
    result = await harness.run(rally(until=99, max_visits=3, otherwise=END), State())
    assert result.output.n == 6
    result = await harness.run(rally(stay, max_visits=3), State())
    assert (result.status, len(result.steps)) == ("terminated", 6)
    assert "max_visits=3" in result.error.message


@pytest.mark.parametrize("change", [{"extra": object()}, {"extra": (1,)}, {"n": "many"}, {"said": (1,)}])
async def test_state_that_cannot_be_stored_is_refused_by_field_name(harness, change):
    result = await harness.run(single(lambda state: replace(state, **change)), State())
    assert isinstance(result.error, errors.Unstorable)
    assert f"field {next(iter(change))}" in result.error.message
    with pytest.raises(errors.UsageError, match=f"field {next(iter(change))}"):
        await harness.run(single(stay), State(**change))


class Line(BaseModel, frozen=True):
    price: Decimal


class Order(BaseModel):
    model_config = ConfigDict(frozen=True)
    total: float = Field(0, alias="Total", ge=0)
    lines: tuple[Line, ...] = ()


async def test_a_pydantic_state_is_checked_and_read_back(harness):
    def add(order):
        return order.model_copy(update={"total": 2, "lines": [Line(price=Decimal("1.50"))]})

    result = await harness.run(single(add, Order), Order())
    again = await harness.resume(single(add, Order), result.run_id)
    assert repr(result.output) == repr(again.output) == repr(Order(Total=2.0, lines=(Line(price="1.50"),)))
    result = await harness.run(single(lambda o: o.model_copy(update={"total": -1}), Order), Order())
    assert "field total" in result.error.message


async def test_an_agent_is_a_node_and_its_output_is_kept_over_a_resume(harness, server):
    def use(state, ctx: Context):
        if not ctx.deps:
            raise ToolError("not yet")
        return replace(state, extra=str(ctx.outputs["pricer"].price))

    agent = Agent("pricer", server.endpoint, output=Line)
    graph = Graph("g", State, start="ask").add("use", use, to=END)
    graph.add("ask", agent, to="use", input=lambda s: s.said[0], output=lambda s, line: replace(s, n=1))
    server.add('{"price": "2.5"}')
    result = await harness.run(graph, State(said=("how much?",)))
    assert server.requests[0]["messages"][-1]["content"] == "how much?"
    final = (await harness.resume(graph, result.run_id, deps=True)).output
    assert (final.n, final.extra, len(server.requests)) == (1, "2.5", 1)


async def test_a_graph_is_a_node_of_another_and_is_drawn(harness):
    graph = single(rally())
    result = await harness.run(graph, State())
    assert result.output.n == 4
    shapes = [json.loads(e.payload)["nodes"] for e in read_events(result.record) if b'"edges"' in e.payload]
    assert shapes == [["a"], ["ping", "pong"]]
    assert '["a: finished"]' in graph.mermaid(result)
    assert "n0 --> n1\n    n1 --> n0\n    n1 --> done" in rally().mermaid()


async def test_a_mask_reaches_the_state_and_storage_still_follows_the_change():
    graph = rally(lambda s: replace(s, n=s.n + 1, said=(*s.said, "pin 1234")))
    async with Harness(":memory:", mask=lambda text: text.replace("1234", "****")) as harness:
        result = await harness.run(graph, State())
    assert changes(result)[-1]["add"] == {"said": ["pin ****"]}
    assert result.output.said == ("pin ****",) * 4


async def test_a_node_can_escalate(harness):
    graph = single(lambda state, ctx: ctx.escalate("too large"), effect="write")
    result = await harness.run(graph, State())
    assert (result.escalation.reason, result.pending) == ("too large", [])
    assert states_in(result.record)[""]["n"] == 0


def test_a_graph_that_its_router_refers_to_is_collected():
    def build():
        graph = single(stay, route=lambda state: graph.name)
        graph.check()
        return weakref.ref(graph)

    reference = build()
    gc.collect()
    assert reference() is None


CRASH = """
import os, sys
from dataclasses import dataclass
from pyharness import END, Graph, Harness
@dataclass(frozen=True)
class State:
    n: int = 0
def pay(state):
    print(state.n, flush=True)
    return os.kill(os.getpid(), 9) if state.n == 2 else State(state.n + 1)
graph = Graph("g", State, start="pay")
graph.add("pay", pay, to=["pay", END], route=lambda state: "pay" if state.n < 4 else END)
with Harness(sys.argv[1]) as h:
    [pending] = h.run_sync(graph, run_id="r").pending
    h.wait(h.decide("r", pending.id, "happened", by="me", result={"n": 3}))
    print(h.wait(h.resume(graph, "r")).output)
"""


def test_no_write_is_repeated_after_a_kill(db):
    runs = [subprocess.run([sys.executable, "-c", CRASH, db], capture_output=True, text=True) for _ in "ab"]
    assert [run.stdout.split() for run in runs] == [["0", "1", "2"], ["3", "State(n=4)"]]
