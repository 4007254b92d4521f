"""The `pyharness` command. Exit status 0 is success, 1 a failed check or run, and 2 wrong use."""

import argparse
import asyncio
import inspect
import io
import os
import sys
from collections.abc import Sequence

from pyharness import HarnessError, __version__
from pyharness.cli import chat, compare, decisions, demo, doctor, record, replay, report, runs
from pyharness.cli.terminal import safe
from pyharness.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pyharness", description="Run agents, and read and prove their record."
    )
    parser.add_argument("--version", action="version", version=f"pyharness {__version__}")
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (
        demo,
        chat,
        runs,
        decisions,
        doctor,
        record,
        replay,
        compare,
        report,
    ):
        module.register(verbs)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack a character that a user wrote
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = asyncio.run(args.run(args)) if inspect.iscoroutinefunction(args.run) else args.run(args)
        sys.stdout.flush()
    except HarnessError as error:
        print(f"pyharness: {safe(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would meet it again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
