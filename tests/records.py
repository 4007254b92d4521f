"""Small runs written straight to a store, for the tests of the record."""

import contextlib
import json
import sqlite3


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def started(store, alias=None, session=None, position=None, text="hello"):
    journal = store.begin(alias, session)
    opening = {"run_id": alias, "session": session, "kind": "agent", "version": None, "input": text}
    journal.append("initializing", "run", "desk", compact(opening))
    if position is not None:
        journal.join(position, False)
    journal.append("running", "run", "", b"{}")
    return journal


async def completed(store, alias=None, session=None, position=0, text="hello", writes=0, once=None):
    """Returns the run's id. Each write ends a segment, and holds the business key `once`."""
    journal = started(store, alias, session, None if session is None else position, text)
    for index in range(writes):
        start = {"effect": "write", "input": text}
        if once is not None:
            await store.reserve(once, journal.id, f"pay#{index}", None)
            start["once"] = once
        journal.append("started", "tool", f"pay#{index}", compact(start))
        await store.flush(journal)
        journal.append("finished", "tool", f"pay#{index}", b'"paid"', 0.002)
    journal.append("completed", "run", "", compact({"output": text}))
    await store.flush(journal, release=True)
    return journal.id


async def fill(store):
    """Runs of every shape: in a session, named, unfinished, holding a business key, and erased."""
    for position in range(2):
        await completed(store, f"turn-{position}", "call-1", position, writes=2)
    await completed(store, once="order-7", text='é "quoted" \\ \n', writes=1)
    unfinished = started(store, "unfinished")
    unfinished.append("started", "tool", "pay#0", b'{"effect":"write"}')
    await store.flush(unfinished, release=True)
    await completed(store, "gone", "call-2", writes=1)
    await store.erase(session="call-2")


def sql(path, statement, *values):
    """Runs a statement behind the back of a store, which must be closed."""
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("PRAGMA synchronous = OFF")
        return db.execute(statement, values).fetchall()


def rewrite(archive, lines):
    """Replaces the lines of an archive's runs, and mends its last line as a forger would."""
    header = archive.read_bytes().partition(b"\n")[0]
    text = b"".join(line + b"\n" for line in lines)
    archive.write_bytes(b'%s\n%s{"end":true,"lines":%d}\n' % (header, text, text.count(b"\n")))
