//! The bytes and invariants of pyharness. Only `py` knows of Python.

#[cfg(feature = "python")]
mod py;
