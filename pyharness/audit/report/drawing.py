"""A graph or a pipeline as SVG, in columns. An edge has a lane of its own in each column that it passes."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from pyharness.audit.report.markup import Markup, tag, tone

MAX_NODES, MAX_EDGES = 60, 240
WIDTH, HEIGHT, GAP, ACROSS = 132, 44, 20, 180
Edge = tuple[str, str]
Place = tuple[int, str | Edge]  # a column, and the node or the lane in it


def draw(nodes: Sequence[str], edges: Sequence[Sequence[str]], visits: Mapping[str, Sequence[str]]) -> Markup:
    """`visits` has the status of each visit to a node."""
    if len(nodes) > MAX_NODES or len(edges) > MAX_EDGES:
        return tag("p.note", f"{len(nodes):,} nodes and {len(edges):,} edges are too many to draw.")
    pairs = [(start, end) for start, end in edges]
    columns = _columns(nodes, pairs)
    routes: dict[Edge, list[Place]] = {}
    for edge in pairs:
        left, right = sorted((columns[node], node) for node in edge)
        routes[edge] = [left, *((column, edge) for column in range(left[0] + 1, right[0])), right]
    ys = _stack([(columns[node], node) for node in nodes], list(routes.values()))
    lines = [
        _line([(at[0] * ACROSS, ys[at]) for at in route], route[0][1] != edge[0])
        for edge, route in routes.items()
    ]
    boxes = [
        _box(node, columns[node] * ACROSS, ys[columns[node], node], visits.get(node, ())) for node in nodes
    ]
    width, height = (
        max(columns.values()) * ACROSS + WIDTH + 4,
        2 * max(map(abs, ys.values())) + HEIGHT + 2 * GAP,
    )
    frame = {"width": width, "height": height, "viewBox": f"-2 {-height / 2} {width} {height}"}
    return tag("div.scroll", tag("svg.flow", lines, boxes, role="img", **frame))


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


def _stack(boxes: list[Place], routes: list[list[Place]]) -> dict[Place, float]:
    """The middle of each place. Each column is centred on 0, and ordered by what leads into it."""
    before: dict[Place, list[Place]] = {box: [] for box in boxes}
    for left, right in (pair for route in routes for pair in pairwise(route) if pair[0] != pair[1]):
        before.setdefault(right, []).append(left)
    ys: dict[Place, float] = {}
    for column in range(max(before, key=lambda at: at[0])[0] + 1):
        places = [at for at in before if at[0] == column]
        places.sort(key=lambda at: sum(ys[left] for left in before[at]) / (len(before[at]) or 1))
        sizes = [GAP + HEIGHT * isinstance(at[1], str) for at in places]
        for index, at in enumerate(places):
            ys[at] = sum(sizes[:index]) + (sizes[index] - sum(sizes)) / 2
    return ys


def _line(points: list[tuple[int, float]], back: bool) -> Markup:
    """Through places from left to right. An edge that leads back is dashed, and set a little lower."""
    (x1, y1), (x2, y2) = points[0], points[-1]
    if x1 == x2:
        return tag("path", d=f"M{x1 + 50} {y1 + HEIGHT / 2}c0 20 32 20 32 0m-4 6l4 -6l4 6")
    lower = 12 * back
    points = [(x1, y1 + lower), *points[1:-1], (x2, y2 + lower)]
    curves = "".join(
        f"H{a + WIDTH}C{a + WIDTH + 24} {p} {b - 28} {q} {b} {q}" for (a, p), (b, q) in pairwise(points)
    )
    head = f"M{x1 + WIDTH + 6} {y1 + lower - 4}l-6 4l6 4" if back else f"M{x2 - 6} {y2 - 4}l6 4l-6 4"
    return tag(
        "g",
        tag("path.back" if back else "path", d=f"M{x1 + WIDTH} {y1 + lower}{curves}"),
        tag("path", d=head),
    )


def _box(node: str, x: float, y: float, visits: Sequence[str]) -> Markup:
    status = visits[-1] if visits else "not run"
    times = f", {len(visits):,} visits" if len(visits) > 1 else ""
    return tag(
        f"g.{tone(status)}",
        tag("title", node),
        tag("rect", x=x, y=y - HEIGHT / 2, width=WIDTH, height=HEIGHT, rx=8),
        tag("text.name", node if len(node) < 18 else node[:16] + "…", x=x + WIDTH / 2, y=y - 3),
        tag("text", status.replace("_", " ") + times, x=x + WIDTH / 2, y=y + 12),
    )
