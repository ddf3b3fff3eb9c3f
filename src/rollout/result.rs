//! What a worker reports about a unit. The ledger learns nothing in any other way.

use std::collections::{BTreeMap, BTreeSet};

use super::applied::Applied;
use crate::{
    model::{
        digest::Digest,
        id::{CommitId, CommitNumber, HeldId, UnitId},
        outcome::{Outcome, Status},
        secret::{Scrub, Scrubber},
        state::StateRecord,
        time::Moment,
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
    /// Set when it was applied, with or without changes.
    pub applied: Option<Applied>,
    /// Set when it was held because no review covers this plan.
    pub unreviewed: Option<UnreviewedPlan>,
    /// That same plan with its id, once the whole wave's results are known.
    pub held_plan: Option<HeldPlan>,
    /// Set when an apply under review began: what taking it back may do.
    pub undo: Option<Vec<ReviewedChange>>,
    /// Set when it was planned for a pull request.
    pub review: Option<Review>,
}

/// A plan that no review covers, and that a person may accept.
#[derive(Clone, Debug, PartialEq)]
pub struct HeldPlan {
    /// All the plans that one wave held have the same.
    pub id: HeldId,
    pub fingerprint: Digest,
    pub changes: Vec<ReviewedChange>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct UnreviewedPlan {
    pub fingerprint: Digest,
    pub changes: Vec<ReviewedChange>,
}

/// A laptop records each event as it happens. A job in Actions sends them on in its `WaveResults`.
#[derive(Clone, Copy)]
pub enum Event<'a> {
    /// Its state may change from now on. This has the commit whose config is applied, if there is one.
    Started(Option<&'a CommitId>),
    /// The same for a command of `exec`.
    ExecStarted(Option<&'a CommitId>),
    /// The apply that has started has changes to make.
    ChangesBegun,
    /// It was given to a job, which counts as a start, and that job is known to have left it alone.
    NotStarted,
    /// `exec` has changed its state, or may have.
    ChangedByExec,
    StateSeen(&'a StateRecord),
    /// Its last apply, with the outputs that its state has now.
    OutputsRead(&'a Applied),
    Ended(&'a UnitResult),
}

/// All that one wave's job has to tell the ledger.
#[derive(Default)]
pub struct WaveResults {
    pub units: Vec<UnitResult>,
    pub states_seen: BTreeMap<UnitId, StateRecord>,
    pub outputs_read: BTreeMap<UnitId, Applied>,
    /// The commit that each unit ran at. A unit that is missing ran at the one that it was assigned at.
    pub sequences: BTreeMap<UnitId, CommitNumber>,
    pub not_started: BTreeSet<UnitId>,
    pub health: Option<HealthResult>,
    /// The job did not take the approval that it was given.
    pub is_declined: bool,
}

#[derive(Clone, Copy)]
pub struct HealthResult {
    pub started_at: Moment,
    pub has_passed: bool,
}

impl UnitResult {
    /// Whether nothing is left to do for it: it was applied or destroyed, or its state has moved to another unit.
    pub fn is_done(&self) -> bool {
        self.applied.is_some() || self.outcome.status == Status::Destroyed || self.outcome.has_moved()
    }
}

impl From<Outcome> for UnitResult {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, applied: None, unreviewed: None, held_plan: None, undo: None, review: None }
    }
}

impl WaveResults {
    /// With those of another job of the same wave.
    pub fn extend(&mut self, other: Self) {
        let Self { units, states_seen, outputs_read, sequences, not_started, health, is_declined } = other;
        self.units.extend(units);
        self.states_seen.extend(states_seen);
        self.outputs_read.extend(outputs_read);
        self.sequences.extend(sequences);
        self.not_started.extend(not_started);
        (self.health, self.is_declined) = (self.health.or(health), self.is_declined || is_declined);
    }
}

/// What is known of `unit` before it runs. It counts as failed until it is known to have done better.
pub fn new_outcome(fleet: &Fleet, unit: &Unit, selected: Option<&Selected>) -> Outcome {
    Outcome {
        reasons: selected.map(|selected| selected.reasons.clone()).unwrap_or_default(),
        wave: fleet.wave_name(unit).map(str::to_owned),
        names: unit.own_names(),
        is_cluster: unit.cluster.is_some(),
        ..Outcome::new(unit.id.clone(), Status::Failed)
    }
}

pub fn outcomes(results: impl IntoIterator<Item = UnitResult>) -> Vec<Outcome> {
    results.into_iter().map(|result| result.outcome).collect()
}

impl Scrub for UnitResult {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.outcome.scrub(scrubber);
        self.applied.iter_mut().for_each(|applied| applied.scrub(scrubber));
    }
}

impl Scrub for WaveResults {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.units.scrub(scrubber);
        self.outputs_read.scrub(scrubber);
    }
}
