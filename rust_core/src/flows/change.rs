//! A node's outcome: `{"set":{field:value},"add":{field:items},"to":node}`, less the parts that are empty.
//!
//! A field is known by a hash of its JSON that can be carried on, so appending costs only what is appended.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, DefaultHasher, Hasher, RandomState};

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::journal::{Error, Result};

/// What is remembered of a field's JSON. The hash has a secret key, so no text can be made to pass for another.
#[derive(Clone)]
pub struct Trace {
    /// Of all but the last byte, which closes a list or an object.
    open: DefaultHasher,
    length: usize,
    pub hash: u64,
}

#[derive(Debug, PartialEq)]
pub enum Change<'a> {
    Same,
    Set,
    /// The new items, and the bracket that closes them.
    Add(&'a [u8]),
}

impl Trace {
    pub fn new(key: &RandomState, json: &[u8]) -> Trace {
        Trace::closed(key.build_hasher(), json, json.len())
    }

    /// The trace once these items, which end in their closing bracket, have been appended.
    pub fn extended(&self, items: &[u8]) -> Trace {
        let (mut open, comma) = (self.open.clone(), self.comma());
        open.write(comma);
        Trace::closed(open, items, self.length - 1 + comma.len() + items.len())
    }

    /// How `json` differs from what was traced. Only a list or an object that `grows` is added to.
    pub fn compare<'a>(&self, key: &RandomState, json: &'a [u8], grows: bool) -> (Trace, Change<'a>) {
        if grows
            && let Some((start, rest)) = json.split_at_checked(self.length - 1)
            && let Some(items) = rest.strip_prefix(self.comma()).filter(|items| items.len() > 1)
        {
            let mut open = key.build_hasher();
            open.write(start);
            if open.finish() == self.open.finish() {
                return (self.extended(items), Change::Add(items));
            }
        }
        let trace = Trace::new(key, json);
        let change = if trace.hash == self.hash { Change::Same } else { Change::Set };
        (trace, change)
    }

    fn comma(&self) -> &'static [u8] {
        if self.length > 2 { b"," } else { b"" }
    }

    fn closed(mut open: DefaultHasher, rest: &[u8], length: usize) -> Trace {
        let (last, body) = rest.split_last().expect("JSON is never empty");
        open.write(body);
        Trace { hash: open.finish() ^ u64::from(*last), open, length }
    }
}

/// Writes an outcome. Fields and nodes have names that need no escapes.
pub struct Writer {
    set: Vec<u8>,
    add: Vec<u8>,
}

impl Default for Writer {
    fn default() -> Writer {
        Writer { set: Vec::with_capacity(512), add: Vec::new() }
    }
}

impl Writer {
    pub fn set(&mut self, field: &str, json: &[u8]) {
        let opening: &[u8] = if self.set.is_empty() { b"{\"set\":{\"" } else { b",\"" };
        push(&mut self.set, [opening, field.as_bytes(), b"\":", json]);
    }

    pub fn add(&mut self, field: &str, items: &[u8]) {
        let opening: &[u8] = if self.add.is_empty() { b"\"add\":{\"" } else { b",\"" };
        let bracket: &[u8] = if items.ends_with(b"]") { b"\":[" } else { b"\":{" };
        push(&mut self.add, [opening, field.as_bytes(), bracket, items]);
    }

    pub fn finish(self, to: Option<&str>) -> Vec<u8> {
        let mut out = self.set;
        let opening: &[u8] = if out.is_empty() { b"{" } else { b"}," };
        out.extend_from_slice(opening);
        if !self.add.is_empty() {
            push(&mut out, [&self.add, b"},"]);
        }
        match to {
            Some(to) => push(&mut out, [b"\"to\":\"", to.as_bytes(), b"\""]),
            None => _ = out.pop_if(|last| *last == b','),
        }
        out.push(b'}');
        out
    }
}

fn push<const N: usize>(out: &mut Vec<u8>, parts: [&[u8]; N]) {
    out.reserve(parts.iter().map(|part| part.len()).sum());
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Outcome<'a> {
    #[serde(borrow)]
    pub set: BTreeMap<&'a str, &'a RawValue>,
    #[serde(borrow)]
    pub add: BTreeMap<&'a str, &'a RawValue>,
    /// Absent if the router failed.
    #[serde(borrow)]
    pub to: Option<Cow<'a, str>>,
}

impl<'a> Outcome<'a> {
    pub fn read(payload: &'a [u8]) -> Result<Self> {
        serde_json::from_slice(payload)
            .map_err(|error| Error::Unstorable(format!("it is no change: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_items_at_the_end_are_an_addition() {
        let key = RandomState::new();
        for (old, new, change) in [
            ("[1]", "[1]", Change::Same),
            ("[]", "[]", Change::Same),
            ("[]", "[1]", Change::Add(b"1]")),
            ("[1]", "[1,2]", Change::Add(b"2]")),
            ("[1]", "[12]", Change::Set),
            ("[1]", "[2,1]", Change::Set),
            ("[[1]]", "[[1,2]]", Change::Set),
            ("[1,2]", "[1]", Change::Set),
        ] {
            let (trace, found) = Trace::new(&key, old.as_bytes()).compare(&key, new.as_bytes(), true);
            assert_eq!((found, trace.hash), (change, Trace::new(&key, new.as_bytes()).hash), "{old} {new}");
        }
    }
}
