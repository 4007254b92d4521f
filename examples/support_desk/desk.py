"""Tickets. Each is saved before its run begins, and ends answered or with a person, whatever breaks."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self
from uuid import uuid4

from pyharness import Budget, Endpoint, Harness, Result, Text
from pyharness.errors import ReplayMismatch
from pyharness.observe import Metrics

from .contracts import Ticket
from .shop import Account, Shop
from .team import HANDED_OVER, Team

BUDGET = Budget(max_steps=100, max_tokens=100_000)
WAITING = "A colleague has to confirm this first. Your answer will follow."
Decision = Literal["approve", "reject", "happened", "not_happened"]


class Desk:
    def __init__(self, model: Endpoint, folder: Path) -> None:
        self.team, self.metrics = Team(model), Metrics()
        self.shop = Shop(folder / "shop.db")
        self.harness = Harness(folder / "runs.db", observers=[self.metrics])
        self._working: set[asyncio.Task[Ticket]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.harness.aclose()  # pauses the runs, and waits for the writes that have begun
        await asyncio.gather(*self._working, return_exceptions=True)

    async def open(self, customer: str, message: str, session: str = "default") -> Ticket:
        ticket = Ticket(id=uuid4().hex, customer=customer, session=session, message=message)
        await asyncio.to_thread(self.shop.save, ticket)
        return ticket

    def work(self, ticket: Ticket, say: Callable[[str], object] | None = None) -> asyncio.Future[Ticket]:
        """Take a ticket as far as it can go. The work goes on if the caller stops waiting."""
        task = asyncio.create_task(self._work(ticket, say))
        self._working.add(task)
        task.add_done_callback(self._working.discard)
        return asyncio.shield(task)

    async def decide(
        self, ticket_id: str, pending_id: str, decision: Decision, *, by: str
    ) -> asyncio.Future[Ticket]:
        """Returns once the decision is stored, with the work that follows from it."""
        await self.harness.decide(ticket_id, pending_id, decision, by=by)
        [ticket] = await asyncio.to_thread(self.shop.tickets, "id", ticket_id)
        return self.work(ticket)

    async def catch_up(self) -> list[asyncio.Future[Ticket]]:
        """Take up the tickets that a restart or an expired approval has left with nobody to wait for."""
        with_staff = {pending.run_id for pending in await self.harness.pending()}
        tickets = await asyncio.to_thread(self.shop.tickets, "status", "waiting")
        tickets += await asyncio.to_thread(self.shop.tickets, "status", "open")
        return [self.work(ticket) for ticket in reversed(tickets) if ticket.id not in with_staff]

    async def _work(self, ticket: Ticket, say: Callable[[str], object] | None) -> Ticket:
        # The same id and input again attach to the first run, so this starts, resumes and recovers.
        run = self.harness.start(
            self.team.support,
            ticket.message,
            run_id=ticket.id,
            session=ticket.session,
            user=ticket.customer,
            deps=Account(self.shop, ticket.customer),
            budget=BUDGET,
        )
        try:
            if say is not None:
                async for event in run:
                    if isinstance(event, Text):
                        say(event.text)
            ticket = ticket.model_copy(update=outcome(await run))
        except ReplayMismatch as error:  # another version of the team began it
            ticket = ticket.model_copy(update=hand_over(str(error)))
        await asyncio.to_thread(self.shop.save, ticket)
        return ticket


def hand_over(reason: str, priority: str = "high") -> dict[str, str]:
    return {"status": "escalated", "reply": HANDED_OVER, "reason": reason, "priority": priority}


def outcome(result: Result) -> dict[str, str]:
    if result.escalation:
        return hand_over(result.escalation.reason, result.escalation.priority)
    if result.error:  # an agent failed, looped or overspent, or a write was refused
        return hand_over(str(result.error))
    if result.status == "completed":
        return {"status": "answered", "reply": result.output}
    return {"status": "waiting", "reply": WAITING} if result.status == "waiting_input" else {}
