//! The embedded store: SQLite, written by a thread that never needs the interpreter.
//!
//! Reads have a connection of their own, so they never wait for the disk to sync.

mod connect;
pub mod custody;
mod owner;
pub mod read;
pub mod write;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rusqlite::Connection;

use crate::journal::outbox::Outbox;
use crate::journal::seal::Signer;
use crate::journal::{Error, Result, lock};
use connect::{WRITE, transaction};
use owner::Owner;
use read::Reader;
use write::Writer;

const WRITER: &str = "pyharness-store";

pub struct Store {
    pub outbox: Arc<Outbox>,
    /// `None` in memory.
    path: Option<PathBuf>,
    owner: Owner,
    /// Connections to a file are opened when needed, since a fork closes them.
    writing: Mutex<Option<Connection>>,
    reading: Mutex<Option<Connection>>,
    /// Held while waiting for `turn`, so that a busy writer cannot keep it from others.
    queueing: Mutex<()>,
    /// Held from taking a commit until it is settled. It guards the runs, with their epochs, whose
    /// flush failed: the next transaction that succeeds gives them up.
    turn: Mutex<Vec<(String, i64)>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    stopping: AtomicBool,
}

impl Store {
    pub fn open(path: Option<&Path>, create: bool, signer: Option<Arc<Signer>>) -> Result<Arc<Store>> {
        let Some(given) = path else { return Store::start(None, Some(connect::in_memory()?), signer) };
        let opened =
            connect::locate(given, create).and_then(|path| Ok((connect::to_file(&path, create)?, path)));
        let (db, path) =
            opened.map_err(|why| Error::Store(format!("cannot open {}: {why}", given.display())))?;
        Store::start(Some(path), Some(db), signer)
    }

    fn start(
        path: Option<PathBuf>,
        db: Option<Connection>,
        signer: Option<Arc<Signer>>,
    ) -> Result<Arc<Store>> {
        let store = Arc::new(Store {
            outbox: Outbox::new(signer),
            owner: Owner::new(path.as_deref())?,
            path,
            writing: Mutex::new(db),
            reading: Mutex::default(),
            queueing: Mutex::default(),
            turn: Mutex::default(),
            thread: Mutex::default(),
            stopping: AtomicBool::new(false),
        });
        store.resume().map(|()| store)
    }

    /// Commits all that has gathered. Each journal learns its own outcome; this returns the store's.
    pub fn commit(&self) -> Result<()> {
        self.drain(&mut self.turn())
    }

    /// Runs `work` in a transaction of its own, after all that has gathered.
    pub fn write<T>(&self, work: impl FnOnce(&Writer) -> Result<T>) -> Result<T> {
        let mut abandoned = self.turn();
        self.outbox.check_open()?;
        // If that fails, its journals are told, and `work` may still succeed.
        let _ = self.drain(&mut abandoned);
        self.transact(&mut abandoned, work)
    }

    pub fn read<T>(&self, work: impl FnOnce(&Reader) -> Result<T>) -> Result<T> {
        let mut slot = lock(if self.path.is_some() { &self.reading } else { &self.writing });
        self.outbox.check_open()?;
        work(&Reader { db: self.connected(&mut slot)?, owner: &self.owner })
    }

    /// A read on a connection of its own, so that short ones do not wait for it.
    pub fn read_at_length<T>(&self, work: impl FnOnce(&Reader) -> Result<T>) -> Result<T> {
        let Some(path) = &self.path else { return self.read(work) };
        self.outbox.check_open()?;
        work(&Reader { db: &connect::to_file(path, false)?, owner: &self.owner })
    }

    fn turn(&self) -> MutexGuard<'_, Vec<(String, i64)>> {
        let _queueing = lock(&self.queueing);
        lock(&self.turn)
    }

    fn connected<'a>(&self, slot: &'a mut Option<Connection>) -> Result<&'a Connection> {
        if let (None, Some(path)) = (&slot, &self.path) {
            *slot = Some(connect::to_file(path, false)?);
        }
        slot.as_ref().ok_or_else(|| Error::Store("the store is closed".into()))
    }

    fn transact<T>(
        &self,
        abandoned: &mut Vec<(String, i64)>,
        work: impl FnOnce(&Writer) -> Result<T>,
    ) -> Result<T> {
        self.owner.announce()?;
        let mut slot = lock(&self.writing);
        let writer = Writer(Reader { db: self.connected(&mut slot)?, owner: &self.owner });
        let value = transaction(writer.0.db, WRITE, || {
            abandoned.iter().try_for_each(|(run, epoch)| writer.release(run, *epoch))?;
            work(&writer)
        })?;
        abandoned.clear();
        Ok(value)
    }

    fn drain(&self, abandoned: &mut Vec<(String, i64)>) -> Result<()> {
        let mut commit = self.outbox.take();
        if commit.batches.is_empty() {
            return Ok(());
        }
        let stored = self.transact(abandoned, |writer| {
            for (batch, outcome) in &mut commit.batches {
                if outcome.is_ok() {
                    *outcome = match writer.store(batch) {
                        conflict @ Err(Error::Conflict(_)) => conflict,
                        other => Ok(other?),
                    };
                }
                if outcome.is_err() {
                    writer.release(&batch.row.id, batch.epoch)?;
                }
            }
            Ok(())
        });
        if stored.is_err() {
            for (batch, outcome) in &mut commit.batches {
                *outcome = stored.clone();
                abandoned.extend((batch.first > 0).then(|| (batch.row.id.clone(), batch.epoch)));
            }
        }
        self.outbox.settle(commit);
        stored
    }

    /// Starts the writer's thread.
    pub fn resume(self: &Arc<Self>) -> Result<()> {
        let (store, mut thread) = (self.clone(), lock(&self.thread));
        if thread.is_some() || self.outbox.check_open().is_err() {
            return Ok(());
        }
        self.stopping.store(false, Ordering::SeqCst);
        let started = thread::Builder::new().name(WRITER.into()).spawn(move || {
            while !store.stopping.load(Ordering::SeqCst) {
                store.outbox.wait(Duration::MAX);
                let _ = store.commit();
            }
        });
        *thread =
            Some(started.map_err(|error| Error::Store(format!("cannot start the store's writer: {error}")))?);
        Ok(())
    }

    /// Leaves no thread and no open file of SQLite's, neither of which may cross a fork. Appends gather meanwhile.
    pub fn suspend(&self) {
        let mut thread = lock(&self.thread);
        self.stopping.store(true, Ordering::SeqCst);
        self.outbox.hurry();
        thread.take().map(JoinHandle::join);
        if self.path.is_some() {
            lock(&self.reading).take();
            lock(&self.writing).take();
        }
    }

    /// In the child of a fork, while suspended: the same store under a new owner. The parent keeps its runs.
    pub fn forked(&self) -> Result<Arc<Store>> {
        self.outbox.close();
        self.owner.forget();
        Store::start(self.path.clone(), lock(&self.writing).take(), self.outbox.signer.clone())
    }

    pub fn close(self: &Arc<Self>) -> Result<()> {
        if thread::current().name() == Some(WRITER) {
            // The garbage collector can get here inside an external signer, in the middle of a commit.
            let store = self.clone();
            thread::spawn(move || store.close());
            return Ok(());
        }
        self.outbox.close();
        let stored = self.commit();
        self.suspend();
        lock(&self.writing).take();
        self.owner.retire();
        stored
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::chain::Entry;
    use crate::journal::run::Journal;

    #[test]
    fn a_panic_in_a_transaction_is_an_error_and_changes_nothing() {
        let store = Store::open(None, true, None).unwrap();
        let journal = Journal::begin(&store.outbox, None, None).unwrap();
        journal.append(&Entry::note("initializing", b"{}")).unwrap();
        let outcome: Result<()> = store.write(|writer| {
            writer.hand_over(&journal.id, None, false)?;
            panic!("on purpose")
        });
        assert!(outcome.unwrap_err().to_string().contains("panicked"));
        journal.append(&Entry::note("running", b"{}")).unwrap();
        store.close().unwrap();
        assert_eq!((journal.check(), journal.stored()), (Ok(()), 2));
    }
}
