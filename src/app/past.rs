//! Units as they were last applied, for destroying them and for finding their drift.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::project::Project;
use crate::{
    model::{
        id::{CommitId, UnitId},
        outcome::{Cause, Diagnostic, Outcome, Status},
    },
    repo::{
        affected::{Change, Selected, Selection},
        fleet::{Fleet, unit::Unit},
    },
    rollout::{
        drift::Survey,
        record::{Ledger, Record},
        removal::Removed,
    },
    worker::{Job, Mode, Run},
};

/// How far back a unit is looked for that was applied before it was committed.
const MAX_SEARCHED: usize = 50;

#[derive(Default)]
pub struct Past {
    fleets: BTreeMap<CommitId, Result<Fleet, String>>,
    commits: BTreeMap<UnitId, CommitId>,
    /// The units whose config there is not quite the one applied, as that was never committed or its commit is gone.
    inexact: BTreeSet<UnitId>,
    /// The units whose config was not found.
    pub lost: Vec<Outcome>,
}

impl Past {
    pub fn load<'a>(project: &Project, ledger: &Ledger, ids: impl IntoIterator<Item = &'a UnitId>) -> Self {
        let mut past = Self::default();
        for (id, record) in ids.into_iter().filter_map(|id| ledger.get_key_value(id)) {
            match past.find(project, id, record) {
                Ok(commit) => drop(past.commits.insert(id.clone(), commit)),
                Err(error) => {
                    let detail = format!(
                        "{error:#}\nfix: restore its files, commit them, and remove them again; or forget the unit"
                    );
                    past.lost.push(Outcome::failed(
                        id.clone(),
                        Diagnostic::new("its last config is not to be found", detail),
                    ));
                }
            }
        }
        past
    }

    fn find(&mut self, project: &Project, id: &UnitId, record: &Record) -> Result<CommitId> {
        let last = record.last_commit();
        let applied = record.applied.as_ref().map(|applied| applied.fingerprint);
        // Whether the commit has the unit as it was applied. `None` if it lacks the unit.
        let mut is_exact = |commit: &CommitId| {
            let load = || {
                project
                    .have(commit)
                    .and_then(|commit| project.fleet(Some(&commit)))
                    .map_err(|error| format!("{error:#}"))
            };
            let fleet = self.fleets.entry(commit.clone()).or_insert_with(load).as_ref().map_err(Clone::clone)?;
            let unit = fleet.units.get(id).filter(|unit| !unit.broken);
            Ok::<_, String>(unit.map(|unit| applied.is_none_or(|applied| applied == unit.fingerprint)))
        };
        let mut nearest = match last.map(|last| (last, is_exact(last))) {
            Some((last, Ok(Some(true)))) => return Ok(last.clone()),
            Some((last, Ok(Some(false)))) => Some(last.clone()),
            Some((_, Err(cause))) if project.repository.is_shallow() => anyhow::bail!(cause),
            _ => None,
        };
        let newer = project.repository.head().map(|head| project.repository.first_parents(&head));
        for commit in newer.into_iter().flatten().take_while(|commit| Some(commit) != last).take(MAX_SEARCHED) {
            match is_exact(&commit) {
                Ok(Some(true)) => return Ok(commit),
                Ok(Some(false)) => nearest = nearest.or(Some(commit)),
                _ => {}
            }
        }
        self.inexact.insert(id.clone());
        nearest.context("it was applied before it was committed, and no recent commit has it")
    }

    pub fn unit(&self, id: &UnitId) -> Option<(&Fleet, &Unit)> {
        let fleet = self.fleets.get(self.commits.get(id)?)?.as_ref().ok()?;
        Some((fleet, fleet.units.get(id)?))
    }

    pub fn units(&self) -> Removed<'_> {
        self.commits.keys().filter_map(|id| Some((id, self.unit(id)?))).collect()
    }

    /// Gives `drive` a run for each commit that some of `ids` are at. They do not wait for each other. `None` if it declines.
    pub async fn run<T>(
        &self,
        job: &Job<'_>,
        ledger: &Ledger,
        ids: &[&UnitId],
        drive: &impl AsyncFn(&Run<'_>) -> Result<Option<Vec<T>>>,
    ) -> Result<Option<Vec<T>>> {
        let mut results = Vec::new();
        let groups: BTreeMap<_, _> =
            ids.iter().filter_map(|id| Some((self.commits.get(id)?, *id))).into_group_map().into_iter().collect();
        for (commit, ids) in groups {
            let Some((fleet, _)) = self.unit(ids[0]) else { continue };
            let reason = format!("as it was applied at {}", commit.short());
            let selection: Selection =
                ids.into_iter().map(|id| (id.clone(), Selected::new(Change::Changed, &reason))).collect();
            let setup = job.setup.earlier(fleet)?;
            let job = Job { setup: &setup, fleet, selection: &selection, ..job.clone() };
            let Some(done) = drive(&Run::new(job, ledger.clone())).await? else { return Ok(None) };
            results.extend(done);
        }
        Ok(Some(results))
    }

    /// The outcomes of all but the current units of a search for drift.
    pub async fn drift(&self, job: &Job<'_>, ledger: &Ledger, survey: &Survey) -> Result<Vec<Outcome>> {
        // Planned from another config, what is still to be applied would show as drift.
        let (unknown, known): (Vec<_>, Vec<_>) =
            survey.behind.iter().filter(|id| self.commits.contains_key(id)).partition(|id| self.inexact.contains(id));
        let unknown = unknown.into_iter().map(|id| Outcome::stopped(id.clone(), Status::Skipped, Cause::Unsettled));
        let plan = async |run: &Run<'_>| Ok(Some(run.walk(Mode::Plan).await));
        let planned = self.run(job, ledger, &known, &plan).await?;
        Ok([planned.unwrap_or_default(), unknown.collect(), self.lost.clone(), survey.unsettled.clone()].concat())
    }
}
