//! The ledger: what was applied to each unit, and what was begun and may not have finished.
//!
//! A laptop keeps it in sled, and Actions on a branch. Both change a unit's record through `Ledger::record`.

mod turns;

use std::collections::{BTreeMap, BTreeSet};

pub use self::turns::{MAX_COMMITS, SeenCommit, Superseded, WaveRun, WaveTurn};
use super::{
    applied::Applied,
    result::{Event, UnitResult},
};
use crate::{
    model::{
        cause::Cause,
        digest::Digest,
        id::{AssignmentId, CommitId, HeldId, UnitId},
        outcome::Status,
        state::StateRecord,
        time::Moment,
    },
    plan::review::ReviewedChange,
};

#[derive(Clone, Default, PartialEq)]
pub struct Ledger {
    pub units: BTreeMap<UnitId, Record>,
    /// The newest commit that a run in Actions has seen.
    pub head: Option<SeenCommit>,
    pub last_assignment: AssignmentId,
    /// By the wave's name, the run that may apply it next.
    pub turns: BTreeMap<String, WaveTurn>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub applied: Option<Applied>,
    /// The assignments that may have begun an apply since the last one that finished. While there is any, the unit
    /// is due, whatever its fingerprint.
    pub unfinished: BTreeSet<AssignmentId>,
    /// The commit of the last of those.
    pub attempted: Option<CommitId>,
    pub failure: Option<Failure>,
    pub state: StateRecord,
    /// Only in Actions.
    pub pending: Option<Pending>,
    /// Only in Actions: a hash of each GitHub variable as it was last published.
    pub published: BTreeMap<String, Digest>,
}

/// The last attempt failed, or was held.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub since: Moment,
    pub is_held: bool,
    pub held_plan: Option<HeldPlan>,
}

/// A plan that no review covers, and that a person may accept.
#[derive(Clone, Debug, PartialEq)]
pub struct HeldPlan {
    /// All the plans that one wave held have the same.
    pub id: HeldId,
    pub fingerprint: Digest,
    pub changes: Vec<ReviewedChange>,
}

/// What the newest commit asks of a unit that is due.
#[derive(Clone, Debug, PartialEq)]
pub struct Pending {
    /// The fingerprint that it is to have. `None` if it is to be removed.
    pub wanted: Option<Digest>,
    pub since: Moment,
    /// The commits that may have changed it since it was last current, oldest first.
    pub commits: Vec<CommitId>,
}

impl Ledger {
    pub fn get(&self, id: &UnitId) -> Option<&Record> {
        self.units.get(id)
    }

    pub fn applied(&self, id: &UnitId) -> Option<&Applied> {
        self.get(id)?.applied.as_ref()
    }

    pub fn next_assignment(&mut self) -> AssignmentId {
        self.last_assignment.0 += 1;
        self.last_assignment
    }

    /// Changes the record of `id`, and no other. `from` is the assignment in which the event happened.
    pub fn record(&mut self, id: &UnitId, event: Event<'_>, from: AssignmentId, now: Moment) {
        let record = self.units.entry(id.clone()).or_default();
        match event {
            Event::Started(commit) => {
                record.unfinished.insert(from);
                record.attempted = commit.cloned().or(record.attempted.take());
            }
            Event::StateSeen(seen) => record.note_state(seen),
            Event::OutputsRead(read) => record.note_outputs(read),
            Event::Ended(result) => record.note_end(result, from, now),
        }
        if *record == Record::default() {
            self.units.remove(id);
        }
    }
}

impl Record {
    pub fn is_current(&self, fingerprint: Digest) -> bool {
        self.unfinished.is_empty() && self.applied.as_ref().is_some_and(|applied| applied.fingerprint == fingerprint)
    }

    /// Whether anything real may have been built.
    pub fn has_run(&self) -> bool {
        !self.unfinished.is_empty() || self.applied.is_some()
    }

    /// The commit whose config made what exists.
    pub fn last_commit(&self) -> Option<&CommitId> {
        self.applied.as_ref().and_then(|applied| applied.commit.as_ref()).or(self.attempted.as_ref())
    }

    pub fn held_plan(&self) -> Option<&HeldPlan> {
        self.failure.as_ref()?.held_plan.as_ref()
    }

    /// A job may report after a later one has, so an older serial is ignored.
    fn note_state(&mut self, seen: &StateRecord) {
        let both = self.state.last_seen.as_ref().zip(seen.last_seen.as_ref());
        if !both.is_some_and(|(own, seen)| own.lineage == seen.lineage && own.serial > seen.serial) {
            self.state.clone_from(seen);
        }
    }

    /// Ignored if the unit has been applied again since the outputs were read.
    fn note_outputs(&mut self, read: &Applied) {
        let is_same_apply = |own: &&mut Applied| (own.at, own.fingerprint) == (read.at, read.fingerprint);
        if let Some(own) = self.applied.as_mut().filter(is_same_apply) {
            *own = Applied { by: own.by.take(), ..read.clone() };
        }
    }

    fn note_end(&mut self, result: &UnitResult, from: AssignmentId, now: Moment) {
        if result.is_done() {
            self.finish(result.applied.clone(), from);
        } else if result.outcome.is_failed_or_held() {
            let (old, is_held) = (self.failure.take(), result.outcome.status == Status::Held);
            let since = old.as_ref().filter(|old| old.is_held == is_held).map_or(now, |old| old.since);
            // An accepted plan that then fails, or lacks consent, can be accepted again.
            self.failure = Some(Failure { since, is_held, held_plan: old.and_then(|old| old.held_plan) });
        } else if result.outcome.cause == Some(Cause::InputsUnchanged) {
            // This assignment did not touch it. That says nothing of the earlier ones.
            self.unfinished.remove(&from);
        }
    }

    /// `applied` is `None` for a unit that is gone.
    fn finish(&mut self, applied: Option<Applied>, from: AssignmentId) {
        if applied.is_none() {
            self.state = StateRecord::default();
        }
        (self.applied, self.failure) = (applied, None);
        self.unfinished.retain(|later| *later > from);
        if self.unfinished.is_empty() {
            let reached = self.applied.as_ref().map(|applied| applied.fingerprint);
            self.attempted = None;
            self.pending.take_if(|pending| pending.wanted == reached && pending.commits.is_empty());
        }
    }
}
