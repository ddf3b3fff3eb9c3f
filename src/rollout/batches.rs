//! Progressive rollout: which batch of its wave each unit is in, and when trouble stops the rest.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{gate::Stop, record::Ledger};
use crate::{
    model::{
        id::UnitId,
        outcome::{Cause, Status},
    },
    repo::{
        affected::{Change, Selection},
        config::{Batch, Config},
        fleet::{Fleet, unit::Unit},
    },
};

/// A unit's place in an apply.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    pub wave: usize,
    pub batch: usize,
}

/// What batches count: a cluster, or a stack. A fleet stage is neither, and runs as soon as it can.
pub fn member(unit: &Unit) -> Option<&str> {
    let stack = unit.stage.is_none().then(|| unit.id.as_str());
    unit.cluster.as_ref().map(|cluster| cluster.id.as_str()).or(stack)
}

/// The batch of each selected unit that is not in the first.
pub fn assign(fleet: &Fleet, selection: &Selection, ledger: &Ledger) -> BTreeMap<UnitId, usize> {
    let mut assigned = BTreeMap::new();
    for (position, wave) in fleet.config.waves.iter().enumerate().filter(|(_, wave)| !wave.batches.is_empty()) {
        let units = selection.keys().filter_map(|id| fleet.units.get(id)).filter(|unit| unit.wave == Some(position));
        let members: BTreeMap<&str, Vec<&Unit>> =
            units.filter_map(|unit| Some((member(unit)?, unit))).into_group_map().into_iter().collect();
        let depths = depths(fleet, &members);
        // The canary that failed last time goes first again, and one that may have nothing to do goes last.
        let rank = |(name, units): &(&&str, &Vec<&Unit>)| {
            let is_sound = units.iter().all(|unit| ledger.get(&unit.id).is_none_or(|record| record.trouble.is_none()));
            (depths[**name], is_sound, units.iter().all(|unit| selection[&unit.id].change == Change::Downstream))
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
            let needed =
                units.iter().flat_map(|unit| &unit.needs).filter_map(|need| member(fleet.units.get(&need.unit)?));
            let above = needed.filter(|other| other != name).filter_map(|other| depths.get(other)).max();
            depths.insert(name, above.map_or(0, |depth| depth + 1));
        }
        if depths == before {
            break;
        }
    }
    depths
}

/// Remembers what has gone wrong in an apply, and bars what must then not start.
#[derive(Default)]
pub struct Brake<'a> {
    /// The first wave that did not get to its end, and whether it may yet.
    wave: Option<(usize, bool)>,
    /// Likewise, the first batch of that wave.
    batch: Option<(usize, bool)>,
    failed: BTreeSet<&'a str>,
    is_over_budget: bool,
}

impl<'a> Brake<'a> {
    pub fn note(&mut self, config: &Config, unit: &'a Unit, turn: Turn, status: Status) {
        let is_trouble = matches!(status, Status::Failed | Status::Held | Status::Deferred);
        if !is_trouble || self.wave.is_some_and(|(first, _)| first != turn.wave) {
            return;
        }
        let may_yet = status == Status::Deferred;
        self.wave = Some((turn.wave, may_yet && self.wave.is_none_or(|(_, before)| before)));
        let wave = &config.waves[turn.wave];
        if status == Status::Failed {
            self.failed.insert(member(unit).unwrap_or(unit.id.as_str()));
            let is_canary = turn.batch == 0 && !wave.batches.is_empty();
            self.is_over_budget |= is_canary || wave.max_failures.is_some_and(|most| self.failed.len() > most);
        } else if self.batch.is_none_or(|(first, before)| first == turn.batch && before) {
            self.batch = Some((turn.batch, may_yet));
        }
    }

    pub fn bar(&self, config: &Config, turn: Turn) -> Option<Stop> {
        let (wave, wave_may_yet) = self.wave?;
        let name = config.waves[wave].name.clone();
        let batch_may_yet = self.batch.filter(|(batch, _)| turn.batch > *batch).map(|(_, may_yet)| may_yet);
        match (turn.wave > wave, batch_may_yet) {
            (true, _) if wave_may_yet => Some(Stop::deferred(Cause::WaitsForWave(name))),
            (true, _) => Some(Stop::skipped(Cause::WaveStopped(name))),
            (false, may_yet) if self.is_over_budget || may_yet == Some(false) => {
                Some(Stop::skipped(Cause::BatchStopped(name)))
            }
            (false, Some(_)) => Some(Stop::deferred(Cause::WaitsForWave(name))),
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
