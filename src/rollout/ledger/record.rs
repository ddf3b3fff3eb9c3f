//! One unit's record, and what the events of its applies make of it.

use std::collections::{BTreeMap, BTreeSet};

use super::{ApplyResult, PastApply, UnitChange, UnitEnd, UnitEvent, UnitRequest};
use crate::{
    model::{
        digest::Digest,
        edit::ShortHash,
        id::{CommitId, CommitNumber, ReservationId, UnitId},
        outcome::Status,
        reason::Reason,
        state::StateRecord,
        time::Moment,
    },
    plan::review::ReviewedChange,
    repo::{config::freeze::Freeze, fleet::wave_places::WavePlace},
    rollout::{
        applied::Applied,
        result::{HeldPlan, UnitResult},
    },
};

/// How many of a unit's applies can be reverted without a new review.
const MAX_UNDO: usize = 5;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub applied: Option<Applied>,
    /// The unit has all that the commits up to this one ask for. Only an abort gives it an older one.
    pub applied_commit: CommitNumber,
    /// The reservations in which an apply may have begun since the last one that finished, each with its commit. While
    /// there is any, the unit is due, whatever its fingerprint.
    pub unfinished: BTreeMap<ReservationId, CommitNumber>,
    /// The commit of the last unfinished apply.
    pub attempted: Option<CommitId>,
    pub failure: Option<Failure>,
    /// Why the unit is unfinished, if that is on purpose.
    pub left_due: Option<LeftDue>,
    /// The entries of `unfinished` that are commands of `exec`, until an apply begins.
    pub execs: BTreeSet<ReservationId>,
    /// An unfinished apply had changes to make. It may have made them all, so that the next plan is empty.
    pub has_begun_changes: bool,
    /// An input from outside git that was seen to differ from the last apply's.
    pub changed_input: Option<String>,
    pub state: StateRecord,
    /// Of the commits that are still being rolled out, those that change the unit, oldest first.
    pub changes: Vec<UnitChange>,
    /// The applies that brought those changes, or tried to, oldest first.
    pub applies: Vec<PastApply>,
    /// Hashes of subjects, each with the value that the unit ran before its present one. The newest is last.
    pub previous_values: Vec<(ShortHash, ShortHash)>,
    pub request: Option<UnitRequest>,
    /// `rollout promote` has waived the waits of the commits up to this one.
    pub promoted_to: CommitNumber,
    /// The aborted commits that the unit may still run. Its next apply takes them off.
    pub rollback_of: BTreeSet<CommitNumber>,
    /// No abort takes the unit back past this commit, which gave it its id, or has been dropped from `changes`.
    pub oldest_base: CommitNumber,
    pub last_end: Option<End>,
    /// For a removed unit, the wave that it was in.
    pub last_wave: Option<String>,
    /// For a removed unit, the freeze that was deleted along with it.
    pub last_freeze: Option<Freeze>,
    /// For a removed unit, the units that it needed.
    pub stood_on: BTreeSet<UnitId>,
    /// The place that an edit of `waves` took the unit from, past a bake, an approval or a freeze. Its next change
    /// needs consent.
    pub left_place: Option<WavePlace>,
    /// Only in Actions: how to take back each of the last applies, oldest first.
    pub undo: Vec<Undo>,
    /// Only in Actions: a hash of each GitHub variable as it was last published.
    pub published: BTreeMap<String, Digest>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LeftDue {
    ByExec,
    ByTarget,
}

/// The reservation in which something happens to a unit, and the commit that is applied.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Attempt {
    pub reservation: ReservationId,
    pub commit: CommitNumber,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct End {
    pub attempt: Attempt,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Done,
    Failed,
    Held,
    Deferred,
    /// The worker found that the unit need not run.
    Skipped,
    /// Only the unit's targets were applied. That counts as done for the rest of that run, and for no other.
    Targeted,
    /// The unit was only planned, in case its plan was empty.
    HasChanges,
}

/// The last attempt failed, or was held.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub since: Moment,
    pub is_held: bool,
    /// The apply itself succeeded, and `verify` failed.
    pub is_of_verify: bool,
    pub held_plan: Option<HeldPlan>,
}

/// What taking one apply back may do.
#[derive(Clone, Debug, PartialEq)]
pub struct Undo {
    /// The unit's fingerprint before that apply.
    pub before: Digest,
    /// The oldest commit that the apply brought.
    pub since: CommitNumber,
    /// The newest commit that it brought.
    pub until: CommitNumber,
    pub changes: Vec<ReviewedChange>,
}

impl Ending {
    /// `None` for a unit whose turn did not come.
    pub fn of(result: &UnitResult) -> Option<Self> {
        if result.is_done() {
            return Some(Self::Done);
        }
        match (result.outcome.status, &result.outcome.cause) {
            (Status::Applied | Status::NoChanges, Some(Reason::Targeted)) => Some(Self::Targeted),
            (Status::Failed, _) => Some(Self::Failed),
            (Status::Held, _) => Some(Self::Held),
            (Status::Deferred, _) => Some(Self::Deferred),
            (_, Some(Reason::WaitsForCanary)) => Some(Self::HasChanges),
            (
                _,
                Some(
                    Reason::InputsUnchanged
                    | Reason::Excluded
                    | Reason::HasBlanks
                    | Reason::Manual
                    | Reason::StateAwaitsApply(_),
                ),
            ) => Some(Self::Skipped),
            _ => None,
        }
    }

    /// Whether the run has nothing more to do for the unit.
    pub fn is_success(self) -> bool {
        matches!(self, Self::Done | Self::Skipped | Self::Targeted)
    }
}

impl Record {
    pub fn is_current(&self, fingerprint: Digest) -> bool {
        self.unfinished.is_empty() && self.fingerprint() == Some(fingerprint)
    }

    /// As the unit was last applied.
    pub fn fingerprint(&self) -> Option<Digest> {
        self.applied.as_ref().map(|applied| applied.fingerprint)
    }

    /// Whether anything real may have been built.
    pub fn has_run(&self) -> bool {
        !self.unfinished.is_empty() || self.applied.is_some()
    }

    /// Whether a command of `exec` may have changed the state, and no apply has begun since.
    pub fn is_changed_by_hand(&self) -> bool {
        !self.execs.is_empty() || self.left_due == Some(LeftDue::ByExec)
    }

    /// The commit whose config made what exists.
    pub fn last_commit(&self) -> Option<&CommitId> {
        self.applied
            .as_ref()
            .and_then(|applied| applied.commit.as_ref())
            .or(self.attempted.as_ref())
    }

    pub fn held_plan(&self) -> Option<&HeldPlan> {
        self.failure.as_ref()?.held_plan.as_ref()
    }

    /// The newest commit at which an apply may have begun and not finished.
    pub fn begun_at(&self) -> CommitNumber {
        self.unfinished.values().copied().max().unwrap_or_default()
    }

    pub(super) fn is_unused(&self) -> bool {
        !self.has_run()
            && self.changes.is_empty()
            && self.request.is_none()
            && self.state.is_blank()
    }

    /// `apply` has the attempt and the time of the event.
    pub(super) fn note(&mut self, event: &UnitEvent, apply: PastApply) {
        let Attempt {
            reservation,
            commit,
        } = apply.attempt;
        match event {
            UnitEvent::Started(id) | UnitEvent::ExecStarted(id) => {
                self.unfinished.insert(reservation, commit);
                if id.is_some() {
                    self.attempted.clone_from(id);
                }
                if matches!(event, UnitEvent::ExecStarted(_)) {
                    self.execs.insert(reservation);
                }
                self.log(apply);
            }
            UnitEvent::ChangesBegun => self.has_begun_changes = true,
            UnitEvent::NotStarted => {
                self.unfinished.remove(&reservation);
                self.execs.remove(&reservation);
                self.applies.pop_if(|last| {
                    last.attempt.reservation == reservation && last.result == ApplyResult::Begun
                });
            }
            UnitEvent::ChangedByExec => {
                self.unfinished.insert(reservation, commit);
                self.left_due = Some(LeftDue::ByExec);
            }
            UnitEvent::StateSeen(seen) => self.note_state(seen),
            UnitEvent::OutputsRead(read) => self.note_outputs(read),
            UnitEvent::Ended(end) => self.note_end(end, apply),
        }
    }

    /// A job may report after a later one has, so an older serial is ignored.
    fn note_state(&mut self, seen: &StateRecord) {
        if let Some(known) = &self.state.last_seen
            && let Some(reported) = &seen.last_seen
            && known.lineage == reported.lineage
            && known.serial > reported.serial
        {
            return;
        }
        self.state.clone_from(seen);
    }

    /// Ignored if the unit has been applied again since the outputs were read.
    fn note_outputs(&mut self, read: &Applied) {
        if let Some(applied) = &mut self.applied
            && applied.at == read.at
            && applied.fingerprint == read.fingerprint
        {
            *applied = Applied {
                by: applied.by.take(),
                ..read.clone()
            };
        }
    }

    fn note_end(&mut self, end: &UnitEnd, apply: PastApply) {
        let attempt = apply.attempt;
        self.note_undo(end, attempt);
        match end.ending {
            Ending::Done => self.finish(end, apply),
            Ending::Failed => {
                // An apply of the whole unit has passed its review, so what it leaves half done is no change by hand.
                if end.undo.is_some() {
                    self.execs.retain(|exec| *exec > attempt.reservation);
                }
                self.left_due = None;
                self.note_failure(end, apply.ended_at);
                self.log(PastApply {
                    result: ApplyResult::PlanFailed,
                    ..apply
                });
            }
            Ending::Held => self.note_failure(end, apply.ended_at),
            Ending::Targeted => {
                self.left_due = Some(LeftDue::ByTarget);
                self.log(apply);
            }
            Ending::Skipped => {
                self.request.take_if(|request| !request.is_done());
                if self
                    .pending()
                    .iter()
                    .all(|change| !change.is_direct || !change.is_due_alone())
                {
                    self.note_picks_had(attempt);
                }
            }
            Ending::Deferred | Ending::HasChanges => {}
        }
        if self
            .last_end
            .is_none_or(|last| last.attempt.reservation <= attempt.reservation)
        {
            self.last_end = Some(End {
                attempt,
                ending: end.ending,
            });
        }
    }

    fn note_undo(&mut self, end: &UnitEnd, attempt: Attempt) {
        let Some((changes, before)) = end.undo.clone().zip(self.fingerprint()) else {
            return;
        };
        let since = self
            .pending()
            .first()
            .map_or(attempt.commit, |change| change.commit);
        let until = self.picks_in(attempt).pop().unwrap_or(attempt.commit);
        self.undo.push(Undo {
            before,
            since,
            until,
            changes,
        });
        self.undo.drain(..self.undo.len().saturating_sub(MAX_UNDO));
    }

    fn note_failure(&mut self, end: &UnitEnd, now: Moment) {
        let old = self.failure.take();
        let is_held = end.ending == Ending::Held;
        let since = old
            .as_ref()
            .filter(|old| old.is_held == is_held)
            .map_or(now, |old| old.since);
        // An accepted plan that then fails, or lacks consent, can be accepted again.
        let held_plan = end.held_plan.clone().or(old.and_then(|old| old.held_plan));
        self.failure = Some(Failure {
            since,
            is_held,
            is_of_verify: end.has_failed_verify,
            held_plan,
        });
    }

    fn finish(&mut self, end: &UnitEnd, apply: PastApply) {
        let attempt = apply.attempt;
        // A job that was lost has not said whether its plan had changes, and it may have made them all.
        let was_lost = self
            .unfinished
            .keys()
            .any(|earlier| *earlier < attempt.reservation && !self.execs.contains(earlier))
            && self.failure.is_none()
            && self.left_due.is_none();
        let has_changed = end.has_changed || self.has_begun_changes || was_lost;
        let old_inputs = self
            .applied
            .as_ref()
            .map(|applied| &applied.consumed_hashes);
        let new_inputs = end.applied.as_ref().map(|applied| &applied.consumed_hashes);
        self.log(PastApply {
            result: if has_changed {
                ApplyResult::Changed
            } else {
                ApplyResult::Empty
            },
            has_new_inputs: old_inputs != new_inputs,
            ..apply
        });
        if self.changes.is_empty() {
            self.applies.clear();
        }
        if end.applied.is_none() {
            self.state = StateRecord::default();
            self.undo.clear();
            self.published.clear();
            self.previous_values.clear();
        }
        if has_changed {
            self.left_place = None;
        }
        self.applied.clone_from(&end.applied);
        self.applied_commit = self.applied_commit.max(attempt.commit);
        self.note_picks_had(attempt);
        self.rollback_of.clear();
        self.failure = None;
        self.has_begun_changes = false;
        self.changed_input = None;
        self.unfinished
            .retain(|later, _| *later > attempt.reservation);
        self.execs.retain(|later| *later > attempt.reservation);
        if self.unfinished.is_empty() {
            self.attempted = None;
            self.left_due = None;
        }
    }
}
