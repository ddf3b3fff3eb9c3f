//! The ledger: a JSON record for each unit and one for the rollout as a whole, in sled and on the branch alike. The
//! branch also has a file for each pull request whose reviews are still needed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{
    VERSION,
    record::{StoredCheckResult, StoredRecord},
};
use crate::{
    formats::{
        convert::{Stored, is_default, read_versioned, version_of},
        v1::{self, review::StoredReviewedChange},
        v2::{
            self,
            ledger::{
                StoredChangeName, StoredCommand, StoredGateApproval, StoredStopReason, read_merges,
            },
        },
    },
    model::{
        digest::Digest,
        edit::{EditValue, ShortHash, Subject},
        id::{CommitId, CommitNumber, PullNumber, ReservationId, UnitId},
        path::RepoPath,
        time::Moment,
    },
    repo::{config::schema::NoticeKind, tree::Tree},
    rollout::ledger::{
        Abort, Edit, HealthCheck, Holder, Ledger, LedgerContents, Notice, Recipient, Record,
        Reservation, SeenCommit, Situation, UnitEdit, Verdict,
    },
};

/// The value of the sled store's key `format`.
pub const STORE_VERSION: &str = "3";
pub const ROLLOUT_FILE: &str = "ledger.json";
pub const UNITS_FOLDER: &str = "units";

#[derive(Serialize, Deserialize)]
struct StoredRollout {
    version: u32,
    commits: Vec<StoredSeenCommit>,
    pulls: BTreeMap<CommitId, PullNumber>,
    unreviewed: BTreeMap<CommitId, Option<PullNumber>>,
    last_number: ReservationId,
    reservations: BTreeMap<String, StoredReservation>,
    health: BTreeMap<String, StoredHealthCheck>,
    approvals: BTreeMap<String, StoredGateApproval>,
    stops: BTreeMap<String, StoredStopReason>,
    commands: Vec<StoredCommand>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    accepted: BTreeMap<ReservationId, Vec<StoredReviewedChange>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    situations: Vec<StoredSituation>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    outbox: Vec<StoredNotice>,
}

stored! {
    struct StoredSeenCommit for SeenCommit {
        number: CommitNumber,
        commit: Option<CommitId>,
        #[serde(default, skip_serializing_if = "is_default")]
        is_uncommitted: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        is_abandoned: bool,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        skipped: Vec<CommitId>,
        seen_at: Moment,
        #[serde(default, skip_serializing_if = "is_default")]
        title: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        named_pull: Option<PullNumber>,
        #[serde(skip_serializing_if = "Option::is_none")]
        abort: Option<StoredAbort>,
        #[serde(default, skip_serializing_if = "is_default")]
        resumed_in: ReservationId,
        #[serde(skip_serializing_if = "Option::is_none")]
        config: Option<Digest>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pushed_by: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        reverts_since: Option<CommitNumber>,
        edits: Vec<StoredCommitEdit>,
        edit_lists: Vec<Vec<StoredUnitEdit>>,
    }

    struct StoredAbort for Abort {
        number: ReservationId,
        command: StoredCommand,
    }

    struct StoredSituation for Situation {
        kind: StoredNoticeKind,
        wave: Option<String>,
        change: Option<StoredChangeName>,
    }

    enum StoredNoticeKind for NoticeKind {
        Failed,
        Held,
        Approval,
        Done,
        Drift,
        Laptop,
    }

    struct StoredNotice for Notice {
        situation: StoredSituation,
        text: String,
        url: Option<String>,
        to: StoredRecipient,
    }

    enum StoredRecipient for Recipient {
        Webhook(secret: String),
        Comment(login: Option<String>),
    }

    struct StoredCommitEdit for Edit {
        subject: StoredSubject,
        value: StoredEditValue,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        verdicts: BTreeMap<String, StoredVerdict>,
        #[serde(default, skip_serializing_if = "is_default")]
        proven_before: BTreeSet<String>,
    }

    enum StoredSubject for Subject {
        Setting(path: Vec<String>),
        Config(path: Vec<String>),
        File(path: String),
        Argument(name: String),
        Block(name: String),
        Fallback(name: String),
        Presence,
        Commit(number: CommitNumber),
        Request,
    }

    struct StoredEditValue for EditValue {
        hash: ShortHash,
        #[serde(skip_serializing_if = "Option::is_none")]
        shown: Option<String>,
    }

    enum StoredVerdict for Verdict {
        Proven,
        Unhealthy,
        Failed(unit: UnitId),
        TakenBack(unit: UnitId),
        Replaced(unit: UnitId),
    }

    struct StoredUnitEdit for UnitEdit {
        edit: usize,
        before: StoredEditValue,
        is_direct: bool,
    }

    struct StoredReservation for Reservation {
        id: ReservationId,
        units: BTreeMap<UnitId, CommitNumber>,
        holder: StoredHolder,
        #[serde(skip_serializing_if = "Option::is_none")]
        awaits: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        is_cancelled: bool,
    }

    enum StoredHolder for Holder {
        Process,
        Laptop(by: String, until: Moment),
        Jobs(run: Option<u64>),
    }

    pub struct StoredHealthCheck for HealthCheck {
        result: StoredCheckResult,
        #[serde(skip_serializing_if = "Option::is_none")]
        output: Option<String>,
    }
}

fn read_record(bytes: &[u8]) -> Result<Record> {
    Ok(serde_json::from_slice::<StoredRecord>(bytes)?.load())
}

pub fn record_for_store(record: &Record) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&StoredRecord::store(record))?)
}

pub fn record_for_branch(record: &Record) -> Result<String> {
    Ok(serde_json::to_string_pretty(&StoredRecord::store(record))?)
}

/// The files of a stored ledger, of any version.
pub struct LedgerFiles<'a> {
    pub version: u32,
    /// A store that has never been written has none, and nor has one of version 1.
    pub rollout: Option<&'a [u8]>,
    /// Each with the name under which errors know it.
    pub records: Vec<(UnitId, String, Vec<u8>)>,
    /// Reads another file of the branch.
    pub other: &'a dyn Fn(&str) -> Result<Vec<u8>>,
}

impl LedgerFiles<'_> {
    pub fn read(&self) -> Result<Ledger> {
        let contents = match (self.version, self.rollout) {
            (1, None) => v1::ledger::from_store(self.records(v1::ledger::read_record)?),
            (1, Some(turns)) => {
                v1::ledger::from_branch(turns, self.records(v1::ledger::read_record)?)
                    .context(ROLLOUT_FILE)?
            }
            (2, rollout) => {
                v2::ledger::migrate(rollout, self.records(v2::ledger::read_record)?, self.other)
                    .context(ROLLOUT_FILE)?
            }
            (_, rollout) => {
                let rest = rollout
                    .map(|bytes| read_rollout(bytes, self.other))
                    .transpose()
                    .context(ROLLOUT_FILE)?;
                LedgerContents {
                    units: self.records(read_record)?.into_iter().collect(),
                    ..rest.unwrap_or_default()
                }
            }
        };
        ensure!(
            contents.commits.is_sorted_by(|a, b| a.number < b.number),
            "its commits are out of order"
        );
        for (id, record) in &contents.units {
            ensure!(
                record.changes.is_sorted_by(|a, b| a.commit < b.commit),
                "the changes of {id} are out of order"
            );
        }
        Ok(contents.into())
    }

    fn records<T: Send>(&self, read: fn(&[u8]) -> Result<T>) -> Result<Vec<(UnitId, T)>> {
        let record = |(id, name, bytes): &(UnitId, String, Vec<u8>)| {
            Ok((id.clone(), read(bytes).with_context(|| name.clone())?))
        };
        self.records.par_iter().map(record).collect()
    }
}

/// Returns contents that have no units yet.
fn read_rollout(bytes: &[u8], other: &dyn Fn(&str) -> Result<Vec<u8>>) -> Result<LedgerContents> {
    let stored: StoredRollout = read_versioned(bytes, VERSION)?;
    Ok(LedgerContents {
        units: BTreeMap::new(),
        commits: stored.commits.load(),
        merges: read_merges(stored.pulls, other)?,
        unreviewed: stored.unreviewed,
        last_number: stored.last_number,
        reservations: stored.reservations.load(),
        health: stored.health.load(),
        approvals: stored.approvals.load(),
        stops: stored.stops.load(),
        commands: stored.commands.load(),
        accepted: stored.accepted.load(),
        situations: stored.situations.load(),
        outbox: stored.outbox.load(),
    })
}

pub fn write_rollout(ledger: &LedgerContents) -> Result<String> {
    let LedgerContents {
        units: _,
        commits,
        merges,
        unreviewed,
        last_number,
        reservations,
        health,
        approvals,
        stops,
        commands,
        accepted,
        situations,
        outbox,
    } = ledger;
    Ok(serde_json::to_string_pretty(&StoredRollout {
        version: VERSION,
        commits: Stored::store(commits),
        pulls: merges
            .iter()
            .map(|(commit, merge)| (commit.clone(), merge.number))
            .collect(),
        unreviewed: unreviewed.clone(),
        last_number: *last_number,
        reservations: Stored::store(reservations),
        health: Stored::store(health),
        approvals: Stored::store(approvals),
        stops: Stored::store(stops),
        commands: Stored::store(commands),
        accepted: Stored::store(accepted),
        situations: Stored::store(situations),
        outbox: Stored::store(outbox),
    })?)
}

/// Reads the ledger's branch, of any version. Also says whether the branch is of this version.
pub fn read_branch(tree: &Tree) -> Result<(Ledger, bool)> {
    let other = |name: &str| anyhow::Ok(tree.bytes(&RepoPath::from_clean(name))?);
    let rollout = other(ROLLOUT_FILE).context(ROLLOUT_FILE)?;
    let version = version_of(&rollout).context(ROLLOUT_FILE)?;
    let record =
        |file: &RepoPath| anyhow::Ok((unit_of(file)?, file.to_string(), tree.bytes(file)?));
    let files: BTreeSet<&RepoPath> = tree.under(&RepoPath::from_clean(UNITS_FOLDER)).collect();
    let records = files
        .into_par_iter()
        .map(|file| record(file).with_context(|| file.to_string()))
        .collect::<Result<_>>()?;
    let ledger = LedgerFiles {
        version,
        rollout: Some(&rollout),
        records,
        other: &other,
    }
    .read()?;
    Ok((ledger, version == VERSION))
}

/// GitHub lists at most 1,000 entries of a folder, so the records are spread over 256.
pub fn file_of(id: &UnitId) -> String {
    let name: String = form_urlencoded::byte_serialize(id.as_str().as_bytes()).collect();
    format!(
        "{UNITS_FOLDER}/{}/{name}.json",
        &Digest::of(id.as_str()).short()[..2]
    )
}

fn unit_of(file: &RepoPath) -> Result<UnitId> {
    let name = file
        .name()
        .strip_suffix(".json")
        .context("it is no record")?;
    Ok(UnitId::new(
        form_urlencoded::parse(name.as_bytes())
            .map(|(id, _)| id)
            .collect::<String>(),
    ))
}
