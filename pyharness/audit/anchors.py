"""Anchor files: the head of every run at one moment, signed, and chained to the anchor before."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from typing import IO

from pyharness._core import Signer, Trust
from pyharness.audit.files import VERSION, StrPath, line_of, read
from pyharness.errors import BrokenRecord


def _message(digest: str) -> bytes:
    return f"pyharness-anchor/{VERSION} {digest}".encode()


class AnchorWriter:
    def __init__(self, file: IO[bytes], previous: str | None) -> None:
        self._file, self._hash = file, hashlib.sha256()
        now_us = time.time_ns() // 1000
        self.write(
            {"format": "pyharness-anchor", "version": VERSION, "time_us": now_us, "previous": previous}
        )

    def write(self, value: object) -> None:
        line = line_of(value)
        self._hash.update(line)
        self._file.write(line)

    def sign(self, signer: Signer) -> None:
        key, signature = signer.sign(_message(self._hash.hexdigest()))
        self._file.write(line_of({"key": key, "signature": signature}))


class Anchor:
    """A file whose signature has been checked. Its runs are taken in order of id, as a record has them."""

    def __init__(self, path: StrPath, trust: Trust) -> None:
        self.name = os.fspath(path)
        header, pages = read(path, "anchor")
        hashed, last = hashlib.sha256(), line_of(header)
        for page in pages:
            start = page.rfind(b"\n", 0, -1) + 1
            hashed.update(last + page[:start])
            last = page[start:]
        self.digest = hashed.hexdigest()
        try:
            self.time_us, self.previous = int(header["time_us"]), header["previous"]
            signed = json.loads(last[:4096])
            wrong = trust.check(signed["key"], signed["signature"], _message(self.digest))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            wrong = "is missing or malformed"
        if wrong:
            raise BrokenRecord(f"the signature of the anchor {self.name} {wrong}")
        self._runs = self._read_runs()
        self._next = next(self._runs, None)

    def _read_runs(self) -> Iterator[tuple[str, int, str]]:
        for page in read(self.name, "anchor")[1]:
            for line in page.splitlines():
                try:
                    match json.loads(line):
                        case [str(run), int(events), str(head)] if 0 < events < 1 << 63:
                            yield run, events, head
                        case {"signature": _}:
                            pass
                        case _:
                            raise ValueError
                except (ValueError, RecursionError):
                    raise BrokenRecord(f"the anchor {self.name} has a malformed line") from None

    def up_to(self, run: str | None) -> Iterator[tuple[str, int, str]]:
        """The id, count of events and head of each run not yet taken, as far as `run` or else the end."""
        while self._next is not None and (run is None or self._next[0] <= run):
            yield self._next
            self._next = next(self._runs, None)
