//! A graph as it runs. One call takes a node's result to its change, its route and its payload.

use std::hash::RandomState;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::plain::Plain;
use crate::flows::change::{Change, Outcome, Trace, Writer};
use crate::flows::table::{Halt, Node, Table, Walk};
use crate::journal::{Error, lock};

pyo3::import_exception!(pyharness.errors, BudgetExceeded);
pyo3::import_exception!(pyharness.errors, LoopDetected);

/// Past this the field's own codec is asked, which refuses it.
const MAX_VALUE: usize = 16 << 20;

type Any<'py> = Bound<'py, PyAny>;
type Declared = (String, Vec<String>, Option<u64>, Option<String>, bool);

/// A `pyharness.flows.state.Field`.
#[derive(FromPyObject)]
struct Field {
    name: Py<PyString>,
    #[pyo3(attribute("name"))]
    key: String,
    plain: Option<Py<Plain>>,
    store: Py<PyAny>,
    load: Py<PyAny>,
    frozen: bool,
    frozen_items: bool,
    grows: bool,
}

/// A field at one position, in a form that no later change in place can reach.
struct Slot {
    /// The value if it is frozen, a tuple of its items if they are, and otherwise its JSON.
    kept: Py<PyAny>,
    /// The addresses of those items, which `kept` holds in place.
    items: Vec<usize>,
    trace: Trace,
}

impl Field {
    /// Leaves the value's JSON in `json`, and returns the value as its declared type has it.
    fn encode<'py>(&self, value: &Any<'py>, json: &mut Vec<u8>) -> PyResult<Any<'py>> {
        json.clear();
        let plain = self.plain.as_ref().is_some_and(|plain| plain.get().write(value, json).is_some());
        if plain && json.len() <= MAX_VALUE {
            return Ok(value.clone());
        }
        let (value, data): (Any, Bound<PyBytes>) =
            self.store.bind(value.py()).call1((value, value.py().None()))?.extract()?;
        json.clear();
        json.extend_from_slice(data.as_bytes());
        Ok(value)
    }

    /// `known` has the addresses of the value's first items.
    fn slot(&self, value: &Any, json: &[u8], trace: Trace, known: &[usize]) -> Slot {
        let kept = match value.cast::<PyList>() {
            _ if self.frozen => value.clone(),
            Ok(list) if self.frozen_items => list.to_tuple().into_any(),
            _ => PyBytes::new(value.py(), json).into_any(),
        };
        let mut items = Vec::new();
        if let Some(all) = kept.cast::<PyTuple>().ok().filter(|_| self.frozen_items) {
            items.reserve_exact(all.len());
            items.extend_from_slice(known);
            let rest = (known.len()..all.len()).filter_map(|at| all.get_borrowed_item(at).ok());
            items.extend(rest.map(|item| item.as_ptr().addr()));
        }
        Slot { kept: kept.unbind(), items, trace }
    }

    /// How many items `value` had at `old`, if it still begins with those very objects.
    fn kept_items(&self, old: &Slot, value: &Any) -> Option<usize> {
        let now = match (self.frozen_items, self.frozen) {
            (true, true) => value.cast_exact::<PyTuple>().ok()?.clone(),
            (true, false) => value.cast_exact::<PyList>().ok()?.to_tuple(),
            (false, _) => return None,
        };
        let mut pairs = now.iter_borrowed().zip(&old.items);
        let same = old.items.len() <= now.len() && pairs.all(|(item, &at)| item.as_ptr().addr() == at);
        same.then_some(old.items.len())
    }

    /// Writes what changed since `old`. Returns the value as its declared type has it, and its slot.
    fn compare<'py>(
        &self,
        key: &RandomState,
        old: &Slot,
        value: &Any<'py>,
        json: &mut Vec<u8>,
        writer: &mut Writer,
    ) -> PyResult<(Any<'py>, Slot)> {
        if let Some(count) = self.kept_items(old, value) {
            let items = value.cast::<pyo3::types::PySequence>()?;
            let added = items.get_slice(count, items.len()?)?.into_any();
            if added.is_empty()? {
                return Ok((value.clone(), old.copy(value.py())));
            }
            let checked = self.encode(&added, json)?;
            let value =
                if checked.is(&added) { value.clone() } else { items.get_slice(0, count)?.add(checked)? };
            writer.add(&self.key, &json[1..]);
            let slot = self.slot(&value, b"", old.trace.extended(&json[1..]), &old.items);
            return Ok((value, slot));
        }
        let value = self.encode(value, json)?;
        let (trace, change) = old.trace.compare(key, json, self.grows);
        match change {
            Change::Same => {}
            Change::Set => writer.set(&self.key, json),
            Change::Add(items) => writer.add(&self.key, items),
        }
        let slot = self.slot(&value, json, trace, &[]);
        Ok((value, slot))
    }
}

impl Slot {
    fn copy(&self, py: Python<'_>) -> Slot {
        Slot { kept: self.kept.clone_ref(py), items: self.items.clone(), trace: self.trace.clone() }
    }
}

#[pyclass(frozen, module = "pyharness._core")]
pub struct Machine {
    table: Table,
    routers: Vec<Option<Py<PyAny>>>,
    /// A `pyharness.flows.state.States`, with its class and its fields.
    states: Py<PyAny>,
    class: Py<PyAny>,
    fields: Vec<Field>,
    key: RandomState,
}

#[pymethods]
impl Machine {
    #[new]
    fn new(nodes: Vec<Declared>, routers: Vec<Option<Py<PyAny>>>, states: &Any) -> PyResult<Machine> {
        let nodes = nodes.into_iter().map(|(name, targets, max_visits, otherwise, polling)| Node {
            name,
            targets,
            max_visits,
            otherwise,
            polling,
        });
        Ok(Machine {
            table: Table::new(nodes.collect())?,
            routers,
            states: states.clone().unbind(),
            class: states.getattr("annotation")?.unbind(),
            fields: states.getattr("fields")?.extract()?,
            key: RandomState::new(),
        })
    }

    fn begin(this: &Bound<'_, Machine>, state: &Any) -> PyResult<Position> {
        let (machine, mut json, mut slots) = (this.get(), Vec::new(), Vec::new());
        for field in &machine.fields {
            let value = field.encode(&state.getattr(&field.name)?, &mut json)?;
            slots.push(field.slot(&value, &json, Trace::new(&machine.key, &json), &[]));
        }
        Ok(Position {
            run: Arc::new((this.clone().unbind(), Mutex::new(Walk::new(&machine.table)))),
            state: state.clone().unbind(),
            slots,
            node: 0,
            routed: true,
            // The first state is the caller's own, so a node gets a copy.
            taken: true.into(),
        })
    }

    fn advance<'py>(&self, state: Any<'py>, from: &Position) -> PyResult<(Position, Bound<'py, PyBytes>)> {
        let (py, mut state) = (state.py(), state);
        if !state.get_type().is(&self.class) {
            self.states.call_method1(py, intern!(py, "refuse"), (&state,))?;
        }
        let (mut writer, mut json, mut coerced) = (Writer::default(), Vec::with_capacity(512), Vec::new());
        let mut slots = Vec::with_capacity(self.fields.len());
        for (field, old) in self.fields.iter().zip(&from.slots) {
            let value = state.getattr(&field.name)?;
            if field.frozen && value.is(&old.kept) {
                slots.push(old.copy(py));
                continue;
            }
            let (checked, slot) = field.compare(&self.key, old, &value, &mut json, &mut writer)?;
            slots.push(slot);
            if !checked.is(&value) {
                coerced.push((field, checked));
            }
        }
        state = self.merge(state, coerced)?;
        // A node that has run is recorded whatever its router does. Routing again is a step of its own.
        let to = match self.route(from, &state) {
            Err(error) if from.routed && error.is_instance_of::<PyException>(py) => None,
            route => Some(route?),
        };
        let payload = PyBytes::new(py, &writer.finish(to.map(|to| self.table.name(to))));
        Ok((from.next(state, slots, to), payload))
    }

    fn replay(&self, py: Python<'_>, payload: &[u8], from: &Position) -> PyResult<Position> {
        let Outcome { mut set, mut add, to } = Outcome::read(payload)?;
        let (state, mut changes, mut slots) = (from.state.bind(py), Vec::new(), Vec::new());
        for (field, old) in self.fields.iter().zip(&from.slots) {
            let load = |json: &[u8]| field.load.bind(py).call1((PyBytes::new(py, json),));
            let (value, slot);
            if let Some(json) = set.remove(field.key.as_str()).map(|json| json.get().as_bytes()) {
                value = load(json)?;
                slot = field.slot(&value, json, Trace::new(&self.key, json), &[]);
            } else if let Some(json) = add.remove(field.key.as_str()).filter(|_| field.grows) {
                let (json, before) = (json.get().as_bytes(), state.getattr(&field.name)?);
                value = if json[0] == b'[' { before.add(load(json)?) } else { before.bitor(load(json)?) }?;
                let whole = match old.kept.bind(py).cast::<PyBytes>().map(|kept| kept.as_bytes()) {
                    Ok([start @ .., _]) if start.len() > 1 => [start, b",", &json[1..]].concat(),
                    _ => json.into(),
                };
                slot = field.slot(&value, &whole, old.trace.extended(&json[1..]), &[]);
            } else {
                slots.push(old.copy(py));
                continue;
            }
            slots.push(slot);
            changes.push((field, value));
        }
        let gone = |what, name: &str| Error::Unstorable(format!("the graph has no {what} called {name}"));
        if let Some(name) = set.keys().chain(add.keys()).next() {
            return Err(gone("field", name).into());
        }
        let to = to.map(|to| self.table.number(&to).ok_or_else(|| gone("node", &to))).transpose()?;
        let next = from.next(self.merge(state.clone(), changes)?, slots, to);
        next.taken.store(true, Ordering::Relaxed); // its unchanged fields may be the caller's own
        Ok(next)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.routers.iter().flatten().try_for_each(|router| visit.call(router))
    }
}

impl Machine {
    fn route(&self, from: &Position, state: &Any) -> PyResult<usize> {
        let to = match &self.routers[from.node] {
            None => self.table.only_target(from.node),
            Some(router) => {
                let chosen = router.bind(state.py()).call1((state,))?;
                let name = chosen.cast::<PyString>().cloned().or_else(|_| chosen.repr())?;
                self.table.check(from.node, name.to_str()?)?
            }
        };
        Ok(lock(&from.run.1).divert(&self.table, to))
    }

    fn merge<'py>(&self, state: Any<'py>, changes: Vec<(&Field, Any<'py>)>) -> PyResult<Any<'py>> {
        if changes.is_empty() {
            return Ok(state);
        }
        let (py, fields) = (state.py(), PyDict::new(state.py()));
        changes.into_iter().try_for_each(|(field, value)| fields.set_item(&field.name, value))?;
        self.states.bind(py).call_method1(intern!(py, "merge"), (state, fields))
    }
}

/// A state, and the node that it goes to. A position is a node's argument and is never changed, so an
/// outcome that comes late cannot disturb those after it.
#[pyclass(frozen, module = "pyharness._core")]
pub struct Position {
    run: Arc<(Py<Machine>, Mutex<Walk>)>,
    #[pyo3(get)]
    state: Py<PyAny>,
    slots: Vec<Slot>,
    /// The next node or, if its router failed, the last.
    node: usize,
    routed: bool,
    taken: AtomicBool,
}

#[pymethods]
impl Position {
    fn enter(&self) -> PyResult<Option<(usize, u64)>> {
        let (table, mut walk) = (&self.run.0.get().table, lock(&self.run.1));
        if self.node == table.end() {
            return Ok(None);
        }
        if !self.routed {
            return Ok(Some((table.end() + self.node, walk.visits(self.node) - 1)));
        }
        let state = self.slots.iter().fold(0, |hash, slot| crate::cycles::mix(hash, slot.trace.hash));
        match walk.enter(table, self.node, state) {
            Ok(visit) => Ok(Some((self.node, visit))),
            Err(Halt::Loop(text)) => Err(LoopDetected::new_err(text)),
            Err(Halt::Spent(text)) => Err(BudgetExceeded::new_err(text)),
        }
    }

    fn take<'py>(&self, py: Python<'py>) -> PyResult<Any<'py>> {
        let (machine, mut copies) = (self.run.0.get(), Vec::new());
        if self.taken.swap(true, Ordering::Relaxed) {
            for (field, slot) in machine.fields.iter().zip(&self.slots).filter(|(field, _)| !field.frozen) {
                let copy = match slot.kept.bind(py).cast::<PyTuple>() {
                    Ok(items) => items.to_list().into_any(),
                    Err(_) => field.load.bind(py).call1((&slot.kept,))?,
                };
                copies.push((field, copy));
            }
        }
        machine.merge(self.state.bind(py).clone(), copies)
    }
}

impl Position {
    fn next(&self, state: Any, slots: Vec<Slot>, to: Option<usize>) -> Position {
        let (node, routed) = (to.unwrap_or(self.node), to.is_some());
        Position { run: self.run.clone(), state: state.unbind(), slots, node, routed, taken: false.into() }
    }
}
