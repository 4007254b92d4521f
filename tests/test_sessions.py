"""One conversation over many runs: order, scope, lifetime, other processes and storage."""

import asyncio
import random
import subprocess
import sys

import pytest

from benchmarks import mock
from pyharness import Agent, Endpoint, Harness, tool
from pyharness.errors import Conflict, SessionBusy, UsageError
from pyharness.kernel import sessions
from pyharness.testing import Call, ScriptedEndpoint, Stall
from tests.voice import Booking, first_text, transcript

BOOKER = """
import sys
from pyharness import Agent, Endpoint, Harness

def book() -> str:
    print("begun", flush=True)
    return input()

with Harness(sys.argv[1]) as harness:
    agent = Agent("host", Endpoint(sys.argv[2], "scripted"), tools=[book])
    harness.run_sync(agent, "Book it", session="call")
"""


@pytest.fixture
def agent(server):
    return Agent("host", server.endpoint)


@pytest.fixture
async def booker(db, server):
    """Another process, in the middle of a write in the session."""
    server.add(Call("book"))
    command = [sys.executable, "-c", BOOKER, db, server.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=-1) as process:
        assert await asyncio.to_thread(process.stdout.readline) == b"begun\n"
        yield process
        process.kill()


async def test_simultaneous_messages_queue_in_order(harness, server, agent):
    server.add(*"abc")
    await asyncio.gather(*[harness.start(agent, text, session="call") for text in "123"])
    assert transcript(server.requests[2]) == ["user: 1", "assistant: a", "user: 2", "assistant: b", "user: 3"]


async def test_an_interruption_stops_all_before_it_and_loses_no_message(harness, server, agent):
    server.add(["a", Stall()], "c")
    first = harness.start(agent, "1", session="call")
    await first_text(first)
    second = harness.start(agent, "2", session="call")
    await harness.run(agent, "3", session="call", on_busy="interrupt")
    assert (await first).status == (await second).status == "terminated"
    assert transcript(server.requests[1]) == ["user: 1", "assistant: a", "user: 2\n\n3"]


@pytest.mark.parametrize("speculative", [False, True])
async def test_a_rejected_message_raises_and_disturbs_nothing(harness, server, agent, speculative):
    server.add(["a", Stall()], "c")
    first = harness.start(agent, "1", session="call")
    await first_text(first)
    rejected = harness.start(agent, "2", session="call", on_busy="reject", speculative=speculative)
    with pytest.raises(SessionBusy):
        await first_text(rejected)
    rejected.commit()
    server.release()
    await first
    await harness.run(agent, "3", session="call", on_busy="reject")
    assert transcript(server.requests[1]) == ["user: 1", "assistant: a", "user: 3"]


async def test_cancelling_a_queued_message_withdraws_it_at_once(harness, server, agent):
    server.add(["a", Stall()], "c")
    await first_text(harness.start(agent, "1", session="call"))
    queued = harness.start(agent, "2", session="call")
    await asyncio.sleep(0)
    queued.cancel()
    assert (await queued).status == "terminated"
    server.release()
    await harness.run(agent, "3", session="call")
    assert transcript(server.requests[1]) == ["user: 1", "assistant: a", "user: 3"]


async def test_a_run_that_awaits_approval_blocks_nothing_and_is_settled_without_the_model(harness, server):
    booking = Booking(approval=True)
    server.add(Call("book"), "Soon.", "Yes.")
    agent = Agent("host", server.endpoint, tools=[booking.tool])
    asked = await harness.run(agent, "Book it", session="call")
    await harness.run(agent, "When?", session="call", on_busy="reject")
    assert transcript(server.requests[1])[2].startswith("tool: Awaiting approval")
    await harness.decide(asked.run_id, asked.pending[0].id, "approve", by="manager")
    assert (await harness.resume(agent, asked.run_id)).status == "completed"
    await harness.run(agent, "Now?", session="call")
    assert transcript(server.requests[2])[2:4] == ["tool: booked", "user: When?"]


async def test_no_two_scopes_share_a_history(db, server, agent):
    names = [None, "a", "b", "a/b", "a%2Fb", "/"]
    scopes = [(app, user, session) for app in names[:4] for user in names for session in names[1:]]
    for app in names[:4]:
        async with Harness(db, app=app) as harness:
            for _, user, session in (scope for scope in scopes if scope[0] == app):
                server.add("Hello.")
                await harness.run(agent, "Hi", session=session, user=user)
    assert [transcript(request) for request in server.requests] == [["user: Hi"]] * len(scopes)


async def test_a_run_id_does_not_open_another_users_run(harness, server, agent):
    server.add("Your balance is 12.")
    await harness.run(agent, "Balance?", session="call", user="ann", run_id="1")
    with pytest.raises(UsageError, match="another input or session"):
        await harness.run(agent, "Balance?", session="call", user="bob", run_id="1")


@pytest.mark.parametrize("options", [{"session": ""}, {"session": 7}, {"user": "ann"}, {"on_busy": "drop"}])
async def test_a_wrong_scope_or_policy_is_refused(harness, agent, options):
    with pytest.raises(UsageError):
        harness.start(agent, "Hi", **options)


@pytest.mark.parametrize("ttl", [0, -1, float("nan"), "60"])
def test_a_wrong_time_to_live_is_refused(ttl):
    with pytest.raises(UsageError, match="session_ttl"):
        Harness(":memory:", session_ttl=ttl)


async def test_a_session_begins_afresh_after_its_time_to_live(db, server, agent, monkeypatch):
    server.add(*"abc")
    async with Harness(db, session_ttl=3600) as harness:
        await harness.run(agent, "1", session="call")
        await harness.run(agent, "2", session="call")
        later = sessions.time() + 3601
        monkeypatch.setattr(sessions, "time", lambda: later)
        await harness.run(agent, "3", session="call")
    assert [len(transcript(request)) for request in server.requests] == [1, 3, 1]


async def test_an_erased_session_is_forgotten_by_a_harness_that_had_it_cached(db, harness, server, agent):
    server.add(*"ab")
    await harness.run(agent, "My secret", session="call")
    async with Harness(db) as other:
        await other.store.erase(session="call")
    await harness.run(agent, "Hi", session="call")
    assert transcript(server.requests[1]) == ["user: Hi"]


async def test_a_message_queues_behind_a_turn_of_another_process(harness, server, agent, booker):
    with pytest.raises(SessionBusy):
        await harness.run(agent, "No", session="call", on_busy="reject")
    server.add("Booked.", "Good.")
    queued = harness.start(agent, "Thanks", session="call")
    booker.stdin.write(b"booked\n")
    booker.stdin.flush()
    await queued
    assert transcript(server.requests[-1])[2:] == ["tool: booked", "assistant: Booked.", "user: Thanks"]


async def test_a_process_that_dies_in_a_write_frees_the_session_and_the_write_is_not_repeated(
    harness, server, booker
):
    booking = Booking()
    server.add(Call("book"), "I will check.")
    queued = harness.start(Agent("host", server.endpoint, tools=[booking.tool]), "Well?", session="call")
    booker.kill()
    await queued
    assert transcript(server.requests[1])[2].startswith("tool: Unknown")
    assert booking.count == 0


async def test_an_interruption_fences_another_process_off(harness, server, agent, booker, monkeypatch):
    monkeypatch.setattr(sessions, "GRACE_SECONDS", 0.01)
    server.add("Yes?", "Booked.")
    await harness.run(agent, "Stop", session="call", on_busy="interrupt")
    assert transcript(server.requests[1])[2].startswith("tool: In progress")
    assert b"taken over" in (await asyncio.to_thread(booker.communicate, b"booked\n"))[1]


async def test_of_two_owners_who_begin_a_turn_together_no_message_is_lost_in_silence(db, harness):
    def script(request):
        return "Done." if request["messages"][-1]["role"] == "tool" else Call("book")

    booking = Booking()
    with ScriptedEndpoint(script) as server:
        agent = Agent("host", server.endpoint, tools=[booking.tool])
        async with Harness(db) as other:
            runs = [each.start(agent, "Book it", session="call") for each in (harness, other)]
            outcomes = await asyncio.gather(*runs, return_exceptions=True)
            losers = [each for each in outcomes if isinstance(each, Conflict)]
            assert booking.count == 2 - len(losers) >= 1
            for each in (harness, other):
                await each.run(agent, "Again", session="call")
    turn = ["assistant: book()", "tool: booked", "assistant: Done."]
    said = ["Book it"] * (2 - len(losers)) + ["Again"] * 2
    assert transcript(server.requests[-1]) == [m for text in said for m in (f"user: {text}", *turn)][:-1]


async def test_storage_grows_in_step_with_the_turns(tmp_path):
    async def stored(turns):
        folder = tmp_path / str(turns)
        folder.mkdir()
        async with Harness(folder / "runs.db") as harness:
            runs = [harness.start(agent, "Where is my order? " * 8, session="call") for _ in range(turns)]
            assert {result.status for result in await asyncio.gather(*runs)} == {"completed"}
        return sum(path.stat().st_size for path in folder.rglob("*"))

    with mock.running() as url:  # which does not parse the ever longer requests
        agent = Agent("host", Endpoint(f"{url}/answer/v1", "mock"), instructions="Be brief. " * 100)
        assert await stored(1000) <= 11 * await stored(100)


@pytest.mark.parametrize("seed", range(12))
async def test_any_order_of_events_leaves_one_history_with_every_write_in_it(db, seed):
    """The cache and the store must agree on it, and it must hold the messages that were kept, in order."""
    rng, written = random.Random(seed), []

    async def book(what: str) -> str:
        written.append(what)
        await asyncio.sleep(rng.random() / 500)
        return f"booked {what}"

    def script(request):
        last = request["messages"][-1]
        if last["role"] == "tool" or last["content"].endswith("End"):
            return ["All ", Stall(0.001), "done."]
        return ["Right ", Stall(0.001), "away.", Call("book", {"what": last["content"].split()[-1]})]

    with ScriptedEndpoint(script) as server:
        agent, runs, kept, reports = Agent("host", server.endpoint, tools=[tool(book)]), [], [], []
        async with Harness(db) as harness:
            for number in range(40):
                policy, speculative = rng.choice(["queue", "interrupt"]), rng.random() < 0.5
                run = harness.start(
                    agent, f"m{number}", session="call", on_busy=policy, speculative=speculative
                )
                runs.append(run)
                for act in rng.sample(["commit", "cancel", "heard", "wait", "wait"], rng.randrange(5)):
                    await asyncio.sleep(rng.choice([0, 0, 0.001, 0.003]))
                    if act == "heard":
                        reports.append(asyncio.create_task(rng.choice(runs).heard(rng.choice(["", "Right"]))))
                    elif act != "wait":
                        getattr(run, act)()
                if rng.random() < 0.3:
                    run.commit()
                    await run
            await harness.run(agent, "End", session="call")
            await asyncio.gather(*reports)
            for number, result in enumerate(await asyncio.gather(*runs)):
                assert result.status == "completed" or result.error.kind == "cancelled"
                kept += [f"m{number}"] * (b'"joined"' in result.record)
            await harness.run(agent, "End", session="call")
        async with Harness(db) as harness:
            await harness.run(agent, "End", session="call")
    cached, cold = map(transcript, server.requests[-2:])
    assert cached == cold[:-2]
    said = [word for line in cold if line.startswith("user:") for word in line.split()[1:]]
    assert said == [*kept, "End", "End", "End"]
    assert [line.split()[-1] for line in cold if line.startswith("tool: booked")] == written != []


@pytest.mark.parametrize("effect", ["read", "idempotent"])
@pytest.mark.parametrize("queued_first", [False, True])
async def test_a_step_that_awaits_a_run_in_its_own_session_is_told_at_once(harness, effect, queued_first):
    async def echo(text: str) -> str:
        return text

    @tool(effect=effect)
    async def outer(text: str) -> str:
        inner = harness.start(echo, text, session="call")
        if queued_first:
            await harness.run(echo, "elsewhere")
        with pytest.raises(UsageError, match=r"ctx\.call"):
            await inner
        return "told"

    assert (await harness.run(outer, "hi", session="call")).output == "told"
    assert (await harness.run(echo, "next", session="call")).output == "next"


async def test_a_step_may_queue_a_run_in_its_own_session_for_later(harness):
    later = []

    async def echo(text: str) -> str:
        return text

    async def outer(text: str) -> str:
        later.append(asyncio.create_task(harness.run(echo, text, session="call")))
        return (await harness.run(echo, "elsewhere")).output

    assert (await harness.run(outer, "hi", session="call")).output == "elsewhere"
    assert (await later[0]).output == "hi"
