//! Between two waves: records what the last one did, and assigns the next one its units.

use std::{mem, ops::ControlFlow};

use anyhow::{Result, ensure};

use super::Rollout;
use crate::{
    app::{Exit, applied_configs::AppliedConfigs},
    formats::v1::artifacts::{ProgressFile, ResultFile},
    model::{
        cause::Cause,
        id::UnitId,
        outcome::{Diagnostic, Outcome},
    },
    repo::config::Wave,
    rollout::{
        applied::AppliedBy,
        ledger::{Ledger, Superseded, WaveRun},
        removal, result,
        result::WaveResults,
        wave,
        wave::{NextWave, Progress, WaveJob},
    },
    system::{clock, github::environments, terminal},
};

impl Rollout<'_> {
    /// `position` is the next wave's, and past the last at the end. Breaks when the rollout is over.
    pub(super) async fn prepare(
        &self,
        file: &mut ProgressFile,
        result: Option<Result<ResultFile>>,
        position: usize,
    ) -> Result<ControlFlow<Exit>> {
        let (progress, mut is_stopped) = (&mut file.progress, false);
        if let Some((job, result)) = progress.next_job.take().zip(result) {
            let result = result.unwrap_or_else(|cause| missing_result(&job, &cause));
            progress.held_id = result.held_id();
            if progress.is_applying() {
                self.record_wave(progress, &job, &result.results).await?;
                is_stopped = result.results.units.iter().any(|unit| wave::stops_later_waves(&unit.outcome));
            }
            progress.add_outcomes(&job.wave, result::outcomes(result.results.units));
            file.outputs.extend(result.outputs);
        }
        let (mut ledger, mut failure) = (self.branch.read()?, None);
        if progress.is_applying() {
            self.record_moves(progress, &mut ledger)?;
            failure = self.publish_variables(&ledger).await.err();
        }
        let wave = self.fleet.config.waves.get(position).filter(|_| !is_stopped && failure.is_none());
        if let Some(wave) = wave {
            match self.assign(progress, &mut ledger, wave, position).await {
                Ok(assigned) => is_stopped = assigned.is_err(),
                Err(error) => failure = Some(error),
            }
        }
        let is_over = wave.is_none() || is_stopped || failure.is_some();
        let exit = self.report(progress, &ledger, position, is_over, failure.map(|error| format!("{error:#}"))).await?;
        Ok(if is_over { ControlFlow::Break(exit) } else { ControlFlow::Continue(()) })
    }

    async fn record_wave(&self, progress: &Progress, job: &WaveJob, results: &WaveResults) -> Result<()> {
        let run = self.step.runner.run_id().run;
        let gate = self
            .fleet
            .config
            .waves
            .iter()
            .find(|wave| wave.name == job.wave)
            .and_then(|wave| wave.environment.as_ref());
        let approver = match gate.filter(|_| results.units.iter().any(|unit| unit.applied.is_some())) {
            Some(gate) => environments::approver(&self.api, run, gate).await,
            None => Ok(None),
        };
        // What was applied must be recorded even so.
        let approver = approver
            .map_err(|error| terminal::note(&format!("The approver is not known: {error}")))
            .unwrap_or_default();
        let applied_by = &|id: &UnitId| {
            let pulls = progress.reviewed.get(id).map(|reviews| reviews.pulls.clone()).unwrap_or_default();
            AppliedBy { run, pulls, approver: approver.clone() }
        };
        let run = WaveRun {
            assignment: job.assignment,
            commits: &progress.commits,
            applied_by,
            held_id: progress.held_id.as_ref(),
        };
        let record = |ledger: &mut Ledger| {
            ledger.record_wave(results, &run, clock::now());
            Ok(())
        };
        self.update(&format!("Record wave {}", job.wave), record).map(drop)
    }

    /// A removal that was left open turns out to be a move once the unit that has its state is applied.
    fn record_moves(&self, progress: &mut Progress, ledger: &mut Ledger) -> Result<()> {
        let open: Vec<&mut Outcome> =
            progress.outcomes.iter_mut().filter(|outcome| removal::is_open(outcome)).collect();
        let configs = AppliedConfigs::load(&self.step.project, ledger, open.iter().map(|outcome| &outcome.id));
        let moved = removal::moved(&self.fleet, &configs.units(), ledger, &Default::default());
        for outcome in open {
            let new = moved.iter().find(|new| new.id == outcome.id);
            new.into_iter().for_each(|new| *outcome = Outcome { wave: outcome.wave.take(), ..new.clone() });
        }
        if !moved.is_empty() {
            let record = |ledger: &mut Ledger| {
                ledger.record_decided(&moved, clock::now());
                Ok(())
            };
            *ledger = self.update("Record moved units", record)?.0;
        }
        Ok(())
    }

    async fn assign(
        &self,
        progress: &mut Progress,
        ledger: &mut Ledger,
        wave: &Wave,
        position: usize,
    ) -> Result<Result<(), Superseded>> {
        let (mut job, mut decided) = self.next_job(progress, ledger, position);
        if progress.is_applying() && !(job.units.is_empty() && decided.is_empty()) {
            if !job.units.is_empty() {
                self.ensure_gate_passed(wave).await?;
            }
            let assign = |ledger: &mut Ledger| {
                let (mut job, mut decided) = self.next_job(progress, ledger, position);
                ledger.record_decided(&decided, clock::now());
                if !job.units.is_empty() {
                    match ledger.assign(&self.fleet, &progress.at, &wave.name, &job.units, clock::now()) {
                        Ok(assignment) => job.assignment = Some(assignment),
                        Err(Superseded) => decided.extend(wave::superseded(&mem::take(&mut job.units))),
                    }
                }
                Ok((job, decided))
            };
            (*ledger, (job, decided)) = self.update(&format!("Begin wave {}", wave.name), assign)?;
        }
        let is_superseded = decided.iter().any(|outcome| outcome.cause == Some(Cause::Superseded));
        progress.add_outcomes(&wave.name, decided);
        progress.next_job = Some(job).filter(|job| !(is_superseded || job.units.is_empty() && job.wanted.is_empty()));
        Ok(if is_superseded { Err(Superseded) } else { Ok(()) })
    }

    /// One job cannot wait at a gate half-way, so it must have passed it before it started.
    async fn ensure_gate_passed(&self, wave: &Wave) -> Result<()> {
        let Some(gate) = wave.environment.as_ref().filter(|_| self.is_one_job) else { return Ok(()) };
        let run = self.step.runner.run_id().run;
        ensure!(
            !environments::verify(&self.api, wave).await?
                || environments::approver(&self.api, run, gate).await?.is_some(),
            "wave {} waits for the reviewers of `{gate}`, who have not approved this job\n  fix: give the job that environment, or use the workflows that `fleetrun workflows` writes",
            wave.name
        );
        Ok(())
    }

    /// Also returns the outcomes of the wave's units that need no job.
    fn next_job(&self, progress: &Progress, ledger: &Ledger, position: usize) -> (WaveJob, Vec<Outcome>) {
        let next = NextWave::new(&self.fleet, ledger, progress, &self.filter, position);
        let configs = AppliedConfigs::load(&self.step.project, ledger, &next.needed_as_applied());
        next.job(&configs.units(), &configs.not_found, self.step.runner.run_id().attempt)
    }
}

/// A job that reported nothing has failed.
fn missing_result(job: &WaveJob, cause: &anyhow::Error) -> ResultFile {
    let error = Diagnostic::new(
        format!("no result from wave {}: {cause:#}", job.wave),
        "Its job was rejected, cancelled or failed early.\nfix: see that job, and re-run it; the next merge picks these units up too",
    );
    let ids: Vec<_> = if job.units.is_empty() { job.wanted.keys().collect() } else { job.units.keys().collect() };
    ResultFile::of(ids.into_iter().map(|id| Outcome::failed(id.clone(), error.clone())))
}
