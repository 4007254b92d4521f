"""`pyharness compare`: two versions of a runnable on one data set."""

import argparse
import asyncio
import json
import math
import sys
from dataclasses import asdict, dataclass
from decimal import Decimal
from statistics import fmean, median
from time import monotonic
from typing import Any

from pydantic_core import from_json

from pyharness import Budget, Harness, HarnessError
from pyharness.cli.loading import load
from pyharness.cli.terminal import one_line
from pyharness.errors import UsageError
from pyharness.kernel.codec import encode
from pyharness.kernel.tool import Runnable, as_runnable

KEYS = ("id", "input", "expected", "history")
WIDTH = 40


@dataclass
class Outcome:
    output: Any = None
    score: float | None = None
    error: str | None = None
    seconds: float = 0.0
    tokens: int = 0
    cost: Decimal = Decimal(0)
    fell_back: bool = False

    def __str__(self) -> str:
        if self.error:
            return f"FAILED: {self.error}"
        return ("FELL BACK: " if self.fell_back else "") + json.dumps(self.output, ensure_ascii=False)


def register(verbs: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = verbs.add_parser("compare", help="run two versions on one data set")
    parser.add_argument("versions", nargs=2, metavar="MODULE:NAME")
    parser.add_argument("data", help='JSON Lines of {"input", and optionally "id", "expected", "history"}')
    parser.add_argument("--score", metavar="MODULE:NAME", help="a function of the output and `expected`")
    parser.add_argument("--output", metavar="NAME", help="look only at this stage or field of each output")
    parser.add_argument("--deps", metavar="MODULE:NAME", help="what steps get as ctx.deps")
    parser.add_argument("--store", default=":memory:", help="where to record the runs")
    parser.add_argument("--jobs", type=int, default=1, help="cases to run at once")
    parser.add_argument("--max-steps", type=int, default=Budget.max_steps, help="for each run")
    parser.add_argument("--json", action="store_true", help="print each case in full, as JSON Lines")
    parser.set_defaults(run=compare)


def read_cases(path: str) -> list[dict[str, Any]]:
    """The whole file is checked before anything runs."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = [(number, line) for number, line in enumerate(file, 1) if line.strip()]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8: save it in that encoding") from None
    cases: list[dict[str, Any]] = []
    for number, line in lines:
        try:
            case = from_json(line)
        except ValueError as error:
            why = str(error).partition(" at line ")[0]
            raise UsageError(
                f"line {number} of {path} is not JSON ({why}): put one object on each line"
            ) from None
        if not isinstance(case, dict) or "input" not in case:
            raise UsageError(f'line {number} of {path} is not an object with an "input"')
        if strange := [key for key in case if key not in KEYS and key.strip().lower() in KEYS]:
            raise UsageError(f"line {number} of {path} has {strange[0]!r}: the keys are {', '.join(KEYS)}")
        cases.append({"id": len(cases) + 1} | case)
    if not cases:
        raise UsageError(f'{path} has no cases: give it lines such as {{"input": "..."}}')
    return cases


async def compare(args: argparse.Namespace) -> int:
    if args.jobs < 1:
        raise UsageError("--jobs must be 1 or more")
    cases, versions = read_cases(args.data), [as_runnable(load(name)) for name in args.versions]
    score = load(args.score) if args.score else lambda output, expected: output == expected
    deps, budget = load(args.deps) if args.deps else None, Budget(max_steps=args.max_steps)
    labels = [f"{version.step.name} {version.version or ''}".strip() for version in versions]
    labels = labels if labels[0] != labels[1] else args.versions
    outcomes, pending = {}, enumerate(cases)

    async def attempt(version: Runnable, case: dict[str, Any]) -> Outcome:
        outcome, start = Outcome(), monotonic()
        try:
            input = version.accepts.restore(json.dumps(case["input"]).encode(), None)
            result = await harness.run(version, input, history=case.get("history"), deps=deps, budget=budget)
            outcome = Outcome(seconds=monotonic() - start, tokens=result.usage.tokens, cost=result.usage.cost)
            outcome.fell_back = any(step.status == "fell_back" for step in result.steps)
            outcome.output = _part(json.loads(encode(result.output)), args.output, strict=True)
        except HarnessError as error:
            outcome.error = f"{error.message}: {error.detail}" if error.detail else error.message
        if outcome.error and (args.score or "expected" in case):
            outcome.score = 0.0
        elif args.score or "expected" in case:
            try:
                outcome.score = float(score(outcome.output, _part(case.get("expected"), args.output)))
            except Exception as error:
                outcome.error, outcome.score = f"the score function raised {error!r}", 0.0
        return outcome

    async def work() -> None:
        for position, case in pending:
            outcomes[position] = [await attempt(version, case) for version in versions]
            done = len(outcomes)
            if done * 20 // len(cases) > (done - 1) * 20 // len(cases):
                print(f"{done} of {len(cases)} cases", file=sys.stderr, flush=True)

    async with Harness(args.store) as harness:
        await asyncio.gather(*(work() for _ in range(min(args.jobs, len(cases)))))
    pairs = [(case["id"], outcomes[position]) for position, case in enumerate(cases)]
    if args.json:
        for name, (a, b) in pairs:
            print(json.dumps({"id": name, "a": asdict(a), "b": asdict(b)}, default=str))
    else:
        rows = [
            [name, *(cell for each in pair for cell in (each, _number(each.score)))] for name, pair in pairs
        ]
        print(_table([["case", labels[0], "score", labels[1], "score"], *rows]), end="\n\n")
        a_total, b_total = (_totals([pair[side] for _, pair in pairs]) for side in (0, 1))
        print(_table([["", *labels], *([name, a_total[name], b_total[name]] for name in a_total)]))
        for name, pair in pairs:
            for label, outcome in zip(labels, pair, strict=True):
                if outcome.error:
                    print(one_line(f"case {name}, {label}: {outcome.error}"))
    return int(any(outcome.error for _, pair in pairs for outcome in pair))


def _part(value: Any, name: str | None, *, strict: bool = False) -> Any:
    if name is not None and isinstance(value, dict) and name in value:
        return value[name]
    if name is not None and strict:
        raise UsageError(f"the output has no {name!r}, which --output names")
    return value


def _totals(outcomes: list[Outcome]) -> dict[str, object]:
    scores = [outcome.score for outcome in outcomes if outcome.score is not None]
    times = sorted(outcome.seconds * 1e3 for outcome in outcomes if not outcome.error)
    return {
        "mean score": _number(fmean(scores) if scores else None),
        "failures": sum(outcome.error is not None for outcome in outcomes),
        "fell back": sum(outcome.fell_back for outcome in outcomes),
        "median ms": _number(median(times) if times else None),
        "p95 ms": _number(times[math.ceil(len(times) * 0.95) - 1] if times else None),
        "tokens": sum(outcome.tokens for outcome in outcomes),
        "cost": f"{sum((outcome.cost for outcome in outcomes), Decimal(0)):f}",
    }


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _table(rows: list[list[Any]]) -> str:
    texts = [[one_line(str(cell)) for cell in row] for row in rows]
    texts = [[text if len(text) <= WIDTH else f"{text[: WIDTH - 1]}…" for text in row] for row in texts]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in texts)
