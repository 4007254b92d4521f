"""A run as a Temporal activity, and a workflow round it that takes decisions as signals.

Temporal schedules and retries. The journal holds the run, so each attempt resumes it, on any worker.
"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any

from pydantic_core import to_jsonable_python

from pyharness.errors import Conflict, HarnessError, StoreError, UsageError
from pyharness.harness import Harness, Target
from pyharness.kernel import notes
from pyharness.kernel.limits import Budget
from pyharness.kernel.result import Result
from pyharness.kernel.run import Run
from pyharness.kernel.tool import as_runnable

try:
    from temporalio import activity, workflow
    from temporalio.common import RetryPolicy
    from temporalio.exceptions import ActivityError, ApplicationError, is_cancelled_exception
except ImportError:
    raise UsageError(
        'this needs temporalio: in pyharness\'s source folder, run pip install ".[temporal]"'
    ) from None

__all__ = ["Activities", "Decision", "Job", "Outcome", "RunWorkflow"]


@dataclass(frozen=True)
class Job:
    runnable: str  # its name
    input: Any = None
    run_id: str | None = None  # by default, made of Temporal's ids
    session: str | None = None
    user: str | None = None
    heartbeat_timeout: float = 15.0  # seconds until `RunWorkflow` takes a silent worker for dead


@dataclass(frozen=True)
class Outcome:
    run_id: str
    status: str  # completed or waiting_input: any other ending fails the activity
    output: Any = None
    pending: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Decision:
    pending_id: str
    decision: notes.Decision
    by: str
    reason: str | None = None
    result: Any = None


class Activities:
    """Give a `Worker` the list `all`. `deps` makes a job's dependencies, in each attempt."""

    def __init__(
        self,
        harness: Harness,
        runnables: Sequence[Target],
        *,
        deps: Callable[[Job], Any] = lambda job: None,
        budget: Budget | None = None,
    ) -> None:
        self._harness, self._deps, self._budget = harness, deps, budget
        self._runnables = {each.step.name: each for each in map(as_runnable, runnables)}
        if len(self._runnables) != len(runnables):
            raise UsageError("a job names its runnable, so each needs a name of its own")
        self.all: list[Callable[..., Any]] = [self.run, self.decide, self.terminate]

    @activity.defn(name="pyharness.run")
    async def run(self, job: Job) -> Outcome:
        info = activity.info()
        run_id = job.run_id or f"{info.workflow_run_id}/{info.activity_id}"
        try:
            result = await _attend(await self._start(job, run_id))
        except HarnessError as error:
            raise _failure(error) from None
        if result.error is not None:
            raise _failure(result.error)
        if result.status == "paused":
            raise ApplicationError(f"run {run_id} was paused, and the next attempt resumes it", type="paused")
        output = result.output if result.status == "completed" else None
        return Outcome(run_id, result.status.value, *to_jsonable_python([output, result.pending]))

    async def _start(self, job: Job, run_id: str) -> Run:
        harness, runnable, deps = self._harness, self._runnables.get(job.runnable), self._deps(job)
        if runnable is None:
            raise UsageError(f"this worker has no {job.runnable!r}, only {', '.join(self._runnables)}")
        stored = await harness.store.find(run_id)
        if stored is not None and stored.status == "failed":  # a repeated id would only give the failure back
            return harness.start_resume(runnable, run_id, deps=deps, budget=self._budget)
        return harness.start(
            runnable,
            job.input,
            run_id=run_id,
            session=job.session,
            user=job.user,
            deps=deps,
            budget=self._budget,
        )

    @activity.defn(name="pyharness.decide")
    async def decide(self, run_id: str, made: Decision) -> None:
        try:
            await self._harness.decide(
                run_id, made.pending_id, made.decision, by=made.by, reason=made.reason, result=made.result
            )
        except HarnessError as error:
            # A conflict is for good, unless it is with an owner who will let go.
            stored = await self._harness.store.find(run_id)
            raise _failure(
                error, final=isinstance(error, Conflict) and not (stored and stored.live)
            ) from None

    @activity.defn(name="pyharness.terminate")
    async def terminate(self, run_id: str) -> None:
        if await self._harness.store.find(run_id) is not None:
            with contextlib.suppress(UsageError):  # it has been erased
                await self._harness.terminate(run_id, "the workflow was cancelled")


async def _attend(run: Run) -> Result:
    """Heartbeat until the run returns. Only a request to cancel ends it: anything else pauses it."""
    ended, timeout = asyncio.ensure_future(run), activity.info().heartbeat_timeout
    cancelled = None
    while not ended.done():
        activity.heartbeat(run.status.value)
        if activity.is_worker_shutdown():
            run.pause()
        try:
            await asyncio.wait([ended], timeout=min(1.0, timeout.total_seconds() / 4) if timeout else 1.0)
        except asyncio.CancelledError as error:
            why = activity.cancellation_details()
            if why is not None and why.cancel_requested:
                cancelled = error
                run.cancel("the activity was cancelled")
            else:
                run.pause()
    if cancelled is not None:
        ended.exception()
        raise cancelled
    return ended.result()


def _failure(error: HarnessError, *, final: bool = False) -> ApplicationError:
    passing = (error.retryable or isinstance(error, StoreError)) and error.kind != "broken_record"
    return ApplicationError(str(error), type=error.kind, non_retryable=final or not passing)


# It does nothing that the sandbox guards against, and the sandbox would import all of pyharness again.
@workflow.defn(name="pyharness.run", sandboxed=False)
class RunWorkflow:
    """Runs a job to its end. While it waits for decisions it holds no worker."""

    def __init__(self) -> None:
        self._decisions: list[Decision] = []
        self._pending: list[dict[str, Any]] = []

    @workflow.signal
    def decide(self, made: Decision) -> None:
        self._decisions.append(made)

    @workflow.query
    def pending(self) -> list[dict[str, Any]]:
        return self._pending

    @workflow.run
    async def run(self, job: Job) -> Outcome:
        job = replace(job, run_id=job.run_id or workflow.info().first_execution_run_id)
        try:
            while True:
                outcome: Outcome = await workflow.execute_activity(
                    "pyharness.run",
                    job,
                    result_type=Outcome,
                    start_to_close_timeout=timedelta(days=7),
                    heartbeat_timeout=timedelta(seconds=job.heartbeat_timeout),
                    cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
                    retry_policy=RetryPolicy(maximum_attempts=20, maximum_interval=timedelta(seconds=30)),
                )
                if outcome.status == "completed":
                    return outcome
                await self._await_decisions(outcome)
        except (asyncio.CancelledError, ActivityError) as error:
            if is_cancelled_exception(error):
                await _briefly("pyharness.terminate", job.run_id)
            raise

    async def _await_decisions(self, outcome: Outcome) -> None:
        """Until one comes, or a request for approval expires."""
        self._pending = outcome.pending
        ends = [datetime.fromisoformat(each["expires"]) for each in outcome.pending if each["expires"]]
        left = max(min(ends) - workflow.now(), timedelta(seconds=1)) if ends else None
        with contextlib.suppress(TimeoutError):
            await workflow.wait_condition(lambda: bool(self._decisions), timeout=left)
        self._pending = []
        while self._decisions:
            try:
                await _briefly("pyharness.decide", outcome.run_id, self._decisions.pop(0))
            except ActivityError as error:
                if is_cancelled_exception(error):
                    raise
                workflow.logger.warning("a decision was refused; the workflow's history says why")


async def _briefly(name: str, *arguments: object) -> None:
    await workflow.execute_activity(name, args=arguments, start_to_close_timeout=timedelta(minutes=2))
