//! The action's outputs, which later steps of a workflow read.

use serde_json::{Value as Json, json};

use super::outcome::StoredStatus;
use crate::{
    formats::convert::Stored,
    model::{
        outcome::{Outcome, Status},
        reason::Reason,
    },
};

/// GitHub drops a job's outputs past 1 MB, counted in UTF-16.
const MAX_OUTPUT_BYTES: usize = 400_000;

/// Ids and statuses only, since the runner drops an output that holds anything it has masked.
pub fn outputs(outcomes: &[Outcome], has_failed: bool) -> Vec<(&'static str, String)> {
    let has_changes = |outcome: &Outcome| {
        matches!(
            outcome.status,
            Status::Changes | Status::Deferred | Status::Applied | Status::Destroyed
        ) || outcome.cause == Some(Reason::Removed) && !outcome.changes().is_empty()
    };
    let result = if has_failed {
        "failed"
    } else if outcomes.iter().any(has_changes) {
        "changes"
    } else {
        "no-changes"
    };
    let destroys = outcomes
        .iter()
        .flat_map(Outcome::changes)
        .any(|change| change.is_dangerous());
    let units = outcomes
        .iter()
        .map(|outcome| json!({"id": outcome.id, "status": StoredStatus::store(&outcome.status)}));
    let units = units.collect::<Json>().to_string();
    let mut outputs = vec![
        ("result", result.to_owned()),
        ("destroys", destroys.to_string()),
    ];
    if units.len() <= MAX_OUTPUT_BYTES {
        outputs.push(("units", units));
    }
    outputs
}
