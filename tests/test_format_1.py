"""Every release must open, verify and read the signed store of format 1 in format_1/. Never make it again.

It holds the runs of `converse`, as the first release recorded them. Its private key was thrown away.
"""

import shutil
from pathlib import Path

from pyharness import Agent, Harness, tool
from pyharness.audit import export_archive, keygen, verify
from pyharness.journal import open_store
from pyharness.testing import Call, ScriptedEndpoint

KEPT = Path(__file__).parent / "format_1"
refunded = []


@tool(effect="read")
def lookup_order(order_id: str) -> str:
    """Fetch an order's status."""
    return "delivered, damaged"


@tool(approval=True, once="order_id", expires=100 * 365 * 86400)
def refund(order_id: str) -> str:
    """Refund an order."""
    refunded.append(order_id)
    return "refunded"


def support(server):
    return Agent("support", server.endpoint, instructions="Help.", tools=[lookup_order, refund])


async def approve(harness, run_id):
    (pending,) = await harness.pending(run_id)
    await harness.decide(run_id, pending.id, "approve", by="supervisor")


async def converse(harness):
    script = [Call("lookup_order", {"order_id": "1042"}), "It arrived damaged. Désolé!"]
    script += [Call("refund", {"order_id": "1042"}), "Refunded.", Call("refund", {"order_id": "7"}), "Noted."]
    async with ScriptedEndpoint(script) as server:
        agent = support(server)
        await harness.run(agent, "Where is order 1042?", session="call-1", run_id="question")
        await harness.heard("question", "It arrived damaged.")
        await harness.run(agent, "Refund it.", session="call-1", run_id="refund")
        await approve(harness, "refund")
        await harness.resume(agent, "refund")
        await harness.run(agent, "Refund order 7.", run_id="waiting")
        forgotten = await harness.run(agent, "Forget me.", session="call-2")
    await harness.store.erase(session=(await harness.store.find(forgotten.run_id)).session)


async def test_what_a_harness_records_today_verifies(tmp_path):
    public = keygen(tmp_path / "key")
    async with Harness(":memory:", key=tmp_path / "key", app="desk") as harness:
        await converse(harness)
        found = await verify(harness.store, keys=[public])
    assert (found.faults, found.runs, found.erased) == ((), 4, 1)


async def test_the_kept_store_verifies_and_exports_the_same_bytes(tmp_path):
    store = open_store(shutil.copy(KEPT / "runs.db", tmp_path), create=False)
    for source in store, KEPT / "runs.jsonl":
        found = await verify(source, keys=[KEPT / "audit.pem.pub"], anchors=[KEPT / "runs.anchor"])
        assert (found.faults, found.runs, found.erased) == ((), 4, 1)
    await export_archive(store, tmp_path / "runs.jsonl")
    await store.close()
    assert (tmp_path / "runs.jsonl").read_bytes() == (KEPT / "runs.jsonl").read_bytes()


async def test_the_kept_runs_and_session_go_on(tmp_path):
    path, public = shutil.copy(KEPT / "runs.db", tmp_path), keygen(tmp_path / "key")
    refunded.clear()
    script = ["Done.", Call("refund", {"order_id": "1042"}), "That was refunded already."]
    async with ScriptedEndpoint(script) as server, Harness(path, key=tmp_path / "key") as harness:
        await approve(harness, "waiting")
        assert (await harness.resume(support(server), "waiting")).output == "Done."
        again = await harness.run(support(server), "Refund it again.", session="call-1")
        await approve(harness, again.run_id)
        await harness.resume(support(server), again.run_id)
    said = [message["content"] for message in server.requests[1]["messages"]]
    assert {"Where is order 1042?", "refunded", "Refunded."} <= set(said)
    assert refunded == ["7"]
    assert await verify(path, keys=[KEPT / "audit.pem.pub", public], anchors=[KEPT / "runs.anchor"])
