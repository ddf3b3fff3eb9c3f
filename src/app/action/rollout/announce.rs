//! Tells people how a rollout stands: in the summary, on its pull requests, or in the drift issue.

use anyhow::{Context, Result};
use itertools::Itertools;

use super::Rollout;
use crate::{
    app::{Exit, action::publish},
    model::outcome::{Cause, Status},
    report::{self, Report, rollout},
    rollout::{
        baton::{Baton, Task},
        order,
        record::Ledger,
    },
    system::{
        github::{comment::Topic, issue},
        secrets, terminal,
    },
};

impl Rollout<'_> {
    pub(super) async fn announce(
        &self,
        baton: &Baton,
        ledger: &Ledger,
        position: usize,
        is_over: bool,
        failure: Option<String>,
    ) -> Result<Exit> {
        let (runner, fleet, task) = (self.step.runner, &self.fleet, baton.request.task);
        let mut report = Report {
            outcomes: baton.outcomes.iter().cloned().sorted_by(|a, b| a.id.cmp(&b.id)).collect(),
            problems: self.warnings.clone(),
            failure,
            applied: task == Task::Apply,
            is_drift: task == Task::Drift,
            commit: Some(self.step.commit.clone()),
            waves: fleet.config.gates(),
            ..Report::default()
        };
        secrets::scrub(&mut report);
        let exit = if report.failure.is_some() { Exit::Failure } else { Exit::of(&report) };
        let claimed = baton.order.as_ref().filter(|order| order.ticket.is_some());
        if !is_over && claimed.is_none() {
            return Ok(exit);
        }
        if task == Task::Apply {
            let ahead = order::ahead(fleet, ledger, task, &self.filter, position);
            let sizes =
                ahead.keys().filter_map(|id| fleet.wave_name(fleet.units.get(id)?)).counts().into_iter().collect();
            report.preface = rollout::progress(&fleet.config, baton, &sizes, is_over);
            report.next_wave = claimed.map(|order| order.wave.clone());
        }
        match claimed {
            Some(order) => {
                let blocks = [report.preface.clone(), rollout::allowance(&fleet.config, baton, order)].concat();
                terminal::print(&report::to_text(&blocks))?;
                runner.write_summary(&report::to_markdown(&blocks))?;
            }
            None => publish::show(runner, &mut report)?,
        }

        report.links.extend(runner.run_url().map(|address| ("The run", address)));
        let markdown = report.markdown(report::COMMENT_BYTES);
        if task == Task::Drift {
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
        let topic = if task == Task::Apply { Topic::Rollout } else { Topic::Asked };
        for number in baton.pulls.iter().chain(&baton.request.pull) {
            // A comment that fails must not stop a rollout.
            if let Err(error) = publish::comment(runner, *number, topic, &markdown, true).await {
                publish::warn(&format!("Pull request {number} was not told: {error:#}"))?;
            }
        }
        Ok(exit)
    }
}
