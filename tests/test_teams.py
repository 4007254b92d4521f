"""Agents that hand over to, and call, one another."""

import json
from decimal import Decimal

import pytest
from pydantic import BaseModel

from pyharness import Agent, Context, Endpoint, Escalation, Harness, Price, Text, errors, tool
from pyharness.testing import Call


class Ticket(BaseModel):
    topic: str


def system(request):
    return request["messages"][0]["content"]


def pair(endpoint):
    billing = Agent(
        "billing", endpoint, instructions="Bill.", description="Invoices.", handoffs=lambda: [front]
    )
    front = Agent("front", endpoint, instructions="Greet.", handoffs=[billing])
    return front


async def spoken(run):
    return "".join([event.text async for event in run if isinstance(event, Text)])


async def test_a_handoff_speaks_and_the_session_remembers_it_across_a_restart(server, db):
    server.add(["Passing you on.", Call("transfer", {"agent": "billing"})], "Billing here.", "Still billing.")
    async with Harness(db) as harness:
        text = await spoken(harness.start(pair(server.endpoint), "My invoice", session="s"))
    async with Harness(db) as harness:
        await harness.run(pair(server.endpoint), "And?", session="s")
    assert text == "Passing you on. Billing here."
    assert [system(request) for request in server.requests] == ["Greet.", "Bill.", "Bill."]
    assert "billing: Invoices." in server.requests[0]["tools"][0]["function"]["description"]


async def test_an_unknown_colleague_is_an_error_that_the_model_can_correct(harness, server):
    server.add(Call("transfer", {"agent": "legal"}), Call("transfer", {"agent": "billing"}), "Billing here.")
    result = await harness.run(pair(server.endpoint), "Help")
    assert "billing" in server.requests[1]["messages"][-1]["content"]
    assert [system(request) for request in server.requests] == ["Greet.", "Greet.", "Bill."]
    assert result.output == "Billing here."


async def test_ping_pong_ends_after_two_cycles_in_an_escalation(harness, server):
    server.add(*[Call("transfer", {"agent": name}) for name in ["billing", "front"] * 5])
    agent = pair(server.endpoint)
    result = await harness.run(agent, "Help")
    assert (result.status, result.error, len(server.requests)) == ("completed", None, 4)
    assert isinstance(result.output, Escalation) and result.escalation.priority == "high"
    assert result.escalation.context == {"agents": ["front", "billing"] * 2 + ["front"], "input": "Help"}
    assert (await harness.resume(agent, result.run_id)).escalation == result.escalation


async def test_an_agent_as_a_tool_sees_only_its_typed_input_and_is_never_heard(harness, server):
    inner = Agent("expert", server.endpoint, input=Ticket, description="Knows things.")
    server.add(Call("expert", {"topic": "tides"}), "Internal notes.", "Here you are.")
    outer = Agent("front", server.endpoint, tools=[inner])
    history = [{"role": "user", "content": "Private."}, {"role": "assistant", "content": "Noted."}]
    run = harness.start(outer, "Ask about tides", history=history)
    assert await spoken(run) == "Here you are."
    assert server.requests[1]["messages"] == [{"role": "user", "content": '{"topic":"tides"}'}]
    assert server.requests[2]["messages"][-1]["content"] == "Internal notes."
    assert server.requests[0]["tools"][0]["function"]["description"] == "Knows things."


async def test_an_inner_agent_that_is_marked_to_speak_is_heard_and_remembered(harness, server):
    classify = Agent("classify", server.endpoint, output=Ticket)
    reply = Agent(
        "reply", server.endpoint, speak=True, instructions=lambda ctx: ctx.outputs["classify"].topic
    )

    @tool(effect="read")
    async def desk(message: str, ctx: Context) -> str:
        await ctx.call(classify, message)
        return await ctx.call(reply, message)

    server.add('{"topic": "tides"}', "High at noon.", '{"topic": "moon"}', "It is full.")
    assert await spoken(harness.start(desk, "When?", session="s")) == "High at noon."
    await harness.run(desk, "And the moon?", session="s")
    sent = [message["content"] for message in server.requests[3]["messages"]]
    assert sent == ["moon", "When?", "High at noon.", "And the moon?"]
    assert "tides" not in json.dumps(server.requests[2:])


async def test_typed_outputs_do_not_outlive_their_run(harness, server):
    classify = Agent("classify", server.endpoint, output=Ticket)

    @tool(effect="read")
    async def desk(message: str, ctx: Context) -> list[str]:
        before = list(ctx.outputs)
        await ctx.call(classify, message)
        return before + list(ctx.outputs)

    server.add('{"topic": "a"}', '{"topic": "b"}')
    assert [(await harness.run(desk, "x", session="s")).output for _ in range(2)] == [["classify"]] * 2


async def test_each_agent_has_its_own_model_and_its_own_bill(harness, server):
    dear = Endpoint(server.url, "scripted", price=Price("3", "15"), reasoning_effort="high")
    server.add(Call("expert", {"input": "Think."}), "Thought.", "Done.")
    result = await harness.run(Agent("front", server.endpoint, tools=[Agent("expert", dear)]), "Go")
    assert [request.get("reasoning_effort") for request in server.requests] == [None, "high", None]
    expert, front = result.usage_by_agent["expert"], result.usage_by_agent["front"]
    assert expert.cost == Decimal(3 * expert.input_tokens + 15 * expert.output_tokens) / 10**6 > 0
    assert (front.cost, result.usage.tokens) == (0, front.tokens + expert.tokens)


def test_colleagues_must_agree_on_the_output(server):
    with pytest.raises(errors.UsageError, match="same output"):
        Agent("a", server.endpoint, handoffs=[Agent("b", server.endpoint, output=Ticket)])


async def test_a_flows_typed_input_stays_out_of_its_sessions_history(harness, server):
    async def classify(ticket: Ticket) -> Ticket:
        return ticket

    server.add("Hello.")
    await harness.run(classify, Ticket(topic="internal"), session="s")
    await harness.run(Agent("a", server.endpoint), "Hi", session="s")
    assert server.requests[0]["messages"] == [{"role": "user", "content": "Hi"}]
