//! Between two waves: records what the last one did, and assigns the next one its units.

use std::{collections::BTreeSet, ops::ControlFlow};

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::Rollout;
use crate::{
    app::{Exit, applied_configs::AppliedConfigs, driver::rollout::decide},
    formats::v1::artifacts::{ProgressFile, ResultFile},
    model::{
        id::UnitId,
        outcome::{Diagnostic, Outcome},
    },
    repo::{config::Wave, fleet::Fleet},
    rollout::{
        applied::AppliedBy,
        job,
        job::WaveRun,
        ledger::{Ledger, LedgerEvent, due},
        reconcile::{Batching, Decisions, Failures, Request, Scope, Wait},
        removal, result,
        result::WaveResults,
        run_results::not_run,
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
        let (progress, mut is_superseded) = (&mut file.progress, false);
        if let Some((job, result)) = progress.next_job.take().zip(result) {
            let (result, cause) =
                result.map_or_else(|cause| (ResultFile::of([]), Some(cause)), |result| (result, None));
            progress.held_id = result.held_id().or(progress.held_id.take());
            progress.first_assignment = progress.first_assignment.or(job.assignment);
            if progress.is_applying() {
                is_superseded = job.is_superseded(&self.record_wave(progress, &job, &result.results).await?);
            }
            progress.add_outcomes(
                &job.wave,
                match cause {
                    None => result::outcomes(result.results.units),
                    Some(_) if is_superseded => wave::superseded(&job.units).collect(),
                    Some(cause) => missing_result(&job, &cause),
                },
            );
            file.outputs.extend(result.outputs);
        }
        let (mut ledger, mut failure) = (self.branch.read()?, None);
        if progress.is_applying() {
            self.record_moves(progress, &mut ledger)?;
            failure = self.publish_variables(&ledger).await.err();
        }
        let mut goes_on = false;
        if position < self.fleet.config.waves.len() && !is_superseded && failure.is_none() {
            match self.prepare_wave(progress, &mut ledger, position).await {
                Ok(has_work) => goes_on = has_work,
                Err(error) => failure = Some(error),
            }
        }
        if !goes_on && progress.is_applying() && !is_superseded {
            self.add_waiting_units(progress, &mut ledger)?;
        }
        let exit =
            self.report(progress, &ledger, position, !goes_on, failure.map(|error| format!("{error:#}"))).await?;
        Ok(if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(exit) })
    }

    async fn record_wave(&self, progress: &Progress, job: &WaveJob, results: &WaveResults) -> Result<Ledger> {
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
        let run = WaveRun { applied_by, held_id: progress.held_id.as_ref() };
        let record = |ledger: &mut Ledger| {
            job.record(ledger, results, &run, clock::now());
            Ok(())
        };
        Ok(self.update(&format!("Record wave {}", job.wave), record)?.0)
    }

    /// A removal that was left open turns out to be a move once the unit that has its state is applied.
    fn record_moves(&self, progress: &mut Progress, ledger: &mut Ledger) -> Result<()> {
        let open: Vec<&mut Outcome> =
            progress.outcomes.iter_mut().filter(|outcome| removal::is_open(outcome)).collect();
        let configs = AppliedConfigs::load(&self.step.project, ledger, open.iter().map(|outcome| &outcome.id));
        let moved = removal::moved(&*self.head(ledger)?, &configs.units(), ledger, &Default::default());
        for outcome in open {
            let new = moved.iter().find(|new| new.id == outcome.id);
            new.into_iter().for_each(|new| *outcome = Outcome { wave: outcome.wave.take(), ..new.clone() });
        }
        if !moved.is_empty() {
            let record = |ledger: &mut Ledger| {
                job::record_decided(ledger, &moved, clock::now());
                Ok(())
            };
            *ledger = self.update("Record moved units", record)?.0;
        }
        Ok(())
    }

    /// Returns whether this wave or a later one has anything to do.
    async fn prepare_wave(&self, progress: &mut Progress, ledger: &mut Ledger, position: usize) -> Result<bool> {
        let wave = &self.fleet.config.waves[position];
        let (mut job, mut decided, mut has_work) = match progress.is_applying() {
            true => self.assign(progress, &mut ledger.clone(), position)?,
            false => {
                let (job, decided) = self.next_job(&self.fleet, ledger, progress, position, &Decisions::default());
                (job, decided, true)
            }
        };
        if progress.is_applying() && !(job.units.is_empty() && decided.is_empty()) {
            if !job.units.is_empty() {
                self.ensure_gate_passed(wave).await?;
            }
            let assign = |ledger: &mut Ledger| self.assign(progress, ledger, position);
            (*ledger, (job, decided, has_work)) = self.update(&format!("Begin wave {}", wave.name), assign)?;
            let head = self.head(ledger)?;
            let reviews =
                job.assigned_at.iter().map(|(id, at)| (id.clone(), progress.reviews_of(&head, ledger, id, *at)));
            progress.reviewed.extend(reviews.collect_vec());
        }
        progress.add_outcomes(&wave.name, decided);
        progress.next_job = Some(job).filter(|job| has_work && !(job.units.is_empty() && job.wanted.is_empty()));
        Ok(has_work)
    }

    /// Gives the wave's job what `reconcile` offers. Also returns the outcomes of the units that need no job, and
    /// whether this wave or a later one has anything to do.
    fn assign(
        &self,
        progress: &Progress,
        ledger: &mut Ledger,
        position: usize,
    ) -> Result<(WaveJob, Vec<Outcome>, bool)> {
        let (head, now) = (self.head(ledger)?, clock::now());
        ensure!(
            head.config.gates() == self.fleet.config.gates(),
            "a newer commit has changed the waves, so this run's workflow cannot go on\n  fix: see the run of that commit"
        );
        let standing = ledger.set_aside_assignment(&head.config.waves[position].name, now);
        let decisions = self.decide(&head, ledger, progress, position);
        let (mut job, decided) = self.next_job(&head, ledger, progress, position, &decisions);
        job::record_decided(ledger, &decided, now);
        let wave::Request { only, allow_destroy, accept, .. } = &progress.request;
        let is_plain = only.is_empty() && !allow_destroy && accept.is_none();
        job.assign_unless_covered(
            ledger,
            standing,
            is_plain,
            only.is_empty().then(|| self.step.runner.run_id().run),
            now,
        );
        let mut offers = decisions.offers.iter().chain(&decisions.removals);
        let has_work = !job.units.is_empty() || offers.any(|offer| offer.wave > position) || !decided.is_empty();
        Ok((job, decided, has_work))
    }

    /// The units that a manual run names are asked for from the wave at `position` on.
    fn decide(&self, head: &Fleet, ledger: &mut Ledger, progress: &Progress, position: usize) -> Decisions {
        let named = (!self.filter.is_everything()).then(|| due::or_named(head, ledger, &self.filter, |_| true));
        let scope = named.as_ref().map_or(Scope::Due, Scope::Named);
        let mut requested = scope.named().clone();
        requested.retain(|id, _| head.units.get(id).is_some_and(|unit| unit.wave >= Some(position)));
        ledger.record(LedgerEvent::Step { head, requested: scope.named() }, clock::now());
        ledger.record(LedgerEvent::Requested(&requested), clock::now());
        let first_assignment = progress.first_assignment.unwrap_or(ledger.next_assignment());
        let (failures, batching) = (Failures::Retry, Batching::LeftToTheJob);
        decide(head, ledger, Request { scope, first_assignment, failures, batching, ..Request::of_a_reader(ledger) })
    }

    /// Those that only wait for this run's failures are left out, since the report lists their waves as not started.
    fn add_waiting_units(&self, progress: &mut Progress, ledger: &mut Ledger) -> Result<()> {
        let head = self.head(ledger)?;
        let decisions = self.decide(&head, ledger, progress, head.config.waves.len());
        let has_failed = progress.outcomes.iter().any(|outcome| outcome.fails_the_run(true));
        let reported: BTreeSet<UnitId> = progress.outcomes.iter().map(|outcome| outcome.id.clone()).collect();
        for (id, selected) in due::or_named(&head, ledger, &self.filter, |_| true) {
            let is_telling = |wait: &Wait| match wait {
                Wait::Frozen(..) | Wait::Paused { .. } => true,
                Wait::Excluded => false,
                _ => !has_failed,
            };
            if !reported.contains(&id) && decisions.waits.get(&id).is_some_and(is_telling) {
                let wave = &head.config.waves[due::wave_of(&head, head.units.get(&id), ledger.get(&id))];
                progress.add_outcomes(&wave.name, vec![not_run(&head, &id, &selected, &decisions, None)]);
            }
        }
        Ok(())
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
    fn next_job(
        &self,
        fleet: &Fleet,
        ledger: &Ledger,
        progress: &Progress,
        position: usize,
        decisions: &Decisions,
    ) -> (WaveJob, Vec<Outcome>) {
        let remaining = wave::remaining(fleet, ledger, progress.request.kind, &self.filter, position, clock::now());
        let next = NextWave { fleet, ledger, progress, position, remaining };
        let configs = AppliedConfigs::load(&self.step.project, ledger, &next.needed_as_applied());
        next.job(decisions, &configs.units(), &configs.not_found, self.step.runner.run_id().attempt)
    }
}

/// A job that reported nothing fails the run. The ledger counts no failure for it, since it may never have started.
fn missing_result(job: &WaveJob, cause: &anyhow::Error) -> Vec<Outcome> {
    let error = Diagnostic::new(
        format!("no result from wave {}: {cause:#}", job.wave),
        "Its job was rejected, cancelled or failed early.\nfix: see that job, and re-run it; the next merge picks these units up too",
    );
    let ids: Vec<_> = if job.units.is_empty() { job.wanted.keys().collect() } else { job.units.keys().collect() };
    ids.into_iter().map(|id| Outcome::failed(id.clone(), error.clone())).collect()
}
