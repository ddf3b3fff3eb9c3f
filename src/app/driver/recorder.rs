//! Keeps the ledger while a worker runs.

use std::cell::{Cell, Ref, RefCell};

use anyhow::Result;

use super::BTreeSet;
use crate::{
    model::{
        id::{AssignmentId, Sequence, UnitId},
        outcome::Diagnostic,
    },
    rollout::{
        ledger::{Attempt, Ledger, LedgerEvent},
        result::Event,
    },
    system::{clock, store::sled::Store},
};

pub struct Recorder<'a> {
    ledger: RefCell<Ledger>,
    /// What the events that are recorded now belong to.
    attempt: Cell<Attempt>,
    store: Option<&'a Store>,
}

impl<'a> Recorder<'a> {
    /// Each event is on disk before the worker goes on.
    pub fn saving_to(store: &'a Store) -> Result<Self> {
        let recorder = Self { store: Some(store), ..Self::in_memory(store.ledger()?) };
        // One process holds the store at a time, so the run that made these is over.
        recorder.update(|ledger| ledger.end_all_assignments(clock::now()))?;
        recorder.take_commands().map(|()| recorder)
    }

    /// For a plan, and for a job in Actions. That job's intent is on the branch already, and a later job records its results.
    pub fn in_memory(ledger: Ledger) -> Self {
        Self { attempt: Cell::default(), ledger: ledger.into(), store: None }
    }

    /// What cannot be written is not changed in memory either.
    pub fn update<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> Result<T> {
        let Some(store) = self.store else { return Ok(change(&mut self.ledger.borrow_mut())) };
        let mut new = self.ledger().clone();
        let made = change(&mut new);
        if new != *self.ledger() {
            store.save(&self.ledger(), &new)?;
            self.ledger.replace(new);
        }
        Ok(made)
    }

    pub fn note(&self, event: LedgerEvent<'_>) -> Result<()> {
        self.update(|ledger| ledger.record(event, clock::now()))
    }

    /// Records the commands that other processes have given since the last call.
    pub fn take_commands(&self) -> Result<()> {
        for posted in self.store.map(Store::posted).transpose()?.unwrap_or_default() {
            self.update(|ledger| posted.record_in(ledger))?;
            posted.discard()?;
        }
        Ok(())
    }

    /// Records an assignment, and that the events which follow belong to it.
    pub fn assign(&self, wave: &str, units: BTreeSet<UnitId>, sequence: Sequence) -> Result<AssignmentId> {
        let assignment = self.ledger().next_assignment();
        self.note(LedgerEvent::Assigned { wave, units, run: None })?;
        self.attempt.set(Attempt { assignment, sequence });
        Ok(assignment)
    }

    pub fn attempt(&self) -> Attempt {
        self.attempt.get()
    }

    pub fn ledger(&self) -> Ref<'_, Ledger> {
        self.ledger.borrow()
    }

    /// What cannot be written is not recorded in memory either.
    pub fn record(&self, id: &UnitId, event: Event<'_>) -> Result<(), Diagnostic> {
        let mut ledger = self.ledger.borrow_mut();
        let old = ledger.get(id).cloned();
        ledger.record(LedgerEvent::Unit(id, event, self.attempt()), clock::now());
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
