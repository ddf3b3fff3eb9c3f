//! Makes assignments from the ledger, gives them to the worker, and records what it reports. A laptop and a job in
//! Actions both run their units through this.

mod drift;
mod exec;
mod moves;
mod past;
pub mod recorder;
mod removal;
mod removal_plans;
pub mod rollout;
mod unmarked_secrets;

use std::collections::BTreeMap;

use anyhow::Result;

use self::{
    past::LookedUp,
    recorder::Recorder,
    rollout::{Applying, Occasion},
};
use super::{applied_configs::AppliedConfigs, project::Project};
use crate::{
    model::{
        hash_key::HashKey,
        id::UnitId,
        outcome::{Diagnostic, Stop},
        plan::Plan,
    },
    repo::{
        affected::Selection,
        fleet::{Fleet, unit::Unit},
    },
    rollout::{
        assignment::{Assignment, Task},
        inputs::resources::Resources,
        ledger::{Ending, UnitEvent},
        result::UnitResult,
        run,
        upstream::{RequiredOutputs, Upstreams},
    },
    system::clock,
    worker::{Listener, Results, Worker},
};

/// The upstreams that other jobs ran or read, for these units of this fleet.
type FindUpstreams<'a> = dyn Fn(&Fleet, &Selection) -> Upstreams + 'a;

pub struct Driver<'a> {
    pub project: &'a Project,
    pub worker: &'a Worker<'a>,
    pub recorder: Recorder<'a>,
    pub key: HashKey,
    pub from_other_jobs: Box<FindUpstreams<'a>>,
    /// With `--base`, the fleet there. Its units are not new, even if the ledger lacks them.
    pub base: Option<&'a Fleet>,
    pub resources: Resources,
    /// Why this process may change nothing, if its set-up lacks something.
    pub refusal: Option<Diagnostic>,
    /// Set while units are applied.
    applying: Option<&'a Applying<'a>>,
    looked_up: LookedUp,
}

impl<'a> Driver<'a> {
    pub fn new(
        project: &'a Project,
        worker: &'a Worker<'a>,
        recorder: Recorder<'a>,
        key: HashKey,
    ) -> Self {
        Self {
            project,
            worker,
            recorder,
            key,
            from_other_jobs: Box::new(|_, _| Upstreams::new()),
            base: None,
            resources: Resources::default(),
            refusal: None,
            applying: None,
            looked_up: LookedUp::default(),
        }
    }

    pub fn applying(self, applying: &'a Applying<'a>) -> Self {
        Self {
            applying: Some(applying),
            ..self
        }
    }

    /// Runs units of the worker's own fleet.
    pub async fn run(
        &self,
        task: Task,
        units: Selection,
        wanted: RequiredOutputs,
    ) -> Result<Results> {
        self.run_on(self.worker, task, units, wanted, Upstreams::new())
            .await
    }

    /// Runs each of `ids` from the commit that it was applied at. They do not wait for each other.
    async fn run_as_applied(
        &self,
        configs: &AppliedConfigs,
        ids: &[&UnitId],
        task: Task,
    ) -> Result<Vec<UnitResult>> {
        let mut results = Vec::new();
        for (fleet, units) in configs.by_commit(ids.iter().copied()) {
            let worker = self.worker.at(fleet)?;
            let at_commit = self
                .run_on(
                    &worker,
                    task.clone(),
                    units,
                    RequiredOutputs::new(),
                    Upstreams::new(),
                )
                .await?;
            results.extend(at_commit.units);
        }
        Ok(results)
    }

    async fn run_on(
        &self,
        worker: &Worker<'_>,
        task: Task,
        units: Selection,
        wanted: RequiredOutputs,
        applied_earlier: Upstreams,
    ) -> Result<Results> {
        let mut assignment = self.assignment(worker, task, units, wanted);
        if !assignment.task.is_of_the_past() {
            assignment.moves = self.read_moved_states(worker, &assignment).await?;
            assignment.resources = self.resources_by_unit(&assignment.units);
        }
        self.add_unmarked_secrets(worker.fleet, &mut assignment)?;
        assignment.from_other_jobs = (self.from_other_jobs)(worker.fleet, &assignment.units);
        assignment.applied_earlier = applied_earlier;
        for upstreams in [
            &mut assignment.from_other_jobs,
            &mut assignment.applied_earlier,
        ] {
            upstreams.retain(|id, _| !assignment.units.contains_key(id));
        }
        let may_start = |id: &UnitId| {
            if assignment.task.changes_anything() {
                self.may_start(id)
            } else {
                Ok(())
            }
        };
        let tell = |id: &UnitId, event: &UnitEvent| self.recorder.record(id, event);
        let tell_end = |result: &UnitResult| {
            if let Some(applying) = self.applying {
                applying
                    .applier
                    .borrow_mut()
                    .note_end(worker.head, &result.outcome, clock::now());
            }
            self.recorder.record_end(result)
        };
        let doubts =
            |unit: &Unit, plan: &Plan| self.doubts(&assignment.task, worker.fleet, unit, plan);
        let listener = Listener {
            tell: &tell,
            tell_end: &tell_end,
            may_start: &may_start,
            doubts: &doubts,
        };
        let mut results = worker.run(&assignment, listener).await?;
        // The results are scrubbed of secrets that were not yet known when their units were recorded.
        for result in &mut results.units {
            if let Some(applied) = &result.applied
                && let Err(error) = self
                    .recorder
                    .record(&result.outcome.id, &UnitEvent::OutputsRead(applied.clone()))
            {
                result.outcome.errors.push(error);
            }
        }
        Ok(results)
    }

    fn assignment(
        &self,
        worker: &Worker<'_>,
        task: Task,
        units: Selection,
        wanted: RequiredOutputs,
    ) -> Assignment {
        let fleets = [worker.fleet, worker.head];
        let mut assignment = Assignment::new(
            task,
            units,
            wanted,
            fleets,
            &self.recorder.ledger(),
            self.key.clone(),
        );
        assignment.states.at_base = self
            .base
            .iter()
            .flat_map(|base| base.units.keys().cloned())
            .collect();
        assignment
    }

    /// A unit that gets two commits in one run has its resources replaced only once.
    fn resources_by_unit(&self, units: &Selection) -> BTreeMap<UnitId, Resources> {
        if self.resources.is_empty() {
            return BTreeMap::new();
        }
        let first_number = self
            .applying
            .map(|applying| applying.applier.borrow().first_number);
        let of_unit = |id: &UnitId| {
            let last_end = self
                .recorder
                .ledger()
                .get(id)
                .and_then(|record| record.last_end);
            let is_done = last_end.is_some_and(|end| {
                first_number.is_some_and(|first| end.attempt.reservation >= first)
                    && matches!(end.ending, Ending::Done | Ending::Targeted)
            });
            let replacements = if is_done {
                Vec::new()
            } else {
                self.resources.replacements.clone()
            };
            (
                id.clone(),
                Resources {
                    replacements,
                    targets: self.resources.targets.clone(),
                },
            )
        };
        units.keys().map(of_unit).collect()
    }

    fn may_start(&self, id: &UnitId) -> Result<(), Stop> {
        if let Some(error) = &self.refusal {
            return Err(error.clone().into());
        }
        let Some(applying) = self.applying else {
            return Ok(());
        };
        applying
            .look(self, Occasion::BeforeAUnit)
            .map_err(Diagnostic::of_error)?;
        let mut applier = applying.applier.borrow_mut();
        let commit = self.recorder.attempt().commit;
        run::may_start(
            self.worker.head,
            &self.recorder.ledger(),
            &applier,
            id,
            commit,
            clock::now(),
        )
        .map_err(Stop::of_wait)?;
        applier.note_start(id, clock::now());
        Ok(())
    }
}
