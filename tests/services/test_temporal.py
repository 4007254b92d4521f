"""Runs as activities on Temporal's own development server, with worker processes that share PostgreSQL."""

import asyncio
import signal
import subprocess

import pytest
from temporalio.client import Client, WorkflowFailureError
from temporalio.worker import Worker
from test_docs import ROOT, run_page
from workers import Workers, until

from benchmarks.cluster import free_port
from pyharness import Context, ToolError, tool
from pyharness.audit import verify
from pyharness.integrations.temporal import Activities, Decision, Job, RunWorkflow
from pyharness.journal import read_events
from tests.services.servers import CACHE, eventually, running


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    subprocess.run([ROOT / "tools/conda.sh", CACHE / "temporal", "temporalio-cli"], check=True)
    program, port, home = CACHE / "temporal/bin/temporal", free_port(), tmp_path_factory.mktemp("home")
    command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port]
    with running(command, port, home, HOME=str(home), TEMPORAL_VERSION_CHECK_DISABLED="1"):
        asking = [program, "operator", "namespace", "describe", "--address", f"127.0.0.1:{port}"]
        eventually(lambda: subprocess.run(asking, env={"HOME": home}, capture_output=True).returncode == 0)
        yield f"127.0.0.1:{port}"


@pytest.fixture
def db(database):
    return database


@pytest.fixture
async def client(address):
    return await Client.connect(address)


@pytest.fixture
def submit(client, tmp_path):
    def submit(*arguments, **options):
        job = Job(*arguments, run_id="job", heartbeat_timeout=3, **options)
        return client.start_workflow(RunWorkflow.run, job, id=tmp_path.name, task_queue=str(tmp_path))

    return submit


@pytest.fixture
def serve(client, harness, tmp_path):
    def serve(*runnables):
        activities = Activities(harness, runnables).all if runnables else []
        return Worker(client, task_queue=str(tmp_path), workflows=[RunWorkflow], activities=activities)

    return serve


async def statuses(harness):
    [data] = await harness.store.read([(await harness.store.find("job")).id])
    return [event.type for event in read_events(data) if event.kind == "run"]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda each: each.name)
async def test_a_retry_on_another_worker_resumes_the_run(address, db, harness, serve, submit, tmp_path, stop):
    async with Workers(db, tmp_path) as workers, serve():
        first, let_go = await workers.start(address), workers.hold("check-7")
        handle = await submit("desk", "7")
        await workers.reached("check-7")
        first.send_signal(stop)
        if stop == signal.SIGTERM:
            await until((tmp_path / "stopping").exists)
        let_go()
        await workers.start(address)
        assert (await handle.result()).output == ["paid", "paid"]
    assert workers.ledger() == ["7.deposit", "7.rest"]
    between = "paused" if stop == signal.SIGTERM else "retrying"
    assert await statuses(harness) == ["initializing", "running", between, "running", "completed"]
    assert await verify(db, keys=workers.keys)


async def test_a_write_cut_short_by_a_crash_is_settled_by_a_signal(address, db, serve, submit, tmp_path):
    async with Workers(db, tmp_path) as workers, serve():
        first = await workers.start(address)
        workers.hold("pay-7.deposit")
        handle = await submit("desk", "7")
        await workers.reached("pay-7.deposit")
        first.kill()
        await workers.start(address)
        [pending] = await until(lambda: handle.query(RunWorkflow.pending))
        assert (pending["kind"], pending["name"]) == ("unknown", "pay")
        await handle.signal(RunWorkflow.decide, Decision(pending["id"], "happened", "clerk", result="seen"))
        assert (await handle.result()).output == ["seen", "paid"]
    assert workers.ledger() == ["7.deposit", "7.rest"]


@tool(approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return f"refunded {order}"


async def test_an_approval_arrives_as_a_signal_and_wrong_ones_do_no_harm(serve, submit):
    async with serve(refund):
        handle = await submit("refund", "7", session="call-1")
        [pending] = await until(lambda: handle.query(RunWorkflow.pending))
        for name, decision in ("nothing-1", "approve"), (pending["id"], "approve"), (pending["id"], "reject"):
            await handle.signal(RunWorkflow.decide, Decision(name, decision, "supervisor"))
        assert (await handle.result()).output == "refunded 7"


async def test_an_approval_that_expires_ends_the_workflow(serve, submit):
    async with serve(tool(approval=True, expires=0.5)(refund.function)):
        with pytest.raises(WorkflowFailureError) as raised:
            await (await submit("refund", "7")).result()
    assert "expired" in str(raised.value.cause.cause)


async def test_terminating_the_workflow_leaves_the_run_paused(harness, serve, submit):
    began = asyncio.Event()

    @tool(effect="read")
    async def poll(order: str, ctx: Context) -> None:
        """Take steps until one is refused."""
        began.set()
        while True:
            await ctx.call(wait, order)

    @tool(effect="read")
    async def wait(order: str) -> None:
        """Wait a little."""
        await asyncio.sleep(0.5)

    async with serve(poll):
        handle = await submit("poll", "7")
        await began.wait()
        await handle.terminate()
        await until(harness.unfinished)
    assert (await statuses(harness))[-1] == "paused"


@pytest.mark.parametrize("name", ["slow", "refund"])
async def test_cancelling_the_workflow_terminates_the_run(harness, serve, submit, name):
    began = asyncio.Event()

    @tool(effect="read")
    async def slow(order: str) -> None:
        """Never answer."""
        began.set()
        await asyncio.Event().wait()

    async with serve(slow, refund):
        handle = await submit(name, "7")
        await (began.wait() if name == "slow" else until(lambda: handle.query(RunWorkflow.pending)))
        await handle.cancel()
        with pytest.raises(WorkflowFailureError):
            await handle.result()
    assert (await handle.describe()).status.name == "CANCELED"
    assert (await statuses(harness))[-1] == "terminated"


async def test_a_passing_failure_is_retried_and_heartbeats_keep_a_long_run(harness, serve, submit):
    calls = []

    @tool(effect="read", on_error="escalate")
    async def flaky(order: str) -> int:
        """Fail once, then take long."""
        calls.append(order)
        await asyncio.sleep(0 if len(calls) == 1 else 4.5)
        return 1 // (len(calls) - 1)

    async with serve(flaky):
        assert (await (await submit("flaky", "7")).result()).output == 1
    assert await statuses(harness) == [
        "initializing",
        "running",
        "failed",
        "retrying",
        "running",
        "completed",
    ]


@pytest.mark.parametrize(("name", "kind"), [("refuse", "tool"), ("missing", "usage")])
async def test_a_lasting_failure_is_not_retried(serve, submit, name, kind):
    async def refuse(order: str) -> None:
        """Refuse an order."""
        raise ToolError("no such order")

    async with serve(refuse):
        with pytest.raises(WorkflowFailureError) as raised:
            await (await submit(name, "7")).result()
    assert (raised.value.cause.cause.type, raised.value.cause.retry_state.name) == (
        kind,
        "NON_RETRYABLE_FAILURE",
    )


def test_the_examples_run(address, db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNS_URL", db)
    monkeypatch.setenv("TEMPORAL_ADDRESS", address)
    run_page(ROOT / "docs/temporal.md", monkeypatch)
