//! A laptop: one apply at a time, which writes the ledger itself and may be killed at any moment.

use std::mem;

use super::{
    Rule,
    apply::Apply,
    operator::{Driver, Simulation},
    world::Known,
};
use crate::{
    repo::affected::filter::Filter,
    rollout::{
        ledger::{LedgerEvent, due},
        result::Event,
    },
};

#[derive(Default)]
pub struct Laptop(Option<Apply>);

impl Driver for Laptop {
    fn note_merge(&mut self, _: &mut Simulation<'_>) {}

    fn start(&mut self, sim: &mut Simulation<'_>, only: Option<Filter>) {
        if self.0.is_some() {
            return;
        }
        let (run, history, now) = (sim.next_run(), sim.world.history, sim.world.now);
        history.catch_up(&mut sim.ledger, sim.world.tip, now);
        if sim.broken != Some(Rule::Converges) {
            sim.ledger.end_all_assignments(now);
        }
        let named = only.map(|filter| due::or_named(history.head(&sim.ledger), &sim.ledger, &filter, |_| true));
        named.iter().for_each(|named| sim.ledger.record(LedgerEvent::Requested(named), now));
        sim.world.tell(format!("run {run} starts for {:?}", named.as_ref().map(|named| named.keys())));
        let known = Known { run, turn: sim.world.story.len(), head: sim.world.tip, is_named: named.is_some() };
        let mut apply = Apply::new(known, named, sim.ledger.next_assignment());
        apply.waits_out_soaks = sim.rng.bool();
        self.0 = Some(apply);
    }

    fn turn(&mut self, sim: &mut Simulation<'_>) -> bool {
        let Some(mut apply) = self.0.take() else { return false };
        let (mut ledger, is_killed) = (mem::take(&mut sim.ledger), sim.has_fault(20));
        let before = is_killed.then(|| ledger.clone());
        apply.paused = sim.world.paused;
        let goes_on = apply.turn(&mut ledger, sim);
        sim.ledger = match before {
            // The ledger keeps that an apply began, and not how it ended.
            Some(mut before) => {
                sim.world.tell(format!("  run {} is killed before it can record that", apply.known.run));
                apply.started.iter().for_each(|(id, commit, attempt)| {
                    let started = Event::Started(commit.as_ref());
                    before.record(LedgerEvent::Unit(id, started, *attempt), sim.world.now)
                });
                sim.world.release(apply.known.run);
                before
            }
            None => {
                sim.world.note_recorded(apply.known.run);
                self.0 = goes_on.then_some(apply);
                ledger
            }
        };
        true
    }
}
