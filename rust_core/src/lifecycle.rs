//! The statuses of a run, and the one table of moves between them.

use crate::journal::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Idle,
    Initializing,
    Running,
    WaitingInput,
    Paused,
    Retrying,
    Completed,
    Failed,
    Terminated,
}

use Status::*;

/// Each status in the order declared, with its name and where it may go.
pub const TABLE: [(Status, &str, &[Status]); 9] = [
    (Idle, "idle", &[Initializing, Terminated]),
    (Initializing, "initializing", &[Running, Failed, Terminated]),
    (Running, "running", &[WaitingInput, Paused, Retrying, Completed, Failed, Terminated]),
    (WaitingInput, "waiting_input", &[Running, Terminated]),
    (Paused, "paused", &[Running, Terminated]),
    (Retrying, "retrying", &[Running, Failed, Terminated]),
    (Completed, "completed", &[Idle, Terminated]),
    (Failed, "failed", &[Retrying, Terminated]),
    (Terminated, "terminated", &[]),
];

impl Status {
    pub fn named(name: &str) -> Option<Status> {
        TABLE.iter().find(|row| row.1 == name).map(|row| row.0)
    }

    /// The status that an event of this type and kind moves its run to.
    pub fn set_by(r#type: &str, kind: &str) -> Option<Status> {
        if kind == "run" { Status::named(r#type) } else { None }
    }

    pub fn name(self) -> &'static str {
        TABLE[self as usize].1
    }

    pub fn moves(self) -> Vec<&'static str> {
        TABLE[self as usize].2.iter().map(|status| status.name()).collect()
    }

    /// Whether a run in this status is at work, and so keeps others out of its session.
    pub fn is_executing(self) -> bool {
        matches!(self, Initializing | Running | Retrying)
    }

    pub fn check_move(self, new: Status) -> Result<()> {
        if TABLE[self as usize].2.contains(&new) {
            return Ok(());
        }
        let legal = if self == Terminated { "none".to_owned() } else { self.moves().join(", ") };
        let (old, new) = (self.name(), new.name());
        Err(Error::IllegalTransition(format!("a run cannot go from {old} to {new}; legal moves: {legal}")))
    }
}
