"""The parts of a run's page."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from pyharness._core import Event, RunInfo, StepRecord, read_events, read_run, read_steps
from pyharness.audit.report.drawing import draw
from pyharness.audit.report.markup import Markup, badge, duration, ends, panel, table, tag, tone
from pyharness.audit.travel import shapes_in, states_in
from pyharness.kernel.limits import Usage
from pyharness.kernel.result import moment, pending_in, usage_in

MAX_FLOWS = 6


class Recorded:
    """A run, read once for all its panels."""

    def __init__(self, info: RunInfo, data: bytes) -> None:
        self.info, self.data = info, data
        self.events, self.run = read_events(data), read_run(data, info.live)
        self.children, self.usage = read_steps(data, info.live), usage_in(data)
        steps = (step for children in self.children.values() for step in children.values())
        self.steps = sorted(steps, key=lambda step: step.started_us)
        self.opening = json.loads(self.run.opening or b"{}")
        self.ending = json.loads(self.run.ending or b"{}") if self.run.status != "running" else {}
        self.start = self.events[0].time_us
        self.end = self.events[-1].time_us if info.live else self.run.moved_us
        self.last = {event.path: event.time_us for event in self.events}
        self.end = max([self.end, *(self.last[step.path] for step in self.steps)])

    @property
    def leaves(self) -> list[StepRecord]:
        """The steps that did work of their own. The others' time is their children's."""
        return [step for step in self.steps if f"{step.path}/" not in self.children]


def timeline(run: Recorded, limit: int) -> Markup | None:
    rows = [
        _left_out(step, "steps") if isinstance(step, int) else _step(run, step)
        for step in ends(run.steps, limit)
    ]
    return panel("Timeline", rows)


def _step(run: Recorded, step: StepRecord) -> Markup:
    status, scale = _status(step), 100 / max(run.end - run.start, 1)
    end = run.end if step.state in ("started", "asked") else run.last[step.path]
    whole = f"{step.path}/" in run.children
    worked = end - step.started_us if whole or step.state == "started" else step.elapsed_us

    def bar(classes: str, start: int) -> Markup:
        width = max((end - start) * scale, 0.6)
        x = min((start - run.start) * scale, 100 - width)
        return tag(f"rect.{classes}", x=f"{x:.2f}%", width=f"{width:.2f}%", height="100%", rx=2)

    colour = (
        "bad" if tone(status) == "bad" else "whole" if whole else "model" if step.kind == "model" else "work"
    )
    facts = {"step": step.path.encode(), "input": step.input, "output": step.fallback or step.output}
    facts |= {"failure": step.failure, "decision": step.decision}
    return tag(
        "details.step",
        tag(
            "summary",
            tag("span.path", "\u00a0\u00a0" * step.path.count("/"), step.path.rpartition("/")[2]),
            tag("span.note", "write" if step.writes else step.kind),
            tag("svg.bar", bar("wait", step.started_us), bar(colour, end - worked)),
            tag("span.right", duration(worked)),
            badge(status),
        ),
        tag("dl", [[tag("dt", name), tag("dd", value.decode())] for name, value in facts.items() if value]),
    )


def flows(run: Recorded) -> Markup | None:
    shapes = shapes_in(run.events)
    ended = {step.path for step in run.steps if step.state == "finished"} | (
        {""} if "output" in run.ending else set()
    )
    drawn: list[object] = []
    for path, shape in list(shapes.items())[:MAX_FLOWS]:
        visits = {"END": ["finished"] if path in ended else []}
        for step in run.children.get(path and f"{path}/", {}).values():
            visits.setdefault(step.name, []).append(_status(step))
        nodes = shape["nodes"] + ["END"] * any(end == "END" for _, end in shape["edges"])
        drawn += [tag("p.note", path) if path else None, draw(nodes, shape["edges"], visits)]
    return panel("Graph", drawn, _left_out(len(shapes) - MAX_FLOWS, "graphs"))


def messages(run: Recorded, limit: int) -> Markup | None:
    if run.opening.get("kind") == "agent":
        said = ends(run.run.messages, limit)
        rows = [_left_out(m, "messages") if isinstance(m, int) else _message(json.loads(m)) for m in said]
        if run.run.cut_off and any(event.type == "heard" for event in run.events):
            rows.append(tag("p.note.gap", "The reply is shown as far as it was heard."))
        return panel("Messages", rows)
    steps = ends([step for step in run.steps if step.kind in ("agent", "model", "tool")], limit)
    rows = [_left_out(step, "messages") if isinstance(step, int) else _exchange(step) for step in steps]
    output = run.ending.get("output")
    if output is None and "output" in run.ending:  # a flow's is the sum of its steps
        output = states_in(run.data).get("")
    return panel(
        "Messages",
        _said("input", tag("code", _shown(run.opening.get("input")))),
        rows,
        None if output is None else _said("output", tag("code", _shown(output))),
    )


def _exchange(step: StepRecord) -> Markup | None:
    """What a step adds to the conversation of an agent inside a flow."""
    data = step.input if step.kind == "agent" else step.fallback or step.output
    if data is None:
        return None
    value = json.loads(data)
    if step.kind == "model":
        return _message(value["message"])
    text = value if isinstance(value, str) else _shown(value)
    if step.kind == "agent":
        return _said("user", tag("div.note", f"to {step.name}"), tag("p", text))
    return _said("tool", tag("code", text))


def _message(message: dict[str, Any]) -> Markup:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    shown = [
        _left_out(call, "calls")
        if isinstance(call, int)
        else tag("code.call", tag("b", call["name"]), " ", call["arguments"])
        for call in ends(calls, 8)
    ]
    text = message.get("content")
    return _said(message["role"], text and tag("code" if message["role"] == "tool" else "p", text), shown)


def _said(role: str, *content: object) -> Markup:
    return tag(f"div.message.{role}", tag("span.note", role), tag("div", content))


def decisions(run: Recorded, limit: int) -> Markup | None:
    made = [event for event in run.events if event.type == "decided" and event.payload]
    waiting = pending_in(run.run, run.info.id)
    rows = [_decision(event) for event in made[:limit]]
    for each in waiting[:limit]:
        rows.append([each.step, badge(each.kind), f"Pending as {each.id}", _shown(each.arguments)])
    left = len(made) + len(waiting) - len(rows)
    return panel("Decisions", table(["Step", "Decision", "By", "Detail"], rows), _left_out(left, "decisions"))


def _decision(event: Event) -> list[object]:
    made = json.loads(event.payload or b"")
    by = [made["by"], tag("div.note", f"{moment(event.time_us):%Y-%m-%d %H:%M:%S}")]
    return [event.path, badge(made["decision"]), by, made.get("reason")]


def bottlenecks(steps: Iterable[StepRecord]) -> Markup | None:
    times: dict[str, list[int]] = {}
    for step in steps:
        times.setdefault(step.name, []).append(step.elapsed_us)
    total = sum(map(sum, times.values())) or 1
    rows = [
        [name, f"{len(each):,}", duration(max(each)), duration(sum(each)), f"{sum(each) / total:.0%}"]
        for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))[:5]
    ]
    return panel("Bottlenecks", table(["Step", ">Calls", ">Slowest", ">Total", ">Share"], rows))


def spending(runs: Sequence[Recorded]) -> Markup | None:
    totals: dict[str, Usage] = {}
    for run in runs:
        for agent, usage in run.usage.items():
            totals[agent] = totals.get(agent, Usage()) + usage
    rows = [
        [agent, f"{used.input_tokens:,}", f"{used.cached_tokens:,}", f"{used.output_tokens:,}", cost(used)]
        for agent, used in sorted(totals.items(), key=lambda item: -item[1].tokens)[:20]
    ]
    guessed = any(used.estimated for used in totals.values())
    return panel(
        "Tokens and cost",
        table(["Agent", ">In", ">Cached", ">Out", ">Cost"], rows),
        _left_out(len(totals) - len(rows), "agents"),
        tag("p.note", "Some counts are estimates, as a server reported none.") if guessed else None,
    )


def cost(usage: Usage) -> str:
    return f"{usage.cost.normalize():f}" if usage.cost else "—"


def _status(step: StepRecord) -> str:
    return "fell_back" if step.fallback else step.state


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _left_out(count: int, things: str) -> Markup | None:
    return tag("p.note.gap", f"{count:,} {things} are left out here.") if count > 0 else None
