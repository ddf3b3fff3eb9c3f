//! The ledger as one process knows it, and the one way in which that process adds to it.

use std::cell::{Cell, Ref, RefCell};

use anyhow::Result;
use itertools::Itertools;

use crate::{
    model::{
        id::{CommitId, CommitNumber, UnitId},
        outcome::Diagnostic,
    },
    rollout::{
        history::{Actor, EventKind, HistoryEvent},
        ledger::{Attempt, End, Event, Ledger, UnitEnd, UnitEvent},
        result::UnitResult,
    },
    system::{
        clock, secrets,
        store::{Entry, LedgerStore},
    },
};

pub struct Recorder<'a> {
    store: &'a dyn LedgerStore,
    ledger: RefCell<Ledger>,
    /// The attempt to which the units' next events belong.
    attempt: Cell<Attempt>,
    pub actor: Actor,
}

impl<'a> Recorder<'a> {
    pub fn new(store: &'a dyn LedgerStore, ledger: Ledger, actor: Actor) -> Self {
        Self {
            store,
            ledger: ledger.into(),
            attempt: Cell::default(),
            actor,
        }
    }

    pub fn open(store: &'a dyn LedgerStore, actor: Actor) -> Result<Self> {
        let recorder = Self::new(store, Ledger::default(), actor);
        recorder.refresh()?;
        Ok(recorder)
    }

    pub fn ledger(&self) -> Ref<'_, Ledger> {
        self.ledger.borrow()
    }

    /// Takes in what other processes have recorded, such as a pause.
    pub fn refresh(&self) -> Result<()> {
        self.store.refresh(&mut self.ledger.borrow_mut())
    }

    /// `decide` is given the ledger as it is now, and must not ask this recorder for the ledger.
    pub fn append_entry(&self, mut decide: impl FnMut(&Ledger) -> Result<Entry>) -> Result<()> {
        self.store
            .append(&mut self.ledger.borrow_mut(), &mut |ledger| {
                let mut entry = decide(ledger)?;
                let decisions = entry
                    .events
                    .iter()
                    .filter_map(|(at, event)| HistoryEvent::of_event(event, ledger, *at));
                // Each commit of a pull request has its review.
                entry.history.extend(
                    decisions
                        .dedup_by(|a, b| a.kind == b.kind && a.wave == b.wave && a.actor == b.actor)
                        .map(secrets::scrubbed),
                );
                if let Some(name) = &self.actor.name {
                    entry.what += &format!(", by {name}");
                }
                if let Some(reason) = &self.actor.reason {
                    entry.what += &format!("\n\n{reason}");
                }
                Ok(entry)
            })
    }

    pub fn append(
        &self,
        what: &str,
        mut decide: impl FnMut(&Ledger) -> Result<Vec<Event>>,
    ) -> Result<()> {
        self.append_entry(|ledger| Ok(Entry::new(what, decide(ledger)?)))
    }

    /// For events that were decided on the ledger as this process last saw it. Returns whether they were appended.
    pub fn append_unless_changed(&self, what: &str, events: &[Event]) -> Result<bool> {
        let seen = self.ledger().clone();
        let mut is_unchanged = false;
        self.append(what, |ledger| {
            is_unchanged = *ledger == seen;
            Ok(if is_unchanged {
                events.to_vec()
            } else {
                Vec::new()
            })
        })?;
        Ok(is_unchanged)
    }

    /// Takes in events that someone else has stored.
    pub fn learn(&self, events: &[Event]) {
        self.ledger.borrow_mut().record_all(events, clock::now());
    }

    /// The events of units that follow belong to this attempt.
    pub fn begin(&self, attempt: Attempt) {
        self.attempt.set(attempt);
    }

    /// The events of units that follow belong to no wave's reservation. `commit` is the one that they apply.
    pub fn begin_unreserved(&self, commit: CommitNumber) {
        self.begin(Attempt {
            reservation: self.ledger().next_number(),
            commit,
        });
    }

    pub fn attempt(&self) -> Attempt {
        self.attempt.get()
    }

    pub fn record(&self, id: &UnitId, event: &UnitEvent) -> Result<(), Diagnostic> {
        self.record_with(id, event.clone(), None)
    }

    pub fn record_end(&self, result: &UnitResult) -> Result<(), Diagnostic> {
        let Some(end) = UnitEnd::of(result) else {
            return Ok(());
        };
        let id = &result.outcome.id;
        let attempt = self.attempt();
        let ledger = self.ledger();
        // At a terminal, a unit is held when it is planned, and again when its plan would be applied.
        let is_logged = ledger.get(id).is_some_and(|record| {
            record.last_end
                == Some(End {
                    attempt,
                    ending: end.ending,
                })
        });
        let logged = if is_logged {
            None
        } else {
            let commit = ledger.commit_id(attempt.commit);
            HistoryEvent::of_result(result, commit, &ledger, self.actor.clone(), clock::now())
        };
        drop(ledger);
        self.record_with(id, UnitEvent::Ended(end), logged)
    }

    fn record_with(
        &self,
        id: &UnitId,
        event: UnitEvent,
        logged: Option<HistoryEvent>,
    ) -> Result<(), Diagnostic> {
        let mut entry = Entry::new(
            format!("Record {id}"),
            [Event::Unit(id.clone(), event, self.attempt())],
        );
        entry.history.extend(logged.map(secrets::scrubbed));
        self.append_entry(|_| Ok(entry.clone()))
            .map_err(Diagnostic::of_error)
    }

    /// Logs something other than a unit's result. `commit` is the commit that is checked out.
    pub fn add_to_history(
        &self,
        kind: EventKind,
        id: &UnitId,
        commit: Option<CommitId>,
        detail: Option<String>,
    ) -> Result<()> {
        let event = HistoryEvent {
            detail,
            ..HistoryEvent::new(
                kind,
                Some(id.clone()),
                commit,
                self.actor.clone(),
                clock::now(),
            )
        };
        let entry = Entry {
            what: format!("Record {} of {id}", kind.name()),
            events: Vec::new(),
            history: vec![secrets::scrubbed(event)],
        };
        self.append_entry(|_| Ok(entry.clone()))
    }
}
