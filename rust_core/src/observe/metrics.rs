//! Counts spans, and writes the counts in Prometheus's text format, version 0.0.4.
//!
//! A label holds a declared name or a word of pyharness's own, never an id or anyone's text.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::{End, Place, Sink, Span};
use crate::journal::signal::Counts;

/// Names can be made at run time, so beyond this a metric's further series are counted as one.
const MAX_SERIES: usize = 1000;
const OVERFLOW: &str = r#"otel_metric_overflow="true""#;
/// In seconds: those of the GenAI conventions, and one below them for steps that wait for nothing.
const BOUNDS: [f64; 15] =
    [0.001, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56, 5.12, 10.24, 20.48, 40.96, 81.92];

#[derive(Clone, Copy)]
enum Metric {
    Runs,
    Steps,
    Agents,
    Tools,
    Inference,
    FirstToken,
    Input,
    Output,
    Cached,
    Cost,
    Loops,
    Decisions,
}

/// Each metric in the order declared. One that is in seconds is a histogram, and any other a counter.
const METRICS: [(&str, &str); 12] = [
    ("pyharness_run_duration_seconds", "Runs, from a start or a resume to the next stop."),
    ("pyharness_step_duration_seconds", "Attempts at steps."),
    ("gen_ai_invoke_agent_duration_seconds", "Agents, graphs and pipelines, as runs or as steps."),
    ("gen_ai_execute_tool_duration_seconds", "Tool calls."),
    ("gen_ai_client_inference_duration_seconds", "Model calls."),
    (
        "gen_ai_client_inference_time_to_first_chunk_seconds",
        "From a model call's request to its first token.",
    ),
    ("gen_ai_client_inference_usage_input_tokens_total", "Tokens of prompts, cached or not."),
    ("gen_ai_client_inference_usage_output_tokens_total", "Tokens of replies."),
    ("gen_ai_client_inference_usage_cache_read_input_tokens_total", "Tokens of prompts that were cached."),
    ("pyharness_cost_total", "What model calls cost, in the unit of their endpoints' prices."),
    ("pyharness_loops_total", "Loops for which a model was warned, or a run stopped."),
    ("pyharness_decisions_total", "Approvals asked for, and decisions made."),
];

#[derive(Default)]
struct Series {
    sum: f64,
    /// How many values fell at or under each bound and over the one before, then over the last.
    buckets: [u64; BOUNDS.len() + 1],
}

#[derive(Default)]
pub struct Tally {
    /// Each metric's series, by their labels as they are written.
    series: [BTreeMap<String, Series>; METRICS.len()],
    labels: String,
    flushes: Counts,
}

fn seconds(microseconds: u64) -> f64 {
    microseconds as f64 / 1e6
}

impl Tally {
    /// Sets the labels for the next `add`. An empty value is, to Prometheus, no label.
    fn label(&mut self, labels: &[(&str, &str)]) -> &mut Tally {
        self.labels.clear();
        for (name, value) in labels.iter().filter(|(_, value)| !value.is_empty()) {
            self.labels.extend([if self.labels.is_empty() { "" } else { "," }, name, "=\""]);
            if value.contains(['\\', '"', '\n']) {
                self.labels += &value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            } else {
                self.labels += value;
            }
            self.labels.push('"');
        }
        self
    }

    fn add(&mut self, metric: Metric, value: f64) {
        let all = &mut self.series[metric as usize];
        let room = all.len() < MAX_SERIES;
        let series = match all.get_mut(&self.labels) {
            Some(series) => series,
            None => all.entry(if room { self.labels.clone() } else { OVERFLOW.into() }).or_default(),
        };
        series.sum += value;
        series.buckets[BOUNDS.partition_point(|&bound| bound < value)] += 1;
    }

    fn add_model_call(&mut self, span: &Span, end: &End, took: f64) {
        let model = ("gen_ai_request_model", span.name.as_str());
        let call =
            |last| [("gen_ai_operation_name", "chat"), ("gen_ai_provider_name", "openai"), model, last];
        self.label(&call(("error_type", end.error().unwrap_or_default()))).add(Metric::Inference, took);
        if let Some(waited) = end.fields.first_token_us {
            self.add(Metric::FirstToken, seconds(waited));
        }
        if let Some(usage) = end.fields.usage {
            self.label(&call(("gen_ai_token_modality", "text")));
            self.add(Metric::Input, usage.input.into());
            self.add(Metric::Output, usage.output.into());
            self.add(Metric::Cached, usage.cached.into());
        }
        if let Some(cost) = end.fields.cost() {
            self.label(&[("gen_ai_agent_name", &end.fields.agent), model]).add(Metric::Cost, cost);
        }
    }

    /// Adds what a tap has counted between two looks.
    pub fn add_flushes(&mut self, before: Counts, now: Counts) {
        self.flushes.dropped += now.dropped - before.dropped;
        self.flushes.flushes += now.flushes - before.flushes;
        self.flushes.flush_time += now.flush_time - before.flush_time;
    }

    pub fn render(&self, out: &mut String) -> std::fmt::Result {
        for ((name, help), all) in METRICS.iter().zip(&self.series) {
            let histogram = name.ends_with("_seconds");
            let r#type = if histogram { "histogram" } else { "counter" };
            writeln!(out, "# HELP {name} {help}\n# TYPE {name} {type}")?;
            for (labels, Series { sum, buckets }) in all {
                if !histogram {
                    writeln!(out, "{name}{{{labels}}} {sum}")?;
                    continue;
                }
                let mut count = 0;
                for (index, bucket) in buckets.iter().enumerate() {
                    count += bucket;
                    let bound = BOUNDS.get(index).map_or("+Inf".into(), f64::to_string);
                    writeln!(out, "{name}_bucket{{{labels},le=\"{bound}\"}} {count}")?;
                }
                writeln!(out, "{name}_sum{{{labels}}} {sum}\n{name}_count{{{labels}}} {count}")?;
            }
        }
        let Counts { dropped, flushes, flush_time } = self.flushes;
        let name = "pyharness_flush_duration_seconds";
        writeln!(out, "# HELP {name} Commits of the journal.\n# TYPE {name} summary")?;
        writeln!(out, "{name}_sum {}\n{name}_count {flushes}", flush_time.as_secs_f64())?;
        let name = "pyharness_unobserved_segments_total";
        writeln!(
            out,
            "# HELP {name} Batches of events that were stored faster than they could be observed."
        )?;
        writeln!(out, "# TYPE {name} counter\n{name} {dropped}")
    }
}

impl Sink for Tally {
    fn ended(&mut self, _: Place, span: &Span, end: &End) {
        let took = seconds(end.time_us.saturating_sub(span.start_us));
        let (kind, name) = (("kind", span.kind.as_str()), ("name", span.name.as_str()));
        let error = ("error_type", end.error().unwrap_or_default());
        if span.parent.is_none() {
            let status = if end.fields.escalation.is_some() { "escalated" } else { end.status };
            self.label(&[kind, name, ("status", status), error]).add(Metric::Runs, took);
        } else if matches!(end.status, "finished" | "failed") {
            self.label(&[kind, name, error]).add(Metric::Steps, took);
        } else {
            return; // it is counted when it has been resumed
        }
        match span.operation() {
            Some(("chat", _)) => self.add_model_call(span, end, took),
            Some(("execute_tool", _)) => {
                self.label(&[("gen_ai_tool_name", name.1), error]).add(Metric::Tools, took)
            }
            Some((operation, _)) => {
                let labels = [("gen_ai_operation_name", operation), ("gen_ai_agent_name", name.1), error];
                self.label(&labels).add(Metric::Agents, took);
            }
            None => {}
        }
        match (error.1, span.parent) {
            ("repeated", Some(_)) => self.label(&[("action", "warned")]).add(Metric::Loops, 1.0),
            ("loop", None) => self.label(&[("action", "stopped")]).add(Metric::Loops, 1.0),
            _ => {}
        }
    }

    fn decision(&mut self, what: &str) {
        self.label(&[("decision", what)]).add(Metric::Decisions, 1.0);
    }
}
