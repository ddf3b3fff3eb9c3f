//! The job that runs one wave. It reads the ledger, and never writes it.

use anyhow::Result;

use super::Rollout;
use crate::{
    app::{
        applied_configs::AppliedConfigs,
        driver::{Driver, recorder::Recorder},
    },
    formats::v1::artifacts::{ProgressFile, ResultFile},
    plan::approval::{Approval, Consent},
    repo::affected::Selection,
    rollout::{
        assignment::{OtherUnits, Task},
        due::DriftSearch,
        inputs::identity::Phase,
        removal, wave,
        wave::{RequestKind, WaveJob},
    },
    system::secrets,
};

impl Rollout<'_> {
    pub(super) async fn wave(&self, file: &ProgressFile, job: &WaveJob) -> Result<ResultFile> {
        let mut result = self.run_wave(file, job).await;
        // Whatever else went wrong, as the runner's disk is about to go.
        self.send_unsaved_states(job, result.as_mut().ok().map(|result| &mut result.results)).await;
        result
    }

    async fn run_wave(&self, ProgressFile { progress, outputs }: &ProgressFile, job: &WaveJob) -> Result<ResultFile> {
        let (step, fleet, is_drift) = (self.step, &self.fleet, progress.request.kind == RequestKind::Drift);
        let mut ledger = self.branch.read()?;
        // This job holds the wave's lock by now, so no other apply can come between this look and its own.
        let Ok(units) = job.units_at_start(&mut ledger, step.runner.run_id().attempt) else {
            return Ok(ResultFile::of(wave::superseded(&job.units)));
        };
        let search = if is_drift { DriftSearch::of(fleet, &ledger, &units) } else { DriftSearch::default() };
        let (units, removed): (Selection, Selection) =
            units.into_iter().partition(|(id, _)| fleet.units.contains_key(id));
        let configs = AppliedConfigs::load(&step.project, &ledger, removed.keys().chain(&search.behind));

        let (handoff, phase) = (step.handoff()?, if progress.is_applying() { Phase::Apply } else { Phase::Plan });
        let consumers = units.keys().map(|id| (fleet, &fleet.units[id])).chain(configs.units().into_values());
        let worker = step.project.worker(fleet, &step.options)?;
        let mut driver = Driver::new(&worker, Recorder::in_memory(ledger.clone()), handoff.hash_key());
        driver.from_other_jobs =
            wave::upstreams_in_other_waves(consumers, progress, &ledger, |id| handoff.unpack(outputs, id, phase));
        let mut results = match job.assignment {
            Some(_) => {
                let consent = Consent::of_flag(progress.request.allow_destroy);
                driver
                    .run(Task::Apply(Approval::Reviews(progress.reviewed.clone()), consent), units, job.wanted.clone())
                    .await?
            }
            None if is_drift => driver.find_drift(&search, &configs, job.wanted.clone()).await?,
            None => driver.run(Task::Plan(OtherUnits::Unknown), units, job.wanted.clone()).await?,
        };
        if removed.is_empty()
            || job.assignment.is_none()
            || results.units.iter().any(|unit| unit.outcome.fails_the_run(true))
        {
            results.units.extend(removal::listed(&removed).map(Into::into));
        } else {
            // The job that assigned these found consent for each. Only this one can read their states.
            results
                .units
                .extend(driver.remove(&configs, &removed.keys().collect(), Approval::InAdvance, Consent::Given).await?);
        }

        let outputs = secrets::with(|scrubber| handoff.pack(&results.upstreams, &job.wanted, scrubber))?;
        let results = secrets::scrubbed(wave::results(&ledger, &driver.recorder.ledger(), results.units));
        Ok(ResultFile { results, outputs })
    }
}
