"""Inside someone else's server: many sessions, other loops, threads and forks, and nothing left behind."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from pyharness import Agent, Budget, Harness, tool
from pyharness.errors import UsageError
from pyharness.kernel import sessions
from pyharness.testing import Call, ScriptedEndpoint, Stall
from tests.voice import Booking, first_text, transcript, until

FORKER = """
import gc, os, sys
from pyharness import Agent, Endpoint, Harness

agent = Agent("host", Endpoint(sys.argv[2], "scripted"))
with Harness(sys.argv[1]) as harness:
    async def start():
        run = harness.start(agent, "stall", session="parent")
        await anext(aiter(run))
        return run

    harness.run_sync(agent, "before", session="shared")
    live = harness.wait(start())
    for number in range(2):
        if os.fork() == 0:
            del live
            print(harness.run_sync(agent, f"child {number}", session="shared").output, flush=True)
            gc.collect()
            sys.exit()
        assert os.wait()[1] == 0
    print(harness.run_sync(agent, "after", session="shared").output, flush=True)
    print(harness.wait(live).output)
"""


def echo(request):
    said = [message["content"] for message in request["messages"] if message["role"] == "user"]
    return ["Stalled", Stall(), " and released"] if said == ["stall"] else "+".join(said)


@pytest.fixture
def server():
    with ScriptedEndpoint(echo) as server:
        yield server


@pytest.fixture
def agent(server):
    return Agent("host", server.endpoint)


async def test_many_sessions_on_one_loop_keep_apart_through_a_small_cache(harness, agent, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_CACHED_SESSIONS", 5)

    async def call(name):
        return [(await harness.run(agent, f"{name}{turn}", session=name)).output for turn in "abc"][-1]

    names = [str(number) for number in range(100)]
    assert await asyncio.gather(*map(call, names)) == [f"{name}a+{name}b+{name}c" for name in names]


def test_barge_in_and_speculation_work_under_uvloop(db, server):
    async def main():
        booking = Booking(slow=True)
        agent = Agent("host", server.endpoint, tools=[booking.tool])
        async with Harness(db) as harness:
            run = harness.start(agent, "stall", session="call")
            await first_text(run)
            server.add(Call("book"))
            run = harness.start(agent, "book", session="call", speculative=True, on_busy="interrupt")
            run.commit()
            await server.wait_for_disconnects(1)
            await booking.begun.wait()
            run.cancel()
            booking.may_finish.set()
            assert (await harness.run(agent, "well", session="call")).output == "stall+book+well"

    uvloop.run(main())
    assert "tool: booked" in transcript(server.requests[-1])


def test_threads_share_a_harness_and_closing_it_ends_its_threads(db, agent):
    def call(name):
        return [harness.run_sync(agent, turn, session=name).output for turn in "abc"][-1]

    with Harness(db) as harness, ThreadPoolExecutor(8) as threads:
        assert set(threads.map(call, map(str, range(24)))) == {"a+b+c"}
    with pytest.raises(UsageError, match="closed"):
        harness.run_sync(agent, "late")
    assert "pyharness-loop" not in [thread.name for thread in threading.enumerate()]


def test_closing_answers_the_threads_that_wait(db, server, agent):
    with ThreadPoolExecutor(1) as threads:
        with Harness(db) as harness:
            waiting = threads.submit(harness.run_sync, agent, "stall")
            asyncio.run(server.wait_for_requests(1))
        assert waiting.result().status == "paused"


async def test_a_thread_uses_the_loop_that_the_harness_serves_and_that_loop_cannot_block(harness, agent):
    await harness.run(agent, "a", session="call")
    assert (await asyncio.to_thread(harness.run_sync, agent, "b", session="call")).output == "a+b"
    with pytest.raises(UsageError, match="use await"):
        harness.run_sync(agent, "c")
    with pytest.raises(UsageError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, harness.run(agent, "d"))


def test_a_harness_outlives_a_loop_that_ends_in_the_middle_of_a_run(db, agent):
    async def abandon():
        await first_text(harness.start(agent, "stall", session="call"))

    with Harness(db) as harness:
        asyncio.run(abandon())
        assert harness.run_sync(agent, "again", session="call").output == "stall+again"


def test_children_of_a_fork_use_the_harness_and_leave_the_parents_run_alone(db, server):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKER, db, server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            lines = [process.stdout.readline().strip() for _ in range(3)]
            assert lines == ["before+child 0", "before+child 0+child 1", "before+child 0+child 1+after"]
            server.release()
            assert process.communicate(timeout=30)[0] == "Stalled and released\n"
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
async def test_abandoned_runs_leave_no_task_and_no_socket(db, server, agent):
    async def abandon(session):
        async with Harness(db) as harness:
            awaited = asyncio.create_task(harness.run(agent, "stall"))
            await first_text(harness.start(agent, "stall", session=session))
            harness.start(agent, "queued", session=session)
            await first_text(harness.start(agent, "stall", speculative=True))
            await until(lambda: len(server.requests) % 3 == 0)
            awaited.cancel()
        await server.wait_for_disconnects(len(server.requests))

    def descriptors():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    await abandon("first")  # the loop keeps the store's bell
    before = descriptors()
    for session in "abc":
        await abandon(session)
    assert len(asyncio.all_tasks()) == 1
    await until(lambda: descriptors() <= before)


async def test_a_finished_run_holds_on_to_nothing_of_the_callers(harness, server):
    class Deps:
        pass

    agent, deps = Agent("host", server.endpoint, tools=[Booking().tool], filler="Hold on."), Deps()
    server.add(Call("book"))
    run = harness.start(
        agent, "a", session="call", deps=deps, speculative=True, budget=Budget(max_latency_ms=1e6)
    )
    await asyncio.sleep(0)
    run.commit()
    references = [weakref.ref(each) for each in (agent, deps, run, await run)]
    del agent, deps, run
    await asyncio.sleep(0)
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


async def test_memory_stays_flat_over_ten_thousand_closed_sessions(harness):
    @tool(effect="read")
    async def answer(text: str) -> str:
        return text

    async def calls(first, last):
        for batch in range(first, last, 250):
            names = range(batch, batch + 250)
            await asyncio.gather(*[harness.run(answer, "Hello " * 50, session=str(name)) for name in names])
        gc.collect()
        return sys.getallocatedblocks()

    early = await calls(0, 2000)
    assert await calls(2000, 10_000) - early < 2000


async def test_a_store_or_a_budget_of_the_wrong_type_is_refused(harness):
    with pytest.raises(UsageError, match="takes a path"):
        Harness(None)
    with pytest.raises(UsageError, match="takes a Budget"):
        await harness.run(lambda: 1, budget={"max_steps": 5})
    with pytest.raises(UsageError, match="takes a Budget"):
        await harness.resume(lambda: 1, "run", budget=5)
