//! A series of commits that each edit the files of a few clusters, as resizes do.
//!
//! If no cluster is edited twice, and none bears on another, then after any of those commits each unit is as it is
//! before the series or after it. So the fleets in between need not be loaded, nor checked.

use std::{collections::HashMap, sync::Arc};

use itertools::Itertools;

use super::{Fleet, unit::Unit};
use crate::{
    model::{key::KeyPath, path::RepoPath, value::Value},
    repo::{
        config::{Config, Test, cluster::Cluster, setting::WrittenTemplate},
        tree::FileKind,
    },
};

/// For each commit, the units of `after` whose clusters it edits. `files` has the files that each commit modifies.
/// `None` unless the fleets in between follow from these two.
pub fn units_by_commit<'a>(
    before: &Fleet,
    after: &'a Fleet,
    files: &[Vec<RepoPath>],
) -> Option<Vec<Vec<&'a Unit>>> {
    let config = &after.config;
    let reads_all_clusters = config
        .run_time_settings()
        .into_iter()
        .flat_map(|setting| setting.templates())
        .chain(config.stages.iter().flat_map(|stage| &stage.when))
        .any(|written| written.template.reads_name("clusters"));
    if !Arc::ptr_eq(&before.config, config)
        || reads_all_clusters
        || !before.units.keys().eq(after.units.keys())
        || !before.clusters.keys().eq(after.clusters.keys())
    {
        return None;
    }
    let mut commit_of: HashMap<&RepoPath, usize> = HashMap::new();
    for (position, files) in files.iter().enumerate() {
        for file in files {
            if commit_of.insert(file, position).is_some()
                || after.tree.kind(file) != Some(FileKind::File)
            {
                return None;
            }
        }
    }
    let compared = paths_that_are_compared(config);
    let mut edited = 0;
    for (old, new) in before.clusters.values().zip(after.clusters.values()) {
        let is_edited = commit_of.contains_key(&new.file);
        edited += usize::from(is_edited);
        let follows = Arc::ptr_eq(old, new) || is_edited && bears_on_no_other(old, new, &compared);
        if !follows {
            return None;
        }
    }
    let is_included = config
        .clusters
        .iter()
        .flat_map(|clusters| &clusters.include)
        .any(|(_, file)| commit_of.contains_key(file));
    if edited < commit_of.len() || is_included {
        return None;
    }

    let mut units = vec![Vec::new(); files.len()];
    for (old, new) in before.units.values().zip(after.units.values()) {
        match new
            .cluster
            .as_ref()
            .and_then(|cluster| commit_of.get(&cluster.file))
        {
            Some(position) if has_the_same_place(old, new) => units[*position].push(new),
            None if old.fingerprint == new.fingerprint && old.needs == new.needs => {}
            _ => return None,
        }
    }
    Some(units)
}

/// What `of` and `unique` read, since those hold one cluster against another.
fn paths_that_are_compared(config: &Config) -> Vec<KeyPath> {
    let mut templates: Vec<&WrittenTemplate> = config
        .stages
        .iter()
        .flat_map(|stage| &stage.needs)
        .flat_map(|need| &need.of)
        .collect();
    for rule in &config.rules {
        if let Test::Unique { value, per } = &rule.test {
            templates.extend(per.iter().chain([value]).chain(&rule.when));
        }
    }
    let in_the_doc = |path: &KeyPath| {
        path.iter()
            .skip(usize::from(path.starts("this") || path.starts("doc")))
            .collect()
    };
    templates
        .into_iter()
        .flat_map(|written| &written.template.reads)
        .map(|read| in_the_doc(&read.path))
        .unique()
        .collect()
}

fn bears_on_no_other(old: &Cluster, new: &Cluster, compared: &[KeyPath]) -> bool {
    old.freeze == new.freeze
        && compared
            .iter()
            .all(|path| old.value(path) == new.value(path))
        && has_all_keys_of(&new.doc, &old.doc)
}

/// Some checks ask whether any cluster has a key.
fn has_all_keys_of(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::List(new), Value::List(old)) => {
            new.len() >= old.len()
                && new
                    .iter()
                    .zip(old.iter())
                    .all(|(new, old)| has_all_keys_of(new, old))
        }
        (Value::Null, _) | (_, Value::List(_)) => old.is_null(),
        _ => old
            .entries()
            .all(|(key, old)| new.get(key).is_some_and(|new| has_all_keys_of(new, old))),
    }
}

fn has_the_same_place(old: &Unit, new: &Unit) -> bool {
    let reads = |unit: &Unit| unit.reads.iter().map(|reads| reads.digest).collect_vec();
    let published = |unit: &Unit| {
        unit.publishes
            .iter()
            .map(|published| published.variable.clone())
            .collect_vec()
    };
    old.wave == new.wave
        && old.needs == new.needs
        && reads(old) == reads(new)
        && published(old) == published(new)
        && ["backend", "workspace"]
            .iter()
            .all(|key| old.settings.get(key) == new.settings.get(key))
}
