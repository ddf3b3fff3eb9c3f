//! `review.json`: what a pull request's last commit showed its reviewers. The apply looks it up after the merge.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    io::Read,
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::{
    Compression,
    read::{ZlibDecoder, ZlibEncoder},
};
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
const LINE_START: &str = "<!-- fleetrun review ";

#[derive(Serialize, Deserialize)]
struct StoredReviews {
    version: u32,
    head: CommitId,
    #[serde(skip_serializing_if = "Option::is_none")]
    pull: Option<PullNumber>,
    units: BTreeMap<UnitId, StoredReview>,
}

#[derive(Debug)]
pub struct OfAnotherPull;

impl fmt::Display for OfAnotherPull {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the one for its last commit belongs to another pull request")
    }
}

stored! {
    pub enum StoredReview for Review {
        Planned(changes: Vec<StoredReviewedChange>),
        Deferred(fingerprint: Digest),
        RemovalPlanned(changes: Vec<StoredReviewedChange>),
        Removed,
    }

    pub struct StoredReviewedChange for ReviewedChange {
        address: String,
        action: StoredAction,
        values: BTreeMap<String, StoredReviewedValue>,
        #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
        pieces: BTreeSet<Digest>,
        #[serde(skip_serializing_if = "Option::is_none")]
        before: Option<Digest>,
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
        changes: Vec<StoredReviewedChange>,
        was_deferred: bool,
        has_unreviewed_commits: bool,
        consented: BTreeSet<String>,
        has_destroy_label: bool,
        accepted: Vec<StoredReviewedChange>,
        pulls: BTreeSet<PullNumber>,
    }
}

/// The apply looks the artifact up by name, so the name does not hold the run's attempt.
pub fn artifact_name(project: &ProjectKey, head: &CommitId) -> String {
    format!("fleetrun-review-{}-{head}", project.short())
}

pub fn write(head: &CommitId, pull: Option<PullNumber>, reviews: &Reviews) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&StoredReviews {
        version: VERSION,
        head: head.clone(),
        pull,
        units: Stored::store(reviews),
    })?)
}

/// Two pull requests can have the same last commit. A review from an earlier release does not say whose it is.
pub fn read(bytes: &[u8], head: &CommitId, pull: PullNumber) -> Result<Reviews> {
    let stored: StoredReviews = read_versioned(bytes, VERSION)?;
    ensure!(
        stored.head == *head,
        "it belongs to commit {}",
        stored.head.short()
    );
    ensure!(
        stored.pull.is_none_or(|stored_pull| stored_pull == pull),
        OfAnotherPull
    );
    Ok(stored.units.load())
}

/// The file as a hidden line, for a server that keeps no artifacts. It goes right after the comment's marker.
pub fn as_line(file: &[u8]) -> Result<String> {
    let mut packed = Vec::new();
    ZlibEncoder::new(file, Compression::best()).read_to_end(&mut packed)?;
    Ok(format!("{LINE_START}{} -->\n", STANDARD.encode(packed)))
}

pub fn from_comment(body: &str) -> Result<Vec<u8>> {
    let line = body
        .lines()
        .nth(1)
        .and_then(|line| line.strip_prefix(LINE_START)?.strip_suffix(" -->"));
    let packed = STANDARD.decode(line.context("its comment holds none")?)?;
    let mut file = Vec::new();
    ZlibDecoder::new(packed.as_slice())
        .read_to_end(&mut file)
        .context("it is corrupt")?;
    Ok(file)
}
