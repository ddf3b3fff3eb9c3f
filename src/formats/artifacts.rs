//! The files that the jobs of one run pass to each other. One release writes and reads them, so they may change freely.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::v1::{
    handoff::PackedOutputs,
    json::StoredSelectedChange,
    ledger::{StoredApplied, StoredState},
    origin::StoredOrigin,
    outcome::StoredOutcome,
    review::{StoredReview, StoredReviewedChange, StoredReviewedChanges},
};
use crate::{
    formats::{
        convert::{Stored, read_versioned},
        v1::ledger::StoredHeldPlan,
        v2::ledger::{StoredAttempt, StoredEnding},
        v3::ledger::StoredHealthCheck,
    },
    model::{
        digest::Digest,
        id::{
            CommitId, CommitNumber, HeldId, PlanJobId, ProjectKey, PullNumber, ReservationId,
            UnitId,
        },
        outcome::{Outcome, Status},
        output::OutputNames,
        time::Moment,
    },
    repo::affected::Selected,
    rollout::{
        inputs::resources::Resources,
        job::{JobEvent, JobResults},
        ledger::{UnitEnd, UnitEvent},
        reconcile::BatchLimits,
        request::{RequestKind, RunRequest},
        result::{UnitResult, UnreviewedPlan},
        reviews::Reviews,
        split::JobPart,
        upstream::RequiredNames,
        wave::{RunCommit, RunState, WaveJob},
    },
};

const VERSION: u32 = 1;

/// `leg.json`: what one matrix job of a pull request planned.
pub struct PlanJobFile {
    pub outcomes: Vec<Outcome>,
    pub reviews: Reviews,
    pub outputs: PackedOutputs,
}

/// `run-state.json`: how far a rollout has come, with the outputs of its waves so far.
pub struct RunStateFile {
    pub state: RunState,
    pub outputs: PackedOutputs,
}

/// `result.json`: what one wave's job did.
#[derive(Default)]
pub struct ResultFile {
    pub results: JobResults,
    pub outputs: PackedOutputs,
}

#[derive(Serialize, Deserialize)]
struct StoredPlanJob {
    version: u32,
    commit: CommitId,
    #[serde(rename = "leg")]
    plan_job: PlanJobId,
    outcomes: Vec<StoredOutcome>,
    outputs: PackedOutputs,
    reviews: BTreeMap<UnitId, StoredReview>,
}

#[derive(Serialize, Deserialize)]
struct StoredRunState {
    version: u32,
    at: StoredRunCommit,
    request: StoredRequest,
    reviewed: BTreeMap<UnitId, StoredReviewedChanges>,
    pulls: BTreeSet<PullNumber>,
    outcomes: Vec<StoredOutcome>,
    outputs: PackedOutputs,
    held_id: Option<HeldId>,
    next_job: Option<StoredWaveJob>,
    first_number: ReservationId,
    has_progressed: bool,
}

#[derive(Serialize, Deserialize)]
struct StoredResult {
    version: u32,
    commit: CommitId,
    outcomes: Vec<StoredOutcome>,
    held: StoredHeldPlans,
    outputs: PackedOutputs,
    events: Vec<StoredJobEvent>,
    health: Option<StoredHealthCheck>,
    is_declined: bool,
}

/// Each with its unit's fingerprint.
type StoredHeldPlans = BTreeMap<UnitId, (Digest, Vec<StoredReviewedChange>)>;

stored! {
    struct StoredRunCommit for RunCommit {
        commit: CommitId,
        number: CommitNumber,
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
        reservation: Option<ReservationId>,
        reserved_at: BTreeMap<UnitId, CommitNumber>,
        attempt: u64,
        parts: Vec<StoredJobPart>,
        shared_batch: Option<StoredBatchLimits>,
        checks_health: bool,
        commits: BTreeSet<CommitNumber>,
        only_for: Option<ReservationId>,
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

    struct StoredJobEvent for JobEvent {
        at: Moment,
        unit: UnitId,
        event: StoredUnitEvent,
        attempt: StoredAttempt,
    }

    enum StoredUnitEvent for UnitEvent {
        Started(commit: Option<CommitId>),
        ExecStarted(commit: Option<CommitId>),
        ChangesBegun,
        NotStarted,
        ChangedByExec,
        StateSeen(state: StoredState),
        OutputsRead(applied: StoredApplied),
        Ended(end: StoredUnitEnd),
    }

    struct StoredUnitEnd for UnitEnd {
        ending: StoredEnding,
        has_changed: bool,
        has_failed_verify: bool,
        applied: Option<StoredApplied>,
        held_plan: Option<StoredHeldPlan>,
        undo: Option<Vec<StoredReviewedChange>>,
    }

    struct StoredSelected for Selected {
        change: StoredSelectedChange,
        reasons: Vec<String>,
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

impl PlanJobFile {
    pub const NAME: &str = "leg.json";

    /// The artifact's name, which ends in the run's attempt.
    pub fn artifact_prefix(project: &ProjectKey, plan_job: &PlanJobId) -> String {
        format!("fleetrun-leg-{}-{plan_job}-", project.short())
    }

    pub fn write(&self, commit: &CommitId, plan_job: &PlanJobId) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&StoredPlanJob {
            version: VERSION,
            commit: commit.clone(),
            plan_job: plan_job.clone(),
            outcomes: Stored::store(&self.outcomes),
            outputs: self.outputs.clone(),
            reviews: Stored::store(&self.reviews),
        })?)
    }

    pub fn read(bytes: &[u8], commit: &CommitId, plan_job: &PlanJobId) -> Result<Self> {
        let stored: StoredPlanJob = read_versioned(bytes, VERSION)?;
        let is_expected = stored.commit == *commit && stored.plan_job == *plan_job;
        ensure!(
            is_expected,
            "it belongs to leg {} of commit {}",
            stored.plan_job,
            stored.commit.short()
        );
        Ok(Self {
            outcomes: stored.outcomes.load(),
            reviews: stored.reviews.load(),
            outputs: stored.outputs,
        })
    }
}

impl RunStateFile {
    pub const NAME: &str = "run-state.json";

    /// `position` is that of the wave which the artifact prepares, from 0.
    pub fn artifact_name(project: &ProjectKey, position: usize, attempt: u64) -> String {
        format!(
            "fleetrun-wave-{}-{}-{attempt}",
            project.short(),
            position + 1
        )
    }

    pub fn attempt_in(artifact_name: &str) -> Option<u64> {
        artifact_name.rsplit('-').next()?.parse().ok()
    }

    pub fn write(&self) -> Result<Vec<u8>> {
        let RunState {
            at,
            request,
            reviewed,
            pulls,
            outcomes,
            held_id,
            next_job,
            first_number,
            has_progressed,
        } = &self.state;
        Ok(serde_json::to_vec(&StoredRunState {
            version: VERSION,
            at: Stored::store(at),
            request: Stored::store(request),
            reviewed: Stored::store(reviewed),
            pulls: pulls.clone(),
            outcomes: Stored::store(outcomes),
            outputs: self.outputs.clone(),
            held_id: held_id.clone(),
            next_job: Stored::store(next_job),
            first_number: *first_number,
            has_progressed: *has_progressed,
        })?)
    }

    pub fn read(bytes: &[u8], commit: &CommitId) -> Result<Self> {
        let stored: StoredRunState = read_versioned(bytes, VERSION)?;
        let state = RunState {
            at: stored.at.load(),
            request: stored.request.load(),
            reviewed: stored.reviewed.load(),
            pulls: stored.pulls,
            outcomes: stored.outcomes.load(),
            held_id: stored.held_id,
            next_job: stored.next_job.load(),
            first_number: stored.first_number,
            has_progressed: stored.has_progressed,
        };
        ensure!(
            state.at.commit == *commit,
            "it belongs to commit {}",
            state.at.commit.short()
        );
        Ok(Self {
            state,
            outputs: stored.outputs,
        })
    }
}

impl ResultFile {
    pub const NAME: &str = "result.json";

    /// From the name of the artifact that prepared the wave, and the job's place in the matrix. The name ends in the
    /// run's attempt.
    pub fn artifact_prefix(state_artifact: &str, index: usize) -> String {
        let job = if index == 0 {
            String::new()
        } else {
            format!("job{}-", index + 1)
        };
        format!("{state_artifact}-{job}result-")
    }

    pub fn write(&self, commit: &CommitId) -> Result<Vec<u8>> {
        let JobResults {
            units,
            events,
            health,
            is_declined,
        } = &self.results;
        Ok(serde_json::to_vec(&StoredResult {
            version: VERSION,
            commit: commit.clone(),
            outcomes: units
                .iter()
                .map(|unit| Stored::store(&unit.outcome))
                .collect(),
            held: held_plans(units.iter()),
            outputs: self.outputs.clone(),
            events: Stored::store(events),
            health: Stored::store(health),
            is_declined: *is_declined,
        })?)
    }

    pub fn read(bytes: &[u8], commit: &CommitId) -> Result<Self> {
        let stored: StoredResult = read_versioned(bytes, VERSION)?;
        ensure!(
            stored.commit == *commit,
            "it belongs to commit {}",
            stored.commit.short()
        );
        let events: Vec<JobEvent> = stored.events.load();
        let mut held = stored.held.load();
        let mut applied = BTreeMap::new();
        for JobEvent { unit, event, .. } in &events {
            if let UnitEvent::Ended(UnitEnd {
                applied: Some(last),
                ..
            }) = event
            {
                applied.insert(unit, last);
            }
        }
        let result = |outcome: Outcome| UnitResult {
            applied: match outcome.status {
                Status::Applied | Status::NoChanges => applied.get(&outcome.id).copied().cloned(),
                _ => None,
            },
            unreviewed: held
                .remove(&outcome.id)
                .map(|(fingerprint, changes)| UnreviewedPlan {
                    fingerprint,
                    changes,
                }),
            ..outcome.into()
        };
        let units = stored.outcomes.load().into_iter().map(result).collect();
        let results = JobResults {
            units,
            events,
            health: stored.health.load(),
            is_declined: stored.is_declined,
        };
        Ok(Self {
            results,
            outputs: stored.outputs,
        })
    }
}

/// Stands for exactly the held plans of these units. It is a hash of their stored form, so it is part of the format.
pub fn held_id<'a>(units: impl Iterator<Item = &'a UnitResult>) -> Option<HeldId> {
    let held = held_plans(units);
    (!held.is_empty()).then(|| HeldId::new(Digest::of(json!(held).to_string()).short()))
}

fn held_plans<'a>(units: impl Iterator<Item = &'a UnitResult>) -> StoredHeldPlans {
    let held = units.filter_map(|unit| Some((&unit.outcome.id, unit.unreviewed.as_ref()?)));
    held.map(|(id, plan)| (id.clone(), (plan.fingerprint, Stored::store(&plan.changes))))
        .collect()
}

/// The artifact that holds `report.md` and `report.json`.
pub fn report_artifact_name(project: &ProjectKey, attempt: u64) -> String {
    format!("fleetrun-report-{}-{attempt}", project.short())
}

/// An empty artifact, by which one job tells something to the others of its batch.
#[derive(Clone, Copy)]
pub enum Signal {
    /// One more cluster has failed.
    Failure,
    /// A pause waits for a runner.
    Pause,
    /// Someone who may approve the batch has done so.
    Approval,
}

impl Signal {
    pub fn artifact_prefix(self, state_artifact: &str) -> String {
        let word = match self {
            Self::Failure => "failure",
            Self::Pause => "pause",
            Self::Approval => "approval",
        };
        format!("{state_artifact}-{word}-")
    }
}

/// The artifact that holds the states that one job of a wave could not save, encrypted.
pub fn states_artifact_name(
    project: &ProjectKey,
    wave: &str,
    index: usize,
    attempt: u64,
) -> String {
    let job = if index == 0 {
        wave.to_owned()
    } else {
        format!("{wave}\n{index}")
    };
    format!(
        "fleetrun-state-{}-{}-{attempt}",
        project.short(),
        &Digest::of(job).short()[..8]
    )
}
