//! Changes, each inside a transaction that holds SQLite's write lock. A `Conflict` is always found before
//! the first row changes, so one run's conflict needs no rollback and cannot fail the others.

use std::sync::Arc;

use rusqlite::params;

use super::connect::{execute, select};
use super::read::{Held, Reader};
use crate::journal::check::Row;
use crate::journal::outbox::Outbox;
use crate::journal::run::{Batch, Journal, check_indexed};
use crate::journal::{Error, Result};

/// A run and the path of one of its steps.
pub type Step = (String, String);

pub struct Writer<'a>(pub Reader<'a>);

impl Writer<'_> {
    pub fn store(&self, batch: &Batch) -> Result<()> {
        let (Reader { db, owner }, row) = (&self.0, &batch.row);
        if batch.data.is_empty() {
            return self.release(&row.id, batch.epoch);
        }
        let mut rivals = Vec::new();
        if let Some(join) = batch.join {
            let sql = "SELECT id FROM runs WHERE session = ?1 AND position = ?2";
            if let Some((other,)) = select::<(String,)>(db, sql, (&row.session, row.position))?.pop() {
                return Err(Error::Conflict(format!(
                    "run {other} took this turn of the session first; try again"
                )));
            }
            rivals = self.rivals(row, join.steal)?;
        }
        let owner = (!batch.release).then_some(owner.id.as_str());
        if batch.first == 0 {
            self.insert(row, owner, batch.executing)?;
        } else {
            self.update(row, batch.epoch, batch.moved.then_some((owner, batch.executing)))?;
        }
        rivals.iter().try_for_each(|run| self.hand_over(run, None, false))?;
        self.segment(&row.id, &batch.data, batch.seal.as_deref())
    }

    /// Adds a run to the index. Its segment must be the next one stored.
    pub fn insert(&self, row: &Row, owner: Option<&str>, executing: bool) -> Result<()> {
        let sql = "INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, 0, ?14,
                   (SELECT ifnull(max(cursor), 0) + 1 FROM segments)) ON CONFLICT DO NOTHING";
        let Row { id, alias, name, status, session, position, created_us, updated_us, events, head, .. } =
            row;
        let values = params![
            id,
            alias,
            name,
            status,
            session,
            position,
            created_us,
            updated_us,
            events,
            head,
            row.erased,
            row.pending,
            owner,
            executing
        ];
        match execute(self.0.db, sql, values)? {
            0 => Err(Error::Conflict("another run has this run id already".into())),
            _ => Ok(()),
        }
    }

    /// Changes a run's row, unless it has had another owner since `epoch`. Its segment must come next.
    ///
    /// Naming a column rewrites its indexes, so most are set only if the run has `moved`, to this owner
    /// and to executing or not.
    pub fn update(&self, row: &Row, epoch: i64, moved: Option<(Option<&str>, bool)>) -> Result<()> {
        let (db, Row { id, status, position, updated_us, events, head, .. }) = (self.0.db, row);
        let sql = "UPDATE runs SET updated_us = ?3, events = ?4, head = ?5,
                   version = (SELECT max(cursor) + 1 FROM segments) WHERE id = ?1 AND epoch = ?2";
        if execute(db, sql, (id, epoch, updated_us, events, head))? == 0 {
            return Err(Error::Conflict(format!("run {id} has been taken over by another owner")));
        }
        let Some((owner, executing)) = moved else { return Ok(()) };
        let sql = "UPDATE runs SET status = ?2, position = ?3, owner = ?4, executing = ?5, pending = ?6
                   WHERE id = ?1";
        execute(db, sql, (id, status, position, owner, executing, row.pending)).map(drop)
    }

    pub fn segment(&self, run: &str, data: &[u8], seal: Option<&str>) -> Result<()> {
        execute(self.0.db, "INSERT INTO segments (run, seal, data) VALUES (?1, ?2, ?3)", (run, seal, data))
            .map(drop)
    }

    pub fn release(&self, run: &str, epoch: i64) -> Result<()> {
        let sql = "UPDATE runs SET owner = NULL, executing = 0 WHERE id = ?1 AND epoch = ?2";
        execute(self.0.db, sql, (run, epoch)).map(drop)
    }

    pub fn claim(
        &self,
        outbox: &Arc<Outbox>,
        run: &str,
        foreground: bool,
        steal: bool,
    ) -> Result<Arc<Journal>> {
        let unknown = || Error::Usage(format!("this store has no run {run:?}"));
        let Held { row, live, epoch } = self.0.find(run)?.ok_or_else(unknown)?;
        let me = self.0.owner.id.as_str();
        let ours = || self.0.rows("WHERE id = ?1 AND owner = ?2", (&row.id, me));
        if live && (!steal || !ours()?.is_empty()) {
            return Err(Error::Conflict(format!("run {} has a live owner; wait for it to finish", row.id)));
        }
        if foreground {
            self.rivals(&row, steal)?.iter().try_for_each(|run| self.hand_over(run, None, false))?;
        }
        self.hand_over(&row.id, Some(me), foreground && row.position.is_some())?;
        let lines = self.0.lines(&row.id)?;
        Journal::adopt(outbox, row, &lines, epoch + 1, foreground)
    }

    /// The runs of a session that other owners were executing, which must be fenced off.
    fn rivals(&self, of: &Row, steal: bool) -> Result<Vec<String>> {
        let clause =
            "INDEXED BY runs_executing WHERE session = ?1 AND executing AND owner <> ?2 AND id <> ?3";
        let rivals = self.0.rows(clause, (&of.session, &self.0.owner.id, &of.id))?;
        match rivals.iter().find(|rival| rival.live && !steal) {
            Some(Held { row, .. }) => Err(Error::Conflict(format!(
                "another owner is executing run {} of this session; wait for it to finish",
                row.id
            ))),
            None => Ok(rivals.into_iter().map(|rival| rival.row.id).collect()),
        }
    }

    /// The owner before can store nothing after this.
    pub fn hand_over(&self, run: &str, owner: Option<&str>, executing: bool) -> Result<()> {
        let sql = "UPDATE runs SET owner = ?2, executing = ?3, epoch = epoch + 1 WHERE id = ?1";
        execute(self.0.db, sql, (run, owner, executing)).map(drop)
    }

    pub fn reserve(&self, key: &str, (run, step): &Step, replacing: Option<&Step>) -> Result<Step> {
        check_indexed("business key", key)?;
        // A key without its run could never be erased.
        if self.0.rows("WHERE id = ?1 AND NOT erased", [run])?.is_empty() {
            return Err(Error::Conflict(format!(
                "run {run} is not in the store, so it can hold no business key"
            )));
        }
        match select::<Step>(self.0.db, "SELECT run, step FROM business_keys WHERE key = ?1", [key])?.pop() {
            Some(holder) if Some(&holder) != replacing => Ok(holder),
            _ => {
                execute(self.0.db, "REPLACE INTO business_keys VALUES (?1, ?2, ?3)", (key, run, step))?;
                Ok((run.clone(), step.clone()))
            }
        }
    }
}
