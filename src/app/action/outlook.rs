//! Finds what the plan's comment says beyond the plans, in the ledger and on the other open pull requests.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use itertools::Itertools;

use super::{output, step::Step};
use crate::{
    app::{new_commits, standings},
    formats::v1::markers::{self, Topic},
    model::{
        change_name::{self, ChangeName},
        id::{PullNumber, UnitId},
        outcome::Status,
        reason::Reason,
    },
    repo::fleet::Fleet,
    report::{
        Report,
        outlook::{self, Arrival, WaveRoute},
    },
    rollout::{
        changes::{self, Cause},
        forecast::Forecast,
        ledger::Ledger,
        queue::cluster_or_stack,
        steering,
    },
    system::{
        clock,
        github::{api::segment, comment::Thread, merges::Pull},
        secrets,
    },
};

/// Each costs a request, so only the pull requests that were updated last are looked at.
const MAX_OPEN_PULLS: usize = 20;
/// A wait that is shorter than this gets no date.
const SOON: Duration = Duration::from_secs(3600);

/// Adds to `report`, and returns the hidden line that names its units. What cannot be found out is left out.
pub async fn add_to(report: &mut Report, step: &Step<'_>, number: PullNumber) -> Result<String> {
    let changing = report.outcomes.iter().filter(|outcome| {
        matches!(outcome.status, Status::Changes | Status::Deferred)
            || outcome.cause == Some(Reason::Removed)
    });
    let ids = changing.map(|outcome| outcome.id.clone()).collect_vec();
    let ids = ids.iter().collect_vec();
    if ids.is_empty() {
        return Ok(String::new());
    }
    let fleet = step.project.fleet(Some(&step.commit))?;
    let mut merged = Vec::new();
    match step.project.branch().and_then(|branch| branch.read()) {
        Ok(ledger) => {
            merged.extend(
                steering::lacked_by(&ledger, ids.iter().copied())
                    .into_iter()
                    .map(|change| change.name),
            );
            report.routes = routes(step, &fleet, ledger)?;
        }
        Err(error) => output::warn(&format!(
            "The comment cannot name the changes that are under way: {error:#}"
        ))?,
    }
    let mut open = Vec::new();
    match sharing_units(step, &fleet, number, &ids).await {
        Ok(found) => open = found,
        Err(error) => output::warn(&format!(
            "The comment cannot name the other open pull requests: {error:#}"
        ))?,
    }
    report.preface.extend(outlook::other_changes(
        &secrets::scrubbed(merged),
        &secrets::scrubbed(open),
    ));
    Ok(markers::units(&ids))
}

/// Rolls the pull request out on `ledger`, which is a copy.
fn routes(
    step: &Step<'_>,
    fleet: &Fleet,
    mut ledger: Ledger,
) -> Result<BTreeMap<String, WaveRoute>> {
    let mut routes = BTreeMap::new();
    for (position, wave) in fleet.config.waves.iter().enumerate() {
        let is_last = position + 1 == fleet.config.waves.len();
        let bake = if is_last { Duration::ZERO } else { wave.bake };
        let route = WaveRoute {
            canary: None,
            soak: wave.soak,
            bake,
            has_a_window: !wave.windows.is_empty(),
            arrival: Arrival::Untold,
        };
        routes.insert(wave.name.clone(), route);
    }
    let last_seen = ledger.head().and_then(|head| head.commit.as_ref());
    if last_seen
        .and_then(|seen| new_commits::since(&step.project.repository, &step.commit, seen))
        .is_none()
    {
        return Ok(routes);
    }
    new_commits::catch_up(&step.project, &mut ledger, fleet)?;
    standings::look(fleet, &mut ledger);
    let cause = Cause::Commit(ledger.head_number());
    let Some(mut change) = changes::under_way(fleet, &ledger)
        .into_iter()
        .find(|change| change.causes.contains(&cause))
    else {
        return Ok(routes);
    };
    let now = clock::now();
    let forecast = Forecast::of(fleet, &ledger, now);
    forecast.date(&mut change);
    for wave in &change.waves {
        let Some(route) = routes.get_mut(&wave.name) else {
            continue;
        };
        let cluster_of = |id: &UnitId| cluster_or_stack(fleet.units.get(id)?);
        let in_clusters = wave.lacking.iter().filter(|id| cluster_of(id).is_some());
        let has_batches = fleet
            .config
            .wave_named(&wave.name)
            .is_some_and(|wave| !wave.batches.is_empty());
        if has_batches && !in_clusters.clone().map(cluster_of).all_equal() {
            route.canary = forecast
                .first_to_get(cause, in_clusters)
                .and_then(cluster_of)
                .map(str::to_owned);
        }
        route.arrival = match wave.expected {
            Some(expected) if expected < now.plus(SOON) => Arrival::Untold,
            Some(expected) => Arrival::At(expected),
            None => Arrival::Blocked,
        };
    }
    Ok(routes)
}

async fn sharing_units(
    step: &Step<'_>,
    fleet: &Fleet,
    own: PullNumber,
    ids: &[&UnitId],
) -> Result<Vec<ChangeName>> {
    let runner = step.runner;
    let api = runner.api()?;
    let query = format!(
        "state=open&base={}&sort=updated&direction=desc&per_page={MAX_OPEN_PULLS}",
        segment(&fleet.config.github.branch)
    );
    let pulls: Vec<Pull> = api
        .get(&format!("/repos/{}/pulls?{query}", api.repository))
        .await?;
    let mut sharing = Vec::new();
    for pull in pulls
        .into_iter()
        .filter(|pull| pull.number != own && pull.state == "open")
    {
        let thread = Thread {
            api: &api,
            number: pull.number,
            project: runner.project(),
            topic: Topic::Plan,
            run: runner.run_id(),
        };
        if thread
            .find()
            .await?
            .is_some_and(|comment| markers::has_any_unit(&comment.body, ids))
        {
            sharing.push(ChangeName {
                commit: None,
                pull: Some(pull.number),
                title: change_name::title(&pull.title),
            });
        }
    }
    Ok(sharing)
}
