"""What a request to erase means, whatever the store. A session is only ever erased whole."""

import time
from datetime import timedelta
from typing import TypeAlias

from pyharness.errors import UsageError
from pyharness.journal.store import Store

Subject: TypeAlias = tuple[str | None, str | None]  # a session, or else the id of a run that has none
AT_ONCE = 64  # subjects in one transaction, which others' flushes wait for


def forks_of(run: str) -> str:
    """The session that holds the forks of a run that has none, so that they can be erased with it."""
    return f"forks/{run}"


async def choose(
    store: Store, session: str | None, run: str | None, older_than: timedelta | None
) -> tuple[list[Subject], int | None]:
    """The subjects that were named, or else the time before which they have expired."""
    if [session, run, older_than].count(None) != 2:
        raise UsageError("erase takes exactly one of session=, run= and older_than=")
    if older_than is not None:
        if not isinstance(older_than, timedelta) or older_than < timedelta(0):
            raise UsageError("older_than= takes a timedelta that is not negative")
        return [], max(0, time.time_ns() // 1000 - older_than // timedelta(microseconds=1))
    if run is None:
        return [(session, None)], None
    found = await store.find(run)
    if found is not None and found.session is not None:
        raise UsageError(f"run {found.id} is part of a session, which can only be erased whole")
    return [] if found is None else [(forks_of(found.id), None), (None, found.id)], None
