//! A tree in memory.

use std::{collections::BTreeMap, io};

use crate::{
    model::{digest::Digest, path::RepoPath},
    repo::tree::{BlobId, BlobSource, FileKind, Tree, TreeEntry},
};

impl Tree {
    /// A tree of the given files. Content `-> target` makes a link.
    pub fn of(files: &[(&str, &str)]) -> Self {
        struct Memory(BTreeMap<RepoPath, Vec<u8>>);
        impl BlobSource for Memory {
            fn read(&self, path: &RepoPath, _: &TreeEntry, _: u64) -> io::Result<Option<Vec<u8>>> {
                Ok(self.0.get(path).cloned())
            }
            fn identify(&self, path: &RepoPath, _: &TreeEntry) -> io::Result<BlobId> {
                Ok(BlobId::from_bytes_or_panic(
                    &Digest::of(&self.0[path]).as_ref()[..20],
                ))
            }
        }
        let kind = |text: &str| {
            if text.starts_with("-> ") {
                FileKind::Link
            } else {
                FileKind::File
            }
        };
        let entries = files.iter().map(|(path, text)| {
            (
                RepoPath::from_clean(*path),
                TreeEntry::new(kind(text), None),
            )
        });
        let content = files.iter().map(|(path, text)| {
            (
                RepoPath::from_clean(*path),
                text.trim_start_matches("-> ").into(),
            )
        });
        Self::new(entries.collect(), None, Memory(content.collect()))
    }
}
