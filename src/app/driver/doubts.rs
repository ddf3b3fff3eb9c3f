//! Looks into the ledger and into git for what a plan alone does not show. Few plans need that, so it is done on demand.

use std::{cell::OnceCell, rc::Rc, sync::Arc};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::Driver;
use crate::{
    app::applied_configs::AppliedConfigs,
    model::{
        id::CommitId,
        key::KeyPath,
        memo::Memo,
        plan::{Change, Plan},
        reason::Reason,
    },
    repo::{
        affected::renames::{self, Lookalikes},
        config::cluster::Cluster,
        fleet::{Fleet, unit::Unit},
    },
    rollout::{
        assignment::Task,
        ledger::{Ledger, due},
        second_copy::{self, Recorded},
        shared_state::{self, SharedPlan},
        stepwise,
    },
    system::{clock, git::remote::Depth},
    worker::Doubts,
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
        let mut doubts = Doubts::default();
        if task.is_of_the_past() {
            return Ok(doubts);
        }
        if plan.starts_from_nothing {
            doubts.hold =
                self.with_ledger(task, |ledger| self.second_copy(fleet, unit, ledger))??;
        }
        let head = self.worker.head;
        let at_base = self.base.and_then(|base| {
            base.units
                .get(&unit.id)
                .or_else(|| fleet.moved_from(unit, base))
        });
        let running = |path: &KeyPath| {
            self.with_ledger(task, |ledger| stepwise::running_value(ledger, unit, path))
        };
        // A plan without a base shows where main is going, and the apply goes there step by step.
        if !plan.starts_from_nothing
            && !plan.changes.is_empty()
            && (at_base.is_some() || task.changes_anything())
        {
            let before = if task.changes_anything() {
                None
            } else {
                at_base
            };
            doubts.hold = stepwise::refused_step(head, unit, before, running)?;
        }
        let may_break_a_freeze = task.changes_anything()
            && head
                .clusters
                .values()
                .any(|cluster| cluster.freeze.is_some());
        // A unit that has lost its last cluster shows no sign of having held any.
        let may_lose_a_cluster =
            fleet.config.clusters.is_some() && plan.changes.iter().any(Change::is_dangerous);
        let may_change_a_frozen_one = || {
            may_break_a_freeze
                && !plan.changes.is_empty()
                && !shared_state::held_clusters(fleet, unit).is_empty()
        };
        if unit.cluster.is_none() && (may_lose_a_cluster || may_change_a_frozen_one()) {
            let applied = AppliedConfigs::load(self.project, &self.recorder.ledger(), [&unit.id]);
            let at_base = || Some((self.base?, self.base?.units.get(&unit.id)?));
            let as_applied = if applied.is_exact(&unit.id) {
                applied.unit(&unit.id)
            } else {
                None
            };
            let before = as_applied.or_else(at_base);
            let removed = before
                .map(|(before, _)| self.as_last_written(before, fleet))
                .unwrap_or_default();
            let shared = SharedPlan {
                plan,
                unit,
                fleet,
                head,
                before,
                removed: &removed,
            };
            doubts.protected = shared.needs_consent();
            if let Some(cluster) = shared.frozen_cluster(clock::now())
                && task.changes_anything()
            {
                doubts.hold = Some(Reason::ChangesFrozenCluster(cluster.id.to_string()));
            }
        }
        Ok(doubts)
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

    /// Why a unit whose state is empty may exist all the same.
    fn second_copy(&self, fleet: &Fleet, unit: &Unit, ledger: &Ledger) -> Result<Option<Reason>> {
        let head = self.worker.head;
        match second_copy::recorded(fleet, ledger, &unit.id) {
            Recorded::Resources => return Ok(Some(Reason::StateIsEmpty)),
            Recorded::Empty => return Ok(None),
            Recorded::Nothing if head.is_from_scratch(unit) => return Ok(None),
            Recorded::Nothing => {}
        }
        if let Some(entry) = self.entry_of_moved(fleet, unit, ledger) {
            return Ok(Some(Reason::SeemsRenamed(entry)));
        }
        if let Some(entry) = second_copy::open_guess(head, unit) {
            return Ok(Some(Reason::AddressIsAGuess(entry.clone())));
        }
        let found = self.in_history(fleet, unit, ledger);
        found.context("cannot tell whether this unit is new, as `from_scratch` would say")
    }

    /// The entry that `moved` lacks, if `unit` is like a unit that is removed and has yet to be destroyed.
    fn entry_of_moved(&self, fleet: &Fleet, unit: &Unit, ledger: &Ledger) -> Option<String> {
        let head = self.worker.head;
        let in_ledger = self.looked_up.removed.get_or_init(|| {
            let removed = due::removed(head, ledger).into_keys();
            let built = removed.filter(|id| {
                matches!(second_copy::recorded(head, ledger, id), Recorded::Resources)
            });
            AppliedConfigs::load(self.project, ledger, &built.collect_vec())
        });
        let at_base = self
            .base
            .iter()
            .flat_map(|base| base.units.values().map(move |old| (*base, old)));
        let at_base = at_base.filter(|(_, old)| head.has_removed(&old.id));
        let removed = in_ledger.units().into_values().chain(at_base);
        // A unit that stood beside the removed one cannot have come from it.
        let removed = removed.filter(|(then, old)| {
            head.moves.to(&old.id).is_none() && !then.units.contains_key(&unit.id)
        });
        let old = Lookalikes::among(&removed.collect_vec()).of(fleet, unit)?;
        Some(renames::entry_of_moved(old, unit))
    }

    /// Walks back until a commit lacks either the unit's files or the config.
    fn in_history(&self, fleet: &Fleet, unit: &Unit, ledger: &Ledger) -> Result<Option<Reason>> {
        let Some(config_file) = self.project.config_in_the_repository() else {
            return Ok(None);
        };
        let mut repository = self.project.repository.reopen()?;
        let mut depth = Depth::Commits(FIRST_DEPTH);
        let mut next = fleet.tree.commit.clone().or_else(|| repository.head());
        while let Some(commit) = next {
            if repository.commit(commit.as_str()).is_err() {
                repository.remote.fetch(&[&commit], depth)?;
                repository = repository.reopen()?;
                depth = Depth::Whole;
            }
            let has_the_unit = repository.has_all(&commit, &second_copy::defining_paths(unit))?;
            let has_the_config = repository.has_all(&commit, &[&config_file])?;
            if has_the_unit && has_the_config {
                next = repository.parents(&commit)?.into_iter().next();
                continue;
            }
            // A ledger that is in use knows of every removed unit that still has resources.
            if has_the_config && ledger.units.values().any(|record| record.applied.is_some()) {
                return Ok(None);
            }
            let load = || {
                let tree = Arc::new(repository.tree_at(&commit).ok()?);
                let config = self
                    .project
                    .config(&tree)
                    .unwrap_or_else(|_| fleet.config.clone());
                Some(Rc::new(Fleet::load(&tree, config, &self.project.cache)))
            };
            let then = self.looked_up.earlier_fleets.get(commit.clone(), load);
            if has_the_config {
                let entry = then.and_then(|then| {
                    second_copy::renamed_since(&then, self.worker.head, fleet, unit)
                });
                return Ok(entry.map(Reason::SeemsRenamed));
            }
            let was_there = match then {
                Some(then) if has_the_unit => then.units.contains_key(&unit.id),
                Some(then) => second_copy::has_moved_folder(&then.tree, fleet, unit),
                None => has_the_unit,
            };
            return Ok(was_there.then_some(Reason::OlderThanTheConfig));
        }
        Ok(None)
    }

    /// The clusters that `fleet` lacks and `before` has, as the last commit that had them wrote them.
    fn as_last_written(&self, before: &Fleet, fleet: &Fleet) -> Vec<Arc<Cluster>> {
        let repository = &self.project.repository;
        let Some(tip) = fleet.tree.commit.clone().or_else(|| repository.head()) else {
            return Vec::new();
        };
        let last_written = |cluster: &Arc<Cluster>| {
            let mut since = repository
                .first_parents(&tip)
                .take_while(|commit| Some(commit) != before.tree.commit.as_ref());
            let commit = since.find(|commit| {
                repository
                    .has_all(commit, &[&cluster.file])
                    .unwrap_or(false)
            })?;
            let load = || self.project.fleet(Some(&commit)).ok().map(Rc::new);
            self.looked_up
                .earlier_fleets
                .get(commit.clone(), load)?
                .clusters
                .get(&cluster.id)
                .cloned()
        };
        let gone = before
            .clusters
            .values()
            .filter(|cluster| !fleet.clusters.contains_key(&cluster.id));
        gone.map(|cluster| last_written(cluster).unwrap_or_else(|| cluster.clone()))
            .collect()
    }
}
