//! Writes spans as OTLP/JSON, in the GenAI conventions, into a queue that is bounded in bytes.
//!
//! Messages, arguments, results, the text of errors and a session's name are written only with `content`.

use std::collections::VecDeque;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{End, Place, Sink, Span};
use crate::record::turn::as_text;
use crate::stream::messages::push_string;
use crate::stream::reply::StoredMessage;

/// A batch is closed when it has this many bytes. Collectors refuse requests of a few megabytes.
const BATCH: usize = 512 << 10;
const MAX_TEXT: usize = 32 << 10;
/// Each level is three of Protobuf's, whose parsers refuse a whole request at a hundred.
const MAX_DEPTH: u8 = 16;

/// How many spans have ended in it, and the spans with commas between them.
pub type Batch = (u64, Vec<u8>);

#[derive(Default)]
pub struct Queue {
    max_bytes: usize,
    pub content: bool,
    /// Whether a span is also written when it begins, with no end, for an SDK that makes its own ids.
    beginnings: bool,
    batches: VecDeque<Batch>,
    bytes: usize,
    pub dropped: u64,
}

impl Queue {
    pub fn new(max_bytes: usize, content: bool, beginnings: bool) -> Queue {
        Queue { max_bytes, content, beginnings, ..Queue::default() }
    }

    pub fn take(&mut self) -> Option<Batch> {
        self.batches.pop_front().inspect(|(_, spans)| self.bytes -= spans.len())
    }

    fn push(&mut self, ended: u64, write: impl FnOnce(&mut Json)) {
        if self.bytes >= self.max_bytes {
            self.dropped += ended;
            return;
        }
        let open = self.batches.back().is_some_and(|(_, spans)| spans.len() < BATCH);
        let (count, mut spans) = if open { self.batches.pop_back() } else { None }.unwrap_or_default();
        let before = spans.len();
        write(Json(&mut spans).raw(if before == 0 { "" } else { "," }));
        self.bytes += spans.len() - before;
        self.batches.push_back((count + ended, spans));
    }
}

impl Sink for Queue {
    fn begun(&mut self, place: Place, span: &Span, context: Option<&RawValue>) {
        if self.beginnings {
            self.push(0, |out| {
                out.begin(place, span)
                    .raw(r#"],"context":"#)
                    .raw(context.map_or("{}", RawValue::get))
                    .raw("}");
            });
        }
    }

    fn ended(&mut self, place: Place, span: &Span, end: &End) {
        let content = self.content;
        self.push(1, |out| {
            out.begin(place, span).outcome(span, end);
            if content {
                out.content(place, span, end);
            }
            out.raw(r#"],"endTimeUnixNano":""#).value(end.time_us * 1000).raw("\"");
            // A caller who barges in has not met an error.
            if let Some(error) = end.fields.error.as_ref().filter(|error| error.kind != "cancelled") {
                let message = if content { cut(&error.message) } else { error.kind };
                out.raw(r#","status":{"code":2,"message":"#).string(message).raw("}");
            }
            out.raw("}");
        });
    }
}

struct Json<'a>(&'a mut Vec<u8>);

impl Json<'_> {
    fn raw(&mut self, json: &str) -> &mut Self {
        self.0.extend_from_slice(json.as_bytes());
        self
    }

    fn string(&mut self, text: &str) -> &mut Self {
        push_string(self.0, text);
        self
    }

    fn value(&mut self, value: impl Serialize) -> &mut Self {
        let _ = serde_json::to_writer(&mut *self.0, &value); // a Vec takes every write
        self
    }

    fn hex(&mut self, id: u64) -> &mut Self {
        self.0.extend((0..16).rev().map(|digit| b"0123456789abcdef"[(id >> (4 * digit)) as usize & 15]));
        self
    }

    fn key(&mut self, key: &str) -> &mut Self {
        self.raw(r#",{"key":""#).raw(key).raw(r#"","value":{"#)
    }

    fn text(&mut self, key: &str, text: &str) -> &mut Self {
        self.key(key).raw(r#""stringValue":"#).string(text).raw("}}")
    }

    fn count(&mut self, key: &str, count: u32) -> &mut Self {
        self.key(key).raw(r#""intValue":""#).value(count).raw(r#""}}"#)
    }

    fn real(&mut self, key: &str, value: f64) -> &mut Self {
        self.key(key).raw(r#""doubleValue":"#).value(value).raw("}}")
    }

    fn flag(&mut self, key: &str) -> &mut Self {
        self.key(key).raw(r#""boolValue":true}}"#)
    }

    /// What is known when a span begins. Its list of attributes is left open.
    fn begin(&mut self, place: Place, span: &Span) -> &mut Self {
        let (operation, name_key) = span.operation().unwrap_or((&span.kind, ""));
        self.raw(r#"{"traceId":""#).hex((span.trace >> 64) as u64).hex(span.trace as u64);
        self.raw(r#"","spanId":""#).hex(span.id);
        if let Some(parent) = span.parent {
            self.raw(r#"","parentSpanId":""#).hex(parent);
        }
        self.raw(r#"","name":"#).string(&[operation, &span.name].join(" "));
        self.raw(if span.kind == "model" { r#","kind":3"# } else { r#","kind":1"# }); // client, internal
        self.raw(r#","startTimeUnixNano":""#).value(span.start_us * 1000);
        self.raw(r#"","attributes":[{"key":"pyharness.run.id","value":{"stringValue":"#);
        self.string(place.run).raw("}}");
        if span.parent.is_some() {
            self.text("pyharness.step", place.path);
        }
        if !name_key.is_empty() {
            self.text("gen_ai.operation.name", operation).text(name_key, &span.name);
        }
        if let Some((agent, call)) = &span.caller {
            self.text("gen_ai.agent.name", agent).text("gen_ai.tool.call.id", cut(call));
        }
        if span.kind == "model" {
            self.text("gen_ai.provider.name", "openai").flag("gen_ai.request.stream");
        }
        self
    }

    fn outcome(&mut self, span: &Span, end: &End) {
        let fields = end.fields;
        if !matches!(end.status, "finished" | "failed") || span.parent.is_none() {
            self.text("pyharness.run.status", end.status);
        }
        if let Some(kind) = end.error() {
            self.text("error.type", kind);
        }
        if !fields.agent.is_empty() {
            self.text("gen_ai.agent.name", &fields.agent);
        }
        if let Some(usage) = fields.usage {
            self.count("gen_ai.usage.input_tokens", usage.input);
            self.count("gen_ai.usage.output_tokens", usage.output);
            if usage.cached > 0 {
                self.count("gen_ai.usage.cache_read.input_tokens", usage.cached);
            }
            if usage.estimated {
                self.flag("pyharness.usage.estimated");
            }
        }
        if let Some(waited) = fields.first_token_us {
            self.real("gen_ai.response.time_to_first_chunk", waited as f64 / 1e6);
        }
        if let Some(cost) = fields.cost() {
            self.real("pyharness.cost", cost);
        }
    }

    fn content(&mut self, place: Place, span: &Span, end: &End) {
        if let Some(session) = place.session {
            self.text("gen_ai.conversation.id", session);
        }
        let (input, output) = (span.input.as_deref(), end.output);
        let (input, reply) = match span.kind.as_str() {
            "model" => (None, end.fields.message.as_ref()),
            "agent" => (input, output.and(span.reply.as_ref()).map(|(_, reply)| reply)),
            kind => {
                let keys = match kind {
                    "tool" => ["gen_ai.tool.call.arguments", "gen_ai.tool.call.result"],
                    _ => ["pyharness.input", "pyharness.output"],
                };
                for (key, json) in keys.iter().zip([input, output]) {
                    json.map(|json| self.structure(key, &parsed(json)));
                }
                return;
            }
        };
        if let Some(input) = input {
            let messages = json!([{"role": "user", "parts": [text_part(&as_text(input))]}]);
            self.structure("gen_ai.input.messages", &messages);
        }
        if let Some(reply) = reply {
            self.structure("gen_ai.output.messages", &json!([{"role": "assistant", "parts": parts(reply)}]));
        }
    }

    fn structure(&mut self, key: &str, value: &Value) -> &mut Self {
        self.raw(",").value(json!({"key": key, "value": any_value(value, MAX_DEPTH)}))
    }
}

fn cut(text: &str) -> &str {
    let end = (0..=MAX_TEXT.min(text.len())).rfind(|&end| text.is_char_boundary(end));
    &text[..end.unwrap_or_default()]
}

fn text_part(text: &str) -> Value {
    json!({"type": "text", "content": cut(text)})
}

/// JSON that is too long to send whole is sent as the beginning of its text.
fn parsed(json: &[u8]) -> Value {
    let whole = (json.len() <= MAX_TEXT).then(|| serde_json::from_slice(json).ok()).flatten();
    whole.unwrap_or_else(|| cut(&as_text(json)).into())
}

fn parts(reply: &StoredMessage) -> Vec<Value> {
    let calls = reply.tool_calls.iter().map(|call| {
        let (name, arguments) = (&call.function.name, parsed(call.function.arguments.as_bytes()));
        json!({"type": "tool_call", "id": cut(&call.id), "name": cut(name), "arguments": arguments})
    });
    let text = reply.content.as_deref().filter(|text| !text.is_empty());
    text.map(text_part).into_iter().chain(calls).collect()
}

/// OTLP's form of a value. What lies deeper than `depth` becomes text.
fn any_value(value: &Value, depth: u8) -> Value {
    let inner = |value| any_value(value, depth - 1);
    match value {
        Value::Null => json!({}),
        Value::Bool(flag) => json!({"boolValue": flag}),
        Value::Number(number) if number.is_i64() => json!({"intValue": number.to_string()}),
        Value::Number(number) if number.is_f64() => json!({"doubleValue": number}),
        Value::String(text) => json!({"stringValue": text}),
        Value::Array(items) if depth > 0 => {
            json!({"arrayValue": {"values": Value::from_iter(items.iter().map(inner))}})
        }
        Value::Object(fields) if depth > 0 => {
            let pairs = fields.iter().map(|(key, value)| json!({"key": key, "value": inner(value)}));
            json!({"kvlistValue": {"values": Value::from_iter(pairs)}})
        }
        other => json!({"stringValue": other.to_string()}),
    }
}
