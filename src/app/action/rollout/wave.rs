//! The job that runs one wave. It reads the ledger, and never writes it.

use std::cell::RefCell;

use anyhow::Result;

use super::Rollout;
use crate::{
    app::{
        applied_configs::AppliedConfigs,
        driver,
        driver::{
            Driver,
            recorder::Recorder,
            rollout::{News, Soaks},
        },
    },
    formats::v1::artifacts::{ProgressFile, ResultFile},
    model::{
        cause::Cause,
        id::{CommitId, UnitId},
    },
    plan::approval::{Approval, Consent},
    repo::affected::Selection,
    rollout::{
        assignment::{OtherUnits, Task},
        inputs::identity::Phase,
        job::Start,
        ledger::due::DriftSearch,
        reconcile::{BatchLimits, Failures, Request, Scope},
        removal, wave,
        wave::{Progress, RequestKind, WaveJob},
    },
    system::{clock, secrets, terminal},
    worker::Results,
};

impl Rollout<'_> {
    pub(super) async fn wave(&self, file: &ProgressFile, job: &WaveJob) -> Result<ResultFile> {
        let mut result = self.run_wave(file, job).await;
        // Whatever else went wrong, as the runner's disk is about to go.
        self.send_unsaved_states(job, result.as_mut().ok().map(|result| &mut result.results)).await;
        result
    }

    async fn run_wave(&self, ProgressFile { progress, outputs }: &ProgressFile, job: &WaveJob) -> Result<ResultFile> {
        let (step, attempt) = (self.step, self.step.runner.run_id().attempt);
        let mut ledger = self.branch.read()?;
        // This job holds the wave's lock by now, so no other apply can come between this look and its own.
        if job.is_superseded(&ledger) {
            let results =
                job.results(&ledger, &ledger, wave::superseded(&job.units).map(Into::into).collect(), attempt);
            return Ok(ResultFile { results, ..ResultFile::of([]) });
        }
        let start = job.assignment.map(|_| job.start(&mut ledger, attempt, clock::now()));
        let head = if start.is_some() { self.head(&ledger)? } else { self.fleet.clone() };
        let (handoff, phase) = (step.handoff()?, if progress.is_applying() { Phase::Apply } else { Phase::Plan });
        let mut worker = step.project.worker(&self.fleet, &step.options)?;
        worker.head = &head;
        let mut driver = Driver::new(&worker, Recorder::in_memory(ledger.clone()), handoff.hash_key());
        driver.from_other_jobs = Box::new(|fleet, units| {
            wave::upstreams_in_other_waves(fleet, units, progress, &ledger, |id| handoff.unpack(outputs, id, phase))
        });
        let (units, removed): (Selection, Selection) =
            job.units.clone().into_iter().partition(|(id, _)| self.fleet.units.contains_key(id));
        let mut results = match start {
            Some(start) => self.apply(&driver, progress, job, &start).await?,
            None if progress.request.kind == RequestKind::Drift => {
                let search = DriftSearch::of(&self.fleet, &ledger, &units);
                let configs = AppliedConfigs::load(&step.project, &ledger, &search.behind);
                driver.find_drift(&search, &configs, job.wanted.clone()).await?
            }
            None => driver.run(Task::Plan(OtherUnits::Unknown), units, job.wanted.clone()).await?,
        };
        if job.assignment.is_none() {
            results.units.extend(removal::listed(&removed).map(Into::into));
        }
        let outputs = secrets::with(|scrubber| handoff.pack(&results.upstreams, &job.wanted, scrubber))?;
        let results = secrets::scrubbed(job.results(&ledger, &driver.recorder.ledger(), results.units, attempt));
        Ok(ResultFile { results, outputs })
    }

    /// The same loop as on a laptop, over the job's units.
    async fn apply(&self, driver: &Driver<'_>, progress: &Progress, job: &WaveJob, start: &Start) -> Result<Results> {
        let reader = Request::of_a_reader(&driver.recorder.ledger());
        let request = Request {
            scope: Scope::Named(&start.units),
            first_assignment: progress.first_assignment.or(job.assignment).unwrap_or(reader.first_assignment),
            failures: Failures::Retry,
            assigned_at: &start.assigned_at,
            ..reader
        };
        let (approval, consent) =
            (Approval::Reviews(progress.reviewed.clone()), Consent::of_flag(progress.request.allow_destroy));
        let last_tip = RefCell::new(driver.worker.head.tree.commit.clone());
        let rollout = driver::rollout::Rollout {
            project: &self.step.project,
            request,
            selection: &start.units,
            applies: &|offer| {
                let (head, ledger, accept) = (driver.worker.head, driver.recorder.ledger(), &progress.request.accept);
                (Approval::Reviews(job.reviews_for(offer, &progress.reviewed, head, &ledger, accept.as_ref())), consent)
            },
            // The job that assigned these found consent for each. Only this one can read their states.
            removals: (Approval::InAdvance, Consent::Given),
            soaks: Soaks::WaitOut,
            // What was applied so far must still be reported.
            look_for_news: &|_| {
                Ok(self.news(driver, job, &mut last_tip.borrow_mut()).unwrap_or_else(|error| {
                    terminal::note(&format!("error: {error:#}"));
                    News::Stop(Cause::Interrupted)
                }))
            },
        };
        let mut results = driver.roll_out(&rollout).await?;
        let has_stopped =
            |id: &UnitId| results.units.iter().any(|unit| unit.outcome.id == *id && unit.outcome.fails_the_run(true));
        let mut to_read = job.wanted.clone();
        to_read.retain(|id, _| !results.upstreams.contains_key(id) && !has_stopped(id));
        if !to_read.is_empty() && !driver.worker.interrupt().is_raised() {
            let read =
                driver.run(Task::Apply(approval, consent, BatchLimits::default()), Selection::new(), to_read).await?;
            results.units.retain(|own| read.units.iter().all(|failed| failed.outcome.id != own.outcome.id));
            results.units.extend(read.units);
            results.upstreams.extend(read.upstreams);
        }
        Ok(results)
    }

    /// `last_tip` is the newest commit of the main branch that the job knows.
    fn news(&self, driver: &Driver<'_>, job: &WaveJob, last_tip: &mut Option<CommitId>) -> Result<News> {
        let ledger = self.branch.read()?;
        if job.is_superseded(&ledger) {
            return Ok(News::Stop(Cause::Superseded));
        }
        driver.recorder.assume(|own| own.commands = ledger.commands);
        let project = &self.step.project;
        let tip = project.repository.remote.tip(&self.fleet.config.github.branch)?;
        let Some(tip) = tip.filter(|tip| last_tip.replace(tip.clone()).as_ref() != Some(tip)) else {
            return Ok(News::Nothing);
        };
        Ok(match project.fleet(Some(&project.fetch_commit(&tip)?)) {
            Ok(fleet) => News::Config(Box::new(fleet)),
            Err(_) => News::Stop(Cause::Waiting(format!("the config has errors at {}, which is newer", tip.short()))),
        })
    }
}
