//! Writes a tree out as files, along with the untracked files that the tool would see if it ran in the checkout.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use gix::{
    bstr::ByteSlice,
    dir::{entry::Status, walk::EmissionMode},
};
use itertools::Itertools;
use walkdir::WalkDir;

use super::{
    Repository,
    filters::{Filters, blob_id},
    has_setting, is_scratch, without_scratch,
    worktree::id_of_edits,
};
use crate::{
    model::{
        id::CommitId,
        path::RepoPath,
        state::{ERRORED_FILE, is_state_file},
    },
    repo::tree::{FileKind, Tree, TreeEntry},
};

struct SizeLimit {
    files: usize,
    bytes: u64,
}

/// An ignored file or folder with more files or bytes, such as node_modules, is linked and not copied.
const MAX_IGNORED: SizeLimit = SizeLimit {
    files: 1000,
    bytes: 32 << 20,
};
/// Higher limits for ignored files beside the units' code. Units are likely to write to such files, so each unit needs
/// a copy.
const MAX_IGNORED_BESIDE_CODE: SizeLimit = SizeLimit {
    files: 20_000,
    bytes: 1 << 30,
};

/// What a copy takes from the checkout beside the tree. Local states are always taken, as links.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extras {
    Ignored,
    /// Also new files, and edits to files that no unit reads: in a job, these are the work of its set-up steps.
    IgnoredAndSetUp,
}

/// Differences between a copy and the checkout that the caller must handle.
#[derive(Default)]
pub struct Copied {
    /// Submodules whose files are not available, and are left empty.
    pub absent: Vec<RepoPath>,
    /// Files that a set-up step edited and a unit reads. The copy has them as they are committed.
    pub reverted: Vec<RepoPath>,
}

struct Copier<'a> {
    repository: &'a Repository,
    tree: &'a Tree,
    to: &'a Path,
    extras: Extras,
    is_read: &'a dyn Fn(&RepoPath) -> bool,
    filters: Option<Filters<'a>>,
    copied: Copied,
}

impl Repository {
    /// `is_read` says whether a file is part of some fingerprint. Such files are copied exactly as the tree has them.
    /// A file that `is_there` already is left alone.
    pub fn copy(
        &self,
        tree: &Tree,
        to: &Path,
        extras: Extras,
        is_read: &dyn Fn(&RepoPath) -> bool,
        is_there: &dyn Fn(&RepoPath) -> bool,
    ) -> Result<Copied> {
        let git = self.history().ok();
        let filters = git.as_ref().map(Filters::new);
        let mut copier = Copier {
            repository: self,
            tree,
            to,
            extras,
            is_read,
            filters,
            copied: Copied::default(),
        };
        fs::create_dir_all(to)?;
        let entries = match &git {
            Some(git) => copier.fetched(git)?,
            None => tree.entries().iter().collect(),
        };
        for (path, entry) in entries
            .into_iter()
            .filter(|(path, entry)| entry.generated_in.is_none() && !is_there(path))
        {
            copier
                .entry(path, entry)
                .with_context(|| format!("cannot copy {path}"))?;
        }
        if let Some(git) = &git {
            copier
                .extras(git)
                .context("cannot copy the files that git does not track")?;
            copier.git_folder(git)?;
        }
        Ok(copier.copied)
    }
}

fn is_local_state(path: &Path, content: &[u8]) -> bool {
    let is_named_so = path
        .extension()
        .is_some_and(|extension| extension == "tfstate");
    !path.ends_with(ERRORED_FILE) && (is_named_so || is_state_file(content))
}

fn link(target: impl AsRef<Path>, at: &Path) -> io::Result<()> {
    fs::create_dir_all(at.parent().unwrap_or(at))?;
    symlink(target, at)
}

fn write(file: &Path, content: &[u8], mode: u32, modified: SystemTime) -> io::Result<()> {
    fs::create_dir_all(file.parent().unwrap_or(file))?;
    let mut written = File::create(file)?;
    written.write_all(content)?;
    written.set_permissions(fs::Permissions::from_mode(mode))?;
    written.set_modified(modified)
}

/// Writes `file` with the mode and modification time of `original`. Modes end up in archives, and Terragrunt detects
/// changes by time.
fn write_as(original: &Path, file: &Path, content: &[u8]) -> io::Result<()> {
    let metadata = fs::metadata(original)?;
    write(
        file,
        content,
        metadata.permissions().mode(),
        metadata.modified()?,
    )
}

impl<'a> Copier<'a> {
    /// The entries to copy. What a sparse and partial clone has never fetched stays out, unless a unit reads it.
    fn fetched(&self, git: &gix::Repository) -> Result<Vec<(&'a RepoPath, &'a TreeEntry)>> {
        let is_sparse = has_setting(git, "core.sparseCheckout", "true");
        let is_wanted = |(path, entry): &(&RepoPath, &TreeEntry)| {
            !is_sparse
                || entry.kind == FileKind::Submodule
                || (self.is_read)(path)
                || entry.stored.is_none_or(|id| git.has_object(id))
        };
        let entries = self.tree.entries().iter().filter(is_wanted).collect_vec();
        let blobs = entries
            .iter()
            .filter(|(_, entry)| entry.kind != FileKind::Submodule)
            .filter_map(|(_, entry)| entry.stored);
        self.repository.fetch_missing(git, blobs.collect())?;
        Ok(entries)
    }

    fn entry(&mut self, path: &RepoPath, entry: &TreeEntry) -> Result<()> {
        let original = self.repository.top.join(path.as_str());
        let file = self.to.join(path.as_str());
        match entry.kind {
            FileKind::Link => Ok(link(self.tree.bytes(path)?.to_path_lossy(), &file)?),
            FileKind::Submodule => self.submodule(path, entry, &file),
            FileKind::File => self.file(path, entry, &original, &file),
        }
    }

    fn file(
        &mut self,
        path: &RepoPath,
        entry: &TreeEntry,
        original: &Path,
        file: &Path,
    ) -> Result<()> {
        let on_disk = fs::read(original);
        if on_disk
            .as_ref()
            .is_ok_and(|content| is_local_state(original, content))
        {
            return Ok(link(original, file)?);
        }
        let (Some(blob), Some(filters)) = (entry.stored, &mut self.filters) else {
            if !(self.is_read)(path) {
                // The file may have gone since the tree was listed, as an editor's swap file does.
                if let Ok(content) = on_disk {
                    write_as(original, file, &content)?;
                }
                return Ok(());
            }
            let content = on_disk?;
            let id = match &mut self.filters {
                Some(filters) => filters.id_once_committed(path, &content)?,
                None => blob_id(&content)?,
            };
            ensure!(
                entry.was_seen_as(id),
                "it was edited as this run began\n  fix: run it again"
            );
            return Ok(write_as(original, file, &content)?);
        };
        if let Ok(content) = on_disk {
            if filters.is_checkout_of(blob, path, &content) {
                return Ok(write_as(original, file, &content)?);
            }
            if self.extras == Extras::IgnoredAndSetUp {
                if !(self.is_read)(path) {
                    return Ok(write_as(original, file, &content)?);
                }
                self.copied.reverted.push(path.clone());
            }
        }
        // Backdated, so that any later write changes the modification time.
        let modified = SystemTime::now() - Duration::from_secs(2);
        let mode = if entry.is_executable { 0o755 } else { 0o644 };
        Ok(write(
            file,
            &filters.check_out(blob, path)?,
            mode,
            modified,
        )?)
    }

    fn submodule(&mut self, path: &RepoPath, entry: &TreeEntry, folder: &Path) -> Result<()> {
        let inner = self.repository.submodule(path)?;
        let tree = match entry.stored {
            Some(commit) => inner.tree_at(&CommitId::new(commit.to_string())).ok(),
            None => {
                let tree = inner.working_tree()?;
                ensure!(
                    entry.was_seen_as(id_of_edits(&tree)?),
                    "it was edited as this run began\n  fix: run it again"
                );
                Some(tree)
            }
        };
        let Some(tree) = tree else {
            self.copied.absent.push(path.clone());
            return Ok(fs::create_dir_all(folder)?);
        };
        let is_read = (self.is_read)(path);
        let copied = inner.copy(&tree, folder, self.extras, &|_| is_read, &|_| false)?;
        self.copied
            .reverted
            .extend(copied.reverted.iter().map(|file| path.child(file.as_str())));
        self.copied
            .absent
            .extend(copied.absent.iter().map(|inner| path.child(inner.as_str())));
        Ok(())
    }

    fn extras(&self, git: &gix::Repository) -> Result<()> {
        let options = git
            .dirwalk_options()?
            .emit_untracked(EmissionMode::Matching)
            .emit_ignored(Some(EmissionMode::Matching));
        for item in git.dirwalk_iter(
            git.index_or_empty()?,
            None::<&str>,
            Default::default(),
            options,
        )? {
            let entry = item?.entry;
            let path = RepoPath::from_clean(entry.rela_path.to_str_lossy());
            let is_wanted = matches!(entry.status, Status::Ignored(_))
                || self.extras == Extras::IgnoredAndSetUp;
            if !is_scratch(&path) && self.tree.kind(&path).is_none() {
                self.extra(&path, is_wanted)?;
            }
        }
        Ok(())
    }

    /// Copies an untracked file or folder. Unless `is_wanted`, only the local states in it are taken, as links.
    fn extra(&self, path: &RepoPath, is_wanted: bool) -> Result<()> {
        let original = self.repository.top.join(path.as_str());
        let walk = without_scratch(WalkDir::new(&original).follow_root_links(false));
        let has_code =
            |folder: RepoPath| !folder.is_top() && self.tree.inside(&folder).any(self.is_read);
        let limit = if path.parent().ancestors().any(has_code) {
            MAX_IGNORED_BESIDE_CODE
        } else {
            MAX_IGNORED
        };
        let entries = walk.flatten().take(limit.files + 1).collect_vec();
        let bytes: u64 = entries
            .iter()
            .filter_map(|entry| entry.metadata().ok())
            .map(|metadata| metadata.len())
            .sum();
        if entries.len() <= limit.files && bytes <= limit.bytes {
            for entry in &entries {
                self.extra_entry(entry, is_wanted)?;
            }
        } else if self.tree.under(path).next().is_some() {
            // A link to the whole folder would override the tree's own files in it, so take its entries one by one.
            for entry in fs::read_dir(&original)?.flatten() {
                self.extra(&path.child(&entry.file_name().to_string_lossy()), is_wanted)?;
            }
        } else if is_wanted && self.is_free(path) {
            link(&original, &self.to.join(path.as_str()))?;
        }
        Ok(())
    }

    /// Copies one untracked file or link, or creates one untracked folder.
    fn extra_entry(&self, entry: &walkdir::DirEntry, is_wanted: bool) -> Result<()> {
        let original = entry.path();
        let relative = original.strip_prefix(&self.repository.top)?;
        if !self.is_free(&RepoPath::from_clean(relative.to_string_lossy()))
            || relative.ends_with(ERRORED_FILE)
        {
            return Ok(());
        }
        let place = self.to.join(relative);
        let kind = entry.file_type();
        if kind.is_dir() && is_wanted {
            fs::create_dir_all(place)?;
        } else if kind.is_symlink() && is_wanted {
            link(fs::read_link(original)?, &place)?;
        } else if kind.is_file() {
            match fs::read(original) {
                Ok(content) if is_local_state(original, &content) => link(original, &place)?,
                Ok(content) if is_wanted => write_as(original, &place, &content)?,
                // Link an unreadable file, so that the tool reports the error itself.
                Err(_) if is_wanted => link(original, &place)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether the tree has no file at `path`, above it or under it.
    fn is_free(&self, path: &RepoPath) -> bool {
        path.ancestors()
            .all(|above| self.tree.kind(&above).is_none())
            && self.tree.under(path).next().is_none()
    }

    /// Makes the copy a working tree of the same repository, as Terragrunt and many scripts ask git where they are.
    fn git_folder(&self, git: &gix::Repository) -> Result<()> {
        let folder = self.to.join(".git");
        fs::create_dir_all(&folder)?;
        fs::write(
            folder.join("commondir"),
            git.common_dir()
                .canonicalize()?
                .as_os_str()
                .as_encoded_bytes(),
        )?;
        let tables = fs::read_dir(git.git_dir().join("reftable"))
            .into_iter()
            .flatten()
            .flatten();
        let tables = tables.map(|entry| Path::new("reftable").join(entry.file_name()));
        for name in ["HEAD", "index"].map(Into::into).into_iter().chain(tables) {
            let original = git.git_dir().join(&name);
            if let Ok(content) = fs::read(&original) {
                write_as(&original, &folder.join(&name), &content)?;
            }
        }
        if let Some(commit) = &self.tree.commit
            && self.repository.head().as_ref() != Some(commit)
        {
            fs::write(folder.join("HEAD"), format!("{commit}\n"))?;
        }
        Ok(())
    }
}
