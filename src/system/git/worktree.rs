//! The working tree: what git has on record, with what differs on disk.

use std::{collections::BTreeMap, io::ErrorKind};

use anyhow::{Context, Result};
use gix::{
    bstr::ByteSlice,
    index::entry::{Flags, Mode},
};

use super::{Repository, filters::blob_id, has_reftable, list, without_scratch};
use crate::{
    model::{digest::Hasher, path::RepoPath},
    repo::tree::{BlobId, FileKind, Tree, TreeEntry},
};

/// A made-up blob id that hashes a tree's content. It identifies a submodule with uncommitted edits.
pub fn id_of_edits(tree: &Tree) -> Result<BlobId> {
    let mut hasher = Hasher::default();
    // A local state changes with each apply, and is no input.
    for path in tree
        .entries()
        .keys()
        .filter(|path| !path.name().contains(".tfstate"))
    {
        hasher
            .add(path.as_str())
            .add(tree.digest(path).unwrap_or_default());
    }
    blob_id(hasher.finish().as_ref())
}

impl Repository {
    /// Tracked files as they are on disk, and untracked ones that git does not ignore. A file that a sparse checkout
    /// leaves out is there as git has it.
    pub fn working_tree(&self) -> Result<Tree> {
        let Ok(git) = self.history() else {
            return self.plain_folder();
        };
        let index = git.index_or_empty().context("cannot read git's index")?;
        let mut entries = BTreeMap::new();
        let mut unwatched = Vec::new();
        for entry in index.entries() {
            let path =
                RepoPath::from_clean(entry.path(&index).to_str_lossy().trim_end_matches('/'));
            let kind = match entry.mode {
                Mode::SYMLINK => FileKind::Link,
                Mode::COMMIT => FileKind::Submodule,
                // A sparse index lists a whole folder as one entry.
                Mode::DIR => {
                    entries.extend(list(&git.find_tree(entry.id)?, &path)?);
                    continue;
                }
                _ => FileKind::File,
            };
            if kind == FileKind::Submodule
                || entry
                    .flags
                    .intersects(Flags::SKIP_WORKTREE | Flags::ASSUME_VALID)
            {
                unwatched.push(path.clone());
            }
            let mut listed = TreeEntry::new(kind, Some(entry.id));
            listed.is_executable = entry.mode == Mode::FILE_EXECUTABLE;
            entries.insert(path, listed);
        }
        for path in self.differing(&git)? {
            match self.on_disk(&path)? {
                Some(entry) => entries.insert(path, entry),
                None => entries.remove(&path),
            };
        }
        for path in unwatched {
            if let Some(entry) = self.on_disk(&path)? {
                entries.insert(path, entry);
            }
        }
        self.tree(entries, None)
    }

    /// The paths that differ between the disk and the index, apart from ignored ones.
    fn differing(&self, git: &gix::Repository) -> Result<Vec<RepoPath>> {
        if has_reftable(git) {
            let arguments = [
                "ls-files",
                "-z",
                "--modified",
                "--others",
                "--exclude-standard",
            ];
            let listed = self
                .remote
                .git(&self.top, &arguments, b"")
                .context("cannot read the working tree")?;
            return Ok(listed
                .split_terminator('\0')
                .map(|path| RepoPath::from_clean(path.trim_end_matches('/')))
                .collect());
        }
        let status = git
            .status(gix::progress::Discard)?
            .untracked_files(gix::status::UntrackedFiles::Files);
        let items = status
            .index_worktree_rewrites(None)
            .index_worktree_submodules(None)
            .into_index_worktree_iter(Vec::new())?;
        let mut paths = Vec::new();
        for item in items {
            let item = item.context("cannot read the working tree")?;
            paths.push(RepoPath::from_clean(item.rela_path().to_str_lossy()));
        }
        Ok(paths)
    }

    fn plain_folder(&self) -> Result<Tree> {
        let mut entries = BTreeMap::new();
        for found in without_scratch(walkdir::WalkDir::new(&self.top).min_depth(1)) {
            let path =
                RepoPath::from_clean(found?.path().strip_prefix(&self.top)?.to_string_lossy());
            if let Some(entry) = self.on_disk(&path)? {
                entries.insert(path, entry);
            }
        }
        self.tree(entries, None)
    }

    fn on_disk(&self, path: &RepoPath) -> Result<Option<TreeEntry>> {
        let file = self.top.join(path.as_str());
        let kind = match file.symlink_metadata() {
            Ok(metadata) => metadata.file_type(),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            // Other errors, such as a denied permission, do not mean that the file is gone.
            Err(error) => return Err(error).with_context(|| format!("cannot read {path}")),
        };
        if kind.is_symlink() {
            Ok(Some(TreeEntry::new(FileKind::Link, None)))
        } else if kind.is_file() {
            Ok(Some(TreeEntry::new(FileKind::File, None)))
        } else if file.join(".git").exists() {
            Ok(Some(TreeEntry::new(
                FileKind::Submodule,
                self.submodule(path)?.clean_head()?,
            )))
        } else {
            Ok(None)
        }
    }

    /// The commit that is checked out, or `None` if the working tree differs from it.
    pub fn clean_head(&self) -> Result<Option<BlobId>> {
        let Some(head) = self.head() else {
            return Ok(None);
        };
        let is_clean = id_of_edits(&self.tree_at(&head)?)? == id_of_edits(&self.working_tree()?)?;
        if is_clean {
            Ok(Some(super::object_id(&head)?))
        } else {
            Ok(None)
        }
    }
}
