"""The table of workloads and their targets. To add one, write its measurement and add a row."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Figure:
    """A number that a workload yields. Less is better, unless its target is `at_least`."""

    title: str
    unit: str
    times: float | None = None  # Target: the best peer's figure over pyharness's.
    at_most: float | None = None
    at_least: float | None = None
    statistic: str = "p50"


@dataclass(frozen=True)
class Workload:
    name: str
    measure: str  # "module.function", imported only in the contender's own process.
    figures: list[Figure]
    options: dict[str, Any] = field(default_factory=dict)
    needs: str | None = "chat"  # What a peer must be able to do to take part. None: pyharness alone.
    peers_run: str | None = None  # The workload that peers run in its place, as they store nothing.


def _session(messages: int, times: float) -> Workload:
    figure = Figure(f"First token, cached session of {messages:,} messages", "µs", times)
    options = {"messages": messages}
    return Workload(f"session-{messages}", "features.session", [figure], options, "chat", f"first-{messages}")


def _first_token(messages: int, times: float | None) -> Workload:
    figure = Figure(f"First token, {messages:,} messages, file", "µs", times)
    return Workload(f"first-{messages}", "measure.first_token", [figure], {"messages": messages})


WORKLOADS = [
    Workload("turn-10", "measure.turn", [Figure("CPU a turn, 10 messages", "µs", 20)], {"messages": 10}),
    Workload("turn-200", "measure.turn", [Figure("CPU a turn, 200 messages", "µs", 40)], {"messages": 200}),
    Workload(
        "turn-file",
        "measure.turn",
        [Figure("CPU a turn, 10 messages, file", "µs", 15)],
        {"messages": 10, "file": True},
        peers_run="turn-10",
    ),
    _first_token(10, 12),
    _first_token(200, 20),
    _first_token(2000, None),
    _session(10, 12),
    _session(200, 20),
    _session(2000, 20),
    Workload(
        "session-cold",
        "features.session",
        [Figure("First token, cold session of 200 messages", "µs", at_most=1000)],
        {"messages": 200, "cold": True},
        needs=None,
    ),
    Workload("token", "measure.token", [Figure("CPU a token, 500 back to back", "µs", 25)]),
    Workload(
        "observed",
        "features.observed",
        [
            Figure("CPU that traces and metrics add to a turn", "%", at_most=15),
            Figure("CPU that traces and metrics add to a turn, in time", "µs"),
        ],
        needs=None,
    ),
    Workload(
        "cancel",
        "features.cancel",
        [Figure("Cancel to close", "µs", at_most=1000), Figure("Cancel to next request", "µs", at_most=1000)],
        needs=None,
    ),
    Workload(
        "transition-small",
        "measure.transition",
        [Figure("CPU a read transition, small state", "µs", 8)],
        needs="rally in memory",
    ),
    Workload(
        "transition-200",
        "measure.transition",
        [Figure("CPU a read transition, 200 messages", "µs", 50)],
        {"messages": 200},
        needs="rally in memory",
    ),
    Workload(
        "transition-write",
        "measure.transition",
        [Figure("Write transition, synced to disk", "µs", 3)],
        {"synced": True},
        needs="rally on disk",
    ),
    Workload(
        "scaling",
        "features.scaling",
        [
            Figure("Pipeline of 10,000 stages, against 1,000", "times", at_most=15),
            Figure("Map over 10,000 items, against 1,000", "times", at_most=15),
        ],
        {"size": 10_000},
        needs=None,
    ),
    Workload(
        "resume",
        "features.resume",
        [Figure("Resume a run of 10,000 steps, file", "ms", at_most=100)],
        needs=None,
    ),
    Workload(
        "paced-200",
        "measure.paced",
        [Figure("p99 first token, 200 paced streams, file", "ms", 100, statistic="p99")],
        {"streams": 200},
    ),
    Workload(
        "paced-1000",
        "measure.crowd",
        [
            Figure("1,000 paced streams on one core, done in 10 s", "streams", at_least=1000),
            Figure("Peak memory with 1,000 paced streams", "MB", at_most=100),
        ],
        {"streams": 1000},
    ),
    Workload(
        "import",
        "measure.imports",
        [Figure("Import", "ms", 4), Figure("Memory after import", "MB", at_most=35)],
    ),
    Workload(
        "stored-small",
        "measure.stored",
        [Figure("Stored a transition, small state", "bytes", at_most=200)],
        {"runs": 10},
        needs="rally on disk",
    ),
    Workload(
        "stored-200",
        "measure.stored",
        [Figure("Stored a transition, one message added", "bytes", at_most=750)],
        {"messages": 200},
        needs="rally on disk",
    ),
    Workload(
        "growth",
        "measure.growth",
        [Figure("Memory after 100,000 runs, against 10,000", "%", at_most=110)],
        {"runs": 100_000},
        needs=None,
    ),
]

# Run only when they are named, as they need PostgreSQL and psycopg.
POSTGRESQL = [
    Workload(
        "postgresql-write",
        "postgresql.transition",
        [Figure("Write transition, synced to PostgreSQL", "µs", 3)],
        needs="rally on PostgreSQL",
    ),
    Workload(
        "postgresql-workers",
        "postgresql.workers",
        [Figure(f"Runs on PostgreSQL, workers: {count}", "a second", at_least=0) for count in (1, 2, 4)],
        {"counts": (1, 2, 4)},
        needs=None,
    ),
]

# Run in place of the others when a real server is named.
SERVER = Workload(
    "server",
    "measure.server",
    [Figure("CPU a streamed answer, real server", "µs"), Figure("First token, real server", "ms")],
)

BY_NAME = {workload.name: workload for workload in [*WORKLOADS, *POSTGRESQL, SERVER]}
