//! What one job of a batch has learnt from GitHub's API, passed on to the other jobs as an empty artifact. A repository
//! may make 1,000 requests an hour and a batch may have 256 jobs, while artifacts do not count towards that limit.

use anyhow::Result;

use super::Rollout;
use crate::{
    formats::artifacts::Signal, rollout::wave::WaveJob, system::github::artifacts::Needed,
};

/// Only this many jobs of a batch send signals.
const MAX_SENDERS: usize = 12;

pub struct Signals<'a> {
    rollout: &'a Rollout<'a>,
    jobs: usize,
    /// This job's place in the matrix.
    index: usize,
}

impl<'a> Signals<'a> {
    pub(super) fn new(rollout: &'a Rollout<'a>, job: &WaveJob, index: usize) -> Self {
        Self {
            rollout,
            jobs: job.count(),
            index,
        }
    }

    pub fn senders(&self) -> usize {
        self.jobs.min(MAX_SENDERS)
    }

    /// The senders are spread over the matrix, so that one is running whichever jobs have runners.
    pub fn is_a_sender(&self) -> bool {
        self.index.is_multiple_of(self.jobs.div_ceil(MAX_SENDERS))
    }

    pub async fn has_come(&self, signal: Signal) -> Result<bool> {
        if self.jobs == 1 {
            return Ok(false);
        }
        let prefix = signal.artifact_prefix(self.rollout.state_artifact()?);
        let listed = self.rollout.step.artifacts()?.list().await?;
        Ok(listed
            .iter()
            .any(|artifact| artifact.name.starts_with(&prefix)))
    }

    pub async fn send(&self, signal: Signal) -> Result<()> {
        if self.jobs == 1 || !self.is_a_sender() {
            return Ok(());
        }
        let prefix = signal.artifact_prefix(self.rollout.state_artifact()?);
        let name = format!("{prefix}{}", self.index + 1);
        let artifacts = self.rollout.step.artifacts()?;
        artifacts.upload(&name, &[], Needed::ByRunningJobs).await?;
        Ok(())
    }
}
