//! The doc paths that `immutable` forbids changing on an existing cluster.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{Problem, rules::breaks_a_rule};
use crate::{
    model::{difference::Difference, key::KeyPath, value::Value},
    repo::{config::cluster::Cluster, fleet::Fleet},
};

/// Entries of fleetrun.yaml that name nothing in any doc. A preset's entries may name nothing, since a preset
/// serves fleets of many shapes.
pub fn without_a_match(fleet: &Fleet) -> Vec<Problem> {
    let config = &fleet.config;
    let mut problems = Vec::new();
    // Docs that are yet to be written or mended say nothing.
    let has_broken_docs = fleet
        .clusters
        .values()
        .any(|cluster| !cluster.problems.is_empty());
    if has_broken_docs || config.clusters.is_some() && fleet.clusters.is_empty() {
        return problems;
    }
    for entry in config
        .immutable
        .iter()
        .chain(&config.stepwise)
        .filter(|entry| entry.at.source.name == config.at.source.name)
    {
        let has_path = |doc: &Value| {
            expand(&entry.path, doc, doc)
                .iter()
                .any(|path| doc.at(path).is_some())
        };
        if !fleet
            .clusters
            .values()
            .any(|cluster| has_path(&cluster.doc))
        {
            problems.push(entry.at.error(
                format!("no cluster has `{}`, so this guards nothing", entry.path),
                "correct the path, as `fleetrun render CLUSTER` shows it; or give it a default",
            ));
        }
    }
    problems
}

pub fn changes(base: &Fleet, head: &Fleet) -> Vec<Problem> {
    let Some(config) = &head.config.clusters else {
        return Vec::new();
    };
    let mut problems = Vec::new();
    let moved = head.units.values().filter_map(|unit| {
        Some((
            unit.cluster.as_ref()?,
            head.moved_from(unit, base)?.cluster.as_ref()?,
        ))
    });
    let staying = head
        .clusters
        .values()
        .filter_map(|new| Some((new, base.clusters.get(&new.id)?)));
    for (new, old) in staying.chain(moved).unique_by(|(new, _)| &new.id) {
        for path in head
            .config
            .immutable
            .iter()
            .flat_map(|entry| expand(&entry.path, &old.doc, &new.doc))
        {
            // An error at the base must not block the change that fixes it.
            let is_unresolved = |cluster: &Cluster| {
                cluster
                    .unresolved
                    .iter()
                    .any(|failed| failed.overlaps(&path))
            };
            let change = Difference {
                before: old.doc.at(&path).cloned(),
                after: new.doc.at(&path).cloned(),
                path: path.clone(),
            };
            if change.before != change.after
                && !is_unresolved(old)
                && !is_unresolved(new)
                && !breaks_a_rule(base, old, &path)
            {
                let message = format!("{path} is immutable, and would change: {}", change.values());
                problems.push(
                    new.place_to_edit(&path, config)
                        .error(
                            message,
                            "restore it, or build a new cluster with the new value",
                        )
                        .about(&new.id),
                );
            }
        }
    }
    problems
}

/// Expands each `*` in `pattern` to the keys that both docs have, so that adding a node pool is not a change to an
/// immutable value.
pub fn expand(pattern: &KeyPath, old: &Value, new: &Value) -> Vec<KeyPath> {
    let mut paths = vec![KeyPath::default()];
    for key in pattern.iter() {
        let mut longer_paths = Vec::new();
        for path in &paths {
            if key == "*" {
                for shared_key in &keys_at(old, path) & &keys_at(new, path) {
                    longer_paths.push(path.child(shared_key));
                }
            } else {
                longer_paths.push(path.child(key));
            }
        }
        paths = longer_paths;
    }
    paths
}

/// The positions of the list at `path`, or the keys of the map there whose values are not null.
fn keys_at(doc: &Value, path: &KeyPath) -> BTreeSet<String> {
    match doc.at(path) {
        Some(Value::List(items)) => (0..items.len())
            .map(|position| position.to_string())
            .collect(),
        Some(other) => other
            .entries()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, _)| key.to_owned())
            .collect(),
        None => BTreeSet::new(),
    }
}
