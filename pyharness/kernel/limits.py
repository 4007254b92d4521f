"""Budgets. One is shared by all that a run nests, and is checked before anything is spent."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from decimal import Decimal
from functools import cached_property

from pyharness.errors import BudgetExceeded, UsageError
from pyharness.kernel.codec import encode
from pyharness.model import Endpoint


@dataclass(frozen=True, kw_only=True)
class Budget:
    max_steps: int = 1000
    max_tokens: int | None = None
    max_cost: Decimal | float | str | None = None
    max_latency_ms: float | None = None
    max_depth: int = 16
    max_fan_out: int = 64  # steps that one reply, map or pipeline runs at once

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is None and getattr(Budget, name) is None:
                continue
            try:
                exact = Decimal(str(limit))
                valid = exact.is_finite() and exact >= (1 if name == "max_fan_out" else 0)
            except ArithmeticError:
                valid = False
            kinds = {"max_cost": object, "max_latency_ms": (int, float)}.get(name, int)
            if not valid or not isinstance(limit, kinds):  # type: ignore[arg-type]
                number = "whole number" if kinds is int else "number"
                raise UsageError(f"Budget({name}={limit!r}) is no limit: give a positive {number}")
            if name == "max_cost":
                object.__setattr__(self, name, exact)

    @cached_property
    def encoded(self) -> bytes:
        return encode(asdict(self))

    def exceeded(self, limit: str, detail: str = "") -> BudgetExceeded:
        return BudgetExceeded(
            f"the run reached its limit {limit}={getattr(self, limit)}{detail}; "
            f"raise it with budget=Budget({limit}=)"
        )


DEFAULT_BUDGET = Budget()
UNLIMITED = 1 << 62


@dataclass(frozen=True, slots=True)
class Usage:
    """What model calls used. `cost` counts only endpoints that have a price."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: Decimal = Decimal(0)
    estimated: bool = False  # a server reported no usage, so sizes stood in

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cost + other.cost,
            self.estimated or other.estimated,
        )


class Meter:
    """Tokens and cost so far. Calls in flight count too, at their estimate."""

    def __init__(self, budget: Budget, spent: Iterable[Usage]) -> None:
        self.budget, self.tokens, self.cost = budget, 0, Decimal()
        for usage in spent:
            self.tokens, self.cost = self.tokens + usage.tokens, self.cost + usage.cost

    def add(self, endpoint: Endpoint, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> None:
        """Charge tokens, or with negative numbers give back an estimate."""
        self.tokens += input_tokens + output_tokens
        if endpoint.price is not None:
            self.cost += endpoint.price.cost(input_tokens, output_tokens, cached_tokens)

    def allowance(self, endpoint: Endpoint) -> tuple[int, str]:
        """How many more tokens this endpoint may produce, and the limit that says so."""
        budget = self.budget
        tokens = UNLIMITED if budget.max_tokens is None else budget.max_tokens - self.tokens
        if budget.max_cost is None:
            return tokens, "max_tokens"
        if endpoint.price is None:
            raise UsageError(
                f"max_cost cannot be kept, as {endpoint.name} has no price: "
                "give Endpoint(price=Price(input, output)), per million tokens"
            )
        left, each = Decimal(budget.max_cost) - self.cost, endpoint.price.cost(0, 1, 0)
        affordable = -1 if left < 0 else int(left / each) if each else UNLIMITED
        return min((tokens, "max_tokens"), (affordable, "max_cost"))
