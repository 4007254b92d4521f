//! Gathers the journals that have something new, for one writer to commit together. It knows no
//! database: a writer loops over `wait`, `take`, its own commit, and `settle`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::run::{Batch, Journal};
use super::seal::Signer;
use super::signal::Tap;
use super::{Error, Result, catching, lock};

/// How long events that nobody waits for may gather.
const LINGER: Duration = Duration::from_millis(25);

#[derive(Default)]
pub struct Outbox {
    pub signer: Option<Arc<Signer>>,
    queue: Mutex<Queue>,
    stirred: Condvar,
    closed: AtomicBool,
    taps: Mutex<Vec<Weak<Tap>>>,
}

#[derive(Default)]
struct Queue {
    journals: Vec<Arc<Journal>>,
    urgent: bool,
    /// The writer found nothing for a while, and sleeps until it is woken.
    parked: bool,
}

/// The batches of one commit, and how each has fared. Those that have failed already must not be stored.
pub struct Commit {
    pub batches: Vec<(Batch, Result<()>)>,
    began: Instant,
}

impl Outbox {
    pub fn new(signer: Option<Arc<Signer>>) -> Arc<Outbox> {
        Arc::new(Outbox { signer, ..Outbox::default() })
    }

    pub fn check_open(&self) -> Result<()> {
        match self.closed.load(Ordering::SeqCst) {
            true => Err(Error::Store(
                "the store is closed, or this run belongs to the process before a fork".into(),
            )),
            false => Ok(()),
        }
    }

    pub(super) fn push(&self, journal: Option<Arc<Journal>>, urgent: bool) -> Result<()> {
        let mut queue = lock(&self.queue);
        self.check_open()?;
        queue.journals.extend(journal);
        let wake = std::mem::take(&mut queue.parked) || (urgent && !queue.urgent);
        queue.urgent |= urgent;
        drop(queue);
        if wake {
            self.stirred.notify_one();
        }
        Ok(())
    }

    /// Blocks until a commit is due, or nothing has happened for `idle`. While runs are at work the writer
    /// looks by itself every `LINGER`, so an append does not pay for waking it.
    pub fn wait(&self, idle: Duration) {
        let mut queue = lock(&self.queue);
        loop {
            let woken = self.stirred.wait_timeout_while(queue, LINGER, |queue| !queue.urgent);
            queue = woken.unwrap_or_else(PoisonError::into_inner).0;
            if std::mem::take(&mut queue.urgent) || !queue.journals.is_empty() {
                return;
            }
            queue.parked = true;
            let woken = self.stirred.wait_timeout_while(queue, idle, |queue| queue.parked);
            queue = woken.unwrap_or_else(PoisonError::into_inner).0;
            if std::mem::take(&mut queue.parked) {
                return;
            }
        }
    }

    /// Makes `wait` return now.
    pub fn hurry(&self) {
        let mut queue = lock(&self.queue);
        (queue.urgent, queue.parked) = (true, false);
        self.stirred.notify_one();
    }

    /// Takes and seals all that is new. The commit before must have been settled.
    pub fn take(&self) -> Commit {
        let (began, journals) = (Instant::now(), std::mem::take(&mut lock(&self.queue).journals));
        let batches = journals.into_iter().filter_map(Journal::take).map(|mut batch| {
            let outcome = catching(|| {
                let signer = self.signer.as_ref().filter(|_| !batch.data.is_empty());
                let (row, first) = (&batch.row, batch.first);
                batch.seal =
                    signer.map(|by| by.seal(&row.id, first, row.events as u64, &row.head)).transpose()?;
                Ok(())
            });
            (batch, outcome)
        });
        Commit { batches: batches.collect(), began }
    }

    pub fn settle(&self, Commit { batches, began }: Commit) {
        if !batches.is_empty() {
            let stored = batches.iter().filter(|(batch, outcome)| outcome.is_ok() && !batch.data.is_empty());
            let segments = stored.map(|(batch, _)| (batch.row.id.as_str(), batch.data.as_slice()));
            lock(&self.taps).retain(|tap| {
                tap.upgrade().map(|tap| tap.offer(segments.clone(), began.elapsed())).is_some()
            });
        }
        for (batch, outcome) in batches {
            batch.settle(outcome);
        }
    }

    /// Copies what is committed from now on to the tap, for as long as the caller keeps it.
    pub fn tap(&self, max_bytes: usize) -> Arc<Tap> {
        let tap = Arc::new(Tap::new(max_bytes));
        lock(&self.taps).push(Arc::downgrade(&tap));
        tap
    }

    /// Refuses further appends. One more `take` gets all that was accepted.
    pub fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
    }
}
