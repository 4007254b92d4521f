//! The record of a run, apart from where it is kept. `docs/format.md` specifies its bytes.

pub mod event;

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
