"""`pyharness demo`: a short conversation with tools, its record, and what the harness cost."""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from pyharness import Agent, Endpoint, Harness, Result, ToolError, tool
from pyharness.cli.chat import stream
from pyharness.cli.server import add_server_options, endpoint_from
from pyharness.cli.terminal import safe
from pyharness.cli.timeline import timeline

QUESTIONS = ("Where is order 1042?", "Please cancel order 1043.")
TIMED_RUNS = 200


def register(verbs: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = verbs.add_parser("demo", help="run a short conversation, and show its record")
    parser.add_argument("--store", help="keep the record in this file")
    add_server_options(parser)
    parser.set_defaults(run=demo)


def shop_agent(endpoint: Endpoint) -> Agent:
    orders = {"1042": "shipped, arriving on Friday", "1043": "being packed"}

    @tool(effect="read")
    async def lookup_order(order_id: str) -> str:
        """Fetch the status of an order."""
        if order_id not in orders:
            raise ToolError(f"there is no order {order_id}")
        return f"Order {order_id} is {orders[order_id]}."

    async def cancel_order(order_id: str) -> str:
        """Cancel an order that has not shipped."""
        if orders.get(order_id) != "being packed":
            raise ToolError("only an order that is being packed can be cancelled")
        orders[order_id] = "cancelled"
        return f"Order {order_id} is cancelled."

    return Agent(
        "shop", endpoint, instructions="You help a shop's customers.", tools=[lookup_order, cancel_order]
    )


def _scripted_reply(request: dict[str, Any]) -> Any:
    from pyharness.testing import Call

    last = request["messages"][-1]
    if last["role"] == "tool":
        return [f"{word} " for word in f"{last['content']} Anything else?".split()]
    name = "cancel_order" if "cancel" in last["content"] else "lookup_order"
    return ["One moment.", Call(name, json.dumps({"order_id": last["content"][-5:-1]}))]


async def demo(args: argparse.Namespace) -> int:
    from pyharness.testing import ScriptedEndpoint

    with ScriptedEndpoint(_scripted_reply) as scripted, contextlib.ExitStack() as stack:
        if args.base_url:
            endpoint = endpoint_from(args, temperature=0)
            print(safe(f"Using {endpoint.model} at {endpoint.url}."))
        else:
            endpoint = scripted.endpoint
            print("PYHARNESS_BASE_URL is not set, so a scripted endpoint on loopback plays the model.")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        results = await _converse(shop_agent(endpoint), args.store or folder / "runs.db")
        for result in results:
            print(f"\nThe recorded steps of run {result.run_id}:", *timeline(result.record), sep="\n")
        if results[-1].status != "completed":
            return 1
        overhead = await _overhead(shop_agent(scripted.endpoint), folder / "timed.db")
    print(f"\nHarness overhead: {overhead * 1e6:.0f} µs of the event loop's CPU for each model turn.")
    print(f"(The median of {TIMED_RUNS} recorded runs on the scripted endpoint. `make bench` measures more.)")
    return 0


async def _converse(agent: Agent, store: str | Path) -> list[Result]:
    results, session = [], f"demo-{time.time_ns()}"
    async with Harness(store) as harness:
        for question in QUESTIONS:
            print(f"\nyou> {question}")
            results.append(await stream(harness.start(agent, question, session=session)))
            if results[-1].status != "completed":
                break
    return results


async def _overhead(agent: Agent, store: Path) -> float:
    """The endpoint has a thread of its own, so this thread's time is the harness's."""
    samples = []
    async with Harness(store) as harness:
        for _ in range(TIMED_RUNS):
            before = time.thread_time()
            result = await harness.run(agent, QUESTIONS[0])
            samples.append((time.thread_time() - before) / sum(step.kind == "model" for step in result.steps))
    return statistics.median(samples)
