//! Takes in what the jobs of one wave did, and records it.

use anyhow::Result;
use futures_util::{StreamExt, stream};

use super::{Layout, Rollout};
use crate::{
    formats::v1::artifacts::{ProgressFile, ResultFile},
    model::{
        id::UnitId,
        outcome::{Diagnostic, Outcome, Status},
        reason::Reason,
    },
    report::workflows,
    rollout::{
        applied::AppliedBy,
        history::{Actor, HistoryEvent},
        job::WaveRun,
        ledger::{Ending, JobsEnd, Ledger, LedgerEvent, SeenCommit},
        reconcile::Wait,
        result::{self, UnitResult, WaveResults},
        wave::{RunState, WaveJob},
    },
    system::{
        clock,
        github::{artifacts::DOWNLOADS_AT_ONCE, environments, runs},
        secrets, terminal,
    },
};

impl Rollout<'_> {
    /// One for each job of the wave that `progress` prepared, from the artifact of that `name`.
    pub(super) async fn download_results(&self, name: &str, progress: &RunState) -> Result<Vec<Result<ResultFile>>> {
        let Some(job) = &progress.next_job else { return Ok(Vec::new()) };
        let artifacts = &self.artifacts()?;
        let listed = &artifacts.list().await?;
        let download = |index| async move {
            let bytes = artifacts.latest(listed, &ResultFile::artifact_prefix(name, index), ResultFile::NAME).await?;
            ResultFile::read(&bytes, &self.step.commit)
        };
        Ok(stream::iter(0..job.count()).map(download).buffered(DOWNLOADS_AT_ONCE).collect().await)
    }

    /// Returns whether another run has taken the wave over.
    pub(super) async fn collect(&self, file: &mut ProgressFile, results: Vec<Result<ResultFile>>) -> Result<bool> {
        let progress = &mut file.progress;
        let Some(job) = progress.next_job.take() else { return Ok(false) };
        let (mut all, mut missing) = (ResultFile::default(), Vec::new());
        for (index, result) in results.into_iter().enumerate() {
            result.map_or_else(|cause| missing.push((index, cause)), |result| all.extend(result));
        }
        let ledger = self.branch.read()?;
        let is_superseded = job.is_superseded(&ledger);
        let has_trouble = !missing.is_empty() || all.results.units.iter().any(|unit| unit.outcome.fails_the_run(true));
        let jobs = if has_trouble { self.own_jobs(&job).await } else { None };
        let own = |index: Option<usize>| {
            let is_own = move |found| index.is_none_or(|index| index == found);
            let wave = &job.wave;
            jobs.iter().flatten().filter(move |own| workflows::jobs::index_of(&own.name, wave).is_some_and(is_own))
        };
        let is_declined = all.results.is_declined
            || own(None).any(|own| own.is_cancelled(self.fleet.config.github.apply_timeout_minutes));
        let (mut end, mut unrecorded) = (if is_declined { JobsEnd::Declined } else { JobsEnd::Reported }, Vec::new());
        for (index, cause) in missing {
            let (part, never_started) =
                (job.part(index), jobs.is_some() && !own(Some(index)).any(runs::Job::has_started));
            let declined = Reason::Waiting(Wait::Declined(job.wave.clone()).to_string());
            let left = part.left(&ledger, if is_superseded { &Reason::Superseded } else { &declined });
            if never_started {
                all.results.extend(left);
            } else if is_superseded {
                unrecorded.extend(result::outcomes(left.units));
            } else {
                unrecorded.extend(missing_result(&part, &cause));
            }
            end = if never_started || end == JobsEnd::Declined { JobsEnd::Declined } else { JobsEnd::Lost };
        }
        progress.held_id = all.held_id().or(progress.held_id.take());
        progress.first_assignment = progress.first_assignment.or(job.assignment);
        progress.has_progressed |=
            all.results.health.is_some() || all.results.units.iter().any(|unit| Ending::of(unit).is_some());
        let is_superseded = progress.is_applying()
            && job.is_superseded(&self.record_wave(progress, &job, (&all.results, &unrecorded), end, &ledger).await?);
        unrecorded.extend(result::outcomes(all.results.units));
        progress.add_outcomes(&job.wave, unrecorded);
        file.outputs.extend(all.outputs);
        Ok(is_superseded)
    }

    /// The jobs of this run. `None` if GitHub cannot say, and then a job without a result may have done anything.
    async fn own_jobs(&self, job: &WaveJob) -> Option<Vec<runs::Job>> {
        if self.layout == Layout::OneJob || job.assignment.is_none() {
            return None;
        }
        let jobs = runs::jobs(&self.api, self.step.runner.run_id().run, Some(job.attempt)).await;
        jobs.ok().filter(|jobs| !jobs.is_empty())
    }

    async fn record_wave(
        &self,
        progress: &RunState,
        job: &WaveJob,
        (results, unrecorded): (&WaveResults, &[Outcome]),
        end: JobsEnd,
        before: &Ledger,
    ) -> Result<Ledger> {
        let has_run = results.units.iter().any(|unit| unit.applied.is_some() || unit.outcome.status == Status::Failed);
        let (run, approver) =
            (self.step.runner.run_id().run, if has_run { self.approver(job, before).await } else { None });
        let applied_by = &|id: &UnitId| {
            let pulls = progress.reviewed.get(id).map(|reviews| reviews.pulls.clone()).unwrap_or_default();
            AppliedBy { run, pulls, approver: approver.clone() }
        };
        let run = WaveRun { applied_by, held_id: progress.held_id.as_ref() };
        let event = |result: &UnitResult| {
            let id = &result.outcome.id;
            let sequence = results.sequences.get(id).or(job.assigned_at.get(id))?;
            let commit = before.commit(*sequence).and_then(|seen| seen.commit.clone());
            let AppliedBy { pulls, approver, .. } = applied_by(id);
            let actor = Actor { pulls, approver, ..self.actor(progress, before.commit(*sequence)) };
            let event = HistoryEvent::of_result(result, commit, before, actor, clock::now())?;
            Some(secrets::scrubbed(HistoryEvent { wave: Some(job.wave.clone()), ..event }))
        };
        let lost = unrecorded.iter().map(|outcome| outcome.clone().into()).collect::<Vec<UnitResult>>();
        let events: Vec<HistoryEvent> = results.units.iter().chain(&lost).filter_map(event).collect();
        let record = |ledger: &mut Ledger| {
            if self.layout == Layout::Matrix && job.assignment.is_some() && !job.is_superseded(ledger) {
                ledger.record(LedgerEvent::JobsEnded { wave: &job.wave, how: end }, clock::now());
            }
            job.record(ledger, results, &run, clock::now());
            Ok(())
        };
        Ok(self.update_with(&format!("Record wave {}", job.wave), &events, record)?.0)
    }

    /// A run that started by itself acts for whoever merged the commit.
    pub(super) fn actor(&self, progress: &RunState, commit: Option<&SeenCommit>) -> Actor {
        let name = progress.request.origin.human().cloned().or_else(|| commit?.pushed_by.clone());
        Actor { name, run: self.step.runner.run_url(), ..Actor::default() }
    }

    /// What was applied must be recorded even if this is not known.
    async fn approver(&self, job: &WaveJob, ledger: &Ledger) -> Option<String> {
        let wave = self.fleet.config.wave_named(&job.wave)?;
        if wave.gate.is_some() {
            return ledger.approvals.get(&wave.name)?.by.clone();
        }
        let found = environments::approvers(&self.api, self.step.runner.run_id().run, wave.environment.as_ref()?).await;
        found.map_err(|error| terminal::note(&format!("The approver is not known: {error}"))).ok()?.into_iter().next()
    }
}

/// A job that reported nothing fails the run. The ledger counts no failure for it, since it may never have started.
fn missing_result(job: &WaveJob, cause: &anyhow::Error) -> Vec<Outcome> {
    let error = Diagnostic::new(
        format!("no result from wave {}: {cause:#}", job.wave),
        "Its job was cancelled, lost its runner or failed early.\nfix: see that job's log; these units stay due for the next run",
    );
    let ids: Vec<_> = if job.units.is_empty() { job.wanted.keys().collect() } else { job.units.keys().collect() };
    ids.into_iter().map(|id| Outcome::failed(id.clone(), error.clone())).collect()
}
