//! The ledger, opened for a command that runs the tool or writes to it.

use anyhow::Result;

use super::{
    driver::recorder::Recorder, ledger_location::LedgerLocation, project::Project, standings,
};
use crate::{
    model::hash_key::HashKey,
    rollout::{history::Actor, ledger::Ledger},
    system::store::{branch::BranchStore, held::HeldStore},
    worker::RunOptions,
};

pub const KEY_VARIABLE: &str = "FLEETRUN_HANDOFF_KEY";

/// Open the ledger before the worker, so that a run has cleaned up before the next process gets the store.
pub enum OpenLedger<'a> {
    Store(Box<HeldStore>),
    Branch(BranchStore<'a>),
}

impl<'a> OpenLedger<'a> {
    pub fn open(project: &'a Project, location: &'a LedgerLocation) -> Result<Self> {
        match location.branch() {
            Some(branch) => Ok(Self::Branch(standings::store_on(project, branch))),
            None => Ok(Self::Store(Box::new(HeldStore::open(
                &project.make_store_folder()?,
            )?))),
        }
    }

    pub fn read(&self) -> Result<Ledger> {
        match self {
            Self::Store(store) => store.get()?.ledger(),
            Self::Branch(store) => store.branch.read(),
        }
    }

    /// The key with which this ledger's hashes are made.
    pub fn key(&self, options: &RunOptions) -> HashKey {
        match self {
            Self::Store(store) => store.key.clone(),
            Self::Branch(_) => key_of_the_branch(options),
        }
    }

    pub fn recorder(&self, actor: Actor) -> Result<Recorder<'_>> {
        match self {
            Self::Store(store) => Recorder::open(&**store, actor),
            Self::Branch(store) => Recorder::open(store, actor),
        }
    }
}

pub fn key_of_the_branch(options: &RunOptions) -> HashKey {
    HashKey::from_handoff_key(
        options
            .env
            .get(KEY_VARIABLE)
            .map(|key| key.trim().into())
            .as_ref(),
    )
}
