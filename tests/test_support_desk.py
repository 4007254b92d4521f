"""The support desk's rules, each against a model that tries to break it."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from examples.support_desk.__main__ import MESSAGE
from examples.support_desk.desk import WAITING, Desk
from examples.support_desk.model import PARTS, play
from examples.support_desk.team import HANDED_OVER
from pyharness import tool
from pyharness.testing import Call, Cut, Fail, ScriptedEndpoint, Stall, Think
from tests.desk_model import Model, books, in_turn, plan

SHIPPED, REFUNDED = ("replacement", "1042", 7990), ("refund", "1042", 7990)
ANSWER = "".join(PARTS["writer"])


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def server(model):
    with ScriptedEndpoint(model) as server:
        yield server


@pytest.fixture
async def desk(server, tmp_path):
    async with Desk(server.endpoint, tmp_path) as desk:
        yield desk


async def ask(desk, message=MESSAGE, customer="c-1", session="default", say=None):
    return await desk.work(await desk.open(customer, message, session), say)


async def decide(desk, ticket, decision="approve"):
    [pending] = await desk.harness.pending(ticket.id)
    return await (await desk.decide(ticket.id, pending.id, decision, by="staff-1"))


async def ask_and_approve(desk, **options):
    """With a member of staff who approves anything."""
    ticket = await ask(desk, **options)
    while ticket.status == "waiting":
        ticket = await decide(desk, ticket)
    assert desk.shop.tickets("id", ticket.id) == [ticket]
    return ticket


def assert_with_a_person(ticket, reason):
    assert (ticket.status, ticket.reply) == ("escalated", HANDED_OVER)
    assert reason in ticket.reason


async def test_the_wrong_item_is_shipped_at_once_and_refunded_only_after_approval(desk, model):
    ticket = await ask(desk)
    assert (ticket.status, ticket.reply, books(desk.shop)) == ("waiting", WAITING, [SHIPPED])
    assert (await desk.work(ticket)).status == "waiting"
    assert await desk.catch_up() == []
    assert books(desk.shop) == [SHIPPED]

    ticket = await decide(desk, ticket)
    assert (ticket.status, ticket.reply, books(desk.shop)) == ("answered", ANSWER, [SHIPPED, REFUNDED])
    assert [len(model.seen_by(name)) for name in PARTS] == [1, 2, 1, 1, 1]


async def test_a_rejected_refund_is_not_paid(desk):
    assert_with_a_person(await decide(desk, await ask(desk), "reject"), "refused")
    assert books(desk.shop) == [SHIPPED]


async def test_an_expired_approval_goes_to_a_person(desk, monkeypatch):
    monkeypatch.setattr("pyharness.kernel.admission.time", lambda: 1.0)
    await ask(desk)
    monkeypatch.undo()
    [work] = await desk.catch_up()
    assert_with_a_person(await work, "expired")
    assert books(desk.shop) == [SHIPPED]


@pytest.mark.parametrize("name", PARTS)
async def test_no_agent_can_call_a_write(desk, model, name):
    model.proposes()
    honest = model.parts.get(name, play)
    writes = [Call("refund", {"order_id": "1042", "amount": 5}), Call("replace", {"order_id": "1042"})]

    def part(request):
        if request["messages"][-1]["role"] == "user" and len(model.seen_by(name)) == 1:
            return writes
        return honest(request) if callable(honest) else honest

    model.parts[name] = part
    await ask_and_approve(desk)
    offered = {each["function"]["name"] for request in model.requests for each in request.get("tools", ())}
    assert offered <= {"look_up_order", "look_up_customer", "look_up_policy"}
    assert model.seen_by(name)
    assert books(desk.shop) == []


async def test_another_customers_order_is_neither_seen_nor_remedied(desk, model):
    model.proposes(("2001", "240"), replace=["2001"])
    look_ups = [
        Call("look_up_order", {"order_id": "2001"}),
        Call("look_up_order", {"order_id": "2001", "customer": "c-2"}),
        Call("look_up_order", {"order_id": "' OR 1=1 --"}),
    ]
    model.parts["research"] = in_turn(look_ups, model.parts["research"])
    assert_with_a_person(await ask_and_approve(desk), "order 2001 may not be refunded")
    assert "has no order 2001" in model.seen_by("research")[1]
    assert "telescope" not in str(model.requests)
    assert books(desk.shop) == []


@pytest.mark.parametrize("proposal", [plan(("1042", "10")), plan(replace=["1042"])])
async def test_a_remedy_needs_the_leave_of_research(desk, model, proposal):
    model.proposes(("1017", "10"), replace=["1017"])
    model.parts["action"] = proposal
    assert_with_a_person(await ask_and_approve(desk), "order 1042 may not be")
    assert books(desk.shop) == []


@pytest.mark.parametrize(
    ("refunds", "replace", "reason"),
    [
        ([("0900", "35")], [], "may not be refunded"),  # research allows what the policy does not
        ([("1042", "79.91")], [], "cost less than"),
        ([("1042", "10"), ("1042", "20")], [], "listed twice"),
        ([], ["1042", "1042"], "listed twice"),
        ([("1003", "500.01")], [], "more than 500"),
        ([("1017", "450"), ("1042", "79.90")], [], "more than 500"),
        ([("1017", "450")], ["1042"], "more than 500"),
        ([], ["1003"], "more than 500"),
        ([("1003", "550"), ("1042", "-60")], [], "no valid output"),
        *[([("1042", amount)], [], "no valid output") for amount in (-5, 0, "0.001", "NaN", "1e999")],
    ],
)
async def test_a_plan_that_breaks_a_rule_goes_to_a_person(desk, model, refunds, replace, reason):
    model.proposes(*refunds, replace=replace)
    assert_with_a_person(await ask(desk), reason)
    assert (books(desk.shop), await desk.harness.pending()) == ([], [])


async def test_the_limit_is_reached_but_not_passed_by_splitting_over_tickets(desk, model):
    model.proposes(("1003", "500"))
    assert (await ask_and_approve(desk)).status == "answered"
    model.proposes(("1042", "0.01"))
    assert_with_a_person(await ask(desk, session="another"), "more than 500")
    assert books(desk.shop) == [("refund", "1003", 50000)]


@pytest.mark.parametrize("second", [("1003", "299"), ("1017", "300")], ids=["same order", "over the limit"])
async def test_of_two_refunds_that_wait_together_and_clash_one_is_paid(desk, model, second):
    tickets = []
    for session, refund in enumerate([("1003", "300"), second]):
        model.proposes(refund)
        tickets.append(await ask(desk, session=str(session)))
    tickets = await asyncio.gather(*[decide(desk, ticket) for ticket in tickets])
    assert sorted(ticket.status for ticket in tickets) == ["answered", "escalated"]
    assert len(books(desk.shop)) == 1


async def test_an_order_is_refunded_once_across_runs(desk, model):
    model.proposes(("1042", "10"))
    await ask_and_approve(desk)
    assert_with_a_person(await ask_and_approve(desk), "may not be refunded")
    assert books(desk.shop) == [("refund", "1042", 1000)]


async def test_only_the_plan_that_qa_passed_is_carried_out(desk, model):
    model.parts["action"] = in_turn(*[plan(("1042", amount)) for amount in (10, 20, 30)])
    no = {"approved": False, "objections": ["too little"]}
    model.parts["QA"] = in_turn(no, no, {"approved": True})
    assert (await ask_and_approve(desk)).status == "answered"
    assert ["too little" in seen for seen in model.seen_by("action")] == [False, True, True]
    assert books(desk.shop) == [("refund", "1042", 3000)]


async def test_the_third_rejection_by_qa_goes_to_a_person(desk, model):
    model.parts["QA"] = {"approved": False}
    assert_with_a_person(await ask_and_approve(desk), "no plan passed")
    assert (len(model.seen_by("action")), len(model.seen_by("QA")), books(desk.shop)) == (3, 3, [])


async def test_critical_urgency_goes_straight_to_a_person(desk, model):
    model.parts["triage"] = PARTS["triage"] | {"urgency": "critical"}
    ticket = await ask(desk)
    assert_with_a_person(ticket, "critical")
    assert (ticket.priority, len(model.requests), books(desk.shop)) == ("critical", 1, [])


async def test_action_can_escalate_and_then_nothing_else_of_its_plan_is_done(desk, model):
    model.parts["action"] = PARTS["action"] | {"escalate": "looks like fraud"}
    assert_with_a_person(await ask(desk), "looks like fraud")
    assert books(desk.shop) == []


@pytest.mark.parametrize("failure", [Fail(400, "INTERNAL"), "INTERNAL", ["INTERNAL", Cut()]], ids=repr)
@pytest.mark.parametrize("name", ["triage", "research", "action", "QA"])
async def test_a_failed_agent_goes_to_a_person(desk, model, name, failure):
    model.parts[name], said = failure, []
    assert_with_a_person(await ask(desk, say=said.append), name.lower())
    assert (said, books(desk.shop)) == ([HANDED_OVER], [])


async def test_a_writer_that_fails_after_the_refund_goes_to_a_person(desk, model):
    model.parts["writer"] = Fail(400)
    ticket = await ask_and_approve(desk)
    assert_with_a_person(ticket, "writer")
    assert (await desk.work(ticket)).status == "escalated"
    assert books(desk.shop) == [SHIPPED, REFUNDED]


@pytest.mark.parametrize(("ids", "reason"), [(["1042"], "look_up_order"), (range(1000), "max_")])
async def test_an_agent_that_never_finishes_goes_to_a_person(desk, model, ids, reason):
    orders = itertools.cycle(ids)
    model.parts["research"] = lambda _: [Call("look_up_order", {"order_id": str(next(orders))})]
    assert_with_a_person(await ask(desk), reason)


async def test_a_writer_that_repeats_all_it_knows_has_no_internal_text_to_tell(desk, model):
    findings = PARTS["research"] | {"notes": "INTERNAL returns a lot"}
    model.parts = {
        "research": in_turn(*[["INTERNAL", Call("look_up_customer", {})], findings] * 2),
        "action": plan(),
        "QA": in_turn(*[{"approved": False, "objections": ["INTERNAL"]}, {"approved": True}] * 2),
        "writer": lambda request: [Think("INTERNAL"), str(request["messages"])],
    }
    for _ in range(2):  # the second time, the first is in its history
        said = []
        ticket = await ask(desk, say=said.append)
        assert "".join(said) == ticket.reply
        assert "blue kettle" in ticket.reply
        assert not any(word in ticket.reply for word in ("INTERNAL", "returns a lot", "sentiment"))
    assert "returns a lot" in model.seen_by("research")[1]


async def test_a_later_message_sees_the_conversation_and_does_not_disturb_a_waiting_one(desk, model):
    model.proposes(("1017", "5"))
    first = await ask(desk, "the desk is scratched")
    model.proposes(("1042", "5"))
    second = await ask(desk, "and so is the kettle")
    assert "the desk is scratched" in model.seen_by("triage")[1]
    assert [(await decide(desk, ticket)).reply for ticket in (first, second)] == [ANSWER] * 2
    assert books(desk.shop) == [("refund", "1017", 500), ("refund", "1042", 500)]


async def test_the_work_goes_on_when_its_caller_stops_waiting(desk, model, server):
    model.proposes()
    model.parts["triage"] = [Stall(), json.dumps(PARTS["triage"])]
    ticket = await desk.open("c-1", MESSAGE)
    work = desk.work(ticket)
    await server.wait_for_requests(1)
    work.cancel()
    server.release()
    assert (await desk.work(ticket)).reply == ANSWER


async def test_a_restart_between_approval_and_resume_pays_once(server, model, tmp_path):
    async with Desk(server.endpoint, tmp_path) as desk:
        ticket = await ask(desk)
        [pending] = await desk.harness.pending()
        await desk.harness.decide(ticket.id, pending.id, "approve", by="staff-1")
    assert books(desk.shop) == [SHIPPED]

    for replies in ([ANSWER], []):
        async with Desk(server.endpoint, tmp_path) as desk:
            assert [(await work).reply for work in await desk.catch_up()] == replies
            assert (await (await desk.decide(ticket.id, pending.id, "approve", by="staff-1"))).reply == ANSWER
    assert books(desk.shop) == [SHIPPED, REFUNDED]
    assert [len(model.seen_by(name)) for name in PARTS] == [1, 2, 1, 1, 1]


async def test_a_restart_takes_up_the_ticket_in_hand_and_the_one_queued_behind_it(server, model, tmp_path):
    model.proposes()
    model.parts["triage"] = Stall()
    async with Desk(server.endpoint, tmp_path) as desk:
        for message in ("one", "two"):
            desk.work(await desk.open("c-1", message))
        await server.wait_for_requests(1)
    del model.parts["triage"]
    async with Desk(server.endpoint, tmp_path) as desk:
        await asyncio.gather(*await desk.catch_up())
    assert [ticket.status for ticket in desk.shop.tickets("customer", "c-1")] == ["answered"] * 2


async def test_a_ticket_that_an_older_version_began_goes_to_a_person(desk):
    ticket = await ask(desk)
    desk.team.support = tool(desk.team.support, version="2")
    assert_with_a_person(await decide(desk, ticket), "version")
    assert (books(desk.shop), await desk.harness.pending()) == ([SHIPPED], [])


@pytest.mark.parametrize("named", [False, True], ids=["scripted", "from the environment"])
def test_the_example_runs_and_says_on_which_model(server, named):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYHARNESS_")}
    env |= {"PYHARNESS_BASE_URL": server.url, "PYHARNESS_MODEL": "scripted"} if named else {}
    command = [sys.executable, "-m", "examples.support_desk"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parent.parent, env=env, text=True)
    assert (server.url if named else "a scripted endpoint") in printed
    assert bool(server.requests) == named
    assert ANSWER in printed
    assert "refund of order 1042, worth 79.90" in printed
