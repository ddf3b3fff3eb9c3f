//! Tells people how a rollout stands: in the summary, on its pull requests, or in the drift issue.

use anyhow::{Context, Result};
use itertools::Itertools;

use super::Rollout;
use crate::{
    app::{Exit, action::output},
    formats::v1::markers::Topic,
    model::{cause::Cause, outcome::Status},
    report,
    report::{Report, rollout},
    rollout::{
        ledger::Ledger,
        wave,
        wave::{Progress, RequestKind},
    },
    system::{clock, github::issue, secrets, terminal},
};

impl Rollout<'_> {
    pub(super) async fn report(
        &self,
        progress: &Progress,
        ledger: &Ledger,
        position: usize,
        is_over: bool,
        failure: Option<String>,
    ) -> Result<Exit> {
        let (runner, fleet, kind) = (self.step.runner, &self.fleet, progress.request.kind);
        let mut report = Report {
            outcomes: progress.outcomes.iter().cloned().sorted_by(|a, b| a.id.cmp(&b.id)).collect(),
            problems: self.warnings.clone(),
            failure,
            applied: kind == RequestKind::Apply,
            is_drift: kind == RequestKind::Drift,
            commit: Some(self.step.commit.clone()),
            waves: fleet.config.gates(),
            ..Report::default()
        };
        secrets::scrub(&mut report);
        let exit = if report.failure.is_some() { Exit::Failure } else { Exit::of(&report) };
        let assigned = progress.next_job.as_ref().filter(|job| job.assignment.is_some());
        if !is_over && assigned.is_none() {
            return Ok(exit);
        }
        if kind == RequestKind::Apply {
            let remaining = wave::remaining(fleet, ledger, kind, &self.filter, position, clock::now());
            let sizes =
                remaining.keys().filter_map(|id| fleet.wave_name(fleet.units.get(id)?)).counts().into_iter().collect();
            report.preface = rollout::progress(&fleet.config, progress, &sizes, is_over);
            report.next_wave = assigned.map(|job| job.wave.clone());
        }
        match assigned {
            Some(job) => {
                let blocks =
                    [report.preface.clone(), rollout::what_approval_allows(&fleet.config, progress, job)].concat();
                terminal::print_blocks(&blocks)?;
                runner.write_summary(&report::to_markdown(&blocks))?;
            }
            None => output::show(runner, &mut report)?,
        }

        report.links.extend(runner.run_url().map(|address| ("The run", address)));
        let markdown = report.markdown(report::COMMENT_BYTES);
        if kind == RequestKind::Drift {
            let (unsettled, seen): (Vec<_>, Vec<_>) =
                report.outcomes.iter().partition(|outcome| outcome.cause == Some(Cause::Unsettled));
            let is_clean = seen.iter().all(|outcome| outcome.status == Status::NoChanges);
            let unseen = unsettled.iter().map(|outcome| format!("`{}`", outcome.id)).collect_vec();
            let title = format!(
                "Drift in {}",
                if fleet.config.home.is_top() { "the fleet" } else { fleet.config.home.as_str() }
            );
            let done = issue::keep(&self.api, &runner.project(), &title, &markdown, is_clean, &unseen).await;
            terminal::print(done.context("cannot keep the drift issue; the job needs `issues: write`")?)?;
        }
        let topic = if kind == RequestKind::Apply { Topic::Rollout } else { Topic::Asked };
        for number in progress.pulls.iter().chain(&progress.request.pull) {
            // A comment that fails must not stop a rollout.
            if let Err(error) = output::comment(runner, *number, topic, &markdown, true).await {
                output::warn(&format!("Pull request {number} got no comment: {error:#}"))?;
            }
        }
        Ok(exit)
    }
}
