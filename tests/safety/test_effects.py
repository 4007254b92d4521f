"""What each effect allows after an error, a time-out or a cancellation."""

import asyncio
import threading
import time

import pytest
from probes import Probe, kinds, settled, told, until

from pyharness import Agent, Budget, Context, Harness, Restart, Text, ToolError, tool
from pyharness.errors import OutcomeUnknown, StoreError, Unfinished
from pyharness.journal import open_store
from pyharness.testing import Call, Stall

QUICK = Restart(delay=0)


@pytest.mark.parametrize("effect", ["write", "idempotent"])
async def test_a_start_is_on_disk_before_the_function_runs(harness, db, effect):
    @tool(effect=effect)
    async def pay(ctx: Context) -> bool:
        other = open_store(db)
        [record] = await other.read([ctx.run_id])
        await other.close()
        return b'"started","function","pay#0"' in record

    assert (await harness.run(pay)).output is True


@pytest.mark.parametrize("effect", ["read", "idempotent"])
async def test_what_is_safe_to_repeat_is_retried_under_one_key(harness, effect):
    step = Probe("step", OSError, OSError, "done", effect=effect)
    assert (await harness.run(step.tool, "a")).output == "done"
    await harness.run(step.tool, "a")
    assert len(set(step.keys[:3])) == 1 and step.keys[3] != step.keys[0]


@pytest.mark.parametrize("policy", [None, QUICK, {OSError: QUICK}, {OutcomeUnknown: QUICK}])
async def test_no_policy_repeats_a_write_that_broke(harness, policy):
    pay = Probe("pay", OSError, on_error=policy)
    result = await harness.run(pay.tool, "a")
    assert (result.status, result.error.kind, kinds(result)) == ("failed", "unknown", ["unknown"])
    again = await harness.resume(pay.tool, result.run_id)
    assert (again.status, pay.calls) == ("waiting_input", ["a"])
    with pytest.raises(Unfinished):
        _ = again.output


async def test_a_tool_error_is_a_known_outcome(harness, server):
    pay = Probe("pay", ToolError, "paid")
    server.add(Call("pay"), Call("pay"), "Done")
    result = await harness.run(Agent("a", server.endpoint, tools=[pay.tool]), "Pay")
    assert (told(server), result.pending) == (["Error: no luck", "paid"], [])


async def test_an_agent_carries_on_after_an_unknown_write_and_refuses_it_in_that_session(harness, server):
    pay = Probe("pay", OSError, "paid")
    agent, same = Agent("a", server.endpoint, tools=[pay.tool]), Call("pay", {"item": "7"})
    server.add(same, same, "Sorry", same, Call("pay", {"item": "8"}), "Done", same, "Done")
    first = await harness.run(agent, "Pay", session="s")
    assert (first.output, kinds(first)) == ("Sorry", ["unknown"])
    assert "may or may not" in told(server)[0] and "no luck" not in told(server)[0]
    await harness.run(agent, "Again", session="s")
    assert pay.calls == ["7", "8"]
    await harness.decide(first.run_id, first.pending[0].id, "not_happened", by="clerk")
    await harness.run(agent, "Once more", session="s")
    assert pay.calls == ["7", "8", "7"]


async def test_only_the_write_is_pending_and_not_the_steps_around_it(harness):
    pay = Probe("pay", OSError)

    async def inner(ctx: Context) -> str:
        return await pay(ctx)

    async def outer(ctx: Context) -> str:
        return await ctx.call(inner)

    assert [each.step for each in (await harness.run(outer)).pending] == ["outer#0/inner#0/pay#0"]


@pytest.mark.parametrize("effect", ["write", "idempotent"])
@pytest.mark.parametrize("cut", ["cancel", "deadline", "terminate"])
async def test_a_started_write_outlives_its_run_and_is_recorded(memory, server, effect, cut):
    book = Probe("book", held=True, effect=effect)
    agent = Agent("a", server.endpoint, tools=[book.tool])
    server.add(Call("book"), "Yes")
    run = memory.start(
        agent, "Book", session="s", budget=Budget(max_latency_ms=400 if cut == "deadline" else None)
    )
    await book.entered.wait()
    if cut == "cancel":
        run.cancel()
    elif cut == "terminate":
        await memory.terminate(run.run_id)
    result = await run
    assert (result.status, kinds(result), book.cancelled) == ("terminated", ["running"], 0)
    following = memory.start(agent, "Did it work?", session="s")
    book.release.set()
    await following
    assert (told(server), book.calls) == (["book ok"], [""])


async def test_past_the_grace_the_next_turn_is_told_that_a_write_is_in_progress(harness, server):
    book = Probe("book", held=True)
    agent = Agent("a", server.endpoint, tools=[book.tool])
    server.add(Call("book"), Call("book"), "Wait")
    harness.start(agent, "Book", session="s")
    await book.entered.wait()
    await harness.run(agent, "Well?", session="s", on_busy="interrupt")
    book.release.set()
    assert told(server)[0].startswith("In progress") and book.calls == [""]


@pytest.mark.parametrize(("late", "calls"), [("paid", 1), (ToolError, 2)])
async def test_a_late_outcome_settles_a_write_that_timed_out(memory, late, calls):
    pay = Probe("pay", late, "paid", held=True, timeout=0.2)
    result = await memory.run(pay.tool, "a")
    assert (result.error.kind, kinds(result)) == ("unknown", ["unknown"])
    pay.release.set()
    await settled(memory)
    assert (await memory.resume(pay.tool, result.run_id)).output == "paid"
    assert len(pay.calls) == calls


async def test_a_late_accident_does_not_undo_a_decision(db):
    pay = Probe("pay", OSError, held=True, timeout=0.2)
    async with Harness(db) as harness:
        result = await harness.run(pay.tool, "a")
        await harness.decide(result.run_id, result.pending[0].id, "happened", by="clerk", result="paid")
        pay.release.set()
    async with Harness(db) as harness:
        assert (await harness.resume(pay.tool, result.run_id)).output == "paid"


async def test_a_write_that_ends_with_its_alarm_is_not_repeated(memory):
    calls = []

    @tool(timeout=0.2, on_error=QUICK)
    async def pay() -> str:
        calls.append(1)
        time.sleep(0.21)  # so that the alarm is due before the caller wakes
        return "paid"

    assert ((await memory.run(pay)).output, calls) == ("paid", [1])


async def test_a_write_left_running_inside_a_tool_is_not_begun_again(memory, server):
    pay = Probe("pay", held=True)

    @tool(timeout=0.2)
    async def checkout(ctx: Context) -> str:
        return await pay(ctx, "7")

    server.add(Call("checkout"), Call("checkout"), "Wait")
    result = await memory.run(Agent("a", server.endpoint, tools=[checkout]), "Buy")
    pay.release.set()
    assert "Its step pay: In progress" in told(server)[0]
    assert (pay.calls, kinds(result)) == (["7"], ["running"])


async def test_a_blocking_write_runs_in_a_thread_and_closing_waits_for_it(db):
    entered, release = threading.Event(), threading.Event()

    def pay() -> str:
        entered.set()
        release.wait()
        return "paid"

    async with Harness(db) as harness:
        run = harness.start(pay)
        await until(entered.is_set)
        asyncio.get_running_loop().call_later(0.02, release.set)
    assert (await run).status == "paused"
    entered.clear()
    async with Harness(db) as harness:
        assert ((await harness.resume(pay, run.run_id)).output, entered.is_set()) == ("paid", False)


async def test_closing_gives_up_on_a_write_that_hangs(db):
    pay = Probe("pay", held=True)
    harness = Harness(db)
    run = harness.start(pay.tool, "a")
    await pay.entered.wait()
    await harness.aclose(timeout=0.02)
    async with Harness(db) as harness:
        assert kinds(await harness.resume(pay.tool, run.run_id)) == ["unknown"]


async def test_once_a_turn_is_cancelled_no_further_tool_starts(harness, server):
    first, hang_up = Probe("first", held=True), Probe("hang_up")
    server.add([Call("first"), Call("hang_up")])
    run = harness.start(Agent("a", server.endpoint, tools=[first.tool, hang_up.tool]), "Bye")
    await first.entered.wait()
    run.cancel()
    first.release.set()
    result = await run
    await settled(harness)
    assert hang_up.calls == [] and result.messages[-1]["content"].startswith("Not run")


async def test_a_step_can_cancel_its_own_run(harness):
    @tool(effect="read")
    async def wait() -> None:
        run.cancel()
        await asyncio.Event().wait()

    run = harness.start(wait)
    assert (await run).error.kind == "cancelled"


@pytest.mark.parametrize("way", ["map", "gather"])
async def test_when_one_branch_fails_its_siblings_end_or_are_listed(harness, way):
    look, pay, later = Probe("look", held=True, effect="read"), Probe("pay", held=True), Probe("later")

    async def branch(ctx: Context, name: str) -> None:
        if name == "breaks":
            await asyncio.gather(look.entered.wait(), pay.entered.wait())
            raise ToolError("no")
        await (look if name == "look" else pay)(ctx)
        await later(ctx)

    async def flow(ctx: Context) -> None:
        names = ["look", "pay", "breaks"]
        await (
            ctx.map(branch, names) if way == "map" else asyncio.gather(*(ctx.call(branch, n) for n in names))
        )

    result = await harness.run(flow)
    assert (result.status, look.cancelled) == ("failed", 1)
    assert [(each.name, each.kind) for each in result.pending] == [("pay", "running")]
    pay.release.set()
    await settled(harness)
    assert later.calls == []


async def test_a_call_that_waits_for_approval_lets_its_gathered_sibling_finish(harness):
    gated, slow = Probe("gated", approval=True), Probe("slow", held=True, effect="read")

    async def flow(ctx: Context) -> list[str]:
        return await asyncio.gather(gated(ctx), slow(ctx))

    run = harness.start(flow)
    await until(harness.pending)
    slow.release.set()
    result = await run
    await harness.decide(run.run_id, result.pending[0].id, "approve", by="clerk")
    assert (await harness.resume(flow, run.run_id)).output == ["gated ok", "slow ok"]
    assert (slow.calls, slow.cancelled) == ([""], 0)


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_tool_that_escalates_leaves_nothing_pending(harness, server, blocking):
    def hand_over(ctx: Context) -> None:
        ctx.escalate("angry")

    async def on_the_loop(ctx: Context) -> None:
        hand_over(ctx)

    server.add(Call("hand_over"))
    step = tool(hand_over if blocking else on_the_loop, name="hand_over")
    result = await harness.run(Agent("a", server.endpoint, tools=[step]), "Help")
    assert (result.escalation.reason, result.pending) == ("angry", [])


async def test_a_long_chain_of_steps_yields_to_the_loop(harness):
    @tool(effect="read")
    async def spin(ctx: Context) -> None:
        while True:
            await ctx.call(nothing)

    @tool(effect="read")
    async def nothing() -> None:
        asyncio.get_running_loop().call_soon(run.cancel)

    run = harness.start(spin, budget=Budget(max_steps=1_000_000))
    assert (await run).error.kind == "cancelled"


@pytest.mark.parametrize("effect", ["write", "idempotent"])
async def test_a_speculative_write_waits_for_its_commit(harness, server, effect):
    look, pay = Probe("look", effect="read"), Probe("pay", effect=effect)
    agent = Agent("a", server.endpoint, tools=[look.tool, pay.tool])
    server.add(*[[Call("look"), Call("pay")]] * 2, "Paid")
    for commit in (False, True):
        look.entered.clear()
        run = harness.start(agent, "Pay", session="s", speculative=True)
        await look.entered.wait()
        (run.commit if commit else run.cancel)()
        await run
        assert len(pay.calls) == commit
    assert len(server.requests) == 3 and len(server.requests[1]["messages"]) == 1


async def test_a_speculation_that_has_answered_does_not_run_out_of_time(memory, server):
    server.add("Hello")
    run = memory.start(Agent("a", server.endpoint), "Hi", speculative=True, budget=Budget(max_latency_ms=300))
    assert [event async for event in run] == [Text("Hello")]
    await asyncio.sleep(0.3)
    run.commit()
    assert (await run).output == "Hello"


async def test_when_the_store_fails_no_write_begins_and_the_run_can_be_resumed(db):
    first, second = Probe("first"), Probe("second")
    store = open_store(db)

    async def flow(ctx: Context) -> str:
        await first(ctx)
        if not broken:
            broken.append(await store.close())
        return await second(ctx)

    broken = []
    async with Harness(store) as harness:
        with pytest.raises(StoreError):
            await harness.run(flow, run_id="r")
    assert second.calls == []
    async with Harness(db) as harness:
        assert (await harness.resume(flow, "r")).output == "second ok"
    assert first.calls == [""]


async def test_an_owner_that_was_fenced_off_begins_no_write(harness, db, server):
    pay = Probe("pay")
    server.add([Stall(), Call("pay")], "Paid")
    run = harness.start(Agent("a", server.endpoint, tools=[pay.tool]), "Pay")
    async with Harness(db) as other:
        await until(other.store.runs)
        await other.terminate(run.run_id, "by an operator")
        server.release()
        with pytest.raises(StoreError, match="another owner"):
            await run
        assert (pay.calls, (await other.snapshot(run.run_id)).status) == ([], "terminated")
