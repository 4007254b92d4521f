"""The measurements that all contenders share. Each checks that the work was done, or raises.

A measurement gives one list of samples for each figure of its workload. CPU time is `time.process_time`,
which counts every thread of the process.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from . import fixture, mock
from .fixture import ANSWER, NOTES, QUESTION, STEPS, TOOLS, Ask, ChatSetup, Play, RallySetup, State

Samples = list[list[float]]

WAVE_SPREAD = 2.0
WAVE_LIMIT = 10.0


@dataclass(frozen=True)
class Bench:
    contender: ModuleType
    url: str  # The mock's, or a real server's.
    model: str
    folder: Path  # Empty, and on a real disk.
    seconds: float  # How long to sample for.

    def chat(self, script: str, *, messages: int = 10, file: bool = False) -> ChatSetup:
        path = self.folder / "runs.db" if file else None
        return ChatSetup(f"{self.url}/{script}/v1", fixture.history(messages), file=path)

    def rounds(self, least: int = 5) -> Iterator[bool]:
        """Yield False for each round of warming up, and then True for each round that counts."""
        for counts, rounds, seconds in ((False, 2, self.seconds / 5), (True, least, self.seconds)):
            end = time.monotonic() + seconds
            while rounds > 0 or time.monotonic() < end:
                rounds -= 1
                yield counts

    def check_requests(self, requests: int, *, messages: int) -> None:
        """Check how many requests the mock has had, and that the last held all the messages and tools."""
        seen = mock.seen(self.url)
        last = json.loads(seen["last"])
        check("requests", seen["requests"], requests)
        check("messages after the instructions", len(last["messages"]) - 1, messages)
        check("tools", len(last["tools"]), len(TOOLS))


def check(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"the work was not done: {what}: {found!r:.200}, not {expected!r:.200}")


class Listener:
    """Keeps an answer, and the time of its first text."""

    def __init__(self, start: float | None = None) -> None:
        self.pieces: list[str] = []
        self.first = 0.0
        self.start = start or time.monotonic()

    def hear(self, text: str) -> None:
        if not self.first and text:
            self.first = time.monotonic()
        self.pieces.append(text)

    def check(self, tokens: int = len(ANSWER)) -> None:
        check("answer", "".join(self.pieces), "".join(fixture.tokens(tokens)))

    @property
    def wait(self) -> float:
        """Seconds to the first text; if none came, the seconds waited so far."""
        return (self.first or time.monotonic()) - self.start


def memory(field: str = "VmRSS") -> float:
    """Resident megabytes: now, or with "VmHWM" at their peak."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


async def _cpu_a_run(bench: Bench, setup: ChatSetup, tokens: int) -> tuple[list[float], int]:
    samples, runs = [], 0
    async with bench.contender.chat(setup) as ask:
        for counts in bench.rounds():
            pieces: list[str] = []
            start = time.process_time()
            await ask(QUESTION, pieces.append)
            if counts:
                samples.append(time.process_time() - start)
            check("answer", "".join(pieces), "".join(fixture.tokens(tokens)))
            runs += 1
    return samples, runs


async def turn(bench: Bench, *, messages: int, file: bool = False) -> Samples:
    samples, runs = await _cpu_a_run(bench, bench.chat("tools", messages=messages, file=file), len(ANSWER))
    turns = len(TOOLS) + 1
    bench.check_requests(runs * turns, messages=messages + 1 + 2 * len(TOOLS))
    check("calls of each tool", list(fixture.calls.values()), [runs] * len(TOOLS))
    return [[sample / turns * 1e6 for sample in samples]]


async def token(bench: Bench) -> Samples:
    samples, runs = await _cpu_a_run(bench, bench.chat("burst"), mock.BURST_TOKENS)
    bench.check_requests(runs, messages=11)
    return [[sample / mock.BURST_TOKENS * 1e6 for sample in samples]]


async def first_token(bench: Bench, *, messages: int) -> Samples:
    samples, runs = [], 0
    async with bench.contender.chat(bench.chat("answer", messages=messages, file=True)) as ask:
        for counts in bench.rounds():
            listener = Listener()
            await ask(QUESTION, listener.hear)
            listener.check()
            runs += 1
            if counts:
                samples.append(listener.wait * 1e6)
    bench.check_requests(runs, messages=messages + 1)
    return [samples]


async def _wave(ask: Ask, streams: int) -> tuple[list[float], int]:
    """Milliseconds to each stream's first token, and how many finished within the limit."""
    begin = time.monotonic()
    # A wait counts from when its caller was due, so a busy loop cannot hide its queue.
    listeners = [Listener(begin + WAVE_SPREAD * index / streams) for index in range(streams)]

    async def call(listener: Listener) -> bool:
        await asyncio.sleep(listener.start - time.monotonic())
        await ask(QUESTION, listener.hear)
        listener.check(mock.PACED_TOKENS)
        listener.pieces.clear()
        return time.monotonic() - begin <= WAVE_LIMIT

    tasks = [asyncio.create_task(call(listener)) for listener in listeners]
    done, late = await asyncio.wait(tasks, timeout=WAVE_LIMIT)
    waits = [listener.wait * 1e3 for listener in listeners]
    for task in late:
        task.cancel()
    if late:
        await asyncio.wait(late, timeout=WAVE_LIMIT)
    return waits, sum(task.result() for task in done)


async def paced(bench: Bench, *, streams: int) -> Samples:
    async with bench.contender.chat(bench.chat("paced", file=True)) as ask:
        await _wave(ask, streams)
        waits, _ = await _wave(ask, streams)
    return [waits]


async def crowd(bench: Bench, *, streams: int) -> Samples:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # Threads that start later inherit it.
    async with bench.contender.chat(bench.chat("paced", file=True)) as ask:
        await ask(QUESTION, len)
        _, finished = await _wave(ask, streams)
    return [[finished], [memory("VmHWM")]]


async def growth(bench: Bench, *, runs: int, together: int = 50) -> Samples:
    async def repeat(ask: Ask, times: int) -> None:
        for _ in range(times):
            listener = Listener()
            await ask(QUESTION, listener.hear)
            listener.check()

    sizes = []
    async with bench.contender.chat(bench.chat("answer", messages=0, file=True)) as ask:
        for share in (runs // 10, runs - runs // 10):
            await asyncio.gather(*(repeat(ask, share // together) for _ in range(together)))
            sizes.append(memory())
    bench.check_requests(runs, messages=1)
    return [[100 * sizes[1] / sizes[0]]]


async def _play(play: Play, start: State) -> None:
    check("final state", await play(), State(STEPS, start.messages + NOTES if start.messages else ()))


async def transition(bench: Bench, *, messages: int = 0, synced: bool = False) -> Samples:
    setup = RallySetup(
        State.of(0, fixture.history(messages)), bench.folder / "runs.db" if synced else None, synced
    )
    return await time_rally(bench, setup)


async def time_rally(bench: Bench, setup: RallySetup) -> Samples:
    clock = time.monotonic if setup.synced else time.process_time  # A wait for the disk takes no CPU.
    samples = []
    async with bench.contender.rally(setup) as play:
        for counts in bench.rounds():
            start = clock()
            await _play(play, setup.start)
            if counts:
                samples.append((clock() - start) / STEPS * 1e6)
    return [samples]


async def stored(bench: Bench, *, messages: int = 0, runs: int = 4) -> Samples:
    """How much a closed store grows, so that its schema and its write-ahead log do not count."""
    setup = RallySetup(State.of(0, fixture.history(messages)), bench.folder / "runs.db")
    sizes = []
    for count in (1, runs):
        async with bench.contender.rally(setup) as play:
            for _ in range(count):
                await _play(play, setup.start)
        sizes.append(sum(path.stat().st_size for path in bench.folder.iterdir()))
    check("the store grew", sizes[1] > sizes[0], True)
    return [[(sizes[1] - sizes[0]) / (runs * STEPS)]]


async def imports(bench: Bench) -> Samples:
    program = (
        f"import time; start = time.monotonic(); {bench.contender.IMPORTS}; took = time.monotonic() - start;"
        "print(took * 1e3, open('/proc/self/status').read().split('VmRSS:')[1].split()[0])"
    )
    # The worker has imported the same modules already, so their bytecode is cached.
    command = [sys.executable, "-c", program]
    rows = [subprocess.check_output(command, cwd=bench.folder).split() for _ in range(3 + int(bench.seconds))]
    return [[float(took) for took, _ in rows], [int(size) * 1024 / 1e6 for _, size in rows]]


async def server(bench: Bench) -> Samples:
    """A real model's words are not scripted, so the check is that there are some."""
    cpu, waits = [], []
    async with bench.contender.chat(ChatSetup(bench.url, fixture.history(10), bench.model, tools=())) as ask:
        for counts in bench.rounds(least=20):
            # llama.cpp closes a socket just after its reply. A request sent into that would time a retry.
            await asyncio.sleep(0.05)
            listener, start = Listener(), time.process_time()
            await ask("What is the capital of France?", listener.hear)
            check("an answer came", bool(listener.first), True)
            if counts:
                cpu.append((time.process_time() - start) * 1e6)
                waits.append(listener.wait * 1e3)
    return [cpu, waits]
