//! A model's finished turn, and the form in which the journal keeps it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::messages::{Call, assistant_message, push_string};

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Usage {
    pub input: u32,
    pub output: u32,
    /// The part of `input` that the server's prompt cache held.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cached: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub estimated: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Debug, PartialEq)]
pub struct Reply {
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<Call>,
    /// The assistant message for later requests.
    pub message: Vec<u8>,
    pub usage: Usage,
    pub first_token_us: u64,
}

#[derive(Deserialize)]
struct Stored<'a> {
    #[serde(borrow)]
    message: &'a RawValue,
    usage: Usage,
    first_token_us: u64,
    #[serde(default)]
    reasoning: String,
    /// By call id, the model's own text where the message has `{}` in its place.
    #[serde(default)]
    bad_arguments: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub struct StoredMessage {
    pub content: Option<String>,
    #[serde(default)]
    pub tool_calls: Vec<StoredCall>,
}

#[derive(Deserialize)]
pub struct StoredCall {
    pub id: String,
    pub function: StoredFunction,
}

#[derive(Deserialize)]
pub struct StoredFunction {
    pub name: String,
    pub arguments: String,
}

impl Reply {
    pub fn new(text: String, reasoning: String, calls: Vec<Call>, usage: Usage, first_token_us: u64) -> Self {
        let message = assistant_message(&text, &calls);
        Self { text, reasoning, calls, message, usage, first_token_us }
    }

    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        let mut out = Vec::with_capacity(self.message.len() + self.reasoning.len() + 128);
        out.extend_from_slice(br#"{"message":"#);
        out.extend_from_slice(&self.message);
        out.extend_from_slice(br#","usage":"#);
        serde_json::to_writer(&mut out, &self.usage)?;
        out.extend_from_slice(br#","first_token_us":"#);
        serde_json::to_writer(&mut out, &self.first_token_us)?;
        if !self.reasoning.is_empty() {
            out.extend_from_slice(br#","reasoning":"#);
            push_string(&mut out, &self.reasoning);
        }
        let bad = self.calls.iter().filter(|call| !call.is_replayable());
        let bad: BTreeMap<_, _> = bad.map(|call| (&call.id, &call.arguments)).collect();
        if !bad.is_empty() {
            out.extend_from_slice(br#","bad_arguments":"#);
            serde_json::to_writer(&mut out, &bad)?;
        }
        out.push(b'}');
        Ok(out)
    }

    pub fn decode(bytes: &[u8]) -> serde_json::Result<Self> {
        let mut stored: Stored = serde_json::from_slice(bytes)?;
        let message: StoredMessage = serde_json::from_str(stored.message.get())?;
        let calls = message.tool_calls.into_iter().map(|StoredCall { id, function }| {
            let arguments = stored.bad_arguments.remove(&id).unwrap_or(function.arguments);
            Call { id, name: function.name, arguments }
        });
        Ok(Self {
            text: message.content.unwrap_or_default(),
            calls: calls.collect(),
            reasoning: stored.reasoning,
            message: stored.message.get().into(),
            usage: stored.usage,
            first_token_us: stored.first_token_us,
        })
    }
}
