//! The record of a run, apart from where it is kept. `docs/format.md` specifies its bytes.

pub mod archive;
pub mod chain;
pub mod check;
pub mod event;
pub mod outbox;
pub mod pending;
pub mod run;
pub mod seal;
pub mod signal;
pub mod verify;

use std::sync::{Mutex, MutexGuard, PoisonError};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;

/// About how many bytes a page of a long read has.
pub const PAGE: usize = 1 << 20;

/// What went wrong, by the Python exception that it becomes.
#[derive(Clone, Debug, PartialEq)]
pub enum Error {
    Usage(String),
    IllegalTransition(String),
    Unstorable(String),
    Store(String),
    Conflict(String),
    Broken(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl std::fmt::Display for Error {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        use Error::*;
        let (Usage(text)
        | IllegalTransition(text)
        | Unstorable(text)
        | Store(text)
        | Conflict(text)
        | Broken(text)) = self;
        formatter.write_str(text)
    }
}

impl std::error::Error for Error {}

/// A caught panic is reported where it happened, and must not make every later call panic too.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Turns a panic in `work` into an error.
pub fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::Store("the store's writer panicked; please report this".into())))
}

pub fn random(bytes: &mut [u8]) -> Result<()> {
    getrandom::fill(bytes).map_err(|error| Error::Store(format!("the system gave no random bytes: {error}")))
}

fn decoded<const N: usize>(text: &str) -> Option<[u8; N]> {
    BASE64.decode(text).ok()?.try_into().ok()
}
