"""DBOS on SQLite: a workflow whose steps return only what changed. It has no mode without a database."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dbos import DBOS

from ..fixture import NOTES, STEPS, Play, RallySetup, State


@DBOS.step()
async def hit(n: int, append: bool) -> tuple[int, list[dict[str, str]]]:
    return n + 1, [vars(NOTES[n])] if append else []


@DBOS.workflow()
async def ping_pong(n: int, messages: list[dict[str, str]]) -> tuple[int, list[dict[str, str]]]:
    while n < STEPS:
        n, added = await hit(n, bool(messages))
        messages = messages + added
    return n, messages


@asynccontextmanager
async def rally(setup: RallySetup) -> AsyncIterator[Play]:
    async def play() -> State:
        return State.of(*await ping_pong(0, list(map(vars, setup.start.messages))))

    DBOS(config={"name": "rally", "system_database_url": f"sqlite:///{setup.file}", "log_level": "ERROR"})
    DBOS.launch()
    yield play
    DBOS.destroy()
