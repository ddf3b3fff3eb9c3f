//! The edits in the files that a unit reads.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{ChangedFile, EditFinder, arguments, blocks};
use crate::{
    model::{
        edit::{ShortHash, Subject, ValueChange},
        path::RepoPath,
    },
    repo::fleet::{Fleet, unit::Unit},
};

impl EditFinder<'_> {
    pub(super) fn of_files(&self, old: &Unit, new: &Unit) -> Vec<ValueChange> {
        let is_shared =
            |digest, other: &Unit| other.reads.iter().any(|reads| reads.digest == digest);
        let only_old = old
            .reads
            .iter()
            .filter(|reads| !is_shared(reads.digest, new));
        let only_new = new
            .reads
            .iter()
            .filter(|reads| !is_shared(reads.digest, old));
        let paths: BTreeSet<&RepoPath> = only_old
            .chain(only_new)
            .flat_map(|reads| reads.files.keys())
            .collect();
        let mut edits = Vec::new();
        let mut changed = Vec::new();
        for path in paths {
            let before = content(old, path);
            let after = content(new, path);
            if before == after {
                continue;
            }
            edits.push(ValueChange {
                subject: Subject::File(path.to_string()),
                before: before.into(),
                after: after.into(),
            });
            if arguments::has_arguments(path) {
                let before = text(self.old, path, before);
                let after = text(self.new, path, after);
                changed.push(ChangedFile {
                    path,
                    before,
                    after,
                });
            }
        }
        edits.extend(blocks::edits(&changed));
        // Arguments go first, since a message names the first edit that waits.
        let mut of_arguments = Vec::new();
        for file in &changed {
            if new.var_files.contains(file.path)
                || !self.files_of_several_waves().contains(file.path)
            {
                of_arguments.extend(arguments::edits(file));
            }
        }
        [of_arguments, edits].concat()
    }

    fn files_of_several_waves(&self) -> &BTreeSet<&RepoPath> {
        self.files_of_several_waves.get_or_init(|| {
            let all = self
                .new
                .units
                .values()
                .flat_map(|unit| unit.reads.iter().map(|reads| (reads, unit.wave)));
            let mut first_waves = BTreeMap::new();
            let mut of_several = BTreeSet::new();
            for (reads, wave) in all.unique_by(|(reads, wave)| (reads.digest, *wave)) {
                for path in reads.files.keys() {
                    if *first_waves.entry(path).or_insert(wave) != wave {
                        of_several.insert(path);
                    }
                }
            }
            of_several
        })
    }
}

/// As much of the file as matters to the unit.
pub(super) fn content(unit: &Unit, path: &RepoPath) -> ShortHash {
    let read = unit
        .reads
        .iter()
        .filter_map(|reads| reads.files.get(path))
        .max_by_key(|read| read.relevance);
    read.map_or(ShortHash::ABSENT, |read| ShortHash::of(read.digest))
}

fn text(fleet: &Fleet, path: &RepoPath, content: ShortHash) -> String {
    if content == ShortHash::ABSENT {
        String::new()
    } else {
        fleet.tree.text(path).unwrap_or_default()
    }
}
