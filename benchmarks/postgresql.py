"""Measurements on a PostgreSQL server of their own, on loopback. They follow the rules of measure.py."""

import asyncio
import sys
import time
import uuid

from . import cluster, fixture, measure
from .fixture import QUESTION, RallySetup, State
from .measure import Bench, Samples, check

AT_ONCE = 16  # Runs in each worker.
SESSION = 10  # Turns.


async def transition(bench: Bench) -> Samples:
    with cluster.running() as server:
        setup = RallySetup(State(), synced=True, database=server.database())
        return await measure.time_rally(bench, setup)


async def workers(bench: Bench, *, counts: tuple[int, ...]) -> Samples:
    from pyharness import Harness

    rates = []
    with cluster.running() as server:
        for count in counts:
            url, pipe = server.database(), asyncio.subprocess.PIPE
            command = [sys.executable, "-m", __name__, url, bench.chat("answer").base_url, str(bench.seconds)]
            started = [
                await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe) for _ in range(count)
            ]
            warm = sum([int(await worker.stdout.readline()) for worker in started])
            told = await asyncio.gather(*(worker.communicate(b"\n") for worker in started))
            runs, starts, ends = zip(*(map(float, answer.split()) for answer, _ in told), strict=True)
            async with Harness(url) as harness:
                check("runs stored", len(await harness.store.runs(statuses=["completed"])), warm + sum(runs))
            rates.append([sum(runs) / (max(ends) - min(starts))])
    return rates


async def _work(url: str, model: str, seconds: str) -> None:
    from pyharness import Harness

    from .contenders.pyharness import BUDGET, agent_for

    async def talk(end: float) -> int:
        runs, caller = 0, uuid.uuid4().hex
        while time.monotonic() < end or not runs:
            session = f"{caller}-{runs // SESSION}"
            result = await harness.run(agent, QUESTION, session=session, budget=BUDGET)
            check("answer", result.output, "".join(fixture.ANSWER))
            runs += 1
        return runs

    agent = agent_for(fixture.ChatSetup(model, []))
    async with Harness(url) as harness:
        print(sum(await asyncio.gather(*(talk(0) for _ in range(AT_ONCE)))), flush=True)
        await asyncio.to_thread(sys.stdin.readline)
        start = time.monotonic()
        runs = sum(await asyncio.gather(*(talk(start + float(seconds)) for _ in range(AT_ONCE))))
        print(runs, start, time.monotonic())


if __name__ == "__main__":
    asyncio.run(_work(*sys.argv[1:]))
