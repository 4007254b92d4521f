"""The tools of a real MCP server, on stdio and on HTTP."""

import logging
import sys
from functools import partial
from pathlib import Path

import pytest

from benchmarks.cluster import free_port
from pyharness import Agent, HarnessError, tool
from pyharness.errors import UsageError
from pyharness.integrations.mcp import mcp_tools
from pyharness.testing import Call
from tests.collector import Collector
from tests.services.servers import running
from tests.test_docs import ROOT, run_page

COMMAND = [sys.executable, Path(__file__).with_name("mcp_server.py")]


@pytest.fixture(params=["stdio", "http"])
def shop(request, tmp_path):
    if request.param == "stdio":
        yield partial(mcp_tools, COMMAND, env={"SHOP": str(tmp_path)})
        return
    port = free_port()
    with running([*COMMAND, port], port, tmp_path, SHOP=str(tmp_path)):
        yield partial(mcp_tools, f"http://127.0.0.1:{port}/mcp")


def told(result):
    return [message["content"] for message in result.messages if message["role"] == "tool"]


async def test_tools_are_writes_unless_the_user_says_otherwise(server, harness, shop, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_KEY", "not for the server")
    async with shop() as tools:
        chosen = [
            tool(tools["lookup"], effect="read"),
            tool(tools["refund"], approval=True),
            tools["shop/label"],
        ]
        agent = Agent("desk", server.endpoint, tools=chosen)
        calls = [Call("lookup", {"order": 1, "ctx": "!"}), Call("lookup", {"order": 0}), Call("shop_label")]
        server.add(calls, Call("refund", {"order": 1}), "Done.")
        result = await harness.run(agent, "Refund it")
        assert not (tmp_path / "refunds.txt").exists()
        await harness.decide(result.run_id, result.pending[0].id, "approve", by="supervisor")
        result = await harness.resume(agent, result.run_id)

        server.add(Call("lookup", {"order": 1}), "Shipped.")
        hinted = await harness.run(Agent("desk", server.endpoint, tools=tools.values()), "Where is it?")

    shipped, missing, label, refunded = told(result)
    assert (shipped, refunded, result.pending) == ("shipped!", "refunded", [])
    assert "there is no order 0" in missing
    assert label == "key: None\n[image left out: only text can be shown]"
    assert (tmp_path / "refunds.txt").read_text() == "1\n"
    offered = server.requests[0]["tools"][0]["function"]
    assert (offered["description"], offered["parameters"]["required"]) == (
        "Fetch an order's status.",
        ["order"],
    )
    assert b'{"effect":"write","input":{"order":1' in hinted.record.replace(b'"ctx":"",', b"")


@pytest.mark.parametrize("then", ["raise", "die"])
async def test_a_write_that_breaks_after_its_effect_is_not_repeated(server, harness, shop, tmp_path, then):
    server.add(*[Call("refund", {"order": 1, "then": then})] * 2, "I am not sure.")
    async with shop() as tools:
        result = await harness.run(Agent("desk", server.endpoint, tools=[tools["refund"]]), "Refund it")
    assert [pending.kind for pending in result.pending] == ["unknown"]
    assert (tmp_path / "refunds.txt").read_text() == "1\n"


async def test_errors_can_be_trusted_and_a_closed_server_runs_nothing(server, harness):
    server.add(*[Call("lookup", {"order": 0}), "No."] * 2)
    with pytest.raises(KeyError, match="mine"):
        async with mcp_tools(COMMAND, trust_errors=True) as tools:
            agent = Agent("desk", server.endpoint, tools=[tools["lookup"]])
            refused = await harness.run(agent, "Where is it?")
            raise KeyError("mine")
    late = await harness.run(agent, "Where is it?")
    assert refused.pending == late.pending == []
    assert "no order 0" in told(refused)[0] and "inside its `async with" in told(late)[0]


async def test_only_the_url_is_contacted_and_its_keys_are_not_shown(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    with Collector() as site, Collector() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        for name in "NO_PROXY", "no_proxy":
            monkeypatch.delenv(name, raising=False)
        site.answers.extend([(307, {"location": "/elsewhere"}, b"")] * 9)
        with pytest.raises(HarnessError, match="cannot get the tools") as raised:
            async with mcp_tools(f"{site.url}/mcp/?key=SECRET", headers={"authorization": "Bearer SECRET"}):
                pass
    assert {(path, sent["authorization"]) for path, sent, _ in site.requests} == {
        ("/mcp/?key=SECRET", "Bearer SECRET")
    }
    assert proxy.requests == [] and "SECRET" not in f"{raised.value} {caplog.text}"


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ("python server.py", UsageError, "command as a list"),
        ([], UsageError, "list of a program"),
        (["./no-such-server"], HarnessError, "No such file"),
        ([sys.executable, "-c", "pass"], HarnessError, "cannot get the tools"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], HarnessError, "no answer in 1 s"),
    ],
)
async def test_a_server_that_cannot_be_had_is_named(given, error, words):
    with pytest.raises(error, match=words):
        async with mcp_tools(given, timeout=1):
            pass


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs/mcp.md", monkeypatch)
