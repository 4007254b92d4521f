"""What a step must pass before it starts. A refusal is raised, and the step records it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import time
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from pyharness._core import StepRecord, read_steps
from pyharness.errors import Blocked, Conflict, DuplicateWrite, HarnessError, Rejected, ToolError
from pyharness.kernel.codec import encode
from pyharness.kernel.execution import Waiting
from pyharness.kernel.failures import as_error
from pyharness.kernel.host import Host
from pyharness.kernel.recall import mismatch

if TYPE_CHECKING:
    from pyharness.kernel.context import Context

Check = Callable[["Context", Any], Awaitable[Any]]
APPROVAL_SECONDS = 24 * 3600.0


@dataclass(frozen=True, kw_only=True)
class Gates:
    """A step's own conditions. Each gets the step's context and argument."""

    guard: Check | None = None
    approval: Check | None = None
    expires: float = APPROVAL_SECONDS
    once: Check | None = None
    read_back: bool = False


def check_run(ctx: "Context", *, new: bool) -> None:
    run = ctx.run
    if run.ending:
        raise asyncio.CancelledError
    if run.replay_only:
        raise mismatch(ctx, "no outcome for this step", f"a call of {ctx.step.name}")
    if run.pausing:
        raise Waiting
    if new and run.steps >= run.budget.max_steps:
        raise run.stop("terminated", run.budget.exceeded("max_steps", f" before {ctx.path}"))


async def admit(
    ctx: "Context", argument: Any, past: StepRecord | None, refusal: HarnessError | None, hold: bool
) -> None:
    run, step = ctx.run, ctx.step
    if refusal is not None and not hold:
        raise refusal
    gates, writes = step.gates or _NONE, ctx.effect != "read"
    if writes and not run.may_write:
        raise Blocked(f"{step.name} was not run, as it writes and this is a fork: writes=True allows that")
    asks = await _needs_approval(ctx, gates, argument, past)
    if run.gate is not None and (writes or asks):
        await asyncio.shield(run.gate)
    if run.claimed_at and step.kind not in ("model", "guard"):
        if run.journal.stored < run.claimed_at:
            await run.host.store.flush(run.journal)
        run.claimed_at = 0
    if past is not None:
        _check_decision(past)
    try:
        if refusal is not None:
            raise refusal
        await _check_call(ctx, gates, argument, first=past is None or past.state == "failed")
    except ToolError:
        if not hold:
            raise
        raise Waiting from None
    if asks:
        payload = b'{"expires_us":%d,"input":%b}' % ((time() + gates.expires) * 1e6, ctx.input or b"null")
        run.append("asked", step.kind, ctx.path, payload, 0.0)
    if asks or hold:
        raise Waiting
    if step.circuit:
        run.host.circuits.admit(step.circuit, "the model" if step.kind == "model" else step.name, ctx)
    if gates.once is not None:
        await _reserve(ctx, f"{step.name}:{encode(await _ask(gates.once, ctx, argument)).decode()}")
    if run.ending:
        raise asyncio.CancelledError


def judge(verdict: object) -> None:
    """A guard passes by returning None or True. It blocks by returning False or a reason, or by raising."""
    if verdict is not None and verdict is not True:
        raise Blocked(verdict if isinstance(verdict, str) and verdict else "a guard refused it")


async def _ask(check: Check, ctx: "Context", argument: Any) -> Any:
    what = f"a check before {ctx.step.name}"
    try:
        async with asyncio.timeout(ctx.step.seconds) as limit:
            return await check(ctx, argument)
    except Exception as raised:
        error = ctx.step.too_slow(what) if limit.expired() else as_error(raised, what, ctx.run.id)
    error.retryable = False
    raise error


async def _needs_approval(ctx: "Context", gates: Gates, argument: Any, past: StepRecord | None) -> bool:
    """What the journal says of this stands, whatever the code would say now."""
    if past is not None:
        if past.expires_us is not None:  # it was asked for, and the step has not started since
            return _decision(past).get("decision") != "approve" or has_expired(past)
        if ctx.past or past.decision or past.state == "started":
            return False
    return gates.approval is not None and bool(await _ask(gates.approval, ctx, argument))


def _decision(past: StepRecord) -> dict[str, Any]:
    fields: dict[str, Any] = from_json(past.decision or b"{}")
    return fields


def _check_decision(past: StepRecord) -> None:
    if past.state == "rejected":
        reason = _decision(past).get("reason")
        raise Rejected(
            f"the approval was refused, so {past.name} did not run{f': {reason}' if reason else ''}"
        )
    if past.state in ("asked", "approved") and has_expired(past):
        raise Rejected(f"the approval expired, so {past.name} did not run")
    if past.state == "asked":
        raise Waiting


def has_expired(step: StepRecord, at_us: int | None = None) -> bool:
    return step.expires_us is not None and step.expires_us < (at_us or time() * 1e6)


async def _check_call(ctx: "Context", gates: Gates, argument: Any, *, first: bool) -> None:
    run, call = ctx.run, (ctx.step.name, ctx.input)
    if ctx.effect == "write" and ctx.input is not None and first:
        turns = [turn for turn in run.session.turns.values() if turn.open_steps] if run.session else []
        earlier = [step for turn in turns if turn.id != run.journal.id for step in turn.open_steps]
        if call in run.unsettled.values() or any(
            (s.name, s.input) == call and not has_expired(s) for s in earlier
        ):
            raise DuplicateWrite(
                f"the same call of {ctx.step.name} is in progress, awaits a decision "
                "or has an unknown outcome, so it was not run again"
            )
    if gates.read_back and first and ctx.cut_off:
        raise Blocked("the user did not hear all of your last reply: read the details back and ask again")
    if gates.guard is not None:
        judge(await _ask(gates.guard, ctx, argument))


async def _reserve(ctx: "Context", key: str) -> None:
    """Take a business key, unless the step that holds it has written or still may.

    Each attempt takes it under a new token, so two that find it free cannot both go on.
    """
    run, host = ctx.run, ctx.run.host
    key = f"{run.app}/{key}" if run.app else key
    await host.store.flush(run.journal)
    mine, holder = (run.journal.id, f"{ctx.path}@{run.journal.events}"), None
    while (holder := await host.store.reserve(key, *mine, holder)) != mine:
        other, (path, _, since) = holder[0], holder[1].rpartition("@")
        if (other, path) == (run.journal.id, ctx.path):
            continue
        live = (await host.find(other)).live or not await _fence(host, other)
        step = read_steps(await host.read(other), live).get(path[: path.rfind("/") + 1], {}).get(path)
        began = step is not None and step.opened >= int(since)
        if not (step.writes and step.state in ("failed", "not_happened") if step and began else not live):
            done = "has been done" if step and step.state in ("finished", "happened") else "has been begun"
            raise DuplicateWrite(f"{ctx.step.name} {done} for this already, so it was not run again")
    ctx.once = key


async def _fence(host: Host, run: str) -> bool:
    """Whether a run that seemed to have no owner is now sure to have none. A remote one can come back."""
    if host.store.remote:
        try:
            await host.store.flush(await host.store.claim(run), release=True)
        except Conflict:
            return False
    return True


_NONE = Gates()
