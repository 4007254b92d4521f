"""Time travel, replay, forks and reports, on graphs and pipelines."""

import asyncio
import json
from dataclasses import asdict, dataclass, field, replace

import pytest

from pyharness import END, Agent, Context, Graph, Pipeline, Restart, ToolError, audit
from pyharness.errors import UsageError
from pyharness.journal import read_events
from pyharness.testing import assert_replays
from tests.test_replay import diverges, done, nothing_done
from tests.test_report import Page

__all__ = ["nothing_done"]


@dataclass(frozen=True)
class State:
    n: int = 0
    log: tuple[str, ...] = ()
    seen: dict[str, int] = field(default_factory=dict)


async def hit(state: State) -> State:
    done.append(state.n)
    return State(state.n + 1, (*state.log, f"hit {state.n}"), state.seen | {str(state.n): state.n})


def rally(until=4, effect="read", ping=hit, **options):
    graph = Graph("rally", State, start="ping", effect=effect).add("ping", ping, to="pong", **options)
    return graph.add("pong", hit, to=["ping", END], route=lambda state: END if state.n >= until else "ping")


def plain(state):
    return json.loads(json.dumps(asdict(state)))


def content(*, when=lambda words: len(words) > 5, until=lambda draft: len(draft) > 2, extra=False):
    async def split(text: str) -> list[str]:
        done.append("split")
        return text.split()

    async def shout(words: str) -> str:
        await asyncio.sleep(0.01 if words == "a" else 0)
        if words == "bad":
            raise ToolError("no")
        return words.upper()

    async def polish(text: str = "") -> str:
        return text + "!"

    async def fail() -> str:
        raise ToolError("no")

    flow = Pipeline("content", effect="read").add("words", split)
    flow.add("loud", shout, after="words", each="words", on_error="skip")
    flow.add("gaps", shout, after="words", each="words", on_error="ignore")
    flow.add("long", polish, after="words", when=when)
    flow.add("draft", polish, after="loud", until=until, max_rounds=9, carry="text")
    flow.add("lost", fail, on_error="skip").add("ignored", fail, on_error="ignore")
    return flow.add("extra", polish, after="draft") if extra else flow


async def test_a_graphs_state_is_known_after_each_event(harness):
    result = await harness.run(rally(), State())
    expected = State()
    for event in read_events(result.record):
        expected = await hit(expected) if event.type == "finished" else expected
        assert (await audit.run_at(harness.store, result.run_id, event.seq)).state == plain(expected)
    assert expected == result.output != State()


@pytest.mark.parametrize("text", ["a b bad c d e f g h i j k", ""])
async def test_a_pipelines_outputs_are_those_of_its_result_and_its_data_set(harness, tmp_path, text):
    result = await harness.run(content(), text)
    assert (await audit.run_at(harness.store, result.run_id, -1)).state == result.output
    await audit.export_dataset(harness.store, tmp_path / "cases")
    assert json.loads((tmp_path / "cases").read_text())["expected"] == result.output
    assert_replays(content(), harness.store)


async def test_a_nested_graph_is_travelled_replayed_forked_and_drawn(harness, tmp_path):
    def outer(until):
        return Pipeline("outer", effect="read").add("play", rally(until))

    result = await harness.run(outer(4), State())
    then = await audit.run_at(harness.store, result.run_id, -1)
    assert then.states["play#0/rally#0"] == then.state["play"] == plain(result.output["play"])
    assert (await diverges(outer(2), harness))[:2] == ("play#0/rally#0/pong#0", "route")
    fork = await harness.fork(outer(4), result.run_id, "play#0/rally#0/pong#0", state={"n": 9})
    assert fork.output["play"].log == ("hit 0", "hit 9")
    with pytest.raises(UsageError, match="given by its caller"):
        await harness.fork(outer(4), result.run_id, "play#0/rally#0/ping#0", state={"n": 9})
    await audit.write_report(harness.store, tmp_path / "r.html", run_id=fork.run_id)
    assert "play#0/rally#0 ping ping finished pong pong finished END" in Page(tmp_path / "r.html").text


@pytest.mark.parametrize("effect", ["read", "write"])
async def test_a_replay_asks_todays_routers_and_runs_no_node(harness, effect):
    await harness.run(rally(effect=effect), State())
    done.clear()
    assert_replays(rally(effect=effect), harness.store)
    assert await diverges(rally(2, effect), harness) == ("pong#0", "route", '"ping"', '"END"')
    assert await diverges(rally(6, effect), harness) == ("pong#1", "route", '"END"', '"ping"')
    assert done == []


async def test_a_replay_applies_todays_use_of_an_agents_answer(harness, server):
    def graph(n):
        agent = Agent("judge", server.endpoint)
        return rally(2, ping=agent, input=lambda state: "?", output=lambda state, _: replace(state, n=n))

    server.add("Yes")
    await harness.run(graph(1), State())
    assert_replays(graph(1), harness.store)
    assert (await diverges(graph(5), harness))[:2] == ("ping#0", "output")


@pytest.mark.parametrize(
    ("change", "step", "what"),
    [
        ({"when": lambda words: True}, "long#0", "route"),
        ({"until": lambda draft: len(draft) > 1}, "draft#0/draft#2", "steps"),
        ({"until": lambda draft: len(draft) > 3}, "draft#0/draft#3", "steps"),
        ({"extra": True}, "extra#0", "steps"),
    ],
)
async def test_a_replay_asks_todays_conditions(harness, change, step, what):
    await harness.run(content(), "a b")
    assert (await diverges(content(**change), harness))[:2] == (step, what)
    assert done == ["split"]


async def test_a_stage_that_is_now_skipped_diverges(harness):
    await harness.run(content(when=lambda words: True), "a b")
    assert (await diverges(content(), harness))[:2] == ("long#0", "steps")


async def test_graphs_that_were_approved_or_escalated_or_looped_replay(harness):
    async def gated(ctx: Context, state: State) -> State:
        return await ctx.call(rally(), state)

    async def hand_over(ctx: Context, state: State) -> State:
        ctx.escalate("help")

    async def stay(state: State) -> State:
        return state

    looping = Graph("rally", State, start="ping").add("ping", stay, to=["ping", END], route=lambda _: "ping")
    for graph in (rally(ping=gated, approval=True), rally(ping=hand_over), looping):
        result = await harness.run(graph, State())
        for pending in result.pending:
            await harness.decide(result.run_id, pending.id, "approve", by="supervisor")
            assert (await harness.resume(graph, result.run_id)).output.n == 5
        assert_replays(graph, harness.store, result.run_id)
        assert "n" in (await audit.run_at(harness.store, result.run_id, -1)).state


@pytest.mark.parametrize(
    ("step", "log"), [("ping#0", ("new", "hit 7", "hit 8")), ("pong#1", ("new", "hit 7"))]
)
async def test_a_fork_takes_a_changed_state(harness, step, log):
    parent = await harness.run(rally(), State())
    fork = await harness.fork(rally(), parent.run_id, step, state={"n": 7, "log": ["new"]})
    assert fork.output.log == log
    assert (await audit.run_at(harness.store, fork.run_id, -1)).state == plain(fork.output)
    assert_replays(rally(), harness.store, fork.run_id)
    with pytest.raises(UsageError, match="no field 'm'"):
        await harness.fork(rally(), parent.run_id, step, state={"m": 7})


async def test_a_fork_of_a_graph_that_writes_stops_at_the_first_write(harness):
    parent = await harness.run(graph := rally(effect="write"), State())
    done.clear()
    fork = await harness.fork(graph, parent.run_id, "ping#1")
    assert (fork.error.kind, done) == ("blocked", [])
    assert (await harness.fork(graph, parent.run_id, "ping#1", writes=True)).output == parent.output
    assert done == [2, 3]


async def test_a_fork_keeps_a_node_that_succeeded_on_its_second_try(harness):
    async def flaky(state: State) -> State:
        if not done:
            done.append("failed")
            raise OSError
        return await hit(state)

    graph = rally(ping=flaky, on_error={OSError: Restart(delay=0)})
    parent = await harness.run(graph, State())
    assert (await harness.fork(graph, parent.run_id, "pong#0")).output == parent.output


async def test_a_pipeline_forks_from_each_of_its_steps(harness):
    parent = await harness.run(content(), "a bad c")
    for step in parent.steps:
        assert (await harness.fork(content(), parent.run_id, step.path)).output == parent.output


async def test_the_report_draws_statuses_and_visits(harness, tmp_path):
    await harness.run(rally(), State())
    await harness.run(content(), "a b")
    await audit.write_report(harness.store, tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert "ping finished, 2 visits" in page.text and "long long skipped" in page.text
    assert "lost lost fell back" in page.text and {"svg", "path"} <= page.tags
