"""A run is stopped at each of its awaits in turn.

By default only an agent's cancel tries them all, in memory. PYHARNESS_SWEEPS=N does all N times, on a file.
"""

import asyncio
import itertools
import os
from collections import Counter
from collections.abc import Coroutine
from datetime import timedelta

import pytest
import shop
from probes import told

from pyharness import Harness
from pyharness._core import read_events
from pyharness.errors import Cancelled
from pyharness.journal import open_store
from pyharness.testing import ScriptedEndpoint

SWEEPS = int(os.environ.get("PYHARNESS_SWEEPS", 0))


class Watched(Coroutine):
    """Tells of each time that a task's coroutine gives way."""

    def __init__(self, inner, gave_way):
        self.inner, self.gave_way = inner, gave_way

    def send(self, value):
        return self.step(self.inner.send, value)

    def throw(self, *error):
        return self.step(self.inner.throw, *error)

    def step(self, resume, *arguments):
        try:
            return resume(*arguments)
        finally:
            self.gave_way()

    def __await__(self):
        return self.inner.__await__()


class Trial:
    """One run, which is stopped one way when its tasks have given way a number of times."""

    def __init__(self, store, ledger, task, way, awaits):
        self.store, self.ledger, self.task, self.way, self.awaits = store, ledger, task, way, awaits
        self.harness, self.tasks = Harness(store), []
        self.run = self.closing = self.began = None

    def make_task(self, loop, coroutine, **options):
        self.tasks.append(asyncio.Task(Watched(coroutine, self.gave_way), loop=loop, **options))
        return self.tasks[-1]

    def gave_way(self):
        self.awaits -= 1
        if self.awaits == 0:
            asyncio.get_running_loop().call_soon(self.stop)

    def stop(self):
        if self.way == "close":
            self.closing = asyncio.create_task(self.harness.aclose())
        else:
            getattr(self.run, self.way)()
            self.began = self.ledger.lines("began")

    async def play(self):
        """Returns the last result: of the cancelled run, or of the one that was resumed to its end."""
        while True:
            if self.closing is not None:
                await self.closing
                self.harness, self.closing = Harness(self.store), None
            self.run = self.harness.start(*self.task, run_id=self.name, session=self.name, deps=self.ledger)
            try:
                result = await self.run
            except Cancelled:  # a resume that was stopped before it began has changed nothing
                continue
            if result.status not in ("waiting_input", "paused"):
                return result
            if self.closing is None and result.status == "waiting_input":
                assert {pending.kind for pending in result.pending} == {"approval"}
                async with Harness(self.store) as operator:
                    await shop.decide_all(operator, result, self.ledger)

    @property
    def name(self):
        return self.ledger.path.name


@pytest.mark.timeout(120 + 120 * SWEEPS)
@pytest.mark.parametrize("way", ["cancel", "pause", "close"])
@pytest.mark.parametrize("name", ["agent", "function", "graph", "pipeline"])
async def test_wherever_a_run_is_stopped_each_call_has_one_outcome(tmp_path, db, name, way):
    loop, statuses, store = asyncio.get_running_loop(), Counter(), open_store(db if SWEEPS else ":memory:")
    with ScriptedEndpoint(shop.script) as server:
        work = shop.runnables(server.endpoint)
        *task, writes = work[name]
        for sweep in range(SWEEPS or 1):
            for awaits in itertools.count(1, 1 if SWEEPS or (name, way) == ("agent", "cancel") else 9):
                await store.erase(older_than=timedelta(0))  # which frees the business keys
                trial = Trial(store, shop.Ledger(tmp_path / f"{sweep}-{awaits}"), task, way, awaits)
                loop.set_task_factory(trial.make_task)
                result = await trial.play()
                finished, trial.awaits = trial.awaits > 0, -1
                loop.set_task_factory(None)
                await check(trial, result, writes, work["agent"][0], server)
                statuses[result.status.value] += 1
                if finished:
                    break
    await store.close()
    assert statuses["terminated" if way == "cancel" else "completed"] > 3
    print(name, way, dict(statuses))


async def check(trial, result, writes, agent, server):
    await asyncio.sleep(0)
    await (trial.closing or trial.harness.aclose())
    assert [task for task in trial.tasks if not task.done()] == []
    written = trial.ledger.writes()
    if result.status == "completed":
        assert sorted(written) == writes
    else:
        assert result.error.kind == "cancelled", result.error
        assert len(set(written)) == len(written)
        assert trial.began in (None, trial.ledger.lines("began"))
    async with Harness(trial.store) as harness:
        assert await harness.pending() == []
        assert (await harness.run(agent, "Next", session=trial.name)).output == "Fine."
        [record] = await trial.store.read([(await trial.store.find(trial.name)).id])
    if trial.task[0] is agent:
        shown = " ".join(told(server)).replace("Helped.", "done g done h")
        assert all(f"done {item}" in shown or f"done {item[0]} " in f"{shown} " for item in written)
    events = [event for event in read_events(record) if event.kind not in ("run", "agent")]
    starts = Counter(event.path for event in events if event.type == "started")
    ends = Counter(event.path for event in events if event.type in ("finished", "failed"))
    uneven = {path.split("/")[-1].split("#")[0] for path in starts if starts[path] != ends[path]}
    assert uneven <= {"function", "clerk", "bulk", "each"}  # composites, which start again on each resume
    server.requests.clear()
