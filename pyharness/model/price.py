"""What tokens cost. Money is exact: no float takes part in a sum."""

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation

from pyharness.errors import UsageError

Amount = Decimal | str | int | float


@dataclass(frozen=True, init=False)
class Price:
    """Per million tokens, in any one currency. Cached input costs the same as input unless given."""

    input: Decimal
    output: Decimal
    cached_input: Decimal

    def __init__(self, input: Amount, output: Amount, cached_input: Amount | None = None) -> None:
        cached = input if cached_input is None else cached_input
        vars(self).update(input=_exact(input), output=_exact(output), cached_input=_exact(cached))

    def cost(self, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> Decimal:
        """`cached_tokens` is a part of `input_tokens`, as servers count it."""
        fresh = (input_tokens - cached_tokens) * self.input
        return (fresh + cached_tokens * self.cached_input + output_tokens * self.output) / 1_000_000


def _exact(amount: Amount) -> Decimal:
    try:
        value = Decimal(str(amount))
    except InvalidOperation:
        value = Decimal("NaN")
    if not value.is_finite() or value < 0:
        raise UsageError(f'a price is a number that is not negative, such as "0.15", not {amount!r}')
    return value
