"""Turns that begin on a partial transcript."""

import asyncio

import pytest

from pyharness import Agent, Budget, Harness, ToolCall
from pyharness.kernel import speculation
from pyharness.testing import Call, Stall
from tests.voice import Booking, first_text, spoken, transcript


async def reaches(run, name):
    async for event in run:
        if isinstance(event, ToolCall) and event.name == name:
            break
    for _ in range(10):
        await asyncio.sleep(0)


async def next_history(harness, server):
    server.add("Fine.")
    await harness.run(Agent("host", server.endpoint), "Next", session="call")
    return transcript(server.requests[-1])


@pytest.mark.parametrize("effect", ["write", "idempotent"])
async def test_text_and_reads_run_early_and_a_write_waits_for_commit(harness, server, effect):
    look, booking = Booking(name="look", effect="read"), Booking(effect=effect)
    server.add(["Let me see.", Call("look")], Call("book"), "Booked.")
    agent = Agent("host", server.endpoint, tools=[look.tool, booking.tool])
    run = harness.start(agent, "Book it", session="call", speculative=True)
    await reaches(run, "book")
    await harness.snapshot(session="call")  # long enough for a write that did not wait
    assert (look.count, booking.count) == (1, 0)
    run.commit()
    assert (await run).output == "Booked."
    assert (booking.count, len(server.requests)) == (1, 3)
    assert (await next_history(harness, server))[-3:] == ["tool: booked", "assistant: Booked.", "user: Next"]


@pytest.mark.parametrize("approval", [False, True])
@pytest.mark.parametrize("how", ["cancel", "cancel, then commit", "a newer run", "time", "closing"])
async def test_a_discarded_turn_leaves_nothing(db, server, monkeypatch, how, approval):
    booking = Booking(approval=approval)
    server.add(["Booking.", Call("book")])
    if how == "time":
        monkeypatch.setattr(speculation, "SPECULATION_SECONDS", 0.05)
    async with Harness(db) as harness:
        agent = Agent("host", server.endpoint, tools=[booking.tool], input_guards=[lambda text: True])
        run = harness.start(agent, "Book", session="call", speculative=True)
        await reaches(run, "book")
        await server.wait_for_requests(1)
        if how.startswith("cancel"):
            run.cancel()
        if how == "a newer run":
            newer = harness.start(Booking().tool, session="call", speculative=True)
            await run
            newer.cancel()
        if how.endswith("commit"):
            run.commit()
        if how != "closing":
            await run
    assert ((await run).status, booking.count) == ("terminated", 0)
    async with Harness(db) as harness:
        assert await next_history(harness, server) == ["user: Next"]
        assert await harness.pending() == await harness.unfinished() == []


async def test_a_finished_answer_waits_for_commit_whatever_its_deadline(harness, server):
    server.add("At noon.")
    budget = Budget(max_latency_ms=300)
    run = harness.start(
        Agent("host", server.endpoint), "When?", session="call", speculative=True, budget=budget
    )
    said = await spoken(run)
    await asyncio.sleep(0.31)
    run.commit()
    result = await run
    assert said == (result.fallback or result.output)
    assert await next_history(harness, server) == ["user: When?", f"assistant: {said}", "user: Next"]


async def test_a_turn_that_is_committed_and_then_cancelled_keeps_its_words(harness, server):
    booking = Booking()
    server.add(["Booking.", Call("book")])
    run = harness.start(
        Agent("host", server.endpoint, tools=[booking.tool]), "Book", session="call", speculative=True
    )
    await reaches(run, "book")
    run.commit()
    run.cancel()
    assert (await next_history(harness, server))[:2] == ["user: Book", "assistant: Booking. book()"]
    assert booking.count == 0


async def test_a_turn_that_is_committed_while_it_queues_keeps_its_place(harness, server):
    server.add(["One", Stall()], "Two", "Three")
    agent = Agent("host", server.endpoint)
    await first_text(harness.start(agent, "1", session="call"))
    second = harness.start(agent, "2", session="call", speculative=True)
    await asyncio.sleep(0)
    second.commit()
    third = harness.start(agent, "3", session="call")
    server.release()
    await third
    assert transcript(server.requests[-1]) == [
        "user: 1",
        "assistant: One",
        "user: 2",
        "assistant: Two",
        "user: 3",
    ]


async def test_it_interrupts_only_when_committed(harness, server):
    server.add(["One", Stall()], "Two")
    agent = Agent("host", server.endpoint)
    first = harness.start(agent, "1", session="call")
    await first_text(first)
    second = harness.start(agent, "2", session="call", speculative=True, on_busy="interrupt")
    assert (await spoken(second), first.status) == ("Two", "running")
    second.commit()
    assert ((await first).status, (await second).status) == ("terminated", "completed")
    assert await next_history(harness, server) == [
        *("user: 1", "assistant: One", "user: 2", "assistant: Two", "user: Next")
    ]


async def test_it_does_not_repeat_a_write_that_was_made_after_it_read_the_history(harness, server):
    booking = Booking()
    server.add(["Booking.", Stall(), Call("book")], Call("book"), "Booked.", "It was booked already.")
    agent = Agent("host", server.endpoint, tools=[booking.tool])
    first = harness.start(agent, "Book it", session="call")
    await first_text(first)
    second = harness.start(agent, "Please", session="call", speculative=True, on_busy="interrupt")
    await reaches(second, "book")
    server.release()
    await first
    second.commit()
    await second
    assert booking.count == 1
    assert "tool: booked" in transcript(server.requests[-1])


async def test_a_newer_run_of_another_owner_discards_it(db, harness, server):
    server.add("Stale.")
    run = harness.start(Agent("host", server.endpoint), "Early", session="call", speculative=True)
    await spoken(run)
    async with Harness(db) as other:
        await next_history(other, server)
    run.commit()
    assert (await run).status == "terminated"
    assert await next_history(harness, server) == ["user: Next", "assistant: Fine.", "user: Next"]
