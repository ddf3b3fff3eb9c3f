//! What the jobs of one rollout pass along. These are stored formats: see docs/architecture.md before
//! changing them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{book::Standpoint, legs::result::Export, order::Order, record::Applied};
use crate::{
    model::{
        digest::Digest,
        id::{CommitId, HeldId, PullNumber, UnitId},
        outcome::Outcome,
        state::StateRecord,
        stored,
    },
    plan::review::{ReviewedChange, ReviewedChanges},
};

const VERSION: u32 = 1;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    Apply,
    #[default]
    Plan,
    Drift,
}

/// What a push, a schedule or a person asked for.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Request {
    pub task: Task,
    pub only: Vec<String>,
    pub allow_destroy: bool,
    pub accept: Option<HeldId>,
    /// Where a plan is to be posted.
    pub pull: Option<PullNumber>,
}

#[derive(Serialize, Deserialize)]
pub struct Baton {
    version: u32,
    pub standpoint: Standpoint,
    pub request: Request,
    pub warrants: BTreeMap<UnitId, ReviewedChanges>,
    /// Those whose reviews were looked for.
    pub commits: BTreeSet<CommitId>,
    /// Those that are told how the rollout goes.
    pub pulls: BTreeSet<PullNumber>,
    /// Of the waves so far.
    pub outcomes: Vec<Outcome>,
    pub exports: BTreeMap<UnitId, Export>,
    pub held_id: Option<HeldId>,
    /// For the next wave's job, if it has anything to do.
    pub order: Option<Order>,
}

#[derive(Serialize, Deserialize)]
pub struct WaveResult {
    version: u32,
    commit: CommitId,
    pub outcomes: Vec<Outcome>,
    /// The records of the units that were applied or read.
    pub applied: BTreeMap<UnitId, Applied>,
    /// Each with its unit's fingerprint.
    pub held: BTreeMap<UnitId, (Digest, Vec<ReviewedChange>)>,
    pub exports: BTreeMap<UnitId, Export>,
    /// Where they differ from the ledger's, also after an apply that failed.
    #[serde(default)]
    pub states: BTreeMap<UnitId, StateRecord>,
}

impl Baton {
    pub fn new(standpoint: Standpoint, request: Request) -> Self {
        let (warrants, commits, pulls, outcomes, exports, held_id, order) = Default::default();
        Self { version: VERSION, standpoint, request, warrants, commits, pulls, outcomes, exports, held_id, order }
    }

    pub fn read(bytes: &[u8], commit: &CommitId) -> Result<Self> {
        let baton: Self = stored::read(bytes, VERSION)?;
        ensure!(baton.standpoint.commit == *commit, "it belongs to commit {}", baton.standpoint.commit.short());
        Ok(baton)
    }
}

impl WaveResult {
    pub fn new(commit: CommitId, outcomes: Vec<Outcome>) -> Self {
        let (applied, held, exports, states) = Default::default();
        Self { version: VERSION, commit, outcomes, applied, held, exports, states }
    }

    pub fn read(bytes: &[u8], commit: &CommitId) -> Result<Self> {
        let result: Self = stored::read(bytes, VERSION)?;
        ensure!(result.commit == *commit, "it belongs to commit {}", result.commit.short());
        Ok(result)
    }

    /// Stands for exactly these held plans.
    pub fn held_id(&self) -> Option<HeldId> {
        (!self.held.is_empty()).then(|| HeldId::new(Digest::of(serde_json::json!(self.held).to_string()).short()))
    }
}
