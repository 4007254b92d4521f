//! Folds a run's events into where each step stands. Resume, history and decisions all read this.

mod heard;
pub mod turn;

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::journal::event::{self, Event};
use crate::journal::{Error, Result};
use crate::lifecycle::Status;

/// The kinds of failure that are an answer, and not an accident that another try could mend.
const ANSWERS: [&str; 5] = ["tool", "rejected", "duplicate", "repeated", "blocked"];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    Asked,
    Approved,
    Rejected,
    #[default]
    Started,
    Finished,
    Failed,
    /// A write that began and has no outcome.
    Unknown,
    Happened,
    NotHappened,
    /// A stage on a branch that was not taken.
    Skipped,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            State::Asked => "asked",
            State::Approved => "approved",
            State::Rejected => "rejected",
            State::Started => "started",
            State::Finished => "finished",
            State::Failed => "failed",
            State::Unknown => "unknown",
            State::Happened => "happened",
            State::NotHappened => "not_happened",
            State::Skipped => "skipped",
        }
    }
}

#[derive(Default)]
pub struct Step<'a> {
    pub kind: &'a str,
    pub path: &'a str,
    pub state: State,
    /// A write of its own. A composite's effects are in its children.
    pub writes: bool,
    /// The same, for one that is idempotent.
    keyed: bool,
    /// The stretch of execution that last touched it.
    stretch: u32,
    pub input: Option<&'a [u8]>,
    /// The outcome or, for a write that was settled as having happened, the result given.
    pub output: Option<&'a [u8]>,
    /// The failure that the run saw. A write can have a later, real outcome as well.
    pub failure: Option<&'a [u8]>,
    /// Whether nothing has dealt with the failure, so that the step is to be tried again.
    pub retry: bool,
    pub fallback: Option<&'a [u8]>,
    pub decision: Option<&'a [u8]>,
    pub attempts: u32,
    /// The event that began the wait for a decision.
    pub opened: u64,
    /// Set from the request for approval until the step starts.
    pub expires_us: Option<u64>,
    pub started_us: u64,
    pub elapsed_us: u64,
}

#[derive(Default)]
pub struct Record<'a> {
    pub events: u64,
    pub status: &'a str,
    pub name: &'a str,
    pub opening: Option<&'a [u8]>,
    /// Each resume begins another stretch of execution.
    stretch: u32,
    /// The payload of each status that ended a stretch.
    pub endings: Vec<(u32, &'a [u8])>,
    /// The last report made in each stretch.
    heard: BTreeMap<u32, &'a [u8]>,
    live: bool,
    pub summary: Option<&'a [u8]>,
    pub started_us: u64,
    /// When the status last changed.
    pub moved_us: u64,
    pub steps: Vec<Step<'a>>,
    index: HashMap<&'a str, usize>,
    /// Accidents that no further work has followed, so that nothing depends on them.
    unanswered: Vec<usize>,
}

/// The fields of any payload that the fold reads.
#[derive(Deserialize)]
struct Fields<'a> {
    kind: Option<&'a str>,
    effect: Option<&'a str>,
    #[serde(borrow)]
    input: Option<&'a RawValue>,
    expires_us: Option<u64>,
    decision: Option<&'a str>,
    #[serde(borrow)]
    result: Option<&'a RawValue>,
    error: Option<Failure>,
    #[serde(default)]
    guarded: bool,
}

#[derive(Default, Deserialize)]
struct Failure {
    kind: String,
    message: String,
    #[serde(default)]
    step: String,
}

fn parse<'a, T: Deserialize<'a>>(payload: &'a [u8]) -> Result<T> {
    // Checking the whole for UTF-8 once is quicker than checking each string.
    str::from_utf8(payload).map_or_else(|_| serde_json::from_slice(payload), serde_json::from_str).map_err(
        |error| {
            Error::Broken(format!(
                "an event cannot be read ({error}); check the store with `pyharness verify`"
            ))
        },
    )
}

fn error_in(payload: &[u8]) -> Result<Failure> {
    Ok(parse::<Fields>(payload)?.error.unwrap_or_default())
}

/// The declared name of the step at this path.
pub fn name_in(path: &str) -> &str {
    let own = path.rsplit('/').next().unwrap_or_default();
    own.split('#').next().unwrap_or_default()
}

fn bytes(value: Option<&RawValue>) -> &[u8] {
    value.map_or("null", RawValue::get).as_bytes()
}

impl<'a> Record<'a> {
    /// `live` says whether a write with no outcome may still be running.
    pub fn read(data: &'a [u8], live: bool) -> Result<Self> {
        let mut record = Record { live, ..Record::default() };
        for event in event::read(data) {
            let event = event?;
            record.events += 1;
            match (event.kind, event.payload) {
                ("run", _) => record.note(&event)?,
                (_, Some(payload)) => record.advance(&event, payload)?,
                (_, None) => {}
            }
        }
        if !live {
            record.give_up_on_writes();
        }
        Ok(record)
    }

    pub fn step(&self, path: &str) -> Option<&Step<'a>> {
        self.index.get(path).map(|&index| &self.steps[index])
    }

    /// The steps that wait for a decision, a resume or an outcome.
    pub fn open_steps(&self) -> impl Iterator<Item = &Step<'a>> {
        self.steps.iter().filter(|step| match step.state {
            State::Asked | State::Approved => !self.is_over(),
            State::Started => step.writes || (step.keyed && self.live && step.stretch == self.stretch),
            state => state == State::Unknown,
        })
    }

    fn is_over(&self) -> bool {
        matches!(self.status, "completed" | "terminated")
    }

    fn note(&mut self, event: &Event<'a>) -> Result<()> {
        let Some(status) = Status::named(event.r#type) else {
            match event.r#type {
                "heard" => self.heard.extend(event.payload.map(|report| (self.stretch, report))),
                "summary" => self.summary = event.payload,
                _ => {}
            }
            return Ok(());
        };
        self.stretch += u32::from(status == Status::Running && self.status != "initializing");
        (self.status, self.moved_us) = (event.r#type, event.time_us);
        match (status, event.payload) {
            (Status::Initializing, payload) => {
                (self.name, self.opening, self.started_us) = (event.path, payload, event.time_us);
            }
            (Status::Running | Status::Retrying, _) => {
                if status == Status::Retrying {
                    self.retry_unanswered("");
                }
                self.give_up_on_writes();
                self.steps.iter_mut().for_each(|step| step.attempts = 0);
            }
            (_, Some(payload)) => {
                self.endings.push((self.stretch, payload));
                if status == Status::Failed {
                    self.reopen(payload, "")?;
                }
            }
            (_, None) => {}
        }
        Ok(())
    }

    fn advance(&mut self, event: &Event<'a>, payload: &'a [u8]) -> Result<()> {
        let index = *self.index.entry(event.path).or_insert(self.steps.len());
        if index == self.steps.len() {
            let started_us = event.time_us.saturating_sub(event.elapsed_us);
            self.steps.push(Step { kind: event.kind, path: event.path, started_us, ..Step::default() });
        }
        match event.r#type {
            "failed" => {
                let (kind, step) = (error_in(payload)?.kind, &self.steps[index]);
                if !ANSWERS.contains(&kind.as_str()) && !step.is_in_doubt() {
                    self.unanswered.push(index);
                }
            }
            "restarted" => {
                self.steps[index].retry = true;
                self.reopen(payload, event.path)?;
            }
            // Turning to the next endpoint is no answer to the failure of the one before.
            "started" if event.kind == "model" && self.only_models_failed() => {}
            _ => self.unanswered.clear(),
        }
        self.steps[index].stretch = self.stretch;
        self.steps[index].apply(event, payload)
    }

    fn only_models_failed(&self) -> bool {
        self.unanswered.iter().all(|&index| self.steps[index].kind == "model")
    }

    /// Marks for another try the step where this error began, its ancestors, and what failed with them
    /// under `scope`. A mismatch is no failure of the step that it names.
    fn reopen(&mut self, payload: &[u8], scope: &str) -> Result<()> {
        let Failure { kind, step: origin, .. } = error_in(payload)?;
        let ends = origin.match_indices('/').map(|(end, _)| end).chain([origin.len()]);
        for index in ends.filter_map(|end| self.index.get(&origin[..end])) {
            self.steps[*index].retry |= kind != "mismatch";
        }
        self.retry_unanswered(scope);
        Ok(())
    }

    fn retry_unanswered(&mut self, scope: &str) {
        for index in self.unanswered.drain(..) {
            let step = &mut self.steps[index];
            step.retry |= scope.is_empty() || step.is_inside(scope);
        }
    }

    fn give_up_on_writes(&mut self) {
        for step in self.steps.iter_mut().filter(|step| step.writes && step.state == State::Started) {
            step.state = State::Unknown;
        }
    }
}

impl<'a> Step<'a> {
    pub fn name(&self) -> &'a str {
        name_in(self.path)
    }

    fn is_inside(&self, ancestor: &str) -> bool {
        self.path.strip_prefix(ancestor).is_some_and(|rest| rest.starts_with('/'))
    }

    /// A write that was given up on. Any outcome that it has now is a late one.
    fn is_in_doubt(&self) -> bool {
        matches!(self.state, State::Unknown | State::Happened | State::NotHappened)
    }

    fn apply(&mut self, event: &Event<'a>, payload: &'a [u8]) -> Result<()> {
        self.elapsed_us += event.elapsed_us;
        match event.r#type {
            "asked" | "started" => {
                let fields: Fields = parse(payload)?;
                self.writes = fields.effect == Some("write");
                self.state = match event.r#type {
                    "started" => State::Started,
                    // It was settled with a result that could not be used, and must be settled again.
                    _ if self.writes => State::Unknown,
                    _ => State::Asked,
                };
                self.decision = self.decision.filter(|_| self.state == State::Started);
                self.keyed = fields.effect == Some("idempotent");
                self.input = fields.input.map(|input| input.get().as_bytes());
                (self.opened, self.expires_us) = (event.seq, fields.expires_us);
                (self.output, self.failure, self.retry) = (None, None, false);
            }
            "entered" => (self.writes, self.keyed) = (false, false),
            "finished" => {
                self.failure = self.failure.filter(|_| !self.retry);
                (self.state, self.output) = (State::Finished, Some(payload));
            }
            // An attempt that was given up on cannot undo the one that took its place.
            "failed" if self.writes && self.state == State::Finished => {}
            "failed" => {
                let fields: Fields = parse(payload)?;
                let unseen = self.is_in_doubt() && (self.retry || self.failure.is_none());
                let kind = fields.error.map(|error| error.kind).unwrap_or_default();
                self.state = if kind == "unknown" && self.writes { State::Unknown } else { State::Failed };
                self.input = fields.input.map(|input| input.get().as_bytes()).or(self.input);
                (self.failure, self.retry) = (Some(payload), unseen || kind == "cancelled");
                self.attempts += u32::from(!self.retry);
            }
            "skipped" => self.state = State::Skipped,
            "fell_back" => self.fallback = Some(payload),
            "decided" => {
                let fields: Fields = parse(payload)?;
                self.decision = Some(payload);
                self.state = match fields.decision {
                    Some("approve") => State::Approved,
                    Some("happened") => State::Happened,
                    Some("not_happened") => State::NotHappened,
                    _ => State::Rejected,
                };
                self.output = (self.state == State::Happened).then(|| bytes(fields.result));
            }
            _ => {}
        }
        Ok(())
    }
}
