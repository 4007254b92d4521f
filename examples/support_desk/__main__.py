"""One ticket from start to finish, on a throwaway shop, with this program in the supervisor's chair."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from pyharness import Endpoint

from .desk import Desk
from .model import from_environment

MESSAGE = "wrong item: refund me and ship the right one today"


async def main(model: Endpoint, folder: Path) -> None:
    async with Desk(model, folder) as desk:
        # A model's words are printed with !r, so that they cannot drive the terminal.
        print(f"c-1:   {MESSAGE!r}")
        ticket = await desk.work(await desk.open("c-1", MESSAGE))
        print(f"desk:  {ticket.reply!r}")
        while ticket.status == "waiting":
            [pending] = await desk.harness.pending(ticket.id)
            print(f"staff: approves {pending.name} {pending.arguments}")
            work = await desk.decide(ticket.id, pending.id, "approve", by="supervisor-1")
            ticket = await work
            print(f"desk:  {ticket.reply!r}")
        if ticket.status == "escalated":
            print(f"staff: takes over, as {ticket.reason!r}")
        for remedy in desk.shop.remedies(ticket.id):
            print(f"shop:  {remedy.kind} of order {remedy.order_id}, worth {remedy.worth}")


if __name__ == "__main__":
    with from_environment() as model, TemporaryDirectory() as folder:
        asyncio.run(main(model, Path(folder)))
