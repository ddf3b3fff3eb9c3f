//! Checks a stage's `when` and `spread`. Both accept an absent value, so a typo would otherwise go unnoticed.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::{
    model::{key::KeyPath, problem::Problem, text::nearest, value::Value},
    repo::{
        config::{Stage, StageScope, template::doc_path},
        fleet::Fleet,
    },
};

pub fn problems(fleet: &Fleet) -> Vec<Problem> {
    let mut problems = unused_spread_keys(fleet);
    if fleet.clusters.is_empty() {
        return problems;
    }
    for stage in fleet
        .config
        .stages
        .iter()
        .filter(|stage| stage.scope == StageScope::Cluster)
    {
        let is_absent = |path: &KeyPath| {
            fleet
                .clusters
                .values()
                .all(|cluster| cluster.doc.at(path).is_none())
        };
        let fix = "correct the path, or give it a default";
        // With a wrong `spread`, every variable would silently take its default.
        if let Some(path) = stage.spread.as_ref().and_then(doc_path).filter(is_absent) {
            problems.push(
                stage
                    .config
                    .at
                    .child("spread")
                    .error(format!("no cluster has `{path}`"), fix),
            );
        }
        // A stage that is turned off by mistake is destroyed only with consent.
        for path in tested(stage).filter(is_absent) {
            problems.push(
                stage
                    .config
                    .at
                    .child("when")
                    .place()
                    .warning(format!("no cluster has `{path}`"), fix),
            );
        }
    }
    let switches = fleet.config.stages.iter().flat_map(|stage| switches(stage));
    for (path, cluster) in switches.unique().cartesian_product(fleet.clusters.values()) {
        if cluster
            .doc
            .at(&path)
            .and_then(Value::as_str)
            .is_some_and(means_no)
        {
            let problem = cluster
                .place(&path)
                .error("this is a text, which counts as true", "write false");
            problems.push(problem.about(&cluster.id));
        }
    }
    problems
}

pub fn means_no(text: &str) -> bool {
    ["no", "off", "false"].contains(&text.to_lowercase().as_str())
}

/// The paths that the stage's `when` takes as true or false. A `when` that compares with a text such as `off` has none,
/// since that text may well be meant.
fn switches(stage: &Stage) -> Vec<KeyPath> {
    let Some(when) = &stage.when else {
        return Vec::new();
    };
    let mut quoted_texts = when.template.source.split(['\'', '"']).skip(1).step_by(2);
    if quoted_texts.any(means_no) {
        Vec::new()
    } else {
        tested(stage).collect()
    }
}

/// The doc paths that the stage's `when` reads.
fn tested(stage: &Stage) -> impl Iterator<Item = KeyPath> {
    stage
        .when
        .iter()
        .flat_map(|when| &when.template.reads)
        .filter_map(|read| doc_path(&read.path))
}

/// Keys of a spread map that nothing uses.
fn unused_spread_keys(fleet: &Fleet) -> Vec<Problem> {
    let mut declared: BTreeMap<KeyPath, BTreeSet<&str>> = BTreeMap::new();
    let spreading = fleet.units.values().filter_map(|unit| {
        Some((
            unit.stage.as_ref().filter(|stage| stage.spread.is_some())?,
            unit.code.module.as_ref()?,
        ))
    });
    for (stage, module) in spreading.unique_by(|(stage, _)| &stage.name) {
        for path in stage.spread.iter().filter_map(doc_path) {
            declared
                .entry(path)
                .or_default()
                .extend(module.variables.keys().map(String::as_str));
        }
    }
    let switches = fleet
        .config
        .stages
        .iter()
        .flat_map(|stage| tested(stage))
        .collect_vec();
    let mut problems = Vec::new();
    for ((path, names), cluster) in declared.iter().cartesian_product(fleet.clusters.values()) {
        let keys = cluster
            .doc
            .at(path)
            .into_iter()
            .flat_map(Value::entries)
            .map(|(key, _)| key);
        for key in keys {
            if names.contains(key) || switches.iter().any(|read| read.overlaps(&path.child(key))) {
                continue;
            }
            let fix = match nearest(key, names.iter().copied()) {
                Some(meant) => format!("did you mean `{meant}`?"),
                // A whole doc has keys that are there for other uses.
                None if path.is_empty() => continue,
                None => "remove it, or declare the variable".into(),
            };
            let message = format!("no stage declares a variable `{key}`");
            problems.push(
                cluster
                    .place(&path.child(key))
                    .warning(message, fix)
                    .about(&cluster.id),
            );
        }
    }
    problems
}
