"""What all observers of spans share: a bounded queue, a count of drops, and a thread that empties it."""

import threading

from pyharness._core import SpanQueue
from pyharness.errors import UsageError
from pyharness.kernel.execution import log
from pyharness.observe.pump import Observer

QUEUE_BYTES = 16 << 20
SEND_SECONDS = 0.5
SCHEMA_URL = "https://opentelemetry.io/schemas/semconv-genai-dev/0.1.0-dev"  # of the release v0.1.0


class SpanObserver(Observer):
    _sink: SpanQueue
    _beginnings = False  # whether `_send` is also given each span as it begins

    def __init__(self, content: bool, queue_bytes: int) -> None:
        if not isinstance(content, bool):
            raise UsageError(f"content= is True or False, not {content!r}")
        if not isinstance(queue_bytes, int) or not 0 < queue_bytes < 2**63:
            raise UsageError(f"queue_bytes= is a whole number above 0, not {queue_bytes!r}")
        self._content, self._queue_bytes = content, queue_bytes
        super().__init__()

    @property
    def dropped(self) -> int:
        """How many spans found the queue full, were refused, or were left when the harness closed."""
        return self._sink.dropped

    def _reset(self) -> None:
        self._sink = SpanQueue(self._queue_bytes, self._content, self._beginnings)
        self._sending = threading.Lock()  # harnesses that share an observer take turns, to keep the order

    def _send(self, count: int, spans: bytes, closing: threading.Event) -> int:
        """Deliver OTLP/JSON spans, which have commas between them, and return how many were lost."""
        raise NotImplementedError

    def _give_up(self) -> None:
        while batch := self._sink.take():
            self._sink.drop(batch[0])

    def _work(self, closing: threading.Event) -> None:
        last = False
        while not last:
            last = closing.wait(SEND_SECONDS)
            with self._sending:
                while batch := self._sink.take():
                    try:
                        self._sink.drop(self._send(*batch, closing))
                    except Exception as error:
                        log.warning("spans could not be sent (%s)", type(error).__name__)
                        self._sink.drop(batch[0])
