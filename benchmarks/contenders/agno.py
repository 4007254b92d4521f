"""agno: one agent and one client for all runs, with no database."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from agno.agent import Agent
from agno.models.message import Message
from agno.models.openai.like import OpenAILike
from agno.run.agent import RunContentEvent

from ..fixture import INSTRUCTIONS, Ask, ChatSetup

IMPORTS = "from agno.agent import Agent; from agno.models.openai.like import OpenAILike"


@asynccontextmanager
async def chat(setup: ChatSetup) -> AsyncIterator[Ask]:
    model = OpenAILike(id=setup.model, base_url=setup.base_url, api_key="none", temperature=0)
    agent = Agent(model=model, system_message=INSTRUCTIONS, tools=list(setup.tools), telemetry=False)
    history = [Message(**message) for message in setup.history]

    async def ask(question: str, hear: Callable[[str], object]) -> None:
        async for event in agent.arun([*history, Message(role="user", content=question)], stream=True):
            if isinstance(event, RunContentEvent) and event.content:
                hear(event.content)

    async with model.get_async_client():
        yield ask
