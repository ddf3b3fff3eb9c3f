//! Plans the destruction of the units that are removed.

use anyhow::Result;
use itertools::Itertools;

use super::Driver;
use crate::{
    app::applied_configs::AppliedConfigs,
    model::id::UnitId,
    repo::{
        affected::{SelectedAs, Selection},
        fleet::Fleet,
    },
    rollout::{
        assignment::Task,
        removal_plans::{self, RemovalPlans},
        result::UnitResult,
        upstream::{RequiredOutputs, Upstreams},
    },
    worker::Results,
};

impl Driver<'_> {
    /// A result for each removed unit of `selection`. A unit is planned as the base has it, or else as it was applied.
    pub async fn plan_removals(&self, selection: &Selection) -> Result<Vec<UnitResult>> {
        let at_base = |id: &UnitId| self.base.and_then(|base| Some((base, base.units.get(id)?)));
        let removed = selection.iter().filter(|(id, selected)| {
            selected.change == SelectedAs::Removed && at_base(id).is_none()
        });
        let configs = AppliedConfigs::load(
            self.project,
            &self.recorder.ledger(),
            removed.map(|(id, _)| id),
        );
        let before = |id: &UnitId| at_base(id).or_else(|| configs.unit(id));
        let RemovalPlans {
            to_plan,
            others: mut results,
        } = RemovalPlans::of(
            self.worker.head,
            selection,
            before,
            self.worker.template_env,
        );
        let with_fleets = to_plan
            .into_iter()
            .filter_map(|(id, selected)| Some((before(&id)?.0, (id, selected))));
        for group in with_fleets
            .into_group_map_by(|(fleet, _)| &fleet.tree.commit)
            .into_values()
        {
            let (fleet, _) = group[0];
            let units = group.into_iter().map(|(_, unit)| unit).collect();
            results.extend(
                self.plan_removal_of(fleet, units, RequiredOutputs::new())
                    .await?
                    .units,
            );
        }
        Ok(results)
    }

    /// `units` are of `fleet`.
    pub async fn plan_removal_of(
        &self,
        fleet: &Fleet,
        units: Selection,
        wanted: RequiredOutputs,
    ) -> Result<Results> {
        let worker = self.worker.at(fleet)?;
        let Results {
            units: results,
            upstreams,
        } = self
            .run_on(
                &worker,
                Task::PlanRemoval,
                units.clone(),
                wanted,
                Upstreams::new(),
            )
            .await?;
        // An upstream that could not be read shows in the units that need it.
        let of_removed = results
            .into_iter()
            .filter(|result| units.contains_key(&result.outcome.id));
        Ok(Results {
            units: of_removed.map(removal_plans::as_reported).collect(),
            upstreams,
        })
    }
}
