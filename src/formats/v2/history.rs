//! The events that `fleetrun log` prints: in the store's tree `history`, and below `history/` on the ledger's branch.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::VERSION;
use crate::{
    formats::{
        convert::{Stored, is_default, read_versioned},
        v1::{json::PrintedCounts, outcome::StoredStatus},
    },
    model::{
        id::{CommitId, PullNumber, UnitId},
        path::RepoPath,
        time::Moment,
    },
    repo::tree::Tree,
    rollout::history::{Actor, EventKind, HistoryEvent},
};

const FOLDER: &str = "history";
/// GitHub lists at most this many entries of a folder.
const PER_FOLDER: u64 = 1000;

#[derive(Serialize, Deserialize)]
struct StoredEvents {
    version: u32,
    events: Vec<StoredEvent>,
}

stored! {
    struct StoredEvent for HistoryEvent {
        at: Moment,
        kind: StoredKind,
        unit: Option<UnitId>,
        wave: Option<String>,
        commit: Option<CommitId>,
        #[serde(skip_serializing_if = "Option::is_none")]
        result: Option<StoredStatus>,
        #[serde(skip_serializing_if = "Option::is_none")]
        counts: Option<PrintedCounts>,
        #[serde(skip_serializing_if = "Option::is_none")]
        detail: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        errors: Option<String>,
        actor: StoredActor,
    }

    enum StoredKind for EventKind {
        Apply,
        Destroy,
        Move,
        Exec,
        Recover,
        Forget,
        Pause,
        Resume,
        Promote,
        Abort,
        Health,
        Approve,
        Reject,
        Accept,
        Consent,
    }

    struct StoredActor for Actor {
        name: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        approver: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        pulls: BTreeSet<PullNumber>,
        #[serde(skip_serializing_if = "Option::is_none")]
        run: Option<String>,
    }
}

pub fn write(events: &[HistoryEvent]) -> Result<String> {
    Ok(serde_json::to_string(&StoredEvents {
        version: VERSION,
        events: events.iter().map(Stored::store).collect(),
    })?)
}

pub fn read(bytes: &[u8]) -> Result<Vec<HistoryEvent>> {
    Ok(read_versioned::<StoredEvents>(bytes, VERSION)?
        .events
        .load())
}

/// The branch has a file for each commit that brought events. They are numbered from 1.
pub fn file(number: u64) -> String {
    format!("{FOLDER}/{}/{number}.json", number / PER_FOLDER)
}

/// Every job fetches the branch, so from that file on, this folder is left to git's own history.
pub fn outdated_folder(number: u64) -> Option<String> {
    (number / PER_FOLDER)
        .checked_sub(2)
        .map(|old| format!("{FOLDER}/{old}"))
}

/// Oldest first.
fn files(tree: &Tree) -> Vec<(u64, &RepoPath)> {
    let files = tree.under(&RepoPath::from_clean(FOLDER));
    itertools::sorted(
        files.filter_map(|file| Some((file.name().strip_suffix(".json")?.parse().ok()?, file))),
    )
    .collect()
}

pub fn last_number(tree: &Tree) -> u64 {
    files(tree).last().map_or(0, |(number, _)| *number)
}

pub fn read_branch(tree: &Tree) -> Result<Vec<HistoryEvent>> {
    let read_file = |file: &RepoPath| read(&tree.bytes(file)?);
    let mut events = Vec::new();
    for (_, file) in files(tree) {
        events.extend(read_file(file).with_context(|| file.to_string())?);
    }
    Ok(events)
}
