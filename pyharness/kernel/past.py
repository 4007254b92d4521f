"""A record as it stood earlier. Events are only ever added, so that is a prefix of each run's lines."""

import json
from bisect import bisect_right
from io import BytesIO

from pyharness._core import RunInfo, RunRecord, read_events, read_run
from pyharness.journal import Store
from pyharness.kernel.execution import Execution
from pyharness.kernel.sessions import Session, since_silence


def lines_until(data: bytes, time_us: int) -> list[bytes]:
    """A run's events up to a moment. Within a run, time never goes back."""
    lines = BytesIO(data).readlines()
    return lines[: bisect_right(lines, time_us, key=lambda line: read_events(line)[0].time_us)]


def place_of(info: RunInfo, data: bytes, time_us: int | None = None) -> tuple[int | None, int]:
    """A run's position in its session, and the moment: by default its start. A fork keeps its parent's."""
    [first] = read_events(data[: data.index(b"\n")])
    if fork := json.loads(first.payload or b"{}").get("fork"):
        return fork["position"], fork["time_us"]
    return info.position, time_us or first.time_us


async def earlier_runs(
    store: Store, session: str | None, position: int | None, time_us: int
) -> dict[str, bytes]:
    """By id, the events that a session's runs before `position` had at a moment."""
    infos = [] if session is None else (await store.session(session, 0))[2]
    ids = [info.id for info in infos if position is None or (info.position or 0) < position]
    cut = (b"".join(lines_until(data, time_us)) for data in await store.read(ids))
    return {
        run: data
        for run, data in zip(ids, cut, strict=True)
        if any(event.type == "joined" for event in read_events(data))
    }


async def earlier_turns(
    store: Store, session: str | None, position: int | None, time_us: int, ttl: float | None = None
) -> list[RunRecord]:
    runs = await earlier_runs(store, session, position, time_us)
    turns = [read_run(data, True, run) for run, data in runs.items()]
    return since_silence(turns, time_us / 1e6, ttl)


async def look_back(run: Execution, info: RunInfo, data: bytes) -> None:
    """Give a replay or a fork the turns that the recorded run had, in a session that nothing else shares."""
    store, (position, time_us) = run.host.store, place_of(info, data)
    run.turns = await earlier_turns(store, info.session, position, time_us, run.host.settings.session_ttl)
    if info.session is not None and position is not None:
        run.session = Session(info.session, store, {})
