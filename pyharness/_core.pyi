"""The typed face of the Rust extension."""

from collections.abc import Iterable, Sequence
from typing import Literal, final

__version__: str

# Transitions and the record of a run

# Events, seals and the store

# The model's stream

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
