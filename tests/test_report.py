"""The HTML report, as text. tests/services/test_report_in_chromium.py looks at it in a browser."""

import asyncio
import re
import stat
from html.parser import HTMLParser

import pytest

from pyharness import Agent, Harness, Price, audit, tool
from pyharness.cli import main
from pyharness.errors import UsageError
from pyharness.journal import open_store
from pyharness.testing import Call, Fail, ScriptedEndpoint, Stall
from tests import records

HOSTILE = '</title></style><script>document.title="x"</script><img src=x.png>"\'&lt;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.parts = set(), []
        self.html = path.read_text()
        self.feed(self.html)
        self.text = " ".join(self.parts)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.parts += [] if self.lasttag == "style" else [data]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "report.html"


@tool(approval=True)
async def refund(order: str) -> str:
    return f"refunded {order}"


async def refunded(harness, server, text="order 7", **options):
    server.add([Call("refund", {"order": text})], f"Done with {text}")
    agent = Agent("shop", server.endpoint, tools=[refund])
    result = await harness.run(agent, text, **options)
    await harness.decide(result.run_id, result.pending[0].id, "approve", by=f"by {text}", reason=text)
    return await harness.resume(agent, result.run_id)


async def test_a_runs_page_has_its_steps_messages_spending_decisions_and_verdict(db, out, tmp_path):
    public = audit.keygen(tmp_path / "key.pem")
    with ScriptedEndpoint(price=Price(1000, 2000)) as server:
        async with Harness(db, key=tmp_path / "key.pem") as harness:
            result = await refunded(harness, server)
    assert await audit.write_report(db, out, run_id=result.run_id, keys=[public])
    text, usage = Page(out).text, result.usage
    for part in ("Verified", "refund#0.0 write", "Done with order 7", "approve by order 7", "Bottlenecks"):
        assert part in text
    assert f"shop {usage.input_tokens} 0 {usage.output_tokens} {usage.cost.normalize():f}" in text
    assert stat.S_IMODE(out.stat().st_mode) == 0o600

    await audit.write_report(db, out, run_id=result.run_id)
    assert "Verified" not in Page(out).text and "only consistency was checked" in Page(out).text
    stranger = audit.keygen(tmp_path / "other.pem")
    assert not await audit.write_report(db, out, run_id=result.run_id, keys=[stranger])
    assert "does not verify" in Page(out).text


@pytest.mark.parametrize("whole", [False, True])
async def test_recorded_text_stays_text(harness, server, out, whole):
    result = await refunded(harness, server, HOSTILE + "\u202e\x1b", run_id=HOSTILE, session=HOSTILE)
    await audit.write_report(harness.store, out, run_id=None if whole else result.run_id)
    page = Page(out)
    assert not page.tags & {"script", "img"}
    assert f"Done with {HOSTILE}\\u202e\\x1b" in page.text


async def test_failed_waiting_and_erased_runs_say_so(harness, server, out):
    agent = Agent("shop", server.endpoint, tools=[refund])
    server.add(Fail(400, "no such thing"), Call("refund", {"order": "7"}), "forgotten words")
    await harness.run(agent, "a")
    waiting = await harness.run(agent, "b")
    await harness.run(agent, "c", session="gone")
    await harness.store.erase(session="gone")
    assert await audit.write_report(harness.store, out)
    text = Page(out).text
    assert "no such thing" in text and f"Pending as {waiting.pending[0].id}" in text
    assert "has been erased" in text and "forgotten" not in text


@pytest.mark.parametrize("forged", [b'"input":"jello"', b'"input":}hello"'])
async def test_a_changed_record_still_gets_a_page_and_a_failing_exit_status(db, out, forged):
    store = open_store(db)
    run = await records.completed(store)
    await store.close()
    [(data,)] = records.sql(db, "SELECT data FROM segments")
    records.sql(db, "UPDATE segments SET data = ?", data.replace(b'"input":"hello"', forged))
    for which in ([], [run]):
        assert await asyncio.to_thread(main, ["report", str(db), *which, "-o", str(out)]) == 1
        assert f"does not verify run {run}, event 0" in Page(out).text


async def test_a_large_store_and_a_long_run_give_bounded_pages_that_say_what_they_leave_out(out):
    store = open_store(":memory:")
    for _ in range(250):
        await records.completed(store, text="x" * 5000)
    journal = records.started(store, "long")
    for index in range(110_000):
        journal.append("finished", "node", f"ping#{index}", b"{}", 0.001)
    await store.flush(journal, release=True)

    await audit.write_report(store, out)
    page = Page(out)
    assert len(page.html) < 300_000
    for part in ("251 runs", "newest 200", "1 of the runs listed are too long", "3,500 more characters"):
        assert part in page.text
    await audit.write_report(store, out, run_id="long")
    page = Page(out)
    assert len(page.html) < 300_000
    for part in ("crashed", "ping#0 ", "109,700 steps are left out", "ping#109999", "ping 110,000"):
        assert part in page.text
    await store.close()


async def test_following_rewrites_the_page_until_the_run_ends(harness, server, db, out):
    server.add([Stall(), "at last"])
    run = harness.start(Agent("shop", server.endpoint), "hi")
    await server.wait_for_requests(1)
    while await harness.store.find(run.run_id) is None:
        await asyncio.sleep(0.01)
    following = asyncio.create_task(audit.write_report(db, out, run_id=run.run_id, follow=True))
    while not (out.exists() or following.done()):
        await asyncio.sleep(0.01)
    assert 'http-equiv="refresh"' in out.read_text() and "running" in Page(out).text
    server.release()
    assert await following
    assert 'http-equiv="refresh"' not in out.read_text() and "at last" in Page(out).text


async def test_an_archive_can_be_reported_on(harness, server, out, tmp_path):
    await refunded(harness, server)
    await audit.export_archive(harness.store, tmp_path / "runs.jsonl")
    assert await audit.write_report(tmp_path / "runs.jsonl", out)
    assert "Done with order 7" in Page(out).text


async def test_nothing_but_an_earlier_report_is_replaced(harness, db, out):
    out.write_text("<p>mine")
    for path in (db, out):
        with pytest.raises(UsageError, match=re.escape(f"{path} exists already")):
            await audit.write_report(harness.store, path)
    assert out.read_text() == "<p>mine"
