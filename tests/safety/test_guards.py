"""Checks in code on input, on a tool's arguments and on output."""

import asyncio

import pytest
from probes import Probe, told, until

from pyharness import Agent, Context, Text
from pyharness.testing import Call


async def spoken(run):
    return "".join([event.text async for event in run if isinstance(event, Text) and event.kind == "answer"])


def refusing(word):
    return lambda text: f"no {word}" if word in text else None


@pytest.mark.parametrize("speculative", [False, True])
@pytest.mark.parametrize("verdict", [True, False, "off topic", OSError])
async def test_an_input_guard_overlaps_the_request_and_holds_back_text_and_tools(
    harness, server, verdict, speculative
):
    look, passes = Probe("look", effect="read"), verdict is True

    async def guard(text, ctx: Context):
        async def model_has_answered():
            return (await harness.snapshot(ctx.run_id)).steps_done

        await until(model_has_answered)
        assert (look.calls, reading.done()) == ([], False)
        if verdict is OSError:
            raise verdict
        return verdict

    server.add(["Looking.", Call("look")], "Found.", "Hello")
    agent = Agent("a", server.endpoint, tools=[look.tool], input_guards=[guard])
    run = harness.start(agent, "Secret", session="s", speculative=speculative)
    reading = asyncio.create_task(spoken(run))
    assert await reading == ("Looking. Found." if passes else "")
    run.commit()
    result = await run
    assert (result.status, len(look.calls)) == ("completed" if passes else "failed", passes)
    await harness.run(Agent("a", server.endpoint), "Next", session="s")
    assert ("Secret" in str(server.requests[-1])) == passes


async def test_what_an_output_guard_blocks_is_neither_spoken_nor_remembered(harness, server):
    server.add(["The PIN", " is 12"], "Hello")
    agent = Agent("a", server.endpoint, output_guards=[refusing("PIN")])
    run = harness.start(agent, "Tell me", session="s")
    assert (await spoken(run), (await run).error.kind, (await run).error.message) == ("", "blocked", "no PIN")
    assert await spoken(harness.start(agent, "Hi", session="s")) == "Hello"
    assert "PIN" not in str(server.requests[-1])


@pytest.mark.parametrize("word", ["first", "second"])
async def test_after_a_handoff_both_agents_output_guards_apply(harness, server, word):
    colleague = Agent("b", server.endpoint, output_guards=[refusing("second")])
    agent = Agent("a", server.endpoint, handoffs=[colleague], output_guards=[refusing("first")])
    server.add(Call("transfer", {"agent": "b"}), word)
    run = harness.start(agent, "Hi")
    assert (await spoken(run), (await run).error.message) == ("", f"no {word}")


async def test_a_colleagues_input_guard_applies_at_the_handoff_and_on_later_turns(harness, server):
    colleague = Agent("b", server.endpoint, input_guards=[refusing("secret")])
    agent, transfer = Agent("a", server.endpoint, handoffs=[colleague]), Call("transfer", {"agent": "b"})
    server.add(transfer, transfer, "Hello", "Leak")
    assert (await harness.run(agent, "A secret")).error.kind == "blocked"
    assert (await harness.run(agent, "Hi", session="s")).output == "Hello"
    blocked = await harness.run(agent, "A secret", session="s")
    assert (blocked.error.kind, blocked.messages) == ("blocked", [])


async def test_a_tools_guard_comes_before_the_approval_and_again_after_it(harness, server):
    frozen = {"7"}
    pay = Probe("pay", approval=True, guard=lambda item: "frozen" if item in frozen else None)
    agent = Agent("a", server.endpoint, tools=[pay.tool])
    server.add(Call("pay", {"item": "7"}), Call("pay", {"item": "8"}), "Sorry")
    result = await harness.run(agent, "Pay")
    await harness.decide(result.run_id, result.pending[0].id, "approve", by="clerk")
    frozen.add("8")
    await harness.resume(agent, result.run_id)
    assert (told(server), pay.calls) == (["Error: frozen"] * 2, [])


@pytest.mark.parametrize("option", ["guard", "approval", "once"])
@pytest.mark.parametrize(("fault", "kind"), [("raises", "failed"), ("hangs", "timeout"), ("calls", "usage")])
async def test_a_check_that_goes_wrong_keeps_its_tool_from_running(harness, option, fault, kind):
    async def check(ctx: Context, item):
        if fault == "raises":
            raise OSError
        await (asyncio.Event().wait() if fault == "hangs" else Probe("judge")(ctx))

    pay = Probe("pay", timeout=0.05, **{option: check})
    result = await harness.run(pay.tool, "a")
    assert (result.error.kind, result.pending, pay.calls) == (kind, [], [])
