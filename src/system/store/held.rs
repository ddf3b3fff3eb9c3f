//! The store, for a process that lets go of it while it only waits.

use std::{
    cell::{Ref, RefCell},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::sled::Store;
use crate::model::hash_key::HashKey;

pub struct HeldStore {
    pub folder: PathBuf,
    pub key: HashKey,
    store: RefCell<Option<Store>>,
}

impl HeldStore {
    pub fn open(folder: &Path) -> Result<Self> {
        Store::open(folder).map(Self::of)
    }

    pub fn of(store: Store) -> Self {
        Self { folder: store.folder.clone(), key: store.key.clone(), store: Some(store).into() }
    }

    pub fn get(&self) -> Result<Ref<'_, Store>> {
        Ref::filter_map(self.store.borrow(), Option::as_ref).ok().context("another fleetrun has the ledger")
    }

    pub fn release(&self) {
        self.store.take();
    }

    /// False while another process holds it.
    pub fn take_back(&self) -> Result<bool> {
        if self.store.borrow().is_none() {
            self.store.replace(Store::open_if_free(&self.folder)?);
        }
        Ok(self.store.borrow().is_some())
    }
}
