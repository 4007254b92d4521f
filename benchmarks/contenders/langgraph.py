"""LangGraph: LangChain's prebuilt agent with no checkpointer, and a checkpointed graph."""

import operator
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import Annotated, Any, TypedDict

from langchain.agents import create_agent
from langchain_core.messages import AIMessageChunk, HumanMessage, convert_to_messages
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph

from ..fixture import INSTRUCTIONS, NOTES, STEPS, Ask, ChatSetup, Play, RallySetup, State

IMPORTS = "from langchain.agents import create_agent; from langchain_openai import ChatOpenAI"


@asynccontextmanager
async def chat(setup: ChatSetup) -> AsyncIterator[Ask]:
    model = ChatOpenAI(model=setup.model, base_url=setup.base_url, api_key="none", temperature=0)
    agent = create_agent(model, list(setup.tools), system_prompt=INSTRUCTIONS)
    history = convert_to_messages(setup.history)

    async def ask(question: str, hear: Callable[[str], object]) -> None:
        messages = [*history, HumanMessage(question)]
        async for chunk, _ in agent.astream({"messages": messages}, stream_mode="messages"):
            if isinstance(chunk, AIMessageChunk) and chunk.content:
                hear(chunk.content)

    yield ask


class Channels(TypedDict):
    n: int
    messages: Annotated[list[dict[str, str]], operator.add]


async def hit(state: Channels) -> dict[str, Any]:
    if state["messages"]:
        return {"n": state["n"] + 1, "messages": [vars(NOTES[state["n"]])]}
    return {"n": state["n"] + 1}


async def route(state: Channels) -> str:
    """Async, as a plain function would cost a hop to a thread."""
    return END if state["n"] >= STEPS else "ping"


@asynccontextmanager
async def rally(setup: RallySetup) -> AsyncIterator[Play]:
    builder = StateGraph(Channels).add_node("ping", hit).add_node("pong", hit)
    builder.add_edge(START, "ping").add_edge("ping", "pong").add_conditional_edges("pong", route)

    async def play() -> State:
        start = {"n": 0, "messages": list(map(vars, setup.start.messages))}
        config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 2 * STEPS}
        final = await graph.ainvoke(start, config, durability="sync" if setup.synced else "async")
        return State.of(final["n"], final["messages"])

    opening = (
        AsyncSqliteSaver.from_conn_string(str(setup.file)) if setup.file else nullcontext(InMemorySaver())
    )
    if setup.database:
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

        opening = AsyncPostgresSaver.from_conn_string(setup.database)
    async with opening as saver:
        if setup.database:
            await saver.setup()
        graph = builder.compile(checkpointer=saver)
        yield play
