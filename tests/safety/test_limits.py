"""Budgets, supervision, breakers and failover."""

import asyncio
import json
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal

import pytest
from probes import Probe, told, until

from pyharness import (
    END,
    Agent,
    Breaker,
    Budget,
    Context,
    Default,
    Graph,
    Harness,
    Pipeline,
    Price,
    Restart,
    Text,
    ToolError,
    share,
    tool,
)
from pyharness._core import read_events
from pyharness.errors import BudgetExceeded, StepTimeout, UsageError
from pyharness.testing import Call, Cut, Fail, ScriptedEndpoint, Stall

QUICK = Restart(delay=0)


def endless(request):
    return Call("look", {"item": str(len(request["messages"]))})


@pytest.mark.parametrize("policy", [None, "ignore", Default("x"), {BudgetExceeded: QUICK}])
async def test_steps_are_shared_by_all_that_a_run_nests_and_no_policy_hides_the_limit(harness, policy):
    pay = Probe("pay")

    @tool(on_error=policy)
    async def inner(ctx: Context) -> str:
        while True:
            try:
                await pay(ctx)
            except Exception:
                return "swallowed"

    async def outer(ctx: Context) -> str:
        return await ctx.call(inner)

    result = await harness.run(outer, budget=Budget(max_steps=5))
    assert (result.status, len(pay.calls)) == ("terminated", 3) and "max_steps=5" in result.error.message
    assert [step.status for step in result.steps if step.name == "pay"] == ["finished"] * 3


async def test_steps_nesting_and_fan_out_have_finite_defaults(harness):
    look, busy, most = Probe("look", effect="read"), 0, 0

    async def forever(ctx: Context) -> None:
        while True:
            await look(ctx)

    async def deeper(ctx: Context) -> None:
        await ctx.call(deeper)

    @tool(effect="read")
    async def count(item: int) -> None:
        nonlocal busy, most
        most = max(most, busy := busy + 1)
        await until(lambda: most >= 64)
        busy -= 1

    async def wide(ctx: Context) -> None:
        await ctx.map(count, range(200))

    assert "max_steps=1000" in (await harness.run(forever)).error.message
    assert "max_depth=16" in (await harness.run(deeper)).error.message
    assert ((await harness.run(wide)).status, most) == ("completed", 64)


@pytest.mark.parametrize("usage", [True, False])
@pytest.mark.parametrize("limit", [{"max_tokens": 2000}, {"max_cost": "0.002"}])
async def test_tokens_and_cost_end_a_run_whether_or_not_the_server_counts(harness, usage, limit):
    with ScriptedEndpoint(endless, usage=usage, price=Price(1, 1)) as server:
        agent = Agent("a", server.endpoint, tools=[Probe("look", effect="read").tool])
        result = await harness.run(agent, "Go", budget=Budget(**limit))
    assert result.status == "terminated" and next(iter(limit)) in result.error.message
    assert 1500 < result.usage.tokens < 2100 and result.usage.estimated != usage and result.fallback
    assert result.usage.cost == Decimal(result.usage.tokens) / 1_000_000


async def test_calls_in_flight_count_against_the_budget(harness):
    with ScriptedEndpoint(lambda _: Stall()) as server:
        reader = Agent("reader", server.endpoint)

        async def flow(ctx: Context) -> None:
            await ctx.map(reader, ["word " * 300] * 20)

        result = await harness.run(flow, budget=Budget(max_tokens=1000))
    assert result.error.kind == "budget" and len(server.requests) <= 3


async def test_a_reply_that_passes_the_budget_is_cut(harness, server):
    server.add([*["word " * 100] * 100, Stall()])
    result = await harness.run(Agent("a", server.endpoint), "Go", budget=Budget(max_tokens=6000))
    assert "max_tokens" in result.error.message and result.messages[1]["content"].startswith("word")


async def test_a_resume_keeps_the_budget_and_what_was_spent(harness, server):
    agent = Agent("a", server.endpoint, tools=[Probe("pay", approval=True).tool])
    server.add(Call("pay"), "Paid")
    result = await harness.run(agent, "word " * 500, budget=Budget(max_tokens=1000))
    await harness.decide(result.run_id, result.pending[0].id, "approve", by="clerk")
    assert ((await harness.resume(agent, result.run_id)).error.kind, len(server.requests)) == ("budget", 1)


async def test_a_cost_limit_without_a_price_is_an_error(harness, server):
    result = await harness.run(Agent("a", server.endpoint), "Go", budget=Budget(max_cost=1))
    assert "no price" in result.error.message and server.requests == []


@pytest.mark.parametrize("reply", [Stall(), Fail(503, retry_after=50)])
async def test_a_deadline_cuts_a_silent_server_and_a_wait_to_retry(harness, server, reply):
    server.add(reply)
    agent = Agent("a", server.endpoint, on_error=Restart(max_delay=60))
    assert (
        "max_latency_ms" in (await harness.run(agent, "Go", budget=Budget(max_latency_ms=100))).error.message
    )


@pytest.mark.parametrize(
    "limit",
    [
        {"max_steps": None},
        {"max_tokens": -1},
        {"max_cost": "much"},
        {"max_fan_out": 2.5},
        {"max_latency_ms": "5"},
    ],
)
def test_what_is_no_limit_is_refused(limit):
    with pytest.raises(UsageError, match=next(iter(limit))):
        Budget(**limit)


@pytest.mark.parametrize(
    ("policy", "outcome", "calls"),
    [
        ("escalate", "caught", 1),
        ("ignore", None, 1),
        (Default("spare"), "spare", 1),
        ("abort", "failed", 1),
        (Restart(4, delay=0, then=Default("spare")), "spare", 4),
        ({KeyError: "abort", OSError: Default("by type")}, "by type", 1),
        ({KeyError: "abort"}, "caught", 3),
    ],
)
async def test_each_policy(harness, policy, outcome, calls):
    look = Probe("look", OSError, effect="read", on_error=policy)

    async def parent(ctx: Context) -> str | None:
        try:
            return await look(ctx)
        except Exception:
            return "caught"

    result = await harness.run(parent)
    assert (result.status if result.error else result.output, len(look.calls)) == (outcome, calls)


@pytest.mark.parametrize(("attempts", "calls"), [(3, 3), (5, 5)])
async def test_retries_do_not_multiply_and_a_restart_resumes(db, attempts, calls):
    pay, look, seen = Probe("pay"), Probe("look", OSError, effect="read", on_error=QUICK), []

    @tool(on_error=QUICK)
    async def middle(ctx: Context) -> str:
        return await pay(ctx) + await look(ctx)

    @tool(on_error=Restart(attempts, delay=0))
    async def top(ctx: Context) -> str:
        return await ctx.call(middle)

    async with Harness(db, watch_errors=lambda error: seen.append(error.attempts)) as harness:
        error = (await harness.run(top)).error
    assert (len(pay.calls), len(look.calls), seen) == (1, calls, [*range(1, calls + 1)])
    assert (error.kind, error.chain, error.depth, error.attempts) == (
        "failed",
        ("top", "middle", "look"),
        3,
        calls,
    )
    assert error.time and isinstance(error.__cause__, OSError)


async def test_a_step_that_times_out_is_cancelled_and_tried_again(harness):
    look = Probe("look", held=True, effect="read", timeout=0.02, on_error=QUICK)
    assert isinstance((await harness.run(look.tool, "a")).error, StepTimeout)
    assert look.cancelled == len(look.calls) == 3


async def test_the_wait_doubles_with_jitter_and_honours_retry_after(harness, server):
    server.add(*[Fail(503)] * 4, Fail(429, retry_after=0.05), Fail(429, retry_after=30), "Too soon")
    agent = Agent("a", server.endpoint, on_error=Restart(10, delay=0.001, max_delay=0.1))
    result = await harness.run(agent, "Go")
    waits = [json.loads(e.payload)["delay"] for e in read_events(result.record) if e.type == "restarted"]
    assert all(0.0005 * 2**n <= wait < 0.001 * 2**n for n, wait in enumerate(waits[:4]))
    assert (waits[4:], result.error.retry_after) == ([0.05], 30)


async def test_delivered_text_is_never_retried_nor_failed_over(harness, server):
    server.add(["Hal", Cut()], "Again")
    with ScriptedEndpoint(["Again"]) as spare:
        run = harness.start(Agent("a", [server.endpoint, spare.endpoint], fallback=None), "Go")
        assert [event async for event in run] == [Text("Hal")]
    assert ((await run).error.kind, len(server.requests), spare.requests) == ("stream_cut", 1, [])


async def test_five_failures_across_runs_open_a_breaker_and_the_agent_carries_on(harness, server):
    look = Probe("look", OSError, effect="read", on_error="escalate")
    agent = Agent("a", server.endpoint, tools=[look.tool])
    for _ in range(7):
        server.add(Call("look"), "Sorry")
        assert (await harness.run(agent, "Go")).output == "Sorry"
    assert len(look.calls) == 5 and "carry on without it" in told(server)[0]
    assert [key.rpartition(":")[2] for key in harness.open_breakers()] == ["look"]


async def test_refusals_and_old_failures_do_not_open_a_breaker(harness):
    refuses = Probe("refuses", ToolError, breaker=Breaker(failures=1))
    rare = Probe("rare", OSError, breaker=Breaker(failures=2, window=0.01))
    for _ in range(3):
        await harness.run(refuses.tool, "a")
        await harness.run(rare.tool, "a")
        await asyncio.sleep(0.02)
    assert harness.open_breakers() == []


@pytest.mark.parametrize(("probe", "open_after"), [("fine", 0), (OSError, 1), ("cancelled", 1)])
async def test_after_the_cooldown_one_probe_decides(harness, probe, open_after):
    breaker = Breaker(failures=1, cooldown=0)
    look = Probe("look", OSError, probe, "fine", effect="read", on_error="escalate", breaker=breaker)
    await harness.run(look.tool, "opens")
    look.entered.clear()
    look.release.clear()
    probing = harness.start(look.tool, "probes")
    await look.entered.wait()
    assert (await harness.run(look.tool, "refused")).error.kind == "breaker_open"
    probing.cancel() if probe == "cancelled" else look.release.set()
    await probing
    assert len(harness.open_breakers()) == open_after
    look.release.set()
    assert ((await harness.run(look.tool, "next")).output, harness.open_breakers()) == ("fine", [])


async def test_a_dead_endpoint_is_failed_over_and_then_left_alone(harness):
    with ScriptedEndpoint(lambda _: Fail(503)) as dead, ScriptedEndpoint(lambda _: "Hello") as spare:
        agent = Agent("a", [dead.endpoint, spare.endpoint])
        assert [(await harness.run(agent, "Hi")).output for _ in range(8)] == ["Hello"] * 8
    assert len(dead.requests) == 5


async def test_a_function_picks_the_endpoint_and_a_share_is_stable():
    with ScriptedEndpoint(lambda _: "old") as old, ScriptedEndpoint(lambda _: "new") as new:
        async with Harness(":memory:") as harness:
            picky = Agent("a", lambda ctx: ctx.deps)
            assert (await harness.run(picky, "Hi", deps=new.endpoint)).output == "new"
            agent = Agent("a", share((old.endpoint, 3), (new.endpoint, 1)))
            first, second = [
                [(await harness.run(agent, "Hi", session=f"s{n}")).output for n in range(100)] for _ in "ab"
            ]
    assert first == second and 12 < Counter(first)["new"] < 38


@dataclass(frozen=True)
class State:
    text: str = "Go"


@pytest.mark.parametrize("kind", ["graph", "pipeline"])
@pytest.mark.parametrize(
    "limit", [{"max_steps": 12}, {"max_tokens": 2000}, {"max_cost": "0.002"}, {"max_latency_ms": 100}]
)
async def test_a_flow_shares_its_budget_with_its_agents_and_cannot_ignore_it(memory, kind, limit):
    after, script = Probe("after"), (lambda _: Stall()) if "max_latency_ms" in limit else endless
    with ScriptedEndpoint(script, price=Price(1, 1)) as server:
        agent = Agent("a", server.endpoint, tools=[Probe("look", effect="read").tool])
        if kind == "graph":
            flow, input = Graph("flow", State, start="a"), State()
            flow.add("a", agent, input="text", output="text", to="after", on_error="ignore")
            flow.add("after", after.tool, input="text", output="text", to=END)
        else:
            flow, input = Pipeline("flow"), "Go"
            flow.add("a", agent, on_error="ignore").add("b", agent, on_error=Restart(then="ignore"))
            flow.add("after", after.tool, after=["a", "b"], inputs={"item": lambda input: input})
        result = await memory.run(flow, input, budget=Budget(**limit))
    assert (result.status, after.calls) == ("terminated", []) and next(iter(limit)) in result.error.message
    assert len(result.steps) <= limit.get("max_steps", 1000) and result.usage.tokens < 2200


async def test_each_of_many_composites_is_restarted_from_its_own_events(memory):
    pay, failed = Probe("pay"), Counter()

    @tool(on_error=QUICK)
    async def item(ctx: Context, name: str) -> None:
        await pay(ctx, f"{name}a")
        if failed[name] > 0:
            await pay(ctx, f"{name}b")
        failed[name] += 1
        if failed[name] < 3:
            raise OSError

    async def flow(ctx: Context) -> None:
        await ctx.map(item, map(str, range(100)), limit=8)

    assert (await memory.run(flow)).status == "completed"
    assert len(pay.calls) == len(set(pay.calls)) == 200
