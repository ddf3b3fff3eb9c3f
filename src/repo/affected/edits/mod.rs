//! The edits that a commit makes to each unit.
//!
//! An edit is named by what a person wrote, and not by what is rendered from it. Units that each render `release` into
//! a text of their own therefore still share the edit of `release`.

mod arguments;
mod blocks;
mod files;
mod settings;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use itertools::Itertools;

use crate::{
    model::{
        digest::Digest,
        edit::{EditValue, ShortHash, Subject, ValueChange},
        key::KeyPath,
        memo::Memo,
        path::RepoPath,
    },
    repo::fleet::{Fleet, unit::Unit},
};

/// Each item of a list has edits of its own, so that a later edit to one does not hide that to another. A longer list is
/// one value, since a new first item changes all.
const MAX_LIST_ITEMS: usize = 50;

/// Compares the units of two fleets.
pub struct EditFinder<'a> {
    old: &'a Fleet,
    new: &'a Fleet,
    secret_paths: OnceLock<BTreeSet<KeyPath>>,
    /// By the digests of what a unit read and reads, since thousands of units may share one root.
    file_edits: Memo<[Vec<Digest>; 2], Arc<Vec<ValueChange>>>,
    files_of_several_waves: OnceLock<BTreeSet<&'a RepoPath>>,
}

/// A file that a commit changes for a unit, with its text on each side. A side that lacks the file has no text.
struct ChangedFile<'a> {
    path: &'a RepoPath,
    before: String,
    after: String,
}

impl<'a> EditFinder<'a> {
    pub fn new(old: &'a Fleet, new: &'a Fleet) -> Self {
        Self {
            old,
            new,
            secret_paths: OnceLock::new(),
            file_edits: Memo::default(),
            files_of_several_waves: OnceLock::new(),
        }
    }

    /// At most one for each subject.
    pub fn between(&self, old: &Unit, new: &Unit) -> Vec<ValueChange> {
        let digests =
            [old, new].map(|unit| unit.reads.iter().map(|reads| reads.digest).collect_vec());
        let mut edits = self.of_settings(old, new);
        if digests[0] != digests[1] {
            let of_files = self
                .file_edits
                .get(digests, || Arc::new(self.of_files(old, new)));
            edits.extend(of_files.iter().cloned());
        }
        edits.retain(|edit| edit.before.hash != edit.after.hash);
        edits
            .into_iter()
            .unique_by(|edit| edit.subject.clone())
            .collect()
    }

    /// The value that a unit of the new fleet has for `subject`. `None` if only a comparison of two commits can tell.
    pub fn value_of(&self, unit: &Unit, subject: &Subject) -> Option<EditValue> {
        match subject {
            Subject::Setting(path) => {
                let doc = unit.doc()?;
                Some(self.setting_value(&KeyPath::from_iter(path), doc.at(path)))
            }
            Subject::Config(path) => Some(settings::config_value(self.new, unit, path)),
            Subject::File(path) => {
                Some(files::content(unit, &RepoPath::from_clean(path.as_str())).into())
            }
            Subject::Presence => Some(ShortHash::PRESENT.into()),
            Subject::Argument(_)
            | Subject::Block(_)
            | Subject::Fallback(_)
            | Subject::Commit(_)
            | Subject::Request => None,
        }
    }
}
