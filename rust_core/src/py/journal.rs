//! Events, the lifecycle, and the journal of a run.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString};

use crate::journal::chain::Entry;
use crate::journal::signal::{self, Waiter};
use crate::journal::{Error, event, run};
use crate::lifecycle::{Status, TABLE};

mod raised {
    pyo3::import_exception!(pyharness.errors, UsageError);
    pyo3::import_exception!(pyharness.errors, IllegalTransition);
    pyo3::import_exception!(pyharness.errors, Unstorable);
    pyo3::import_exception!(pyharness.errors, StoreError);
    pyo3::import_exception!(pyharness.errors, Conflict);
    pyo3::import_exception!(pyharness.errors, BrokenRecord);
}

impl From<Error> for PyErr {
    fn from(error: Error) -> PyErr {
        match error {
            Error::Usage(text) => raised::UsageError::new_err(text),
            Error::IllegalTransition(text) => raised::IllegalTransition::new_err(text),
            Error::Unstorable(text) => raised::Unstorable::new_err(text),
            Error::Store(text) => raised::StoreError::new_err(text),
            Error::Conflict(text) => raised::Conflict::new_err(text),
            Error::Broken(text) => raised::BrokenRecord::new_err(text),
        }
    }
}

#[pyfunction]
fn transitions(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    pyo3::types::IntoPyDict::into_py_dict(TABLE.map(|(status, name, _)| (name, status.moves())), py)
}

#[pyfunction]
fn check_transition(old: &str, new: &str) -> PyResult<()> {
    let named =
        |name| Status::named(name).ok_or_else(|| Error::Usage(format!("{name:?} is not a run's status")));
    Ok(named(old)?.check_move(named(new)?)?)
}

#[pyclass(frozen, get_all, module = "pyharness._core")]
struct Event {
    seq: u64,
    time_us: u64,
    elapsed_us: u64,
    r#type: Py<PyString>,
    kind: Py<PyString>,
    path: Py<PyString>,
    payload: Option<Py<PyBytes>>,
}

#[pymethods]
impl Event {
    fn __repr__(&self) -> String {
        format!("<Event {} {}/{} {}>", self.seq, self.kind, self.r#type, self.path)
    }
}

#[pyfunction]
fn read_events(py: Python<'_>, data: &[u8]) -> PyResult<Vec<Event>> {
    let text = |text| PyString::new(py, text).unbind();
    let events = event::read(data).map(|event| {
        let event::Event { seq, time_us, elapsed_us, r#type, kind, path, payload, .. } = event?;
        let payload = payload.map(|payload| PyBytes::new(py, payload).unbind());
        Ok(Event {
            seq,
            time_us,
            elapsed_us,
            r#type: text(r#type),
            kind: text(kind),
            path: text(path),
            payload,
        })
    });
    events.collect()
}

#[pyclass(frozen, module = "pyharness._core")]
pub struct Journal(pub Arc<run::Journal>);

#[pymethods]
impl Journal {
    #[getter]
    fn id(&self) -> &str {
        &self.0.id
    }

    #[getter]
    fn status(&self) -> &'static str {
        self.0.status().name()
    }

    #[getter]
    fn events(&self) -> u64 {
        self.0.events()
    }

    #[getter]
    fn stored(&self) -> u64 {
        self.0.stored()
    }

    #[pyo3(signature = (r#type, kind, path, payload, elapsed = 0.0))]
    fn append(&self, r#type: &str, kind: &str, path: &str, payload: &[u8], elapsed: f64) -> PyResult<u64> {
        Ok(self.0.append(&Entry { r#type, kind, path, payload, elapsed_us: (elapsed * 1e6 + 0.5) as u64 })?)
    }

    fn join(&self, position: i64, steal: bool) -> PyResult<u64> {
        Ok(self.0.join(position, steal)?)
    }

    fn unjoin(&self) -> PyResult<()> {
        Ok(self.0.unjoin()?)
    }

    #[pyo3(signature = (since = 0))]
    fn data<'py>(&self, py: Python<'py>, since: u64) -> Bound<'py, PyBytes> {
        self.0.with_data(since, |data| PyBytes::new(py, data))
    }

    #[pyo3(signature = (release, bell = None, token = 0))]
    fn request_flush(&self, release: bool, bell: Option<&Bell>, token: u64) -> PyResult<bool> {
        Ok(self.0.flush(release, bell.map(|bell| Waiter(bell.0.clone(), token)))?)
    }

    fn check(&self) -> PyResult<()> {
        Ok(self.0.check()?)
    }
}

/// Nobody can add to a journal that is gone, so its run is given up with the next commit.
impl Drop for Journal {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

#[pyclass(frozen, module = "pyharness._core")]
struct Bell(Arc<signal::Bell>);

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Bell> {
        Ok(Bell(Arc::new(signal::Bell::new()?)))
    }

    fn fileno(&self) -> i32 {
        self.0.fileno()
    }

    fn collect(&self) -> Vec<u64> {
        self.0.collect()
    }
}

#[pyclass(frozen, module = "pyharness._core")]
pub struct Tap(pub Arc<signal::Tap>);

#[pymethods]
impl Tap {
    fn take(&self, py: Python<'_>, timeout: f64) -> Vec<(String, Vec<u8>)> {
        py.detach(|| self.0.take(Duration::try_from_secs_f64(timeout.max(0.0)).unwrap_or(Duration::MAX)))
    }

    #[getter]
    fn dropped(&self) -> u64 {
        self.0.counts().dropped
    }

    #[getter]
    fn flushes(&self) -> u64 {
        self.0.counts().flushes
    }

    #[getter]
    fn flush_seconds(&self) -> f64 {
        self.0.counts().flush_time.as_secs_f64()
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(transitions, module)?)?;
    module.add_function(wrap_pyfunction!(check_transition, module)?)?;
    module.add_function(wrap_pyfunction!(read_events, module)?)?;
    module.add_class::<Event>()?;
    module.add_class::<Journal>()?;
    module.add_class::<Bell>()?;
    module.add_class::<Tap>()
}
