"""Measurements of what only pyharness is asked to do. They follow the rules of measure.py."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable

from pyharness import END, Agent, Budget, Context, Graph, Harness, Pipeline, Text, tool
from pyharness.observe import Metrics, Tracer

from . import mock
from .contenders.pyharness import BUDGET, agent_for
from .fixture import ANSWER, QUESTION, TOOLS, State, hit, prose
from .measure import Bench, Listener, Samples, check


async def _say(harness: Harness, agent: Agent, text: str, session: str | None) -> float:
    listener = Listener()
    run = harness.start(agent, text, session=session, budget=BUDGET)
    async for event in run:
        if isinstance(event, Text):
            listener.hear(event.text)
    await run
    listener.check()
    return listener.wait * 1e6


async def session(bench: Bench, *, messages: int, cold: bool = False) -> Samples:
    """Time turns while a session grows from `messages` to a tenth more, then build another."""
    agent, path = agent_for(bench.chat("answer")), bench.folder / "runs.db"
    size = 600 - len("".join(ANSWER))  # A question and its answer are 300 bytes on average.
    questions = (prose(number, size) for number in itertools.count())
    turns, samples = max(1, messages // 20), []
    end = time.monotonic() + bench.seconds
    while time.monotonic() < end:
        name = f"call-{len(samples)}"
        async with Harness(path) as harness:
            for _ in range(messages // 2):
                await _say(harness, agent, next(questions), name)
            if not cold:
                samples += [await _say(harness, agent, next(questions), name) for _ in range(turns)]
        for _ in range(turns if cold else 0):
            async with Harness(path) as harness:
                await _say(harness, agent, QUESTION, "other")  # Only the session is cold, not the connection.
                samples.append(await _say(harness, agent, next(questions), name))
        bench.check_requests(messages // 2 + turns * (2 if cold else 1), messages=messages + 2 * turns - 1)
    return [samples]


async def observed(bench: Bench, *, runs: int = 200) -> Samples:
    """Batches of turns, with and without observers. Closing, which sends what is left, is timed too."""
    setup, turns = bench.chat("tools"), runs * (len(TOOLS) + 1)
    agent = agent_for(setup)

    async def cpu_a_turn(*observers: Metrics | Tracer) -> float:
        start = time.process_time()
        async with Harness(":memory:", observers=observers) as harness:
            for _ in range(runs):
                run = harness.start(agent, QUESTION, history=setup.history, budget=BUDGET)
                pieces = [event.text async for event in run if isinstance(event, Text)]
                check("answer", ("".join(pieces), (await run).status), ("".join(ANSWER), "completed"))
        return (time.process_time() - start) / turns * 1e6

    shares, added = [], []
    for counts in bench.rounds(least=9):
        metrics = Metrics()
        plain, watched = (
            await cpu_a_turn(),
            await cpu_a_turn(metrics, Tracer(f"{bench.url}/traces/v1/traces")),
        )
        seen = mock.seen(bench.url)
        check("requests and spans", (seen["requests"], seen["spans"]), (2 * turns, 2 * turns))
        check(
            "runs counted",
            f'_count{{kind="agent",name="support",status="completed"}} {runs}\n' in await metrics.render(),
            True,
        )
        if counts:
            shares.append((watched / plain - 1) * 100)
            added.append(watched - plain)
    return [shares, added]


async def cancel(bench: Bench) -> Samples:
    """Barge in on a stalled stream. The mock reads the clock when it sees the close and the next request."""
    stalling, answering = agent_for(bench.chat("stall")), agent_for(bench.chat("answer"))
    closes, requests = [], []
    async with Harness(bench.folder / "runs.db") as harness:
        for number, counts in enumerate(bench.rounds()):
            name = f"call-{number}"
            run = harness.start(stalling, QUESTION, session=name, budget=BUDGET)
            async for event in run:
                if isinstance(event, Text):
                    break
            await asyncio.sleep(0.001)  # A caller barges in on a loop that is at rest.
            start = time.monotonic()
            run.cancel()
            await _say(harness, answering, "No, the other one.", name)
            check("status", (await run).status, "terminated")
            seen = mock.seen(bench.url)
            check("requests, and a close", (seen["requests"], seen["closed"] > start), (2, True))
            if counts:
                closes.append((seen["closed"] - start) * 1e6)
                requests.append((seen["arrived"] - start) * 1e6)
    return [closes, requests]


@tool(effect="read")
async def _one() -> int:
    return 1


@tool(effect="read")
async def _same(item: int) -> int:
    return item


@tool(effect="read")
async def _spread(size: int, ctx: Context) -> list[int]:
    return await ctx.map(_same, range(size))


async def scaling(bench: Bench, *, size: int) -> Samples:
    """The CPU time of a pipeline and of a map, over that of one a tenth of the size."""

    async def stages(count: int) -> None:
        pipeline = Pipeline("chain")
        for index in range(count):
            pipeline.add(f"s{index}", _one, after=[f"s{index - 1}"] if index else [])
        check("outputs", sum((await harness.run(pipeline, budget=budget)).output.values()), count)

    async def items(count: int) -> None:
        check("results", (await harness.run(_spread, count, budget=budget)).output, list(range(count)))

    async def cpu(work: Callable[[int], Awaitable[None]], count: int) -> float:
        start = time.process_time()
        await work(count)
        return time.process_time() - start

    budget, rows = Budget(max_steps=2 * size), []
    async with Harness(bench.folder / "runs.db") as harness:
        for _ in range(3):
            rows.append([await cpu(work, size) / await cpu(work, size // 10) for work in (stages, items)])
    return [list(column) for column in zip(*rows, strict=True)]


async def resume(bench: Bench, *, steps: int = 10_000) -> Samples:
    async def last(state: State, ctx: Context) -> State:
        check("the run was resumed", ctx.deps, "resumed")
        return state

    graph = Graph("long", State, start="hit", effect="read")
    graph.add("hit", hit, to=["hit", "last"], route=lambda state: "hit" if state.n < steps else "last")
    graph.add("last", last, to=END, on_error="escalate")
    samples = []
    async with Harness(bench.folder / "runs.db") as harness:
        for counts in bench.rounds():
            failed = await harness.run(graph, State(), budget=Budget(max_steps=2 * steps))
            check("the first status", failed.status, "failed")
            start = time.monotonic()
            result = await harness.resume(graph, failed.run_id, deps="resumed")
            if counts:
                samples.append((time.monotonic() - start) * 1e3)
            check("the final state", result.output, State(steps))
    return [samples]
