//! The extension module `pyharness._core`: conversions only, typed in `pyharness/_core.pyi`.
//!
//! PyO3 turns a panic below any of these functions into a Python exception.

mod audit;
mod cycles;
mod flows;
mod journal;
mod observe;
mod outbox;
mod plain;
mod record;
mod store;
mod stream;

use pyo3::prelude::*;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<cycles::Loop>()?;
    module.add_class::<cycles::LoopDetector>()?;
    observe::register(module)?;
    module.add_class::<flows::Machine>()?;
    module.add_class::<flows::Position>()?;
    module.add_class::<plain::Plain>()?;
    record::register(module)?;
    stream::register(module)?;
    journal::register(module)?;
    store::register(module)?;
    outbox::register(module)?;
    audit::register(module)?;
    Ok(())
}
