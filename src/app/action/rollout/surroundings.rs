//! What a job learns while it applies: from the ledger, from the main branch, and from the other jobs of its batch.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::Result;
use backon::BlockingRetryable;
use futures_util::{FutureExt, future::LocalBoxFuture};

use super::{Rollout, queued_pause::QueuedPause};
use crate::{
    app::driver::{
        Driver,
        rollout::{Applying, Occasion, Surroundings},
    },
    formats::artifacts::Signal,
    model::{id::CommitId, reason::Reason, time::Moment},
    plan::approval::{Approval, Consent},
    repo::fleet::Fleet,
    rollout::{
        job,
        reconcile::ReadyUnits,
        run::News,
        wave::{RunState, WaveJob},
    },
    system::{clock, github::artifacts::Needed, http::Tries, terminal},
};

/// How often a job looks at the ledger and the main branch. GitHub advises 15 reads a second at most, so a wave of many
/// jobs looks less often.
const LOOK_EVERY: Duration = Duration::from_secs(15);
/// How often a job counts the failures of the other jobs. A wave of many jobs does this less often too.
const COUNT_EVERY: Duration = Duration::from_secs(2);
const JOBS_AT_FULL_RATE: usize = 32;
/// A job may upload 500 artifacts, and needs some for other things.
const MAX_FAILURES_TOLD: usize = 400;

pub struct JobSurroundings<'a> {
    rollout: &'a Rollout<'a>,
    state: &'a RunState,
    job: &'a WaveJob,
    /// The job's place in the matrix.
    index: usize,
    last_look: Cell<Instant>,
    /// The newest commit of the main branch that the job knows.
    tip: RefCell<Option<CommitId>>,
    failures_told: Cell<usize>,
    pause: QueuedPause<'a>,
}

impl<'a> JobSurroundings<'a> {
    pub(super) fn new(
        rollout: &'a Rollout<'a>,
        state: &'a RunState,
        job: &'a WaveJob,
        index: usize,
        head: &Fleet,
    ) -> Self {
        let tip = head.tree.commit.clone().into();
        Self {
            rollout,
            state,
            job,
            index,
            last_look: Instant::now().into(),
            tip,
            failures_told: Cell::new(0),
            pause: QueuedPause::new(rollout, job, index),
        }
    }

    /// Runs `work`. Meanwhile it shares the batch's failures with the other jobs, and looks for a pause in the queue.
    pub async fn watching<T>(&self, applying: &Applying<'_>, work: impl Future<Output = T>) -> T {
        let share = async {
            loop {
                tokio::time::sleep(self.spaced(COUNT_EVERY)).await;
                self.share_failures(applying).await;
                self.pause.look_if_it_is_time().await;
            }
        };
        self.share_failures(applying).await;
        let done = tokio::select! { done = work => done, never = share => never };
        self.share_failures(applying).await;
        done
    }

    async fn share_failures(&self, applying: &Applying<'_>) {
        if self.job.count() == 1 {
            return;
        }
        let Some(failed_here) = applying.applier.borrow().failures_to_share() else {
            return;
        };
        let counted = self.exchange_failures(failed_here).await;
        if let Err(error) = &counted {
            terminal::note(&format!("error: {error:#}"));
        }
        applying
            .applier
            .borrow_mut()
            .note_failures_elsewhere(counted.ok());
    }

    /// Returns how many clusters have failed in the other jobs.
    async fn exchange_failures(&self, failed_here: usize) -> Result<usize> {
        let artifacts = self.rollout.step.artifacts()?;
        let of_any_job = Signal::Failure.artifact_prefix(self.rollout.state_artifact()?);
        let of_this_job = format!("{of_any_job}{}-", self.index + 1);
        while self.failures_told.get() < failed_here.min(MAX_FAILURES_TOLD) {
            artifacts
                .upload(
                    &format!("{of_this_job}{}", self.failures_told.get() + 1),
                    &[],
                    Needed::ByRunningJobs,
                )
                .await?;
            self.failures_told.update(|told| told + 1);
        }
        let names = artifacts
            .list()
            .await?
            .into_iter()
            .map(|artifact| artifact.name);
        Ok(names
            .filter(|name| name.starts_with(&of_any_job) && !name.starts_with(&of_this_job))
            .count())
    }

    fn spaced(&self, time: Duration) -> Duration {
        time * self.job.count().div_ceil(JOBS_AT_FULL_RATE) as u32
    }

    fn is_time_to_look(&self) -> bool {
        self.last_look.get().elapsed() > self.spaced(LOOK_EVERY)
    }

    /// Returns whether there was anything new.
    fn read_the_ledger(&self, driver: &Driver<'_>) -> Result<bool> {
        self.last_look.set(Instant::now());
        let events = job::news(
            self.job,
            &driver.recorder.ledger(),
            &self.rollout.branch.read()?,
        );
        driver.recorder.learn(&events);
        Ok(!events.is_empty())
    }

    fn read_main(&self, news: &mut News) -> Result<()> {
        let project = &self.rollout.step.project;
        let Some(tip) = project
            .repository
            .remote
            .tip(&self.rollout.fleet.config.github.branch)?
        else {
            return Ok(());
        };
        if self.tip.replace(Some(tip.clone())).as_ref() == Some(&tip) {
            return Ok(());
        }
        match project.fleet(Some(&project.fetch_commit(&tip)?)) {
            Ok(fleet) => news.newer = Some(Rc::new(fleet)),
            Err(_) => news.stop_for(Reason::NewerConfigHasErrors),
        }
        Ok(())
    }
}

impl Surroundings for JobSurroundings<'_> {
    /// This never fails, because what was applied so far must still be reported.
    fn look(&self, driver: &Driver<'_>, occasion: Occasion, news: &mut News) -> Result<()> {
        if self.pause.is_found() {
            news.stop_for(Reason::PauseIsQueued);
        }
        if occasion == Occasion::BeforeAUnit && !self.is_time_to_look() {
            return Ok(());
        }
        let read = || {
            self.read_the_ledger(driver)
                .and_then(|_| self.read_main(news))
        };
        if let Err(error) = read.retry(Tries::default().back_off()).call() {
            terminal::note(&format!("error: {error:#}"));
            news.stop_for(Reason::Interrupted);
        }
        Ok(())
    }

    fn before_a_batch(&self) -> LocalBoxFuture<'_, ()> {
        self.pause.look().boxed_local()
    }

    fn permission(&self, driver: &Driver<'_>, ready: &ReadyUnits) -> (Approval, Consent) {
        self.state.permission(
            self.job,
            ready,
            driver.worker.head,
            &driver.recorder.ledger(),
        )
    }

    fn wait<'w>(&'w self, driver: &'w Driver<'_>, until: Moment) -> LocalBoxFuture<'w, Result<()>> {
        let interrupt = driver.worker.interrupt();
        let wait = async move {
            while clock::now() <= until && !interrupt.is_raised() {
                // The look that follows a wait reports what keeps the ledger from being read.
                if self.is_time_to_look() && self.read_the_ledger(driver).unwrap_or(true) {
                    break;
                }
                tokio::time::timeout(Duration::from_secs(1), interrupt.raised())
                    .await
                    .ok();
            }
            Ok(())
        };
        wait.boxed_local()
    }
}
