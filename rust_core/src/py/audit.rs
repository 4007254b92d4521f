//! Keys, and the auditor's check of a run.

use std::sync::Arc;

use pyo3::prelude::*;

use crate::journal::check::{Checked, Fault};
use crate::journal::{Error, archive, seal, verify};

#[pyclass(frozen, module = "pyharness._core")]
pub struct Signer(pub Arc<seal::Signer>);

#[pymethods]
impl Signer {
    #[staticmethod]
    fn from_pem(pem: &str) -> PyResult<Signer> {
        Ok(Signer(Arc::new(seal::Signer::from_pem(pem)?)))
    }

    #[staticmethod]
    fn external(public_pem: &str, sign: Py<PyAny>) -> PyResult<Signer> {
        let sign = move |message: &[u8]| {
            // Only the type is named: the text of a device's error may hold its PIN.
            let signed = Python::try_attach(|py| {
                let signature = sign.call1(py, (message,)).and_then(|signature| signature.extract(py));
                signature.map_err(|error| format!("the signer failed with {}", error.get_type(py)))
            });
            signed
                .unwrap_or_else(|| Err("Python stopped before the signer was called".into()))
                .map_err(Error::Store)
        };
        Ok(Signer(Arc::new(seal::Signer::external(public_pem, sign)?)))
    }

    fn sign(&self, py: Python<'_>, message: &[u8]) -> PyResult<(String, String)> {
        Ok(py.detach(|| self.0.sign(message))?)
    }
}

#[pyfunction]
fn generate_key() -> PyResult<(String, String)> {
    Ok(seal::generate()?)
}

#[pyclass(module = "pyharness._core")]
struct Trust(seal::Trust);

#[pymethods]
impl Trust {
    #[new]
    fn new() -> Trust {
        Trust(seal::Trust::default())
    }

    fn add(&mut self, public_pem: &str) -> PyResult<()> {
        self.0.0.push(seal::public_key(public_pem)?);
        Ok(())
    }

    fn check(&self, key: &str, signature: &str, message: &[u8]) -> Option<String> {
        self.0.check(key, signature, message).err()
    }
}

#[pyclass(module = "pyharness._core")]
struct RunAudit(verify::Audit);

fn found(outcome: Checked) -> Option<(Option<u64>, String)> {
    outcome.err().map(|Fault { event, reason }| (event, reason))
}

#[pymethods]
impl RunAudit {
    #[new]
    fn new(row: &[u8], trust: &Trust) -> PyResult<RunAudit> {
        Ok(RunAudit(verify::Audit::new(archive::parse_row(row)?, trust.0.clone())))
    }

    #[getter]
    fn row(&self) -> (&str, i64, &str, bool) {
        let row = &self.0.check.row;
        (&row.id, row.events, &row.head, row.erased)
    }

    fn expect(&mut self, events: u64, head: String) {
        self.0.anchored.push((events, head));
    }

    fn feed(&mut self, py: Python<'_>, lines: &[u8]) -> Option<(Option<u64>, String)> {
        found(py.detach(|| self.0.feed(lines)))
    }

    fn finish(&self) -> Option<(Option<u64>, String)> {
        found(self.0.finish())
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(generate_key, module)?)?;
    module.add_class::<Signer>()?;
    module.add_class::<Trust>()?;
    module.add_class::<RunAudit>()
}
