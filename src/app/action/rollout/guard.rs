//! What stops a job from starting further units: news from outside, the job's time limit, and failures in other jobs.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{Layout, Rollout};
use crate::{
    app::driver::{self, Driver, rollout::News},
    formats::v1::artifacts::failure_artifact_prefix,
    model::{
        id::{CommitId, UnitId},
        outcome::{Diagnostic, Stop},
        reason::Reason,
    },
    repo::fleet::Fleet,
    rollout::{failures::FailureCount, reconcile, result::UnitResult, wave::WaveJob},
    system::{clock, terminal},
};

/// How often a job looks at the ledger and the main branch. GitHub advises 15 reads a second at most, so a wave of many
/// jobs looks less often.
const LOOK_EVERY: Duration = Duration::from_secs(15);
/// Likewise, for the failures of the other jobs.
const COUNT_EVERY: Duration = Duration::from_secs(2);
const JOBS_AT_FULL_RATE: usize = 32;
/// A job may upload 500 artifacts, and needs some for other things.
const MAX_FAILURES_TOLD: usize = 400;

pub struct Guard<'a> {
    rollout: &'a Rollout<'a>,
    job: &'a WaveJob,
    index: usize,
    /// Once this is set, nothing more starts.
    stop: RefCell<Option<Reason>>,
    last_look: Cell<Instant>,
    /// The newest commit of the main branch that the job knows, and its fleet if that is not the run's.
    tip: RefCell<Option<CommitId>>,
    newer: RefCell<Option<Rc<Fleet>>>,
    started: RefCell<BTreeMap<UnitId, Instant>>,
    slowest: Cell<Duration>,
    failures: RefCell<FailureCount>,
    failures_told: Cell<usize>,
    failed_elsewhere: Cell<usize>,
}

impl<'a> Guard<'a> {
    /// `index` is the job's place in the matrix.
    pub(super) fn new(rollout: &'a Rollout<'a>, job: &'a WaveJob, index: usize, head: &Fleet) -> Self {
        let (stop, newer, started, slowest, failures_told, failed_elsewhere) = Default::default();
        let max_failures = job.shared_batch.as_ref().and_then(|limits| limits.max_failures);
        let failures = FailureCount::new(max_failures, job.units.keys().filter_map(|id| head.units.get(id))).into();
        let (last_look, tip) = (Instant::now().into(), head.tree.commit.clone().into());
        Self {
            rollout,
            job,
            index,
            stop,
            last_look,
            tip,
            newer,
            started,
            slowest,
            failures,
            failures_told,
            failed_elsewhere,
        }
    }

    pub fn news(&self, driver: &Driver<'_>) -> News {
        self.look(driver);
        let newer = self.newer.borrow().clone().map_or(News::Nothing, News::Config);
        self.stop().map_or(newer, News::Stop)
    }

    /// Whether a unit that starts after `wait` can be expected to finish. The slowest so far is all that there is to go by.
    pub fn has_time_after(&self, wait: Duration) -> bool {
        let left =
            self.rollout.step.options.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        left.is_none_or(|left| wait.saturating_add(self.slowest.get().mul_f32(1.5)) < left)
    }

    /// Runs `work`, and meanwhile shares the batch's failures with the other jobs.
    pub async fn watch<T>(&self, work: impl Future<Output = T>) -> T {
        if self.job.count() == 1 {
            return work.await;
        }
        let share = async {
            loop {
                tokio::time::sleep(self.spaced(COUNT_EVERY)).await;
                self.share_failures().await;
            }
        };
        self.share_failures().await;
        let done = tokio::select! { done = work => done, never = share => never };
        self.share_failures().await;
        done
    }

    async fn share_failures(&self) {
        let has_a_budget = self.job.shared_batch.as_ref().is_some_and(|limits| limits.max_failures.is_some());
        if !has_a_budget && self.failures.borrow().failures() == 0 {
            return;
        }
        if let Err(error) = self.count_failures().await {
            terminal::note(&format!("error: {error:#}"));
            self.halt(Reason::Waiting(
                "its job could not learn how many clusters have failed, so a later run applies it".into(),
            ));
        }
    }

    async fn count_failures(&self) -> Result<()> {
        let (artifacts, all) =
            (self.rollout.step.artifacts()?, failure_artifact_prefix(self.rollout.progress_artifact()?));
        let own = format!("{all}{}-", self.index + 1);
        while self.failures_told.get() < self.failures.borrow().failures().min(MAX_FAILURES_TOLD) {
            artifacts.upload(&format!("{own}{}", self.failures_told.get() + 1), &[]).await?;
            self.failures_told.update(|told| told + 1);
        }
        let listed = artifacts.list().await?;
        self.failed_elsewhere
            .set(listed.iter().filter(|one| one.name.starts_with(&all) && !one.name.starts_with(&own)).count());
        Ok(())
    }

    fn spaced(&self, time: Duration) -> Duration {
        time * self.job.count().div_ceil(JOBS_AT_FULL_RATE) as u32
    }

    fn stop(&self) -> Option<Reason> {
        // A job that has the wave to itself asks `reconcile` before each batch.
        let is_over_budget =
            self.job.shared_batch.is_some() && self.failures.borrow().is_stopped(self.failed_elsewhere.get());
        self.stop.borrow().clone().or(is_over_budget.then(|| Reason::BatchStopped(self.job.wave.clone())))
    }

    fn halt(&self, cause: Reason) {
        self.stop.borrow_mut().get_or_insert(cause);
    }

    /// It does not fail, because what was applied so far must still be reported.
    fn look(&self, driver: &Driver<'_>) {
        let look = || {
            let (project, ledger) = (&self.rollout.step.project, self.rollout.branch.read()?);
            if self.job.is_superseded(&ledger) {
                self.halt(Reason::Superseded);
            }
            driver.recorder.assume(|copy| {
                for (id, record) in ledger.units.iter().filter(|(_, record)| !record.execs.is_empty()) {
                    let since_the_assignment = record.execs.iter().filter(|exec| Some(**exec) > self.job.assignment);
                    copy.units.entry(id.clone()).or_default().execs.extend(since_the_assignment);
                }
                copy.commands = ledger.commands;
            });
            let tip = project.repository.remote.tip(&self.rollout.fleet.config.github.branch)?;
            if let Some(tip) = tip.filter(|tip| self.tip.replace(Some(tip.clone())).as_ref() != Some(tip)) {
                match project.fleet(Some(&project.fetch_commit(&tip)?)) {
                    Ok(fleet) => drop(self.newer.replace(Some(Rc::new(fleet)))),
                    Err(_) => {
                        self.halt(Reason::Waiting(format!("the config has errors at {}, which is newer", tip.short())))
                    }
                }
            }
            anyhow::Ok(())
        };
        if let Err(error) = look() {
            terminal::note(&format!("error: {error:#}"));
            self.halt(Reason::Interrupted);
        }
        self.last_look.set(Instant::now());
    }
}

impl driver::Guard for Guard<'_> {
    fn may_start(&self, driver: &Driver<'_>, id: &UnitId) -> Result<(), Stop> {
        if self.rollout.step.handoff_key.is_none() {
            return Err(Stop::from(Diagnostic::new(
                "there is no FLEETRUN_HANDOFF_KEY, so a state that the backend refuses would be lost with the runner",
                "fix: set that repository secret to the output of `openssl rand -base64 32`, keep a copy, and apply again",
            )));
        }
        if self.last_look.get().elapsed() > self.spaced(LOOK_EVERY) {
            self.look(driver);
        }
        if !self.started.borrow().contains_key(id) && !self.has_time_after(Duration::ZERO) {
            self.halt(match self.rollout.layout {
                Layout::Matrix => Reason::Waiting("its job had too little time left, so a later run applies it".into()),
                // No later run starts by itself, so this one must fail.
                Layout::OneJob => Reason::Interrupted,
            });
        }
        self.stop().map_or(Ok(()), |cause| Err(Stop::Skipped(cause)))?;
        let newer = self.newer.borrow().clone();
        let veto = newer
            .and_then(|newer| reconcile::veto_of_newer(&newer, driver.worker.head, id, &self.job.wave, clock::now()));
        veto.map_or(Ok(()), |wait| Err(wait.into_stop()))?;
        self.started.borrow_mut().entry(id.clone()).or_insert_with(Instant::now);
        Ok(())
    }

    fn has_ended(&self, driver: &Driver<'_>, UnitResult { outcome, .. }: &UnitResult) {
        let took = self.started.borrow_mut().remove(&outcome.id).map(|started| started.elapsed());
        self.slowest.update(|slowest| slowest.max(took.unwrap_or_default()));
        if let Some(unit) = driver.worker.head.units.get(&outcome.id) {
            self.failures.borrow_mut().note_end(unit, outcome.status);
        }
    }
}
