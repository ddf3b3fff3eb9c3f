//! The ledger outside Actions: an embedded sled database, which one process holds at a time.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use sled::{Transactional, transaction::TransactionError};

use crate::{
    formats::{
        v2::history,
        v3::ledger::{LedgerFiles, STORE_VERSION, record_for_store, write_rollout},
    },
    model::{hash_key::HashKey, id::UnitId, memo::lock},
    rollout::{
        history::HistoryEvent,
        ledger::{Attempt, Event, Ledger, Record, UnitEvent},
    },
    system::{clock, terminal},
};

/// The key of the number of writes, and the start of the name of an empty file that has that number too.
const WRITES: &str = "writes";

/// The key of all in the ledger but the units' records.
const ROLLOUT: &str = "rollout";

/// Each `status` copies the store, so it must not grow for ever.
const MAX_HISTORY_ENTRIES: u64 = 20_000;

pub struct Store {
    pub(super) folder: PathBuf,
    /// The folder that messages name. It differs for a copy.
    shown: PathBuf,
    /// Holds the lock.
    database: sled::Db,
    units: sled::Tree,
    /// The entries of the history, keyed by a number that counts up.
    history: sled::Tree,
    pub key: HashKey,
    /// How often the store has been written.
    writes: Mutex<u64>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let in_use = || {
            format!(
                "{} is in use by another fleetrun\n  fix: wait for it to finish",
                folder.display()
            )
        };
        Self::open_if_free(folder)?.with_context(in_use)
    }

    /// `None` if another process holds the store.
    pub fn open_if_free(folder: &Path) -> Result<Option<Self>> {
        Self::open_as(folder, folder)
    }

    pub(super) fn open_as(folder: &Path, shown: &Path) -> Result<Option<Self>> {
        let keep_still = keep_still(folder).map_err(|error| cannot_open(shown, &error))?;
        remove_half_written(folder).map_err(|error| cannot_open(shown, &error))?;
        let database = match sled::Config::new()
            .path(folder)
            .cache_capacity(16 << 20)
            .flush_every_ms(None)
            .open()
        {
            // sled has no error of its own for this.
            Err(error) if error.to_string().contains("could not acquire lock") => return Ok(None),
            Err(sled::Error::Io(error)) => return Err(cannot_open(shown, &error)),
            opened => opened.map_err(|error| damaged(shown, &error))?,
        };
        if !database.contains_key("format")? {
            let mut key = [0; 32];
            getrandom::fill(&mut key).map_err(|error| anyhow!("no random numbers: {error}"))?;
            let mut batch = sled::Batch::default();
            batch.insert("key", &key);
            batch.insert("format", STORE_VERSION);
            database.apply_batch(batch)?;
            database.flush()?;
        }
        drop(keep_still);
        let format =
            String::from_utf8_lossy(&database.get("format")?.unwrap_or_default()).into_owned();
        ensure!(
            ["1", "2", STORE_VERSION].contains(&format.as_str()),
            "{} has format {format}, and this fleetrun reads format {STORE_VERSION}\n  fix: upgrade fleetrun",
            shown.display()
        );
        let key = database
            .get("key")?
            .and_then(|key| key.as_ref().try_into().ok())
            .ok_or_else(|| damaged(shown, &"it has no key"))?;
        let writes = database
            .get(WRITES)?
            .and_then(|bytes| bytes.as_ref().try_into().ok())
            .map_or(0, u64::from_be_bytes);
        let units = database.open_tree("units")?;
        let history = database.open_tree("history")?;
        let store = Self {
            folder: folder.to_owned(),
            shown: shown.to_owned(),
            units,
            history,
            database,
            key: HashKey::of_store(key),
            writes: Mutex::new(writes),
        };
        let expected = store
            .counted_writes()?
            .into_iter()
            .max()
            .filter(|expected| *expected > writes);
        if format != STORE_VERSION || expected.is_some() {
            let mut ledger = store.ledger_of_version(format.parse()?)?;
            if let Some(expected) = expected {
                store.make_all_due(&mut ledger, expected);
            }
            store.save(&Ledger::default(), &ledger, &[])?;
        }
        Ok(Some(store))
    }

    fn counter(&self, writes: u64) -> PathBuf {
        self.folder.join(format!("{WRITES}.{writes}"))
    }

    fn counted_writes(&self) -> io::Result<Vec<u64>> {
        let names = fs::read_dir(&self.folder)?
            .flatten()
            .map(|entry| entry.file_name());
        Ok(names
            .filter_map(|name| {
                name.to_str()?
                    .strip_prefix(WRITES)?
                    .strip_prefix('.')?
                    .parse()
                    .ok()
            })
            .collect())
    }

    /// sled opens a log that was cut short as if the rest had never been written, and an old record may then pass for current.
    fn make_all_due(&self, ledger: &mut Ledger, expected: u64) {
        terminal::note(&format!(
            "warning: the ledger in {} has lost its last writes, so every unit is due once. Units that were added since are no longer known to it, and a pause may be lost",
            self.shown.display()
        ));
        let have_run = ledger.units.iter().filter(|(_, record)| record.has_run());
        let events: Vec<Event> = have_run
            .map(|(id, _)| Event::Unit(id.clone(), UnitEvent::Started(None), Attempt::default()))
            .collect();
        ledger.record_all(&events, clock::now());
        *lock(&self.writes) = expected;
    }

    pub fn ledger(&self) -> Result<Ledger> {
        self.ledger_of_version(STORE_VERSION.parse()?)
    }

    fn ledger_of_version(&self, version: u32) -> Result<Ledger> {
        let read = || {
            let mut records = Vec::new();
            for entry in &self.units {
                let (id, record) = entry?;
                let id = std::str::from_utf8(&id)?;
                records.push((UnitId::new(id), id.to_owned(), record.to_vec()));
            }
            let rollout = self.database.get(ROLLOUT)?;
            LedgerFiles {
                version,
                rollout: rollout.as_deref(),
                records,
                other: &|_| bail!("a store holds no reviews"),
            }
            .read()
        };
        read().map_err(|error| damaged(&self.shown, &format!("{error:#}")))
    }

    /// Oldest first.
    pub fn history(&self) -> Result<Vec<HistoryEvent>> {
        let entries = self
            .history
            .iter()
            .values()
            .map(|bytes| history::read(&bytes?));
        entries
            .collect::<Result<Vec<_>>>()
            .map(|all| all.concat())
            .map_err(|error| damaged(&self.shown, &error))
    }

    fn add_history(&self, events: &[HistoryEvent]) -> Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        let last = self
            .history
            .last()?
            .and_then(|(key, _)| key.as_ref().try_into().ok())
            .map_or(0, u64::from_be_bytes);
        self.history
            .insert((last + 1).to_be_bytes(), history::write(events)?.as_str())?;
        self.history
            .remove((last + 1).saturating_sub(MAX_HISTORY_ENTRIES).to_be_bytes())?;
        Ok(())
    }

    /// Writes all in which `new` differs from `old`, or nothing.
    pub fn save(&self, old: &Ledger, new: &Ledger, events: &[HistoryEvent]) -> Result<()> {
        let mut units = sled::Batch::default();
        for id in old.units.keys().filter(|id| !new.units.contains_key(id)) {
            units.remove(id.as_str());
        }
        for (id, record) in new
            .units
            .iter()
            .filter(|(id, record)| old.get(id) != Some(record))
        {
            units.insert(id.as_str(), record_for_store(record)?);
        }
        let mut rest = sled::Batch::default();
        rest.insert(ROLLOUT, write_rollout(new)?.as_str());
        rest.insert("format", STORE_VERSION);
        tracing::debug!("the rollout is written to the ledger");
        self.flushed(|| {
            let written: Result<(), TransactionError> =
                (&self.units, &*self.database).transaction(|(units_tree, main_tree)| {
                    units_tree.apply_batch(&units)?;
                    Ok(main_tree.apply_batch(&rest)?)
                });
            written?;
            self.add_history(events)
        })
    }

    /// `None` removes the record.
    pub fn write(
        &self,
        id: &UnitId,
        record: Option<&Record>,
        events: &[HistoryEvent],
    ) -> Result<()> {
        tracing::debug!("{id}: the ledger is written");
        self.flushed(|| {
            match record {
                Some(record) => self.units.insert(id.as_str(), record_for_store(record)?)?,
                None => self.units.remove(id.as_str())?,
            };
            self.add_history(events)
        })
    }

    /// The change is on disk when this returns, since an apply may start only after its intent is.
    fn flushed(&self, change: impl FnOnce() -> Result<()>) -> Result<()> {
        let write = || {
            let _keep_still = keep_still(&self.folder)?;
            let mut writes = lock(&self.writes);
            change()?;
            *writes += 1;
            self.database.insert(WRITES, &writes.to_be_bytes())?;
            self.database.flush()?;
            fs::write(self.counter(*writes), "")?;
            for counted in self.counted_writes()? {
                if counted < *writes {
                    fs::remove_file(self.counter(counted))?;
                }
            }
            anyhow::Ok(())
        };
        write().map_err(|error| {
            anyhow!(
                "cannot write the ledger in {}: {error:#}\n  fix: free some disk space, and run again",
                self.shown.display()
            )
        })
    }
}

/// While the file that this returns is open, no other process opens, writes or copies the store.
pub(super) fn keep_still(folder: &Path) -> io::Result<fs::File> {
    fs::create_dir_all(folder)?;
    let file = fs::File::options()
        .create(true)
        .append(true)
        .open(folder.join("lock"))?;
    file.lock()?;
    Ok(file)
}

/// Removes what sled 0.34 leaves half written when it is killed while opening, and would then take for damage: a
/// snapshot of its log, or the settings of a store that holds nothing yet.
fn remove_half_written(folder: &Path) -> io::Result<()> {
    let log = match fs::File::open(folder.join("db")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            fs::remove_file(folder.join("conf")).ok();
            return Ok(());
        }
        log => log?,
    };
    // This is sled's own lock. Whoever has it may be writing that snapshot now.
    if log.try_lock().is_ok() {
        for entry in fs::read_dir(folder)? {
            let file = entry?.path();
            if file
                .extension()
                .is_some_and(|extension| extension == "generating")
            {
                fs::remove_file(file)?;
            }
        }
        log.unlock()?;
    }
    Ok(())
}

/// Tells a full or read-only disk apart from damage. Whoever is told of damage moves the ledger away, and so loses its
/// pauses and bakes.
fn cannot_open(folder: &Path, error: &io::Error) -> anyhow::Error {
    use io::ErrorKind::{
        FileTooLarge, PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull,
    };
    let fix = match error.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => "free some disk space, and run again",
        PermissionDenied | ReadOnlyFilesystem => "run it as a user who may write there",
        _ => return damaged(folder, error),
    };
    anyhow!(
        "cannot open the ledger in {}: {error}\n  fix: {fix}",
        folder.display()
    )
}

fn damaged(folder: &Path, cause: &dyn std::fmt::Display) -> anyhow::Error {
    anyhow!(
        "cannot read the ledger in {}: {cause}\n  fix: move that folder away. No state is in it, and the next apply plans every unit once",
        folder.display()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_no_damage() {
        let said = cannot_open(Path::new("store"), &io::ErrorKind::StorageFull.into()).to_string();
        assert!(
            said.contains("free some disk space") && !said.contains("move that folder"),
            "{said}"
        );
    }

    #[test]
    fn a_newer_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        store.database.insert("format", "4").unwrap();
        store.database.flush().unwrap();
        // A copy, as sled lets go of its lock some time after it is dropped.
        let copy = tempfile::tempdir().unwrap();
        for name in ["conf", "db"] {
            fs::copy(folder.path().join(name), copy.path().join(name)).unwrap();
        }
        let error = Store::open(copy.path()).err().unwrap().to_string();
        assert!(
            error.contains("has format 4") && error.contains("upgrade fleetrun"),
            "{error}"
        );
    }
}
