//! Tells people how a rollout stands: in the summary, on its pull requests, or in the drift issue.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::Rollout;
use crate::{
    app::{Exit, action::output, standings},
    formats::v1::markers::{LAST_RUN, Topic},
    model::{
        id::{PullNumber, UnitId},
        outcome::Status,
        reason::Reason,
    },
    report::{
        self, RepairBy, Report,
        document::Block,
        glance::RolloutSummary,
        rollout,
        workflows::{self, WorkflowKind},
    },
    rollout::{
        ledger::Ledger,
        overview,
        request::RequestKind,
        result,
        wave::{self, RunState},
    },
    system::{clock, github::issue, secrets, terminal},
};

/// How many pull requests have a comment that is kept up to date, so that a step's requests do not grow with the backlog.
const MAX_COMMENTED: usize = 3;

/// Where a run stands when it reports.
pub struct RunPosition {
    /// The position of the next wave.
    pub position: usize,
    pub is_over: bool,
    /// Whether the run has more to tell than what waits.
    pub has_acted: bool,
    pub is_replaced: bool,
    pub failure: Option<String>,
}

pub fn newest_pulls(ledger: &Ledger) -> impl Iterator<Item = PullNumber> + use<> {
    ledger
        .pulls_under_way()
        .into_keys()
        .rev()
        .take(MAX_COMMENTED)
}

/// Whether what this run has done or left undone with the unit is known to be for other pull requests alone.
fn is_only_of_others(id: &UnitId, number: PullNumber, state: &RunState, ledger: &Ledger) -> bool {
    let reviewed = state
        .reviewed
        .get(id)
        .into_iter()
        .flat_map(|reviews| reviews.pulls.iter().copied().map(Some));
    let changes = ledger
        .get(id)
        .into_iter()
        .flat_map(|record| record.pending());
    let pulls = reviewed
        .chain(changes.map(|change| ledger.change_name(change.commit).pull))
        .collect_vec();
    let is_unreviewed = state
        .reviewed
        .get(id)
        .is_some_and(|reviews| reviews.has_unreviewed_commits);
    !pulls.is_empty() && !pulls.contains(&Some(number)) && !is_unreviewed
}

impl Rollout<'_> {
    pub(super) async fn report(&self, state: &mut RunState, at: RunPosition) -> Result<Exit> {
        let RunPosition {
            position,
            is_over,
            has_acted,
            is_replaced,
            failure,
        } = at;
        let runner = self.step.runner;
        let fleet = &self.fleet;
        let kind = state.request.kind;
        let ledger = &self.recorder.ledger().clone();
        let mut report = Report {
            outcomes: state
                .outcomes
                .iter()
                .cloned()
                .sorted_by(|a, b| a.id.cmp(&b.id))
                .collect(),
            problems: self.warnings.clone(),
            failure,
            applied: kind == RequestKind::Apply,
            is_drift: kind == RequestKind::Drift,
            repair: (kind == RequestKind::Drift).then(|| {
                RepairBy::Workflow(workflows::name(&fleet.config.home, WorkflowKind::Apply))
            }),
            commit: Some(self.step.commit.clone()),
            waves: fleet.config.gates(),
            ..Report::default()
        };
        secrets::scrub(&mut report);
        let exit = match report.failure {
            Some(_) => Exit::Failure,
            // What waits has failed a run already, and must not fail another every half hour.
            None if state.request.origin.is_schedule() && state.is_applying() && !has_acted => {
                Exit::Success
            }
            None => Exit::of(&report),
        };
        let reserved = state
            .next_job
            .as_ref()
            .filter(|job| job.reservation.is_some());
        if !is_over && reserved.is_none() {
            return Ok(exit);
        }
        if kind == RequestKind::Apply {
            let remaining =
                wave::remaining(fleet, ledger, kind, &self.filter, position, clock::now());
            let sizes = remaining
                .keys()
                .filter_map(|id| fleet.wave_name(fleet.units.get(id)?))
                .counts()
                .into_iter()
                .collect();
            report.preface = rollout::progress(&fleet.config, ledger, state, &sizes, is_over);
            report.next_wave = reserved.map(|job| job.wave.clone());
        }
        match reserved {
            Some(job) => {
                let blocks = [
                    report.preface.clone(),
                    rollout::what_approval_allows(&fleet.config, state, job),
                ]
                .concat();
                terminal::print_blocks(&blocks)?;
                runner.write_summary(&report::to_markdown(&blocks))?;
            }
            None => output::show(runner, &mut report)?,
        }

        if let Some(address) = runner.run_url() {
            report.links.push(("The run", address));
        }
        if kind == RequestKind::Apply {
            // The run that took over has the better story to tell.
            let has_acted = (has_acted || reserved.is_some()) && !is_replaced;
            self.comment_on_pulls(state, ledger, &report, has_acted)
                .await?;
            return Ok(exit);
        }
        let markdown = report.markdown(report::COMMENT_BYTES);
        if kind == RequestKind::Drift {
            let (unsettled, seen): (Vec<_>, Vec<_>) = report
                .outcomes
                .iter()
                .partition(|outcome| outcome.cause == Some(Reason::Unsettled));
            let is_clean = seen
                .iter()
                .all(|outcome| outcome.status == Status::NoChanges);
            let unseen = unsettled
                .iter()
                .map(|outcome| format!("`{}`", outcome.id))
                .collect_vec();
            let place = if fleet.config.home.is_top() {
                "the fleet"
            } else {
                fleet.config.home.as_str()
            };
            let title = format!("Drift in {place}");
            let done = issue::keep(
                &self.api,
                &runner.project(),
                &title,
                &markdown,
                is_clean,
                &unseen,
            )
            .await;
            let done =
                done.context("cannot keep the drift issue; the job needs `issues: write`")?;
            terminal::print(done)?;
            // This job cannot write the ledger, so a notice that fails is not sent later. The issue stays.
            let drifted = result::drifted(&report.outcomes);
            if done == issue::OPENED && !drifted.is_empty() {
                let messenger = self.messenger(fleet);
                messenger.deliver(messenger.of_drift(&drifted)).await;
            }
        }
        if let Some(number) = state.request.pull {
            self.comment(number, Topic::Asked, |_| markdown.clone())
                .await?;
        }
        Ok(exit)
    }

    /// Each comment shows its own pull request's waves, as the ledger has them, and then the last run that did anything.
    async fn comment_on_pulls(
        &self,
        state: &mut RunState,
        ledger: &Ledger,
        report: &Report,
        has_acted: bool,
    ) -> Result<()> {
        let runner = self.step.runner;
        let head = self.head()?;
        let mut ledger = ledger.clone();
        let decisions = standings::look(&head, &mut ledger);
        let under_way = ledger.pulls_under_way();
        let newest = newest_pulls(&ledger).collect_vec();
        let repository = format!("{}/{}", runner.server(), self.api.repository);
        let mut summary = RolloutSummary::new(&head, &repository, true);
        let is_idle = state.request.origin.is_schedule() && !has_acted;
        let others = state.pulls.iter().chain(&state.request.pull);
        let numbers = newest
            .iter()
            .chain(others)
            .copied()
            .unique()
            .take(if is_idle { 1 } else { usize::MAX })
            .collect_vec();
        for number in numbers {
            let commits = under_way.get(&number);
            if commits.is_some() && !newest.contains(&number) {
                let text = report::to_markdown(&summary.see_status_page(&self.branch.name));
                self.comment(number, Topic::Rollout, |_| text.clone())
                    .await?;
                state.pulls.remove(&number);
                continue;
            }
            // A pull request that a manual run names may have nothing to do with the rollout, and is shown the whole rollout.
            let none = BTreeSet::new();
            let is_in_the_rollout = commits.is_some() || state.pulls.contains(&number);
            let rows = overview::rows_about(
                &head,
                &ledger,
                &decisions,
                is_in_the_rollout.then_some(commits.unwrap_or(&none)),
            );
            summary.own_change = is_in_the_rollout.then(|| format!("#{number}"));
            let mut own_report = report.clone();
            own_report.outcomes.retain(|outcome| {
                !is_in_the_rollout || !is_only_of_others(&outcome.id, number, state, &ledger)
            });
            if own_report.outcomes.len() < report.outcomes.len() {
                // The list counts the units of the whole run.
                own_report
                    .preface
                    .retain(|block| !matches!(block, Block::List(_)));
            }
            let waves = report::to_markdown(&summary.of_pull(&secrets::scrubbed(rows))) + LAST_RUN;
            let room = report::COMMENT_BYTES.saturating_sub(waves.len());
            let write = |old: Option<&str>| {
                let kept = old
                    .and_then(|old| Some(old.split_once(LAST_RUN)?.1))
                    .filter(|kept| kept.len() <= room);
                match (kept, commits) {
                    (Some(kept), Some(_)) if !has_acted => format!("{waves}{kept}"),
                    // What an earlier run had to say is out of date, now that nothing is left.
                    (_, None) if !has_acted => waves.clone(),
                    _ if own_report.outcomes.is_empty()
                        && !report.outcomes.is_empty()
                        && report.failure.is_none() =>
                    {
                        format!(
                            "{waves}{}",
                            kept.filter(|_| commits.is_some()).unwrap_or_default()
                        )
                    }
                    _ => format!("{waves}{}", own_report.markdown(room)),
                }
            };
            self.comment(number, Topic::Rollout, write).await?;
        }
        state.pulls.extend(newest);
        Ok(())
    }

    /// A comment that fails must not stop a rollout.
    async fn comment(
        &self,
        number: PullNumber,
        topic: Topic,
        write: impl Fn(Option<&str>) -> String,
    ) -> Result<()> {
        let posted = output::comment(self.step.runner, number, topic, write, true).await;
        posted.or_else(|error| {
            output::warn(&format!("Pull request {number} got no comment: {error:#}"))
        })
    }
}
