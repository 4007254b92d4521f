//! Checks the lines of one run, in order and in constant memory. Resume, erasure and verification all
//! go through here, so they agree on what a sound run is.

use serde::{Deserialize, Serialize};

use super::chain::Chain;
use super::event::{self, Event};
use super::pending::Pending;
use super::seal::{self, Seal, Trust};
use super::{Error, Result};
use crate::lifecycle::Status;

/// A run's row in a store's index. All of it can be worked out from the run's events.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Row {
    #[serde(rename = "run")]
    pub id: String,
    pub alias: Option<String>,
    pub name: String,
    pub status: String,
    pub session: Option<String>,
    pub position: Option<i64>,
    pub created_us: i64,
    pub updated_us: i64,
    pub events: i64,
    pub head: String,
    pub erased: bool,
    pub pending: bool,
}

/// What is wrong with a run, and the first event that it touches.
#[derive(Debug, PartialEq)]
pub struct Fault {
    pub event: Option<u64>,
    pub reason: String,
}

pub type Checked<T = ()> = std::result::Result<T, Fault>;

pub fn fault<T>(event: impl Into<Option<u64>>, reason: impl Into<String>) -> Checked<T> {
    Err(Fault { event: event.into(), reason: reason.into() })
}

pub struct Check {
    pub row: Row,
    pub chain: Chain,
    pub status: Status,
    pub pending: Pending,
    /// Where the last seal ends.
    pub sealed: u64,

    first_bare: Option<u64>,
    first_whole: Option<u64>,
    erased: bool,
}

impl Check {
    pub fn new(row: Row) -> Check {
        let (chain, status, pending) = (Chain::new(&row.id), Status::Idle, Pending::default());
        Check { row, chain, status, pending, sealed: 0, first_bare: None, first_whole: None, erased: false }
    }

    /// Checks a stored run that is about to be added to. `signing` says whether that will be sealed.
    pub fn before_append(row: Row, lines: &[u8], signing: bool) -> Result<Check> {
        let mut check = Check::new(row);
        let outcome = event::lines(lines).try_for_each(|line| check.line(line, &Trust::default()).map(drop));
        let id = &check.row.id;
        if let Err(Fault { event, reason }) = outcome.and_then(|()| check.finish(&Trust::default())) {
            let place = event.map(|seq| format!(", event {seq}")).unwrap_or_default();
            return Err(Error::Broken(format!("run {id}{place}: {reason}; see `pyharness verify`")));
        }
        if check.erased {
            return Err(Error::Usage(format!("run {id} was erased, and nothing can be added to it")));
        }
        if check.sealed > 0 && !signing {
            return Err(Error::Usage(format!(
                "run {id} is signed, so give a key to sign what is added to it"
            )));
        }
        Ok(check)
    }

    /// Takes the run's next line, and returns it if it is an event.
    pub fn line<'a>(&mut self, line: &'a [u8], trust: &Trust) -> Checked<Option<Event<'a>>> {
        if let Some(event) = event::parse(line) {
            return self.event(&event).map(|()| Some(event));
        }
        match serde_json::from_slice(line) {
            Ok(seal) if line.starts_with(b"{") => self.seal(&seal, trust).map(|()| None),
            _ => fault(self.chain.events, "the line in its place is neither an event nor a seal"),
        }
    }

    fn event(&mut self, event: &Event) -> Checked {
        let seq = self.chain.events;
        self.chain.follow(event).or_else(|reason| fault(seq, reason))?;
        if self.erased {
            return fault(seq, "it follows the run's erasure");
        }
        if let Some(status) = Status::set_by(event.r#type, event.kind) {
            self.status.check_move(status).or_else(|error| fault(seq, error.to_string()))?;
            self.status = status;
        }
        if let Some(payload) = event.payload {
            self.pending.follow(event.r#type, event.path, payload);
        }
        self.erased = (event.kind, event.r#type) == ("run", "erased");
        match event.payload {
            None if self.erased => return fault(seq, "its payload is missing"),
            None => self.first_bare = self.first_bare.or(Some(seq)),
            Some(_) if !self.erased => self.first_whole = self.first_whole.or(Some(seq)),
            Some(_) => {}
        }
        Ok(())
    }

    fn seal(&mut self, Seal { seal: (from, to), key, signature }: &Seal, trust: &Trust) -> Checked {
        if *to != self.chain.events || !(self.sealed..*to).contains(from) {
            let first = if *to > self.chain.events { self.chain.events } else { self.sealed };
            return fault(first, format!("a seal of events {from} up to {to} is out of place"));
        }
        let message = seal::message(&self.row.id, *from, *to, &self.chain.head());
        trust
            .check(key, signature, message.as_bytes())
            .or_else(|why| fault(*from, format!("its seal {why}")))?;
        if *from > self.sealed {
            self.check_unsealed(trust)?;
        }
        self.sealed = *to;
        Ok(())
    }

    /// The events after the last seal have none. That is sound only for a run that predates its store's
    /// key, and only to someone who asks for no signatures.
    fn check_unsealed(&self, trust: &Trust) -> Checked {
        if self.sealed == 0 && trust.0.is_empty() { Ok(()) } else { fault(self.sealed, "no seal covers it") }
    }

    /// Checks what only the end shows.
    pub fn finish(&self, trust: &Trust) -> Checked {
        let (events, indexed) = (self.chain.events, self.row.events as u64);
        match (self.erased, self.first_bare, self.first_whole) {
            (false, Some(seq), _) => return fault(seq, "its payload is missing, and no erasure is recorded"),
            (true, _, Some(seq)) => return fault(seq, "it has a payload although the run was erased"),
            _ => {}
        }
        if self.sealed < events {
            self.check_unsealed(trust)?;
        }
        if events != indexed || events == 0 {
            return fault(
                events.min(indexed),
                format!("the index counts {indexed} events, and there are {events}"),
            );
        }
        agree("head", self.row.head.as_str(), &self.chain.head())?;
        agree("status", self.row.status.as_str(), self.status.name())?;
        agree("updated_us", self.row.updated_us as u64, self.chain.time_us)?;
        agree("pending", self.row.pending, self.pending.any())?;
        agree("erased", self.row.erased, self.erased)
    }
}

pub fn agree<T: PartialEq>(column: &str, indexed: T, recorded: T) -> Checked {
    if indexed == recorded {
        Ok(())
    } else {
        fault(None, format!("the index disagrees with the events on {column}"))
    }
}
