"""The one function that runs a step: replay, limits, admission, the effect's rules and supervision."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

from pyharness._core import StepRecord, read_steps
from pyharness.errors import (
    Cancelled,
    EmptyReply,
    HarnessError,
    OutcomeUnknown,
    StepTimeout,
    Terminated,
    ToolError,
)
from pyharness.kernel import admission
from pyharness.kernel.admission import Gates
from pyharness.kernel.breakers import Breaker
from pyharness.kernel.codec import Codec, encode, masked
from pyharness.kernel.execution import Waiting
from pyharness.kernel.failures import as_error, describe, locate
from pyharness.kernel.recall import AGAIN, recall
from pyharness.kernel.supervision import RETRY, Default, OnError, Policy, respond

if TYPE_CHECKING:
    from pyharness.kernel.context import Context

Effect = Literal["read", "idempotent", "write"]
DEFAULT_TIMEOUT = 60.0
YIELD_SECONDS = 0.001  # the longest that a chain of steps keeps the loop to itself
_OPENINGS = {effect: b'{"effect":"%b"' % effect.encode() for effect in ("read", "idempotent", "write")}


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """Something that can be run as a step, any number of times."""

    kind: str
    name: str
    action: "Callable[[Context, Any], Awaitable[Any]]"
    codec: Codec
    effect: Effect = "read"
    composite: bool = False  # known to be one in advance: a function becomes one when it first calls
    may_call: bool = True  # False for a function that takes no context
    timeout: float | None = None  # None is DEFAULT_TIMEOUT, or no limit for a composite
    on_error: OnError | None = None
    guarded: bool = False  # its input stays out of history until a guard has passed it
    gates: Gates | None = None
    circuit: str | None = None  # the key of its circuit breaker, if it has one
    breaker: Breaker | None = None

    @property
    def seconds(self) -> float:
        return self.timeout or DEFAULT_TIMEOUT

    def too_slow(self, what: str) -> StepTimeout:
        return StepTimeout(f"{what} took longer than its timeout= of {self.seconds:g} s")


async def perform(
    parent: "Context",
    step: Step,
    index: int | str,
    argument: Any,
    input: bytes | None = None,
    refusal: HarnessError | None = None,
    hold: bool = False,
) -> Any:
    """Run a step, or return what the journal holds of it.

    `input` is recorded, and compared on resume. A `refusal` is recorded in place of running it. With
    `hold` it may ask for approval, and goes no further.
    """
    run = parent.run
    ctx = parent.child(step, index, input)
    past = parent.past.pop(ctx.path, None) if parent.past else None
    if past is not None and run.stand_in is None and (value := recall(ctx, past, argument)) is not AGAIN:
        return value
    if ctx.finished:  # a derived output: the children give it again
        return await step.action(ctx, argument)
    if run.ending or run.pausing or run.replay_only or run.steps >= run.budget.max_steps:
        if run.stand_in is not None:
            return await run.stand_in(ctx, past, argument, refusal)
        admission.check_run(ctx, new=past is None)
    if past is None:
        run.steps += 1
    attempts, since = past.attempts if past else 0, 0

    while True:
        task = asyncio.current_task(run.host.loop)  # to find the loop would take a system call
        assert task is not None
        try:
            if refusal or hold or step.gates or ctx.effect != "read" or run.claimed_at or run.host.circuits:
                await admission.admit(ctx, argument, past, refusal, hold)
            now = ctx.started = monotonic()
            if now >= run.deadline:
                raise run.stop("terminated", run.budget.exceeded("max_latency_ms"))
            if ctx.input is not None or ctx.effect != "read" or ctx.composite:
                _record_start(ctx)
            if now - run.yielded > YIELD_SECONDS:
                await asyncio.sleep(0)
                run.yielded = monotonic()
            deadline = ctx.deadline = now + (step.timeout or (inf if ctx.composite else DEFAULT_TIMEOUT))
            if deadline < run.alarm_at:
                run.set_alarm(deadline)
            run.watched[ctx] = task
            if ctx.effect == "read":
                return await attempt(ctx, argument)
            return await _write(ctx, argument)
        except asyncio.CancelledError as cancellation:
            error = _cut_short(ctx, cancellation)
        except HarnessError as failure:
            error = failure if ctx.error is failure else _fail(ctx, failure)
        finally:
            run.watched.pop(ctx, None)
            if ctx.timed_out:
                task.uncancel()
            if run.host.circuits and step.circuit:
                _tell_breaker(ctx)

        attempts += 1
        error.attempts = max(error.attempts, attempts)
        if error.step == ctx.path:
            run.report(error)
        # A run that can be resumed needs the policy's answer on record, even if it is stopping.
        if isinstance(error, Terminated) or (run.ending and run.ending.status not in ("paused", "failed")):
            raise run.stop("terminated", error)
        if error is refusal:  # the caller's own word, such as a warning of a loop, which no policy may hide
            raise error
        default: Policy = "escalate" if step.composite or step.effect == "write" else RETRY
        response = respond(step.on_error, default, error)
        if not isinstance(response, float):
            return _give_up(ctx, argument, error, response)
        since = since if past else ctx.since
        past = await _restart(ctx, error, response, since)
        ctx = parent.child(step, index, input)


def _record_start(ctx: "Context") -> None:
    payload = _OPENINGS[ctx.effect]
    if ctx.once is not None:
        payload += b',"once":%b' % encode(ctx.once)
    payload += b"}" if ctx.input is None else b',"input":%b}' % ctx.input
    ctx.since = ctx.run.append("started", ctx.step.kind, ctx.path, payload, 0.0)


async def attempt(ctx: "Context", argument: Any) -> Any:
    """Call the step's action, and record its outcome."""
    step, run = ctx.step, ctx.run
    ctx.running = True
    try:
        try:
            value = await step.action(ctx, argument)
        finally:
            if ctx.branches:
                await ctx.end_branches()
        if run.mask is not None and not step.codec.derived:
            value = step.codec.load(masked(step.codec.dump(step.codec.check(value)), run.mask))
        value, payload = step.codec.store(value, argument)
    except Exception as raised:
        error = _fail(ctx, raised)
    else:
        run.append("finished", step.kind, ctx.path, payload, monotonic() - ctx.started)
        ctx.finished = True
        return value
    raise error


async def _write(ctx: "Context", argument: Any) -> Any:
    """Store the start, then run the step in a task of its own, which no cancellation reaches."""
    run, host, session = ctx.run, ctx.run.host, ctx.run.session
    await host.store.flush(run.journal)

    async def settle() -> Any:
        try:
            if run.ending or ctx.abandoned:
                raise _fail(ctx, Cancelled("the step was cancelled before it began"))
            return await attempt(ctx, argument)
        except asyncio.CancelledError as cancellation:
            if ctx.composite or ctx.finished:
                raise
            raise _fail(ctx, cancellation) from None
        finally:
            del writes[task]
            if not writes:
                del host.writes[run.journal.id]
            if session is not None:
                del session.writes[task]
                if ctx.abandoned:
                    session.update(run.journal)
            await host.release(run.journal, flush=False)

    host.hold(run.journal)
    task = ctx.task = host.spawn(settle())
    writes = host.writes.setdefault(run.journal.id, {})
    writes[task] = ctx.path
    if session is not None:
        session.writes[task] = run.journal.id
        if (unaware := session.speculation) is not None and unaware is not run:
            unaware.unsettled[f"{run.journal.id}/{ctx.path}"] = ctx.step.name, ctx.input
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        ctx.abandoned = True
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
        if ctx.composite:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)  # which outlasts a second cancellation
        elif ctx.effect == "write" and ctx.running and ctx.error is None:
            run.unsettled[ctx.path] = ctx.step.name, ctx.input
        if ctx.timed_out and task.done() and not task.cancelled() and _only_timed_out(ctx):
            return task.result()  # the outcome came with the alarm
        raise


def _only_timed_out(ctx: "Context") -> bool:
    """Whether nothing has cancelled this task but the step's own alarm, if that rang."""
    task = asyncio.current_task()
    return ctx.run.ending is None and task is not None and task.cancelling() == ctx.timed_out


def _cut_short(ctx: "Context", cancellation: asyncio.CancelledError) -> HarnessError:
    """The failure of a step that timed out, or that cancelled itself. A real cancellation goes on up."""
    if _only_timed_out(ctx):
        return _fail(ctx, ctx.step.too_slow(ctx.step.name) if ctx.timed_out else cancellation)
    # A write that has its task records its own outcome.
    if ctx.started and not ctx.finished and (ctx.task is None or ctx.composite):
        _fail(ctx, Cancelled(f"{ctx.step.name} was cut short: {_why_cut(ctx)}"))
    raise cancellation


def _why_cut(ctx: "Context") -> str:
    if (ending := ctx.run.ending) is not None:
        if ending.escalation is not None:
            return "the run was handed to a person"
        return ending.error.message if ending.error else f"the run was {ending.status}"
    outer = ctx.parent
    while outer is not None and not outer.timed_out:
        outer = outer.parent
    return outer.step.too_slow(outer.step.name).message if outer else "its caller stopped waiting for it"


def _fail(ctx: "Context", raised: BaseException) -> HarnessError:
    """Record why a step failed, as the error that its parent sees."""
    run, name = ctx.run, ctx.step.name
    error = as_error(raised, name, run.id)
    began = ctx.running and ctx.effect == "write" and not ctx.composite
    if ctx.error is not None and not (began and isinstance(error, ToolError)):
        return ctx.error  # of what comes after a time-out, only word that a write did nothing is news
    if isinstance(error, ToolError) or not began:
        run.unsettled.pop(ctx.path, None)
    else:
        cause = error
        error = OutcomeUnknown(
            f"{cause.message}; it may or may not have taken effect, and must not be repeated"
        )
        error.detail, error.__cause__ = cause.detail, cause.__cause__ or cause
        run.unsettled[ctx.path] = name, ctx.input
    error.spoken = error.spoken or "text" in (ctx.notes or ())
    fields: dict[str, Any] = {"error": describe(locate(error, run.id, ctx.path, run.mask))}
    fields |= ctx.notes or {}
    if run.mask is not None and "text" in fields:
        fields["text"] = run.mask(fields["text"])
    payload = encode(fields)
    if not ctx.started and ctx.input is not None:
        payload = b'%b,"input":%b}' % (payload[:-1], ctx.input)
    run.append("failed", ctx.step.kind, ctx.path, payload, monotonic() - ctx.started if ctx.started else 0.0)
    ctx.error = error
    return error


def _is_fault(error: HarnessError | None) -> bool:
    """Whether the tool or the server is to blame, and not the request."""
    faulty = error is not None and (error.retryable or isinstance(error, OutcomeUnknown))
    return faulty and not isinstance(error, EmptyReply)


def _tell_breaker(ctx: "Context") -> None:
    assert ctx.step.circuit is not None
    circuits = ctx.run.host.circuits
    if _is_fault(ctx.error):
        circuits.probe_failed(ctx.step.circuit, ctx.step.breaker or ctx.run.host.settings.breaker, ctx)
    else:
        answered = ctx.finished or (ctx.running and not isinstance(ctx.error, Cancelled | None))
        circuits.leave(ctx.step.circuit, ctx, answered=answered)


def _give_up(ctx: "Context", argument: Any, error: HarnessError, response: object) -> Any:
    step, run = ctx.step, ctx.run
    if step.circuit and error.step == ctx.path and _is_fault(error):
        run.host.circuits.failed(step.circuit, step.breaker or run.host.settings.breaker)
    if response == "abort":
        raise run.stop("failed", error)
    if response == "ignore":
        value, payload = step.codec.ignored(argument)
    elif isinstance(response, Default):
        value, payload = step.codec.given(response.value, argument)
    else:
        raise error
    run.append("fell_back", step.kind, ctx.path, payload, 0.0)
    return value


async def _restart(ctx: "Context", error: HarnessError, delay: float, since: int) -> StepRecord | None:
    """Wait to try again. A composite is resumed from its events, so that nothing is done twice."""
    run = ctx.run
    run.append("restarted", ctx.step.kind, ctx.path, encode({"error": describe(error), "delay": delay}), 0.0)
    if run.ending:
        raise asyncio.CancelledError
    await asyncio.sleep(delay)
    if run.pausing:
        raise Waiting
    if not ctx.composite and not ctx.step.gates:
        return None
    writes = run.host.writes.get(run.journal.id, {})
    if left_running := [task for task, path in writes.items() if path.startswith(ctx.prefix)]:
        await asyncio.wait(left_running, timeout=DEFAULT_TIMEOUT)
    recorded = read_steps(run.journal.data(since), True)
    run.recorded.update(
        {prefix: steps for prefix, steps in recorded.items() if prefix.startswith(ctx.prefix)}
    )
    return recorded[ctx.parent.prefix if ctx.parent else ""].get(ctx.path)
