//! Folds committed events into spans, from which traces and metrics are both made.
//!
//! Only what is newly committed comes here, so a step that is replayed is not seen twice. A trace is
//! one stretch of execution: a run that is resumed begins another.

pub mod metrics;
pub mod otlp;

use std::borrow::Cow;
use std::collections::HashMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::journal::event::{self, Event};
use crate::lifecycle::Status;
use crate::stream::reply::{StoredMessage as Message, Usage};

/// A run whose end is never seen, because it was taken over or a segment was dropped, goes at this many.
const MAX_RUNS: usize = 20_000;

/// A run or a step, as far as its beginning tells.
#[derive(Default)]
pub struct Span {
    pub trace: u128,
    pub id: u64,
    /// `None` for the run itself.
    pub parent: Option<u64>,
    pub start_us: u64,
    pub kind: String,
    /// For a model call, the endpoint's.
    pub name: String,
    /// JSON, kept only if content is wanted.
    pub input: Option<Vec<u8>>,
    /// For a tool, the agent that called it and the id that its model gave the call.
    pub caller: Option<(String, String)>,
    /// For an agent, the latest reply, and who of its team gave it.
    pub reply: Option<(String, Message)>,
    /// It can outlast its run.
    writes: bool,
    /// It has been reported with an unknown outcome, which a late one only settles.
    reported: bool,
}

/// How a span ended.
pub struct End<'a> {
    pub time_us: u64,
    /// "finished" or "failed", or else the status at which its run stopped.
    pub status: &'a str,
    pub fields: &'a Fields<'a>,
    pub output: Option<&'a [u8]>,
}

/// Where a span is.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub run: &'a str,
    pub path: &'a str,
    pub session: Option<&'a str>,
}

pub trait Sink {
    /// `context` is the caller's W3C trace context, as JSON. A step that records no start has no call.
    fn begun(&mut self, _place: Place, _span: &Span, _context: Option<&RawValue>) {}
    fn ended(&mut self, place: Place, span: &Span, end: &End);
    /// Someone was asked for a decision ("asked"), or gave this one.
    fn decision(&mut self, _what: &str) {}
}

/// The fields of any payload that pyharness itself composes.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fields<'a> {
    kind: &'a str,
    name: Option<String>,
    session: Option<String>,
    effect: &'a str,
    decision: &'a str,
    #[serde(borrow)]
    input: Option<&'a RawValue>,
    output: Option<&'a RawValue>,
    trace: Option<&'a RawValue>,
    fork: Option<&'a RawValue>,
    pub escalation: Option<&'a RawValue>,
    pub error: Option<Failure<'a>>,
    pub agent: Cow<'a, str>,
    pub message: Option<Message>,
    pub usage: Option<Usage>,
    pub first_token_us: Option<u64>,
    cost: &'a str,
}

#[derive(Deserialize)]
pub struct Failure<'a> {
    pub kind: &'a str,
    pub message: String,
}

#[derive(Deserialize)]
struct ModelInput {
    model: String,
}

impl Fields<'_> {
    pub fn cost(&self) -> Option<f64> {
        self.cost.parse().ok().filter(|cost: &f64| cost.is_finite())
    }
}

#[derive(Default)]
struct Run {
    /// The run's own span has the empty path.
    open: HashMap<String, Span>,
    session: Option<String>,
    seen_us: u64,
}

#[derive(Default)]
pub struct Fold {
    content: bool,
    runs: HashMap<String, Run>,
}

impl Fold {
    pub fn new(content: bool) -> Fold {
        Fold { content, ..Fold::default() }
    }

    pub fn feed(&mut self, id: &str, segment: &[u8], sink: &mut impl Sink) {
        let (id, mut run) = self.runs.remove_entry(id).unwrap_or_else(|| (id.into(), Run::default()));
        for event in event::read(segment).flatten() {
            run.seen_us = event.time_us;
            // A step's own output can be anything, and is not looked into.
            let ours = event.kind == "model" || !matches!(event.r#type, "finished" | "fell_back");
            let payload = event.payload.filter(|_| ours);
            let fields = payload.and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default();
            match (event.kind, event.r#type) {
                ("run", _) => run.moved(&id, &event, fields, self.content, sink),
                (_, "started" | "entered") => run.begin(&id, &event, &fields, self.content, sink),
                (_, "finished" | "failed") => run.end(&id, &event, fields, self.content, sink),
                (_, "asked") => sink.decision("asked"),
                (_, "decided") => sink.decision(fields.decision),
                _ => {}
            }
        }
        if !run.open.is_empty() {
            self.runs.insert(id, run);
        }
        if self.runs.len() > MAX_RUNS {
            let mut seen: Vec<u64> = self.runs.values().map(|run| run.seen_us).collect();
            let median = *seen.select_nth_unstable(MAX_RUNS / 2).1;
            self.runs.retain(|_, run| run.seen_us > median);
        }
    }
}

/// Spreads an event's number over 64 bits, differently for each number.
fn spread(seq: u64) -> u64 {
    seq.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn kept(json: Option<&RawValue>, content: bool) -> Option<Vec<u8>> {
    json.filter(|_| content).map(|json| json.get().into())
}

impl Run {
    fn place<'a>(&'a self, run: &'a str, path: &'a str) -> Place<'a> {
        Place { run, path, session: self.session.as_deref() }
    }

    fn moved(&mut self, id: &str, event: &Event, mut fields: Fields, content: bool, sink: &mut impl Sink) {
        let Some(status) = Status::named(event.r#type) else { return };
        if !status.is_executing() {
            return self.stop(id, event, &fields, sink);
        }
        // The opening event and a resumption each say what is run. A fork opens with copies, which did not run.
        if !fields.kind.is_empty() && fields.fork.is_none() {
            let trace = u128::from_str_radix(id, 16).unwrap_or(1) ^ u128::from(spread(event.seq));
            let span = Span {
                trace,
                id: trace as u64,
                start_us: event.time_us,
                kind: fields.kind.into(),
                name: fields.name.take().unwrap_or_else(|| event.path.into()),
                input: kept(fields.input, content),
                ..Span::default()
            };
            self.session = fields.session.take();
            self.open.retain(|_, span| span.writes);
            self.open.insert(String::new(), span);
        }
        if let (Status::Running, Some(span)) = (status, self.open.get("")) {
            sink.begun(self.place(id, ""), span, fields.trace);
        }
    }

    /// Ends the run's span, and those of the steps that it leaves for a resume.
    fn stop(&mut self, id: &str, event: &Event, fields: &Fields, sink: &mut impl Sink) {
        let mut left: Vec<_> = self.open.extract_if(|_, span| span.reported || !span.writes).collect();
        left.sort_unstable_by(|(one, _), (other, _)| other.cmp(one)); // children first
        for (path, span) in left.iter().filter(|(_, span)| !span.reported) {
            let fields = if path.is_empty() { fields } else { &Fields::default() };
            let output = fields.output.map(|json| json.get().as_bytes());
            let end = End { time_us: event.time_us, status: event.r#type, fields, output };
            sink.ended(self.place(id, path), span, &end);
        }
    }

    fn parent(&mut self, path: &str) -> Option<&mut Span> {
        let above = path.rsplit_once('/').map_or("", |(above, _)| above);
        self.open.get_mut(if self.open.contains_key(above) { above } else { "" })
    }

    fn child(&mut self, event: &Event, fields: &Fields, content: bool) -> Option<Span> {
        let parent = self.parent(event.path)?;
        let model = fields.input.filter(|_| event.kind == "model");
        let model = model.and_then(|input| serde_json::from_str::<ModelInput>(input.get()).ok());
        let position = event.path.rsplit_once('.').and_then(|(_, position)| position.parse::<usize>().ok());
        let caller =
            parent.reply.as_ref().filter(|_| event.kind == "tool").and_then(|(agent, reply)| {
                Some((agent.clone(), reply.tool_calls.get(position?)?.id.clone()))
            });
        Some(Span {
            caller,
            trace: parent.trace,
            id: parent.trace as u64 ^ spread(event.seq),
            parent: Some(parent.id),
            start_us: event.time_us,
            kind: event.kind.into(),
            name: model.map_or_else(|| crate::record::name_in(event.path).into(), |input| input.model),
            input: kept(fields.input, content),
            writes: matches!(fields.effect, "write" | "idempotent"),
            ..Span::default()
        })
    }

    fn begin(&mut self, id: &str, event: &Event, fields: &Fields, content: bool, sink: &mut impl Sink) {
        if let ("entered", Some(span)) = (event.r#type, self.open.get_mut(event.path)) {
            span.writes = false;
        } else if let Some(span) = self.child(event, fields, content) {
            sink.begun(self.place(id, event.path), &span, None);
            self.open.insert(event.path.into(), span);
        }
    }

    fn end(&mut self, id: &str, event: &Event, fields: Fields, content: bool, sink: &mut impl Sink) {
        // An outcome that took no time is one that a person gave, for a write that has had its span.
        let executed = event.r#type == "failed" || event.elapsed_us > 0;
        let begun = self.open.remove(event.path);
        let span = begun.or_else(|| self.child(event, &fields, content).filter(|_| executed));
        let Some(mut span) = span.filter(|span| !span.reported) else { return };
        // A node that calls steps is first heard of when it does, not when it begins.
        span.start_us = span.start_us.min(event.time_us.saturating_sub(event.elapsed_us));
        let output = event.payload.filter(|_| event.r#type == "finished");
        let end = End { time_us: event.time_us, status: event.r#type, fields: &fields, output };
        sink.ended(self.place(id, event.path), &span, &end);
        if span.writes && self.open.contains_key("") && end.error() == Some("unknown") {
            self.open.insert(event.path.into(), Span { reported: true, ..span });
        }
        if let Some(reply) = fields.message
            && let Some(agent) = self.parent(event.path)
        {
            agent.reply = Some((fields.agent.into(), reply));
        }
    }
}

impl Span {
    /// What the GenAI conventions call it, and their attribute for its name.
    pub fn operation(&self) -> Option<(&'static str, &'static str)> {
        match self.kind.as_str() {
            "model" => Some(("chat", "gen_ai.request.model")),
            "tool" => Some(("execute_tool", "gen_ai.tool.name")),
            "agent" => Some(("invoke_agent", "gen_ai.agent.name")),
            "graph" | "pipeline" => Some(("invoke_workflow", "gen_ai.agent.name")),
            _ => None,
        }
    }
}

impl End<'_> {
    pub fn error(&self) -> Option<&str> {
        self.fields.error.as_ref().map(|error| error.kind)
    }
}
