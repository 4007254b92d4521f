"""The typed face of the Rust extension."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, final

from pyharness.model.transport import Listener

__version__: str

# Transitions and the record of a run

# Events, seals and the store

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

def chat_request(head: bytes, messages: Sequence[bytes], fields: Sequence[bytes]) -> bytes:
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
        noise: int = 12,
    ) -> LoopDetector: ...
    def fresh(self) -> LoopDetector: ...
    def check(self, tool: str, arguments: object) -> Loop | None: ...
    def check_chain(self, chain: Iterable[str]) -> Loop | None: ...
    def record(self, tool: str, arguments: object, result: object, *, error: bool | None = None) -> None: ...

# Graph state
