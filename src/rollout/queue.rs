//! The order within an assignment: a unit starts once all that it needs is done, and its wave has room for it.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use itertools::Itertools;

use crate::{
    model::{id::UnitId, value::Value},
    repo::{
        config::{Config, Wave},
        fleet::{Fleet, unit::Unit},
    },
};

pub struct Queue<'a> {
    fleet: &'a Fleet,
    jobs: usize,
    /// The config whose waves set `parallel` and `per_region`. `None` when planning, which ignores them.
    limits: Option<&'a Config>,
    waiting: BTreeMap<&'a UnitId, usize>,
    /// By wave, `chains` and then id, which keeps a cluster's stages together.
    ready: BTreeSet<(Option<usize>, Reverse<u64>, &'a UnitId)>,
    /// For each unit, the minutes until the last of its dependents is done.
    chains: BTreeMap<&'a UnitId, u64>,
    running: Vec<&'a Unit>,
}

/// What batches, regions and the failure budget count. A unit of `each` counts as a stack, and any other fleet stage not at all.
pub fn cluster_or_stack(unit: &Unit) -> Option<&str> {
    let stack = (unit.stage.is_none() || unit.each.is_some()).then(|| unit.id.as_str());
    unit.cluster
        .as_ref()
        .map(|cluster| cluster.id.as_str())
        .or(stack)
}

/// The unit's cluster or stack, or else the unit itself.
pub fn member(unit: &Unit) -> &str {
    cluster_or_stack(unit).unwrap_or(unit.id.as_str())
}

pub fn region(unit: &Unit) -> Option<&str> {
    let written = unit
        .cluster
        .as_ref()
        .and_then(|cluster| cluster.doc.get("cluster")?.get("region"));
    written
        .and_then(Value::as_str)
        .or(unit.captures.get("region").map(String::as_str))
}

impl<'a> Queue<'a> {
    pub fn new(fleet: &'a Fleet, jobs: usize, limits: Option<&'a Config>) -> Self {
        let mut waiting = BTreeMap::new();
        let mut ready = BTreeSet::new();
        for (id, unit) in &fleet.units {
            let needs = unit
                .needs
                .iter()
                .filter(|need| fleet.units.contains_key(&need.unit))
                .count();
            waiting.insert(id, needs);
            if needs == 0 {
                ready.insert((unit.wave, Reverse(0), id));
            }
        }
        Self {
            fleet,
            jobs,
            limits,
            waiting,
            ready,
            chains: BTreeMap::new(),
            running: Vec::new(),
        }
    }

    /// Starts the longest chains first, by the `seconds` that each unit is expected to take. Call it before `start_unless`.
    pub fn longest_first(&mut self, seconds: impl Fn(&UnitId) -> u64) {
        let graph = self.fleet.graph();
        let mut chains = BTreeMap::new();
        for unit in graph.in_order().into_iter().rev() {
            let after = graph
                .dependents(&unit.id)
                .filter_map(|(dependent, _)| chains.get(&dependent.id))
                .max();
            chains.insert(&unit.id, seconds(&unit.id) + after.unwrap_or(&0));
        }
        self.chains = chains
            .into_iter()
            .map(|(id, seconds)| (id, seconds / 60))
            .collect();
        self.ready = self.ready.iter().map(|(_, _, id)| self.key(id)).collect();
    }

    fn key(&self, id: &'a UnitId) -> (Option<usize>, Reverse<u64>, &'a UnitId) {
        (
            self.fleet.units[id].wave,
            Reverse(self.chains.get(id).copied().unwrap_or_default()),
            id,
        )
    }

    /// The next unit that may start now. A unit that `must_wait` starts only when nothing else runs.
    pub fn start_unless(&mut self, must_wait: impl Fn(&Unit) -> bool) -> Option<&'a Unit> {
        let (position, ..) = *self.ready.first()?;
        let wave = self.limiting_wave(position);
        let limit = wave
            .and_then(|wave| wave.parallel)
            .map_or(self.jobs, |parallel| parallel.get().min(self.jobs));
        if self.running.len() >= limit
            || wave.is_some() && self.running.iter().any(|unit| unit.wave != position)
        {
            return None;
        }
        let candidates = self
            .ready
            .iter()
            .take_while(|(wave_position, ..)| *wave_position == position);
        let (key, unit) = candidates
            .map(|key| (*key, &self.fleet.units[key.2]))
            .find(|(_, unit)| {
                self.region_has_room(wave, unit) && (self.running.is_empty() || !must_wait(unit))
            })?;
        self.ready.remove(&key);
        self.running.push(unit);
        Some(unit)
    }

    /// The wave whose limits hold for the units at `position`. `None` when planning.
    fn limiting_wave(&self, position: Option<usize>) -> Option<&'a Wave> {
        let limits = self.limits?;
        let wave = self.fleet.config.wave(position)?;
        Some(limits.wave_named(&wave.name).unwrap_or(wave))
    }

    fn region_has_room(&self, wave: Option<&Wave>, unit: &Unit) -> bool {
        let Some(per_region) = wave.and_then(|wave| wave.per_region) else {
            return true;
        };
        let Some(unit_region) = region(unit) else {
            return true;
        };
        let neighbours = self.running.iter().filter(|other| {
            region(other) == Some(unit_region) && cluster_or_stack(other) != cluster_or_stack(unit)
        });
        neighbours
            .map(|other| cluster_or_stack(other))
            .unique()
            .count()
            < per_region.get()
    }

    pub fn finish(&mut self, id: &UnitId) {
        self.running.retain(|unit| unit.id != *id);
        for dependent in self
            .fleet
            .graph()
            .dependents(id)
            .map(|(dependent, _)| &dependent.id)
        {
            let waiting = self.waiting.entry(dependent).or_insert(1);
            *waiting -= 1;
            if *waiting == 0 {
                self.ready.insert(self.key(dependent));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::repo::{config::source::SourceFile, tree::Tree};

    #[test]
    fn the_longest_chain_starts_first_and_units_that_take_about_as_long_keep_their_order() {
        let root = "terraform {\n  backend \"s3\" {}\n}\n";
        let config = "version: 1\nstacks: [{path: d, after: [c]}, {path: '*'}]\n";
        let files = [
            ("fleetrun.yaml", config),
            ("a/main.tf", root),
            ("b/main.tf", root),
            ("c/main.tf", root),
            ("d/main.tf", root),
        ];
        let config = Config::parse(
            &SourceFile::new("fleetrun.yaml", config.to_owned()),
            &Default::default(),
        )
        .unwrap();
        let fleet = Fleet::load(&Tree::of(&files).into(), config.into(), &Default::default());
        let mut queue = Queue::new(&fleet, 1, None);
        let seconds = BTreeMap::from([("a", 200), ("b", 230), ("c", 10), ("d", 600)]);
        queue.longest_first(|id| seconds[id.as_str()]);
        let mut order = Vec::new();
        while let Some(unit) = queue.start_unless(|_| false) {
            queue.finish(&unit.id);
            order.push(unit.id.as_str());
        }
        assert_eq!(order, ["c", "d", "a", "b"]);
    }
}
