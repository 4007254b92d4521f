"""What is particular to PostgreSQL. With --postgresql, the tests of any store run on it too."""

import asyncio
import contextlib
import json
import logging
import re
import signal
import subprocess
import sys
import textwrap
import traceback
from collections import Counter

import psycopg
import pytest
from records import completed, fill, started
from test_docs import ROOT, run_page
from workers import Workers, until

from pyharness import Agent, Harness, tool
from pyharness.audit import export_archive, import_archive, keygen, verify
from pyharness.cli import main
from pyharness.errors import Conflict, StoreError, UsageError
from pyharness.integrations.postgres import PostgresStore
from pyharness.journal import open_store
from pyharness.testing import ScriptedEndpoint


@pytest.fixture
def db(database):
    return database


@pytest.fixture
async def opened(db):
    stores = []

    def opened(url=db, **options):
        stores.append(PostgresStore(url, **options))
        return stores[-1]

    yield opened
    for store in stores:
        await store.close()


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as admin:
        cursor = admin.execute(statement)
        return cursor.fetchall() if cursor.description else None


async def restart(cluster):
    await asyncio.to_thread(cluster.stop)
    await asyncio.to_thread(cluster.start)


class Relay:
    """Between a store and the test's server. It runs on the loop, so a call that blocked the loop hangs."""

    def __init__(self):
        self.lose_answer_to = None  # once, to a request with these bytes
        self.up = True
        self._writers = []

    def cut(self):
        self.up = False
        for writer in self._writers:
            writer.close()

    async def serve(self, port, client, to_client):
        server, to_server = await asyncio.open_connection("127.0.0.1", port)
        self._writers += [to_client, to_server]
        doomed = False

        async def carry(reader, writer):
            nonlocal doomed
            with contextlib.suppress(ConnectionError):
                while self.up and (data := await reader.read(1 << 16)) and not (doomed and reader is server):
                    if reader is client and self.lose_answer_to and self.lose_answer_to in data:
                        doomed, self.lose_answer_to = True, None
                    writer.write(data)
            writer.close()

        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(carry(client, to_server), carry(server, to_client))


@pytest.fixture
async def relay(cluster, db):
    relay = Relay()
    async with await asyncio.start_server(
        lambda *ends: relay.serve(cluster.port, *ends), "127.0.0.1"
    ) as server:
        relay.url = db.replace(f":{cluster.port}/", f":{server.sockets[0].getsockname()[1]}/")
        yield relay
        relay.cut()


async def test_workers_share_sessions_through_a_kill_a_freeze_and_a_restart(cluster, db, opened, tmp_path):
    async def order(worker, name, session):
        worker.stdin.write(json.dumps([name, session]).encode() + b"\n")
        return json.loads(await worker.stdout.readline())[1]

    async def keep_ordering(worker):
        while ordering:
            name = f"order-{len(sessions)}"
            sessions[name] = f"call-{len(sessions) % 3}"
            answers[name] = await order(worker, name, sessions[name])

    async def more_orders():
        enough = len(answers) + 20
        await until(lambda: len(answers) >= enough)

    sessions, answers, ordering = {}, {}, True
    async with Workers(db, tmp_path) as workers:
        killed, frozen, *steady = [await workers.start() for _ in range(4)]
        traffic = asyncio.gather(*map(keep_ordering, steady))
        await more_orders()

        workers.hold("pay-cut.rest")
        killed.stdin.write(b'["cut", "call-0"]\n')
        await workers.reached("pay-cut.rest")
        killed.kill()
        await more_orders()

        let_go = workers.hold("check-stale")
        stale = asyncio.create_task(order(frozen, "stale", "call-1"))
        await workers.reached("check-stale")
        frozen.send_signal(signal.SIGSTOP)
        let_go()
        await more_orders()
        assert await order(await workers.start(), "stale", "call-1") == "completed"
        frozen.send_signal(signal.SIGCONT)
        assert await stale == "conflict"

        await restart(cluster)
        await more_orders()
        ordering = False
        await traffic
        assert await order(frozen, "cut", "call-0") == "waiting_input"

    assert set(answers.values()) == {"completed"}
    paid = [f"{name}.{part}" for name in [*answers, "cut", "stale"] for part in ("deposit", "rest")]
    assert Counter(workers.ledger()) == Counter(paid)
    async with Harness(db) as harness:
        assert {info.alias for info in await harness.store.runs(statuses=["completed"])} == {
            *answers,
            "stale",
        }
        assert [(each.run_id, each.kind) for each in await harness.pending()] == [("cut", "unknown")]
    found = await verify(db, keys=workers.keys)
    assert (found.faults, found.runs) == ((), len(answers) + 2)


async def test_messages_at_the_same_instant_are_served_in_turn(db):
    with ScriptedEndpoint() as server:
        server.add(*["Noted."] * 24)
        agent = Agent("desk", server.endpoint)
        async with Harness(db) as a, Harness(db) as b, Harness(db) as c:
            for turn in range(8):
                runs = [harness.run(agent, f"{turn} {n}", session="s") for n, harness in enumerate((a, b, c))]
                assert [result.output for result in await asyncio.gather(*runs)] == ["Noted."] * 3
        assert [len(request["messages"]) for request in server.requests] == list(range(1, 48, 2))
    assert await verify(db)


async def test_messages_with_ids_keep_their_order_and_their_words_though_cancelled(harness, server):
    server.add("Noted.")
    agent = Agent("desk", server.endpoint)
    for index in range(20):
        harness.start(agent, str(index), session="s", run_id=None if index % 3 else str(index)).cancel()
    await harness.run(agent, "20", session="s")
    said = " ".join(message["content"] for message in server.requests[0]["messages"])
    assert re.findall(r"\d+", said) == [str(index) for index in range(21)]


async def test_one_id_given_to_two_workers_at_once_runs_once(db, server):
    server.add("Noted.", "Again.")
    agent = Agent("desk", server.endpoint)
    async with Harness(db) as a, Harness(db) as b:
        runs = [harness.run(agent, "Hello", session="s", run_id="1") for harness in (a, b)]
        results = await asyncio.gather(*runs, return_exceptions=True)
    assert {each.output for each in results if not isinstance(each, Conflict)} == {"Noted."}
    assert len(server.requests) == 1


async def test_many_stores_make_the_tables_at_once(opened):
    runs = await asyncio.gather(*(completed(opened()) for _ in range(8)))
    assert sorted(info.id for info in await opened().runs()) == sorted(runs)


async def test_a_role_needs_only_a_schema_of_its_own(cluster, db, opened):
    sql(
        db,
        f"CREATE ROLE desk LOGIN PASSWORD '{cluster.password}'; CREATE SCHEMA pyharness AUTHORIZATION desk",
    )
    sql(db, f"CREATE ROLE auditor LOGIN PASSWORD '{cluster.password}' IN ROLE pg_read_all_data")
    await fill(opened(db.replace("postgres:", "desk:")))
    assert (await verify(db.replace("postgres:", "auditor:"))).runs == 5


async def test_a_database_that_is_no_store_of_this_format_is_refused(cluster, db, opened):
    with pytest.raises(StoreError, match="no pyharness store"):
        await opened(create=False).runs()
    await completed(opened())
    sql(db, "UPDATE pyharness.format SET version = 2")
    with pytest.raises(StoreError, match=r"format 2.*upgrade"):
        await completed(opened())
    with pytest.raises(StoreError, match="UTF8"):
        await opened(cluster.database("-E", "LATIN1", "-T", "template0")).runs()


@pytest.mark.parametrize(
    "password", ["hunter2", "a@hunter2", "1/hunter2", "hunter2/a", "hunter2%zz", "a?hunter2"]
)
async def test_a_wrong_password_is_in_no_error_log_or_repr(cluster, db, password, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "psycopg")
    shown = []
    with pytest.raises((StoreError, UsageError), match=r"authentication failed|percent-encoded") as raised:
        async with Harness(db.replace(cluster.password, password)) as harness:
            shown += [repr(harness.store), repr(vars(harness.store))]
            await completed(harness.store)
    assert "hunter2" not in "".join([*shown, *traceback.format_exception(raised.value), caplog.text])


def test_a_missing_extra_is_named(db):
    code = "import sys; sys.modules['psycopg'] = None; from pyharness.cli import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", code, "runs", db], capture_output=True, text=True)
    assert (done.returncode, 'pip install ".[postgres]"' in done.stderr) == (2, True)


def test_every_verb_takes_the_url(cluster, db, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    keygen("audit.pem")
    commands = f"""demo --store {db}
        runs {db}
        show {db}
        verify {db}
        anchor {db} first.anchor --key audit.pem
        pending {db}
        report {db}
        dataset {db} cases.jsonl
        export {db} runs.jsonl
        import {cluster.database()} runs.jsonl
        erase {db} --older-than 0h
        verify {db} --anchor first.anchor"""
    assert [main(command.split()) for command in commands.splitlines()] == [0] * 12
    written = [path.read_text() for path in tmp_path.iterdir() if path.is_file()]
    assert cluster.password not in "".join([*capsys.readouterr(), *written])


async def test_a_name_that_cannot_be_kept_fails_only_its_own_run(opened):
    store = opened()
    with pytest.raises(UsageError, match="NUL"):
        started(store, session="a\0b")
    with pytest.raises(UsageError, match="NUL"):
        await store.find("a\0b")
    name = "'); DROP TABLE runs; -- %s \\u0000 \"é🙂"
    await completed(store, name, name, once=name, writes=1)
    assert (await store.find(name)).session == name


async def test_a_record_moves_between_the_stores_byte_for_byte(opened, tmp_path):
    keys, embedded = [keygen(tmp_path / "key")], open_store(":memory:", key=tmp_path / "key")
    await fill(embedded)
    await export_archive(embedded, tmp_path / "a")
    assert [await import_archive(opened(), tmp_path / "a", keys=keys) for _ in range(2)] == [5, 0]
    await export_archive(opened(), tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    await opened(key=tmp_path / "key").erase(session="call-1")
    with pytest.raises(Conflict, match="erased copy"):
        await import_archive(opened(), tmp_path / "a")


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE pyharness.segments SET data = decode(replace(encode(data, 'escape'), 'pa', 'vo'), 'escape')",
        "DELETE FROM pyharness.segments WHERE cursor = 2",
        "UPDATE pyharness.runs SET status = 'failed'",
        "DELETE FROM pyharness.runs",
        "DELETE FROM pyharness.business_keys",
    ],
)
async def test_tampering_is_found(db, opened, statement):
    await completed(opened(), writes=1, once="order-7")
    assert await verify(db)
    sql(db, statement)
    assert not await verify(db)


async def test_erased_bytes_leave_the_tables_files_at_vacuum_full(db, opened):
    def in_files():
        sql(db, "CHECKPOINT")
        query = """SELECT bool_or(position('secret-7' IN pg_read_binary_file(pg_relation_filepath(oid))) > 0)
            FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'i', 't')"""
        return sql(db, query)[0][0]

    store = opened()
    await completed(store, "secret-7", "secret-7", text="secret-7", writes=1, once="secret-7")
    sql(db, "ANALYZE")
    await store.erase(session="secret-7")
    assert sql(db, "SELECT attname FROM pg_stats AS s WHERE s::text LIKE '%secret-7%'") == []
    assert in_files()
    sql(db, "VACUUM FULL pyharness.runs, pyharness.segments, pyharness.business_keys")
    assert not in_files()


@pytest.mark.parametrize("release", [False, True])
async def test_a_commit_whose_answer_is_lost_is_stored_once(relay, opened, release):
    store = opened(relay.url)
    journal = started(store, "job", "s", 0)
    relay.lose_answer_to = b"initializing"
    await store.flush(journal, release=release)
    assert relay.lose_answer_to is None
    assert await store.read([journal.id]) == [journal.data()]
    assert (await store.find("job")).live is not release


async def test_a_claim_whose_answer_is_lost_is_not_a_conflict_with_itself(relay, opened):
    store = opened(relay.url)
    run = await completed(store)
    relay.lose_answer_to = b"pyharness.claim"
    journal = await store.claim(run)
    journal.append("heard", "run", "", b"{}")
    await store.flush(journal, release=True)
    assert (relay.lose_answer_to, (await store.find(run)).events) == (None, 4)


async def test_a_run_outlasts_a_restart_and_nobody_takes_it_meanwhile(cluster, opened):
    ours, theirs = opened(), opened()
    journal = started(ours)
    await ours.flush(journal)
    await restart(cluster)
    with pytest.raises(Conflict, match="live owner"):
        await theirs.claim(journal.id)
    journal.append("completed", "run", "", b"{}")
    await ours.flush(journal, release=True)
    assert await theirs.read([journal.id]) == [journal.data()]


async def test_a_long_outage_stops_the_run_and_leaves_it_free_to_resume(relay, opened):
    store = opened(relay.url, patience=0.2)
    journal = started(store)
    await store.flush(journal)
    relay.cut()
    journal.append("started", "tool", "pay#0", b"{}")
    with pytest.raises(StoreError, match="cannot reach"):
        await store.flush(journal)
    relay.up = True
    assert (await store.claim(journal.id)).events == 2


async def test_an_owner_that_was_cut_off_cannot_use_a_business_key_that_it_lost(relay, opened):
    paid = []

    @tool(once=lambda order: order)
    async def pay(order: str) -> None:
        """Pay for an order."""
        paid.append(order)

    class CutOff(PostgresStore):
        async def reserve(self, *arguments):
            holder = await super().reserve(*arguments)
            relay.cut()
            return holder

    store = CutOff(relay.url)
    async with Harness(store) as ours, Harness(opened()) as theirs:
        first = ours.start(pay, "7", run_id="first")
        await until(lambda: not relay.up)
        while (await theirs.store.find("first")).live:
            await asyncio.sleep(0.01)
        assert (await theirs.run(pay, "7")).status == "completed"
        relay.up = True
        with pytest.raises(Conflict):
            await first
    await store.close()
    assert paid == ["7"]


async def test_commits_go_on_after_a_refused_erasure(opened):
    store = opened()
    for _ in range(8):
        await store.erase(run=await completed(store))
    live = started(store, session="s")
    with pytest.raises(Conflict):
        await store.erase(session="s")
    live.append("completed", "run", "", b"{}")
    await store.flush(live)
    assert live.stored == 3


async def test_a_commit_too_large_for_one_statement_is_stored_whole(opened):
    store = opened()
    journals = [started(store) for _ in range(3)]
    for journal in journals:
        journal.append("finished", "tool", "fetch#0", b"1" * (30 << 20))
    await asyncio.gather(*map(store.flush, journals))
    assert await store.read([each.id for each in journals]) == [each.data() for each in journals]


async def test_an_idle_owner_keeps_its_runs_for_many_leases(db, opened):
    store = opened(lease=1)
    journal = started(store)
    await store.flush(journal)
    backends = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock'"
    before = sql(db, backends)
    await asyncio.sleep(2.5)
    assert sql(db, backends) == before != []


async def test_a_worker_that_hangs_in_a_transaction_holds_the_others_up_for_only_its_lease(opened, tmp_path):
    class Hanging:
        public_key = keygen(tmp_path / "key").read_text()

        def sign(self, message):
            loop.call_soon_threadsafe(hanging.set)
            asyncio.run_coroutine_threadsafe(served.wait(), loop).result()
            raise RuntimeError

    loop, hanging, served = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    store = opened(key=tmp_path / "key")
    await completed(store, session="s")
    erasure = asyncio.create_task(opened(key=Hanging(), lease=0.5).erase(session="s"))
    await hanging.wait()
    await completed(store, session="s", position=1)
    served.set()
    with pytest.raises(StoreError):
        await erasure
    assert [info.erased for info in await store.runs()] == [False, False]


@pytest.mark.parametrize("ending", ["commit", "rollback"])
async def test_a_segment_that_commits_late_is_not_skipped(db, opened, ending):
    store = opened()
    await completed(store)
    [(cursor, _, _)] = await store.segments(0)
    with psycopg.connect(db) as slow:
        slow.execute("INSERT INTO pyharness.segments (run, data) VALUES ('late', '')")
        run = await completed(store)
        page = asyncio.create_task(store.segments(cursor))
        for _ in range(5):
            await completed(store)  # the reader holds up no writer
        assert not page.done()
        getattr(slow, ending)()
    seen = [run for _, run, _ in await page]
    assert seen[: seen.index(run) + 1] == ["late", run][ending == "rollback" :]


async def test_a_forked_child_is_an_owner_of_its_own_and_does_not_keep_its_parent_alive(db, opened):
    code = """
        import asyncio, os, sys
        from records import *
        from pyharness.journal import open_store
        store = open_store(sys.argv[1])
        held = started(store, "parent")
        asyncio.run(store.flush(held))
        asyncio.run(store.runs())
        if child := os.fork() == 0:
            held = started(store, "child")
        held.append("paused", "run", "", b"{}")
        asyncio.run(store.flush(held))
        os.write(1, asyncio.run(store.find(held.id)).status.encode())
        sys.stdin.read()
    """
    command = [sys.executable, "-c", textwrap.dedent(code), db]
    with subprocess.Popen(
        command, cwd=ROOT / "tests", stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        assert parent.stdout.read(12) == b"paused" * 2
        store = opened()
        assert [info.live for info in await store.runs()] == [True, True]
        parent.kill()
        while (await store.find("parent")).live:
            await asyncio.sleep(0.01)
        assert (await store.find("child")).live


def test_the_examples_run(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNS_URL", db)
    run_page(ROOT / "docs/postgresql.md", monkeypatch)
