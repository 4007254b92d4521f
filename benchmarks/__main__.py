"""Time pyharness, alone or beside its peers. Each workload runs in a fresh process, for each in turn."""

import argparse
import dataclasses
import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from . import chart, report
from .contenders import CONTENDERS, Contender
from .measure import Samples
from .workloads import POSTGRESQL, SERVER, WORKLOADS, Workload

ROOT = Path(__file__).parent.parent


def select(start: str) -> list[Workload]:
    """The workload of that name, or else all whose names start so."""
    among = POSTGRESQL if start.startswith("postgresql") else WORKLOADS
    named = [workload for workload in among if workload.name == start]
    return named or [workload for workload in among if workload.name.startswith(start)]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = ", ".join(workload.name for workload in WORKLOADS + POSTGRESQL)
    add("--only", default="", help=f"workloads, or the starts of their names: {names}")
    add("--contenders", default="pyharness", help=f"all, or some of: {', '.join(report.TITLES)}")
    add("--seconds", type=float, default=1, help="how long to sample each timed workload (default: 1)")
    add("--base-url", help="measure in front of this real server, not the mock; needs --model")
    add("--model", default="", help="the real server's model")
    add("--out", type=Path, default=ROOT / "dist/benchmarks", help="the folder for the JSON and the chart")
    add("--publish", action="store_true", help="write them to docs/, and the tables into docs/benchmarks.md")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the benchmarks read /proc, so they need Linux")
    if bool(options.base_url) != bool(options.model):
        parser.error("--base-url and --model go together")
    if not options.seconds > 0:
        parser.error("--seconds must be more than 0")
    starts = options.only.split(",")
    names = list(report.TITLES) if options.contenders == "all" else options.contenders.split(",")
    unknown = [start for start in starts if not select(start)]
    if unknown := unknown + [name for name in names if name not in report.TITLES]:
        parser.error(f"there is no {unknown[0]!r}; --help lists the workloads and contenders")
    chosen = [workload for start in starts for workload in select(start)]
    options.workloads = [SERVER] if options.base_url else chosen
    options.contenders = [contender for contender in CONTENDERS if contender.name in names]
    return options


def run(options: argparse.Namespace) -> dict[str, Any]:
    pythons = {contender: contender.python() for contender in options.contenders}
    # A proxy would be timed too, and without cached bytecode so would the compiler.
    dropped = re.compile(r".*_proxy|PYTHONDONTWRITEBYTECODE", re.IGNORECASE)
    environment = {name: value for name, value in os.environ.items() if not dropped.fullmatch(name)}
    failures = []

    @functools.cache
    def measure(name: str, contender: Contender) -> Samples | None:
        print(f"{name}: {contender.title}", file=sys.stderr, flush=True)
        command = [pythons[contender], "-m", "benchmarks.worker", name, contender.name, str(options.seconds)]
        command += [options.base_url.rstrip("/"), options.model] if options.base_url else []
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            print(done.stderr, file=sys.stderr)
            failures.append(f"{name} for {contender.title}")
            return None
        return json.loads(done.stdout.splitlines()[-1])

    def rows(workload: Workload) -> list[report.Row]:
        found = {}
        for contender in options.contenders:
            if contender.name == "pyharness":
                found[contender.name] = measure(workload.name, contender)
            elif workload.needs in contender.can:
                found[contender.name] = measure(workload.peers_run or workload.name, contender)
        return [
            report.row(workload, figure, {name: each[index] for name, each in found.items() if each})
            for index, figure in enumerate(workload.figures)
        ]

    return {
        "command": " ".join(["python -m benchmarks", *sys.argv[1:]]),
        "hardware": report.hardware(),
        "contenders": [dataclasses.asdict(contender) for contender in options.contenders],
        "rows": [row for workload in options.workloads for row in rows(workload)],
        "failures": failures,
    }


def publish(section: str, text: str) -> None:
    page = ROOT / "docs/benchmarks.md"
    before, opening, rest = page.read_text(encoding="utf-8").partition(f"<!-- {section} -->\n")
    _, closing, after = rest.partition(f"<!-- end of {section} -->")
    page.write_text(f"{before}{opening}{text}\n{closing}{after}", encoding="utf-8")


def main() -> int:
    options = parse()
    results = run(options)
    text = report.markdown(results)
    print(text)
    publishing = options.publish and not results["failures"]
    name = "server" if options.base_url else "postgresql" if options.only == "postgresql" else "results"
    folder = ROOT / "docs/benchmarks" if publishing else options.out
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / f"{name}.svg").write_text(chart.draw(results), encoding="utf-8")
    if publishing:
        publish(name, f"![Chart of the results](benchmarks/{name}.svg)\n\n{text}")
    print(f"\nWrote {name}.json and {name}.svg in {folder}")
    return 1 if results["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
