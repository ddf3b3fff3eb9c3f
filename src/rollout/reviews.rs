//! From the reviews of the pull requests that were merged, to what each unit's apply may do.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    ledger::{HeldPlan, Ledger, MAX_COMMITS, Record},
    result::UnitResult,
};
use crate::{
    model::{
        cause::Cause,
        digest::Digest,
        id::{CommitId, HeldId, PullNumber, UnitId},
    },
    plan::review::{Review, ReviewedChanges},
    repo::fleet::Fleet,
};

pub const DESTROY_LABEL: &str = "fleetrun:destroy";

/// Of every unit that one commit of a pull request selected.
pub type Reviews = BTreeMap<UnitId, Review>;

/// A merged pull request whose last commit was reviewed.
pub struct Merge {
    pub number: PullNumber,
    pub has_destroy_label: bool,
    pub reviews: Reviews,
}

/// By the commits of the main branch that they made. A commit that is missing was not reviewed.
pub type Merges = BTreeMap<CommitId, Arc<Merge>>;

/// For each due unit. `accepted` names the held plans that a person has accepted.
pub fn of_due_units(
    fleet: &Fleet,
    ledger: &Ledger,
    merges: &Merges,
    accepted: Option<&HeldId>,
) -> BTreeMap<UnitId, ReviewedChanges> {
    let one = |(id, record): (&UnitId, &Record)| {
        let fingerprint = fleet.units.get(id).map(|unit| unit.fingerprint);
        let mut allowed = of_unit(id, fingerprint, &record.pending.as_ref()?.commits, merges);
        let is_accepted = |held: &&HeldPlan| Some(&held.id) == accepted && Some(held.fingerprint) == fingerprint;
        allowed.accepted = record.held_plan().filter(is_accepted).map(|held| held.changes.clone()).unwrap_or_default();
        allowed.changes.extend(allowed.accepted.iter().cloned());
        Some((id.clone(), allowed))
    };
    ledger.units.iter().filter_map(one).collect()
}

fn of_unit(id: &UnitId, fingerprint: Option<Digest>, commits: &[CommitId], merges: &Merges) -> ReviewedChanges {
    let is_all_reviewed = commits.len() < MAX_COMMITS && commits.iter().all(|commit| merges.contains_key(commit));
    let mut allowed = ReviewedChanges::default();
    for merge in commits.iter().filter_map(|commit| merges.get(commit)) {
        let Some(review) = merge.reviews.get(id).filter(|_| allowed.pulls.insert(merge.number)) else { continue };
        // A label that consents to a replacement does not consent to a removal, nor the other way round.
        allowed.has_destroy_label |= merge.has_destroy_label && (*review == Review::Removed) == fingerprint.is_none();
        match review {
            Review::Planned(changes) => {
                let consented = changes.iter().filter(|change| merge.has_destroy_label && change.action.destroys());
                allowed.consented.extend(consented.map(|change| change.address.clone()));
                allowed.changes.extend(changes.iter().cloned());
            }
            // Nobody saw this plan, so nothing that was pushed past review may ride along with it.
            Review::Deferred(then) => allowed.was_deferred |= is_all_reviewed || Some(*then) == fingerprint,
            Review::Removed => {}
        }
    }
    allowed
}

/// The reviews that a worker returned, with those of the removed units.
pub fn of_results(results: &[UnitResult]) -> Reviews {
    let review = |result: &UnitResult| match result.outcome.cause {
        Some(Cause::Removed) => Some(Review::Removed),
        _ => result.review.clone(),
    };
    results.iter().filter_map(|result| Some((result.outcome.id.clone(), review(result)?))).collect()
}
