//! Holds a cluster's `immutable` values to those that it was last applied with.

use super::record::Ledger;
use crate::{
    model::hash_key::{HashKey, Hashes},
    repo::{
        check,
        fleet::{Fleet, unit::Unit},
    },
};

/// The values that may not change once the unit is applied.
pub fn seals(fleet: &Fleet, unit: &Unit, key: &HashKey) -> Hashes {
    let Some(doc) = unit.cluster.as_ref().map(|cluster| &cluster.doc) else { return Hashes::new() };
    let paths = fleet.config.immutable.iter().flat_map(|pattern| check::expand(pattern, doc, doc));
    paths.map(|path| (path.to_string(), key.hash_config(&doc.at(&path).cloned().unwrap_or_default()))).collect()
}

/// Without `--base` there is no other commit to compare with, but there is the ledger.
pub fn mutated(fleet: &Fleet, unit: &Unit, key: &HashKey, ledger: &Ledger) -> Option<String> {
    let before = &ledger.get(&unit.id)?.applied.as_ref()?.immutable;
    seals(fleet, unit, key)
        .into_iter()
        .find(|(path, seal)| before.get(path).is_some_and(|old| old != seal))
        .map(|(path, _)| path)
}
