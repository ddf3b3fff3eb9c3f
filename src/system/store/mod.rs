//! Where the ledger is kept: in sled in a checkout, on a branch of origin, or as a job's own copy.

pub mod branch;
pub mod held;
pub mod journal;
pub mod last_copy;
pub mod shared;
pub mod sled;

use anyhow::Result;

use super::clock;
use crate::{
    model::time::Moment,
    rollout::{
        history::HistoryEvent,
        ledger::{Event, Ledger},
    },
};

pub trait LedgerStore {
    /// Brings `ledger` up to date with what others have written.
    fn refresh(&self, ledger: &mut Ledger) -> Result<()>;

    /// Appends the entry that `decide` makes of the ledger as it is now, and records it in `ledger` too. `decide` is
    /// asked again if another writer comes first. What cannot be written is not recorded in `ledger` either.
    fn append(
        &self,
        ledger: &mut Ledger,
        decide: &mut dyn FnMut(&Ledger) -> Result<Entry>,
    ) -> Result<()>;
}

/// What is written in one go.
#[derive(Clone, Default)]
pub struct Entry {
    /// On the branch, the commit's message.
    pub what: String,
    /// Each event with the time at which it happened.
    pub events: Vec<(Moment, Event)>,
    /// For `fleetrun log`.
    pub history: Vec<HistoryEvent>,
}

impl Entry {
    pub fn new(what: impl Into<String>, events: impl IntoIterator<Item = Event>) -> Self {
        let now = clock::now();
        Self {
            what: what.into(),
            events: events.into_iter().map(|event| (now, event)).collect(),
            history: Vec::new(),
        }
    }

    pub fn record_in(&self, ledger: &mut Ledger) {
        for (at, event) in &self.events {
            ledger.record(event, *at);
        }
    }
}
