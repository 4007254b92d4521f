//! Queries. Each is answered from an index, so its cost follows the answer and not the store.

use rusqlite::{Connection, Params};

use super::connect::{READ, select, transaction};
use super::owner::Owner;
use crate::journal::archive::{self, Segment};
use crate::journal::check::Row;
use crate::journal::{PAGE, Result};

pub struct Reader<'a> {
    pub db: &'a Connection,
    pub owner: &'a Owner,
}

/// A row of the index, and who holds the run.
pub struct Held {
    pub row: Row,
    pub live: bool,
    pub epoch: i64,
}

impl Reader<'_> {
    /// Whether the store began signed, and still is.
    pub fn is_signed(&self) -> Result<bool> {
        let sql = "SELECT (SELECT seal FROM segments ORDER BY cursor LIMIT 1) IS NOT NULL
            AND (SELECT seal FROM segments ORDER BY cursor DESC LIMIT 1) IS NOT NULL";
        Ok(self.db.query_row(sql, [], |row| row.get(0))?)
    }

    /// The runs that `clause` selects.
    pub fn rows(&self, clause: &str, params: impl Params) -> Result<Vec<Held>> {
        let mut query = self.db.prepare_cached(&format!("SELECT * FROM runs {clause}"))?;
        let rows = query.query_map(params, |at| {
            let row = Row {
                id: at.get(0)?,
                alias: at.get(1)?,
                name: at.get(2)?,
                status: at.get(3)?,
                session: at.get(4)?,
                position: at.get(5)?,
                created_us: at.get(6)?,
                updated_us: at.get(7)?,
                events: at.get(8)?,
                head: at.get(9)?,
                erased: at.get(10)?,
                pending: at.get(11)?,
            };
            let live = at.get::<_, Option<String>>(12)?.is_some_and(|owner| self.owner.is_alive(&owner));
            Ok(Held { row, live, epoch: at.get(13)? })
        })?;
        Ok(rows.collect::<rusqlite::Result<_>>()?)
    }

    /// A generated id comes before an alias that looks the same.
    pub fn find(&self, name: &str) -> Result<Option<Held>> {
        Ok(self
            .rows("WHERE id = ?1 OR alias = ?1", [name])?
            .into_iter()
            .max_by_key(|held| held.row.id == name))
    }

    pub fn runs(&self, statuses: &[String], session: Option<&str>, limit: Option<u32>) -> Result<Vec<Held>> {
        let by_session = if session.is_some() { "session = ?1" } else { "?1 IS NULL" };
        let by_status = match statuses {
            [] => "?2 IS NOT NULL",
            // The index of statuses leaves out completed runs, which are nearly all.
            _ if session.is_some() || statuses.iter().any(|status| status == "completed") => {
                "+status IN (SELECT value FROM json_each(?2))"
            }
            _ => "status <> 'completed' AND status IN (SELECT value FROM json_each(?2))",
        };
        let clause = format!("WHERE {by_session} AND {by_status} ORDER BY id DESC LIMIT ?3");
        self.rows(
            &clause,
            (session, serde_json::Value::from(statuses).to_string(), limit.map_or(-1, i64::from)),
        )
    }

    pub fn pending(&self) -> Result<Vec<Held>> {
        self.rows("INDEXED BY runs_pending WHERE pending ORDER BY id", [])
    }

    pub fn session(&self, name: &str, since: i64) -> Result<(Option<String>, i64, Vec<Held>)> {
        transaction(self.db, READ, || {
            let sql = "SELECT
                (SELECT id FROM runs WHERE session = ?1 AND position IS NOT NULL ORDER BY position LIMIT 1),
                (SELECT ifnull(max(version), 0) FROM runs WHERE session = ?1 AND position IS NOT NULL)";
            let (first, version) = select(self.db, sql, [name])?.remove(0);
            let clause =
                "INDEXED BY runs_by_version WHERE session = ?1 AND position IS NOT NULL AND version > ?2";
            let mut changed = if version > since { self.rows(clause, (name, since))? } else { Vec::new() };
            // They come nearly in order, and SQLite's sorter would copy every column twice.
            changed.sort_by_key(|held| held.row.position);
            Ok((first, version, changed))
        })
    }

    /// The events of each run, or `None` if they come to more than `max_bytes`.
    pub fn events(&self, runs: &[String], max_bytes: usize) -> Result<Option<Vec<Vec<u8>>>> {
        transaction(self.db, READ, || {
            // SQLite knows a blob's length without loading it.
            let sql =
                "SELECT iif(length(data) <= ?2, data, NULL) FROM segments WHERE run = ?1 ORDER BY cursor";
            let (mut query, mut left) = (self.db.prepare_cached(sql)?, max_bytes.min(i64::MAX as usize));
            let mut all = vec![Vec::new(); runs.len()];
            for (run, events) in runs.iter().zip(&mut all) {
                let mut segments = query.query((run, left as i64))?;
                while let Some(segment) = segments.next()? {
                    let Some(data) = segment.get_ref(0)?.as_blob().ok().filter(|data| data.len() <= left)
                    else {
                        return Ok(None);
                    };
                    left -= data.len();
                    events.extend_from_slice(data);
                }
            }
            Ok(Some(all))
        })
    }

    /// A run's events with the seals between them.
    pub fn lines(&self, run: &str) -> Result<Vec<u8>> {
        let mut lines = Vec::new();
        self.push_lines(run, &mut lines, |_| Ok(())).map(|()| lines)
    }

    /// Adds those lines to `out`, which `spill` may empty after each segment.
    pub fn push_lines(
        &self,
        run: &str,
        out: &mut Vec<u8>,
        mut spill: impl FnMut(&mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let mut query =
            self.db.prepare_cached("SELECT data, seal FROM segments WHERE run = ?1 ORDER BY cursor")?;
        for segment in query.query_map([run], |row| Segment::try_from(row))? {
            let (data, seal) = segment?;
            archive::push_segment(out, run, &data, seal.as_deref())?;
            spill(out)?;
        }
        Ok(())
    }

    /// Up to `limit` segments after a cursor, and fewer if they are large: each its cursor, run and events.
    pub fn segments(&self, after: i64, limit: u32) -> Result<Vec<(i64, String, Vec<u8>)>> {
        let sql = "SELECT cursor, run, data FROM segments WHERE cursor > ?1 ORDER BY cursor LIMIT ?2";
        let (mut query, mut page, mut bytes) = (self.db.prepare_cached(sql)?, Vec::new(), 0);
        for segment in query.query_map((after, limit), |row| <(i64, String, Vec<u8>)>::try_from(row))? {
            let segment = segment?;
            bytes += segment.2.len();
            page.push(segment);
            if bytes >= PAGE {
                break;
            }
        }
        Ok(page)
    }
}
