"""The verbs that keep and check the record: keygen, verify, anchor, export, import and erase."""

import argparse
import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from pyharness import audit
from pyharness.cli.stores import check_exists, opened
from pyharness.cli.terminal import safe


def register(verbs: "argparse._SubParsersAction[Any]") -> None:
    def verb(
        name: str, run: Callable[..., object], summary: str, **positional: str
    ) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = verbs.add_parser(name, help=summary, description=summary)
        parser.set_defaults(run=run)
        for argument, meaning in positional.items():
            parser.add_argument(argument, help=meaning)
        return parser

    def public_keys(parser: argparse.ArgumentParser) -> None:
        meaning = "a public key that you trust; repeat it for each key that has signed"
        parser.add_argument("--key", action="extend", nargs=1, default=[], metavar="KEY.pub", help=meaning)

    verb(
        "keygen", _keygen, "make a signing key", path="the private key's file; the public key gets .pub added"
    )

    parser = verb(
        "verify", _verify, "check that a record has not been changed", source="a store or an archive"
    )
    public_keys(parser)
    parser.add_argument(
        "--anchor", action="append", default=[], help="an anchor to hold it to; may be repeated"
    )
    parser.add_argument(
        "--partial", action="store_true", help="the archive has only some of the anchored runs"
    )

    parser = verb(
        "anchor", _anchor, "sign a list of every run's head", store="the store", file="the new anchor"
    )
    parser.add_argument("--key", required=True, help="the private key")
    parser.add_argument("--previous", metavar="ANCHOR", help="the anchor before this one")

    parser = verb("export", _export, "write runs to an archive", store="the store", file="the new archive")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--session", help="only this session")
    only.add_argument("--run", dest="run_id", metavar="RUN", help="only this run")

    public_keys(
        verb("import", _import, "verify an archive and add its runs", store="the store", file="the archive")
    )

    parser = verb(
        "erase", _erase, "erase payloads for good, leaving a record that verifies", store="the store"
    )
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--session", help="every run of this session")
    what.add_argument("--run", dest="run_id", metavar="RUN", help="a run that has no session")
    what.add_argument(
        "--older-than", type=_age, metavar="AGE", help="all with no event for this long, as 90d or 12h"
    )
    parser.add_argument("--key", help="the private key, if the store is signed")


def _age(text: str) -> timedelta:
    if not re.fullmatch(r"[0-9]{1,6}[dh]", text):
        raise argparse.ArgumentTypeError("give whole days or hours, as 90d or 12h")
    return int(text[:-1]) * timedelta(hours=24 if text.endswith("d") else 1)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int], None] | None]:
    """Counts events on one line of a terminal, and clears it."""
    if not sys.stderr.isatty():
        yield None
        return
    try:
        yield lambda events: print(f"\r{events:,} events", end="", file=sys.stderr, flush=True)
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _keygen(args: argparse.Namespace) -> int:
    public = audit.keygen(args.path)
    print(safe(f"Wrote the private key to {args.path}. Keep it secret, and give {public} to your auditors."))
    return 0


async def _verify(args: argparse.Namespace) -> int:
    check_exists(args.source)
    with _progress() as progress:
        found = await audit.verify(
            args.source, keys=args.key, anchors=args.anchor, partial=args.partial, progress=progress
        )
    print(safe(str(found)))
    return 0 if found.ok else 1


async def _anchor(args: argparse.Namespace) -> int:
    async with opened(args.store) as store:
        with _progress() as progress:
            runs = await audit.anchor(
                store, args.file, key=args.key, previous=args.previous, progress=progress
            )
    print(
        safe(f"Anchored {runs:,} runs in {args.file}. Keep it where the store's operators cannot change it.")
    )
    return 0


async def _export(args: argparse.Namespace) -> int:
    async with opened(args.store) as store:
        with _progress() as progress:
            runs = await audit.export_archive(
                store, args.file, session=args.session, run=args.run_id, progress=progress
            )
    print(safe(f"Exported {runs:,} runs to {args.file}."))
    return 0


async def _import(args: argparse.Namespace) -> int:
    async with opened(args.store, create=True) as store:
        with _progress() as progress:
            runs = await audit.import_archive(store, args.file, keys=args.key, progress=progress)
    print(
        f"Imported {runs:,} new runs."
        + ("" if args.key else " No key was given, so only consistency was checked.")
    )
    return 0


async def _erase(args: argparse.Namespace) -> int:
    async with opened(args.store, key=args.key) as store:
        runs = await store.erase(session=args.session, run=args.run_id, older_than=args.older_than)
    if not runs and args.older_than is None:
        print(
            "Nothing was erased: the store has no such run or session, or has erased it already.",
            file=sys.stderr,
        )
        return 1
    print(f"Erased {runs:,} runs.")
    return 0
