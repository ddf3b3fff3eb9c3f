//! Carries a pull request's plans from one run to the next. Whatever goes wrong here only means more planning.

use std::time::Duration;

use anyhow::Result;

use super::step::Step;
use crate::{
    formats::v1::reuse,
    model::{text::count, time::format_duration},
    repo::{affected::Selection, fleet::Fleet},
    report::document::{Block, words},
    rollout::{self, reuse::Reuse},
    system::{
        clock,
        github::{artifacts::Needed, event::PlanEvent, merges},
        terminal,
    },
};

/// Chooses, for `select`, the plans to keep. Also returns the name of the artifact that tells the run's other jobs.
pub async fn choose(
    step: &Step<'_>,
    event: &PlanEvent,
    fleet: &Fleet,
    selection: &Selection,
) -> (Reuse, String) {
    match try_to_choose(step, event, fleet, selection).await {
        Ok(chosen) => chosen.unwrap_or_default(),
        Err(error) => {
            terminal::note(&format!("No plan is reused: {error:#}"));
            Default::default()
        }
    }
}

async fn try_to_choose(
    step: &Step<'_>,
    event: &PlanEvent,
    fleet: &Fleet,
    selection: &Selection,
) -> Result<Option<(Reuse, String)>> {
    let runner = step.runner;
    let max_age = fleet.config.github.reuse_plans;
    let PlanEvent::PullRequest { number, source, .. } = event else {
        return Ok(None);
    };
    if max_age.is_zero() || selection.is_empty() {
        return Ok(None);
    }
    let outside = [
        env!("CARGO_PKG_VERSION"),
        step.variables_json.as_deref().unwrap_or_default(),
    ]
    .concat();
    let inputs =
        rollout::reuse::inputs(fleet, selection, &step.project.branch()?.read()?, &outside);
    // Running the workflow again is how a person asks for new plans.
    let earlier = if runner.run_id().attempt == 1 {
        let name = reuse::artifact_name(&runner.project(), *number);
        merges::newest_artifact(&runner.api()?, &name, source, reuse::FILE).await?
    } else {
        None
    };
    let earlier = earlier
        .map(|bytes| reuse::read(&bytes))
        .transpose()?
        .unwrap_or_default();
    let chosen = Reuse::new(fleet, inputs, earlier, max_age, clock::now());
    let name = format!(
        "{}{}",
        reuse::artifact_prefix(&runner.project()),
        runner.run_id().attempt
    );
    step.artifacts()?
        .upload(
            &name,
            &[(reuse::FILE, &reuse::write(&chosen)?)],
            Needed::ByAPullRequest,
        )
        .await?;
    Ok(Some((chosen, name)))
}

/// What `select` chose. This must not fail quietly, or the jobs would disagree on which of them plans what.
pub async fn chosen(step: &Step<'_>) -> Result<Option<Reuse>> {
    if step.input.kept.is_none() {
        return Ok(None);
    }
    let artifacts = step.artifacts()?;
    let prefix = reuse::artifact_prefix(&step.runner.project());
    reuse::read(
        &artifacts
            .latest(&artifacts.list().await?, &prefix, reuse::FILE)
            .await?,
    )
    .map(Some)
}

pub async fn leave_for_the_next_run(step: &Step<'_>, event: &PlanEvent, plans: &Reuse) {
    let PlanEvent::PullRequest { number, .. } = event else {
        return;
    };
    let name = reuse::artifact_name(&step.runner.project(), *number);
    let upload = async {
        step.artifacts()?
            .upload(
                &name,
                &[(reuse::FILE, &reuse::write(plans)?)],
                Needed::ByAPullRequest,
            )
            .await
    };
    if let Err(error) = upload.await {
        terminal::note(&format!(
            "The plans were not kept for the next run: {error:#}"
        ));
    }
}

/// The line of the comment that says how many plans were reused.
pub fn notice(kept: &Reuse) -> Option<Block> {
    let age = kept
        .at
        .0
        .saturating_sub(kept.plans.values().map(|plan| plan.made_at).min()?.0);
    let units = count(kept.plans.len(), "unit");
    let age = format_duration(Duration::from_secs(age.div_ceil(60).max(1) * 60));
    let line = words(format!(
        "Not planned again, as nothing has changed for them: {units}, with plans up to {age} old. "
    ));
    Some(Block::Paragraph(
        line.words("To plan all, re-run the workflow, or comment ")
            .code("/fleetrun plan")
            .words("."),
    ))
}
