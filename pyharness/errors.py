"""Every error that pyharness raises. Each has a `kind`, which is how the journal names it."""

from datetime import datetime
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from pyharness._core import Reply


class HarnessError(Exception):
    """The root of the tree. The fields are filled in when an error ends a step."""

    kind: ClassVar[str] = "error"
    retryable: bool = False  # whether trying again can help
    retry_after: float | None = None  # seconds that a server asked us to wait
    run_id: str | None = None
    step: str = ""  # the address of the step where it began
    time: datetime | None = None
    attempts: int = 0
    detail: str = ""  # the text of the exception behind it, which is recorded but never shown to a model
    spoken: bool = False  # some of the step's text had been delivered

    @property
    def message(self) -> str:
        """The cause and the remedy, without the run and the step."""
        return super().__str__()

    @property
    def chain(self) -> tuple[str, ...]:
        """The names of the calls that led here, outermost first."""
        return tuple(part.partition("#")[0] for part in self.step.split("/") if part)

    @property
    def depth(self) -> int:
        return len(self.chain)

    def __str__(self) -> str:
        text = f"{self.message}: {self.detail}" if self.detail else self.message
        if self.run_id is None:
            return text
        step = f", step {self.step}" if self.step else ""
        return f"{text} (run {self.run_id}{step})"


class UsageError(HarnessError, ValueError):
    """The library was called in a way that cannot work."""

    kind = "usage"


class IllegalTransition(HarnessError):
    """A run or a graph tried a move that its table does not have."""

    kind = "illegal_transition"


class NotReached(HarnessError):
    """A pipeline's stage could not come to a result, as when a loop uses up its rounds."""

    kind = "not_reached"


class ReplayMismatch(HarnessError):
    """Today's code asks for something other than what the journal holds."""

    kind = "mismatch"
    recorded = current = ""  # the two sides


class StoreError(HarnessError):
    """The store could not be opened, read or written."""

    kind = "store"


class Conflict(StoreError):
    """Someone else owns the run or the session, or decided first."""

    kind = "conflict"


class SessionBusy(Conflict):
    """A message was rejected because its session is busy with another."""

    kind = "session_busy"


class BrokenRecord(StoreError):
    """Stored events do not match their chain."""

    kind = "broken_record"


class ModelError(HarnessError):
    """A model call gave no usable reply."""

    kind = "model"
    status: int | None = None  # the HTTP status, if there was one
    reply: "Reply | None" = None  # what the model produced before it failed, so that budgets count it


class ServerUnavailable(ModelError):
    """The server is down, loading or overloaded."""

    kind = "server_unavailable"
    retryable = True


class AuthenticationFailed(ModelError):
    """The server refused the API key or the client certificate."""

    kind = "authentication"


class UnknownModel(ModelError):
    """The server has no model of that name."""

    kind = "unknown_model"


class ToolsUnsupported(ModelError):
    """The server or the model is not set up for tool calls."""

    kind = "tools_unsupported"


class ContextOverflow(ModelError):
    """The request does not fit the model's context window."""

    kind = "context_overflow"


class StreamCut(ModelError):
    """The reply stopped before its end."""

    kind = "stream_cut"
    retryable = True


class MalformedStream(ModelError):
    """The reply is not a chat completion stream, or passes a limit of size or nesting."""

    kind = "malformed_stream"


class EmptyReply(ModelError):
    """The model ended its turn with neither text nor a tool call."""

    kind = "empty_reply"
    retryable = True


class TruncatedReply(ModelError):
    """The token limit cut the reply short."""

    kind = "truncated_reply"


class InvalidOutput(ModelError):
    """The model's answer did not fit the agent's output type, even after correction."""

    kind = "invalid_output"


class ToolError(HarnessError):
    """Raise this in a tool to say: nothing happened, and here is why. The model is told."""

    kind = "tool"


class Rejected(ToolError):
    """A call did not run because its approval was refused or expired."""

    kind = "rejected"


class DuplicateWrite(ToolError):
    """A write did not run because it has been, or may have been, done already."""

    kind = "duplicate"


class RepeatedCall(ToolError):
    """A call did not run because it would continue a loop. This is the model's one warning."""

    kind = "repeated"


class BreakerOpen(ToolError):
    """A step did not run because its tool or endpoint keeps failing."""

    kind = "breaker_open"


class Blocked(ToolError):
    """A guard refused an input, a call or an output."""

    kind = "blocked"


class StepFailed(HarnessError):
    """A step's function raised an exception of its own, which is this error's `__cause__`."""

    kind = "failed"
    retryable = True


class StepTimeout(HarnessError, TimeoutError):
    """A step passed its time-out."""

    kind = "timeout"
    retryable = True


class OutcomeUnknown(HarnessError):
    """A write began and gave no outcome. It is listed in `result.pending` until someone settles it."""

    kind = "unknown"


class Unfinished(HarnessError):
    """The output was read of a run that is paused or waits for a decision."""

    kind = "unfinished"


class Unstorable(HarnessError):
    """A value is too large for the journal, or does not fit its declared type."""

    kind = "unstorable"


class Terminated(HarnessError):
    """Ends a run for good, with the status `terminated`. No policy restarts or ignores it."""

    kind = "terminated"


class Cancelled(Terminated):
    """The run was cancelled, interrupted or discarded."""

    kind = "cancelled"


class BudgetExceeded(Terminated):
    """The run reached a limit, which the message names."""

    kind = "budget"


class LoopDetected(Terminated):
    """The run went round a cycle that taught it nothing."""

    kind = "loop"
