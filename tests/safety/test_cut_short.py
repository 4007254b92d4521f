"""A step that is cut short says why in the record."""

import asyncio
import json

import pytest

from pyharness import Context, ToolError, tool
from pyharness._core import read_events
from pyharness.errors import UsageError


def failures(result):
    failed = [event for event in read_events(result.record) if event.type == "failed" and event.path]
    return {event.path: json.loads(event.payload)["error"]["message"] for event in failed}


async def test_the_steps_around_an_escalation_say_that_a_person_took_over(harness):
    async def check(ctx: Context) -> None:
        ctx.escalate("too much")

    async def desk(ctx: Context) -> None:
        await ctx.call(check)

    assert failures(await harness.run(desk)) == {
        "desk#0": "desk was cut short: the run was handed to a person"
    }


async def test_a_step_of_a_cancelled_run_gives_the_reason(harness):
    @tool(effect="read")
    async def wait() -> None:
        run.cancel("the caller hung up")
        await asyncio.Event().wait()

    run = harness.start(wait)
    assert failures(await run) == {"wait#0": "wait was cut short: the caller hung up"}


@pytest.mark.parametrize(
    ("timeout", "why"),
    [(0.2, "outer took longer than its timeout= of 0.2 s"), (60, "its caller stopped waiting for it")],
)
async def test_a_step_that_its_caller_gives_up_says_so(harness, timeout, why):
    began = asyncio.Event()

    @tool(effect="read")
    async def inner(waits: bool) -> None:
        if waits:
            began.set()
            await asyncio.Event().wait()
        await began.wait()
        if timeout == 60:
            raise ToolError("no")

    @tool(effect="read", timeout=timeout, on_error="escalate")
    async def outer(ctx: Context) -> None:
        await ctx.map(inner, [True, False])

    assert failures(await harness.run(outer))["outer#0/inner#0.0"] == f"inner was cut short: {why}"


@pytest.mark.parametrize("timeout", [None, "5", 0, float("nan")])
def test_a_time_out_is_a_number_of_seconds(timeout):
    with pytest.raises(UsageError, match="seconds above 0"):
        tool(failures, timeout=timeout)
