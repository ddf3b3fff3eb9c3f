//! What a plan shows for the units that are removed.

use std::collections::BTreeMap;

use super::result::UnitResult;
use crate::{
    model::{
        id::UnitId,
        outcome::{Diagnostic, Outcome, Status, Stop},
        reason::Reason,
    },
    plan::review::Review,
    repo::{
        affected::{Selected, SelectedAs, Selection},
        config::template::TemplateEnv,
        fleet::{Fleet, backend, unit::Unit},
    },
};

#[derive(Default)]
pub struct RemovalPlans {
    /// The units whose destruction is to be planned.
    pub to_plan: Selection,
    /// The results of the units that would not be destroyed, or whose config is not at hand.
    pub others: Vec<UnitResult>,
}

impl RemovalPlans {
    /// `before` finds a removed unit in the fleet that last had it.
    pub fn of<'a>(
        head: &Fleet,
        selection: &Selection,
        before: impl Fn(&UnitId) -> Option<(&'a Fleet, &'a Unit)>,
        template_env: &TemplateEnv,
    ) -> Self {
        let removed = selection
            .iter()
            .filter(|(_, selected)| selected.change == SelectedAs::Removed);
        let address =
            |fleet: &Fleet, unit: &Unit| backend::address_hash(unit, &fleet.config, template_env);
        if removed.clone().next().is_none() {
            return Self::default();
        }
        let by_address: BTreeMap<_, _> = head
            .units
            .values()
            .filter_map(|unit| Some((address(head, unit)?, &unit.id)))
            .collect();
        let mut plans = Self::default();
        for (id, Selected { reasons, .. }) in removed {
            let owner = before(id).and_then(|(fleet, unit)| by_address.get(&address(fleet, unit)?));
            let cause = if let Some(new) = head.moves.to(id) {
                Reason::Moved(new.clone())
            } else if let Some(owner) = owner {
                Reason::StateAwaitsApply((*owner).clone())
            } else if head.has_removed(id) && before(id).is_some() {
                let selected = Selected {
                    change: SelectedAs::Changed,
                    reasons: reasons.clone(),
                };
                plans.to_plan.insert(id.clone(), selected);
                continue;
            } else {
                Reason::Removed
            };
            let outcome = Outcome {
                reasons: reasons.clone(),
                ..Outcome::stopped(id.clone(), Stop::Skipped(cause))
            };
            plans.others.push(outcome.into());
        }
        plans
    }
}

/// What a report gets for the plan of a destruction. A plan that fails does not fail the run, since a cluster that is
/// past saving must still be removable. Its review then covers nothing. A policy's denial does fail the run.
pub fn as_reported(mut result: UnitResult) -> UnitResult {
    let outcome = &mut result.outcome;
    if !matches!(outcome.cause, Some(Reason::Interrupted | Reason::Denied)) {
        if let Some(cause) = outcome.cause.replace(Reason::Removed) {
            outcome.errors.push(Diagnostic::new(cause.to_string(), ""));
        }
        outcome.status = Status::Skipped;
    }
    let changes = if let Some(Review::Planned(changes)) = result.review {
        changes
    } else {
        Vec::new()
    };
    UnitResult {
        review: Some(Review::RemovalPlanned(changes)),
        ..result
    }
}
