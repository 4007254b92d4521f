"""Draws results as SVG: a panel for each figure, with bars on a linear scale from zero."""

from html import escape
from typing import Any

from .report import PEERS, TITLES, Row, number, value

_WIDTH, _LABEL, _BAR, _LINE, _MARGIN = 440, 112, 250, 18, 20
_HEADLINES = ("turn-10", "first-200", "token", "paced-200", "transition-small", "transition-write")


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(text)}</text>'


def _panel(row: Row, left: int, top: int) -> list[str]:
    values = {name: value(row, name) for name in row["results"]}
    parts = [_text(left, top, f"{row['title']} ({row['unit']})", 'font-size="13" font-weight="bold"')]
    for index, name in enumerate(sorted(values, key=values.__getitem__), 1):
        y, width = top + 4 + index * _LINE, max(1.5, _BAR * values[name] / (max(values.values()) or 1))
        colour = "#0b6bcb" if name == "pyharness" else "#7d8590" if name in PEERS else "#d0d7de"
        style = f'font-weight="bold" fill="{colour}"' if name == "pyharness" else ""
        label = number(values[name])
        if name == "pyharness" and row["ratio"] and row["ratio"] > 1:
            label += f", {number(row['ratio'])}x less than {TITLES[row['best_peer']]}"
        parts += [
            _text(left + _LABEL - 8, y, TITLES[name], f'text-anchor="end" {style}'),
            f'<rect x="{left + _LABEL}" y="{y - 11}" width="{width:.1f}" height="13" fill="{colour}"/>',
            _text(round(left + _LABEL + width + 6), y, label, style),
        ]
    return parts


def draw(results: dict[str, Any]) -> str:
    """Chart the headline workloads, or all that were run if those were not."""
    rows = [row for row in results["rows"] if row["results"]]
    rows = [row for name in _HEADLINES for row in rows if row["workload"] == name] or rows
    parts, top = [], _MARGIN + 12
    for index in range(0, len(rows), 2):
        pair = rows[index : index + 2]
        for column, row in enumerate(pair):
            parts += _panel(row, _MARGIN + column * _WIDTH, top)
        top += 44 + _LINE * max(len(row["results"]) for row in pair)
    note = "Medians unless marked. pyharness journals every step; the other agents store nothing."
    parts += [_text(_MARGIN, top + 16 * line, text) for line, text in enumerate((note, results["hardware"]))]
    width, height = 2 * _WIDTH + _MARGIN, top + 16 + _MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img"'
        f' viewBox="0 0 {width} {height}" font-family="Arial, sans-serif" font-size="12" fill="#1f2328">\n'
        '<title>Benchmark results</title>\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
