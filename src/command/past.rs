//! Units as they were last applied, for destroying them and for finding their drift.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::project::Project;
use crate::{
    affected::{Change, Selected, Selection},
    fleet::{Fleet, unit::Unit},
    model::{
        id::{CommitId, UnitId},
        outcome::{Diagnostic, Outcome, Status},
        record::{Ledger, Record},
    },
    run::{Job, Mode, Purpose, Run},
    schedule::{
        drift::Survey,
        removal::{self, Removed},
    },
};

/// How far back a unit is looked for that was applied before it was committed.
const MAX_SEARCHED: usize = 50;

#[derive(Default)]
pub struct Past {
    fleets: BTreeMap<CommitId, Result<Fleet, String>>,
    commits: BTreeMap<UnitId, CommitId>,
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
        let mut holds = |commit: &CommitId| {
            let load = || {
                project
                    .have(commit)
                    .and_then(|commit| project.fleet(Some(&commit)))
                    .map_err(|error| format!("{error:#}"))
            };
            let fleet = self.fleets.entry(commit.clone()).or_insert_with(load);
            fleet.as_ref().map(|fleet| fleet.units.get(id).is_some_and(|unit| !unit.broken)).map_err(Clone::clone)
        };
        let cause = match last.map(|last| (last, holds(last))) {
            Some((last, Ok(true))) => return Ok(last.clone()),
            Some((_, Err(cause))) if project.repository.is_shallow() => anyhow::bail!(cause),
            _ => "it was applied before it was committed, and no recent commit has it",
        };
        let newer = project.repository.head().map(|head| project.repository.first_parents(&head));
        let mut newer = newer.into_iter().flatten().take_while(|commit| Some(commit) != last).take(MAX_SEARCHED);
        newer.find(|commit| holds(commit) == Ok(true)).context(cause)
    }

    pub fn unit(&self, id: &UnitId) -> Option<(&Fleet, &Unit)> {
        let fleet = self.fleets.get(self.commits.get(id)?)?.as_ref().ok()?;
        Some((fleet, fleet.units.get(id)?))
    }

    pub fn units(&self) -> Removed<'_> {
        self.commits.keys().filter_map(|id| Some((id, self.unit(id)?))).collect()
    }

    /// Runs `ids`, which do not wait for each other, each in a checkout of its commit. `None` if `drive` declines.
    async fn run(
        &self,
        project: &Project,
        job: &Job<'_>,
        ledger: &Ledger,
        ids: &[&UnitId],
        drive: &impl AsyncFn(&Run<'_>) -> Result<Option<Vec<Outcome>>>,
    ) -> Result<Option<Vec<Outcome>>> {
        let mut outcomes = Vec::new();
        let groups: BTreeMap<_, _> =
            ids.iter().filter_map(|id| Some((self.commits.get(id)?, *id))).into_group_map().into_iter().collect();
        for (commit, ids) in groups {
            let Some((fleet, _)) = self.unit(ids[0]) else { continue };
            let reason = format!("as it was applied at {}", commit.short());
            let selection: Selection =
                ids.into_iter().map(|id| (id.clone(), Selected::new(Change::Changed, &reason))).collect();
            let checkout = project.repository.remote.check_out(commit)?;
            let setup = job.setup.elsewhere(&checkout.path().canonicalize()?, fleet, commit)?;
            let job = Job { setup: &setup, fleet, selection: &selection, ..job.clone() };
            let Some(done) = drive(&Run::new(job, ledger.clone())).await? else { return Ok(None) };
            outcomes.extend(done);
        }
        Ok(Some(outcomes))
    }

    /// Destroys `doomed`, each once its dependents are gone.
    pub async fn destroy(
        &self,
        project: &Project,
        job: &Job<'_>,
        ledger: &Ledger,
        doomed: &[UnitId],
        drive: &impl AsyncFn(&Run<'_>) -> Result<Option<Vec<Outcome>>>,
    ) -> Result<Option<Vec<Outcome>>> {
        let job = Job { purpose: Purpose::Destroy, allow_destroy: true, warrants: None, ..job.clone() };
        let removed = self.units();
        let mut standing: BTreeSet<&UnitId> = doomed.iter().collect();
        let (mut open, mut outcomes) = (doomed.iter().collect_vec(), Vec::new());
        loop {
            let free = open.extract_if(.., |id| removal::needer(&removed, &standing, id).is_none()).collect_vec();
            if free.is_empty() {
                outcomes.extend(
                    open.iter().filter_map(|id| Some(removal::waiting(id, removal::needer(&removed, &standing, id)?))),
                );
                return Ok(Some(outcomes));
            }
            let Some(done) = self.run(project, &job, ledger, &free, drive).await? else { return Ok(None) };
            standing.retain(|id| !done.iter().any(|outcome| outcome.id == **id && outcome.status == Status::Destroyed));
            outcomes.extend(done);
        }
    }

    /// The outcomes of all but the current units of a search for drift.
    pub async fn drift(
        &self,
        project: &Project,
        job: &Job<'_>,
        ledger: &Ledger,
        survey: &Survey,
    ) -> Result<Vec<Outcome>> {
        let plan = async |run: &Run<'_>| Ok(Some(run.walk(Mode::Plan).await));
        let planned = self.run(project, job, ledger, &survey.behind.iter().collect_vec(), &plan).await?;
        Ok([planned.unwrap_or_default(), self.lost.clone(), survey.unsettled.clone()].concat())
    }
}
