//! From the reviews in the ledger, to what one unit's apply may do.

use itertools::Itertools;

use super::ledger::{Ledger, Record, SeenCommit, Undo, UnitChange};
use crate::{
    model::id::{CommitNumber, HeldId, UnitId},
    plan::review::{Review, ReviewedChange, ReviewedChanges},
    repo::{config::Deferred, fleet::Fleet},
};

/// For an apply of `id` at the commit `at`. `accepted` names the held plans that a person has accepted.
pub fn changes(
    head: &Fleet,
    ledger: &Ledger,
    id: &UnitId,
    at: CommitNumber,
    accepted: Option<&HeldId>,
) -> ReviewedChanges {
    let mut allowed = ReviewedChanges::default();
    let Some(record) = ledger.get(id) else {
        return allowed;
    };
    let pending = record
        .pending()
        .iter()
        .filter(|change| change.is_brought_at(at));
    let pending = pending
        .filter_map(|change| Some((change, ledger.commit(change.commit)?)))
        .collect_vec();
    let fingerprint = pending
        .last()
        .map_or(record.fingerprint(), |(change, _)| change.fingerprint);
    let wave = head
        .units
        .get(id)
        .and_then(|unit| head.config.wave(unit.wave));
    let may_defer = wave.is_some_and(|wave| wave.deferred == Deferred::Allow);
    let commits = || pending.iter().flat_map(|(_, seen)| seen.ids());
    let is_all_reviewed = commits().all(|commit| ledger.merges.contains_key(commit));
    allowed.has_unreviewed_commits = !is_all_reviewed;
    let tried_pulls: Vec<_> = pending
        .iter()
        .filter(|(change, _)| change.commit <= record.failed_at())
        .flat_map(|(_, seen)| seen.ids())
        .filter_map(|commit| ledger.merges.get(commit))
        .map(|merge| merge.number)
        .collect();
    for merge in commits().filter_map(|commit| ledger.merges.get(commit)) {
        let mut ids = [id].into_iter().chain(head.moves.from(id));
        let Some(review) = ids.find_map(|id| merge.reviews.get(id)) else {
            continue;
        };
        let is_new_pull = allowed.pulls.insert(merge.number);
        if !is_new_pull {
            continue;
        }
        // A label that consents to a replacement does not consent to a removal, nor the other way round.
        let is_of_a_removal = matches!(review, Review::RemovalPlanned(_) | Review::Removed);
        allowed.has_destroy_label |=
            merge.has_destroy_label && is_of_a_removal == fingerprint.is_none();
        match review {
            Review::Planned(changes) => {
                if merge.has_destroy_label {
                    consent_to_destroying(&mut allowed, changes);
                }
                // Whoever takes a failed change back by hand restores the very objects that its review started from.
                let is_tried = tried_pulls.contains(&merge.number);
                for change in changes {
                    let before = if is_tried { None } else { change.before };
                    allowed.changes.push(ReviewedChange {
                        before,
                        ..change.clone()
                    });
                }
            }
            // Nobody saw this plan, so nothing that was pushed past review may ride along with it.
            Review::Deferred(reviewed_fingerprint) => {
                allowed.was_deferred |=
                    may_defer && (is_all_reviewed || Some(*reviewed_fingerprint) == fingerprint)
            }
            // The unit has been brought back since.
            Review::RemovalPlanned(_) | Review::Removed if fingerprint.is_some() => {}
            Review::RemovalPlanned(changes) => allowed.changes.extend(changes.iter().cloned()),
            Review::Removed => {}
        }
    }
    for (change, seen) in &pending {
        // What was pushed past review after a revert must not pass as a part of the revert.
        if is_all_reviewed || change.fingerprint == fingerprint {
            allow_going_back(&mut allowed, ledger, record, change, seen);
        }
    }
    // No pull request was planned on this mix of commits, so a value that several of them feed is one that nobody saw.
    if is_all_reviewed && !record.picks_onto(at).is_empty() {
        let mixed = allowed
            .changes
            .iter()
            .filter_map(ReviewedChange::with_any_values)
            .collect_vec();
        allowed.changes.extend(mixed);
    }
    // The review of an aborted change covers taking it off again.
    for undo in &record.undo {
        if record
            .rollback_of
            .range(undo.since..)
            .next()
            .is_some_and(|aborted| *aborted <= undo.until)
        {
            allowed.changes.extend(undo.changes.iter().cloned());
        }
    }
    if is_all_reviewed
        && let Some(accepted) = record
            .request_by_hand()
            .and_then(|number| ledger.accepted.get(&number))
    {
        allowed.changes.extend(accepted.iter().cloned());
    }
    // With picks, the unit has a fingerprint that no commit of main gives it.
    let is_of_main = record.picks_onto(at).is_empty() && record.rollback_of.is_empty();
    if let Some(held) = record.held_plan()
        && Some(&held.id) == accepted
        && (!is_of_main || fingerprint.is_none_or(|fingerprint| fingerprint == held.fingerprint))
    {
        allowed.accepted.clone_from(&held.changes);
        allowed.changes.extend(held.changes.iter().cloned());
    }
    allowed
}

fn consent_to_destroying(allowed: &mut ReviewedChanges, changes: &[ReviewedChange]) {
    let destroying = changes.iter().filter(|change| change.action.destroys());
    allowed
        .consented
        .extend(destroying.map(|change| change.address.clone()));
}

/// A revert is often planned before a unit has the change, and its review there is then empty. So a reviewed commit
/// that takes a unit back to a fingerprint that it had also covers undoing what was applied since.
fn allow_going_back(
    allowed: &mut ReviewedChanges,
    ledger: &Ledger,
    record: &Record,
    change: &UnitChange,
    seen: &SeenCommit,
) {
    let merges: Option<Vec<_>> = seen.ids().map(|commit| ledger.merges.get(commit)).collect();
    let Some((merges, since)) = merges.zip(seen.reverts_since) else {
        return;
    };
    let is_from_there =
        |undo: &Undo| Some(undo.before) == change.fingerprint && undo.since >= since;
    // A unit that is downstream of the revert keeps its fingerprint, and gets its old inputs back.
    let Some(first) = record.undo.iter().position(is_from_there) else {
        return;
    };
    let has_destroy_label = merges.iter().any(|merge| merge.has_destroy_label);
    for undo in &record.undo[first..] {
        allowed.changes.extend(undo.changes.iter().cloned());
        if has_destroy_label {
            consent_to_destroying(allowed, &undo.changes);
        }
        allowed
            .pulls
            .extend(merges.iter().map(|merge| merge.number));
    }
}
