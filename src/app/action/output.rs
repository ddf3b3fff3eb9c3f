//! Puts a report wherever people and later steps look for it.

use anyhow::{Context, Result};

use crate::{
    app::Exit,
    formats::{
        artifacts::report_artifact_name,
        v1::{action, json, markers::Topic},
    },
    model::{
        id::PullNumber,
        problem::{Problem, Refusal},
    },
    report::{self, Report},
    system::{
        github::{
            api,
            artifacts::{Artifacts, Needed},
            comment::{PostedComment, Thread},
            runner::Runner,
        },
        secrets, terminal,
    },
};

/// For a run that could not be made.
pub fn report_of_failure(error: anyhow::Error) -> Report {
    match error.downcast::<Refusal>() {
        Ok(Refusal(problems)) => Report {
            problems,
            ..Report::default()
        },
        Err(error) => Report {
            failure: Some(format!("{error:#}")),
            ..Report::default()
        },
    }
}

fn has_errors(report: &Report) -> bool {
    report.failure.is_some() || report.problems.iter().any(Problem::is_error)
}

/// Shows the report in the log, the summary and the step's outputs.
pub fn show(runner: &Runner<'_>, report: &mut Report) -> Result<()> {
    secrets::scrub(report);
    terminal::print_report(report)?;
    for command in report::annotations::of(report) {
        terminal::print_verbatim(&command)?;
    }
    runner.write_summary(&report.markdown(report::SUMMARY_BYTES))?;
    runner.write_outputs(&action::outputs(
        &report.outcomes,
        has_errors(report) || Exit::of(report) == Exit::Failure,
    ))
}

/// As `show`, and also uploads the report and posts it on the pull request `number`. The comment starts with `hidden`.
pub async fn show_and_post(
    runner: &Runner<'_>,
    number: Option<PullNumber>,
    hidden: &str,
    report: &mut Report,
) -> Result<()> {
    secrets::scrub(report);
    if report.outcomes.iter().any(|outcome| outcome.plan.is_some()) {
        match upload(runner, report).await {
            Ok(Some(address)) => report.links.push(("Download the report", address)),
            Ok(None) => {}
            Err(error) => warn(&format!(
                "The report was not uploaded as an artifact: {error:#}"
            ))?,
        }
    }
    show(runner, report)?;
    let Some(number) = number else { return Ok(()) };
    if let Some(address) = runner.run_url() {
        report.links.insert(0, ("Full report", address));
    }
    let is_news = !report.outcomes.is_empty() || has_errors(report);
    let markdown = format!(
        "{hidden}{}",
        report.markdown(report::COMMENT_BYTES.saturating_sub(hidden.len()))
    );
    comment(runner, number, Topic::Plan, |_| markdown.clone(), is_news).await
}

/// `write` makes the comment's new text from its current text.
pub async fn comment(
    runner: &Runner<'_>,
    number: PullNumber,
    topic: Topic,
    write: impl Fn(Option<&str>) -> String,
    is_news: bool,
) -> Result<()> {
    let thread = Thread {
        api: &runner.api()?,
        number,
        project: runner.project(),
        topic,
        run: runner.run_id(),
    };
    match thread.post(write, is_news).await {
        Ok(PostedComment::At(address)) => runner.write_outputs(&[(
            "comment-url",
            address.unwrap_or_default().replace(['\r', '\n'], ""),
        )]),
        Ok(PostedComment::Superseded) => {
            terminal::print("A newer run has commented already, and its comment stays.")
        }
        Ok(PostedComment::Unchanged) => Ok(()),
        Ok(PostedComment::NotNeeded) => {
            terminal::print("No unit is affected, so no comment is posted.")
        }
        Err(api::Error::Forbidden(said)) => warn(&format!(
            "No comment was posted, because the token is read-only, as it is for forks. Otherwise grant `pull-requests: write`. The report is in the step summary. ({said})"
        )),
        Err(error) => {
            Err(error).context("cannot post the comment; the report is in the step summary")
        }
    }
}

pub fn warn(message: &str) -> Result<()> {
    let message = secrets::scrubbed(message.to_owned());
    terminal::print_verbatim(&format!(
        "::warning title=fleetrun::{}",
        report::annotations::data(&message)
    ))
}

/// Returns the page from which the artifact is downloaded.
async fn upload(runner: &Runner<'_>, report: &Report) -> Result<Option<String>> {
    let Some(artifacts) = Artifacts::of(runner)? else {
        return Ok(None);
    };
    let markdown = report.markdown(usize::MAX);
    let json = json::outcomes(&report.outcomes).to_string();
    let name = report_artifact_name(&runner.project(), runner.run_id().attempt);
    let id = artifacts
        .upload(
            &name,
            &[
                ("report.md", markdown.as_bytes()),
                ("report.json", json.as_bytes()),
            ],
            Needed::ByAPullRequest,
        )
        .await?;
    Ok(runner.run_url().map(|run| format!("{run}/artifacts/{id}")))
}
