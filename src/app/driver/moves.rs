//! Finds the old config of each unit that has moved, and reads the state that it names.

use std::collections::BTreeMap;

use anyhow::Result;
use itertools::Itertools;

use super::Driver;
use crate::{
    app::applied_configs::AppliedConfigs,
    model::{id::UnitId, outcome::Diagnostic},
    repo::fleet::{Fleet, unit::Unit},
    rollout::{
        assignment::{Assignment, Task},
        ledger::Ledger,
        moves,
        moves::Move,
    },
    worker::Worker,
};

/// A unit, and the same unit under its old id.
struct Pair<'a> {
    new: &'a Unit,
    old: &'a Unit,
    fleet: &'a Fleet,
    is_known_to_be_open: bool,
}

impl Driver<'_> {
    /// The ledger knows the old id best, then the base, and then the recent commits.
    pub(super) async fn read_moved_states(
        &self,
        worker: &Worker<'_>,
        assignment: &Assignment,
    ) -> Result<BTreeMap<UnitId, Move>> {
        let fleet = worker.fleet;
        let units = assignment.units.keys().filter_map(|id| fleet.units.get(id));
        let blocked = |unit: &Unit| {
            Some((
                unit.id.clone(),
                moves::blocked(fleet, &self.recorder.ledger(), &unit.id)?,
            ))
        };
        let mut moves: BTreeMap<_, _> = units.clone().filter_map(blocked).collect();
        let mut units = units
            .filter(|unit| !moves.contains_key(&unit.id))
            .collect_vec();
        units.retain(|unit| moves::may_need_a_copy(fleet, &self.recorder.ledger(), &unit.id));
        if units.is_empty() {
            return Ok(moves);
        }
        // The move of an earlier pull request may not have reached this unit's wave yet.
        let ledger = self.with_ledger(&assignment.task, Ledger::clone)?;
        units.retain(|unit| moves::may_need_a_copy(fleet, &ledger, &unit.id));
        let in_ledger = |unit: &Unit| moves::pending_from(fleet, &ledger, &unit.id);
        let applied = AppliedConfigs::load(
            self.project,
            &ledger,
            units.iter().filter_map(|unit| in_ledger(unit)),
        );
        let at_base = |unit: &Unit| {
            self.base
                .and_then(|base| Some((base, fleet.moved_from(unit, base)?)))
        };
        let is_at_base = |unit: &Unit| {
            self.base
                .is_some_and(|base| base.units.contains_key(&unit.id))
        };
        let mut known = Vec::new();
        for new in units.iter().copied() {
            if let Some((fleet, old)) = in_ledger(new)
                .and_then(|old| applied.unit(old))
                .or_else(|| at_base(new))
            {
                known.push(Pair {
                    new,
                    old,
                    fleet,
                    is_known_to_be_open: true,
                });
            } else if let Some(from) = in_ledger(new).cloned() {
                let fix = "fix: restore its files, commit them, and rename it again; or move its state by hand";
                let state = Err(Diagnostic::new(
                    format!("the last config of {from} is not to be found"),
                    fix,
                ));
                moves.insert(new.id.clone(), Move::new(from, true, state));
            }
        }
        moves.extend(read_states(worker, known, &assignment.task).await?);

        // An id whose state is empty may never have been applied, so the search goes on with the ids before it.
        units.retain(|unit| in_ledger(unit).is_none() && !is_at_base(unit));
        let mut open = units
            .iter()
            .map(|unit| (*unit, fleet.moves.from(&unit.id).to_vec()))
            .collect_vec();
        loop {
            open.retain_mut(|(unit, ids)| {
                let last = moves.get(&unit.id);
                ids.retain(|id| last.is_none_or(|last| last.from != *id));
                last.is_none_or(Move::has_found_nothing) && !ids.is_empty()
            });
            let recent = AppliedConfigs::search(
                self.project,
                open.iter().map(|(_, ids)| &ids[..]).collect(),
            );
            let pairs = open.iter().filter_map(|(new, ids)| {
                let (fleet, old) = ids.iter().find_map(|old| recent.unit(old))?;
                Some(Pair {
                    new,
                    old,
                    fleet,
                    is_known_to_be_open: false,
                })
            });
            let found = read_states(worker, pairs.collect(), &assignment.task).await?;
            if found.is_empty() {
                break;
            }
            open.retain(|(unit, _)| found.contains_key(&unit.id));
            moves.extend(found);
        }
        let knows_nothing =
            self.base.is_none() && ledger.units.values().all(|record| record.applied.is_none());
        if knows_nothing && !units.is_empty() && self.project.repository.is_shallow() {
            for unit in units {
                let Some(old) = fleet.moves.from(&unit.id).first() else {
                    continue;
                };
                let fix = "fix: run `git fetch --unshallow`, or if it was never there, remove its entry from `moved`";
                let error = Diagnostic::new(
                    format!("this clone is too shallow to find the config of {old}"),
                    fix,
                );
                moves
                    .entry(unit.id.clone())
                    .or_insert(Move::new(old.clone(), false, Err(error)));
            }
        }
        Ok(moves)
    }
}

async fn read_states(
    worker: &Worker<'_>,
    pairs: Vec<Pair<'_>>,
    task: &Task,
) -> Result<BTreeMap<UnitId, Move>> {
    let mut moves = BTreeMap::new();
    for group in pairs
        .iter()
        .into_group_map_by(|pair| &pair.fleet.tree.commit)
        .into_values()
    {
        let units = group.iter().map(|pair| (pair.old, pair.new)).collect_vec();
        let mut states = worker
            .at(group[0].fleet)?
            .read_moved_states(&units, task.phase())
            .await;
        for pair in group {
            if let Some((id, state)) = states.remove_entry(&pair.new.id) {
                moves.insert(
                    id,
                    Move::new(pair.old.id.clone(), pair.is_known_to_be_open, state),
                );
            }
        }
    }
    Ok(moves)
}
