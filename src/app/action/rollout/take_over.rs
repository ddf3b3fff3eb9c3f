//! Takes a wave from a run that still waits for its reviewers, so that they are asked once, for all that is due.

use anyhow::{Result, ensure};

use super::Rollout;
use crate::{
    app::action::output,
    report::workflows::jobs::{index_of, is_gate_of},
    rollout::{
        ledger::{Ledger, LedgerEvent},
        request::Trigger,
        wave::RunState,
    },
    system::{
        clock,
        github::{environments, runs},
        terminal,
    },
};

/// The jobs of one wave, in another run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Jobs {
    Waiting {
        have_any_run: bool,
    },
    /// Or about to run, or about to be recorded, or not known.
    Running,
}

impl Rollout<'_> {
    /// If the other run is applying, it keeps the wave, and starts the next run when it is done.
    pub(super) async fn take_over(&self, progress: &RunState, ledger: &mut Ledger, position: usize) -> Result<()> {
        let (wave, request, mut trial) = (&self.fleet.config.waves[position].name, &progress.request, ledger.clone());
        let standing =
            trial.set_aside_assignment(wave, clock::now()).filter(|_| request.origin.trigger != Trigger::WakeUp);
        let Some((run, standing)) = standing.and_then(|own| Some((own.run?, own))) else { return Ok(()) };
        let job = self.choose(progress, &mut trial, position)?.job;
        if job.units.is_empty()
            || request.is_plain() && !standing.is_withdrawn && job.adds_nothing_to(&standing, &trial)
        {
            return Ok(());
        }
        let record = |what: &str, event: fn(_) -> LedgerEvent<'static>| {
            let change = |ledger: &mut Ledger| {
                ledger.record(event(standing.id), clock::now());
                Ok(())
            };
            anyhow::Ok(self.update(&format!("{what} wave {wave} of run {run}"), change)?.0)
        };
        let mut jobs = self.jobs_of(run, wave).await;
        if jobs == Jobs::Running && runs::is_over(&self.api, run).await.unwrap_or(false) {
            *ledger = record("End", LedgerEvent::AssignmentOver)?;
            return Ok(());
        }
        // A new job would wait from the start again, and with frequent merges for ever.
        let environments = environments::verify(&self.api, &self.fleet.config.waves[position]).await?;
        if request.is_plain() && environments.iter().any(|(_, own)| own.wait_minutes > 0) {
            jobs = Jobs::Running;
        }
        if jobs != Jobs::Running {
            // A job that starts from here on reads this and does nothing. One that has read the ledger is running.
            *ledger = record("Withdraw", LedgerEvent::Withdrawn)?;
            jobs = self.jobs_of(run, wave).await;
        }
        let Jobs::Waiting { have_any_run } = jobs else {
            ensure!(
                request.is_plain(),
                "run {run} is applying wave {wave}\n  fix: start this run again when that one is done"
            );
            terminal::note(&format!("Run {run} is applying wave {wave}, and will start the next run."));
            return Ok(());
        };
        *ledger =
            record("Take over", if have_any_run { LedgerEvent::AssignmentOver } else { LedgerEvent::NeverStarted })?;
        match runs::cancel(&self.api, run).await {
            Ok(()) => terminal::print(&format!("Cancelled run {run}, which waited to apply less of wave {wave}.")),
            Err(error) => output::warn(&format!("Run {run} still waits, and will apply nothing: {error}")),
        }
    }

    async fn jobs_of(&self, run: u64, wave: &str) -> Jobs {
        let jobs = runs::jobs(&self.api, run, None).await.unwrap_or_default();
        let own = || jobs.iter().filter(|job| index_of(&job.name, wave).is_some());
        let gate = jobs.iter().filter(|job| is_gate_of(&job.name, wave));
        match own().chain(gate).any(runs::Job::is_waiting) && !own().any(runs::Job::is_running) {
            true => Jobs::Waiting { have_any_run: own().any(runs::Job::has_started) },
            false => Jobs::Running,
        }
    }
}
