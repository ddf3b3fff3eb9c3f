//! The steps of the generated workflow: `select`, `plan` for each leg, and `report`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use serde_json::Value as Json;

use super::{Step, handoff, proposal};
use crate::{
    app::{Exit, commands::run::Ran, project::refuse_errors},
    model::{
        id::UnitId,
        outcome::{Diagnostic, Outcome},
        problem::{Problem, fold},
    },
    plan::review::Review,
    repo::{
        affected::{self, Selection},
        check,
        fleet::Fleet,
    },
    report::{
        self, Report,
        workflows::{self, Kind},
    },
    rollout::{
        legs::{
            self, Leg,
            result::{Export, LegResult},
        },
        record::Ledger,
        removal,
    },
    system::{github::event::PlanEvent, secrets, terminal},
    worker::{Job, Mode, Run},
};

const FILE: &str = "leg.json";
const DOWNLOADS_AT_ONCE: usize = 8;

/// What every job of a run works out alike.
struct Split {
    fleet: Fleet,
    selection: Selection,
    legs: Vec<Leg>,
    warnings: Vec<Problem>,
}

impl Split {
    /// From the commit, since set-up steps may have written to the working tree of one job and not another.
    fn of(step: &Step<'_>, proposal: &PlanEvent) -> Result<Self> {
        let (base, fleet) = step.project.both(&proposal::base(step, proposal)?, Some(&step.commit))?;
        // A leg's own variables must not sway what the other jobs have judged without them.
        let mut problems = refuse_errors(check::before_running(&fleet, base.fleet(), &Default::default()))?;
        // A leg runs only if `select` has found the workflows current.
        if step.runner.input("step") != Some("plan") {
            let (tree, config_file) = (&fleet.tree, step.project.config_file());
            for kind in Kind::ALL {
                let workflow = workflows::generate(&fleet, config_file.as_deref(), kind)?;
                problems.extend(workflow.staleness(tree).filter(|_| !workflow.is_declined(tree)));
            }
        }
        let selection = secrets::scrubbed(affected::compare(&base, &fleet));
        let warnings = refuse_errors(fold([problems, affected::warnings(&base, &fleet, &selection)].concat()))?;
        Ok(Self { legs: legs::split(&fleet, &selection), fleet, selection, warnings })
    }

    /// Each leg's result from its latest attempt, since a partial re-run leaves the others as they were.
    async fn results<'a>(&self, step: &Step<'_>, legs: Vec<&'a Leg>) -> Result<Vec<(&'a Leg, Result<LegResult>)>> {
        if legs.is_empty() {
            return Ok(Vec::new());
        }
        let artifacts = &step.artifacts()?;
        let listed = &artifacts.list().await?;
        let fetch = |leg: &'a Leg| async move {
            let bytes = artifacts.latest(listed, &prefix(step, leg), FILE).await;
            (leg, bytes.and_then(|bytes| LegResult::read(&bytes, &step.commit, &leg.id)))
        };
        Ok(stream::iter(legs).map(fetch).buffered(DOWNLOADS_AT_ONCE).collect().await)
    }
}

fn prefix(step: &Step<'_>, leg: &Leg) -> String {
    format!("fleetrun-leg-{}-{}-", step.runner.project().short(), leg.id)
}

pub fn select(step: &Step<'_>, proposal: &PlanEvent) -> Result<Exit> {
    let split = Split::of(step, proposal)?;
    terminal::print(&report::to_text(&report::selection::list(&split.selection)))?;
    for level in 1..=legs::levels(&split.fleet) {
        let entries: Json = split
            .legs
            .iter()
            .filter(|leg| leg.level == level)
            .map(|leg| workflows::matrix_entry(&split.fleet, leg))
            .collect();
        step.runner.write_outputs(&[(&format!("level-{level}"), entries.to_string())])?;
    }
    Ok(Exit::Success)
}

pub async fn plan(step: &Step<'_>, proposal: &PlanEvent) -> Result<Exit> {
    let split = Split::of(step, proposal)?;
    let wanted = step.runner.input("leg").context("the `leg` input is empty")?;
    let leg = split
        .legs
        .iter()
        .find(|leg| leg.id.as_str() == wanted)
        .with_context(|| format!("this commit has no leg `{wanted}`"))?;
    let cipher = step.cipher()?;
    let fleet = &split.fleet;
    let own: Selection =
        leg.units.iter().filter_map(|id| Some((id.clone(), split.selection.get(id)?.clone()))).collect();

    let consumed = own
        .keys()
        .filter_map(|id| fleet.units.get(id))
        .flat_map(|unit| &unit.needs)
        .filter(|need| !need.used.is_nothing());
    let consumed: BTreeSet<&UnitId> = consumed.map(|need| &need.unit).collect();
    let sources =
        split.legs.iter().filter(|other| other.level < leg.level && other.units.iter().any(|id| consumed.contains(id)));
    let mut handed = BTreeMap::new();
    for (source, result) in split.results(step, sources.collect()).await? {
        let result =
            result.map_err(|error| terminal::note(&format!("No result from leg {}: {error:#}", source.id))).ok();
        for id in source.units.iter().filter(|id| consumed.contains(id)) {
            let lost = Export::Stopped(id.clone());
            handed.insert(
                id.clone(),
                cipher.import(id, result.as_ref().and_then(|result| result.exports.get(id)).unwrap_or(&lost)),
            );
        }
    }

    let (setup, key) = (step.project.setup(fleet, &step.options)?, step.hash_key()?);
    let job = setup.job(fleet, &own, &step.options.template_env, &key);
    let run = Run::new(Job { rest_is_unchanged: true, keeps_reviews: true, handed, ..job }, Ledger::new());
    let mut outcomes = run.walk(Mode::Plan).await;
    let inside: BTreeSet<&UnitId> = leg.units.iter().collect();
    let consumers = split.selection.keys().filter(|id| !inside.contains(id)).filter_map(|id| fleet.units.get(id));
    let exports =
        handoff::export(&run, &legs::demands(consumers, |id| inside.contains(id)), &cipher, &mut outcomes).await?;
    let reviews = run.reviews(&outcomes);

    let report = Report { outcomes: outcomes.clone(), ..Report::default() };
    terminal::print(&report.text())?;
    let result = serde_json::to_vec(&LegResult::new(step.commit.clone(), leg.id.clone(), outcomes, exports, reviews))?;
    step.artifacts()?
        .upload(&format!("{}{}", prefix(step, leg), step.runner.run_id().attempt), &[(FILE, &result)])
        .await?;
    Ok(Exit::of(&report))
}

pub async fn report(step: &Step<'_>, proposal: &PlanEvent) -> Result<Ran> {
    let split = Split::of(step, proposal)?;
    let (mut outcomes, mut reviews) = (Vec::new(), BTreeMap::new());
    for (leg, result) in split.results(step, split.legs.iter().collect()).await? {
        let complete = |result: LegResult| {
            let is_reported = |id: &UnitId| {
                !split.selection.contains_key(id) || result.outcomes.iter().any(|outcome| outcome.id == *id)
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
            leg.units.iter().map(|id| Outcome::failed(id.clone(), error.clone())).collect()
        }));
    }
    outcomes
        .extend(removal::listed(&split.selection).inspect(|gone| reviews.extend([(gone.id.clone(), Review::Removed)])));
    let outcomes = outcomes.into_iter().sorted_by(|a, b| a.id.cmp(&b.id)).collect();
    Ok(Ran {
        report: Report { outcomes, problems: split.warnings, waves: split.fleet.config.gates(), ..Report::default() },
        reviews,
    })
}
