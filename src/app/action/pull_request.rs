//! The end of a pull request's run: its report, its comment and its reviews.

use anyhow::{Result, bail, ensure};

use super::{matrix, outlook, output, step::Step};
use crate::{
    app::{Exit, commands::plan},
    formats::v1::review,
    model::id::{CommitId, PullNumber},
    report::{COMMENT_BYTES, Report},
    rollout::reviews::Reviews,
    system::github::{
        artifacts::{Artifacts, Needed},
        event::PlanEvent,
        runner::Runner,
    },
};

pub async fn report(
    runner: &Runner<'_>,
    step: Result<Step<'_>>,
    event: &PlanEvent,
) -> Result<Exit> {
    let (step, made) = match step {
        Ok(step) => {
            let made = make_report(&step, event).await;
            (Some(step), made)
        }
        Err(error) => (None, Err(error)),
    };
    let is_refused = made.is_err();
    // A run that could not be made must still replace the last comment, which would otherwise pass for current.
    let (mut report, reviews) = match made {
        Ok((report, reviews)) => (report, Some(reviews)),
        Err(error) => (output::report_of_failure(error), None),
    };
    let mut pull = None;
    let mut hidden = String::new();
    if let PlanEvent::PullRequest { head, number, .. } = event {
        pull = Some(*number);
        // The checkout is a merge commit that reviewers never see.
        report.commit = Some(head.clone());
        report.has_edits = false;
        if let Some(reviews) = reviews {
            match store_reviews(runner, head, *number, &reviews).await {
                Ok(line) => hidden = line,
                Err(error) if reviews.is_empty() => {
                    output::warn(&format!("The empty review was not stored: {error:#}"))?
                }
                Err(error) => {
                    report.failure = Some(format!(
                        "the review was not stored, so the apply would hold these plans: {error:#}\n  fix: run this job again"
                    ));
                }
            }
        }
    }
    if let Some((step, number)) = step.as_ref().zip(pull) {
        match outlook::add_to(&mut report, step, number).await {
            Ok(line) => hidden += &line,
            Err(error) => output::warn(&format!(
                "The comment cannot say how this change will roll out: {error:#}"
            ))?,
        }
    }
    output::show_and_post(runner, pull, &hidden, &mut report).await?;
    if !is_refused {
        return Ok(Exit::of(&report));
    }
    match report.failure {
        Some(_) => bail!("the run failed, as the report above says"),
        None => bail!("the config has errors, which the report above lists"),
    }
}

/// Makes the report from the plan jobs' results. With no `step` input, this job plans everything itself.
async fn make_report(step: &Step<'_>, event: &PlanEvent) -> Result<(Report, Reviews)> {
    let base = step.base(event)?;
    let (report, reviews) = match step.input.name {
        Some(_) => matrix::report(step, event).await?,
        None => {
            plan::for_review(
                &step.project,
                &base,
                &step.options,
                step.handoff()?.hash_key(),
            )
            .await?
        }
    };
    let home = &step.project.home;
    let place = if home.is_top() {
        String::new()
    } else {
        format!(" -C {home}")
    };
    Ok((
        Report {
            command: Some(format!("fleetrun plan{place} --base {}", base.short())),
            ..report
        },
        reviews,
    ))
}

/// GitHub Enterprise Server has no artifact service. There this returns a line that keeps the reviews in the comment.
async fn store_reviews(
    runner: &Runner<'_>,
    head: &CommitId,
    pull: PullNumber,
    reviews: &Reviews,
) -> Result<String> {
    let file = review::write(head, Some(pull), reviews)?;
    let Some(artifacts) = Artifacts::of(runner)? else {
        let line = review::as_line(&file)?;
        ensure!(
            line.len() <= COMMENT_BYTES * 3 / 4,
            "it is too large for a comment, and this server keeps no artifacts"
        );
        return Ok(line);
    };
    let name = review::artifact_name(&runner.project(), head);
    artifacts
        .patient()
        .upload(&name, &[(review::FILE, &file)], Needed::AsLongAsAllowed)
        .await?;
    Ok(String::new())
}
