//! An auditor's check of one run: all that `Check` does, and that the index and the anchors agree with it.

use std::collections::HashMap;

use serde::Deserialize;

use super::archive::BusinessKey;
use super::check::{Check, Checked, Row, agree, fault};
use super::event::{self, Event};
use super::run::is_id;
use super::seal::Trust;

pub struct Audit {
    pub check: Check,
    trust: Trust,
    /// How many events the run had, and its head then, by each anchor that lists it.
    pub anchored: Vec<(u64, String)>,
    position: Option<i64>,
    /// The business keys that the run must hold and has not yet been seen to: by step, the event and the key.
    keys: HashMap<String, (u64, String)>,
}

#[derive(Deserialize)]
struct Opening {
    run_id: Option<String>,
    session: Option<String>,
}

#[derive(Deserialize)]
struct Joined {
    position: i64,
}

#[derive(Deserialize)]
struct Started {
    once: Option<String>,
}

fn fields<'a, T: Deserialize<'a>>(seq: u64, payload: &'a [u8]) -> Checked<T> {
    serde_json::from_slice(payload).or_else(|error| fault(seq, format!("its payload is malformed: {error}")))
}

impl Audit {
    pub fn new(row: Row, trust: Trust) -> Audit {
        Audit { check: Check::new(row), trust, anchored: Vec::new(), position: None, keys: HashMap::new() }
    }

    /// Takes more of the lines that follow the run's row in an archive.
    pub fn feed(&mut self, lines: &[u8]) -> Checked {
        for line in event::lines(lines) {
            if let Some(BusinessKey { business_key, step }) = BusinessKey::parse(line) {
                if self.check.row.erased {
                    return fault(None, "it was erased, and still holds a business key");
                }
                let path = step.split('@').next().unwrap_or_default();
                if self.keys.get(path).is_some_and(|(_, key)| *key == business_key) {
                    self.keys.remove(path);
                }
            } else if let Some(event) = self.check.line(line, &self.trust)? {
                self.event(&event)?;
            }
        }
        Ok(())
    }

    fn event(&mut self, event: &Event) -> Checked {
        let (row, chain) = (&self.check.row, &self.check.chain);
        if self.anchored.iter().any(|(events, head)| *events == chain.events && *head != chain.head()) {
            return fault(event.seq, "the run up to here is not the one that was anchored");
        }
        if event.seq == 0 {
            if !is_id(&row.id) {
                return fault(None, "its id is not 32 hex digits");
            }
            agree("name", row.name.as_str(), event.path)?;
            agree("created_us", row.created_us as u64, event.time_us)?;
        }
        let Some(payload) = event.payload else { return Ok(()) };
        match (event.kind, event.r#type) {
            ("run", _) if event.seq == 0 => {
                let Opening { run_id, session } = fields(event.seq, payload)?;
                agree("alias", &row.alias, &run_id)?;
                agree("session", &row.session, &session)?;
            }
            ("run", "joined") => self.position = Some(fields::<Joined>(event.seq, payload)?.position),
            (_, "started") if memchr::memmem::find(payload, b"\"once\"").is_some() => {
                let Started { once } = fields(event.seq, payload)?;
                self.keys.extend(once.map(|key| (event.path.to_owned(), (event.seq, key))));
            }
            // The write may not have happened, in which case another step may have taken its key.
            (_, "failed" | "fell_back" | "decided") => drop(self.keys.remove(event.path)),
            _ => {}
        }
        Ok(())
    }

    pub fn finish(&self) -> Checked {
        let (row, events) = (&self.check.row, self.check.chain.events);
        self.check.finish(&self.trust)?;
        agree("position", row.position, self.position)?;
        if let Some((seq, _)) = self.keys.values().min() {
            return fault(*seq, "the index has lost its business key, so the write could be repeated");
        }
        if row.erased {
            agree("alias", &row.alias, &None)?;
            agree("session", &row.session, &None)?;
        }
        match self.anchored.iter().find(|(anchored, _)| *anchored > events) {
            Some((anchored, _)) => {
                fault(events, format!("the run was rolled back: an anchor lists {anchored} events"))
            }
            None => Ok(()),
        }
    }
}
