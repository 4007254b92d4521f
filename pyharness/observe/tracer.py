"""Sends spans to a collector, or to MLflow, as OTLP/JSON over HTTP.

It uses httpx's transport and not its client, so there is no proxy variable, no redirect and no log of URLs.
"""

import json
import random
import threading
from collections.abc import Mapping
from contextlib import closing as closed_after
from urllib.parse import urlsplit

from pyharness._core import __version__
from pyharness.errors import UsageError
from pyharness.kernel.codec import encode
from pyharness.kernel.execution import log
from pyharness.model.address import ClientCert, File, parse_address
from pyharness.observe.spans import QUEUE_BYTES, SCHEMA_URL, SpanObserver

TIMEOUTS = {"connect": 5.0, "write": 10.0, "read": 30.0, "pool": 5.0}
RETRIED = (429, 502, 503, 504)  # OTLP forbids a retry after any other status
MAX_DELAY = 60.0
MAX_ANSWER = 64 << 10


class Tracer(SpanObserver):
    """`Tracer("http://127.0.0.1:4318")`. A URL with no path is given `/v1/traces`."""

    def __init__(
        self,
        url: str,
        *,
        service: str = "pyharness",
        headers: Mapping[str, str] | None = None,
        content: bool = False,
        ca: File | None = None,
        client_cert: ClientCert | None = None,
        queue_bytes: int = QUEUE_BYTES,
    ) -> None:
        if not isinstance(service, str) or not service:
            raise UsageError(f"service= is the name that the traces are filed under, not {service!r}")
        example = "such as http://127.0.0.1:4318/v1/traces"
        address = self._address = parse_address(url, None, headers or {}, ca, client_cert, example)
        self.url = address.url if urlsplit(address.url).path else f"{address.url}/v1/traces"
        resource = encode({"attributes": [{"key": "service.name", "value": {"stringValue": service}}]})
        scope = encode({"scope": {"name": "pyharness", "version": __version__}, "schemaUrl": SCHEMA_URL})
        self._opening = b'{"resourceSpans":[{"resource":%b,"scopeSpans":[%b,"spans":[' % (
            resource,
            scope[:-1],
        )
        super().__init__(content, queue_bytes)

    def _reset(self) -> None:
        import httpx  # here, so that neither metrics alone nor a live turn pays for it

        super()._reset()
        # Plain HTTP has no use for certificates, which are slow to load.
        self._transport = httpx.HTTPTransport(verify=self._address.origin[2] or False, trust_env=False)
        self._problem = ""

    def _work(self, closing: threading.Event) -> None:
        super()._work(closing)
        with self._sending:
            self._transport.close()

    def _send(self, count: int, spans: bytes, closing: threading.Event) -> int:
        import httpx

        body, delay = b"".join((self._opening, spans, b"]}]}]}")), 0.5
        while True:
            last, asked = closing.is_set(), ""
            try:
                status, asked, answer = self._post(body)
            except httpx.TransportError as error:
                self._report(type(error).__name__)
            else:
                if status < 300:
                    rejected = min(count, _rejected(answer))
                    self._report("some were rejected" if rejected else "")
                    return rejected
                self._report(f"HTTP {status}")
                if status not in RETRIED:
                    return count
            if last:
                return count
            delay = min(MAX_DELAY, float(asked) if asked.isdecimal() else 2 * delay) or delay
            closing.wait(delay * random.uniform(1, 1.5))

    def _post(self, body: bytes) -> tuple[int, str, bytes]:
        import httpx

        address = self._address
        url, extensions = self.url + address.query, {"timeout": TIMEOUTS}
        request = httpx.Request("POST", url, headers=address.headers, content=body, extensions=extensions)
        answer = b""
        with closed_after(self._transport.handle_request(request)) as response:
            for piece in response.iter_raw():
                if len(answer := answer + piece) > MAX_ANSWER:
                    break
        return response.status_code, response.headers.get("retry-after", ""), answer

    def _report(self, problem: str) -> None:
        """Once for each change, and never in the collector's words, which may quote the spans."""
        if problem and problem != self._problem:
            log.warning("spans are not reaching %s: %s", self.url, problem)
        self._problem = problem


def _rejected(answer: bytes) -> int:
    try:
        return max(0, int(json.loads(answer)["partialSuccess"]["rejectedSpans"]))
    except (ValueError, LookupError, TypeError):
        return 0
