//! Server-sent events. Lines end in LF, CRLF or CR, and are split as bytes, before any decoding.

use super::{Failure, MAX_EVENT};

#[derive(Default)]
pub struct Events {
    /// The first line that is no field of an event: the evidence if this is not an event stream.
    pub stray: Option<Vec<u8>>,
    partial: Vec<u8>,
    data: Vec<u8>,
    is_error: bool,
    after_cr: bool,
}

impl Events {
    /// Gives `sink` the data of each event that `input` completes.
    pub fn feed(
        &mut self,
        mut input: &[u8],
        sink: &mut impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        while let Some(&first) = input.first() {
            if std::mem::take(&mut self.after_cr) && first == b'\n' {
                input = &input[1..];
                continue;
            }
            let end = if first == b'\n' { Some(0) } else { memchr::memchr2(b'\n', b'\r', input) };
            if self.data.len() + self.partial.len() + end.unwrap_or(input.len()) > MAX_EVENT {
                return Err(Failure::too_large("an event", MAX_EVENT));
            }
            let Some(end) = end else {
                self.partial.extend_from_slice(input);
                break;
            };
            if self.partial.is_empty() {
                self.line(&input[..end], sink)?;
            } else {
                let mut line = std::mem::take(&mut self.partial);
                line.extend_from_slice(&input[..end]);
                self.line(&line, sink)?;
            }
            self.after_cr = input[end] == b'\r';
            input = &input[end + 1..];
        }
        Ok(())
    }

    fn line(
        &mut self,
        line: &[u8],
        sink: &mut impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        if let Some(value) = line.strip_prefix(b"data:") {
            self.data.extend_from_slice(value);
            self.data.push(b'\n');
        } else if line.is_empty() {
            let data = self.data.trim_ascii();
            if self.is_error {
                return Err(Failure::Refused(String::from_utf8_lossy(data).into_owned()));
            } else if !data.is_empty() {
                sink(data)?;
            }
            self.data.clear();
        } else if let Some(value) = line.strip_prefix(b"error:") {
            // Not a field of the standard, but it is how older llama.cpp reports an error.
            self.is_error = true;
            self.data.extend_from_slice(value);
        } else if let Some(name) = line.strip_prefix(b"event:") {
            self.is_error |= name.trim_ascii() == b"error";
        } else if ![&b":"[..], b"id:", b"retry:"].iter().any(|field| line.starts_with(field)) {
            self.stray.get_or_insert_with(|| line.to_vec());
        }
        Ok(())
    }
}
