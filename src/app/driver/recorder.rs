//! Keeps the ledger while a worker runs.

use std::cell::{Ref, RefCell};

use anyhow::Result;

use crate::{
    model::{
        id::{AssignmentId, UnitId},
        outcome::Diagnostic,
    },
    rollout::{ledger::Ledger, result::Event},
    system::{clock, store::sled::Store},
};

pub struct Recorder<'a> {
    ledger: RefCell<Ledger>,
    assignment: AssignmentId,
    store: Option<&'a Store>,
}

impl<'a> Recorder<'a> {
    /// Each event is on disk before the worker goes on.
    pub fn saving_to(store: &'a Store) -> Result<Self> {
        let mut ledger = store.ledger()?;
        Ok(Self { assignment: ledger.next_assignment(), ledger: ledger.into(), store: Some(store) })
    }

    /// For a plan, and for a job in Actions. That job's intent is on the branch already, and a later job records its results.
    pub fn in_memory(ledger: Ledger) -> Self {
        Self { assignment: ledger.last_assignment, ledger: ledger.into(), store: None }
    }

    pub fn ledger(&self) -> Ref<'_, Ledger> {
        self.ledger.borrow()
    }

    /// What cannot be written is not recorded in memory either.
    pub fn record(&self, id: &UnitId, event: Event<'_>) -> Result<(), Diagnostic> {
        let mut ledger = self.ledger.borrow_mut();
        let old = ledger.get(id).cloned();
        ledger.record(id, event, self.assignment, clock::now());
        let Some(store) = self.store.filter(|_| ledger.get(id) != old.as_ref()) else { return Ok(()) };
        store.write(id, ledger.get(id)).map_err(|error| {
            ledger.units.remove(id);
            ledger.units.extend(old.map(|old| (id.clone(), old)));
            Diagnostic::new(format!("{error:#}"), "fix: free some disk space, and run again")
        })
    }

    /// Changes the ledger for this run only. A record is saved with the change if its unit then has an event.
    pub fn assume(&self, change: impl FnOnce(&mut Ledger)) {
        change(&mut self.ledger.borrow_mut());
    }
}
