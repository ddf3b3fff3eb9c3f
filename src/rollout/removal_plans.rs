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
    /// Those that would not be destroyed, or whose config is not at hand.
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
        let removed = selection.iter().filter(|(_, selected)| selected.change == SelectedAs::Removed);
        let address = |fleet: &Fleet, unit: &Unit| backend::address_hash(unit, &fleet.config, template_env);
        let staying = removed.clone().take(1).flat_map(|_| head.units.values());
        let by_address: BTreeMap<_, _> = staying.filter_map(|unit| Some((address(head, unit)?, &unit.id))).collect();
        let mut plans = Self::default();
        for (id, Selected { reasons, .. }) in removed {
            let owner = before(id).and_then(|(fleet, unit)| by_address.get(&address(fleet, unit)?));
            let cause = match (head.moves.to(id), owner) {
                (Some(new), _) => Reason::Moved(new.clone()),
                (_, Some(owner)) => Reason::StateAwaitsApply((*owner).clone()),
                _ if head.has_removed(id) && before(id).is_some() => {
                    plans
                        .to_plan
                        .insert(id.clone(), Selected { change: SelectedAs::Changed, reasons: reasons.clone() });
                    continue;
                }
                _ => Reason::Removed,
            };
            let outcome = Outcome { reasons: reasons.clone(), ..Outcome::stopped(id.clone(), Stop::Skipped(cause)) };
            plans.others.push(outcome.into());
        }
        plans
    }
}

/// What a report gets for the plan of a destruction. One that fails does not fail the run, since a cluster that is
/// past saving must still be removable. Its review then covers nothing. A policy's denial does fail the run.
pub fn as_reported(mut result: UnitResult) -> UnitResult {
    let outcome = &mut result.outcome;
    if !matches!(outcome.cause, Some(Reason::Interrupted | Reason::Denied)) {
        let stopped = outcome.cause.replace(Reason::Removed).map(|cause| Diagnostic::new(cause.to_string(), ""));
        outcome.errors.extend(stopped);
        outcome.status = Status::Skipped;
    }
    let changes = if let Some(Review::Planned(changes)) = result.review { changes } else { Vec::new() };
    UnitResult { review: Some(Review::RemovalPlanned(changes)), ..result }
}
