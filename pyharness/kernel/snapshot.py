"""Where a run or a session stands, read from the journal."""

import json
from collections import Counter
from dataclasses import dataclass
from datetime import datetime

from pyharness._core import read_events, read_run, transitions
from pyharness.kernel.result import Pending, Status, moment, pending_in, steps_in

RECENT = 20


@dataclass(frozen=True)
class Transition:
    run_id: str
    source: Status
    target: Status
    time: datetime
    reason: str


@dataclass(frozen=True)
class Snapshot:
    """For a run, `counts` is of its steps by state. For a session, it is of its runs by status."""

    status: Status
    retries: int
    steps_done: int
    transitions: list[Transition]
    counts: dict[str, int]
    pending: list[Pending]


def of_run(run_id: str, data: bytes, live: bool) -> Snapshot:
    moves, status, retries, statuses = [], Status.IDLE, 0, transitions()
    for event in read_events(data):
        retries += event.type in ("restarted", "retrying")
        if event.kind == "run" and event.type in statuses:
            fields = json.loads(event.payload or b"{}")
            reason = fields.get("reason") or fields.get("error", {}).get("message", "")
            moves.append(Transition(run_id, status, Status(event.type), moment(event.time_us), reason))
            status = Status(event.type)
    counts = Counter(step.status for step in steps_in(data, live))
    pending = pending_in(read_run(data, live), run_id)
    return Snapshot(status, retries, counts["finished"], moves[-RECENT:], dict(counts), pending)


def of_session(runs: list[Snapshot]) -> Snapshot:
    """From the snapshots of its runs, oldest first. A session is idle between its runs."""
    ended = not runs or runs[-1].status in ("completed", "failed", "terminated")
    return Snapshot(
        Status.IDLE if ended else runs[-1].status,
        sum(run.retries for run in runs),
        sum(run.steps_done for run in runs),
        [move for run in runs for move in run.transitions][-RECENT:],
        dict(Counter(run.status.value for run in runs)),
        [each for run in runs for each in run.pending],
    )
