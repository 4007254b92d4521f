//! Hashes of JSON that ignore spacing and the order of keys, taken in one pass with no tree built.
//!
//! They are unseeded, so a replay sees what the run saw. A collision can cost a warning, no more.

use std::borrow::Cow;

const MAX_DEPTH: usize = 128;

pub fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    let product = u128::from(product as u64 ^ (product >> 64) as u64 ^ b) * 0xd6e8_feb8_6659_fd93;
    product as u64 ^ (product >> 64) as u64
}

pub fn of_text(text: &[u8]) -> u64 {
    let (words, tail) = text.as_chunks::<8>();
    let hash = words.iter().fold(text.len() as u64, |hash, word| mix(hash, u64::from_le_bytes(*word)));
    mix(hash, tail.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)))
}

/// Anything that is not JSON, or is nested too deeply, is hashed as text.
pub fn of_json(json: &[u8]) -> u64 {
    Scanner { rest: json, blank_ids: false, prose: false }.whole(json)
}

/// The same for any two values that differ only in ids.
pub fn without_ids(json: &[u8]) -> u64 {
    Scanner { rest: json, blank_ids: true, prose: false }.whole(json)
}

/// Whether some value is a text of several words.
pub fn holds_prose(json: &[u8]) -> bool {
    let mut scanner = Scanner { rest: json, blank_ids: true, prose: false };
    scanner.whole(json);
    scanner.prose
}

/// A code with a digit in it, or an e-mail address. A phrase, a plain word or a file's name is not one.
fn is_id(text: &[u8]) -> bool {
    let marks: &[u8] = if text.contains(&b'@') { b"-_@.+" } else { b"-_#:+" };
    text.iter().all(|byte| byte.is_ascii_alphanumeric() || marks.contains(byte))
        && text.iter().any(|byte| byte.is_ascii_digit() || *byte == b'@')
}

fn names_an_id(key: &[u8]) -> bool {
    let key = key.strip_suffix(b"s").unwrap_or(key);
    key == b"id" || [&b"_id"[..], b"Id", b"ID"].iter().any(|end| key.ends_with(end))
}

struct Scanner<'a> {
    rest: &'a [u8],
    blank_ids: bool,
    prose: bool,
}

impl<'a> Scanner<'a> {
    fn whole(&mut self, json: &[u8]) -> u64 {
        self.value(0).filter(|_| self.rest.trim_ascii().is_empty()).unwrap_or_else(|| self.text(json))
    }

    fn text(&mut self, text: &[u8]) -> u64 {
        self.prose |= self.blank_ids && text.contains(&b' ');
        if self.blank_ids && is_id(text) { 0 } else { of_text(text) }
    }

    fn take(&mut self, mark: u8) -> bool {
        self.rest = self.rest.trim_ascii_start();
        self.rest.strip_prefix(&[mark]).map(|rest| self.rest = rest).is_some()
    }

    fn value(&mut self, depth: usize) -> Option<u64> {
        self.rest = self.rest.trim_ascii_start();
        let close = match self.rest.first().filter(|_| depth < MAX_DEPTH)? {
            b'{' => b'}',
            b'[' => b']',
            b'"' => return self.string().map(|text| self.text(&text)),
            _ => return self.scalar(),
        };
        self.rest = &self.rest[1..];
        let mut hash = u64::from(close);
        while !self.take(close) {
            hash = if close == b']' {
                mix(hash, self.value(depth + 1)?)
            } else {
                let key = self.string().filter(|_| self.take(b':'))?;
                let value = self.value(depth + 1)?;
                hash.wrapping_add(mix(
                    of_text(&key),
                    if self.blank_ids && names_an_id(&key) { 0 } else { value },
                ))
            };
            if !self.take(b',') && self.rest.first() != Some(&close) {
                return None;
            }
        }
        Some(hash)
    }

    fn string(&mut self) -> Option<Cow<'a, [u8]>> {
        let start = self.rest.trim_ascii_start();
        let (mut end, mut escaped) = (1, false);
        start.first().filter(|&&byte| byte == b'"')?;
        loop {
            end += memchr::memchr2(b'"', b'\\', start.get(end..)?)?;
            if start[end] == b'"' {
                break;
            }
            (end, escaped) = (end + 2, true);
        }
        let quoted;
        (quoted, self.rest) = start.split_at(end + 1);
        let decoded = escaped.then(|| serde_json::from_slice::<String>(quoted).ok()).flatten();
        Some(decoded.map_or(quoted[1..end].into(), |text| text.into_bytes().into()))
    }

    /// Numbers are hashed by their digits: as floats, two long ids could be the same.
    fn scalar(&mut self) -> Option<u64> {
        let length = self.rest.iter().take_while(|b| b.is_ascii_alphanumeric() || b"+-.".contains(b)).count();
        let (word, rest) = self.rest.split_at(length);
        self.rest = rest;
        matches!(word, [b'0'..=b'9' | b'-', ..] | b"true" | b"false" | b"null" | b"NaN" | b"Infinity")
            .then(|| if self.blank_ids { 0 } else { !of_text(word.strip_suffix(b".0").unwrap_or(word)) })
    }
}
