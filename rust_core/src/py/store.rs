//! The SQLite store. Small reads keep the GIL, since getting it back can take longer than
//! they do; all that can wait for the disk lets it go.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::audit::Signer;
use super::journal::{Journal, Tap};
use crate::journal::check::Row;
use crate::journal::{Error, Result, run};
use crate::store::Store;
use crate::store::custody::Subject;
use crate::store::read::{Held, Reader};
use crate::store::write::Step;

const SMALL_ROWS: u32 = 256;
const SMALL_BYTES: usize = 512 << 10;

#[pyclass(frozen, get_all, module = "pyharness._core")]
pub struct RunInfo {
    id: String,
    alias: Option<String>,
    name: String,
    status: String,
    session: Option<String>,
    position: Option<i64>,
    created_us: i64,
    updated_us: i64,
    events: i64,
    live: bool,
    erased: bool,
}

#[pymethods]
impl RunInfo {
    fn __repr__(&self) -> String {
        format!("<RunInfo {} {} {}>", self.id, self.name, self.status)
    }
}

impl From<Held> for RunInfo {
    fn from(Held { row, live, .. }: Held) -> RunInfo {
        let Row {
            id, alias, name, status, session, position, created_us, updated_us, events, erased, ..
        } = row;
        RunInfo { id, alias, name, status, session, position, created_us, updated_us, events, live, erased }
    }
}

fn infos(rows: Vec<Held>) -> Vec<RunInfo> {
    rows.into_iter().map(RunInfo::from).collect()
}

#[pyclass(frozen, module = "pyharness._core")]
pub struct Sqlite(Arc<Store>);

impl Sqlite {
    fn query<T: Send>(
        &self,
        py: Python<'_>,
        small: bool,
        work: impl FnOnce(&Reader) -> Result<T> + Send,
    ) -> PyResult<T> {
        Ok(if small { self.0.read(work) } else { py.detach(|| self.0.read(work)) }?)
    }
}

#[pymethods]
impl Sqlite {
    #[new]
    fn new(py: Python<'_>, path: Option<PathBuf>, create: bool, signer: Option<&Signer>) -> PyResult<Sqlite> {
        let signer = signer.map(|signer| signer.0.clone());
        Ok(Sqlite(py.detach(|| Store::open(path.as_deref(), create, signer))?))
    }

    fn begin(&self, alias: Option<String>, session: Option<String>) -> PyResult<Journal> {
        Ok(Journal(run::Journal::begin(&self.0.outbox, alias, session)?))
    }

    /// Only for a store in memory with no signer, whose commit waits for nothing.
    fn commit(&self) {
        let _ = self.0.commit();
    }

    fn claim(&self, py: Python<'_>, run: &str, foreground: bool, steal: bool) -> PyResult<Journal> {
        Ok(Journal(
            py.detach(|| self.0.write(|writer| writer.claim(&self.0.outbox, run, foreground, steal)))?,
        ))
    }

    fn reserve(&self, py: Python<'_>, key: &str, step: Step, replacing: Option<Step>) -> PyResult<Step> {
        Ok(py.detach(|| self.0.write(|writer| writer.reserve(key, &step, replacing.as_ref())))?)
    }

    fn find(&self, name: &str) -> PyResult<Option<RunInfo>> {
        Ok(self.0.read(|reader| reader.find(name))?.map(RunInfo::from))
    }

    fn read(&self, py: Python<'_>, runs: Vec<String>) -> PyResult<Vec<Vec<u8>>> {
        if let Some(events) = self.0.read(|reader| reader.events(&runs, SMALL_BYTES))? {
            return Ok(events);
        }
        let events = self.query(py, false, |reader| reader.events(&runs, usize::MAX))?;
        Ok(events.ok_or_else(|| Error::Broken("the store holds a segment that is not a blob".into()))?)
    }

    fn runs(
        &self,
        py: Python<'_>,
        statuses: Vec<String>,
        session: Option<&str>,
        limit: Option<u32>,
    ) -> PyResult<Vec<RunInfo>> {
        let small = session.is_some() || limit.is_some_and(|limit| limit <= SMALL_ROWS);
        self.query(py, small, |reader| reader.runs(&statuses, session, limit)).map(infos)
    }

    fn pending(&self, py: Python<'_>) -> PyResult<Vec<RunInfo>> {
        self.query(py, false, |reader| reader.pending()).map(infos)
    }

    fn session(&self, name: &str, since: i64) -> PyResult<(Option<String>, i64, Vec<RunInfo>)> {
        let (first, version, changed) = self.0.read(|reader| reader.session(name, since))?;
        Ok((first, version, infos(changed)))
    }

    fn is_signed(&self, py: Python<'_>) -> PyResult<bool> {
        self.query(py, true, |reader| reader.is_signed())
    }

    fn segments(&self, py: Python<'_>, after: i64, limit: u32) -> PyResult<Vec<(i64, String, Vec<u8>)>> {
        self.query(py, false, |reader| reader.segments(after, limit))
    }

    fn dump(&self, py: Python<'_>, subject: Subject, sink: Py<PyAny>) -> PyResult<()> {
        let mut raised = None;
        let mut sink = |page: &[u8]| {
            raised = Python::attach(|py| sink.call1(py, (page,)).err());
            raised.as_ref().map_or(Ok(()), |_| Err(Error::Store("stopped".into())))
        };
        let dumped = py.detach(|| self.0.read_at_length(|reader| reader.dump(&subject, &mut sink)));
        raised.map_or_else(|| Ok(dumped?), Err)
    }

    fn load(&self, py: Python<'_>, runs: Vec<PyBackedBytes>) -> PyResult<usize> {
        Ok(py.detach(|| {
            self.0.write(|writer| runs.iter().map(|run| writer.load(run).map(usize::from)).sum())
        })?)
    }

    fn expired(&self, py: Python<'_>, before_us: i64) -> PyResult<Vec<Subject>> {
        Ok(py.detach(|| self.0.read_at_length(|reader| reader.expired(before_us)))?)
    }

    fn erase(&self, py: Python<'_>, subjects: Vec<Subject>, before_us: Option<i64>) -> PyResult<usize> {
        let signer = self.0.outbox.signer.as_deref();
        Ok(py.detach(|| {
            self.0
                .write(|writer| subjects.iter().map(|subject| writer.erase(subject, before_us, signer)).sum())
        })?)
    }

    fn sweep(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(py.detach(|| self.0.read_at_length(|reader| reader.sweep()))?)
    }

    fn tap(&self, max_bytes: usize) -> Tap {
        Tap(self.0.outbox.tap(max_bytes))
    }

    fn suspend(&self, py: Python<'_>) {
        py.detach(|| self.0.suspend());
    }

    fn resume(&self) -> PyResult<()> {
        Ok(self.0.resume()?)
    }

    fn forked(&self) -> PyResult<Sqlite> {
        Ok(Sqlite(self.0.forked()?))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        Ok(py.detach(|| self.0.close())?)
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<RunInfo>()?;
    module.add_class::<Sqlite>()
}
