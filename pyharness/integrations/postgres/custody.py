"""Work on whole runs: copying them out, copying them in, and erasing them."""

import json
from collections.abc import Callable, Sequence

from pyharness._core import Outbox, key_line, row_line, run_info, segment_lines, split_run, strip_events
from pyharness.errors import BrokenRecord, Conflict
from pyharness.integrations.postgres.link import Db
from pyharness.integrations.postgres.writer import lines_of
from pyharness.journal.erasure import Subject

PAGE = 1 << 20
# One statement, and so one moment. Each run gives its row, then its segments, then its business keys.
_DUMP = """SELECT r.run, part.* FROM (SELECT * FROM pyharness.runs WHERE {} ORDER BY run) AS r, LATERAL (
        SELECT 0 AS kind, 0::bigint AS cursor, pyharness.archived(r::pyharness.runs) COLLATE "C" AS text,
            NULL::text AS step, NULL::bytea AS data
        UNION ALL SELECT 1, cursor, seal, NULL, data FROM pyharness.segments WHERE run = r.run
        UNION ALL SELECT 2, 0, key, step, NULL FROM pyharness.business_keys WHERE run = r.run
    ) AS part ORDER BY r.run, kind, cursor, text"""
_STRAYS = """SELECT run
    FROM (SELECT run FROM pyharness.segments UNION ALL SELECT run FROM pyharness.business_keys) AS s
    WHERE NOT EXISTS (SELECT FROM pyharness.runs WHERE run = s.run) LIMIT 1"""
_PUT = """SELECT pyharness.put(jsonb_populate_record(NULL::pyharness.runs,
    %s::jsonb || jsonb_build_object('epoch', %s::bigint, 'executing', false)), %b, %s)"""
EXPIRED = """SELECT session, NULL FROM pyharness.runs WHERE session IS NOT NULL
    GROUP BY session HAVING max(updated_us) < %(before)s
    UNION ALL SELECT NULL, run FROM pyharness.runs
    WHERE session IS NULL AND NOT erased AND updated_us < %(before)s"""


def dump(db: Db, subject: Subject, sink: Callable[[bytes], None]) -> None:
    session, only = subject
    where = "session = %s" if session is not None else "run = %s" if only is not None else "%s::text IS NULL"
    page = bytearray()
    rows = db.cursor(binary=True).stream(_DUMP.format(where), [only if session is None else session])
    for run, kind, _, text, step, data in rows:
        if kind == 1:
            page += segment_lines(run, data, text)
        else:
            page += row_line(text) if kind == 0 else key_line(text, step)
        if len(page) >= PAGE:
            sink(bytes(page))
            page.clear()
    if page:
        sink(bytes(page))
    if subject == (None, None) and (stray := db.execute(_STRAYS).fetchone()):
        raise BrokenRecord(f"run {stray[0]} has rows in the store, and is missing from the index")


def load(db: Db, texts: Sequence[bytes]) -> int:
    runs, new = [split_run(text) for text in texts], 0
    infos = [run_info(row, False) for row, _, _ in runs]
    query = """SELECT run, pyharness.archived(r) FROM pyharness.runs AS r
        WHERE run = %s OR alias = %s OR (session = %s AND position = %s)"""
    with db.transaction():
        names = [name for info in infos for name in (info.session or info.id, info.alias)]
        db.execute("SELECT pyharness.lock(%s::text[])", [names])
        for info, (row, segments, keys) in zip(infos, runs, strict=True):
            clash = f"run {info.id} cannot be imported: the store has"
            held: dict[str, str] = dict(
                db.execute(query, [info.id, info.alias, info.session, info.position]).fetchall()
            )
            if info.id in held:
                if json.loads(held[info.id]) == json.loads(row):
                    continue
                raise Conflict(f"{clash} an earlier, a later or an erased copy of it")
            if held:
                raise Conflict(f"{clash} another run with its alias or its place in the session")
            for data, seal in segments:
                db.execute(_PUT, [row, 0, data, seal])
            for key, step in keys:
                if reserve(db, key, (info.id, step), None)[0] != info.id:
                    raise Conflict(f"{clash} another run with one of its business keys")
            new += 1
    return new


def reserve(db: Db, key: str, step: tuple[str, str], replacing: tuple[str, str] | None) -> tuple[str, str]:
    query = "SELECT run, step FROM pyharness.reserve(%s, %s, %s, %s, %s)"
    holder = db.execute(query, [key, *step, *(replacing or (None, None))]).fetchone()
    if holder is None:
        raise Conflict(f"run {step[0]} is not in the store, so it can hold no business key")
    return holder[0], holder[1]


def erase(db: Db, outbox: Outbox, me: int, subject: Subject, before_us: int | None) -> int:
    """Counts the runs. With `before_us`, a subject that is in use or newer is passed over."""
    query = """SELECT pyharness.archived(r), pyharness.alive(owner, %s), epoch FROM pyharness.runs AS r
        WHERE (session = %s OR run = %s) AND NOT erased"""
    with db.transaction():
        db.execute("SELECT pyharness.lock(ARRAY[%s, %s]::text[])", subject)
        runs = [(run_info(row, live), row, epoch) for row, live, epoch in db.execute(query, [me, *subject])]
        for info, _, _ in runs:
            if before_us is not None and (info.live or info.updated_us >= before_us):
                return 0
            if info.live:
                raise Conflict(f"run {info.id} has a live owner; erase it when it has ended")
        for info, row, epoch in runs:
            reason = "request" if before_us is None else "retention"
            erased, last = outbox.erasure(row, lines_of(db, info.id), reason)
            segments = db.execute(
                "SELECT data, cursor FROM pyharness.segments WHERE run = %s", [info.id], binary=True
            )
            db.cursor().executemany(
                "UPDATE pyharness.segments SET data = %b WHERE cursor = %s",
                [(strip_events(data), cursor) for data, cursor in segments],
            )
            db.execute(_PUT, [erased, epoch + 1, *last])
            db.execute("DELETE FROM pyharness.business_keys WHERE run = %s", [info.id])
    return len(runs)
