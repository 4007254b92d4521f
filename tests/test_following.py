"""Following the journal from a cursor."""

import asyncio
import json
import subprocess
import sys

import pytest

from pyharness import Harness
from pyharness.errors import UsageError
from pyharness.observe import follow


async def shout(text: str) -> str:
    return text.upper()


async def stored(store, after=0):
    return [segment async for segment in follow(store, after=after, wait=False)]


async def test_a_kept_cursor_continues_after_a_restart_with_each_event_once_and_in_order(db):
    async with Harness(db) as harness:
        results = await asyncio.gather(*(harness.run(shout, "a") for _ in range(300)))
        first = (await stored(harness.store))[:100]
    async with Harness(db) as harness:
        rest = await stored(harness.store, first[-1].cursor)
    seen = {}
    for segment in first + rest:
        seen.setdefault(segment.run_id, []).extend(event.seq for event in segment.events)
    assert seen == {result.run_id: [*range(result.record.count(b"\n"))] for result in results}


async def test_it_waits_for_what_another_process_commits(harness, db):
    following = follow(harness.store)
    waiting = asyncio.ensure_future(anext(following))
    script = (
        "import sys, pyharness as p\nwith p.Harness(sys.argv[1]) as h: print(h.run_sync(lambda: 1).run_id)"
    )
    printed = await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", script, db], text=True)
    assert (await waiting).run_id == printed.strip()


async def test_a_follower_learns_of_an_erasure_and_gets_content_only_if_it_asks(harness):
    await harness.run(shout, "private", session="private")
    before = await stored(harness.store)
    opening = before[0].events[0]
    assert b"private" not in before[0].to_json(opening)
    assert json.loads(before[0].to_json(opening, content=True))["payload"]["input"] == "private"

    await harness.store.erase(session="private")
    [news] = await stored(harness.store, before[-1].cursor)
    assert (news.run_id, [event.type for event in news.events]) == (before[0].run_id, ["erased"])
    again = (await stored(harness.store))[0]
    assert again.to_json(again.events[0], content=True) == before[0].to_json(opening)


@pytest.mark.parametrize("cursor", ["12", -1, None, 2**63])
async def test_a_cursor_that_cannot_be_one_is_refused(harness, cursor):
    with pytest.raises(UsageError, match="cursor"):
        await stored(harness.store, cursor)
