//! A job that runs one wave, or its part of one. It reads the ledger, and never writes it.

use std::time::Instant;

use anyhow::Result;
use backon::BlockingRetryable;

use super::{Rollout, surroundings::JobSurroundings};
use crate::{
    app::driver::{Driver, recorder::Recorder, rollout::Applying},
    formats::artifacts::{ResultFile, RunStateFile},
    model::{id::UnitId, outcome::Diagnostic},
    plan::approval::{Approval, Consent},
    repo::affected::Selection,
    rollout::{
        assignment::{OtherUnits, Task},
        gate,
        history::Actor,
        inputs::identity::Phase,
        job::JobResults,
        reconcile::BatchLimits,
        request::RequestKind,
        run::Applier,
        wave::{self, RunState, WaveJob},
    },
    system::{clock, http::Tries, secrets, store::journal::Journal},
    worker::Results,
};

impl Rollout<'_> {
    /// `index` is the job's place in the matrix.
    pub(super) async fn wave(
        &self,
        file: &RunStateFile,
        job: &WaveJob,
        index: usize,
    ) -> Result<ResultFile> {
        let mut result = self.run_wave(file, job, index).await;
        // The states are sent whatever else went wrong, as the runner's disk is about to go.
        self.send_unsaved_states(
            job,
            index,
            result.as_mut().ok().map(|result| &mut result.results),
        )
        .await;
        result
    }

    async fn run_wave(
        &self,
        RunStateFile { state, outputs }: &RunStateFile,
        job: &WaveJob,
        index: usize,
    ) -> Result<ResultFile> {
        let step = self.step;
        let read = || self.branch.read();
        let ledger = read.retry(Tries::default().back_off()).call()?;
        if let Some(reason) = gate::refusal(
            job,
            self.wave_of(job)?,
            &ledger,
            &self.approvers_to_check(job, index).await?,
        ) {
            return Ok(ResultFile {
                results: JobResults::of_a_refusal(job, &reason),
                ..ResultFile::default()
            });
        }
        let needs_the_head = job.reservation.is_some() || job.checks_health;
        let head = if needs_the_head {
            self.fleets.head_of(&ledger)?
        } else {
            self.fleet.clone()
        };
        let handoff = step.handoff()?;
        let phase = if state.is_applying() {
            Phase::Apply
        } else {
            Phase::Plan
        };
        let mut worker = step.project.worker(&self.fleet, &step.options)?;
        worker.head = &head;
        if let Some(parallel) = job.parts.get(index).and_then(|part| part.parallel) {
            worker.run_at_most(parallel);
        }

        let journal = Journal::default();
        let surroundings = JobSurroundings::new(self, state, job, index, &head);
        let deadline = step
            .options
            .deadline
            .map(|deadline| clock::now().plus(deadline.saturating_duration_since(Instant::now())));
        let applying = Applying::new(
            Applier::in_a_job(&head, &ledger, state, job, self.layout, deadline),
            &surroundings,
        );
        let recorder = Recorder::new(&journal, ledger.clone(), Actor::default());
        let mut driver =
            Driver::new(&step.project, &worker, recorder, handoff.hash_key()).applying(&applying);
        driver.from_other_jobs = Box::new(|fleet, units| {
            wave::upstreams_in_other_waves(fleet, units, state, &ledger, |id| {
                handoff.unpack(outputs, id, phase)
            })
        });
        driver.resources = state.request.resources.clone();
        if step.handoff_key.is_none() {
            driver.refusal = Some(no_handoff_key());
        }

        let mut health = None;
        if job.checks_health
            && let Some(position) = head.config.position_of(&job.wave)
        {
            health = driver.check_health(position).await;
        }
        let results = if job.reservation.is_some() {
            surroundings
                .watching(&applying, apply(&driver, &applying, job))
                .await?
        } else {
            plan(&driver, state, job).await?
        };
        let outputs =
            secrets::with(|scrubber| handoff.pack(&results.upstreams, &job.wanted, scrubber))?;
        let results = JobResults {
            units: results.units,
            events: journal.take(),
            health,
            is_declined: false,
        };
        Ok(ResultFile {
            results: secrets::scrubbed(results),
            outputs,
        })
    }
}

async fn plan(driver: &Driver<'_>, state: &RunState, job: &WaveJob) -> Result<Results> {
    let is_there = |(id, _): &(UnitId, _)| driver.worker.fleet.units.contains_key(id);
    let (units, removed): (Selection, Selection) =
        job.units.clone().into_iter().partition(is_there);
    let mut results = if state.request.kind == RequestKind::Drift {
        driver.find_drift(&units, job.wanted.clone()).await?
    } else {
        driver
            .run(Task::Plan(OtherUnits::Unknown), units, job.wanted.clone())
            .await?
    };
    results.units.extend(driver.plan_removals(&removed).await?);
    Ok(results)
}

/// Applies the job's units, and then reads the outputs that later waves need, and that no apply has given.
async fn apply(driver: &Driver<'_>, applying: &Applying<'_>, job: &WaveJob) -> Result<Results> {
    let mut results = driver.roll_out(applying, &job.units).await?;
    let has_stopped = |id: &UnitId| {
        results
            .units
            .iter()
            .any(|unit| unit.outcome.id == *id && unit.outcome.fails_the_run(true))
    };
    let mut to_read = job.wanted.clone();
    to_read.retain(|id, _| !results.upstreams.contains_key(id) && !has_stopped(id));
    if !to_read.is_empty() && !driver.worker.interrupt().is_raised() {
        let task = Task::Apply(
            Approval::Reviews(Default::default()),
            Consent::of_flag(false),
            BatchLimits::default(),
        );
        let read = driver.run(task, Selection::new(), to_read).await?;
        results.units.retain(|unit| {
            read.units
                .iter()
                .all(|failed| failed.outcome.id != unit.outcome.id)
        });
        results.units.extend(read.units);
        results.upstreams.extend(read.upstreams);
    }
    Ok(results)
}

fn no_handoff_key() -> Diagnostic {
    Diagnostic::new(
        "there is no FLEETRUN_HANDOFF_KEY, so a state that the backend refuses would be lost with the runner",
        "fix: set that repository secret to the output of `openssl rand -base64 32`, keep a copy, and apply again",
    )
}
