//! How news of a commit leaves the writer, which waits for no listener and needs no interpreter.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::lock;

/// Wakes an event loop through a file descriptor, which is readable while there are tokens to collect.
pub struct Bell {
    ear: UnixStream,
    rope: UnixStream,
    tokens: Mutex<Vec<u64>>,
}

pub struct Waiter(pub Arc<Bell>, pub u64);

impl Bell {
    pub fn new() -> std::io::Result<Bell> {
        let (ear, rope) = UnixStream::pair()?;
        ear.set_nonblocking(true)?;
        rope.set_nonblocking(true)?;
        Ok(Bell { ear, rope, tokens: Mutex::default() })
    }

    pub fn fileno(&self) -> RawFd {
        self.ear.as_raw_fd()
    }

    pub fn collect(&self) -> Vec<u64> {
        // Read first: a token added after this is either taken below or rings again.
        let _ = (&self.ear).read(&mut [0; 64]);
        std::mem::take(&mut lock(&self.tokens))
    }
}

impl Waiter {
    pub fn wake(self) {
        let Waiter(bell, token) = self;
        let mut tokens = lock(&bell.tokens);
        tokens.push(token);
        let first = tokens.len() == 1;
        drop(tokens);
        if first {
            // Only a full socket refuses, and that is readable already.
            let _ = (&bell.rope).write(&[0]);
        }
    }
}

/// A bounded queue of committed segments. What does not fit is dropped and counted.
#[derive(Default)]
pub struct Tap {
    max_bytes: usize,
    held: Mutex<Held>,
    filled: Condvar,
}

#[derive(Default)]
struct Held {
    segments: Vec<(String, Vec<u8>)>,
    bytes: usize,
    counts: Counts,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub dropped: u64,
    pub flushes: u64,
    pub flush_time: Duration,
}

impl Tap {
    pub(super) fn new(max_bytes: usize) -> Tap {
        Tap { max_bytes, ..Tap::default() }
    }

    pub(super) fn offer<'a>(&self, segments: impl Iterator<Item = (&'a str, &'a [u8])>, took: Duration) {
        let mut held = lock(&self.held);
        held.counts.flushes += 1;
        held.counts.flush_time += took;
        for (run, data) in segments {
            if held.bytes + data.len() > self.max_bytes {
                held.counts.dropped += 1;
            } else {
                held.bytes += data.len();
                held.segments.push((run.to_owned(), data.to_vec()));
            }
        }
        self.filled.notify_all();
    }

    /// All that is held, after waiting up to `timeout` for there to be any.
    pub fn take(&self, timeout: Duration) -> Vec<(String, Vec<u8>)> {
        let woken =
            self.filled.wait_timeout_while(lock(&self.held), timeout, |held| held.segments.is_empty());
        let mut held = woken.unwrap_or_else(PoisonError::into_inner).0;
        held.bytes = 0;
        std::mem::take(&mut held.segments)
    }

    pub fn counts(&self) -> Counts {
        lock(&self.held).counts
    }
}
