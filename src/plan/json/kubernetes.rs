//! What is particular to the plans of the kubernetes and helm providers.

use super::schema::JsonPlan;
use crate::model::plan::{AttributeEdit, Delta};

/// The provider repeats `manifest` in `object`, where it adds all the fields that the server will fill in.
pub fn show_manifest_once(edits: &mut Vec<AttributeEdit>) {
    let written: Vec<String> = edits
        .iter()
        .filter_map(|edit| Some(format!("object{}", edit.path.strip_prefix("manifest")?)))
        .collect();
    edits.retain(|edit| {
        let is_filled_in =
            edit.path.starts_with("object") && edit.delta == Delta::Unknown && !written.is_empty();
        edit.forces_replacement || !(is_filled_in || written.contains(&edit.path))
    });
}

/// The helm provider takes a release that it cannot reach for gone. If the plan does not install that release again,
/// then its apply succeeds without a word to the cluster, and the state loses a release that still runs. Another object
/// of the same module that was refreshed shows that the cluster answers.
pub fn releases_dropped_unseen(raw: &JsonPlan) -> Vec<String> {
    let planned = || raw.resource_changes.iter().flatten();
    let answers = |module: &Option<String>| {
        planned().any(|entry| {
            let is_in_a_cluster =
                entry.kind == "helm_release" || entry.kind.starts_with("kubernetes_");
            is_in_a_cluster && entry.module_address == *module && !entry.change.before.is_null()
        })
    };
    let is_installed = |address: &str| {
        planned().any(|entry| entry.address == address && entry.change.actions == ["create"])
    };
    raw.vanished()
        .filter(|entry| {
            entry.kind == "helm_release"
                && !is_installed(&entry.address)
                && !answers(&entry.module_address)
        })
        .map(|entry| entry.address.clone())
        .collect()
}
