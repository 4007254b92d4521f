"""What a step's record means for a run that meets the step again."""

import asyncio
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from pyharness._core import StepRecord
from pyharness.errors import HarnessError, ReplayMismatch, ToolError
from pyharness.kernel.execution import Waiting
from pyharness.kernel.failures import locate, restore

if TYPE_CHECKING:
    from pyharness.kernel.context import Context

AGAIN: Any = object()
_SHOWN = 300


def recall(ctx: "Context", past: StepRecord, argument: Any) -> Any:
    """The recorded outcome, returned or raised; or `AGAIN` if the step is to run."""
    codec, state, recorded = ctx.step.codec, past.state, past.input
    # A model call's input describes its prompt, which may be edited between runs.
    if past.kind != ctx.step.kind or (
        recorded != ctx.input and recorded is not None and past.kind != "model"
    ):
        raise mismatch(ctx, _shown(past.kind, recorded), _shown(ctx.step.kind, ctx.input))
    if (state == "unknown" and not ctx.run.replay_only) or (state == "started" and past.writes):
        raise Waiting
    try:
        if past.fallback is not None:
            return codec.restore(past.fallback, argument)
        if past.failure is None or past.retry:
            if state == "finished" and not codec.derived:
                return codec.restore(past.output or b"", argument)
            if state == "happened":
                return _settled(ctx, past, argument)
            ctx.finished = state == "finished"
            return AGAIN
    except HarnessError as error:
        raise mismatch(
            ctx, _shown("the outcome", past.output), f"a type that refuses it ({error})"
        ) from error
    raise _seen(ctx, past)


def _settled(ctx: "Context", past: StepRecord, argument: Any) -> Any:
    """The result that a decision gave a write. One that does not fit is asked for again."""
    run, codec = ctx.run, ctx.step.codec
    try:
        given = codec.unstated if past.output == b"null" else codec.load(past.output or b"")
        value, payload = codec.given(given, argument)
    except HarnessError as error:
        run.append(
            "asked", past.kind, past.path, b'{"effect":"write","input":%b}' % (ctx.input or b"null"), 0.0
        )
        misfit = ReplayMismatch(f"{past.name} cannot have the result it was given ({error}): settle it again")
        raise run.stop("failed", locate(misfit, run.id, ctx.path, run.mask)) from error
    run.append("finished", past.kind, past.path, payload, 0.0)
    return value


def mismatch(ctx: "Context", recorded: str, now: str) -> asyncio.CancelledError:
    error = ReplayMismatch(
        f"the journal has {recorded}, but the code now has {now}: resume with the code that began the run"
    )
    error.recorded, error.current = recorded, now
    return ctx.run.stop("failed", locate(error, ctx.run.id, ctx.path, None))


def _seen(ctx: "Context", past: StepRecord) -> HarnessError:
    """The failure that the run met and carried on from, with what has been learnt since."""
    error = restore(from_json(past.failure or b"")["error"], ctx.run.id)
    if past.state == "not_happened":
        return locate(ToolError(f"{past.name} did not take effect"), ctx.run.id, ctx.path, None)
    if past.state in ("finished", "happened"):
        error.args = (f"{past.name} took effect after all, with the result {(past.output or b'').decode()}",)
    return error


def _shown(what: str, data: bytes | None) -> str:
    text = (data or b"").decode(errors="replace")
    return f"{what} {text[:_SHOWN]}{'…' if len(text) > _SHOWN else ''}".strip()
