"""Every declared type comes back equal and of the same type, or is refused by name."""

import os
import random
import subprocess
import sys
from dataclasses import dataclass, make_dataclass, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, SecretStr

from pyharness import END, Graph, errors


class Colour(Enum):
    RED = "red"


@dataclass(frozen=True)
class Point:
    x: float
    label: str = ""


@dataclass(frozen=True)
class Pixel(Point):
    colour: str = "red"


class Pair(NamedTuple):
    a: int
    b: date


class Named(BaseModel, frozen=True):
    one: int = Field(alias="One")
    two: Decimal = Field(serialization_alias="Two")


class Login(BaseModel):
    password: SecretStr


class Reading(BaseModel):
    value: float


LEAVES = {
    int: [0, -1, 2**70],
    str: ["", 'é"\\\n\x00😀', "NaN"],
    bool: [True, False],
    float: [0.1, -0.0, 1e300, float("inf")],
    bytes: [b"", b"\xff\x00"],
    Decimal: [Decimal("1.10"), Decimal("1E+30")],
    datetime: [datetime(2026, 1, 2, 3, 4, 5, 6), datetime(2026, 1, 2, tzinfo=UTC)],
    timedelta: [timedelta(days=-1, microseconds=1)],
    UUID: [UUID(int=5)],
    Colour: [Colour.RED],
    Point: [Point(1.5, "p")],
    Pair: [Pair(1, date(2026, 1, 2))],
    Named: [Named(One=1, two=Decimal("2.0"))],
    int | str: [1, "1"],
}


def declare(rng, depth):
    """A type, and a maker of its values."""
    if depth == 0:
        kind = rng.choice([*LEAVES])
        return kind, lambda: rng.choice(LEAVES[kind])
    kind, make = declare(rng, depth - 1)
    key = rng.choice([str, int, UUID, Colour])

    def some():
        return [make() for _ in range(rng.randrange(3))]

    choices = [
        (list[kind], some),
        (tuple[kind, ...], lambda: tuple(some())),
        (tuple[kind, int], lambda: (make(), 1)),
        (kind | None, lambda: rng.choice([None, make()])),
        (dict[key, kind], lambda: {rng.choice(LEAVES[key]): each for each in some()}),
    ]
    return rng.choice([*choices, (frozenset[kind], lambda: frozenset(some()))] if depth == 1 else choices)


def shown(value):
    if isinstance(value, list | tuple | frozenset | set):
        return type(value), (sorted if isinstance(value, frozenset | set) else list)(
            repr(shown(v)) for v in value
        )
    if isinstance(value, dict):
        return [(shown(key), shown(part)) for key, part in value.items()]
    return type(value), value.isoformat() if isinstance(value, datetime) else repr(value)


def setting(kind, values):
    """A graph that gives its field `it` each of these values in turn."""
    state = make_dataclass("State", [("it", kind | None, None), ("n", int, 0)], frozen=True)

    async def step(state):
        return replace(state, it=values[state.n], n=state.n + 1)

    graph = Graph("g", state, start="a", effect="read")
    return graph.add("a", step, to=["a", END], route=lambda state: "a" if state.n < len(values) else END)


@pytest.mark.parametrize("seed", range(4))
async def test_declared_types_come_back_as_they_went(harness, seed):
    rng = random.Random(seed)
    for _ in range(30):
        kind, make = declare(rng, rng.randrange(4))
        graph = setting(kind, values := [make() for _ in range(3)])
        result = await harness.run(graph)
        again = await harness.resume(graph, result.run_id)
        assert shown(result.output.it) == shown(again.output.it) == shown(values[-1]), kind


@pytest.mark.parametrize(
    "kind", [list[int], tuple[int, ...], tuple[Decimal, ...], list[list[int]], dict[str, int]], ids=str
)
async def test_any_series_of_edits_is_read_back(harness, kind):
    rng, origin = random.Random(1), kind.__origin__
    make = {list[list[int]]: lambda n: [n], tuple[Decimal, ...]: Decimal}.get(kind, int)
    state = make_dataclass("State", [("it", kind), ("n", int, 0)], frozen=True)
    states = [[]]

    async def edit(state):
        items = states[-1][: rng.choice([0, 1, 9, 9])] + rng.choices([1, 12, 2], k=rng.randrange(3))
        assert state.it == build(states[-1])
        states.append(items)
        return replace(state, it=build(items), n=state.n + 1)

    def build(items):
        return {str(at): n for at, n in enumerate(items)} if origin is dict else origin(map(make, items))

    for steps in range(1, 25):
        graph = Graph("g", state, start="a", effect="read")
        graph.add("a", edit, to=["a", END], route=lambda state, steps=steps: "a" if state.n < steps else END)
        result = await harness.run(graph, state(build(states[-1])))
        assert (await harness.resume(graph, result.run_id)).output.it == build(states[-1])


@pytest.mark.parametrize(
    ("kind", "value", "place"),
    [
        (Point, Pixel(1.0), "it is a Pixel"),
        (list[Login], [Login(password="hunter2")], "it.0.password"),
        (Reading, Reading(value=float("inf")), "it"),
        (str | Decimal, Decimal(1), "it is a Decimal"),
        (dict[str, Any], {"when": date(2026, 1, 2)}, "it.when"),
        (dict[str, Any], {"call": print}, "it.call"),
        (Any, {1: 2}, "it"),
        (Any, float("nan"), "it"),
        (str, "\ud800", "it"),
    ],
)
async def test_what_would_come_back_changed_is_refused_by_name(harness, kind, value, place):
    result = await harness.run(setting(kind, [value]))
    assert isinstance(result.error, errors.Unstorable)
    assert f"the field {place}" in result.error.message
    assert b"hunter2" not in result.record


async def test_an_unchecked_dataclass_is_brought_to_its_declared_types(harness):
    result = await harness.run(setting(tuple[Point, float], [[Point(1), float("nan")]]))
    assert repr(result.output.it) == "(Point(x=1.0, label=''), nan)"


async def test_type_markers_in_a_record_import_nothing(harness):
    markers = {
        "__class__": "this.s",
        "py/object": "this.s",
        "lc": 2,
        "type": "constructor",
        "id": ["this", "s"],
    }
    graph = setting(Any, [markers])
    assert (await harness.resume(graph, (await harness.run(graph)).run_id)).output.it == markers
    assert "this" not in sys.modules


SETS = """
import sys
from pyharness import Context, Harness, ToolError
def size(words: set[str]) -> int: return len(words)
async def flow(ctx: Context) -> int:
    n = await ctx.call(size, set("abcdefgh"))
    if not ctx.deps: raise ToolError("later")
    return n
with Harness(sys.argv[1]) as h:
    print(h.wait(h.resume(flow, "r", deps=1) if sys.argv[2] == "2" else h.run(flow, run_id="r")).status)
"""


def test_a_set_is_the_same_input_in_another_process(db):
    def run(seed):
        env = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", SETS, db, seed], env=env, text=True).strip()

    assert [run("1"), run("2")] == ["failed", "completed"]
