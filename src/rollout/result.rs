//! How a unit's turn ended.

use super::applied::Applied;
use crate::{
    model::{
        digest::Digest,
        id::{HeldId, UnitId},
        outcome::{Outcome, Status},
        secret::{Scrub, Scrubber},
    },
    plan::review::{Review, ReviewedChange},
    repo::{
        affected::Selected,
        fleet::{Fleet, unit::Unit},
    },
};

/// How one unit ended.
#[derive(Clone)]
pub struct UnitResult {
    pub outcome: Outcome,
    /// Set when the unit was applied, with or without changes.
    pub applied: Option<Applied>,
    /// Set when the unit was held because no review covers this plan.
    pub unreviewed: Option<UnreviewedPlan>,
    /// Set when an apply under review began: what taking it back may do.
    pub undo: Option<Vec<ReviewedChange>>,
    /// Set when the unit was planned for a pull request.
    pub review: Option<Review>,
    pub has_failed_verify: bool,
}

/// A plan that no review covers, and that a person may accept.
#[derive(Clone, Debug, PartialEq)]
pub struct HeldPlan {
    /// All the plans that one wave held have the same id.
    pub id: HeldId,
    pub fingerprint: Digest,
    pub changes: Vec<ReviewedChange>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct UnreviewedPlan {
    pub fingerprint: Digest,
    pub changes: Vec<ReviewedChange>,
}

impl UnitResult {
    /// Whether nothing is left to do for the unit: it was applied or destroyed, or its state has moved to another unit.
    pub fn is_done(&self) -> bool {
        self.applied.is_some()
            || self.outcome.status == Status::Destroyed
            || self.outcome.has_moved()
    }
}

impl From<Outcome> for UnitResult {
    fn from(outcome: Outcome) -> Self {
        Self {
            outcome,
            applied: None,
            unreviewed: None,
            undo: None,
            review: None,
            has_failed_verify: false,
        }
    }
}

/// What is known of `unit` before it runs. It counts as failed until it is known to have done better.
pub fn new_outcome(fleet: &Fleet, unit: &Unit, selected: Option<&Selected>) -> Outcome {
    Outcome {
        reasons: selected
            .map(|selected| selected.reasons.clone())
            .unwrap_or_default(),
        wave: fleet.wave_name(unit).map(str::to_owned),
        names: unit.identifying_names(),
        is_cluster: unit.cluster.is_some(),
        ..Outcome::new(unit.id.clone(), Status::Failed)
    }
}

pub fn outcomes(results: impl IntoIterator<Item = UnitResult>) -> Vec<Outcome> {
    results.into_iter().map(|result| result.outcome).collect()
}

/// Of the outcomes of a search for drift.
pub fn drifted(outcomes: &[Outcome]) -> Vec<UnitId> {
    let drifted = outcomes
        .iter()
        .filter(|outcome| outcome.status == Status::Changes);
    drifted.map(|outcome| outcome.id.clone()).collect()
}

impl Scrub for UnitResult {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.outcome.scrub(scrubber);
        if let Some(applied) = &mut self.applied {
            applied.scrub(scrubber);
        }
    }
}
