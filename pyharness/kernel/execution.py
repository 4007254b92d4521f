"""The state of a run while it executes, which all its steps share.

Whatever ends a run early goes through `stop`, and reaches its steps as a cancellation. So no policy
can restart it, and no `except Exception` can swallow it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from pyharness._core import Journal, RunRecord, StepRecord
from pyharness.errors import Cancelled, HarnessError
from pyharness.kernel.codec import Mask
from pyharness.kernel.events import EventQueue, RunEvent
from pyharness.kernel.failures import locate
from pyharness.kernel.host import Host
from pyharness.kernel.limits import Budget, Meter
from pyharness.kernel.sessions import Session

if TYPE_CHECKING:
    from pyharness.kernel.context import Context

log = logging.getLogger("pyharness")
log.addHandler(logging.NullHandler())  # quiet until the host sets logging up

HANDED_OVER = b'"Handed to a person."'  # the output of a step that escalates


@dataclass(frozen=True)
class Escalation:
    """The outcome of a run that a person must take over."""

    reason: str
    priority: str = "normal"
    context: Any = None


class Ending(NamedTuple):
    status: str
    error: HarnessError | None = None
    escalation: Escalation | None = None


class Waiting(BaseException):
    """Unwinds a branch that waits for a decision, or is paused. Other branches carry on."""


@dataclass(slots=True, eq=False, repr=False)
class Execution:
    host: Host
    id: str
    budget: Budget
    deps: Any
    events: EventQueue | None
    journal: Journal = field(init=False)
    append: Callable[[str, str, str, bytes, float], int] = field(init=False)
    mask: Mask | None = None
    app: str | None = None

    # What it was given.
    input: Any = None
    history: list[bytes] = field(default_factory=list)
    session: Session | None = None
    turns: list[RunRecord] = field(default_factory=list)
    recorded: dict[str, dict[str, StepRecord]] = field(default_factory=dict)  # by their parent's prefix

    # Where it stands.
    task: "asyncio.Task[Any] | None" = None
    awaiter: "asyncio.Task[Any] | None" = None  # the task that waits for it while it waits for its turn
    held: bool = False  # whether the host holds the journal for it
    opened: bool = False  # whether it is the one that executes the run
    claimed_at: int = 0  # how many events must be stored before it is known to be the only owner
    committed: bool = True
    gate: "asyncio.Future[None] | None" = None  # what writes wait for, while the run is speculative
    pausing: bool = False
    overtaken: bool = False  # a later run has joined its session
    ending: Ending | None = None
    afterwards: Callable[[], Coroutine[Any, Any, None]] | None = None  # work off the turn's path

    # For a replay or a fork.
    replay_only: bool = False  # a step that is not in the journal is an error
    stand_in: Callable[..., Awaitable[Any]] | None = None  # with `replay_only`, what answers for every step
    may_write: bool = True

    # What it has done.
    steps: int = 0
    meter: Meter | None = None  # only with a limit on tokens or cost
    said: list[str] = field(default_factory=list)  # text delivered that is in no reply of the root agent
    last_text: str = " "  # the piece that the user was given last
    unsettled: dict[str, tuple[str, bytes | None]] = field(default_factory=dict)  # writes: name and input

    # Its clock.
    started: float = 0.0
    yielded: float = 0.0  # when it last let the loop run
    deadline: float = inf
    watched: "dict[Context, asyncio.Task[Any]]" = field(default_factory=dict)
    alarm_at: float = inf
    _alarm: asyncio.TimerHandle | None = None

    def __post_init__(self) -> None:
        self.mask, self.app = self.host.settings.mask, self.host.settings.app
        self.started = self.yielded = monotonic()

    def use(self, journal: Journal) -> None:
        self.journal, self.append = journal, journal.append

    def open(self) -> None:
        self.held = self.opened = True
        self.host.executing[self.journal.id] = self

    def close(self) -> None:
        """From here on nothing can stop the run, and none of its steps can start."""
        self.ending, self.task = self.ending or Ending("failed"), None
        self.awaiter = None
        self.clear_alarm()
        if self.opened:
            del self.host.executing[self.journal.id]
        if self.session is not None:
            self.session.leave(self)
        if self.events is not None:
            self.events.close()

    def waits_for(self, other: "Execution") -> bool:
        """Whether one of its steps awaits that run."""
        task = other.awaiter
        return task is not None and any(task in (outer, ctx.task) for ctx, outer in self.watched.items())

    async def finished(self) -> None:
        if self.task is not None:
            await asyncio.wait([self.task])

    def stop(
        self, status: str, error: HarnessError | None = None, escalation: Escalation | None = None
    ) -> asyncio.CancelledError:
        """End the run. The first reason stands. Code inside the run raises what this returns."""
        if self.ending is None:
            self.ending = Ending(status, error and locate(error, self.id, "", self.mask), escalation)
            if asyncio._get_running_loop() is not self.host.loop:
                self.host.loop.call_soon_threadsafe(self._cancel)
            elif self.task is not asyncio.current_task():
                self._cancel()
        return asyncio.CancelledError()

    def halt(self, error: HarnessError) -> None:
        """Terminate the run from code that raises nothing, and that may be inside it."""
        if self.ending is None and self.task is asyncio.current_task():
            self.host.loop.call_soon(self._cancel)
        self.stop("terminated", error)

    def _cancel(self) -> None:
        if self.session is not None:
            self.session.wake(self)
        if self.task is not None and self.ending is not None:
            self.task.cancel()

    def never_began(self) -> HarnessError:
        return locate(Cancelled("the run was stopped before it had begun"), self.id, "", None)

    def emit(self, event: RunEvent) -> None:
        if self.events is not None:
            self.events.put(event)

    def say(self, text: str) -> None:
        self.said.append(text)
        self.last_text = text
        if self.events is not None:
            self.events.put_text(text)

    def spaced(self, text: str) -> str:
        """Text that follows a pause, kept apart from the last word before it."""
        return text if self.last_text[-1:].isspace() or text[:1].isspace() else f" {text}"

    def report(self, error: HarnessError) -> None:
        log.info("%s at step %s of run %s", error.kind, error.step, self.journal.id)
        if (watch := self.host.settings.watch_errors) is not None:
            try:
                watch(error)
            except Exception as raised:  # a traceback would carry the text of errors into the log
                log.error("watch_errors raised %s", type(raised).__name__)

    def start_clock(self) -> None:
        if self.budget.max_latency_ms is not None:
            self.deadline = self.started + self.budget.max_latency_ms / 1000
            self.set_alarm(self.deadline)

    def set_alarm(self, when: float) -> None:
        """One timer serves the run's deadline and every step's, so a step that is on time costs none."""
        self.clear_alarm()
        if when < inf:
            self.alarm_at, self._alarm = when, self.host.loop.call_later(when - monotonic(), self._ring)

    def clear_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm, self.alarm_at = None, inf

    def _ring(self) -> None:
        now = monotonic()
        if now >= self.deadline:
            self.stop("terminated", self.budget.exceeded("max_latency_ms"))
            return
        for ctx, task in self.watched.items():
            if ctx.deadline <= now:
                ctx.deadline, ctx.timed_out = inf, True
                task.cancel()
        self.set_alarm(min([self.deadline, *(ctx.deadline for ctx in self.watched)]))
