"""The page of a run, and the page of a store."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence

from pyharness._core import RunInfo
from pyharness.audit.report import panels
from pyharness.audit.report.markup import Markup, badge, document, duration, panel, table, tag
from pyharness.audit.report.panels import Recorded
from pyharness.audit.verification import Verification
from pyharness.errors import HarnessError
from pyharness.kernel.limits import Usage
from pyharness.kernel.result import moment
from pyharness.kernel.sessions import EXECUTING

ROWS, ROWS_IN_STORE, DETAILED = 300, 30, 20
# What reading a forged payload raises. The page must still be made, to say that it does not verify.
_MALFORMED = (HarnessError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


def of_run(info: RunInfo, data: bytes, found: Verification, *, following: bool) -> str:
    session = f" · session {info.session}" if info.session else ""
    about = f"Run {info.alias or info.id}{session} · {moment(info.created_us):%Y-%m-%d %H:%M:%S} UTC"
    about += " · following: this page reloads itself" if following else ""
    header = tag("header", tag("h1", info.name, badge(_status(info))), tag("p.note", about))
    body = _body(_read(info, data), ROWS)
    return document(
        f"{info.name}: {_status(info)}",
        header,
        _verdict(found, "Only this run was checked."),
        body,
        reloads=following,
    )


def of_store(
    infos: Sequence[RunInfo], records: Mapping[str, bytes], found: Verification, *, more: bool
) -> str:
    """`infos` are the newest runs, and `records` the events of those that were read."""
    read = {info.id: _read(info, records[info.id]) for info in infos if info.id in records}
    runs = {id: run for id, run in read.items() if run is not None}
    statuses = Counter(map(_status, infos))
    notes = [f"The store has {found.runs:,} runs and {found.events:,} events."] if found.ok else []
    if more:
        notes.append(f"This page is about the newest {len(infos)}, and leaves out the older runs.")
    if unread := len(infos) - len(runs):
        notes.append(f"{unread} of the runs listed are too long or too damaged to count in the figures.")
    if len(infos) > (shown := min(len(runs), DETAILED)):
        notes.append(f"{shown} are shown in detail. Give a run's id to report on any other.")
    detailed = list(runs)[:DETAILED]
    rows = [_row(info, runs.get(info.id), info.id in detailed) for info in infos]
    counted = list(runs.values())
    return document(
        "Runs",
        tag("header", tag("h1", "Runs"), tag("p.note", " ".join(notes))),
        _verdict(found),
        _figures({name.replace("_", " "): count for name, count in statuses.most_common()}, counted),
        tag(
            "div.columns",
            panels.bottlenecks(step for run in counted for step in run.leaves),
            panels.spending(counted),
        ),
        panel(
            "Newest first",
            table(["Run", "Name", "Started (UTC)", "Status", ">Events", ">Time", ">Tokens"], rows),
        ),
        [_detail(runs[id]) for id in detailed],
    )


def _row(info: RunInfo, run: Recorded | None, linked: bool) -> list[object]:
    name, started = info.alias or info.id, f"{moment(info.created_us):%Y-%m-%d %H:%M:%S}"
    return [
        *(tag("a", name, href=f"#{info.id}") if linked else name, info.name, started),
        *(badge(_status(info)), f"{info.events:,}", run and duration(run.end - run.start)),
        run and f"{sum(used.tokens for used in run.usage.values()):,}",
    ]


def _detail(run: Recorded) -> Markup:
    info = run.info
    heading = tag("h1", info.name, badge(_status(info)), tag("span.note", info.alias or info.id))
    return tag("article", heading, _body(run, ROWS_IN_STORE), id=info.id)


def _read(info: RunInfo, data: bytes) -> Recorded | None:
    try:
        return Recorded(info, data)
    except _MALFORMED:
        return None


def _body(run: Recorded | None, rows: int) -> object:
    if run is not None and run.info.erased:
        return tag(
            "p.banner.idle",
            f"This run has been erased. The headers of its {run.info.events} events are left.",
        )
    try:
        if run is not None:
            figures = {"time": duration(run.end - run.start), "steps": f"{len(run.steps):,}"}
            beside = panels.decisions(run, rows), panels.bottlenecks(run.leaves), panels.spending([run])
            below = tag("div.columns", panels.messages(run, rows), tag("div", beside))
            return [
                _notices(run),
                _figures(figures, [run]),
                panels.flows(run),
                panels.timeline(run, rows),
                below,
            ]
    except _MALFORMED:
        pass
    return tag("p.banner.bad", "This run's events cannot be read.")


def _notices(run: Recorded) -> list[Markup]:
    notices = []
    if fork := run.opening.get("fork"):
        text = f"A fork of run {fork['run']} at {fork['step']}. The steps before that are copies."
        notices.append(tag("p.banner.idle", text))
    if error := run.ending.get("error"):
        where = f" at {error['step']}" if error.get("step") else ""
        detail = f" ({error['detail']})" if error.get("detail") else ""
        notices.append(tag("p.banner.bad", tag("b", error["kind"], where), error["message"], detail))
    if reason := run.ending.get("reason"):
        notices.append(tag("p.banner.idle", tag("b", "No answer"), reason))
    if escalation := run.ending.get("escalation"):
        notices.append(
            tag("p.banner.open", tag("b", "Escalated"), json.dumps(escalation, ensure_ascii=False))
        )
    return notices


def _figures(first: Mapping[str, object], runs: Sequence[Recorded]) -> Markup:
    used = sum((usage for run in runs for usage in run.usage.values()), Usage())
    kinds = Counter(step.kind for run in runs for step in run.steps)
    figures = {**first, "model calls": f"{kinds['model']:,}", "tool calls": f"{kinds['tool']:,}"}
    figures |= {"tokens": f"{used.tokens:,}", "cost": panels.cost(used)}
    tiles = [tag("div", tag("b", value), tag("span.note", name)) for name, value in figures.items()]
    return tag("div.figures", tiles)


def _verdict(found: Verification, *scope: str) -> Markup:
    if not found.ok:
        faults = [tag("div", str(fault)) for fault in found.faults]
        return tag("div.banner.bad", tag("b", "The record does not verify"), faults)
    word, colour = ("Verified", "good") if found.signed else ("Consistent", "open")
    return tag(f"p.banner.{colour}", tag("b", word), " ".join([*str(found).splitlines()[1:], *scope]))


def _status(info: RunInfo) -> str:
    return (
        "erased" if info.erased else "crashed" if info.status in EXECUTING and not info.live else info.status
    )
