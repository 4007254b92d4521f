//! Projects a run into the messages that later requests show of it.
//!
//! Wherever the run was cut, each tool call gets exactly one result, and no text appears that a guard
//! held back or that the caller is known not to have heard.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Fields, Record, State, Step, heard, parse};
use crate::journal::Result;
use crate::journal::chain::now_us;
use crate::stream::messages::{text_message, tool_message};

#[derive(Default)]
pub struct Turn {
    pub messages: Vec<Vec<u8>>,
    /// The agent that spoke last.
    pub agent: Option<String>,
    /// Whether the caller missed some of the reply.
    pub cut_off: bool,
}

/// One assistant message, with the results of its calls.
#[derive(Default)]
struct Round<'a> {
    /// The stored message, until its text is changed. The same bytes keep a server's prompt cache warm.
    stored: Option<&'a RawValue>,
    text: String,
    calls: Option<&'a RawValue>,
    results: Vec<Vec<u8>>,
    stretch: u32,
}

#[derive(Deserialize)]
struct ModelOutcome<'a> {
    agent: Option<String>,
    #[serde(default)]
    guarded: bool,
    #[serde(borrow)]
    message: Option<&'a RawValue>,
    /// What a call that failed had delivered.
    text: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct Message<'a> {
    role: &'a str,
    content: Option<String>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    tool_calls: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Call {
    id: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Speech {
    text: String,
    said: String,
    fallback: String,
}

/// A JSON value as a model reads it: a string as its text, anything else as JSON.
pub fn as_text(value: &[u8]) -> Cow<'_, str> {
    let Ok(json) = str::from_utf8(value) else { return String::from_utf8_lossy(value) };
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(text) if !text.contains('\\') => text.into(),
        Some(_) => serde_json::from_str(json).map_or(json.into(), Cow::Owned),
        None => json.into(),
    }
}

impl<'a> Record<'a> {
    pub fn turn(&self) -> Result<Turn> {
        let mut turn = Turn::default();
        let opening: Fields = parse(self.opening.unwrap_or(b"{}"))?;
        let guarded = opening.guarded || self.step("input_guard#0").is_some();
        if guarded && !self.passed("input_guard#0") {
            return Ok(turn);
        }
        // A flow's state is not something that the user said.
        let said = |input: &&RawValue| opening.kind == Some("agent") || input.get().starts_with('"');
        if let Some(input) = opening.input.filter(said) {
            turn.messages.push(text_message("user", &as_text(input.get().as_bytes())));
        }
        let mut rounds = self.rounds(&mut turn)?;
        self.add_closing_words(&mut rounds)?;
        let mut heard_all = true;
        for (&stretch, report) in &self.heard {
            let complete = keep_heard(&mut rounds, stretch, &parse::<Speech>(report)?.text);
            heard_all = complete || stretch < self.stretch;
        }
        turn.cut_off = !heard_all || !matches!(self.status, "completed" | "waiting_input");
        // Words with no call between them are one message.
        rounds.dedup_by(|next, round| {
            let joins = round.calls.is_none();
            if joins {
                round.absorb(next);
            }
            joins
        });
        for round in rounds {
            turn.messages.extend(round.message());
            turn.messages.extend(round.results);
        }
        Ok(turn)
    }

    fn passed(&self, guard: &str) -> bool {
        self.step(guard).is_some_and(|step| step.state == State::Finished)
    }

    fn rounds(&self, turn: &mut Turn) -> Result<Vec<Round<'a>>> {
        let mut rounds: Vec<Round> = Vec::new();
        let top = || self.steps.iter().filter(|step| !step.path.contains('/'));
        let mut calls: Vec<(&str, &Step)> =
            top().filter(|step| step.kind == "tool").map(|step| (index_of(step), step)).collect();
        calls.sort_by_key(|call| call.0);
        let mut latest = 0;
        for step in top().filter(|step| step.kind == "model") {
            // The next endpoint's failure counts for nothing once a resume has gone back to the one before.
            if step.retry && step.opened < latest {
                continue;
            }
            latest = step.opened;
            let Some(payload) = step.fallback.or(step.output).or(step.failure) else { continue };
            let outcome: ModelOutcome = parse(payload)?;
            turn.agent = outcome.agent;
            let number = index_of(step);
            if outcome.guarded && !self.passed(&format!("output_guard#{number}")) {
                continue;
            }
            let text = outcome.text.unwrap_or_default();
            let mut round = Round { text, stretch: step.stretch, ..Round::default() };
            if let Some(stored) = outcome.message {
                let message: Message = parse(stored.get().as_bytes())?;
                (round.stored, round.calls) = (Some(stored), message.tool_calls);
                round.text = message.content.unwrap_or_default();
            }
            let asked: Vec<Call> =
                round.calls.map_or(Ok(Vec::new()), |calls| parse(calls.get().as_bytes()))?;
            for (position, call) in asked.iter().enumerate() {
                let index = format!("{number}.{position}");
                let found = calls.binary_search_by_key(&index.as_str(), |call| call.0);
                round.results.push(tool_message(&call.id, &self.result(found.ok().map(|at| calls[at].1))?));
            }
            // An answer that another model call follows was not accepted.
            rounds.pop_if(|last| last.calls.is_none());
            rounds.push(round);
        }
        Ok(rounds)
    }

    /// Adds what was said beside the agent's own replies. A fallback line goes if the run was resumed.
    fn add_closing_words(&self, rounds: &mut Vec<Round>) -> Result<()> {
        for &(stretch, ending) in &self.endings {
            let speech: Speech = parse(ending)?;
            let fallback = if stretch == self.stretch { speech.fallback } else { String::new() };
            let words = [speech.said, fallback].into_iter().filter(|text| !text.is_empty());
            rounds.extend(words.map(|text| Round { text, stretch, ..Round::default() }));
        }
        rounds.sort_by_key(|round| round.stretch);
        Ok(())
    }

    /// What the model is told of a call: its outcome, or where it stands.
    pub fn result(&self, call: Option<&Step<'a>>) -> Result<Cow<'a, str>> {
        const NOT_RUN: &str = "Not run: the turn ended before this call began.";
        const UNKNOWN: &str = "Unknown: this call may or may not have taken effect. Do not repeat it.";
        let Some(call) = call else { return Ok(NOT_RUN.into()) };
        let waits_inside = || {
            matches!(self.status, "waiting_input" | "paused")
                && self.steps.iter().any(|step| step.is_inside(call.path))
        };
        Ok(match call.state {
            State::Happened if call.output == Some(b"null") => {
                "This call took effect. Its result is not known.".into()
            }
            State::Finished | State::Happened => as_text(call.output.unwrap_or_default()),
            State::Asked | State::Approved if self.is_over() => NOT_RUN.into(),
            State::Asked | State::Approved if call.expires_us.is_some_and(|time| time < now_us()) => {
                "Error: the approval expired, so this call did not run.".into()
            }
            State::Skipped => NOT_RUN.into(),
            State::Asked => "Awaiting approval: this call has not run yet. Do not repeat it.".into(),
            State::Approved => "Approved: this call is about to run. Do not repeat it.".into(),
            State::Rejected => "Error: the approval was refused, so this call did not run.".into(),
            State::NotHappened => "Error: this call did not take effect.".into(),
            State::Started if call.writes || (call.keyed && self.live) || waits_inside() => {
                "In progress. Do not repeat this call.".into()
            }
            State::Started if call.keyed => UNKNOWN.into(),
            State::Unknown if call.failure.is_none() => UNKNOWN.into(),
            State::Started | State::Failed | State::Unknown => {
                let failure = call.failure.map(parse::<Fields>).transpose()?.and_then(|fields| fields.error);
                let told = failure.map(|error| format!("Error: {}", error.message));
                let mut text = told.unwrap_or_else(|| "Error: this call was interrupted.".into());
                // A composite that was cut may have written already, and the model must not do it again.
                for write in
                    self.steps.iter().filter(|step| (step.writes || step.keyed) && step.is_inside(call.path))
                {
                    text += &format!("\nIts step {}: {}", write.name(), self.result(Some(write))?);
                }
                match call.fallback {
                    Some(output) => as_text(output),
                    None => text.into(),
                }
            }
        })
    }
}

fn index_of<'a>(step: &Step<'a>) -> &'a str {
    step.path.rsplit('#').next().unwrap_or_default()
}

/// Cuts the words of a stretch down to a report, and returns whether all of them were heard.
fn keep_heard(rounds: &mut Vec<Round>, stretch: u32, report: &str) -> bool {
    let end = rounds.partition_point(|round| round.stretch <= stretch);
    rounds.insert(end, Round { stretch, ..Round::default() });
    let said: Vec<&str> = rounds[..=end].iter().map(|round| round.text.as_str()).collect();
    // After a resume, a report may tell of the whole run, or only of what was said since.
    let own = rounds.partition_point(|round| round.stretch < stretch);
    let start = if heard::begin_alike(&said[..own].concat(), report) { 0 } else { own };
    let (changes, complete) = heard::align(&said[start..], report);
    for (index, text) in changes {
        (rounds[start + index].text, rounds[start + index].stored) = (text, None);
    }
    complete
}

impl Round<'_> {
    /// Takes over the round that follows this one, which has no calls of its own.
    fn absorb(&mut self, next: &mut Self) {
        if self.text.is_empty() {
            std::mem::swap(self, next);
        } else if !next.text.is_empty() || next.calls.is_some() {
            self.text = format!("{} {}", self.text.trim_end(), next.text.trim_start()).trim_end().to_owned();
            (self.stored, self.calls, self.results) = (None, next.calls, std::mem::take(&mut next.results));
        }
    }

    fn message(&self) -> Option<Vec<u8>> {
        if let Some(stored) = self.stored {
            return Some(stored.get().into());
        }
        let content = Some(self.text.clone()).filter(|text| !text.is_empty());
        if content.is_none() && self.calls.is_none() {
            return None;
        }
        serde_json::to_vec(&Message { role: "assistant", content, tool_calls: self.calls }).ok()
    }
}
