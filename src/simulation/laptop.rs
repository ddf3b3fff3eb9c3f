//! Applies on a checkout's own ledger, one at a time. Any may be killed at any step.

use super::{
    Guarantee,
    operator::{RunKind, SimulatedDriver, Simulation},
    process::Process,
    world::Knowledge,
};
use crate::{
    repo::affected::filter::Filter,
    rollout::{
        ledger::{Holder, Ledger, due},
        run::{Applier, takeover},
    },
};

#[derive(Default)]
pub struct SimulatedLaptop(Option<Process>);

impl SimulatedDriver for SimulatedLaptop {
    fn note_merge(&mut self, _: &mut Simulation<'_>) {}

    fn start(&mut self, kind: RunKind, sim: &mut Simulation<'_>) {
        if self.0.is_some() {
            return;
        }
        sim.record(takeover::in_a_store(&sim.ledger));
        let mut commit = sim.world.tip();
        // A stale clone, with a ledger of its own.
        if sim.broken == Some(Guarantee::Forward) && sim.has_fault(2) {
            sim.ledger = Ledger::default();
            commit = commit.saturating_sub(3);
        }
        sim.catch_up(commit);
        let head = sim.world.repository.head(&sim.ledger);
        let mut named = None;
        if let RunKind::Named(id) = kind {
            let units = due::or_named(
                head,
                &sim.ledger,
                &Filter::new(&[id.to_string()]).unwrap(),
                |_| true,
            );
            sim.record(due::requesting(
                head,
                &sim.ledger,
                &units,
                due::Naming::Only,
            ));
            named = Some(units);
        }
        let known = Knowledge {
            process: sim.next_number(),
            head: commit,
            needs_approval: false,
        };
        if let Some(named) = &named {
            sim.world.tell(format!(
                "process {} is for {:?}",
                known.process,
                named.keys()
            ));
        }
        let names_units = named.is_some();
        let waits_out_soaks = sim.has_fault(2);
        self.0 = Some(Process::new(
            Applier::on_a_laptop(
                &sim.ledger,
                named,
                names_units,
                Holder::Process,
                waits_out_soaks,
            ),
            known,
            None,
        ));
    }

    fn turn(&mut self, sim: &mut Simulation<'_>) -> bool {
        let Some(process) = &mut self.0 else {
            return false;
        };
        if sim.has_fault(60) {
            sim.world
                .tell(format!("process {} is killed", process.known.process));
            sim.world.release(process.known.process);
            self.0 = None;
        } else if process.turn(None, sim).is_some() {
            sim.record_moves();
            self.0 = None;
        }
        true
    }

    fn may_exec(&self) -> bool {
        self.0.is_none()
    }
}
