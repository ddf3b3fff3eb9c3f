//! The files that a run's units start from, written out once and then copied for each.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use anyhow::Result;
use tempfile::TempDir;
use tracing::info;

use super::{
    copies::Copies,
    files::ListedFile,
    storage::{self, COPIES, Storage},
};
use crate::{
    model::{
        path::RepoPath,
        text::{count, some_of},
    },
    repo::{
        hcl::reads::Reads,
        tree::{BlobId, FileKind, Tree},
    },
    system::{
        git::{Repository, copy::Extras},
        terminal,
    },
};

/// What a snapshot is made from.
pub struct SnapshotSource {
    pub repository: Repository,
    pub tree: Arc<Tree>,
    pub extras: Extras,
    /// The files that are in any unit's fingerprint.
    pub reads: Vec<Arc<Reads>>,
}

pub struct Snapshot {
    pub copies: Copies,
    _folder: TempDir,
    /// The lock that keeps other runs from clearing the folder away.
    _in_use: fs::File,
    /// The files that were written as git has them, each with whether it is executable and whether a unit reads it.
    stored: HashMap<RepoPath, (BlobId, bool, bool)>,
    pub absent_submodules: Vec<RepoPath>,
}

impl Snapshot {
    fn empty(storage: &Storage) -> Result<Self> {
        let copies = storage.folder.join(COPIES);
        fs::create_dir_all(&copies)?;
        let folder = tempfile::tempdir_in(copies)?;
        let in_use = fs::File::open(folder.path())?;
        in_use.lock()?;
        Ok(Self {
            copies: Copies::new(folder.path()),
            _folder: folder,
            _in_use: in_use,
            stored: HashMap::new(),
            absent_submodules: Vec::new(),
        })
    }

    /// `spare` is the snapshot of another commit, which is no longer in use. Only what differs from it is written.
    pub fn take(origin: &SnapshotSource, storage: &Storage, spare: Option<Self>) -> Result<Self> {
        let start = Instant::now();
        let mut snapshot = spare.map_or_else(|| Self::empty(storage), Ok)?;
        let read: HashSet<&RepoPath> = origin
            .reads
            .iter()
            .flat_map(|reads| reads.files.keys())
            .collect();
        let files = origin
            .tree
            .entries()
            .iter()
            .filter(|(_, entry)| entry.kind == FileKind::File && entry.generated_in.is_none());
        let stored: HashMap<_, _> = files
            .filter_map(|(path, entry)| {
                Some((
                    path.clone(),
                    (entry.stored?, entry.is_executable, read.contains(path)),
                ))
            })
            .collect();
        let is_same = |path: &RepoPath| {
            stored
                .get(path)
                .is_some_and(|file| snapshot.stored.get(path) == Some(file))
        };
        // Attributes decide how any file is checked out.
        let has_its_attributes = stored
            .keys()
            .chain(snapshot.stored.keys())
            .filter(|path| path.name() == ".gitattributes")
            .all(is_same);
        let is_a_file = |path: &RepoPath| {
            matches!(
                snapshot.copies.entry(&storage.top.join(path.as_str())),
                Some(ListedFile::File { .. })
            )
        };
        let kept: HashSet<&str> = snapshot
            .stored
            .keys()
            .filter(|path| has_its_attributes && is_same(path) && is_a_file(path))
            .map(RepoPath::as_str)
            .collect();

        let original = snapshot.copies.original();
        let is_kept = |path: &Path| {
            path.strip_prefix(&storage.top)
                .ok()
                .and_then(Path::to_str)
                .is_some_and(|path| kept.contains(path))
        };
        let copied = snapshot.copies.refill(is_kept, || {
            let is_there = |path: &RepoPath| kept.contains(path.as_str());
            let copied = origin.repository.copy(
                &origin.tree,
                &original.join(&storage.top),
                origin.extras,
                &|path| read.contains(path),
                &is_there,
            )?;
            link_neighbours(&original, &storage.top)?;
            Ok(copied)
        })?;
        if !copied.reverted.is_empty() {
            terminal::note(&format!(
                "warning: an earlier step edited {}; units run with what is committed\n  fix: have that step write a new file, such as NAME.auto.tfvars or override.tf",
                some_of(&copied.reverted, 5)
            ));
        }

        info!(
            "took a snapshot of {} in {:.2?}",
            count(origin.tree.entries().len(), "file"),
            start.elapsed()
        );
        snapshot.stored = stored;
        snapshot.absent_submodules = copied.absent;
        Ok(snapshot)
    }

    /// Adds links to new local states, so that later units can read them as they would in the checkout.
    pub fn add_states(&self, states: Vec<PathBuf>) {
        for state in states {
            self.copies.add_link(&state, storage::real(&state));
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
