//! Looks into the ledger and into git for what a plan alone does not show. `rollout::doubts` asks, and judges the answers.

use std::{cell::OnceCell, rc::Rc, sync::Arc};

use anyhow::{Context, Result};

use super::Driver;
use crate::{
    app::applied_configs::AppliedConfigs,
    model::{id::CommitId, memo::Memo, plan::Plan},
    repo::{
        config::cluster::Cluster,
        fleet::{Fleet, unit::Unit},
    },
    rollout::{
        assignment::Task,
        doubts::{CommitBefore, Doubts, Past, PlanInQuestion},
        ledger::Ledger,
        second_copy,
    },
    system::{clock, git::remote::Depth},
};

/// How many commits a shallow clone is given before it is given all.
const FIRST_DEPTH: usize = 100;

/// What has been looked up, for the units that ask next.
#[derive(Default)]
pub struct LookedUp {
    ledger_of_actions: OnceCell<Ledger>,
    removed: OnceCell<AppliedConfigs>,
    /// For a commit that lacks the config, what today's config makes of its files.
    earlier_fleets: Memo<CommitId, Option<Rc<Fleet>>>,
}

impl Driver<'_> {
    /// `fleet` is the fleet that `unit` belongs to.
    pub(super) fn doubts(
        &self,
        task: &Task,
        fleet: &Fleet,
        unit: &Unit,
        plan: &Plan,
    ) -> Result<Doubts> {
        let question = PlanInQuestion {
            task,
            plan,
            unit,
            fleet,
            head: self.worker.head,
            base: self.base,
        };
        let past = PastOfUnit {
            driver: self,
            task,
            fleet,
            unit,
            applied: OnceCell::new(),
        };
        question.doubts(&past, clock::now())
    }

    /// A pull request is planned without a ledger, and will be applied with the ledger of Actions.
    pub(super) fn with_ledger<T>(&self, task: &Task, look: impl FnOnce(&Ledger) -> T) -> Result<T> {
        if !task.is_reviewed() {
            return Ok(look(&self.recorder.ledger()));
        }
        let kept = &self.looked_up.ledger_of_actions;
        if let Some(ledger) = kept.get() {
            return Ok(look(ledger));
        }
        let branch = self.project.branch()?;
        let ledger = branch.read()?;
        Ok(look(kept.get_or_init(|| ledger)))
    }
}

struct PastOfUnit<'a> {
    driver: &'a Driver<'a>,
    task: &'a Task,
    fleet: &'a Fleet,
    unit: &'a Unit,
    applied: OnceCell<AppliedConfigs>,
}

impl PastOfUnit<'_> {
    fn tip(&self) -> Option<CommitId> {
        let commit = self.fleet.tree.commit.clone();
        commit.or_else(|| self.driver.project.repository.head())
    }

    fn walk_back(&self) -> Result<Option<CommitBefore<'_>>> {
        let project = self.driver.project;
        let Some(config_file) = project.config_in_the_repository() else {
            return Ok(None);
        };
        let paths = second_copy::defining_paths(self.unit);
        let mut repository = project.repository.reopen()?;
        let mut depth = Depth::Commits(FIRST_DEPTH);
        let mut next = self.tip();
        while let Some(commit) = next {
            if repository.commit(commit.as_str()).is_err() {
                repository.remote.fetch(&[&commit], depth)?;
                repository = repository.reopen()?;
                depth = Depth::Whole;
            }
            let has_the_unit = repository.has_all(&commit, &paths)?;
            let has_the_config = repository.has_all(&commit, &[&config_file])?;
            if has_the_unit && has_the_config {
                next = repository.parents(&commit)?.into_iter().next();
                continue;
            }
            let fleet = move || {
                let load = || {
                    let tree = Arc::new(repository.tree_at(&commit).ok()?);
                    let config = project
                        .config(&tree)
                        .unwrap_or_else(|_| self.fleet.config.clone());
                    Some(Rc::new(Fleet::load(&tree, config, &project.cache)))
                };
                let fleets = &self.driver.looked_up.earlier_fleets;
                fleets.get(commit.clone(), load)
            };
            return Ok(Some(CommitBefore {
                has_the_unit,
                has_the_config,
                fleet: Box::new(fleet),
            }));
        }
        Ok(None)
    }
}

impl Past for PastOfUnit<'_> {
    fn with_ledger<T>(&self, look: impl FnOnce(&Ledger) -> T) -> Result<T> {
        self.driver.with_ledger(self.task, look)
    }

    fn removed_units(&self, ledger: &Ledger) -> Vec<(&Fleet, &Unit)> {
        let driver = self.driver;
        let removed = driver.looked_up.removed.get_or_init(|| {
            let ids = second_copy::removed_but_built(driver.worker.head, ledger);
            AppliedConfigs::load(driver.project, ledger, &ids)
        });
        removed.units().into_values().collect()
    }

    fn commit_before(&self) -> Result<Option<CommitBefore<'_>>> {
        self.walk_back()
            .context("cannot tell whether this unit is new, as `from_scratch` would say")
    }

    fn last_applied(&self) -> Option<(&Fleet, &Unit)> {
        let id = &self.unit.id;
        let applied = self.applied.get_or_init(|| {
            AppliedConfigs::load(self.driver.project, &self.driver.recorder.ledger(), [id])
        });
        if !applied.is_exact(id) {
            return None;
        }
        applied.unit(id)
    }

    fn clusters_removed_since(&self, before: &Fleet) -> Vec<Arc<Cluster>> {
        let project = self.driver.project;
        let Some(tip) = self.tip() else {
            return Vec::new();
        };
        let last_written = |cluster: &Arc<Cluster>| {
            let mut since = project
                .repository
                .first_parents(&tip)
                .take_while(|commit| Some(commit) != before.tree.commit.as_ref());
            let commit = since.find(|commit| {
                project
                    .repository
                    .has_all(commit, &[&cluster.file])
                    .unwrap_or(false)
            })?;
            let load = || project.fleet(Some(&commit)).ok().map(Rc::new);
            let fleets = &self.driver.looked_up.earlier_fleets;
            let then = fleets.get(commit.clone(), load)?;
            then.clusters.get(&cluster.id).cloned()
        };
        let gone = before
            .clusters
            .values()
            .filter(|cluster| !self.fleet.clusters.contains_key(&cluster.id));
        gone.map(|cluster| last_written(cluster).unwrap_or_else(|| cluster.clone()))
            .collect()
    }
}
