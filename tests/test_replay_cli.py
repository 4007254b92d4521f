"""The verbs replay, fork and dataset, each in a real process."""

import json
import stat

import pytest

from pyharness import Agent, Harness
from pyharness.testing import Fail
from tests.test_cli import cli

__all__ = ["cli"]
SHOP = """
import os
from pyharness import Agent, Endpoint

model = Endpoint(os.environ["PYHARNESS_BASE_URL"], "scripted")
kind = Agent("shop", model, instructions="Be kind.")
brief = Agent("shop", model, instructions="Be brief.")
"""


@pytest.fixture(autouse=True)
def recorded(server, db, tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    server.add("One", "Two", Fail(400), "Gone")
    agent = Agent("shop", server.endpoint, instructions="Be kind.")
    with Harness(db) as harness:
        for text, session in (("a", "s"), ("b", "s"), ("fails", None), ("erased", "gone")):
            harness.run_sync(agent, text, run_id=text, session=session)
        harness.wait(harness.store.erase(session="gone"))


def test_replay_exits_with_1_and_both_sides_when_the_code_has_changed(cli, server, db):
    assert cli("replay", db, "shop:kind", server=server).returncode == 0
    done = cli("replay", db, "shop:brief", server=server)
    assert (done.returncode, done.stdout.count("Be kind."), done.stdout.count("Be brief.")) == (1, 3, 3)
    assert cli("replay", "missing.db", "shop:kind", server=server).returncode == 2
    assert len(server.requests) == 4


def test_a_fork_runs_the_changed_agent_and_stays_out_of_the_data_set(cli, server, db, tmp_path):
    server.add("Forked")
    done = cli("fork", db, "shop:brief", "b", "model#0", server=server)
    assert done.returncode == 0 and "Forked" in done.stdout, done.stderr
    assert [message["content"] for message in server.requests[-1]["messages"]] == [
        "Be brief.",
        "a",
        "One",
        "b",
    ]

    assert cli("dataset", db, cases := tmp_path / "cases.jsonl").returncode == 0
    history = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "One"}]
    assert [json.loads(line) for line in cases.read_text().splitlines()] == [
        {"id": "a", "input": "a", "expected": "One"},
        {"id": "b", "input": "b", "expected": "Two", "history": history},
    ]
    assert stat.S_IMODE(cases.stat().st_mode) == 0o600


def test_a_data_set_with_no_case_is_refused(cli, db, tmp_path):
    done = cli("dataset", db, "cases.jsonl", "--name", "other")
    assert done.returncode == 2 and "no completed run" in done.stderr
    assert not (tmp_path / "cases.jsonl").exists()


def test_compare_reads_the_data_set(cli, server, db):
    assert cli("dataset", db, "cases.jsonl").returncode == 0
    server.add("One", "Other", "Two", "Two")
    done = cli("compare", "shop:kind", "shop:brief", "cases.jsonl", "--json", server=server)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(row["id"], row["a"]["score"], row["b"]["score"]) for row in rows] == [("a", 1, 0), ("b", 1, 1)]
    assert server.requests[-2]["messages"] == server.requests[1]["messages"]
