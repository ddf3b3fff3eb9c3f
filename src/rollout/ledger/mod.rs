//! The ledger is the rollout: what each unit runs, which edits it has yet to get, and what operators have asked.
//!
//! Anyone may read its contents. It changes only through `Ledger::record`.

mod commands;
mod commits;
pub mod due;
mod events;
mod history_of_unit;
mod outbox;
mod picks;
mod record;
#[cfg(test)]
mod tests;
mod waves;

use std::{collections::BTreeMap, ops::Deref};

use super::{applied::Applied, reviews::Merges};
use crate::{
    model::{
        id::{CommitId, PullNumber, ReservationId, UnitId},
        time::Moment,
    },
    plan::review::ReviewedChange,
};

pub use self::{
    commands::{Abort, Command, CommandKind, MergedChange, TypedCommand},
    commits::{Edit, EditRef, NewChanges, SeenCommit, UnitEdit, Verdict},
    events::{Event, Pruning, UnitEnd, UnitEvent},
    history_of_unit::{ApplyResult, PastApply, UnitChange, UnitRequest},
    outbox::{Notice, Recipient, Situation},
    picks::Pick,
    record::{Attempt, End, Ending, Failure, LeftDue, Record, Undo},
    waves::{CheckResult, GateApproval, HealthCheck, Holder, JobsEnd, Reservation, StopReason},
};

#[derive(Clone, Default, PartialEq)]
pub struct Ledger(LedgerContents);

#[derive(Clone, Default, PartialEq)]
pub struct LedgerContents {
    pub units: BTreeMap<UnitId, Record>,
    /// The commits that are still being rolled out, oldest first. The last is the head.
    pub commits: Vec<SeenCommit>,
    /// The reviews of those commits. Only Actions has any.
    pub merges: Merges,
    /// The commits for which no review was found, each with its pull request if it has one.
    pub unreviewed: BTreeMap<CommitId, Option<PullNumber>>,
    /// The last number that a reservation, a health check or a request was given.
    pub last_number: ReservationId,
    /// By the wave's name, its newest reservation.
    pub reservations: BTreeMap<String, Reservation>,
    /// By the wave's name, its last health check.
    pub health: BTreeMap<String, HealthCheck>,
    /// By the wave's name, the last approval at its `gate`.
    pub approvals: BTreeMap<String, GateApproval>,
    /// By the wave's name, what became of its last jobs, if they did not run to their end.
    pub stops: BTreeMap<String, StopReason>,
    /// Oldest first.
    pub commands: Vec<Command>,
    /// By the number of a request by hand, what a person has accepted for all of its units.
    pub accepted: BTreeMap<ReservationId, Vec<ReviewedChange>>,
    /// As they were when people were last told.
    pub situations: Vec<Situation>,
    /// Oldest first.
    pub outbox: Vec<Notice>,
}

/// For the readers of stored formats.
impl From<LedgerContents> for Ledger {
    fn from(contents: LedgerContents) -> Self {
        Self(contents)
    }
}

impl Deref for Ledger {
    type Target = LedgerContents;

    fn deref(&self) -> &LedgerContents {
        &self.0
    }
}

impl Ledger {
    pub fn record(&mut self, event: &Event, now: Moment) {
        self.0.record(event, now);
    }

    pub fn record_all(&mut self, events: &[Event], now: Moment) {
        for event in events {
            self.record(event, now);
        }
    }

    /// Records an event that changes one unit's record alone, unless `save` refuses the new record.
    pub fn record_if_saved<E>(
        &mut self,
        id: &UnitId,
        event: &Event,
        now: Moment,
        save: impl FnOnce(Option<&Record>) -> Result<(), E>,
    ) -> Result<(), E> {
        let old = self.get(id).cloned();
        self.record(event, now);
        if self.get(id) == old.as_ref() {
            return Ok(());
        }
        let saved = save(self.get(id));
        if saved.is_err() {
            self.0.units.remove(id);
            if let Some(old) = old {
                self.0.units.insert(id.clone(), old);
            }
        }
        saved
    }
}

impl LedgerContents {
    pub fn get(&self, id: &UnitId) -> Option<&Record> {
        self.units.get(id)
    }

    pub fn applied(&self, id: &UnitId) -> Option<&Applied> {
        self.get(id)?.applied.as_ref()
    }

    pub fn next_number(&self) -> ReservationId {
        self.last_number.next()
    }
}
