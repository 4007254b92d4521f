"""Agents on real servers. The model is tiny, so the prompts are ones that it gets right at temperature 0."""

import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from pyharness import Agent, Endpoint, Harness, Text, errors, tool

pytestmark = pytest.mark.timeout(600)


class Person(BaseModel):
    name: str
    age: int


@pytest.fixture
def model(url):
    return Endpoint(url, "smol", temperature=0, max_tokens=200)


@pytest.fixture
async def harness(tmp_path):
    async with Harness(tmp_path / "runs.db") as harness:
        yield harness


def weather_tool(cities):
    @tool(effect="read")
    async def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return "Sunny, 21 degrees"

    return get_weather


def doctor(url):
    command = [Path(sys.executable).with_name("pyharness"), "doctor", "--base-url", url, "--model", "smol"]
    return subprocess.run(command, capture_output=True, text=True)


async def test_an_agent_calls_its_tool_and_streams_the_answer(harness, model):
    cities = []
    run = harness.start(
        Agent("weather", model, tools=[weather_tool(cities)]), "What is the weather in Paris?"
    )
    pieces = [event.text async for event in run if isinstance(event, Text)]
    result = await run
    assert "21" in result.output
    assert cities == ["Paris"]
    assert len(pieces) > 1
    assert "".join(pieces) == result.output


async def test_typed_output(harness, model):
    result = await harness.run(Agent("reader", model, output=Person), "Alice is 31 years old. Who is she?")
    assert result.output == Person(name="Alice", age=31)


async def test_typed_output_after_a_tool_call(harness, model):
    class Weather(BaseModel):
        city: str
        degrees: int

    cities = []
    agent = Agent("weather", model, tools=[weather_tool(cities)], output=Weather)
    assert (await harness.run(agent, "What is the weather in Paris?")).output == Weather(
        city="Paris", degrees=21
    )
    assert cities == ["Paris"]


async def test_a_second_turn_remembers_the_first(harness, model):
    agent = Agent("chat", model)
    first = await harness.run(agent, "What is the capital of Japan?", session="s")
    second = await harness.run(agent, "Which city did you just name?", session="s")
    assert "Tokyo" in first.output
    assert "Tokyo" in second.output
    assert second.usage.input_tokens > first.usage.tokens


async def test_a_cancel_frees_the_server_for_the_next_turn(harness, url):
    # The server has one slot, and left alone this story would hold it until the window is full.
    endless = Agent("teller", Endpoint(url, "smol", temperature=0, ignore_eos=True))
    run = harness.start(endless, "Write a very long story about a forest.")
    async for event in run:
        if isinstance(event, Text):
            run.cancel()
    assert (await run).status == "terminated"
    brief = Agent("brief", Endpoint(url, "smol", temperature=0, timeout=30))
    assert "Paris" in (await harness.run(brief, "What is the capital of France?")).output


async def test_a_prompt_that_does_not_fit_is_an_overflow_and_never_an_answer(harness, url):
    model = Endpoint(url, "smol", max_tokens=8)
    result = await harness.run(
        Agent("chat", model), "one two three " * 700 + "What is the capital of France?"
    )
    assert isinstance(result.error, errors.ContextOverflow)


async def test_a_truncated_answer_is_a_failure(harness, url):
    result = await harness.run(Agent("chat", Endpoint(url, "smol", max_tokens=2)), "Tell me a long story.")
    assert isinstance(result.error, errors.TruncatedReply)


def test_doctor_finds_everything_supported(url):
    done = doctor(url)
    assert done.returncode == 0, done
    assert {line.split()[0] for line in done.stdout.splitlines()[1:]} == {"ok"}, done.stdout


def test_doctor_notices_that_llama_cpp_dropped_the_tools(url_without_tools):
    done = doctor(url_without_tools)
    assert done.returncode == 1
    assert "left the tools out of the prompt" in done.stdout
