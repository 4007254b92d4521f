//! Between a store's rows and the lines of an archive. A run is its row, then its events with the seals
//! between them, then its business keys. Verification reads a store in this form too.

use serde::{Deserialize, Serialize};

use super::chain::Entry;
use super::check::{Check, Row};
use super::seal::Signer;
use super::{Error, Result, event};
use crate::lifecycle::Status;

/// The events that one flush stored, and their seal.
pub type Segment = (Vec<u8>, Option<String>);

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct BusinessKey {
    pub business_key: String,
    pub step: String,
}

impl BusinessKey {
    pub fn parse(line: &[u8]) -> Option<BusinessKey> {
        line.starts_with(b"{\"business_key\"").then(|| serde_json::from_slice(line).ok())?
    }
}

pub fn push_object(out: &mut Vec<u8>, object: &impl Serialize) {
    serde_json::to_writer(&mut *out, object).expect("plain data always encodes");
    out.push(b'\n');
}

/// Refuses a segment that hides events in its seal or the reverse: it would verify, yet read differently.
pub fn push_segment(out: &mut Vec<u8>, run: &str, data: &[u8], seal: Option<&str>) -> Result<()> {
    let only_events = data.ends_with(b"\n") && event::lines(data).all(|line| !line.starts_with(b"{"));
    if !only_events || seal.is_some_and(|seal| !seal.starts_with("{\"seal\"") || seal.contains('\n')) {
        return Err(Error::Broken(format!("a segment of run {run} is malformed")));
    }
    out.extend_from_slice(data);
    out.extend(seal.iter().flat_map(|seal| seal.bytes().chain(*b"\n")));
    Ok(())
}

pub fn parse_row(line: &[u8]) -> Result<Row> {
    serde_json::from_slice(line).map_err(|error| Error::Broken(format!("a run's row is malformed: {error}")))
}

/// A verified run of an archive, as the rows that a store keeps.
pub fn split(text: &[u8]) -> Result<(Row, Vec<Segment>, Vec<BusinessKey>)> {
    let mut lines = event::lines(text);
    let row = parse_row(lines.next().unwrap_or_default())?;
    let (mut segments, mut keys, mut data) = (Vec::new(), Vec::new(), Vec::new());
    for line in lines {
        if let Some(key) = BusinessKey::parse(line) {
            keys.push(key);
        } else if line.starts_with(b"{") {
            segments.push((std::mem::take(&mut data), Some(String::from_utf8_lossy(line).into())));
        } else {
            segments.extend((data.len() >= super::PAGE).then(|| (std::mem::take(&mut data), None)));
            data.extend_from_slice(line);
            data.push(b'\n');
        }
    }
    segments.extend((!data.is_empty()).then_some((data, None)));
    Ok((row, segments, keys))
}

/// Events without their salts and payloads.
pub fn strip(data: &[u8]) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    for event in event::read(data) {
        let event = event?;
        out.extend([b"[", event.header, b",\"", event.link, b"\"]\n"].concat());
    }
    Ok(out)
}

/// The row of a run once it is erased, and the segment that says so. The store strips those before it.
///
/// A broken run is refused, since erasing it would hide how it was changed.
pub fn erasure(row: Row, lines: &[u8], reason: &str, signer: Option<&Signer>) -> Result<(Row, Segment)> {
    let Check { row, mut chain, mut status, .. } = Check::before_append(row, lines, signer.is_some())?;
    let (first, mut data) = (chain.events, Vec::new());
    if !matches!(status, Status::Completed | Status::Failed | Status::Terminated) {
        // It can never go on, so it must not be listed as waiting or in need of recovery.
        status = Status::Terminated;
        chain.write(&Entry::note(status.name(), b"{}"), &mut data)?;
        data = strip(&data)?;
    }
    chain.write(&Entry::note("erased", format!("{{\"reason\":\"{reason}\"}}").as_bytes()), &mut data)?;
    let seal = signer.map(|signer| signer.seal(&row.id, first, chain.events, &chain.head())).transpose()?;
    let row = Row {
        alias: None,
        session: None,
        position: None,
        status: status.name().into(),
        updated_us: chain.time_us as i64,
        events: chain.events as i64,
        head: chain.head(),
        erased: true,
        pending: false,
        ..row
    };
    Ok((row, (data, seal)))
}
