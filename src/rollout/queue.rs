//! The order of a walk: a unit starts once all that it needs is done and, when applying, once its batch has begun.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::batches::{Position, cluster_or_stack};
use crate::{
    model::{id::UnitId, value::Value},
    repo::fleet::{Fleet, unit::Unit},
};

pub struct Queue<'a> {
    fleet: &'a Fleet,
    jobs: usize,
    /// `None` when planning, which ignores waves and batches.
    batches: Option<BTreeMap<UnitId, usize>>,
    waiting: BTreeMap<&'a UnitId, usize>,
    dependents: BTreeMap<&'a UnitId, Vec<&'a UnitId>>,
    /// By turn and then id, which keeps a cluster's stages together.
    ready: BTreeSet<(Position, &'a UnitId)>,
    running: Vec<&'a Unit>,
    position: Position,
}

fn region(unit: &Unit) -> Option<&str> {
    let written = unit.cluster.as_ref().and_then(|cluster| cluster.doc.get("cluster")?.get("region"));
    written.and_then(Value::as_str).or(unit.captures.get("region").map(String::as_str))
}

impl<'a> Queue<'a> {
    pub fn new(fleet: &'a Fleet, jobs: usize, batches: Option<BTreeMap<UnitId, usize>>) -> Self {
        let (waiting, dependents, ready, running, position) = Default::default();
        let mut queue = Self { fleet, jobs, batches, waiting, dependents, ready, running, position };
        for (id, unit) in &fleet.units {
            let needs: BTreeSet<&UnitId> =
                unit.needs.iter().map(|need| &need.unit).filter(|need| fleet.units.contains_key(need)).collect();
            needs.iter().for_each(|need| queue.dependents.entry(need).or_default().push(id));
            queue.waiting.insert(id, needs.len());
            if needs.is_empty() {
                queue.ready.insert((queue.position_of(unit), id));
            }
        }
        queue
    }

    fn position_of(&self, unit: &Unit) -> Position {
        let batch = self.batches.as_ref().and_then(|batches| batches.get(&unit.id));
        Position { wave: unit.wave.unwrap_or(0), batch: batch.copied().unwrap_or(0) }
    }

    /// The next unit that may start now, with the position that the apply has reached.
    pub fn start(&mut self) -> Option<(&'a Unit, Position)> {
        let (first, _) = *self.ready.first()?;
        let wave = self.fleet.config.waves.get(first.wave).filter(|_| self.batches.is_some());
        let limit = wave.and_then(|wave| wave.parallel).map_or(self.jobs, |parallel| parallel.get().min(self.jobs));
        if self.running.len() >= limit || wave.is_some() && !self.running.is_empty() && first > self.position {
            return None;
        }
        let position = first.max(self.position);
        let has_room = |unit: &Unit| {
            let Some((most, own)) = wave.and_then(|wave| wave.per_region).zip(region(unit)) else { return true };
            let neighbours = self
                .running
                .iter()
                .filter(|other| region(other) == Some(own) && cluster_or_stack(other) != cluster_or_stack(unit));
            neighbours.map(|other| cluster_or_stack(other)).unique().count() < most.get()
        };
        let candidates = self.ready.iter().take_while(|(own, _)| *own <= position);
        let (key, unit) = candidates.map(|key| (*key, &self.fleet.units[key.1])).find(|(_, unit)| has_room(unit))?;
        self.ready.remove(&key);
        self.position = position;
        self.running.push(unit);
        Some((unit, position))
    }

    pub fn finish(&mut self, id: &UnitId) {
        self.running.retain(|unit| unit.id != *id);
        for dependent in self.dependents.remove(id).into_iter().flatten() {
            let waiting = self.waiting.entry(dependent).or_insert(1);
            *waiting -= 1;
            if *waiting == 0 {
                self.ready.insert((self.position_of(&self.fleet.units[dependent]), dependent));
            }
        }
    }
}
