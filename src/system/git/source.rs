//! File content, from git's objects where it has them and from disk otherwise.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
    sync::Mutex,
};

use super::{Repository, filters::Filters};
use crate::{
    model::{memo::lock, path::RepoPath},
    repo::tree::{BlobId, BlobSource, FileKind, TreeEntry},
};

pub struct GitFiles {
    repository: Repository,
    /// A pool of handles. Each serves one thread at a time, and is costly to make.
    idle: Mutex<Vec<gix::Repository>>,
    /// In a partial clone, the blobs that have not been fetched for this tree.
    promised: Mutex<Vec<(RepoPath, BlobId)>>,
}

impl GitFiles {
    pub fn new(repository: Repository, promised: Vec<(RepoPath, BlobId)>) -> Self {
        Self {
            repository,
            idle: Mutex::default(),
            promised: Mutex::new(promised),
        }
    }

    fn with_git<T>(
        &self,
        work: impl FnOnce(&gix::Repository) -> anyhow::Result<T>,
    ) -> Option<io::Result<T>> {
        let shared = self.repository.git.as_ref()?;
        let idle = lock(&self.idle).pop();
        let git = idle.unwrap_or_else(|| shared.to_thread_local());
        let result = work(&git).map_err(|error| io::Error::other(format!("{error:#}")));
        lock(&self.idle).push(git);
        Some(result)
    }

    /// Fetches every missing blob with the extension of `path`. One fetch per file would take minutes, and files of one
    /// type are mostly read together.
    fn fetch_all_of_its_type(&self, git: &gix::Repository, path: &RepoPath) -> anyhow::Result<()> {
        let mut promised = lock(&self.promised);
        let extension = Path::new(path.as_str()).extension();
        let same_type = promised.extract_if(.., |(other, _)| {
            Path::new(other.as_str()).extension() == extension
        });
        let blobs: BTreeSet<BlobId> = same_type.map(|(_, id)| id).collect();
        self.repository.fetch_missing(git, blobs)
    }

    fn stored(
        &self,
        git: &gix::Repository,
        path: &RepoPath,
        entry: &TreeEntry,
        id: BlobId,
        most: u64,
    ) -> anyhow::Result<Option<Vec<u8>>> {
        let size = match git.try_find_header(id)? {
            Some(header) => header.size(),
            None => {
                self.fetch_all_of_its_type(git, path)?;
                git.find_header(id)?.size()
            }
        };
        if size > most {
            return Ok(None);
        }
        if !entry.is_filtered {
            return Ok(Some(git.find_blob(id)?.take_data()));
        }
        let mut filters = Filters::new(git);
        let content = match fs::read(self.repository.top.join(path.as_str())) {
            Ok(content) if filters.is_checkout_of(id, path, &content) => content,
            _ => filters.check_out(id, path)?,
        };
        if content.len() as u64 > most {
            return Ok(None);
        }
        Ok(Some(content))
    }

    fn on_disk(&self, path: &RepoPath, kind: FileKind) -> io::Result<Vec<u8>> {
        let file = self.repository.top.join(path.as_str());
        match kind {
            FileKind::Link => Ok(fs::read_link(file)?.into_os_string().into_encoded_bytes()),
            FileKind::File | FileKind::Submodule => fs::read(file),
        }
    }

    /// Makes a link's `target` relative if it is an absolute path into the checkout.
    fn relative(&self, link: &RepoPath, target: Vec<u8>) -> Vec<u8> {
        let given = PathBuf::from(&*String::from_utf8_lossy(&target));
        let in_checkout = |path: &Path| {
            RepoPath::default().join(path.strip_prefix(&self.repository.top).ok()?.to_str()?)
        };
        let canonical = if given.is_absolute() {
            given.canonicalize().ok()
        } else {
            None
        };
        match canonical
            .as_deref()
            .and_then(in_checkout)
            .or_else(|| in_checkout(&given))
        {
            Some(path) => path.seen_from(&link.parent()).into(),
            None => target,
        }
    }

    /// `None` if the file has more than `most` bytes.
    fn content(
        &self,
        path: &RepoPath,
        entry: &TreeEntry,
        most: u64,
    ) -> io::Result<Option<Vec<u8>>> {
        if let Some(id) = entry.stored
            && let Some(stored) = self.with_git(|git| self.stored(git, path, entry, id, most))
        {
            return stored;
        }
        if self
            .repository
            .top
            .join(path.as_str())
            .symlink_metadata()?
            .len()
            > most
        {
            return Ok(None);
        }
        self.on_disk(path, entry.kind).map(Some)
    }
}

impl BlobSource for GitFiles {
    fn read(&self, path: &RepoPath, entry: &TreeEntry, most: u64) -> io::Result<Option<Vec<u8>>> {
        let content = self.content(path, entry, most)?;
        if entry.kind == FileKind::Link {
            return Ok(content.map(|target| self.relative(path, target)));
        }
        Ok(content)
    }

    fn identify(&self, path: &RepoPath, entry: &TreeEntry) -> io::Result<BlobId> {
        if entry.kind == FileKind::Submodule {
            let edited = self
                .repository
                .submodule(path)
                .and_then(|inner| inner.working_tree());
            return edited
                .and_then(|tree| super::worktree::id_of_edits(&tree))
                .map_err(io::Error::other);
        }
        let content = self.on_disk(path, entry.kind)?;
        if entry.kind == FileKind::File
            && let Some(id) =
                self.with_git(|git| Filters::new(git).id_once_committed(path, &content))
        {
            return id;
        }
        super::filters::blob_id(&content).map_err(io::Error::other)
    }
}
