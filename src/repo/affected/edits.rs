//! What a commit put in place and what it took away, in enough detail to tell when a later commit undoes part of it.
//!
//! Fingerprints cannot show that: after a change, an unrelated change and a revert, no fingerprint has come back.

use std::collections::BTreeSet;

use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use similar::{Algorithm, DiffTag};

use crate::{
    model::{difference::differences, digest::Hasher, key::KeyPath, path::RepoPath, value::Value},
    repo::fleet::{Fleet, unit::Unit},
};

/// A longer file is compared as a whole, since comparing lines takes quadratic time at worst.
const MAX_LINES: usize = 10_000;

/// A short hash of one fact: that a setting has some value, or that a file has or lacks some line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Fact(#[serde(with = "hex")] [u8; 8]);

/// A commit undoes an earlier one if its `after` and that one's `before` have a fact in common.
#[derive(Clone, Default)]
pub struct Edits {
    pub before: BTreeSet<Fact>,
    pub after: BTreeSet<Fact>,
}

fn fact(kind: &str, place: &str, content: impl AsRef<[u8]>) -> Fact {
    let digest = Hasher::default().add(kind).add(place).add(content).finish();
    Fact(std::array::from_fn(|position| digest.as_ref()[position]))
}

impl Edits {
    /// Of the units that both fleets have.
    pub fn between(old: &Fleet, new: &Fleet) -> Self {
        let both = new.units.values().filter_map(|unit| Some((old.units.get(&unit.id)?, unit)));
        let changed: Vec<(&Unit, &Unit)> = both.filter(|(old, new)| old.fingerprint != new.fingerprint).collect();
        let settings = changed.par_iter().flat_map_iter(|(old, new)| {
            differences(&KeyPath::default(), Some(&old.settings), Some(&new.settings)).into_iter().map(|difference| {
                let place = difference.path.to_string();
                let of = |value: Option<Value>| fact("setting", &place, value.unwrap_or_default().digest());
                (of(difference.before), of(difference.after))
            })
        });
        let (before, after) = settings.unzip();
        let mut edits = Self { before, after };
        let reads = changed.iter().flat_map(|(old, new)| old.reads.iter().chain(&new.reads));
        let files: BTreeSet<&RepoPath> = reads.unique_by(|own| own.digest).flat_map(|own| own.files.keys()).collect();
        for file in files.into_iter().filter(|file| old.tree.digest(file) != new.tree.digest(file)) {
            edits.add_file(file, old, new);
        }
        edits
    }

    fn add_file(&mut self, file: &RepoPath, old: &Fleet, new: &Fleet) {
        let whole = |fleet: &Fleet| fact("file", file.as_str(), fleet.tree.digest(file).unwrap_or_default());
        self.before.insert(whole(old));
        self.after.insert(whole(new));
        let text = |fleet: &Fleet| fleet.tree.kind(file).and_then(|_| fleet.tree.text(file).ok()).unwrap_or_default();
        let (old, new) = (text(old), text(new));
        let (old, new) = (lines(&old), lines(&new));
        if old.len().max(new.len()) > MAX_LINES {
            return;
        }
        let facts = |kind, lines: &[String]| lines.iter().map(|line| fact(kind, file.as_str(), line)).collect_vec();
        for hunk in similar::capture_diff_slices(Algorithm::Myers, &old, &new) {
            let (removed, added) = (&old[hunk.old_range()], &new[hunk.new_range()]);
            // Replacing a line that a commit added moves on from it. Only deleting the line undoes the commit.
            let (before, after) = match hunk.tag() {
                DiffTag::Equal => continue,
                DiffTag::Insert => (facts("lacks", added), facts("has", added)),
                DiffTag::Delete => (facts("has", removed), facts("lacks", removed)),
                DiffTag::Replace => (facts("has", removed), facts("has", added)),
            };
            self.before.extend(before);
            self.after.extend(after);
        }
    }
}

/// Without layout, and without the lines that hold only brackets, which come and go with any edit.
fn lines(text: &str) -> Vec<String> {
    let telling = text.lines().filter(|line| line.contains(char::is_alphanumeric));
    telling.map(|line| line.split_whitespace().join(" ")).collect()
}
