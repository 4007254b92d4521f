"""What is particular to the embedded store: its file, its processes and its loops."""

import asyncio
import gc
import os
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import uvloop
from records import completed, sql, started

from pyharness.audit import verify
from pyharness.errors import BrokenRecord, Conflict, StoreError, UsageError
from pyharness.journal import open_store

PRELUDE = """
import asyncio, os, sys
from records import *
from pyharness.errors import *
from pyharness.journal import open_store
path = sys.argv[1]
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def spawn(path):
    processes = []

    def spawn(code, target=path):
        command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code), target]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes.append(subprocess.Popen(command, cwd=Path(__file__).parent, text=True, **pipes))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()
        process.communicate()


def output(process):
    text = process.stdout.read()
    assert process.wait() == 0
    return text.split()


async def test_files_are_private_and_only_the_database_is_left(path):
    path.touch(0o644)
    store = open_store(path)
    await completed(store)
    modes = [stat.S_IMODE(file.stat().st_mode) for file in path.parent.rglob("*") if file.is_file()]
    assert modes == [0o600] * 4
    await store.close()
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("content", [b"x", b"notes\n", b"notes\n" * 1000, None])
def test_a_file_that_is_not_a_store_is_left_alone(path, content):
    if content is None:
        sql(path, "CREATE TABLE theirs (x)")
    else:
        path.write_bytes(content)
    before = path.read_bytes(), path.stat().st_mode
    with pytest.raises(StoreError, match=r"runs\.db: it is not a pyharness store"):
        open_store(path)
    assert ((path.read_bytes(), path.stat().st_mode), list(path.parent.iterdir())) == (before, [path])


async def test_a_store_that_cannot_be_opened_says_why(path):
    with pytest.raises(StoreError, match="folder does not exist"):
        open_store(path / "runs.db")
    with pytest.raises(StoreError, match="no such file"):
        open_store(path, create=False)
    with pytest.raises(UsageError, match="mysql") as refusal:
        open_store("mysql://me:hunter2@db/runs")
    assert "hunter2" not in str(refusal.value)
    await open_store(path).close()
    sql(path, "PRAGMA user_version = 2")
    with pytest.raises(StoreError, match=r"format 2.*upgrade"):
        open_store(path)


@pytest.mark.parametrize("target", [":memory:", "runs.db"])
def test_a_store_outlives_its_loops_and_leaks_nothing(target, tmp_path, monkeypatch):
    def resources():
        gc.collect()
        return len(os.listdir("/dev/fd"))

    def use():
        store = open_store(target)
        ids = [run(completed(store, writes=1)) for run in (asyncio.run, uvloop.run, asyncio.run)]
        assert all(asyncio.run(store.read(ids)))

    monkeypatch.chdir(tmp_path)
    use()
    before = resources()
    for _ in range(3):
        use()
    assert resources() == before


async def test_a_killed_owner_is_dead_at_once_and_loses_nothing_flushed(path, spawn):
    owner = spawn("""
        store = open_store(path)
        journal = started(store, "job", "s", 0)
        asyncio.run(store.flush(journal))
        print(journal.data().hex())
        input()
    """)
    flushed = bytes.fromhex(owner.stdout.readline())
    store = open_store(path)
    with pytest.raises(Conflict):
        await store.claim("job")
    owner.kill()
    owner.wait()
    assert not (await store.find("job")).live
    await completed(store, session="s", position=1)
    assert (await store.claim("job", foreground=True)).data() == flushed
    await store.close()
    assert list(path.parent.iterdir()) == [path]


async def test_what_was_appended_is_stored_at_exit(path, spawn):
    output(spawn('store = open_store(path); journal = started(store, "job")'))
    assert sql(path, "SELECT alias, events FROM runs") == [("job", 2)]


async def test_processes_create_one_store_and_share_a_session(path, spawn):
    code = """
        print("ready")
        input()
        async def main():
            store, won = open_store(path), 0
            for position in range(30):
                try:
                    await completed(store, session="s", position=position)
                    won += 1
                except Conflict:
                    pass
            print(won)
        asyncio.run(main())
    """
    workers = [spawn(code) for _ in range(4)]
    assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 4
    for worker in workers:
        print(file=worker.stdin, flush=True)
    won = sum(int(output(worker)[0]) for worker in workers)
    assert sql(path, "SELECT count(*), count(DISTINCT position) FROM runs WHERE position >= 0") == [
        (won, won)
    ]
    assert won > 0
    assert await verify(path)


@pytest.mark.parametrize("memory", [False, True])
async def test_a_store_works_on_both_sides_of_a_fork(path, spawn, memory):
    code = """
        store = open_store(path)
        held = started(store, "held")
        asyncio.run(store.flush(held))
        asyncio.run(store.reserve("key", held.id, "pay#0", None))
        child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == 0
        else:
            try:
                held.append("paused", "run", "", b"{}")
            except StoreError:
                print("refused", asyncio.run(store.find("held")).live)
        run = asyncio.run(completed(store, writes=1))
        asyncio.run(store.claim(run))
        if child:
            held.append("paused", "run", "", b"{}")
            asyncio.run(store.flush(held))
            print(len(asyncio.run(store.runs())), asyncio.run(store.find("held")).status)
    """
    seen = output(spawn(code, ":memory:" if memory else path))
    assert seen == (["refused", "False", "2", "paused"] if memory else ["refused", "True", "3", "paused"])
    assert memory or await verify(path)


async def test_a_forked_child_does_not_keep_its_parent_alive(path, spawn):
    parent = spawn("""
        store = open_store(path)
        journal = started(store, "job")
        asyncio.run(store.flush(journal))
        if not os.fork():
            print("forked")
        sys.stdin.read()
    """)
    assert parent.stdout.readline() == "forked\n"
    parent.kill()
    parent.wait()
    store = open_store(path)
    assert not (await store.find("job")).live
    await store.close()


def test_a_store_is_not_disturbed_by_a_subprocess_of_uvloop(path):
    async def main():
        store = open_store(path)
        journal = started(store)
        waiting = asyncio.create_task(store.flush(journal))
        await asyncio.sleep(0)
        assert await (await asyncio.create_subprocess_exec("true")).wait() == 0  # uvloop runs the fork hooks
        await waiting
        assert (await store.find(journal.id)).live
        await completed(store)
        await store.close()

    uvloop.run(main())


async def test_a_full_disk_stops_the_run_and_loses_nothing_stored(path, spawn):
    code = """
        import resource
        async def main():
            store = open_store(path)
            journal = started(store, "job")
            await store.flush(journal)
            before = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, before[1]))
            journal.append("finished", "tool", "big#0", b"1" * 400_000)
            try:
                await store.flush(journal)
            except StoreError as error:
                print("space" in str(error), journal.stored)
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
            print((await store.claim("job")).events)
        asyncio.run(main())
    """
    assert output(spawn(code)) == ["True", "2", "2"]
    assert await verify(path)


async def test_a_broken_chain_cannot_be_claimed(path):
    store = open_store(path)
    run = await completed(store, writes=1)
    await store.close()
    sql(path, "UPDATE segments SET data = CAST(replace(data, 'paid', 'void') AS BLOB)")
    store = open_store(path)
    for refused in store.claim(run), store.erase(run=run):
        with pytest.raises(BrokenRecord, match=f"run {run}, event 3"):
            await refused
    assert not (await store.find(run)).live
    await store.close()


async def test_a_small_transition_takes_under_200_bytes(path):
    store = open_store(path)
    for _ in range(50):
        journal = started(store)
        for n in range(200):
            journal.append("finished", "node", f"ping#{n}", b'{"set":{"n":%d},"to":"pong"}' % n, 2e-6)
        await store.flush(journal, release=True)
    await store.close()
    assert path.stat().st_size / (50 * 200) < 200
