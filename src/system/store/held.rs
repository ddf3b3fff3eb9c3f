//! The store, for a process that lets go of it while it only waits.

use std::{
    cell::{Cell, Ref, RefCell},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{Entry, LedgerStore, sled::Store};
use crate::{
    model::hash_key::HashKey,
    rollout::{
        ledger::{Event, Ledger},
        run::takeover,
    },
};

pub struct HeldStore {
    pub folder: PathBuf,
    pub key: HashKey,
    store: RefCell<Option<Store>>,
    /// False until the ledger has been read since the store was last opened.
    is_read: Cell<bool>,
}

impl HeldStore {
    pub fn open(folder: &Path) -> Result<Self> {
        Store::open(folder).map(Self::of)
    }

    pub fn of(store: Store) -> Self {
        Self {
            folder: store.folder.clone(),
            key: store.key.clone(),
            store: Some(store).into(),
            is_read: false.into(),
        }
    }

    pub fn get(&self) -> Result<Ref<'_, Store>> {
        Ref::filter_map(self.store.borrow(), Option::as_ref)
            .ok()
            .context("another fleetrun has the ledger")
    }

    pub fn release(&self) {
        self.store.take();
        self.is_read.set(false);
    }

    /// False while another process holds the store.
    pub fn take_back(&self) -> Result<bool> {
        if self.store.borrow().is_none() {
            self.store.replace(Store::open_if_free(&self.folder)?);
        }
        Ok(self.store.borrow().is_some())
    }
}

/// Each entry is on disk before `append` returns.
impl LedgerStore for HeldStore {
    fn refresh(&self, ledger: &mut Ledger) -> Result<()> {
        if !self.is_read.get() {
            *ledger = self.get()?.ledger()?;
            self.append(ledger, &mut |ledger| {
                Ok(Entry::new("", takeover::in_a_store(ledger)))
            })?;
            self.is_read.set(true);
        }
        let all = self.get()?.posted()?;
        for posted in all {
            self.append(ledger, &mut |_| Ok(Entry::new("", [posted.event()])))?;
            posted.discard()?;
        }
        Ok(())
    }

    fn append(
        &self,
        ledger: &mut Ledger,
        decide: &mut dyn FnMut(&Ledger) -> Result<Entry>,
    ) -> Result<()> {
        let entry = decide(ledger)?;
        let store = self.get()?;
        // An apply has several entries of one event for each unit, so such an entry must not cost a copy of the whole ledger.
        if let [(at, event @ Event::Unit(id, _, attempt))] = &entry.events[..]
            && attempt.reservation <= ledger.last_number
        {
            return ledger.record_if_saved(id, event, *at, |record| {
                store.write(id, record, &entry.history)
            });
        }
        if entry.events.is_empty() && entry.history.is_empty() {
            return Ok(());
        }
        let mut new = ledger.clone();
        entry.record_in(&mut new);
        if new != *ledger || !entry.history.is_empty() {
            store.save(ledger, &new, &entry.history)?;
        }
        *ledger = new;
        Ok(())
    }
}
