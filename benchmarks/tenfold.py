"""Time each feature, through each interface, at a usual size and at ten times it.

    python -m benchmarks.tenfold [FEATURE ...]

Figures are CPU time, the least of three tries, on a file store. Linear growth is a ratio of ten, and a fixed
cost makes it less. It fails if a ratio is above twenty.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import trustme
from pydantic import BaseModel

from pyharness import Agent, Breaker, Budget, Context, Endpoint, Harness, ToolError, tool
from pyharness.audit import replay, verify, write_report
from pyharness.testing import Call, ScriptedEndpoint

from . import mock
from .contenders import cache
from .fixture import ANSWER, QUESTION, TOOLS, history, prose
from .measure import check

LIMIT = 20
BUDGET = Budget(max_steps=100_000)


@dataclass
class Trial:
    harness: Harness
    path: Path
    url: str  # The mock's.
    size: int
    seconds: float = 0.0

    def agent(self, script: str = "answer", **options) -> Agent:
        return Agent("support", Endpoint(f"{self.url}/{script}/v1", "mock"), **options)

    async def ask(self, agent: Agent, text: str = QUESTION, **options) -> None:
        check("answer", (await self.harness.run(agent, text, **options)).output, "".join(ANSWER))

    async def fill(self) -> Agent:
        agent = self.agent("tools", tools=[tool(each, effect="read") for each in TOOLS])
        for _ in range(self.size):
            await self.ask(agent)
        return agent

    def command(self, *words: object, input: str = "") -> str:
        command = [sys.executable, "-m", "pyharness", *map(str, words)]
        return subprocess.run(command, input=input, text=True, stdout=subprocess.PIPE, check=True).stdout

    @contextmanager
    def timed(self, server: ScriptedEndpoint | None = None) -> Iterator[None]:
        """Counts commands that were run, and leaves out the thread of a server."""

        def cpu() -> float:
            served = server and time.clock_gettime(time.pthread_getcpuclockid(server._thread.ident))
            return time.process_time() + sum(os.times()[2:4]) - (served or 0)

        start = cpu()
        yield
        self.seconds = cpu() - start

    async def scripted(self, script: list, **options):
        with ScriptedEndpoint(script) as server, self.timed(server):
            return await self.harness.run(Agent("a", server.endpoint, **options), QUESTION, budget=BUDGET)


Feature = Callable[[Trial], Awaitable[None]]
FEATURES: dict[str, tuple[Feature, int, str]] = {}


def feature(size: int, unit: str) -> Callable[[Feature], Feature]:
    def register(function: Feature) -> Feature:
        FEATURES[function.__name__] = function, size, unit
        return function

    return register


@feature(100, "runs")
async def in_turn(t: Trial) -> None:
    agent = t.agent()
    with t.timed():
        for _ in range(t.size):
            await t.ask(agent)


@feature(50, "runs")
async def at_once(t: Trial) -> None:
    agent = t.agent()
    with t.timed():
        await asyncio.gather(*(t.ask(agent) for _ in range(t.size)))


@feature(100, "runs")
async def blocking(t: Trial) -> None:
    def work() -> None:
        with Harness(t.path) as harness:
            for _ in range(t.size):
                check("answer", harness.run_sync(agent, QUESTION).output, "".join(ANSWER))

    agent = t.agent()
    with t.timed():
        await asyncio.to_thread(work)


@feature(50, "turns")
async def chat_command(t: Trial) -> None:
    server = ["--base-url", f"{t.url}/answer/v1", "--model", "mock"]
    with t.timed():
        said = t.command("chat", "--store", t.path, *server, input=f"{QUESTION}\n" * t.size)
    check("answers", said.count("".join(ANSWER)), t.size)


@feature(100, "runs")
async def tls(t: Trial) -> None:
    authority = trustme.CA()
    with (
        authority.cert_pem.tempfile() as ca,
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.tempfile() as certificate,
        mock.running(certificate) as url,
    ):
        agent = Agent("a", Endpoint(f"{url}/answer/v1", "mock", ca=ca))
        with t.timed():
            for _ in range(t.size):
                await t.ask(agent)


@feature(100, "turns")
async def long_session(t: Trial) -> None:
    agent = t.agent(window=4000)  # Without one, the bytes that must be sent grow as the square.
    with t.timed():
        for number in range(t.size):
            await t.ask(agent, prose(number), session="call")


@feature(200, "messages")
async def long_history(t: Trial) -> None:
    agent, earlier = t.agent(), history(t.size)
    with t.timed():
        await t.ask(agent, history=earlier)


@tool(effect="read")
def echo(n: int) -> int:
    return n


@tool(effect="read", breaker=Breaker(failures=100_000))
async def refuse(n: int) -> int:
    raise ToolError(f"there is no {n}")


@tool(approval=True)
async def pay(n: int) -> int:
    return n


def calls(name: str, count: int) -> list[Call]:
    return [Call(name, {"n": n}) for n in range(count)]


def results(result) -> list[str]:
    return [message["content"] for message in result.messages if message["role"] == "tool"]


@feature(25, "calls")
async def sync_tools(t: Trial) -> None:
    result = await t.scripted([calls("echo", t.size), "Done."], tools=[echo])
    check("results", results(result), [str(n) for n in range(t.size)])


@feature(25, "calls")
async def failing_calls(t: Trial) -> None:
    result = await t.scripted([calls("refuse", t.size), "Done."], tools=[refuse])
    check("failures", sum("there is no" in each for each in results(result)), t.size)


@feature(50, "turns")
async def long_run(t: Trial) -> None:
    result = await t.scripted([*calls("echo", t.size), "Done."], tools=[echo])
    check("results", len(results(result)), t.size)


@feature(100, "tools")
async def many_tools(t: Trial) -> None:
    with t.timed():
        await t.ask(t.agent(tools=[tool(echo.function, name=f"tool_{n}") for n in range(t.size)]))


@feature(1000, "kB")
async def large_result(t: Trial) -> None:
    async def read() -> list[str]:
        return rows

    rows = [prose(n, 497) for n in range(2 * t.size)]
    result = await t.scripted([Call("read"), "Done."], tools=[read])
    check("the last row is there", rows[-1] in results(result)[0], True)


class Line(BaseModel):
    item: str
    count: int


class Order(BaseModel):
    lines: list[Line]


@feature(100, "rows")
async def typed_output(t: Trial) -> None:
    rows = [f'{"," if n else ""}{{"item":"part {n}","count":{n}}}' for n in range(t.size)]
    result = await t.scripted([['{"lines":[', *rows, "]}"]], output=Order)
    check("rows", len(result.output.lines), t.size)


@feature(20, "calls")
async def approvals_of_a_run(t: Trial) -> None:
    with ScriptedEndpoint([calls("pay", t.size), "Done."]) as server, t.timed(server):
        agent = Agent("a", server.endpoint, tools=[pay])
        result = await t.harness.run(agent, QUESTION)
        for pending in result.pending:
            await t.harness.decide(result.run_id, pending.id, "approve", by="desk")
        check("results", len(results(await t.harness.resume(agent, result.run_id))), t.size)


async def bill(n: int, ctx: Context) -> int:
    return await ctx.call(pay, n)


@feature(30, "runs")
async def waiting_runs(t: Trial) -> None:
    with t.timed():
        await asyncio.gather(*(t.harness.run(bill, n) for n in range(t.size)))
        paid = 0
        for pending in await t.harness.pending():
            await t.harness.decide(pending.run_id, pending.id, "approve", by="desk")
            paid += (await t.harness.resume(bill, pending.run_id)).output
    check("the sum paid", paid, sum(range(t.size)))


@feature(50, "turns")
async def resume(t: Trial) -> None:
    with ScriptedEndpoint(calls("echo", t.size)) as server:
        agent = Agent("a", server.endpoint, tools=[echo])
        failed = await t.harness.run(agent, QUESTION, budget=BUDGET)
        server.add("Done.")
        with t.timed(server):
            result = await t.harness.resume(agent, failed.run_id, budget=BUDGET)
    check("endings", (failed.status, result.output), ("failed", "Done."))


@feature(50, "runs")
async def verifying(t: Trial) -> None:
    await t.fill()
    with t.timed():
        check("runs verified", (await verify(t.harness.store)).runs, t.size)


@feature(20, "runs")
async def replaying(t: Trial) -> None:
    agent = await t.fill()
    with t.timed():
        check("divergences", await replay(agent, t.harness.store), [])


@feature(50, "runs")
async def store_report(t: Trial) -> None:
    await t.fill()
    with t.timed():
        check("runs", (await write_report(t.harness.store, t.path.with_suffix(".html"))).runs, t.size)


@feature(500, "calls")
async def run_commands(t: Trial) -> None:
    async def spread(ctx: Context) -> list[int]:
        return await ctx.map(echo, range(t.size))

    run = (await t.harness.run(spread, budget=BUDGET)).run_id
    with t.timed():
        check("the last call is shown", f"echo#0.{t.size - 1}" in t.command("show", t.path, run), True)
        t.command("report", t.path, run, "-o", t.path.with_suffix(".html"))


async def measure(function: Feature, url: str, size: int) -> float:
    with tempfile.TemporaryDirectory(dir=cache()) as folder:
        path = Path(folder, "runs.db")
        async with Harness(path) as harness:
            trial = Trial(harness, path, url, size)
            await function(trial)
    return trial.seconds


def main(*names: str) -> None:
    if unknown := set(names) - set(FEATURES):
        sys.exit(f"{', '.join(unknown)}: the features are {', '.join(FEATURES)}")
    steep = []
    with mock.running() as url:
        for name in names or FEATURES:
            function, size, unit = FEATURES[name]
            usual, large = (
                min(asyncio.run(measure(function, url, count)) for _ in range(3))
                for count in (size, 10 * size)
            )
            figures = f"{usual * 1e3:7.1f} ms   tenfold {large * 1e3:7.1f} ms   ratio {large / usual:5.1f}"
            print(f"{name:19}{size:5} {unit:9}{figures}", flush=True)
            if large > LIMIT * usual:
                steep.append(name)
    sys.exit(f"FAILED: these grow faster than their job: {', '.join(steep)}" if steep else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
