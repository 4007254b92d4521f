"""One HTML page about a run or a store. It has no script, loads nothing, and its size is bounded."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from pyharness.audit.files import StrPath, create
from pyharness.audit.report import pages
from pyharness.audit.report.markup import OPENING
from pyharness.audit.sources import Source, reading, verify_run
from pyharness.audit.verification import Verification, verify
from pyharness.errors import UsageError
from pyharness.journal import Store
from pyharness.kernel.host import find_run

MAX_RUNS = 200
MAX_EVENTS, MAX_BYTES = 100_000, 64 << 20  # of a store's runs, that are read for its totals
POLL_SECONDS = 0.5


async def write_report(
    source: Source,
    path: StrPath,
    *,
    run_id: str | None = None,
    keys: Sequence[StrPath] = (),
    anchors: Sequence[StrPath] = (),
    follow: bool = False,
) -> Verification:
    """Write the page, and return the verification that it shows. Only an earlier report is replaced.

    With `follow`, it is written again as the run goes on, until the run ends.
    """
    if follow and run_id is None:
        raise UsageError("only one run can be followed: give its id")
    if isinstance(keys, str | os.PathLike) or isinstance(anchors, str | os.PathLike):
        raise UsageError("keys= and anchors= each take a list of paths")
    async with reading(source) as store:
        if run_id is None:
            found = await verify(store, keys=keys, anchors=anchors)
            _save(await _of_store(store, found), path)
            return found
        info = await find_run(store, run_id)
        while True:
            found = await verify_run(store, info.id, keys, anchors)
            [data] = await store.read([info.id])
            going = follow and (info.live or info.status not in ("completed", "failed", "terminated"))
            _save(await asyncio.to_thread(pages.of_run, info, data, found, following=going), path)
            if not going:
                return found
            shown = info.events, info.live
            try:
                while (info.events, info.live) == shown:
                    await asyncio.sleep(POLL_SECONDS)
                    info = await find_run(store, info.id)
            except asyncio.CancelledError:  # the page must not go on saying that it follows
                _save(pages.of_run(info, data, found, following=False), path)
                raise


async def _of_store(store: Store, found: Verification) -> str:
    infos, left = await store.runs(limit=MAX_RUNS + 1), MAX_EVENTS
    records: dict[str, bytes] = {}
    for info in infos[:MAX_RUNS]:
        if info.events <= left and sum(map(len, records.values())) < MAX_BYTES:
            left -= info.events
            [records[info.id]] = await store.read([info.id])
    more = len(infos) > MAX_RUNS
    return await asyncio.to_thread(pages.of_store, infos[:MAX_RUNS], records, found, more=more)


def _save(page: str, path: StrPath) -> None:
    with create(path, replace=_is_report(Path(path))) as file:
        file.write(page.encode())


def _is_report(path: Path) -> bool:
    # The suffix first: to peek at a store that this process has open would drop SQLite's locks.
    if path.suffix not in (".html", ".htm") or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(len(OPENING)) == OPENING.encode()
