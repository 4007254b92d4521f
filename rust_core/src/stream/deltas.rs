//! Adds up the chunks of a completion. Null, empty and absent fields all mean the same.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::messages::Call;
use super::reply::Usage;
use super::think::Splitter;
use super::{Failure, MAX_CALLS, MAX_DEPTH, MAX_REPLY};

/// A string that borrows from the event unless it has escapes. A bare `Option<Cow>` never borrows.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

fn text<'a>(field: &'a Option<Text>) -> &'a str {
    field.as_ref().map_or("", |text| &text.0)
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Chunk<'a> {
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Counts>,
    error: Option<&'a RawValue>,
    object: Option<Text<'a>>,
    system_fingerprint: Option<Text<'a>>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Choice<'a> {
    delta: Option<Delta<'a>>,
    /// In place of `delta`, from a server that answers in one piece.
    message: Option<Box<Delta<'a>>>,
    finish_reason: Option<Text<'a>>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Delta<'a> {
    content: Option<Text<'a>>,
    reasoning_content: Option<Text<'a>>,
    reasoning: Option<Text<'a>>,
    /// A list, or one object.
    tool_calls: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct CallDelta<'a> {
    index: Option<i64>,
    id: Option<Text<'a>>,
    function: Option<Function<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(bound = "'de: 'a")]
struct Function<'a> {
    name: Option<Text<'a>>,
    /// A piece of JSON text in a string, or the whole object.
    arguments: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Counts {
    prompt_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<Details>,
}

#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
}

#[derive(Default)]
pub struct Turn {
    pub words: Splitter,
    pub usage: Option<Usage>,
    pub finish_reason: String,
    /// Bytes of text, reasoning and calls so far.
    pub size: usize,
    /// Whether any chunk had the shape of a completion.
    pub recognised: bool,
    pub done: bool,
    pub from_ollama: bool,
    calls: Vec<(Option<i64>, Call)>,
}

impl Turn {
    pub fn new(words: Splitter) -> Self {
        Self { words, ..Self::default() }
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn has_nameless_call(&self) -> bool {
        self.calls.iter().any(|(_, call)| call.name.is_empty())
    }

    pub fn event(&mut self, data: &[u8]) -> Result<(), Failure> {
        self.done |= data == b"[DONE]";
        if self.done {
            return Ok(());
        }
        if too_deep(data) {
            return Err(Failure::Malformed(format!(
                "an event passes the limit of {MAX_DEPTH} levels of nesting"
            )));
        }
        let bad = |error: &dyn std::fmt::Display| Failure::unexpected(&format!("bad event ({error})"), data);
        let json = str::from_utf8(data).map_err(|error| bad(&error))?;
        let chunk: Chunk = serde_json::from_str(json).map_err(|error| bad(&error))?;
        if let Some(Counts {
            prompt_tokens: Some(input),
            completion_tokens: Some(output),
            prompt_tokens_details,
        }) = chunk.usage
            && (input, output) != (0, 0)
        {
            let cached =
                prompt_tokens_details.and_then(|details| details.cached_tokens).unwrap_or(0).min(input);
            self.usage = Some(Usage { input, output, cached, estimated: false });
            self.from_ollama = text(&chunk.system_fingerprint) == "fp_ollama";
        }
        if chunk.error.is_some() || text(&chunk.object) == "error" {
            return Err(Failure::Refused(json.to_owned()));
        }
        self.recognised |= chunk.choices.is_some();
        let Some(choice) = chunk.choices.as_ref().and_then(|choices| choices.first()) else { return Ok(()) };
        if let Some(delta) = choice.delta.as_ref().or(choice.message.as_deref()) {
            self.delta(delta).map_err(|error| bad(&error))?;
        }
        if !text(&choice.finish_reason).is_empty() {
            text(&choice.finish_reason).clone_into(&mut self.finish_reason);
        }
        if self.calls.len() > MAX_CALLS {
            return Err(Failure::Malformed(format!("the reply passes the limit of {MAX_CALLS} tool calls")));
        }
        if self.size > MAX_REPLY { Err(Failure::too_large("the reply", MAX_REPLY)) } else { Ok(()) }
    }

    fn delta(&mut self, delta: &Delta) -> serde_json::Result<()> {
        let fields = [text(&delta.reasoning_content), text(&delta.reasoning)];
        if let Some(reasoning) = fields.into_iter().find(|field| !field.is_empty()) {
            self.size += reasoning.len();
            self.words.reasoning_field(reasoning);
        }
        self.size += text(&delta.content).len();
        self.words.content(text(&delta.content));
        match delta.tool_calls.map(RawValue::get) {
            None => Ok(()),
            Some(one) if one.starts_with('{') => self.call(serde_json::from_str(one)?),
            Some(list) => {
                let calls: Vec<CallDelta> = serde_json::from_str(list)?;
                calls.into_iter().try_for_each(|call| self.call(call))
            }
        }
    }

    fn call(&mut self, delta: CallDelta) -> serde_json::Result<()> {
        let function = delta.function.unwrap_or_default();
        let (id, name) = (text(&delta.id), text(&function.name));
        let arguments = match function.arguments.map_or("", RawValue::get) {
            quoted if quoted.starts_with('"') => serde_json::from_str::<Text>(quoted)?.0,
            whole => Cow::Borrowed(whole),
        };
        if self.calls.len() > MAX_CALLS || (id.is_empty() && name.is_empty() && arguments.is_empty()) {
            return Ok(());
        }
        self.size += arguments.len();
        // Neither the index nor the id can be relied on alone: either may be missing or the same for all.
        let continued = self.calls.iter().rposition(|(index, call)| {
            (delta.index.is_none() || delta.index == *index)
                && (id.is_empty() || call.id.is_empty() || id == call.id)
        });
        let continued = continued.filter(|&at| {
            let call = &self.calls[at].1;
            let renamed = name != call.name && !call.name.is_empty() && !call.arguments.is_empty();
            let restarted =
                delta.index.is_none() && call.arguments.ends_with('}') && arguments.starts_with('{');
            name.is_empty() || !(renamed || restarted)
        });
        let at = continued.unwrap_or_else(|| {
            self.calls.push((delta.index, Call::default()));
            self.calls.len() - 1
        });
        let call = &mut self.calls[at].1;
        if call.id.is_empty() {
            self.size += id.len();
            call.id.push_str(id);
        }
        if name != call.name {
            self.size += name.len();
            call.name.push_str(name);
        }
        call.arguments.push_str(&arguments);
        Ok(())
    }

    /// The calls, each with arguments and an id of its own. With `renumber`, the server's ids are dropped.
    pub fn take_calls(&mut self, renumber: bool) -> Vec<Call> {
        let mut calls: Vec<Call> = Vec::with_capacity(self.calls.len());
        for (_, mut call) in self.calls.drain(..) {
            if renumber || call.id.is_empty() || calls.iter().any(|earlier| earlier.id == call.id) {
                call.id = new_id();
            }
            if call.arguments.trim().is_empty() {
                "{}".clone_into(&mut call.arguments);
            }
            calls.push(call);
        }
        calls
    }
}

/// Nine letters and digits, the only form that every chat template accepts.
fn new_id() -> String {
    const ALPHABET: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let random = RandomState::new().hash_one(());
    (0..9).map(|place| char::from(ALPHABET[(random / 62u64.pow(place) % 62) as usize])).collect()
}

fn too_deep(json: &[u8]) -> bool {
    if json.len() <= 2 * MAX_DEPTH || memchr::memchr2_iter(b'[', b'{', json).nth(MAX_DEPTH).is_none() {
        return false;
    }
    let (mut depth, mut quoted, mut escaped) = (0usize, false, false);
    json.iter().any(|byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => quoted = !quoted,
            b'[' | b'{' if !quoted => depth += 1,
            b']' | b'}' if !quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > MAX_DEPTH
    })
}
