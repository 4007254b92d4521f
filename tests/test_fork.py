"""A new run from a step of a recorded one."""

import json

import pytest

from pyharness import Agent, Context, Harness, audit, tool
from pyharness.errors import BrokenRecord, UsageError
from pyharness.journal import read_events
from pyharness.testing import Call, ScriptedEndpoint, assert_replays
from tests import records
from tests.test_replay import done, lookup, nothing_done, recorded, refund, shop

__all__ = ["nothing_done", "recorded"]


@pytest.mark.usefixtures("recorded")
async def test_a_fork_sends_the_parents_conversation_to_a_new_prompt_and_model(harness, server):
    parent = await harness.store.find("r")
    server.add("Later")
    await harness.run(shop(server), "A later turn", session="s")
    with ScriptedEndpoint(["Refunded."]) as other:
        changed = shop(other, "Be brief.", version="2")
        fork = await harness.fork(changed, "r", "model#2")
    [request] = other.requests
    assert request["messages"] == [
        {"role": "system", "content": "Be brief."},
        *server.requests[3]["messages"][1:],
    ]
    assert (fork.output, done, fork.usage.output_tokens) == ("Refunded.", [], 1)

    events = read_events(fork.record)
    cited = json.loads(events[0].payload)["fork"]
    assert (cited["run"], cited["step"]) == (parent.id, "model#2")
    assert not any(event.type == "decided" or b'"effect":"write"' in event.payload for event in events)
    assert (await harness.store.find("r")).events == parent.events
    assert await audit.verify(harness.store)
    assert_replays(changed, harness.store, fork.run_id)
    assert (await audit.run_at(harness.store, fork.run_id, -1)).history == request["messages"][1:3]

    server.add("Fine")
    await harness.run(shop(server), "And then", session="s")
    assert "Refunded." not in json.dumps(server.requests[-1])


@pytest.mark.usefixtures("recorded")
@pytest.mark.parametrize("effect", ["write", "idempotent"])
async def test_a_fork_performs_no_write_even_when_another_harness_resumes_it(harness, server, db, effect):
    @tool(effect="read", approval=True)
    async def check() -> str:
        return "ok"

    agent = shop(server, tools=[lookup, check, tool(refund, approval=False, effect=effect)])
    server.add(Call("check"), Call("refund", {"order": "8"}), "I could not")
    fork = await harness.fork(agent, "r", "refund#1.0")
    assert "this is a fork" in server.requests[-1]["messages"][-1]["content"]
    async with Harness(db) as other:
        await other.decide(fork.run_id, fork.pending[0].id, "approve", by="tester")
        assert (await other.resume(agent, fork.run_id)).output == "I could not"
    assert done == []


@pytest.mark.usefixtures("recorded")
async def test_a_fork_that_may_write_asks_for_its_own_approval(harness, server):
    fork = await harness.fork(shop(server), "r", "refund#1.0", writes=True)
    assert (fork.status, done) == ("waiting_input", [])
    await harness.decide(fork.run_id, fork.pending[0].id, "approve", by="tester")
    server.add("Again")
    assert (await harness.resume(shop(server), fork.run_id)).output == "Again"
    assert done == ["refund"]


@pytest.mark.parametrize(("decision", "expected"), [("approve", ["refund"]), ("reject", [])])
async def test_a_fork_inside_an_approved_composite_asks_again(harness, decision, expected):
    pay = tool(refund, approval=False)

    @tool(approval=True)
    async def job(ctx: Context, order: str) -> str:
        return await ctx.call(lookup, order) + await ctx.call(pay, order)

    parent = await harness.run(job, "7")
    await harness.decide(parent.run_id, parent.pending[0].id, "approve", by="supervisor")
    await harness.resume(job, parent.run_id)
    done.clear()
    fork = await harness.fork(job, parent.run_id, "job#0/refund#0", writes=True)
    assert (fork.status, done) == ("waiting_input", [])
    await harness.decide(fork.run_id, fork.pending[0].id, decision, by="tester")
    await harness.resume(job, fork.run_id)
    assert done == expected


async def test_a_fork_from_any_step_gives_the_same_end_and_repeats_only_what_follows(harness):
    def reply(request):
        last, helping = request["messages"][-1], len(request["tools"]) == 1
        if last["role"] == "tool":
            return f"So {last['content']}"
        return (
            Call("lookup", {"order": "7"}) if helping else [Call("nonesuch"), Call("helper", {"input": "7"})]
        )

    with ScriptedEndpoint(reply) as server:
        agent = shop(server, tools=[lookup, Agent("helper", server.endpoint, tools=[lookup])])
        parent = await harness.run(agent, "Go")
        assert len(parent.steps) == 8
        for at, step in enumerate(parent.steps):
            server.requests.clear()
            fork = await harness.fork(agent, parent.run_id, step.path)
            assert fork.output == parent.output == "So So shipped"
            assert [each.path for each in fork.steps] == [each.path for each in parent.steps]
            assert len(server.requests) == sum(each.kind == "model" for each in parent.steps[at:])


@pytest.mark.parametrize("session", [None, "s"])
async def test_erasing_the_parent_erases_its_forks_and_theirs(db, server, session, tmp_path):
    public = audit.keygen(key := tmp_path / "key.pem")
    server.add("One", "Two", "Three")
    async with Harness(db, key=key) as harness:
        parent = await harness.run(shop(server), "my secret", session=session)
        fork = await harness.fork(shop(server), parent.run_id, "model#0")
        await harness.fork(shop(server), fork.run_id, "model#0")
        assert await harness.store.erase(**{"session": session} if session else {"run": parent.run_id}) == 3
        with pytest.raises(UsageError, match="erased"):
            await harness.fork(shop(server), parent.run_id, "model#0")
    assert await audit.verify(db, keys=[public])
    assert not any(b"my secret" in file.read_bytes() for file in tmp_path.glob("runs.db*") if file.is_file())


@pytest.mark.sqlite
async def test_a_wrong_step_runnable_or_record_is_refused_and_leaves_no_run(db, server):
    server.add("Hello")
    async with Harness(db) as harness:
        await harness.run(shop(server), "Hi", run_id="r")
        with pytest.raises(UsageError, match="no step 'model'"):
            await harness.fork(shop(server), "r", "model")
        with pytest.raises(UsageError, match="not of the agent 'other'"):
            await harness.fork(Agent("other", server.endpoint), "r", "model#0")
    records.sql(
        db, "UPDATE segments SET data = CAST(replace(CAST(data AS TEXT), '\"Hi\"', '\"Ho\"') AS BLOB)"
    )
    async with Harness(db) as harness:
        with pytest.raises(BrokenRecord):
            await harness.fork(shop(server), "r", "model#0")
        assert len(await harness.store.runs()) == 1
