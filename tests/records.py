"""Small runs written straight to a store, for the tests of the record."""

import json


def started(store, alias=None, session=None, position=None, text="hello"):
    journal = store.begin(alias, session)
    opening = {"run_id": alias, "session": session, "kind": "agent", "version": None, "input": text}
    journal.append("initializing", "run", "desk", json.dumps(opening).encode())
    if position is not None:
        journal.join(position, False)
    journal.append("running", "run", "", b"{}")
    return journal


async def completed(store, alias=None, session=None, position=0, text="hello", writes=0):
    """Returns the run's id. Each write ends a segment."""
    journal = started(store, alias, session, None if session is None else position, text)
    for index in range(writes):
        journal.append(
            "started", "tool", f"pay#{index}", json.dumps({"effect": "write", "input": text}).encode()
        )
        await store.flush(journal)
        journal.append("finished", "tool", f"pay#{index}", b'"paid"', 0.002)
    journal.append("completed", "run", "", json.dumps({"output": text}).encode())
    await store.flush(journal, release=True)
    return journal.id
