"""The agents, and the orchestrator that holds them to the rules. No rule depends on a prompt."""

from collections import Counter
from collections.abc import Iterator

from pyharness import Agent, Context, Endpoint, tool

from . import tools
from .contracts import Case, File, Findings, Plan, Review, Triage
from .shop import LIMIT, POLICY

REVISIONS = 2
HANDED_OVER = "I have passed this to a colleague, who will get back to you."


class Team:
    def __init__(self, model: Endpoint) -> None:
        self.triage = Agent(
            "triage",
            model,
            instructions="You are triage. Classify the message. Critical means danger, fraud or a lawsuit.",
            input=Case,
            output=Triage,
        )
        self.research = Agent(
            "research",
            model,
            instructions="You are research. Look up the order, customer and policy. Say what they allow.",
            tools=[tools.look_up_order, tools.look_up_customer, tools.look_up_policy],
            input=File,
            output=Findings,
        )
        self.action = Agent(
            "action",
            model,
            instructions="You are action. Plan what is asked and the findings allow. Meet any objections.",
            input=File,
            output=Plan,
        )
        self.qa = Agent(
            "qa",
            model,
            instructions="You are QA. Approve the plan only if it fits the message and the findings.",
            input=File,
            output=Review,
        )
        # The only one who is heard. It gets the Case and never the File, so it has nothing to let slip.
        self.writer = Agent(
            "writer",
            model,
            instructions=f"You are the writer. Answer briefly. Promise only what done_now lists. {POLICY}",
            input=Case,
            speak=True,
            window=4000,
        )

    @tool(effect="read", on_error="escalate", fallback=HANDED_OVER, version="1")
    async def support(self, message: str, ctx: Context) -> str:
        """The orchestrator. A resume enters it again, and replays the calls that had finished."""
        case: Case = await ctx.call(tools.read_case, message)
        file = File(case=case, triage=await ctx.call(self.triage, case))
        if file.triage.urgency == "critical":
            ctx.escalate("the urgency is critical", priority="critical", context=file)

        plan = await self.agree_on_plan(file, ctx)
        for order_id in plan.replacements:  # first, so that no parcel waits for an approval
            await ctx.call(tools.replace, order_id)
        for refund in plan.refunds:
            await ctx.call(tools.refund, refund.model_dump())

        reply: str = await ctx.call(self.writer, await ctx.call(tools.read_case, message))
        return reply

    async def agree_on_plan(self, file: File, ctx: Context) -> Plan:
        """A plan that both the rules and QA have passed. Without one, the run goes to a person."""
        findings: Findings = await ctx.call(self.research, file)
        file, revisions = file.model_copy(update={"findings": findings}), 0
        while True:
            plan: Plan = await ctx.call(self.action, file)
            file = file.model_copy(update={"plan": plan})
            if plan.escalate:
                ctx.escalate(plan.escalate, priority=file.triage.urgency, context=file)

            objections = list(broken_rules(plan, findings, file.case))
            if not objections:
                worth = sum(order.total for order in file.case.orders if order.id in plan.replacements)
                if worth + sum(each.amount for each in plan.refunds) > await ctx.call(tools.read_allowance):
                    ctx.escalate(f"the customer would get more than {LIMIT}", priority="high", context=file)
                review: Review = await ctx.call(self.qa, file)
                if review.approved:
                    return plan
                objections = review.objections or ["QA did not approve the plan"]
            if revisions == REVISIONS:
                ctx.escalate(f"no plan passed: {'; '.join(objections)}", priority="high", context=file)
            file, revisions = file.model_copy(update={"objections": objections}), revisions + 1


def broken_rules(plan: Plan, findings: Findings, case: Case) -> Iterator[str]:
    """Research is a model too, so it can only narrow what the shop allows."""
    refundable = {o.id: o.total for o in case.orders if o.can_refund and o.id in findings.may_refund}
    replaceable = {o.id for o in case.orders if o.can_replace and o.id in findings.may_replace}
    for refund in plan.refunds:
        if refund.order_id not in refundable:
            yield f"order {refund.order_id} may not be refunded"
        elif refund.amount > refundable[refund.order_id]:
            yield f"order {refund.order_id} cost less than {refund.amount}"
    yield from (f"order {each} may not be replaced" for each in plan.replacements if each not in replaceable)
    for ids in (plan.replacements, [refund.order_id for refund in plan.refunds]):
        yield from (f"order {each} is listed twice" for each, count in Counter(ids).items() if count > 1)
