//! Units as they were last applied, for destroying them and for finding their drift.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::project::Project;
use crate::{
    model::{
        id::{CommitId, UnitId},
        outcome::{Diagnostic, Outcome},
    },
    repo::{
        affected::{Selected, SelectedAs, Selection},
        fleet::{Fleet, unit::Unit},
    },
    rollout::{
        ledger::{Ledger, Record},
        removal::AsApplied,
    },
    system::git::remote::Depth,
};

/// How far back a unit is looked for that was applied before it was committed.
const MAX_SEARCHED: usize = 50;
/// Commits cost little to pass, as long as their fleets are not loaded.
const MAX_WALKED: usize = 10_000;

/// How a commit has a unit, compared with the unit's last apply.
#[derive(PartialEq, Eq)]
enum UnitAtCommit {
    AsApplied,
    Different,
    Absent,
}

#[derive(Default)]
pub struct AppliedConfigs {
    fleets: BTreeMap<CommitId, Result<Fleet, String>>,
    commits: BTreeMap<UnitId, CommitId>,
    next_commits: BTreeMap<CommitId, Option<CommitId>>,
    /// The units for which only a similar config was found: the applied config was never committed, or its commit is gone.
    inexact: BTreeSet<UnitId>,
    /// A failed outcome for each unit whose config was not found.
    pub not_found: Vec<Outcome>,
}

impl AppliedConfigs {
    pub fn load<'a>(
        project: &Project,
        ledger: &Ledger,
        ids: impl IntoIterator<Item = &'a UnitId>,
    ) -> Self {
        let mut configs = Self::default();
        for (id, record) in ids
            .into_iter()
            .filter_map(|id| ledger.units.get_key_value(id))
        {
            match configs.find(project, id, record) {
                Ok(commit) => {
                    configs.commits.insert(id.clone(), commit);
                }
                Err(error) => {
                    let detail = format!(
                        "{error:#}\nfix: restore its files, commit them, and remove them again; or forget the unit"
                    );
                    let error = Diagnostic::new("its last config is not to be found", detail);
                    configs.not_found.push(Outcome::failed(id.clone(), error));
                }
            }
        }
        configs
    }

    /// As `load`, for one commit at a time, since each commit takes a whole fleet in memory.
    pub fn in_turn<'a>(
        project: &'a Project,
        ledger: &'a Ledger,
        ids: impl IntoIterator<Item = &'a UnitId>,
    ) -> impl Iterator<Item = Self> {
        let groups = ids
            .into_iter()
            .into_group_map_by(|id| ledger.get(id).and_then(Record::last_commit));
        groups
            .into_iter()
            .sorted()
            .map(|(_, ids)| Self::load(project, ledger, ids))
    }

    /// Looks through the recent commits for any one id of each list.
    pub fn search(project: &Project, mut lists: Vec<&[UnitId]>) -> Self {
        let mut configs = Self::default();
        let head = project.repository.head();
        for commit in head
            .iter()
            .flat_map(|head| project.repository.first_parents(head))
            .take(MAX_SEARCHED)
        {
            if lists.is_empty() {
                break;
            }
            let Ok(fleet) = project.fleet(Some(&commit)) else {
                continue;
            };
            let before = lists.len();
            lists.retain(|ids| {
                let found = ids
                    .iter()
                    .find(|id| fleet.units.get(id).is_some_and(|unit| !unit.broken));
                if let Some(id) = found {
                    configs.commits.insert(id.clone(), commit.clone());
                }
                found.is_none()
            });
            if lists.len() < before {
                configs.fleets.insert(commit, Ok(fleet));
            }
        }
        configs
    }

    fn find(&mut self, project: &Project, id: &UnitId, record: &Record) -> Result<CommitId> {
        let last = record.last_commit();
        let mut repository = project.repository.clone();
        let mut nearest = match last.map(|last| (last, self.compare(project, last, id, record))) {
            Some((last, Ok(UnitAtCommit::AsApplied))) => return Ok(last.clone()),
            Some((last, Ok(UnitAtCommit::Different))) => Some(last.clone()),
            // Origin may no longer have that commit, as after its history was rewritten. Another may be just as good.
            Some((_, Err(cause))) if repository.is_shallow() => {
                let head = repository.commit("HEAD")?;
                repository
                    .remote
                    .fetch(&[&head], Depth::Whole)
                    .context(cause)?;
                repository = repository.reopen()?;
                None
            }
            _ => None,
        };
        let head = repository.head();
        let recent = || head.iter().flat_map(|head| repository.first_parents(head));
        // Edits that were applied are mostly in the very next commit.
        let next = last.and_then(|last| {
            let find = || {
                recent()
                    .take(MAX_WALKED)
                    .tuple_windows()
                    .find(|(_, parent)| parent == last)
            };
            self.next_commits
                .entry(last.clone())
                .or_insert_with(|| find().map(|(next, _)| next))
                .clone()
        });
        if let Some(next) = next
            && self.compare(project, &next, id, record) == Ok(UnitAtCommit::AsApplied)
        {
            return Ok(next);
        }
        for commit in recent()
            .take_while(|commit| Some(commit) != last)
            .take(MAX_SEARCHED)
        {
            match self.compare(project, &commit, id, record) {
                Ok(UnitAtCommit::AsApplied) => return Ok(commit),
                Ok(UnitAtCommit::Different) => nearest = nearest.or(Some(commit)),
                Ok(UnitAtCommit::Absent) | Err(_) => {}
            }
        }
        self.inexact.insert(id.clone());
        nearest.context("it was applied before it was committed, and no recent commit has it")
    }

    /// Loads the fleet of `commit` at most once. The error says why that fleet cannot be loaded.
    fn compare(
        &mut self,
        project: &Project,
        commit: &CommitId,
        id: &UnitId,
        record: &Record,
    ) -> Result<UnitAtCommit, String> {
        let load = || {
            let fleet = project
                .fetch_commit(commit)
                .and_then(|commit| project.fleet(Some(&commit)));
            fleet.map_err(|error| format!("{error:#}"))
        };
        let fleet = self
            .fleets
            .entry(commit.clone())
            .or_insert_with(load)
            .as_ref()
            .map_err(Clone::clone)?;
        let Some(unit) = fleet.units.get(id).filter(|unit| !unit.broken) else {
            return Ok(UnitAtCommit::Absent);
        };
        if record
            .applied
            .as_ref()
            .is_none_or(|applied| applied.fingerprint == unit.fingerprint)
        {
            Ok(UnitAtCommit::AsApplied)
        } else {
            Ok(UnitAtCommit::Different)
        }
    }

    pub fn unit(&self, id: &UnitId) -> Option<(&Fleet, &Unit)> {
        let fleet = self.fleets.get(self.commits.get(id)?)?.as_ref().ok()?;
        Some((fleet, fleet.units.get(id)?))
    }

    /// As `unit`, with an error that says why the unit was not found.
    pub fn required(&self, id: &UnitId) -> Result<(&Fleet, &Unit)> {
        let errors = self
            .not_found
            .iter()
            .filter(|outcome| outcome.id == *id)
            .flat_map(|outcome| &outcome.errors);
        self.unit(id).with_context(|| {
            format!(
                "{id} is no longer in the config\n{}",
                itertools::join(errors, "\n")
            )
        })
    }

    pub fn units(&self) -> AsApplied<'_> {
        self.commits
            .keys()
            .filter_map(|id| Some((id, self.unit(id)?)))
            .collect()
    }

    /// Whether the config that was found for the unit is the very one that was applied.
    pub fn is_exact(&self, id: &UnitId) -> bool {
        !self.inexact.contains(id)
    }

    /// `ids` by the commit that they were applied at, each group with that commit's fleet.
    pub fn by_commit<'a>(
        &self,
        ids: impl IntoIterator<Item = &'a UnitId>,
    ) -> Vec<(&Fleet, Selection)> {
        let mut groups: BTreeMap<&CommitId, (&Fleet, Selection)> = BTreeMap::new();
        for id in ids {
            let Some(commit) = self.commits.get(id) else {
                continue;
            };
            let Some((fleet, _)) = self.unit(id) else {
                continue;
            };
            let selected = Selected::new(
                SelectedAs::Changed,
                format!("as it was applied at {}", commit.short()),
            );
            let (_, selection) = groups.entry(commit).or_insert((fleet, Selection::new()));
            selection.insert(id.clone(), selected);
        }
        groups.into_values().collect()
    }
}
