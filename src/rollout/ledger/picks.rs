//! A unit that runs no commit of main as it is. A hotfix and an abort both come down to one thing: the unit runs an
//! older commit, with some later changes picked onto it.

use crate::{
    model::id::{CommitNumber, ReservationId},
    rollout::ledger::{Attempt, LedgerContents, Record, UnitChange, UnitRequest},
};

/// The applies of a unit that include one of its changes, although they are of an older commit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pick {
    /// The reservations after this number include the change.
    pub from: ReservationId,
    /// Those after this number do not.
    pub until: Option<ReservationId>,
    /// Whether the unit has been applied with the change.
    pub is_had: bool,
}

impl Pick {
    pub fn is_in(self, reservation: ReservationId) -> bool {
        self.from < reservation && self.until.is_none_or(|until| reservation < until)
    }
}

impl UnitChange {
    pub fn open_pick(&self) -> Option<Pick> {
        self.pick.filter(|pick| pick.until.is_none())
    }

    /// Whether the unit runs the change, ahead of those before it.
    pub fn is_had_alone(&self) -> bool {
        self.open_pick().is_some_and(|pick| pick.is_had)
    }

    /// Whether the unit is to get the change, ahead of those before it.
    pub fn is_due_alone(&self) -> bool {
        self.open_pick().is_some_and(|pick| !pick.is_had)
    }

    /// Whether an apply at `commit` is for the sake of this change.
    pub fn is_brought_at(&self, commit: CommitNumber) -> bool {
        self.commit <= commit || self.is_due_alone()
    }

    pub fn is_in(&self, attempt: Attempt) -> bool {
        self.commit <= attempt.commit
            || self
                .pick
                .is_some_and(|pick| pick.is_in(attempt.reservation))
    }
}

impl LedgerContents {
    /// The commits that can be loaded, and at which the unit is as it runs now without its picks. Oldest first.
    pub fn bases_for_picks(&self, record: &Record) -> Vec<CommitNumber> {
        let base = record.base_for_picks();
        let next_change = record
            .pending()
            .iter()
            .map(|change| change.commit)
            .find(|commit| *commit > base);
        let same = base..next_change.unwrap_or(CommitNumber::LAST);
        let loadable = self.commits.iter().filter(|seen| seen.loadable().is_some());
        loadable
            .map(|seen| seen.number)
            .filter(|number| same.contains(number))
            .collect()
    }
}

impl Record {
    /// Whether the unit is to get a change alone, or to lose one.
    pub fn is_being_steered(&self) -> bool {
        !self.rollback_of.is_empty() || self.pending().iter().any(UnitChange::is_due_alone)
    }

    /// Whether the unit was given a change to get alone after `reservation` was made.
    pub fn has_a_pick_since(&self, reservation: ReservationId) -> bool {
        let mut picks = self.pending().iter().filter_map(UnitChange::open_pick);
        picks.any(|pick| !pick.is_had && pick.from > reservation)
    }

    /// The commits to pick onto `commit`, if the unit is applied there now.
    pub fn picks_onto(&self, commit: CommitNumber) -> Vec<CommitNumber> {
        let later = self
            .pending()
            .iter()
            .filter(|change| change.commit > commit);
        later
            .filter(|change| change.open_pick().is_some())
            .map(|change| change.commit)
            .collect()
    }

    /// The commits that were picked for `attempt`.
    pub fn picks_in(&self, attempt: Attempt) -> Vec<CommitNumber> {
        let later = self
            .changes
            .iter()
            .filter(|change| change.commit > attempt.commit);
        later
            .filter(|change| change.is_in(attempt))
            .map(|change| change.commit)
            .collect()
    }

    /// The commit on top of which the unit gets a change alone. It never gets an older commit than one it has begun.
    pub fn base_for_picks(&self) -> CommitNumber {
        self.applied_commit.max(self.begun_at())
    }

    /// Whether the unit's request only takes a change that is promoted alone through the batches.
    pub fn has_the_request_of_a_pick(&self) -> bool {
        let mut picks = self.changes.iter().filter_map(|change| change.pick);
        let number = self.request.as_ref().map(|request| request.number);
        picks.any(|pick| Some(pick.from) == number)
    }

    /// Promotes the changes that `is_wanted`, and no other. `number` is the command's.
    pub(super) fn promote_alone(
        &mut self,
        is_wanted: impl Fn(CommitNumber) -> bool,
        number: ReservationId,
    ) {
        let pending = self.pending();
        let Some(last) = pending.iter().rposition(|change| is_wanted(change.commit)) else {
            return;
        };
        let is_next_anyway = pending[..last]
            .iter()
            .all(|change| is_wanted(change.commit));
        let is_a_removal = pending[last].fingerprint.is_none() && self.wanted().is_none();
        if is_next_anyway || is_a_removal {
            self.promoted_to = self.promoted_to.max(pending[last].commit);
            return;
        }
        for change in &mut self.changes {
            if change.commit <= self.applied_commit
                || !is_wanted(change.commit)
                || change.is_had_alone()
            {
                continue;
            }
            change.pick = Some(Pick {
                from: number,
                until: None,
                is_had: false,
            });
            if change.is_direct {
                self.request = Some(UnitRequest {
                    number,
                    is_by_hand: true,
                    is_promoted: true,
                    last_apply: None,
                });
            }
        }
    }

    /// From now on the unit lacks `commit` again, and keeps its later changes as picks.
    pub(super) fn take_off(&mut self, commit: CommitNumber, number: ReservationId) {
        let before = CommitNumber(commit.0.saturating_sub(1));
        if self.has_the_request_of_a_pick()
            && self
                .pending()
                .iter()
                .all(|change| change.commit == commit || !change.is_due_alone())
        {
            self.request = None;
        }
        let mut may_run_it = commit <= self.base_for_picks();
        for change in &mut self.changes {
            if change.commit == commit
                && let Some(pick) = &mut change.pick
                && pick.until.is_none()
            {
                pick.until = Some(number);
                may_run_it |= pick.is_had || !self.unfinished.is_empty();
            } else if commit < change.commit && change.commit <= self.applied_commit {
                let from = change.open_pick().map_or(number, |pick| pick.from);
                change.pick = Some(Pick {
                    from,
                    until: None,
                    is_had: true,
                });
            }
        }
        self.applied_commit = self.applied_commit.min(before);
        for begun_at in self.unfinished.values_mut() {
            *begun_at = before.min(*begun_at);
        }
        self.last_end = None;
        if may_run_it {
            self.rollback_of.insert(commit);
        }
    }

    /// Call this when `attempt` has left the unit with all that it includes.
    pub(super) fn note_picks_had(&mut self, attempt: Attempt) {
        for pick in self
            .changes
            .iter_mut()
            .filter_map(|change| change.pick.as_mut())
        {
            pick.is_had |= pick.is_in(attempt.reservation);
        }
    }
}
