//! The approvals that GitHub cannot vouch for alone: at a `gate`, in one job, and in a run that a bot started.

use anyhow::{Context, Result, bail, ensure};

use super::{Layout, Rollout};
use crate::{
    app::Exit,
    repo::{config::Wave, setup::Environment},
    rollout::{
        gate,
        ledger::{Ledger, LedgerEvent},
        wave::{RunState, WaveJob},
    },
    system::{clock, github::environments, terminal},
};

impl Rollout<'_> {
    /// GitHub starts this job once its reviewers have approved.
    pub(super) async fn gate_job(&self) -> Result<Exit> {
        let progress = self.download_progress().await?.progress;
        let job = progress.next_job.as_ref().context("this wave has nothing to do")?;
        let environment = self.wave_of(job)?.gate.as_ref().context("this wave has no `gate`")?;
        let approvers = self.approvers(environment).await?;
        if let Some(cause) = self.self_review(job, environment, &approvers) {
            bail!("{cause}");
        }
        let record = |ledger: &mut Ledger| {
            let is_wanted = job.is_standing(ledger) && !job.is_superseded(ledger);
            let approval = is_wanted.then(|| gate::approval(job, &progress, ledger, approvers.first().cloned()));
            approval
                .into_iter()
                .for_each(|approval| ledger.record(LedgerEvent::Approved { wave: &job.wave, approval }, clock::now()));
            Ok(is_wanted)
        };
        let said = match self.update(&format!("Approve wave {}", job.wave), record)?.1 {
            true => "The approval is recorded.",
            false => "Another run has taken this wave over, so the approval is not recorded.",
        };
        terminal::print(said).map(|()| Exit::Success)
    }

    /// Why a wave's job may not apply, although GitHub has started it.
    pub(super) async fn lack_of_approval(
        &self,
        progress: &RunState,
        job: &WaveJob,
        ledger: &Ledger,
    ) -> Result<Option<String>> {
        let wave = self.wave_of(job)?;
        if let Some(name) =
            wave.gate.as_ref().filter(|_| job.assignment.is_some() && !gate::is_passed(job, progress, ledger))
        {
            return Ok(Some(format!("the ledger has no approval in {name} for these commits")));
        }
        let Some(environment) = wave.environment.as_ref().filter(|name| job.may_not_approve.contains_key(*name)) else {
            return Ok(None);
        };
        Ok(self.self_review(job, environment, &self.approvers(environment).await?))
    }

    /// One job cannot wait at a gate half-way, so it must have passed it before it started.
    pub(super) async fn ensure_one_job_is_approved(
        &self,
        wave: &Wave,
        environments: &[(&String, Environment)],
    ) -> Result<()> {
        for (name, _) in environments.iter().filter(|(_, own)| own.has_reviewers() && self.layout == Layout::OneJob) {
            ensure!(
                !self.approvers(name).await?.is_empty(),
                "wave {} waits for the reviewers of `{name}`, who have not approved this job\n  fix: give the job that environment, or use the workflows that `fleetrun workflows` writes",
                wave.name
            );
        }
        Ok(())
    }

    /// GitHub does not say which job an approval was for, so one by the wrong person spoils the run.
    fn self_review(&self, job: &WaveJob, environment: &str, approvers: &[String]) -> Option<String> {
        let people = job.may_not_approve.get(environment)?;
        let own = approvers.iter().find(|login| people.contains(&login.to_lowercase()))?;
        Some(format!(
            "{own} approved a change that they merged or asked for, and {environment} prevents self-review; start the apply again, and have someone else approve it"
        ))
    }

    async fn approvers(&self, environment: &str) -> Result<Vec<String>> {
        let found = environments::approvers(&self.api, self.step.runner.run_id().run, environment).await;
        found.context("cannot find out who approved this run; the job needs `actions: read`")
    }

    fn wave_of(&self, job: &WaveJob) -> Result<&Wave> {
        let config = &self.fleet.config;
        config.wave_named(&job.wave).with_context(|| format!("there is no wave `{}`", job.wave))
    }
}
