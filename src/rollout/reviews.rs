//! From the reviews of the pull requests that were merged, to what each unit's apply may do.

use std::{collections::BTreeMap, sync::Arc};

use super::result::UnitResult;
use crate::{
    model::id::{CommitId, PullNumber, UnitId},
    plan::review::Review,
};

pub const DESTROY_LABEL: &str = "fleetrun:destroy";

/// The review of every unit that one commit of a pull request selected.
pub type Reviews = BTreeMap<UnitId, Review>;

/// A merged pull request whose last commit was reviewed.
#[derive(Clone, Debug, PartialEq)]
pub struct Merge {
    pub number: PullNumber,
    pub has_destroy_label: bool,
    pub reviews: Reviews,
}

/// Merges, by the commits that they made on the main branch. A commit that is missing was not reviewed.
pub type Merges = BTreeMap<CommitId, Arc<Merge>>;

pub fn of_results(results: &[UnitResult]) -> Reviews {
    results
        .iter()
        .filter_map(|result| Some((result.outcome.id.clone(), result.review.clone()?)))
        .collect()
}
