"""A worker process for the tests of PostgreSQL and Temporal. Each payment is a line in a ledger outside.

desk_worker.py URL FOLDER [TEMPORAL]: without TEMPORAL, it takes orders on stdin and answers on stdout.
"""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

from pyharness import Context, Harness, HarnessError, tool
from pyharness.integrations.postgres import PostgresStore


def note(name, order):
    with Path(sys.argv[2], name).open("a") as file:
        file.write(f"{order}\n")


async def stop_at(point, order):
    """Waits for as long as the test keeps a file that says so."""
    hold = Path(sys.argv[2], f"hold-{point}-{order}")
    if hold.exists():
        note(f"reached-{point}-{order}", os.getpid())
        while hold.exists():
            await asyncio.sleep(0.01)


@tool(effect="read")
async def check(order: str, ctx: Context) -> str:
    """Check an order."""
    await ctx.run.host.store.flush(ctx.run.journal)  # so that a stop here finds the deposit settled
    await stop_at("check", order)
    return order


@tool
async def pay(order: str) -> str:
    """Pay for an order."""
    note("ledger", order)
    await stop_at("pay", order)
    return "paid"


@tool(effect="read")
async def desk(order: str, ctx: Context) -> list[str]:
    """Pay a deposit, check the order, and pay the rest."""
    deposit = await ctx.call(pay, f"{order}.deposit")
    await ctx.call(check, order)
    return [deposit, await ctx.call(pay, f"{order}.rest")]


async def answer(harness, order, session):
    try:
        result = await harness.run(desk, order, run_id=order, session=session)
        print(json.dumps([order, result.status]), flush=True)
    except HarnessError as error:
        print(json.dumps([order, error.kind]), flush=True)


async def take_orders(harness):
    async with asyncio.TaskGroup() as orders:
        while line := await asyncio.to_thread(sys.stdin.readline):
            orders.create_task(answer(harness, *json.loads(line)))


async def serve_temporal(harness, address):
    from temporalio.client import Client
    from temporalio.worker import Worker

    from pyharness.integrations.temporal import Activities

    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    queue, activities = sys.argv[2], Activities(harness, [desk]).all
    async with Worker(await Client.connect(address), task_queue=queue, activities=activities) as worker:
        await stopping.wait()
        shutdown = asyncio.create_task(worker.shutdown())
        await asyncio.sleep(1)  # for the activity to hear of it
        note("stopping", "")
        await shutdown


async def main(url, folder, temporal=None):
    store = PostgresStore(url, key=Path(folder, "audit.pem"), lease=2)
    async with Harness(store) as harness:
        await (serve_temporal(harness, temporal) if temporal else take_orders(harness))
    await store.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
