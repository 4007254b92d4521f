"""Circuit breakers: stop calling what keeps failing, then try it once."""

from collections import deque
from dataclasses import dataclass
from time import monotonic

from pyharness.errors import BreakerOpen, UsageError


@dataclass(frozen=True, kw_only=True)
class Breaker:
    """`failures` failed steps within `window` seconds open it for `cooldown` seconds. One probe follows."""

    failures: int = 5
    window: float = 60.0
    cooldown: float = 300.0

    def __post_init__(self) -> None:
        if self.failures < 1 or self.window <= 0 or self.cooldown < 0:
            raise UsageError(f"{self} needs at least one failure, a window, and no negative cooldown")


@dataclass
class _Circuit:
    failures: deque[float]
    forget_at: float = 0.0  # when its last failure leaves the window
    open_until: float | None = None
    probe: object = None


class Circuits(dict[str, _Circuit]):
    """The tools and endpoints that have failed, by key. A healthy one costs nothing."""

    _tidy_at = 0.0

    def admit(self, key: str, name: str, caller: object) -> None:
        if (now := monotonic()) > self._tidy_at:
            self._tidy_at = now + 1
            for healed in [
                key for key, each in self.items() if each.open_until is None and each.forget_at < now
            ]:
                del self[healed]
        circuit = self.get(key)
        if circuit is None or circuit.open_until is None:
            return
        if now < circuit.open_until or circuit.probe is not None:
            raise BreakerOpen(f"{name} keeps failing and is unavailable for now; carry on without it")
        circuit.probe = caller

    def failed(self, key: str, breaker: Breaker) -> None:
        circuit = self.setdefault(key, _Circuit(deque(maxlen=breaker.failures)))
        now = monotonic()
        circuit.failures.append(now)
        circuit.forget_at = now + breaker.window
        if len(circuit.failures) == breaker.failures and now - circuit.failures[0] <= breaker.window:
            circuit.open_until = now + breaker.cooldown

    def probe_failed(self, key: str, breaker: Breaker, caller: object) -> None:
        circuit = self.get(key)
        if circuit is not None and circuit.probe is caller:
            circuit.open_until, circuit.probe = monotonic() + breaker.cooldown, None

    def leave(self, key: str, caller: object, *, answered: bool) -> None:
        """A probe that got an answer closes the circuit. One that never ran lets another try."""
        circuit = self.get(key)
        if circuit is not None and circuit.probe is caller:
            circuit.probe = None
            if answered:
                del self[key]

    def open(self) -> list[str]:
        return [key for key, circuit in self.items() if circuit.open_until is not None]
