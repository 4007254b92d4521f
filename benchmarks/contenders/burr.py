"""Burr: one graph, and an application for each run, as it intends."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from burr.core import ApplicationBuilder, Condition, GraphBuilder, Result, action
from burr.core import State as BurrState
from burr.core.persistence import InMemoryPersister, SQLitePersister

from ..fixture import NOTES, STEPS, Play, RallySetup, State


@action(reads=["n"], writes=["n"])
async def hit(state: BurrState) -> BurrState:
    return state.update(n=state["n"] + 1)


@action(reads=["n", "messages"], writes=["n", "messages"])
async def hit_and_append(state: BurrState) -> BurrState:
    return state.update(n=state["n"] + 1).append(messages=vars(NOTES[state["n"]]))


@asynccontextmanager
async def rally(setup: RallySetup, journal_mode: str = "") -> AsyncIterator[Play]:
    node = hit_and_append if setup.start.messages else hit
    over = Condition.lmda(lambda state: state["n"] >= STEPS, ["n"])
    builder = GraphBuilder().with_actions(ping=node, pong=node, end=Result("n"))
    graph = builder.with_transitions(("ping", "pong"), ("pong", "end", over), ("pong", "ping")).build()
    # Its blocking persister holds up the loop, but is faster than its async one.
    persister = SQLitePersister(str(setup.file)) if setup.file else InMemoryPersister()
    if setup.file:
        if journal_mode:
            persister.connection.execute(f"PRAGMA journal_mode={journal_mode}")
        persister.initialize()

    async def play() -> State:
        builder = (
            ApplicationBuilder().with_graph(graph).with_entrypoint("ping").with_state_persister(persister)
        )
        application = builder.with_state(n=0, messages=list(map(vars, setup.start.messages))).build()
        _, _, final = await application.arun(halt_before=["end"])
        return State.of(final["n"], final["messages"])

    yield play
    if setup.file:
        persister.cleanup()
