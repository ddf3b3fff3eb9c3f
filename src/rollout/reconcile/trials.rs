//! What has become of each edit on one unit: whether the unit has run it, since when, and until when.

use crate::{
    model::{
        edit::ShortHash,
        id::{CommitNumber, ReservationId},
        time::Moment,
    },
    rollout::ledger::{ApplyResult, CheckResult, PastApply},
};

/// A position in `EditTable::edits`.
pub type EditId = usize;

/// One edit on one unit.
#[derive(Clone, Copy)]
pub struct Trial {
    pub edit: EditId,
    pub commit: CommitNumber,
    pub subject: ShortHash,
    pub value: ShortHash,
    pub before: ShortHash,
    pub is_direct: bool,
    /// The edit removes the unit.
    pub is_a_removal: bool,
    /// The unit was added after the commit, with the edit's value.
    pub is_inherited: bool,
    pub state: TrialState,
    /// The commit from which on main has another value for this unit.
    pub replaced_at: Option<CommitNumber>,
    /// That other value is the one from before the edit.
    pub is_taken_back: bool,
    /// `None` once the unit has passed the commit, or if it runs the edit's value anyway.
    pub lacked_since: Option<Moment>,
    /// Before the unit got the edit, main went back to a value that comes before the edit.
    pub is_gone_back_on: bool,
    /// The edit is aborted, or its value holds that of an aborted edit.
    pub is_aborted: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TrialState {
    Due,
    /// The unit has the value without the edit, or no output has carried the edit to it.
    NotNeeded,
    /// The unit went straight to a later value.
    Skipped,
    /// An apply is running, or was cut short.
    Begun,
    Failed,
    Ran(Stint),
}

/// The time for which a unit has run one value without a break.
#[derive(Clone, Copy, PartialEq)]
pub struct Stint {
    pub since: Moment,
    pub reservation: ReservationId,
    /// An empty plan makes no canary.
    pub has_changed: bool,
    /// When an apply began to replace the value, with the last health check before that.
    pub end: Option<(Moment, Option<CheckResult>)>,
}

impl TrialState {
    pub fn stint(self) -> Option<Stint> {
        if let Self::Ran(stint) = self {
            Some(stint)
        } else {
            None
        }
    }
}

pub fn state_after(apply: &PastApply) -> TrialState {
    match apply.result {
        ApplyResult::Begun => TrialState::Begun,
        ApplyResult::Failed | ApplyResult::PlanFailed => TrialState::Failed,
        ApplyResult::Changed | ApplyResult::Empty => TrialState::Ran(Stint {
            since: apply.ended_at,
            reservation: apply.attempt.reservation,
            has_changed: apply.result == ApplyResult::Changed,
            end: None,
        }),
    }
}
