//! The apply that gives a unit one change or a request alone, or takes an aborted change off it. The unit stays at its commit, so no
//! other edit comes along, and no bake is in the way.

use super::{
    batches::Batches,
    candidates::{Candidate, Candidates},
    obstacles::Obstacle,
    proof::Proofs,
    target::{Limit, Target},
};
use crate::{model::reason::Reason, rollout::ledger::due};

/// `None` if the unit is due for no such apply.
pub fn target<'a>(
    proofs: &'a Proofs<'a>,
    batches: &mut Batches<'a>,
    candidate: &'a Candidate<'a>,
    limit: &Limit,
) -> Option<Result<Target<'a>, Reason>> {
    let record = candidate.record;
    // A unit that may have begun a change cannot stay behind it, so its request waits for whatever that change waits for.
    let can_stay_behind = record
        .pending()
        .first()
        .is_some_and(|change| record.begun_at() < change.commit);
    let is_asked_for =
        record.request_by_hand().is_some() && can_stay_behind && record.applied.is_some();
    if !record.is_being_steered() && !is_asked_for
        || candidate.ended.is_some()
        || has_inputs_from_a_later_commit(proofs.candidates, candidate)
    {
        return None;
    }
    // A unit that is renamed has its new id at no commit that it could stay at.
    if record.base_for_picks() < record.oldest_base {
        return None;
    }
    let bases = proofs.candidates.ledger.bases_for_picks(record);
    if bases.is_empty() {
        return Some(Err(Reason::NoCommitToStartFrom));
    }
    let Some(commit) = bases.into_iter().rfind(|number| *number < limit.0) else {
        return limit.1.clone().map(Err);
    };
    let mut edits = Vec::new();
    if record
        .open_request()
        .is_some_and(|request| request.is_by_hand)
        && record.rollback_of.is_empty()
        && let Some(request) = candidate.trials.first()
    {
        if let Some(obstacle) = Obstacle::of(proofs, batches, candidate, request) {
            return obstacle
                .reason(proofs, batches, candidate, request)
                .map(Err);
        }
        edits.push(request);
    }
    Some(Ok(Target {
        commit,
        edits,
        only_if_empty: false,
    }))
}

/// An upstream has only its present outputs. Those of an earlier wave may bring an edit that is not proven for this one.
fn has_inputs_from_a_later_commit(candidates: &Candidates<'_>, candidate: &Candidate<'_>) -> bool {
    let record = candidate.record;
    let mut changed = candidate
        .unit
        .into_iter()
        .flat_map(|unit| due::changed_upstreams(unit, record, candidates.ledger));
    let is_of_another_wave = |id| {
        candidates
            .positions
            .get(id)
            .is_none_or(|position| candidates.all[*position].wave != candidate.wave)
    };
    changed.any(is_of_another_wave)
        && record.pending().iter().any(|change| {
            (record.base_for_picks().next()..=candidate.inputs_from).contains(&change.commit)
                && change.open_pick().is_none()
                && !record.rollback_of.contains(&change.commit)
                && candidate
                    .trials
                    .iter()
                    .any(|trial| trial.commit == change.commit && !trial.is_direct)
        })
}

/// Whether `needed` has yet to get what `candidate` is to get alone, or to lose what that is to lose.
pub fn goes_first(needed: &Candidate<'_>, candidate: &Candidate<'_>) -> bool {
    let mut due_alone = candidate
        .pending
        .iter()
        .filter(|change| change.is_due_alone());
    let is_lacked = |commit| {
        let mut changes = needed.pending.iter();
        changes.any(|change| change.commit == commit && change.is_direct && !change.is_had_alone())
    };
    candidate.record.is_being_steered()
        && needed.counts()
        && (needed.record.is_being_steered() || due_alone.any(|change| is_lacked(change.commit)))
}
