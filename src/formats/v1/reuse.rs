//! `plans.json`: the plans of a pull request's run, which its next run may keep.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{VERSION, outcome::StoredOutcome, review::StoredReview};
use crate::{
    formats::convert::{Stored, read_versioned},
    model::{
        digest::Digest,
        id::{ProjectKey, PullNumber, UnitId},
        time::Moment,
    },
    rollout::reuse::{KeptPlan, Reuse},
};

pub const FILE: &str = "plans.json";

#[derive(Serialize, Deserialize)]
struct VersionedPlans {
    version: u32,
    run: StoredReuse,
}

stored! {
    struct StoredReuse for Reuse {
        at: Moment,
        inputs: BTreeMap<UnitId, Digest>,
        plans: BTreeMap<UnitId, StoredKeptPlan>,
    }

    struct StoredKeptPlan for KeptPlan {
        inputs: Digest,
        made_at: Moment,
        outcome: StoredOutcome,
        review: Option<StoredReview>,
    }
}

/// The artifact that a run's report leaves.
pub fn artifact_name(project: &ProjectKey, pull: PullNumber) -> String {
    format!("fleetrun-plans-{}-{pull}", project.short())
}

/// The artifact that `select` hands to the other jobs of its run. Its name ends in the attempt.
pub fn artifact_prefix(project: &ProjectKey) -> String {
    format!("fleetrun-kept-{}-", project.short())
}

pub fn write(reuse: &Reuse) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&VersionedPlans {
        version: VERSION,
        run: Stored::store(reuse),
    })?)
}

pub fn read(bytes: &[u8]) -> Result<Reuse> {
    Ok(read_versioned::<VersionedPlans>(bytes, VERSION)?.run.load())
}
