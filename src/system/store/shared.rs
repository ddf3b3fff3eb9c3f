//! Using the store while an apply holds it. sled lets in only one process, so others read a copy, and leave their
//! commands as files for the holder to pick up.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use walkdir::WalkDir;

use super::sled::{Store, keep_still};
use crate::{
    formats::v2::ledger::{read_posted, write_posted},
    model::{hash_key::HashKey, id::UnitId, time::Moment},
    rollout::{
        history::HistoryEvent,
        ledger::{Command, Event, Ledger},
        run::takeover,
    },
    system::scratch,
};

const COMMANDS: &str = "commands";

/// A command that is not in the ledger yet.
pub struct PostedCommand {
    file: PathBuf,
    command: Command,
    units: Vec<UnitId>,
}

/// The ledger as it is now. This changes nothing, and never keeps an apply from starting.
pub fn read(folder: &Path, now: Moment) -> Result<Ledger> {
    read_with_key(folder, now).map(|(ledger, _)| ledger)
}

/// As `read`, with the key of the ledger's hashes, if there is a store.
pub fn read_with_key(folder: &Path, now: Moment) -> Result<(Ledger, Option<HashKey>)> {
    if !folder.exists() {
        return Ok((Ledger::default(), None));
    }
    // The commands are read before the copy is made, so that a command which the holder picks up meanwhile is not missed.
    let posted = posted_in(folder)?;
    let ((mut ledger, key), is_held) =
        read_a_copy(folder, |store| Ok((store.ledger()?, store.key.clone())))?;
    for posted in &posted {
        ledger.record(&posted.event(), now);
    }
    if !is_held {
        ledger.record_all(&takeover::in_a_store(&ledger), now);
    }
    Ok((ledger, Some(key)))
}

pub fn read_history(folder: &Path) -> Result<Vec<HistoryEvent>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let (history, _) = read_a_copy(folder, Store::history)?;
    Ok(history)
}

/// Also returns whether a process holds the store.
fn read_a_copy<T>(folder: &Path, read: fn(&Store) -> Result<T>) -> Result<(T, bool)> {
    let copy = scratch::temporary()?;
    let is_held = copy_to(folder, copy.path())
        .with_context(|| format!("cannot read the ledger in {}", folder.display()))?;
    let store = Store::open_as(copy.path(), folder)?.context("its copy is in use")?;
    Ok((read(&store)?, is_held))
}

/// Returns whether a process holds the store.
fn copy_to(folder: &Path, copy: &Path) -> Result<bool> {
    let _keep_still = keep_still(folder)?;
    for entry in WalkDir::new(folder)
        .min_depth(1)
        .into_iter()
        .filter_entry(|entry| entry.file_name() != COMMANDS)
    {
        let entry = entry?;
        let to = copy.join(entry.path().strip_prefix(folder)?);
        if entry.file_type().is_dir() {
            fs::create_dir(to)?;
        } else {
            fs::copy(entry.path(), to)?;
        }
    }
    // This is sled's own lock.
    Ok(fs::File::open(folder.join("db")).is_ok_and(|log| log.try_lock().is_err()))
}

pub fn post(folder: &Path, command: &Command, units: &[UnitId]) -> Result<()> {
    let write = || {
        let _keep_still = keep_still(folder)?;
        let commands = folder.join(COMMANDS);
        fs::create_dir_all(&commands)?;
        let number = numbered(&commands)?.last().map_or(0, |(last, _)| last + 1);
        let mut file = tempfile::NamedTempFile::new_in(&commands)?;
        file.write_all(&write_posted(command, units)?)?;
        file.as_file().sync_all()?;
        file.persist(commands.join(format!("{number}.json")))?;
        anyhow::Ok(())
    };
    write().with_context(|| format!("cannot write the command to {}", folder.display()))
}

/// Oldest first.
fn numbered(commands: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let files = match fs::read_dir(commands) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        listed => listed?.flatten().map(|entry| entry.path()),
    };
    Ok(files
        .filter_map(|file| Some((file.file_stem()?.to_str()?.parse().ok()?, file)))
        .sorted()
        .collect())
}

fn posted_in(folder: &Path) -> Result<Vec<PostedCommand>> {
    let mut posted = Vec::new();
    for (_, file) in numbered(&folder.join(COMMANDS))? {
        let read = match fs::read(&file) {
            Ok(bytes) => read_posted(&bytes),
            // The store's holder has picked the command up meanwhile.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(error) => Err(error.into()),
        };
        let (command, units) = read.map_err(|error| {
            anyhow!(
                "cannot read the command in {}: {error:#}\n  fix: delete that file, and give the command again",
                file.display()
            )
        })?;
        posted.push(PostedCommand {
            file,
            command,
            units,
        });
    }
    Ok(posted)
}

impl Store {
    pub fn posted(&self) -> Result<Vec<PostedCommand>> {
        posted_in(&self.folder)
    }
}

impl PostedCommand {
    /// Recording a command twice does no harm, as long as the later commands follow again too.
    pub fn event(&self) -> Event {
        Event::Command(self.command.clone(), self.units.clone())
    }

    /// Call this once the ledger that has the command is saved.
    pub fn discard(self) -> io::Result<()> {
        fs::remove_file(self.file)
    }
}
