//! Work on whole runs: copying them out, copying them in, and erasing them.

use super::connect::{READ, execute, select, transaction};
use super::read::{Held, Reader};
use super::write::Writer;
use crate::journal::archive::{self, BusinessKey};
use crate::journal::seal::Signer;
use crate::journal::{Error, PAGE, Result};

/// What is erased together: a session, or else a run that has none.
pub type Subject = (Option<String>, Option<String>);

impl Reader<'_> {
    /// Gives `sink` a subject's runs, or all of them, in order of id and as of one moment, in pages of lines.
    pub fn dump(&self, (session, run): &Subject, mut sink: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let filter = match (session, run) {
            (Some(_), _) => "session = ?2",
            (_, Some(_)) => "id = ?2",
            _ => "?2 IS NULL",
        };
        let (subject, mut page) = (session.as_ref().or(run.as_ref()), Vec::new());
        let mut spill =
            |page: &mut Vec<u8>, size| if page.len() < size { Ok(()) } else { sink(&std::mem::take(page)) };
        transaction(self.db, READ, || {
            let (clause, mut after) =
                (format!("WHERE id >= ?1 AND {filter} ORDER BY id LIMIT 512"), String::new());
            loop {
                let rows = self.rows(&clause, (&after, subject))?;
                let Some(last) = rows.last() else { break };
                after = format!("{}\0", last.row.id);
                for Held { row, .. } in &rows {
                    archive::push_object(&mut page, row);
                    self.push_lines(&row.id, &mut page, |page| spill(page, PAGE))?;
                    let sql = "SELECT key, step FROM business_keys WHERE run = ?1 ORDER BY key";
                    for (business_key, step) in select(self.db, sql, [&row.id])? {
                        archive::push_object(&mut page, &BusinessKey { business_key, step });
                    }
                }
            }
            spill(&mut page, 1)?;
            if subject.is_none() { self.check_the_rest() } else { Ok(()) }
        })
    }

    /// Finds what no run's lines can show: rows that belong to no run, and damage to SQLite's own indexes.
    fn check_the_rest(&self) -> Result<()> {
        let sql = "SELECT run FROM (SELECT run FROM segments UNION ALL SELECT run FROM business_keys)
                   WHERE run NOT IN (SELECT id FROM runs) LIMIT 1";
        if let Some((run,)) = select::<(String,)>(self.db, sql, [])?.pop() {
            return Err(Error::Broken(format!(
                "run {run} has rows in the store, and is missing from the index"
            )));
        }
        match select::<(String,)>(self.db, "PRAGMA integrity_check(1)", [])?.pop() {
            Some((fault,)) if fault != "ok" => Err(Error::Broken(format!("the store is damaged: {fault}"))),
            _ => Ok(()),
        }
    }

    /// The subjects with no event since `before_us`.
    pub fn expired(&self, before_us: i64) -> Result<Vec<Subject>> {
        let sql = "SELECT session, NULL FROM runs WHERE session IS NOT NULL GROUP BY session HAVING max(updated_us) < ?1
                   UNION ALL SELECT NULL, id FROM runs WHERE session IS NULL AND NOT erased AND updated_us < ?1";
        select(self.db, sql, [before_us])
    }

    /// Empties the log, which is the one place where erased bytes outlast their commit: in the database,
    /// `secure_delete` zeroes all that is freed or moved. False if a reader still needs the log.
    pub fn sweep(&self) -> Result<bool> {
        // Every writer waits while this does.
        self.db.execute_batch("PRAGMA busy_timeout = 20")?;
        let (busy, ..): (bool, i64, i64) = select(self.db, "PRAGMA wal_checkpoint(TRUNCATE)", [])?.remove(0);
        Ok(!busy)
    }
}

impl Writer<'_> {
    /// Adds a verified run of an archive. Returns false if the store has exactly that run already.
    pub fn load(&self, text: &[u8]) -> Result<bool> {
        let (row, segments, keys) = archive::split(text)?;
        let clash =
            |what| Error::Conflict(format!("run {} cannot be imported: the store has {what}", row.id));
        if let Some(held) = self.0.rows("WHERE id = ?1", [&row.id])?.pop() {
            return if held.row == row {
                Ok(false)
            } else {
                Err(clash("an earlier, a later or an erased copy of it"))
            };
        }
        self.insert(&row, None, false).map_err(|error| match error {
            Error::Conflict(_) => clash("another run with its alias or its place in the session"),
            other => other,
        })?;
        segments.iter().try_for_each(|(data, seal)| self.segment(&row.id, data, seal.as_deref()))?;
        for BusinessKey { business_key, step } in keys {
            if self.reserve(&business_key, &(row.id.clone(), step), None)?.0 != row.id {
                return Err(clash("another run with one of its business keys"));
            }
        }
        Ok(true)
    }

    /// Returns how many runs were erased. With `before_us`, a subject that is in use or newer is passed over.
    pub fn erase(
        &self,
        (session, run): &Subject,
        before_us: Option<i64>,
        signer: Option<&Signer>,
    ) -> Result<usize> {
        let db = self.0.db;
        let runs = self.0.rows("WHERE (session = ?1 OR id = ?2) AND NOT erased", (session, run))?;
        if before_us.is_some_and(|before| runs.iter().any(|held| held.live || held.row.updated_us >= before))
        {
            return Ok(0);
        }
        if let Some(Held { row, .. }) = runs.iter().find(|held| held.live) {
            return Err(Error::Conflict(format!(
                "run {} has a live owner; erase it when it has ended",
                row.id
            )));
        }
        let reason = if before_us.is_some() { "retention" } else { "request" };
        for Held { row, epoch, .. } in &runs {
            let (row, (data, seal)) = archive::erasure(row.clone(), &self.0.lines(&row.id)?, reason, signer)?;
            for (cursor, data) in
                select::<(i64, Vec<u8>)>(db, "SELECT cursor, data FROM segments WHERE run = ?1", [&row.id])?
            {
                execute(
                    db,
                    "UPDATE segments SET data = ?2 WHERE cursor = ?1",
                    (cursor, archive::strip(&data)?),
                )?;
            }
            self.update(&row, *epoch, Some((None, false)))?;
            self.segment(&row.id, &data, seal.as_deref())?;
            execute(
                db,
                "UPDATE runs SET alias = NULL, session = NULL, erased = 1, epoch = epoch + 1 WHERE id = ?1",
                [&row.id],
            )?;
            execute(db, "DELETE FROM business_keys WHERE run = ?1", [&row.id])?;
        }
        Ok(runs.len())
    }
}
