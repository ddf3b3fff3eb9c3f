//! Carries out what `run::next` asks of the job that reserves a wave.

use anyhow::{Result, anyhow, bail};

use super::Rollout;
use crate::{
    app::{action::output, applied_configs::AppliedConfigs},
    model::id::UnitId,
    repo::{affected::Selection, config::Wave, fleet::Fleet},
    report::workflows::{
        WorkflowKind, WrittenWorkflow,
        jobs::{index_of, is_gate_of},
    },
    rollout::{
        ledger::due,
        request::RequestKind,
        run::{self, Action, Layout, OtherJobs, Preparer, Run, RunRefusal, WaveEnvironment},
        split,
        wave::{self, NextWave, RunState, WaveJob},
    },
    system::{
        clock,
        github::{environments, runs},
        terminal,
    },
};

impl Rollout<'_> {
    /// Sets the run's next job. Returns whether this wave or a later one has anything to do.
    pub(super) async fn prepare_wave(&self, state: &mut RunState, position: usize) -> Result<bool> {
        let mut fleet = self.fleet.clone();
        let mut job = WaveJob::new(&fleet.config.waves[position], self.step.runner.run_id());
        if state.is_applying() {
            let Some(reserved) = self.reserve(state, position).await? else {
                return Ok(false);
            };
            job = reserved;
            fleet = self.head()?;
        }
        let ledger = self.recorder.ledger();
        let kind = state.request.kind;
        let remaining =
            wave::remaining(&fleet, &ledger, kind, &self.filter, position, clock::now());
        let next = NextWave {
            fleet: &fleet,
            ledger: &ledger,
            position,
            remaining,
        };
        if !state.is_applying() {
            job.units = next.units_to_plan();
            if self.layout == Layout::Matrix {
                job.parts = split::over_jobs_that_plan(
                    &fleet,
                    &fleet.config.waves[position],
                    &job.units,
                    kind == RequestKind::Drift,
                );
            }
        }
        let configs =
            AppliedConfigs::load(&self.step.project, &ledger, &next.needed_as_applied(kind));
        job.wanted = next.wanted(&job.units, &configs.units());
        state.add_reviews(&job, &fleet, &ledger);
        state.next_job = Some(job).filter(WaveJob::is_needed);
        Ok(true)
    }

    async fn reserve(&self, state: &mut RunState, position: usize) -> Result<Option<WaveJob>> {
        let wave = &self.fleet.config.waves[position];
        let mut preparer = Preparer::new(state, self.step.runner.run_id(), self.layout, position);
        loop {
            let head = self.head()?;
            preparer.can_apply_the_head = self.can_apply(&head);
            let action = run::next(
                &head,
                &self.recorder.ledger(),
                Run::Preparer(&preparer),
                clock::now(),
            );
            match action {
                Action::Record(what, events) => {
                    self.recorder
                        .append_unless_changed(&self.subject(&what), &events)?;
                }
                Action::Reserve(what, events, reserved) => {
                    if self
                        .recorder
                        .append_unless_changed(&self.subject(&what), &events)?
                    {
                        preparer.note_reserved(reserved);
                    }
                }
                Action::CheckEnvironments => {
                    preparer.note_environments(self.environments_of(wave).await?)
                }
                Action::LookAtRun(run) => {
                    let jobs = self.jobs_of(run, &wave.name).await;
                    preparer.note_other_jobs(&self.recorder.ledger(), run, &wave.name, jobs);
                }
                Action::DecideRemovals(removed) => {
                    let to_destroy = self.decide_removals(state, &head, wave, &removed)?;
                    preparer.note_removals(&removed, &to_destroy);
                }
                Action::CancelRun(run) => {
                    self.cancel(run, &wave.name).await?;
                    preparer.note_cancelled();
                }
                Action::HandOver(job) => return Ok(job),
                Action::Refuse(refusal) => return Err(error_of(&refusal, &wave.name)),
                _ => bail!("a job that keeps the ledger cannot run the tool"),
            }
        }
    }

    /// Whether this run's workflow has the jobs, variables and secrets that `head` needs.
    fn can_apply(&self, head: &Fleet) -> bool {
        let jobs_of = |fleet: &Fleet| -> Vec<_> {
            fleet
                .config
                .waves
                .iter()
                .map(|wave| (wave.name.clone(), wave.environment.clone()))
                .collect()
        };
        let workflow_of = |fleet| WrittenWorkflow::read(fleet, WorkflowKind::Apply);
        jobs_of(head) == jobs_of(&self.fleet)
            && (self.layout == Layout::OneJob
                || workflow_of(head).means_the_same_as(&workflow_of(&self.fleet)))
    }

    async fn environments_of(&self, wave: &Wave) -> Result<Vec<WaveEnvironment>> {
        let mut all = Vec::new();
        for (name, rules) in environments::verify(&self.api, wave).await? {
            let may_be_approved = self.layout == Layout::OneJob && rules.has_reviewers();
            let is_approved = may_be_approved && !self.approvers(name).await?.is_empty();
            all.push(WaveEnvironment {
                name: name.clone(),
                rules,
                is_approved,
            });
        }
        Ok(all)
    }

    async fn jobs_of(&self, run: u64, wave: &str) -> OtherJobs {
        let jobs = runs::jobs(&self.api, run, None).await.unwrap_or_default();
        let of_the_wave = || {
            jobs.iter()
                .filter(|job| index_of(&job.name, wave).is_some())
        };
        let gate = jobs.iter().filter(|job| is_gate_of(&job.name, wave));
        if of_the_wave().chain(gate).any(runs::Job::is_waiting)
            && !of_the_wave().any(runs::Job::is_running)
        {
            return OtherJobs::Waiting {
                have_any_run: of_the_wave().any(runs::Job::has_started),
            };
        }
        if runs::is_over(&self.api, run).await.unwrap_or(false) {
            return OtherJobs::Over;
        }
        terminal::note(&format!(
            "Run {run} is applying wave {wave}, and will start the next run."
        ));
        OtherJobs::Running
    }

    /// Records the units that need no job, and returns the others.
    fn decide_removals(
        &self,
        state: &mut RunState,
        head: &Fleet,
        wave: &Wave,
        removed: &Selection,
    ) -> Result<Vec<UnitId>> {
        let ledger = self.recorder.ledger().clone();
        let configs = AppliedConfigs::load(
            &self.step.project,
            &ledger,
            due::removed(head, &ledger).keys(),
        );
        let removal = state.decide_removals(head, &ledger, &configs.units(), removed);
        let mut decided = removal.not_destroyed;
        decided.extend(
            configs
                .not_found
                .iter()
                .filter(|outcome| removed.contains_key(&outcome.id))
                .cloned(),
        );
        self.record_decided("Record removed units", state, &decided)?;
        state.has_progressed |= !decided.is_empty();
        state.add_outcomes(&wave.name, decided);
        Ok(removal.to_destroy)
    }

    async fn cancel(&self, run: u64, wave: &str) -> Result<()> {
        match runs::cancel(&self.api, run).await {
            Ok(()) => terminal::print(&format!(
                "Cancelled run {run}, which waited to apply less of wave {wave}."
            )),
            Err(error) => output::warn(&format!(
                "Run {run} still waits, and will apply nothing: {error}"
            )),
        }
    }
}

fn error_of(refusal: &RunRefusal, wave: &str) -> anyhow::Error {
    match refusal {
        RunRefusal::WorkflowChanged => anyhow!(
            "a newer commit has changed the waves or the workflow, so this run cannot go on\n  fix: see the run of that commit"
        ),
        RunRefusal::WaveIsBeingApplied(run) => {
            anyhow!(
                "run {run} is applying wave {wave}\n  fix: start this run again when that one is done"
            )
        }
        RunRefusal::NotApproved(environment) => anyhow!(
            "wave {wave} waits for the reviewers of `{environment}`, who have not approved this job\n  fix: give the job that environment, or use the workflows that `fleetrun workflows` writes"
        ),
    }
}
