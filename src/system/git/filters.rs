//! Converts between a file on disk and its blob: line endings, and filters such as git-crypt and LFS.

use std::{collections::BTreeMap, io::Read, path::Path};

use anyhow::Result;
use gix::{
    filter::plumbing::{driver::apply::Delay, pipeline::convert::to_worktree},
    worktree::{IndexPersistedOrInMemory, stack::state::attributes::Source},
};

use crate::{
    model::path::RepoPath,
    repo::tree::{BlobId, FileKind, TreeEntry},
};

pub struct Filters<'a> {
    git: &'a gix::Repository,
    /// Costly to make, and most files need none.
    pipeline: Option<(gix::filter::Pipeline<'a>, IndexPersistedOrInMemory)>,
}

pub fn blob_id(content: &[u8]) -> Result<BlobId> {
    Ok(gix::objs::compute_hash(
        gix::hash::Kind::Sha1,
        gix::objs::Kind::Blob,
        content,
    )?)
}

/// Sets `is_filtered` on each file for which git's attributes name a filter.
pub fn mark(git: &gix::Repository, entries: &mut BTreeMap<RepoPath, TreeEntry>) -> Result<()> {
    if !entries.keys().any(|path| path.name() == ".gitattributes")
        && !git.common_dir().join("info/attributes").exists()
    {
        return Ok(());
    }
    let mut attributes =
        git.attributes_only(&*git.index_or_empty()?, Source::WorktreeThenIdMapping)?;
    let mut found = attributes.selected_attribute_matches(["filter"]);
    for (path, entry) in entries
        .iter_mut()
        .filter(|(_, entry)| entry.kind == FileKind::File)
    {
        attributes
            .at_path(path.as_str(), None)?
            .matching_attributes(&mut found);
        entry.is_filtered = found
            .iter_selected()
            .any(|filter| filter.assignment.state.as_bstr().is_some());
    }
    Ok(())
}

impl<'a> Filters<'a> {
    pub fn new(git: &'a gix::Repository) -> Self {
        Self {
            git,
            pipeline: None,
        }
    }

    fn pipeline(&mut self) -> Result<&mut (gix::filter::Pipeline<'a>, IndexPersistedOrInMemory)> {
        let pipeline = match self.pipeline.take() {
            Some(pipeline) => pipeline,
            None => self.git.filter_pipeline(None)?,
        };
        Ok(self.pipeline.insert(pipeline))
    }

    /// The blob id that `content` would have after git's filters, so that committing a file does not change its id.
    pub fn id_once_committed(&mut self, path: &RepoPath, content: &[u8]) -> Result<BlobId> {
        let (pipeline, index) = self.pipeline()?;
        let mut converted = Vec::new();
        pipeline
            .convert_to_git(content, Path::new(path.as_str()), index)?
            .read_to_end(&mut converted)?;
        blob_id(&converted)
    }

    pub fn is_checkout_of(&mut self, blob: BlobId, path: &RepoPath, content: &[u8]) -> bool {
        blob_id(content).is_ok_and(|id| id == blob)
            || self
                .id_once_committed(path, content)
                .is_ok_and(|id| id == blob)
    }

    /// What `git checkout` would write.
    pub fn check_out(&mut self, blob: BlobId, path: &RepoPath) -> Result<Vec<u8>> {
        let stored = self.git.find_blob(blob)?.take_data();
        let options = to_worktree::Options {
            can_delay: Delay::Forbid,
            ..Default::default()
        };
        let (pipeline, _) = self.pipeline()?;
        let mut content = Vec::new();
        pipeline
            .convert_to_worktree(&stored, path.as_str().into(), options)?
            .read_to_end(&mut content)?;
        Ok(content)
    }
}
