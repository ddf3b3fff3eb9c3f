//! The values that each cluster really runs, which are not always those of its files.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{
        edit::Subject,
        id::UnitId,
        key::KeyPath,
        secret::{Scrub, Scrubber},
        value::Value,
    },
    repo::fleet::Fleet,
    rollout::{
        ledger::{Ledger, Record},
        status::{self, Row, UnitState},
    },
};

pub struct ClusterRow {
    pub id: String,
    /// The worst of its units.
    pub state: UnitState,
    /// `None` where the cluster has no such value, or has never been applied.
    pub values: Vec<Option<Value>>,
}

/// The settings that a commit under way gives a value which may be shown, the newest first.
pub fn settings_under_way(ledger: &Ledger) -> Vec<KeyPath> {
    let pending: BTreeSet<_> = ledger
        .units
        .values()
        .flat_map(Record::pending)
        .map(|change| change.commit)
        .collect();
    let mut paths = Vec::new();
    for seen in ledger
        .commits
        .iter()
        .rev()
        .filter(|seen| pending.contains(&seen.number))
    {
        for edit in seen.edits.iter().filter(|edit| edit.value.shown.is_some()) {
            if let Subject::Setting(keys) = &edit.subject {
                paths.push(KeyPath::from_iter(keys));
            }
        }
    }
    paths
}

/// `rows` have a column for each of `paths`. Where one unit of a cluster has yet to get an edit of a path, the cluster
/// counts as running that unit's value. A stage that does not read the path says nothing about it.
pub fn of_clusters(
    fleet: &Fleet,
    ledger: &Ledger,
    rows: &[Row],
    paths: &[KeyPath],
) -> Vec<ClusterRow> {
    let mut clusters = Vec::new();
    for (id, rows) in by_cluster(fleet, rows) {
        let applied: Vec<(&Row, &Record)> = rows
            .iter()
            .filter_map(|row| {
                Some((
                    *row,
                    ledger
                        .get(&row.id)
                        .filter(|record| record.applied.is_some())?,
                ))
            })
            .collect();
        let doc = applied
            .iter()
            .find_map(|(row, _)| Some(&fleet.units.get(&row.id)?.cluster.as_ref()?.doc));
        let mut values = Vec::new();
        for (column, path) in paths.iter().enumerate() {
            let lacking = applied
                .iter()
                .find(|(_, record)| may_lack_an_edit_of(ledger, record, path));
            values.push(match (lacking, doc) {
                (Some((row, _)), _) => row.columns[column].clone(),
                (None, Some(doc)) => doc.at(path).cloned(),
                (None, None) => applied
                    .first()
                    .and_then(|(row, _)| row.columns[column].clone()),
            });
        }
        let state = rows
            .iter()
            .map(|row| row.state)
            .min()
            .unwrap_or(UnitState::Current);
        clusters.push(ClusterRow {
            id: id.to_owned(),
            state,
            values,
        });
    }
    clusters
}

/// A cluster that is removed counts until it is destroyed.
fn by_cluster<'a>(fleet: &'a Fleet, rows: &'a [Row]) -> BTreeMap<&'a str, Vec<&'a Row>> {
    let cluster_of = |id: &'a UnitId| match fleet.units.get(id) {
        Some(unit) => Some(unit.cluster.as_ref()?.id.as_str()),
        None => Some(fleet.cluster_of_removed(id)).filter(|cluster| *cluster != id.as_str()),
    };
    let mut clusters: BTreeMap<&str, Vec<&Row>> = BTreeMap::new();
    for row in rows {
        if let Some(cluster) = cluster_of(&row.id) {
            clusters.entry(cluster).or_default().push(row);
        }
    }
    clusters
}

fn may_lack_an_edit_of(ledger: &Ledger, record: &Record, path: &KeyPath) -> bool {
    let mut edits = record
        .pending()
        .iter()
        .flat_map(|change| ledger.edits_of(change));
    edits.any(|(unit_edit, edit)| match &edit.subject {
        _ if !unit_edit.is_direct => false,
        Subject::Setting(keys) => keys.starts_with(path) || path.starts_with(keys),
        other => matches!(other, Subject::Commit(_)),
    })
}

/// The clusters that run each value of the first path, the most common value first.
pub fn by_value(clusters: &[ClusterRow]) -> Vec<(&Value, Vec<&str>)> {
    let mut groups: BTreeMap<String, (&Value, Vec<&str>)> = BTreeMap::new();
    for cluster in clusters {
        if let Some(Some(value)) = cluster.values.first() {
            let key = serde_json::json!(value).to_string();
            groups
                .entry(key)
                .or_insert((value, Vec::new()))
                .1
                .push(&cluster.id);
        }
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|(_, clusters)| std::cmp::Reverse(clusters.len()));
    groups
}

impl Scrub for ClusterRow {
    fn scrub(&mut self, scrubber: &Scrubber) {
        status::mask_secrets(&mut self.values, scrubber);
    }
}
