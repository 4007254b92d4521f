"""`pyharness runs` and `pyharness show`: read a store."""

import argparse
import json
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from pyharness._core import RunInfo, read_events, read_run
from pyharness.cli.stores import opened
from pyharness.cli.terminal import one_line
from pyharness.cli.timeline import WIDTH, shown, timeline
from pyharness.journal import Store
from pyharness.kernel.host import find_run
from pyharness.kernel.limits import Usage
from pyharness.kernel.result import Status, moment, pending_in, usage_in
from pyharness.kernel.sessions import EXECUTING


def register(verbs: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = verbs.add_parser("runs", help="list the runs of a store, newest first")
    parser.add_argument("store")
    parser.add_argument("--status", action="append", choices=[each.value for each in Status], default=[])
    parser.add_argument("--session", help="as the list shows it")
    parser.add_argument("--limit", type=_count, default=50, metavar="N", help="0 for all (50)")
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(run=list_runs)

    parser = verbs.add_parser("show", help="show a run's timeline")
    parser.add_argument("store")
    parser.add_argument("run_id", nargs="?", metavar="RUN", help="the newest run if left out")
    parser.add_argument(
        "--at", type=_when, metavar="WHEN", help="as it stood at an event's number or an ISO time (UTC)"
    )
    parser.add_argument("--full", action="store_true", help="do not shorten long values")
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(run=show)


async def list_runs(args: argparse.Namespace) -> int:
    async with opened(args.store) as store:
        runs = await store.runs(statuses=args.status, session=args.session, limit=args.limit or None)
    if args.json:
        print(json.dumps([_described(info) for info in runs], indent=2))
        return 0
    rows = [("RUN", "STARTED (UTC)", "NAME", "STATUS", "EVENTS", "SESSION")]
    for info in runs:
        started = f"{moment(info.created_us):%Y-%m-%d %H:%M:%S}"
        rows.append(
            (info.alias or info.id, started, info.name, _status(info), str(info.events), info.session or "")
        )
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    if len(runs) == args.limit > 0:
        print(f"These are the newest {args.limit}: --limit 0 lists all.")
    return 0


async def show(args: argparse.Namespace) -> int:
    async with opened(args.store) as store:
        newest = await store.runs(limit=1) if args.run_id is None else []
        info = newest[0] if newest else await find_run(store, args.run_id or "newest")
        if args.at is not None:
            return await _show_at(store, info, args)
        [record] = await store.read([info.id])
    if args.json:
        print(_as_json(info, record))
        return 0
    session = f", session {info.session}" if info.session else ""
    print(one_line(f"{info.name}: {_status(info)} (run {info.alias or info.id}{session})"))
    print(f"Started {moment(info.created_us):%Y-%m-%d %H:%M:%S} UTC\n")
    for line in timeline(record, full=args.full):
        print(line)
    if (usage := sum(usage_in(record).values(), Usage())).tokens:
        cost = f", costing {usage.cost:f}" if usage.cost else ""
        print(f"\n{usage.input_tokens} tokens in and {usage.output_tokens} out{cost}")
    for pending in pending_in(read_run(record, info.live), info.id):
        print(f"Pending: {pending.id} ({pending.kind})")
    return 0


async def _show_at(store: Store, info: RunInfo, args: argparse.Namespace) -> int:
    from pyharness.audit import run_at

    then = await run_at(store, info.id, args.at)
    if args.json:
        print(json.dumps(asdict(then), indent=2, default=datetime.isoformat))
        return 0
    at = f"at event {then.event}, {then.time:%Y-%m-%d %H:%M:%S.%f} UTC"
    print(one_line(f"{info.name}: {then.status} {at} (run {then.run_id})"))
    parts = {
        "Steps": [f"{step.path}: {step.status}" for step in then.steps],
        "Pending": [f"{each.id} ({each.kind}): {shown(each.arguments)}" for each in then.pending],
        "History": [_message(message) for message in then.history],
        "Messages": [_message(message) for message in then.messages],
        "State": [f"{path}{path and ': '}{shown(state)}" for path, state in then.states.items()],
    }
    for title, lines in parts.items():
        lines = [line if args.full or len(line) <= WIDTH else line[:WIDTH] + "…" for line in lines]
        if lines:
            print(f"\n{title}", *map(one_line, lines), sep="\n  ")
    return 0


def _message(message: dict[str, Any]) -> str:
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    parts = [shown(message["content"])] if message.get("content") else []
    return " ".join([f"{message['role']}:", *parts, *(f"{c['name']}({c['arguments']})" for c in calls)])


def _as_json(info: RunInfo, record: bytes) -> str:
    events = [
        {
            "seq": event.seq,
            "time": moment(event.time_us).isoformat(),
            "type": event.type,
            "kind": event.kind,
            "path": event.path,
            "elapsed_us": event.elapsed_us,
            "payload": json.loads(event.payload or b"null"),
        }
        for event in read_events(record)
    ]
    return json.dumps(_described(info) | {"events": events}, indent=2)


def _described(info: RunInfo) -> dict[str, Any]:
    return {
        "run_id": info.alias or info.id,
        "name": info.name,
        "status": info.status,
        "session": info.session,
        "started": moment(info.created_us).isoformat(),
        "updated": moment(info.updated_us).isoformat(),
        "events": info.events,
        "live": info.live,
        "erased": info.erased,
    }


def _status(info: RunInfo) -> str:
    note = " (erased)" if info.erased else " (crashed)" if info.status in EXECUTING and not info.live else ""
    return info.status + note


def _when(text: str) -> int | datetime:
    if text.removeprefix("-").isdecimal():
        return int(text)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError("give an event's number, or a time as 2027-01-31T14:05:09") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise argparse.ArgumentTypeError("give a whole number, or 0 for all")
    return int(text)
