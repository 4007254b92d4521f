"""Resume does again only what was not finished, and only with the code that began the run."""

import asyncio
import threading

import pytest
from probes import Probe, kinds, told, until

from pyharness import Agent, Budget, Context, Default, Harness, Restart, Text, ToolError, tool
from pyharness.errors import Conflict, HarnessError, ReplayMismatch, UsageError
from pyharness.testing import Call, Cut, Fail, ScriptedEndpoint, Stall


async def test_a_resume_retries_the_failure_and_repeats_neither_steps_nor_text(harness, server):
    pay = Probe("pay")
    agent = Agent("a", server.endpoint, tools=[pay.tool], instructions="Old")
    server.add(["One moment.", Call("pay")], Fail(400), "Paid.")
    failed = await harness.run(agent, "Pay")
    assert [info.id for info in await harness.unfinished()] == [failed.run_id]
    run = harness.start_resume(
        Agent("a", server.endpoint, tools=[pay.tool], instructions="New"), failed.run_id
    )
    assert [event async for event in run] == [Text("Paid.")]
    assert (pay.calls, server.requests[-1]["messages"][0]["content"]) == ([""], "New")
    assert [message["content"] for message in (await run).messages] == [
        "Pay",
        "One moment.",
        "pay ok",
        "Paid.",
    ]
    assert await harness.unfinished() == []


async def test_a_paused_run_finishes_its_step_and_starts_no_other(harness):
    first, second = Probe("first", held=True, effect="read"), Probe("second")

    async def flow(ctx: Context, item: str) -> list[str]:
        return [await first(ctx, item), await second(ctx, item)]

    run = harness.start(flow, "a")
    await first.entered.wait()
    run.pause()
    resumed = harness.start_resume(flow, run.run_id)
    first.release.set()
    assert ((await run).status, (await resumed).output) == ("paused", ["first ok", "second ok"])
    snapshot = await harness.snapshot(run.run_id)
    moves = [move.target for move in snapshot.transitions]
    assert moves == ["initializing", "running", "paused", "running", "completed"]
    assert (first.calls, snapshot.steps_done, snapshot.counts) == (["a"], 3, {"finished": 3})


async def test_a_snapshot_of_a_session_counts_its_runs_and_retries(harness, server):
    agent = Agent("a", server.endpoint, tools=[Probe("pay", approval=True).tool])
    server.add(Fail(503), "Hello", Fail(400, "bad"), Call("pay"))
    for text in "abc":
        await harness.run(agent, text, session="s")
    snapshot = await harness.snapshot(session="s")
    assert (snapshot.status, snapshot.retries, len(snapshot.pending)) == ("waiting_input", 1, 1)
    assert snapshot.counts == {"completed": 1, "failed": 1, "waiting_input": 1}
    assert "bad" in next(move.reason for move in snapshot.transitions if move.target == "failed")


async def test_a_terminated_run_stays_so_and_asks_for_nothing(harness):
    pay = Probe("pay", approval=True)
    waiting = await harness.run(pay.tool, "a")
    await harness.terminate(waiting.run_id, "withdrawn")
    with pytest.raises(UsageError, match="nothing pending"):
        await harness.decide(waiting.run_id, waiting.pending[0].id, "approve", by="clerk")
    result = await harness.resume(pay.tool, waiting.run_id)
    assert (result.status, result.error.message, pay.calls) == ("terminated", "withdrawn", [])
    assert await harness.store.pending() == []


async def test_a_run_id_attaches_for_the_same_input_and_raises_for_another(harness):
    calls = []

    async def pay(order: dict) -> int:
        calls.append(order)
        return len(calls)

    results = await asyncio.gather(*(harness.run(pay, {"a": 1, "b": 2}, run_id="r") for _ in range(3)))
    results.append(await harness.run(pay, {"b": 2, "a": 1}, run_id="r"))
    assert [result.output for result in results] == [1] * 4
    with pytest.raises(UsageError, match="another input"):
        await harness.run(pay, {"a": 2}, run_id="r")


async def test_a_live_run_is_one_run_under_both_its_ids(harness):
    look, pay = Probe("look", held=True, effect="read"), Probe("pay")

    async def flow(ctx: Context) -> str:
        return await look(ctx) + await pay(ctx)

    for name, stop in (("resumed", False), ("terminated", True)):
        look.entered.clear()
        look.release.clear()
        run = harness.start(flow, run_id=name)
        await look.entered.wait()
        generated = (await harness.store.find(name)).id
        if stop:
            await harness.terminate(generated)
        again = harness.start_resume(flow, generated)
        await asyncio.sleep(0.02)
        look.release.set()
        assert (await run).status == (await again).status == ("terminated" if stop else "completed")
    assert (len(look.calls), len(pay.calls)) == (2, 1)


async def test_a_run_that_another_harness_executes_cannot_be_resumed(harness, db):
    pay = Probe("pay", held=True)
    run = harness.start(pay.tool, "a")
    await pay.entered.wait()
    async with Harness(db) as other:
        assert await other.unfinished() == []
        with pytest.raises(Conflict):
            await other.resume(pay.tool, run.run_id)
    pay.release.set()
    assert (await run).output == "pay ok"


async def test_another_name_or_version_is_refused_with_both_sides(harness, server):
    server.add(Fail(400))
    failed = await harness.run(Agent("a", server.endpoint, version="1"), "Hi")
    with pytest.raises(ReplayMismatch, match=r"version '1'.*version '2'"):
        await harness.resume(Agent("a", server.endpoint, version="2"), failed.run_id)
    with pytest.raises(ReplayMismatch, match=r"'a'.*'b'"):
        await harness.resume(Agent("b", server.endpoint, version="1"), failed.run_id)


@pytest.mark.parametrize(
    ("edit", "sides"), [("renamed", ("pay#0", "charge#0")), ("argument", ('"7"', '"8"'))]
)
async def test_edited_code_stops_a_resume_and_the_old_code_can_still_finish(harness, edit, sides):
    pay, charge, gate = Probe("pay", ToolError, "paid"), Probe("charge"), Probe("gate", approval=True)

    def flow_with(step, item):
        async def flow(ctx: Context) -> str:
            try:
                await step(ctx, item)
            except ToolError:
                return await gate(ctx)
            return "paid twice"

        return flow

    waiting = await harness.run(flow_with(pay, "7"))
    await harness.decide(waiting.run_id, waiting.pending[0].id, "approve", by="clerk")
    edited = flow_with(charge, "7") if edit == "renamed" else flow_with(pay, "8")
    error = (await harness.resume(edited, waiting.run_id)).error
    assert error.kind == "mismatch" and all(side in error.message for side in sides)
    assert (await harness.resume(flow_with(pay, "7"), waiting.run_id)).output == "gate ok"
    assert (pay.calls, charge.calls) == (["7"], [])


async def test_a_tool_that_was_removed_stops_a_resume(harness, server):
    server.add(Call("pay"), Fail(400))
    failed = await harness.run(Agent("a", server.endpoint, tools=[Probe("pay").tool]), "Pay")
    renamed = Agent("a", server.endpoint, tools=[Probe("charge").tool])
    assert (await harness.resume(renamed, failed.run_id)).error.kind == "mismatch"


async def test_a_restart_in_one_branch_does_not_reopen_a_failure_in_another(harness):
    pay, other = Probe("pay", ToolError, "paid"), Probe("other")
    flaky, gate = Probe("flaky", OSError, "ok", effect="read", held=True), Probe("gate", approval=True)

    async def paying(ctx: Context) -> None:
        try:
            await pay(ctx)
        except ToolError:
            flaky.release.set()
            await until(lambda: len(flaky.calls) == 2)
            await other(ctx)

    async def flow(ctx: Context) -> None:
        await asyncio.gather(flaky(ctx), paying(ctx))
        await gate(ctx)

    waiting = await harness.run(flow)
    assert (await harness.resume(flow, waiting.run_id)).status == "waiting_input"
    assert (len(pay.calls), len(other.calls)) == (1, 1)


async def test_what_a_policy_gave_is_read_back(harness):
    look = Probe("look", OSError, "found", effect="read", on_error=Default("nothing"))
    breaks = Probe("breaks", ToolError, "fine")

    async def flow(ctx: Context) -> list[str]:
        return [await look(ctx), await breaks(ctx)]

    failed = await harness.run(flow)
    assert (await harness.resume(flow, failed.run_id)).output == ["nothing", "fine"]


async def test_an_idempotent_outcome_that_comes_late_does_not_change_the_path_taken(db):
    put = Probe("put", held=True, effect="idempotent", timeout=0.2, on_error="escalate")
    gate = Probe("gate", approval=True)

    async def flow(ctx: Context) -> str:
        try:
            return await put(ctx)
        except HarnessError:
            return await gate(ctx)

    async with Harness(db) as harness:
        waiting = await harness.run(flow)
        put.release.set()
    async with Harness(db) as harness:
        await harness.decide(waiting.run_id, waiting.pending[0].id, "approve", by="clerk")
        assert (await harness.resume(flow, waiting.run_id)).output == "gate ok"


async def test_a_resume_waits_a_moment_for_the_runs_own_write(harness):
    pay, breaks = Probe("pay", held=True), Probe("breaks", ToolError, "fine", held=True)

    async def flow(ctx: Context) -> list[str]:
        return await asyncio.gather(pay(ctx), breaks(ctx))

    run = harness.start(flow)
    await pay.entered.wait()
    breaks.release.set()
    assert kinds(await run) == ["running"]
    asyncio.get_running_loop().call_later(0.02, pay.release.set)
    assert ((await harness.resume(flow, run.run_id)).output, len(pay.calls)) == (["pay ok", "fine"], 1)


async def test_an_unknown_write_inside_a_failed_tool_is_still_refused_after_a_resume(harness, server):
    pay = Probe("pay", OSError, "paid")

    async def checkout(ctx: Context) -> str:
        return await pay(ctx, "7")

    agent = Agent("a", server.endpoint, tools=[checkout])
    server.add(Call("checkout"), Fail(400), Call("checkout"), "Sorry")
    failed = await harness.run(agent, "Buy")
    assert ((await harness.resume(agent, failed.run_id)).output, pay.calls) == ("Sorry", ["7"])


async def test_an_overtaken_run_does_not_make_a_call_that_later_turns_were_told_had_failed(harness, server):
    pay = Probe("pay", ToolError, "paid", on_error="abort")
    agent = Agent("a", server.endpoint, tools=[pay.tool])
    server.add(Call("pay"), Call("pay"), "Paid")
    failed = await harness.run(agent, "Pay", session="s")
    await harness.run(agent, "Try again", session="s")
    assert (await harness.resume(agent, failed.run_id)).status == "completed"
    assert (len(pay.calls), len(server.requests)) == (2, 3)


async def test_after_every_endpoint_failed_a_resume_begins_with_the_first(harness, server):
    with ScriptedEndpoint([["Hal", Cut()]]) as spare:
        agent = Agent("a", [server.endpoint, spare.endpoint])
        server.add(Fail(503), "Hello")
        result = await harness.resume(agent, (await harness.run(agent, "Hi")).run_id)
    assert [message["content"] for message in result.messages] == ["Hi", "Hello"]


async def test_a_run_cut_off_before_it_took_its_place_joins_its_session_when_resumed(harness, server):
    journal = harness.store.begin("r", "s")
    opening = b'{"run_id":"r","session":"s","kind":"agent","version":null,"input":"First"}'
    journal.append("initializing", "run", "a", opening)
    await harness.store.flush(journal, release=True)
    agent = Agent("a", server.endpoint)
    server.add("One", "Two")
    await harness.resume(agent, "r")
    await harness.run(agent, "Second", session="s")
    assert [message["content"] for message in server.requests[-1]["messages"]] == ["First", "One", "Second"]


async def test_a_masked_run_needs_its_mask_and_its_error_survives_it(db, server):
    def mask(text):
        return "".join("#" if character.isdigit() else character for character in text)

    agent = Agent("a", server.endpoint)
    server.add(["Card 42", Cut()])
    async with Harness(db, mask=mask) as harness:
        failed = await harness.run(agent, "Hi", run_id="r")
        assert b"Card ##" in failed.record
        assert (await harness.run(agent, "Hi", run_id="r")).error.time == failed.error.time
    async with Harness(db) as harness:
        with pytest.raises(UsageError, match="mask="):
            await harness.resume(agent, "r")


async def test_closing_pauses_a_model_call_and_a_resume_makes_it_again(db, server):
    agent = Agent("a", server.endpoint, tools=[Probe("pay").tool])
    server.add(Call("pay"), Stall(), "Paid")
    async with Harness(db) as harness:
        run = harness.start(agent, "Pay", session="s")
        await server.wait_for_requests(2)
    async with Harness(db) as harness:
        assert ((await harness.resume(agent, run.run_id)).output, told(server)) == ("Paid", ["pay ok"])


async def test_a_run_of_ten_thousand_steps_resumes_where_it_stopped(harness):
    ran, last = [], Probe("last", ToolError, "done", on_error=Restart(1))

    @tool(effect="read")
    async def count(number: int) -> int:
        ran.append(number)
        return number + 1

    async def flow(ctx: Context) -> tuple[int, str]:
        number = 0
        while number < 10_000:
            number = await ctx.call(count, number)
        return number, await last(ctx)

    failed = await harness.run(flow, budget=Budget(max_steps=10_002))
    assert ((await harness.resume(flow, failed.run_id)).output, len(ran)) == ((10_000, "done"), 10_000)


async def test_a_failure_that_comes_as_the_harness_closes_is_still_retried(db):
    closing = []

    @tool(effect="read")
    async def look(item: str) -> str:
        if closing:
            return "found"
        closing.append(asyncio.create_task(harness.aclose()))
        await asyncio.sleep(0)
        raise OSError

    async def flow(ctx: Context) -> list[str]:
        return await ctx.map(look, "a")

    harness = Harness(db)
    paused = await harness.run(flow)
    await closing[0]
    async with Harness(db) as other:
        assert (paused.status, (await other.resume(flow, paused.run_id)).output) == ("paused", ["found"])


async def test_a_blocking_write_that_closing_kept_from_its_thread_runs_on_resume(db, monkeypatch):
    monkeypatch.setattr("pyharness.kernel.host.MAX_THREADS", 1)
    entered, release, paid = threading.Event(), threading.Event(), []

    def pay(item: str) -> str:
        entered.set()
        release.wait()
        paid.append(item)
        return item

    async def flow(ctx: Context) -> list[str]:
        return await ctx.map(pay, "ab")

    async with Harness(db) as harness:
        run = harness.start(flow)
        await until(entered.is_set)
        await asyncio.sleep(0.02)
        asyncio.get_running_loop().call_soon(release.set)
    async with Harness(db) as harness:
        assert ((await harness.resume(flow, run.run_id)).output, sorted(paid)) == (["a", "b"], ["a", "b"])
