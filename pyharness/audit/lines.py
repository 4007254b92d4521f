"""The frame of an archive: a line that describes it, the lines of its runs, and a line that counts them."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator

from pyharness.audit.files import VERSION, StrPath, line_of, read
from pyharness.errors import BrokenRecord

HEADER = {
    "format": "pyharness-archive",
    "version": VERSION,
    "event": [["seq", "time_us", "type", "kind", "path", "elapsed_us", "digest"], "link", "salt", "payload"],
}
ROW = b'{"run":'


def trailer(lines: int) -> bytes:
    return line_of({"end": True, "lines": lines})


async def archive_pages(path: StrPath) -> AsyncIterator[bytes]:
    """The lines of an archive's runs, as `Store.dump` gives those of a store."""
    header, pages = read(path, "archive")
    if header != HEADER:
        raise BrokenRecord(f"the first line of {os.fspath(path)} has been changed")
    lines, last = 0, b""
    while page := await asyncio.to_thread(next, pages, b""):
        start = page.rfind(b"\n", 0, -1) + 1
        page, last = last + page[:start], page[start:]
        lines += page.count(b"\n")
        yield page
    if last != trailer(lines):
        raise BrokenRecord(f"{os.fspath(path)} is cut short, or lines have been added or removed")


def sections(page: bytes) -> Iterator[tuple[bytes | None, bytes]]:
    """Each row on a page with the lines after it. The row is None for lines that continue the page before."""
    continued, *runs = (b"\n" + page[:-1]).split(b"\n" + ROW)
    if continued[1:]:
        yield None, continued[1:]
    for run in runs:
        row, _, lines = run.partition(b"\n")
        yield ROW + row, lines
