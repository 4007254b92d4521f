"""What the kernel needs of a store.

A run has one owner, who holds its `Journal`. Appends cost no I/O: the store's writer commits them in
order, within about 50 ms, and checks in the same transaction that the owner has not been replaced.
"""

import asyncio
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Protocol

from pyharness._core import Journal, RunInfo, Tap


class Store(Protocol):
    remote: bool  # workers race for its sessions, so a run makes sure of its turn before it begins

    def begin(self, alias: str | None, session: str | None) -> Journal:
        """Start the journal of a new run, with a generated id and no I/O.

        Its first flush fails with `Conflict` if `alias`, the id that a caller chose, is taken.
        """

    async def claim(self, run: str, *, foreground: bool = False, steal: bool = False) -> Journal:
        """Become the owner of a stored run, and return its journal with the chain checked.

        Raises `Conflict` if a live owner holds the run or, with `foreground`, is executing another
        run of its session. A dead owner is fenced off; with `steal`, so is a live one.
        """

    async def flush(self, journal: Journal, *, release: bool = False) -> None:
        """Return when all appended so far is stored. `release` gives up the run in the same commit."""

    async def find(self, run_id: str) -> RunInfo | None:
        """Look a run up by its generated id or its alias. This and `session` answer in the order asked."""

    async def read(self, runs: Sequence[str]) -> list[bytes]:
        """The stored events of each run."""

    async def runs(
        self, *, statuses: Sequence[str] = (), session: str | None = None, limit: int | None = None
    ) -> list[RunInfo]:
        """Runs, newest first."""

    async def pending(self) -> list[RunInfo]:
        """The runs that have a request for approval or a write with no known outcome, oldest first."""

    async def session(self, name: str, since: int) -> tuple[str | None, int, list[RunInfo]]:
        """The id of a session's first run, its version, and the runs that changed after version `since`.

        Only runs that joined the session count, in order of position. An unknown one is `(None, 0, [])`.
        """

    async def reserve(
        self, key: str, run: str, step: str, replacing: tuple[str, str] | None
    ) -> tuple[str, str]:
        """Give a business key to a step if it is free or held by `replacing`. Returns who holds it now."""

    async def segments(self, after: int, *, limit: int = 256) -> list[tuple[int, str, bytes]]:
        """A page of what was committed after a cursor, in order: each flush's cursor, run id and events.

        Start from 0. Cursors only rise, and outlast restarts and erasure.
        """

    def tap(self, max_bytes: int) -> Tap:
        """A bounded queue of what this process commits from now on, filled for as long as it is kept."""

    async def dump(
        self, sink: Callable[[bytes], None], *, session: str | None = None, run: str | None = None
    ) -> None:
        """Give `sink` every run, or a session's, or one by its generated id, as the lines of an archive.

        Runs come in order of id, as of one moment, in pages of whole lines. `sink` is called in a
        thread and must not use the store. Rows that make no lines raise `BrokenRecord`.
        """

    async def load(self, runs: Sequence[bytes]) -> int:
        """Add the lines of verified runs, all or none, and return how many of them were new."""

    async def erase(
        self, *, session: str | None = None, run: str | None = None, older_than: timedelta | None = None
    ) -> int:
        """Erase a session, a run that has none, or each of those with no event for a time. Counts the runs.

        A live run is a `Conflict`, except that `older_than` passes it over with its session.
        """

    async def close(self) -> None:
        """Store what is left, and give up every run."""


async def feed(work: Callable[[Callable[[bytes], None]], None], sink: Callable[[bytes], None]) -> None:
    """Run `work` in a thread, giving its pages to `sink`. Cancelling stops it at the next page."""
    cancelled = threading.Event()

    def give(page: bytes) -> None:
        if cancelled.is_set():
            raise asyncio.CancelledError
        sink(page)

    try:
        await asyncio.to_thread(work, give)
    finally:
        cancelled.set()
