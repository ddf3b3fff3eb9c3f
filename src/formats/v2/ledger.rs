//! Version 2 of the ledger, which is read and then written as version 3, and the parts that version 3 has kept.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::VERSION;
use crate::{
    formats::{
        convert::{Stored, read_versioned},
        v1::{
            ledger::{StoredApplied, StoredFailure, StoredState, list_whole_commits},
            review::{StoredReview, StoredReviewedChange},
        },
    },
    model::{
        change_name::ChangeName,
        digest::Digest,
        edit::ShortHash,
        id::{CommitId, CommitNumber, PullNumber, ReservationId, UnitId},
        time::Moment,
    },
    rollout::{
        ledger::{
            ApplyResult, Attempt, CheckResult, Command, CommandKind, End, Ending, GateApproval,
            HealthCheck, Holder, LedgerContents, LeftDue, MergedChange, PastApply, Record,
            Reservation, SeenCommit, StopReason, Undo, UnitChange,
        },
        reviews::{Merge, Merges},
    },
};

#[derive(Default, Deserialize)]
struct V2Rollout {
    commits: Vec<V2Commit>,
    pulls: BTreeMap<CommitId, PullNumber>,
    #[serde(default)]
    unreviewed: BTreeMap<CommitId, Option<PullNumber>>,
    #[serde(rename = "last_assignment")]
    last_number: ReservationId,
    #[serde(rename = "assignments")]
    reservations: BTreeMap<String, V2Reservation>,
    health: BTreeMap<String, V2HealthCheck>,
    #[serde(default)]
    approvals: BTreeMap<String, StoredGateApproval>,
    #[serde(default, rename = "halts")]
    stops: BTreeMap<String, StoredStopReason>,
    commands: Vec<StoredCommand>,
}

#[derive(Deserialize)]
struct V2Commit {
    #[serde(rename = "sequence")]
    number: CommitNumber,
    commit: Option<CommitId>,
    has_edits: bool,
    is_abandoned: bool,
    skipped: Vec<CommitId>,
    seen_at: Moment,
    pushed_by: Option<String>,
    undone_by: Option<CommitNumber>,
    reverts_since: Option<CommitNumber>,
}

#[derive(Deserialize)]
struct V2Reservation {
    id: ReservationId,
    units: BTreeSet<UnitId>,
    run: Option<u64>,
    awaits: Option<String>,
    #[serde(default, rename = "is_withdrawn")]
    is_cancelled: bool,
    laptop: Option<V2Laptop>,
}

#[derive(Deserialize)]
struct V2Laptop {
    by: String,
    until: Moment,
}

#[derive(Deserialize)]
struct V2HealthCheck {
    number: ReservationId,
    at: Moment,
    has_passed: bool,
}

#[derive(Deserialize)]
pub struct V2Record {
    applied: Option<StoredApplied>,
    #[serde(rename = "applied_sequence")]
    applied_commit: CommitNumber,
    #[serde(default)]
    unfinished: BTreeMap<ReservationId, CommitNumber>,
    attempted: Option<CommitId>,
    failure: Option<StoredFailure>,
    left_due: Option<V2LeftDue>,
    state: StoredState,
    #[serde(default)]
    changes: Vec<V2Change>,
    last_end: Option<StoredEnd>,
    last_wave: Option<String>,
    #[serde(default)]
    undo: Vec<StoredUndo>,
    #[serde(default)]
    published: BTreeMap<String, Digest>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum V2LeftDue {
    ByExec,
    ByTarget(serde::de::IgnoredAny),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct V2Change {
    #[serde(rename = "sequence")]
    commit: CommitNumber,
    fingerprint: Option<Digest>,
    is_direct: bool,
    is_undone: bool,
    is_overridden: bool,
    is_reverted: bool,
    has_failed: bool,
    is_promoted: bool,
    done: Option<V2Done>,
}

#[derive(Clone, Copy, Deserialize)]
struct V2Done {
    at: Moment,
    had_changes: bool,
}

/// A command that was given while another process held the store.
#[derive(Serialize, Deserialize)]
struct StoredPostedCommand {
    version: u32,
    command: StoredCommand,
    units: Vec<UnitId>,
}

stored! {
    pub struct StoredEnd for End {
        attempt: StoredAttempt,
        ending: StoredEnding,
    }

    pub struct StoredAttempt for Attempt {
        #[serde(rename = "assignment")]
        reservation: ReservationId,
        #[serde(rename = "sequence")]
        commit: CommitNumber,
    }

    pub enum StoredEnding for Ending {
        Done,
        Failed,
        Held,
        Deferred,
        Skipped,
        Targeted,
        HasChanges,
    }

    pub struct StoredUndo for Undo {
        before: Digest,
        since: CommitNumber,
        #[serde(default)]
        until: CommitNumber,
        changes: Vec<StoredReviewedChange>,
    }

    pub struct StoredGateApproval for GateApproval {
        commits: BTreeSet<CommitNumber>,
        by: Option<String>,
        only_for: Option<ReservationId>,
    }

    pub enum StoredStopReason for StopReason {
        Declined,
        LostOnce,
        LostTwice,
    }

    pub struct StoredCommand for Command {
        kind: StoredCommandKind,
        wave: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        change: Option<StoredMergedChange>,
        only: Vec<String>,
        reason: Option<String>,
        by: String,
        at: Moment,
        #[serde(rename = "sequence")]
        head: CommitNumber,
    }

    enum StoredCommandKind for CommandKind {
        Pause,
        Resume,
        Promote,
        Abort,
    }

    struct StoredMergedChange for MergedChange {
        name: StoredChangeName,
        commits: BTreeSet<CommitNumber>,
    }

    pub struct StoredChangeName for ChangeName {
        commit: Option<CommitId>,
        pull: Option<PullNumber>,
        title: String,
    }

    struct StoredMerge for Merge {
        number: PullNumber,
        has_destroy_label: bool,
        reviews: BTreeMap<UnitId, StoredReview>,
    }
}

pub fn read_record(bytes: &[u8]) -> Result<V2Record> {
    Ok(serde_json::from_slice(bytes)?)
}

/// Version 2 kept no values, so each commit becomes one edit. A commit that a later one undid or overrode for a unit is
/// given another value by that one.
pub fn migrate(
    rollout: Option<&[u8]>,
    records: Vec<(UnitId, V2Record)>,
    other: &dyn Fn(&str) -> Result<Vec<u8>>,
) -> Result<LedgerContents> {
    let rollout: V2Rollout = rollout
        .map(|bytes| read_versioned(bytes, VERSION))
        .transpose()?
        .unwrap_or_default();
    let head = rollout
        .commits
        .last()
        .map_or(CommitNumber::NONE, |head| head.number);
    let mut replaced = BTreeMap::new();
    let mut units = BTreeMap::new();
    for (id, mut record) in records {
        record.changes.retain(|change| {
            rollout
                .commits
                .iter()
                .any(|seen| seen.number == change.commit)
        });
        for (by, replacement) in record.replacements(&rollout.commits) {
            replaced
                .entry((id.clone(), by))
                .or_insert_with(Vec::new)
                .push(replacement);
        }
        units.insert(id, record.migrate());
    }
    let reservation = |(wave, old): (String, V2Reservation)| {
        let reserved_at = |id: &UnitId| {
            units
                .get(id)
                .and_then(|record: &Record| record.unfinished.get(&old.id).copied())
        };
        let holder = old.laptop.map_or(Holder::Jobs(old.run), |laptop| {
            Holder::Laptop(laptop.by, laptop.until)
        });
        let units = old
            .units
            .iter()
            .map(|id| (id.clone(), reserved_at(id).unwrap_or(head)))
            .collect();
        (
            wave,
            Reservation {
                id: old.id,
                units,
                holder,
                awaits: old.awaits,
                is_cancelled: old.is_cancelled,
            },
        )
    };
    let check = |(
        wave,
        V2HealthCheck {
            number,
            at,
            has_passed,
        },
    )| {
        (
            wave,
            HealthCheck {
                result: CheckResult {
                    number,
                    at,
                    has_passed,
                },
                output: None,
            },
        )
    };
    let seen = |old: V2Commit| SeenCommit {
        number: old.number,
        commit: old.commit,
        is_uncommitted: old.has_edits,
        is_abandoned: old.is_abandoned,
        skipped: old.skipped,
        seen_at: old.seen_at,
        pushed_by: old.pushed_by,
        reverts_since: old.reverts_since,
        ..SeenCommit::default()
    };
    let mut contents = LedgerContents {
        commits: rollout.commits.into_iter().map(seen).collect(),
        merges: read_merges(rollout.pulls, other)?,
        unreviewed: rollout.unreviewed,
        last_number: rollout.last_number,
        reservations: rollout.reservations.into_iter().map(reservation).collect(),
        health: rollout.health.into_iter().map(check).collect(),
        approvals: rollout.approvals.load(),
        stops: rollout.stops.load(),
        commands: rollout.commands.load(),
        units,
        ..LedgerContents::default()
    };
    list_whole_commits(&mut contents, &replaced);
    Ok(contents)
}

impl V2Record {
    /// Each is the commit that replaces an earlier one, that earlier one, and the value that it is left with.
    fn replacements(&self, commits: &[V2Commit]) -> Vec<(CommitNumber, (CommitNumber, ShortHash))> {
        let mut replacements = Vec::new();
        for (position, change) in self.changes.iter().enumerate() {
            if !change.is_undone && !change.is_overridden {
                continue;
            }
            let mut later = self.changes[position + 1..]
                .iter()
                .filter(|later| later.is_direct || later.is_undone);
            let undone_by = commits
                .iter()
                .find(|seen| seen.number == change.commit)
                .and_then(|seen| seen.undone_by);
            let undoing = later.clone().find(|later| Some(later.commit) == undone_by);
            if let Some(by) = undoing.or(later.next_back()) {
                let value = if change.is_undone || change.is_reverted {
                    ShortHash::ABSENT
                } else {
                    ShortHash::OBSOLETE
                };
                replacements.push((by.commit, (change.commit, value)));
            }
        }
        replacements
    }

    fn migrate(self) -> Record {
        let mut applies: Vec<PastApply> = Vec::new();
        let failure = self.failure.load();
        let failed_at = failure.as_ref().map_or(Moment(0), |failure| failure.since);
        for change in &self.changes {
            let apply = |result, at| PastApply {
                attempt: Attempt {
                    reservation: ReservationId::EARLIER_RUN,
                    commit: change.commit,
                },
                began_at: at,
                ended_at: at,
                result,
                has_new_inputs: result == ApplyResult::Changed,
                check_before: None,
            };
            if change.has_failed {
                applies.push(apply(
                    ApplyResult::Failed,
                    change.done.map_or(failed_at, |done| done.at),
                ));
            } else if let Some(done) = change.done {
                let result = if done.had_changes {
                    ApplyResult::Changed
                } else {
                    ApplyResult::Empty
                };
                applies.push(apply(result, done.at));
            }
        }
        let done = self
            .changes
            .iter()
            .filter(|change| change.done.is_some())
            .map(|change| change.commit);
        let promoted = self
            .changes
            .iter()
            .filter(|change| change.is_promoted)
            .map(|change| change.commit);
        let change = |old: &V2Change| UnitChange {
            commit: old.commit,
            fingerprint: old.fingerprint,
            is_direct: old.is_direct || old.is_undone,
            edit_list: 0,
            pick: None,
        };
        Record {
            applied: self.applied.load(),
            applied_commit: done.fold(self.applied_commit, CommitNumber::max),
            unfinished: self.unfinished,
            attempted: self.attempted,
            failure,
            left_due: self.left_due.map(|left_due| match left_due {
                V2LeftDue::ByExec => LeftDue::ByExec,
                V2LeftDue::ByTarget(_) => LeftDue::ByTarget,
            }),
            state: self.state.load(),
            changes: self.changes.iter().map(change).collect(),
            applies,
            promoted_to: promoted.max().unwrap_or_default(),
            last_end: self.last_end.load(),
            last_wave: self.last_wave,
            undo: self.undo.load(),
            published: self.published,
            ..Record::default()
        }
    }
}

/// `other` reads a file of the branch.
pub fn read_merges(
    pulls: BTreeMap<CommitId, PullNumber>,
    other: &dyn Fn(&str) -> Result<Vec<u8>>,
) -> Result<Merges> {
    let mut by_number = BTreeMap::new();
    for number in pulls.values().collect::<BTreeSet<_>>() {
        let name = file_of_pull(*number);
        let read = || anyhow::Ok(serde_json::from_slice::<StoredMerge>(&other(&name)?)?.load());
        by_number.insert(*number, Arc::new(read().with_context(|| name.clone())?));
    }
    Ok(pulls
        .into_iter()
        .map(|(commit, number)| (commit, by_number[&number].clone()))
        .collect())
}

pub fn write_merge(merge: &Merge) -> Result<String> {
    Ok(serde_json::to_string(&StoredMerge::store(merge))?)
}

pub fn file_of_pull(number: PullNumber) -> String {
    format!("reviews/{}/{number}.json", number.0 / 1000)
}

pub fn write_posted(command: &Command, units: &[UnitId]) -> Result<Vec<u8>> {
    let posted = StoredPostedCommand {
        version: VERSION,
        command: Stored::store(command),
        units: units.to_vec(),
    };
    Ok(serde_json::to_vec(&posted)?)
}

pub fn read_posted(bytes: &[u8]) -> Result<(Command, Vec<UnitId>)> {
    let StoredPostedCommand { command, units, .. } = read_versioned(bytes, VERSION)?;
    Ok((command.load(), units))
}
