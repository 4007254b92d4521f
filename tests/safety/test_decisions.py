"""Approvals, settling unknown writes, and business keys."""

import asyncio
import itertools
import json
import time
from decimal import Decimal

import pytest
from probes import Probe, kinds, told, until

from pyharness import Agent, Context, Harness, Restart, ToolError, tool
from pyharness._core import read_events
from pyharness.audit import verify
from pyharness.errors import Conflict, UsageError
from pyharness.testing import Call


async def decide(harness, result, decision, /, **fields):
    await harness.decide(result.run_id, result.pending[0].id, decision, by="clerk", **fields)


async def test_an_approval_is_of_the_validated_arguments_and_serves_one_call(harness, server):
    refunds = []

    @tool(approval=lambda amount: amount > 100)
    def refund(order: int, amount: Decimal) -> str:
        refunds.append(amount)
        return "ok"

    agent, large = Agent("a", server.endpoint, tools=[refund]), Call("refund", {"order": "7", "amount": 500})
    server.add(Call("refund", {"order": 7, "amount": 5}), large, large)
    result = await harness.run(agent, "Refund")
    assert (result.status, result.pending[0].arguments["order"], refunds) == ("waiting_input", 7, [5])
    assert await harness.pending() == await harness.pending(result.run_id) == result.pending
    await asyncio.gather(decide(harness, result, "approve"), decide(harness, result, "approve"))
    results = await asyncio.gather(*(harness.resume(agent, result.run_id) for _ in range(2)))
    assert refunds == [5, 500] and results[0].pending[0].id != result.pending[0].id
    [decision] = [json.loads(e.payload) for e in read_events(results[0].record) if e.type == "decided"]
    assert decision["by"] == "clerk"


async def test_of_two_decisions_from_two_harnesses_the_first_wins(harness, db):
    pay = Probe("pay", approval=True)
    result = await harness.run(pay.tool, "a")
    async with Harness(db) as other:
        approved, rejected = await asyncio.gather(
            decide(harness, result, "approve"), decide(other, result, "reject"), return_exceptions=True
        )
    assert {type(approved), type(rejected)} == {type(None), Conflict}
    await harness.resume(pay.tool, result.run_id)
    assert len(pay.calls) == (approved is None)


@pytest.mark.parametrize("verdicts", list(itertools.permutations(["approve", "reject", None])))
async def test_each_decision_affects_only_its_own_call(harness, server, verdicts):
    pay = Probe("pay", approval=True)
    agent = Agent("a", server.endpoint, tools=[pay.tool])
    server.add([Call("pay", {"item": str(item)}) for item in range(3)], "Done")
    result = await harness.run(agent, "Pay")
    assert len({pending.id for pending in result.pending}) == 3
    for pending, verdict in reversed(list(zip(result.pending, verdicts, strict=True))):
        if verdict:
            await harness.decide(result.run_id, pending.id, verdict, by="clerk", reason="too much")
    waiting, (yes, no, left) = (
        await harness.resume(agent, result.run_id),
        map(verdicts.index, ("approve", "reject", None)),
    )
    assert (waiting.pending, len(server.requests)) == ([result.pending[left]], 1)
    assert pay.calls == ([str(yes)] if yes < left else [])
    await decide(harness, waiting, "approve")
    assert (await harness.resume(agent, result.run_id)).output == "Done"
    assert pay.calls == sorted([str(yes), str(left)]) and "too much" in told(server)[no]


async def test_the_calls_around_a_gated_one_run_once_and_in_order(harness, server):
    before, gated, after = Probe("before"), Probe("gated", approval=True), Probe("after")
    look = Probe("look", effect="read")
    probes = [before, gated, after, look]
    agent = Agent("a", server.endpoint, tools=[probe.tool for probe in probes])
    server.add([Call(probe.tool.name) for probe in probes], "Done")
    result = await harness.run(agent, "Go")
    assert [len(probe.calls) for probe in probes] == [1, 0, 0, 1]
    await decide(harness, result, "approve")
    await harness.resume(agent, result.run_id)
    assert [len(probe.calls) for probe in probes] == [1, 1, 1, 1]
    assert told(server) == ["before ok", "gated ok", "after ok", "look ok"]


@pytest.mark.parametrize("kind", ["read", "idempotent", "write", "agent"])
async def test_a_rejected_call_enters_no_kind_of_tool(harness, server, kind):
    probe, eager = Probe("it", approval=True, effect=kind.replace("agent", "read")), {ToolError: Restart()}
    gated = (
        tool(Agent("it", server.endpoint), approval=True)
        if kind == "agent"
        else tool(probe.tool, on_error=eager)
    )
    agent = Agent("a", server.endpoint, tools=[gated])
    server.add(Call("it", {"input" if kind == "agent" else "item": "x"}), "Sorry")
    result = await harness.run(agent, "Go")
    await decide(harness, result, "reject")
    assert ((await harness.resume(agent, result.run_id)).output, probe.calls) == ("Sorry", [])
    assert "refused" in told(server)[0]


async def test_approving_a_nested_agents_call_continues_there(harness, server):
    pay = Probe("pay", approval=True)
    earlier, inner = Agent("earlier", server.endpoint), Agent("inner", server.endpoint, tools=[pay.tool])
    agent = Agent("a", server.endpoint, tools=[earlier, inner])
    server.add(
        Call("earlier", {"input": "x"}), "Read", Call("inner", {"input": "x"}), Call("pay"), "Paid", "Done"
    )
    result = await harness.run(agent, "Go")
    await decide(harness, result, "approve")
    assert (await harness.resume(agent, result.run_id)).output == "Done"
    assert (told(server), pay.calls, len(server.requests)) == (["Read", "Paid"], [""], 6)


@pytest.mark.parametrize("decision", ["approve", "reject"])
async def test_a_lapsed_or_refused_call_is_asked_again_whatever_the_code_now_says(
    harness, decision, monkeypatch
):
    pay = Probe("pay", approval=True, expires=60)
    result = await harness.run(pay.tool, "a")
    await decide(harness, result, decision)
    monkeypatch.setattr("pyharness.kernel.admission.time", lambda: time.time() + 61)
    relaxed = tool(pay.tool, approval=False)
    assert (await harness.resume(relaxed, result.run_id)).error.kind == "rejected"
    asked = await harness.resume(relaxed, result.run_id)
    assert (kinds(asked), pay.calls) == (["approval"], [])


async def test_a_request_that_expires_cannot_be_approved_and_frees_the_call(memory, server):
    agent = Agent("a", server.endpoint, tools=[Probe("pay", approval=True, expires=0.3).tool])
    server.add(Call("pay"), Call("pay"))
    result = await memory.run(agent, "Pay", session="s")
    [pending] = result.pending
    await asyncio.sleep(0.3)
    assert await memory.pending() == []
    with pytest.raises(Conflict, match="expired"):
        await memory.decide(result.run_id, pending.id, "approve", by="clerk")
    assert (await memory.run(agent, "Again", session="s")).status == "waiting_input"
    assert "expired" in told(server)[0]


async def test_an_overtaken_run_makes_its_approved_call_and_asks_the_model_nothing(harness, server):
    pay = Probe("pay", approval=True)
    agent = Agent("a", server.endpoint, tools=[pay.tool])
    server.add(Call("pay"), Call("pay"), "Not yet", "Yes")
    waiting = await harness.run(agent, "Pay", session="s")
    assert (await harness.run(agent, "Well?", session="s")).pending == []
    assert told(server)[0].startswith("Awaiting approval")
    await decide(harness, waiting, "approve")
    assert (await harness.resume(agent, waiting.run_id)).output is None
    assert "overtaken" in (await harness.snapshot(waiting.run_id)).transitions[-1].reason
    await harness.run(agent, "And now?", session="s")
    assert (told(server)[0], pay.calls) == ("pay ok", [""])


async def test_a_run_that_completes_takes_its_requests_with_it(harness):
    gated = Probe("gated", approval=True)

    async def branch(ctx: Context, asks: bool) -> None:
        await gated(ctx) if asks else await until(harness.pending) or ctx.escalate("enough")

    async def flow(ctx: Context) -> None:
        await ctx.map(branch, [True, False])

    assert ((await harness.run(flow)).pending, await harness.store.pending()) == ([], [])


@pytest.mark.parametrize(
    ("decision", "output", "calls"), [("happened", "by hand", 1), ("not_happened", "paid", 2)]
)
async def test_an_unknown_write_is_settled(harness, decision, output, calls):
    pay = Probe("pay", OSError, "paid")
    result = await harness.run(pay.tool, "a")
    await decide(harness, result, decision, result="by hand" if decision == "happened" else None)
    assert ((await harness.resume(pay.tool, result.run_id)).output, len(pay.calls)) == (output, calls)


async def test_a_result_of_the_wrong_type_is_asked_for_again(harness):
    pay = Probe("pay", OSError)
    result = await harness.run(pay.tool, "a")
    await decide(harness, result, "happened", result={"not": "text"})
    result = await harness.resume(pay.tool, result.run_id)
    assert "settle it again" in result.error.message and await harness.pending() == result.pending != []
    await decide(harness, result, "happened", result="paid")
    assert ((await harness.resume(pay.tool, result.run_id)).output, pay.calls) == ("paid", ["a"])


async def test_a_decision_that_makes_no_sense_is_refused(harness):
    result = await harness.run(Probe("pay", approval=True).tool, "a")
    [pending] = result.pending
    for id, decision, fields, why in [
        ("other", "approve", {"by": "me"}, pending.id),
        (pending.id, "happened", {"by": "me"}, "approve or reject"),
        (pending.id, "yes", {"by": "me"}, "not among"),
        (pending.id, "approve", {"by": " "}, "by="),
        (pending.id, "approve", {"by": "me", "result": 1}, "has a result"),
    ]:
        with pytest.raises(UsageError, match=why):
            await harness.decide(result.run_id, id, decision, **fields)
    running = Probe("pay", held=True)
    run = harness.start(running.tool, "a")
    await running.entered.wait()
    with pytest.raises(Conflict, match="still running"):
        await harness.decide(run.run_id, (await harness.pending(run.run_id))[0].id, "not_happened", by="me")
    running.release.set()


async def test_the_index_lists_only_the_runs_that_have_something_pending(harness, server):
    server.add(Call("pay"), "Sorry")
    for _ in range(20):
        await harness.run(Probe("fine").tool, "a")
        await harness.run(Probe("refused", ToolError).tool, "a")
    result = await harness.run(Agent("a", server.endpoint, tools=[Probe("pay", OSError).tool]), "Pay")
    assert [(info.id, info.status) for info in await harness.store.pending()] == [
        (result.run_id, "completed")
    ]
    assert await verify(harness.store)
    await decide(harness, result, "happened")
    assert await harness.store.pending() == [] and await verify(harness.store)


async def test_a_model_is_told_that_a_write_settled_with_no_result_took_effect(harness, server):
    agent = Agent("a", server.endpoint, tools=[Probe("pay", OSError).tool])
    server.add(Call("pay"), "Sorry", "Yes")
    await decide(harness, await harness.run(agent, "Pay", session="s"), "happened")
    await harness.run(agent, "Did it work?", session="s")
    assert told(server)[0].startswith("This call took effect")


async def test_a_resumed_model_is_told_so_too(db, server):
    pay = Probe("pay", held=True)
    agent = Agent("a", server.endpoint, tools=[pay.tool])
    server.add(Call("pay"), "Paid")
    async with Harness(db) as harness:
        run = harness.start(agent, "Pay")
        await until(lambda: pay.calls)
        await harness.aclose(timeout=0)
    async with Harness(db) as harness:
        await decide(harness, await harness.resume(agent, run.run_id), "happened")
        assert (await harness.resume(agent, run.run_id)).output == "Paid"
    assert told(server)[0].startswith("This call took effect")


async def test_a_revision_loop_cannot_refund_one_order_twice(harness, server):
    refunds = []

    @tool(once="order")
    def refund(order: str, amount: int) -> str:
        refunds.append((order, amount))
        return "ok"

    server.add(*(Call("refund", {"order": order, "amount": n}) for n, order in enumerate("778")), "Done")
    await harness.run(Agent("a", server.endpoint, tools=[refund]), "Refund")
    assert refunds == [("7", 0), ("8", 2)] and "has been done" in told(server)[1]


async def test_one_of_many_runs_in_two_harnesses_gets_a_key_that_was_freed(harness, db):
    pay = Probe("pay", ToolError, "paid", once="item")
    await harness.run(pay.tool, "7")
    async with Harness(db) as other:
        results = await asyncio.gather(*(each.run(pay.tool, "7") for each in [harness, other] * 8))
    assert sorted(result.error.kind if result.error else "" for result in results) == [
        "",
        *["duplicate"] * 15,
    ]
    assert len(pay.calls) == 2 and await verify(harness.store)


async def test_an_unknown_write_keeps_its_key_until_it_is_settled(harness):
    pay = Probe("pay", OSError, "paid", once=lambda item: item.lower())
    unknown = await harness.run(pay.tool, "A")
    assert (await harness.run(pay.tool, "a")).error.kind == "duplicate"
    await decide(harness, unknown, "not_happened")
    assert (await harness.run(pay.tool, "a")).output == "paid"
    assert (await harness.resume(pay.tool, unknown.run_id)).error.kind == "duplicate"
    assert pay.calls == ["A", "a"]


async def test_a_run_keeps_the_keys_of_its_app_wherever_it_is_resumed(db):
    pay = Probe("pay", approval=True, once="item")
    async with Harness(db, app="shop") as shop, Harness(db) as operator:
        errors = []
        for result in [await shop.run(pay.tool, "7") for _ in range(2)]:
            await decide(operator, result, "approve")
            errors.append((await (operator if errors else shop).resume(pay.tool, result.run_id)).error)
    assert (errors[0], errors[1].kind, pay.calls) == (None, "duplicate", ["7"])
