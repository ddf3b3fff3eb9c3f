//! The ledger: a JSON record for each unit and one for the rollout as a whole, in sled and on the branch alike. The
//! branch also has a file for each pull request whose reviews are still needed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use rayon::iter::{IntoParallelIterator, ParallelIterator};
use serde::{Deserialize, Serialize};

use super::VERSION;
use crate::{
    formats::{
        convert::{Stored, is_default, read_versioned, version_of},
        v1::{
            self,
            ledger::{StoredApplied, StoredFailure, StoredState},
            review::{StoredReview, StoredReviewedChange},
        },
    },
    model::{
        digest::Digest,
        id::{CommitId, CommitNumber, PullNumber, ReservationId, UnitId},
        path::RepoPath,
        time::Moment,
    },
    repo::{affected::edits::Fact, config::freeze::Freeze, fleet::wave_places::WavePlace, tree::Tree},
    rollout::{
        ledger::{
            Attempt, Command, CommandKind, Done, End, Ending, GateApproval, Halt, HealthCheck, Laptop, Ledger, LeftDue,
            Record, SeenCommit, Undo, UnitChange, WaveAssignment,
        },
        reviews::Merge,
    },
};

/// The value of the sled store's key `format`.
pub const STORE_VERSION: &str = "2";
pub const ROLLOUT_FILE: &str = "ledger.json";
pub const UNITS_FOLDER: &str = "units";

#[derive(Serialize, Deserialize)]
struct StoredRollout {
    version: u32,
    commits: Vec<StoredSeenCommit>,
    pulls: BTreeMap<CommitId, PullNumber>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    unreviewed: BTreeMap<CommitId, Option<PullNumber>>,
    last_assignment: ReservationId,
    assignments: BTreeMap<String, StoredWaveAssignment>,
    health: BTreeMap<String, StoredHealthCheck>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    approvals: BTreeMap<String, StoredGateApproval>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    halts: BTreeMap<String, StoredHalt>,
    commands: Vec<StoredCommand>,
}

/// A command that was given while another process held the store.
#[derive(Serialize, Deserialize)]
struct StoredPostedCommand {
    version: u32,
    command: StoredCommand,
    units: Vec<UnitId>,
}

stored! {
    struct StoredRecord for Record {
        applied: Option<StoredApplied>,
        applied_sequence: CommitNumber,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        unfinished: BTreeMap<ReservationId, CommitNumber>,
        #[serde(skip_serializing_if = "Option::is_none")]
        attempted: Option<CommitId>,
        #[serde(skip_serializing_if = "Option::is_none")]
        failure: Option<StoredFailure>,
        #[serde(skip_serializing_if = "Option::is_none")]
        left_due: Option<StoredLeftDue>,
        #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
        execs: BTreeSet<ReservationId>,
        #[serde(default, skip_serializing_if = "is_default")]
        has_begun_changes: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        changed_input: Option<String>,
        state: StoredState,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        changes: Vec<StoredUnitChange>,
        #[serde(skip_serializing_if = "Option::is_none")]
        last_end: Option<StoredEnd>,
        #[serde(skip_serializing_if = "Option::is_none")]
        last_wave: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        last_freeze: Option<StoredFreeze>,
        #[serde(skip_serializing_if = "Option::is_none")]
        left_place: Option<StoredWavePlace>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        undo: Vec<StoredUndo>,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        published: BTreeMap<String, Digest>,
    }

    struct StoredUnitChange for UnitChange {
        sequence: CommitNumber,
        fingerprint: Option<Digest>,
        #[serde(default, skip_serializing_if = "is_default")]
        is_direct: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        is_undone: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        is_overridden: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        is_reverted: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        has_failed: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        is_promoted: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        done: Option<StoredDone>,
    }

    struct StoredFreeze for Freeze {
        until: Option<Moment>,
        reason: Option<String>,
    }

    struct StoredWavePlace for WavePlace {
        wave: String,
        bake_seconds: u64,
        needs_approval: bool,
        environment: Option<String>,
        freeze: Option<StoredFreeze>,
    }

    enum StoredLeftDue for LeftDue {
        ByExec,
        ByTarget(done: StoredDone),
    }

    struct StoredDone for Done {
        at: Moment,
        had_changes: bool,
    }

    struct StoredEnd for End {
        attempt: StoredAttempt,
        ending: StoredEnding,
    }

    struct StoredAttempt for Attempt {
        assignment: ReservationId,
        sequence: CommitNumber,
    }

    enum StoredEnding for Ending {
        Done,
        Failed,
        Held,
        Deferred,
        Skipped,
        Targeted,
        HasChanges,
    }

    struct StoredUndo for Undo {
        before: Digest,
        since: CommitNumber,
        changes: Vec<StoredReviewedChange>,
    }

    struct StoredSeenCommit for SeenCommit {
        sequence: CommitNumber,
        commit: Option<CommitId>,
        has_edits: bool,
        is_abandoned: bool,
        skipped: Vec<CommitId>,
        seen_at: Moment,
        #[serde(skip_serializing_if = "Option::is_none")]
        config: Option<Digest>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pushed_by: Option<String>,
        replaced: BTreeSet<Fact>,
        added: BTreeSet<Fact>,
        undone_by: Option<CommitNumber>,
        reverts_since: Option<CommitNumber>,
    }

    struct StoredWaveAssignment for WaveAssignment {
        id: ReservationId,
        units: BTreeSet<UnitId>,
        run: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        awaits: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        is_withdrawn: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        laptop: Option<StoredLaptop>,
    }

    struct StoredLaptop for Laptop {
        by: String,
        until: Moment,
    }

    struct StoredGateApproval for GateApproval {
        commits: BTreeSet<CommitNumber>,
        by: Option<String>,
        only_for: Option<ReservationId>,
    }

    enum StoredHalt for Halt {
        Declined,
        LostOnce,
        LostTwice,
    }

    struct StoredHealthCheck for HealthCheck {
        number: ReservationId,
        at: Moment,
        has_passed: bool,
    }

    struct StoredCommand for Command {
        kind: StoredCommandKind,
        wave: Option<String>,
        only: Vec<String>,
        reason: Option<String>,
        by: String,
        at: Moment,
        sequence: CommitNumber,
    }

    enum StoredCommandKind for CommandKind {
        Pause,
        Resume,
        Promote,
    }

    struct StoredMerge for Merge {
        number: PullNumber,
        has_destroy_label: bool,
        reviews: BTreeMap<UnitId, StoredReview>,
    }
}

pub fn read_record(bytes: &[u8]) -> Result<Record> {
    Ok(serde_json::from_slice::<StoredRecord>(bytes)?.load())
}

pub fn record_for_store(record: &Record) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&StoredRecord::store(record))?)
}

pub fn record_for_branch(record: &Record) -> Result<String> {
    Ok(serde_json::to_string_pretty(&StoredRecord::store(record))?)
}

/// Returns a ledger that has no units yet. `file` reads another file of the branch.
pub fn read_rollout(bytes: &[u8], file: impl Fn(&str) -> Result<Vec<u8>>) -> Result<Ledger> {
    let StoredRollout {
        commits,
        pulls,
        unreviewed,
        last_assignment,
        assignments,
        health,
        approvals,
        halts,
        commands,
        ..
    } = read_versioned(bytes, VERSION)?;
    let read_merge = |number: &PullNumber| {
        let name = file_of_pull(*number);
        let read = || anyhow::Ok(serde_json::from_slice::<StoredMerge>(&file(&name)?)?.load());
        Ok((*number, Arc::new(read().with_context(|| name.clone())?)))
    };
    let by_number: BTreeMap<_, _> =
        pulls.values().collect::<BTreeSet<_>>().into_iter().map(read_merge).collect::<Result<_>>()?;
    let commits: Vec<SeenCommit> = commits.load();
    ensure!(commits.is_sorted_by(|a, b| a.sequence < b.sequence), "its commits are out of order");
    Ok(Ledger {
        units: BTreeMap::new(),
        commits,
        merges: pulls.into_iter().map(|(commit, number)| (commit, by_number[&number].clone())).collect(),
        unreviewed,
        last_assignment,
        assignments: assignments.load(),
        health: health.load(),
        approvals: approvals.load(),
        halts: halts.load(),
        commands: commands.load(),
    })
}

pub fn write_rollout(ledger: &Ledger) -> Result<String> {
    let Ledger {
        units: _,
        commits,
        merges,
        unreviewed,
        last_assignment,
        assignments,
        health,
        approvals,
        halts,
        commands,
    } = ledger;
    Ok(serde_json::to_string_pretty(&StoredRollout {
        version: VERSION,
        commits: Stored::store(commits),
        pulls: merges.iter().map(|(commit, merge)| (commit.clone(), merge.number)).collect(),
        unreviewed: unreviewed.clone(),
        last_assignment: *last_assignment,
        assignments: Stored::store(assignments),
        health: Stored::store(health),
        approvals: Stored::store(approvals),
        halts: Stored::store(halts),
        commands: Stored::store(commands),
    })?)
}

pub fn write_merge(merge: &Merge) -> Result<String> {
    Ok(serde_json::to_string(&StoredMerge::store(merge))?)
}

/// Reads the ledger's branch, of either version. Also says whether it is of this one.
pub fn read_branch(tree: &Tree) -> Result<(Ledger, bool)> {
    fn records<T: Send>(tree: &Tree, read: fn(&[u8]) -> Result<T>) -> Result<Vec<(UnitId, T)>> {
        let record = |file: &RepoPath| anyhow::Ok((unit_of(file)?, read(&tree.bytes(file)?)?));
        let files: Vec<&RepoPath> = tree.under(&RepoPath::from_clean(UNITS_FOLDER)).collect();
        files.into_par_iter().map(|file| record(file).with_context(|| file.to_string())).collect()
    }
    let file = |name: &str| anyhow::Ok(tree.bytes(&RepoPath::from_clean(name))?);
    let rollout = file(ROLLOUT_FILE).context(ROLLOUT_FILE)?;
    if version_of(&rollout).context(ROLLOUT_FILE)? == 1 {
        return Ok((
            v1::ledger::from_branch(&rollout, records(tree, v1::ledger::read_record)?).context(ROLLOUT_FILE)?,
            false,
        ));
    }
    let ledger = read_rollout(&rollout, file).context(ROLLOUT_FILE)?;
    Ok((Ledger { units: records(tree, read_record)?.into_iter().collect(), ..ledger }, true))
}

/// GitHub lists at most 1,000 entries of a folder, so the records are spread over 256.
pub fn file_of(id: &UnitId) -> String {
    let name: String = form_urlencoded::byte_serialize(id.as_str().as_bytes()).collect();
    format!("{UNITS_FOLDER}/{}/{name}.json", &Digest::of(id.as_str()).short()[..2])
}

pub fn file_of_pull(number: PullNumber) -> String {
    format!("reviews/{}/{number}.json", number.0 / 1000)
}

fn unit_of(file: &RepoPath) -> Result<UnitId> {
    let name = file.name().strip_suffix(".json").context("it is no record")?;
    Ok(UnitId::new(form_urlencoded::parse(name.as_bytes()).map(|(id, _)| id).collect::<String>()))
}

pub fn write_posted(command: &Command, units: &[UnitId]) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&StoredPostedCommand {
        version: VERSION,
        command: Stored::store(command),
        units: units.to_vec(),
    })?)
}

pub fn read_posted(bytes: &[u8]) -> Result<(Command, Vec<UnitId>)> {
    let StoredPostedCommand { command, units, .. } = read_versioned(bytes, VERSION)?;
    Ok((command.load(), units))
}
