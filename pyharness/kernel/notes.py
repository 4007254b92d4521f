"""What is added to a run from outside its execution: decisions, heard text, and an end."""

import json
from typing import Any, Literal, get_args

from pyharness._core import read_events, read_run
from pyharness.errors import Cancelled, Conflict, UsageError
from pyharness.kernel.admission import has_expired
from pyharness.kernel.codec import encode, masked
from pyharness.kernel.execution import Execution
from pyharness.kernel.failures import describe, locate
from pyharness.kernel.host import Host
from pyharness.kernel.result import pending_id, pending_in

Decision = Literal["approve", "reject", "happened", "not_happened"]
_ANSWERS = {"asked": ("approve", "reject"), "unknown": ("happened", "not_happened")}


async def _locate(host: Host, run_id: str, run: Execution | None) -> tuple[str, str | None]:
    """A run's generated id and its session. A live run may not be in the store yet."""
    if run is not None and run.opened:
        return run.journal.id, run.session.name if run.session else None
    info = await host.find(run_id)
    if info.erased:
        raise UsageError(f"run {run_id} has been erased, so nothing can be added to it")
    return info.id, info.session


async def decide(
    host: Host,
    run_id: str,
    run: Execution | None,
    pending: str,
    decision: Decision,
    by: str,
    reason: str | None,
    result: Any,
) -> None:
    if not isinstance(by, str) or not by.strip():
        raise UsageError("a decision must say who made it: give by=")
    if decision not in get_args(Decision):
        raise UsageError(f"{decision!r} is not among the decisions {get_args(Decision)}")
    if result is not None and decision != "happened":
        raise UsageError(f"only a write that happened has a result, and the decision is {decision!r}")
    mask, fields = host.settings.mask, {"id": pending, "decision": decision, "by": by}
    if reason:
        fields["reason"] = mask(reason) if mask else reason
    settled = masked(encode(result), mask) if mask else encode(result)
    payload = encode(fields)[:-1] + (b',"result":%b}' % settled if decision == "happened" else b"}")
    stored_id, session = await _locate(host, run_id, run)
    async with host.amending(stored_id, session) as journal:
        record = read_run(journal.data(), stored_id in host.writes or stored_id in host.executing)
        step = next((step for step in record.open_steps if pending_id(step) == pending), None)
        if step is None or step.state == "approved":
            first = _earlier_decision(journal.data(), pending)
            if first is None:
                ids = [each.id for each in pending_in(record, run_id)]
                raise UsageError(f"run {run_id} has nothing pending as {pending!r}; pending now: {ids}")
            if first["decision"] != decision:
                raise Conflict(f"{pending} was decided already: {first['decision']}, by {first['by']}")
            return
        if step.state == "started":
            raise Conflict(f"{pending} is still running, and its outcome will be recorded when it comes")
        if decision not in _ANSWERS[step.state]:
            raise UsageError(f"{pending} takes {' or '.join(_ANSWERS[step.state])}, not {decision!r}")
        if has_expired(step):
            raise Conflict(f"the request for approval of {pending} has expired: resume the run to refuse it")
        journal.append("decided", step.kind, step.path, payload)
        if decision == "not_happened" and stored_id in host.executing:
            host.executing[stored_id].unsettled.pop(step.path, None)


def _earlier_decision(data: bytes, pending: str) -> dict[str, Any] | None:
    decisions = (json.loads(event.payload or b"{}") for event in read_events(data) if event.type == "decided")
    return next((decision for decision in decisions if decision.get("id") == pending), None)


async def heard(host: Host, run_id: str, text: str, run: Execution | None) -> None:
    if not isinstance(text, str):
        raise UsageError(f"heard() takes the text that was played, not a {type(text).__name__}")
    mask = host.settings.mask
    await note(host, run_id, run, "heard", {"text": mask(text) if mask else text})


async def note(host: Host, run_id: str, run: Execution | None, name: str, fields: dict[str, Any]) -> None:
    payload = encode(fields)
    async with host.amending(*await _locate(host, run_id, run)) as journal:
        journal.append(name, "run", "", payload)


async def terminate(host: Host, run_id: str, reason: str) -> None:
    """End a run for good. An owner in another process is fenced off."""
    async with host.amending(*await _locate(host, run_id, None), steal=True) as journal:
        while (run := host.executing.get(journal.id)) is not None:
            run.halt(Cancelled(reason))
            await run.finished()
        if journal.status not in ("completed", "terminated"):
            error = locate(Cancelled(reason), run_id, "", host.settings.mask)
            journal.append("terminated", "run", "", encode({"error": describe(error)}))
