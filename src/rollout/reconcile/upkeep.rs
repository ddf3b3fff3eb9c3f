//! What follows from the ledger and the clock alone: proof is stored when it is earned, and what no decision will ask
//! about again is dropped.

use std::{borrow::Cow, collections::BTreeSet};

use foldhash::{HashSet, HashSetExt};

use super::{
    ReconcileRequest, aborts,
    candidates::{Candidate, Candidates, WaitProgress},
    proof::Proofs,
    trials::{Trial, TrialState},
};
use crate::{
    model::{edit::Subject, id::CommitNumber, time::Moment},
    repo::{affected::SelectedAs, fleet::Fleet},
    rollout::ledger::{EditRef, Event, Ledger, Pruning, Record, due},
};

/// Once these are recorded, there are none until the ledger or the time moves on.
pub fn upkeep(head: &Fleet, ledger: &Ledger, now: Moment) -> Vec<Event> {
    let mut events = what_is_due(head, ledger);
    let mut ledger = Cow::Borrowed(ledger);
    if !events.is_empty() {
        ledger.to_mut().record_all(&events, now);
    }
    loop {
        let candidates = Candidates::of(head, &ledger, ReconcileRequest::of_a_reader(&ledger), now);
        // An abort goes before the verdicts, which it would make void.
        let mut steering = aborts::automatic(&candidates);
        if steering.is_empty() {
            steering = aborts::takings_off(&candidates);
        }
        if steering.is_empty() {
            events.extend(new_verdicts(&Proofs::of(&candidates)));
            events.extend(pruning(&candidates).map(Event::Pruned));
            return events;
        }
        drop(candidates);
        ledger.to_mut().record_all(&steering, now);
        events.extend(steering);
    }
}

fn what_is_due(head: &Fleet, ledger: &Ledger) -> Vec<Event> {
    let due = due::units(head, ledger, |_| true);
    let mut settled = Vec::new();
    let mut became_due = Vec::new();
    for (id, record) in &ledger.units {
        let has_work_noted = !record.pending().is_empty()
            || record.failure.is_some()
            || record.open_request().is_some();
        match due.get(id).map(|selected| selected.change) {
            // A job that has reserved the unit may yet apply a commit that main has reverted since.
            None if has_work_noted && ledger.reservation_of(id).is_none() => {
                settled.push(id.clone())
            }
            None | Some(SelectedAs::Downstream) => {}
            Some(_) => {
                let has_new_inputs = head
                    .units
                    .get(id)
                    .is_some_and(|unit| due::changed_upstream(unit, ledger).is_some());
                let has_a_commit = record
                    .pending()
                    .iter()
                    .any(|change| change.is_direct || has_new_inputs);
                if !has_a_commit && record.open_request().is_none() {
                    became_due.push(id.clone());
                }
            }
        }
    }
    let mut events = Vec::new();
    if !settled.is_empty() {
        events.push(Event::Settled(settled));
    }
    if !became_due.is_empty() {
        events.push(Event::BecameDue(became_due));
    }
    events
}

fn new_verdicts(proofs: &Proofs<'_>) -> Vec<Event> {
    let Candidates { head, table, .. } = proofs.candidates;
    let mut events = Vec::new();
    for (id, listed) in table
        .edits
        .iter()
        .enumerate()
        .filter(|(_, listed)| listed.commit != CommitNumber::NONE)
    {
        for (position, wave) in head.config.waves.iter().enumerate() {
            if let Some(verdict) = proofs.get(id, position).proof.verdict()
                && listed.edit.verdicts.get(&wave.name) != Some(&verdict)
            {
                let edit = EditRef {
                    commit: listed.commit,
                    position: listed.position,
                };
                events.push(Event::Judged(edit, wave.name.clone(), verdict));
            }
        }
    }
    events
}

/// A frozen unit may wait for a year. Meanwhile the other units keep only the settings that it lacks, which a pin could
/// still take back. For the rest, the verdicts are enough.
fn pruning(candidates: &Candidates<'_>) -> Option<Pruning> {
    let ledger = candidates.ledger;
    let mut active = BTreeSet::new();
    let mut pending = BTreeSet::new();
    let mut kept_edits = HashSet::new();
    for candidate in &candidates.all {
        pending.extend(
            candidate
                .record
                .pending()
                .iter()
                .map(|change| change.commit),
        );
        if candidate.set_aside.is_none() {
            let changes = candidate
                .record
                .pending()
                .iter()
                .filter(|change| change.is_direct || candidate.has_new_inputs);
            active.extend(changes.map(|change| change.commit));
        }
        for trial in &candidate.trials {
            let is_lacked = trial.lacked_since.is_some() && trial.replaced_at.is_none();
            let can_be_pinned = matches!(
                candidates.table.subject(trial),
                Subject::Setting(_) | Subject::Argument(_)
            );
            let is_on_trial = is_on_trial(candidates, candidate, trial);
            let is_a_request = trial.commit == CommitNumber::NONE;
            if is_lacked && (can_be_pinned || is_a_request) || is_on_trial && is_a_request {
                kept_edits.insert(trial.edit);
            } else if is_on_trial {
                active.insert(trial.commit);
            }
        }
    }

    let mut pruning = Pruning::default();
    let mut drops_a_review = false;
    let mut named = BTreeSet::new();
    for candidate in &candidates.all {
        let dropped = dropped_changes(candidate, |trial| kept_edits.contains(&trial.edit), &active);
        named.extend(
            candidate
                .record
                .changes
                .iter()
                .map(|change| change.commit)
                .filter(|commit| !dropped.contains(commit)),
        );
        if !dropped.is_empty() {
            pruning.changes.push((candidate.id.clone(), dropped));
        }
        if candidate.record.request.is_some() && !kept_edits.contains(&candidate.trials[0].edit) {
            pruning.requests.push(candidate.id.clone());
        }
    }
    let oldest_active = active.first().copied().unwrap_or(ledger.head_number());
    let is_approved = |commit| {
        ledger
            .approvals
            .values()
            .any(|approval| approval.commits.contains(&commit))
    };
    for seen in &ledger.commits {
        let is_pending_by_its_id = |id| {
            ledger
                .commits
                .iter()
                .any(|other| pending.contains(&other.number) && other.commit.as_ref() == Some(id))
        };
        let has_a_review = |id| {
            (ledger.merges.contains_key(id) || ledger.unreviewed.contains_key(id))
                && !is_pending_by_its_id(id)
        };
        // A change is picked onto the commit before those that a unit lacks.
        let is_needed = |number| number >= oldest_active || named.contains(&number);
        let is_a_base = named.contains(&seen.number.next());
        if !is_needed(seen.number) && !is_a_base {
            pruning.commits.insert(seen.number);
        } else if !pending.contains(&seen.number) {
            pruning.reviews.insert(seen.number);
            drops_a_review |= !seen.skipped.is_empty()
                || seen.ids().any(has_a_review)
                || is_approved(seen.number);
        }
    }
    if !ledger
        .units
        .values()
        .any(|record: &Record| record.open_request().is_some())
    {
        pruning.reviews.insert(CommitNumber::NONE);
        drops_a_review |= is_approved(CommitNumber::NONE);
    }
    let is_empty =
        pruning.changes.is_empty() && pruning.requests.is_empty() && pruning.commits.is_empty();
    (drops_a_review || !is_empty).then_some(pruning)
}

/// A cluster that is added while an edit bakes has to wait for that too, so the edit is kept until its time is up.
fn is_on_trial(candidates: &Candidates<'_>, candidate: &Candidate<'_>, trial: &Trial) -> bool {
    let TrialState::Ran(stint) = trial.state else {
        return false;
    };
    let bake = candidates.bake(trial.edit, candidate.wave);
    let longest = bake.max(candidates.wave(candidate.wave).soak);
    stint.end.is_none()
        && (!longest.is_zero() && candidates.now <= stint.since.plus(longest)
            || stint.has_changed
                && candidates.progress(&stint, bake, candidate.wave) != WaitProgress::Served)
}

/// A change that replaces a value of a kept one, or removes the unit, is kept too, or the unit would seem to run that value still.
fn dropped_changes(
    candidate: &Candidate<'_>,
    is_kept: impl Fn(&Trial) -> bool,
    active: &BTreeSet<CommitNumber>,
) -> Vec<CommitNumber> {
    let Candidate { record, trials, .. } = candidate;
    let mut kept_subjects = HashSet::new();
    let mut dropped = Vec::new();
    // An abort takes a change off the unit. It has to know the later ones, and those that came in the same apply.
    let first_active = record
        .changes
        .iter()
        .map(|change| change.commit)
        .find(|commit| active.contains(commit));
    let successes = record
        .applies
        .iter()
        .filter(|apply| apply.result.is_success());
    let before_that = successes
        .map(|apply| apply.attempt.commit)
        .rfind(|commit| Some(*commit) < first_active);
    for change in record
        .changes
        .iter()
        .take_while(|change| change.commit <= record.applied_commit)
    {
        let first = trials.partition_point(|trial| trial.commit < change.commit);
        let of_change = trials[first..]
            .iter()
            .take_while(|trial| trial.commit == change.commit);
        let is_needed = |trial: &Trial| {
            is_kept(trial)
                || kept_subjects.contains(&trial.subject)
                || trial.is_a_removal && !kept_subjects.is_empty()
        };
        if first_active.is_some() && Some(change.commit) > before_that
            || of_change.clone().any(is_needed)
        {
            kept_subjects.extend(of_change.map(|trial| trial.subject));
        } else {
            dropped.push(change.commit);
        }
    }
    dropped
}
