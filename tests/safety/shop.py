"""Work with writes of every kind, which keep a ledger outside the store, and a process that does it.

`python shop.py URL` reads lists of jobs, forks a process for each job, and answers with their exit codes.
"""

import asyncio
import json
import os
import signal
import sys
import threading
import traceback
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

from pyharness import END, Agent, Context, Endpoint, Graph, Harness, Pipeline, Restart, tool
from pyharness.errors import Conflict
from pyharness.testing import Call


class Ledger:
    """A file that is only added to, a line at a time, so that a kill tears nothing."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def add(self, what, **fields):
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps({"what": what, "pid": os.getpid(), **fields}).encode() + b"\n")

    def lines(self, what):
        return [line for line in map(json.loads, self.path.read_text().splitlines()) if line["what"] == what]

    def writes(self):
        return [line["item"] for line in self.lines("write")]


async def _write(ctx, item):
    ctx.deps.add("began", item=item)
    await asyncio.sleep(0)
    ctx.deps.add("write", item=item, step=ctx.path)
    await asyncio.sleep(0)
    return f"done {item}"


@tool
async def pay(ctx: Context, item: str) -> str:
    return await _write(ctx, item)


@tool(approval=True, once="item")
async def refund(ctx: Context, item: str) -> str:
    return await _write(ctx, item)


@tool
def post(ctx: Context, item: str) -> str:
    ctx.deps.add("write", item=item, step=ctx.path)
    return f"done {item}"


@tool(effect="idempotent")
async def put(ctx: Context, item: str) -> str:
    ctx.deps.add("put", item=item, key=ctx.key)
    await asyncio.sleep(0)
    return f"done {item}"


@tool(effect="read", on_error=Restart(delay=0))
async def look(ctx: Context, item: str) -> str:
    ctx.deps.add("look", key=ctx.key)
    await asyncio.sleep(0)
    if [line["key"] for line in ctx.deps.lines("look")].count(ctx.key) == 1:
        raise OSError("the first attempt fails")
    return f"saw {item}"


@tool
async def bulk(ctx: Context, item: str) -> str:
    await ctx.map(pay, [f"{item}{n}" for n in range(3)], limit=2)
    return f"done {item}"


@dataclass(frozen=True)
class State:
    text: str = "Help"
    laps: int = 0


async def lap(ctx: Context, state: State) -> State:
    await _write(ctx, f"lap{state.laps}")
    return replace(state, laps=state.laps + 1)


def call(name, item):
    return Call(name, {"input" if name == "clerk" else "item": item})


REPLIES = {
    "Go": [
        ["One moment.", call("look", "a"), call("pay", "b"), call("post", "c")],
        [call("put", "d"), call("refund", "e"), call("pay", "f")],
        [call("clerk", "Help"), call("bulk", "i")],
        "All done.",
    ],
    "Help": [[call("pay", "g"), call("refund", "h")], "Helped."],
    "Next": ["Fine."],
    "x": [call("pay", "x"), "All done."],
    "y": [call("pay", "y"), "All done."],
}


def script(request):
    """The reply depends only on the request, so that a repeated request gets the same one."""
    messages = request["messages"]
    asked = max(at for at, message in enumerate(messages) if message["role"] == "user")
    return REPLIES[messages[asked]["content"].split()[-1]][
        [each["role"] for each in messages[asked:]].count("assistant")
    ]


def fixed(item):
    return lambda input: item


def runnables(endpoint):
    """By name, each runnable, its input and the writes that it makes."""
    clerk = Agent("clerk", endpoint, tools=[pay, refund], input_guards=[lambda text: True])
    agent = Agent("desk", endpoint, tools=[look, pay, post, put, refund, clerk, bulk])

    async def function(ctx: Context, text: str) -> str:
        await asyncio.gather(ctx.call(look, "a"), ctx.call(refund, "e"), ctx.call(bulk, "i"))
        await ctx.call(put, "d")
        await ctx.call(clerk, "Help")
        return await ctx.call(post, "c")

    graph = Graph("graph", State, start="lap")
    graph.add("lap", lap, to=["lap", "look"], route=lambda state: "lap" if state.laps < 3 else "look")
    graph.add("look", look, input="text", output=lambda state, _: state, to="clerk")
    graph.add("clerk", clerk, input="text", output="text", to="last")
    graph.add("last", refund, input=lambda _: "e", output="text", to=END)

    pipeline = Pipeline("pipeline")
    for name, stage, item in [("look", look, "a"), ("refund", refund, "e"), ("put", put, "d")]:
        pipeline.add(name, stage, inputs={"item": fixed(item)})
    pipeline.add("each", pay, inputs={"item": lambda look: ["i0", "i1", "i2"]}, each="item", limit=2)
    pipeline.add("clerk", clerk, inputs={"input": lambda put: "Help"})
    pipeline.add("post", post, after=["each", "clerk", "refund"], inputs={"item": fixed("c")})

    return {
        "agent": (agent, "Go", [*"bcefgh", "i0", "i1", "i2"]),
        "function": (tool(function), "Go", [*"cegh", "i0", "i1", "i2"]),
        "graph": (graph, State(), [*"egh", "lap0", "lap1", "lap2"]),
        "pipeline": (pipeline, "Go", [*"cegh", "i0", "i1", "i2"]),
    }


async def decide_all(harness, result, ledger):
    """As an operator would: approves, and settles an unknown write by looking in the ledger."""
    for pending in result.pending:
        written = [line["item"] for line in ledger.lines("write") if line["step"] == pending.step]
        decision = "approve" if pending.kind == "approval" else "happened" if written else "not_happened"
        outcome = f"done {written[0]}" if decision == "happened" else None
        if outcome and pending.name in ("lap", "last"):  # a node's result is a state
            outcome = State(laps=int(written[0][-1]) + 1) if pending.name == "lap" else State(outcome, 3)
        await harness.decide(result.run_id, pending.id, decision, by="clerk", result=outcome)
        ledger.add("decided", id=pending.id, decision=decision)


async def work(runnable, input, *, db, ledger, text=None, run_id="r", decides=True):
    """Takes a run to its end from wherever it stands, and notes each record that it is told is stored."""
    ledger = Ledger(ledger)
    async with Harness(db) as harness:
        while True:
            result = await harness.run(runnable, text or input, run_id=run_id, session="s", deps=ledger)
            ledger.add("stored", size=len(result.record), digest=sha256(result.record).hexdigest())
            if result.status != "waiting_input" or not decides:
                return result.output if decides else None
            await decide_all(harness, result, ledger)


def die_after(calls, delay):
    """SIGKILL comes at the given call or return of any function, or `delay` seconds after it."""

    def count(frame, event, argument):
        nonlocal calls
        if (calls := calls - 1) == 0:
            kill = threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL])
            kill.daemon = True
            kill.start() if delay else os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count)
    return lambda: -calls


def do(shop, *, name, calls=0, delay=0, **job):
    counted = die_after(calls, delay)
    try:
        asyncio.run(work(*shop[name][:2], **job))
    except Conflict:
        return 3
    Ledger(job["ledger"]).add("counted", calls=counted())
    return 0


def serve(url):
    shop = runnables(Endpoint(url, "scripted"))
    for runnable, input, _ in shop.values():  # so that kills fall in runs, and not in imports and schemas
        asyncio.run(work(runnable, input, db=":memory:", ledger=f"warm-{id(runnable)}"))
    for line in sys.stdin:
        children = []
        for job in json.loads(line):
            if (pid := os.fork()) == 0:
                try:
                    os._exit(do(shop, **job))
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
            children.append(pid)
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
