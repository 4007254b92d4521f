"""Today's code against a recorded run."""

import asyncio

import pytest

from pyharness import Agent, Budget, Context, Harness, ToolError, audit, tool
from pyharness.errors import UsageError
from pyharness.testing import Call, Fail, Stall, assert_replays

done = []


@pytest.fixture(autouse=True)
def nothing_done():
    done.clear()


@tool(effect="read")
async def lookup(order: str) -> str:
    """Fetch an order."""
    done.append("lookup")
    return "shipped"


@tool(approval=True)
def refund(order: str) -> str:
    done.append("refund")
    return "refunded"


def shop(server, instructions="Be kind.", tools=(lookup, refund), **options):
    return Agent("shop", server.endpoint, instructions=instructions, tools=tools, **options)


@pytest.fixture
async def recorded(harness, server):
    """The second turn of a session, whose prompt is recorded in full only in the first."""
    server.add("Hello", Call("lookup", {"order": "7"}), Call("refund", {"order": "7"}), "Done")
    await harness.run(shop(server), "Hi", session="s")
    result = await harness.run(shop(server), "Refund 7", session="s", run_id="r")
    await harness.decide("r", result.pending[0].id, "approve", by="supervisor")
    assert (await harness.resume(shop(server), "r")).output == "Done"
    done.clear()


async def diverges(runnable, harness, run_id=None):
    [found] = await audit.replay(runnable, harness.store, run_id)
    return found.step, found.what, found.recorded, found.current


async def test_unchanged_code_replays_with_no_request_effect_or_change(
    recorded, harness, server, db, tmp_path
):
    await audit.export_archive(harness.store, before := tmp_path / "before.jsonl")
    await audit.export_archive(harness.store, alone := tmp_path / "alone.jsonl", run="r")
    for source in (harness.store, db, before, alone):
        assert_replays(shop(server), source)
    await audit.export_archive(harness.store, after := tmp_path / "after.jsonl")
    assert (done, len(server.requests), after.read_bytes()) == ([], 4, before.read_bytes())


async def test_edited_instructions_fail_the_assertion_with_both_sides(recorded, db, server):
    with pytest.raises(AssertionError) as raised:
        assert_replays(shop(server, "Be brief."), db, "r")
    assert str(raised.value).splitlines() == [
        "run r diverges at model#0, in its instructions",
        '  recorded: "Be kind."',
        '  current:  "Be brief."',
    ]


def test_long_sides_are_shown_where_they_differ():
    text = str(audit.Divergence("r", "", "output", "x" * 900 + "old" + "y" * 900, "x" * 900 + "new"))
    assert "xoldy" in text and text.endswith("xnew") and len(text) < 600


@pytest.mark.parametrize(
    ("tools", "step", "what"),
    [
        ([lookup], "model#0", "tools"),
        ([tool(lookup, description="Other words"), refund], "model#0", "tools' schemas or descriptions"),
        ([lookup, tool(refund, approval=False)], "refund#1.0", "approval"),
        ([lookup, tool(refund, approval=lambda order: order != "7")], "refund#1.0", "approval"),
        ([lookup, tool(refund, effect="read")], "refund#1.0", "effect"),
    ],
)
async def test_changed_tools_diverge(recorded, harness, server, tools, step, what):
    assert (await diverges(shop(server, tools=tools), harness, "r"))[:2] == (step, what)
    assert done == []


async def test_a_guard_that_was_added_diverges(recorded, harness, server):
    agent = shop(server, output_guards=[done.append])
    assert (await diverges(agent, harness, "r"))[:2] == ("output_guard#0", "steps")
    assert done == []


def composite(body):
    async def job(ctx: Context, order: str) -> str:
        return await body(ctx, order)

    return job


async def twice(ctx, order):
    return await ctx.call(lookup, order) + await ctx.call(lookup, ctx.key)


async def other_arguments(ctx, order):
    return await ctx.call(lookup, order + "0")


async def fewer(ctx, order):
    return await ctx.call(lookup, order) * 2


async def more(ctx, order):
    return await twice(ctx, order) + await ctx.call(refund, order)


async def other_step(ctx, order):
    return await ctx.call(refund, order)


async def other_output(ctx, order):
    return (await twice(ctx, order)).upper()


async def broken(ctx, order):
    return (await twice(ctx, order))[99]


async def escalating(ctx, order):
    ctx.escalate(await twice(ctx, order))


@pytest.mark.parametrize(
    ("body", "step", "what", "was", "now"),
    [
        (other_arguments, "job#0/lookup#0", "input", '"7"', '"70"'),
        (fewer, "job#0/lookup#1", "steps", "lookup#1", "no more"),
        (more, "job#0/refund#0", "steps", "no more", "refund#0"),
        (other_step, "job#0", "steps", "lookup#0", "refund#0"),
        (other_output, "job#0", "output", "shippedshipped", "SHIPPEDSHIPPED"),
        (broken, "job#0", "outcome", "shippedshipped", "IndexError"),
        (escalating, "", "outcome", "shippedshipped", "escalation"),
    ],
)
async def test_a_composite_really_runs_again(harness, body, step, what, was, now):
    await harness.run(composite(twice), "7")
    done.clear()
    assert_replays(composite(twice), harness.store)
    found = await diverges(composite(body), harness)
    assert found[:2] == (step, what) and was in found[2] and now in found[3]
    assert done == []


async def test_a_composite_that_has_become_a_plain_write_is_not_run(harness):
    async def job(order: str) -> str:
        done.append("wrote")

    await harness.run(composite(twice), "7")
    assert (await diverges(job, harness))[:2] == ("job#0", "steps")
    assert "wrote" not in done


async def test_runs_that_ended_in_every_way_replay(harness, server):
    async def refuse() -> str:
        raise ToolError("no")

    async def crash() -> str:
        raise OSError

    async def hand_over(ctx: Context) -> str:
        ctx.escalate("help")

    fatal = tool(refuse, name="fatal", on_error="abort")
    helper = Agent("helper", server.endpoint, tools=[lookup])
    agent = shop(server, tools=[lookup, refund, refuse, crash, hand_over, fatal, helper])
    look, statuses = Call("lookup", {"order": "7"}), []
    for replies, budget in [
        ([[look, Call("refuse"), Call("crash"), Call("made_up"), Call("lookup", "{")], "Sorry"], None),
        ([Call("helper", {"input": "Look"}), look, "Found", "Done"], None),
        ([Call("helper", {"input": "Look"}), Fail(400), "Done"], None),
        ([Call("hand_over")], None),
        ([Fail(400)], None),
        ([Call("fatal")], None),
        ([[Call("refund", {"order": "7"}), Call("crash")]], None),
        ([look], Budget(max_steps=2)),
    ]:
        server.add(*replies)
        statuses.append((await harness.run(agent, "Go", budget=budget)).status)
    assert statuses == [*["completed"] * 4, "failed", "failed", "waiting_input", "terminated"]
    server.add(["Half", Stall()])
    run = harness.start(agent, "Go")
    await anext(aiter(run))
    run.cancel()
    await run
    server.add(*[look] * 20)
    assert (await harness.run(agent, "Go")).error.kind == "loop"
    assert_replays(agent, harness.store)


async def test_a_run_that_was_cut_short_is_compared_as_far_as_it_got(harness):
    await harness.run(composite(more), "7")
    assert_replays(composite(more), harness.store)
    assert (await diverges(composite(twice), harness))[:2] == ("job#0/refund#0", "steps")


async def test_a_map_replays_whatever_order_its_items_ended_in(harness):
    @tool(effect="read", on_error="escalate")
    async def item(n: int) -> int:
        await asyncio.sleep(0.02 if n == 1 else 0)
        return 12 // (4 - n)

    async def job(ctx: Context, count: int) -> list[int]:
        return await ctx.map(item, range(count), limit=2)

    assert [(await harness.run(job, count)).status for count in (4, 9)] == ["completed", "failed"]
    assert_replays(job, harness.store)


async def test_a_turn_that_began_with_a_colleague_replays(harness, server):
    billing = Agent("billing", server.endpoint, instructions="Bills.")
    desk = Agent("desk", server.endpoint, instructions=lambda ctx: ctx.session, handoffs=[billing])
    [transfer] = desk.toolbox.tools
    server.add(Call(transfer, {"agent": "billing"}), "Hello", "Still me")
    for text in ("a", "b"):
        await harness.run(desk, text, session="s")
    assert server.requests[-1]["messages"][0]["content"] == "Bills."
    assert_replays(desk, harness.store)


async def test_a_masked_record_replays_with_its_mask(db):
    def mask(text):
        return text.replace("ship", "****")

    async def body(ctx, order):
        return await ctx.call(lookup, "ship" + order) + "ship"

    async with Harness(db, mask=mask) as harness:
        await harness.run(composite(body), "7")
    assert_replays(composite(body), db, mask=mask)


async def test_an_assertion_with_nothing_to_replay_does_not_pass(recorded, db, server):
    other = Agent("other", server.endpoint)
    with pytest.raises(UsageError, match="no run of 'other'"):
        assert_replays(other, db)
    with pytest.raises(AssertionError, match="agent other"):
        assert_replays(other, db, "r")
