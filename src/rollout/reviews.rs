//! From the pull requests that were merged to what each unit's apply may do. A pull request's reviews are
//! a stored format: see docs/architecture.md before changing it.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{
    book::MAX_COMMITS,
    record::{HeldPlan, Ledger, Record},
};
use crate::{
    model::{
        digest::Digest,
        id::{CommitId, HeldId, ProjectKey, PullNumber, UnitId},
        stored,
    },
    plan::review::{Review, ReviewedChanges},
    repo::fleet::Fleet,
};

pub const DESTROY_LABEL: &str = "fleetrun:destroy";
pub const FILE: &str = "review.json";
const VERSION: u32 = 1;

/// Every unit that one commit of a pull request selected.
#[derive(Serialize, Deserialize)]
pub struct Reviews {
    version: u32,
    head: CommitId,
    pub units: BTreeMap<UnitId, Review>,
}

/// A merged pull request whose last commit was reviewed.
pub struct Merge {
    pub number: PullNumber,
    pub is_labelled: bool,
    pub reviews: Reviews,
}

/// By the commits of the main branch that they made. A commit that is missing was not reviewed.
pub type Merges = BTreeMap<CommitId, Arc<Merge>>;

impl Reviews {
    pub fn new(head: CommitId, units: BTreeMap<UnitId, Review>) -> Self {
        Self { version: VERSION, head, units }
    }

    pub fn artifact(project: &ProjectKey, head: &CommitId) -> String {
        format!("fleetrun-review-{}-{head}", project.short())
    }

    pub fn read(bytes: &[u8], head: &CommitId) -> Result<Self> {
        let reviews: Self = stored::read(bytes, VERSION)?;
        ensure!(reviews.head == *head, "it belongs to commit {}", reviews.head.short());
        Ok(reviews)
    }
}

pub fn warrants(
    fleet: &Fleet,
    ledger: &Ledger,
    merges: &Merges,
    accepted: Option<&HeldId>,
) -> BTreeMap<UnitId, ReviewedChanges> {
    let one = |(id, record): (&UnitId, &Record)| {
        let fingerprint = fleet.units.get(id).map(|unit| unit.fingerprint);
        let mut warrant = reviewed(id, fingerprint, &record.pending.as_ref()?.commits, merges);
        let is_accepted = |held: &&HeldPlan| Some(&held.id) == accepted && Some(held.fingerprint) == fingerprint;
        warrant.accepted = record.held_plan().filter(is_accepted).map(|held| held.changes.clone()).unwrap_or_default();
        warrant.reviewed.extend(warrant.accepted.iter().cloned());
        Some((id.clone(), warrant))
    };
    ledger.iter().filter_map(one).collect()
}

fn reviewed(id: &UnitId, fingerprint: Option<Digest>, commits: &[CommitId], merges: &Merges) -> ReviewedChanges {
    let is_all_reviewed = commits.len() < MAX_COMMITS && commits.iter().all(|commit| merges.contains_key(commit));
    let mut warrant = ReviewedChanges::default();
    for merge in commits.iter().filter_map(|commit| merges.get(commit)) {
        let Some(review) = merge.reviews.units.get(id).filter(|_| warrant.pulls.insert(merge.number)) else { continue };
        // A label that consents to a replacement does not consent to a removal, nor the other way round.
        warrant.is_labelled |= merge.is_labelled && (*review == Review::Removed) == fingerprint.is_none();
        match review {
            Review::Planned(changes) => {
                let consented = changes.iter().filter(|change| merge.is_labelled && change.action.destroys());
                warrant.consented.extend(consented.map(|change| change.address.clone()));
                warrant.reviewed.extend(changes.iter().cloned());
            }
            // Nobody saw this plan, so nothing that was pushed past review may ride along with it.
            Review::Deferred(then) => warrant.may_add |= is_all_reviewed || Some(*then) == fingerprint,
            Review::Removed => {}
        }
    }
    warrant
}
