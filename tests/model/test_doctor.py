import argparse

import pytest
from raw_http import RawServer, answer, document

from pyharness.cli import doctor
from pyharness.cli.terminal import safe
from pyharness.errors import UsageError
from pyharness.testing import Call, Fail, ScriptedEndpoint, Stall

CALL = Call("get_weather", {"city": "Paris"})
PERSON = '{"name": "Alice", "age": 31}'


@pytest.fixture
def examine(capsys, monkeypatch):
    """Runs the verb, and gives its exit status and its lines by check."""
    for name in ("BASE_URL", "MODEL", "API_KEY"):
        monkeypatch.delenv(f"PYHARNESS_{name}", raising=False)

    async def run(*options):
        parser = argparse.ArgumentParser()
        doctor.register(parser.add_subparsers())
        args = parser.parse_args(["doctor", *options])
        status = await args.run(args)
        lines = capsys.readouterr().out.splitlines()[1:]
        return status, {line[6:18].strip(): f"{line[:5].strip()}: {line[19:]}" for line in lines}

    return run


async def test_a_capable_server_passes(examine):
    with ScriptedEndpoint(["Paris.", "Rome.", CALL, "It is sunny.", PERSON]) as server:
        status, lines = await examine("--base-url", server.url, "--model", "scripted")
    assert status == 0
    assert all(
        lines[check].startswith("ok") for check in ("first token", "usage", "model", "tools", "schemas")
    )


@pytest.mark.parametrize(
    ("replies", "check", "words"),
    [
        (['<tool_call>{"name": "get_weather"}', PERSON], "tools", "tool-call parser"),
        (["No idea.", "No", PERSON], "tools", "without calling"),
        ([Fail(400, "m does not support tools"), PERSON], "tools", "enable tool calls"),
        ([Call("get_weather", "{bad"), PERSON], "tools", "does not fit"),
        ([CALL, "No idea.", PERSON], "tools", "did not use its result"),
        ([CALL, "Sunny.", "She is\n\x1b[2J31."], "schemas", r"She is \x1b[2J31."),
    ],
)
async def test_a_missing_ability_fails_its_own_check_with_the_cause(examine, replies, check, words):
    with ScriptedEndpoint(["Paris.", "Rome.", *replies]) as server:
        status, lines = await examine("--base-url", server.url, "--model", "scripted")
    assert (status, [name for name, line in lines.items() if line.startswith("FAIL")]) == (1, [check])
    assert words in lines[check]


async def test_what_an_agent_can_live_without_is_a_warning(examine):
    async with RawServer(
        answer("Par", "is."), answer("Rome."), document(200, {"data": [{"id": "other"}]})
    ) as server:
        _, lines = await examine("--base-url", server.url, "--model", "m")
    assert [lines[check][:4] for check in ("streaming", "usage", "model")] == ["warn"] * 3
    assert "other" in lines["model"]


async def test_a_server_that_never_answers_fails_at_the_timeout(examine):
    with ScriptedEndpoint([Stall()]) as server:
        status, lines = await examine("--base-url", server.url, "--model", "m", "--timeout", "0.01")
    assert (status, lines) == (1, {"server": "FAIL: no whole reply in 0.01 s: raise --timeout"})


async def test_the_server_comes_from_the_environment_and_has_no_default(examine, monkeypatch):
    with pytest.raises(UsageError, match="PYHARNESS_BASE_URL"):
        await examine()
    async with RawServer(document(401, "bad key sk-12345")) as server:
        for name, value in (("BASE_URL", server.url), ("MODEL", "m"), ("API_KEY", "sk-12345")):
            monkeypatch.setenv(f"PYHARNESS_{name}", value)
        status, lines = await examine()
    assert "Bearer sk-12345" in server.requests[0][1]
    assert status == 1
    assert "bad key [hidden]" in lines["server"]


def test_control_characters_are_made_visible():
    assert safe("é\t👩‍🚀\n\r\x1b\x9b\u202e\ud800") == "é\t👩‍🚀\n" + r"\r\x1b\x9b\u202e\ud800"
