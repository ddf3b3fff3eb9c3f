//! Follows a changed value of a doc back to the edit that caused it.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::{
    model::{
        difference::{Difference, differences},
        key::KeyPath,
    },
    repo::config::{Clusters, cluster::Cluster},
};

const MAX_CAUSES: usize = 12;

pub struct Trace<'a> {
    pub old: &'a Cluster,
    pub new: &'a Cluster,
    pub config: &'a Clusters,
    pub show: &'a dyn Fn(&Difference) -> String,
    /// Doc paths whose values are never shown, whichever variable they feed.
    pub secret_paths: &'a BTreeSet<KeyPath>,
}

impl Trace<'_> {
    /// One line for each difference at or below `path`.
    pub fn causes(&self, path: &KeyPath) -> Vec<String> {
        let line = |difference: &Difference| {
            let is_secret = self
                .secret_paths
                .iter()
                .any(|secret| secret.overlaps(&difference.path));
            let describe = |part: &Difference| {
                format!(
                    "{} {}",
                    part.path,
                    if is_secret {
                        "changed".to_owned()
                    } else {
                        (self.show)(part)
                    }
                )
            };
            match self.edit(difference, self.config.derive.len()) {
                Some((file, edit))
                    if edit.path.last() == difference.path.last()
                        && edit.after == difference.after =>
                {
                    format!("{file}: {}", describe(&edit))
                }
                Some((file, edit)) => {
                    format!("{file}: {}, so {}", describe(&edit), describe(difference))
                }
                None => format!("{}: {}", self.config.at.source.name, describe(difference)),
            }
        };
        self.differences(path)
            .iter()
            .take(MAX_CAUSES)
            .map(line)
            .collect()
    }

    fn differences(&self, path: &KeyPath) -> Vec<Difference> {
        differences(path, self.old.value(path), self.new.value(path))
    }

    /// The file, and the edit in it, that caused `difference`. Only the first `turn` derivations are considered.
    fn edit(&self, difference: &Difference, turn: usize) -> Option<(String, Difference)> {
        let derivations = &self.config.derive[..turn];
        let Some(position) = derivations
            .iter()
            .rposition(|derivation| difference.path.starts_with(&derivation.target))
        else {
            return self.written(difference);
        };
        let inputs = derivations[position]
            .reads()
            .iter()
            .flat_map(|read| self.differences(read))
            .collect_vec();
        // A lookup with computed keys counts as reading a whole file. The likeliest cause is the input whose old and
        // new values equal the result's.
        let likeliest = inputs.iter().sorted_by_key(|input| {
            (&input.before, &input.after) != (&difference.before, &difference.after)
        });
        for input in likeliest.take(2) {
            if let Some(edit) = self.edit(input, position) {
                return Some(edit);
            }
        }
        if turn == self.config.derive.len() {
            return Some((
                derivations[position].at.source.name.clone(),
                difference.clone(),
            ));
        }
        None
    }

    /// The file with the highest precedence whose own value at the difference's path has changed.
    fn written(&self, difference: &Difference) -> Option<(String, Difference)> {
        let path = &difference.path;
        let sides = [self.new, self.old].map(|cluster| cluster.written_at(path).collect_vec());
        let value_in = |side: usize, name: &str| {
            sides[side]
                .iter()
                .find(|(layer, ..)| layer.source.name == name)
                .and_then(|(.., value)| *value)
        };
        let (layer, inner, _) = sides
            .iter()
            .flatten()
            .find(|(layer, ..)| value_in(0, &layer.source.name) != value_in(1, &layer.source.name))
            .or_else(|| {
                // `apps: null` removes values without naming them.
                sides[0].iter().find(|(layer, ..)| {
                    sides[1].iter().all(|(old, ..)| {
                        old.source.name != layer.source.name || old.value != layer.value
                    })
                })
            })?;
        Some((
            layer.source.name.clone(),
            Difference {
                path: inner.clone(),
                ..difference.clone()
            },
        ))
    }
}
