//! The files of the repository at one moment. All code that selects units reads files through this, so it works the
//! same on a commit and on the working tree, and can reach nothing else.

use std::{
    collections::BTreeMap,
    io,
    ops::Bound,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use crate::model::{
    digest::Digest,
    id::CommitId,
    path::RepoPath,
    problem::{Place, Problem},
};

/// The largest file that is parsed. Files that are only compared may be any size.
pub const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_LINKS: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    File,
    Link,
    Submodule,
}

/// Git's name for a file's content.
pub type BlobId = gix::ObjectId;

#[derive(Clone)]
pub struct TreeEntry {
    pub kind: FileKind,
    /// Set when git has the content. Otherwise the content is on disk only.
    pub stored: Option<BlobId>,
    pub is_executable: bool,
    /// Whether a git filter, such as git-crypt, makes its content on disk differ from its blob.
    pub is_filtered: bool,
    /// For a file that Terragrunt will write, the folder of the terragrunt.stack.hcl that calls for it.
    pub generated_in: Option<RepoPath>,
    hashed: OnceLock<Digest>,
}

/// Where a tree's content comes from.
pub trait BlobSource: Send + Sync {
    /// `None` when the content is larger than `most` bytes.
    fn read(&self, path: &RepoPath, entry: &TreeEntry, most: u64) -> io::Result<Option<Vec<u8>>>;
    /// The id that git would give a file that it does not have yet.
    fn identify(&self, path: &RepoPath, entry: &TreeEntry) -> io::Result<BlobId>;
}

pub struct Tree {
    entries: BTreeMap<RepoPath, TreeEntry>,
    has_links: bool,
    source: Box<dyn BlobSource>,
    /// `None` for the working tree.
    pub commit: Option<CommitId>,
    /// No other tree of this process has the same number.
    pub serial: usize,
    read_failure: OnceLock<Problem>,
}

/// A path with its symbolic links followed.
pub struct Resolved {
    /// `None` when a link leaves the repository or loops.
    pub path: Option<RepoPath>,
    /// The links passed on the way, and the submodule that the path ends in.
    pub through: Vec<RepoPath>,
}

/// The content of a file that is not there yet.
#[derive(Clone)]
pub enum Generated {
    CopyOf(RepoPath),
    Text(String),
}

struct Overlay {
    below: Arc<Tree>,
    files: BTreeMap<RepoPath, Generated>,
}

impl BlobSource for Overlay {
    fn read(&self, path: &RepoPath, entry: &TreeEntry, most: u64) -> io::Result<Option<Vec<u8>>> {
        match self.files.get(path) {
            Some(Generated::Text(text)) => Ok(Some(text.clone().into_bytes())),
            Some(Generated::CopyOf(original)) => self.below.source.read(original, entry, most),
            None => self.below.source.read(path, entry, most),
        }
    }

    fn identify(&self, path: &RepoPath, entry: &TreeEntry) -> io::Result<BlobId> {
        self.below.source.identify(path, entry)
    }
}

impl TreeEntry {
    pub fn new(kind: FileKind, stored: Option<BlobId>) -> Self {
        Self {
            kind,
            stored,
            is_executable: false,
            is_filtered: false,
            generated_in: None,
            hashed: OnceLock::new(),
        }
    }

    /// False if this entry has been hashed for a fingerprint, and its content then was not the blob `id`.
    pub fn was_seen_as(&self, id: BlobId) -> bool {
        self.hashed
            .get()
            .is_none_or(|seen| *seen == Digest::of(id.as_bytes()))
    }
}

impl Tree {
    pub fn new(
        entries: BTreeMap<RepoPath, TreeEntry>,
        commit: Option<CommitId>,
        source: impl BlobSource + 'static,
    ) -> Self {
        let has_links = entries.values().any(|entry| entry.kind != FileKind::File);
        static TREES: AtomicUsize = AtomicUsize::new(0);
        let serial = TREES.fetch_add(1, Ordering::Relaxed);
        Self {
            entries,
            has_links,
            source: Box::new(source),
            commit,
            serial,
            read_failure: OnceLock::new(),
        }
    }

    /// This tree with more files. Each file is given with its `generated_in`.
    pub fn with_generated(
        self: &Arc<Self>,
        files: &BTreeMap<RepoPath, (RepoPath, Generated)>,
    ) -> Self {
        let mut entries = self.entries.clone();
        for (path, (folder, content)) in files {
            let mut entry = TreeEntry::new(FileKind::File, None);
            let digest = match content {
                Generated::CopyOf(original) => {
                    if let Some(original_entry) = self.entries.get(original) {
                        entry = original_entry.clone();
                    }
                    self.digest(original).unwrap_or_default()
                }
                Generated::Text(text) => Digest::of(text),
            };
            entry.generated_in = Some(folder.clone());
            entry.hashed = digest.into();
            entries.insert(path.clone(), entry);
        }
        let files = files
            .iter()
            .map(|(path, (_, content))| (path.clone(), content.clone()))
            .collect();
        Self::new(
            entries,
            self.commit.clone(),
            Overlay {
                below: self.clone(),
                files,
            },
        )
    }

    pub fn entries(&self) -> &BTreeMap<RepoPath, TreeEntry> {
        &self.entries
    }

    /// The first failure to read a blob from git. If there is one, nothing computed from this tree can be trusted.
    pub fn read_failure(&self) -> Option<&Problem> {
        self.read_failure.get()
    }

    pub fn kind(&self, path: &RepoPath) -> Option<FileKind> {
        self.entries.get(path).map(|entry| entry.kind)
    }

    /// A hash of the content of a file or link. Content that git already has is not read.
    pub fn digest(&self, path: &RepoPath) -> Option<Digest> {
        let entry = self.entries.get(path)?;
        Some(*entry.hashed.get_or_init(|| self.hash(path, entry)))
    }

    fn hash(&self, path: &RepoPath, entry: &TreeEntry) -> Digest {
        match entry
            .stored
            .or_else(|| self.source.identify(path, entry).ok())
        {
            Some(id) => Digest::of(id.as_bytes()),
            // An unreadable file gets a hash that matches no blob, so the units that read it are selected.
            None => Digest::of(path.as_str()),
        }
    }

    /// Every entry below `folder`, at any depth, links not followed.
    pub fn under(&self, folder: &RepoPath) -> impl Iterator<Item = &RepoPath> + use<'_> {
        let from = format!("{}/", folder.as_str());
        // `0` is the character after `/`.
        let to = format!("{}0", folder.as_str());
        let bounds = if folder.is_top() {
            (Bound::Unbounded, Bound::Unbounded)
        } else {
            (Bound::Included(from.as_str()), Bound::Excluded(to.as_str()))
        };
        self.entries.range::<str, _>(bounds).map(|(path, _)| path)
    }

    /// The entries directly in `folder`.
    pub fn inside<'a>(&'a self, folder: &'a RepoPath) -> impl Iterator<Item = &'a RepoPath> {
        self.under(folder)
            .filter(|path| path.below(folder).is_some_and(|rest| !rest.contains('/')))
    }

    pub fn is_folder(&self, path: &RepoPath) -> bool {
        self.resolve(path)
            .path
            .is_some_and(|real| self.under(&real).next().is_some())
    }

    /// The file that `path` leads to.
    pub fn file(&self, path: &RepoPath) -> Option<RepoPath> {
        self.resolve(path)
            .path
            .filter(|real| self.kind(real) == Some(FileKind::File))
    }

    /// The submodule that holds `path`, whose files this tree does not have.
    pub fn submodule(&self, path: &RepoPath) -> Option<RepoPath> {
        self.resolve(path)
            .through
            .pop()
            .filter(|last| self.kind(last) == Some(FileKind::Submodule))
    }

    pub fn resolve(&self, path: &RepoPath) -> Resolved {
        let mut resolved = Resolved {
            path: Some(path.clone()),
            through: Vec::new(),
        };
        if !self.has_links {
            return resolved;
        }
        while let Some(path) = resolved.path.clone() {
            let Some(link) = path
                .ancestors()
                .find(|above| self.kind(above).is_some_and(|kind| kind != FileKind::File))
            else {
                break;
            };
            resolved.through.push(link.clone());
            if self.kind(&link) == Some(FileKind::Submodule) {
                break;
            }
            resolved.path = match self.read_entry(&link) {
                Ok(target) if resolved.through.len() < MAX_LINKS => link
                    .parent()
                    .join(&target)
                    .and_then(|real| real.join(path.below(&link)?)),
                _ => None,
            };
        }
        resolved
    }

    /// A file's text, through any links.
    pub fn text(&self, path: &RepoPath) -> Result<String, Problem> {
        self.read_entry(&self.file(path).ok_or_else(|| missing(path))?)
    }

    /// A file of any size.
    pub fn bytes(&self, path: &RepoPath) -> io::Result<Vec<u8>> {
        let entry = self.entries.get(path).ok_or(io::ErrorKind::NotFound)?;
        Ok(self.source.read(path, entry, u64::MAX)?.unwrap_or_default())
    }

    fn read_entry(&self, path: &RepoPath) -> Result<String, Problem> {
        let entry = self.entries.get(path).ok_or_else(|| missing(path))?;
        let read = self.source.read(path, entry, MAX_FILE_BYTES);
        if entry.stored.is_some()
            && let Err(error) = &read
        {
            let fix = "see that `git fetch` reaches origin and that `git fsck` passes, or clone without `--filter`";
            self.read_failure.get_or_init(|| {
                Place::file(path).error(format!("git cannot give its content: {error}"), fix)
            });
        }
        text_of(path, read)
    }
}

fn missing(path: &RepoPath) -> Problem {
    Place::file(path).error(
        "no such file in the repository",
        "create it or correct the path, and see that git does not ignore it",
    )
}

/// Decodes a file's bytes, or explains why it could not be read. The tools accept any bytes in a comment, so invalid
/// UTF-8 becomes U+FFFD here, and each parser must refuse U+FFFD in a value.
pub fn text_of(name: impl ToString, read: io::Result<Option<Vec<u8>>>) -> Result<String, Problem> {
    let place = Place::file(name);
    match read {
        Ok(Some(bytes)) => Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned()),
        Ok(None) => Err(place.error(
            format!("larger than the limit of {} MiB", MAX_FILE_BYTES >> 20),
            "split the file",
        )),
        Err(error) => Err(place.error(
            format!("cannot be read: {error}"),
            "check that it exists and may be read",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_followed_inside_the_repository_only() {
        let tree = Tree::of(&[
            ("a/dir", "-> ../b"),
            ("b/f", "text"),
            ("out", "-> ../x"),
            ("loop", "-> loop"),
        ]);
        assert_eq!(tree.text(&RepoPath::from_clean("a/dir/f")).unwrap(), "text");
        assert!(tree.resolve(&RepoPath::from_clean("out")).path.is_none());
        assert!(tree.resolve(&RepoPath::from_clean("loop")).path.is_none());
    }
}
