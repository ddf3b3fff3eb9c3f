//! One state may hold many clusters. The guards of a cluster hold there too, although it has no unit of its own.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    model::{
        plan::{Change, Plan},
        time::Moment,
    },
    repo::{
        config::cluster::Cluster,
        fleet::{Fleet, unit::Unit},
    },
};

/// A plan of a unit that belongs to no one cluster.
pub struct SharedPlan<'a> {
    pub plan: &'a Plan,
    pub unit: &'a Unit,
    /// That of `unit`.
    pub fleet: &'a Fleet,
    /// The newest, whose freezes count.
    pub head: &'a Fleet,
    /// The unit as it was last applied. `None` if that is not known.
    pub before: Option<(&'a Fleet, &'a Unit)>,
}

/// Whether the unit is given all clusters, or reads their files itself.
pub fn may_hold_clusters(fleet: &Fleet, unit: &Unit) -> bool {
    let reads_a_cluster = || {
        let has = |cluster: &Arc<Cluster>| unit.reads.iter().any(|reads| reads.files.contains_key(&cluster.file));
        fleet.clusters.values().any(has)
    };
    unit.cluster.is_none() && (is_given_clusters(unit) || reads_a_cluster())
}

fn is_given_clusters(unit: &Unit) -> bool {
    unit.config.vars.templates().iter().any(|written| written.template.reads_name("clusters"))
}

/// Whether an instance key in `address` is the cluster's id, or its name.
fn is_of(cluster: &Cluster, address: &str) -> bool {
    let id = cluster.id.as_str();
    let in_doc = cluster.doc.get("cluster").and_then(|names| names.get("name")?.as_str());
    [Some(id), id.rsplit('/').next(), in_doc].into_iter().flatten().any(|key| address.contains(&format!("[\"{key}\"]")))
}

impl SharedPlan<'_> {
    fn resource_changes(&self) -> impl Iterator<Item = &Change> {
        self.plan.changes.iter().filter(|change| change.kind.is_some())
    }

    fn clusters_that_left(&self) -> impl Iterator<Item = &Arc<Cluster>> {
        let before = self.before.iter().flat_map(|(fleet, _)| fleet.clusters.values());
        before.filter(|cluster| !self.fleet.clusters.contains_key(&cluster.id))
    }

    /// What it destroys while a cluster leaves, or may. With `count`, that need not be the one which has left.
    pub fn needs_consent(&self) -> Vec<String> {
        if self.before.is_some() && self.clusters_that_left().next().is_none() {
            return Vec::new();
        }
        self.resource_changes().filter(|change| change.is_dangerous()).map(|change| change.address.clone()).collect()
    }

    /// A frozen cluster that it changes. Where the plan has no resources by that cluster's name, any change counts, unless
    /// both the cluster's doc and the code are as they were.
    pub fn frozen_cluster(&self, now: Moment) -> Option<&Cluster> {
        self.resource_changes().next()?;
        let is_frozen = |cluster: &&Arc<Cluster>| {
            let freezes = [self.head.freeze_at(&cluster.id), self.head.freeze_removed_with_cluster(cluster)];
            freezes.into_iter().flatten().any(|freeze| freeze.holds_at(now))
        };
        let is_changed = |cluster: &&Arc<Cluster>| {
            let is_in_the_plan = self.plan.members.iter().any(|key| is_of(cluster, &format!("[\"{key}\"]")));
            self.resource_changes().any(|change| is_of(cluster, &change.address))
                || !is_in_the_plan && !self.is_as_before(cluster)
        };
        let clusters = self.fleet.clusters.values().chain(self.clusters_that_left());
        clusters.filter(is_frozen).find(is_changed).map(|cluster| &**cluster)
    }

    fn is_as_before(&self, cluster: &Cluster) -> bool {
        let Some((old_fleet, old_unit)) = self.before else { return false };
        let settings = |fleet: &Fleet| {
            let doc = &fleet.clusters.get(&cluster.id)?.doc;
            Some(doc.filter_map(&|key, value| (key != "frozen").then(|| value.clone())))
        };
        // A cluster's own file is judged by its doc.
        let code = |fleet: &Fleet, unit: &Unit| {
            let of_clusters: BTreeSet<_> = fleet.clusters.values().map(|cluster| &cluster.file).collect();
            let files =
                unit.reads.iter().flat_map(|reads| &reads.files).filter(|(file, _)| !of_clusters.contains(file));
            files.map(|(file, read)| (file.clone(), read.digest)).collect::<BTreeSet<_>>()
        };
        settings(old_fleet) == settings(self.fleet) && code(old_fleet, old_unit) == code(self.fleet, self.unit)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{model::id::UnitId, plan, testing::fleet};

    fn with(clusters: &[(&str, &str)]) -> Fleet {
        let config = "version: 1\nclusters: {path: 'c/{name}.yaml'}\n\
                      stages: {all: {root: all, scope: fleet, vars: {clusters: '{{ clusters }}'}}}";
        fleet(&[&[("fleetrun.yaml", config), ("all/main.tf", "variable \"clusters\" {}")], clusters].concat())
    }

    /// What needs consent, and the frozen cluster that is changed. Before, there were `a` and the frozen `b`.
    fn judged(clusters: &[(&str, &str)], changes: &[(&str, &str)]) -> String {
        let entry = |(action, address): &(&str, &str)| json!({"address": address, "change": {"actions": [action]}});
        let text = json!({"resource_changes": changes.iter().map(entry).collect::<Vec<_>>()}).to_string();
        let (plan, _) = plan::json::read(&text, &Default::default(), &["a", "b"], &mut Default::default()).unwrap();
        let before = with(&[("c/a.yaml", ""), ("c/b.yaml", "frozen: true")]);
        let (fleet, id) = (&with(clusters), UnitId::new("all"));
        let unit = &fleet.units[&id];
        assert!(may_hold_clusters(fleet, unit));
        let shared = SharedPlan { plan: &plan, unit, fleet, head: fleet, before: Some((&before, &before.units[&id])) };
        format!(
            "{:?} {}",
            shared.needs_consent(),
            shared.frozen_cluster(Moment(1)).map_or("-", |cluster| cluster.id.as_str())
        )
    }

    #[test]
    fn a_delete_needs_consent_only_while_a_cluster_leaves() {
        let frozen = ("c/b.yaml", "frozen: true");
        assert_eq!(judged(&[frozen], &[("delete", "x.y[0]")]), r#"["x.y[0]"] -"#);
        assert_eq!(judged(&[("c/a.yaml", ""), frozen], &[("delete", "x.y[0]")]), "[] -");
    }

    #[test]
    fn a_frozen_cluster_is_not_changed_and_the_others_are() {
        let both = |b| [("c/a.yaml", "size: 2"), ("c/b.yaml", b)];
        let (a, b) = (r#"x.y["a"]"#, r#"x.y["b"]"#);
        assert_eq!(judged(&both("frozen: true"), &[("update", a), ("no-op", b)]), "[] -");
        assert_eq!(judged(&both("frozen: true"), &[("update", a), ("update", b)]), "[] b");
        assert_eq!(judged(&both("frozen: true"), &[("update", "x.y[0]")]), "[] -");
        assert_eq!(judged(&both("{frozen: true, size: 2}"), &[("update", "x.y[1]")]), "[] b");
        assert_eq!(judged(&[("c/a.yaml", "")], &[("delete", "x.y[1]")]), r#"["x.y[1]"] b"#);
    }
}
