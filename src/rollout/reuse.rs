//! Which plans of a pull request's last run still stand. This is safe because the apply plans afresh.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{ledger::Ledger, reviews::Reviews};
use crate::{
    model::{
        digest::{Digest, Hasher},
        id::UnitId,
        outcome::{Outcome, Status},
        reason::Reason,
        time::Moment,
    },
    plan::review::Review,
    repo::{
        affected::Selection,
        config::FILE_NAME,
        fleet::{Fleet, unit::Unit},
    },
};

#[derive(Clone)]
pub struct KeptPlan {
    /// Of all that it was made from.
    pub inputs: Digest,
    pub made_at: Moment,
    pub outcome: Outcome,
    pub review: Option<Review>,
}

/// What one run's `select` job settles for its other jobs, and what its report leaves for the next run.
#[derive(Default)]
pub struct Reuse {
    pub at: Moment,
    /// For each unit that is selected.
    pub inputs: BTreeMap<UnitId, Digest>,
    pub plans: BTreeMap<UnitId, KeptPlan>,
}

fn used<'a>(fleet: &'a Fleet, unit: &'a Unit) -> impl Iterator<Item = &'a Unit> {
    unit.needs.iter().filter(|need| !need.used.is_nothing()).filter_map(|need| fleet.units.get(&need.unit))
}

/// `outside` stands for what the repository does not have, such as GitHub's variables.
pub fn inputs(fleet: &Fleet, selection: &Selection, ledger: &Ledger, outside: &str) -> BTreeMap<UnitId, Digest> {
    let (tree, config, mut shared) = (&fleet.tree, &fleet.config, Hasher::default());
    let policies = config.policies.iter().flat_map(|folder| tree.under(folder).chain([folder]));
    for file in policies.chain([&config.home.child(FILE_NAME)]) {
        shared.add(file.as_str()).add(tree.digest(file).unwrap_or_default());
    }
    let shared = shared.add(outside).add(&config.at.source.text).finish();
    let of_unit = |(id, change)| {
        let (unit, mut hasher): (&Unit, _) = (fleet.units.get(id)?, Hasher::default());
        hasher.add(shared).add(format!("{change:?}")).add(unit.doc().unwrap_or_default().digest());
        for own in [unit].into_iter().chain(used(fleet, unit)) {
            let record = ledger.get(&own.id).map(|own| (&own.applied, &own.unfinished, &own.state));
            hasher.add(own.fingerprint).add(format!("{:?} {record:?}", selection.get(&own.id).map(|own| own.change)));
        }
        Some((unit.id.clone(), hasher.finish()))
    };
    selection.iter().map(|(id, selected)| (id, selected.change)).filter_map(of_unit).collect()
}

impl Reuse {
    /// Keeps those of the `earlier` plans that need not be made again.
    pub fn new(fleet: &Fleet, inputs: BTreeMap<UnitId, Digest>, earlier: Self, most: Duration, now: Moment) -> Self {
        let mut plans = earlier.plans;
        plans.retain(|id, plan| inputs.get(id) == Some(&plan.inputs) && now < plan.made_at.plus(most));
        let mut open: BTreeSet<&UnitId> = inputs.keys().filter(|id| !plans.contains_key(*id)).collect();
        let dependents = fleet.dependents();
        while let Some(unit) = open.pop_first().and_then(|id| fleet.units.get(id)) {
            // Planned outputs are not kept. Those that do not change can be read from the state.
            let is_readable = |plan: &KeptPlan| {
                plan.outcome.status != Status::Deferred
                    && plan.outcome.changes().iter().all(|change| change.kind.is_some())
            };
            let above = used(fleet, unit).filter(|own| plans.get(&own.id).is_some_and(|plan| !is_readable(plan)));
            let below = dependents.get(&unit.id).into_iter().flatten().map(|(own, _)| *own);
            let next: Vec<&UnitId> = above.chain(below).map(|own| &own.id).collect();
            open.extend(next.into_iter().filter(|id| plans.remove(*id).is_some()));
        }
        Self { at: now, inputs, plans }
    }

    /// Adds the plans that this run has made. A failure is never kept.
    pub fn add(&mut self, outcomes: &[Outcome], reviews: &Reviews) {
        for outcome in outcomes {
            let is_sound = matches!(outcome.status, Status::Changes | Status::NoChanges | Status::Deferred)
                || outcome.cause == Some(Reason::InputsUnchanged);
            if let Some(inputs) = self.inputs.get(&outcome.id).copied().filter(|_| is_sound) {
                let review = reviews.get(&outcome.id).cloned();
                let plan = KeptPlan { inputs, made_at: self.at, outcome: outcome.clone(), review };
                self.plans.entry(outcome.id.clone()).or_insert(plan);
            }
        }
    }
}
