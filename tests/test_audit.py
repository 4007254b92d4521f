"""Seals, verification, anchors, archives and erasure, as an operator and an auditor use them."""

import asyncio
import base64
import hashlib
import json
import random
import re
import shutil
import stat
import subprocess
import threading
from datetime import timedelta
from pathlib import Path

import pytest
from records import compact, completed, fill, rewrite, sql, started

from pyharness import Harness
from pyharness.audit import anchor, export_archive, import_archive, keygen, verify
from pyharness.errors import BrokenRecord, Conflict, StoreError, UsageError
from pyharness.journal import open_store, read_events

DB, KEY, KEYS, ARCHIVE = "runs.db", "audit.pem", ["audit.pem.pub"], Path("runs.jsonl")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keygen(KEY)


@pytest.fixture
async def store(folder, db):
    store = open_store(db, key=KEY)
    yield store
    await store.close()


@pytest.fixture
async def run(folder):
    """The only run of a closed store: 7 events, in segments that begin at events 0, 3 and 5."""
    store = open_store(DB, key=KEY)
    run = await completed(store, "job", writes=2)
    await export_archive(store, ARCHIVE)
    await store.close()
    assert [json.loads(seal)["seal"] for (seal,) in sql(DB, "SELECT seal FROM segments")] == [
        [0, 3],
        [3, 5],
        [5, 7],
    ]
    return run


async def first_fault(source=DB, **options):
    found = await verify(source, **{"keys": KEYS, **options})
    assert not found
    return found.faults[0]


def openssl(command):
    return subprocess.run(["openssl", *command.split()], check=True, capture_output=True).stdout


async def test_keys_are_standard_private_and_never_overwritten():
    assert stat.S_IMODE(Path(KEY).stat().st_mode) == 0o600
    assert openssl(f"pkey -in {KEY} -pubout") == Path(KEYS[0]).read_bytes()
    with pytest.raises(UsageError, match="exists already"):
        keygen(KEY)
    Path("theirs.pem").write_bytes(
        b"\xef\xbb\xbf\r\n" + openssl("genpkey -algorithm ed25519").replace(b"\n", b"\r\n")
    )
    store = open_store(":memory:", key="theirs.pem")
    await completed(store)
    assert "not supplied" in (await first_fault(store)).reason


async def test_the_wrong_kind_of_key_is_named_and_not_shown():
    with pytest.raises(UsageError, match=r"audit\.pem\.pub is not an unencrypted Ed25519 private key"):
        open_store(DB, key=KEYS[0])
    with pytest.raises(UsageError, match=r"audit\.pem is not an Ed25519 public key"):
        await verify(DB, keys=[KEY])
    with pytest.raises(UsageError, match=r"^give the path of the key's file, not the key itself$"):
        open_store(DB, key=Path(KEY).read_text())


async def test_a_verdict_says_what_was_not_checked(store, db):
    await fill(store)
    signed, unsigned = await verify(store, keys=KEYS), await verify(db)
    assert (signed.ok, signed.runs, signed.erased, signed.signed, unsigned.signed) == (
        True,
        5,
        1,
        True,
        False,
    )
    assert signed.events == sum(info.events for info in await store.runs())
    assert ("only consistency" in str(unsigned), "only consistency" in str(signed)) == (True, False)
    assert "No anchor" in str(signed)


async def test_a_key_can_be_rotated_within_a_run(run):
    keygen("new.pem")
    store = open_store(DB, key="new.pem")
    journal = await store.claim(run)
    journal.append("heard", "run", "", b'"Hi"')
    await store.close()
    assert await verify(DB, keys=[*KEYS, "new.pem.pub"])
    assert ((await first_fault()).event, (await first_fault(keys=["new.pem.pub"])).event) == (7, 0)


async def test_a_signed_run_is_not_added_to_without_a_key(run):
    store = open_store(DB)
    for refused in store.claim(run), store.erase(run=run):
        with pytest.raises(UsageError, match="is signed"):
            await refused
    await store.close()
    assert await verify(DB, keys=KEYS)


async def test_a_signed_store_takes_no_new_run_without_a_key(run):
    async with Harness(DB) as harness:
        for run_id in None, "mine":
            with pytest.raises((UsageError, Conflict), match="store is signed"):
                await harness.run(lambda: "unsigned", run_id=run_id)
    assert await verify(DB, keys=KEYS)


async def test_signing_later_does_not_vouch_for_what_came_before():
    store = open_store(DB)
    run = await completed(store)
    await store.close()
    store = open_store(DB, key=KEY)
    (await store.claim(run)).append("heard", "run", "", b'"Hi"')
    await store.close()
    assert await verify(DB)
    assert str(await first_fault()) == f"run {run}, event 0: no seal covers it"


class Device:
    """Signs with openssl, as an HSM's driver would with its own means."""

    def __init__(self):
        self.public_key, self.threads = Path(KEYS[0]).read_text(), set()

    def sign(self, message):
        self.threads.add(threading.current_thread())
        Path("message").write_bytes(message)
        return openssl(f"pkeyutl -sign -inkey {KEY} -rawin -in message")


@pytest.mark.parametrize("target", [DB, ":memory:"])
async def test_an_external_signer_is_called_off_the_loop(target):
    device = Device()
    store = open_store(target, key=device)
    await store.erase(run=await completed(store, writes=1))
    await anchor(store, "anchor", key=device)
    assert await verify(store, keys=KEYS, anchors=["anchor"])
    assert device.threads and threading.current_thread() not in device.threads
    await store.close()


@pytest.mark.parametrize(("sign", "reason"), [(lambda _: bytes(64), "not an Ed25519"), (int, "ValueError")])
async def test_a_failing_signer_stops_the_run_and_stores_nothing_unsigned(sign, reason):
    device = Device()
    device.sign = sign
    store = open_store(DB, key=device)
    with pytest.raises(StoreError, match=reason):
        await completed(store)
    assert await store.runs() == []
    await store.close()


def replacing(old, new):
    return f"UPDATE segments SET data = CAST(replace(data, '{old}', '{new}') AS BLOB)"


@pytest.mark.parametrize(
    ("statement", "event", "reason"),
    [
        (replacing("paid", "void"), 3, "payload does not match"),
        (replacing("pay#1", "pay#2"), 4, "chain"),
        ("DELETE FROM segments WHERE cursor = 2", 3, "event 5 stands in its place"),
        ("DELETE FROM segments WHERE cursor = 3", 5, "the index counts 7"),
        ("UPDATE segments SET cursor = 9 WHERE cursor = 1", 0, "event 3 stands in its place"),
        ("UPDATE segments SET seal = NULL WHERE cursor = 2", 3, "no seal"),
        ("UPDATE segments SET seal = NULL WHERE cursor = 3", 5, "no seal"),
        ("UPDATE segments SET seal = NULL", 0, "no seal"),
        ("UPDATE runs SET alias = 'other'", None, "alias"),
        ("UPDATE runs SET session = 'other'", None, "session"),
        ("UPDATE runs SET position = 0", None, "position"),
        ("UPDATE runs SET status = 'failed'", None, "status"),
        ("UPDATE runs SET name = 'other'", None, "name"),
        ("UPDATE runs SET erased = 1", None, "erased"),
        ("UPDATE runs SET pending = 1", None, "pending"),
    ],
)
async def test_tampering_is_named_by_run_and_event(run, statement, event, reason):
    sql(DB, statement)
    fault = await first_fault()
    assert (fault.run, fault.event) == (run, event)
    assert reason in fault.reason


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM runs",
        "INSERT INTO business_keys VALUES ('order-7', 'no such run', 'pay#0')",
        "UPDATE segments SET seal = CAST(data AS TEXT) || seal, data = x'' WHERE cursor = 3",
    ],
)
async def test_rows_that_would_read_otherwise_than_they_verify_are_found(run, statement):
    sql(DB, statement)
    assert "run" in (await first_fault()).reason


@pytest.mark.parametrize("change", ["DELETE FROM business_keys", "UPDATE business_keys SET key = 'order-8'"])
@pytest.mark.sqlite
async def test_a_lost_business_key_is_found(store, change):
    run = await completed(store, writes=1, once="order-7")
    await store.close()
    assert await verify(DB, keys=KEYS)
    sql(DB, change)
    assert f"run {run}, event 2: the index has lost its business key" in str(await first_fault())


async def test_a_silent_erasure_is_found(run):
    lines = ARCHIVE.read_bytes().splitlines()[1:-1]
    header, link, *_ = json.loads(lines[2])
    rewrite(ARCHIVE, [*lines[:2], compact([header, link]), *lines[3:]])
    assert str(await first_fault(ARCHIVE)).endswith(
        "event 1: its payload is missing, and no erasure is recorded"
    )


async def test_a_rebuilt_chain_is_found_by_its_seal(run):
    def text(hashed):
        return base64.b64encode(hashed.digest()).decode().rstrip("=")

    row, *items = map(json.loads, ARCHIVE.read_bytes().splitlines()[1:-1])
    head = hashlib.sha256(f"pyharness-run/1 {run}".encode())
    for event in (item for item in items if isinstance(item, list)):
        if event[0][0] == 5:
            event[3] = "void"
            event[0][6] = text(hashlib.sha256(event[2].encode() + b'"void"'))
        head = hashlib.sha256(head.digest() + compact(event[0]))
        event[1], row["head"] = text(head)[:8], text(head)
    rewrite(ARCHIVE, map(compact, [row, *items]))
    assert str(await first_fault(ARCHIVE)).endswith("event 5: its seal does not match what it signs")
    rewrite(ARCHIVE, map(compact, [row, *(item for item in items if isinstance(item, list))]))
    assert await verify(ARCHIVE)
    assert (await first_fault(ARCHIVE)).reason == "no seal covers it"


async def test_an_anchor_reveals_a_rollback_and_a_deleted_run(run):
    shutil.copy(DB, "old.db")
    store = open_store(DB, key=KEY)
    (await store.claim(run)).append("heard", "run", "", b'"Hi"')
    later = await completed(store)
    assert await anchor(store, "monday", key=KEY) == 2
    await store.erase(run=run)
    await completed(store)
    await anchor(store, "tuesday", key=KEY, previous="monday")
    await anchor(store, "stray", key=KEY)
    await export_archive(store, "part.jsonl", run=later)
    await store.close()
    assert await verify(DB, keys=KEYS, anchors=["tuesday", "monday"])
    assert "does not follow" in (await first_fault(anchors=["tuesday", "stray"])).reason
    assert await verify("part.jsonl", keys=KEYS, anchors=["monday"], partial=True)
    assert (await first_fault("part.jsonl", anchors=["monday"])).run == run

    assert await verify("old.db", keys=KEYS)
    faults = (await verify("old.db", keys=KEYS, anchors=["monday"])).faults
    assert [(fault.run, fault.event) for fault in faults] == [(run, 7), (later, 0)]
    old = open_store("old.db", key=KEY)
    (await old.claim(run)).append("heard", "run", "", b'"Something else"')
    with pytest.raises(BrokenRecord, match="not the one that was anchored"):
        await old.flush(started(old))
        await anchor(old, "wednesday", key=KEY, previous="monday")
    await old.close()
    assert not Path("wednesday").exists()


async def test_a_changed_or_foreign_anchor_is_refused(store):
    await completed(store)
    keygen("other.pem")
    await anchor(store, "foreign", key="other.pem")
    assert "not supplied" in (await first_fault(store, anchors=["foreign"])).reason
    await anchor(store, "ours", key=KEY)
    header, _, signature = Path("ours").read_bytes().splitlines(keepends=True)
    for changed in header + signature, header:
        Path("ours").write_bytes(changed)
        assert "signature of the anchor" in (await first_fault(store, anchors=["ours"])).reason


async def test_an_archive_is_json_lines_and_comes_back_the_same(store):
    await fill(store)
    journal = started(store)  # longer than a page
    for index in range(3):
        journal.append("finished", "tool", f"fetch#{index}", b"1" * 2000 + b".0" + b"0" * 700_000)
    await store.flush(journal, release=True)
    counts = []
    assert await export_archive(store, ARCHIVE, progress=counts.append) == 6
    assert stat.S_IMODE(ARCHIVE.stat().st_mode) == 0o600
    events = [item for item in map(json.loads, ARCHIVE.read_bytes().splitlines()) if isinstance(item, list)]
    assert counts[-1] == len(events) == (await verify(ARCHIVE, keys=KEYS)).events
    copy = open_store(":memory:")
    assert [await import_archive(copy, ARCHIVE, keys=KEYS) for _ in range(2)] == [6, 0]
    await export_archive(copy, "again.jsonl")
    assert Path("again.jsonl").read_bytes() == ARCHIVE.read_bytes()
    assert [info.alias for info in (await copy.session("call-1", 0))[2]] == ["turn-0", "turn-1"]


async def test_part_of_a_store_can_be_exported(store):
    await fill(store)
    assert await export_archive(store, "a", session="call-1") == 2
    assert await export_archive(store, "b", run="unfinished") == 1
    assert [(await verify(name, keys=KEYS)).runs for name in "ab"] == [2, 1]
    with pytest.raises(UsageError, match="no session 'call-9'"):
        await export_archive(store, "c", session="call-9")
    with pytest.raises(UsageError, match="exists already"):
        await export_archive(store, KEY)
    assert not [*Path().glob("c"), *Path().glob(".*")]


async def test_an_archive_survives_being_saved_on_windows(run):
    ARCHIVE.write_bytes(b"\xef\xbb\xbf" + ARCHIVE.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    copy = open_store(":memory:")
    assert await import_archive(copy, ARCHIVE, keys=KEYS) == 1
    assert await verify(copy, keys=KEYS)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda text: text[: text.rindex(b'{"end"')], "cut short"),
        (lambda text: text.replace(b"paid", b"void"), "event 3"),
        (lambda text: text.replace(b'"version":1', b'"version":2', 1), "upgrade"),
        (lambda text: text + b"[" * (67 << 20), "65 MiB"),
        (lambda text: b"[" * 5000, "not a pyharness archive"),
        (lambda text: b"", "not a pyharness archive"),
    ],
)
async def test_a_bad_archive_imports_nothing(run, change, reason):
    ARCHIVE.write_bytes(change(ARCHIVE.read_bytes()))
    copy = open_store(":memory:")
    with pytest.raises(StoreError, match=reason):
        await import_archive(copy, ARCHIVE)
    assert await copy.runs() == []


async def test_an_import_does_not_bring_back_what_was_erased(run):
    store = open_store(DB, key=KEY)
    await store.erase(run="job")
    with pytest.raises(Conflict, match="erased copy"):
        await import_archive(store, ARCHIVE)
    await store.close()


@pytest.mark.sqlite
async def test_erased_bytes_are_in_no_file_while_the_store_is_open(store):
    rng, other = random.Random(1), open_store(DB)
    secrets = [f"secret-{rng.getrandbits(64):016x}" for _ in range(300)]

    async def talk(secret):
        # Of many sizes, so that rows move between pages, and some spill out of them.
        name, text = secret + "." * rng.randrange(60), f"{secret} " * rng.choice([1, 3, 9, 30, 400])
        await completed(store, name, secret, text=text, writes=1, once=name)

    await asyncio.gather(*map(talk, secrets))
    await other.runs()
    cursor = 0
    while page := await store.segments(cursor):
        cursor = page[-1][0]
    rng.shuffle(secrets)
    for secret in secrets[:100]:
        assert await store.erase(session=secret) == 1
    assert secrets_on_disk() == set(secrets[100:])
    assert (await verify(store, keys=KEYS)).erased == 100
    notes = [read_events(data) for _, _, data in await store.segments(cursor)]
    assert [(event.type, event.payload) for (event,) in notes] == [("erased", b'{"reason":"request"}')] * 100
    await other.close()


def secrets_on_disk():
    # In another process, since closing the file here would drop SQLite's locks.
    content = subprocess.run(["cat", DB, f"{DB}-wal", f"{DB}-shm"], capture_output=True, check=True).stdout
    return set(re.findall("secret-[0-9a-f]{16}", content.decode("latin-1")))


@pytest.mark.sqlite
async def test_erasure_outwaits_a_reader_and_holds_up_no_run(store):
    secret = "secret-" + "0" * 16
    run = await completed(store, text=secret)
    reading, go_on = threading.Event(), threading.Event()
    dump = asyncio.create_task(store.dump(lambda _: (reading.set(), go_on.wait(60))))
    await asyncio.to_thread(reading.wait)
    erasure = asyncio.create_task(store.erase(run=run))
    while not (await store.find(run)).erased:
        await store.claim(await completed(store))
    await store.claim(await completed(store))
    assert (erasure.done(), secrets_on_disk()) == (False, {secret})
    go_on.set()
    assert (await dump, await erasure, secrets_on_disk()) == (None, 1, set())


async def test_erasure_takes_a_whole_session_and_frees_its_names(store):
    run = await completed(store, "turn", "s")
    await store.flush(started(store, session="s"), release=True)  # never joined, never finished
    live = started(store, session="s")
    with pytest.raises(Conflict, match="live owner"):
        await store.erase(session="s")
    await store.flush(live, release=True)
    with pytest.raises(UsageError, match="only be erased whole"):
        await store.erase(run=run)
    with pytest.raises(UsageError, match="exactly one"):
        await store.erase()
    assert [await store.erase(session="s") for _ in range(2)] == [3, 0]
    assert (await store.session("s", 0), await store.find("turn")) == ((None, 0, []), None)
    assert [(info.erased, info.status) for info in await store.runs()][1:] == [
        (True, "terminated"),
        (True, "completed"),
    ]
    assert [event.payload for event in read_events(*await store.read([run]))][:-1] == [None] * 4
    with pytest.raises(UsageError, match="was erased"):
        await store.claim(run)
    await completed(store, "turn", "s")
    assert await verify(store, keys=KEYS)


async def test_retention_keeps_a_session_with_a_recent_or_live_run(store):
    old = [await completed(store), await completed(store, session="old")]
    await completed(store, session="recent")
    live = started(store, session="live")
    await store.flush(live)
    assert await store.erase(older_than=timedelta(days=1)) == 0
    clock = asyncio.get_running_loop().time
    cutoff = clock()
    await asyncio.sleep(0.5)
    await completed(store, session="recent", position=1)
    assert await store.erase(older_than=timedelta(seconds=clock() - cutoff)) == 2
    assert [info.id for info in await store.runs() if info.erased] == old[::-1]
