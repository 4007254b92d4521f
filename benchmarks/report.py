"""Turns samples into rows, and rows into tables. A row is plain data, the same as in results.json."""

import os
import platform
import re
import statistics
from pathlib import Path
from typing import Any

from .contenders import CONTENDERS
from .workloads import Figure, Workload

Row = dict[str, Any]

TITLES = {contender.name: contender.title for contender in CONTENDERS}
PEERS = {contender.name for contender in CONTENDERS if contender.peer}


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory:.0f} GiB, {platform.system()}, Python {platform.python_version()}"
    )


def summary(samples: list[float]) -> dict[str, float]:
    """Spread is the distance between the quartiles, as a share of the median."""
    cuts = statistics.quantiles(samples, n=100, method="inclusive") if samples[1:] else samples * 99
    spread = (cuts[74] - cuts[24]) / cuts[49] if cuts[49] else 0
    figures = {"p50": cuts[49], "p99": cuts[98], "mean": statistics.fmean(samples), "spread": spread}
    return {name: round(value, 3) for name, value in figures.items()} | {"samples": len(samples)}


def row(workload: Workload, figure: Figure, samples: dict[str, list[float]]) -> Row:
    results = {name: summary(values) for name, values in samples.items()}
    values = {name: result[figure.statistic] for name, result in results.items()}
    ours = values.get("pyharness")
    peers = sorted(values.keys() & PEERS, key=values.__getitem__, reverse=figure.at_least is not None)
    ratio = values[peers[0]] / ours if peers and ours and figure.at_least is None else None
    target, met = "", None
    if figure.times:
        target, met = f"{figure.times:g}x", None if ratio is None else ratio >= figure.times
    elif figure.at_most:
        target, met = f"≤ {figure.at_most:,}", None if ours is None else ours <= figure.at_most
    elif figure.at_least:
        target, met = f"≥ {figure.at_least:,}", None if ours is None else ours >= figure.at_least
    return {
        "workload": workload.name,
        "title": figure.title,
        "unit": figure.unit,
        "statistic": figure.statistic,
        "results": results,
        "best_peer": peers[0] if peers else None,
        "ratio": ratio and round(ratio, 2),
        "target": target,
        "met": met,
    }


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def value(row: Row, name: str) -> float:
    return row["results"][name][row["statistic"]]


def _table(lines: list[list[str]]) -> str:
    """Markdown, padded so that it reads well in a terminal too."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cells(result: dict[str, float] | None) -> list[str]:
    if result is None:
        return ["", "", ""]
    if result["samples"] == 1:
        return [number(result["p50"]), "", ""]
    return [number(result["p50"]), number(result["p99"]), f"{result['spread']:.0%}"]


def overview(rows: list[Row]) -> str:
    lines = [["Workload", "Unit", "p50", "p99", "Spread", "Best peer", "Ratio", "Target", "Met"]]
    for row in rows:
        peer = row["best_peer"]
        lines.append(
            [
                row["title"],
                row["unit"],
                *_cells(row["results"].get("pyharness")),
                f"{TITLES[peer]} {number(value(row, peer))}" if peer else "",
                f"{number(row['ratio'])}x" if row["ratio"] else "",
                row["target"],
                {True: "yes", False: "NO", None: ""}[row["met"]],
            ]
        )
    return _table(lines)


def details(rows: list[Row]) -> str:
    lines = [["Workload", "Contender", "p50", "p99", "Spread", "Samples"]]
    for row in rows:
        for index, name in enumerate(sorted(row["results"], key=lambda name: value(row, name))):
            title = "" if index else f"{row['title']} ({row['unit']})"
            result = row["results"][name]
            lines.append([title, TITLES[name], *_cells(result), f"{result['samples']:,}"])
    return _table(lines)


def stores(contenders: list[dict[str, Any]]) -> str:
    lines = [[each["title"], " ".join(each["requirements"][:1]), each["stores"]] for each in contenders]
    return _table([["Contender", "Version", "What it stores"], *lines])


def markdown(results: dict[str, Any]) -> str:
    rows = results["rows"]
    parts = [
        f"`{results['command']}` on {results['hardware']}.",
        overview(rows),
        stores(results["contenders"]),
    ]
    if any(each["name"] != "pyharness" for each in results["contenders"]):
        parts.append(details(rows))
    return "\n\n".join(parts + [f"Failed: {failure}." for failure in results["failures"]])
