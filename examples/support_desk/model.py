"""The model: the server that the environment names, or else a script that plays each agent's part."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyharness import Endpoint
from pyharness.testing import Call, ScriptedEndpoint

LOOK_UPS = [
    Call("look_up_order", {"order_id": "1042"}),
    Call("look_up_customer", {}),
    Call("look_up_policy", {}),
]
PARTS: dict[str, Any] = {
    "triage": {"intents": ["refund", "replacement"], "urgency": "high", "sentiment": "negative"},
    "research": {"may_refund": ["1042"], "may_replace": ["1042"], "notes": "Delivered yesterday."},
    "action": {"refunds": [{"order_id": "1042", "amount": "79.90"}], "replacements": ["1042"]},
    "QA": {"approved": True},
    "writer": ["Sorry about the mix-up. ", "The blue kettle is on its way, ", "and 79.90 is refunded."],
}


def role(request: dict[str, Any]) -> str:
    """Each agent's instructions open with a sentence that ends in its name."""
    return str(request["messages"][0]["content"]).partition(".")[0].split()[-1]


def play(request: dict[str, Any]) -> Any:
    if role(request) == "research" and request["messages"][-1]["role"] == "user":
        return LOOK_UPS
    part = PARTS[role(request)]
    return json.dumps(part) if isinstance(part, dict) else part


@contextmanager
def from_environment() -> Iterator[Endpoint]:
    if url := os.environ.get("PYHARNESS_BASE_URL"):
        name, key = os.environ.get("PYHARNESS_MODEL"), os.environ.get("PYHARNESS_API_KEY")
        if not name:
            raise SystemExit("Set PYHARNESS_MODEL to the model's name on the server.")
        model = Endpoint(url, name, api_key=key or None, temperature=0, max_tokens=2000)
        print(f"Using {model.model} at {model.url}.", flush=True)
        yield model
    else:
        print(
            "PYHARNESS_BASE_URL is not set, so a scripted endpoint on loopback plays the model.", flush=True
        )
        with ScriptedEndpoint(play) as server:
            yield server.endpoint
