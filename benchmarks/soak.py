"""Soak one harness: many runs on a signed file, most of which go wrong, with a trace sink that never reads.

    python -m benchmarks.soak [--runs 100000]

It fails unless each run ends as it should, the store verifies, and memory, threads, tasks and descriptors
stay where they were after the first 10,000 runs, which fill the bounded caches and queues.
"""

import argparse
import asyncio
import gc
import logging
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from pyharness import Agent, Breaker, Endpoint, Harness, Restart, Text, ToolError, tool
from pyharness.audit import keygen, verify
from pyharness.observe import Metrics, Tracer

from . import mock
from .contenders import cache
from .fixture import ANSWER, QUESTION, TOOLS
from .measure import check, memory

AT_ONCE = 50
WARM_UP = 10_000
# How far each may rise. The pools of threads and of connections grow to the most that were needed at once.
SLACK = {"MB": 6, "objects": 5000, "threads": AT_ONCE, "tasks": 2, "descriptors": AT_ONCE}
# What a caller does in turn: the mock's script, and whether the run is part of the caller's session.
CALL = [
    ("answer", True),
    ("stall", True),
    ("answer", True),
    ("cut", True),
    ("answer", True),
    ("tools", False),
    ("stall", False),
]
ENDINGS = {"answer": "completed", "tools": "completed", "stall": "terminated", "cut": "failed"}


async def refuse(key: str) -> str:
    raise ToolError(f"there is no {key}")


def crash(key: str) -> str:
    raise RuntimeError(key)


async def hang(key: str) -> None:
    await asyncio.Event().wait()


def agents_for(url: str) -> dict[str, Agent]:
    tools = [
        tool(refuse, name=TOOLS[0].__name__, effect="read"),
        tool(crash, name=TOOLS[1].__name__, effect="read", on_error=Restart(2, delay=0, then="ignore")),
        tool(hang, name=TOOLS[2].__name__, effect="read", timeout=0.001, on_error="ignore"),
        tool(TOOLS[3], effect="read"),
        tool(TOOLS[4], effect="write"),
    ]
    return {name: Agent(name, Endpoint(f"{url}/{name}/v1", "mock"), tools=tools) for name in ENDINGS}


async def caller(harness: Harness, agents: dict[str, Agent], calls: Iterator[range]) -> None:
    for call in calls:
        for number, (script, in_session) in zip(call, CALL, strict=False):
            session = f"call-{call.start}" if in_session else None
            run = harness.start(agents[script], QUESTION, session=session, run_id=f"run-{number}")
            async for event in run:
                if script == "stall" and isinstance(event, Text):
                    run.cancel()
            result = await run
            check(f"the status of {script}, after {result.error}", result.status, ENDINGS[script])
            if result.status == "completed":
                check("answer", result.output, "".join(ANSWER))
            elif script == "stall":
                await run.heard("Yo")


def gauges() -> dict[str, float]:
    gc.collect()
    return {
        "MB": round(memory(), 1),
        "objects": len(gc.get_objects()),
        "threads": len(os.listdir("/proc/self/task")),
        "tasks": len(asyncio.all_tasks()),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


async def soak(url: str, sink: str, folder: Path, runs: int) -> list[str]:
    """Returns what is wrong."""
    public, agents, rows = keygen(folder / "key"), agents_for(url), []
    tracer = Tracer(sink, queue_bytes=1 << 20)
    patient = Breaker(failures=1000, window=0.001)  # An open breaker would spare the failing paths.
    path, key = folder / "runs.db", folder / "key"
    async with Harness(path, key=key, breaker=patient, observers=[Metrics(), tracer]) as harness:
        for start in range(0, runs, WARM_UP):
            batch = range(start, min(runs, start + WARM_UP))
            calls = (batch[at : at + len(CALL)] for at in range(0, len(batch), len(CALL)))
            await asyncio.gather(*(caller(harness, agents, calls) for _ in range(AT_ONCE)))
            rows.append(gauges())
            figures = ", ".join(f"{value:,} {name}" for name, value in rows[-1].items())
            print(f"{batch.stop:9,} runs, {time.process_time():.0f} s CPU: {figures}", flush=True)
        dropped = tracer.dropped
        await harness.aclose(timeout=1)
    found = await verify(path, keys=[public])
    print(f"The sink's queue dropped {dropped:,} spans.\n{found}")
    faults = [
        f"{name} rose from {rows[0][name]:,} to {rows[-1][name]:,}"
        for name, slack in SLACK.items()
        if rows[-1][name] > rows[0][name] + slack
    ]
    if not found or found.runs != runs:
        faults.append(f"{found.runs:,} of {runs:,} runs verify")
    if not dropped:
        faults.append("the stalled sink's queue never filled")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=100_000)
    runs = parser.parse_args().runs
    if runs < 2 * WARM_UP:
        parser.error(f"--runs must be at least {2 * WARM_UP}, to have two readings to compare")
    logging.getLogger("pyharness").setLevel(logging.CRITICAL)  # The failures are meant.
    with (
        mock.running() as url,
        socket.create_server(("127.0.0.1", 0)) as sink,
        tempfile.TemporaryDirectory(dir=cache()) as folder,
    ):
        faults = asyncio.run(soak(url, f"http://127.0.0.1:{sink.getsockname()[1]}", Path(folder), runs))
    sys.exit("\n".join(f"FAILED: {fault}" for fault in faults) or 0)


if __name__ == "__main__":
    main()
