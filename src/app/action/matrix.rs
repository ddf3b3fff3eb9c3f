//! The steps of the generated workflow: `select`, `plan` for each plan job, and `report`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use serde_json::Value as Json;

use super::{reuse, step::Step};
use crate::{
    app::{
        Exit,
        driver::{Driver, recorder::Recorder},
        project::refuse_errors,
    },
    formats::{artifacts::PlanJobFile, job_output, step_input::StepName, v1::handoff::Handoff},
    model::{
        id::UnitId,
        outcome::{Diagnostic, Outcome},
        problem::{Problem, fold},
    },
    repo::{
        affected::{self, Base, Selection},
        check,
        fleet::Fleet,
    },
    report::{
        self, Report,
        workflows::{self, WorkflowKind, WrittenWorkflow},
    },
    rollout::{
        assignment::Task,
        history::Actor,
        inputs::identity::Phase,
        ledger::Ledger,
        removal_plans::{self, RemovalPlans},
        result,
        reuse::Reuse,
        reviews::{self, Reviews},
        split::{self, PlanJob},
        upstream::{self, Upstream, Upstreams},
    },
    system::{
        clock,
        github::{
            artifacts::{DOWNLOADS_AT_ONCE, Needed},
            event::PlanEvent,
        },
        secrets,
        store::journal::Journal,
        terminal,
    },
};

/// What every job of a run works out alike.
struct PlanSplit {
    fleet: Fleet,
    base: Base,
    selection: Selection,
    /// Without the units whose plans are `kept`.
    to_plan: Selection,
    kept: Reuse,
    /// The artifact in which `select` has put the kept plans.
    kept_as: String,
    removals: RemovalPlans,
    jobs: Vec<PlanJob>,
    /// How many levels of plan jobs the workflow has.
    levels: usize,
    warnings: Vec<Problem>,
}

impl PlanSplit {
    /// Reads the commit, since set-up steps may have written to the working tree of one job and not another.
    async fn of(step: &Step<'_>, event: &PlanEvent) -> Result<Self> {
        let (base, fleet) = step
            .project
            .base_and_head(&step.base(event)?, Some(&step.commit))?;
        // One plan job's variables must not sway what the other jobs have judged without those variables.
        let mut problems = refuse_errors(check::before_running(
            &fleet,
            base.fleet(),
            &Default::default(),
        ))?;
        // A plan job runs only if `select` has found the workflows current.
        if step.input.name != Some(StepName::Plan) {
            for kind in WorkflowKind::ALL {
                if !workflows::is_declined(&fleet, kind) {
                    problems.extend(workflows::staleness(
                        &fleet,
                        step.project.config_file().as_deref(),
                        kind,
                    )?);
                }
            }
        }
        let selection = secrets::scrubbed(affected::compare(&base, &fleet));
        let (kept, kept_as) = match step.input.name {
            Some(StepName::Select) => reuse::choose(step, event, &fleet, &selection).await,
            _ => (
                reuse::chosen(step).await?.unwrap_or_default(),
                String::new(),
            ),
        };
        let mut to_plan = selection.clone();
        to_plan.retain(|id, _| !kept.plans.contains_key(id));
        let levels = WrittenWorkflow::read(&fleet, WorkflowKind::Plan).levels();
        let at_base = |id: &UnitId| {
            base.fleet()
                .and_then(|base| Some((base, base.units.get(id)?)))
        };
        let removals = RemovalPlans::of(&fleet, &selection, at_base, &Default::default());
        let removal_jobs = match base.fleet() {
            Some(base) => {
                split::removals_over_plan_jobs(base, &fleet.config, &removals.to_plan, levels)
            }
            None => Vec::new(),
        };
        let mut jobs = split::over_plan_jobs(&fleet, &to_plan, levels, &removal_jobs);
        jobs.extend(removal_jobs);
        if jobs.iter().any(|job| job.level > levels) {
            problems.push(workflows::stale(&fleet.config, WorkflowKind::Plan));
        }
        problems.extend(affected::warnings(&base, &fleet, &selection, clock::now()));
        let warnings = refuse_errors(fold(problems))?;
        Ok(Self {
            jobs,
            levels,
            fleet,
            base,
            selection,
            to_plan,
            kept,
            kept_as,
            removals,
            warnings,
        })
    }

    /// The fleet that the job's units are of, and all that is to be planned in that fleet.
    fn side_of(&self, job: &PlanJob) -> (&Fleet, &Selection) {
        match self.base.fleet() {
            Some(base) if job.is_for_removals => (base, &self.removals.to_plan),
            _ => (&self.fleet, &self.to_plan),
        }
    }

    /// Each job's result from its latest attempt, since a partial re-run leaves the other jobs as they were.
    async fn results<'a>(
        &self,
        step: &Step<'_>,
        jobs: Vec<&'a PlanJob>,
    ) -> Result<Vec<(&'a PlanJob, Result<PlanJobFile>)>> {
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        let artifacts = &step.artifacts()?;
        let listed = &artifacts.list().await?;
        let fetch = |job: &'a PlanJob| async move {
            let prefix = PlanJobFile::artifact_prefix(&step.runner.project(), &job.id);
            let bytes = artifacts.latest(listed, &prefix, PlanJobFile::NAME).await;
            (
                job,
                bytes.and_then(|bytes| PlanJobFile::read(&bytes, &step.commit, &job.id)),
            )
        };
        Ok(stream::iter(jobs)
            .map(fetch)
            .buffered(DOWNLOADS_AT_ONCE)
            .collect()
            .await)
    }

    /// Passes on a job's result if the result has an outcome for each unit that the job had to plan.
    fn require_complete(&self, job: &PlanJob, file: PlanJobFile) -> Result<PlanJobFile> {
        let (_, to_plan) = self.side_of(job);
        let is_reported = |id: &UnitId| {
            !to_plan.contains_key(id) || file.outcomes.iter().any(|outcome| outcome.id == *id)
        };
        ensure!(
            job.units.iter().all(is_reported),
            "it lacks some of its units"
        );
        Ok(file)
    }

    /// The units of a job that left no result fail, as silence is never success.
    fn missing_outcomes(&self, job: &PlanJob, cause: &anyhow::Error) -> Vec<Outcome> {
        let error = Diagnostic::new(
            format!("no result from leg {}: {cause:#}", job.id),
            "fix: see that job's log, and re-run the failed jobs",
        );
        let ids = job
            .units
            .iter()
            .filter(|id| !job.is_for_removals || self.removals.to_plan.contains_key(id));
        ids.map(|id| Outcome::failed(id.clone(), error.clone()))
            .collect()
    }

    /// The upstreams that `units`, which are of `job`, consume. An upstream whose job left no result counts as failed.
    async fn upstreams_in_other_jobs(
        &self,
        step: &Step<'_>,
        job: &PlanJob,
        units: &Selection,
        handoff: &Handoff,
    ) -> Result<Upstreams> {
        let (fleet, _) = self.side_of(job);
        let consumed =
            upstream::wanted_by(units.keys().filter_map(|id| fleet.units.get(id)), |_| true);
        let is_source = |other: &&PlanJob| {
            other.level < job.level
                && other.is_for_removals == job.is_for_removals
                && other.units.iter().any(|id| consumed.contains_key(id))
        };
        let mut upstreams = Upstreams::new();
        for (source, file) in self
            .results(step, self.jobs.iter().filter(is_source).collect())
            .await?
        {
            if let Err(error) = &file {
                terminal::note(&format!("No result from leg {}: {error:#}", source.id));
            }
            for id in source.units.iter().filter(|id| consumed.contains_key(id)) {
                let upstream = file
                    .as_ref()
                    .ok()
                    .and_then(|file| handoff.unpack(&file.outputs, id, Phase::Plan));
                upstreams.insert(
                    id.clone(),
                    upstream.unwrap_or_else(|| Upstream::Stopped(id.clone())),
                );
            }
        }
        Ok(upstreams)
    }
}

pub async fn select(step: &Step<'_>, event: &PlanEvent) -> Result<Exit> {
    step.runner
        .write_outputs(&[("base", step.base(event)?.to_string())])?;
    let split = PlanSplit::of(step, event).await?;
    terminal::print_blocks(&report::selection::list(&split.selection))?;
    if !split.kept_as.is_empty() {
        step.runner
            .write_outputs(&[("kept", split.kept_as.clone())])?;
    }
    for level in 1..=split.levels {
        let jobs = split.jobs.iter().filter(|job| job.level == level);
        let entries: Json = jobs
            .map(|job| workflows::jobs::leg_entry(&split.fleet, split.side_of(job).0, job))
            .collect();
        if entries[0].is_object() {
            step.runner.write_outputs(&[(
                &format!("level-{level}"),
                job_output::write(&entries.to_string()),
            )])?;
        }
    }
    Ok(Exit::Success)
}

pub async fn plan(step: &Step<'_>, event: &PlanEvent) -> Result<Exit> {
    let split = PlanSplit::of(step, event).await?;
    let job_id = step
        .input
        .leg
        .as_deref()
        .context("the `step` input names no leg")?;
    let job = split.jobs.iter().find(|job| job.id.as_str() == job_id);
    let job = job.with_context(|| format!("this commit has no leg `{job_id}`"))?;
    let (fleet, selection) = split.side_of(job);
    let handoff = step.handoff()?;
    let units: Selection = job
        .units
        .iter()
        .filter_map(|id| Some((id.clone(), selection.get(id)?.clone())))
        .collect();
    let inside: BTreeSet<&UnitId> = job.units.iter().collect();
    let outside = selection
        .keys()
        .filter(|id| !inside.contains(id))
        .filter_map(|id| fleet.units.get(id));
    let wanted = upstream::wanted_by(outside, |id| inside.contains(id));

    let from_other_jobs = split
        .upstreams_in_other_jobs(step, job, &units, &handoff)
        .await?;
    let journal = Journal::default();
    let worker = step.project.worker(&split.fleet, &step.options)?;
    let recorder = Recorder::new(&journal, Ledger::default(), Actor::default());
    let mut driver = Driver::new(&step.project, &worker, recorder, handoff.hash_key());
    driver.from_other_jobs = Box::new(|_, _| from_other_jobs.clone());
    driver.base = split.base.fleet();
    let results = if job.is_for_removals {
        driver.plan_removal_of(fleet, units, wanted.clone()).await?
    } else {
        driver.run(Task::Review, units, wanted.clone()).await?
    };
    let file = PlanJobFile {
        outputs: secrets::with(|scrubber| handoff.pack(&results.upstreams, &wanted, scrubber))?,
        reviews: reviews::of_results(&results.units),
        outcomes: result::outcomes(results.units),
    };

    let bytes = file.write(&step.commit, &job.id)?;
    let report = Report {
        outcomes: file.outcomes,
        ..Report::default()
    };
    terminal::print_report(&report)?;
    let name = format!(
        "{}{}",
        PlanJobFile::artifact_prefix(&step.runner.project(), &job.id),
        step.runner.run_id().attempt
    );
    step.artifacts()?
        .upload(
            &name,
            &[(PlanJobFile::NAME, &bytes)],
            Needed::ByAPullRequest,
        )
        .await?;
    Ok(Exit::of(&report))
}

pub async fn report(step: &Step<'_>, event: &PlanEvent) -> Result<(Report, Reviews)> {
    let mut split = PlanSplit::of(step, event).await?;
    let mut outcomes = Vec::new();
    let mut reviews = BTreeMap::new();
    for (job, file) in split.results(step, split.jobs.iter().collect()).await? {
        match file.and_then(|file| split.require_complete(job, file)) {
            Ok(file) => {
                reviews.extend(file.reviews);
                outcomes.extend(file.outcomes);
            }
            Err(cause) => outcomes.extend(split.missing_outcomes(job, &cause)),
        }
    }
    let preface = reuse::notice(&split.kept).into_iter().collect();
    for (id, plan) in &split.kept.plans {
        let reasons = split
            .selection
            .get(id)
            .map(|selected| selected.reasons.clone())
            .unwrap_or_default();
        outcomes.push(Outcome {
            reasons,
            ..plan.outcome.clone()
        });
        if let Some(review) = &plan.review {
            reviews.insert(id.clone(), review.clone());
        }
    }
    if !split.kept.inputs.is_empty() {
        split.kept.add(&outcomes, &reviews);
        reuse::leave_for_the_next_run(step, event, &split.kept).await;
    }
    let in_a_job: BTreeSet<&UnitId> = split.jobs.iter().flat_map(|job| &job.units).collect();
    let left_out = split
        .removals
        .to_plan
        .keys()
        .filter(|id| !in_a_job.contains(id))
        .map(|id| {
            let error = Diagnostic::new(
                "the plan workflow has too few levels for it",
                "fix: remove fewer waves at a time",
            );
            removal_plans::as_reported(Outcome::failed(id.clone(), error).into())
        });
    let others = left_out.chain(split.removals.others.clone()).collect_vec();
    reviews.extend(reviews::of_results(&others));
    outcomes.extend(result::outcomes(others));
    outcomes.sort_by(|a, b| a.id.cmp(&b.id));
    let waves = split.fleet.config.gates();
    let deferred = split.fleet.config.deferred_by_wave();
    Ok((
        Report {
            outcomes,
            preface,
            problems: split.warnings,
            waves,
            deferred,
            ..Report::default()
        },
        reviews,
    ))
}
