"""The OpenAI Agents SDK on chat completions: one client for all runs, with no session and no tracing."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, Runner, function_tool
from openai import AsyncOpenAI

from ..fixture import INSTRUCTIONS, Ask, ChatSetup

IMPORTS = "from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool"


@asynccontextmanager
async def chat(setup: ChatSetup) -> AsyncIterator[Ask]:
    client = AsyncOpenAI(base_url=setup.base_url, api_key="none")
    agent = Agent(
        name="support",
        instructions=INSTRUCTIONS,
        model=OpenAIChatCompletionsModel(setup.model, client),
        model_settings=ModelSettings(temperature=0),
        tools=[function_tool(function) for function in setup.tools],
    )

    async def ask(question: str, hear: Callable[[str], object]) -> None:
        run = Runner.run_streamed(agent, [*setup.history, {"role": "user", "content": question}])
        async for event in run.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                hear(event.data.delta)

    async with client:
        yield ask
