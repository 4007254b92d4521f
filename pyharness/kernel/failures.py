"""Errors as the journal holds them. One comes back by its kind, from a fixed table."""

from datetime import UTC, datetime
from functools import cache
from typing import Any

from pyharness import errors
from pyharness.errors import HarnessError, StepFailed, ToolError
from pyharness.kernel.codec import Mask

MAX_TEXT = 16_000


def as_error(raised: BaseException, name: str, run_id: str) -> HarnessError:
    if isinstance(raised, HarnessError) and raised.run_id in (None, run_id):
        return raised
    if isinstance(raised, ToolError):
        return ToolError(raised.message)  # one object, raised in many runs
    error = StepFailed(f"{name} raised {type(raised).__name__}")
    error.detail, error.__cause__ = str(raised), raised
    return error


def locate(error: HarnessError, run_id: str, step: str, mask: Mask | None) -> HarnessError:
    """Stamp an error where it begins, and make its text fit to store and to send."""
    if error.run_id is None:
        error.run_id, error.step, error.time = run_id, step, datetime.now(UTC)
        error.args, error.detail = (_fit(error.message, mask),), _fit(error.detail, mask)
    return error


def describe(error: HarnessError) -> dict[str, Any]:
    fields = {
        "kind": error.kind,
        "message": error.message,
        "detail": error.detail,
        "step": error.step,
        "time": error.time,
        "attempts": error.attempts,
        "spoken": error.spoken,
    }
    return {name: value for name, value in fields.items() if value or name == "message"}


def restore(described: dict[str, Any], run_id: str) -> HarnessError:
    error = _kinds().get(described["kind"], HarnessError)(described["message"])
    error.run_id, error.step = run_id, described.get("step", "")
    error.detail, error.attempts = described.get("detail", ""), described.get("attempts", 0)
    error.time = datetime.fromisoformat(described["time"]) if "time" in described else None
    error.spoken, error.retryable = described.get("spoken", False), False
    return error


@cache
def _kinds() -> dict[str, type[HarnessError]]:
    classes = [each for each in vars(errors).values() if isinstance(each, type)]
    return {each.kind: each for each in classes if issubclass(each, HarnessError)}


def _fit(text: str, mask: Mask | None) -> str:
    text = text.encode(errors="replace").decode()
    return (mask(text) if mask else text)[:MAX_TEXT]
