"""A run as it stood at any event or moment. Only the record is read, so all that comes back is JSON data."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from io import BytesIO
from typing import Any

from pyharness._core import RunInfo, StepRecord, read_events, read_run, read_steps
from pyharness.audit.sources import Source, read_intact, reading
from pyharness.errors import UsageError
from pyharness.journal import Store
from pyharness.kernel.past import earlier_turns, lines_until, place_of
from pyharness.kernel.result import Pending, Status, StepResult, moment, pending_in, steps_in


@dataclass(frozen=True)
class Moment:
    """`history` is what came before the run, and `messages` what it had added.

    `states` has each graph's state and each pipeline's outputs, by path. The root's path is "".
    """

    run_id: str
    event: int
    time: datetime
    status: Status
    steps: list[StepResult]
    pending: list[Pending]
    history: list[dict[str, Any]]
    messages: list[dict[str, Any]]
    states: dict[str, Any]

    @property
    def state(self) -> Any:
        return self.states.get("")


async def run_at(source: Source, run_id: str, at: int | datetime) -> Moment:
    """A run just after the event with this number (-1 is the last), or at this time."""
    async with reading(source) as store:
        info, data = await read_intact(store, run_id)
        lines, time_us = _cut(data, at)
        # Whether a write with no outcome was still running is only known from what followed.
        live, data = info.live or len(lines) < data.count(b"\n"), b"".join(lines)
        record, name = read_run(data, live), info.alias or info.id
        return Moment(
            name,
            len(lines) - 1,
            moment(time_us),
            Status(record.status),
            steps_in(data, live),
            pending_in(record, name, time_us),
            await history_of(store, info, data, time_us),
            [json.loads(message) for message in record.messages],
            states_in(data),
        )


def _cut(data: bytes, at: int | datetime) -> tuple[list[bytes], int]:
    if isinstance(at, datetime) and at.utcoffset() is not None:
        time_us = (at - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)
        if lines := lines_until(data, time_us):
            return lines, time_us
        raise UsageError(f"the run had not begun by then: it began at {moment(read_events(data)[0].time_us)}")
    if not isinstance(at, int):
        raise UsageError(f"{at!r} is neither an event's number nor a datetime with a time zone")
    lines = BytesIO(data).readlines()
    if not -len(lines) <= at < len(lines):
        raise UsageError(f"the run has no event {at}: its events are 0 to {len(lines) - 1}")
    return lines[: at % len(lines) + 1], read_events(lines[at])[0].time_us


async def history_of(
    store: Store, info: RunInfo, data: bytes, time_us: int | None = None
) -> list[dict[str, Any]]:
    """The messages before a run, as they stood at a moment: by default, its start."""
    given = json.loads(read_run(data).opening or b"{}").get("history", [])
    turns = await earlier_turns(store, info.session, *place_of(info, data, time_us))
    return [*given, *(json.loads(message) for turn in turns for message in turn.messages)]


def states_in(data: bytes) -> dict[str, Any]:
    opening, steps = json.loads(read_run(data).opening or b"{}"), read_steps(data)
    states = {"": _state(opening.get("kind"), opening.get("input"), steps.get("", {}))}
    for step in (step for children in steps.values() for step in children.values()):
        if step.kind in ("graph", "pipeline"):
            input, children = json.loads(step.input or b"null"), steps.get(f"{step.path}/", {})
            states[step.path] = _state(step.kind, input, children)
    return {path: state for path, state in states.items() if state is not None}


def _state(kind: str | None, state: Any, children: Mapping[str, StepRecord]) -> Any:
    if kind not in ("graph", "pipeline"):
        return None
    done = [step for step in children.values() if step.fallback or step.state == "finished"]
    outcomes = [(step.name, json.loads(step.fallback or step.output or b"")) for step in done]
    if kind == "pipeline":
        return dict(outcomes)
    for _, change in outcomes:
        state |= change.get("set", {})
        for field, more in change.get("add", {}).items():
            (state[field].extend if isinstance(more, list) else state[field].update)(more)
    return state
