//! An apply that a person confirms at the terminal.

use anyhow::{Result, ensure};

use super::{Pass, Visit, Visits, Work};
use crate::{
    model::outcome::Status,
    report::Report,
    system::{secrets, terminal},
    worker::Declined,
};

impl<'a> Work<'a> {
    /// Plans what can be planned, asks, and applies those very plans. The units that were deferred can then be planned
    /// in turn, so nothing is applied unseen.
    pub(super) async fn apply_as_confirmed(&self, mut visits: Visits<'a>) -> Result<Visits<'a>> {
        let mut deferred_before = usize::MAX;
        loop {
            visits = self.walk(Pass::PlanAndSave, visits).await;
            let planned = visits
                .values()
                .filter_map(Visit::outcome)
                .filter(|outcome| outcome.status != Status::Applied);
            let report = secrets::scrubbed(Report {
                outcomes: planned.cloned().collect(),
                ..Report::default()
            });
            if report
                .outcomes
                .iter()
                .any(|outcome| outcome.status == Status::Changes)
                && !self.interrupt().is_raised()
            {
                terminal::note(&format!("\n{}", report.text(terminal::colours())));
                ensure!(self.is_confirmed().await?, Declined);
            }
            visits = self.walk(Pass::ApplySaved, visits).await;
            let outcomes = visits.values().filter_map(Visit::outcome);
            let deferred = outcomes
                .filter(|outcome| outcome.status == Status::Deferred)
                .count();
            if deferred == 0 || deferred >= deferred_before {
                return Ok(visits);
            }
            deferred_before = deferred;
        }
    }

    async fn is_confirmed(&self) -> Result<bool> {
        terminal::note("Apply these plans? Type yes to go on:");
        let answer = tokio::task::spawn_blocking(|| std::io::stdin().lines().next().transpose());
        let is_yes = |line: String| ["yes", "y"].contains(&line.trim().to_lowercase().as_str());
        tokio::select! {
            answer = answer => Ok(answer??.is_some_and(is_yes)),
            () = self.interrupt().raised() => Ok(false),
        }
    }
}
