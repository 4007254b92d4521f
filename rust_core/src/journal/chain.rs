//! Writes events and chains them. The chain covers headers only, and a header commits to its salted
//! payload, so a payload can be erased while every hash stays as it was.

use base64::Engine;
use sha2::{Digest, Sha256};

use super::event::{self, DIGEST, Event, LINK, SALT};
use super::{BASE64, Error, Result, random};

/// An event that has no place in a chain yet.
pub struct Entry<'a> {
    pub r#type: &'a str,
    pub kind: &'a str,
    pub path: &'a str,
    pub payload: &'a [u8],
    pub elapsed_us: u64,
}

impl<'a> Entry<'a> {
    /// A note about the run itself.
    pub fn note(r#type: &'a str, payload: &'a [u8]) -> Self {
        Entry { r#type, kind: "run", path: "", payload, elapsed_us: 0 }
    }

    fn check(&self) -> Result<()> {
        let size = self.payload.len();
        if size > event::MAX_PAYLOAD {
            return Err(Error::Unstorable(format!(
                "a value of {size} bytes is over the journal's limit of 64 MiB; keep it elsewhere and return a reference"
            )));
        }
        if size == 0 || memchr::memchr(b'\n', self.payload).is_some() {
            return Err(Error::Unstorable("a payload must be JSON on one line".into()));
        }
        match [self.r#type, self.kind, self.path].iter().find(|name| !event::is_plain(name.as_bytes())) {
            Some(name) => {
                Err(Error::Usage(format!("{name:?} has a quote, a backslash or a control character")))
            }
            None => Ok(()),
        }
    }
}

pub struct Chain {
    head: [u8; 32],
    pub events: u64,
    pub time_us: u64,
    /// Unused salts, fetched many at a time. They are never shared, so no fork repeats them.
    salts: Vec<u8>,
}

impl Chain {
    pub fn new(run: &str) -> Chain {
        let head = Sha256::new().chain_update("pyharness-run/1 ").chain_update(run).finalize().into();
        Chain { head, events: 0, time_us: 0, salts: Vec::new() }
    }

    pub fn head(&self) -> String {
        BASE64.encode(self.head)
    }

    /// Adds the line of `entry` to `out`, or changes nothing.
    pub fn write(&mut self, entry: &Entry, out: &mut Vec<u8>) -> Result<()> {
        entry.check()?;
        let salt = self.salt()?;
        // Times never go back within a run, even if the clock does.
        self.time_us = self.time_us.max(now_us());
        let start = out.len() + 1;
        out.extend_from_slice(b"[[");
        push_number(out, self.events);
        push_number(out, self.time_us);
        for name in [entry.r#type, entry.kind, entry.path] {
            push(out, [b"\"", name.as_bytes(), b"\","]);
        }
        push_number(out, entry.elapsed_us.min(10u64.pow(18) - 1));
        push(out, [b"\"", &digest(&salt, entry.payload), b"\"]"]);
        let link = self.advance(&out[start..]);
        push(out, [b",\"", &link, b"\",\"", &salt, b"\",", entry.payload, b"]\n"]);
        Ok(())
    }

    /// Moves past a stored event, or says why it does not belong here.
    pub fn follow(&mut self, event: &Event) -> std::result::Result<(), String> {
        if event.seq != self.events {
            return Err(format!("event {} stands in its place", event.seq));
        }
        if event.payload.is_some_and(|payload| digest(event.salt, payload) != event.digest) {
            return Err("its payload does not match its digest".into());
        }
        if self.advance(event.header) != event.link {
            return Err("it does not match the run's chain".into());
        }
        self.time_us = event.time_us;
        Ok(())
    }

    /// Returns the link: enough of the new head to tell which event broke a chain. Seals sign all of it.
    fn advance(&mut self, header: &[u8]) -> [u8; LINK] {
        self.head = Sha256::new().chain_update(self.head).chain_update(header).finalize().into();
        self.events += 1;
        encoded(&self.head[..LINK / 4 * 3])
    }

    fn salt(&mut self) -> Result<[u8; SALT]> {
        if self.salts.is_empty() {
            let mut fresh = [0; 32 * SALT / 4 * 3];
            random(&mut fresh)?;
            self.salts = BASE64.encode(fresh).into_bytes();
        }
        let salt = *self.salts.last_chunk().expect("salts come whole");
        self.salts.truncate(self.salts.len() - SALT);
        Ok(salt)
    }
}

pub fn now_us() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64)
}

fn digest(salt: &[u8], payload: &[u8]) -> [u8; DIGEST] {
    encoded(&Sha256::new().chain_update(salt).chain_update(payload).finalize())
}

/// `bytes` in base64, which the format fixes at `N` characters.
fn encoded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut text = [0; N];
    BASE64.encode_slice(bytes, &mut text).expect("the length is fixed");
    text
}

#[inline]
fn push<const N: usize>(out: &mut Vec<u8>, parts: [&[u8]; N]) {
    for part in parts {
        out.extend_from_slice(part);
    }
}

/// A number and its comma. `write!` would cost as much as the hashing.
fn push_number(out: &mut Vec<u8>, mut number: u64) {
    let (mut text, mut start) = ([b','; 21], 20);
    loop {
        start -= 1;
        text[start] = b'0' + (number % 10) as u8;
        number /= 10;
        if number == 0 {
            return out.extend_from_slice(&text[start..]);
        }
    }
}
