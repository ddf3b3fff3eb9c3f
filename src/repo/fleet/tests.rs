use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;

use super::{Fleet, FleetCache};
use crate::{
    model::path::RepoPath,
    repo::{
        config::{Config, source::SourceFile},
        tree::Tree,
    },
};

const CONFIG: &str = "version: 1
clusters: {path: 'c/{name}/cluster.yaml', defaults: _defaults.yaml}
stages:
  net: {root: net, spread: settings, when: not (flat | default(false)), watch: ['extra/{name}.*'], ignore: [net/old.txt]}
  app: {root: app, vars: {size: '{{ size }}'}, needs: [net, {stage: net, of: cluster.name == this.peer, as: peer}]}
waves: [{name: early, when: size == 1, wrapper: [wrap]}, {name: late}]
";

/// Each file, with the contents that it may have. Any may also be absent.
const FILES: [(&str, &[&str]); 13] = [
    (
        "c/_defaults.yaml",
        &[
            "{size: 1, peer: a, settings: {zone: x}}",
            "{size: 2, peer: b, settings: {zone: y}}",
        ],
    ),
    ("c/a/cluster.yaml", &["{}", "size: 3", "flat: true", "["]),
    ("c/b/cluster.yaml", &["{}", "peer: c"]),
    ("c/c/cluster.yaml", &["{}", "settings: {zone: z}"]),
    (
        "net/main.tf",
        &[
            "variable \"zone\" {}\noutput \"id\" { value = var.zone }",
            "output \"o\" { value = file(\"old.txt\") }",
        ],
    ),
    ("net/old.txt", &["1", "2"]),
    (
        "app/main.tf",
        &[
            "variable \"id\" {}\nmodule \"m\" { source = \"../m\" }",
            "variable \"size\" {}\nlocals { a = file(\"${var.size}.txt\") }",
        ],
    ),
    ("app/1.txt", &["1", "2"]),
    ("app/terraform.tfvars", &["id = 1", "\nid = 1"]),
    (
        "m/main.tf",
        &[
            "",
            "locals {",
            "\nlocals {",
            "data \"terraform_remote_state\" \"a\" {}",
        ],
    ),
    ("extra/a.txt", &["1", "2"]),
    (".tool-versions", &["node 1", "tofu 1.9.0"]),
    ("wrap", &["1", "2"]),
];

fn described(fleet: &Fleet) -> String {
    let units = fleet.units.values().map(|unit| {
        let needs = unit
            .needs
            .iter()
            .map(|need| (&need.unit, &need.used))
            .collect_vec();
        let reads = [&unit.reads, &unit.ignored, &unit.code.reads];
        let places = unit
            .code
            .auto_variables
            .values()
            .map(|(_, place)| place)
            .collect_vec();
        let summary = (
            unit.fingerprint,
            unit.pins,
            unit.wave,
            unit.broken,
            serde_json::json!(unit.variables),
        );
        format!(
            "{} {summary:?} {needs:?} {reads:?} {places:?} {:?}",
            unit.id, unit.code.problems
        )
    });
    format!("{}\n{:?}", units.format("\n"), fleet.problems)
}

#[test]
fn a_fleet_that_takes_over_units_is_the_one_that_is_loaded_alone() {
    let config = Config::parse(
        &SourceFile::new("fleetrun.yaml", CONFIG),
        &RepoPath::default(),
    );
    let config = Arc::new(config.ok().unwrap());
    let cache = FleetCache::default();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut files: BTreeMap<&str, &str> = FILES
        .iter()
        .map(|(name, texts)| (*name, texts[0]))
        .collect();
    let mut earlier: Option<Fleet> = None;
    let mut shared = 0;
    for _ in 0..600 {
        let (name, texts) = FILES[rng.usize(..FILES.len())];
        match rng.usize(..6) {
            0 => files.remove(name),
            1 | 2 => files.insert(name, texts[0]),
            _ => files.insert(name, texts[rng.usize(..texts.len())]),
        };
        let tree = || Arc::new(Tree::of(&files.clone().into_iter().collect_vec()));
        let fleet = Fleet::load_after(earlier.as_ref(), &tree(), config.clone(), &cache);
        cache.clusters.drop_unused();
        assert_eq!(
            described(&fleet),
            described(&Fleet::load(
                &tree(),
                config.clone(),
                &FleetCache::default()
            )),
            "{files:?}"
        );
        shared += fleet
            .units
            .values()
            .filter(|unit| Arc::strong_count(&unit.0) > 1)
            .count();
        earlier = Some(fleet);
    }
    assert!(shared > 300, "{shared}");
}
