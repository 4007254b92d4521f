"""The model sees what the caller heard, and the record keeps both."""

import asyncio

import pytest

from pyharness import Agent, Harness, HarnessError
from pyharness.testing import Call, Stall
from tests.voice import Booking, first_text, transcript


async def history(harness, server):
    server.add("Fine.")
    await harness.run(Agent("host", server.endpoint), "Next", session="call")
    return transcript(server.requests[-1])


@pytest.mark.parametrize(
    ("reports", "before", "after"),
    [
        (["Let me look. It is"], "Let me look. ", ["assistant: It is"]),
        (["Let me"], "Let me ", []),
        ([""], "", []),
        (["", "Let me look. It", "Let me look. It"], "Let me look. ", ["assistant: It"]),
        (["let me look it is 12 50"], "Let me look. ", ["assistant: It is **12.50 €**."]),
    ],
)
@pytest.mark.parametrize("restart", [False, True])
async def test_the_last_report_stands(db, harness, server, reports, before, after, restart):
    server.add(["Let me look.", Call("book")], "It is **12.50 €**.")
    result = await harness.run(
        Agent("host", server.endpoint, tools=[Booking().tool]), "Price?", session="call"
    )
    async with Harness(db) as other:
        await asyncio.gather(
            *[(other if restart else harness).heard(result.run_id, text) for text in reports]
        )
    seen = await history(harness, server)
    assert seen == ["user: Price?", f"assistant: {before}book()", "tool: booked", *after, "user: Next"]
    [record] = await harness.store.read([result.run_id])
    assert b"It is **12.50" in record and f'{{"text":"{reports[-1]}"}}'.encode() in record


async def test_a_turn_waits_for_a_report_that_was_begun_before_it(harness, server):
    server.add("One, two, three.")
    run = harness.start(Agent("host", server.endpoint), "Count", session="call")
    await run
    report = asyncio.create_task(run.heard("One,"))
    assert await history(harness, server) == ["user: Count", "assistant: One,", "user: Next"]
    await report


async def test_closing_waits_for_a_report_that_has_begun(db, harness, server):
    server.add("One, two, three.")
    async with Harness(db) as closing:
        run = closing.start(Agent("host", server.endpoint), "Count", session="call")
        await run
        report = asyncio.create_task(run.heard("One,"))
        await asyncio.sleep(0)
    await report
    assert (await history(harness, server))[1] == "assistant: One,"


async def test_a_report_adds_nothing_to_an_erased_session(db, harness, server):
    server.add("One, two, three.")
    run = harness.start(Agent("host", server.endpoint), "Count", session="call")
    await run
    await harness.store.erase(session="call")
    with pytest.raises(HarnessError, match="erased"):
        await run.heard("One, two")
    assert b"One, two" not in (await harness.store.read([run.run_id]))[0]


async def test_a_report_may_come_after_later_turns(harness, server):
    server.add("One, two, three.")
    result = await harness.run(Agent("host", server.endpoint), "Count", session="call")
    await history(harness, server)
    await harness.heard(result.run_id, "One")
    assert (await history(harness, server))[:3] == ["user: Count", "assistant: One", "user: Next"]


@pytest.mark.parametrize(
    ("report", "last"), [(None, "It is booked."), ("It is", "It is"), ("I will ask. It is", "It is")]
)
async def test_a_report_does_not_cover_what_is_said_after_a_resume(harness, server, report, last):
    server.add(["I will ask.", Call("book")], "It is booked.")
    agent = Agent("host", server.endpoint, tools=[Booking(approval=True).tool])
    result = await harness.run(agent, "Book it", session="call")
    await harness.heard(result.run_id, "I will ask.")
    await harness.decide(result.run_id, result.pending[0].id, "approve", by="manager")
    await harness.resume(agent, result.run_id)
    if report:
        await harness.heard(result.run_id, report)
    seen = await history(harness, server)
    assert seen[1:4] == ["assistant: I will ask. book()", "tool: booked", f"assistant: {last}"]


@pytest.mark.parametrize(
    ("cancelled", "report", "confirms"),
    [
        (False, None, True),
        (False, "nine people on friday", True),
        (False, "Nine people", False),
        (False, "", False),
        (True, None, False),
        (True, "Nine people, on Friday", False),
    ],
)
async def test_only_a_read_back_that_was_heard_to_its_end_can_be_confirmed(
    harness, server, cancelled, report, confirms
):
    booking = Booking(read_back=True)
    server.add(["Nine people, on Friday", *[Stall()] * cancelled], Call("book"), "Well.")
    agent = Agent("host", server.endpoint, tools=[booking.tool])
    run = harness.start(agent, "A table", session="call")
    await (first_text(run) if cancelled else run)
    run.cancel()
    if report is not None:
        await run.heard(report)
    await harness.run(agent, "Yes", session="call")
    assert booking.count == confirms
    assert ("read the details back" in transcript(server.requests[-1])[-1]) != confirms


async def test_a_silent_turn_does_not_clear_a_read_back_that_was_cut_off(harness, server):
    booking = Booking(read_back=True)
    server.add("Nine people, on Friday?", Call("book"), "Well.")
    agent = Agent("host", server.endpoint, tools=[booking.tool])
    await harness.heard((await harness.run(agent, "A table", session="call")).run_id, "Nine")
    silent = harness.start(agent, "Yes", session="call")
    silent.cancel()
    await silent.heard("")
    await harness.run(agent, "Go on", session="call")
    assert booking.count == 0


async def test_a_report_during_a_speculation_stops_its_confirmation(harness, server):
    booking = Booking(read_back=True)
    server.add("Nine people, on Friday?", ["Good.", Call("book")], "Well.")
    agent = Agent("host", server.endpoint, tools=[booking.tool])
    result = await harness.run(agent, "A table", session="call")
    run = harness.start(agent, "Yes", session="call", speculative=True)
    await first_text(run)
    await harness.heard(result.run_id, "Nine")
    run.commit()
    await run
    assert booking.count == 0
    assert transcript(server.requests[-1])[1] == "assistant: Nine"
