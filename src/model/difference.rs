//! Where two values differ.

use std::{collections::BTreeSet, hash::Hash};

use indexmap::IndexSet;
use similar::{
    DiffOp,
    algorithms::{Capture, Compact, Replace, myers},
};

use super::{key::KeyPath, text::shorten, value::Value};

/// One place at which two values differ. `None` is absent.
#[derive(Clone, Debug, PartialEq)]
pub struct Difference {
    pub path: KeyPath,
    pub before: Option<Value>,
    pub after: Option<Value>,
}

/// Every leaf at or below `path` that differs. A list counts as one leaf, as it does in a merge.
pub fn differences(
    path: &KeyPath,
    before: Option<&Value>,
    after: Option<&Value>,
) -> Vec<Difference> {
    if before == after {
        return Vec::new();
    }
    let is_map = |side: Option<&Value>| matches!(side, None | Some(Value::Map(_)));
    let keys: BTreeSet<&str> = before
        .into_iter()
        .chain(after)
        .flat_map(Value::entries)
        .map(|(key, _)| key)
        .collect();
    if !is_map(before) || !is_map(after) || keys.is_empty() {
        return vec![Difference {
            path: path.clone(),
            before: before.cloned(),
            after: after.cloned(),
        }];
    }
    let mut found = Vec::new();
    for key in keys {
        let old = before.and_then(|map| map.get(key));
        let new = after.and_then(|map| map.get(key));
        if old != new {
            found.extend(differences(&path.child(key), old, new));
        }
    }
    found
}

impl Difference {
    /// `1.30 → 1.31`.
    pub fn values(&self) -> String {
        let show = |side: &Option<Value>, other: &Option<Value>| match (side, other) {
            (None, _) => "(unset)".to_owned(),
            // Without quotes, a change of type alone would read as `1 → 1`.
            (Some(Value::Text(text)), Some(Value::Number(_) | Value::Bool(_))) => {
                format!("{:?}", shorten(text, 80))
            }
            (Some(value), _) => value.to_string(),
        };
        format!(
            "{} → {}",
            show(&self.before, &self.after),
            show(&self.after, &self.before)
        )
    }
}

/// Naming the algorithm, and comparing only numbers, keeps the compiler from building each algorithm for each type.
pub fn hunks<T: Eq + Hash>(old: &[T], new: &[T]) -> Vec<DiffOp> {
    let mut known = IndexSet::new();
    let old: Vec<usize> = old.iter().map(|item| known.insert_full(item).0).collect();
    let new: Vec<usize> = new.iter().map(|item| known.insert_full(item).0).collect();
    let mut found = Compact::new(Replace::new(Capture::new()), &old, &new);
    let Ok(()) = myers::diff(&mut found, &old, 0..old.len(), &new, 0..new.len());
    found.into_inner().into_inner().into_ops()
}
