"""`pyharness report`: one HTML page about a run or a store."""

import argparse

from pyharness.cli.terminal import safe


def register(verbs: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = verbs.add_parser("report", help="write an HTML page about a run or a store")
    parser.add_argument("store", help="a store or an archive")
    parser.add_argument("run_id", nargs="?", metavar="RUN", help="the whole store if left out")
    parser.add_argument("-o", "--output", default="report.html", metavar="FILE", help="(report.html)")
    parser.add_argument("--key", action="append", default=[], metavar="KEY.pub", help="as for verify")
    parser.add_argument("--anchor", action="append", default=[], help="as for verify")
    parser.add_argument("--follow", action="store_true", help="keep the page up to date until the run ends")
    parser.set_defaults(run=report)


async def report(args: argparse.Namespace) -> int:
    from pyharness.audit import write_report

    if args.follow and args.run_id:
        print(safe(f"Following in {args.output} until the run ends. Ctrl-C stops."), flush=True)
    found = await write_report(
        args.store, args.output, run_id=args.run_id, keys=args.key, anchors=args.anchor, follow=args.follow
    )
    print(safe(f"Wrote {args.output}.\n{found}"))
    return 0 if found.ok else 1
