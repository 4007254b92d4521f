"""How a run ended. All but the status and the output is read from its journal when asked for."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal

from pyharness._core import RunRecord, StepRecord, read_events, read_run, read_steps
from pyharness.errors import HarnessError, Unfinished
from pyharness.kernel.admission import has_expired
from pyharness.kernel.execution import Escalation
from pyharness.kernel.failures import locate
from pyharness.kernel.limits import Usage


class Status(StrEnum):
    IDLE = "idle"
    INITIALIZING = "initializing"
    RUNNING = "running"
    WAITING_INPUT = "waiting_input"
    PAUSED = "paused"
    RETRYING = "retrying"
    COMPLETED = "completed"
    FAILED = "failed"
    TERMINATED = "terminated"


PendingKind = Literal["approval", "unknown", "running"]
_PENDING: dict[str, PendingKind] = {"asked": "approval", "unknown": "unknown", "started": "running"}


@dataclass(frozen=True)
class Pending:
    """A call that awaits approval, a write whose outcome is unknown, or one that is still running."""

    id: str
    kind: PendingKind
    run_id: str
    step: str
    name: str
    arguments: Any
    expires: datetime | None


@dataclass(frozen=True)
class StepResult:
    """`status` is where the step stands in the journal, or "fell_back" if a policy gave its value."""

    path: str
    kind: str
    name: str
    status: str
    started: datetime
    seconds: float
    failures: int


class Result:
    def __init__(
        self,
        run_id: str,
        status: str,
        record: bytes,
        *,
        output: Any = None,
        error: HarnessError | None = None,
        fallback: str | None = None,
        live: bool = False,
    ) -> None:
        self.run_id, self.status, self.error = run_id, Status(status), error
        self.fallback = fallback  # what was said in place of an answer
        self.record = record  # the run's events, as stored
        self._output, self._live = output, live

    def __repr__(self) -> str:
        outcome = f"output={self._output!r}" if self.status == "completed" else f"error={self.error!r}"
        return f"Result(run_id={self.run_id!r}, status={self.status.value!r}, {outcome})"

    @property
    def output(self) -> Any:
        """The answer. A run that has none raises its error."""
        if self.status == "completed":
            return self._output
        remedy = "decide what `result.pending` lists, then resume it" if self.pending else "resume it"
        raise self.error or locate(Unfinished(f"the run is {self.status}: {remedy}"), self.run_id, "", None)

    @property
    def escalation(self) -> Escalation | None:
        return self._output if isinstance(self._output, Escalation) else None

    @cached_property
    def pending(self) -> list[Pending]:
        return pending_in(self._run, self.run_id)

    @cached_property
    def messages(self) -> list[dict[str, Any]]:
        """What the run adds to the conversation, from the user's message on, in OpenAI's format."""
        return [json.loads(message) for message in self._run.messages]

    @cached_property
    def steps(self) -> list[StepResult]:
        return steps_in(self.record, self._live)

    @cached_property
    def usage_by_agent(self) -> dict[str, Usage]:
        return usage_in(self.record)

    @property
    def usage(self) -> Usage:
        return sum(self.usage_by_agent.values(), Usage())

    @cached_property
    def _run(self) -> RunRecord:
        return read_run(self.record, self._live)


def moment(microseconds: int) -> datetime:
    return datetime.fromtimestamp(microseconds / 1e6, UTC)


def pending_id(step: StepRecord) -> str:
    return f"{step.name}-{step.opened}"


def pending_in(record: RunRecord, run_id: str, at_us: int | None = None) -> list[Pending]:
    return [
        Pending(
            pending_id(step),
            _PENDING[step.state],
            run_id,
            step.path,
            step.name,
            json.loads(step.input or b"null"),
            moment(step.expires_us) if step.expires_us else None,
        )
        for step in record.open_steps
        if step.state in _PENDING and not has_expired(step, at_us)
    ]


def steps_in(record: bytes, live: bool) -> list[StepResult]:
    steps = [step for children in read_steps(record, live).values() for step in children.values()]
    return [
        StepResult(
            step.path,
            step.kind,
            step.name,
            "fell_back" if step.fallback else step.state,
            moment(step.started_us),
            step.elapsed_us / 1e6,
            step.attempts,
        )
        for step in sorted(steps, key=lambda step: step.started_us)
    ]


def usage_of(outcome: dict[str, Any]) -> Usage:
    """What a model step used, from the payload of its outcome."""
    usage = outcome.get("usage", {})
    counts = usage.get("input", 0), usage.get("output", 0), usage.get("cached", 0)
    return Usage(*counts, Decimal(outcome.get("cost", 0)), usage.get("estimated", False))


def usage_in(record: bytes) -> dict[str, Usage]:
    """By agent. Attempts that failed count too."""
    totals: dict[str, Usage] = {}
    for event in read_events(record):
        if event.kind == "model" and event.type in ("finished", "failed") and event.payload:
            outcome = json.loads(event.payload)
            if "usage" in outcome:
                totals[outcome["agent"]] = totals.get(outcome["agent"], Usage()) + usage_of(outcome)
    return totals
