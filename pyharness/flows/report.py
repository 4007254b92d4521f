"""Reads a flow's run from its record: statuses, latencies, the critical path, and a drawing."""

from dataclasses import dataclass
from datetime import timedelta

from pyharness.kernel.result import Result

_COLOURS = {"finished": "#d3f0d8", "skipped": "#eeeeee", "not_run": "#ffffff", "failed": "#f8d0d0"}
_ATTENTION = "#fdeeb8"


@dataclass(frozen=True)
class Stage:
    """`status` is that of its step, "not_run", or "partial" if it finished but a step under it fell back."""

    name: str
    status: str
    seconds: float = 0.0
    items: int = 0  # the items or rounds that it finished


@dataclass(frozen=True)
class Report:
    stages: dict[str, Stage]
    seconds: float  # from the first stage's start to the last one's end
    throughput: float  # stages finished a second, where a map or a loop counts each item or round
    critical_path: list[str]  # the chain of waits that ended last

    @property
    def bottlenecks(self) -> list[Stage]:
        """The stages on the critical path, slowest first."""
        return sorted((self.stages[name] for name in self.critical_path), key=lambda stage: -stage.seconds)


def statuses(result: Result) -> dict[str, str]:
    """By name, the status of the latest visit of each node or stage."""
    partial = {step.path.partition("/")[0] for step in result.steps if step.status == "fell_back"}
    return {
        step.name: "partial" if step.status == "finished" and step.path in partial else step.status
        for step in result.steps
        if "/" not in step.path
    }


def report(needs: dict[str, list[str]], result: Result) -> Report:
    steps = {step.name: step for step in result.steps if "/" not in step.path and step.name in needs}
    status, items = statuses(result), dict.fromkeys(needs, 0)
    for step in result.steps:
        parent, _, own = step.path.partition("/")
        if step.kind == "stage" and step.status == "finished" and own and "/" not in own:
            items[parent.partition("#")[0]] += 1
    stages = {name: Stage(name, "not_run") for name in needs}
    stages |= {name: Stage(name, status[name], step.seconds, items[name]) for name, step in steps.items()}
    ends = {name: step.started + timedelta(seconds=step.seconds) for name, step in steps.items()}
    path, candidates = [], list(ends)
    while candidates:
        path.append(max(reversed(candidates), key=ends.__getitem__))
        candidates = [name for name in needs[path[-1]] if name in ends]
    seconds = (ends[path[0]] - min(step.started for step in steps.values())).total_seconds() if path else 0.0
    done = sum(stage.items or stage.status == "finished" for stage in stages.values())
    path = [name for name in reversed(path) if status[name] != "skipped"]
    return Report(stages, seconds, done / seconds if seconds else 0.0, path)


def mermaid(nodes: list[str], edges: list[tuple[str, str]], status: dict[str, str] | None) -> str:
    """Names go only inside quoted labels, so one like `end` is not taken for syntax."""
    ids = {name: f"n{number}" for number, name in enumerate(nodes)}
    lines = ["flowchart TD"]
    for name, id in ids.items():
        state = None if status is None else status.get(name, "not_run")
        lines.append(f'{id}["{name}: {state}"]' if state else f'{id}["{name}"]')
        if state:
            lines.append(f"style {id} fill:{_COLOURS.get(state, _ATTENTION)},color:#000")
    if any(target not in ids for _, target in edges):
        lines.append('done(["END"])')
    lines += [f"{ids[source]} --> {ids.get(target, 'done')}" for source, target in edges]
    return "\n    ".join(lines) + "\n"
