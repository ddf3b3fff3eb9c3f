//! The ledger: a JSON record for each unit, in sled and on the branch alike, and the branch's `ledger.json`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::{VERSION, review::StoredReviewedChange};
use crate::{
    formats::convert::{Stored, read_versioned},
    model::{
        digest::Digest,
        hash_key::Hashes,
        id::{AssignmentId, CommitId, HeldId, Lineage, PullNumber, UnitId},
        path::RepoPath,
        state::{StateRecord, StateSummary, UnsavedState},
        time::Moment,
    },
    rollout::{
        applied::{Applied, AppliedBy},
        ledger::{Failure, HeldPlan, Ledger, Pending, Record, SeenCommit, WaveTurn},
    },
};

/// The value of the sled store's key `format`.
pub const STORE_VERSION: &str = "1";
pub const TURNS_FILE: &str = "ledger.json";
pub const UNITS_FOLDER: &str = "units";

#[derive(Serialize, Deserialize)]
struct StoredRecord {
    begun: bool,
    applied: Option<StoredApplied>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    attempted: Option<CommitId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    trouble: Option<StoredFailure>,
    /// Only on the branch.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    claims: BTreeSet<AssignmentId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pending: Option<StoredPending>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    published: BTreeMap<String, Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    state: Option<StoredState>,
}

#[derive(Serialize, Deserialize)]
struct StoredTurns {
    version: u32,
    commit: Option<CommitId>,
    sequence: u64,
    last_ticket: AssignmentId,
    turns: BTreeMap<String, StoredTurn>,
}

stored! {
    pub struct StoredApplied for Applied {
        fingerprint: Digest,
        commit: Option<CommitId>,
        at: Moment,
        #[serde(default)]
        first_at: Option<Moment>,
        #[serde(rename = "seals")]
        output_hashes: Hashes,
        #[serde(rename = "consumed")]
        consumed_hashes: BTreeMap<UnitId, Hashes>,
        #[serde(rename = "handed")]
        consumed_values: BTreeMap<UnitId, BTreeMap<String, Json>>,
        #[serde(rename = "immutable")]
        immutable_hashes: Hashes,
        #[serde(default, rename = "outputs")]
        shared_outputs: BTreeMap<String, Json>,
        #[serde(default, rename = "withheld")]
        unshared_outputs: BTreeSet<String>,
        #[serde(default, rename = "secret")]
        secret_outputs: BTreeSet<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        by: Option<StoredAppliedBy>,
    }

    struct StoredAppliedBy for AppliedBy {
        run: u64,
        pulls: BTreeSet<PullNumber>,
        approver: Option<String>,
    }

    struct StoredFailure for Failure {
        since: Moment,
        is_held: bool,
        #[serde(rename = "plan")]
        held_plan: Option<StoredHeldPlan>,
    }

    struct StoredHeldPlan for HeldPlan {
        id: HeldId,
        fingerprint: Digest,
        changes: Vec<StoredReviewedChange>,
    }

    struct StoredPending for Pending {
        wanted: Option<Digest>,
        since: Moment,
        commits: Vec<CommitId>,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct StoredState for StateRecord {
        last_seen: Option<StoredStateSummary>,
        address: Option<Digest>,
        started_empty: bool,
        unsaved: Vec<StoredUnsavedState>,
    }

    struct StoredStateSummary for StateSummary {
        lineage: Lineage,
        serial: u64,
        has_resources: bool,
        has_outputs: bool,
        sample: BTreeSet<String>,
    }

    struct StoredUnsavedState for UnsavedState {
        summary: Option<StoredStateSummary>,
        place: String,
    }

    struct StoredTurn for WaveTurn {
        #[serde(rename = "ticket")]
        assignment: Option<AssignmentId>,
        sequence: u64,
    }
}

impl Stored for StoredRecord {
    type Model = Record;

    fn store(Record { applied, unfinished, attempted, failure, state, pending, published }: &Record) -> Self {
        Self {
            begun: !unfinished.is_empty(),
            applied: Stored::store(applied),
            attempted: attempted.clone(),
            trouble: Stored::store(failure),
            claims: unfinished.iter().copied().filter(|id| *id != AssignmentId::EARLIER_RUN).collect(),
            pending: Stored::store(pending),
            published: published.clone(),
            state: (!state.is_blank()).then(|| Stored::store(state)),
        }
    }

    fn load(self) -> Record {
        Record {
            applied: self.applied.load(),
            unfinished: if self.begun && self.claims.is_empty() {
                [AssignmentId::EARLIER_RUN].into()
            } else {
                self.claims
            },
            attempted: self.attempted,
            failure: self.trouble.load(),
            state: self.state.load().unwrap_or_default(),
            pending: self.pending.load(),
            published: self.published,
        }
    }
}

pub fn read_record(bytes: &[u8]) -> Result<Record> {
    Ok(serde_json::from_slice::<StoredRecord>(bytes)?.load())
}

/// An assignment's number means nothing to the next process, so none is kept.
pub fn record_for_store(record: &Record) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&StoredRecord { claims: BTreeSet::new(), ..Stored::store(record) })?)
}

pub fn record_for_branch(record: &Record) -> Result<String> {
    Ok(serde_json::to_string_pretty(&StoredRecord::store(record))?)
}

/// The path of a unit's record on the branch.
pub fn file_of(id: &UnitId) -> String {
    format!("{UNITS_FOLDER}/{}.json", form_urlencoded::byte_serialize(id.as_str().as_bytes()).collect::<String>())
}

pub fn unit_of(file: &RepoPath) -> Result<UnitId> {
    let name = file.name().strip_suffix(".json").context("it is no record")?;
    Ok(UnitId::new(form_urlencoded::parse(name.as_bytes()).map(|(id, _)| id).collect::<String>()))
}

/// Returns a ledger that has no units yet.
pub fn read_turns(bytes: &[u8]) -> Result<Ledger> {
    let StoredTurns { commit, sequence, last_ticket, turns, .. } = read_versioned(bytes, VERSION)?;
    let head = commit.map(|commit| SeenCommit { commit, sequence });
    Ok(Ledger { units: BTreeMap::new(), head, last_assignment: last_ticket, turns: turns.load() })
}

pub fn write_turns(ledger: &Ledger) -> Result<String> {
    Ok(serde_json::to_string_pretty(&StoredTurns {
        version: VERSION,
        commit: ledger.head.as_ref().map(|head| head.commit.clone()),
        sequence: ledger.sequence(),
        last_ticket: ledger.last_assignment,
        turns: Stored::store(&ledger.turns),
    })?)
}
