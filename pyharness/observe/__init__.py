"""Traces, metrics and other readers that keep up with the journal. `import pyharness` loads none of them."""

from pyharness.observe.following import Segment, follow
from pyharness.observe.metrics import Metrics
from pyharness.observe.tracer import Tracer

__all__ = ["Metrics", "Segment", "Tracer", "follow"]
