//! The user's own conditions on each cluster's doc: `rules`.

use std::collections::BTreeMap;

use itertools::Itertools;
use rayon::prelude::*;

use crate::{
    model::{
        key::KeyPath,
        problem::{Place, Problem},
        text::some_of,
        value::Value,
    },
    repo::{
        config::{
            Clusters, Rule, Test,
            cluster::Cluster,
            setting::{RenderFailure, WrittenTemplate},
            template::{Scope, doc_path},
        },
        fleet::Fleet,
    },
};

pub fn broken(fleet: &Fleet) -> Vec<Problem> {
    let Some(config) = &fleet.config.clusters else {
        return Vec::new();
    };
    let clusters: Vec<&Cluster> = fleet.clusters.values().map(|cluster| &**cluster).collect();
    fleet
        .config
        .rules
        .iter()
        .flat_map(|rule| check_rule(rule, &clusters, config))
        .collect()
}

fn check_rule(rule: &Rule, clusters: &[&Cluster], config: &Clusters) -> Vec<Problem> {
    let findings: Vec<_> = clusters
        .par_iter()
        .filter(|cluster| can_check(rule, cluster))
        .map(|cluster| (*cluster, check_cluster(rule, cluster, config)))
        .collect();
    let mut problems = Vec::new();
    let mut holders: BTreeMap<_, Vec<(&Cluster, Value)>> = BTreeMap::new();
    for (cluster, finding) in findings {
        match finding {
            Ok(RuleFinding::Fine) => {}
            Ok(RuleFinding::Broken(problem)) => problems.push(problem),
            Ok(RuleFinding::Holds { value, group }) => holders
                .entry((group.digest(), value.digest()))
                .or_default()
                .push((cluster, value)),
            Err(failure) => problems.push(cluster.blame(failure)),
        }
    }
    problems.extend(
        holders
            .values()
            .flat_map(|holders| duplicates(rule, holders, config)),
    );
    problems
}

enum RuleFinding {
    Fine,
    Broken(Problem),
    /// A cluster's value for a `unique` rule. The values of all clusters are compared afterwards.
    Holds {
        value: Value,
        group: Value,
    },
}

fn subject(rule: &Rule) -> &WrittenTemplate {
    let (Test::Assert(written) | Test::Unique { value: written, .. }) = &rule.test;
    written
}

fn reads(rule: &Rule) -> impl Iterator<Item = KeyPath> {
    subject(rule)
        .template
        .reads
        .iter()
        .filter_map(|read| doc_path(&read.path))
}

/// False if the rule reads a value that another problem left missing, so that one cause is not reported twice.
fn can_check(rule: &Rule, cluster: &Cluster) -> bool {
    !reads(rule).any(|read| {
        cluster
            .unresolved
            .iter()
            .any(|failed| failed.overlaps(&read))
    })
}

fn check_cluster<'a>(
    rule: &'a Rule,
    cluster: &Cluster,
    config: &Clusters,
) -> Result<RuleFinding, RenderFailure<'a>> {
    let scope = Scope::of(Some(&cluster.doc));
    if let Some(when) = &rule.when
        && !when.holds(&scope)?
    {
        return Ok(RuleFinding::Fine);
    }
    Ok(match &rule.test {
        Test::Assert(condition) if condition.holds(&scope)? => RuleFinding::Fine,
        Test::Assert(condition) => {
            let message = rule
                .message
                .clone()
                .unwrap_or_else(|| "a rule is broken".into());
            let fix = format!(
                "make `{}` true ({})",
                condition.template.source,
                Place {
                    key: KeyPath::default(),
                    ..rule.at.place()
                }
            );
            RuleFinding::Broken(
                place(rule, cluster, config)
                    .error(message, fix)
                    .about(&cluster.id),
            )
        }
        // Clusters that lack the value do not clash.
        Test::Unique { value, .. }
            if value
                .template
                .path()
                .is_some_and(|path| scope.at(path).is_none()) =>
        {
            RuleFinding::Fine
        }
        Test::Unique { value, per } => match value.render(&scope)?.filter(|value| !value.is_null())
        {
            Some(value) => {
                let mut group = Vec::new();
                for part in per {
                    group.push(part.render(&scope)?.unwrap_or_default());
                }
                RuleFinding::Holds {
                    value,
                    group: Value::list(group),
                }
            }
            None => RuleFinding::Fine,
        },
    })
}

/// Where to report a broken rule: of the values that the rule reads, at the one that is set closest to the cluster.
/// That value is the likeliest cause.
fn place(rule: &Rule, cluster: &Cluster, config: &Clusters) -> Place {
    let places = reads(rule).map(|read| cluster.place_to_edit(&read, config));
    places
        .min_by_key(|place| std::cmp::Reverse(place.file.matches('/').count()))
        .unwrap_or_else(|| Place::file(&cluster.file))
}

fn duplicates(rule: &Rule, holders: &[(&Cluster, Value)], config: &Clusters) -> Vec<Problem> {
    let Test::Unique { per, .. } = &rule.test else {
        return Vec::new();
    };
    if holders.len() < 2 {
        return Vec::new();
    }
    let within = if per.is_empty() {
        String::new()
    } else {
        format!(
            " for the same {}",
            per.iter().map(|part| &part.template.source).join(" and ")
        )
    };
    let clash = |(cluster, value): &(&Cluster, Value)| {
        let others = some_of(
            holders
                .iter()
                .map(|(other, _)| &other.id)
                .filter(|id| **id != cluster.id)
                .take(20),
            3,
        );
        let why = rule
            .message
            .as_ref()
            .map(|message| format!(": {message}"))
            .unwrap_or_default();
        let fix = format!("choose a value that no other cluster has{within}");
        place(rule, cluster, config)
            .error(format!("{value} is also used by {others}{why}"), fix)
            .about(&cluster.id)
    };
    holders.iter().map(clash).collect()
}

/// Whether the base's value at `path` failed a check, and so was never applied.
pub fn breaks_a_rule(base: &Fleet, cluster: &Cluster, path: &KeyPath) -> bool {
    let Some(config) = &base.config.clusters else {
        return false;
    };
    let holds = |rule, cluster| match check_cluster(rule, cluster, config) {
        Ok(RuleFinding::Holds { value, group }) => Some((value, group)),
        _ => None,
    };
    let is_broken = |rule| match holds(rule, cluster) {
        Some(held) => base
            .clusters
            .values()
            .any(|other| other.id != cluster.id && holds(rule, other).as_ref() == Some(&held)),
        None => !matches!(check_cluster(rule, cluster, config), Ok(RuleFinding::Fine)),
    };
    let has_problem_there = cluster
        .problems
        .iter()
        .any(|problem| *problem.place == cluster.place_to_edit(path, config));
    has_problem_there
        || base
            .config
            .rules
            .iter()
            .filter(|rule| reads(rule).any(|read| read.overlaps(path)))
            .any(is_broken)
}
