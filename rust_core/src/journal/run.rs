//! The journal of one run, as its owner holds it. An append does no I/O: it leaves the journal in its
//! outbox, from where a store's writer takes what is new as a `Batch`.

use std::sync::{Arc, Mutex};

use super::chain::{Chain, Entry, now_us};
use super::check::{Check, Row};
use super::outbox::Outbox;
use super::pending::Pending;
use super::signal::Waiter;
use super::{Error, Result, event, lock, random};
use crate::lifecycle::Status;

const MAX_NAME: usize = 1024;

pub struct Journal {
    pub id: String,
    outbox: Arc<Outbox>,
    state: Mutex<State>,
}

struct State {
    row: Row,
    chain: Chain,
    status: Status,
    pending: Pending,
    epoch: i64,
    data: Vec<u8>,
    /// How many bytes and events the writer has taken.
    taken: (usize, u64),
    stored: u64,
    /// Claimed in order to execute, which the status does not say yet.
    foreground: bool,
    join: Option<Join>,
    moved: bool,
    waiters: Vec<Waiter>,
    queued: bool,
    released: bool,
    /// The release is stored, or a flush has failed: there is nothing more to ask of the store.
    outcome: Option<Result<()>>,
}

#[derive(Clone, Copy)]
pub struct Join {
    pub steal: bool,
}

/// What a store must commit for one run, all or nothing.
pub struct Batch {
    pub journal: Arc<Journal>,
    /// The index row once this is stored. The run is new if `first` is 0.
    pub row: Row,
    /// The stored run must still have this epoch.
    pub epoch: i64,
    pub first: u64,
    /// Empty if the batch only releases the run.
    pub data: Vec<u8>,
    pub seal: Option<String>,
    pub join: Option<Join>,
    /// False if only the row's time, count and head have changed.
    pub moved: bool,
    /// Whether the run now keeps other owners out of its session.
    pub executing: bool,
    pub release: bool,
    waiters: Vec<Waiter>,
}

/// 32 hex digits that sort by time, so that a new run lands at the end of every index.
pub fn new_id() -> Result<String> {
    let mut bytes = [0; 16];
    random(&mut bytes[7..])?;
    Ok(format!("{:032x}", u128::from(now_us()) << 72 | u128::from_be_bytes(bytes)))
}

pub fn is_id(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Refuses text that is too long to index.
pub fn check_indexed(what: &str, text: &str) -> Result<()> {
    if text.len() <= MAX_NAME {
        return Ok(());
    }
    Err(Error::Usage(format!("a {what} may have {MAX_NAME} bytes, and this one has {}", text.len())))
}

impl Journal {
    pub fn begin(
        outbox: &Arc<Outbox>,
        alias: Option<String>,
        session: Option<String>,
    ) -> Result<Arc<Journal>> {
        outbox.check_open()?;
        check_indexed("run id", alias.as_deref().unwrap_or_default())?;
        check_indexed("session name", session.as_deref().unwrap_or_default())?;
        let row = Row { id: new_id()?, alias, session, ..Row::default() };
        Ok(Journal::new(outbox, Check::new(row), Vec::with_capacity(4096), 0, false))
    }

    /// The journal of a stored run, given its events and seals, for an owner who is taking it over.
    pub fn adopt(
        outbox: &Arc<Outbox>,
        row: Row,
        lines: &[u8],
        epoch: i64,
        foreground: bool,
    ) -> Result<Arc<Journal>> {
        let check = Check::before_append(row, lines, outbox.signer.is_some())?;
        let mut data = Vec::with_capacity(lines.len());
        for line in event::lines(lines).filter(|line| line.starts_with(b"[")) {
            data.extend_from_slice(line);
            data.push(b'\n');
        }
        Ok(Journal::new(outbox, check, data, epoch, foreground))
    }

    fn new(outbox: &Arc<Outbox>, check: Check, data: Vec<u8>, epoch: i64, foreground: bool) -> Arc<Journal> {
        let (id, Check { row, chain, status, pending, .. }) = (check.row.id.clone(), check);
        let state = State {
            taken: (data.len(), chain.events),
            stored: chain.events,
            row,
            chain,
            status,
            pending,
            epoch,
            data,
            foreground,
            join: None,
            moved: false,
            waiters: Vec::new(),
            queued: false,
            released: false,
            outcome: None,
        };
        Arc::new(Journal { id, outbox: outbox.clone(), state: Mutex::new(state) })
    }

    pub fn status(&self) -> Status {
        lock(&self.state).status
    }

    pub fn events(&self) -> u64 {
        lock(&self.state).chain.events
    }

    pub fn stored(&self) -> u64 {
        lock(&self.state).stored
    }

    /// Reads the events from number `since` on, in time that does not depend on those before.
    pub fn with_data<T>(&self, since: u64, read: impl FnOnce(&[u8]) -> T) -> T {
        let State { data, chain, .. } = &*lock(&self.state);
        let wanted = chain.events.saturating_sub(since) as usize;
        let before = if since == 0 { None } else { memchr::memrchr_iter(b'\n', data).nth(wanted) };
        read(&data[before.map_or(0, |end| end + 1)..])
    }

    /// Raises the error of a flush that failed.
    pub fn check(&self) -> Result<()> {
        lock(&self.state).outcome.clone().unwrap_or(Ok(()))
    }

    pub fn append(self: &Arc<Self>, entry: &Entry) -> Result<u64> {
        if entry.kind == "run" && matches!(entry.r#type, "joined" | "erased") {
            return Err(Error::Usage(format!("only the store records run/{}", entry.r#type)));
        }
        self.write(&mut lock(&self.state), entry)
    }

    /// Records that the run takes `position` in its session. The commit of that event claims it.
    pub fn join(self: &Arc<Self>, position: i64, steal: bool) -> Result<u64> {
        let mut state = lock(&self.state);
        if state.row.session.is_none() || state.row.position.is_some() {
            return Err(Error::Usage(format!("run {} has no session, or has joined it already", self.id)));
        }
        let seq = self
            .write(&mut state, &Entry::note("joined", format!("{{\"position\":{position}}}").as_bytes()))?;
        (state.row.position, state.join) = (Some(position), Some(Join { steal }));
        Ok(seq)
    }

    /// After a conflict over the turn that it joined as it opened: back to its opening event, to join again.
    pub fn unjoin(&self) -> Result<()> {
        let state = &mut *lock(&self.state);
        if state.stored > 1 || state.released || !matches!(state.outcome, Some(Err(Error::Conflict(_)))) {
            return Err(Error::Usage(format!("run {} has lost no turn", self.id)));
        }
        state.data.truncate(memchr::memchr(b'\n', &state.data).map_or(0, |end| end + 1));
        state.chain = Chain::new(&self.id);
        for opening in event::read(&state.data) {
            state.chain.follow(&opening?).map_err(Error::Broken)?;
        }
        state.taken = (state.data.len() * state.stored as usize, state.stored);
        (state.status, state.row.position, state.outcome) = (Status::Initializing, None, None);
        Ok(())
    }

    /// Gives the run up with the next commit. It takes no lock in a forked child, where one may be stuck.
    pub fn abandon(self: &Arc<Self>) {
        let _ = self.outbox.check_open().and_then(|()| self.flush(true, None));
    }

    fn write(self: &Arc<Self>, state: &mut State, entry: &Entry) -> Result<u64> {
        if let Some(Err(error)) = &state.outcome {
            return Err(error.clone());
        }
        if state.released {
            return Err(Error::Conflict(format!(
                "run {} was released; claim it again to add to it",
                self.id
            )));
        }
        let (seq, status) = (state.chain.events, Status::set_by(entry.r#type, entry.kind));
        status.map_or(Ok(()), |status| state.status.check_move(status))?;
        if seq == 0 && status != Some(Status::Initializing) {
            return Err(Error::IllegalTransition("a run's first event must be run/initializing".into()));
        }
        self.enqueue(state, false)?;
        state.chain.write(entry, &mut state.data)?;
        state.pending.follow(entry.r#type, entry.path, entry.payload);
        if seq == 0 {
            (state.row.name, state.row.created_us) = (entry.path.into(), state.chain.time_us as i64);
        }
        if let Some(status) = status {
            (state.status, state.foreground, state.moved) = (status, false, true);
        }
        Ok(seq)
    }

    /// Asks for all so far to be stored, and returns whether there is anything to wait for. With a
    /// `waiter`, the writer stops lingering, and wakes it when done.
    pub fn flush(self: &Arc<Self>, release: bool, waiter: Option<Waiter>) -> Result<bool> {
        let mut state = lock(&self.state);
        if let Some(outcome) = state.outcome.clone() {
            return outcome.map(|()| false);
        }
        state.released |= release;
        if state.stored == state.chain.events && (!state.released || self.outbox.check_open().is_err()) {
            return Ok(false);
        }
        self.enqueue(&mut state, waiter.is_some())?;
        state.waiters.extend(waiter);
        Ok(true)
    }

    fn enqueue(self: &Arc<Self>, state: &mut State, urgent: bool) -> Result<()> {
        if state.queued && !urgent {
            return self.outbox.check_open();
        }
        self.outbox.push((!state.queued).then(|| self.clone()), urgent)?;
        state.queued = true;
        Ok(())
    }

    /// What is new since the last batch, which must have been settled.
    pub(super) fn take(self: Arc<Self>) -> Option<Batch> {
        let state = &mut *lock(&self.state);
        state.queued = false;
        let (waiters, (offset, first)) = (std::mem::take(&mut state.waiters), state.taken);
        let events = state.chain.events;
        if state.outcome.is_some() || events == 0 || (first == events && !state.released) {
            waiters.into_iter().for_each(Waiter::wake);
            return None;
        }
        state.taken = (state.data.len(), events);
        let (status, head, updated_us) =
            (state.status.name().into(), state.chain.head(), state.chain.time_us as i64);
        state.moved |= state.row.pending != state.pending.any();
        state.row.pending = state.pending.any();
        let at_work = state.foreground || state.status.is_executing();
        Some(Batch {
            journal: self.clone(),
            row: Row { status, head, updated_us, events: events as i64, ..state.row.clone() },
            epoch: state.epoch,
            first,
            data: state.data[offset..].to_vec(),
            seal: None,
            moved: std::mem::take(&mut state.moved) || state.join.is_some() || state.released,
            join: state.join.take(),
            executing: at_work && state.row.position.is_some() && !state.released,
            release: state.released,
            waiters,
        })
    }
}

impl Batch {
    /// Tells the journal how its commit went, and wakes those who wait for it.
    pub(super) fn settle(self, outcome: Result<()>) {
        let mut state = lock(&self.journal.state);
        if outcome.is_ok() {
            state.stored = self.row.events as u64;
        }
        if outcome.is_err() || self.release {
            state.outcome = Some(outcome);
        }
        drop(state);
        self.waiters.into_iter().for_each(Waiter::wake);
    }
}
