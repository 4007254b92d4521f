"""Real processes that are killed, or that race. PYHARNESS_KILLS and PYHARNESS_RACES set how many."""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
from collections import Counter
from hashlib import sha256

import pytest
import shop

from pyharness import Agent, Harness
from pyharness._core import read_events, read_run
from pyharness.audit import verify
from pyharness.testing import ScriptedEndpoint

KILLS = int(os.environ.get("PYHARNESS_KILLS", 36))
RACES = int(os.environ.get("PYHARNESS_RACES", 3))
SEED = int(os.environ.get("PYHARNESS_SEED", 1))
CONFLICT = 3
pytestmark = pytest.mark.timeout(120 + KILLS + RACES)


@pytest.fixture(scope="module")
def model():
    with ScriptedEndpoint(shop.script) as server:
        yield server


@pytest.fixture(scope="module")
def processes(model, tmp_path_factory):
    """Does each job in a process of its own, all at once, and returns their exit codes."""

    def run(*jobs):
        print(json.dumps(jobs, default=str), file=parent.stdin, flush=True)
        return json.loads(parent.stdout.readline())

    command, folder = [sys.executable, shop.__file__, model.url], tmp_path_factory.mktemp("shop")
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder
    ) as parent:
        yield run


@pytest.fixture
def jobs(tmp_path):
    return ({"db": tmp_path / f"{n}.db", "ledger": tmp_path / f"{n}.ledger"} for n in itertools.count())


async def check(job, model):
    """What must hold wherever a process was killed."""
    ledger = shop.Ledger(job["ledger"])
    assert max(Counter(ledger.writes()).values(), default=1) == 1
    assert len({line["key"] for line in ledger.lines("put")}) <= 1
    async with Harness(job["db"]) as harness:
        assert await verify(harness.store)
        info = await harness.store.find("r")
        [record] = await harness.store.read([info.id]) if info else [b""]
    events = read_events(record)
    for told in ledger.lines("stored"):
        assert sha256(record[: told["size"]]).hexdigest() == told["digest"]
    decided = {json.loads(event.payload)["id"] for event in events if event.type == "decided"}
    assert {line["id"] for line in ledger.lines("decided")} <= decided
    assert {line["step"] for line in ledger.lines("write")} <= {e.path for e in events if e.type == "started"}
    async with Harness(":memory:") as harness:  # the server refuses a call without exactly one result
        history = [json.loads(message) for message in read_run(record).messages]
        assert (await harness.run(Agent("next", model.endpoint), "Next", history=history)).output == "Fine."
    model.requests.clear()


async def test_wherever_a_process_is_killed_no_write_runs_twice_and_nothing_is_lost(processes, jobs, model):
    rng, work, lengths, seen = random.Random(SEED), shop.runnables(model.endpoint), {}, Counter()
    for name in work:
        job = next(jobs)
        assert processes(job | {"name": name}) == [0]
        lengths[name] = shop.Ledger(job["ledger"]).lines("counted")[0]["calls"]
    for name in itertools.cycle(work):
        job, code, last = next(jobs) | {"name": name}, None, min(KILLS, seen["kills"] + 4)
        while code != 0:
            kill = {
                "calls": rng.randint(1, lengths[name] // (1 if code is None else 2)),
                "delay": rng.choice([0, 0, rng.uniform(0, 0.003)]),
            }
            [code] = processes(job | kill if seen["kills"] < last else job)
            assert code in (0, -signal.SIGKILL)
            seen["kills"] += code != 0
            await check(job, model)
        ledger = shop.Ledger(job["ledger"])
        assert sorted(ledger.writes()) == work[name][2]
        seen.update([name, *(line["decision"] for line in ledger.lines("decided"))])
        if seen["kills"] == KILLS:
            break
    print(dict(seen))


async def test_of_two_processes_that_resume_one_run_only_one_executes(processes, jobs, model):
    outcomes = Counter()
    for _, job in zip(range(RACES), jobs, strict=False):
        job |= {"name": "agent", "decides": False}
        ledger = shop.Ledger(job["ledger"])
        assert processes(job) == [0]
        async with Harness(job["db"]) as harness:
            [pending] = await harness.pending()
            await harness.decide("r", pending.id, "approve", by="clerk")
        codes = sorted(processes(job, job))
        assert codes in ([0, 0], [0, CONFLICT])
        assert ledger.writes() == [*"bcefg"] and len({line["pid"] for line in ledger.lines("write")[2:]}) == 1
        outcomes[str(codes)] += 1
        await check(job, model)
    print(dict(outcomes))


async def test_two_processes_in_one_session_take_turns_or_one_runs_no_tool(processes, jobs, model):
    outcomes, agent = Counter(), shop.runnables(model.endpoint)["agent"][0]
    for _, job in zip(range(RACES), jobs, strict=False):
        codes = processes(*(job | {"name": "agent", "text": text, "run_id": text} for text in "xy"))
        assert sorted(codes) in ([0, 0], [0, CONFLICT])
        written = shop.Ledger(job["ledger"]).writes()
        assert sorted(written) == [text for text, code in zip("xy", codes, strict=True) if code == 0]
        async with Harness(job["db"]) as harness:
            await harness.run(agent, "Next", session="s")
        said = [message["content"] for message in model.requests[-1]["messages"]]
        assert said == [
            *(each for text in written for each in (text, None, f"done {text}", "All done.")),
            "Next",
        ]
        outcomes[str(sorted(codes))] += 1
    print(dict(outcomes))
