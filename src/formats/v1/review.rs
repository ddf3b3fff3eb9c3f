//! `review.json`: what a pull request's last commit showed its reviewers. The apply looks it up after the merge.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{VERSION, outcome::StoredAction};
use crate::{
    formats::convert::{Stored, read_versioned},
    model::{
        digest::Digest,
        id::{CommitId, ProjectKey, PullNumber, UnitId},
    },
    plan::review::{Review, ReviewedChange, ReviewedChanges, ReviewedValue},
    rollout::reviews::Reviews,
};

pub const FILE: &str = "review.json";

#[derive(Serialize, Deserialize)]
struct StoredReviews {
    version: u32,
    head: CommitId,
    units: BTreeMap<UnitId, StoredReview>,
}

stored! {
    pub enum StoredReview for Review {
        Planned(changes: Vec<StoredReviewedChange>),
        Deferred(fingerprint: Digest),
        Removed,
    }

    pub struct StoredReviewedChange for ReviewedChange {
        address: String,
        action: StoredAction,
        values: BTreeMap<String, StoredReviewedValue>,
    }

    enum StoredReviewedValue for ReviewedValue {
        Any,
        Null,
        #[serde(rename = "hashed")]
        Hash(hash: Digest),
        #[serde(rename = "sealed")]
        KeyedHash(hash: Digest),
    }

    pub struct StoredReviewedChanges for ReviewedChanges {
        #[serde(rename = "reviewed")]
        changes: Vec<StoredReviewedChange>,
        #[serde(rename = "may_add")]
        was_deferred: bool,
        consented: BTreeSet<String>,
        #[serde(rename = "is_labelled")]
        has_destroy_label: bool,
        accepted: Vec<StoredReviewedChange>,
        pulls: BTreeSet<PullNumber>,
    }
}

/// The apply looks it up by name, so the name does not hold the run's attempt.
pub fn artifact_name(project: &ProjectKey, head: &CommitId) -> String {
    format!("fleetrun-review-{}-{head}", project.short())
}

pub fn write(head: &CommitId, reviews: &Reviews) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&StoredReviews { version: VERSION, head: head.clone(), units: Stored::store(reviews) })?)
}

pub fn read(bytes: &[u8], head: &CommitId) -> Result<Reviews> {
    let stored: StoredReviews = read_versioned(bytes, VERSION)?;
    ensure!(stored.head == *head, "it belongs to commit {}", stored.head.short());
    Ok(stored.units.load())
}
