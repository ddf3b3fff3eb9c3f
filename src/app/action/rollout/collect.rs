//! Takes in what the jobs of one wave did, and records it.

use anyhow::Result;
use futures_util::{StreamExt, stream};
use itertools::Itertools;

use super::Rollout;
use crate::{
    app::picks,
    formats::artifacts::{self, ResultFile, RunStateFile},
    model::{
        id::UnitId,
        outcome::{Diagnostic, Outcome, Status},
        reason::Reason,
    },
    report::workflows::jobs::index_of,
    rollout::{
        applied::AppliedBy,
        history::{Actor, EventKind, HistoryEvent},
        job::{EndedJobs, JobReport, JobResults},
        ledger::{JobsEnd, Ledger, SeenCommit, UnitEvent},
        result::UnitResult,
        run::Layout,
        wave::{RunState, WaveJob},
    },
    system::{
        clock,
        github::{artifacts::DOWNLOADS_AT_ONCE, environments, runs},
        secrets,
        store::Entry,
        terminal,
    },
};

impl Rollout<'_> {
    /// A result for each job of the wave that `state` prepared. `name` is that of the artifact that holds `state`.
    pub(super) async fn download_results(
        &self,
        name: &str,
        state: &RunState,
    ) -> Result<Vec<Result<ResultFile>>> {
        let Some(job) = &state.next_job else {
            return Ok(Vec::new());
        };
        let artifacts = &self.artifacts()?;
        let listed = &artifacts.list().await?;
        let download = |index| async move {
            let bytes = artifacts
                .latest(
                    listed,
                    &ResultFile::artifact_prefix(name, index),
                    ResultFile::NAME,
                )
                .await?;
            ResultFile::read(&bytes, &self.step.commit)
        };
        Ok(stream::iter(0..job.count())
            .map(download)
            .buffered(DOWNLOADS_AT_ONCE)
            .collect()
            .await)
    }

    /// Returns whether another run has taken the wave over.
    pub(super) async fn collect(
        &self,
        file: &mut RunStateFile,
        results: Vec<Result<ResultFile>>,
    ) -> Result<bool> {
        let state = &mut file.state;
        let Some(job) = state.next_job.take() else {
            return Ok(false);
        };
        let is_replaced = job.is_replaced(&self.recorder.ledger());
        let has_trouble = |result: &Result<ResultFile>| match result {
            Ok(file) => file
                .results
                .units
                .iter()
                .any(|unit| unit.outcome.fails_the_run(true)),
            Err(_) => true,
        };
        let jobs = if results.iter().any(has_trouble) {
            self.jobs_on_github(&job).await
        } else {
            None
        };

        let mut reports = Vec::new();
        let mut units = Vec::new();
        for (index, result) in results.into_iter().enumerate() {
            let part = job.part(index);
            let has_started = |other: &runs::Job| {
                index_of(&other.name, &job.wave) == Some(index) && other.has_started()
            };
            let may_have_started = jobs
                .as_ref()
                .is_none_or(|jobs| jobs.iter().any(has_started));
            match result {
                Ok(ResultFile { results, outputs }) => {
                    file.outputs.extend(outputs);
                    state.has_progressed |= results.has_progressed();
                    units.extend(results.units.iter().cloned());
                    reports.push(JobReport::Results(results));
                }
                Err(cause) => {
                    if is_replaced {
                        units.extend(JobResults::of_a_refusal(&part, &Reason::Superseded).units);
                    } else if may_have_started {
                        units.extend(missing_results(&part, &cause));
                    } else {
                        units.extend(
                            JobResults::of_a_refusal(&part, &Reason::Declined(job.wave.clone()))
                                .units,
                        );
                    }
                    reports.push(if may_have_started {
                        JobReport::Lost
                    } else {
                        JobReport::NeverStarted
                    });
                }
            }
        }
        state.held_id = artifacts::held_id(units.iter()).or(state.held_id.take());
        if state.is_applying() {
            let timeout = self.fleet.config.github.apply_timeout_minutes;
            let is_cancelled = |other: &runs::Job| {
                index_of(&other.name, &job.wave).is_some() && other.is_cancelled(timeout)
            };
            self.record_wave(
                state,
                &job,
                &reports,
                &units,
                jobs.iter().flatten().any(is_cancelled),
            )
            .await?;
        }
        state.add_outcomes(
            &job.wave,
            units.into_iter().map(|unit| unit.outcome).collect(),
        );
        Ok(job.is_replaced(&self.recorder.ledger()))
    }

    /// The jobs of this run. `None` if GitHub cannot say, and then a job without a result may have done anything.
    async fn jobs_on_github(&self, job: &WaveJob) -> Option<Vec<runs::Job>> {
        if self.layout == Layout::OneJob || job.reservation.is_none() {
            return None;
        }
        let jobs = runs::jobs(&self.api, self.step.runner.run_id().run, Some(job.attempt)).await;
        jobs.ok().filter(|jobs| !jobs.is_empty())
    }

    async fn record_wave(
        &self,
        state: &RunState,
        job: &WaveJob,
        reports: &[JobReport],
        units: &[UnitResult],
        is_cancelled: bool,
    ) -> Result<()> {
        let mut reported = reports
            .iter()
            .filter_map(JobReport::results)
            .flat_map(|results| &results.units);
        let has_run =
            reported.any(|unit| unit.applied.is_some() || unit.outcome.status == Status::Failed);
        let approver = if has_run {
            self.approver(job).await
        } else {
            None
        };
        let applied_by = &|id: &UnitId| AppliedBy {
            run: self.step.runner.run_id().run,
            pulls: state
                .reviewed
                .get(id)
                .map(|reviews| reviews.pulls.clone())
                .unwrap_or_default(),
            approver: approver.clone(),
        };
        let ended = EndedJobs {
            job,
            reports,
            is_cancelled,
            layout: self.layout,
            applied_by,
            held_id: state.held_id.as_ref(),
        };
        let review = self.review_of(&ended, state, approver.clone()).await;
        self.make_picked_commits(reports);
        self.recorder.append_entry(|ledger| {
            Ok(Entry {
                what: self.subject(&format!("Record wave {}", job.wave)),
                events: ended.events(ledger, clock::now()),
                history: review
                    .iter()
                    .cloned()
                    .chain(
                        units
                            .iter()
                            .filter_map(|unit| self.history_of(unit, &ended, state, ledger)),
                    )
                    .collect(),
            })
        })
    }

    /// The jobs cannot push the commits that they have picked. This job makes the same ones, for the ledger to keep.
    fn make_picked_commits(&self, reports: &[JobReport]) {
        let ledger = self.recorder.ledger();
        let events = reports
            .iter()
            .filter_map(JobReport::results)
            .flat_map(|results| &results.events);
        let started = events.filter(|job_event| matches!(job_event.event, UnitEvent::Started(_)));
        let recipes = started.filter_map(|started| {
            Some((
                started.attempt.commit,
                ledger.get(&started.unit)?.picks_in(started.attempt),
            ))
        });
        for (base, picked) in recipes.filter(|(_, picked)| !picked.is_empty()).unique() {
            if let Err(error) = picks::commit(&self.step.project, &ledger, base, &picked) {
                terminal::note(&format!(
                    "warning: the commit that was applied is not kept: {error:#}"
                ));
            }
        }
    }

    /// For the log: who has rejected or cancelled the jobs, or has approved them in the wave's `environment`.
    async fn review_of(
        &self,
        ended: &EndedJobs<'_>,
        state: &RunState,
        approver: Option<String>,
    ) -> Option<HistoryEvent> {
        let job = ended.job;
        let wave = self.fleet.config.wave_named(&job.wave)?;
        let event = |kind, name, at| {
            let actor = Actor {
                name,
                run: self.step.runner.run_url(),
                ..Actor::default()
            };
            let commit = Some(state.at.commit.clone());
            HistoryEvent {
                wave: Some(job.wave.clone()),
                ..HistoryEvent::new(kind, None, commit, actor, at)
            }
        };
        if ended.how_they_ended() == JobsEnd::Declined && !job.is_replaced(&self.recorder.ledger())
        {
            let mut name = None;
            for environment in wave.gate.iter().chain(&wave.environment) {
                let found =
                    environments::rejecters(&self.api, self.step.runner.run_id().run, environment)
                        .await;
                name = name.or(found.unwrap_or_default().into_iter().next());
            }
            let detail = name
                .is_none()
                .then(|| "its jobs were cancelled, or did not take their approval".to_owned());
            return Some(HistoryEvent {
                detail,
                ..event(EventKind::Reject, name, clock::now())
            });
        }
        // GitHub does not say when, and it was before the first unit began.
        let events = ended
            .reports
            .iter()
            .filter_map(JobReport::results)
            .flat_map(|results| &results.events);
        let began_at = events
            .map(|job_event| job_event.at)
            .min()
            .unwrap_or(clock::now());
        (wave.gate.is_none() && approver.is_some())
            .then(|| event(EventKind::Approve, approver, began_at))
    }

    fn history_of(
        &self,
        unit: &UnitResult,
        ended: &EndedJobs<'_>,
        state: &RunState,
        ledger: &Ledger,
    ) -> Option<HistoryEvent> {
        let id = &unit.outcome.id;
        let number = ended.commit_of(id)?;
        let AppliedBy {
            pulls, approver, ..
        } = (ended.applied_by)(id);
        let actor = Actor {
            pulls,
            approver,
            ..self.actor(state, ledger.commit(number))
        };
        let event =
            HistoryEvent::of_result(unit, ledger.commit_id(number), ledger, actor, clock::now())?;
        Some(secrets::scrubbed(HistoryEvent {
            wave: Some(ended.job.wave.clone()),
            ..event
        }))
    }

    /// A run that started by itself acts for whoever merged the commit.
    pub(super) fn actor(&self, state: &RunState, commit: Option<&SeenCommit>) -> Actor {
        let name = state
            .request
            .origin
            .human()
            .cloned()
            .or_else(|| commit?.pushed_by.clone());
        Actor {
            name,
            run: self.step.runner.run_url(),
            ..Actor::default()
        }
    }

    /// This never fails, as what was applied must be recorded even if the approver is not known.
    async fn approver(&self, job: &WaveJob) -> Option<String> {
        let wave = self.fleet.config.wave_named(&job.wave)?;
        if wave.gate.is_some() {
            return self.recorder.ledger().approvals.get(&wave.name)?.by.clone();
        }
        match environments::approvers(
            &self.api,
            self.step.runner.run_id().run,
            wave.environment.as_ref()?,
        )
        .await
        {
            Ok(approvers) => approvers.into_iter().next(),
            Err(error) => {
                terminal::note(&format!("The approver is not known: {error}"));
                None
            }
        }
    }
}

/// A job that reported nothing fails the run. The ledger counts no failure for it, since it may never have started.
fn missing_results(job: &WaveJob, cause: &anyhow::Error) -> Vec<UnitResult> {
    let error = Diagnostic::new(
        format!("no result from wave {}: {cause:#}", job.wave),
        "Its job was cancelled, lost its runner or failed early.\nfix: see that job's log; these units stay due for the next run",
    );
    let ids: Vec<_> = if job.units.is_empty() {
        job.wanted.keys().collect()
    } else {
        job.units.keys().collect()
    };
    ids.into_iter()
        .map(|id| Outcome::failed(id.clone(), error.clone()).into())
        .collect()
}
