//! The end of a pull request's run: its report, its comment and its reviews.

use anyhow::{Context, Result, bail};

use super::{Step, failure, matrix, publish};
use crate::{
    app::{
        Exit,
        commands::run::{self, Ran, Request, Task},
    },
    model::id::CommitId,
    report::Report,
    rollout::reviews::{self, Reviews},
    system::{
        git::remote::Depth,
        github::{artifacts::Artifacts, event::PlanEvent, runner::Runner},
    },
};

pub async fn report(runner: &Runner<'_>, step: Result<Step<'_>>, proposal: &PlanEvent) -> Result<Exit> {
    let made = async { make(&step?, proposal).await }.await;
    let is_refused = made.is_err();
    // A run that could not be made must still replace the last comment, which would otherwise pass for current.
    let (mut report, reviews) = made.map_or_else(|error| (failure(error), None), |ran| (ran.report, Some(ran.reviews)));
    let mut number = None;
    if let PlanEvent::PullRequest { head, number: own, .. } = proposal {
        // The checkout is a merge commit that reviewers never see.
        (report.commit, report.has_edits, number) = (Some(head.clone()), false, Some(*own));
        if let Some(units) = reviews
            && let Err(error) = leave(runner, head, &Reviews::new(head.clone(), units)).await
        {
            publish::warn(&format!("The review was not stored, so the apply will hold these plans: {error:#}"))?;
        }
    }
    publish::publish(runner, number, &mut report).await?;
    match report.failure {
        _ if !is_refused => Ok(Exit::of(&report)),
        Some(_) => bail!("the run failed, as the report above says"),
        None => bail!("the config has errors, which the report above lists"),
    }
}

/// From the legs' results, or with no `step`, by planning everything here.
async fn make(step: &Step<'_>, proposal: &PlanEvent) -> Result<Ran> {
    let base = base(step, proposal)?;
    let mut ran = match step.runner.input("step") {
        Some(_) => matrix::report(step, proposal).await?,
        None => {
            let (task, options) = (Task::Review(step.hash_key()?), step.options.clone());
            let request = Request { base: Some(base.clone()), all: false, only: Vec::new(), task, options };
            run::execute(&step.project, request).await?.context("nothing was planned")?
        }
    };
    let home = &step.project.home;
    let place = if home.is_top() { String::new() } else { format!(" -C {home}") };
    ran.report = Report { command: Some(format!("fleetrun plan{place} --base {}", base.short())), ..ran.report };
    Ok(ran)
}

async fn leave(runner: &Runner<'_>, head: &CommitId, reviews: &Reviews) -> Result<()> {
    let Some(artifacts) = Artifacts::of(runner)? else { return Ok(()) };
    // The apply looks it up by name, so the name does not hold the attempt.
    let name = Reviews::artifact(&runner.project(), head);
    artifacts.upload(&name, &[(reviews::FILE, &serde_json::to_vec(reviews)?)]).await.map(drop)
}

/// The commit to compare with, fetched if the checkout is shallow.
pub fn base(step: &Step<'_>, proposal: &PlanEvent) -> Result<CommitId> {
    let (project, checked_out) = (&step.project, &step.commit);
    match (proposal, project.repository.parents(checked_out)?.as_slice()) {
        // In a merge queue the checkout is built on the base.
        (PlanEvent::MergeGroup { base }, _) => project.have(base),
        // On the merge commit its first parent is the true base; the event's may be stale.
        (PlanEvent::PullRequest { head, .. }, [base, merged]) if merged == head && head != checked_out => {
            project.have(base)
        }
        (PlanEvent::PullRequest { base, .. }, _) => project.merge_base(base.as_str(), None).or_else(|_| {
            project.repository.remote.fetch(&[base, checked_out], Depth::Whole)?;
            let fetched = project.repository.reopen()?;
            fetched.merge_base(&fetched.commit(base.as_str())?, checked_out)
        }),
    }
}
