//! Spans and metrics. Whatever may wait for a fold lets the GIL go.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pyo3::prelude::*;
use serde_json::value::RawValue;

use super::journal::Tap;
use crate::journal::{lock, signal};
use crate::observe::{self, End, Place, Sink, Span, metrics, otlp};

#[pyclass(frozen, module = "pyharness._core")]
#[derive(Default)]
struct Tally(Mutex<metrics::Tally>);

#[pymethods]
impl Tally {
    #[new]
    fn new() -> Tally {
        Tally::default()
    }

    fn render(&self, py: Python<'_>) -> String {
        let mut text = String::new();
        let _ = py.detach(|| lock(&self.0).render(&mut text)); // a String takes every write
        text
    }
}

#[pyclass(frozen, module = "pyharness._core")]
struct SpanQueue(Mutex<otlp::Queue>);

#[pymethods]
impl SpanQueue {
    #[new]
    fn new(max_bytes: usize, content: bool, beginnings: bool) -> SpanQueue {
        SpanQueue(Mutex::new(otlp::Queue::new(max_bytes, content, beginnings)))
    }

    fn take(&self, py: Python<'_>) -> Option<otlp::Batch> {
        py.detach(|| lock(&self.0).take())
    }

    fn drop(&self, py: Python<'_>, spans: u64) {
        py.detach(|| lock(&self.0).dropped += spans);
    }

    #[getter]
    fn dropped(&self, py: Python<'_>) -> u64 {
        py.detach(|| lock(&self.0).dropped)
    }
}

#[pyclass(frozen, module = "pyharness._core")]
struct Fold {
    tap: Arc<signal::Tap>,
    state: Mutex<(observe::Fold, signal::Counts)>,
    tallies: Vec<Py<Tally>>,
    queues: Vec<Py<SpanQueue>>,
}

#[pymethods]
impl Fold {
    #[new]
    fn new(tap: &Tap, tallies: Vec<Py<Tally>>, queues: Vec<Py<SpanQueue>>) -> Fold {
        let fold = observe::Fold::new(queues.iter().any(|queue| lock(&queue.get().0).content));
        Fold { tap: tap.0.clone(), state: Mutex::new((fold, signal::Counts::default())), tallies, queues }
    }

    fn catch_up(&self, py: Python<'_>) {
        py.detach(|| {
            let (fold, counted) = &mut *lock(&self.state);
            for (run, segment) in self.tap.take(Duration::ZERO) {
                fold.feed(&run, &segment, &mut &*self);
            }
            let before = std::mem::replace(counted, self.tap.counts());
            self.tallies().for_each(|mut tally| tally.add_flushes(before, *counted));
        });
    }
}

/// One lock at a time, since harnesses may share observers in any order.
impl Fold {
    fn tallies(&self) -> impl Iterator<Item = MutexGuard<'_, metrics::Tally>> {
        self.tallies.iter().map(|tally| lock(&tally.get().0))
    }

    fn queues(&self) -> impl Iterator<Item = MutexGuard<'_, otlp::Queue>> {
        self.queues.iter().map(|queue| lock(&queue.get().0))
    }
}

impl Sink for &Fold {
    fn begun(&mut self, place: Place, span: &Span, context: Option<&RawValue>) {
        self.queues().for_each(|mut queue| queue.begun(place, span, context));
    }

    fn ended(&mut self, place: Place, span: &Span, end: &End) {
        self.queues().for_each(|mut queue| queue.ended(place, span, end));
        self.tallies().for_each(|mut tally| tally.ended(place, span, end));
    }

    fn decision(&mut self, what: &str) {
        self.tallies().for_each(|mut tally| tally.decision(what));
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Tally>()?;
    module.add_class::<SpanQueue>()?;
    module.add_class::<Fold>()
}
