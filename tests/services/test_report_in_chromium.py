"""The report in a real browser, driven over Chromium's DevTools pipe."""

import asyncio
import itertools
import json
import subprocess

import pytest

from pyharness import Agent, audit
from pyharness.testing import Stall
from tests.test_report import HOSTILE, refunded

QUIET = (
    "--headless",
    "--no-sandbox",  # which cannot start as root
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


class Browser:
    def __init__(self, process):
        self._process, self._ids, self._unread, self._session = process, itertools.count(1), b"", {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Network", "Log", "Page"):
            self.call(f"{domain}.enable")

    def _next(self):
        while b"\0" not in self._unread:
            self._unread += (data := self._process.stdout.read1())
            assert data, "Chromium has exited"
        message, self._unread = self._unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._next()).get("id") != request["id"]:
            pass
        return message["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def wait_for_loads(self, count):
        while len(self.seen("Page.loadEventFired")) < count:
            self._next()

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        self.wait_for_loads(1)

    def value(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"]["value"]


@pytest.fixture
def browser(tmp_path):
    options = [*QUIET, f"--user-data-dir={tmp_path / 'profile'}", "--remote-debugging-pipe"]
    command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 >&2', "sh", *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


@pytest.mark.parametrize("whole", [False, True])
async def test_the_page_is_styled_asks_for_nothing_and_shows_markup_as_text(
    harness, server, browser, tmp_path, whole
):
    result = await refunded(harness, server, HOSTILE, run_id=HOSTILE)
    await audit.write_report(
        harness.store, page := tmp_path / "r.html", run_id=None if whole else result.run_id
    )
    browser.open(page)
    assert f"Done with {HOSTILE}" in browser.value("document.body.innerText")
    assert browser.value("document.querySelectorAll('script, img').length") == 0
    assert browser.value("getComputedStyle(document.querySelector('summary')).display") == "grid"
    assert browser.value("document.querySelector('rect.model').getBoundingClientRect().width") > 0
    assert [each["request"]["url"] for each in browser.seen("Network.requestWillBeSent")] == [page.as_uri()]
    assert browser.seen("Log.entryAdded") == []

    assert '"refunded ' not in browser.value("document.body.innerText")
    assert '"refunded ' in browser.value(
        "document.querySelectorAll('summary')[1].click(), document.body.innerText"
    )
    browser.call(
        "Emulation.setDeviceMetricsOverride", width=480, height=800, deviceScaleFactor=1, mobile=False
    )
    assert browser.value("document.documentElement.scrollWidth") <= 480


async def test_the_policy_would_stop_a_script_that_got_into_the_page(harness, browser, tmp_path):
    await audit.write_report(harness.store, page := tmp_path / "r.html")
    page.write_text(page.read_text().replace("<body>", "<body><script>document.title = 'ran'</script>"))
    browser.open(page)
    assert browser.value("document.title") == "Runs"
    assert "Content Security Policy" in browser.seen("Log.entryAdded")[0]["entry"]["text"]


async def test_an_open_page_follows_a_live_run(harness, server, browser, tmp_path):
    server.add([Stall(), "at last"])
    run, page = harness.start(Agent("shop", server.endpoint), "hi"), tmp_path / "r.html"
    while await harness.store.find(run.run_id) is None:
        await asyncio.sleep(0.01)
    following = asyncio.create_task(audit.write_report(harness.store, page, run_id=run.run_id, follow=True))
    while not (page.exists() or following.done()):
        await asyncio.sleep(0.01)
    browser.open(page)
    assert browser.value("document.title") == "shop: running"
    server.release()
    await following
    for loads in itertools.count(2):
        browser.wait_for_loads(loads)
        if browser.value("document.title") == "shop: completed":
            break
    assert "at last" in browser.value("document.body.innerText")
