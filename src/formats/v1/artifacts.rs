//! The files that the jobs of one run pass to each other. One release writes and reads them, so they may change freely.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    VERSION,
    handoff::PackedOutputs,
    ledger::{StoredApplied, StoredState},
    origin::StoredOrigin,
    outcome::StoredOutcome,
    review::{StoredReview, StoredReviewedChange, StoredReviewedChanges},
};
use crate::{
    formats::convert::{Stored, read_versioned},
    model::{
        digest::Digest,
        id::{CommitId, CommitNumber, HeldId, LegId, ProjectKey, PullNumber, ReservationId, UnitId},
        outcome::{Outcome, Status},
        output::OutputNames,
        time::Moment,
    },
    repo::affected::{Selected, SelectedAs},
    rollout::{
        inputs::resources::Resources,
        reconcile::BatchLimits,
        request::{RequestKind, RunRequest},
        result::{HealthResult, UnitResult, UnreviewedPlan, WaveResults},
        reviews::Reviews,
        spread::JobPart,
        upstream::RequiredNames,
        wave::{RunCommit, RunState, WaveJob},
    },
};

/// `leg.json`: what one matrix job of a pull request planned.
pub struct LegFile {
    pub outcomes: Vec<Outcome>,
    pub reviews: Reviews,
    pub outputs: PackedOutputs,
}

/// `baton.json`: how far a rollout has come, with the outputs of its waves so far.
pub struct ProgressFile {
    pub progress: RunState,
    pub outputs: PackedOutputs,
}

/// `result.json`: what one wave's job did.
#[derive(Default)]
pub struct ResultFile {
    pub results: WaveResults,
    pub outputs: PackedOutputs,
}

#[derive(Serialize, Deserialize)]
struct StoredLeg {
    version: u32,
    commit: CommitId,
    leg: LegId,
    outcomes: Vec<StoredOutcome>,
    outputs: PackedOutputs,
    reviews: BTreeMap<UnitId, StoredReview>,
}

#[derive(Serialize, Deserialize)]
struct StoredProgress {
    version: u32,
    at: StoredRunCommit,
    request: StoredRequest,
    reviewed: BTreeMap<UnitId, StoredReviewedChanges>,
    pulls: BTreeSet<PullNumber>,
    outcomes: Vec<StoredOutcome>,
    outputs: PackedOutputs,
    held_id: Option<HeldId>,
    next_job: Option<StoredWaveJob>,
    first_assignment: Option<ReservationId>,
    has_progressed: bool,
}

#[derive(Serialize, Deserialize)]
struct StoredResult {
    version: u32,
    commit: CommitId,
    outcomes: Vec<StoredOutcome>,
    /// Of the units that were applied, and of those that were only read.
    applied: BTreeMap<UnitId, StoredApplied>,
    held: StoredHeldPlans,
    outputs: PackedOutputs,
    states: BTreeMap<UnitId, StoredState>,
    sequences: BTreeMap<UnitId, CommitNumber>,
    not_started: BTreeSet<UnitId>,
    undo: BTreeMap<UnitId, Vec<StoredReviewedChange>>,
    health: Option<StoredHealthResult>,
    is_declined: bool,
}

/// Each with its unit's fingerprint.
type StoredHeldPlans = BTreeMap<UnitId, (Digest, Vec<StoredReviewedChange>)>;

stored! {
    struct StoredRunCommit for RunCommit {
        commit: CommitId,
        sequence: CommitNumber,
    }

    struct StoredRequest for RunRequest {
        kind: StoredRequestKind,
        only: Vec<String>,
        resources: StoredResources,
        allow_destroy: bool,
        accept: Option<HeldId>,
        pull: Option<PullNumber>,
        origin: StoredOrigin,
    }

    struct StoredResources for Resources {
        targets: Vec<String>,
        replacements: Vec<String>,
    }

    enum StoredRequestKind for RequestKind {
        Apply,
        Plan,
        Drift,
    }

    struct StoredWaveJob for WaveJob {
        wave: String,
        units: BTreeMap<UnitId, StoredSelected>,
        wanted: BTreeMap<UnitId, StoredWantedOutputs>,
        assignment: Option<ReservationId>,
        assigned_at: BTreeMap<UnitId, CommitNumber>,
        attempt: u64,
        parts: Vec<StoredJobPart>,
        shared_batch: Option<StoredBatchLimits>,
        checks_health: bool,
        commits: BTreeSet<CommitNumber>,
        may_not_approve: BTreeMap<String, BTreeSet<String>>,
    }

    struct StoredJobPart for JobPart {
        units: BTreeSet<UnitId>,
        parallel: Option<usize>,
    }

    struct StoredBatchLimits for BatchLimits {
        max_failures: Option<usize>,
        only_if_empty: BTreeSet<UnitId>,
    }

    struct StoredHealthResult for HealthResult {
        started_at: Moment,
        has_passed: bool,
    }

    struct StoredSelected for Selected {
        change: StoredSelectedChange,
        reasons: Vec<String>,
    }

    pub enum StoredSelectedChange for SelectedAs {
        Added,
        Changed,
        Removed,
        Downstream,
    }

    struct StoredWantedOutputs for RequiredNames {
        used: StoredOutputNames,
        values: StoredOutputNames,
    }

    enum StoredOutputNames for OutputNames {
        All,
        These(names: Arc<BTreeSet<String>>),
    }
}

impl LegFile {
    pub const NAME: &str = "leg.json";

    /// The artifact's name, which ends in the run's attempt.
    pub fn artifact_prefix(project: &ProjectKey, leg: &LegId) -> String {
        format!("fleetrun-leg-{}-{leg}-", project.short())
    }

    pub fn write(&self, commit: &CommitId, leg: &LegId) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&StoredLeg {
            version: VERSION,
            commit: commit.clone(),
            leg: leg.clone(),
            outcomes: Stored::store(&self.outcomes),
            outputs: self.outputs.clone(),
            reviews: Stored::store(&self.reviews),
        })?)
    }

    pub fn read(bytes: &[u8], commit: &CommitId, leg: &LegId) -> Result<Self> {
        let stored: StoredLeg = read_versioned(bytes, VERSION)?;
        let is_own = stored.commit == *commit && stored.leg == *leg;
        ensure!(is_own, "it belongs to leg {} of commit {}", stored.leg, stored.commit.short());
        Ok(Self { outcomes: stored.outcomes.load(), reviews: stored.reviews.load(), outputs: stored.outputs })
    }
}

impl ProgressFile {
    pub const NAME: &str = "baton.json";

    /// `position` is that of the wave which it prepares, from 0.
    pub fn artifact_name(project: &ProjectKey, position: usize, attempt: u64) -> String {
        format!("fleetrun-wave-{}-{}-{attempt}", project.short(), position + 1)
    }

    pub fn attempt_in(artifact_name: &str) -> Option<u64> {
        artifact_name.rsplit('-').next()?.parse().ok()
    }

    pub fn write(&self) -> Result<Vec<u8>> {
        let RunState { at, request, reviewed, pulls, outcomes, held_id, next_job, first_assignment, has_progressed } =
            &self.progress;
        Ok(serde_json::to_vec(&StoredProgress {
            version: VERSION,
            at: Stored::store(at),
            request: Stored::store(request),
            reviewed: Stored::store(reviewed),
            pulls: pulls.clone(),
            outcomes: Stored::store(outcomes),
            outputs: self.outputs.clone(),
            held_id: held_id.clone(),
            next_job: Stored::store(next_job),
            first_assignment: *first_assignment,
            has_progressed: *has_progressed,
        })?)
    }

    pub fn read(bytes: &[u8], commit: &CommitId) -> Result<Self> {
        let stored: StoredProgress = read_versioned(bytes, VERSION)?;
        let progress = RunState {
            at: stored.at.load(),
            request: stored.request.load(),
            reviewed: stored.reviewed.load(),
            pulls: stored.pulls,
            outcomes: stored.outcomes.load(),
            held_id: stored.held_id,
            next_job: stored.next_job.load(),
            first_assignment: stored.first_assignment,
            has_progressed: stored.has_progressed,
        };
        ensure!(progress.at.commit == *commit, "it belongs to commit {}", progress.at.commit.short());
        Ok(Self { progress, outputs: stored.outputs })
    }
}

impl ResultFile {
    pub const NAME: &str = "result.json";

    /// From the name of the artifact that prepared the wave, and the job's place in the matrix. The name ends in the
    /// run's attempt.
    pub fn artifact_prefix(progress_artifact: &str, index: usize) -> String {
        let job = if index == 0 { String::new() } else { format!("job{}-", index + 1) };
        format!("{progress_artifact}-{job}result-")
    }

    pub fn extend(&mut self, other: Self) {
        self.results.extend(other.results);
        self.outputs.extend(other.outputs);
    }

    pub fn write(&self, commit: &CommitId) -> Result<Vec<u8>> {
        let WaveResults { units, states_seen, outputs_read, sequences, not_started, health, is_declined } =
            &self.results;
        let undo = units.iter().filter_map(|unit| Some((unit.outcome.id.clone(), Stored::store(unit.undo.as_ref()?))));
        let applied = units.iter().filter_map(|unit| Some((&unit.outcome.id, unit.applied.as_ref()?)));
        Ok(serde_json::to_vec(&StoredResult {
            version: VERSION,
            commit: commit.clone(),
            outcomes: units.iter().map(|unit| Stored::store(&unit.outcome)).collect(),
            applied: outputs_read.iter().chain(applied).map(|(id, own)| (id.clone(), Stored::store(own))).collect(),
            held: self.held_plans(),
            outputs: self.outputs.clone(),
            states: Stored::store(states_seen),
            sequences: sequences.clone(),
            not_started: not_started.clone(),
            undo: undo.collect(),
            health: Stored::store(health),
            is_declined: *is_declined,
        })?)
    }

    pub fn read(bytes: &[u8], commit: &CommitId) -> Result<Self> {
        let stored: StoredResult = read_versioned(bytes, VERSION)?;
        ensure!(stored.commit == *commit, "it belongs to commit {}", stored.commit.short());
        let (mut applied, mut held, mut undo) = (stored.applied.load(), stored.held.load(), stored.undo.load());
        let result = |outcome: Outcome| UnitResult {
            applied: matches!(outcome.status, Status::Applied | Status::NoChanges)
                .then(|| applied.remove(&outcome.id))
                .flatten(),
            unreviewed: held.remove(&outcome.id).map(|(fingerprint, changes)| UnreviewedPlan { fingerprint, changes }),
            undo: undo.remove(&outcome.id),
            ..outcome.into()
        };
        let units = stored.outcomes.load().into_iter().map(result).collect();
        let results = WaveResults {
            units,
            states_seen: stored.states.load(),
            outputs_read: applied,
            sequences: stored.sequences,
            not_started: stored.not_started,
            health: stored.health.load(),
            is_declined: stored.is_declined,
        };
        Ok(Self { results, outputs: stored.outputs })
    }

    /// Stands for exactly these held plans. It is a hash of their stored form, so it is part of the format.
    pub fn held_id(&self) -> Option<HeldId> {
        let held = Some(self.held_plans()).filter(|held| !held.is_empty())?;
        Some(HeldId::new(Digest::of(json!(held).to_string()).short()))
    }

    fn held_plans(&self) -> StoredHeldPlans {
        let held = self.results.units.iter().filter_map(|unit| Some((&unit.outcome.id, unit.unreviewed.as_ref()?)));
        held.map(|(id, plan)| (id.clone(), (plan.fingerprint, Stored::store(&plan.changes)))).collect()
    }
}

/// It holds `report.md` and `report.json`.
pub fn report_artifact_name(project: &ProjectKey, attempt: u64) -> String {
    format!("fleetrun-report-{}-{attempt}", project.short())
}

/// An empty artifact, by which one job tells the others of its batch that one more cluster has failed.
pub fn failure_artifact_prefix(progress_artifact: &str) -> String {
    format!("{progress_artifact}-failure-")
}

/// It holds the states that one job of a wave could not save, encrypted.
pub fn states_artifact_name(project: &ProjectKey, wave: &str, index: usize, attempt: u64) -> String {
    let job = if index == 0 { wave.to_owned() } else { format!("{wave}\n{index}") };
    format!("fleetrun-state-{}-{}-{attempt}", project.short(), &Digest::of(job).short()[..8])
}
