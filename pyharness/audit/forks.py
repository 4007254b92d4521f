"""Records a new run that stands where another stood just before one of its steps, ready to be resumed.

What the parent had done is copied as reads that cost nothing: the fork's record claims no write, no
approval and no tokens of the parent's. It belongs to the parent's session, so that it is erased with it,
but is no turn of it.
"""

import json
from collections.abc import Iterator, Mapping
from io import BytesIO
from time import time
from typing import Any

from pyharness._core import Event, read_events, read_steps
from pyharness.audit.sources import read_intact, verify_run
from pyharness.audit.travel import states_in
from pyharness.errors import BrokenRecord, UsageError
from pyharness.journal.erasure import forks_of
from pyharness.kernel.admission import APPROVAL_SECONDS
from pyharness.kernel.codec import encode, masked
from pyharness.kernel.host import Host
from pyharness.kernel.past import place_of
from pyharness.kernel.tool import Runnable

Copy = tuple[str, str, str, bytes]  # an event's type, kind, path and payload
_OUTCOMES = ("finished", "fell_back", "skipped")


async def record_fork(
    host: Host, runnable: Runnable, run_id: str, step: str, state: Mapping[str, Any] | None, writes: bool
) -> str:
    """Returns the fork's id."""
    store, (info, data) = host.store, await read_intact(host.store, run_id)
    if not (found := await verify_run(store, info.id)):
        raise BrokenRecord(f"a run that does not verify cannot be forked: {found.faults[0]}")
    events = read_events(data)
    opening = json.loads(events[0].payload or b"")
    was, now = f"{opening['kind']} {info.name!r}", f"{runnable.step.kind} {runnable.step.name!r}"
    if was != now:
        raise UsageError(f"run {run_id} is of the {was}, not of the {now}: keep the name when you change it")
    if opening.get("masked") and host.settings.mask is None:
        raise UsageError(f"run {run_id} began with a mask: fork it on a harness with the same mask=")
    cut = next((e.seq for e in events if e.kind != "run" and f"{e.path}/".startswith(f"{step}/")), None)
    if cut is None:
        raise UsageError(f"run {run_id} has no step {step!r}: `pyharness show --at -1` lists their paths")
    before = b"".join(BytesIO(data).readlines()[:cut])
    copies = list(_copies(events[:cut], before, step))
    position, time_us = place_of(info, data)
    fork = {"run": info.id, "step": step, "writes": writes, "events": 2 + len(copies)}
    fork |= {"position": position, "time_us": time_us}
    if state:
        if events[cut].kind != "node":
            raise UsageError(
                f"state= changes what a graph's node is given, and {step} is a {events[cut].kind}"
            )
        graph, mask = step.rpartition("/")[0], host.settings.mask
        fork["state"] = changes = json.loads(masked(encode(state), mask) if mask else encode(state))
        if unknown := changes.keys() - (fields := states_in(before)[graph]).keys():
            raise UsageError(f"the state has no field {min(unknown)!r}: its fields are {[*fields]}")
        _change_state(opening, copies, graph, changes)
    session = info.session or forks_of(info.id)
    opening.pop("speculative", None)
    opening |= {"run_id": None, "session": session, "version": runnable.version, "fork": fork}

    journal = host.hold(store.begin(None, session))
    try:
        journal.append("initializing", "run", info.name, encode(opening))
        journal.append("running", "run", "", b"{}")
        for type, kind, path, payload in copies:
            journal.append(type, kind, path, payload)
        journal.append("paused", "run", "", b"{}")
    finally:
        await host.release(journal)
    if (await host.find(info.id)).erased:
        await store.erase(session=session)
        raise UsageError(f"run {run_id} was erased while it was being forked")
    return journal.id


def _copies(events: list[Event], data: bytes, target: str) -> Iterator[Copy]:
    """The steps that had their outcomes, and those that were open around them or around the target."""
    steps = {path: step for children in read_steps(data).values() for path, step in children.items()}
    settled = {
        path
        for path, step in steps.items()
        if step.fallback or step.state in ("finished", "skipped") or (step.failure and not step.retry)
    }
    around = {path[:end] for path in [*settled, target] for end, mark in enumerate(path) if mark == "/"}
    gated = {event.path for event in events if event.type == "asked"} - settled
    for event in events:
        type, path, payload = event.type, event.path, event.payload or b""
        kept = path in settled or path in around
        if type == "shape" or (type == "entered" and kept):
            yield type, event.kind, path, payload
        elif type == "started" and kept and event.seq == steps[path].opened:
            input = steps[path].input
            rest = b"}" if input is None else b',"input":%b}' % input
            if path in gated:
                yield (
                    "asked",
                    event.kind,
                    path,
                    b'{"expires_us":%d%b' % ((time() + APPROVAL_SECONDS) * 1e6, rest),
                )
            else:
                yield type, event.kind, path, b'{"effect":"read"%b' % rest
        elif path in settled and (type in _OUTCOMES or (type, payload) == ("failed", steps[path].failure)):
            yield type, event.kind, path, _free(payload) if event.kind == "model" else payload


def _change_state(opening: dict[str, Any], copies: list[Copy], graph: str, changes: dict[str, Any]) -> None:
    """Makes the changes part of whatever gave the graph its latest state."""
    for at, (type, kind, path, payload) in reversed(list(enumerate(copies))):
        if kind == "node" and type in ("finished", "fell_back") and path.rpartition("/")[0] == graph:
            outcome = json.loads(payload)
            outcome["set"] = outcome.get("set", {}) | changes
            outcome["add"] = {
                name: more for name, more in outcome.get("add", {}).items() if name not in changes
            }
            copies[at] = type, kind, path, encode(outcome)
            return
    if graph:
        raise UsageError(f"the first state of {graph} is given by its caller: fork there, or at a later node")
    opening["input"] |= changes


def _free(outcome: bytes) -> bytes:
    fields = json.loads(outcome)
    fields.pop("cost", None)
    return encode(fields | {"usage": {"input": 0, "output": 0}})
