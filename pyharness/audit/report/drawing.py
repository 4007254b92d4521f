"""A graph or a pipeline as SVG: columns from left to right, with the edges that go back drawn beneath."""

from collections import Counter
from collections.abc import Mapping, Sequence

from pyharness.audit.report.markup import Markup, tag, tone

MAX_NODES, MAX_EDGES = 60, 240
WIDTH, HEIGHT, ACROSS, DOWN = 132, 44, 172, 66
Edge = tuple[str, str]


def draw(nodes: Sequence[str], edges: Sequence[Edge], visits: Mapping[str, Sequence[str]]) -> Markup:
    """`visits` has the status of each visit to a node."""
    if len(nodes) > MAX_NODES or len(edges) > MAX_EDGES:
        return tag("p.note", f"{len(nodes):,} nodes and {len(edges):,} edges are too many to draw.")
    columns, rows, places = _columns(nodes, edges), Counter[int](), {}
    heights = Counter(columns.values())
    tallest = max(heights.values(), default=1)
    for node in nodes:
        column = columns[node]
        places[node] = 2 + column * ACROSS, 26 + (rows[column] + (tallest - heights[column]) / 2) * DOWN
        rows[column] += 1
    lines = [_line(*places[start], *places[end]) for start, end in edges]
    boxes = [_box(node, *places[node], visits.get(node, ())) for node in nodes]
    width, height = max(heights, default=0) * ACROSS + WIDTH + 4, tallest * DOWN + 32
    return tag("div.scroll", tag("svg.flow", lines, boxes, width=width, height=height, role="img"))


def _columns(nodes: Sequence[str], edges: Sequence[Edge]) -> dict[str, int]:
    """The longest way to each node, leaving out the edges that close a cycle."""
    seen, finished = set(), []

    def visit(node: str) -> None:
        if node not in seen:
            seen.add(node)
            for start, end in edges:
                if start == node:
                    visit(end)
            finished.append(node)

    for node in nodes:
        visit(node)
    columns: dict[str, int] = {}
    for node in reversed(finished):
        before = [columns[start] for start, end in edges if end == node and start in columns]
        columns[node] = max(before, default=-1) + 1
    return columns


def _line(x1: float, y1: float, x2: float, y2: float) -> Markup:
    if x2 - x1 == ACROSS:
        x1, y1, y2 = x1 + WIDTH, y1 + HEIGHT / 2, y2 + HEIGHT / 2
        return tag("path", d=f"M{x1} {y1}C{x1 + 22} {y1} {x2 - 26} {y2} {x2 - 1} {y2}m-6 -4l6 4l-6 4")
    # It would cross the boxes between, so it goes over them, or under them if it leads back.
    side, edge = (-1, 0) if x2 > x1 else (1, HEIGHT)
    x1, y1, x2, y2 = x1 + WIDTH / 2 - 14 * side, y1 + edge, x2 + WIDTH / 2 + 14 * side, y2 + edge
    x1 -= 14 if x2 - x1 == 28 else 0
    bend = (min(y1, y2) if side < 0 else max(y1, y2)) + 30 * side
    head = f"m-4 {6 * side}l4 {-6 * side}l4 {6 * side}"
    return tag("path", d=f"M{x1} {y1}C{x1} {bend} {x2} {bend} {x2} {y2}{head}")


def _box(node: str, x: float, y: float, visits: Sequence[str]) -> Markup:
    status = visits[-1] if visits else "not run"
    times = f", {len(visits):,} visits" if len(visits) > 1 else ""
    return tag(
        f"g.{tone(status)}",
        tag("title", node),
        tag("rect", x=x, y=y, width=WIDTH, height=HEIGHT, rx=8),
        tag("text.name", node if len(node) < 18 else node[:16] + "…", x=x + WIDTH / 2, y=y + 19),
        tag("text", status.replace("_", " ") + times, x=x + WIDTH / 2, y=y + 34),
    )
