//! The bytes and invariants of pyharness. Only `py` knows of Python.

pub mod cycles;
pub mod flows;
pub mod journal;
pub mod lifecycle;
pub mod observe;
pub mod record;
pub mod store;
pub mod stream;

#[cfg(feature = "python")]
mod py;
