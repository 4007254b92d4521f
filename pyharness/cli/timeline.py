"""A run's events as lines for a person to read."""

import json
from collections.abc import Iterator
from typing import Any

from pyharness._core import Event, read_events
from pyharness.cli.terminal import safe

WIDTH = 160


def timeline(record: bytes, *, full: bool = False) -> Iterator[str]:
    events = read_events(record)
    for event in events:
        since = (event.time_us - events[0].time_us) / 1000
        name = event.path.rpartition("/")[2]
        what = f"{'  ' * event.path.count('/')}  {name}" if event.kind != "run" else f"run {name}"
        took = f" in {event.elapsed_us / 1000:.1f} ms" if event.elapsed_us else ""
        # On one line, so that recorded text cannot pass for an event.
        detail = " ".join(_detail(event).split())
        if len(detail) > WIDTH and not full:
            detail = detail[:WIDTH] + "…"
        yield safe(f"{event.seq:>4} {since:>9.1f} ms  {what:<26} {event.type}{took}{detail and ': '}{detail}")


def _detail(event: Event) -> str:
    if event.payload is None:
        return "(erased)"
    value = json.loads(event.payload)
    if event.type in ("finished", "fell_back"):
        return _reply(value) if event.kind == "model" else shown(value)
    if "error" in value:
        error = value["error"]
        return ": ".join(filter(None, (error["kind"], error["message"], error.get("detail"))))
    if event.kind == "model":
        return f"{value['input']['model']}, {value['input']['messages']} messages" if "input" in value else ""
    if event.type == "decided":
        return f"{value['decision']} by {value['by']}"
    effect = f"({value['effect']}) " if "effect" in value else ""
    for key in ("input", "reason", "output", "escalation", "text"):
        if key in value:
            return effect + shown(value[key])
    return effect or (shown(value) if value else "")


def _reply(outcome: dict[str, Any]) -> str:
    message, usage = outcome["message"], outcome["usage"]
    calls = [call["function"]["name"] for call in message.get("tool_calls", ())]
    parts = [f"{usage['input']}+{usage['output']} tokens"]
    parts += [f"calls {', '.join(calls)}"] if calls else []
    parts += [shown(message["content"])] if message.get("content") else []
    return ", ".join(parts)


def shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
