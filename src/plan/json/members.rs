//! Recognises a state that holds many clusters, one per instance key.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;

use super::schema;

const CLUSTER_WORDS: [&str; 8] = [
    "cluster", "aks", "eks", "gke", "k8s", "kube", "talos", "rke",
];
/// A module with at least this many instances is treated as one per cluster, whatever its name.
const MANY: usize = 5;

pub fn of(raw: &schema::JsonPlan, known: &[&str]) -> Vec<String> {
    let mut names: BTreeSet<&str> = known.iter().copied().collect();
    match raw
        .variables
        .as_ref()
        .and_then(|variables| variables.get("clusters"))
        .map(|variable| &variable.value)
    {
        Some(Json::Object(entries)) => names.extend(entries.keys().map(String::as_str)),
        Some(Json::Array(items)) => names.extend(
            items
                .iter()
                .filter_map(|item| item.as_str().or(item["name"].as_str())),
        ),
        _ => {}
    }
    let mut keys_by_owner: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for entry in raw.resource_changes.iter().flatten() {
        if let Some((owner, rest)) = entry.address.split_once("[\"")
            && let Some((key, _)) = rest.split_once("\"]")
        {
            keys_by_owner.entry(owner).or_default().insert(key);
        }
    }
    let mut members = BTreeSet::new();
    for (owner, keys) in keys_by_owner {
        let is_outermost = owner.matches('.').count() == 1;
        let is_module = owner.starts_with("module.");
        let is_cluster = if is_module {
            keys.len() >= MANY || CLUSTER_WORDS.iter().any(|word| owner.contains(word))
        } else {
            owner
                .split('.')
                .any(|part| part.ends_with("cluster") || part.ends_with("clusters"))
        };
        members.extend(
            keys.into_iter()
                .filter(|key| is_outermost && is_cluster || names.contains(key)),
        );
    }
    if members.len() < 2 {
        Vec::new()
    } else {
        members.into_iter().map(str::to_owned).collect()
    }
}
