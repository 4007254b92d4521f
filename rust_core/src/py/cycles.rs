//! `LoopDetector` and `Loop`, which are public as they stand.

use std::borrow::Cow;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyBytes, PyString, PyTuple};

use crate::cycles::{self, Detector, Kind, Settings};

pyo3::import_exception!(pyharness.errors, UsageError);

/// Calls that go round without teaching the model anything.
#[pyclass(module = "pyharness", frozen, eq)]
#[derive(PartialEq)]
pub struct Loop(cycles::Loop);

#[pymethods]
impl Loop {
    #[getter]
    fn kind(&self) -> &'static str {
        match self.0.kind {
            Kind::Repeat => "repeat",
            Kind::Cycle => "cycle",
            Kind::Drift => "drift",
        }
    }

    #[getter]
    fn cycle<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.0.cycle)
    }

    #[getter]
    fn period(&self) -> usize {
        self.0.cycle.len()
    }

    #[getter]
    fn message(&self) -> String {
        self.0.message()
    }

    #[getter]
    fn suggestion(&self) -> &'static str {
        self.0.suggestion()
    }

    fn __repr__(&self) -> String {
        format!("<Loop: {}>", self.0.message())
    }
}

/// Finds loops in the tool calls of one user turn: `check` before each call, `record` after it.
#[pyclass(module = "pyharness")]
pub struct LoopDetector(Detector);

#[pymethods]
impl LoopDetector {
    #[new]
    #[pyo3(signature = (*, polling=None, allow=None, stale=4, drift=6, noise=10))]
    fn new(
        polling: Option<&Bound<'_, PyAny>>,
        allow: Option<&Bound<'_, PyAny>>,
        stale: isize,
        drift: isize,
        noise: isize,
    ) -> PyResult<Self> {
        if stale < 1 || drift < 2 || noise < 2 {
            return Err(UsageError::new_err("stale must be at least 1, and drift and noise at least 2"));
        }
        let polling = polling.map_or(Ok(Vec::new()), names)?;
        let allow: Vec<_> =
            allow.map_or(Ok(Vec::new()), |all| all.try_iter()?.map(|one| names(&one?)).collect())?;
        if allow.iter().any(Vec::is_empty) {
            return Err(UsageError::new_err("each cycle in allow needs at least one tool name"));
        }
        let [stale, drift, noise] = [stale, drift, noise].map(isize::unsigned_abs);
        Ok(Self(Detector::new(Arc::new(Settings { polling, allow, stale, drift, noise }))))
    }

    /// A detector with the same settings that has seen nothing.
    fn fresh(&self) -> Self {
        Self(self.0.fresh())
    }

    /// The loop that this call would continue, or None. Checking changes nothing.
    fn check(&self, tool: &str, arguments: &Bound<'_, PyAny>) -> PyResult<Option<Loop>> {
        Ok(self.0.check(tool, &json(arguments)?).map(Loop))
    }

    /// The loop in a chain of nested calls or handoffs, given outermost first with the next one last.
    fn check_chain(&self, chain: &Bound<'_, PyAny>) -> PyResult<Option<Loop>> {
        Ok(self.0.check_chain(&names(chain)?).map(Loop))
    }

    /// Take note of a call that ran. With no `error`, the result's text decides whether it failed.
    #[pyo3(signature = (tool, arguments, result, *, error=None))]
    fn record(
        &mut self,
        tool: &str,
        arguments: &Bound<'_, PyAny>,
        result: &Bound<'_, PyAny>,
        error: Option<bool>,
    ) -> PyResult<()> {
        self.0.record(tool, &json(arguments)?, &json(result)?, error);
        Ok(())
    }
}

fn names(names: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
    let wrong = || UsageError::new_err(format!("expected a list of tool names, got {names:?}"));
    if names.is_instance_of::<PyString>() {
        return Err(wrong());
    }
    names.try_iter().map_err(|_| wrong())?.map(|name| name?.extract().map_err(|_| wrong())).collect()
}

/// Bytes and text as they are, and any other value as JSON.
fn json<'a>(value: &'a Bound<'_, PyAny>) -> PyResult<Cow<'a, [u8]>> {
    static ENCODE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if let Ok(bytes) = value.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().into());
    }
    if let Ok(text) = value.cast::<PyString>() {
        return Ok(text
            .to_str()
            .map_or_else(|_| text.to_string().into_bytes().into(), |text| text.as_bytes().into()));
    }
    let py = value.py();
    let encode = ENCODE.get_or_try_init(py, || {
        let options = [("default", py.import("builtins")?.getattr("repr")?)].into_py_dict(py)?;
        py.import("json")?
            .call_method("JSONEncoder", (), Some(&options))?
            .getattr("encode")
            .map(Bound::unbind)
    })?;
    Ok(encode.bind(py).call1((value,))?.extract::<String>()?.into_bytes().into())
}
