//! An auditor's check of one run: all that `Check` does, and that the index and the anchors agree with it.

use serde::Deserialize;

use super::archive::BusinessKey;
use super::check::{Check, Checked, Row, agree, fault};
use super::event::{self, Event};
use super::seal::Trust;

pub struct Audit {
    pub check: Check,
    trust: Trust,
    /// How many events the run had, and its head then, by each anchor that lists it.
    pub anchored: Vec<(u64, String)>,
    position: Option<i64>,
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

impl Audit {
    pub fn new(row: Row, trust: Trust) -> Audit {
        Audit { check: Check::new(row), trust, anchored: Vec::new(), position: None }
    }

    /// Takes more of the lines that follow the run's row in an archive.
    pub fn feed(&mut self, lines: &[u8]) -> Checked {
        for line in event::lines(lines) {
            if BusinessKey::parse(line).is_some() {
                if self.check.row.erased {
                    return fault(None, "it was erased, and still holds a business key");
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
        let malformed = |error| fault(event.seq, format!("its payload is malformed: {error}"));
        if event.seq == 0 {
            agree("name", row.name.as_str(), event.path)?;
            agree("created_us", row.created_us as u64, event.time_us)?;
        }
        match (event.seq, event.kind, event.r#type, event.payload) {
            (0, .., Some(payload)) => {
                serde_json::from_slice(payload).map_or_else(malformed, |opening: Opening| {
                    agree("alias", &row.alias, &opening.run_id)?;
                    agree("session", &row.session, &opening.session)
                })
            }
            (_, "run", "joined", Some(payload)) => {
                serde_json::from_slice(payload).map_or_else(malformed, |Joined { position }| {
                    self.position = Some(position);
                    Ok(())
                })
            }
            _ => Ok(()),
        }
    }

    pub fn finish(&self) -> Checked {
        let (row, events) = (&self.check.row, self.check.chain.events);
        self.check.finish(&self.trust)?;
        agree("position", row.position, self.position)?;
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
