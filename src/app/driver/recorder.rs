//! Keeps the ledger while a worker runs.

use std::cell::{Cell, Ref, RefCell};

use anyhow::{Result, ensure};

use super::BTreeSet;
use crate::{
    model::{
        id::{CommitId, CommitNumber, ReservationId, UnitId},
        outcome::Diagnostic,
        time::Moment,
    },
    rollout::{
        applied::Applied,
        history::{Actor, EventKind, HistoryEvent},
        ledger::{Attempt, End, Ending, Laptop, Ledger, LedgerEvent},
        result::Event,
    },
    system::{
        clock, secrets,
        store::{branch::Branch, held::HeldStore, shared},
    },
};

pub struct Recorder<'a> {
    ledger: RefCell<Ledger>,
    /// What the events that are recorded now belong to.
    attempt: Cell<Attempt>,
    kept_in: KeptIn<'a>,
    pub actor: Actor,
    /// On the branch, until when others must take an assignment to be running.
    pub assigns_until: Option<Moment>,
}

enum KeptIn<'a> {
    Memory,
    Store(&'a HeldStore),
    /// With what makes its README.
    Branch(&'a Branch, Box<Page<'a>>),
}

type Page<'a> = dyn Fn(&Ledger) -> Option<String> + 'a;

impl<'a> Recorder<'a> {
    /// Each event is on disk before the worker goes on.
    pub fn saving_to(store: &'a HeldStore, actor: Actor) -> Result<Self> {
        let recorder = Self { kept_in: KeptIn::Store(store), actor, ..Self::in_memory(Ledger::default()) };
        recorder.load_from(store)?;
        Ok(recorder)
    }

    fn load_from(&self, store: &HeldStore) -> Result<()> {
        self.ledger.replace(store.get()?.ledger()?);
        // One process holds the store at a time, so the run that made these is over.
        self.update("End the assignments of an earlier run", &[], |ledger| {
            ledger.end_all_assignments(clock::now());
            Ok(())
        })?;
        self.take_news()
    }

    /// Lets other commands use the store, until `take_back`.
    pub fn release(&self) {
        if let KeptIn::Store(store) = &self.kept_in {
            store.release();
        }
    }

    /// False while another process holds the store.
    pub fn take_back(&self) -> Result<bool> {
        let KeptIn::Store(store) = &self.kept_in else { return Ok(true) };
        if !store.take_back()? {
            return Ok(false);
        }
        self.load_from(store).map(|()| true)
    }

    /// Whether anyone has paused, resumed or promoted since the ledger was last read. This works after `release` too.
    pub fn has_new_commands(&self) -> Result<bool> {
        let now = match &self.kept_in {
            KeptIn::Memory => return Ok(false),
            KeptIn::Store(store) => shared::read(&store.folder, clock::now())?,
            KeptIn::Branch(branch, _) => branch.read()?,
        };
        Ok(now.commands != self.ledger().commands)
    }

    /// Each event is pushed before the worker goes on.
    pub fn pushing_to(branch: &'a Branch, page: Box<Page<'a>>, actor: Actor) -> Result<Self> {
        let ledger = branch.read()?;
        Ok(Self { kept_in: KeptIn::Branch(branch, page), actor, ..Self::in_memory(ledger) })
    }

    /// For a plan, and for a job in Actions. That job's intent is on the branch already, and a later job records its results.
    pub fn in_memory(ledger: Ledger) -> Self {
        let (attempt, actor, assigns_until) = Default::default();
        Self { attempt, ledger: ledger.into(), kept_in: KeptIn::Memory, actor, assigns_until }
    }

    /// What cannot be written is not changed in memory either. On the branch, `what` is the commit's subject, and
    /// `change` runs again if another writer has come first.
    pub fn update<T>(
        &self,
        what: &str,
        events: &[HistoryEvent],
        mut change: impl FnMut(&mut Ledger) -> Result<T>,
    ) -> Result<T> {
        let (new, made) = match &self.kept_in {
            KeptIn::Memory => return change(&mut self.ledger.borrow_mut()),
            KeptIn::Store(store) => {
                let mut new = self.ledger().clone();
                let made = change(&mut new)?;
                if new != *self.ledger() || !events.is_empty() {
                    store.get()?.save(&self.ledger(), &new, events)?;
                }
                (new, made)
            }
            KeptIn::Branch(branch, page) => branch.update(&self.message(what), change, page, events)?,
        };
        self.ledger.replace(new);
        Ok(made)
    }

    fn message(&self, what: &str) -> String {
        let by = self.actor.name.iter().map(|name| format!(", by {name}"));
        let why = self.actor.reason.iter().map(|reason| format!("\n\n{reason}"));
        [what.to_owned()].into_iter().chain(by).chain(why).collect()
    }

    pub fn note(&self, what: &str, event: LedgerEvent<'_>) -> Result<()> {
        let is_shared = matches!(self.kept_in, KeptIn::Branch(..));
        self.update(what, &[], |ledger| {
            // A run in Actions may have noted a newer commit, whose changes this fleet would take for done.
            let is_stale = matches!(event, LedgerEvent::Step { head, .. } if is_shared && !ledger.is_at(head));
            if !is_stale {
                ledger.record(event.clone(), clock::now());
            }
            Ok(())
        })
    }

    /// Takes in what other processes have recorded since the last call, such as a pause.
    pub fn take_news(&self) -> Result<()> {
        match &self.kept_in {
            KeptIn::Memory => {}
            KeptIn::Store(store) => {
                let all = store.get()?.posted()?;
                for posted in all {
                    self.update("Note a command", &[], |ledger| {
                        posted.record_in(ledger);
                        Ok(())
                    })?;
                    posted.discard()?;
                }
            }
            KeptIn::Branch(branch, _) => drop(self.ledger.replace(branch.read()?)),
        }
        Ok(())
    }

    /// Records an assignment, and that the events which follow belong to it.
    pub fn assign(&self, wave: &str, units: &BTreeSet<UnitId>, sequence: CommitNumber) -> Result<ReservationId> {
        let laptop = self.assigns_until.map(|until| Laptop { by: self.actor.name.clone().unwrap_or_default(), until });
        let assignment = self.update(&format!("Begin wave {wave}"), &[], |ledger| {
            let is_free = ledger.standing().all(|(own, _)| own != wave);
            ensure!(is_free, "another run has just taken wave {wave}\n  fix: see `fleetrun rollout`, and run again");
            ledger.record(LedgerEvent::Assigned { wave, units: units.clone(), run: None }, clock::now());
            laptop.iter().for_each(|laptop| ledger.record(LedgerEvent::RunsOn { wave, laptop }, clock::now()));
            Ok(ledger.last_assignment)
        })?;
        self.attempt.set(Attempt { assignment, sequence });
        Ok(assignment)
    }

    /// The events that follow belong to no wave's assignment. `sequence` is the commit that they apply.
    pub fn go_on_unassigned(&self, sequence: CommitNumber) {
        // The store saves an event with its unit's record alone, so a killed run may have left a number only there.
        let ledger = self.ledger();
        let begun = ledger.units.values().filter_map(|record| record.unfinished.keys().next_back()).max();
        let after_those = begun.map_or(ReservationId::default(), |last| ReservationId(last.0.saturating_add(1)));
        self.attempt.set(Attempt { assignment: ledger.next_assignment().max(after_those), sequence });
    }

    pub fn attempt(&self) -> Attempt {
        self.attempt.get()
    }

    pub fn ledger(&self) -> Ref<'_, Ledger> {
        self.ledger.borrow()
    }

    /// What cannot be written is not recorded in memory either.
    pub fn record(&self, id: &UnitId, event: Event<'_>) -> Result<(), Diagnostic> {
        let (attempt, events) = (self.attempt(), Vec::from_iter(self.for_the_history(event)));
        let note = |ledger: &mut Ledger| ledger.record(LedgerEvent::Unit(id, event, attempt), clock::now());
        match &self.kept_in {
            KeptIn::Memory => note(&mut self.ledger.borrow_mut()),
            KeptIn::Store(store) => {
                let mut ledger = self.ledger.borrow_mut();
                let old = ledger.get(id).cloned();
                note(&mut ledger);
                if ledger.get(id) != old.as_ref()
                    && let Err(error) = store.get().and_then(|store| store.write(id, ledger.get(id), &events))
                {
                    ledger.units.remove(id);
                    ledger.units.extend(old.map(|old| (id.clone(), old)));
                    return Err(Diagnostic::new(format!("{error:#}"), "fix: free some disk space, and run again"));
                }
            }
            KeptIn::Branch(branch, _) => {
                let change = |ledger: &mut Ledger| {
                    note(ledger);
                    ledger
                        .units
                        .get_mut(id)
                        .into_iter()
                        .flat_map(|record| &mut record.applied)
                        .for_each(Applied::drop_consumed_values);
                    Ok(())
                };
                // Its README takes too long to make for each event.
                let pushed = branch.update(&self.message(&format!("Record {id}")), change, |_| None, &events);
                self.ledger.replace(pushed.map_err(Diagnostic::of_error)?.0);
            }
        }
        Ok(())
    }

    /// For what is no result of a unit. `commit` is the one that is checked out.
    pub fn add_to_history(
        &self,
        kind: EventKind,
        id: &UnitId,
        commit: Option<CommitId>,
        detail: Option<String>,
    ) -> Result<()> {
        let event = HistoryEvent {
            detail,
            ..HistoryEvent::new(kind, Some(id.clone()), commit, self.actor.clone(), clock::now())
        };
        self.update(&format!("Record {} of {id}", kind.name()), &[secrets::scrubbed(event)], |_| Ok(()))
    }

    fn for_the_history(&self, event: Event<'_>) -> Option<HistoryEvent> {
        let (Event::Ended(result), KeptIn::Store(_) | KeptIn::Branch(..)) = (event, &self.kept_in) else { return None };
        let (ledger, attempt) = (self.ledger(), self.attempt());
        // At a terminal, a unit is held when it is planned, and again when its plan would be applied.
        let end = Ending::of(result).map(|ending| End { attempt, ending });
        if ledger.get(&result.outcome.id).is_some_and(|record| record.last_end == end) {
            return None;
        }
        let commit = ledger.commit(attempt.sequence).and_then(|seen| seen.commit.clone());
        HistoryEvent::of_result(result, commit, &ledger, self.actor.clone(), clock::now()).map(secrets::scrubbed)
    }

    /// Changes the ledger for this run only. In a store, a record is saved with the change if its unit then has an event.
    pub fn assume(&self, change: impl FnOnce(&mut Ledger)) {
        change(&mut self.ledger.borrow_mut());
    }
}
