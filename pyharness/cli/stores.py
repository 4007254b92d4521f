"""Opens the store that a command line names."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pyharness.errors import UsageError
from pyharness.journal import Store, open_store


def check_exists(target: str) -> None:
    if "://" not in target and not os.path.exists(target):
        raise UsageError(f"there is no such file as {target}: give the path of a store")


@asynccontextmanager
async def opened(target: str, *, key: str | None = None, create: bool = False) -> AsyncIterator[Store]:
    if not create:
        check_exists(target)
    store = open_store(target, key=key, create=create)
    try:
        yield store
    finally:
        await store.close()
