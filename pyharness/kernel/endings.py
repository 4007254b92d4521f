"""Records how a stretch of execution ended, and reads that back as the same result."""

import json
from typing import Any

from pyharness._core import read_run
from pyharness.errors import Cancelled
from pyharness.kernel.codec import encode, masked
from pyharness.kernel.events import Flush, Text
from pyharness.kernel.execution import Ending, Escalation, Execution
from pyharness.kernel.failures import describe, restore
from pyharness.kernel.result import Result
from pyharness.kernel.tool import Runnable

OVERTAKEN = b'"later turns had overtaken the run, so it settled its calls and gave no answer"'


def say_fallback(run: Execution, runnable: Runnable, ending: Ending) -> str | None:
    """The line that stands in for an answer. Whoever cancels a run wants silence."""
    line = runnable.fallback
    if not line or not (ending.error or ending.escalation) or isinstance(ending.error, Cancelled):
        return None
    if run.events is not None and not run.events.closed:
        run.emit(Flush())
        run.emit(Text(run.spaced(line), "fallback"))
    return line


def record_ending(run: Execution, runnable: Runnable, ending: Ending, output: Any) -> Result:
    run.ending, codec = ending, runnable.step.codec
    fields: dict[str, bytes] = {}
    if ending.error is not None:
        fields["error"], output = encode(describe(ending.error)), None
    elif ending.escalation is not None:
        fields["escalation"], output = encode(ending.escalation), ending.escalation
    elif ending.status == "completed":
        stored = b"null" if output is None or codec.derived else codec.dump(output)
        fields["output"] = masked(stored, run.mask) if run.mask else stored
        if run.overtaken and runnable.step.kind == "agent" and output is None:
            fields["reason"] = OVERTAKEN
    if said := "".join(run.said).lstrip(" "):
        fields["said"] = encode(run.mask(said) if run.mask else said)
    if fallback := say_fallback(run, runnable, ending):
        fields["fallback"] = encode(fallback)
    payload = b",".join([b'"%b":%b' % (name.encode(), value) for name, value in fields.items()])
    run.append(ending.status, "run", "", b"{%b}" % payload, 0.0)
    if run.session is not None:
        run.session.update(run.journal)
    data, live = run.journal.data(), run.journal.id in run.host.writes
    return Result(
        run.id, ending.status, data, output=output, error=ending.error, fallback=fallback, live=live
    )


def recorded_result(run: Execution, runnable: Runnable, data: bytes, live: bool, derived: Any) -> Result:
    """The result of a run that had ended. `derived` is its output, if the journal leaves that out."""
    record, codec = read_run(data, live), runnable.step.codec
    fields = json.loads(record.ending or b"{}")
    output = error = None
    if "error" in fields:
        error = restore(fields["error"], run.id)
    elif "escalation" in fields:
        output = Escalation(**fields["escalation"])
    else:
        output = derived if codec.derived else codec.restore(encode(fields.get("output")), run.input)
    fallback = fields.get("fallback")
    return Result(run.id, record.status, data, output=output, error=error, fallback=fallback, live=live)
