"""Pydantic AI: one agent and one client for all runs, with no instrumentation."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from pydantic_ai import Agent
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from ..fixture import INSTRUCTIONS, Ask, ChatSetup

IMPORTS = "from pydantic_ai import Agent; from pydantic_ai.models.openai import OpenAIChatModel"


@asynccontextmanager
async def chat(setup: ChatSetup) -> AsyncIterator[Ask]:
    model = OpenAIChatModel(setup.model, provider=OpenAIProvider(base_url=setup.base_url, api_key="none"))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=setup.tools, model_settings={"temperature": 0})
    history = [
        ModelRequest([UserPromptPart(message["content"])])
        if message["role"] == "user"
        else ModelResponse([TextPart(message["content"])])
        for message in setup.history
    ]

    async def ask(question: str, hear: Callable[[str], object]) -> None:
        async with agent.run_stream(question, message_history=history) as run:
            # By default it holds text back for 100 ms at a time.
            async for text in run.stream_text(delta=True, debounce_by=None):
                hear(text)

    async with agent:
        yield ask
