"""`pending`, `approve`, `reject`, `settle` and `resume`: what an operator does about a run that waits."""

import argparse
import getpass
import json
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict
from datetime import datetime
from typing import Any

from pyharness import Harness, Pending
from pyharness.cli.loading import load
from pyharness.cli.stores import opened
from pyharness.cli.terminal import one_line, safe
from pyharness.errors import UsageError
from pyharness.kernel.codec import encode


def register(verbs: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def changing(name: str, run: Callable[..., object], summary: str) -> argparse.ArgumentParser:
        parser = verbs.add_parser(name, help=summary, description=summary)
        parser.add_argument("store")
        parser.add_argument("run_id", metavar="RUN")
        parser.add_argument("--key", help="the private key, if the store is signed")
        parser.set_defaults(run=run)
        return parser

    def deciding(name: str, summary: str) -> argparse.ArgumentParser:
        parser = changing(name, decide, summary)
        parser.add_argument("pending_id", metavar="ID", help="as `pyharness pending` lists it")
        parser.add_argument("--by", metavar="NAME", help="who decides (your user name)")
        parser.add_argument("--reason", help="why; a model is told the reason for a rejection")
        parser.set_defaults(decision=name, result=None)
        return parser

    parser = verbs.add_parser("pending", help="list the approvals and unknown writes that await a decision")
    parser.add_argument("store")
    parser.add_argument("run_id", nargs="?", metavar="RUN", help="every run if left out")
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(run=list_pending)

    deciding("approve", "let a call run when its run is resumed")
    deciding("reject", "refuse a call")
    parser = deciding("settle", "say whether a write with an unknown outcome took effect")
    parser.add_argument("decision", choices=["happened", "not_happened"])
    parser.add_argument("--result", type=_json, metavar="JSON", help="what it returned, if it happened")

    parser = changing("resume", resume, "go on with a run after a crash, a pause, a failure or a decision")
    parser.add_argument("target", metavar="MODULE:NAME", help="the agent, graph, pipeline or function")
    parser.add_argument("--deps", metavar="MODULE:NAME", help="what its steps get as ctx.deps")
    parser.add_argument("--mask", metavar="MODULE:NAME", help="the mask, if the run began with one")


async def list_pending(args: argparse.Namespace) -> int:
    async with _harness(args.store) as harness:
        pending = await harness.pending(args.run_id)
    if args.json:
        print(json.dumps([asdict(each) for each in pending], indent=2, default=datetime.isoformat))
    else:
        print("\n".join(map(_line, pending)) or "Nothing is pending.")
    return 0


async def decide(args: argparse.Namespace) -> int:
    by = user_name() if args.by is None else args.by
    async with _harness(args.store, args.key) as harness:
        await harness.decide(
            args.run_id, args.pending_id, args.decision, by=by, reason=args.reason, result=args.result
        )
    print(one_line(f"{args.pending_id}: {args.decision}, by {by}. `pyharness resume` goes on with the run."))
    return 0


async def resume(args: argparse.Namespace) -> int:
    target, deps, mask = (name and load(name) for name in (args.target, args.deps, args.mask))
    async with _harness(args.store, args.key, mask) as harness:
        result = await harness.resume(target, args.run_id, deps=deps)
    if result.status == "completed":
        print(safe(result.output if isinstance(result.output, str) else encode(result.output).decode()))
    else:
        why = f": {result.error}" if result.error else ""
        print(safe(f"The run is {result.status}{why}"), file=sys.stderr)
    for pending in result.pending:
        print(_line(pending), file=sys.stderr)
    return 0 if result.status == "completed" else 1


@asynccontextmanager
async def _harness(target: str, key: str | None = None, mask: Any = None) -> AsyncIterator[Harness]:
    async with opened(target, key=key) as store, Harness(store, mask=mask) as harness:
        yield harness


def _line(pending: Pending) -> str:
    expires = f"  until {pending.expires:%Y-%m-%d %H:%M:%S} UTC" if pending.expires else ""
    arguments = json.dumps(pending.arguments, ensure_ascii=False)
    return one_line(f"{pending.run_id}  {pending.id}  {pending.kind}  {arguments}{expires}")


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError("""give JSON, as in '{"id": 7}' or, for text, '"done"'""") from None


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise UsageError("this process has no user name: say who decides with --by") from None
