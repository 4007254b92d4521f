"""A history that outgrows the model's context: windows, summaries and overflows."""

import asyncio
import itertools
import json

import pytest

from pyharness import Agent, Harness
from pyharness.errors import ContextOverflow
from pyharness.testing import Call, Fail, ScriptedEndpoint, Stall
from tests.voice import Booking, transcript, until

OVERFLOW = Fail(400, "This model's maximum context length is 100 tokens.")


def said(number):
    return f"Message {number}, " + "and so on " * 10


def size(request):
    return len(json.dumps(request["messages"], separators=(",", ":")))


def idle():
    return len(asyncio.all_tasks()) == 1


async def test_no_window_parts_a_call_from_its_result():
    """The server refuses a request that holds one without the other."""

    def script(request):
        return "Done." if request["messages"][-1]["role"] == "tool" else [Call("look"), Call("book")]

    tools, lengths = [Booking(name="look", effect="read").tool, Booking().tool], set()
    with ScriptedEndpoint(script) as server:
        async with Harness(":memory:") as harness:
            for window in range(1, 800, 9):
                agent = Agent("host", server.endpoint, tools=tools, window=window)
                for _ in range(4):
                    assert (await harness.run(agent, "Book it", session=str(window))).output == "Done."
                lengths.add(len(server.requests[-1]["messages"]))
    assert lengths >= {4, 9, 19}


async def test_the_window_holds_and_moves_in_steps_that_a_restart_keeps(db):
    with ScriptedEndpoint(lambda request: "Noted.") as server:
        agent = Agent("host", server.endpoint, instructions="Be brief.", window=1000)
        for first in (0, 30):
            async with Harness(db) as harness:
                for number in range(first, first + 30):
                    await harness.run(agent, said(number), session="call")
    assert 2500 < max(map(size, server.requests)) <= 3100
    pairs = itertools.pairwise(request["messages"] for request in server.requests)
    assert 3 <= sum(after[: len(before)] != before for before, after in pairs) <= 6
    assert {request["messages"][0]["content"] for request in server.requests} == {"Be brief."}


@pytest.mark.parametrize("late_report", [False, True])
async def test_every_message_is_in_the_request_or_in_its_summary(db, late_report):
    def summarise(request):
        words = request["messages"][-1]["content"].replace('"', " ").split()
        return " ".join(word for word in words if word.startswith("#"))

    with ScriptedEndpoint(lambda request: "Noted.") as server, ScriptedEndpoint(summarise) as scribe:
        agent, results = Agent("host", server.endpoint, window=600, summarise=scribe.endpoint), []
        for first in (0, 20):
            async with Harness(db) as harness:
                for number in range(first, first + 20):
                    results.append(await harness.run(agent, f"#{number} {said(number)}", session="call"))
                    await until(idle)
                    if late_report and number >= 15:
                        await harness.heard(results[number - 15].run_id, "")
    for count, request in enumerate(server.requests, 1):
        marks = [word for each in request["messages"] for word in each["content"].split() if word[0] == "#"]
        assert marks == [f"#{number}" for number in range(count)]
    assert server.requests[-1]["messages"][0]["role"] == "system"
    assert len(scribe.requests) <= 10


async def test_a_slow_summary_delays_no_turn_and_leaves_nothing_to_resume(db):
    with (
        ScriptedEndpoint(lambda request: "Noted.") as server,
        ScriptedEndpoint([Fail(400), Stall()]) as scribe,
    ):
        agent = Agent("host", server.endpoint, window=200, summarise=scribe.endpoint)
        async with Harness(db) as harness:
            for number in range(6):
                assert (await harness.run(agent, said(number), session="call")).output == "Noted."
                if len(scribe.requests) < 2:
                    await until(lambda: idle() or len(scribe.requests) == 2)
        await scribe.wait_for_disconnects(1)
    assert len(asyncio.all_tasks()) == 1
    async with Harness(db) as harness:
        assert await harness.unfinished() == []


async def test_a_long_history_is_summarised_a_window_at_a_time(harness):
    with ScriptedEndpoint(lambda request: "Noted.") as server, ScriptedEndpoint(["Brief."]) as scribe:
        for number in range(40):
            await harness.run(Agent("host", server.endpoint), said(number), session="call")
        agent = Agent("host", server.endpoint, window=300, summarise=scribe.endpoint)
        await harness.run(agent, "Hi", session="call")
        await until(idle)
    assert 500 < len(scribe.requests[0]["messages"][-1]["content"]) <= 900


async def test_an_overflow_drops_old_turns_and_is_not_met_again_at_once(harness):
    with ScriptedEndpoint(lambda request: OVERFLOW if size(request) > 2000 else "Noted.") as server:
        agent = Agent("host", server.endpoint)
        for number in range(30):
            assert (await harness.run(agent, said(number), session="call")).output == "Noted."
    assert len(server.requests) == 31
    assert transcript(server.requests[-1])[-3:] == [
        f"user: {said(28)}",
        "assistant: Noted.",
        f"user: {said(29)}",
    ]


async def test_a_message_that_cannot_fit_fails_and_the_session_goes_on(harness):
    with ScriptedEndpoint(lambda request: OVERFLOW if size(request) > 2000 else "Noted.") as server:
        agent = Agent("host", server.endpoint)
        await harness.run(agent, "Hi", session="call")
        assert isinstance((await harness.run(agent, "word " * 2000, session="call")).error, ContextOverflow)
        for text in ("Sorry", "Well?"):
            assert (await harness.run(agent, text, session="call")).output == "Noted."
    assert transcript(server.requests[-1]) == ["user: Sorry", "assistant: Noted.", "user: Well?"]
