"""The steps that touch the shop. Research is offered the look-ups. No model is offered a write."""

from decimal import Decimal

from pyharness import Context, tool

from .contracts import Case, Order, Remedy
from .shop import POLICY, Account


def account(ctx: Context) -> Account:
    assert isinstance(ctx.deps, Account)
    return ctx.deps


@tool(effect="read")
def look_up_order(order_id: str, ctx: Context) -> Order:
    """Fetch one of the customer's orders."""
    return account(ctx).order(order_id)


@tool(effect="read")
def look_up_customer(ctx: Context) -> dict[str, str]:
    """Fetch the customer's tier, and the staff's note on them."""
    return account(ctx).profile()


@tool(effect="read")
def look_up_policy() -> str:
    """Fetch the policy on refunds and replacements."""
    return POLICY


# The orchestrator reads through steps too, so that a resumed run sees what it saw the first time.
@tool(effect="read")
def read_case(message: str, ctx: Context) -> Case:
    earlier = [f"{said['role']}: {said['content']}" for said in ctx.history[-6:]]
    done = account(ctx).shop.remedies(ctx.run_id)
    return Case(message=message, earlier=earlier, orders=account(ctx).orders(), done_now=done)


@tool(effect="read")
def read_allowance(ctx: Context) -> Decimal:
    return account(ctx).allowance()


@tool(effect="write", approval=True, once="order_id")
def refund(order_id: str, amount: Decimal, ctx: Context) -> None:
    account(ctx).give(Remedy(kind="refund", order_id=order_id, worth=amount), ctx.run_id)


@tool(effect="write", once="order_id")
def replace(order_id: str, ctx: Context) -> None:
    worth = account(ctx).order(order_id).total
    account(ctx).give(Remedy(kind="replacement", order_id=order_id, worth=worth), ctx.run_id)
