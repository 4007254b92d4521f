"""What an agent does when its model goes round in circles."""

import itertools

import pytest
from probes import Probe, told

from pyharness import Agent, Context, Default, LoopDetector, Text, ToolError
from pyharness.testing import Call, ScriptedEndpoint


def going_round(*names):
    turns = itertools.cycle(names)
    return ScriptedEndpoint(lambda _: Call(next(turns)))


@pytest.mark.parametrize("policy", [None, "ignore", Default("fine")])
@pytest.mark.parametrize("names", ["a", "ab", "abc"])
async def test_a_model_is_warned_once_and_then_the_run_ends_with_the_cycle_named(harness, names, policy):
    probes = [Probe(name, effect="read", on_error=policy) for name in names]
    with going_round(*names) as server:
        run = harness.start(Agent("x", server.endpoint, tools=[probe.tool for probe in probes]), "Go")
        spoken = [event async for event in run if isinstance(event, Text)]
    result = await run
    assert (result.status, result.error.kind, spoken) == (
        "terminated",
        "loop",
        [Text(result.fallback, "fallback")],
    )
    assert all(name in result.error.message for name in names)
    assert sum(len(probe.calls) for probe in probes) == len(names) + 4
    assert ["was not run" in each for each in told(server)].count(True) == 1


async def test_a_model_that_heeds_the_warning_answers(harness, server):
    server.add(*[Call("look")] * 6, "Here you are")
    agent = Agent("x", server.endpoint, tools=[Probe("look", effect="read").tool])
    assert (await harness.run(agent, "Go")).output == "Here you are"


async def test_drifting_arguments_that_meet_one_error_are_a_loop(harness):
    look = Probe("look", ToolError, effect="read")
    with ScriptedEndpoint(lambda request: Call("look", {"item": "a" * len(request["messages"])})) as server:
        assert (await harness.run(Agent("x", server.endpoint, tools=[look.tool]), "Go")).error.kind == "loop"
    assert len(look.calls) == 6


@pytest.mark.parametrize("way", ["progress", "polling", "allowed", "many ids"])
async def test_honest_repetition_raises_no_alarm(harness, server, way):
    results = [f"page {n}" for n in range(12)] if way == "progress" else ["true"]
    probes = [Probe(name, *results, effect="read", polling=way == "polling") for name in "ab"]
    for n in range(12):
        server.add(
            Call("ab"[n % 2 if way == "allowed" else 0], {"item": str(n) if way == "many ids" else ""})
        )
    server.add("Done")
    loops = LoopDetector(allow=[("a", "b")]) if way == "allowed" else None
    agent = Agent("x", server.endpoint, tools=[probe.tool for probe in probes], loops=loops)
    assert (await harness.run(agent, "Go")).output == "Done"
    assert sum(len(probe.calls) for probe in probes) == 12


async def test_the_same_write_twice_in_one_reply_runs_once(harness, server):
    paid = []

    def pay(order: int, amount: int) -> str:
        paid.append(order)
        return "paid"

    server.add([Call("pay", '{"order":7,"amount":5}'), Call("pay", '{"amount": 5, "order": 7}')], "Done")
    await harness.run(Agent("x", server.endpoint, tools=[pay]), "Pay")
    assert (paid, told(server)[0]) == ([7], "paid") and "ran once" in told(server)[1]


async def test_functions_that_call_each_other_are_stopped_before_the_depth_limit(harness):
    async def ping(ctx: Context) -> None:
        await ctx.call(pong)

    async def pong(ctx: Context) -> None:
        await ctx.call(ping)

    error = (await harness.run(ping)).error
    assert error.kind == "loop" and "ping" in error.message and "pong" in error.message


async def test_a_resume_remembers_the_calls_and_the_warning(harness):
    pay = Probe("pay", approval=True)
    with going_round("pay") as server:
        agent = Agent("x", server.endpoint, tools=[pay.tool])
        result = await harness.run(agent, "Go")
        while result.pending:
            await harness.decide(result.run_id, result.pending[0].id, "approve", by="clerk")
            result = await harness.resume(agent, result.run_id)
    assert (result.error.kind, len(pay.calls), len(server.requests)) == ("loop", 5, 7)
