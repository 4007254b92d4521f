"""Takes a stored run up again: checks that it is the same run, becomes its one owner, and restores it."""

import asyncio
import json
from typing import Any

from pyharness._core import RunInfo, encode_history, read_events, read_steps
from pyharness.errors import Cancelled, Conflict, ReplayMismatch, UsageError
from pyharness.kernel.codec import encode
from pyharness.kernel.execution import Execution
from pyharness.kernel.limits import DEFAULT_BUDGET, Budget
from pyharness.kernel.opening import Request, join_session, record_running
from pyharness.kernel.past import look_back
from pyharness.kernel.sessions import GRACE_SECONDS


async def reopen(run: Execution, request: Request, info: RunInfo) -> bool:
    """Make the run ready to execute, or return False if it has ended."""
    host = run.host
    run.committed = True
    opening = _check_same(run, request, info, await host.read(info.id))
    if _has_ended(info.status, request):
        return False
    if opening.get("masked") and run.mask is None:
        raise UsageError(f"run {run.id} began with a mask: resume it with the same mask=")
    while (other := host.executing.get(info.id)) is not None:  # it may be on its way to a stop
        await other.finished()
    fork = opening.get("fork")
    if info.session is not None and not fork:
        run.session = host.sessions.take(info.session)
        run.session.discard_speculation()
        run.session.line_up(run, "queue")
        await run.session.wait_for_turn(run, "queue", resuming=info.id)
    elif info.id in host.writes:
        await asyncio.wait(host.writes[info.id], timeout=GRACE_SECONDS)
    run.use(await host.acquire(info.id, foreground=not fork))
    run.held = True
    if _has_ended(run.journal.status, request):  # someone else got there first
        return False
    if info.id in host.executing:
        raise Conflict(f"run {run.id} is being resumed under its other id; wait for it to finish")
    run.open()
    data = run.journal.data()
    if opening.get("speculative") and not any(event.type == "committed" for event in read_events(data)):
        raise run.stop("terminated", Cancelled("the run was speculative, and was never committed"))
    if run.journal.status in ("running", "failed"):
        run.append("retrying", "run", "", b"{}", 0.0)
    # Whoever follows the journal from here has not seen the opening event.
    about = {"kind": opening["kind"], "name": info.name, "session": info.session}
    record_running(run, {"reason": "resumed", **about})
    _restore(run, opening)
    if fork:
        run.may_write = fork["writes"]
        await look_back(run, info, data)
    elif (session := run.session) is not None:
        await session.sync()
        if info.id not in session.turns:  # it was cut off between its opening and its place
            join_session(run, "queue")
        run.turns = session.before(info.id, host.settings.session_ttl)
        run.overtaken = next(reversed(session.turns)) != info.id
    run.claimed_at = run.journal.events
    return True


def _has_ended(status: str, request: Request) -> bool:
    """Only a resume, and not a repeated id, retries a failure."""
    return status in ("completed", "terminated") or (status == "failed" and request.input is not None)


def _check_same(run: Execution, request: Request, info: RunInfo, data: bytes) -> dict[str, Any]:
    """Returns the fields of the opening event."""
    [first], runnable = read_events(data[: data.find(b"\n") + 1]), request.runnable
    if first.payload is None:
        raise UsageError(f"run {run.id} has been erased, so it cannot be resumed")
    opening: dict[str, Any] = json.loads(first.payload)
    if request.input is not None:
        given = json.loads(request.input), request.session, [json.loads(message) for message in run.history]
        if given != (opening["input"], info.session, opening.get("history", [])):
            raise another_run(run.id)
    was = f"{opening['kind']} {info.name!r}, version {opening['version']!r}"
    now = f"{runnable.step.kind} {runnable.step.name!r}, version {runnable.version!r}"
    if was != now:
        raise ReplayMismatch(f"run {run.id} is of the {was}, not of the {now}: resume it with the first")
    run.input = runnable.accepts.restore(encode(opening["input"]), None)
    return opening


def _restore(run: Execution, opening: dict[str, Any]) -> None:
    run.app = opening.get("app")  # which its business keys begin with
    run.history = encode_history(opening.get("history", []))
    run.recorded = read_steps(run.journal.data())
    for steps in run.recorded.values():
        run.steps += len(steps)
        run.unsettled |= {path: (s.name, s.input) for path, s in steps.items() if s.state == "unknown"}
    if run.budget is DEFAULT_BUDGET and "budget" in opening:
        run.budget = Budget(**opening["budget"])
        run.start_clock()


def another_run(run_id: str) -> UsageError:
    return UsageError(f"run {run_id} exists with another input or session: give this run an id of its own")
