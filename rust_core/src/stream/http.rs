//! HTTP/1.1 response framing: the head, then a body delimited by a length, by chunks or by the close.

use std::mem::MaybeUninit;

use super::{Failure, MAX_HEAD, MAX_HEADERS};

#[derive(Default)]
pub struct Head {
    pub status: u16,
    pub retry_after: Option<String>,
    pub keep_alive: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Head,
    Sized(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
    Ended,
}

#[derive(Default)]
pub struct Framing {
    pub head: Head,
    state: State,
    /// An unfinished head, or an unfinished line of chunk framing.
    partial: Vec<u8>,
}

impl Framing {
    /// For a response whose framing another HTTP client has already removed.
    pub fn unframed(head: Head) -> Self {
        Self { head, state: State::UntilClose, partial: Vec::new() }
    }

    pub fn ended(&self) -> bool {
        self.state == State::Ended
    }

    pub fn ends_at_close(&self) -> bool {
        self.state == State::UntilClose
    }

    /// Consumes `input` up to and including the next piece of the body, and returns that piece.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, Failure> {
        while !input.is_empty() {
            match self.state {
                State::UntilClose => return Ok(Some(std::mem::take(input))),
                State::Sized(left) | State::Chunk(left) => {
                    let piece;
                    (piece, *input) = input.split_at(left.min(input.len() as u64) as usize);
                    self.state = match (self.state, left - piece.len() as u64) {
                        (State::Sized(_), 0) => State::Ended,
                        (State::Sized(_), left) => State::Sized(left),
                        (_, 0) => State::ChunkEnd,
                        (_, left) => State::Chunk(left),
                    };
                    return Ok(Some(piece));
                }
                State::Ended => {
                    // Bytes that nobody asked for would pass for the next response.
                    self.head.keep_alive = false;
                    break;
                }
                _ => self.take_line(input)?,
            }
        }
        Ok(None)
    }

    /// Takes a head, or a line of chunk framing. It is copied only if it spans reads.
    fn take_line(&mut self, input: &mut &[u8]) -> Result<(), Failure> {
        let first = self.partial.is_empty();
        if first
            && self.state == State::Head
            && let Some(size) = self.read_head(&input[..input.len().min(MAX_HEAD)])?
        {
            *input = &input[size..];
            return Ok(());
        }
        let end = input.iter().position(|&byte| byte == b'\n').map_or(input.len(), |at| at + 1);
        let piece;
        (piece, *input) = input.split_at(end);
        if self.partial.len() + piece.len() > MAX_HEAD {
            return Err(Failure::too_large("an HTTP header", MAX_HEAD));
        }
        if first && self.state != State::Head && piece.ends_with(b"\n") {
            return self.read_chunk_line(piece);
        }
        let mut held = std::mem::take(&mut self.partial);
        held.extend_from_slice(piece);
        match self.state {
            State::Head if held.ends_with(b"\n\r\n") || held.ends_with(b"\n\n") => {
                self.read_head(&held)?;
            }
            state if state != State::Head && held.ends_with(b"\n") => self.read_chunk_line(&held)?,
            _ => self.partial = held,
        }
        Ok(())
    }

    fn read_chunk_line(&mut self, line: &[u8]) -> Result<(), Failure> {
        let blank = line.trim_ascii().is_empty();
        self.state = match self.state {
            State::Trailers if blank => State::Ended,
            State::Trailers => State::Trailers,
            State::ChunkEnd if blank => State::ChunkSize,
            state => match (state, httparse::parse_chunk_size(line)) {
                (State::ChunkSize, Ok(httparse::Status::Complete((_, 0)))) => State::Trailers,
                (State::ChunkSize, Ok(httparse::Status::Complete((_, size)))) => State::Chunk(size),
                _ => return Err(Failure::unexpected("bad chunk framing", line)),
            },
        };
        Ok(())
    }

    /// The size of the head, if `bytes` holds all of it.
    fn read_head(&mut self, bytes: &[u8]) -> Result<Option<usize>, Failure> {
        let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut []);
        let parser = httparse::ParserConfig::default();
        let size = match parser.parse_response_with_uninit_headers(&mut response, bytes, &mut headers) {
            Ok(httparse::Status::Complete(size)) => size,
            Ok(httparse::Status::Partial) => return Ok(None),
            Err(error) => return Err(Failure::unexpected(&format!("not HTTP ({error})"), bytes)),
        };
        let status = response.code.unwrap_or_default();
        let mut head = Head { status, retry_after: None, keep_alive: response.version == Some(1) };
        let (mut chunked, mut length) = (false, None);
        for header in response.headers.iter() {
            let named = |name: &str| header.name.eq_ignore_ascii_case(name);
            let lists = |word: &[u8]| {
                header
                    .value
                    .split(|&byte| byte == b',')
                    .any(|item| item.trim_ascii().eq_ignore_ascii_case(word))
            };
            if named("transfer-encoding") {
                chunked |= lists(b"chunked");
            } else if named("connection") {
                head.keep_alive &= !lists(b"close");
            } else if named("retry-after") {
                head.retry_after = Some(String::from_utf8_lossy(header.value).into_owned());
            } else if named("content-length") {
                let stated = str::from_utf8(header.value).ok().and_then(|text| text.trim().parse().ok());
                if stated.is_none() || length.is_some_and(|earlier| Some(earlier) != stated) {
                    return Err(Failure::unexpected("bad Content-Length", header.value));
                }
                length = stated;
            }
        }
        self.state = match (status, chunked, length) {
            (100..200, ..) => return Ok(Some(size)), // an interim response: the real one follows
            (204 | 304, ..) | (_, false, Some(0)) => State::Ended,
            (_, true, _) => State::ChunkSize,
            (_, false, Some(length)) => State::Sized(length),
            (_, false, None) => State::UntilClose,
        };
        self.head = head;
        Ok(Some(size))
    }
}
