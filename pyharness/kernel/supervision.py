"""What to do when a step fails: the values of `on_error=`."""

import random
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

from pyharness.errors import HarnessError, OutcomeUnknown, Rejected, UsageError


@dataclass(frozen=True)
class Default:
    """Go on with this value. The record shows that the step fell back."""

    value: Any


Final: TypeAlias = Default | Literal["escalate", "ignore", "abort"]


def _is_final(policy: object) -> bool:
    return isinstance(policy, Default) or policy in ("escalate", "ignore", "abort")


@dataclass(frozen=True)
class Restart:
    """Try up to `attempts` times in all, counting those made further down, and `then` do something else.

    The wait doubles from `delay` up to `max_delay`, with jitter. A server's Retry-After is honoured:
    one longer than `max_delay` ends the attempts.
    """

    attempts: int = 3
    _: KW_ONLY
    delay: float = 0.05
    max_delay: float = 2.0
    then: Final = "escalate"

    def __post_init__(self) -> None:
        if self.attempts < 1 or self.delay < 0 or self.max_delay < 0 or not _is_final(self.then):
            raise UsageError(
                f"{self} needs an attempt, no negative delay, and a `then` that is not a Restart"
            )

    def wait(self, error: HarnessError) -> float | None:
        """Seconds until the next attempt, or None if there is to be none."""
        asked = error.retry_after or 0.0
        if error.attempts >= self.attempts or asked > self.max_delay:
            return None
        backoff = min(self.delay * 2.0 ** min(error.attempts - 1, 32), self.max_delay)
        return max(asked, backoff * random.uniform(0.5, 1.0))


Policy: TypeAlias = Restart | Final
OnError: TypeAlias = Policy | Mapping[type[Exception], Policy]
RETRY = Restart()


def check_policy(on_error: OnError | None) -> None:
    policies = on_error.values() if isinstance(on_error, Mapping) else [on_error or RETRY]
    if not all(isinstance(policy, Restart) or _is_final(policy) for policy in policies):
        raise UsageError(
            f'on_error={on_error!r} is no policy: give Restart(), Default(value), "escalate", "ignore" or '
            '"abort", or a dict of these by exception type'
        )


def respond(on_error: OnError | None, default: Policy, error: HarnessError) -> Final | float:
    """The answer to a failure: seconds to wait before a restart, or something final."""
    policy, named = on_error or default, False
    if isinstance(policy, Mapping):
        for kind, chosen in policy.items():
            if isinstance(error, kind) or isinstance(error.__cause__, kind):
                policy, named = chosen, kind not in (Exception, HarnessError)
                break
        else:
            policy = default
    if not isinstance(policy, Restart):
        return policy
    # No policy repeats a write that may have happened, a question that was answered, or delivered text.
    barred = isinstance(error, OutcomeUnknown | Rejected) or error.spoken
    wait = policy.wait(error) if (error.retryable or named) and not barred else None
    return policy.then if wait is None else wait
