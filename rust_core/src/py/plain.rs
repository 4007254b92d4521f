//! Encodes a value that is, all the way down, exactly of a plain declared type.
//!
//! Such a value is known to come back as it went. For any other this gives up, and the caller must check.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple, PyType};

const MAX_DEPTH: usize = 64;

enum Form {
    /// Any of JSON's types.
    Json,
    Str,
    Int,
    Float,
    Bool,
    Optional(Box<Form>),
    Tuple(Box<Form>),
    List(Box<Form>),
    Dict(Box<Form>),
    /// A dataclass, with each field's name, and its key as JSON.
    Record(Py<PyType>, Vec<(Py<PyString>, String, Form)>),
}

#[pyclass(frozen, module = "pyharness._core")]
pub struct Plain(Form);

#[pymethods]
impl Plain {
    #[new]
    fn new(form: &Bound<'_, PyAny>) -> PyResult<Plain> {
        Form::new(form).map(Plain)
    }

    fn dump<'py>(&self, value: &Bound<'py, PyAny>) -> Option<Bound<'py, PyBytes>> {
        let mut out = Vec::with_capacity(512);
        self.write(value, &mut out).map(|()| PyBytes::new(value.py(), &out))
    }
}

impl Plain {
    pub fn write(&self, value: &Bound<'_, PyAny>, out: &mut Vec<u8>) -> Option<()> {
        self.0.write(value, out, 0)
    }
}

impl Form {
    fn new(form: &Bound<'_, PyAny>) -> PyResult<Form> {
        let (kind, inner): (Bound<'_, PyAny>, Bound<'_, PyAny>) = form.extract()?;
        if let Ok(class) = kind.cast::<PyType>() {
            let fields: Vec<(String, Bound<'_, PyAny>)> = inner.extract()?;
            let fields = fields.iter().map(|(name, form)| {
                Ok((PyString::intern(form.py(), name).unbind(), format!("\"{name}\":"), Form::new(form)?))
            });
            return Ok(Form::Record(class.clone().unbind(), fields.collect::<PyResult<_>>()?));
        }
        let inner = || Form::new(&inner).map(Box::new);
        Ok(match kind.extract()? {
            "str" => Form::Str,
            "int" => Form::Int,
            "float" => Form::Float,
            "bool" => Form::Bool,
            "optional" => Form::Optional(inner()?),
            "tuple" => Form::Tuple(inner()?),
            "list" => Form::List(inner()?),
            "dict" => Form::Dict(inner()?),
            _ => Form::Json,
        })
    }

    fn write(&self, value: &Bound<'_, PyAny>, out: &mut Vec<u8>, depth: usize) -> Option<()> {
        let deeper = Some(depth + 1).filter(|&depth| depth <= MAX_DEPTH)?;
        match self {
            Form::Json | Form::Optional(_) if value.is_none() => out.extend_from_slice(b"null"),
            Form::Json if value.is_exact_instance_of::<PyList>() => list(self, value, out, deeper)?,
            Form::Json if value.is_exact_instance_of::<PyDict>() => dict(self, value, out, deeper)?,
            Form::Json => [Form::Str, Form::Int, Form::Float, Form::Bool]
                .iter()
                .find_map(|form| form.write(value, out, depth))?,
            Form::Str => text(value.cast_exact::<PyString>().ok()?.to_str().ok()?, out)?,
            Form::Int => json(&value.cast_exact::<PyInt>().ok()?.extract::<i64>().ok()?, out)?,
            Form::Float => {
                json(&Some(value.cast_exact::<PyFloat>().ok()?.value()).filter(|x| x.is_finite())?, out)?
            }
            Form::Bool => json(&value.cast_exact::<PyBool>().ok()?.is_true(), out)?,
            Form::Optional(form) => form.write(value, out, depth)?,
            Form::Tuple(form) => {
                let items = value.cast_exact::<PyTuple>().ok()?.iter_borrowed();
                joined(b"[]", items, out, |item, out| form.write(&item, out, deeper))?;
            }
            Form::List(form) => list(form, value, out, deeper)?,
            Form::Dict(form) => dict(form, value, out, deeper)?,
            Form::Record(class, fields) => {
                value.get_type().is(class).then_some(())?;
                joined(b"{}", fields.iter(), out, |(name, key, form), out| {
                    out.extend_from_slice(key.as_bytes());
                    form.write(&value.getattr(name).ok()?, out, deeper)
                })?;
            }
        }
        Some(())
    }
}

fn list(form: &Form, value: &Bound<'_, PyAny>, out: &mut Vec<u8>, depth: usize) -> Option<()> {
    joined(b"[]", value.cast_exact::<PyList>().ok()?.iter(), out, |item, out| form.write(&item, out, depth))
}

fn dict(form: &Form, value: &Bound<'_, PyAny>, out: &mut Vec<u8>, depth: usize) -> Option<()> {
    joined(b"{}", value.cast_exact::<PyDict>().ok()?.iter(), out, |(key, item), out| {
        Form::Str.write(&key, out, 0)?;
        out.push(b':');
        form.write(&item, out, depth)
    })
}

fn joined<T>(
    brackets: &[u8; 2],
    items: impl Iterator<Item = T>,
    out: &mut Vec<u8>,
    write: impl Fn(T, &mut Vec<u8>) -> Option<()>,
) -> Option<()> {
    out.push(brackets[0]);
    for (position, item) in items.enumerate() {
        if position > 0 {
            out.push(b',');
        }
        write(item, out)?;
        (out.len() <= crate::journal::event::MAX_PAYLOAD).then_some(())?;
    }
    out.push(brackets[1]);
    Some(())
}

/// Most text needs no escapes, which a scan with no early exit finds many bytes at a time.
fn text(text: &str, out: &mut Vec<u8>) -> Option<()> {
    if text.bytes().fold(false, |found, byte| found | (byte < b' ') | (byte == b'"') | (byte == b'\\')) {
        return json(&text, out);
    }
    out.reserve(text.len() + 8);
    out.push(b'"');
    out.extend_from_slice(text.as_bytes());
    out.push(b'"');
    Some(())
}

fn json(value: &impl serde::Serialize, out: &mut Vec<u8>) -> Option<()> {
    serde_json::to_writer(out, value).ok()
}
