//! Destroys the removed units whose states are still their own.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use itertools::Itertools;

use super::Driver;
use crate::{
    app::applied_configs::AppliedConfigs,
    model::{id::UnitId, outcome::Outcome, state::StateSummary},
    plan::approval::{Approval, Consent},
    rollout::{
        assignment::Task,
        ledger::UnitEvent,
        ownership::{KnownStates, StatesRead},
        reconcile::ReadyUnits,
        removal::{self, RemovalFacts},
        result::UnitResult,
    },
    worker::Worker,
};

impl Driver<'_> {
    /// Decides on the `ready` units, which `configs` has, and destroys those that may go.
    pub async fn remove(
        &self,
        configs: &AppliedConfigs,
        ready: &ReadyUnits,
        approval: Approval,
        consent: Consent,
    ) -> Result<Vec<UnitResult>> {
        let units = &ready.units.keys().collect::<BTreeSet<_>>();
        let names_units = self
            .applying
            .is_some_and(|applying| applying.applier.borrow().names_units);
        let not_found = configs
            .not_found
            .iter()
            .filter(|outcome| units.contains(&outcome.id))
            .cloned();
        let mut outcomes = not_found.collect_vec();
        let unreadable = self.learn_lineages(configs, units).await?;
        if consent == Consent::Given {
            outcomes.extend(unreadable);
        }
        let is_open =
            |id: &UnitId| units.contains(id) && outcomes.iter().all(|outcome| outcome.id != *id);

        let Worker {
            head, template_env, ..
        } = self.worker;
        let removed = &configs.units();
        let ledger = &self.recorder.ledger().clone();
        let states_read = &StatesRead::new();
        let facts = RemovalFacts {
            head,
            removed,
            ledger,
            template_env,
            states_read,
            names_units,
        };
        // A job signs in as the units that it is to destroy.
        let reader = removed
            .iter()
            .find(|(id, _)| is_open(id))
            .and_then(|(_, (fleet, unit))| {
                head.units
                    .values()
                    .find(|other| head.wave_name(other) == fleet.wave_name(unit))
            });
        let states_read = &self
            .worker
            .read_states(&facts.units_to_read(is_open), reader)
            .await;
        for (id, record) in KnownStates::of(head, ledger).learned_from(states_read) {
            self.recorder
                .record(id, &UnitEvent::StateSeen(record))
                .map_err(|error| anyhow!("{error}"))?;
        }
        let decided = RemovalFacts {
            states_read,
            ..facts
        }
        .decide(is_open, |_| consent == Consent::Given);
        outcomes.extend(decided.not_destroyed);
        let destroyed = self
            .destroy(
                configs,
                &decided.to_destroy,
                Task::Destroy(approval, ready.limits.clone()),
            )
            .await?;
        Ok(outcomes
            .into_iter()
            .map(Into::into)
            .chain(destroyed)
            .collect())
    }

    /// Reads the states of the units that were applied by an older release, which kept less, or from another checkout.
    /// Returns a failed outcome for each unit whose state cannot be read.
    async fn learn_lineages(
        &self,
        configs: &AppliedConfigs,
        units: &BTreeSet<&UnitId>,
    ) -> Result<Vec<Outcome>> {
        let lacks_one = |id: &&UnitId| {
            let is_incomplete = |state: &StateSummary| state.unique_sample.is_none();
            self.recorder
                .ledger()
                .get(id)
                .is_some_and(|record| record.state.last_seen.as_ref().is_none_or(is_incomplete))
        };
        let mut unreadable = Vec::new();
        for (fleet, group) in configs.by_commit(units.iter().copied().filter(lacks_one)) {
            let group = group.keys().map(|id| &fleet.units[id]).collect_vec();
            for (id, state) in self.worker.at(fleet)?.read_states(&group, None).await {
                let state = match state {
                    Ok(state) => state,
                    Err(error) => {
                        unreadable.push(Outcome::failed(id, error));
                        continue;
                    }
                };
                let mut record = self
                    .recorder
                    .ledger()
                    .get(&id)
                    .map(|record| record.state.clone())
                    .unwrap_or_default();
                // A state that is not the recorded state must still be noticed as another state.
                let is_the_known_one = record
                    .last_seen
                    .as_ref()
                    .is_none_or(|was| was.fault_in(state.as_ref()).is_none());
                if is_the_known_one
                    && let Some(state) = state
                    && !state.is_blank()
                {
                    record.last_seen = Some(state);
                    self.recorder.record(&id, &UnitEvent::StateSeen(record))?;
                }
            }
        }
        Ok(unreadable)
    }

    /// Destroys each unit once its dependents are gone.
    async fn destroy(
        &self,
        configs: &AppliedConfigs,
        units: &[UnitId],
        task: Task,
    ) -> Result<Vec<UnitResult>> {
        let removed = configs.units();
        let mut remaining: BTreeSet<_> = units.iter().collect();
        let mut waiting = units.iter().collect_vec();
        let mut results = Vec::new();
        loop {
            let free = waiting
                .extract_if(.., |id| {
                    removal::still_needed(&removed, &remaining, id).is_none()
                })
                .collect_vec();
            if free.is_empty() {
                results.extend(
                    waiting
                        .iter()
                        .filter_map(|id| removal::still_needed(&removed, &remaining, id))
                        .map(Into::into),
                );
                return Ok(results);
            }
            for result in self.run_as_applied(configs, &free, task.clone()).await? {
                if result.is_done() {
                    remaining.remove(&result.outcome.id);
                }
                results.push(result);
            }
        }
    }
}
