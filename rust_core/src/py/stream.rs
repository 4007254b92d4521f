//! Bindings for requests, responses and messages.

use std::borrow::Cow;
use std::io::Write;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyMapping, PySequence, PyString, PyTuple};

use crate::stream::history::{Fault, History};
use crate::stream::messages::{self, Call};
use crate::stream::think::Tags;
use crate::stream::{Failure, reader, reply};

pyo3::import_exception!(pyharness.errors, UsageError);

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, eq, module = "pyharness._core")]
#[derive(PartialEq)]
pub struct Reply(reply::Reply);

#[pymethods]
impl Reply {
    #[getter]
    fn text(&self) -> &str {
        &self.0.text
    }

    #[getter]
    fn reasoning(&self) -> &str {
        &self.0.reasoning
    }

    #[getter]
    fn calls(&self) -> Vec<(&str, &str, &str)> {
        self.0.calls.iter().map(|call| (&call.id[..], &call.name[..], &call.arguments[..])).collect()
    }

    #[getter]
    fn message(&self) -> &[u8] {
        &self.0.message
    }

    #[getter]
    fn input_tokens(&self) -> u32 {
        self.0.usage.input
    }

    #[getter]
    fn output_tokens(&self) -> u32 {
        self.0.usage.output
    }

    #[getter]
    fn cached_tokens(&self) -> u32 {
        self.0.usage.cached
    }

    #[getter]
    fn estimated(&self) -> bool {
        self.0.usage.estimated
    }

    #[getter]
    fn first_token_us(&self) -> u64 {
        self.0.first_token_us
    }

    fn encode(&self) -> PyResult<Vec<u8>> {
        self.0.encode().map_err(not_a_reply)
    }

    #[staticmethod]
    fn decode(data: &[u8]) -> PyResult<Self> {
        reply::Reply::decode(data).map(Self).map_err(not_a_reply)
    }
}

fn not_a_reply(error: serde_json::Error) -> PyErr {
    PyValueError::new_err(format!("not a model's reply: {error}"))
}

#[pyclass(module = "pyharness._core")]
struct Reader(reader::Reader);

impl Reader {
    fn tell(&mut self, listener: Option<&Object>) -> PyResult<bool> {
        if let Some(listener) = listener {
            let (py, fresh) = (listener.py(), self.0.fresh());
            if !fresh.reasoning.is_empty() {
                listener.call_method1(intern!(py, "reasoning"), (fresh.reasoning,))?;
            }
            if !fresh.text.is_empty() {
                listener.call_method1(intern!(py, "text"), (fresh.text,))?;
            }
            if fresh.calls_begin {
                listener.call_method0(intern!(py, "calls_begin"))?;
            }
        }
        Ok(self.0.settled)
    }
}

#[pymethods]
impl Reader {
    #[new]
    #[pyo3(signature = (request_size=0, max_tokens=None, think_tags="paired", new_call_ids=false))]
    fn new(request_size: usize, max_tokens: Option<u32>, think_tags: &str, new_call_ids: bool) -> Self {
        let tags = match think_tags {
            "open" => Tags::Open,
            "json" => Tags::BeforeJson,
            "off" => Tags::Off,
            _ => Tags::Paired,
        };
        Self(reader::Reader::new(reader::Options { request_size, max_tokens, tags, new_call_ids }))
    }

    fn skip_framing(&mut self, status: u16, retry_after: Option<String>) {
        self.0.skip_framing(status, retry_after);
    }

    fn feed(&mut self, data: &[u8], listener: Option<&Object>) -> PyResult<bool> {
        self.0.feed(data);
        self.tell(listener)
    }

    fn close(&mut self, cleanly: bool, listener: Option<&Object>) -> PyResult<()> {
        self.0.close(cleanly);
        self.tell(listener).map(drop)
    }

    fn take_reply(&mut self) -> Option<Reply> {
        self.0.take_reply().map(Reply)
    }

    #[getter]
    fn failure(&self) -> Option<(&str, &str)> {
        Some(match self.0.failure.as_ref()? {
            Failure::Refused(body) => ("refused", body),
            Failure::Cut(why) => ("cut", why),
            Failure::Malformed(why) => ("malformed", why),
            Failure::Truncated(why) => ("truncated", why),
            Failure::Empty => ("empty", ""),
        })
    }

    #[getter]
    fn status(&self) -> u16 {
        self.0.status()
    }

    #[getter]
    fn retry_after(&self) -> Option<&str> {
        self.0.retry_after()
    }

    #[getter]
    fn document(&self) -> &[u8] {
        self.0.document()
    }

    #[getter]
    fn received(&self) -> usize {
        self.0.received
    }

    #[getter]
    fn ended(&self) -> bool {
        self.0.ended()
    }

    #[getter]
    fn keep_alive(&self) -> bool {
        self.0.keep_alive()
    }

    #[getter]
    fn is_ollama(&self) -> bool {
        self.0.is_ollama()
    }
}

#[pyfunction]
fn chat_request<'py>(
    py: Python<'py>,
    head: &[u8],
    messages: &Bound<PyList>,
    fields: &Bound<PyList>,
) -> PyResult<Bound<'py, PyBytes>> {
    let mut owners = Vec::with_capacity(messages.len() + fields.len());
    for item in messages.iter().chain(fields) {
        owners.push(item.cast_into::<PyBytes>()?);
    }
    let slices: Vec<&[u8]> = owners.iter().map(|bytes| bytes.as_bytes()).collect();
    let (messages, fields) = slices.split_at(messages.len());
    let body = messages::body(messages, fields);
    let size: usize = body.iter().map(|piece| piece.len()).sum();
    let length = if head.is_empty() { String::new() } else { format!("Content-Length: {size}\r\n\r\n") };
    PyBytes::new_with(py, head.len() + length.len() + size, |mut out| {
        Ok([head, length.as_bytes()].iter().chain(&body).try_for_each(|piece| out.write_all(piece))?)
    })
}

#[pyfunction]
fn text_message(role: &str, text: &Bound<PyString>) -> Vec<u8> {
    messages::text_message(role, &text.to_string_lossy())
}

#[pyfunction]
fn tool_message(call_id: &str, content: &Bound<PyString>) -> Vec<u8> {
    messages::tool_message(call_id, &content.to_string_lossy())
}

#[pyfunction]
fn encode_history<'py>(messages: &Object<'py>) -> PyResult<Bound<'py, PyList>> {
    if messages.cast::<PySequence>().is_err() || messages.is_instance_of::<PyString>() {
        return Err(UsageError::new_err("history must be a list of messages, each a dict with a role"));
    }
    let usage = |(at, what): Fault| UsageError::new_err(format!("history[{at}]: {what}"));
    let mut history = History::default();
    for (at, message) in messages.try_iter()?.enumerate() {
        let added = add_message(&mut history, at, &message?);
        added.unwrap_or_else(|error| Err((at, error.value(messages.py()).to_string()))).map_err(usage)?;
    }
    PyList::new(messages.py(), history.finish().map_err(usage)?)
}

/// The outer error is a message of the wrong shape; the inner one, a message out of place.
fn add_message(history: &mut History, at: usize, message: &Object) -> PyResult<Result<(), Fault>> {
    let py = message.py();
    let (role, content) = (field(message, intern!(py, "role"))?, field(message, intern!(py, "content"))?);
    Ok(match &*string(&role, "role")? {
        "system" | "developer" => {
            history.system(&text(&content)?);
            Ok(())
        }
        "user" => history.user(match text(&content) {
            Ok(text) => messages::text_message("user", &text),
            // Pictures and sound go to the server as they are.
            Err(_) if is_list(&content) => {
                format!(r#"{{"role":"user","content":{}}}"#, json(&content)?).into()
            }
            Err(error) => return Err(error),
        }),
        "assistant" => {
            let calls = field(message, intern!(py, "tool_calls"))?;
            let calls = match calls.is_none() {
                true => Vec::new(),
                false => calls.try_iter()?.map(|item| call(&item?)).collect::<PyResult<_>>()?,
            };
            history.assistant(at, &text(&content)?, calls)
        }
        "tool" => {
            let id = field(message, intern!(py, "tool_call_id"))?;
            history.result(at, &string(&id, "tool_call_id")?, &text(&content)?)
        }
        other => Err((at, format!("unknown role {other:?}; use system, user, assistant or tool"))),
    })
}

fn call(item: &Object) -> PyResult<Call> {
    let py = item.py();
    let function = field(item, intern!(py, "function"))?;
    let arguments = field(&function, intern!(py, "arguments"))?;
    Ok(Call {
        id: string(&field(item, intern!(py, "id"))?, "a tool call's id")?.into_owned(),
        name: string(&field(&function, intern!(py, "name"))?, "a tool call's name")?.into_owned(),
        arguments: match arguments.cast::<PyString>() {
            Ok(text) => text.to_string_lossy().into_owned(),
            Err(_) => json(&arguments)?,
        },
    })
}

/// The value under `key`, or `None`.
fn field<'py>(mapping: &Object<'py>, key: &Bound<'py, PyString>) -> PyResult<Object<'py>> {
    if let Ok(dict) = mapping.cast::<PyDict>() {
        Ok(dict.get_item(key)?.unwrap_or_else(|| key.py().None().into_bound(key.py())))
    } else if mapping.cast::<PyMapping>().is_ok() {
        mapping.call_method1("get", (key,))
    } else {
        Err(PyValueError::new_err(format!(
            "expected a dict with {key:?}, not {}",
            mapping.get_type().name()?
        )))
    }
}

fn string<'a>(value: &'a Object, what: &str) -> PyResult<Cow<'a, str>> {
    match value.cast::<PyString>() {
        Ok(text) => Ok(text.to_string_lossy()),
        Err(_) => {
            Err(PyValueError::new_err(format!("{what} must be text, not {}", value.get_type().name()?)))
        }
    }
}

fn is_list(value: &Object) -> bool {
    value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>()
}

/// Content as one string, since some servers make a message of each part.
fn text<'a>(content: &'a Object) -> PyResult<Cow<'a, str>> {
    if content.is_none() {
        return Ok("".into());
    } else if content.is_instance_of::<PyString>() || !is_list(content) {
        return string(content, "content");
    }
    let part = |part: PyResult<Object>| {
        Ok(string(&field(&part?, intern!(content.py(), "text"))?, "each part of the content")?.into_owned())
    };
    Ok(content.try_iter()?.map(part).collect::<PyResult<Vec<_>>>()?.join("\n").into())
}

fn json(value: &Object) -> PyResult<String> {
    let options = PyDict::new(value.py());
    options.set_item("separators", (",", ":"))?;
    options.set_item("ensure_ascii", false)?;
    options.set_item("allow_nan", false)?;
    let encoded = value.py().import("json")?.call_method("dumps", (value,), Some(&options))?;
    Ok(string(&encoded, "JSON")?.into_owned())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Reader>()?;
    module.add_class::<Reply>()?;
    module.add_function(wrap_pyfunction!(chat_request, module)?)?;
    module.add_function(wrap_pyfunction!(encode_history, module)?)?;
    module.add_function(wrap_pyfunction!(text_message, module)?)?;
    module.add_function(wrap_pyfunction!(tool_message, module)?)
}
