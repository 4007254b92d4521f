"""Spans for a host that has OpenTelemetry's SDK, under the span that is current when a run starts.

They pass through the host's own tracer, so its sampler, ids, processors and exporters apply.
"""

import json
import threading
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pyharness._core import __version__
from pyharness.observe.spans import QUEUE_BYTES, SCHEMA_URL, SpanObserver

MAX_OPEN = 50_000  # the end of a span is never seen if it was dropped, or if its run was taken over


class SdkTracer(SpanObserver):
    """`Harness(..., observers=[SdkTracer()])` uses the global tracer provider, unless it is given another."""

    _beginnings = True  # the SDK must have started a span before it can give it children

    def __init__(
        self,
        provider: trace.TracerProvider | None = None,
        *,
        content: bool = False,
        queue_bytes: int = QUEUE_BYTES,
    ) -> None:
        self._tracer = trace.get_tracer("pyharness", __version__, provider, SCHEMA_URL)
        self._propagator = TraceContextTextMapPropagator()
        super().__init__(content, queue_bytes)

    def _reset(self) -> None:
        super()._reset()
        self._open: dict[str, trace.Span] = {}

    def _trace_context(self) -> dict[str, str]:
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier)
        return carrier

    def _send(self, count: int, spans: bytes, closing: threading.Event) -> int:
        lost = 0
        for given in json.loads(b"[%b]" % spans):
            attributes = _pairs(given["attributes"])
            span = self._open.pop(given["spanId"], None) or self._start(given, attributes)
            if span is None:
                lost += "endTimeUnixNano" in given
            elif "endTimeUnixNano" in given:
                span.set_attributes(attributes)
                if "status" in given:
                    span.set_status(trace.StatusCode.ERROR, given["status"]["message"])
                span.end(int(given["endTimeUnixNano"]))
            else:
                self._open[given["spanId"]] = span
        if len(self._open) > MAX_OPEN:
            self._open = dict([*self._open.items()][-MAX_OPEN // 2 :])
        return lost

    def _start(self, given: dict[str, Any], attributes: dict[str, Any]) -> trace.Span | None:
        """None if what it belongs under was dropped: it would begin a trace of its own."""
        if parent := self._open.get(given.get("parentSpanId", "")):
            context = trace.set_span_in_context(parent, Context())
        elif "context" in given and "parentSpanId" not in given:
            context = self._propagator.extract(given["context"], Context())
        else:
            return None
        kind = trace.SpanKind(given["kind"] - 1)  # OTLP counts from 1
        start = int(given["startTimeUnixNano"])
        return self._tracer.start_span(given["name"], context, kind, attributes, start_time=start)


def _pairs(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    return {pair["key"]: _plain(pair["value"]) for pair in pairs}


def _plain(value: dict[str, Any]) -> Any:
    match value:
        case {"intValue": digits}:
            return int(digits)
        case {"arrayValue": {"values": items}}:
            return [_plain(item) for item in items]
        case {"kvlistValue": {"values": pairs}}:
            return _pairs(pairs)
    return next(iter(value.values()), None)
