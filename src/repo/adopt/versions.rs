//! Finds the Kubernetes versions in cluster docs, for `stepwise`.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{list, words};
use crate::{
    model::{key::KeyPath, value::Value},
    repo::fleet::Fleet,
};

const NAMES: [&str; 9] = [
    "kubernetes",
    "k8s",
    "k3s",
    "kube",
    "cluster",
    "orchestrator",
    "aks",
    "eks",
    "gke",
];

/// The YAML for those that the config does not have yet, or nothing.
pub fn stepwise_yaml(fleet: &Fleet) -> String {
    let mut paths = BTreeSet::new();
    for cluster in fleet.clusters.values() {
        add_versions(&KeyPath::default(), &cluster.doc, &mut paths);
    }
    let paths = paths
        .iter()
        .filter(|path| !fleet.config.is_stepwise(path))
        .map(KeyPath::to_string)
        .collect_vec();
    if paths.is_empty() {
        return String::new();
    }
    format!(
        "\n# Every cluster gets each of these versions in turn, and none skips a minor.\nstepwise:{}\n",
        list(&paths, 2)
    )
}

fn add_versions(path: &KeyPath, value: &Value, found: &mut BTreeSet<KeyPath>) {
    if value
        .as_str()
        .is_some_and(|text| is_a_kubernetes_version(path, text))
    {
        found.insert(path.clone());
    }
    // A path cannot name a key that has a dot.
    for (key, inner) in value.entries().filter(|(key, _)| !key.contains('.')) {
        add_versions(&path.child(key), inner, found);
    }
}

/// An add-on such as `cluster_autoscaler.version` follows Kubernetes' numbers, and may skip a minor or go back.
fn is_a_kubernetes_version(path: &[String], text: &str) -> bool {
    let minor = text
        .trim_start_matches('v')
        .strip_prefix("1.")
        .and_then(|rest| rest.split(['.', '-', '+']).next());
    let name = path.iter().tail(2).flat_map(|key| words(key)).join("");
    minor.is_some_and(|minor| minor.len() == 2 && minor.parse::<u8>().is_ok())
        && name
            .strip_suffix("version")
            .is_some_and(|rest| NAMES.iter().any(|name| rest.ends_with(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_known_by_its_name_and_its_value() {
        for (path, text, expected) in [
            ("kubernetes.version", "1.31", true),
            ("inputs.cluster_version", "1.31", true),
            ("k8sVersion", "v1.31.2", true),
            ("gke.version", "1.31.2-gke.100", true),
            ("kubernetes.version", "latest", false),
            ("cluster.version", "1.2", false),
            ("cluster_autoscaler.version", "1.31.0", false),
            ("kubernetes.ingress.chart_version", "1.19.0", false),
        ] {
            assert_eq!(
                is_a_kubernetes_version(&KeyPath::dotted(path), text),
                expected,
                "{path}: {text}"
            );
        }
    }
}
