//! A working folder for each unit: a copy of the files that were fingerprinted, isolated from other units and from
//! later edits. A unit's copy has the same path in every run, so that the path never causes a change in a plan.

mod copies;
mod files;
pub mod snapshot;
pub mod storage;
mod terragrunt;
mod watch;

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Instant,
};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tracing::{debug, info};

use self::{
    copies::UsedCopy,
    files::ListedFile,
    snapshot::{Snapshot, SnapshotSource},
    storage::{FILES, PARKED, Storage, StorageWriter, WORK},
};
use super::terminal;
use crate::{
    model::{
        id::UnitId,
        memo::{Memo, lock},
        path::RepoPath,
    },
    repo::hcl::{reads::Reads, terraform::LOCK_FILE},
};

pub use self::files::{BACKEND_FILE, Listing, backend_file};

/// The working folders for one tree.
pub struct Workdirs {
    /// Taken when the first unit runs.
    snapshot: OnceLock<Result<Snapshot, String>>,
    /// The last snapshot that has gone out of use, of any commit.
    spare: Arc<std::sync::Mutex<Option<Snapshot>>>,
    origin: SnapshotSource,
    in_use: Memo<UnitId, Arc<Mutex<()>>>,
    pub storage: Arc<Storage>,
}

pub struct Workdir<'a> {
    all: &'a Workdirs,
    snapshot: &'a Snapshot,
    id: UnitId,
    name: String,
    /// The lock on this unit's working folder. `None` while it is parked.
    turn: Option<OwnedMutexGuard<()>>,
    copy: std::sync::Mutex<Option<UsedCopy>>,
}

impl Workdirs {
    pub fn new(storage: Arc<Storage>, origin: SnapshotSource) -> Self {
        Self {
            snapshot: OnceLock::new(),
            spare: Arc::default(),
            origin,
            in_use: Memo::default(),
            storage,
        }
    }

    pub fn of_another_commit(&self, origin: SnapshotSource) -> Self {
        let mut workdirs = Self::new(self.storage.clone(), origin);
        workdirs.spare = self.spare.clone();
        workdirs
    }

    /// `reads` are the files in the unit's fingerprint. The folder also gets the files that earlier applies of this
    /// unit and of `upstreams` wrote.
    pub async fn open(
        &self,
        id: &UnitId,
        root: &RepoPath,
        reads: &[Arc<Reads>],
        upstreams: &[&UnitId],
    ) -> Result<Workdir<'_>> {
        let take = || {
            Snapshot::take(&self.origin, &self.storage, lock(&self.spare).take())
                .map_err(|error| format!("{error:#}"))
        };
        let snapshot = self
            .snapshot
            .get_or_init(take)
            .as_ref()
            .map_err(|error| anyhow!("{error}"))?;
        let is_read = |path: &RepoPath| {
            reads
                .iter()
                .any(|reads| reads.files.get(path).is_some_and(|read| !read.is_guess))
        };
        // The tool would take the empty folder for a module without resources, and delete them all.
        if let Some(submodule) = snapshot
            .absent_submodules
            .iter()
            .find(|path| path.ancestors().any(|above| is_read(&above)))
        {
            return Err(anyhow!(
                "the submodule {submodule} is not checked out, or lacks the commit that is needed\nfix: run `git submodule update --init --recursive`, and `git fetch` in it; in Actions, add that as a `setup` step"
            ));
        }
        let mut workdir = Workdir {
            all: self,
            snapshot,
            id: id.clone(),
            name: storage::folder_name(id),
            turn: None,
            copy: None.into(),
        };
        workdir.acquire().await?;
        // The folder of a unit from a stack file is yet to be generated, and its cache belongs there.
        if self
            .origin
            .tree
            .under(root)
            .any(|file| self.origin.tree.entries()[file].generated_in.is_some())
        {
            std::fs::create_dir_all(workdir.top().join(root.as_str()))?;
        }
        for writer in upstreams.iter().copied().chain([id]) {
            workdir
                .bring_files_of(writer, &is_read)
                .with_context(|| format!("cannot bring the files of {writer}"))?;
        }
        Ok(workdir)
    }
}

impl Drop for Workdirs {
    fn drop(&mut self) {
        if let Some(Ok(snapshot)) = self.snapshot.take() {
            *lock(&self.spare) = Some(snapshot);
        }
    }
}

impl Workdir<'_> {
    fn folder(&self) -> PathBuf {
        self.all.storage.of(WORK, &self.name)
    }

    /// The top of this folder's copy of the repository.
    pub fn top(&self) -> PathBuf {
        self.folder().join(&self.all.storage.top)
    }

    /// Rewrites the paths in `text` that lead into this folder as the matching paths in the checkout.
    pub fn with_real_paths(&self, text: &str) -> String {
        text.replace(&*self.folder().to_string_lossy(), "")
    }

    async fn acquire(&mut self) -> Result<()> {
        let turn = self
            .all
            .in_use
            .get(self.id.clone(), Arc::default)
            .lock_owned()
            .await;
        let folder = self.folder();
        ensure!(
            !folder.exists(),
            "{} was not cleared, and may hold a state",
            folder.display()
        );
        let start = Instant::now();
        *lock(&self.copy) = Some(
            self.snapshot
                .copies
                .copy_to(&folder)
                .context("cannot copy the repository")?,
        );
        debug!("made {} in {:.2?}", folder.display(), start.elapsed());
        self.turn = Some(turn);
        Ok(())
    }

    /// Brings in the files that applies of `writer` wrote. The repository's version of a file wins if the unit reads
    /// it, or if it is newer.
    fn bring_files_of(
        &self,
        writer: &UnitId,
        is_read: &dyn Fn(&RepoPath) -> bool,
    ) -> io::Result<()> {
        let storage = &self.all.storage;
        let top = self.top();
        let kept = storage.of(FILES, &storage::folder_name(writer));
        for (path, entry) in files::list(&kept)? {
            let is_outranked = match (self.snapshot.copies.entry(&storage.top.join(&path)), &entry)
            {
                (None, _) => false,
                (
                    Some(ListedFile::File {
                        modified: in_repository,
                        ..
                    }),
                    ListedFile::File { modified, .. },
                ) => {
                    in_repository > *modified
                        || is_read(&RepoPath::from_clean(path.to_string_lossy()))
                }
                _ => true,
            };
            // A file written through a linked folder would land outside this working folder.
            let is_linked = path
                .ancestors()
                .skip(1)
                .any(|above| top.join(above).is_symlink());
            if is_outranked || is_linked {
                continue;
            }
            let from = kept.join(&path);
            let to = top.join(&path);
            match entry {
                ListedFile::Cache
                    if *writer == self.id && to.parent().is_some_and(Path::exists) =>
                {
                    files::move_to(&from, &to)?
                }
                ListedFile::File { .. } | ListedFile::Link(_) => files::copy(&entry, &from, &to)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// The entries in this folder that are new, or differ from the snapshot.
    pub fn written(&self) -> io::Result<Listing> {
        match &mut *lock(&self.copy) {
            Some(copy) => self.snapshot.copies.written_in(&self.folder(), copy),
            None => Ok(Listing::new()),
        }
    }

    fn give_back(&self) -> io::Result<()> {
        match lock(&self.copy).take() {
            Some(copy) => self.snapshot.copies.take_back(&self.folder(), copy),
            None => Ok(()),
        }
    }

    /// Moves the local states that the tool has just written to the checkout, and states that it failed to save to
    /// `unsaved`.
    pub fn save_states_since(&self, before: &Listing) -> io::Result<()> {
        let mut written = self.written()?;
        written
            .retain(|path, entry| *entry == ListedFile::Cache || before.get(path) != Some(entry));
        let moved = self.all.storage.save_states(
            &self.folder(),
            &self.name,
            &written,
            StorageWriter::Tool,
        )?;
        self.snapshot.add_states(moved);
        Ok(())
    }

    /// Keeps what an apply wrote for the unit's later runs, or a `local_file` would be created anew in each.
    pub fn keep_files_since(&self, before: &Listing) -> io::Result<()> {
        let storage = &self.all.storage;
        let kept = storage.of(FILES, &self.name);
        let now = self.written()?;
        for path in before.keys() {
            if !now.contains_key(path)
                && let Ok(inner) = path.strip_prefix(&storage.top)
            {
                files::remove(&kept.join(inner))?;
            }
        }
        for (path, entry) in &files::differing(now, before) {
            if *entry == ListedFile::Folder {
                continue;
            }
            let place = match path.strip_prefix(&storage.top) {
                Ok(inner) if inner.components().any(|part| part.as_os_str() == ".git") => continue,
                Ok(inner) => kept.join(inner),
                // Files outside the repository go to their real path, as they would without fleetrun.
                Err(_) => storage::real(path),
            };
            debug!("{}: keeping {}", self.id, place.display());
            files::copy(entry, &self.folder().join(path), &place)?;
        }
        Ok(())
    }

    /// Copies the files that a hook wrote to the checkout, where people and later steps look for them. Files in
    /// the unit's `root`, and files that git tracks, stay with the unit.
    pub fn copy_to_checkout_since(&self, before: &Listing, root: &RepoPath) -> io::Result<()> {
        let stays_with_unit = |inner: &Path| {
            let path = RepoPath::from_clean(inner.to_string_lossy());
            path.below(root).is_some()
                || path.parts().any(|part| part == ".git")
                || self.all.origin.tree.kind(&path).is_some()
        };
        for (path, entry) in files::differing(self.written()?, before) {
            let file = self.folder().join(&path);
            if matches!(entry, ListedFile::File { .. })
                && !path
                    .strip_prefix(&self.all.storage.top)
                    .is_ok_and(stays_with_unit)
                && !files::is_state(&file)?
            {
                info!(
                    "{}: copying the hook's {} to the checkout",
                    self.id,
                    storage::real(&path).display()
                );
                files::copy(&entry, &file, &storage::real(&path))?;
            }
        }
        Ok(())
    }

    /// Copies what a person's own command wrote to the checkout, where the bare tool would have put it. What `init` had
    /// written already is left, apart from the lock file. A saved `plan` names its own backend, so it stays this unit's:
    /// in a root that other units share, one of them could apply the plan.
    pub fn deliver_since(&self, before: &Listing, plan: Option<&str>) -> io::Result<()> {
        let storage = &self.all.storage;
        for (path, entry) in files::differing(self.written()?, before) {
            let file = self.folder().join(&path);
            let is_new = !before.contains_key(&path) || path.ends_with(LOCK_FILE);
            let is_the_plan = plan.is_some_and(|name| path.ends_with(name));
            if is_the_plan && let Ok(inner) = path.strip_prefix(&storage.top) {
                files::copy(&entry, &file, &storage.of(FILES, &self.name).join(inner))?;
            } else if matches!(entry, ListedFile::File { .. }) && is_new && !files::is_state(&file)?
            {
                files::copy(&entry, &file, &storage::real(&path))?;
                terminal::note(&format!("Wrote {}.", storage::real(&path).display()));
            }
        }
        Ok(())
    }

    /// Returns the copy to the pool and sets aside what was written in it, so that a thousand waiting plans do not need
    /// a thousand copies.
    pub fn park(&mut self) -> io::Result<()> {
        if self.turn.is_none() {
            return Ok(());
        }
        move_all(
            &self.written()?,
            &self.folder(),
            &self.all.storage.of(PARKED, &self.name),
        )?;
        self.give_back()?;
        self.turn = None;
        Ok(())
    }

    pub async fn resume(&mut self) -> Result<()> {
        if self.turn.is_none() {
            self.acquire().await?;
            let parked = self.all.storage.of(PARKED, &self.name);
            move_all(&files::list(&parked)?, &parked, &self.folder())?;
            files::remove(&parked)?;
        }
        Ok(())
    }

    fn close(&self) -> io::Result<()> {
        let storage = &self.all.storage;
        if self.turn.is_none() {
            let parked = storage.of(PARKED, &self.name);
            storage.put_away(
                &parked,
                &self.name,
                &files::list(&parked)?,
                StorageWriter::Hook,
            )?;
            return files::remove(&parked);
        }
        let moved = storage.put_away(
            &self.folder(),
            &self.name,
            &self.written()?,
            StorageWriter::Hook,
        )?;
        self.snapshot.add_states(moved);
        self.give_back()
    }
}

fn move_all(listing: &Listing, from: &Path, to: &Path) -> io::Result<()> {
    for (path, entry) in listing {
        if *entry == ListedFile::Folder {
            std::fs::create_dir_all(to.join(path))?;
        } else {
            files::move_to(&from.join(path), &to.join(path))?;
        }
    }
    Ok(())
}

impl Drop for Workdir<'_> {
    /// A folder that cannot be cleared stays as it is, and the next run tries again.
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            terminal::note(&format!(
                "warning: {} was not cleared, and may hold a state: {error}",
                self.folder().display()
            ));
        }
    }
}
