"""Carries what a harness commits to its observers, in threads of its own, so that no turn waits for one."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from time import monotonic

from pyharness._core import Fold, SpanQueue, Tally
from pyharness.errors import UsageError
from pyharness.journal import Store

TAP_BYTES = 32 << 20
FOLD_SECONDS = 0.1


class Observer:
    """What `Harness(observers=)` takes. Harnesses may share one. In the child of a fork it starts afresh."""

    _sink: Tally | SpanQueue

    def __init__(self) -> None:
        self._pumps: weakref.WeakSet[Pump] = weakref.WeakSet()
        self._reset()
        _watch_forks().add(self)

    def _reset(self) -> None:
        raise NotImplementedError

    def _work(self, closing: threading.Event) -> None:
        """Runs in a thread. Once `closing` is set, the sink has been given all that it will get."""

    def _give_up(self) -> None:
        """Its last harness has closed, and has waited as long as it will."""

    def _trace_context(self) -> dict[str, str]:
        """The W3C trace context of the code that is starting a run."""
        return {}


class Pump:
    def __init__(self, store: Store, observers: Sequence[Observer]) -> None:
        if not isinstance(observers, Sequence) or not all(isinstance(each, Observer) for each in observers):
            raise UsageError("observers= takes a list, such as [Metrics(), Tracer(url)]")
        self.store, self.observers = store, [*dict.fromkeys(observers)]
        if any(pump.store is store for each in observers for pump in each._pumps):
            raise UsageError("an observer sees all that its store commits: give it to one harness of a store")
        self._reset()
        _watch_forks().add(self)
        for each in observers:
            each._pumps.add(self)

    def _reset(self) -> None:
        self._fold: Fold | None = None
        self._threads: list[threading.Thread] = []
        self._closing = threading.Event()
        self.open_breakers: Callable[[], list[str]] = list

    def start(self, open_breakers: Callable[[], list[str]]) -> None:
        """Before the first run in this process, and again if the harness moves to another loop."""
        self.open_breakers = open_breakers
        if self._fold is not None:
            return
        sinks = [each._sink for each in self.observers]
        self._fold = Fold(
            self.store.tap(TAP_BYTES),
            [sink for sink in sinks if isinstance(sink, Tally)],
            [sink for sink in sinks if isinstance(sink, SpanQueue)],
        )
        folded = threading.Event()
        jobs = [functools.partial(_fold, self._fold, self._closing, folded)]
        jobs += [functools.partial(each._work, folded) for each in self.observers]
        self._threads = [threading.Thread(target=job, name="pyharness-observe", daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()
        weakref.finalize(self, self._closing.set)  # for a harness that is dropped unclosed

    def catch_up(self) -> None:
        if self._fold is not None:
            self._fold.catch_up()

    def trace_context(self) -> dict[str, str]:
        return next(filter(None, (each._trace_context() for each in self.observers)), {})

    def close(self, timeout: float) -> None:
        """Pass on what is left, and wait up to `timeout` seconds for it to be sent."""
        deadline = monotonic() + timeout
        self.catch_up()
        self._closing.set()
        for thread in self._threads:
            thread.join(max(0.0, deadline - monotonic()))
        self._fold = None
        for each in self.observers:
            each._pumps.discard(self)
            if not each._pumps:
                each._give_up()


def _fold(fold: Fold, closing: threading.Event, folded: threading.Event) -> None:
    try:
        while not closing.wait(FOLD_SECONDS):
            fold.catch_up()
    finally:
        folded.set()


@functools.cache
def _watch_forks() -> "weakref.WeakSet[Observer | Pump]":
    """A child has none of the threads, and must neither count nor send what its parent did."""
    watched: weakref.WeakSet[Observer | Pump] = weakref.WeakSet()

    def reset() -> None:
        for each in watched:
            each._reset()

    os.register_at_fork(after_in_child=reset)
    return watched
