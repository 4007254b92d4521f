"""Readers of outside bytes give a result or a typed error, whatever is done to real input.

`PYHARNESS_FUZZ=120` gives each test that many seconds of CPU, and `PYHARNESS_FUZZ_SEED` other inputs.
A failure prints its input.
"""

import contextlib
import itertools
import json
import os
import random
import re
import time
from pathlib import Path

import pytest
from model.raw_http import HEAD, LAST_CHUNK, chunk, parse
from records import fill

from pyharness._core import Reply, call_result, read_events, read_run, read_steps
from pyharness.audit import export_archive, import_archive, verify
from pyharness.errors import HarnessError
from pyharness.journal import open_store

HERE = Path(__file__).parent
SECONDS = float(os.environ.get("PYHARNESS_FUZZ", "0"))
pytestmark = pytest.mark.timeout(120 + 20 * SECONDS)

VALUES = [
    *b'null true 0 -1 1.5 1e999 "" [] {} [null] [{}] "\\ud800" "\\u0000" "<think>" "</think>"'.split(),
    *(b"%d" % (2**bits - 1) for bits in (31, 32, 59, 63, 64, 200)),
    b"[" * 500 + b"]" * 500,
    '"é😀"'.encode(),
]
NOISE = [*VALUES, b"\n", b"\r", b"\r\n", b"\n\n", b"\xff", b"\xc3", b"\0", b"\xef\xbb\xbf", b'"', b"\\", b","]
TOKEN = re.compile(rb'"(?:[^"\\\n]|\\.)*"|-?\d+|true|false|null|\{[^{}\n]*\}|\[[^\[\]\n]*\]')


def mutate(rng, data, other):
    """Most changes swap whole JSON values or lines, which gets past the outer syntax."""
    start = rng.randrange(len(data) + 1)
    end = start + rng.choice([0, 1, 1, 4, 50])
    lines = data.splitlines(keepends=True) or [b""]
    match rng.randrange(8):
        case 0:
            return data[:start] + rng.choice([*NOISE, rng.randbytes(1), b""]) + data[end:]
        case 1:
            return data[:start] + rng.choice([b"", other[rng.randrange(len(other)) :]])
        case 2:
            lines.insert(rng.randrange(len(lines)), rng.choice(lines + other.splitlines(keepends=True)))
        case 3:
            moved = lines.pop(rng.randrange(len(lines)))
            lines.insert(rng.randrange(len(lines) + 1), rng.choice([moved, b""]))
        case _:
            if found := rng.choice(list(TOKEN.finditer(data)) or [None]):
                value = rng.choice(rng.choice([VALUES, TOKEN.findall(other) or VALUES]))
                return data[: found.start()] + value + data[found.end() :]
    return b"".join(lines)


@pytest.fixture
def mutants():
    last = None

    def mutants(seeds, count):
        nonlocal last
        rng, end = random.Random(os.environ.get("PYHARNESS_FUZZ_SEED", "0")), time.process_time() + SECONDS
        for number in itertools.count():
            if number >= count and time.process_time() >= end:
                last = f"{number:,} inputs passed"
                return
            data = rng.choice(seeds)
            for _ in range(rng.choice([0, 1, 1, 1, 1, 1, 2, 2, 3, 8])):
                data = mutate(rng, data, rng.choice(seeds))
            last = data
            yield rng, data

    yield mutants
    print(last if isinstance(last, str) else f"The failing input: {last!r}")


def outcome(pieces):
    reply, failure, heard = parse(pieces)
    if reply is None:
        return failure and failure[0], None
    assert json.loads(reply.message)["role"] == "assistant"
    assert Reply.decode(reply.encode()).text == reply.text
    assert heard.all("text").endswith(reply.text)  # A lone </think> takes back what was heard before it.
    calls = [call[1:] for call in reply.calls]
    return (failure[0], None) if failure else ("reply", (reply.text, reply.reasoning, calls))


def test_any_response_has_one_outcome_however_it_is_split(mutants):
    captures = [path.read_bytes() for path in sorted(HERE.glob("wire/*/*.http"))]
    bodies = [b"".join(re.findall(rb"data: .*\n\n", each)) for each in captures]
    seen = set()
    for rng, data in mutants([each for each in captures + bodies * 2 if each], 3000):
        if not data.startswith(b"HTTP"):
            data = HEAD + chunk(data) + LAST_CHUNK
        cuts = [0, *sorted(rng.choices(range(len(data)), k=rng.choice([1, 5, 50]))), len(data)]
        whole = outcome([data])
        split = outcome([data[start:end] for start, end in itertools.pairwise(cuts)])
        # A head that is both bad and unfinished may be refused for either reason.
        assert split == whole or (b"\r\n\r\n" not in data and {split[0], whole[0]} == {"cut", "malformed"})
        seen.add(whole[0])
    assert seen >= {"reply", "refused", "cut", "malformed", "truncated", "empty"}


@pytest.fixture
async def store():
    store = open_store(":memory:")
    await fill(store)
    yield store
    await store.close()


async def contents(store):
    return await store.read([info.id for info in await store.runs()])


def attributes(record):
    return [getattr(record, name) for name in dir(record) if not name.startswith("_")]


async def test_any_events_are_read_or_refused(mutants, store):
    read, real = 0, open_store(":memory:")
    await import_archive(real, HERE / "format_1/runs.jsonl")
    seeds = await contents(store) + await contents(real) * 3
    await real.close()
    for rng, data in mutants(seeds, 1500):
        with contextlib.suppress(HarnessError):
            events = [attributes(event) for event in read_events(data)]
            assert len(events) == len(re.findall(rb".+", data))
        with contextlib.suppress(HarnessError):
            attributes(read_run(data, rng.random() < 0.5))
            read += 1
        with contextlib.suppress(HarnessError):
            for steps in read_steps(data, rng.random() < 0.5).values():
                for path, step in steps.items():
                    attributes(step)
                    call_result(data, path)
    assert read > 150


async def test_any_archive_is_imported_whole_or_not_at_all(mutants, store, tmp_path):
    path, verdicts = tmp_path / "runs.jsonl", set()
    await export_archive(store, path)
    for rng, data in mutants([path.read_bytes(), (HERE / "format_1/runs.jsonl").read_bytes()], 100):
        if rng.random() < 0.8:  # Mend the count, so that the change is not caught by that alone.
            data = re.sub(rb'"lines":\d+}\n$', b'"lines":%d}\n' % (data.count(b"\n") - 2), data)
        path.write_bytes(data)
        found, expected, copy = None, 0, open_store(":memory:")
        with contextlib.suppress(HarnessError):
            found = await verify(path)
        with contextlib.suppress(HarnessError):
            await import_archive(copy, path)  # It may still refuse, as when two runs hold one business key.
            assert found
            expected = found.events
        copied = await verify(copy)
        await copy.close()
        assert (copied.faults, copied.events) == ((), expected)
        verdicts.add(bool(expected))
    assert verdicts == {True, False}
