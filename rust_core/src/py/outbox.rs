//! The outbox and the archive's rules, for a store whose writer is in Python. Rows cross as JSON.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use serde::Serialize;
use serde_json::json;

use super::audit::Signer;
use super::journal::{Journal, Tap};
use super::store::RunInfo;
use crate::journal::archive::{self, BusinessKey, Segment, parse_row};
use crate::journal::check::Row;
use crate::journal::outbox::{self, Commit};
use crate::journal::run::{self, Batch};
use crate::journal::{Error, lock};
use crate::store::read::Held;

#[pyclass(frozen, module = "pyharness._core")]
struct Outbox {
    outbox: Arc<outbox::Outbox>,
    taken: Mutex<Option<Commit>>,
}

/// A batch apart from its events. `steal` is null unless it joins a session.
#[derive(Serialize)]
struct Described<'a> {
    #[serde(flatten)]
    row: &'a Row,
    epoch: i64,
    executing: bool,
    first: u64,
    bytes: usize,
    seal: Option<&'a str>,
    steal: Option<bool>,
    release: bool,
}

fn described(batch: &Batch) -> (Vec<u8>, Vec<u8>) {
    let &Batch { ref row, epoch, executing, first, ref data, ref seal, join, release, .. } = batch;
    let (bytes, seal, steal) = (data.len(), seal.as_deref(), join.map(|join| join.steal));
    let mut text = Vec::new();
    archive::push_object(&mut text, &Described { row, epoch, executing, first, bytes, seal, steal, release });
    (text, data.clone())
}

#[pymethods]
impl Outbox {
    #[new]
    fn new(signer: Option<&Signer>) -> Outbox {
        Outbox { outbox: outbox::Outbox::new(signer.map(|signer| signer.0.clone())), taken: Mutex::default() }
    }

    fn begin(&self, alias: Option<String>, session: Option<String>) -> PyResult<Journal> {
        Ok(Journal(run::Journal::begin(&self.outbox, alias, session)?))
    }

    fn adopt(
        &self,
        py: Python<'_>,
        row: &str,
        lines: &[u8],
        epoch: i64,
        foreground: bool,
    ) -> PyResult<Journal> {
        let row = parse_row(row.as_bytes())?;
        Ok(Journal(py.detach(|| run::Journal::adopt(&self.outbox, row, lines, epoch, foreground))?))
    }

    fn take(&self, py: Python<'_>, wait: f64) -> Vec<(Vec<u8>, Vec<u8>)> {
        py.detach(|| {
            if wait > 0.0 {
                self.outbox.wait(Duration::from_secs_f64(wait));
            }
            let commit = self.outbox.take();
            let sealed = commit.batches.iter().filter(|(_, outcome)| outcome.is_ok());
            let batches = sealed.map(|(batch, _)| described(batch)).collect();
            *lock(&self.taken) = Some(commit);
            batches
        })
    }

    fn settle(&self, conflicts: Vec<Option<String>>, failure: Option<String>) -> Vec<(String, i64)> {
        let Some(mut commit) = lock(&self.taken).take() else { return Vec::new() };
        let (mut conflicts, mut abandoned) = (conflicts.into_iter(), Vec::new());
        for (batch, outcome) in &mut commit.batches {
            if outcome.is_ok() {
                let conflict = conflicts.next().flatten().map(Error::Conflict);
                *outcome = failure.clone().map(Error::Store).or(conflict).map_or(Ok(()), Err);
            }
            if !matches!(outcome, Ok(()) | Err(Error::Conflict(_))) {
                abandoned.push((batch.row.id.clone(), batch.epoch));
            }
        }
        self.outbox.settle(commit);
        abandoned
    }

    fn erasure(&self, py: Python<'_>, row: &str, lines: &[u8], reason: &str) -> PyResult<(String, Segment)> {
        let (row, signer) = (parse_row(row.as_bytes())?, self.outbox.signer.as_deref());
        let (row, segment) = py.detach(|| archive::erasure(row, lines, reason, signer))?;
        Ok((json!(row).to_string(), segment))
    }

    fn tap(&self, max_bytes: usize) -> Tap {
        Tap(self.outbox.tap(max_bytes))
    }

    fn hurry(&self) {
        self.outbox.hurry();
    }

    fn check_open(&self) -> PyResult<()> {
        Ok(self.outbox.check_open()?)
    }

    fn close(&self) {
        self.outbox.close();
    }
}

#[pyfunction]
fn run_info(row: &str, live: bool) -> PyResult<RunInfo> {
    Ok(Held { row: parse_row(row.as_bytes())?, live, epoch: 0 }.into())
}

#[pyfunction]
fn row_line(row: &str) -> PyResult<Vec<u8>> {
    let mut line = Vec::new();
    archive::push_object(&mut line, &parse_row(row.as_bytes())?);
    Ok(line)
}

#[pyfunction]
fn key_line(business_key: String, step: String) -> Vec<u8> {
    let mut line = Vec::new();
    archive::push_object(&mut line, &BusinessKey { business_key, step });
    line
}

#[pyfunction]
fn segment_lines(run: &str, data: PyBackedBytes, seal: Option<&str>) -> PyResult<Vec<u8>> {
    let mut lines = Vec::new();
    archive::push_segment(&mut lines, run, &data, seal)?;
    Ok(lines)
}

type Split = (String, Vec<Segment>, Vec<(String, String)>);

#[pyfunction]
fn split_run(text: &[u8]) -> PyResult<Split> {
    let (row, segments, keys) = archive::split(text)?;
    Ok((json!(row).to_string(), segments, keys.into_iter().map(|key| (key.business_key, key.step)).collect()))
}

#[pyfunction]
fn strip_events(data: &[u8]) -> PyResult<Vec<u8>> {
    Ok(archive::strip(data)?)
}

#[pyfunction]
fn check_indexed(what: &str, text: &str) -> PyResult<()> {
    Ok(run::check_indexed(what, text)?)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(run_info, module)?)?;
    module.add_function(wrap_pyfunction!(row_line, module)?)?;
    module.add_function(wrap_pyfunction!(key_line, module)?)?;
    module.add_function(wrap_pyfunction!(segment_lines, module)?)?;
    module.add_function(wrap_pyfunction!(split_run, module)?)?;
    module.add_function(wrap_pyfunction!(strip_events, module)?)?;
    module.add_function(wrap_pyfunction!(check_indexed, module)?)?;
    module.add_class::<Outbox>()
}
