"""What every contender is given: the same messages, tools and states. Standard library only."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path

INSTRUCTIONS = "You are a support agent for a shop. Answer briefly."
QUESTION = "Where is my order?"
ANSWER = ("Your", " order", " left", " the", " depot", " and", " arrives", " on", " Friday", ".")
STEPS = 200

_PROSE = "The parcel was packed, weighed and handed to the carrier, who expects to deliver it this week. " * 8


def prose(number: int, size: int = 300) -> str:
    """A text of `size` bytes that differs from that of any other number."""
    return f"{number}. {_PROSE}"[:size]


def tokens(count: int) -> list[str]:
    return [ANSWER[index % len(ANSWER)] for index in range(count)]


def history(count: int) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[index % 2], "content": prose(index)} for index in range(count)]


calls: Counter[str] = Counter()


def _look_up(table: str, key: str) -> str:
    calls[table] += 1
    return f"{table} {key} found"


async def find_customer(key: str) -> str:
    """Fetch a customer's record."""
    return _look_up("customer", key)


async def find_order(key: str) -> str:
    """Fetch an order's status and items."""
    return _look_up("order", key)


async def find_invoice(key: str) -> str:
    """Fetch an invoice and its payments."""
    return _look_up("invoice", key)


async def find_parcel(key: str) -> str:
    """Fetch a parcel's last scan."""
    return _look_up("parcel", key)


async def find_depot(key: str) -> str:
    """Fetch a depot's address and hours."""
    return _look_up("depot", key)


TOOLS = (find_customer, find_order, find_invoice, find_parcel, find_depot)


@dataclass(frozen=True)
class ChatSetup:
    base_url: str
    history: list[dict[str, str]]
    model: str = "mock"
    tools: tuple[Callable[[str], Awaitable[str]], ...] = TOOLS
    file: Path | None = None  # Where to keep the record; None keeps it in memory.


# Runs the agent on a question, and passes on each piece of its answer as it arrives.
Ask = Callable[[str, Callable[[str], object]], Awaitable[None]]


@dataclass(frozen=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True)
class State:
    n: int = 0
    messages: tuple[Message, ...] = ()

    @classmethod
    def of(cls, n: int, messages: list[dict[str, str]]) -> "State":
        """From plain dictionaries, which the peers copy and store faster than they do dataclasses."""
        return cls(n, tuple(Message(**message) for message in messages))


NOTES = tuple(Message("assistant", prose(1000 + step)) for step in range(STEPS))


@dataclass(frozen=True)
class RallySetup:
    start: State  # If it has messages, each step appends one of NOTES.
    file: Path | None = None
    synced: bool = False  # Whether a step must wait until what came before it is on disk.
    database: str | None = None  # A PostgreSQL URL, in place of the file.


# Runs two nodes in ping-pong for STEPS steps, and gives the final state.
Play = Callable[[], Awaitable[State]]


async def hit(state: State) -> State:
    if state.messages:
        return replace(state, n=state.n + 1, messages=(*state.messages, NOTES[state.n]))
    return replace(state, n=state.n + 1)
