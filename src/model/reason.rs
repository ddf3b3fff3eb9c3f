//! Why a unit waits, or was skipped, deferred or held. `report/reasons.rs` has the words for each.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    edit::EditName,
    id::{HeldId, UnitId},
    secret::{Scrub, Scrubber},
    time::Moment,
};
use crate::model::change_name::ChangeName;

/// A variant's name is its code in JSON, so none may be renamed.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Reason {
    /// With the outputs that it lacks, if particular ones.
    WaitsFor(UnitId, Vec<String>),
    WaitsForWave(String),
    InputsUnchanged,
    UpstreamStopped(UnitId),
    WaveStopped(String),
    NeedsConsent,
    Immutable(String),
    Removed,
    Excluded,
    /// The config does not say yet where its state is.
    HasBlanks,
    Interrupted,
    Unreviewed,
    Denied,
    /// A newer commit has been applied, or has taken over.
    Superseded,
    /// With the wave's name.
    BatchStopped(String),
    RemovalNeedsConsent,
    /// Removed, and its state belongs to this other unit.
    StateTakenOver(UnitId),
    /// Removed, and this dependent has yet to be destroyed.
    StillNeededBy(UnitId),
    /// Drift cannot be told from a half-done apply.
    Unsettled,
    /// Its state is not as the ledger has it.
    StateIsEmpty,
    StateIsAnother,
    StateIsOlder,
    /// New, and on the backend of this removed unit, whose state is not there.
    StateOfRemovedIsMissing(UnitId),
    /// With the unit whose state it is.
    StateIsOwned(UnitId),
    /// This other unit's state cannot be read, and may be the same one.
    StateMayBeOwned(UnitId),
    /// With where the state is that an earlier apply could not save.
    StateIsUnsaved(String),
    /// Removed, and its state has passed to this unit, which the ledger does not have yet.
    StateAwaitsApply(UnitId),
    /// Removed, and this unit, whose state cannot be read, may have taken its state over.
    StateMayBeTakenOver(UnitId),
    PreventsDestroy,
    /// The health check of this wave failed.
    Unhealthy(String),
    /// It was planned in search of a canary, and has changes.
    WaitsForCanary,
    Manual,
    /// Only the resources that `--target` names were applied.
    Targeted,
    /// Removed, and `moved` gives it this id.
    Moved(UnitId),
    /// It is moved from this unit, and its own address holds another state.
    MoveIsBlocked(UnitId),
    /// Moved to this unit, which has been applied on another state.
    MovedTooLate(UnitId),
    /// It would be built from nothing, and is like a removed unit. With the entry of `moved` that would say so.
    SeemsRenamed(String),
    /// It would be built from nothing, and this entry of `to_confirm` is about it.
    AddressIsAGuess(String),
    /// It would be built from nothing, and was in the repository before the config was.
    OlderThanTheConfig,
    /// Its state holds many clusters, and its plan may change this one, which is frozen.
    ChangesFrozenCluster(String),
    /// An edit of `waves` took it out of this wave's place, and so past a bake, an approval or a freeze.
    SkipsAGuard(String),
    /// `exec` has changed its state, and a plan that nobody is shown deletes from it.
    DeletesAfterExec,
    /// Its last apply was given this from outside git, and one that nobody is shown is not.
    LacksInput(String),
    /// Removed, and this unit has resources with the same ids, which may or may not be the same resources.
    MayShareResources(UnitId),
    /// It was confirmed on a copy of its state, and the plan on the real state differs.
    PlanChanged,
    /// A `stepwise` version would go down, or skip a minor.
    NotStepwise {
        path: String,
        from: String,
        to: String,
    },

    /// `on` is `cluster`, `stack`, `wave`, or the `removal` of a unit whose freeze was deleted along with it.
    Frozen {
        on: String,
        until: Option<Moment>,
        why: Option<String>,
    },
    Paused {
        wave: String,
        by: String,
        why: String,
    },
    WindowClosed {
        wave: String,
        opens: Moment,
    },
    /// The edit has yet to be applied to this unit of an earlier wave.
    EarlierWave(Evidence, UnitId),
    FailedEarlier(Evidence, UnitId),
    /// That wave failed its health check with the edit, and runs the edit no longer, so no later check can clear it.
    FailedHealth(Evidence),
    /// Every unit of that wave that had the edit has been given its old value back.
    TakenBack(Evidence, UnitId),
    /// This unit went on to another value before the edit's time was up.
    Replaced(Evidence, UnitId),
    /// No unit of that wave can run the edit: each is frozen, pinned or removed.
    Untried(Evidence, UnitId),
    Baking(Evidence, Countdown),
    EarlierBatch(Evidence),
    Soaking(Evidence, Countdown),
    /// The health check of this wave is to be run.
    AwaitsHealth(String),
    Aborted {
        change: Box<ChangeName>,
        by: String,
        why: String,
    },
    /// The unit is to get a change alone, or to lose one, and what it runs is at no commit to start from.
    NoCommitToStartFrom,
    /// A later commit has gone back from the edit to what the unit runs.
    GoneBack(Arc<EditName>),
    /// The unit keeps this value until it is proven, since later units have waited long for one.
    KeepsValue(Evidence, Option<Moment>),
    /// The unit must be applied with this edit before it goes further, and no commit that has the edit can be used.
    CannotSkip(Arc<EditName>),
    /// Under `in-order`: this earlier wave is being applied.
    WaveUnderWay(String),
    /// This unit is to be applied first.
    AwaitsUnit(UnitId),
    /// This removed unit stands on the unit, and is to be destroyed first.
    AwaitsRemoval(UnitId),
    /// A run has reserved the unit, and has not finished it.
    Reserved,
    /// The same, by this person on their own machine.
    ReservedBy(String),
    /// The same, and the run's jobs wait for the reviewers of this environment.
    AwaitsApproval(String),
    AwaitsAcceptance(HeldId),
    /// Work is ready, and the last runs did none of it.
    NoProgress,
    /// A run has reserved other units of this wave.
    WaveReserved(String),
    /// A person rejected or cancelled the last jobs of this wave.
    Declined(String),
    JobsLost(String),
    LastAttemptFailed,
    LastPlanHeld,
    LastPlanDeferred,
    /// The unit's config has changed since the run began.
    ConfigChanged,
    /// The config has changed since the run began, and has errors.
    NewerConfigHasErrors,
    OutOfTime,
    /// A job could not learn how many clusters have failed in the other jobs of its batch.
    FailuresUnknown,
    /// A pause or an abort waits for a runner, and the job has made way for it.
    PauseIsQueued,
    /// The ledger has no approval at this gate.
    NoApproval(String),
    SelfApproved {
        login: String,
        environment: String,
    },
}

/// An edit, and the wave in which it is to be proven.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Evidence {
    pub edit: Arc<EditName>,
    pub wave: String,
}

/// How far a bake or a soak has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Countdown {
    pub since: Moment,
    pub now: Moment,
    pub until: Moment,
}

impl Reason {
    /// What programs match on. No code changes its meaning.
    pub fn code(&self) -> &'static str {
        self.into()
    }

    /// When the wait ends by itself.
    pub fn until(&self) -> Option<Moment> {
        match self {
            Self::Frozen { until, .. } | Self::KeepsValue(_, until) => *until,
            Self::WindowClosed { opens, .. } => Some(*opens),
            Self::Baking(_, countdown) | Self::Soaking(_, countdown) => Some(countdown.until),
            _ => None,
        }
    }

    /// Whether the unit's turn is yet to come. Reports count these units as waiting.
    pub fn is_a_wait(&self) -> bool {
        matches!(
            self,
            Self::Paused { .. }
                | Self::WindowClosed { .. }
                | Self::EarlierWave(..)
                | Self::FailedEarlier(..)
                | Self::FailedHealth(_)
                | Self::TakenBack(..)
                | Self::Replaced(..)
                | Self::Untried(..)
                | Self::Baking(..)
                | Self::EarlierBatch(_)
                | Self::BatchStopped(_)
                | Self::Soaking(..)
                | Self::AwaitsHealth(_)
                | Self::Aborted { .. }
                | Self::NoCommitToStartFrom
                | Self::GoneBack(_)
                | Self::KeepsValue(..)
                | Self::CannotSkip(_)
                | Self::WaveUnderWay(_)
                | Self::AwaitsUnit(_)
                | Self::AwaitsRemoval(_)
                | Self::Reserved
                | Self::WaveReserved(_)
                | Self::Declined(_)
                | Self::JobsLost(_)
                | Self::LastAttemptFailed
                | Self::LastPlanHeld
                | Self::LastPlanDeferred
                | Self::PlanChanged
                | Self::ConfigChanged
                | Self::NewerConfigHasErrors
                | Self::OutOfTime
                | Self::FailuresUnknown
                | Self::PauseIsQueued
                | Self::NoApproval(_)
                | Self::SelfApproved { .. }
        )
    }
}

impl Scrub for Reason {
    fn scrub(&mut self, scrubber: &Scrubber) {
        let edit = match self {
            Self::Frozen {
                why: Some(text), ..
            }
            | Self::Paused { why: text, .. } => return text.scrub(scrubber),
            Self::Aborted { change, why, .. } => {
                change.scrub(scrubber);
                return why.scrub(scrubber);
            }
            Self::NotStepwise { from, to, .. } => {
                from.scrub(scrubber);
                return to.scrub(scrubber);
            }
            Self::EarlierWave(evidence, _)
            | Self::FailedEarlier(evidence, _)
            | Self::FailedHealth(evidence)
            | Self::TakenBack(evidence, _)
            | Self::Replaced(evidence, _)
            | Self::Untried(evidence, _)
            | Self::Baking(evidence, _)
            | Self::EarlierBatch(evidence)
            | Self::Soaking(evidence, _)
            | Self::KeepsValue(evidence, _) => &mut evidence.edit,
            Self::GoneBack(edit) | Self::CannotSkip(edit) => edit,
            _ => return,
        };
        if let Some(value) = &mut Arc::make_mut(edit).value {
            value.scrub(scrubber);
        }
    }
}
