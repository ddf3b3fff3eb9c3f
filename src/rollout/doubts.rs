//! What the past says against a plan: it may build a second copy, skip a version, or change a cluster in a shared state.

use std::{rc::Rc, sync::Arc};

use anyhow::Result;
use itertools::Itertools;

use super::{
    assignment::Task,
    ledger::Ledger,
    second_copy::{self, Recorded},
    shared_state::{self, SharedPlan},
    stepwise,
};
use crate::{
    model::{
        key::KeyPath,
        plan::{Change, Plan},
        reason::Reason,
        time::Moment,
    },
    repo::{
        affected::renames::{self, Lookalikes},
        config::cluster::Cluster,
        fleet::{Fleet, unit::Unit},
    },
};

#[derive(Default)]
pub struct Doubts {
    pub hold: Option<Reason>,
    /// Addresses that are destroyed only with consent.
    pub protected: Vec<String>,
}

/// What the ledger and git know of the planned unit. Each answer costs a lookup, and few plans need any.
pub trait Past {
    fn with_ledger<T>(&self, look: impl FnOnce(&Ledger) -> T) -> Result<T>;

    /// The units of `second_copy::removed_but_built`, as they were last applied.
    fn removed_units(&self, ledger: &Ledger) -> Vec<(&Fleet, &Unit)>;

    /// The newest commit that lacks either the unit's files or the config.
    fn commit_before(&self) -> Result<Option<CommitBefore<'_>>>;

    /// The unit as it was last applied, if exactly that can be found.
    fn last_applied(&self) -> Option<(&Fleet, &Unit)>;

    /// The clusters that `before` has and the unit's fleet lacks, as the last commit that had them wrote them.
    fn clusters_removed_since(&self, before: &Fleet) -> Vec<Arc<Cluster>>;
}

pub struct CommitBefore<'a> {
    pub has_the_unit: bool,
    pub has_the_config: bool,
    /// Loads its fleet. For a commit that lacks the config, that is what today's config makes of its files.
    pub fleet: Box<dyn FnOnce() -> Option<Rc<Fleet>> + 'a>,
}

pub struct PlanInQuestion<'a> {
    pub task: &'a Task,
    pub plan: &'a Plan,
    pub unit: &'a Unit,
    /// The fleet of `unit`.
    pub fleet: &'a Fleet,
    /// The newest fleet.
    pub head: &'a Fleet,
    /// The fleet that the command compares with, if it does.
    pub base: Option<&'a Fleet>,
}

impl PlanInQuestion<'_> {
    pub fn doubts(&self, past: &impl Past, now: Moment) -> Result<Doubts> {
        let mut doubts = Doubts::default();
        if self.task.is_of_the_past() {
            return Ok(doubts);
        }
        doubts.hold = if self.plan.starts_from_nothing {
            past.with_ledger(|ledger| self.second_copy(past, ledger))??
        } else {
            self.refused_step(past)?
        };
        if !self.may_harm_a_cluster_in_a_shared_state() {
            return Ok(doubts);
        }
        let at_base = || Some((self.base?, self.base?.units.get(&self.unit.id)?));
        let before = past.last_applied().or_else(at_base);
        let removed = before
            .map(|(before, _)| past.clusters_removed_since(before))
            .unwrap_or_default();
        let shared = SharedPlan {
            plan: self.plan,
            unit: self.unit,
            fleet: self.fleet,
            head: self.head,
            before,
            removed: &removed,
        };
        doubts.protected = shared.needs_consent();
        if self.task.changes_anything()
            && let Some(cluster) = shared.frozen_cluster(now)
        {
            doubts.hold = Some(Reason::ChangesFrozenCluster(cluster.id.to_string()));
        }
        Ok(doubts)
    }

    fn refused_step(&self, past: &impl Past) -> Result<Option<Reason>> {
        if self.plan.changes.is_empty() {
            return Ok(None);
        }
        let running = |path: &KeyPath| {
            past.with_ledger(|ledger| stepwise::running_value(ledger, self.unit, path))
        };
        if self.task.changes_anything() {
            return stepwise::refused_step(self.head, self.unit, None, running);
        }
        let at_base = self.base.and_then(|base| {
            base.units
                .get(&self.unit.id)
                .or_else(|| self.fleet.moved_from(self.unit, base))
        });
        // A plan without a base shows where main is going, and the apply goes there step by step.
        if at_base.is_none() {
            return Ok(None);
        }
        stepwise::refused_step(self.head, self.unit, at_base, running)
    }

    fn may_harm_a_cluster_in_a_shared_state(&self) -> bool {
        if self.unit.cluster.is_some() {
            return false;
        }
        // A unit that has lost its last cluster shows no sign of having held any.
        let may_lose_a_cluster = self.fleet.config.clusters.is_some()
            && self.plan.changes.iter().any(Change::is_dangerous);
        if may_lose_a_cluster {
            return true;
        }
        let mut clusters = self.head.clusters.values();
        self.task.changes_anything()
            && !self.plan.changes.is_empty()
            && clusters.any(|cluster| cluster.freeze.is_some())
            && !shared_state::held_clusters(self.fleet, self.unit).is_empty()
    }

    /// Why a unit whose state is empty may exist all the same.
    fn second_copy(&self, past: &impl Past, ledger: &Ledger) -> Result<Option<Reason>> {
        match second_copy::recorded(self.fleet, ledger, &self.unit.id) {
            Recorded::Resources => return Ok(Some(Reason::StateIsEmpty)),
            Recorded::Empty => return Ok(None),
            Recorded::Nothing if self.head.is_from_scratch(self.unit) => return Ok(None),
            Recorded::Nothing => {}
        }
        if let Some(entry) = self.entry_of_moved(past.removed_units(ledger)) {
            return Ok(Some(Reason::SeemsRenamed(entry)));
        }
        if let Some(entry) = second_copy::open_guess(self.head, self.unit) {
            return Ok(Some(Reason::AddressIsAGuess(entry.clone())));
        }
        let before = past.commit_before()?;
        Ok(before.and_then(|before| self.was_there_before(before, ledger)))
    }

    /// The entry that `moved` lacks, if the unit is like one that is removed and has yet to be destroyed.
    fn entry_of_moved(&self, in_ledger: Vec<(&Fleet, &Unit)>) -> Option<String> {
        let at_base = self
            .base
            .iter()
            .flat_map(|base| base.units.values().map(move |old| (*base, old)))
            .filter(|(_, old)| self.head.has_removed(&old.id));
        // A unit that stood beside the removed one cannot have come from it.
        let removed = in_ledger.into_iter().chain(at_base).filter(|(then, old)| {
            self.head.moves.to(&old.id).is_none() && !then.units.contains_key(&self.unit.id)
        });
        let old = Lookalikes::among(&removed.collect_vec()).of(self.fleet, self.unit)?;
        Some(renames::entry_of_moved(old, self.unit))
    }

    fn was_there_before(&self, before: CommitBefore<'_>, ledger: &Ledger) -> Option<Reason> {
        if before.has_the_config {
            // A ledger that is in use knows of every removed unit that still has resources.
            if ledger.units.values().any(|record| record.applied.is_some()) {
                return None;
            }
            let then = (before.fleet)()?;
            let entry = second_copy::renamed_since(&then, self.head, self.fleet, self.unit)?;
            return Some(Reason::SeemsRenamed(entry));
        }
        let was_there = match (before.fleet)() {
            Some(then) if before.has_the_unit => then.units.contains_key(&self.unit.id),
            Some(then) => second_copy::has_moved_folder(&then.tree, self.fleet, self.unit),
            None => before.has_the_unit,
        };
        was_there.then_some(Reason::OlderThanTheConfig)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;
    use crate::{model::id::UnitId, testing::fleet};

    const CONFIG: &str =
        "version: 1\nclusters: {path: 'c/{name}.yaml'}\nstages: {app: {root: app}}\n";

    fn with_cluster(file: &str, more_config: &str) -> Fleet {
        fleet(&[
            ("fleetrun.yaml", &format!("{CONFIG}{more_config}")),
            ("app/main.tf", ""),
            (file, "size: 1"),
        ])
    }

    /// What git shows before the unit `a:app` or the config was added. The ledger is empty.
    enum Earlier {
        Nothing,
        TheUnitWithoutConfig,
        ALookalike,
        Unreadable,
    }

    impl Past for Earlier {
        fn with_ledger<T>(&self, look: impl FnOnce(&Ledger) -> T) -> Result<T> {
            Ok(look(&Ledger::default()))
        }

        fn removed_units(&self, _: &Ledger) -> Vec<(&Fleet, &Unit)> {
            Vec::new()
        }

        fn commit_before(&self) -> Result<Option<CommitBefore<'_>>> {
            let (file, has_the_config) = match self {
                Self::Nothing => return Ok(None),
                Self::TheUnitWithoutConfig => ("c/a.yaml", false),
                Self::ALookalike => ("c/b.yaml", true),
                Self::Unreadable => bail!("origin is down"),
            };
            Ok(Some(CommitBefore {
                has_the_unit: !has_the_config,
                has_the_config,
                fleet: Box::new(move || Some(Rc::new(with_cluster(file, "")))),
            }))
        }

        fn last_applied(&self) -> Option<(&Fleet, &Unit)> {
            None
        }

        fn clusters_removed_since(&self, _: &Fleet) -> Vec<Arc<Cluster>> {
            Vec::new()
        }
    }

    #[test]
    fn a_plan_from_nothing_goes_ahead_only_for_a_unit_that_is_known_to_be_new() {
        let confirmed = "from_scratch: ['a:app']";
        let guessed = "to_confirm: ['where is the state of app']";
        let table = [
            (Task::Review, "", Earlier::Nothing, "Ok(None)"),
            (Task::Review, guessed, Earlier::Nothing, "AddressIsAGuess"),
            (Task::Review, "", Earlier::ALookalike, "SeemsRenamed"),
            (Task::Review, "", Earlier::TheUnitWithoutConfig, "Older"),
            (Task::Review, "", Earlier::Unreadable, "Err(origin is down"),
            (Task::Review, confirmed, Earlier::Unreadable, "Ok(None)"),
            (Task::Drift, "", Earlier::Unreadable, "Ok(None)"),
        ];
        let plan = Plan {
            starts_from_nothing: true,
            ..Plan::default()
        };
        for (task, more_config, past, expected) in table {
            let fleet = with_cluster("c/a.yaml", more_config);
            let question = PlanInQuestion {
                task: &task,
                plan: &plan,
                unit: &fleet.units[&UnitId::new("a:app")],
                fleet: &fleet,
                head: &fleet,
                base: None,
            };
            let hold = question.doubts(&past, Moment(1)).map(|doubts| doubts.hold);
            let hold = format!("{hold:?}");
            assert!(hold.contains(expected), "{hold} lacks {expected}");
        }
    }
}
