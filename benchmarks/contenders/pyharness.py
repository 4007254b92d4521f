"""pyharness, with its journal, loop detection and a budget on."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from pyharness import END, Agent, Budget, Endpoint, Graph, Harness, Text, tool

from ..fixture import INSTRUCTIONS, STEPS, Ask, ChatSetup, Play, RallySetup, State, hit

IMPORTS = "from pyharness import Agent, Endpoint, Harness, tool"
BUDGET = Budget(max_steps=2 * STEPS, max_tokens=1_000_000, max_latency_ms=60_000)


def agent_for(setup: ChatSetup) -> Agent:
    model = Endpoint(setup.base_url, model=setup.model, temperature=0)
    tools = [tool(effect="read")(function) for function in setup.tools]
    return Agent("support", model, instructions=INSTRUCTIONS, tools=tools)


@asynccontextmanager
async def chat(setup: ChatSetup) -> AsyncIterator[Ask]:
    agent = agent_for(setup)

    async def ask(question: str, hear: Callable[[str], object]) -> None:
        run = harness.start(agent, question, history=setup.history, budget=BUDGET)
        async for event in run:
            if isinstance(event, Text):
                hear(event.text)
        _ = (await run).output  # Raises if the run failed.

    async with Harness(setup.file or ":memory:") as harness:
        yield ask


@asynccontextmanager
async def rally(setup: RallySetup) -> AsyncIterator[Play]:
    graph = Graph("rally", State, start="ping", effect="write" if setup.synced else "read")
    graph.add("ping", hit, to=["pong"])
    graph.add("pong", hit, to=["ping", END], route=lambda state: END if state.n >= STEPS else "ping")

    async def play() -> State:
        return (await harness.run(graph, setup.start, budget=BUDGET)).output

    async with Harness(setup.database or setup.file or ":memory:") as harness:
        yield play
