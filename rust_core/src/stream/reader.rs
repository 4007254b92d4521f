//! Reads one response, and judges it: a reply counts only if the server ended it on purpose.

use std::mem::take;
use std::time::Instant;

use super::deltas::Turn;
use super::http::{Framing, Head};
use super::reply::{Reply, Usage};
use super::sse::Events;
use super::think::{Splitter, Tags};
use super::{Failure, MAX_EVENT, MAX_RESPONSE};

/// The usual rule of thumb, for servers that report no usage.
const BYTES_PER_TOKEN: usize = 4;

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub request_size: usize,
    pub max_tokens: Option<u32>,
    pub tags: Tags,
    pub new_call_ids: bool,
}

/// What one read added.
pub struct Fresh<'a> {
    pub reasoning: &'a str,
    pub text: &'a str,
    pub calls_begin: bool,
}

enum Body {
    Unknown,
    Stream(Events),
    /// An error, or an answer in one piece.
    Document(Vec<u8>),
}

pub struct Reader {
    pub failure: Option<Failure>,
    /// Whether the outcome is known. The end of the HTTP framing may still be to come.
    pub settled: bool,
    pub received: usize,
    options: Options,
    framing: Framing,
    body: Body,
    turn: Turn,
    calls_announced: bool,
    began: Instant,
    first_token_us: Option<u64>,
}

impl Reader {
    pub fn new(options: Options) -> Self {
        Self {
            failure: None,
            settled: false,
            received: 0,
            options,
            framing: Framing::default(),
            body: Body::Unknown,
            turn: Turn::new(Splitter::new(options.tags)),
            calls_announced: false,
            began: Instant::now(),
            first_token_us: None,
        }
    }

    /// Says that another HTTP client has read the head, and that only the body will be fed.
    pub fn skip_framing(&mut self, status: u16, retry_after: Option<String>) {
        self.framing = Framing::unframed(Head { status, retry_after, keep_alive: false });
    }

    pub fn status(&self) -> u16 {
        self.framing.head.status
    }

    pub fn retry_after(&self) -> Option<&str> {
        self.framing.head.retry_after.as_deref()
    }

    pub fn ended(&self) -> bool {
        self.framing.ended()
    }

    /// Whether the connection can carry another request once this response has ended.
    pub fn keep_alive(&self) -> bool {
        self.framing.head.keep_alive && (self.ended() || (self.turn.done && !self.framing.ends_at_close()))
    }

    pub fn is_ollama(&self) -> bool {
        self.turn.from_ollama
    }

    pub fn document(&self) -> &[u8] {
        if let Body::Document(bytes) = &self.body { bytes } else { b"" }
    }

    pub fn feed(&mut self, input: &[u8]) {
        self.received += input.len();
        match self.read(input) {
            Err(failure) => {
                self.framing.head.keep_alive = false;
                self.settle(|_| Err(failure));
            }
            Ok(()) if self.turn.done || self.ended() => self.settle(Self::judge),
            Ok(()) => {}
        }
        if self.first_token_us.is_none() && self.turn.size > 0 {
            self.first_token_us = Some(self.began.elapsed().as_micros() as u64);
        }
    }

    /// No more bytes will come. `cleanly` is false if the connection broke.
    pub fn close(&mut self, cleanly: bool) {
        if (cleanly && self.framing.ends_at_close()) || self.status() >= 300 {
            self.settle(Self::judge);
        } else {
            self.settle(|_| Err(Failure::Cut("the connection closed".into())));
        }
    }

    pub fn fresh(&mut self) -> Fresh<'_> {
        let calls_begin = self.turn.has_calls() && !std::mem::replace(&mut self.calls_announced, true);
        let words = &mut self.turn.words;
        Fresh { reasoning: words.reasoning.fresh(), text: words.text.fresh(), calls_begin }
    }

    /// What the model produced, even if `failure` says that it is no answer.
    pub fn take_reply(&mut self) -> Option<Reply> {
        let estimate = |bytes: usize| bytes.div_ceil(BYTES_PER_TOKEN) as u32;
        let (input, output) = (estimate(self.options.request_size), estimate(self.turn.size));
        let usage = self.turn.usage.or((output > 0).then_some(Usage {
            input,
            output,
            cached: 0,
            estimated: true,
        }))?;
        let calls = self.turn.take_calls(self.options.new_call_ids);
        let words = take(&mut self.turn.words);
        let first_token_us = self.first_token_us.unwrap_or_else(|| self.began.elapsed().as_micros() as u64);
        Some(Reply::new(words.text.all, words.reasoning.all, calls, usage, first_token_us))
    }

    fn settle(&mut self, verdict: impl FnOnce(&mut Self) -> Result<(), Failure>) {
        if !std::mem::replace(&mut self.settled, true) {
            self.failure = verdict(self).err();
        }
    }

    fn read(&mut self, mut input: &[u8]) -> Result<(), Failure> {
        if self.received > MAX_RESPONSE {
            return Err(Failure::too_large("the response", MAX_RESPONSE));
        }
        while let Some(mut piece) =
            self.framing.next(&mut input).or_else(|failure| self.unless_done(failure))?
        {
            if let Body::Unknown = self.body {
                // The first byte is a surer guide than Content-Type, which proxies and mocks get wrong.
                piece = piece.trim_ascii_start();
                self.body = match (self.status(), piece.first()) {
                    (_, None) => continue,
                    (300.., _) | (_, Some(b'{' | b'<')) => Body::Document(Vec::new()),
                    _ => Body::Stream(Events::default()),
                };
            }
            match &mut self.body {
                Body::Stream(events) if !self.turn.done => {
                    let fed = events.feed(piece, &mut |data| self.turn.event(data));
                    fed.or_else(|failure| self.unless_done::<()>(failure).map(drop))?;
                }
                Body::Document(bytes) if bytes.len() + piece.len() <= MAX_EVENT => {
                    bytes.extend_from_slice(piece)
                }
                Body::Document(_) if self.framing.head.status >= 300 => return self.judge(),
                Body::Document(_) => return Err(Failure::too_large("the response", MAX_EVENT)),
                _ => {}
            }
        }
        Ok(())
    }

    /// Nothing that follows `[DONE]` can spoil the reply, only the connection.
    fn unless_done<T>(&mut self, failure: Failure) -> Result<Option<T>, Failure> {
        self.framing.head.keep_alive = false;
        if self.turn.done { Ok(None) } else { Err(failure) }
    }

    fn judge(&mut self) -> Result<(), Failure> {
        if self.status() >= 300 {
            return Err(Failure::Refused(String::from_utf8_lossy(self.document()).into_owned()));
        }
        let turn = &mut self.turn;
        let unfinished = || Failure::Cut("it has no finish reason".into());
        let evidence = match &mut self.body {
            Body::Document(bytes) => {
                turn.event(bytes)?;
                turn.done = true;
                Some(&*bytes)
            }
            Body::Stream(events) if !turn.done => {
                // The last event may lack its blank line. If it does not parse, it was cut short.
                let flushed = events.feed(b"\n\n", &mut |data| turn.event(data));
                flushed.map_err(
                    |failure| if let Failure::Refused(_) = failure { failure } else { unfinished() },
                )?;
                events.stray.as_ref()
            }
            _ => None,
        };
        if let Some(evidence) = evidence.filter(|_| !turn.recognised) {
            return Err(Failure::unexpected("not a chat completion", evidence));
        }
        let truncated = |why: &str| Err(Failure::Truncated(why.into()));
        let at_limit =
            turn.usage.zip(self.options.max_tokens).is_some_and(|(usage, limit)| usage.output >= limit);
        match &turn.finish_reason[..] {
            "" if !turn.done => return Err(unfinished()),
            reason @ ("abort" | "error") => {
                return Err(Failure::Cut(format!("its finish reason is {reason}")));
            }
            reason @ ("length" | "repetition" | "content_filter") => return truncated(reason),
            // Some servers say this although the limit swallowed a later call.
            "tool_calls" if at_limit => return truncated("length"),
            _ => turn.words.end(),
        }
        if turn.has_nameless_call() {
            Err(Failure::Malformed("a tool call has no name".into()))
        } else if turn.has_calls() {
            Ok(())
        } else if turn.words.thinking {
            truncated("think")
        } else if turn.words.text.all.is_empty() {
            Err(Failure::Empty)
        } else {
            Ok(())
        }
    }
}
