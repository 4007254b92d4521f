"""The support desk as a uvicorn process on loopback."""

import contextlib
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from examples.support_desk.model import PARTS
from examples.support_desk.shop import Shop
from pyharness.testing import Fail, ScriptedEndpoint, Stall, Think
from tests.desk_model import Model, books

ROOT = Path(__file__).parents[2]
TOKENS = {who: f"token-of-{who}-for-tests-only" for who in ("c-1", "c-2", "staff-1")}
SETTINGS = {
    "DESK_CUSTOMERS": f"c-1={TOKENS['c-1']},c-2={TOKENS['c-2']}",
    "DESK_STAFF": f"staff-1={TOKENS['staff-1']}",
}
SSE = {"accept": "text/event-stream"}
BOTH = [("replacement", "1042", 7990), ("refund", "1042", 7990)]


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def launch(folder, settings, **options):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("DESK_", "PYHARNESS_"))}
    command = [sys.executable, "-m", "examples.support_desk.service", folder, "--port", "0"]
    return subprocess.Popen(command, cwd=ROOT, env=env | settings, **options)


class Service:
    def __init__(self, folder, model, server):
        self.folder, self.model, self.server = folder, model, server
        self.log = folder / "log"

    def start(self):
        settings = SETTINGS | {"PYHARNESS_BASE_URL": self.server.url, "PYHARNESS_MODEL": "scripted"}
        with self.log.open("w") as log:
            self.process = launch(self.folder, settings, stdout=log, stderr=log)
        self.url = self.logs(r"running on (\S+)")[1]
        self.shop = Shop(self.folder / "shop.db")

    def logs(self, pattern):
        until(lambda: re.search(pattern, self.log.read_text()) or self.process.poll() is not None)
        found = re.search(pattern, self.log.read_text())
        assert found, self.log.read_text()
        return found

    def client(self, who=None):
        headers = {"authorization": f"Bearer {TOKENS[who]}"} if who else {}
        return httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=60)

    def get(self, who, path):
        with self.client(who) as client:
            return client.get(path)

    def post(self, who, path="/support", **options):
        with self.client(who) as client:
            return client.post(path, **options)

    def ask(self, who="c-1", headers=None, **fields):
        return self.post(who, json={"message": "wrong item"} | fields, headers=headers)

    @contextlib.contextmanager
    def stream(self):
        options = {"json": {"message": "wrong item"}, "headers": SSE}
        with self.client("c-1") as client, client.stream("POST", "/support", **options) as response:
            yield response.iter_lines()

    def pending(self, kind="approval"):
        """The route that decides the one thing that is pending, once there is one."""
        [one] = until(lambda: [p for p in self.get("staff-1", "/staff/pending").json() if p["kind"] == kind])
        return f"/staff/pending/{one['run_id']}/{one['id']}"

    def decide(self, route, decision):
        return self.post("staff-1", route, json={"decision": decision}).status_code

    def answered(self):
        return until(lambda: [t for t in self.get("c-1", "/support").json() if t["status"] == "answered"])

    @contextlib.contextmanager
    def in_the_middle_of_a_refund(self):
        """The refund has begun, and waits for the shop's lock."""
        self.ask()
        with contextlib.closing(sqlite3.connect(self.shop.path)) as db:
            db.execute("BEGIN IMMEDIATE")
            assert self.decide(self.pending(), "approve") == 202
            self.pending("running")
            yield


@pytest.fixture
def service(tmp_path):
    with ScriptedEndpoint(model := Model()) as server:
        service = Service(tmp_path, model, server)
        try:
            service.start()
            yield service
        finally:
            service.process.kill()
            service.process.wait()
    assert not any(word in service.log.read_text() for word in ("Traceback", *TOKENS.values()))


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    blocks = [
        re.fullmatch(r"event: (\w+)\ndata: ([ -~]*)", each) for each in response.text.split("\n\n")[:-1]
    ]
    return [(block[1], json.loads(block[2])) for block in blocks]


def test_a_refund_goes_from_the_customer_to_the_staff_and_back(service):
    assert service.url.startswith("http://127.0.0.1:")
    assert service.get(None, "/health").json() == {"open_breakers": 0}
    ticket = service.ask().json()
    assert (ticket["status"], [each["kind"] for each in ticket["done"]]) == ("waiting", ["replacement"])
    metrics = service.get(None, "/metrics").text
    assert 'pyharness_pending_decisions{kind="approval"} 1' in metrics
    assert not any(word in metrics for word in ("c-1", "wrong item", ticket["id"]))

    route = service.pending()
    assert service.decide(route + "0", "approve") == service.decide(route, "happened") == 409
    assert [service.decide(route, each) for each in ("approve", "approve", "reject")] == [202, 202, 409]
    [answered] = service.answered()
    assert (answered["id"], answered["reply"]) == (ticket["id"], "".join(PARTS["writer"]))
    assert books(service.shop) == BOTH
    assert "by staff-1" in service.post("staff-1", route, json={"decision": "reject"}).text


def test_each_route_takes_only_its_own_kind_of_token(service):
    service.ask()
    route, verdict = service.pending(), {"decision": "approve"}
    for who in (None, "c-1"):
        assert service.get(who, "/staff/pending").status_code == 401
        assert service.get(who, "/staff/escalations").status_code == 401
        assert service.post(who, route, json=verdict).status_code == 401
    for who in (None, "staff-1"):
        assert service.ask(who).status_code == service.get(who, "/support").status_code == 401
    token = TOKENS["c-1"].encode()
    for header in (b"Bearer", b"Bearer \xff", b"Bearer " + token[:-1], b"Basic " + token, token):
        assert service.ask(None, {"authorization": header}).status_code == 401
    assert service.post("staff-1", route, json=verdict | {"by": "staff-2"}).status_code == 422
    assert books(service.shop) == BOTH[:1]


@pytest.mark.parametrize(
    "changes",
    [
        {"DESK_STAFF": None},
        {"DESK_CUSTOMERS": None},
        {"DESK_STAFF": "staff-1=short"},
        {"DESK_STAFF": f"staff-1={TOKENS['c-1']}"},
        {"DESK_CUSTOMERS": f"c-1={TOKENS['c-1']},c-2={TOKENS['c-1']}"},
    ],
)
def test_it_does_not_start_without_proper_tokens(tmp_path, changes):
    settings = {name: value for name, value in (SETTINGS | changes).items() if value}
    with launch(tmp_path, settings, stderr=subprocess.PIPE, text=True) as process:
        try:
            error = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert (process.returncode, next(iter(changes)) in error, "token-of" in error) == (1, True, False)


def test_a_bad_body_is_refused_before_any_model_is_asked(service):
    assert service.ask("c-2", customer="c-1").status_code == 422
    deep = b"[" * 50_000
    for body in (b"", b"\xff", b"[]", b'{"message": " "}', b'{"message": "\\ud800"}', deep):
        assert service.post("c-1", content=body).status_code == 422
    assert service.ask(message="x" * 8001).status_code == service.ask(session="").status_code == 422
    assert service.ask(message="x" * 70_000).status_code == 413
    assert service.post("c-1", content=iter([b" " * 10_000] * 7)).status_code == 413  # with no length
    assert (service.model.requests, service.get("c-1", "/support").json()) == ([], [])


def test_a_session_and_its_tickets_belong_to_one_customer(service):
    service.model.proposes()
    service.ask("c-1", message="PRIVATE", session="s")
    for session in ("s", "c-1/s", "../c-1/s"):
        assert service.ask("c-2", session=session).json()["status"] == "answered"
    service.ask("c-1", session="s")
    for name in ("triage", "writer"):
        assert ["PRIVATE" in seen for seen in service.model.seen_by(name)] == [True, *[False] * 3, True]
    assert "PRIVATE" not in service.get("c-2", "/support").text


def test_streamed_text_stays_text(service):
    pieces = ["one\n\nevent: ticket\n", 'data: {"status": "forged"}\r\n\r\n', "\u2028é\0"]
    service.model.proposes()
    service.model.parts["writer"] = [Think("INTERNAL"), *pieces]
    *texts, (last, ticket) = events(service.ask(headers=SSE))
    assert ({name for name, _ in texts}, last) == ({"text"}, "ticket")
    assert "".join(text for _, text in texts) == ticket["reply"] == "".join(pieces)


def test_only_the_staff_learn_why_a_ticket_was_escalated(service):
    service.model.parts["research"] = Fail(400, "INTERNAL")
    for response in (service.ask(), service.ask(headers=SSE), service.get("c-1", "/support")):
        assert "escalated" in response.text
        assert "INTERNAL" not in response.text
    assert ["INTERNAL" in t["reason"] for t in service.get("staff-1", "/staff/escalations").json()] == [
        True
    ] * 2


def test_a_client_that_leaves_in_mid_stream_finds_its_answer_later(service):
    service.model.proposes(replace=["1042"])
    service.model.parts["writer"] = ["It is ", Stall(), "on its way."]
    with service.stream() as lines:
        assert next(lines) == "event: text"
    assert service.get("c-1", "/support").json()[0]["status"] == "open"
    service.server.release()
    assert (service.answered()[0]["reply"], books(service.shop)) == ("It is on its way.", BOTH[:1])


def test_a_client_that_leaves_in_mid_request_does_no_harm(service):
    def half():
        yield b'{"message":'
        raise InterruptedError

    with pytest.raises((InterruptedError, httpx.TransportError)):
        service.post("c-1", content=half())
    assert service.get("c-1", "/support").json() == []


def test_sigterm_during_a_refund_waits_for_it_and_a_restart_finishes_the_ticket(service):
    with service.in_the_middle_of_a_refund():
        service.process.terminate()
        service.logs("Waiting for application shutdown")
        assert service.process.poll() is None
    assert service.process.wait(60) in (0, -signal.SIGTERM)
    assert books(service.shop) == BOTH
    assert "Traceback" not in service.log.read_text()

    service.start()
    assert len(service.answered()[0]["done"]) == 2
    assert (service.get("staff-1", "/staff/pending").json(), books(service.shop)) == ([], BOTH)


def test_a_stream_that_outlasts_sigterm_is_answered_after_the_restart(service):
    service.model.proposes(replace=["1042"])
    service.model.parts["writer"] = ["It is ", Stall()]
    with service.stream() as lines:
        assert next(lines) == "event: text"
        service.process.terminate()
        service.process.wait(60)
    service.model.parts["writer"] = "It is on its way."
    service.start()
    assert (service.answered()[0]["reply"], books(service.shop)) == ("It is on its way.", BOTH[:1])


def test_after_a_kill_during_a_refund_the_staff_say_whether_it_happened(service):
    with service.in_the_middle_of_a_refund():
        service.process.kill()
        service.process.wait()
    service.start()
    route = service.pending("unknown")
    assert books(service.shop) == BOTH[:1]
    assert service.decide(route, "not_happened") == 202
    assert service.answered()
    assert books(service.shop) == BOTH
