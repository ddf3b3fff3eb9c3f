//! What one run has to report, over all of its assignments.

use std::collections::BTreeMap;

use super::{
    ledger::Ending,
    reconcile::{Decisions, Wait},
    result::{self, UnitResult},
};
use crate::{
    model::{
        id::UnitId,
        outcome::{Diagnostic, Outcome, Status, Stop},
        reason::Reason,
    },
    repo::{
        affected::{Selected, Selection},
        fleet::Fleet,
    },
};

#[derive(Default)]
pub struct RunResults(BTreeMap<UnitId, UnitResult>);

impl RunResults {
    /// A unit that gets an older commit first has two results. The report keeps the one that says more.
    pub fn add(&mut self, mut result: UnitResult) {
        match self.0.remove(&result.outcome.id) {
            Some(earlier)
                if earlier.is_done()
                    && Ending::of(&result).is_none_or(|own| matches!(own, Ending::Skipped | Ending::HasChanges)) =>
            {
                result = earlier;
            }
            Some(earlier) => {
                result.undo =
                    earlier.undo.into_iter().chain(result.undo).reduce(|first, second| [first, second].concat());
                if earlier.outcome.status == Status::Applied && result.outcome.status == Status::NoChanges {
                    result.outcome = earlier.outcome;
                }
            }
            None => {}
        }
        self.0.insert(result.outcome.id.clone(), result);
    }

    /// Says what each unit of `selection` that has not had its turn waits for. `stop` is why the run ended early.
    pub fn account_for(&mut self, selection: &Selection, head: &Fleet, last: &Decisions, stop: Option<Reason>) {
        for (id, selected) in selection {
            if self.0.get(id).and_then(Ending::of).is_none_or(|ending| ending == Ending::HasChanges) {
                self.0.insert(id.clone(), not_run(head, id, selected, last, stop.clone()).into());
            } else if let Some(result) = self.0.get_mut(id).filter(|result| result.applied.is_some()) {
                // It was applied from an earlier commit, and the report must not make it seem current.
                let wait = last.waits.get(id).filter(|wait| **wait != Wait::ConfigChanged);
                result.outcome.cause =
                    wait.map(|wait| Reason::Waiting(wait.to_string())).or(result.outcome.cause.take());
            }
        }
    }

    pub fn into_units(self) -> Vec<UnitResult> {
        self.0.into_values().collect()
    }
}

/// The outcome of a unit whose turn did not come. `stop` is why the run ended early.
pub fn not_run(head: &Fleet, id: &UnitId, selected: &Selected, decisions: &Decisions, stop: Option<Reason>) -> Outcome {
    let wait = decisions.waits.get(id).cloned();
    let is_offered = || decisions.offers.iter().any(|offer| offer.units.contains_key(id));
    let Some(unit) = head.units.get(id) else {
        let wait = wait.filter(|wait| {
            let is_for_another = matches!(
                wait,
                Wait::UpstreamFailed(_) | Wait::UpstreamDeferred(_) | Wait::Upstream(_) | Wait::StayingUnit(_)
            );
            is_for_another
                || wait.until().is_some()
                || matches!(wait, Wait::Frozen(..) | Wait::Paused { .. } | Wait::Unhealthy(_))
        });
        let stop = stop.map(Stop::Skipped).or(wait.map(Wait::into_stop)).unwrap_or(Stop::Skipped(Reason::Removed));
        return Outcome { reasons: selected.reasons.clone(), ..Outcome::stopped(id.clone(), stop) };
    };
    let mut outcome = result::new_outcome(head, unit, Some(selected));
    outcome.stop(match (wait, stop) {
        (Some(wait @ (Wait::Frozen(..) | Wait::Excluded | Wait::Manual | Wait::UpstreamFailed(_))), _)
        | (Some(wait), None) => wait.into_stop(),
        (None, _) if !is_offered() => Stop::Skipped(Reason::InputsUnchanged),
        (_, Some(cause)) => Stop::Skipped(cause),
        (None, None) => {
            Diagnostic::new("it was assigned, and did not start", "fix: run again with -v to see why").into()
        }
    });
    outcome
}
