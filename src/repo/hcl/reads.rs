//! The files that some code depends on.

use std::{collections::BTreeMap, sync::Arc};

use crate::model::{
    digest::{Digest, Hasher},
    path::RepoPath,
};

/// How much of a file matters, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Relevance {
    /// Only that the file exists.
    Name,
    /// The file's data, but not comments or layout.
    Meaning,
    Content,
}

#[derive(Clone, Debug)]
pub struct FileRead {
    pub relevance: Relevance,
    pub digest: Digest,
    pub is_guess: bool,
    /// The chain of modules and functions through which the code reads the file. Empty for a unit's own files.
    pub via: Arc<str>,
}

/// Only files that exist are listed, so a file that appears or goes changes the list.
#[derive(Debug, Default)]
pub struct Reads {
    pub files: BTreeMap<RepoPath, FileRead>,
    pub digest: Digest,
}

impl Reads {
    pub fn new(files: BTreeMap<RepoPath, FileRead>) -> Self {
        let mut hasher = Hasher::default();
        for (path, read) in &files {
            hasher.add(path.as_str()).add(read.digest);
        }
        Self {
            files,
            digest: hasher.finish(),
        }
    }
}
