//! Projects a run into the messages that later requests show of it.
//!
//! Wherever the run was cut, each tool call gets exactly one result, and no text appears that a guard
//! held back or that the caller is known not to have heard.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Fields, Record, State, Step, heard, parse};
use crate::journal::Result;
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
    serde_json::from_slice::<String>(value).map_or_else(|_| String::from_utf8_lossy(value), Cow::Owned)
}

impl<'a> Record<'a> {
    pub fn turn(&self) -> Result<Turn> {
        let mut turn = Turn::default();
        let opening: Fields = parse(self.opening.unwrap_or(b"{}"))?;
        if opening.guarded && !self.passed("input_guard#0") {
            return Ok(turn);
        }
        if let Some(input) = opening.input {
            turn.messages.push(text_message("user", &as_text(input.get().as_bytes())));
        }
        let mut rounds = self.rounds(&mut turn)?;
        self.add_closing_words(&mut rounds)?;
        if let Some(report) = self.heard {
            let said: Vec<&str> = rounds.iter().map(|round| round.text.as_str()).collect();
            let (changes, complete) = heard::align(&said, &parse::<Speech>(report)?.text);
            turn.cut_off = !complete;
            for (index, text) in changes {
                (rounds[index].text, rounds[index].stored) = (text, None);
            }
        }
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
        turn.cut_off = !matches!(self.status, "completed" | "waiting_input");
        let mut rounds: Vec<Round> = Vec::new();
        let top = || self.steps.iter().filter(|step| !step.path.contains('/'));
        let mut calls: Vec<(&str, &Step)> =
            top().filter(|step| step.kind == "tool").map(|step| (index_of(step), step)).collect();
        calls.sort_by_key(|call| call.0);
        for step in top().filter(|step| step.kind == "model") {
            let Some(payload) = step.fallback.or(step.output).or(step.failure) else { continue };
            let outcome: ModelOutcome = parse(payload)?;
            turn.agent = outcome.agent;
            let number = index_of(step);
            if outcome.guarded && !self.passed(&format!("output_guard#{number}")) {
                continue;
            }
            let mut round = Round { text: outcome.text.unwrap_or_default(), ..Round::default() };
            if let Some(stored) = outcome.message {
                let message: Message = parse(stored.get().as_bytes())?;
                (round.stored, round.calls) = (Some(stored), message.tool_calls);
                round.text = message.content.unwrap_or_default();
            }
            let asked: Vec<Call> = parse(round.calls.map_or("[]", RawValue::get).as_bytes())?;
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

    /// Ends on a round with no calls, which holds what was said beside the agent's own replies.
    fn add_closing_words(&self, rounds: &mut Vec<Round>) -> Result<()> {
        let mut last = rounds.pop_if(|last| last.calls.is_none()).unwrap_or_default();
        for (index, ending) in self.endings.iter().enumerate() {
            let speech: Speech = parse(ending)?;
            let stands = index + 1 == self.endings.len() && self.status != "running";
            for words in [speech.said.as_str(), if stands { &speech.fallback } else { "" }] {
                if !words.is_empty() {
                    last.text = format!("{} {words}", last.text.trim_end()).trim_start().to_owned();
                    last.stored = None;
                }
            }
        }
        rounds.push(last);
        Ok(())
    }

    /// What the model is told of a call: its outcome, or where it stands.
    pub fn result(&self, call: Option<&Step<'a>>) -> Result<Cow<'a, str>> {
        const NOT_RUN: &str = "Not run: the turn ended before this call began.";
        let Some(call) = call else { return Ok(NOT_RUN.into()) };
        let at_work = matches!(self.status, "running" | "retrying" | "waiting_input" | "paused");
        let inside =
            |step: &Step| step.path.strip_prefix(call.path).is_some_and(|rest| rest.starts_with('/'));
        Ok(match call.state {
            State::Finished | State::Happened => as_text(call.output.unwrap_or_default()),
            State::Asked | State::Approved if self.status == "terminated" => NOT_RUN.into(),
            State::Asked => "Awaiting approval: this call has not run yet. Do not repeat it.".into(),
            State::Approved => "Approved: this call is about to run. Do not repeat it.".into(),
            State::Rejected => "Error: the approval was refused, so this call did not run.".into(),
            State::NotHappened => "Error: this call did not take effect.".into(),
            State::Started if call.writes || at_work => "In progress. Do not repeat this call.".into(),
            State::Unknown if call.failure.is_none() => {
                "Unknown: this call may or may not have taken effect. Do not repeat it.".into()
            }
            State::Started | State::Failed | State::Unknown => {
                let failure = call.failure.map(parse::<Fields>).transpose()?.and_then(|fields| fields.error);
                let told = failure.map(|error| format!("Error: {}", error.message));
                let mut text = told.unwrap_or_else(|| "Error: this call was interrupted.".into());
                // A composite that was cut may have written already, and the model must not do it again.
                for write in self.steps.iter().filter(|step| step.writes && inside(step)) {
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

impl Round<'_> {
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
