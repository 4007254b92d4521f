"""Measure the record: what signing costs, and the commands that read a large store.

    python -m benchmarks.record [--events 1000000]

Signing is timed on the suite's turn. The large store has runs of that size, with one seal each.
Each command runs in a process of its own; compare two sizes to see that its peak memory does not grow.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pyharness import Harness
from pyharness.audit import keygen
from pyharness.journal import open_store

from . import mock
from .contenders.pyharness import BUDGET, agent_for
from .fixture import QUESTION, TOOLS, ChatSetup, history

EVENTS = 27
OPENING = json.dumps({"run_id": None, "session": None, "input": "word " * 60}).encode()
PAYLOAD = json.dumps({"text": "word " * 20}).encode()
COMMANDS = [
    "verify runs.db --key key.pub",
    "export runs.db runs.jsonl",
    "verify runs.jsonl --key key.pub",
    "anchor runs.db anchor --key key",
    "verify runs.db --key key.pub --anchor anchor",
    "import copy.db runs.jsonl --key key.pub",
    "erase runs.db --run {run} --key key",
]


async def write_run(store):
    journal = store.begin(None, None)
    journal.append("initializing", "run", "support", OPENING)
    journal.append("running", "run", "", b"{}")
    for index in range(EVENTS - 3):
        journal.append("finished" if index % 2 else "started", "tool", f"lookup#{index // 2}", PAYLOAD)
    journal.append("completed", "run", "", PAYLOAD)
    await store.flush(journal, release=True)
    return journal.id


async def cpu_of_a_turn(harness, agent, earlier, runs=50):
    began = time.process_time()
    for _ in range(runs):
        _ = (await harness.run(agent, QUESTION, history=earlier, budget=BUDGET)).output
    return (time.process_time() - began) / runs / (len(TOOLS) + 1) * 1e6


async def signing(url):
    setup = ChatSetup(f"{url}/tools/v1", history(10))
    agent = agent_for(setup)
    async with Harness("plain.db") as plain, Harness("signed.db", key="key") as signed:
        rounds = [
            [await cpu_of_a_turn(each, agent, setup.history) for each in (plain, signed)] for _ in range(31)
        ]
    without, with_key = map(statistics.median, zip(*rounds, strict=True))
    print(f"CPU a model turn: {without:.0f} µs, and {with_key:.0f} µs signed ({with_key / without - 1:+.1%})")


async def fill(events):
    store = open_store("runs.db", key="key")
    for left in range(-(-events // EVENTS), 0, -200):
        runs = await asyncio.gather(*(write_run(store) for _ in range(min(left, 200))))
    await store.close()
    return runs[0]


def measure(command):
    began = time.perf_counter()
    process = subprocess.Popen(
        [Path(sys.executable).with_name("pyharness"), *command.split()], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"pyharness {command} failed")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{time.perf_counter() - began:7.2f} s {cpu:7.2f} s CPU {megabytes:6.0f} MB   {command}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=1_000_000)
    events = max(1, parser.parse_args().events)
    with mock.running() as url, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        keygen("key")
        asyncio.run(signing(url))
        run = asyncio.run(fill(events))
        print(f"A signed store of {events:,} events takes {Path('runs.db').stat().st_size / 1e6:,.0f} MB")
        for command in COMMANDS:
            measure(command.format(run=run))


if __name__ == "__main__":
    main()
