//! A pause is a run, and a run needs a runner. If the wave's jobs have them all, the pause would wait for the very wave
//! that it is to stop. So those jobs look for it in the queue, and end. The pause then runs, and is checked as any other.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{Rollout, signals::Signals};
use crate::{
    formats::artifacts::Signal,
    report::workflows::{self, WorkflowKind},
    rollout::wave::WaveJob,
    system::{
        github::runs::{self, ListedRun},
        terminal,
    },
};

/// Only the jobs that send signals ask GitHub. Between them they do so this often, while they apply.
const ASK_EVERY: Duration = Duration::from_secs(30);

pub struct QueuedPause<'a> {
    rollout: &'a Rollout<'a>,
    job: &'a WaveJob,
    signals: Signals<'a>,
    is_found: Cell<bool>,
    last_look: Cell<Instant>,
}

impl<'a> QueuedPause<'a> {
    pub(super) fn new(rollout: &'a Rollout<'a>, job: &'a WaveJob, index: usize) -> Self {
        Self {
            rollout,
            job,
            signals: Signals::new(rollout, job, index),
            is_found: Cell::new(false),
            last_look: Instant::now().into(),
        }
    }

    pub fn is_found(&self) -> bool {
        self.is_found.get()
    }

    pub async fn look_if_it_is_time(&self) {
        if self.last_look.get().elapsed() > ASK_EVERY * self.signals.senders() as u32 {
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
        if !self.signals.is_a_sender() {
            return self.signals.has_come(Signal::Pause).await;
        }
        let api = &self.rollout.api;
        for run in runs::newest(api).await? {
            if self.is_for_this_wave(&run) && run.is_queued(api).await? {
                // Without the signal, this job still makes room for the pause.
                self.signals.send(Signal::Pause).await.ok();
                return Ok(true);
            }
        }
        Ok(false)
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
