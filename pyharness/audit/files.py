"""The text files of an audit: read in bounded pages, and written privately, whole or not at all."""

import codecs
import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

from pyharness.errors import BrokenRecord, StoreError, UsageError

StrPath: TypeAlias = str | os.PathLike[str]

PAGE = 1 << 20
_MAX_LINE = 65 << 20  # the largest payload, and room for its header
VERSION = 1


class WrongFormat(StoreError):
    """The file is not of the kind that was asked for."""


def line_of(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def read(path: StrPath, kind: str) -> tuple[dict[str, Any], Iterator[bytes]]:
    """The first line of a file of this kind, and the rest in pages of whole lines."""
    pages = _pages(path)
    first, _, rest = next(pages, b"").partition(b"\n")
    try:
        header = json.loads(first[:4096])
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != f"pyharness-{kind}":
        raise WrongFormat(f"{os.fspath(path)} is not a pyharness {kind} in UTF-8")
    if header.get("version") != VERSION:
        raise StoreError(
            f"{os.fspath(path)} has format {header.get('version')!r}, not {VERSION}; upgrade pyharness"
        )
    return header, (page for part in ([rest], pages) for page in part if page)


def _pages(path: StrPath) -> Iterator[bytes]:
    """Leaves out what editors and transfers add: a byte order mark, carriage returns and blank lines."""
    try:
        with Path(path).open("rb") as file:
            page = file.read(PAGE).removeprefix(codecs.BOM_UTF8)
            while page:
                ending = file.readline(_MAX_LINE)
                if len(ending) == _MAX_LINE:
                    raise BrokenRecord(f"{os.fspath(path)} has a line of over 65 MiB, which no record has")
                if lines := list(filter(None, map(bytes.strip, (page + ending).split(b"\n")))):
                    yield b"\n".join([*lines, b""])
                page = file.read(PAGE)
    except OSError as error:
        raise StoreError(f"cannot read {os.fspath(path)}: {error.strerror}") from None


@contextlib.contextmanager
def create(path: StrPath, *, replace: bool = False) -> Iterator[IO[bytes]]:
    """A new file of mode 0600, which gets its name only once it is complete and on the disk."""
    target = Path(path)
    if not replace:
        refuse_existing(target)
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".pyharness-") as folder:
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if not replace:
                refuse_existing(target)
            Path(file.name).rename(target)
    except OSError as error:
        raise StoreError(f"cannot write {target}: {error.strerror}") from None


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise UsageError(f"{path} exists already; choose another name, or remove it")
