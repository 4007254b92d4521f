//! Opens SQLite. Nothing is written to a file until it is known to be empty or a store of this format.
//!
//! Only SQLite may open an existing store: closing any other descriptor of it drops this process's locks.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE as NO_CHECKPOINT_ON_CLOSE;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use crate::journal::{Error, Result};

const APPLICATION_ID: i64 = 0x7079_6861; // "pyha"
const FORMAT: i64 = 1;
const NOT_A_STORE: &str = "it is not a pyharness store; choose another path";

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Error {
        let advice = match error.sqlite_error_code() {
            Some(ErrorCode::NotADatabase) => return Error::Store(NOT_A_STORE.into()),
            Some(ErrorCode::DiskFull) => "; free some space, then resume the run",
            Some(ErrorCode::SystemIoFailure) => "; check the disk's free space, quota and health",
            Some(ErrorCode::DatabaseBusy) => "; another process has kept it for about a minute",
            Some(ErrorCode::ReadOnly | ErrorCode::CannotOpen) => {
                "; check the permissions of the file and its folder"
            }
            Some(ErrorCode::DatabaseCorrupt) | None => {
                return Error::Broken(format!("the store is damaged ({error}); restore it from a copy"));
            }
            _ => "",
        };
        Error::Store(format!("SQLite: {error}{advice}"))
    }
}

/// Finds or makes the file, and returns the one name that every process will know it by.
pub fn locate(path: &Path, create: bool) -> Result<PathBuf> {
    let refuse = |reason: &str| Err(Error::Store(reason.into()));
    if create && !path.exists() {
        match File::options().append(true).create(true).mode(0o600).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return refuse("its folder does not exist"),
            Err(error) => return refuse(&error.to_string()),
            Ok(_) => {}
        }
    }
    match fs::metadata(path).and_then(|metadata| Ok((metadata, path.canonicalize()?))) {
        // SQLite would take a file of one byte for an empty one.
        Ok((metadata, path)) if metadata.is_file() && metadata.len() != 1 => Ok(path),
        Ok(_) => refuse(NOT_A_STORE),
        Err(error) if error.kind() == ErrorKind::NotFound => refuse("there is no such file"),
        Err(error) => refuse(&error.to_string()),
    }
}

pub fn in_memory() -> Result<Connection> {
    let db = Connection::open_in_memory()?;
    db.set_prepared_statement_cache_capacity(64);
    db.execute_batch("PRAGMA temp_store = MEMORY; PRAGMA secure_delete = ON")?;
    db.execute_batch(include_str!("schema.sql"))?;
    Ok(db)
}

pub fn to_file(path: &Path, create: bool) -> Result<Connection> {
    let mut db = Connection::open_with_flags(
        path,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    db.set_db_config(NO_CHECKPOINT_ON_CLOSE, true)?;
    db.busy_handler(Some(wait_for_lock))?;
    db.set_prepared_statement_cache_capacity(64);
    if is_blank(&db)? {
        if !create {
            return Err(Error::Store(NOT_A_STORE.into()));
        }
        initialize(&db, path)?;
    }
    db.set_db_config(NO_CHECKPOINT_ON_CLOSE, false)?;
    db.execute_batch(
        "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;
         PRAGMA trusted_schema = OFF; PRAGMA journal_size_limit = 16777216",
    )?;
    Ok(db)
}

/// SQLite's own handler soon sleeps 100 ms at a time, which would starve a writer among busy ones.
fn wait_for_lock(attempts: i32) -> bool {
    std::thread::sleep(Duration::from_micros(if attempts < 100 { 100 } else { 1000 }));
    attempts < 60_000
}

fn is_blank(db: &Connection) -> Result<bool> {
    let sql = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
               FROM pragma_application_id, pragma_user_version";
    match db.query_row(sql, [], |row| <(i64, i64, i64)>::try_from(row))? {
        (0, 0, 0) => Ok(true),
        (APPLICATION_ID, FORMAT, _) => Ok(false),
        (APPLICATION_ID, format, _) if format > FORMAT => Err(Error::Store(format!(
            "it has format {format}, and this release reads format {FORMAT}; upgrade pyharness"
        ))),
        _ => Err(Error::Store(NOT_A_STORE.into())),
    }
}

/// Several processes may do this at once.
fn initialize(db: &Connection, path: &Path) -> Result<()> {
    fs::set_permissions(path, Permissions::from_mode(0o600))
        .map_err(|error| Error::Store(format!("cannot make it private: {error}")))?;
    // SQLite does not wait for a lock when it changes to WAL.
    let mut attempts = 0;
    while let Err(error) = db.execute_batch("PRAGMA journal_mode = WAL") {
        attempts += 1;
        if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || !wait_for_lock(attempts) {
            return Err(error.into());
        }
    }
    transaction(db, WRITE, || {
        if is_blank(db)? {
            db.execute_batch(include_str!("schema.sql"))?;
            db.execute_batch(&format!(
                "PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}"
            ))?;
        }
        Ok(())
    })
}

pub const READ: &str = "BEGIN";
pub const WRITE: &str = "BEGIN IMMEDIATE";

/// Unlike rusqlite's own, this parses no SQL after its first use. An error or a panic rolls back.
pub fn transaction<T>(db: &Connection, begin: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    execute(db, begin, [])?;
    let outcome = crate::journal::catching(work).and_then(|value| execute(db, "COMMIT", []).map(|_| value));
    if !db.is_autocommit() {
        let _ = db.execute_batch("ROLLBACK");
    }
    outcome
}

/// Returns how many rows changed.
pub fn execute(db: &Connection, sql: &str, params: impl rusqlite::Params) -> Result<usize> {
    Ok(db.prepare_cached(sql)?.execute(params)?)
}

/// Returns every row as a tuple.
pub fn select<T>(db: &Connection, sql: &str, params: impl rusqlite::Params) -> Result<Vec<T>>
where
    T: for<'a> TryFrom<&'a rusqlite::Row<'a>, Error = rusqlite::Error>,
{
    Ok(db.prepare_cached(sql)?.query_map(params, |row| T::try_from(row))?.collect::<rusqlite::Result<_>>()?)
}
