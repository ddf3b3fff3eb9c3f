//! For a process that may not write the ledger. A job hands its events to a later one, and a plan drops them.

use std::cell::RefCell;

use anyhow::Result;

use super::{Entry, LedgerStore};
use crate::rollout::{
    job::JobEvent,
    ledger::{Event, Ledger},
};

/// The events of the units that the process runs. All else follows from those events, and is worked out again.
#[derive(Default)]
pub struct Journal(RefCell<Vec<JobEvent>>);

impl Journal {
    pub fn take(&self) -> Vec<JobEvent> {
        self.0.take()
    }
}

impl LedgerStore for Journal {
    fn refresh(&self, _: &mut Ledger) -> Result<()> {
        Ok(())
    }

    fn append(
        &self,
        ledger: &mut Ledger,
        decide: &mut dyn FnMut(&Ledger) -> Result<Entry>,
    ) -> Result<()> {
        let entry = decide(ledger)?;
        entry.record_in(ledger);
        for (at, event) in entry.events {
            if let Event::Unit(unit, mut event, attempt) = event {
                event.drop_consumed_values();
                self.0.borrow_mut().push(JobEvent {
                    at,
                    unit,
                    event,
                    attempt,
                });
            }
        }
        Ok(())
    }
}
