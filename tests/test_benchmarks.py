"""The benchmarks run, notice work that was not done, and do their sums right. No time is asserted."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks import conversations, measure, mock, report
from benchmarks.contenders import socket_loop
from benchmarks.workloads import BY_NAME

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


def test_the_command_writes_a_table_json_and_a_chart(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--only", "turn-10,session-10,cancel", "--seconds", "0.01"]
    command += ["--contenders", "pyharness,socket_loop", "--out", tmp_path]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    table = subprocess.check_output(command, cwd=Path(__file__).parent.parent, env=environment, text=True)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [list(row["results"]) for row in rows] == [["pyharness", "socket_loop"]] * 2 + [["pyharness"]] * 2
    assert all(row["title"] in table for row in rows)
    assert "bare socket loop" in ElementTree.parse(tmp_path / "results.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("shortcut", "noticed"),
    [
        (lambda setup: replace(setup, history=setup.history[2:]), "messages"),
        (lambda setup: replace(setup, tools=()), "tools"),
    ],
)
async def test_a_contender_that_sends_less_than_it_was_given_fails(tmp_path, shortcut, noticed):
    contender = SimpleNamespace(chat=lambda setup: socket_loop.chat(shortcut(setup)))

    with mock.running() as url, pytest.raises(AssertionError, match=f"the work was not done: {noticed}"):
        await measure.first_token(measure.Bench(contender, url, "", tmp_path, 0.01), messages=10)


@pytest.mark.parametrize(("ours", "ratio", "met"), [(100, 20, True), (125, 16, False)])
def test_the_ratio_is_to_the_fastest_peer_and_never_to_a_floor(ours, ratio, met):
    workload = BY_NAME["turn-10"]
    samples = {"pyharness": [ours], "agno": [1000, 2000, 9000], "langgraph": [5000], "socket_loop": [50]}
    row = report.row(workload, workload.figures[0], samples)
    assert (row["best_peer"], row["ratio"], row["met"]) == ("agno", ratio, met)


async def test_a_recorded_loop_is_reported_as_a_mismatch_with_its_cause():
    def conversation(repeats):
        messages = [{"role": "user", "content": "Where is it?"}]
        for number in range(repeats):
            call = {"id": f"call{number}", "function": {"name": "get_order", "arguments": '{"id": 7}'}}
            messages.append({"role": "assistant", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "shipped"})
        tool = {
            "name": "get_order",
            "parameters": {"type": "object", "properties": {"id": {"type": "integer"}}},
        }
        return {"id": f"{repeats} calls", "tools": [{"function": tool}], "messages": messages}

    recordings = [conversation(1), conversation(8)]
    assert list(await conversations.play_all(recordings, polling=False)) == ["8 calls"]
    assert await conversations.play_all(recordings, polling=True) == {}
