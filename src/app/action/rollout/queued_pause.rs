//! A pause is a run, and a run needs a runner. If the wave's jobs have them all, the pause would wait for the very wave
//! that it is to stop. So those jobs look for it in the queue, and end. The pause then runs, and is checked as any other.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::Rollout;
use crate::{
    formats::artifacts::pause_artifact_name,
    report::workflows::{self, WorkflowKind},
    rollout::wave::WaveJob,
    system::{
        github::{
            artifacts::Needed,
            runs::{self, ListedRun},
        },
        terminal,
    },
};

/// A repository may make 1,000 requests an hour. So only this many of a wave's jobs ask, and tell the others.
const MAX_ASKING_JOBS: usize = 12;
/// Between them, while they apply.
const ASK_EVERY: Duration = Duration::from_secs(30);

pub struct QueuedPause<'a> {
    rollout: &'a Rollout<'a>,
    job: &'a WaveJob,
    /// The job's place in the matrix.
    index: usize,
    is_found: Cell<bool>,
    last_look: Cell<Instant>,
}

impl<'a> QueuedPause<'a> {
    pub(super) fn new(rollout: &'a Rollout<'a>, job: &'a WaveJob, index: usize) -> Self {
        Self {
            rollout,
            job,
            index,
            is_found: Cell::new(false),
            last_look: Instant::now().into(),
        }
    }

    pub fn is_found(&self) -> bool {
        self.is_found.get()
    }

    pub async fn look_if_it_is_time(&self) {
        if self.last_look.get().elapsed() > ASK_EVERY * self.job.count().min(MAX_ASKING_JOBS) as u32
        {
            self.look().await;
        }
    }

    /// A pause that is missed here still works as soon as it has a runner.
    pub async fn look(&self) {
        self.last_look.set(Instant::now());
        if self.is_found() || self.job.parts.is_empty() {
            return;
        }
        match self.find().await {
            Ok(is_found) => self.is_found.set(is_found),
            Err(error) => terminal::note(&format!(
                "warning: cannot look for a pause that waits for a runner: {error:#}"
            )),
        }
    }

    async fn find(&self) -> Result<bool> {
        let rollout = self.rollout;
        let signal = pause_artifact_name(rollout.state_artifact()?);
        let jobs_for_each_asking = self.job.count().div_ceil(MAX_ASKING_JOBS);
        if !self.index.is_multiple_of(jobs_for_each_asking) {
            let listed = rollout.step.artifacts()?.list().await?;
            return Ok(listed
                .iter()
                .any(|artifact| artifact.name.starts_with(&signal)));
        }
        let mut is_found = false;
        for run in runs::newest(&rollout.api).await? {
            is_found =
                is_found || self.is_for_this_wave(&run) && run.is_queued(&rollout.api).await?;
        }
        if is_found && jobs_for_each_asking > 1 {
            let name = format!("{signal}{}", self.index + 1);
            rollout
                .step
                .artifacts()?
                .upload(&name, &[], Needed::ByRunningJobs)
                .await
                .ok();
        }
        Ok(is_found)
    }

    /// The workflows give such runs their names.
    fn is_for_this_wave(&self, run: &ListedRun) -> bool {
        let is_of = |kind, event| {
            let file = format!(
                "/{}.yml",
                workflows::name(&self.rollout.fleet.config.home, kind)
            );
            run.path.contains(&file) && run.event == event
        };
        let names = [
            "pause".to_owned(),
            format!("pause {}", self.job.wave),
            "abort".to_owned(),
        ];
        names.iter().any(|name| name == run.display_title.trim())
            && (is_of(WorkflowKind::Apply, "workflow_dispatch")
                || is_of(WorkflowKind::Commands, "issue_comment"))
    }
}
