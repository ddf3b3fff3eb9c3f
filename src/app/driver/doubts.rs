//! Looks into the ledger and into git for what a plan alone does not show. Few plans need that, so it is done on demand.

use std::{cell::OnceCell, rc::Rc};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::Driver;
use crate::{
    app::applied_configs::AppliedConfigs,
    model::{cause::Cause, id::CommitId, memo::Memo, plan::Plan},
    repo::{
        affected::renames::{self, Lookalikes},
        fleet::{Fleet, unit::Unit},
    },
    rollout::{
        assignment::Task,
        ledger::{Ledger, due},
        second_copy::{self, Recorded},
        shared_state::{self, SharedPlan},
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
    /// By each commit that lacks the config, what today's config makes of its files.
    before_the_config: Memo<CommitId, Option<Rc<Fleet>>>,
}

impl Driver<'_> {
    /// `fleet` is that of `unit`.
    pub(super) fn doubts(&self, task: &Task, fleet: &Fleet, unit: &Unit, plan: &Plan) -> Result<Doubts> {
        let mut doubts = Doubts::default();
        if task.is_of_the_past() {
            return Ok(doubts);
        }
        if plan.starts_from_nothing {
            doubts.hold = self.with_ledger(task, |ledger| self.second_copy(fleet, unit, ledger))??;
        }
        let head = self.worker.head;
        let may_break_a_freeze =
            task.changes_anything() && head.clusters.values().any(|cluster| cluster.freeze.is_some());
        let needs_a_look = plan.changes.iter().any(|change| change.is_dangerous() || may_break_a_freeze);
        if needs_a_look && shared_state::may_hold_clusters(fleet, unit) {
            let applied = AppliedConfigs::load(self.project, &self.recorder.ledger(), [&unit.id]);
            let at_base = || Some((self.base?, self.base?.units.get(&unit.id)?));
            let before = applied.unit(&unit.id).filter(|_| applied.is_exact(&unit.id)).or_else(at_base);
            let shared = SharedPlan { plan, unit, fleet, head, before };
            doubts.protected = shared.needs_consent();
            if let Some(cluster) = shared.frozen_cluster(clock::now()).filter(|_| task.changes_anything()) {
                doubts.hold = Some(Cause::ChangesFrozenCluster(cluster.id.to_string()));
            }
        }
        Ok(doubts)
    }

    /// A pull request is planned without a ledger, and will be applied on that of Actions.
    pub(super) fn with_ledger<T>(&self, task: &Task, look: impl FnOnce(&Ledger) -> T) -> Result<T> {
        if !task.is_reviewed() {
            return Ok(look(&self.recorder.ledger()));
        }
        let kept = &self.looked_up.ledger_of_actions;
        match kept.get() {
            Some(ledger) => Ok(look(ledger)),
            None => self.project.read_ledger(true).map(|ledger| look(kept.get_or_init(|| ledger))),
        }
    }

    /// Why a unit whose state is empty may exist all the same.
    fn second_copy(&self, fleet: &Fleet, unit: &Unit, ledger: &Ledger) -> Result<Option<Cause>> {
        let head = self.worker.head;
        match second_copy::recorded(fleet, ledger, &unit.id) {
            Recorded::Resources => return Ok(Some(Cause::StateIsEmpty)),
            Recorded::Empty => return Ok(None),
            Recorded::Nothing if head.is_from_scratch(unit) => return Ok(None),
            Recorded::Nothing => {}
        }
        if let Some(entry) = self.entry_of_moved(fleet, unit, ledger) {
            return Ok(Some(Cause::SeemsRenamed(entry)));
        }
        if let Some(entry) = second_copy::open_guess(head, unit) {
            return Ok(Some(Cause::AddressIsAGuess(entry.clone())));
        }
        let is_older = self.is_older_than_the_config(fleet, unit);
        let is_older = is_older.context("cannot tell whether this unit is new, as `from_scratch` would say")?;
        Ok(is_older.then_some(Cause::OlderThanTheConfig))
    }

    /// The entry that is missing, if `unit` is like one that is removed and has yet to be destroyed.
    fn entry_of_moved(&self, fleet: &Fleet, unit: &Unit, ledger: &Ledger) -> Option<String> {
        let head = self.worker.head;
        let in_ledger = self.looked_up.removed.get_or_init(|| {
            let removed = due::removed(head, ledger).into_keys();
            let built = removed.filter(|id| matches!(second_copy::recorded(head, ledger, id), Recorded::Resources));
            AppliedConfigs::load(self.project, ledger, &built.collect_vec())
        });
        let at_base = self.base.iter().flat_map(|base| base.units.values().map(move |old| (*base, old)));
        let at_base = at_base.filter(|(_, old)| head.has_removed(&old.id));
        let removed = in_ledger.units().into_values().chain(at_base);
        // A unit that stood beside the removed one cannot have come from it.
        let removed =
            removed.filter(|(then, old)| head.moves.to(&old.id).is_none() && !then.units.contains_key(&unit.id));
        let old = Lookalikes::among(&removed.collect_vec()).of(fleet, unit)?;
        Some(renames::entry_of_moved(old, unit))
    }

    /// Walks back until a commit lacks either the unit's files or the config.
    fn is_older_than_the_config(&self, fleet: &Fleet, unit: &Unit) -> Result<bool> {
        let Some(config_file) = self.project.config_in_the_repository() else { return Ok(false) };
        let mut repository = self.project.repository.reopen()?;
        let mut depth = Depth::Commits(FIRST_DEPTH);
        let mut next = fleet.tree.commit.clone().or_else(|| repository.head());
        while let Some(commit) = next {
            if repository.commit(commit.as_str()).is_err() {
                repository.remote.fetch(&[&commit], depth)?;
                repository = repository.reopen()?;
                depth = Depth::Whole;
            }
            if !repository.has_all(&commit, &second_copy::defining_paths(unit))? {
                return Ok(false);
            }
            if !repository.has_all(&commit, &[&config_file])? {
                let load = || {
                    let tree = repository.tree_at(&commit).ok()?.into();
                    Some(Rc::new(Fleet::load(&tree, fleet.config.clone(), &self.project.cache)))
                };
                let then = self.looked_up.before_the_config.get(commit.clone(), load);
                return Ok(then.is_none_or(|then| then.units.contains_key(&unit.id)));
            }
            next = repository.parents(&commit)?.into_iter().next();
        }
        Ok(false)
    }
}
