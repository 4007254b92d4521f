"""Events, and the stores that keep them."""

import os

from pyharness._core import Event, Journal, RunInfo, read_events
from pyharness.errors import UsageError
from pyharness.journal.keys import ExternalSigner, Key
from pyharness.journal.sqlite import SqliteStore
from pyharness.journal.store import Store

__all__ = [
    "Event",
    "ExternalSigner",
    "Journal",
    "Key",
    "RunInfo",
    "SqliteStore",
    "Store",
    "open_store",
    "read_events",
]


def open_store(target: str | os.PathLike[str], *, key: Key | None = None, create: bool = True) -> Store:
    """Open the store at a path, a postgresql:// URL or ":memory:". With `key`, each flush is signed."""
    scheme, is_url, _ = os.fspath(target).partition("://")
    if is_url and scheme in ("postgresql", "postgres"):
        from pyharness.integrations.postgres import PostgresStore

        return PostgresStore(os.fspath(target), key=key, create=create)
    if is_url:
        # The rest of a URL may hold a password.
        raise UsageError(f"there is no store for {scheme}:// URLs; give a path, postgresql:// or ':memory:'")
    return SqliteStore(target, key=key, create=create)
