"""`pending`, `approve`, `reject`, `settle` and `resume`, each in a real process."""

import getpass
import json
import runpy
import subprocess
import sys

import pytest

from pyharness import Harness
from pyharness.audit import keygen, verify

APP = """
from pyharness import Context, tool

@tool(approval=True)
def refund(order: str) -> str:
    with open("ledger", "a") as ledger:
        ledger.write(order[0])
    if order == "8":
        raise OSError
    return "refunded"

async def flow(ctx: Context, orders: list[str]) -> list[str]:
    return [f"{await ctx.call(refund, order)} {ctx.deps}" for order in orders]

BANK = "by bank"
"""


@pytest.fixture
def flow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app.py").write_text(APP)
    return runpy.run_path("app.py")["flow"]


def cli(verb, *arguments, code=0):
    command = [sys.executable, "-m", "pyharness", verb, "runs.db", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


async def test_a_signed_run_is_approved_settled_and_resumed_by_other_processes(flow, tmp_path):
    public, key = keygen("key.pem"), ("--key", "key.pem")
    async with Harness("runs.db", key="key.pem") as harness:
        await harness.run(flow, ["7\x1b[2J\n", "8"], run_id="r")

        async def pending_id():
            return (await harness.pending())[0].id

        [listed] = json.loads(cli("pending", "--json"))
        assert (listed["kind"], listed["arguments"]) == ("approval", "7\x1b[2J\n")
        assert (
            (shown := cli("pending", "r")).count("\n") == 1 and "\x1b" not in shown and listed["id"] in shown
        )
        assert "give a key" in cli("approve", "r", listed["id"], code=2)
        assert getpass.getuser() in cli("approve", "r", listed["id"], *key)
        assert "decided already" in cli("reject", "r", listed["id"], *key, code=1)
        assert "waiting_input" in cli("resume", "r", "app:flow", *key, code=1)
        cli("approve", "r", await pending_id(), "--by", "ops", *key)
        assert "unknown" in cli("resume", "r", "app:flow", *key, code=1)
        cli("settle", "r", await pending_id(), "happened", "--result", '"settled"', *key)
        output = cli("resume", "r", "app:flow", "--deps", "app:BANK", *key)
    assert (json.loads(output), (tmp_path / "ledger").read_text()) == (
        ["refunded by bank", "settled by bank"],
        "78",
    )
    assert await verify("runs.db", keys=[public])


async def test_a_rejection_and_wrong_use(flow):
    assert "no such file" in cli("pending", code=2)
    async with Harness("runs.db") as harness:
        [pending] = (await harness.run(flow, ["7"], run_id="r")).pending
    assert pending.id in cli("approve", "r", "other", code=2)
    assert "give JSON" in cli("settle", "r", pending.id, "happened", "--result", "done", code=2)
    cli("reject", "r", pending.id, "--reason", "too late")
    assert "too late" in cli("resume", "r", "app:flow", code=1)
    assert cli("pending") == "Nothing is pending.\n"
