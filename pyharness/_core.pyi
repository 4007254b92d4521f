"""The typed face of the Rust extension."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, final

from pyharness.model.transport import Listener

__version__: str

# Transitions and the record of a run

class StepRecord:
    kind: str
    path: str
    name: str
    state: Literal[
        "asked",
        "approved",
        "rejected",
        "started",
        "finished",
        "failed",
        "unknown",
        "happened",
        "not_happened",
        "skipped",
    ]
    writes: bool
    input: bytes | None
    output: bytes | None
    failure: bytes | None
    retry: bool
    fallback: bytes | None
    decision: bytes | None
    attempts: int
    opened: int
    expires_us: int | None
    started_us: int
    elapsed_us: int

class RunRecord:
    id: str  # as given to `read_run`
    events: int
    size: int  # of the events, in bytes
    name: str
    status: str
    opening: bytes | None
    ending: bytes | None
    messages: list[bytes]
    open_steps: tuple[StepRecord, ...]
    agent: str | None
    cut_off: bool
    summary: bytes | None
    started_us: int
    moved_us: int

def read_run(data: bytes, live: bool = False, id: str = "") -> RunRecord:
    """A run as a turn of a conversation. `live` says whether a write with no outcome may still be running."""

def read_steps(data: bytes, live: bool = False) -> dict[str, dict[str, StepRecord]]:
    """Each step by its path, under its parent's prefix: "" for the root, or a path and a slash."""

def call_result(data: bytes, path: str) -> str:
    """What a model is told of the call at `path`, with any writes made inside one that failed."""

def result_message(call_id: str, output: bytes) -> bytes:
    """The tool message for a step's stored output."""

# Events, seals and the store

def transitions() -> dict[str, list[str]]: ...
def check_transition(old: str, new: str) -> None: ...

@final
class Event:
    seq: int
    time_us: int
    elapsed_us: int
    type: str
    kind: str
    path: str
    payload: bytes | None  # None once erased

def read_events(data: bytes) -> list[Event]: ...

@final
class Journal:
    """A run, as its owner holds it. Dropping it stores what is left and gives the run up."""

    id: str
    @property
    def status(self) -> str: ...
    @property
    def events(self) -> int: ...
    @property
    def stored(self) -> int:
        """How many events are known to be committed."""

    def append(self, type: str, kind: str, path: str, payload: bytes, elapsed: float = 0.0) -> int: ...
    def join(self, position: int, steal: bool) -> int: ...
    def unjoin(self) -> None:
        """After a conflict over the turn that it joined as it opened: back to its opening event."""

    def data(self, since: int = 0) -> bytes:
        """The events from the one numbered `since` on."""

    def request_flush(self, release: bool, bell: Bell | None = None, token: int = 0) -> bool:
        """Whether there is a commit to wait for. If so, `bell` gives `token` after it."""

    def check(self) -> None:
        """Raise the error of a flush that failed."""

@final
class RunInfo:
    id: str
    alias: str | None
    name: str
    status: str
    session: str | None
    position: int | None
    created_us: int
    updated_us: int
    events: int
    live: bool  # a live owner holds it
    erased: bool

@final
class Bell:
    def fileno(self) -> int: ...
    def collect(self) -> list[int]: ...

@final
class Tap:
    def take(self, timeout: float) -> list[tuple[str, bytes]]:
        """Each held segment's run id and events. Waits up to `timeout` seconds for one, without the GIL."""

    @property
    def dropped(self) -> int:
        """Segments that did not fit."""

    @property
    def flushes(self) -> int: ...
    @property
    def flush_seconds(self) -> float: ...

@final
class Outbox:
    """What a store's writer drains: it loops over `take`, its own commit, and `settle`. Rows are JSON."""

    def __new__(cls, signer: Signer | None) -> Outbox: ...
    def begin(self, alias: str | None, session: str | None) -> Journal: ...
    def adopt(self, row: str, lines: bytes, epoch: int, foreground: bool) -> Journal: ...
    def take(self, wait: float) -> list[tuple[bytes, bytes]]:
        """Wait up to `wait` seconds for a commit to be due, and give each sealed batch: JSON, and events."""

    def settle(self, conflicts: Sequence[str | None], failure: str | None) -> list[tuple[str, int]]:
        """Tell the journals how it went. Returns the runs, with their epochs, that must be given up."""

    def erasure(self, row: str, lines: bytes, reason: str) -> tuple[str, tuple[bytes, str | None]]:
        """A run's row once it is erased, and the events and the seal that say so."""

    def tap(self, max_bytes: int) -> Tap: ...
    def hurry(self) -> None: ...
    def check_open(self) -> None: ...
    def close(self) -> None: ...

def run_info(row: str, live: bool) -> RunInfo: ...
def row_line(row: str) -> bytes: ...
def key_line(business_key: str, step: str) -> bytes: ...
def segment_lines(run: str, data: bytes, seal: str | None) -> bytes: ...
def split_run(text: bytes) -> tuple[str, list[tuple[bytes, str | None]], list[tuple[str, str]]]:
    """A run of an archive as its row, its segments and its business keys."""

def strip_events(data: bytes) -> bytes: ...
def check_indexed(what: str, text: str) -> None: ...

@final
class Tally:
    def render(self) -> str:
        """Its counts, in Prometheus's text format."""

@final
class SpanQueue:
    def __new__(cls, max_bytes: int, content: bool, beginnings: bool) -> SpanQueue: ...
    def take(self) -> tuple[int, bytes] | None:
        """The oldest batch: how many spans ended in it, and OTLP/JSON spans with commas between them."""

    def drop(self, spans: int) -> None: ...
    @property
    def dropped(self) -> int: ...

@final
class Fold:
    def __new__(cls, tap: Tap, tallies: list[Tally], queues: list[SpanQueue]) -> Fold: ...
    def catch_up(self) -> None:
        """Make spans of what the tap holds, without the GIL, for each tally and queue."""

@final
class Signer:
    @staticmethod
    def from_pem(pem: str) -> Signer: ...
    @staticmethod
    def external(public_pem: str, sign: Callable[[bytes], bytes]) -> Signer: ...
    def sign(self, message: bytes) -> tuple[str, str]:
        """The public key and the signature, in base64."""

def generate_key() -> tuple[str, str]:
    """A private key and its public key, in PEM."""

@final
class Trust:
    """The keys that an auditor trusts. With none, a signature need only match the key that it names."""

    def add(self, public_pem: str) -> None: ...
    def check(self, key: str, signature: str, message: bytes) -> str | None:
        """What is wrong with the signature."""

@final
class RunAudit:
    """Checks one run of an archive. A fault is the first event that it touches, and a reason."""

    def __new__(cls, row: bytes, trust: Trust) -> RunAudit: ...
    @property
    def row(self) -> tuple[str, int, str, bool]:
        """The run's id, count of events and head, and whether it is erased, as the index has them."""

    def expect(self, events: int, head: str) -> None: ...
    def feed(self, lines: bytes) -> tuple[int | None, str] | None: ...
    def finish(self) -> tuple[int | None, str] | None: ...

@final
class Sqlite:
    def __new__(cls, path: str | PathLike[str] | None, create: bool, signer: Signer | None) -> Sqlite: ...
    def begin(self, alias: str | None, session: str | None) -> Journal: ...
    def is_signed(self) -> bool: ...
    def commit(self) -> None: ...
    def claim(self, run: str, foreground: bool, steal: bool) -> Journal: ...
    def reserve(
        self, key: str, step: tuple[str, str], replacing: tuple[str, str] | None
    ) -> tuple[str, str]: ...
    def find(self, name: str) -> RunInfo | None: ...
    def read(self, runs: Sequence[str]) -> list[bytes]: ...
    def runs(self, statuses: Sequence[str], session: str | None, limit: int | None) -> list[RunInfo]: ...
    def pending(self) -> list[RunInfo]: ...
    def session(self, name: str, since: int) -> tuple[str | None, int, list[RunInfo]]: ...
    def segments(self, after: int, limit: int) -> list[tuple[int, str, bytes]]: ...
    def tap(self, max_bytes: int) -> Tap: ...
    def dump(self, subject: tuple[str | None, str | None], sink: Callable[[bytes], None]) -> None: ...
    def load(self, runs: Sequence[bytes]) -> int: ...
    def expired(self, before_us: int) -> list[tuple[str | None, str | None]]: ...
    def erase(self, subjects: Sequence[tuple[str | None, str | None]], before_us: int | None) -> int: ...
    def sweep(self) -> bool: ...
    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    def forked(self) -> Sqlite: ...
    def close(self) -> None: ...

# The model's stream

@final
class Reply:
    """A model's finished turn."""

    text: str
    reasoning: str
    calls: list[tuple[str, str, str]]  # id, name, and the arguments as the model wrote them
    message: bytes  # the assistant message for later requests
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    estimated: bool  # the server gave no usage, so the counts come from sizes
    first_token_us: int
    def encode(self) -> bytes: ...
    @staticmethod
    def decode(data: bytes) -> Reply: ...

@final
class Reader:
    """Parses one HTTP response."""

    failure: tuple[str, str] | None  # refused, cut, malformed, truncated or empty, and the detail
    status: int  # 0 until the head has been read
    retry_after: str | None
    document: bytes  # the body, if it is not a stream
    received: int
    ended: bool
    keep_alive: bool
    is_ollama: bool
    def __new__(
        cls,
        request_size: int = 0,
        max_tokens: int | None = None,
        think_tags: str = "paired",
        new_call_ids: bool = False,
    ) -> Reader: ...
    def skip_framing(self, status: int, retry_after: str | None) -> None: ...
    def feed(self, data: bytes, listener: Listener | None) -> bool:
        """Returns whether the outcome is known."""
    def close(self, cleanly: bool, listener: Listener | None) -> None: ...
    def take_reply(self) -> Reply | None: ...

def chat_request(head: bytes, messages: list[bytes], fields: list[bytes]) -> bytes:
    """The head, its Content-Length and the body; with an empty head, the body alone."""

def encode_history(messages: Sequence[Mapping[str, Any]]) -> list[bytes]: ...
def text_message(role: str, text: str) -> bytes: ...
def tool_message(call_id: str, content: str) -> bytes: ...

# Loop detection

@final
class Loop:
    @property
    def kind(self) -> Literal["repeat", "cycle", "drift"]: ...
    @property
    def cycle(self) -> tuple[str, ...]: ...
    @property
    def period(self) -> int: ...
    @property
    def message(self) -> str: ...
    @property
    def suggestion(self) -> str: ...

@final
class LoopDetector:
    def __new__(
        cls,
        *,
        polling: Iterable[str] = (),
        allow: Iterable[Sequence[str]] = (),
        stale: int = 4,
        drift: int = 6,
        noise: int = 10,
    ) -> LoopDetector: ...
    def fresh(self) -> LoopDetector: ...
    def check(self, tool: str, arguments: object) -> Loop | None: ...
    def check_chain(self, chain: Iterable[str]) -> Loop | None: ...
    def record(self, tool: str, arguments: object, result: object, *, error: bool | None = None) -> None: ...

# Graph state

@final
class Plain:
    def __new__(cls, form: tuple[Any, Any]) -> Plain: ...
    def dump(self, value: object) -> bytes | None:
        """The value's JSON, if it is exactly of the plain type all the way down."""

@final
class Machine:
    """A graph's checked table. A node is (name, targets, max_visits, otherwise, polling)."""

    def __new__(
        cls,
        nodes: list[tuple[str, list[str], int | None, str | None, bool]],
        routers: list[Any],
        states: object,
    ) -> Machine: ...
    def begin(self, state: object) -> Position: ...
    def advance(self, state: object, position: Position, /) -> tuple[Position, bytes]:
        """Where a node's result leads, and its outcome for the journal."""
    def replay(self, payload: bytes, position: Position, /) -> Position: ...

@final
class Position:
    @property
    def state(self) -> Any: ...
    def enter(self) -> tuple[int, int] | None:
        """The next step's number and its visit's, or None at the end. Routing steps follow the nodes."""
    def take(self) -> Any:
        """The state for one attempt, with nothing in it that an earlier attempt changed in place."""
