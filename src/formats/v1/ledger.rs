//! Version 1 of the ledger, which is read and then written as version 2. It had a JSON record for each unit, in sled
//! and on the branch alike, and on the branch also `ledger.json`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value as Json;

use super::{VERSION, review::StoredReviewedChange};
use crate::{
    formats::convert::{Stored, read_versioned},
    model::{
        digest::Digest,
        hash_key::Hashes,
        id::{CommitId, CommitNumber, HeldId, Lineage, PullNumber, ReservationId, UnitId},
        state::{StateRecord, StateSummary, UnsavedState},
        time::Moment,
    },
    rollout::{
        applied::{Applied, AppliedBy},
        ledger::{Failure, Ledger, Record, SeenCommit, UnitChange, WaveAssignment},
        result::HeldPlan,
    },
};

/// The value of the sled store's key `format`.
pub const STORE_VERSION: &str = "1";

#[derive(Deserialize)]
pub struct V1Record {
    begun: bool,
    applied: Option<StoredApplied>,
    attempted: Option<CommitId>,
    trouble: Option<StoredFailure>,
    /// Only on the branch.
    #[serde(default)]
    claims: BTreeSet<ReservationId>,
    pending: Option<StoredPending>,
    #[serde(default)]
    published: BTreeMap<String, Digest>,
    state: Option<StoredState>,
}

/// What the newest commit asked of a unit that was due.
#[derive(Deserialize)]
struct StoredPending {
    wanted: Option<Digest>,
    since: Moment,
    /// The commits whose reviews count for it.
    commits: Vec<CommitId>,
}

#[derive(Deserialize)]
struct StoredTurns {
    commit: Option<CommitId>,
    sequence: CommitNumber,
    last_ticket: ReservationId,
    turns: BTreeMap<String, StoredTurn>,
}

#[derive(Deserialize)]
struct StoredTurn {
    ticket: Option<ReservationId>,
}

stored! {
    pub struct StoredApplied for Applied {
        fingerprint: Digest,
        commit: Option<CommitId>,
        at: Moment,
        #[serde(default)]
        first_at: Option<Moment>,
        #[serde(default, skip_serializing_if = "crate::formats::convert::is_default")]
        seconds: u64,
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
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        public_outputs: BTreeMap<String, Json>,
        #[serde(default, rename = "withheld")]
        unshared_outputs: BTreeSet<String>,
        #[serde(default, rename = "secret")]
        secret_outputs: BTreeSet<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        outside_hashes: Option<Hashes>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        by: Option<StoredAppliedBy>,
    }

    struct StoredAppliedBy for AppliedBy {
        run: u64,
        pulls: BTreeSet<PullNumber>,
        approver: Option<String>,
    }

    pub struct StoredFailure for Failure {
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

    #[derive(Default)]
    #[serde(default)]
    pub struct StoredState for StateRecord {
        last_seen: Option<StoredStateSummary>,
        address: Option<Digest>,
        started_empty: bool,
        unsaved: Vec<StoredUnsavedState>,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        secret_places: BTreeMap<String, BTreeSet<Vec<String>>>,
    }

    struct StoredStateSummary for StateSummary {
        lineage: Lineage,
        serial: u64,
        has_resources: bool,
        has_outputs: bool,
        sample: BTreeSet<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        unique_sample: Option<BTreeSet<String>>,
    }

    struct StoredUnsavedState for UnsavedState {
        summary: Option<StoredStateSummary>,
        place: String,
    }
}

pub fn read_record(bytes: &[u8]) -> Result<V1Record> {
    Ok(serde_json::from_slice(bytes)?)
}

/// A sled store noted no commits. The next apply notes its first.
pub fn from_store(records: Vec<(UnitId, V1Record)>) -> Ledger {
    let units = records.into_iter().map(|(id, record)| (id, record.migrate(CommitNumber::NONE))).collect();
    Ledger { units, ..Ledger::default() }
}

/// All that was pending becomes the change of one commit, the newest, which stands for the others.
pub fn from_branch(turns: &[u8], records: Vec<(UnitId, V1Record)>) -> Result<Ledger> {
    let StoredTurns { commit, sequence, last_ticket, turns } = read_versioned(turns, VERSION)?;
    let pending = || records.iter().filter_map(|(_, record)| record.pending.as_ref());
    let earlier = pending().flat_map(|pending| &pending.commits).unique().filter(|own| Some(*own) != commit.as_ref());
    let head = commit.clone().map(|id| SeenCommit {
        sequence: sequence.max(CommitNumber(1)),
        commit: Some(id),
        skipped: earlier.cloned().collect(),
        seen_at: pending().map(|pending| pending.since).min().unwrap_or_default(),
        ..SeenCommit::default()
    });
    let assignment = |(wave, turn): (String, StoredTurn)| {
        let id = turn.ticket?;
        let units = records.iter().filter(|(_, record)| record.claims.contains(&id)).map(|(unit, _)| unit.clone());
        Some((wave, WaveAssignment { id, units: units.collect(), ..WaveAssignment::default() }))
    };
    let assignments = turns.into_iter().filter_map(assignment).collect();
    let sequence = head.as_ref().map_or(CommitNumber::NONE, |head| head.sequence);
    Ok(Ledger {
        units: records.into_iter().map(|(id, record)| (id, record.migrate(sequence))).collect(),
        commits: head.into_iter().collect(),
        last_assignment: last_ticket,
        assignments,
        ..Ledger::default()
    })
}

impl V1Record {
    fn migrate(self, sequence: CommitNumber) -> Record {
        let claims =
            if self.begun && self.claims.is_empty() { [ReservationId::EARLIER_RUN].into() } else { self.claims };
        let (applied, failure) = (self.applied.load(), self.trouble.load());
        let change = self.pending.filter(|_| sequence != CommitNumber::NONE).map(|pending| UnitChange {
            sequence,
            fingerprint: pending.wanted,
            is_direct: !claims.is_empty() || pending.wanted != applied.as_ref().map(|applied| applied.fingerprint),
            has_failed: failure.as_ref().is_some_and(|failure| !failure.is_held),
            ..UnitChange::default()
        });
        Record {
            applied,
            unfinished: claims.into_iter().map(|id| (id, sequence)).collect(),
            attempted: self.attempted,
            failure,
            state: self.state.load().unwrap_or_default(),
            changes: change.into_iter().collect(),
            published: self.published,
            ..Record::default()
        }
    }
}
