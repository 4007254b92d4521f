//! Reads events in place. An event is one line of JSON, which loses its last two items when erased:
//!
//! `[[seq,time_us,"type","kind","path",elapsed_us,"digest"],"link","salt",payload]`
//!
//! No string in it needs escapes, so a line is read without a JSON parser and hashed as it stands.

use super::{Error, Result};

pub const MAX_PAYLOAD: usize = 64 << 20;
/// Lengths in base64.
pub const DIGEST: usize = 43;
pub const LINK: usize = 8;
pub const SALT: usize = 22;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event<'a> {
    pub seq: u64,
    pub time_us: u64,
    pub elapsed_us: u64,
    pub r#type: &'a str,
    pub kind: &'a str,
    pub path: &'a str,
    /// `None` once erased.
    pub payload: Option<&'a [u8]>,
    /// The inner array, which is what the chain covers.
    pub header: &'a [u8],
    pub digest: &'a [u8],
    pub link: &'a [u8],
    /// Empty once erased.
    pub salt: &'a [u8],
}

/// The events in a run's stored bytes. Reading checks their form, not their chain.
pub fn read(data: &[u8]) -> impl Iterator<Item = Result<Event<'_>>> {
    lines(data).enumerate().map(|(index, line)| {
        parse(line).ok_or_else(|| {
            Error::Broken(format!("event {index} is malformed; check the store with `pyharness verify`"))
        })
    })
}

/// The lines of `data`, without their line feeds.
pub fn lines(mut data: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        if data.is_empty() {
            return None;
        }
        let (line, rest) = data.split_at(memchr::memchr(b'\n', data).unwrap_or(data.len()));
        data = rest.get(1..).unwrap_or_default();
        Some(line)
    })
}

/// Whether `name` can stand between quotes as it is.
pub fn is_plain(name: &[u8]) -> bool {
    name.iter().all(|&byte| byte >= b' ' && byte != b'"' && byte != b'\\')
}

pub fn parse(line: &[u8]) -> Option<Event<'_>> {
    let mut rest = Rest(line.strip_prefix(b"[[")?.strip_suffix(b"]")?);
    let (seq, time_us) = (rest.number()?, rest.number()?);
    let (r#type, kind, path) = (rest.name()?, rest.name()?, rest.name()?);
    let (elapsed_us, digest) = (rest.number()?, rest.quoted(b"\"", DIGEST)?);
    let header = &line[1..line.len() - rest.0.len()];
    let link = rest.quoted(b"],\"", LINK)?;
    let (salt, payload) = match rest.0 {
        [] => (rest.0, None),
        _ => (rest.quoted(b",\"", SALT)?, Some(rest.0.strip_prefix(b",")?)),
    };
    Some(Event { seq, time_us, elapsed_us, r#type, kind, path, payload, header, digest, link, salt })
}

/// The unread part of a line.
struct Rest<'a>(&'a [u8]);

impl<'a> Rest<'a> {
    /// A number and its comma. Eighteen digits fit every database's integers.
    fn number(&mut self) -> Option<u64> {
        let (digits, rest) = self.0.split_at(self.0.iter().position(|byte| !byte.is_ascii_digit())?);
        self.0 = rest.strip_prefix(b",")?;
        let value = || digits.iter().fold(0, |value, digit| value * 10 + u64::from(digit - b'0'));
        (1..=18).contains(&digits.len()).then(value)
    }

    /// A string and its comma.
    fn name(&mut self) -> Option<&'a str> {
        let rest = self.0.strip_prefix(b"\"")?;
        let (name, rest) = rest.split_at(rest.iter().position(|&byte| !is_plain(&[byte]))?);
        self.0 = rest.strip_prefix(b"\",")?;
        str::from_utf8(name).ok()
    }

    /// `length` bytes between `opening` and a quote.
    fn quoted(&mut self, opening: &[u8], length: usize) -> Option<&'a [u8]> {
        let (text, rest) = self.0.strip_prefix(opening)?.split_at_checked(length)?;
        self.0 = rest.strip_prefix(b"\"")?;
        Some(text)
    }
}
