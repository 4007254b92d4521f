"""Verification misses no change to a signed record, and the standalone script agrees with it."""

import asyncio
import functools
import importlib.util
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from records import fill, rewrite, sql

from pyharness.audit import anchor, export_archive, keygen, verify
from pyharness.journal import open_store

SCRIPT = Path(__file__).parent.parent / "scripts" / "verify_archive.py"


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    async def make():
        store = open_store(folder / "runs.db", key=folder / "key")
        await fill(store)
        await export_archive(store, folder / "runs.jsonl")
        await anchor(store, folder / "anchor", key=folder / "key")
        await store.close()

    folder = tmp_path_factory.mktemp("record")
    keygen(folder / "key")
    asyncio.run(make())
    return folder


def edited(rng, text):
    at, byte = rng.randrange(len(text)), bytes([rng.choice(b'0159aAzZ+/",[]{}\\\x00\xff')])
    return text[:at] + rng.choice([byte, b"", byte + text[at : at + 1]]) + text[at + 1 :]


def mutated(rng, lines, others):
    """`lines` with one edited, dropped, repeated, moved, stripped or brought from `others`, or cut short."""
    changed, at = list(lines), rng.randrange(len(lines))
    match rng.randrange(9):
        case 0:
            del changed[at]
        case 1:
            changed.insert(at, changed[at])
        case 2:
            changed.insert(rng.randrange(len(lines)), changed.pop(at))
        case 3:
            changed[at : at + rng.randrange(2)] = [rng.choice(others)]
        case 4:
            changed[at] = re.sub(rb'(\],".{8}"),.*', rb"\1]", changed[at])
        case 5:
            del changed[at : at + rng.randrange(2, 12)]
        case _:
            changed[at] = edited(rng, changed[at])
    return changed if changed != lines else mutated(rng, lines, others)


def runs_in(lines):
    return [run for run in b"\n".join([b"", *lines]).split(b'\n{"run":') if run]


async def test_no_change_to_an_archive_is_missed(record, tmp_path):
    spec = importlib.util.spec_from_file_location("verify_archive", SCRIPT)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    script.is_signed = functools.cache(script.is_signed)

    def script_accepts():
        try:
            script.check(archive, keys)
        except (ValueError, LookupError, TypeError):
            return False
        return True

    rng, archive, keys = (
        random.Random(7),
        Path(shutil.copy(record / "runs.jsonl", tmp_path)),
        [record / "key.pub"],
    )
    lines = archive.read_bytes().splitlines()[1:-1]
    assert script_accepts() and await verify(archive, keys=keys, anchors=[record / "anchor"])
    (key,) = (line for line in lines if line.startswith(b'{"business_key"'))
    for _ in range(2000):
        changed = mutated(rng, lines, lines)
        # A step takes its key before it starts, so a spare one proves nothing.
        if key in changed and [line for line in changed if line != key] == [
            line for line in lines if line != key
        ]:
            continue
        rewrite(archive, changed)
        # Without an anchor, only the loss of whole runs can pass.
        passes = set(runs_in(changed)) < set(runs_in(lines))
        assert (bool(await verify(archive, keys=keys)), script_accepts()) == (passes, passes), set(
            changed
        ) ^ set(lines)
        assert not passes or not await verify(archive, keys=keys, anchors=[record / "anchor"])


def change_store(rng, path, segments, runs):
    (cursor, run, seal, data), row = rng.choice(segments), rng.choice(runs)
    other = rng.choice([segment for segment in segments if segment[0] != cursor])
    match rng.randrange(8):
        case 0:
            sql(path, "DELETE FROM segments WHERE cursor = ?", cursor)
        case 1:
            sql(path, "INSERT INTO segments (run, seal, data) VALUES (?, ?, ?)", other[1], seal, data)
        case 2:
            forged = rng.choice([None, other[2], edited(rng, seal.encode()).decode("latin-1")])
            sql(
                path,
                "UPDATE segments SET seal = ? WHERE cursor = ?",
                forged if forged != seal else None,
                cursor,
            )
        case 3:
            for table, column in ("segments", "run"), ("business_keys", "run"), ("runs", "id"):
                sql(path, f"DELETE FROM {table} WHERE {column} = ?", run)
        case 4:
            column = rng.choice(["id", "alias", "name", "status", "session", "head"])
            sql(path, f"UPDATE runs SET {column} = ifnull({column}, '') || 'f' WHERE id = ?", *row)
        case 5:
            column = rng.choice(["position", "created_us", "updated_us", "events", "erased"])
            value = "NOT erased" if column == "erased" else f"ifnull({column}, 0) + {rng.choice([-7, 7])}"
            sql(path, f"UPDATE runs SET {column} = {value} WHERE id = ?", *row)
        case _:
            lines = mutated(rng, data.splitlines(), other[3].splitlines())
            sql(path, "UPDATE segments SET data = ? WHERE cursor = ?", b"\n".join([*lines, b""]), cursor)


async def test_no_change_to_a_store_is_missed(record, tmp_path):
    rng, original, path = random.Random(8), record / "runs.db", tmp_path / "runs.db"
    segments, runs = sql(original, "SELECT * FROM segments"), sql(original, "SELECT id FROM runs")
    options = {"keys": [record / "key.pub"], "anchors": [record / "anchor"]}
    assert await verify(original, **options)
    for attempt in range(1000):
        shutil.copy(original, path)
        change_store(rng, path, segments, runs)
        assert not await verify(path, **options), attempt


def test_the_script_needs_only_python_and_openssl(record, tmp_path):
    def run(key):
        command = [sys.executable, "-I", "-S", SCRIPT, record / "runs.jsonl", key]
        return subprocess.run(command, capture_output=True, text=True)

    assert run(record / "key.pub").stdout == "OK: 5 runs\n"
    refusal = run(keygen(tmp_path / "other"))
    first = json.loads((record / "runs.jsonl").read_bytes().splitlines()[1])["run"]
    assert (refusal.returncode, first in refusal.stderr, "not supplied" in refusal.stderr) == (1, True, True)
