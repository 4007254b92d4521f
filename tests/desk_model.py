"""The support desk's scripted model, with parts that a test can rewrite."""

import json

from examples.support_desk.model import play, role


class Model:
    """A part is a reply, a dict that is sent as JSON, or a function from the request to either."""

    def __init__(self):
        self.parts, self.requests = {}, []

    def __call__(self, request):
        self.requests.append(request)
        part = self.parts.get(role(request), play)
        reply = part(request) if callable(part) else part
        return json.dumps(reply) if isinstance(reply, dict) else reply

    def seen_by(self, name):
        return [json.dumps(request["messages"]) for request in self.requests if role(request) == name]

    def proposes(self, *refunds, replace=()):
        """Research allows whatever action plans, and QA approves: only code stands in the way."""
        ids = [order for order, _ in refunds]
        self.parts["research"] = {"may_refund": ids, "may_replace": list(replace), "notes": ""}
        self.parts["action"] = plan(*refunds, replace=replace)


def plan(*refunds, replace=()):
    return {"refunds": [{"order_id": o, "amount": a} for o, a in refunds], "replacements": list(replace)}


def in_turn(*replies):
    rest = iter(replies)
    return lambda request: next(rest)


def books(shop):
    """All that the shop has given, in cents."""
    return [tuple(row) for row in shop.rows("SELECT kind, order_id, cents FROM remedies ORDER BY rowid")]
