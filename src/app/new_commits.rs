//! Loads the commits that the ledger has not seen.

use std::mem;

use anyhow::Result;
use itertools::Itertools;

use super::{applied_configs::AppliedConfigs, project::Project};
use crate::{
    model::{id::CommitId, problem::Problem},
    repo::{check, fleet::Fleet},
    rollout::{
        ledger::{Event, Ledger},
        new_commit::{self, NewCommit},
    },
    system::{
        clock,
        git::{Repository, remote::Depth},
        terminal,
    },
};

/// Of more new commits than this, the oldest count as one.
const MAX_LOADED: usize = 200;
/// A head that is further back than this is taken to be on another branch.
const MAX_SEARCHED: usize = 10_000;

/// The first parents from `tip` back to `seen`, which is left out, oldest first. `None` if `seen` is not among them.
pub fn since(repository: &Repository, tip: &CommitId, seen: &CommitId) -> Option<Vec<CommitId>> {
    let parents = repository.first_parents(tip).take(MAX_SEARCHED);
    let mut commits = parents.take_while_inclusive(|commit| commit != seen).collect_vec();
    commits.pop().filter(|last| last == seen).map(|_| commits.into_iter().rev().collect())
}

/// As `since`. A shallow checkout is given its history first, or no commit but the newest could ever be applied.
fn arrived_since(repository: &Repository, tip: &CommitId, seen: &CommitId) -> Result<Option<Vec<CommitId>>> {
    // The history may have been fetched since the repository was opened.
    let repository = repository.reopen()?;
    let arrived = since(&repository, tip, seen);
    if arrived.is_some() || !repository.is_shallow() {
        return Ok(arrived);
    }
    if let Err(error) = repository.remote.fetch(&[tip], Depth::Whole) {
        terminal::note(&format!("warning: this checkout is too shallow to tell its new commits apart: {error:#}"));
    }
    Ok(since(&repository.reopen()?, tip, seen))
}

/// Makes `head` the head of `ledger`, which is a copy, and returns the events that did so. `head` is the fleet of a
/// commit, or of the working tree.
pub fn catch_up(project: &Project, ledger: &mut Ledger, head: &Fleet) -> Result<Vec<Event>> {
    let repository = &project.repository;
    let now = clock::now();
    let tip = head.tree.commit.clone().or_else(|| repository.head());
    let is_uncommitted = head.tree.commit.is_none() && repository.clean_head()?.is_none();
    let seen = ledger.head().and_then(|head| head.commit.clone());
    let arrived = match tip.as_ref().zip(seen.as_ref()) {
        Some((tip, seen)) => arrived_since(repository, tip, seen)?,
        None => Some(Vec::new()),
    };
    let mut follows_head = arrived.is_some();
    let mut between = arrived.unwrap_or_default();
    between.retain(|commit| is_uncommitted || Some(commit) != tip.as_ref());
    let mut skipped = between.drain(..between.len().saturating_sub(MAX_LOADED)).collect_vec();

    let load = |commit: &CommitId, earlier: Option<&Fleet>| {
        project.load(&project.tree(Some(&project.fetch_commit(commit).ok()?)).ok()?, earlier).ok()
    };
    let mut all_events = Vec::new();
    let mut note =
        |commit: Option<CommitId>, is_uncommitted: bool, skipped, fleet: &Fleet, mut previous: Option<Fleet>| {
            if previous.is_none()
                && let Some(seen) = &seen
                && new_commit::needs_previous(ledger, fleet, is_uncommitted || commit.as_ref() != Some(seen))
            {
                previous = load(seen, Some(fleet));
            }
            let follows_head = mem::replace(&mut follows_head, true);
            let new = NewCommit { commit, is_uncommitted, follows_head, skipped, fleet, previous: previous.as_ref() };
            let events = new.events(ledger, now);
            ledger.record_all(&events, now);
            all_events.extend(events);
        };
    let mut previous = None;
    for commit in between {
        let is_sound =
            |fleet: &Fleet| !check::before_running(fleet, None, &Default::default()).iter().any(Problem::is_error);
        let Some(fleet) = load(&commit, previous.as_ref().or(Some(head))).filter(is_sound) else {
            skipped.push(commit);
            continue;
        };
        note(Some(commit), false, mem::take(&mut skipped), &fleet, previous);
        previous = Some(fleet);
    }
    note(tip, is_uncommitted, skipped, head, previous);

    // The commit before a unit's removal may not be known, as in a ledger of version 1.
    let removed = AppliedConfigs::load(project, ledger, &new_commit::removed_from_unknown_waves(head, ledger));
    for (then, unit) in removed.units().into_values() {
        let events = new_commit::removal_events(head, then, unit);
        ledger.record_all(&events, now);
        all_events.extend(events);
    }
    Ok(all_events)
}
