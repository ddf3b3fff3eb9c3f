//! One unit's record, and what the events of its applies make of it.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{
        digest::Digest,
        id::{CommitId, CommitNumber, ReservationId},
        outcome::Status,
        reason::Reason,
        state::StateRecord,
        time::Moment,
    },
    plan::review::ReviewedChange,
    repo::{config::freeze::Freeze, fleet::wave_places::WavePlace},
    rollout::{
        applied::Applied,
        result::{Event, HeldPlan, UnitResult},
    },
};

/// How many of a unit's applies can be reverted without a new review.
const MAX_UNDO: usize = 5;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub applied: Option<Applied>,
    /// The commit that it was applied at. It never gets an older one.
    pub applied_sequence: CommitNumber,
    /// The assignments that may have begun an apply since the last one that finished, each with its commit. While there
    /// is any, the unit is due, whatever its fingerprint.
    pub unfinished: BTreeMap<ReservationId, CommitNumber>,
    /// The commit of the last of those.
    pub attempted: Option<CommitId>,
    pub failure: Option<Failure>,
    /// Why it is unfinished, if that is on purpose.
    pub left_due: Option<LeftDue>,
    /// Those of `unfinished` that are commands of `exec`, until an apply begins.
    pub execs: BTreeSet<ReservationId>,
    /// An apply that has not finished had changes to make. It may have made them all, so that the next plan is empty.
    pub has_begun_changes: bool,
    /// An input from outside git that was seen to differ from the last apply's.
    pub changed_input: Option<String>,
    pub state: StateRecord,
    /// Of the commits that are still being rolled out, those that change it, oldest first.
    pub changes: Vec<UnitChange>,
    pub last_end: Option<End>,
    /// For a unit that is removed, the wave that it was in.
    pub last_wave: Option<String>,
    /// For a unit that is removed, the freeze that was deleted along with it.
    pub last_freeze: Option<Freeze>,
    /// The place that an edit of `waves` took it from, past a bake, an approval or a freeze. Its next change needs consent.
    pub left_place: Option<WavePlace>,
    /// Only in Actions: how to take back each of its last applies, oldest first.
    pub undo: Vec<Undo>,
    /// Only in Actions: a hash of each GitHub variable as it was last published.
    pub published: BTreeMap<String, Digest>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LeftDue {
    ByExec,
    ByTarget(Done),
}

/// What one commit means for one unit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnitChange {
    pub sequence: CommitNumber,
    /// The unit's fingerprint at that commit. `None` where the commit lacks the unit.
    pub fingerprint: Option<Digest>,
    /// False if the commit can reach the unit only through the outputs of another.
    pub is_direct: bool,
    /// A later commit took the unit back to where it was before, or this is that later commit.
    pub is_undone: bool,
    /// A later commit has changed, for this unit, something that this one set; or has removed the unit.
    pub is_overridden: bool,
    /// What overrode it brought an old value back.
    pub is_reverted: bool,
    pub has_failed: bool,
    pub is_promoted: bool,
    /// `None` while the unit has yet to get it.
    pub done: Option<Done>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Done {
    pub at: Moment,
    /// An empty plan proves nothing about a change.
    pub had_changes: bool,
}

/// The assignment in which something happens to a unit, and the commit that it applies.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Attempt {
    pub assignment: ReservationId,
    pub sequence: CommitNumber,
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
    /// The worker found that it need not run.
    Skipped,
    /// Only its targets were applied. That counts as done for the rest of that run, and for no other.
    Targeted,
    /// It was only planned, in search of a canary.
    HasChanges,
}

/// The last attempt failed, or was held.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub since: Moment,
    pub is_held: bool,
    pub held_plan: Option<HeldPlan>,
}

/// What taking one apply back may do.
#[derive(Clone, Debug, PartialEq)]
pub struct Undo {
    /// The unit's fingerprint before that apply.
    pub before: Digest,
    /// The oldest commit that the apply brought.
    pub since: CommitNumber,
    pub changes: Vec<ReviewedChange>,
}

impl UnitChange {
    /// For a unit that is to be applied though no commit changed it.
    pub const WITHOUT_COMMIT: Self = Self {
        sequence: CommitNumber::NONE,
        fingerprint: None,
        is_direct: true,
        is_undone: false,
        is_overridden: false,
        is_reverted: false,
        has_failed: false,
        is_promoted: false,
        done: None,
    };

    /// The unit tried it, and was then rolled back or steered round it. That is no reason to trust it elsewhere.
    pub fn is_withdrawn(&self) -> bool {
        self.has_failed && (self.is_undone || self.is_overridden)
            || self.is_reverted && self.done.is_some_and(|done| done.had_changes)
    }
}

impl Ending {
    /// `None` for a unit whose turn did not come.
    pub fn of(result: &UnitResult) -> Option<Self> {
        match (result.outcome.status, &result.outcome.cause) {
            _ if result.is_done() => Some(Self::Done),
            (Status::Applied | Status::NoChanges, Some(Reason::Targeted)) => Some(Self::Targeted),
            (Status::Failed, _) => Some(Self::Failed),
            (Status::Held, _) => Some(Self::Held),
            (Status::Deferred, _) => Some(Self::Deferred),
            (_, Some(Reason::WaitsForCanary)) => Some(Self::HasChanges),
            (_, Some(Reason::InputsUnchanged | Reason::Excluded | Reason::Manual | Reason::StateAwaitsApply(_))) => {
                Some(Self::Skipped)
            }
            _ => None,
        }
    }

    /// Whether the run has nothing more to do for it.
    pub fn is_success(self) -> bool {
        matches!(self, Self::Done | Self::Skipped | Self::Targeted)
    }
}

impl Record {
    pub fn is_current(&self, fingerprint: Digest) -> bool {
        self.unfinished.is_empty() && self.fingerprint() == Some(fingerprint)
    }

    /// As it was last applied.
    pub fn fingerprint(&self) -> Option<Digest> {
        self.applied.as_ref().map(|applied| applied.fingerprint)
    }

    /// Whether anything real may have been built.
    pub fn has_run(&self) -> bool {
        !self.unfinished.is_empty() || self.applied.is_some()
    }

    /// Whether a command of `exec` may have changed its state, and no apply has begun since.
    pub fn is_changed_by_hand(&self) -> bool {
        !self.execs.is_empty() || self.left_due == Some(LeftDue::ByExec)
    }

    /// The commit whose config made what exists.
    pub fn last_commit(&self) -> Option<&CommitId> {
        self.applied.as_ref().and_then(|applied| applied.commit.as_ref()).or(self.attempted.as_ref())
    }

    pub fn held_plan(&self) -> Option<&HeldPlan> {
        self.failure.as_ref()?.held_plan.as_ref()
    }

    /// The changes that it has yet to get.
    pub fn pending(&self) -> impl DoubleEndedIterator<Item = &UnitChange> + Clone {
        self.changes.iter().filter(|change| change.done.is_none())
    }

    /// The newest commit at which an apply may have begun and not finished.
    pub fn begun_at(&self) -> CommitNumber {
        self.unfinished.values().copied().max().unwrap_or_default()
    }

    pub(super) fn is_unused(&self) -> bool {
        !self.has_run() && self.changes.is_empty() && self.state.is_blank()
    }

    pub(super) fn ensure_pending(&mut self) {
        if !self.pending().any(|change| change.is_direct) {
            self.changes.retain(|change| change.sequence != CommitNumber::NONE);
            self.changes.insert(0, UnitChange::WITHOUT_COMMIT);
        }
    }

    pub(super) fn note(&mut self, event: Event<'_>, attempt: Attempt, now: Moment) {
        match event {
            Event::Started(commit) => {
                self.unfinished.insert(attempt.assignment, attempt.sequence);
                self.attempted = commit.cloned().or(self.attempted.take());
            }
            Event::ExecStarted(commit) => {
                self.note(Event::Started(commit), attempt, now);
                self.execs.insert(attempt.assignment);
            }
            Event::ChangesBegun => self.has_begun_changes = true,
            Event::NotStarted => {
                self.unfinished.remove(&attempt.assignment);
                self.execs.remove(&attempt.assignment);
            }
            Event::ChangedByExec => {
                self.unfinished.insert(attempt.assignment, attempt.sequence);
                self.left_due = Some(LeftDue::ByExec);
            }
            Event::StateSeen(seen) => self.note_state(seen),
            Event::OutputsRead(read) => self.note_outputs(read),
            Event::Ended(result) => self.note_end(result, attempt, now),
        }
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

    fn note_end(&mut self, result: &UnitResult, attempt: Attempt, now: Moment) {
        let ending = Ending::of(result);
        self.note_undo(result, attempt);
        // An apply of all of it has passed its review, so what that leaves half done is no longer a change by hand.
        if result.undo.is_some() && ending == Some(Ending::Failed) {
            self.execs.retain(|exec| *exec > attempt.assignment);
        }
        match ending {
            Some(Ending::Done) => self.finish(result, attempt, now),
            Some(Ending::Failed | Ending::Held) => self.note_failure(result, attempt, now),
            Some(Ending::Targeted) => {
                let had_changes = result.outcome.status == Status::Applied;
                self.left_due = Some(LeftDue::ByTarget(Done { at: now, had_changes }));
            }
            // This assignment did not touch it. That says nothing of the earlier ones.
            _ if result.outcome.cause == Some(Reason::InputsUnchanged) => {
                self.unfinished.retain(|own, _| *own != attempt.assignment)
            }
            _ => {}
        }
        let has_tried = matches!(ending, Some(Ending::Failed | Ending::Targeted));
        if let Some(sequence) = self.unfinished.get_mut(&attempt.assignment).filter(|_| !has_tried) {
            // It has not tried that commit. It stays unfinished, because the job may be run again.
            *sequence = CommitNumber::NONE;
        }
        if self.last_end.is_none_or(|last| last.attempt.assignment <= attempt.assignment) {
            self.last_end = ending.map(|ending| End { attempt, ending }).or(self.last_end);
        }
    }

    fn note_undo(&mut self, result: &UnitResult, attempt: Attempt) {
        let Some((changes, before)) = result.undo.clone().zip(self.fingerprint()) else { return };
        let oldest = self.pending().map(|change| change.sequence).find(|sequence| *sequence != CommitNumber::NONE);
        self.undo.push(Undo { before, since: oldest.unwrap_or(attempt.sequence), changes });
        self.undo.drain(..self.undo.len().saturating_sub(MAX_UNDO));
    }

    fn note_failure(&mut self, result: &UnitResult, attempt: Attempt, now: Moment) {
        let (old, is_held) = (self.failure.take(), result.outcome.status == Status::Held);
        let since = old.as_ref().filter(|old| old.is_held == is_held).map_or(now, |old| old.since);
        // An accepted plan that then fails, or lacks consent, can be accepted again.
        let held_plan = result.held_plan.clone().or(old.and_then(|old| old.held_plan));
        self.failure = Some(Failure { since, is_held, held_plan });
        self.left_due.take_if(|_| !is_held);
        for change in self.changes.iter_mut().filter(|change| change.sequence <= attempt.sequence) {
            change.has_failed |= !is_held && change.done.is_none() && !change.is_undone;
        }
    }

    fn finish(&mut self, result: &UnitResult, attempt: Attempt, now: Moment) {
        let at = result.applied.as_ref().map_or(now, |applied| applied.at);
        let last_at = self.applied.as_ref().map_or(at, |applied| applied.at);
        let has_changed =
            matches!(result.outcome.status, Status::Applied | Status::Destroyed) || self.has_begun_changes;
        self.has_begun_changes = false;
        self.changed_input = None;
        let inputs = [&self.applied, &result.applied].map(|own| own.as_ref().map(|applied| &applied.consumed_hashes));
        for change in self.changes.iter_mut().filter(|own| own.done.is_none() && own.sequence <= attempt.sequence) {
            // After a failure, the changes were made by the attempt that failed.
            let had_changes = has_changed && (change.is_direct || inputs[0] != inputs[1]) || change.has_failed;
            // A commit that turns out not to reach the unit must not have its bake begin again.
            change.done = Some(Done { at: if had_changes || change.is_direct { at } else { last_at }, had_changes });
            change.has_failed &= change.is_undone || change.is_overridden;
        }
        if result.applied.is_none() {
            (self.state, self.undo, self.published) = Default::default();
        }
        (self.applied, self.failure) = (result.applied.clone(), None);
        self.applied_sequence = self.applied_sequence.max(attempt.sequence);
        self.unfinished.retain(|later, _| *later > attempt.assignment);
        self.execs.retain(|later| *later > attempt.assignment);
        if has_changed {
            self.left_place = None;
        }
        if self.unfinished.is_empty() {
            (self.attempted, self.left_due) = (None, None);
        }
    }
}
