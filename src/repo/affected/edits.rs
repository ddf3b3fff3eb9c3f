//! What a commit put in place and what it took away, in enough detail to tell when a later commit undoes part of it.
//!
//! Fingerprints cannot show that: after a change, an unrelated change and a revert, no fingerprint has come back.

use std::collections::BTreeSet;

use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use similar::DiffTag;

use crate::{
    model::{
        difference::{differences, hunks},
        digest::Hasher,
        key::KeyPath,
        path::RepoPath,
        value::Value,
    },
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
        for hunk in hunks(&old, &new) {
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::repo::{
        config::{Config, source::SourceFile},
        fleet::FleetCache,
        tree::Tree,
    };

    /// Whether the last of these versions, each a cluster's doc and the arguments of a resource, undoes the second.
    fn undoes(versions: [(&str, &str); 4]) -> bool {
        let config = "version: 1\nclusters: {path: 'c/{name}.yaml'}\n\
                      stages: {s: {root: tf, vars: {doc: '{{ doc }}'}, backend: {path: '{{ cluster.name }}'}}}\n";
        let config =
            Arc::new(Config::parse(&SourceFile::new("fleetrun.yaml", config), &RepoPath::default()).ok().unwrap());
        let [start, first, between, last] = versions.map(|(doc, arguments)| {
            let code = format!("variable \"doc\" {{}}\nresource \"null_resource\" \"it\" {{\n{arguments}\n}}\n");
            let tree = Tree::of(&[("c/a.yaml", doc), ("tf/main.tf", &code)]);
            Fleet::load(&Arc::new(tree), config.clone(), &FleetCache::default())
        });
        !Edits::between(&between, &last).after.is_disjoint(&Edits::between(&start, &first).before)
    }

    #[test]
    fn a_setting_that_goes_back_undoes_a_commit_and_one_that_moves_on_does_not() {
        let ending_in = |last| {
            undoes(["{a: 1, b: 1}", "{a: 2, b: 2}", "{a: 2, b: 2, c: 1}", last].map(|doc| (doc, "used = var.doc")))
        };
        assert!(ending_in("{a: 1, b: 2, c: 1}"));
        assert!(!ending_in("{a: 3, b: 2, c: 1}"));
        assert!(!ending_in("{a: 2, b: 2}"));
    }

    #[test]
    fn a_line_that_goes_back_or_goes_away_undoes_a_commit_and_one_that_moves_on_does_not() {
        let ending_in = |last| {
            undoes(["a = 1\nz = 0", "a = 2\nz = 0\nb = 1", "c = 1\na = 2\nz = 0\nb = 1", last].map(|code| ("{}", code)))
        };
        assert!(ending_in("c = 1\na   = 1\nz = 0\nb = 1"));
        assert!(ending_in("c = 1\na = 2\nz = 0"));
        assert!(!ending_in("c = 1\na = 3\nz = 0\nb = 2"));
    }
}
