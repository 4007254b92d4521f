"""Cancelling a turn: what stops, what finishes, and what the next turn is told."""

import asyncio
import threading

import pytest

from pyharness import Agent, Harness, ToolCall, tool
from pyharness.kernel import sessions
from pyharness.testing import Call, Stall
from tests.voice import Booking, first_text, transcript


async def test_cancel_closes_the_stream_and_the_next_turn_sees_what_was_said(harness, server):
    server.add(["It left the", Stall()], "Sure.")
    agent = Agent("host", server.endpoint)
    run = harness.start(agent, "Where is it?", session="call")
    assert await first_text(run) == "It left the"
    run.cancel()
    await harness.run(agent, "The other one", session="call", on_busy="reject")
    await server.wait_for_disconnects(1)
    assert ((await run).status, (await run).fallback) == ("terminated", None)
    assert transcript(server.requests[1]) == [
        "user: Where is it?",
        "assistant: It left the",
        "user: The other one",
    ]


async def test_cancel_works_from_another_thread(harness, server):
    server.add(["Well", Stall()])
    run = harness.start(Agent("host", server.endpoint), "Hello")
    await first_text(run)
    threading.Thread(target=run.cancel).start()
    assert (await run).status == "terminated"


@pytest.mark.parametrize("speculative", [False, True])
async def test_a_cancel_at_any_await_point_leaves_a_true_history(server, speculative):
    """The write runs once if the next request says so, and otherwise never."""

    @tool(effect="read")
    async def look() -> str:
        await asyncio.sleep(0)
        return "free"

    def script(request):
        last = request["messages"][-1]
        return ["Let me see.", Call("look"), Call("book")] if last["content"] == "Book it" else "Done."

    outcomes, booking = set(), Booking()
    with type(server)(script) as server:
        agent = Agent("host", server.endpoint, tools=[look, booking.tool])
        async with Harness(":memory:") as harness:
            for after_reply in (False, True):
                for hops in range(30):
                    booking.count, session = 0, f"{after_reply}-{hops}"
                    run = harness.start(agent, "Book it", session=session, speculative=speculative)
                    if after_reply:
                        await first_text(run)
                    run.commit()
                    for _ in range(hops):
                        await asyncio.sleep(0)
                    run.cancel()
                    assert (await harness.run(agent, "Well?", session=session)).output == "Done."
                    seen = transcript(
                        next(r for r in reversed(server.requests) if "Well?" in transcript(r)[-1])
                    )
                    assert seen[0].startswith("user: Book it")
                    assert booking.count == seen.count("tool: booked")
                    outcomes.add(booking.count)
                    await run
    assert outcomes == {0, 1}


@pytest.mark.parametrize("effect", ["write", "idempotent"])
async def test_a_write_past_its_grace_is_in_progress_until_its_outcome_comes(
    harness, server, monkeypatch, effect
):
    monkeypatch.setattr(sessions, "GRACE_SECONDS", 0.01)
    booking = Booking(slow=True, effect=effect)

    @tool(effect="read")
    async def check() -> str:
        booking.may_finish.set()
        while b'"booked"' not in (await harness.store.read([run.run_id]))[0]:
            await asyncio.sleep(0.002)
        return "checked"

    server.add(Call("book"), Call("check"), "It is booked.")
    agent = Agent("host", server.endpoint, tools=[booking.tool, check])
    run = harness.start(agent, "Book it", session="call")
    await booking.begun.wait()
    run.cancel()
    assert (await run).status == "terminated"
    await harness.run(agent, "Well?", session="call")
    assert transcript(server.requests[1])[2] == "tool: In progress. Do not repeat this call."
    assert transcript(server.requests[2])[2] == "tool: booked"
    assert booking.count == 1


async def test_a_write_in_progress_is_not_made_again(harness, server, monkeypatch):
    monkeypatch.setattr(sessions, "GRACE_SECONDS", 0.01)
    booking = Booking(slow=True)
    server.add(Call("book"), Call("book"), "One moment.")
    agent = Agent("host", server.endpoint, tools=[booking.tool])
    run = harness.start(agent, "Book it", session="call")
    await booking.begun.wait()
    await harness.run(agent, "Book it!", session="call", on_busy="interrupt")
    booking.may_finish.set()
    assert [each.kind for each in (await run).pending] == ["running"]
    assert booking.count == 1


async def test_words_that_are_interrupted_while_they_wait_for_a_write_stay_in_history(harness, server):
    booking = Booking(slow=True)
    server.add(Call("book"), "It is booked.")
    agent = Agent("host", server.endpoint, tools=[booking.tool])
    run = harness.start(agent, "Book it", session="call")
    await booking.begun.wait()
    for words, pause in (("Wait", 0.005), ("For two", 0)):
        run.cancel()
        run = harness.start(agent, words, session="call")
        if pause:
            await asyncio.sleep(pause)
    run.cancel()
    await run
    last = harness.start(agent, "Well?", session="call")
    booking.may_finish.set()
    await last
    assert transcript(server.requests[-1])[2:] == ["tool: booked", "user: Wait\n\nFor two\n\nWell?"]


async def test_a_host_tool_that_had_not_started_never_starts(harness, server):
    booking, hang_up = Booking(slow=True), Booking(name="hang_up")
    server.add([Call("book"), Call("hang_up")], "Yes?")
    agent = Agent("host", server.endpoint, tools=[booking.tool, hang_up.tool])
    run = harness.start(agent, "Book it, bye", session="call")
    await booking.begun.wait()
    run.cancel()
    booking.may_finish.set()
    await harness.run(agent, "One more thing", session="call")
    assert hang_up.count == 0
    assert transcript(server.requests[1])[2:4] == [
        "tool: booked",
        "tool: Not run: the turn ended before this call began.",
    ]


@pytest.mark.parametrize("busy", [False, True], ids=["waiting for an event", "in the body of its loop"])
async def test_cancelling_the_reader_cancels_the_run(harness, server, busy):
    server.add(["Goodbye.", Stall()])
    run, reading = harness.start(Agent("host", server.endpoint), "Bye"), asyncio.Event()

    async def read():
        async for _ in run:
            reading.set()
            if busy:
                await asyncio.Future()

    reader = asyncio.create_task(read())
    await reading.wait()
    reader.cancel()
    assert (await run).status == "terminated"
    await server.wait_for_disconnects(1)


async def test_leaving_the_loop_over_events_does_not_cancel(harness, server):
    booking = Booking(slow=True)
    server.add(Call("book"), "Done.")
    run = harness.start(Agent("host", server.endpoint, tools=[booking.tool]), "Book it")
    async for event in run:
        if isinstance(event, ToolCall):
            break
    await booking.begun.wait()
    booking.may_finish.set()
    assert (await run).output == "Done."
