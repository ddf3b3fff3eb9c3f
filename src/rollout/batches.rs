//! Which batch of its wave each unit is in, and when failures stop the rest.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::{
    model::{
        cause::Cause,
        id::UnitId,
        outcome::{Status, Stop},
    },
    repo::{
        affected::{Change, Selection},
        config::{Batch, Config},
        fleet::{Fleet, unit::Unit},
    },
};

/// A unit's wave and batch. An apply finishes one position before it starts the next.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub wave: usize,
    pub batch: usize,
}

/// What batches count: a cluster, or a stack. A fleet stage is neither, and runs as soon as it can.
pub fn cluster_or_stack(unit: &Unit) -> Option<&str> {
    let stack = unit.stage.is_none().then(|| unit.id.as_str());
    unit.cluster.as_ref().map(|cluster| cluster.id.as_str()).or(stack)
}

/// The batch of each selected unit that is not in the first.
pub fn assign(fleet: &Fleet, selection: &Selection, failed_before: &BTreeSet<UnitId>) -> BTreeMap<UnitId, usize> {
    let mut assigned = BTreeMap::new();
    for (number, wave) in fleet.config.waves.iter().enumerate().filter(|(_, wave)| !wave.batches.is_empty()) {
        let units = selection.keys().filter_map(|id| fleet.units.get(id)).filter(|unit| unit.wave == Some(number));
        let members: BTreeMap<&str, Vec<&Unit>> =
            units.filter_map(|unit| Some((cluster_or_stack(unit)?, unit))).into_group_map().into_iter().collect();
        let depths = depths(fleet, &members);
        // The canary that failed last time goes first again, and one that may have nothing to do goes last.
        let rank = |(name, units): &(&&str, &Vec<&Unit>)| {
            let has_failed = units.iter().any(|unit| failed_before.contains(&unit.id));
            (depths[**name], !has_failed, units.iter().all(|unit| selection[&unit.id].change == Change::Downstream))
        };
        let ends = ends(&wave.batches, members.len());
        for (place, (_, units)) in members.iter().sorted_by_key(rank).enumerate() {
            let batch = ends.partition_point(|end| *end <= place);
            assigned.extend(units.iter().map(|unit| (unit.id.clone(), batch)));
        }
    }
    assigned
}

/// How many members are done after each batch. Those beyond the last make one more.
fn ends(batches: &[Batch], members: usize) -> Vec<usize> {
    let size = |batch: &Batch| match batch {
        Batch::Clusters(number) => *number,
        Batch::Percent(percent) => (members * percent).div_ceil(100),
    };
    batches
        .iter()
        .map(size)
        .scan(0, |most, size| {
            *most = size.max(*most);
            Some(*most)
        })
        .dedup()
        .collect()
}

/// A member must not be in an earlier batch than one that it needs.
fn depths<'a>(fleet: &'a Fleet, members: &BTreeMap<&'a str, Vec<&Unit>>) -> BTreeMap<&'a str, usize> {
    let mut depths: BTreeMap<&str, usize> = members.keys().map(|name| (*name, 0)).collect();
    // Two clusters may each need a stage of the other, so this need not settle.
    for _ in 0..members.len().min(64) {
        let before = depths.clone();
        for (name, units) in members {
            let needed = units
                .iter()
                .flat_map(|unit| &unit.needs)
                .filter_map(|need| cluster_or_stack(fleet.units.get(&need.unit)?));
            let above = needed.filter(|other| other != name).filter_map(|other| depths.get(other)).max();
            depths.insert(name, above.map_or(0, |depth| depth + 1));
        }
        if depths == before {
            break;
        }
    }
    depths
}

/// Counts what has gone wrong in an apply, and says which units must then not start.
#[derive(Default)]
pub struct FailureBudget<'a> {
    /// The first wave with a unit left undone, and whether all such units are only deferred.
    wave: Option<(usize, bool)>,
    /// Likewise, the first batch of that wave.
    batch: Option<(usize, bool)>,
    failed: BTreeSet<&'a str>,
    is_over_budget: bool,
}

impl<'a> FailureBudget<'a> {
    pub fn note(&mut self, config: &Config, unit: &'a Unit, position: Position, status: Status) {
        let is_undone = matches!(status, Status::Failed | Status::Held | Status::Deferred);
        if !is_undone || self.wave.is_some_and(|(first, _)| first != position.wave) {
            return;
        }
        let is_only_deferred = status == Status::Deferred;
        self.wave = Some((position.wave, is_only_deferred && self.wave.is_none_or(|(_, before)| before)));
        let wave = &config.waves[position.wave];
        if status == Status::Failed {
            self.failed.insert(cluster_or_stack(unit).unwrap_or(unit.id.as_str()));
            let is_canary = position.batch == 0 && !wave.batches.is_empty();
            self.is_over_budget |= is_canary || wave.max_failures.is_some_and(|most| self.failed.len() > most);
        } else if self.batch.is_none_or(|(first, before)| first == position.batch && before) {
            self.batch = Some((position.batch, is_only_deferred));
        }
    }

    pub fn reason_to_stop(&self, config: &Config, position: Position) -> Option<Stop> {
        let (wave, wave_is_only_deferred) = self.wave?;
        let name = config.waves[wave].name.clone();
        let batch_is_only_deferred =
            self.batch.filter(|(batch, _)| position.batch > *batch).map(|(_, is_only_deferred)| is_only_deferred);
        match (position.wave > wave, batch_is_only_deferred) {
            (true, _) if wave_is_only_deferred => Some(Stop::Deferred(Cause::WaitsForWave(name))),
            (true, _) => Some(Stop::Skipped(Cause::WaveStopped(name))),
            (false, is_only_deferred) if self.is_over_budget || is_only_deferred == Some(false) => {
                Some(Stop::Skipped(Cause::BatchStopped(name)))
            }
            (false, Some(_)) => Some(Stop::Deferred(Cause::WaitsForWave(name))),
            (false, None) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_grow_and_none_is_empty() {
        let batches = [Batch::Clusters(2), Batch::Percent(25), Batch::Percent(100)];
        assert_eq!(ends(&batches, 40), [2, 10, 40]);
        assert_eq!(ends(&batches, 9), [2, 3, 9]);
        assert_eq!(ends(&batches, 3), [2, 3]);
    }
}
