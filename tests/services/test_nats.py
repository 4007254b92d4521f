"""Publishing to a real JetStream server."""

import asyncio
import contextlib
import json

import nats
import pytest

from benchmarks.cluster import free_port
from pyharness import Harness
from pyharness.errors import UsageError
from pyharness.integrations.nats import BUCKET, publish
from tests.services.servers import from_debian, running
from tests.test_docs import ROOT, run_page
from tests.test_following import shout, stored


class Server:
    def __init__(self, folder):
        self.port, self.folder, self.stack = free_port(), folder, contextlib.ExitStack()
        self.url = f"nats://127.0.0.1:{self.port}"

    def start(self):
        command = [
            from_debian("nats-server", "nats-server"),
            "-js",
            "-sd",
            ".",
            "-a",
            "127.0.0.1",
            "-p",
            self.port,
        ]
        self.process = self.stack.enter_context(running(command, self.port, self.folder))


@pytest.fixture
def bus(tmp_path):
    server = Server(tmp_path)
    with server.stack:
        server.start()
        yield server


@pytest.fixture
async def client(bus):
    client = await nats.connect(bus.url, reconnect_time_wait=0.05, max_reconnect_attempts=-1)
    await client.jetstream().add_stream(name="runs", subjects=["pyharness.>"])
    yield client
    await client.close()


async def count(client):
    return (await client.jetstream().stream_info("runs")).state.messages


async def messages(client):
    return [await client.jetstream().get_msg("runs", seq + 1) for seq in range(await count(client))]


async def check_same(client, store):
    events = [(segment.run_id, event.seq) for segment in await stored(store) for event in segment.events]
    sent = [json.loads(message.data) for message in await messages(client)]
    assert [(event["run_id"], event["seq"]) for event in sent] == events


async def test_each_event_arrives_once_and_in_order_though_the_publisher_keeps_dying(harness, client):
    await asyncio.gather(*(harness.run(shout, "private") for _ in range(200)))
    for least in 7, 203, 511:
        task = asyncio.create_task(publish(harness.store, client))
        while await count(client) < least:
            assert not task.done()
        task.cancel()
        await asyncio.wait([task])
    await publish(harness.store, client, wait=False)
    await (await client.jetstream().key_value(BUCKET)).delete("pyharness")
    await publish(harness.store, client, wait=False)

    await check_same(client, harness.store)
    sent = await messages(client)
    assert sent[0].subject == "pyharness.run.initializing"
    assert not any(b"private" in message.data.lower() for message in sent)


async def test_it_goes_on_from_its_cursor_and_sends_nothing_old(harness, client):
    await harness.run(shout, "a")
    await publish(harness.store, client, wait=False)
    await harness.store.erase(run=(await harness.store.runs())[0].id)
    watching = await client.subscribe("pyharness.>")
    await publish(harness.store, client, wait=False)
    assert (await watching.next_msg()).subject == "pyharness.run.erased"
    assert watching.pending_msgs == 0


async def test_it_outlasts_a_restart_of_the_server(harness, bus, client):
    task = asyncio.create_task(publish(harness.store, client))
    results = [await harness.run(shout, "before")]
    while not await count(client):
        assert not task.done()
    bus.process.terminate()
    await asyncio.to_thread(bus.process.wait)
    results.append(await harness.run(shout, "during"))
    await asyncio.to_thread(bus.start)
    while not client.is_connected or await count(client) < sum(each.record.count(b"\n") for each in results):
        assert not task.done()
        await asyncio.sleep(0.05)
    task.cancel()
    await check_same(client, harness.store)


async def test_an_event_too_large_for_the_server_goes_without_its_content(harness, client):
    await harness.run(shout, "x" * client.max_payload)
    await harness.run(shout, "small")
    await publish(harness.store, client, content=True, wait=False)
    sent = [json.loads(message.data) for message in await messages(client)]
    assert (sent[0]["too_large"], sent[-1]["payload"]["output"]) == (True, "SMALL")


async def test_a_missing_stream_a_wildcard_and_another_stores_cursor_are_refused(harness, client):
    await harness.run(shout, "a")
    await publish(harness.store, client, wait=False)
    async with Harness(":memory:") as other:
        await other.run(shout, "b")
        for subject, words in ("pyharness", "another store"), ("audit", "add_stream"), ("a.*", "words"):
            with pytest.raises(UsageError, match=words):
                await publish(other.store, client, subject=subject, wait=False)


def test_the_examples_run(bus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NATS_URL", bus.url)
    run_page(ROOT / "docs/following.md", monkeypatch)
