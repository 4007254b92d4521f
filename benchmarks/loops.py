"""Score the loop detector on recorded runs, beside the plain rule `stale(4)`.

    python -m benchmarks.loops RUNS.jsonl

docs/loops.md describes the file. Only a run's first alarm counts. The exit status is 1 if the
detector alarms on more than 1% of the successful runs, or catches under 94% of those that hit a step limit.
"""

import argparse
import json
import statistics
import sys
import zlib
from itertools import groupby
from pathlib import Path

from pyharness import LoopDetector


class Stale4:
    """The baseline: the last four calls each repeated a call and its result, and this call is not new."""

    def __init__(self):
        self.results = {}
        self.streak = 0

    def check(self, tool, arguments):
        return self.streak >= 4 and json.dumps([tool, arguments], sort_keys=True) in self.results

    def record(self, tool, arguments, result):
        results = self.results.setdefault(json.dumps([tool, arguments], sort_keys=True), set())
        self.streak = self.streak + 1 if result in results else 0
        results.add(result)


def first_alarm(rule, run):
    """How many calls of its turn had run before the first alarm, or None."""
    for _, calls in groupby(run["calls"], key=lambda call: call["turn"]):
        detector = rule()
        for done, call in enumerate(calls):
            if detector.check(call["tool"], call["arguments"]):
                return done
            detector.record(call["tool"], call["arguments"], call["result"])
    return None


def alarms(rule, runs, outcome):
    """Where each alarm fell in the runs with this outcome, and how many such runs there are."""
    found = [first_alarm(rule, run) for run in runs if run["outcome"] == outcome]
    return [at for at in found if at is not None], len(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path)
    try:
        with parser.parse_args().runs.open(encoding="utf-8-sig") as lines:
            runs = [json.loads(line) for line in lines if line.strip()]
        groups = {"all": runs}
        for run in runs:
            groups.setdefault(run["source"], []).append(run)
        for half in (0, 1):
            groups[f"half {half + 1}"] = [run for run in runs if zlib.crc32(run["id"].encode()) % 2 == half]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read the runs: {error!r}")

    print("| runs | rule | false alarms | caught | failed runs with an alarm | median calls before a catch |")
    print("|---" * 6 + "|")
    for name, group in groups.items():
        for label, rule in (("pyharness", LoopDetector), ("stale(4)", Stale4)):
            scores = [alarms(rule, group, outcome) for outcome in ("success", "step_limit", "failure")]
            cells = [f"{len(hits) / n:.1%} ({len(hits)}/{n})" if n else "-" for hits, n in scores]
            delay = f"{statistics.median(scores[1][0]):g}" if scores[1][0] else "-"
            print(f"| {' | '.join([name, label, *cells, delay])} |")

    false, successes = alarms(LoopDetector, runs, "success")
    caught, stuck = alarms(LoopDetector, runs, "step_limit")
    return int(100 * len(false) > successes or 100 * len(caught) < 94 * stuck)


if __name__ == "__main__":
    sys.exit(main())
