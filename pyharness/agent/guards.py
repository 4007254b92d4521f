"""Checks in code on an agent's input and output, run as one step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pyharness.kernel.admission import judge
from pyharness.kernel.calling import with_context
from pyharness.kernel.codec import Codec
from pyharness.kernel.context import Context
from pyharness.kernel.step import Step


def both(first: Step | None, second: Step | None) -> Step | None:
    """The first agent's guards cover its colleagues, or a handoff would be a way round them."""
    if first is None or second is None or first is second:
        return first or second

    async def run(ctx: Context, value: Any) -> None:
        await first.action(ctx, value)
        await second.action(ctx, value)

    return replace(first, action=run)


def guard_step(name: str, guards: Sequence[Callable[..., Any]]) -> Step | None:
    """The step's argument is the value to check, or None if there is nothing to."""
    checks = [with_context(guard) for guard in guards]

    async def run(ctx: Context, value: Any) -> None:
        for check in checks if value is not None else ():
            judge(await check(ctx, value))

    return Step(kind="guard", name=name, action=run, codec=Codec()) if checks else None
