"""The verbs that put recorded runs to work again: replay, fork and dataset."""

import argparse
import json
from typing import Any

from pyharness import Harness
from pyharness.cli.loading import load
from pyharness.cli.stores import opened
from pyharness.cli.terminal import safe
from pyharness.cli.timeline import timeline


def register(verbs: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = verbs.add_parser("replay", help="check today's code against recorded runs")
    parser.add_argument("store", help="a store or an archive")
    parser.add_argument("runnable", metavar="MODULE:NAME")
    parser.add_argument("run_id", nargs="?", metavar="RUN", help="every run of that name if left out")
    parser.set_defaults(run=replay)

    parser = verbs.add_parser("fork", help="run again from a step, as a new run")
    parser.add_argument("store")
    parser.add_argument("runnable", metavar="MODULE:NAME", help="with the prompt and model to try")
    parser.add_argument("run_id", metavar="RUN")
    parser.add_argument("step", help="its path, as model#1")
    parser.add_argument("--state", type=_fields, metavar="JSON", help="fields to change in a graph's state")
    parser.add_argument("--writes", action="store_true", help="let the fork perform writes")
    parser.add_argument("--key", help="the private key, if the store is signed")
    parser.set_defaults(run=fork)

    parser = verbs.add_parser("dataset", help="write recorded runs as cases for compare")
    parser.add_argument("store", help="a store or an archive")
    parser.add_argument("file", help="the new JSON Lines file")
    parser.add_argument("--name", help="only the runs of this agent, graph or pipeline")
    parser.add_argument("--session", help="only this session")
    parser.set_defaults(run=dataset)


async def replay(args: argparse.Namespace) -> int:
    from pyharness import audit

    found = await audit.replay(load(args.runnable), args.store, args.run_id)
    print(safe("\n".join(map(str, found))) or "No divergence: the code does what the record shows.")
    return 1 if found else 0


async def fork(args: argparse.Namespace) -> int:
    runnable = load(args.runnable)
    async with opened(args.store, key=args.key) as store, Harness(store) as harness:
        result = await harness.fork(runnable, args.run_id, args.step, state=args.state, writes=args.writes)
    print(*timeline(result.record), f"\nThe fork is run {result.run_id}: {result.status}.", sep="\n")
    return 1 if result.error else 0


async def dataset(args: argparse.Namespace) -> int:
    from pyharness import audit

    cases = await audit.export_dataset(args.store, args.file, name=args.name, session=args.session)
    print(safe(f"Wrote {cases:,} cases to {args.file}."))
    return 0


def _fields(text: str) -> dict[str, Any]:
    try:
        if isinstance(fields := json.loads(text), dict):
            return fields
    except (ValueError, RecursionError):
        pass
    raise argparse.ArgumentTypeError("""give a JSON object, as '{"n": 3}'""")
