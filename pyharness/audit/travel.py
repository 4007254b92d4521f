"""A run as it stood at any event or moment. Only the record is read, so all that comes back is JSON data."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from io import BytesIO
from typing import Any

from pyharness._core import Event, RunInfo, StepRecord, read_events, read_run, read_steps
from pyharness.audit.sources import Source, read_intact, reading
from pyharness.errors import UsageError
from pyharness.journal import Store
from pyharness.kernel.execution import HANDED_OVER
from pyharness.kernel.past import earlier_turns, lines_until, place_of
from pyharness.kernel.result import Pending, Status, StepResult, moment, pending_in, steps_in

Steps = Mapping[str, Mapping[str, StepRecord]]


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


def shapes_in(events: list[Event]) -> dict[str, dict[str, Any]]:
    """What each graph and pipeline recorded of itself, by path."""
    found = (event for event in events if event.type in ("shape", "entered"))
    return {event.path: shape for event in found if (shape := json.loads(event.payload or b"{}"))}


def states_in(data: bytes) -> dict[str, Any]:
    events, steps = read_events(data), read_steps(data)
    opening, shapes = json.loads(events[0].payload or b"{}"), shapes_in(events)
    flows = [("", opening.get("kind"), opening.get("input"))] + [
        (step.path, step.kind, json.loads(step.input or b"null"))
        for children in steps.values()
        for step in children.values()
        if step.kind in ("graph", "pipeline")
    ]
    return {
        path: _state(steps, path, input) if kind == "graph" else _outputs(steps, path, shapes.get(path, {}))
        for path, kind, input in flows
        if kind in ("graph", "pipeline")
    }


def _outcomes(steps: Steps, parent: str) -> Iterator[tuple[StepRecord, Any]]:
    for step in steps.get(parent and f"{parent}/", {}).values():
        if step.fallback or (step.state == "finished" and step.output != HANDED_OVER):
            yield step, json.loads(step.fallback or step.output or b"")


def _state(steps: Steps, graph: str, state: Any) -> Any:
    for _, change in _outcomes(steps, graph):
        state |= change.get("set", {})
        for field, more in change.get("add", {}).items():
            (state[field].extend if isinstance(more, list) else state[field].update)(more)
    return state


def _outputs(steps: Steps, pipeline: str, shape: dict[str, Any]) -> dict[str, Any]:
    outputs, maps, skips = {}, {*shape.get("maps", ())}, {*shape.get("skips", ())}
    for stage, output in _outcomes(steps, pipeline):
        drops = stage.name in skips
        if stage.name in maps:  # its items are recorded, and not their list
            kept = [pair for pair in _outcomes(steps, stage.path) if not (drops and pair[0].fallback)]
            items = {int(step.path.rpartition("#")[2]): item for step, item in kept}
            output = [items[index] for index in sorted(items)]
        if not (drops and stage.fallback):
            outputs[stage.name] = output
    return outputs
