//! One state may hold many clusters. The guards of a cluster hold there too, although it has no unit of its own.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    model::{
        plan::{Change, Plan},
        time::Moment,
        value::Value,
    },
    repo::{
        config::{cluster::Cluster, setting::WrittenTemplate},
        fleet::{Fleet, unit::Unit},
    },
};

/// A plan of a unit that belongs to no one cluster.
pub struct SharedPlan<'a> {
    pub plan: &'a Plan,
    pub unit: &'a Unit,
    /// The fleet of `unit`.
    pub fleet: &'a Fleet,
    /// The newest fleet, whose freezes count.
    pub head: &'a Fleet,
    /// The unit as it was last applied. `None` if that is not known.
    pub before: Option<(&'a Fleet, &'a Unit)>,
    /// The clusters that have left the fleet since then, each as it was last written.
    pub removed: &'a [Arc<Cluster>],
}

fn reads(unit: &Unit, cluster: &Cluster) -> bool {
    unit.reads
        .iter()
        .any(|reads| reads.files.contains_key(&cluster.file))
}

fn templates_of_clusters(unit: &Unit) -> Vec<&WrittenTemplate> {
    unit.config
        .vars
        .templates()
        .into_iter()
        .filter(|written| written.template.reads_name("clusters"))
        .collect()
}

/// What a cluster may be called in a variable or an instance key.
fn names(cluster: &Cluster) -> impl Iterator<Item = &str> {
    let id = cluster.id.as_str();
    let in_doc = cluster
        .doc
        .get("cluster")
        .and_then(|names| names.get("name")?.as_str());
    [Some(id), id.rsplit('/').next(), in_doc]
        .into_iter()
        .flatten()
}

fn add_texts<'a>(value: &'a Value, texts: &mut BTreeSet<&'a str>) {
    texts.extend(value.as_str());
    for (key, inner) in value.entries() {
        texts.insert(key);
        add_texts(inner, texts);
    }
    if let Value::List(items) = value {
        for item in items.iter() {
            add_texts(item, texts);
        }
    }
}

/// The clusters whose files the unit reads, or that its variables name.
fn named_clusters<'a>(fleet: &'a Fleet, unit: &Unit) -> Vec<&'a Arc<Cluster>> {
    let mut texts = BTreeSet::new();
    if !templates_of_clusters(unit).is_empty() {
        add_texts(&unit.variables, &mut texts);
    }
    let is_named = |cluster: &&Arc<Cluster>| {
        reads(unit, cluster) || names(cluster).any(|name| texts.contains(name))
    };
    fleet.clusters.values().filter(is_named).collect()
}

/// The clusters in the state of a unit that belongs to none. All, if it is given `clusters` and its variables do not
/// show which.
pub fn held_clusters<'a>(fleet: &'a Fleet, unit: &Unit) -> Vec<&'a Arc<Cluster>> {
    let templates = templates_of_clusters(unit);
    let named = named_clusters(fleet, unit);
    let is_unknown = named.is_empty()
        || templates
            .iter()
            .any(|written| written.template.is_run_time());
    if is_unknown && !templates.is_empty() {
        fleet.clusters.values().collect()
    } else {
        named
    }
}

/// Whether an instance key in `address` is the cluster's id, or its name.
fn is_keyed_by(cluster: &Cluster, address: &str) -> bool {
    names(cluster).any(|key| address.contains(&format!("[\"{key}\"]")))
}

impl SharedPlan<'_> {
    fn resource_changes(&self) -> impl Iterator<Item = &Change> {
        self.plan
            .changes
            .iter()
            .filter(|change| change.kind.is_some())
    }

    /// The clusters that have left the fleet, or that are no longer passed to this unit.
    fn clusters_that_left(&self) -> Vec<&Arc<Cluster>> {
        let Some((old_fleet, old_unit)) = self.before else {
            return Vec::new();
        };
        let ids = |clusters: Vec<&Arc<Cluster>>| {
            clusters
                .iter()
                .map(|cluster| cluster.id.clone())
                .collect::<BTreeSet<_>>()
        };
        let named_before = ids(named_clusters(old_fleet, old_unit));
        let named_now = ids(named_clusters(self.fleet, self.unit));
        let mut left = Vec::new();
        for cluster in held_clusters(old_fleet, old_unit) {
            match self.fleet.clusters.get(&cluster.id) {
                None => left.push(
                    self.removed
                        .iter()
                        .find(|last| last.id == cluster.id)
                        .unwrap_or(cluster),
                ),
                Some(now) if named_before.contains(&now.id) && !named_now.contains(&now.id) => {
                    left.push(now)
                }
                Some(_) => {}
            }
        }
        left
    }

    /// The addresses that the plan destroys while a cluster leaves, or may be leaving. With `count`, they need not belong to
    /// the cluster that has left.
    pub fn needs_consent(&self) -> Vec<String> {
        let may_lose_a_cluster = match self.before {
            Some(_) => !self.clusters_that_left().is_empty(),
            None => !held_clusters(self.fleet, self.unit).is_empty(),
        };
        if !may_lose_a_cluster {
            return Vec::new();
        }
        self.resource_changes()
            .filter(|change| change.is_dangerous())
            .map(|change| change.address.clone())
            .collect()
    }

    /// A frozen cluster that the plan changes. A change that is keyed by no cluster's name counts too, unless the frozen
    /// cluster's doc, the code and fleetrun.yaml are all as they were.
    pub fn frozen_cluster(&self, now: Moment) -> Option<&Cluster> {
        // A plan that changes no resource changes no cluster.
        self.resource_changes().next()?;
        let is_frozen = |cluster: &&Arc<Cluster>| {
            let freezes = [
                self.head.freeze_at(&cluster.id),
                self.head.freeze_removed_with_cluster(cluster),
            ];
            freezes
                .into_iter()
                .flatten()
                .any(|freeze| freeze.holds_at(now))
        };
        let left = self.clusters_that_left();
        let clusters = [held_clusters(self.fleet, self.unit), left.clone()].concat();
        let has_no_owner = |change: &Change| {
            clusters
                .iter()
                .all(|cluster| !is_keyed_by(cluster, &change.address))
        };
        let is_changed = |cluster: &&Arc<Cluster>| {
            let is_as_before =
                || self.is_as_before(cluster) && left.iter().all(|gone| gone.id != cluster.id);
            self.resource_changes()
                .any(|change| is_keyed_by(cluster, &change.address))
                || self.resource_changes().any(has_no_owner) && !is_as_before()
        };
        clusters
            .iter()
            .copied()
            .filter(is_frozen)
            .find(is_changed)
            .map(Arc::as_ref)
    }

    fn is_as_before(&self, cluster: &Cluster) -> bool {
        let Some((old_fleet, old_unit)) = self.before else {
            return false;
        };
        let settings = |fleet: &Fleet| {
            let doc = &fleet.clusters.get(&cluster.id)?.doc;
            Some(doc.filter_map(&|key, value| (key != "frozen").then(|| value.clone())))
        };
        // A cluster's own file is judged by its doc.
        let code = |fleet: &Fleet, unit: &Unit| {
            let of_clusters: BTreeSet<_> = fleet
                .clusters
                .values()
                .map(|cluster| &cluster.file)
                .collect();
            let files = unit
                .reads
                .iter()
                .flat_map(|reads| &reads.files)
                .filter(|(file, _)| !of_clusters.contains(file));
            files
                .map(|(file, read)| (file.clone(), read.digest))
                .collect::<BTreeSet<_>>()
        };
        old_fleet.config.at.source.text == self.fleet.config.at.source.text
            && settings(old_fleet) == settings(self.fleet)
            && code(old_fleet, old_unit) == code(self.fleet, self.unit)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{model::id::UnitId, plan, testing::fleet};

    fn with(clusters: &[(&str, &str)]) -> Fleet {
        let config = "version: 1\nclusters: {path: 'c/{name}.yaml'}\n\
                      stages: {all: {root: all, scope: fleet, vars: {clusters: '{{ clusters | rejectattr(\"off\", \"defined\") | list }}'}}}";
        fleet(
            &[
                &[
                    ("fleetrun.yaml", config),
                    ("all/main.tf", "variable \"clusters\" {}"),
                ],
                clusters,
            ]
            .concat(),
        )
    }

    /// What needs consent, and the frozen cluster that is changed. Before, there were `a` and the frozen `b`.
    fn judged(clusters: &[(&str, &str)], changes: &[(&str, &str)]) -> String {
        let entry = |(action, address): &(&str, &str)| json!({"address": address, "change": {"actions": [action]}});
        let text =
            json!({"resource_changes": changes.iter().map(entry).collect::<Vec<_>>()}).to_string();
        let (plan, _) = plan::json::read(
            &text,
            &Default::default(),
            &["a", "b"],
            &mut Default::default(),
        )
        .unwrap();
        let before = with(&[("c/a.yaml", ""), ("c/b.yaml", "frozen: true")]);
        let fleet = &with(clusters);
        let id = UnitId::new("all");
        let unit = &fleet.units[&id];
        let shared = SharedPlan {
            plan: &plan,
            unit,
            fleet,
            head: fleet,
            before: Some((&before, &before.units[&id])),
            removed: &[],
        };
        format!(
            "{:?} {}",
            shared.needs_consent(),
            shared
                .frozen_cluster(Moment(1))
                .map_or("-", |cluster| cluster.id.as_str())
        )
    }

    #[test]
    fn a_delete_needs_consent_only_while_a_cluster_leaves() {
        let frozen = ("c/b.yaml", "frozen: true");
        assert_eq!(
            judged(&[frozen], &[("delete", "x.y[0]")]),
            r#"["x.y[0]"] -"#
        );
        assert_eq!(
            judged(
                &[("c/a.yaml", "off: true"), frozen],
                &[("delete", "x.y[0]")]
            ),
            r#"["x.y[0]"] -"#
        );
        assert_eq!(
            judged(&[("c/a.yaml", ""), frozen], &[("delete", "x.y[0]")]),
            "[] -"
        );
    }

    #[test]
    fn a_frozen_cluster_is_not_changed_and_the_others_are() {
        let both = |b| [("c/a.yaml", "size: 2"), ("c/b.yaml", b)];
        let a = r#"x.y["a"]"#;
        let b = r#"x.y["b"]"#;
        assert_eq!(
            judged(&both("frozen: true"), &[("update", a), ("no-op", b)]),
            "[] -"
        );
        assert_eq!(
            judged(&both("frozen: true"), &[("update", a), ("update", b)]),
            "[] b"
        );
        assert_eq!(
            judged(&both("frozen: true"), &[("update", "x.y[0]")]),
            "[] -"
        );
        assert_eq!(
            judged(&both("{frozen: true, size: 2}"), &[("update", "x.y[1]")]),
            "[] b"
        );
        let pool = ("update", r#"x.pool["b-system"]"#);
        assert_eq!(
            judged(&both("{frozen: true, size: 2}"), &[("no-op", b), pool]),
            "[] b"
        );
        assert_eq!(
            judged(&both("{frozen: true, size: 2}"), &[("update", a)]),
            "[] -"
        );
        assert_eq!(
            judged(&[("c/a.yaml", "")], &[("delete", "x.y[1]")]),
            r#"["x.y[1]"] b"#
        );
    }
}
