"""Reads all that any process commits to a store, in order, from a cursor that outlasts restarts."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from pyharness._core import Event, read_events
from pyharness.errors import UsageError
from pyharness.journal import Store
from pyharness.kernel.codec import encode

POLL_SECONDS = 0.05
_HEADER = ("seq", "time_us", "elapsed_us", "kind", "type", "path")


@dataclass(frozen=True)
class Segment:
    """The events of one run that were committed together."""

    cursor: int  # keep it once they are dealt with, and give it as `after=`
    run_id: str  # the generated id
    events: list[Event]

    def to_json(self, event: Event, *, content: bool = False) -> bytes:
        """One of its events as a message. Only with `content` does it hold anything that erasure removes."""
        header = encode({"run_id": self.run_id} | {name: getattr(event, name) for name in _HEADER})
        return b'%b,"payload":%b}' % (header[:-1], event.payload) if content and event.payload else header


async def follow(store: Store, *, after: int = 0, wait: bool = True) -> AsyncIterator[Segment]:
    """What was committed after a cursor. At the end it waits for more, unless `wait` is False."""
    if type(after) is not int or not 0 <= after < 2**63:
        raise UsageError(f"after= is a segment's cursor, or 0 for the beginning, not {after!r}")
    while (page := await store.segments(after)) or wait:
        for cursor, run_id, data in page:
            yield Segment(cursor, run_id, read_events(data))
            after = cursor
        await asyncio.sleep(0 if page else POLL_SECONDS)
