"""Checks a whole record, a run at a time and in constant memory. A store is read as its archive would be."""

import asyncio
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pyharness._core import RunAudit
from pyharness.audit.anchors import Anchor, AnchorWriter
from pyharness.audit.files import StrPath, WrongFormat, create
from pyharness.audit.keys import trusting
from pyharness.audit.lines import archive_pages, sections
from pyharness.errors import BrokenRecord, StoreError, UsageError
from pyharness.journal import Key, Store, open_store
from pyharness.journal.keys import signer_for

Progress: TypeAlias = Callable[[int], None]  # told how many events are done, from any thread
_MAX_FAULTS = 100


@dataclass(frozen=True)
class Fault:
    run: str | None
    event: int | None
    reason: str

    def __str__(self) -> str:
        event = "" if self.event is None else f", event {self.event}"
        text = self.reason if self.run is None else f"run {self.run}{event}: {self.reason}"
        return " ".join(text.splitlines())  # a forger must not be able to add a line to the verdict


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true only if there is no fault."""

    runs: int
    events: int
    erased: int
    signed: bool  # whether each event had to be signed by a key that was supplied
    anchors: int
    faults: tuple[Fault, ...]  # the first of each bad run, and at most 100

    @property
    def ok(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.faults:
            return "\n".join(f"FAILED: {fault}" for fault in self.faults)
        keys = "Every event is signed by a key that you supplied."
        no_key = "No key was given, so only consistency was checked: anyone could have written this record."
        anchored = "Every anchored run is still as it was anchored."
        no_anchor = "No anchor was given, so a deleted run or a rollback would not show."
        counts = f"OK: {self.runs:,} runs ({self.erased:,} erased), {self.events:,} events."
        return "\n".join([counts, keys if self.signed else no_key, anchored if self.anchors else no_anchor])


class Verifier:
    """Takes a record's pages in order. `on_run` is told each sound run's id, count of events and head."""

    def __init__(
        self,
        keys: Sequence[StrPath],
        *,
        progress: Progress | None = None,
        on_run: Callable[[tuple[str, int, str]], None] | None = None,
    ) -> None:
        self._trust, self._signed = trusting(keys), bool(keys)
        self._progress, self._on_run = progress, on_run
        self._anchors: list[Anchor] = []
        self._partial = False
        self._audit: RunAudit | None = None  # None once the run has a fault
        self._run: str | None = None
        self._runs = self._events = self._erased = 0
        self._faults: list[Fault] = []

    def hold_to(self, anchors: Sequence[StrPath], *, partial: bool = False) -> list[Anchor]:
        self._anchors = sorted((Anchor(path, self._trust) for path in anchors), key=lambda each: each.time_us)
        self._partial = partial
        for earlier, later in itertools.pairwise(self._anchors):
            if later.previous != earlier.digest:
                self.fault(None, None, f"the anchor {later.name} does not follow {earlier.name}")
        return self._anchors

    def fault(self, run: str | None, event: int | None, reason: str) -> None:
        if len(self._faults) < _MAX_FAULTS:
            self._faults.append(Fault(run, event, reason))

    def feed(self, page: bytes) -> None:
        for row, lines in sections(page):
            if row is not None:
                self._end_run()
                self._begin_run(row)
            elif self._run is None:
                raise BrokenRecord("the record begins with lines that belong to no run")
            if self._audit is not None and (found := self._audit.feed(lines)):
                self.fault(self._run, *found)
                self._audit = None
        if self._progress is not None:
            self._progress(self._events)

    def _begin_run(self, row: bytes) -> None:
        audit = RunAudit(row, self._trust)
        run = audit.row[0]
        if self._run is not None and run <= self._run:
            self.fault(run, None, "it is out of order, or in the record twice")
        self._run, self._audit = run, audit
        for events, head in self._anchored(run):
            audit.expect(events, head)

    def _anchored(self, run: str | None) -> list[tuple[int, str]]:
        """What the anchors say of a run. One that they list before it is missing from the record."""
        heads = []
        for anchor in self._anchors:
            for listed, events, head in anchor.up_to(run):
                if listed == run:
                    heads.append((events, head))
                elif not self._partial:
                    self.fault(listed, 0, f"the run is missing, and the anchor {anchor.name} lists it")
        return heads

    def _end_run(self) -> None:
        audit, self._audit = self._audit, None
        if audit is None:
            return
        run, events, head, erased = audit.row
        if found := audit.finish():
            self.fault(run, *found)
            return
        self._runs, self._events, self._erased = self._runs + 1, self._events + events, self._erased + erased
        if self._on_run is not None:
            self._on_run((run, events, head))

    def finish(self) -> None:
        self._end_run()
        self._anchored(None)

    async def read_archive(self, path: StrPath) -> None:
        async for page in archive_pages(path):
            await asyncio.to_thread(self.feed, page)

    def result(self) -> Verification:
        counts = self._runs, self._events, self._erased
        return Verification(*counts, self._signed, len(self._anchors), tuple(self._faults))

    def require_sound(self) -> None:
        if self._faults:
            raise BrokenRecord(f"the record does not verify: {self._faults[0]}")


async def verify(
    source: Store | StrPath,
    *,
    keys: Sequence[StrPath] = (),
    anchors: Sequence[StrPath] = (),
    partial: bool = False,
    progress: Progress | None = None,
) -> Verification:
    """Check a store or an archive against the public keys and the anchors at these paths.

    With `partial`, the source is only a part of a record, so an anchored run may be missing from it.
    """
    if isinstance(keys, str | os.PathLike) or isinstance(anchors, str | os.PathLike):
        raise UsageError("keys= and anchors= each take a list of paths")
    verifier = Verifier(keys, progress=progress)
    try:
        await asyncio.to_thread(verifier.hold_to, anchors, partial=partial)
        if isinstance(source, str | os.PathLike):
            await _read_path(source, verifier)
        else:
            await source.dump(verifier.feed)
        verifier.finish()
    except BrokenRecord as error:
        verifier.fault(None, None, error.message)
    return verifier.result()


async def _read_path(path: StrPath, verifier: Verifier) -> None:
    # As a store first: to peek at a file that this process has open as one would drop SQLite's locks.
    try:
        store = open_store(path, create=False)
    except StoreError as not_a_store:
        if not os.path.exists(path):
            raise
        try:
            return await verifier.read_archive(path)
        except WrongFormat:
            raise StoreError(f"{not_a_store}. Nor is it an archive in UTF-8") from None
    try:
        await store.dump(verifier.feed)
    finally:
        await store.close()


async def anchor(
    store: Store,
    path: StrPath,
    *,
    key: Key,
    previous: StrPath | None = None,
    progress: Progress | None = None,
) -> int:
    """Write a signed list of the heads of a store's runs, and return how many there are.

    The store must be consistent, and still hold all that the `previous` anchor lists.
    """
    signer = signer_for(key)
    with create(path) as file:
        verifier = Verifier((), progress=progress, on_run=lambda run: writer.write(run))
        before = await asyncio.to_thread(verifier.hold_to, [] if previous is None else [previous])
        writer = AnchorWriter(file, before[0].digest if before else None)
        await store.dump(verifier.feed)
        verifier.finish()
        verifier.require_sound()
        await asyncio.to_thread(writer.sign, signer)
    return verifier.result().runs
