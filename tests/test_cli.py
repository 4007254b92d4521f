"""The verbs that run agents and read a store, each in a real process."""

import json
import os
import subprocess
import sys

import pytest

from pyharness import Agent, Harness
from pyharness.testing import Call, Fail

SHOP = """
import os
from pyharness import Agent, Endpoint, tool

@tool(approval=True)
def refund(order: str) -> str:
    return "refunded " + order

agent = Agent("shop", Endpoint(os.environ["PYHARNESS_BASE_URL"], "scripted"), tools=[refund])
"""


@pytest.fixture
def cli(tmp_path):
    def run(*args, server=None, typed=""):
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYHARNESS_")}
        if server is not None:
            env |= {"PYHARNESS_BASE_URL": server.url, "PYHARNESS_MODEL": "scripted"}
        command = [sys.executable, "-m", "pyharness", *map(str, args)]
        return subprocess.run(command, input=typed, capture_output=True, text=True, cwd=tmp_path, env=env)

    return run


def test_the_demo_says_that_it_is_scripted_and_shows_its_steps(cli):
    done = cli("demo")
    assert done.returncode == 0, done.stderr
    for expected in (
        "scripted endpoint on loopback",
        "Order 1043 is cancelled.",
        "cancel_order#0.0",
        "overhead",
    ):
        assert expected in done.stdout


def test_the_demo_uses_the_configured_server_and_fails_with_it(cli, server):
    server.add("From the server.", Fail(401))
    done = cli("demo", server=server)
    assert (done.returncode, "From the server." in done.stdout, "key" in done.stderr) == (1, True, True)


def test_chat_with_the_bare_model_keeps_the_conversation(cli, server):
    server.add("One \x1b[2J.", "Two.")
    done = cli("chat", server=server, typed="First\n\nSecond\n")
    assert (done.returncode, done.stdout) == (0, "One \\x1b[2J.\nTwo.\n")
    assert len(server.requests[1]["messages"]) == 3


@pytest.mark.parametrize(("answer", "told"), [("y", "refunded 7"), ("", "refused")])
def test_chat_with_an_agent_asks_for_approvals(cli, server, tmp_path, answer, told):
    (tmp_path / "shop.py").write_text(SHOP)
    server.add(Call("refund", {"order": "7"}), "Done.")
    done = cli("chat", "shop:agent", server=server, typed=f"Refund 7\n{answer}\n")
    assert (done.returncode, done.stdout.endswith("Done.\n")) == (0, True)
    assert told in server.requests[1]["messages"][-1]["content"]


def test_runs_and_show_read_the_store_and_keep_text_as_text(cli, server, db):
    server.add("Hi \x1b]0;owned\x07\n   9 forged", Fail(400, "no"))
    with Harness(db) as harness:
        harness.run_sync(Agent("greeter", server.endpoint), "Hello", run_id="first\x1b[1m", session="s")
        harness.run_sync(Agent("broken", server.endpoint), "Hello")
    listed, shown = cli("runs", db).stdout, cli("show", db, "first\x1b[1m").stdout
    assert [line.split()[3:5] for line in listed.splitlines()[1:]] == [
        ["broken", "failed"],
        ["greeter", "completed"],
    ]
    assert "\x1b" not in listed + shown and "\n   9 forged" not in shown and "model#0" in shown
    assert [run["name"] for run in json.loads(cli("runs", db, "--status", "failed", "--json").stdout)] == [
        "broken"
    ]
    newest = json.loads(cli("show", db, "--json").stdout)
    assert (newest["status"], newest["events"][0]["payload"]["input"]) == ("failed", "Hello")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["chat"], "PYHARNESS_BASE_URL"),
        (["chat", "nowhere:agent"], "cannot import"),
        (["chat", "shop.py"], "module:name"),
        (["show", "runs.db", "nothing"], "no run"),
        (["runs", "missing.db"], "missing.db"),
        (["nonsense"], "invalid choice"),
    ],
)
def test_wrong_use_exits_with_2_and_names_the_cause(cli, db, args, cause):
    Harness(db).close()
    done = cli(*args)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert not (db.parent / "missing.db").exists()


def test_a_module_that_raises_on_import_is_reported_with_its_cause(cli, tmp_path):
    (tmp_path / "faulty.py").write_text("raise KeyError('SHOP_URL')")
    done = cli("chat", "faulty:agent")
    assert done.returncode == 2
    assert "KeyError: 'SHOP_URL'" in done.stderr and "Traceback" not in done.stderr
