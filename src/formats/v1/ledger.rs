//! Version 1 of the ledger, which is read and then written as version 3. It had a JSON record for each unit, in sled
//! and on the branch alike, and on the branch also `ledger.json`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value as Json;

use super::{VERSION, review::StoredReviewedChange};
use crate::{
    formats::convert::{Stored, is_default, read_versioned},
    model::{
        digest::Digest,
        edit::{ShortHash, Subject, ValueChange},
        hash_key::Hashes,
        id::{CommitId, CommitNumber, HeldId, Lineage, PullNumber, ReservationId, UnitId},
        state::{StateRecord, StateSummary, UnsavedState},
        time::Moment,
    },
    rollout::{
        applied::{Applied, AppliedBy},
        ledger::{
            ApplyResult, Attempt, Edit, Failure, Holder, LedgerContents, PastApply, Record,
            Reservation, SeenCommit, UnitChange, UnitEdit,
        },
        result::HeldPlan,
    },
};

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
    #[serde(rename = "sequence")]
    number: CommitNumber,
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
        #[serde(default, skip_serializing_if = "is_default")]
        is_of_verify: bool,
        #[serde(rename = "plan")]
        held_plan: Option<StoredHeldPlan>,
    }

    pub struct StoredHeldPlan for HeldPlan {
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
pub fn from_store(records: Vec<(UnitId, V1Record)>) -> LedgerContents {
    let units = records
        .into_iter()
        .map(|(id, record)| (id, record.migrate(CommitNumber::NONE)))
        .collect();
    LedgerContents {
        units,
        ..LedgerContents::default()
    }
}

/// All that was pending becomes the change of one commit, the newest, which stands for the others.
pub fn from_branch(turns: &[u8], records: Vec<(UnitId, V1Record)>) -> Result<LedgerContents> {
    let StoredTurns {
        commit,
        number,
        last_ticket,
        turns,
    } = read_versioned(turns, VERSION)?;
    let pending = || {
        records
            .iter()
            .filter_map(|(_, record)| record.pending.as_ref())
    };
    let earlier = pending()
        .flat_map(|pending| &pending.commits)
        .unique()
        .filter(|id| Some(*id) != commit.as_ref());
    let head = commit.clone().map(|id| SeenCommit {
        number: number.max(CommitNumber(1)),
        commit: Some(id),
        skipped: earlier.cloned().collect(),
        seen_at: pending()
            .map(|pending| pending.since)
            .min()
            .unwrap_or_default(),
        ..SeenCommit::default()
    });
    let number = head.as_ref().map_or(CommitNumber::NONE, |head| head.number);
    let reservation = |(wave, turn): (String, StoredTurn)| {
        let id = turn.ticket?;
        let claimed = records
            .iter()
            .filter(|(_, record)| record.claims.contains(&id));
        let units = claimed.map(|(unit, _)| (unit.clone(), number)).collect();
        Some((
            wave,
            Reservation {
                id,
                units,
                holder: Holder::Jobs(None),
                awaits: None,
                is_cancelled: false,
            },
        ))
    };
    let mut contents = LedgerContents {
        reservations: turns.into_iter().filter_map(reservation).collect(),
        units: records
            .into_iter()
            .map(|(id, record)| (id, record.migrate(number)))
            .collect(),
        commits: head.into_iter().collect(),
        last_number: last_ticket,
        ..LedgerContents::default()
    };
    list_whole_commits(&mut contents, &BTreeMap::new());
    Ok(contents)
}

/// Gives each change one edit, which stands for all that its commit does. `replaced` has, by unit and commit, the earlier
/// commits whose edits that one gives another value.
pub fn list_whole_commits(
    contents: &mut LedgerContents,
    replaced: &BTreeMap<(UnitId, CommitNumber), Vec<(CommitNumber, ShortHash)>>,
) {
    for (id, record) in &mut contents.units {
        let is_built = record.applied.is_some();
        for change in &mut record.changes {
            let Some(seen) = contents
                .commits
                .iter_mut()
                .find(|seen| seen.number == change.commit)
            else {
                continue;
            };
            let mut edits = if change.fingerprint.is_none() && is_built {
                vec![ValueChange::disappears(Subject::Presence)]
            } else {
                vec![ValueChange::appears(Subject::Commit(change.commit))]
            };
            for (earlier, value) in replaced
                .get(&(id.clone(), change.commit))
                .into_iter()
                .flatten()
            {
                edits.push(ValueChange {
                    after: (*value).into(),
                    ..ValueChange::disappears(Subject::Commit(*earlier))
                });
            }
            let mut list = Vec::new();
            for ValueChange {
                subject,
                before,
                after,
            } in edits
            {
                let known = seen
                    .edits
                    .iter()
                    .position(|edit| edit.subject == subject && edit.value == after);
                let edit = known.unwrap_or(seen.edits.len());
                if known.is_none() {
                    seen.edits.push(Edit {
                        subject,
                        value: after,
                        verdicts: BTreeMap::new(),
                        proven_before: Default::default(),
                    });
                }
                list.push(UnitEdit {
                    edit,
                    before,
                    is_direct: change.is_direct,
                });
            }
            change.edit_list = seen
                .edit_lists
                .iter()
                .position(|known| *known == list)
                .unwrap_or(seen.edit_lists.len());
            if change.edit_list == seen.edit_lists.len() {
                seen.edit_lists.push(list);
            }
        }
    }
}

impl V1Record {
    fn migrate(self, commit: CommitNumber) -> Record {
        let claims = if self.begun && self.claims.is_empty() {
            [ReservationId::EARLIER_RUN].into()
        } else {
            self.claims
        };
        let applied = self.applied.load();
        let failure = self.trouble.load();
        let mut changes = Vec::new();
        let mut applies = Vec::new();
        if let Some(pending) = self.pending
            && commit != CommitNumber::NONE
        {
            changes.push(UnitChange {
                commit,
                fingerprint: pending.wanted,
                is_direct: !claims.is_empty()
                    || pending.wanted != applied.as_ref().map(|applied| applied.fingerprint),
                edit_list: 0,
                pick: None,
            });
            if let Some(failure) = &failure
                && !failure.is_held
            {
                applies.push(PastApply {
                    attempt: Attempt {
                        reservation: ReservationId::EARLIER_RUN,
                        commit,
                    },
                    began_at: failure.since,
                    ended_at: failure.since,
                    result: ApplyResult::Failed,
                    has_new_inputs: false,
                    check_before: None,
                });
            }
        }
        Record {
            applied,
            unfinished: claims.into_iter().map(|id| (id, commit)).collect(),
            attempted: self.attempted,
            failure,
            state: self.state.load().unwrap_or_default(),
            changes,
            applies,
            published: self.published,
            ..Record::default()
        }
    }
}
