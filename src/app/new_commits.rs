//! Tells the ledger of the commits that it has not seen.

use std::mem;

use anyhow::Result;
use itertools::Itertools;

use super::{applied_configs::AppliedConfigs, project::Project};
use crate::{
    model::{
        id::{CommitId, UnitId},
        problem::Problem,
        time::Moment,
    },
    repo::{
        affected::edits::Edits,
        check,
        fleet::{Fleet, unit::Unit, wave_places},
    },
    rollout::ledger::{Ledger, LedgerEvent, NewCommit, due},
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
    let mut commits =
        repository.first_parents(tip).take(MAX_SEARCHED).take_while_inclusive(|own| own != seen).collect_vec();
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

/// Makes `head` the ledger's head. It is the fleet of a commit, or of the working tree.
pub fn catch_up(project: &Project, ledger: &mut Ledger, head: &Fleet) -> Result<()> {
    let (repository, now) = (&project.repository, clock::now());
    let tip = head.tree.commit.clone().or_else(|| repository.head());
    let has_edits = head.tree.commit.is_none() && repository.clean_head()?.is_none();
    let seen = ledger.head().and_then(|head| head.commit.clone());
    let arrived = match tip.as_ref().zip(seen.as_ref()) {
        Some((tip, seen)) => arrived_since(repository, tip, seen)?,
        None => Some(Vec::new()),
    };
    let (follows_head, mut between) = (arrived.is_some(), arrived.unwrap_or_default());
    between.retain(|commit| has_edits || Some(commit) != tip.as_ref());
    let mut skipped = between.drain(..between.len().saturating_sub(MAX_LOADED)).collect_vec();

    let load = |commit: &CommitId, earlier: Option<&Fleet>| {
        project.load(&project.tree(Some(&project.fetch_commit(commit).ok()?)).ok()?, earlier).ok()
    };
    let mut note = |commit: Option<CommitId>, has_edits, skipped, fleet: &Fleet, previous: Option<Fleet>| {
        let is_changed = ledger.differs_from(fleet);
        let has_another_config = ledger.has_another_config_than(fleet);
        // The commit may have deleted the freeze of a unit that an earlier one removed.
        let may_delete_a_freeze = || (has_edits || commit != seen) && !due::removed(fleet, ledger).is_empty();
        let is_needed =
            || is_changed || has_another_config || may_delete_a_freeze() || !without_a_wave(fleet, ledger).is_empty();
        let previous =
            previous.or_else(|| seen.as_ref().filter(|_| is_needed()).and_then(|seen| load(seen, Some(fleet))));
        let edits = if is_changed && seen.is_some() {
            previous.as_ref().map(|previous| Edits::between(previous, fleet))
        } else {
            Some(Edits::default())
        };
        ledger.record(LedgerEvent::Commit(&NewCommit { commit, has_edits, follows_head, skipped, fleet, edits }), now);
        let Some(previous) = previous else { return };
        for id in without_a_wave(fleet, ledger) {
            if let Some(unit) = previous.units.get(&id) {
                note_removal(ledger, fleet, (&previous, unit), now);
            }
        }
        for id in due::removed(fleet, ledger).into_keys().filter(|id| fleet.moves.to(id).is_none()) {
            if let Some(freeze) = fleet.freeze_removed_with_cluster_of(&previous, &id) {
                ledger.record(LedgerEvent::LastFreeze(&id, &freeze), now);
            }
        }
        if has_another_config {
            for (unit, place) in wave_places::moved_past_a_guard(&previous, fleet, now) {
                if fleet.moves.from(&unit.id).iter().chain([&unit.id]).any(|id| ledger.applied(id).is_some()) {
                    ledger.record(LedgerEvent::LeftPlace(&unit.id, &place), now);
                }
            }
        }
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
    note(tip, has_edits, skipped, head, previous);

    // The commit before its removal may not be known, as in a ledger of version 1.
    let removed = without_a_wave(head, ledger);
    for as_applied in AppliedConfigs::load(project, ledger, &removed).units().into_values() {
        note_removal(ledger, head, as_applied, now);
    }
    Ok(())
}

/// Keeps what `head` no longer says of a unit that it has removed.
fn note_removal(ledger: &mut Ledger, head: &Fleet, (fleet, unit): (&Fleet, &Unit), now: Moment) {
    if let Some(wave) = fleet.wave_name(unit) {
        ledger.record(LedgerEvent::LastWave(&unit.id, wave), now);
    }
    // A rename deletes the old file too, and the freeze goes on under the new name.
    if let Some(freeze) = head.freeze_removed_with(fleet, unit).filter(|_| head.moves.to(&unit.id).is_none()) {
        ledger.record(LedgerEvent::LastFreeze(&unit.id, &freeze), now);
    }
}

/// The removed units of which the ledger does not know yet which wave they were in.
fn without_a_wave(fleet: &Fleet, ledger: &Ledger) -> Vec<UnitId> {
    let removed = due::removed(fleet, ledger).into_keys();
    removed.filter(|id| ledger.get(id).is_some_and(|record| record.last_wave.is_none())).collect()
}
