//! The wire of chat completions: requests out, and response bytes in, up to a `Reply`.
//!
//! Nothing here does I/O. The outcome never depends on where the reads split the bytes, and every
//! buffer has a limit.

mod deltas;
pub mod history;
mod http;
pub mod messages;
pub mod reader;
pub mod reply;
mod sse;
pub mod think;

const MAX_HEAD: usize = 64 << 10;
const MAX_HEADERS: usize = 100;
const MAX_EVENT: usize = 4 << 20;
const MAX_DEPTH: usize = 128;
const MAX_CALLS: usize = 256;
/// Text, reasoning and calls together.
const MAX_REPLY: usize = 8 << 20;
/// All bytes of a response, so that one which says nothing for ever ends too.
const MAX_RESPONSE: usize = 256 << 20;

/// Why a response is not an answer.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// The server's own words: an error body, or an error event inside a stream.
    Refused(String),
    Cut(String),
    Malformed(String),
    Truncated(String),
    Empty,
}

impl Failure {
    fn too_large(what: &str, limit: usize) -> Self {
        let limit =
            if limit < 1 << 20 { format!("{} KiB", limit >> 10) } else { format!("{} MiB", limit >> 20) };
        Self::Malformed(format!("{what} passes the limit of {limit}"))
    }

    fn unexpected(what: &str, bytes: &[u8]) -> Self {
        Self::Malformed(format!("{what}: {}", String::from_utf8_lossy(bytes)))
    }
}
