"""Moves runs between stores and archives. Events and seals are copied byte for byte, so they still verify."""

import os
from collections.abc import AsyncIterator, Sequence

from pyharness.audit.files import PAGE, StrPath, create, line_of
from pyharness.audit.lines import HEADER, ROW, archive_pages, sections, trailer
from pyharness.audit.verification import Progress, Verifier
from pyharness.errors import UsageError
from pyharness.journal import Store


async def export_archive(
    store: Store,
    path: StrPath,
    *,
    session: str | None = None,
    run: str | None = None,
    progress: Progress | None = None,
) -> int:
    """Write a store's runs, or a session's, or one run, to a new file. Returns how many runs it has."""
    if session is not None and run is not None:
        raise UsageError("export a session or a run, not both")
    if run is not None and (found := await store.find(run)):
        run = found.id
    runs = events = lines = 0

    def write(page: bytes) -> None:
        nonlocal runs, events, lines
        file.write(page)
        runs += page.count(b"\n" + ROW) + page.startswith(ROW)
        lines += page.count(b"\n")
        if progress is not None:
            events += page.count(b"\n[") + page.startswith(b"[")
            progress(events)

    with create(path) as file:
        file.write(line_of(HEADER))
        await store.dump(write, session=session, run=run)
        if not runs and (session, run) != (None, None):
            raise UsageError(f"the store has no {'run' if session is None else 'session'} {session or run!r}")
        file.write(trailer(lines))
    return runs


async def import_archive(
    store: Store, path: StrPath, *, keys: Sequence[StrPath] = (), progress: Progress | None = None
) -> int:
    """Add an archive's runs to a store if all of it verifies, and return how many were new.

    Runs that the store has are passed over, so an import that was cut short can be repeated.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{os.fspath(path)} must be an ordinary file, since an import reads it twice")
    verifier = Verifier(keys, progress=progress)
    await verifier.read_archive(path)
    verifier.finish()
    verifier.require_sound()
    imported, runs, size = 0, [], 0
    async for run in _runs(path):
        runs.append(run)
        size += len(run)
        if size >= PAGE:
            imported, runs, size = imported + await store.load(runs), [], 0
    return imported + await store.load(runs)


async def _runs(path: StrPath) -> AsyncIterator[bytes]:
    parts: list[bytes] = []
    async for page in archive_pages(path):
        for row, lines in sections(page):
            if row is not None and parts:
                yield b"\n".join(parts)
                parts = []
            parts += filter(None, (row, lines))
    if parts:
        yield b"\n".join(parts)
