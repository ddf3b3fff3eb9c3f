//! The steps of the generated workflow: `select`, `plan` for each leg, and `report`.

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
    formats::{
        step_input::StepName,
        v1::{artifacts::PlanJobFile, handoff::Handoff},
    },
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
        github::{artifacts::DOWNLOADS_AT_ONCE, event::PlanEvent},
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
    /// The artifact in which `select` has put that.
    kept_as: String,
    removals: RemovalPlans,
    legs: Vec<PlanJob>,
    /// How many the workflow has.
    levels: usize,
    warnings: Vec<Problem>,
}

impl PlanSplit {
    /// From the commit, since set-up steps may have written to the working tree of one job and not another.
    async fn of(step: &Step<'_>, event: &PlanEvent) -> Result<Self> {
        let (base, fleet) = step.project.base_and_head(&step.base(event)?, Some(&step.commit))?;
        // A leg's own variables must not sway what the other jobs have judged without them.
        let mut problems = refuse_errors(check::before_running(&fleet, base.fleet(), &Default::default()))?;
        // A leg runs only if `select` has found the workflows current.
        if step.input.name != Some(StepName::Plan) {
            for kind in WorkflowKind::ALL.into_iter().filter(|kind| !workflows::is_declined(&fleet, *kind)) {
                problems.extend(workflows::staleness(&fleet, step.project.config_file().as_deref(), kind)?);
            }
        }
        let selection = secrets::scrubbed(affected::compare(&base, &fleet));
        let (kept, kept_as) = match step.input.name {
            Some(StepName::Select) => reuse::choose(step, event, &fleet, &selection).await,
            _ => (reuse::chosen(step).await?.unwrap_or_default(), String::new()),
        };
        let to_plan = selection.iter().filter(|(id, _)| !kept.plans.contains_key(*id));
        let to_plan: Selection = to_plan.map(|(id, own)| (id.clone(), own.clone())).collect();
        let levels = WrittenWorkflow::read(&fleet, WorkflowKind::Plan).levels();
        let at_base = |id: &UnitId| base.fleet().and_then(|base| Some((base, base.units.get(id)?)));
        let removals = RemovalPlans::of(&fleet, &selection, at_base, &Default::default());
        let of_removals =
            base.fleet().map(|base| split::removals_over_plan_jobs(base, &fleet.config, &removals.to_plan, levels));
        let mut legs = of_removals.unwrap_or_default();
        legs.splice(..0, split::over_plan_jobs(&fleet, &to_plan, levels, &legs));
        problems.extend(
            legs.iter().any(|leg| leg.level > levels).then(|| workflows::stale(&fleet.config, WorkflowKind::Plan)),
        );
        let warnings =
            refuse_errors(fold([problems, affected::warnings(&base, &fleet, &selection, clock::now())].concat()))?;
        Ok(Self { legs, levels, fleet, base, selection, to_plan, kept, kept_as, removals, warnings })
    }

    /// The fleet that the leg's units are of, and all that is to be planned in it.
    fn side_of(&self, leg: &PlanJob) -> (&Fleet, &Selection) {
        let base = self.base.fleet().filter(|_| leg.is_for_removals);
        base.map_or((&self.fleet, &self.to_plan), |base| (base, &self.removals.to_plan))
    }

    /// Each leg's result from its latest attempt, since a partial re-run leaves the others as they were.
    async fn results<'a>(
        &self,
        step: &Step<'_>,
        legs: Vec<&'a PlanJob>,
    ) -> Result<Vec<(&'a PlanJob, Result<PlanJobFile>)>> {
        if legs.is_empty() {
            return Ok(Vec::new());
        }
        let artifacts = &step.artifacts()?;
        let listed = &artifacts.list().await?;
        let fetch = |leg: &'a PlanJob| async move {
            let bytes = artifacts
                .latest(listed, &PlanJobFile::artifact_prefix(&step.runner.project(), &leg.id), PlanJobFile::NAME)
                .await;
            (leg, bytes.and_then(|bytes| PlanJobFile::read(&bytes, &step.commit, &leg.id)))
        };
        Ok(stream::iter(legs).map(fetch).buffered(DOWNLOADS_AT_ONCE).collect().await)
    }

    /// Those that `units`, which are of `leg`, consume. One whose leg left no result counts as failed.
    async fn upstreams_in_other_legs(
        &self,
        step: &Step<'_>,
        leg: &PlanJob,
        units: &Selection,
        handoff: &Handoff,
    ) -> Result<Upstreams> {
        let consumed = upstream::wanted_by(units.keys().filter_map(|id| self.side_of(leg).0.units.get(id)), |_| true);
        let is_source = |other: &&PlanJob| {
            other.level < leg.level
                && other.is_for_removals == leg.is_for_removals
                && other.units.iter().any(|id| consumed.contains_key(id))
        };
        let mut upstreams = Upstreams::new();
        for (source, file) in self.results(step, self.legs.iter().filter(is_source).collect()).await? {
            let file =
                file.map_err(|error| terminal::note(&format!("No result from leg {}: {error:#}", source.id))).ok();
            for id in source.units.iter().filter(|id| consumed.contains_key(id)) {
                let upstream = file.as_ref().and_then(|file| handoff.unpack(&file.outputs, id, Phase::Plan));
                upstreams.insert(id.clone(), upstream.unwrap_or_else(|| Upstream::Stopped(id.clone())));
            }
        }
        Ok(upstreams)
    }
}

pub async fn select(step: &Step<'_>, event: &PlanEvent) -> Result<Exit> {
    step.runner.write_outputs(&[("base", step.base(event)?.to_string())])?;
    let split = PlanSplit::of(step, event).await?;
    terminal::print_blocks(&report::selection::list(&split.selection))?;
    if !split.kept_as.is_empty() {
        step.runner.write_outputs(&[("kept", split.kept_as.clone())])?;
    }
    for level in 1..=split.levels {
        let entries: Json = split
            .legs
            .iter()
            .filter(|leg| leg.level == level)
            .map(|leg| workflows::jobs::leg_entry(&split.fleet, split.side_of(leg).0, leg))
            .collect();
        step.runner.write_outputs(&[(&format!("level-{level}"), entries.to_string())])?;
    }
    Ok(Exit::Success)
}

pub async fn plan(step: &Step<'_>, event: &PlanEvent) -> Result<Exit> {
    let split = PlanSplit::of(step, event).await?;
    let wanted = step.input.leg.as_deref().context("the `step` input names no leg")?;
    let leg = split
        .legs
        .iter()
        .find(|leg| leg.id.as_str() == wanted)
        .with_context(|| format!("this commit has no leg `{wanted}`"))?;
    let ((fleet, selection), handoff) = (split.side_of(leg), step.handoff()?);
    let own: Selection = leg.units.iter().filter_map(|id| Some((id.clone(), selection.get(id)?.clone()))).collect();
    let inside: BTreeSet<&UnitId> = leg.units.iter().collect();
    let outside = selection.keys().filter(|id| !inside.contains(id)).filter_map(|id| fleet.units.get(id));
    let wanted = upstream::wanted_by(outside, |id| inside.contains(id));

    let from_other_jobs = split.upstreams_in_other_legs(step, leg, &own, &handoff).await?;
    let journal = Journal::default();
    let worker = step.project.worker(&split.fleet, &step.options)?;
    let mut driver = Driver::new(
        &step.project,
        &worker,
        Recorder::new(&journal, Ledger::default(), Actor::default()),
        handoff.hash_key(),
    );
    driver.from_other_jobs = Box::new(|_, _| from_other_jobs.clone());
    driver.base = split.base.fleet();
    let results = match leg.is_for_removals {
        true => driver.plan_removal_of(fleet, own, wanted.clone()).await?,
        false => driver.run(Task::Review, own, wanted.clone()).await?,
    };
    let file = PlanJobFile {
        outputs: secrets::with(|scrubber| handoff.pack(&results.upstreams, &wanted, scrubber))?,
        reviews: reviews::of_results(&results.units),
        outcomes: result::outcomes(results.units),
    };

    let bytes = file.write(&step.commit, &leg.id)?;
    let report = Report { outcomes: file.outcomes, ..Report::default() };
    terminal::print_report(&report)?;
    let name =
        format!("{}{}", PlanJobFile::artifact_prefix(&step.runner.project(), &leg.id), step.runner.run_id().attempt);
    step.artifacts()?.upload(&name, &[(PlanJobFile::NAME, &bytes)]).await?;
    Ok(Exit::of(&report))
}

pub async fn report(step: &Step<'_>, event: &PlanEvent) -> Result<(Report, Reviews)> {
    let mut split = PlanSplit::of(step, event).await?;
    let (mut outcomes, mut reviews) = (Vec::new(), BTreeMap::new());
    for (leg, result) in split.results(step, split.legs.iter().collect()).await? {
        let complete = |result: PlanJobFile| {
            let is_reported = |id: &UnitId| {
                !split.side_of(leg).1.contains_key(id) || result.outcomes.iter().any(|outcome| outcome.id == *id)
            };
            ensure!(leg.units.iter().all(is_reported), "it lacks some of its units");
            reviews.extend(result.reviews);
            Ok(result.outcomes)
        };
        // Silence is never success.
        outcomes.extend(result.and_then(complete).unwrap_or_else(|cause| {
            let error = Diagnostic::new(
                format!("no result from leg {}: {cause:#}", leg.id),
                "fix: see that job's log, and re-run the failed jobs",
            );
            let own = leg.units.iter().filter(|id| !leg.is_for_removals || split.removals.to_plan.contains_key(id));
            own.map(|id| Outcome::failed(id.clone(), error.clone())).collect()
        }));
    }
    let preface = reuse::notice(&split.kept).into_iter().collect();
    for (id, plan) in &split.kept.plans {
        let reasons = split.selection.get(id).map(|own| own.reasons.clone()).unwrap_or_default();
        outcomes.push(Outcome { reasons, ..plan.outcome.clone() });
        reviews.extend(plan.review.clone().map(|review| (id.clone(), review)));
    }
    if !split.kept.inputs.is_empty() {
        split.kept.add(&outcomes, &reviews);
        reuse::leave_for_the_next_run(step, event, &split.kept).await;
    }
    let in_a_leg: BTreeSet<&UnitId> = split.legs.iter().flat_map(|leg| &leg.units).collect();
    let left_out = split.removals.to_plan.keys().filter(|id| !in_a_leg.contains(id)).map(|id| {
        let error = Diagnostic::new("the plan workflow has too few levels for it", "fix: remove fewer waves at a time");
        removal_plans::as_reported(Outcome::failed(id.clone(), error).into())
    });
    let others = left_out.chain(split.removals.others.clone()).collect_vec();
    reviews.extend(reviews::of_results(&others));
    outcomes.extend(result::outcomes(others));
    let outcomes = outcomes.into_iter().sorted_by(|a, b| a.id.cmp(&b.id)).collect();
    let (waves, deferred) = (split.fleet.config.gates(), split.fleet.config.deferred_by_wave());
    Ok((Report { outcomes, preface, problems: split.warnings, waves, deferred, ..Report::default() }, reviews))
}
