//! Puts a report wherever people and later steps look for it.

use anyhow::{Context, Result};
use serde_json::json;

use crate::{
    app::Exit,
    model::{id::PullNumber, outcome::Status},
    report::{self, Report},
    system::{
        github::{
            api,
            artifacts::Artifacts,
            comment::{Posted, Thread, Topic},
            runner::Runner,
        },
        secrets, terminal,
    },
};

/// GitHub drops a job's outputs past 1 MB, counted in UTF-16.
const MAX_OUTPUT_BYTES: usize = 400_000;

/// In the log, the summary and the step's outputs.
pub fn show(runner: &Runner<'_>, report: &mut Report) -> Result<()> {
    secrets::scrub(report);
    terminal::print(&report.text())?;
    report::annotations::of(report).iter().try_for_each(|command| terminal::print_verbatim(command))?;
    runner.write_summary(&report.markdown(report::SUMMARY_BYTES))?;
    runner.write_outputs(&outputs(report))
}

/// Also as an artifact, and on the pull request with this `number`.
pub async fn publish(runner: &Runner<'_>, number: Option<PullNumber>, report: &mut Report) -> Result<()> {
    secrets::scrub(report);
    if report.outcomes.iter().any(|outcome| outcome.plan.is_some()) {
        match upload(runner, report).await {
            Ok(address) => report.links.extend(address.map(|address| ("Download the report", address))),
            Err(error) => warn(&format!("The report was not uploaded as an artifact: {error:#}"))?,
        }
    }
    show(runner, report)?;
    let Some(number) = number else { return Ok(()) };
    report.links.splice(..0, runner.run_url().map(|address| ("Full report", address)));
    let is_news = !report.outcomes.is_empty()
        || report.failure.is_some()
        || report.problems.iter().any(|problem| problem.is_error());
    comment(runner, number, Topic::Plan, &report.markdown(report::COMMENT_BYTES), is_news).await
}

pub async fn comment(
    runner: &Runner<'_>,
    number: PullNumber,
    topic: Topic,
    markdown: &str,
    is_news: bool,
) -> Result<()> {
    let thread = Thread { api: &runner.api()?, number, project: runner.project(), topic, run: runner.run_id() };
    match thread.post(markdown, is_news).await {
        Ok(Posted::At(address)) => {
            runner.write_outputs(&[("comment-url", address.unwrap_or_default().replace(['\r', '\n'], ""))])
        }
        Ok(Posted::Superseded) => terminal::print("A newer run has commented already, and its comment stays."),
        Ok(Posted::NotNeeded) => terminal::print("No unit is affected, so no comment is posted."),
        Err(api::Error::Forbidden(said)) => warn(&format!(
            "No comment was posted, because the token is read-only, as it is for forks and Dependabot. Otherwise grant `pull-requests: write`. The report is in the step summary. ({said})"
        )),
        Err(error) => Err(error).context("cannot post the comment; the report is in the step summary"),
    }
}

pub fn warn(message: &str) -> Result<()> {
    let message = secrets::scrubbed(message.to_owned());
    terminal::print_verbatim(&format!("::warning title=fleetrun::{}", report::annotations::data(&message)))
}

/// Returns the page from which the artifact is downloaded.
async fn upload(runner: &Runner<'_>, report: &Report) -> Result<Option<String>> {
    let Some(artifacts) = Artifacts::of(runner)? else { return Ok(None) };
    let (markdown, json) = (report.markdown(usize::MAX), report::json::outcomes(&report.outcomes).to_string());
    let name = format!("fleetrun-report-{}-{}", runner.project().short(), runner.run_id().attempt);
    let id = artifacts.upload(&name, &[("report.md", markdown.as_bytes()), ("report.json", json.as_bytes())]).await?;
    Ok(runner.run_url().map(|run| format!("{run}/artifacts/{id}")))
}

/// Ids, statuses and counts only: the runner drops an output that holds anything it has masked.
fn outputs(report: &Report) -> Vec<(&'static str, String)> {
    let any = |statuses: &[Status]| report.outcomes.iter().any(|outcome| statuses.contains(&outcome.status));
    let failed = report.failure.is_some()
        || report.problems.iter().any(|problem| problem.is_error())
        || Exit::of(report) == Exit::Failure;
    let units = report.outcomes.iter().map(|outcome| json!({"id": outcome.id, "status": outcome.status}));
    let units = units.collect::<serde_json::Value>().to_string();
    let mut outputs = vec![
        (
            "result",
            if failed {
                "failed"
            } else if any(&[Status::Changes, Status::Deferred, Status::Applied, Status::Destroyed]) {
                "changes"
            } else {
                "no-changes"
            }
            .to_owned(),
        ),
        (
            "destroys",
            report
                .outcomes
                .iter()
                .flat_map(|outcome| outcome.changes())
                .any(|change| change.is_dangerous())
                .to_string(),
        ),
    ];
    outputs.extend((units.len() <= MAX_OUTPUT_BYTES).then_some(("units", units)));
    outputs
}
