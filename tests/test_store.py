"""The store protocol, for any store. `make test-services` runs these on PostgreSQL too."""

import asyncio
import gc

import pytest
from records import completed, started

from pyharness._core import check_transition, transitions
from pyharness.errors import Conflict, IllegalTransition, StoreError, Unstorable, UsageError
from pyharness.journal import open_store, read_events


@pytest.fixture(params=[pytest.param("memory", marks=pytest.mark.sqlite), "db"])
def target(request, db):
    return ":memory:" if request.param == "memory" else db


@pytest.fixture
async def store(target):
    store = open_store(target)
    yield store
    await store.close()


@pytest.fixture
async def pair(db):
    stores = open_store(db), open_store(db)
    yield stores
    for store in stores:
        await store.close()


def test_an_illegal_move_names_the_legal_ones():
    assert transitions()["failed"] == ["retrying", "terminated"]
    assert [old for old, moves in transitions().items() if "terminated" not in moves] == ["terminated"]
    check_transition("paused", "running")
    with pytest.raises(IllegalTransition, match="from paused to completed; legal moves: running, terminated"):
        check_transition("paused", "completed")


async def test_what_is_flushed_is_read_back(store):
    journal = started(store, "order-1")
    assert journal.append("finished", "tool", "größe ü#0/x#1.2", '{"a":"é"}'.encode(), 0.25) == 2
    await store.flush(journal)
    assert (journal.status, journal.events, journal.stored) == ("running", 3, 3)
    assert await store.read([journal.id, "unknown"]) == [journal.data(), b""]
    first, _, last = read_events(journal.data())
    assert (last.seq, last.type, last.kind, last.path) == (2, "finished", "tool", "größe ü#0/x#1.2")
    assert (last.payload.decode(), last.elapsed_us) == ('{"a":"é"}', 250_000)
    info = await store.find("order-1")
    assert (info.id, info.name, info.status, info.events, info.live) == (
        journal.id,
        "desk",
        "running",
        3,
        True,
    )
    assert (info.created_us, info.updated_us) == (first.time_us, last.time_us)
    assert (await store.find(journal.id)).alias == "order-1"
    assert await store.find("order-2") is None


async def test_events_are_stored_though_nobody_flushes(store):
    tap = store.tap(1 << 20)
    for _ in range(2):
        journal = started(store)
        stored = b""
        while stored != journal.data():
            stored += b"".join(
                data for run, data in await asyncio.to_thread(tap.take, 30) if run == journal.id
            )
        assert await store.read([journal.id]) == [stored]
        await asyncio.sleep(0.08)  # lets the writer fall asleep


@pytest.mark.parametrize(
    ("event", "error"),
    [
        (("idle", "run", "", b"{}"), IllegalTransition),
        (("erased", "run", "", b"{}"), UsageError),
        (("finished", "tool", 'a"#0', b"{}"), UsageError),
        (("finished", "tool", "a\\#0", b"{}"), UsageError),
        (("finished", "tool", "a\n#0", b"{}"), UsageError),
        (("finished", "tool", "a#0", b"[\n]"), Unstorable),
        (("finished", "tool", "a#0", b""), Unstorable),
    ],
)
async def test_a_refused_event_leaves_the_journal_sound(store, event, error):
    journal = started(store)
    with pytest.raises(error):
        journal.append(*event)
    await store.flush(journal, release=True)
    assert (await store.claim(journal.id)).events == 2


async def test_large_payloads_are_kept_up_to_the_limit(store):
    journal = started(store)
    with pytest.raises(Unstorable, match="64 MiB"):
        journal.append("finished", "tool", "a#0", b"1" * (64 * 2**20 + 1))
    journal.append("finished", "tool", "a#0", b"1" * 2**21)
    await store.flush(journal)
    assert await store.read([journal.id]) == [journal.data()]


async def test_a_taken_alias_fails_only_its_own_run(store):
    journals = [started(store, alias) for alias in ("a", "a", "b")]
    first, second, third = await asyncio.gather(*map(store.flush, journals), return_exceptions=True)
    assert (first, type(second), third) == (None, Conflict, None)
    with pytest.raises(Conflict):
        journals[1].append("completed", "run", "", b"{}")
    assert await store.find(journals[1].id) is None


async def test_a_released_run_can_be_claimed_and_continued(store):
    journal = started(store)
    with pytest.raises(Conflict, match="live owner"):
        await store.claim(journal.id, steal=True)
    release = asyncio.create_task(store.flush(journal, release=True))
    await asyncio.sleep(0)
    again = await store.claim(journal.id)
    await release
    with pytest.raises(Conflict, match="released"):
        journal.append("completed", "run", "", b"{}")
    assert (again.data(), again.status, again.stored) == (journal.data(), "running", 2)
    again.append("completed", "run", "", b"{}")
    await store.flush(again, release=True)
    info = await store.find(journal.id)
    assert (info.status, info.live) == ("completed", False)
    with pytest.raises(UsageError, match="no run"):
        await store.claim("unknown")


async def test_a_dropped_journal_is_stored_and_given_up(store):
    journal = started(store)
    run = journal.id
    waiting = asyncio.create_task(store.flush(journal))
    await asyncio.sleep(0)
    waiting.cancel()
    await asyncio.wait([waiting])
    journal.append("paused", "run", "", b"{}")
    del journal, waiting
    gc.collect()
    assert (await store.claim(run)).status == "paused"


async def test_runs_are_listed_newest_first(store):
    done = await completed(store, session="s")
    running = started(store)
    await store.flush(running)

    async def listed(**filters):
        return [info.id for info in await store.runs(**filters)]

    assert await listed() == await listed(statuses=["running", "completed"]) == [running.id, done]
    assert await listed(limit=1) == await listed(statuses=["running", "paused"]) == [running.id]
    assert await listed(session="s") == await listed(statuses=["completed"]) == [done]
    assert await listed(session="s", statuses=["running"]) == []


async def test_a_session_gives_the_joined_runs_that_changed(store):
    assert await store.session("s", 0) == (None, 0, [])
    ids = [await completed(store, session="s", position=position) for position in range(3)]
    await store.flush(started(store, session="s"), release=True)  # never joins
    first, version, runs = await store.session("s", 0)
    assert (first, [(run.id, run.position) for run in runs]) == (
        ids[0],
        list(zip(ids, range(3), strict=True)),
    )
    assert await store.session("s", version) == (first, version, [])
    late = await store.claim(ids[1])
    late.append("heard", "run", "", b'"Hi"')
    await store.flush(late)
    _, newer, runs = await store.session("s", version)
    assert (newer > version, [run.id for run in runs]) == (True, [ids[1]])


async def test_a_position_is_taken_once(store):
    await completed(store, session="s")
    late = started(store, session="s")
    await store.flush(late)
    late.join(0, True)
    with pytest.raises(Conflict, match="took this turn"):
        await store.flush(late)
    info = await store.find(late.id)
    assert (info.position, info.live) == (None, False)


async def test_a_business_key_has_one_holder(store):
    a, b = started(store), started(store)
    assert await store.reserve("k", a.id, "pay#0", None) == (a.id, "pay#0")
    assert await store.reserve("k", b.id, "pay#1", None) == (a.id, "pay#0")
    assert await store.reserve("k", b.id, "pay#1", (a.id, "pay#9")) == (a.id, "pay#0")
    assert await store.reserve("k", b.id, "pay#1", (a.id, "pay#0")) == (b.id, "pay#1")


async def test_segments_are_paged_in_order_of_commit(store):
    ids = [await completed(store) for _ in range(5)]
    cursor, seen = 0, {}
    while page := await store.segments(cursor, limit=2):
        for following, run, data in page:
            assert following > cursor
            cursor, seen[run] = following, seen.get(run, b"") + data
    assert list(seen.items()) == list(zip(ids, await store.read(ids), strict=True))


async def test_a_full_tap_drops_and_counts(store):
    tap = store.tap(2000)
    for _ in range(10):
        await completed(store)
    kept = tap.take(0)
    assert 0 < sum(len(data) for _, data in kept) <= 2000
    assert len(kept) + tap.dropped == len(await store.segments(0))
    assert (tap.flushes >= 10, tap.flush_seconds > 0, tap.take(0)) == (True, True, [])


async def test_a_closed_store_says_so(store):
    journal = started(store)
    await store.close()
    assert journal.stored == 2
    with pytest.raises(StoreError, match="closed"):
        journal.append("completed", "run", "", b"{}")
    for call in store.find, store.claim:
        with pytest.raises(StoreError, match="closed"):
            await call(journal.id)


async def test_a_robbed_owner_stores_nothing_more(pair):
    ours, theirs = pair
    stale = started(ours)
    await ours.flush(stale)
    assert (await theirs.find(stale.id)).live
    with pytest.raises(Conflict, match="live owner"):
        await theirs.claim(stale.id)
    thief = await theirs.claim(stale.id, steal=True)
    stale.append("started", "tool", "pay#0", b"{}")
    with pytest.raises(Conflict, match="taken over"):
        await ours.flush(stale, release=True)
    assert await ours.read([stale.id]) == [thief.data()]
    assert (await ours.find(stale.id)).live


async def test_closing_gives_up_every_run(pair):
    ours, theirs = pair
    journal = started(ours)
    await ours.close()
    assert (await theirs.claim(journal.id)).data() == journal.data()


async def test_one_owner_executes_in_a_session(pair):
    ours, theirs = pair
    first = started(ours, session="s", position=0)
    await ours.flush(first)
    with pytest.raises(Conflict, match="executing"):
        await theirs.flush(started(theirs, session="s", position=1))
    thief = started(theirs, session="s")
    thief.join(1, True)
    await theirs.flush(thief)
    first.append("completed", "run", "", b"{}")
    with pytest.raises(Conflict, match="taken over"):
        await ours.flush(first)


async def test_a_waiting_run_blocks_its_session_only_once_claimed_to_execute(pair):
    ours, theirs = pair
    waiting = started(ours, session="s", position=0)
    waiting.append("waiting_input", "run", "", b"{}")
    await ours.flush(waiting, release=True)
    second = started(theirs, session="s", position=1)
    await theirs.flush(second)
    with pytest.raises(Conflict, match="executing"):
        await ours.claim(waiting.id, foreground=True)
    await theirs.flush(second, release=True)
    resumed = await ours.claim(waiting.id, foreground=True)
    with pytest.raises(Conflict, match=resumed.id):
        await theirs.flush(started(theirs, session="s", position=2))
