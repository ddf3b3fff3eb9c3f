//! A job that runs one wave, or its part of one. It reads the ledger, and never writes it.

use std::time::Duration;

use anyhow::Result;

use super::{Layout, Rollout, guard::Guard};
use crate::{
    app::driver::{self, Driver, recorder::Recorder},
    formats::v1::artifacts::{ProgressFile, ResultFile},
    model::{id::UnitId, reason::Reason, time::Moment},
    plan::approval::{Approval, Consent},
    repo::affected::Selection,
    rollout::{
        assignment::{OtherUnits, Task},
        inputs::identity::Phase,
        job::Start,
        reconcile::{BatchLimits, Request, Scope},
        request::RequestKind,
        result::WaveResults,
        wave::{self, RunState, WaveJob},
    },
    system::{clock, secrets},
    worker::Results,
};

impl Rollout<'_> {
    /// `index` is the job's place in the matrix.
    pub(super) async fn wave(&self, file: &ProgressFile, job: &WaveJob, index: usize) -> Result<ResultFile> {
        let mut result = self.run_wave(file, job, index).await;
        // Whatever else went wrong, as the runner's disk is about to go.
        self.send_unsaved_states(job, index, result.as_mut().ok().map(|result| &mut result.results)).await;
        result
    }

    async fn run_wave(
        &self,
        ProgressFile { progress, outputs }: &ProgressFile,
        job: &WaveJob,
        index: usize,
    ) -> Result<ResultFile> {
        let step = self.step;
        let mut ledger = self.branch.read()?;
        let has_lapsed = self.layout == Layout::Matrix && job.assignment.is_some() && !job.is_standing(&ledger);
        if has_lapsed || job.is_superseded(&ledger) {
            return Ok(ResultFile { results: job.left(&ledger, &Reason::Superseded), ..ResultFile::default() });
        }
        if let Some(cause) = self.lack_of_approval(progress, job, &ledger).await? {
            let results = WaveResults { is_declined: true, ..job.left(&ledger, &Reason::Waiting(cause)) };
            return Ok(ResultFile { results, ..ResultFile::default() });
        }
        let start = job.assignment.map(|_| job.start(&mut ledger, clock::now()));
        let head = if start.is_some() || job.checks_health { self.head(&ledger)? } else { self.fleet.clone() };
        let guard = Guard::new(self, job, index, &head);
        let (handoff, phase) = (step.handoff()?, if progress.is_applying() { Phase::Apply } else { Phase::Plan });
        let mut worker = step.project.worker(&self.fleet, &step.options)?;
        worker.head = &head;
        job.parts.get(index).and_then(|part| part.parallel).into_iter().for_each(|share| worker.run_at_most(share));
        let mut driver = Driver::new(&step.project, &worker, Recorder::in_memory(ledger.clone()), handoff.hash_key());
        driver.from_other_jobs = Box::new(|fleet, units| {
            wave::upstreams_in_other_waves(fleet, units, progress, &ledger, |id| handoff.unpack(outputs, id, phase))
        });
        driver.guard = Some(&guard);
        driver.resources = progress.request.resources.clone();
        driver.first_assignment = progress.first_assignment.or(job.assignment).unwrap_or(driver.first_assignment);
        let health = match head.config.position_of(&job.wave).filter(|_| job.checks_health) {
            Some(position) => driver.check_health(position).await.map(|(result, _)| result),
            None => None,
        };
        let (units, removed): (Selection, Selection) =
            job.units.clone().into_iter().partition(|(id, _)| self.fleet.units.contains_key(id));
        let mut results = match start {
            Some(start) => guard.watch(self.apply(&driver, &guard, progress, job, &start)).await?,
            None if progress.request.kind == RequestKind::Drift => {
                driver.find_drift(&units, job.wanted.clone()).await?
            }
            None => driver.run(Task::Plan(OtherUnits::Unknown), units, job.wanted.clone()).await?,
        };
        if job.assignment.is_none() {
            results.units.extend(driver.plan_removals(&removed).await?);
        }
        let outputs = secrets::with(|scrubber| handoff.pack(&results.upstreams, &job.wanted, scrubber))?;
        let results = secrets::scrubbed(job.results(&ledger, &driver.recorder.ledger(), results.units));
        Ok(ResultFile { results: WaveResults { health, ..results }, outputs })
    }

    /// The same loop as on a laptop, over the job's units.
    async fn apply(
        &self,
        driver: &Driver<'_>,
        guard: &Guard<'_>,
        progress: &RunState,
        job: &WaveJob,
        start: &Start,
    ) -> Result<Results> {
        let reader = Request::of_a_reader(&driver.recorder.ledger());
        let request = Request {
            scope: Scope::Named(&start.units),
            names_units: !progress.request.only.is_empty(),
            first_assignment: driver.first_assignment,
            failures: progress.request.origin.failures(),
            shared_batch: job.shared_batch.as_ref(),
            assigned_at: &start.assigned_at,
            ..reader
        };
        let waits_out = |wave: &str, until: Moment| {
            // One job has nothing that would go on after it.
            self.layout == Layout::OneJob
                || driver.worker.head.config.has_a_short_soak(wave)
                    && guard.has_time_after(Duration::from_secs(until.0.saturating_sub(clock::now().0)))
        };
        let removed = progress.reviewed.iter().filter(|(id, _)| !driver.worker.head.units.contains_key(id));
        let rollout = driver::rollout::Rollout {
            request,
            selection: &start.units,
            applies: &|offer| {
                let (head, ledger, accept) = (driver.worker.head, driver.recorder.ledger(), &progress.request.accept);
                let consent =
                    Consent::of_flag(offer.units.keys().all(|id| progress.has_consent(&ledger, id, offer.sequence)));
                (Approval::Reviews(job.reviews_for(offer, &progress.reviewed, head, &ledger, accept.as_ref())), consent)
            },
            // The job that assigned these found consent for each. Only this one can read their states.
            removals: (Approval::Reviews(removed.map(|(id, own)| (id.clone(), own.clone())).collect()), Consent::Given),
            waits_out: &waits_out,
            checks_health: false,
            look_for_news: &|_| Ok(guard.news(driver)),
        };
        let mut results = driver.roll_out(&rollout).await?;
        let has_stopped =
            |id: &UnitId| results.units.iter().any(|unit| unit.outcome.id == *id && unit.outcome.fails_the_run(true));
        let mut to_read = job.wanted.clone();
        to_read.retain(|id, _| !results.upstreams.contains_key(id) && !has_stopped(id));
        if !to_read.is_empty() && !driver.worker.interrupt().is_raised() {
            let (approval, consent) = (Approval::Reviews(Default::default()), Consent::of_flag(false));
            let read =
                driver.run(Task::Apply(approval, consent, BatchLimits::default()), Selection::new(), to_read).await?;
            results.units.retain(|own| read.units.iter().all(|failed| failed.outcome.id != own.outcome.id));
            results.units.extend(read.units);
            results.upstreams.extend(read.upstreams);
        }
        Ok(results)
    }
}
