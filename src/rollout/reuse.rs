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
    /// The digest of all that the plan was made from.
    pub inputs: Digest,
    pub made_at: Moment,
    pub outcome: Outcome,
    pub review: Option<Review>,
}

/// What one run's `select` job settles for its other jobs, and what its report leaves for the next run.
#[derive(Default)]
pub struct Reuse {
    pub at: Moment,
    /// The digest of each selected unit's inputs.
    pub inputs: BTreeMap<UnitId, Digest>,
    pub plans: BTreeMap<UnitId, KeptPlan>,
}

/// The units whose outputs `unit` uses.
fn used_upstreams<'a>(fleet: &'a Fleet, unit: &'a Unit) -> impl Iterator<Item = &'a Unit> {
    unit.needs
        .iter()
        .filter(|need| !need.used.is_nothing())
        .filter_map(|need| fleet.units.get(&need.unit))
}

/// The job that keeps plans downloads no module, and does not see the variables of a wave's environment.
fn has_unseen_inputs(fleet: &Fleet, unit: &Unit) -> bool {
    let in_an_environment = fleet
        .config
        .wave(unit.wave)
        .filter(|wave| wave.plan_environment.is_some());
    let reads_its_variables = in_an_environment.is_some_and(|wave| {
        let settings = [&unit.config.vars, &unit.config.backend, &wave.env]
            .into_iter()
            .chain(&unit.workspace);
        settings
            .flat_map(|setting| setting.templates())
            .any(|written| written.template.reads_name("vars"))
    });
    unit.code.has_unpinned_modules || reads_its_variables
}

/// `outside` stands for what the repository does not have, such as GitHub's variables.
pub fn inputs(
    fleet: &Fleet,
    selection: &Selection,
    ledger: &Ledger,
    outside: &str,
) -> BTreeMap<UnitId, Digest> {
    let tree = &fleet.tree;
    let config = &fleet.config;
    let mut shared = Hasher::default();
    let policies = config
        .policies
        .iter()
        .flat_map(|folder| tree.under(folder).chain([folder]));
    for file in policies.chain([&config.home.child(FILE_NAME)]) {
        shared
            .add(file.as_str())
            .add(tree.digest(file).unwrap_or_default());
    }
    let shared = shared.add(outside).add(&config.at.source.text).finish();
    let mut digests = BTreeMap::new();
    for (id, selected) in selection.iter() {
        let Some(unit) = fleet.units.get(id) else {
            continue;
        };
        let mut hasher = Hasher::default();
        hasher
            .add(shared)
            .add(format!("{:?}", selected.change))
            .add(unit.doc().unwrap_or_default().digest());
        for source in [unit].into_iter().chain(used_upstreams(fleet, unit)) {
            let record = ledger
                .get(&source.id)
                .map(|record| (&record.applied, &record.unfinished, &record.state));
            let change = selection.get(&source.id).map(|selected| selected.change);
            hasher
                .add(source.fingerprint)
                .add(format!("{change:?} {record:?}"));
        }
        digests.insert(unit.id.clone(), hasher.finish());
    }
    digests
}

impl Reuse {
    /// Keeps those of the `earlier` plans that need not be made again.
    pub fn new(
        fleet: &Fleet,
        inputs: BTreeMap<UnitId, Digest>,
        earlier: Self,
        max_age: Duration,
        now: Moment,
    ) -> Self {
        let mut plans = earlier.plans;
        plans.retain(|id, plan| {
            let may_differ = fleet
                .units
                .get(id)
                .is_some_and(|unit| has_unseen_inputs(fleet, unit));
            !may_differ && inputs.get(id) == Some(&plan.inputs) && now < plan.made_at.plus(max_age)
        });
        let mut open: BTreeSet<&UnitId> = inputs
            .keys()
            .filter(|id| !plans.contains_key(*id))
            .collect();
        let graph = fleet.graph();
        while let Some(id) = open.pop_first()
            && let Some(unit) = fleet.units.get(id)
        {
            // Planned outputs are not kept. Outputs that do not change can be read from the state.
            let is_readable = |plan: &KeptPlan| {
                plan.outcome.status != Status::Deferred
                    && plan
                        .outcome
                        .changes()
                        .iter()
                        .all(|change| change.kind.is_some())
            };
            let above = used_upstreams(fleet, unit).filter(|upstream| {
                plans
                    .get(&upstream.id)
                    .is_some_and(|plan| !is_readable(plan))
            });
            let below = graph.dependents(&unit.id).map(|(dependent, _)| dependent);
            let next: Vec<&UnitId> = above.chain(below).map(|neighbour| &neighbour.id).collect();
            for id in next {
                if plans.remove(id).is_some() {
                    open.insert(id);
                }
            }
        }
        Self {
            at: now,
            inputs,
            plans,
        }
    }

    /// Adds the plans that this run has made. A failure is never kept.
    pub fn add(&mut self, outcomes: &[Outcome], reviews: &Reviews) {
        for outcome in outcomes {
            let is_sound = matches!(
                outcome.status,
                Status::Changes | Status::NoChanges | Status::Deferred
            ) || outcome.cause == Some(Reason::InputsUnchanged);
            if is_sound && let Some(&inputs) = self.inputs.get(&outcome.id) {
                let review = reviews.get(&outcome.id).cloned();
                let plan = KeptPlan {
                    inputs,
                    made_at: self.at,
                    outcome: outcome.clone(),
                    review,
                };
                self.plans.entry(outcome.id.clone()).or_insert(plan);
            }
        }
    }
}
