//! A search for drift.

use anyhow::Result;

use super::Driver;
use crate::{
    app::applied_configs::AppliedConfigs,
    model::{
        cause::Cause,
        outcome::{Outcome, Stop},
    },
    rollout::{assignment::Task, ledger::due::DriftSearch, upstream::Wanted},
    worker::Results,
};

impl Driver<'_> {
    /// `configs` has the units that are `behind`.
    pub async fn find_drift(&self, search: &DriftSearch, configs: &AppliedConfigs, wanted: Wanted) -> Result<Results> {
        let mut results = self.run(Task::Drift, search.current.clone(), wanted).await?;
        // Planned from another config, what is still to be applied would show as drift.
        let found = search.behind.iter().filter(|id| configs.unit(id).is_some());
        let (exact, inexact): (Vec<_>, Vec<_>) = found.partition(|id| configs.is_exact(id));
        results.units.extend(self.run_as_applied(configs, &exact, Task::Drift).await?);
        let unsettled = inexact.into_iter().chain(&search.unsettled);
        let unsettled = unsettled.map(|id| Outcome::stopped(id.clone(), Stop::Skipped(Cause::Unsettled)));
        results.units.extend(unsettled.chain(configs.not_found.clone()).map(Into::into));
        Ok(results)
    }
}
