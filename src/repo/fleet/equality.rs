//! Narrows the clusters that an `of` has to be tried on, where it asks for `PATH == this.PATH`.

use std::{collections::HashMap, sync::Arc};

use itertools::Itertools;

use crate::{
    model::{key::KeyPath, value::Value},
    repo::config::{cluster::Cluster, template::doc_path},
};

pub struct Index {
    of_this: KeyPath,
    /// The positions of the clusters by their text at the other path. `None` is for the clusters that have no text there.
    by_text: HashMap<Option<Arc<str>>, Vec<usize>>,
}

fn text(doc: &Value, path: &[String]) -> Option<Arc<str>> {
    if let Some(Value::Text(text)) = doc.at(path) {
        Some(text.clone())
    } else {
        None
    }
}

impl Index {
    /// `None` unless the `condition` is nothing but comparisons joined by `and`, and one of them is such an equality.
    pub fn of(condition: &str, clusters: &[Arc<Cluster>]) -> Option<Self> {
        let words = condition
            .trim_start_matches("{{")
            .trim_end_matches("}}")
            .split_whitespace()
            .collect_vec();
        let comparisons = words.split(|word| *word == "and").collect_vec();
        if !comparisons.iter().all(|words| is_comparison(words)) {
            return None;
        }
        let (of_this, of_other) = comparisons
            .iter()
            .filter(|words| words[1] == "==")
            .find_map(|words| {
                compared_paths(words[0], words[2]).or_else(|| compared_paths(words[2], words[0]))
            })?;
        let by_text = clusters
            .iter()
            .enumerate()
            .map(|(position, cluster)| (text(&cluster.doc, &of_other), position))
            .into_group_map();
        Some(Self { of_this, by_text })
    }

    /// The positions of the clusters that may match, in order. `None` if any may.
    pub fn candidates(&self, this: &Value) -> Option<Vec<usize>> {
        let wanted = [Some(text(this, &self.of_this)?), None];
        Some(
            wanted
                .iter()
                .filter_map(|key| self.by_text.get(key))
                .flatten()
                .copied()
                .sorted()
                .collect(),
        )
    }
}

/// Whether `words` are two plain operands with a comparison between them.
fn is_comparison(words: &[&str]) -> bool {
    let is_plain = |word: &&str| {
        word.trim_matches(['\'', '"'])
            .chars()
            .all(|c| c.is_alphanumeric() || "._-=!<>".contains(c))
    };
    words.len() == 3
        && words.iter().all(is_plain)
        && ["==", "!=", "<", ">", "<=", ">="].contains(&words[1])
}

/// The two doc paths, if `this_side` is a path below `this`, and `other_side` is a path in the other cluster's doc.
fn compared_paths(this_side: &str, other_side: &str) -> Option<(KeyPath, KeyPath)> {
    if !is_a_path(this_side) || !is_a_path(other_side) {
        return None;
    }
    let other = KeyPath::dotted(other_side);
    if other.starts("this") {
        return None;
    }
    Some((
        KeyPath::dotted(this_side.strip_prefix("this.")?),
        doc_path(&other)?,
    ))
}

fn is_a_path(word: &str) -> bool {
    word.starts_with(char::is_alphabetic)
        && word
            .chars()
            .all(|c| c.is_alphanumeric() || "._".contains(c))
}
