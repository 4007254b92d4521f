"""A run as it stood at an earlier event or moment."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

from pyharness import Agent, audit, tool
from pyharness.cli import main
from pyharness.errors import UsageError
from pyharness.journal import read_events
from pyharness.testing import Call


def texts(messages):
    return [message["content"] for message in messages]


def event(result, type, path):
    return next(each.seq for each in read_events(result.record) if (each.type, each.path) == (type, path))


@pytest.fixture
async def approved(harness, server):
    @tool(approval=True, expires=3600)
    async def refund(order: str) -> str:
        return "refunded"

    server.add(Call("refund", {"order": "7"}), "Done\x1b[2J")
    agent = Agent("shop", server.endpoint, tools=[refund])
    result = await harness.run(agent, "Refund 7", run_id="r", history=[{"role": "user", "content": "Hi"}])
    await harness.decide("r", result.pending[0].id, "approve", by="supervisor")
    return await harness.resume(agent, "r")


async def test_status_steps_pending_and_messages_are_those_of_each_event(approved, db):
    asked = await audit.run_at(db, "r", event(approved, "waiting_input", ""))
    assert asked.status == "waiting_input"
    assert [(step.path, step.status) for step in asked.steps] == [
        ("model#0", "finished"),
        ("refund#0.0", "asked"),
    ]
    assert [(each.kind, each.arguments) for each in asked.pending] == [("approval", {"order": "7"})]
    assert asked.messages[-1]["content"].startswith("Awaiting approval")
    assert await audit.run_at(db, "r", asked.time) == asked

    writing = await audit.run_at(db, "r", event(approved, "started", "refund#0.0"))
    assert [each.kind for each in writing.pending] == ["running"]
    first, last = await audit.run_at(db, "r", 0), await audit.run_at(db, "r", -1)
    assert (first.status, first.steps, texts(first.history)) == ("initializing", [], ["Hi"])
    assert (last.status, last.pending, last.messages) == ("completed", [], approved.messages)


async def test_an_approval_is_pending_until_it_expires_as_of_the_moment_asked_for(harness, server):
    server.add(Call("pay"))
    pay = tool(lambda: "paid", name="pay", approval=True, expires=0.05)
    result = await harness.run(Agent("shop", server.endpoint, tools=[pay]), "Pay")
    while await harness.pending():
        await asyncio.sleep(0.01)
    assert (await audit.run_at(harness.store, result.run_id, event(result, "asked", "pay#0.0"))).pending
    assert not (await audit.run_at(harness.store, result.run_id, datetime.now(UTC))).pending


async def test_earlier_turns_are_as_they_stood_then(harness, server):
    server.add("One two three", "Second", "Third")
    agent = Agent("shop", server.endpoint)
    first = await harness.run(agent, "a", session="s")
    second = await harness.run(agent, "b", session="s")
    await harness.heard(first.run_id, "One")
    await harness.run(agent, "c", session="s")
    then = await audit.run_at(harness.store, second.run_id, 0)
    assert then.history == server.requests[1]["messages"][:2]
    assert texts(then.history) == ["a", "One two three"]
    now = await audit.run_at(harness.store, second.run_id, datetime.now(UTC))
    assert now.history == server.requests[2]["messages"][:2] != then.history


async def test_a_moment_that_the_record_lacks_is_refused(approved, harness):
    for at, message in (
        (999, "its events are 0 to"),
        (datetime.now(UTC) - timedelta(days=1), "had not begun"),
        (datetime.now(), "time zone"),
    ):
        with pytest.raises(UsageError, match=message):
            await audit.run_at(harness.store, "r", at)
    run = (await harness.store.find("r")).id
    await harness.store.erase(run=run)
    with pytest.raises(UsageError, match="erased"):
        await audit.run_at(harness.store, run, 0)


async def test_show_at_prints_a_moment_as_text_or_json(approved, db, capsys):
    async def show(*args):
        assert await asyncio.to_thread(main, ["show", str(db), "r", "--at", *args]) == 0
        return capsys.readouterr().out

    then = json.loads(await show(str(event(approved, "waiting_input", "")), "--json"))
    assert (then["status"], then["pending"][0]["name"]) == ("waiting_input", "refund")
    assert "refund#0.0: asked" in await show(then["time"].removesuffix("+00:00"))
    last = await show("-1")
    assert 'assistant: "Done' in last and "\x1b" not in last
