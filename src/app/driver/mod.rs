//! Makes assignments from the ledger, gives them to the worker, and records what it reports. A laptop and a job in
//! Actions both run their units through this.

mod drift;
pub mod recorder;
mod removal;

use std::collections::BTreeSet;

use anyhow::Result;

use self::recorder::Recorder;
use super::applied_configs::AppliedConfigs;
use crate::{
    model::{hash_key::HashKey, id::UnitId},
    repo::affected::Selection,
    rollout::{
        assignment::{Assignment, Task},
        result::{Event, UnitResult},
        upstream::{Upstreams, Wanted},
    },
    worker::{Results, Worker},
};

pub struct Driver<'a> {
    pub worker: &'a Worker<'a>,
    pub recorder: Recorder<'a>,
    key: HashKey,
    /// The upstreams that other jobs ran or read.
    pub from_other_jobs: Upstreams,
    /// With `--base`, the units there. They are not new, even if the ledger lacks them.
    pub at_base: BTreeSet<UnitId>,
}

impl<'a> Driver<'a> {
    pub fn new(worker: &'a Worker<'a>, recorder: Recorder<'a>, key: HashKey) -> Self {
        Self { worker, recorder, key, from_other_jobs: Upstreams::new(), at_base: BTreeSet::new() }
    }

    /// Runs units of the worker's own fleet.
    pub async fn run(&self, task: Task, units: Selection, wanted: Wanted) -> Result<Results> {
        self.run_on(self.worker, task, units, wanted).await
    }

    /// Runs each of `ids` from the commit that it was applied at. They do not wait for each other.
    async fn run_as_applied(&self, configs: &AppliedConfigs, ids: &[&UnitId], task: Task) -> Result<Vec<UnitResult>> {
        let mut results = Vec::new();
        for (fleet, units) in configs.by_commit(ids.iter().copied()) {
            results.extend(self.run_on(&self.worker.at(fleet)?, task.clone(), units, Wanted::new()).await?.units);
        }
        Ok(results)
    }

    async fn run_on(&self, worker: &Worker<'_>, task: Task, units: Selection, wanted: Wanted) -> Result<Results> {
        let mut assignment = Assignment::new(
            task,
            units,
            wanted,
            [worker.fleet, worker.head],
            &self.recorder.ledger(),
            self.key.clone(),
        );
        assignment.states.at_base.clone_from(&self.at_base);
        assignment.from_other_jobs.clone_from(&self.from_other_jobs);
        assignment.from_other_jobs.retain(|id, _| !assignment.units.contains_key(id));
        let mut results = worker.run(&assignment, &|id, event| self.recorder.record(id, event)).await?;
        // The results are scrubbed of secrets that were not yet known when their units were recorded.
        for result in &mut results.units {
            if let Some(applied) = &result.applied {
                result
                    .outcome
                    .errors
                    .extend(self.recorder.record(&result.outcome.id, Event::OutputsRead(applied)).err());
            }
        }
        Ok(results)
    }
}
