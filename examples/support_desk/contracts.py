"""What the agents, the shop and the staff hand each other. An agent sees its input, and nothing else."""

from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Contract(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Order(Contract):
    id: str
    item: str
    total: Decimal
    delivered: str | None
    can_refund: bool
    can_replace: bool


class Remedy(Contract):
    """Something that the shop has really done."""

    kind: Literal["refund", "replacement"]
    order_id: str
    worth: Decimal


class Case(Contract):
    """Nothing in it is kept from the customer: their words, our replies, and the shop's facts about them."""

    message: str
    earlier: list[str]
    orders: list[Order]
    done_now: list[Remedy]


class Triage(Contract):
    intents: list[Literal["refund", "replacement", "question", "complaint"]]
    urgency: Literal["low", "normal", "high", "critical"]
    sentiment: Literal["positive", "neutral", "negative"]


class Findings(Contract):
    may_refund: list[str] = Field(description="Ids of the orders that may be refunded.")
    may_replace: list[str] = Field(description="Ids of the orders that may be replaced.")
    notes: str


class Refund(Contract):
    order_id: str
    amount: Decimal = Field(gt=0, max_digits=12, decimal_places=2)


class Plan(Contract):
    refunds: list[Refund]
    replacements: list[str] = Field(description="Ids of the orders to ship again.")
    escalate: str | None = Field(default=None, description="Only if a person must take over: why.")


class Review(Contract):
    approved: bool
    objections: list[str] = []


class File(Contract):
    """The desk's own papers on a case, which grow as it goes from agent to agent."""

    case: Case
    triage: Triage
    findings: Findings | None = None
    plan: Plan | None = None
    objections: list[str] = []


class Ticket(Contract):
    """One message, and where it stands. `reason` and `priority` are for the staff."""

    id: str
    customer: str
    session: str
    message: str
    status: Literal["open", "waiting", "answered", "escalated"] = "open"
    reply: str = ""
    reason: str = ""
    priority: str = ""
