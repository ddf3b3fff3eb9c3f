//! The files that a run's units start from, written out once and then copied for each.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Instant,
};

use anyhow::Result;
use tempfile::TempDir;
use tracing::{debug, info};

use super::{
    files::{self, ListedFile, Listing},
    storage::{self, COPIES, Storage},
};
use crate::{
    model::{
        memo::lock,
        path::RepoPath,
        text::{count, some_of},
    },
    repo::{hcl::reads::Reads, tree::Tree},
    system::{
        git::{Repository, copy::Extras},
        terminal,
    },
};

const ORIGINAL: &str = "original";

/// What a snapshot is made from.
pub struct SnapshotSource {
    pub repository: Repository,
    pub tree: Arc<Tree>,
    pub extras: Extras,
    /// The files that are in any unit's fingerprint.
    pub reads: Vec<Arc<Reads>>,
}

pub struct Snapshot {
    folder: TempDir,
    /// The lock that keeps other runs from clearing `folder` away.
    _in_use: fs::File,
    listing: Mutex<Listing>,
    /// A pool of copies that are not in use. Resetting one costs far less than making a new one.
    free: Mutex<Vec<PathBuf>>,
    pub absent_submodules: Vec<RepoPath>,
}

impl Snapshot {
    pub fn take(origin: &SnapshotSource, storage: &Storage) -> Result<Self> {
        let start = Instant::now();
        let copies = storage.folder.join(COPIES);
        fs::create_dir_all(&copies)?;
        let folder = tempfile::tempdir_in(copies)?;
        let in_use = fs::File::open(folder.path())?;
        in_use.lock()?;
        let original = folder.path().join(ORIGINAL);
        let read: HashSet<&RepoPath> = origin
            .reads
            .iter()
            .flat_map(|reads| reads.files.keys())
            .collect();
        let copied = origin.repository.copy(
            &origin.tree,
            &original.join(&storage.top),
            origin.extras,
            &|path| read.contains(path),
        )?;
        if !copied.reverted.is_empty() {
            terminal::note(&format!(
                "warning: an earlier step edited {}; units run with what is committed\n  fix: have that step write a new file, such as NAME.auto.tfvars or override.tf",
                some_of(&copied.reverted, 5)
            ));
        }
        link_neighbours(&original, &storage.top)?;
        let listing = files::list(&original)?;
        info!(
            "took a snapshot of {} in {:.2?}",
            count(origin.tree.entries().len(), "file"),
            start.elapsed()
        );
        Ok(Self {
            folder,
            _in_use: in_use,
            listing: Mutex::new(listing),
            free: Mutex::default(),
            absent_submodules: copied.absent,
        })
    }

    /// Makes `folder` an exact copy of the snapshot.
    pub fn copy_to(&self, folder: &Path) -> io::Result<()> {
        let start = Instant::now();
        if folder.exists() {
            return Err(io::Error::other(format!(
                "{} was not cleared, and may hold a state",
                folder.display()
            )));
        }
        match lock(&self.free).pop() {
            Some(free) => files::move_to(&free, folder),
            None => fs::create_dir_all(folder),
        }?;
        let listing = lock(&self.listing);
        let original = self.folder.path().join(ORIGINAL);
        let found = files::list(folder)?;
        for (path, entry) in &found {
            if listing.get(path) != Some(entry) {
                files::remove(&folder.join(path))?;
            }
        }
        for (path, entry) in listing.iter() {
            if found.get(path) != Some(entry) {
                files::copy(entry, &original.join(path), &folder.join(path))?;
            }
        }
        debug!("made {} in {:.2?}", folder.display(), start.elapsed());
        Ok(())
    }

    pub fn take_back(&self, folder: &Path) -> io::Result<()> {
        let mut free = lock(&self.free);
        let place = self.folder.path().join(free.len().to_string());
        files::move_to(folder, &place)?;
        free.push(place);
        Ok(())
    }

    /// The entries in `folder`, a copy, that are new or differ from the snapshot.
    pub fn written_in(&self, folder: &Path) -> io::Result<Listing> {
        Ok(files::differing(files::list(folder)?, &lock(&self.listing)))
    }

    pub fn entry(&self, path: &Path) -> Option<ListedFile> {
        lock(&self.listing).get(path).cloned()
    }

    /// Adds links to new local states, so that later units can read them as they would in the checkout.
    pub fn add_states(&self, states: Vec<PathBuf>) {
        let mut listing = lock(&self.listing);
        for state in states {
            for folder in state
                .ancestors()
                .skip(1)
                .filter(|folder| !folder.as_os_str().is_empty())
            {
                listing
                    .entry(folder.to_owned())
                    .or_insert(ListedFile::Folder);
            }
            listing.insert(state.clone(), ListedFile::Link(storage::real(&state)));
        }
    }
}

/// A relative path may lead out of the repository, to a module or a state beside it. So each folder above the copy gets
/// links to the entries of the matching folder above the checkout.
fn link_neighbours(original: &Path, top: &Path) -> io::Result<()> {
    for (inner, above) in top.ancestors().zip(top.ancestors().skip(1)) {
        for entry in fs::read_dir(storage::real(above))
            .into_iter()
            .flatten()
            .flatten()
        {
            if Some(&*entry.file_name()) != inner.file_name() {
                std::os::unix::fs::symlink(
                    entry.path(),
                    original.join(above).join(entry.file_name()),
                )?;
            }
        }
    }
    Ok(())
}
