//! The order of a walk: a unit starts once all that it needs is done and, when applying, once its turn has come.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::batches::{Turn, member};
use crate::{
    model::{id::UnitId, value::Value},
    repo::fleet::{Fleet, unit::Unit},
};

pub struct Queue<'a> {
    fleet: &'a Fleet,
    jobs: usize,
    /// `None` when planning, which knows no turns.
    batches: Option<BTreeMap<UnitId, usize>>,
    waiting: BTreeMap<&'a UnitId, usize>,
    dependents: BTreeMap<&'a UnitId, Vec<&'a UnitId>>,
    /// By turn and then id, which keeps a cluster's stages together.
    ready: BTreeSet<(Turn, &'a UnitId)>,
    running: Vec<&'a Unit>,
    turn: Turn,
}

fn region(unit: &Unit) -> Option<&str> {
    let written = unit.cluster.as_ref().and_then(|cluster| cluster.doc.get("cluster")?.get("region"));
    written.and_then(Value::as_str).or(unit.captures.get("region").map(String::as_str))
}

impl<'a> Queue<'a> {
    pub fn new(fleet: &'a Fleet, jobs: usize, batches: Option<BTreeMap<UnitId, usize>>) -> Self {
        let (waiting, dependents, ready, running, turn) = Default::default();
        let mut queue = Self { fleet, jobs, batches, waiting, dependents, ready, running, turn };
        for (id, unit) in &fleet.units {
            let needs: BTreeSet<&UnitId> =
                unit.needs.iter().map(|need| &need.unit).filter(|need| fleet.units.contains_key(need)).collect();
            needs.iter().for_each(|need| queue.dependents.entry(need).or_default().push(id));
            queue.waiting.insert(id, needs.len());
            if needs.is_empty() {
                queue.ready.insert((queue.turn_of(unit), id));
            }
        }
        queue
    }

    fn turn_of(&self, unit: &Unit) -> Turn {
        let batch = self.batches.as_ref().and_then(|batches| batches.get(&unit.id));
        Turn { wave: unit.wave.unwrap_or(0), batch: batch.copied().unwrap_or(0) }
    }

    /// The next unit that may start now, with the turn that is on.
    pub fn start(&mut self) -> Option<(&'a Unit, Turn)> {
        let (first, _) = *self.ready.first()?;
        let wave = self.fleet.config.waves.get(first.wave).filter(|_| self.batches.is_some());
        let limit = wave.and_then(|wave| wave.parallel).map_or(self.jobs, |parallel| parallel.get().min(self.jobs));
        if self.running.len() >= limit || wave.is_some() && !self.running.is_empty() && first > self.turn {
            return None;
        }
        let turn = first.max(self.turn);
        let has_room = |unit: &Unit| {
            let Some((most, own)) = wave.and_then(|wave| wave.per_region).zip(region(unit)) else { return true };
            let neighbours =
                self.running.iter().filter(|other| region(other) == Some(own) && member(other) != member(unit));
            neighbours.map(|other| member(other)).unique().count() < most.get()
        };
        let candidates = self.ready.iter().take_while(|(own, _)| *own <= turn);
        let (key, unit) = candidates.map(|key| (*key, &self.fleet.units[key.1])).find(|(_, unit)| has_room(unit))?;
        self.ready.remove(&key);
        self.turn = turn;
        self.running.push(unit);
        Some((unit, turn))
    }

    pub fn finish(&mut self, id: &UnitId) {
        self.running.retain(|unit| unit.id != *id);
        for dependent in self.dependents.remove(id).into_iter().flatten() {
            let waiting = self.waiting.entry(dependent).or_insert(1);
            *waiting -= 1;
            if *waiting == 0 {
                self.ready.insert((self.turn_of(&self.fleet.units[dependent]), dependent));
            }
        }
    }
}
