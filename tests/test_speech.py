"""What reaches the caller's ear: only the answer, with a flush before a pause, filler and a fallback."""

import asyncio

import pytest

from pyharness import Agent, Budget, Flush, Reasoning, Text, ToolCall, tool
from pyharness.errors import UsageError
from pyharness.testing import Call, Cut, Stall, Think
from pyharness.voice import sentences
from tests.voice import Booking, first_text, spoken, transcript


async def test_reasoning_is_never_spoken_however_the_chunks_fall(harness, server):
    reply, agent = "<think>secret</think>Hello there.", Agent("host", server.endpoint)
    for size in range(1, 12):
        server.add([Think("secret"), *(reply[at : at + size] for at in range(0, len(reply), size))])
        assert await spoken(harness.start(agent, "Hi")) == "Hello there."


@pytest.mark.parametrize(
    ("speak", "said"), [(False, "I will ask. Done."), (True, "I will ask. Billing. Done.")]
)
async def test_an_inner_agent_is_silent_unless_it_is_marked_to_speak(harness, server, speak, said):
    inner = Agent("classify", server.endpoint, speak=speak)
    server.add(["I will ask.", Call("classify", {"input": "refund"})], "Billing.", "Done.")
    assert await spoken(harness.start(Agent("host", server.endpoint, tools=[inner]), "Refund")) == said


async def test_text_is_flushed_at_the_first_piece_of_a_call(harness, server):
    server.add(["It costs 3.", Call("book"), Stall()], "Booked.")
    run = harness.start(Agent("host", server.endpoint, tools=[Booking().tool]), "Book it")
    speech = sentences(run)
    assert await anext(speech) == "It costs 3."
    server.release()
    assert [sentence async for sentence in speech] == ["Booked."]


@pytest.mark.parametrize("slow", [True, False])
async def test_filler_is_said_only_while_a_slow_tool_runs_and_stays_out_of_history(harness, server, slow):
    booking = Booking(slow=slow)
    server.add(["Sure.", Call("book")], "Booked.")
    agent = Agent(
        "host", server.endpoint, tools=[booking.tool], filler="Hold on.", filler_after=0 if slow else 60
    )
    events = []
    async for event in harness.start(agent, "Book it"):
        if isinstance(event, Text | Flush):
            events.append(event)
        if len(events) > 3:
            booking.may_finish.set()
    filler = [Text(" Hold on.", "filler"), Flush()] if slow else []
    assert events == [Text("Sure."), Flush(), *filler, Text(" Booked.")]
    assert "Hold on" not in str(server.requests[-1])


async def test_filler_does_not_talk_over_an_inner_agent(harness, server):
    @tool(effect="read", speak=True)
    async def announce() -> str:
        return "Table nine."

    async def seat(ctx) -> str:
        await ctx.call(announce)
        await asyncio.sleep(0.15)
        return "seated"

    server.add(Call("seat"), "Enjoy.")
    agent = Agent(
        "host", server.endpoint, tools=[tool(seat, effect="read")], filler="Hold on.", filler_after=0.1
    )
    assert (await spoken(harness.start(agent, "Seat me"))).endswith("Table nine. Enjoy.")


@pytest.mark.parametrize(("end", "status"), [(Cut(), "failed"), (Stall(), "terminated")], ids=repr)
async def test_a_failure_or_a_deadline_ends_with_the_fallback_line(harness, server, end, status):
    server.add(["It is", end], "Fine.")
    agent = Agent("host", server.endpoint, fallback="Sorry.")
    budget = Budget(max_latency_ms=400) if status == "terminated" else None
    run = harness.start(agent, "Price?", session="call", budget=budget)
    assert await spoken(run) == "It is Sorry."
    assert (await run).status == status
    await harness.run(agent, "Again", session="call")
    assert transcript(server.requests[-1])[1] == "assistant: It is Sorry."


async def test_a_slow_reader_stalls_nothing_and_misses_nothing(harness, server):
    pieces = [Think("hm "), Stall(0)] * 1100
    server.add([*pieces, *["la "] * 3000, Call("book")], "Done.")
    run = harness.start(Agent("host", server.endpoint, tools=[Booking().tool]), "Sing")
    assert (await run).output == "Done."
    events = [event async for event in run]
    assert events[:3] == [Reasoning("hm " * 1100), Text("la " * 3000), Flush()]
    assert isinstance(events[3], ToolCall) and len(events) == 6


async def test_a_second_reader_is_refused_and_the_first_goes_on(harness, server):
    server.add([Stall(), "Hello."])
    run = harness.start(Agent("host", server.endpoint), "Hi")
    reader = asyncio.create_task(spoken(run))
    await asyncio.sleep(0)
    with pytest.raises(UsageError, match="one reader"):
        await first_text(run)
    server.release()
    assert await reader == "Hello."
