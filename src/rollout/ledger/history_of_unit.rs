//! What main has asked of one unit, and what the unit has really run. All evidence is worked out from these two lists.

use indexmap::IndexMap;

use super::{Attempt, CheckResult, LedgerContents, Record};
use crate::{
    model::{
        digest::Digest,
        edit::ShortHash,
        id::{CommitNumber, ReservationId},
        time::Moment,
    },
    rollout::ledger::Pick,
};

/// For how many subjects a unit remembers its previous value.
const MAX_PREVIOUS_VALUES: usize = 100;

/// What one commit means for one unit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnitChange {
    pub commit: CommitNumber,
    /// The unit's fingerprint at that commit. `None` where the commit lacks the unit.
    pub fingerprint: Option<Digest>,
    /// False if the commit can reach the unit only through the outputs of another.
    pub is_direct: bool,
    /// A position in the commit's `edit_lists`.
    pub edit_list: usize,
    pub pick: Option<Pick>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PastApply {
    pub attempt: Attempt,
    pub began_at: Moment,
    pub ended_at: Moment,
    pub result: ApplyResult,
    /// Whether the unit was given other outputs than at its last apply.
    pub has_new_inputs: bool,
    /// The wave's last health check before the apply. It is the last word on the values that the apply replaces.
    pub check_before: Option<CheckResult>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApplyResult {
    /// The apply is running, or was cut short, or applied only its targets.
    Begun,
    Changed,
    /// The plan was empty.
    Empty,
    Failed,
    /// The apply failed before it could change anything.
    PlanFailed,
}

/// An apply that no commit asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct UnitRequest {
    /// The units with the same number go through the waves and batches together.
    pub number: ReservationId,
    /// A request by hand makes the unit due. Any other only stands for a cause that does.
    pub is_by_hand: bool,
    pub is_promoted: bool,
    pub last_apply: Option<PastApply>,
}

impl ApplyResult {
    pub fn is_success(self) -> bool {
        matches!(self, Self::Changed | Self::Empty)
    }

    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::PlanFailed)
    }
}

impl UnitRequest {
    pub fn is_done(&self) -> bool {
        self.last_apply
            .is_some_and(|apply| apply.result.is_success())
    }
}

impl Record {
    /// The changes that the unit has yet to get.
    pub fn pending(&self) -> &[UnitChange] {
        &self.changes[self
            .changes
            .partition_point(|change| change.commit <= self.applied_commit)..]
    }

    pub fn open_request(&self) -> Option<&UnitRequest> {
        self.request.as_ref().filter(|request| !request.is_done())
    }

    /// The number of the request by hand that the unit has yet to get.
    pub fn request_by_hand(&self) -> Option<ReservationId> {
        let request = self.open_request()?;
        (request.is_by_hand && !self.has_the_request_of_a_pick()).then_some(request.number)
    }

    /// The unit's fingerprint at the ledger's head. `None` if the head lacks the unit.
    pub fn wanted(&self) -> Option<Digest> {
        self.pending()
            .last()
            .map_or(self.fingerprint(), |change| change.fingerprint)
    }

    /// The newest commit at which an apply has failed since the last one that succeeded.
    pub fn failed_at(&self) -> CommitNumber {
        let since = self
            .applies
            .iter()
            .rev()
            .take_while(|apply| !apply.result.is_success());
        since
            .filter(|apply| apply.result.is_failure())
            .map(|apply| apply.attempt.commit)
            .max()
            .unwrap_or_default()
    }

    /// Whether the unit had this value for the subject before the value that it has now.
    pub fn had_before(&self, subject: ShortHash, value: ShortHash) -> bool {
        self.previous_values.contains(&(subject, value))
    }

    pub(super) fn set_change(&mut self, change: UnitChange) {
        if change.fingerprint.is_some()
            && self
                .changes
                .last()
                .is_none_or(|last| last.commit < change.commit)
        {
            self.last_wave = None;
            self.last_freeze = None;
            self.stood_on.clear();
        }
        match self
            .changes
            .binary_search_by_key(&change.commit, |known| known.commit)
        {
            Ok(position) => self.changes[position] = change,
            Err(position) => self.changes.insert(position, change),
        }
    }

    /// The unit did not have its new id at the earlier commits, so it cannot be applied from them.
    pub(super) fn take_history_from(&mut self, old: &mut Self, renamed_at: CommitNumber) {
        self.changes = old
            .changes
            .drain(..)
            .map(|change| UnitChange {
                fingerprint: None,
                ..change
            })
            .collect();
        self.applies = std::mem::take(&mut old.applies);
        self.previous_values = std::mem::take(&mut old.previous_values);
        self.applied_commit = old.applied_commit;
        self.promoted_to = old.promoted_to;
        self.oldest_base = renamed_at;
    }

    /// Attempts at one commit that follow each other share an entry, which has the time at which the first began.
    pub(super) fn log(&mut self, mut apply: PastApply) {
        if apply.attempt.commit == CommitNumber::NONE {
            return;
        }
        let is_same_try = |last: &mut PastApply| {
            last.attempt.commit == apply.attempt.commit && !last.result.is_success()
        };
        if let Some(last) = self.applies.pop_if(is_same_try)
            && last.result != ApplyResult::PlanFailed
        {
            apply.began_at = last.began_at;
            apply.check_before = last.check_before;
            apply.result = match (last.result, apply.result) {
                (_, ApplyResult::PlanFailed) | (ApplyResult::Failed, ApplyResult::Begun) => {
                    ApplyResult::Failed
                }
                (ApplyResult::Failed, ApplyResult::Empty) => ApplyResult::Changed,
                (_, result) => result,
            };
        }
        self.applies.push(apply);
        if let Some(request) = &mut self.request
            && !request.is_done()
            && (!request.is_by_hand || request.number < apply.attempt.reservation)
        {
            request.last_apply = Some(apply);
        }
    }

    /// Call this before the unit is recorded as having `commit`.
    ///
    /// A value that the unit has gone back from, or that it ran while its wave was sick, is not one to go back to.
    pub(super) fn note_previous_values(
        &mut self,
        ledger: &LedgerContents,
        commit: CommitNumber,
        was_sick: bool,
    ) {
        // By subject, the value before the first edit and the value after the last.
        let mut net_changes = IndexMap::new();
        for change in self
            .pending()
            .iter()
            .take_while(|change| change.commit <= commit)
        {
            for (unit_edit, edit) in ledger.edits_of(change) {
                let (_, after) = net_changes
                    .entry(&edit.subject)
                    .or_insert((unit_edit.before.hash, edit.value.hash));
                *after = edit.value.hash;
            }
        }
        for (subject, (before, after)) in net_changes {
            if before == after {
                continue;
            }
            let subject = subject.hash();
            let is_going_back = self.had_before(subject, after);
            self.previous_values.retain(|(known, _)| *known != subject);
            if !is_going_back && !was_sick && self.applied.is_some() {
                self.previous_values.push((subject, before));
            }
        }
        self.previous_values.drain(
            ..self
                .previous_values
                .len()
                .saturating_sub(MAX_PREVIOUS_VALUES),
        );
    }

    /// The unit is current, so it has had all that its pending commits ask for since its last apply.
    pub(super) fn settle(&mut self) {
        self.failure = None;
        self.request.take_if(|request| !request.is_done());
        let Some(commit) = self.pending().last().map(|change| change.commit) else {
            return;
        };
        let at = self
            .applied
            .as_ref()
            .map_or(Moment(0), |applied| applied.at);
        self.applies.push(PastApply {
            attempt: Attempt {
                reservation: ReservationId::EARLIER_RUN,
                commit,
            },
            began_at: at,
            ended_at: at,
            result: ApplyResult::Empty,
            has_new_inputs: false,
            check_before: None,
        });
        self.applied_commit = commit;
    }

    /// Also drops the applies that say nothing of the changes that stay.
    pub(super) fn drop_changes(&mut self, commits: &[CommitNumber]) {
        self.changes
            .retain(|change| !commits.contains(&change.commit));
        self.oldest_base = commits
            .iter()
            .copied()
            .fold(self.oldest_base, CommitNumber::max);
        let mut last_success = Attempt::default();
        let mut follows_a_failure = false;
        self.applies.retain(|apply| {
            let is_brought_or_taken_off =
                |change: &UnitChange| change.is_in(last_success) != change.is_in(apply.attempt);
            let is_telling = follows_a_failure || self.changes.iter().any(is_brought_or_taken_off);
            follows_a_failure = is_telling && !apply.result.is_success();
            if apply.result.is_success() {
                last_success = apply.attempt;
            }
            is_telling
        });
    }
}
