//! The ledger outside Actions: an embedded sled database, which one process holds at a time.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result, anyhow, bail};

use crate::{
    formats::v1::ledger::{STORE_VERSION, read_record, record_for_store},
    model::{
        hash_key::HashKey,
        id::{AssignmentId, UnitId},
        memo::lock,
    },
    rollout::ledger::{Ledger, Record},
    system::terminal,
};

/// The key of the number of writes, and the start of the name of an empty file that has that number too.
const WRITES: &str = "writes";

pub struct Store {
    folder: PathBuf,
    /// Holds the lock.
    database: sled::Db,
    units: sled::Tree,
    pub key: HashKey,
    /// How often it has been written.
    writes: Mutex<u64>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        remove_half_written(folder).map_err(|error| damaged(folder, &error))?;
        let database =
            sled::Config::new().path(folder).cache_capacity(16 << 20).flush_every_ms(None).open().map_err(|error| {
                // sled has no error of its own for this.
                match error.to_string().contains("could not acquire lock") {
                    true => anyhow!("{} is in use by another fleetrun\n  fix: wait for it to finish", folder.display()),
                    false => damaged(folder, &error),
                }
            })?;
        if !database.contains_key("format")? {
            let mut key = [0; 32];
            getrandom::fill(&mut key).map_err(|error| anyhow!("no random numbers: {error}"))?;
            let mut batch = sled::Batch::default();
            batch.insert("key", &key);
            batch.insert("format", STORE_VERSION);
            database.apply_batch(batch)?;
            database.flush()?;
        }
        let format = database.get("format")?.unwrap_or_default();
        if format != STORE_VERSION {
            let found = String::from_utf8_lossy(&format);
            bail!(
                "{} has format {found}, and this fleetrun reads format {STORE_VERSION}\n  fix: upgrade fleetrun",
                folder.display()
            );
        }
        let key = database
            .get("key")?
            .and_then(|key| key.as_ref().try_into().ok())
            .ok_or_else(|| damaged(folder, &"it has no key"))?;
        let writes =
            database.get(WRITES)?.and_then(|bytes| bytes.as_ref().try_into().ok()).map_or(0, u64::from_be_bytes);
        let (units, key) = (database.open_tree("units")?, HashKey::of_store(key));
        let store = Self { folder: folder.to_owned(), units, database, key, writes: Mutex::new(writes) };
        if let Some(expected) = store.counted_writes()?.into_iter().max().filter(|expected| *expected > writes) {
            store.make_all_due(expected)?;
        }
        Ok(store)
    }

    fn counter(&self, writes: u64) -> PathBuf {
        self.folder.join(format!("{WRITES}.{writes}"))
    }

    fn counted_writes(&self) -> io::Result<Vec<u64>> {
        let names = fs::read_dir(&self.folder)?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| name.to_str()?.strip_prefix(WRITES)?.strip_prefix('.')?.parse().ok()).collect())
    }

    /// sled opens a log that was cut short as if the rest had never been written, and an old record may then pass for current.
    fn make_all_due(&self, expected: u64) -> Result<()> {
        terminal::note(&format!(
            "warning: the ledger in {} has lost its last writes, so every unit is due once. Units that were added since are no longer known to it",
            self.folder.display()
        ));
        for (id, mut record) in self.ledger()?.units.into_iter().filter(|(_, record)| record.has_run()) {
            record.unfinished.insert(AssignmentId::EARLIER_RUN);
            self.units.insert(id.as_str(), record_for_store(&record)?)?;
        }
        *lock(&self.writes) = expected;
        self.flush()
    }

    fn flush(&self) -> Result<()> {
        let mut writes = lock(&self.writes);
        *writes += 1;
        self.database.insert(WRITES, &writes.to_be_bytes())?;
        self.database.flush()?;
        fs::write(self.counter(*writes), "")?;
        let older = self.counted_writes()?.into_iter().filter(|older| older < &writes);
        Ok(older.into_iter().try_for_each(|older| fs::remove_file(self.counter(older)))?)
    }

    pub fn ledger(&self) -> Result<Ledger> {
        let entry = |entry: sled::Result<(sled::IVec, sled::IVec)>| {
            let (id, record) = entry?;
            anyhow::Ok((UnitId::new(std::str::from_utf8(&id)?), read_record(&record)?))
        };
        let units =
            self.units.iter().map(entry).collect::<Result<_>>().map_err(|error| damaged(&self.folder, &error))?;
        Ok(Ledger { units, ..Ledger::default() })
    }

    /// On disk when this returns, since an apply may start only after its intent is.
    /// `None` removes the record.
    pub fn write(&self, id: &UnitId, record: Option<&Record>) -> Result<()> {
        let write = || {
            match record {
                Some(record) => self.units.insert(id.as_str(), record_for_store(record)?)?,
                None => self.units.remove(id.as_str())?,
            };
            self.flush()
        };
        tracing::debug!("{id}: the ledger is written");
        write().with_context(|| format!("cannot write the ledger in {}", self.folder.display()))
    }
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
            if file.extension().is_some_and(|extension| extension == "generating") {
                fs::remove_file(file)?;
            }
        }
        log.unlock()?;
    }
    Ok(())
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
    fn a_newer_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        store.database.insert("format", "2").unwrap();
        store.database.flush().unwrap();
        // A copy, as sled lets go of its lock some time after it is dropped.
        let copy = tempfile::tempdir().unwrap();
        for name in ["conf", "db"] {
            fs::copy(folder.path().join(name), copy.path().join(name)).unwrap();
        }
        let error = Store::open(copy.path()).err().unwrap().to_string();
        assert!(error.contains("has format 2") && error.contains("upgrade fleetrun"), "{error}");
    }
}
