//! Bindings for reading one run's record.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};

use crate::record::{Record, Step, turn};
use crate::stream::messages::tool_message;

fn copy(py: Python<'_>, data: Option<&[u8]>) -> Option<Py<PyBytes>> {
    data.map(|data| PyBytes::new(py, data).unbind())
}

#[pyclass(frozen, get_all, module = "pyharness._core")]
pub struct StepRecord {
    kind: String,
    path: String,
    name: String,
    state: &'static str,
    writes: bool,
    input: Option<Py<PyBytes>>,
    output: Option<Py<PyBytes>>,
    failure: Option<Py<PyBytes>>,
    retry: bool,
    fallback: Option<Py<PyBytes>>,
    decision: Option<Py<PyBytes>>,
    attempts: u32,
    opened: u64,
    expires_us: Option<u64>,
    started_us: u64,
    elapsed_us: u64,
}

impl StepRecord {
    fn new(py: Python<'_>, step: &Step) -> PyResult<Py<Self>> {
        let record = StepRecord {
            kind: step.kind.into(),
            path: step.path.into(),
            name: step.name().into(),
            state: step.state.name(),
            writes: step.writes,
            input: copy(py, step.input),
            output: copy(py, step.output),
            failure: copy(py, step.failure),
            retry: step.retry,
            fallback: copy(py, step.fallback),
            decision: copy(py, step.decision),
            attempts: step.attempts,
            opened: step.opened,
            expires_us: step.expires_us,
            started_us: step.started_us,
            elapsed_us: step.elapsed_us,
        };
        Py::new(py, record)
    }
}

#[pyclass(frozen, get_all, module = "pyharness._core")]
pub struct RunRecord {
    id: Py<PyString>,
    events: u64,
    size: usize,
    name: String,
    status: String,
    opening: Option<Py<PyBytes>>,
    ending: Option<Py<PyBytes>>,
    messages: Py<PyList>,
    open_steps: Py<PyTuple>,
    agent: Option<String>,
    cut_off: bool,
    summary: Option<Py<PyBytes>>,
    started_us: u64,
    moved_us: u64,
}

#[pyfunction]
#[pyo3(signature = (data, live = false, id = None))]
fn read_run(py: Python<'_>, data: &[u8], live: bool, id: Option<Py<PyString>>) -> PyResult<RunRecord> {
    let record = Record::read(data, live)?;
    let turn = record.turn()?;
    let open: Vec<_> = record.open_steps().map(|step| StepRecord::new(py, step)).collect::<PyResult<_>>()?;
    Ok(RunRecord {
        id: id.unwrap_or_else(|| intern!(py, "").clone().unbind()),
        events: record.events,
        size: data.len(),
        name: record.name.into(),
        status: record.status.into(),
        opening: copy(py, record.opening),
        ending: copy(py, record.endings.last().map(|ending| ending.1)),
        messages: PyList::new(py, turn.messages.iter().map(|message| PyBytes::new(py, message)))?.unbind(),
        open_steps: PyTuple::new(py, open)?.unbind(),
        agent: turn.agent,
        cut_off: turn.cut_off,
        summary: copy(py, record.summary),
        started_us: record.started_us,
        moved_us: record.moved_us,
    })
}

#[pyfunction]
#[pyo3(signature = (data, live = false))]
fn read_steps<'py>(py: Python<'py>, data: &[u8], live: bool) -> PyResult<Bound<'py, PyDict>> {
    let parents = PyDict::new(py);
    for step in &Record::read(data, live)?.steps {
        let parent = PyString::new(py, &step.path[..step.path.rfind('/').map_or(0, |slash| slash + 1)]);
        let children = match parents.get_item(&parent)? {
            Some(children) => children,
            None => parents.call_method1("setdefault", (parent, PyDict::new(py)))?,
        };
        children.set_item(step.path, StepRecord::new(py, step)?)?;
    }
    Ok(parents)
}

#[pyfunction]
fn result_message<'py>(py: Python<'py>, call_id: &str, output: &[u8]) -> Bound<'py, PyBytes> {
    PyBytes::new(py, &tool_message(call_id, &turn::as_text(output)))
}

#[pyfunction]
fn call_result(data: &[u8], path: &str) -> PyResult<String> {
    let record = Record::read(data, true)?;
    Ok(record.result(record.step(path))?.into_owned())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<RunRecord>()?;
    module.add_class::<StepRecord>()?;
    module.add_function(wrap_pyfunction!(call_result, module)?)?;
    module.add_function(wrap_pyfunction!(read_run, module)?)?;
    module.add_function(wrap_pyfunction!(read_steps, module)?)?;
    module.add_function(wrap_pyfunction!(result_message, module)?)
}
