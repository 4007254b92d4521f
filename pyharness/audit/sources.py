"""Finds recorded runs wherever they are kept: in an open store, a store's file or an archive."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TypeAlias

from pyharness._core import RunInfo
from pyharness.audit.archives import import_archive
from pyharness.audit.files import StrPath, WrongFormat
from pyharness.audit.verification import Verification, Verifier
from pyharness.errors import BrokenRecord, StoreError, UsageError
from pyharness.journal import Store, open_store
from pyharness.kernel.host import find_run

Source: TypeAlias = Store | StrPath


@asynccontextmanager
async def reading(source: Source) -> AsyncIterator[Store]:
    """An archive is checked, and held in memory."""
    if not isinstance(source, str | os.PathLike):
        yield source
        return
    if "://" not in os.fspath(source) and not os.path.exists(source):
        raise UsageError(f"there is no such file as {source}: give the path of a store or an archive")
    try:
        store, not_a_store = open_store(source, create=False), None
    except StoreError as error:
        if not os.path.exists(source):
            raise
        store, not_a_store = open_store(":memory:"), error
    try:
        if not_a_store is not None:
            try:
                await import_archive(store, source)
            except WrongFormat:
                raise StoreError(f"{not_a_store}. Nor is it an archive in UTF-8") from None
        yield store
    finally:
        await store.close()


def is_aside(info: RunInfo) -> bool:
    """Whether a run belongs to a session and is no turn of it: a fork, a summary or a speculation."""
    return info.session is not None and info.position is None


async def read_intact(store: Store, run_id: str) -> tuple[RunInfo, bytes]:
    """A run that has not been erased, and its events."""
    info = await find_run(store, run_id)
    [data] = await store.read([info.id])
    # Asked after the read, in case it was erased in between.
    if (await find_run(store, info.id)).erased:
        raise UsageError(f"run {run_id} has been erased, so nothing of its content is left")
    return info, data


async def verify_run(
    store: Store, run: str, keys: Sequence[StrPath] = (), anchors: Sequence[StrPath] = ()
) -> Verification:
    verifier = Verifier(keys)
    try:
        verifier.hold_to(anchors, partial=True)
        await store.dump(verifier.feed, run=run)
        verifier.finish()
    except BrokenRecord as error:
        verifier.fault(run, None, error.message)
    return verifier.result()
