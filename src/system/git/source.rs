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
        Self { repository, idle: Mutex::default(), promised: Mutex::new(promised) }
    }

    fn with_git<T>(&self, work: impl FnOnce(&gix::Repository) -> anyhow::Result<T>) -> Option<io::Result<T>> {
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
        let is_like = |other: &RepoPath| Path::new(other.as_str()).extension() == Path::new(path.as_str()).extension();
        let like: BTreeSet<BlobId> = promised.extract_if(.., |(other, _)| is_like(other)).map(|(_, id)| id).collect();
        self.repository.fetch_missing(git, like)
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
        Ok(Some(content).filter(|content| content.len() as u64 <= most))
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
        let spellings = [given.is_absolute().then(|| given.canonicalize().ok()).flatten(), Some(given)];
        let inside = |path: PathBuf| RepoPath::default().join(path.strip_prefix(&self.repository.top).ok()?.to_str()?);
        spellings.into_iter().flatten().find_map(inside).map_or(target, |path| path.seen_from(&link.parent()).into())
    }
}

impl BlobSource for GitFiles {
    fn read(&self, path: &RepoPath, entry: &TreeEntry, most: u64) -> io::Result<Option<Vec<u8>>> {
        let stored = entry.stored.and_then(|id| self.with_git(|git| self.stored(git, path, entry, id, most)));
        let content = stored.unwrap_or_else(|| {
            let fits = self.repository.top.join(path.as_str()).symlink_metadata()?.len() <= most;
            fits.then(|| self.on_disk(path, entry.kind)).transpose()
        })?;
        Ok(if entry.kind == FileKind::Link { content.map(|target| self.relative(path, target)) } else { content })
    }

    fn identify(&self, path: &RepoPath, entry: &TreeEntry) -> io::Result<BlobId> {
        if entry.kind == FileKind::Submodule {
            let edited = self.repository.submodule(path).and_then(|inner| inner.working_tree());
            return edited.and_then(|tree| super::worktree::id_of_edits(&tree)).map_err(io::Error::other);
        }
        let content = self.on_disk(path, entry.kind)?;
        let committed = |git: &gix::Repository| Filters::new(git).id_once_committed(path, &content);
        let filtered = (entry.kind == FileKind::File).then(|| self.with_git(committed)).flatten();
        filtered.unwrap_or_else(|| super::filters::blob_id(&content).map_err(io::Error::other))
    }
}
