//! The approvals that GitHub cannot vouch for alone: at a `gate`, in one job, and in a run that a bot started.

use anyhow::{Context, Result, bail};

use super::{Rollout, signals::Signals};
use crate::{
    app::Exit,
    formats::artifacts::Signal,
    repo::config::Wave,
    rollout::{gate, wave::WaveJob},
    system::{github::environments, terminal},
};

impl Rollout<'_> {
    /// GitHub starts this job once its reviewers have approved.
    pub(super) async fn gate_job(&self) -> Result<Exit> {
        let state = self.download_state().await?.state;
        let job = state
            .next_job
            .as_ref()
            .context("this wave has nothing to do")?;
        let environment = self
            .wave_of(job)?
            .gate
            .as_ref()
            .context("this wave has no `gate`")?;
        let approvers = self.approvers(environment).await?;
        if let Some(reason) = gate::self_review(job, environment, &approvers) {
            bail!("{reason}");
        }
        let mut is_recorded = false;
        self.recorder.append(
            &self.subject(&format!("Approve wave {}", job.wave)),
            |ledger| {
                let approval = gate::approving(job, ledger, approvers.first().cloned());
                is_recorded = approval.is_some();
                Ok(approval.into_iter().collect())
            },
        )?;
        if is_recorded {
            terminal::print("The approval is recorded.")?;
        } else {
            terminal::print(
                "Another run has taken this wave over, so the approval is not recorded.",
            )?;
        }
        Ok(Exit::Success)
    }

    /// Who approved the job's environment. GitHub is asked only if some people may not approve that environment, and
    /// only until one job of the batch has found that someone else did.
    pub(super) async fn approvers_to_check(
        &self,
        job: &WaveJob,
        index: usize,
    ) -> Result<Vec<String>> {
        let Some(environment) = &self.wave_of(job)?.environment else {
            return Ok(Vec::new());
        };
        if !job.may_not_approve.contains_key(environment) {
            return Ok(Vec::new());
        }
        // If a signal cannot be read or sent, more jobs ask GitHub.
        let signals = Signals::new(self, job, index);
        if signals.has_come(Signal::Approval).await.unwrap_or(false) {
            return Ok(Vec::new());
        }
        let approvers = self.approvers(environment).await?;
        if !approvers.is_empty() && gate::self_review(job, environment, &approvers).is_none() {
            signals.send(Signal::Approval).await.ok();
        }
        Ok(approvers)
    }

    pub(super) async fn approvers(&self, environment: &str) -> Result<Vec<String>> {
        let found =
            environments::approvers(&self.api, self.step.runner.run_id().run, environment).await;
        found.context("cannot find out who approved this run; the job needs `actions: read`")
    }

    pub(super) fn wave_of(&self, job: &WaveJob) -> Result<&Wave> {
        self.fleet
            .config
            .wave_named(&job.wave)
            .with_context(|| format!("there is no wave `{}`", job.wave))
    }
}
