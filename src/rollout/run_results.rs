//! What one run has to report, over all of its batches.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{
    ledger::{Ending, HealthCheck, Ledger, due},
    reconcile::Decisions,
    result::{self, UnitResult},
    run::Finish,
};
use crate::{
    model::{
        id::{ReservationId, UnitId},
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
        if let Some(earlier) = self.0.remove(&result.outcome.id) {
            let says_nothing = Ending::of(&result)
                .is_none_or(|ending| matches!(ending, Ending::Skipped | Ending::HasChanges));
            if earlier.is_done() && says_nothing {
                result = earlier;
            } else if earlier.outcome.status == Status::Applied
                && result.outcome.status == Status::NoChanges
            {
                result.outcome = earlier.outcome;
            }
        }
        self.0.insert(result.outcome.id.clone(), result);
    }

    pub fn has_failed(&self, id: &UnitId) -> bool {
        self.0
            .get(id)
            .is_some_and(|result| result.outcome.status == Status::Failed)
    }

    /// Also says what each unit of `selection` that has not had its turn waits for.
    pub fn finish(
        mut self,
        selection: &Selection,
        head: &Fleet,
        Finish { decisions, stop }: &Finish,
    ) -> Vec<UnitResult> {
        for (id, selected) in selection {
            if self
                .0
                .get(id)
                .and_then(Ending::of)
                .is_none_or(|ending| ending == Ending::HasChanges)
            {
                self.0.insert(
                    id.clone(),
                    not_run(head, id, selected, decisions, stop.clone()).into(),
                );
            } else if let Some(result) =
                self.0.get_mut(id).filter(|result| result.applied.is_some())
                && let Some(reason) = decisions
                    .waits
                    .get(id)
                    .filter(|reason| **reason != Reason::ConfigChanged)
            {
                // The unit was applied from an earlier commit, and the report must not make it seem current.
                result.outcome.cause = Some(reason.clone());
            }
        }
        self.0.into_values().collect()
    }
}

/// The outcomes of the units that are left waiting when a run in Actions ends, each with its wave. Units that only wait
/// for the run's failures are left out, since the report lists their waves as not started.
pub fn left_waiting(
    head: &Fleet,
    ledger: &Ledger,
    due: &Selection,
    decisions: &Decisions,
    reported: &[Outcome],
) -> Vec<Outcome> {
    let has_failed = reported.iter().any(|outcome| outcome.fails_the_run(true));
    let reported: BTreeSet<&UnitId> = reported.iter().map(|outcome| &outcome.id).collect();
    let is_telling = |reason: &Reason| match reason {
        Reason::Frozen { .. } | Reason::Manual | Reason::HasBlanks | Reason::Paused { .. } => true,
        Reason::Excluded => false,
        _ => !has_failed,
    };
    let mut outcomes = Vec::new();
    for (id, selected) in due {
        if !reported.contains(id) && decisions.waits.get(id).is_some_and(is_telling) {
            let wave = &head.config.waves[due::wave_of(head, head.units.get(id), ledger.get(id))];
            outcomes.push(Outcome {
                wave: Some(wave.name.clone()),
                ..not_run(head, id, selected, decisions, None)
            });
        }
    }
    outcomes
}

/// Says which health checks have failed since `first_number`, and not passed again, with what they printed; and which
/// changes `on_failure` has aborted since then.
pub fn failed_checks(ledger: &Ledger, first_number: ReservationId) -> Option<String> {
    let failed = ledger
        .health
        .iter()
        .filter(|(_, check)| !check.result.has_passed && check.result.number >= first_number);
    let text = |(wave, check): (&String, &HealthCheck)| {
        format!(
            "{}\n{}",
            Reason::Unhealthy(wave.clone()),
            check.output.as_deref().unwrap_or_default()
        )
    };
    let aborts = ledger.commits.iter().filter_map(|seen| seen.abort.as_ref());
    let automatic =
        aborts.filter(|abort| abort.command.wave.is_some() && abort.number >= first_number);
    let rollbacks = automatic.map(|abort| abort.reason().to_string()).dedup();
    Some(failed.map(text).chain(rollbacks).join("\n")).filter(|all| !all.is_empty())
}

/// The outcome of a unit whose turn did not come. `stop` is why the run ended early.
fn not_run(
    head: &Fleet,
    id: &UnitId,
    selected: &Selected,
    decisions: &Decisions,
    stop: Option<Reason>,
) -> Outcome {
    let wait = decisions.waits.get(id).cloned();
    let Some(unit) = head.units.get(id) else {
        let stop = match (stop, wait) {
            (Some(reason), _) => Stop::Skipped(reason),
            (None, Some(wait)) => Stop::of_wait(wait),
            (None, None) => Stop::Skipped(Reason::Removed),
        };
        return Outcome {
            reasons: selected.reasons.clone(),
            ..Outcome::stopped(id.clone(), stop)
        };
    };
    let is_ready = || {
        decisions
            .ready
            .iter()
            .any(|ready| ready.units.contains_key(id))
    };
    let mut outcome = result::new_outcome(head, unit, Some(selected));
    outcome.stop(match (wait, stop) {
        (
            Some(
                wait @ (Reason::Frozen { .. }
                | Reason::Excluded
                | Reason::HasBlanks
                | Reason::Manual
                | Reason::UpstreamStopped(_)),
            ),
            _,
        )
        | (Some(wait), None) => Stop::of_wait(wait),
        (None, _) if !is_ready() => Stop::Skipped(Reason::InputsUnchanged),
        (_, Some(reason)) => Stop::Skipped(reason),
        (None, None) => Diagnostic::new(
            "it was ready, and did not start",
            "fix: run again with -v to see why",
        )
        .into(),
    });
    outcome
}
