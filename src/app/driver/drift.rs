//! A search for drift.

use anyhow::Result;

use super::Driver;
use crate::{
    app::applied_configs::AppliedConfigs,
    model::{
        id::UnitId,
        outcome::{Outcome, Stop},
        reason::Reason,
    },
    repo::affected::Selection,
    rollout::{assignment::Task, ledger::due::DriftSearch, upstream::RequiredOutputs},
    worker::Results,
};

impl Driver<'_> {
    pub async fn find_drift(
        &self,
        selection: &Selection,
        wanted: RequiredOutputs,
    ) -> Result<Results> {
        let ledger = self.recorder.ledger().clone();
        let search = DriftSearch::of(self.worker.fleet, &ledger, selection);
        let unsettled =
            |id: &UnitId| Outcome::stopped(id.clone(), Stop::Skipped(Reason::Unsettled)).into();
        // Loading a config learns its secrets. Those of every applied commit must be known before the first tool prints one.
        for configs in AppliedConfigs::in_turn(self.project, &ledger, &search.behind) {
            drop(configs);
        }
        let mut results = self
            .run(Task::Drift, search.current.clone(), wanted)
            .await?;
        for configs in AppliedConfigs::in_turn(self.project, &ledger, &search.behind) {
            // Planned from another config, what is still to be applied would show as drift.
            let (exact, inexact): (Vec<_>, Vec<_>) = configs
                .units()
                .into_keys()
                .partition(|id| configs.is_exact(id));
            results
                .units
                .extend(self.run_as_applied(&configs, &exact, Task::Drift).await?);
            results.units.extend(inexact.into_iter().map(unsettled));
            results
                .units
                .extend(configs.not_found.into_iter().map(Into::into));
        }
        results.units.extend(search.unsettled.iter().map(unsettled));
        Ok(results)
    }
}
