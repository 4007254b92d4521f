"""With a mask, personal data reaches neither the store nor the model, by any route."""

import json

import pytest

from pyharness import Agent, Context, Harness, ToolError, tool
from pyharness.testing import Call, Cut, Think
from pyharness.voice import mask_personal_data
from tests.voice import Booking, spoken, transcript

CARD, EMAIL = "4111111111111111", "ann@example.com"
PRIVATE = f"card {CARD}, mail {EMAIL}"


@pytest.fixture
async def harness(db, server):
    async with Harness(db, mask=mask_personal_data) as harness:
        yield harness
    stored = b"".join(path.read_bytes() for path in db.parent.rglob("*") if path.is_file()).decode("latin-1")
    assert "[card]" in stored
    for place in (stored, json.dumps(server.requests)):
        assert CARD not in place and EMAIL not in place


async def test_input_instructions_history_and_reports(harness, server):
    server.add("Noted.", "Noted.")
    agent = Agent("host", server.endpoint, instructions=lambda ctx: f"The caller has {ctx.deps}.")
    result = await harness.run(agent, PRIVATE, session="call", deps=PRIVATE)
    await harness.heard(result.run_id, PRIVATE)
    parts = [{"role": "user", "content": [{"type": "text", "text": PRIVATE}]}]
    await harness.run(agent, "Hi", history=[*parts, {"role": "assistant", "content": PRIVATE}], deps="")
    assert transcript(server.requests[0]) == ["user: card [card], mail [email]"]


@pytest.mark.parametrize(
    "outcome",
    [
        PRIVATE,
        {EMAIL: [f"line\n{CARD}"]},
        {"card": int(CARD)},
        json.dumps([f"line\n{CARD}"]),
        ToolError(PRIVATE),
        ValueError(PRIVATE),
    ],
    ids=["text", "keys", "number", "json in text", "refusal", "exception"],
)
async def test_what_a_tool_returns_or_raises(harness, server, outcome):
    @tool(effect="read", on_error="escalate")
    async def look():
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    server.add(Call("look"), "Noted.")
    assert (await harness.run(Agent("host", server.endpoint, tools=[look]), "Hi")).output == "Noted."


@pytest.mark.parametrize(
    "reply",
    [
        [Think(PRIVATE), PRIVATE[:10], PRIVATE[10:]],
        [PRIVATE, Cut()],
        Call("pay", {"card": CARD}),
        Call("pay", {"card": int(CARD)}),
        Call("pay", f'{{"card": "{CARD}'),
        Call("nothing", {"card": CARD}),
    ],
    ids=["text", "cut", "argument", "number", "broken", "unknown"],
)
async def test_what_the_model_writes(harness, server, reply):
    async def pay(card: str) -> str:
        return "paid"

    server.add(reply, "Noted.", "Noted.")
    agent = Agent("host", server.endpoint, tools=[pay])
    await spoken(harness.start(agent, "Hi", session="call"))
    assert (await harness.run(agent, "And?", session="call")).output == "Noted."


async def test_decisions_cancellations_and_escalations(harness, server):
    async def escalate(ctx: Context) -> None:
        ctx.escalate(PRIVATE, context={"card": CARD})

    server.add(Call("book"), "Noted.")
    agent = Agent("host", server.endpoint, tools=[Booking(approval=True).tool])
    asked = await harness.run(agent, "Book it")
    await harness.decide(asked.run_id, asked.pending[0].id, "reject", by="manager", reason=PRIVATE)
    await harness.resume(agent, asked.run_id)
    harness.start(agent, PRIVATE, speculative=True).cancel(PRIVATE)
    assert (await harness.run(tool(escalate, effect="read"))).escalation.context == {"card": "[card]"}


async def test_other_numbers_pass_unchanged(harness):
    async def echo(values: list[float | int | str]) -> list[float | int | str]:
        return values

    values = [1798895633000000, 0.5555555555554444, -4111111111111, "order 1042"]
    assert (await harness.run(echo, [*values, CARD])).output == [*values, "[card]"]
