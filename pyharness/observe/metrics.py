"""Metrics in Prometheus's text format. Rust counts what the journal records; this adds how things stand."""

import asyncio
import weakref
from collections import Counter
from datetime import UTC, datetime
from typing import get_args

from pyharness._core import Tally, read_run
from pyharness.errors import StoreError
from pyharness.kernel.execution import log
from pyharness.kernel.result import PendingKind, pending_in
from pyharness.observe.pump import Observer, Pump
from pyharness.observe.spans import SpanObserver

STORE_SECONDS = 5.0  # half of Prometheus's default scrape_timeout


class Metrics(Observer):
    """Give it to `Harness(observers=)`, and serve `await metrics.render()` as `Metrics.CONTENT_TYPE`."""

    CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
    _sink: Tally

    def _reset(self) -> None:
        self._sink = Tally()
        self._tracers: weakref.WeakSet[SpanObserver] = weakref.WeakSet()
        # So that a scrape reads only the runs that have changed since the last.
        self._pending: dict[tuple[str, int, bool], list[tuple[str, datetime | None]]] = {}

    async def render(self) -> str:
        """The page for a scrape. It counts every run that has returned."""
        pumps = [*self._pumps]
        text = await asyncio.to_thread(self._counted, pumps)
        breakers = sum(len(pump.open_breakers()) for pump in pumps)
        text += _metric("open_breakers", "Tools and endpoints whose breaker is open.", {"": breakers})
        try:
            async with asyncio.timeout(STORE_SECONDS):
                pending = await self._count_pending(pumps)
        except (StoreError, TimeoutError) as error:  # when the other metrics matter most
            log.warning("pending decisions could not be counted (%s)", type(error).__name__)
            return text
        kinds = {f'{{kind="{kind}"}}': pending[kind] for kind in get_args(PendingKind)}
        return text + _metric("pending_decisions", "What harness.pending() lists, in the whole store.", kinds)

    def _counted(self, pumps: list[Pump]) -> str:
        for pump in pumps:
            pump.catch_up()
            self._tracers.update(each for each in pump.observers if isinstance(each, SpanObserver))
        dropped = {"": sum(tracer.dropped for tracer in self._tracers)}
        return self._sink.render() + _metric("dropped_spans_total", "Spans that were not delivered.", dropped)

    async def _count_pending(self, pumps: list[Pump]) -> Counter[str]:
        current = {}
        for pump in pumps:
            for info in await pump.store.pending():
                key = info.id, info.events, info.live
                if (found := self._pending.get(key)) is None:
                    record = read_run((await pump.store.read([info.id]))[0], info.live)
                    found = self._pending[key] = [(p.kind, p.expires) for p in pending_in(record, info.id)]
                    await asyncio.sleep(0)
                current[key] = found
        self._pending, now = dict(current), datetime.now(UTC)
        return Counter(kind for found in current.values() for kind, end in found if end is None or end > now)


def _metric(name: str, meaning: str, series: dict[str, int]) -> str:
    name, kind = f"pyharness_{name}", "counter" if name.endswith("_total") else "gauge"
    samples = "".join(f"{name}{labels} {value}\n" for labels, value in series.items())
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n{samples}"
