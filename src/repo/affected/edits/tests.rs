use super::*;
use crate::{model::id::UnitId, testing::fleet};

const CLUSTERS: &str = "version: 1
clusters:
  path: 'c/{name}.yaml'
  defaults: _defaults.yaml
  derive: {image: '{{ cluster.name }}:{{ release }}'}
stages: {s: {root: tf, vars: {text: 'TEXT'}, backend: {path: '{{ cluster.name }}'}}}";
const ROOT: &str = "variable \"text\" {}\nresource \"a\" \"old\" { x = var.text }\n";

fn edits(before: &[(&str, &str)], after: &[(&str, &str)], unit: &str) -> Vec<ValueChange> {
    let old = fleet(before);
    let new = fleet(&[before, after].concat());
    let id = UnitId::new(unit);
    EditFinder::new(&old, &new).between(&old.units[&id], &new.units[&id])
}

/// The edits of the cluster `a` or `b`, whose variable is made by `template`.
fn edits_of_cluster(template: &str, after: &[(&str, &str)], cluster: &str) -> Vec<ValueChange> {
    let config = CLUSTERS.replace("TEXT", template);
    let before = [
        ("fleetrun.yaml", config.as_str()),
        ("tf/main.tf", ROOT),
        ("c/_defaults.yaml", "{release: 1, unread: 1}"),
        ("c/a.yaml", "{}"),
        ("c/b.yaml", "{}"),
    ];
    edits(&before, after, &format!("{cluster}:s"))
}

#[test]
fn a_value_that_each_cluster_renders_in_its_own_way_is_one_edit() {
    for template in [
        "{{ release }}",
        "{{ cluster.name }}-{{ release }}",
        "{{ image }}",
    ] {
        let after = [("c/_defaults.yaml", "{release: 2, unread: 2}")];
        let [of_a, of_b] = ["a", "b"].map(|cluster| edits_of_cluster(template, &after, cluster));
        let found = of_a
            .iter()
            .map(|edit| (&edit.subject, edit.after.shown.as_deref()))
            .collect_vec();
        assert_eq!(
            found,
            [(&Subject::Setting(vec!["release".into()]), Some("2"))],
            "{template}"
        );
        assert_eq!(of_a, of_b, "{template}");
    }
}

#[test]
fn a_new_template_is_one_edit_for_all_clusters() {
    let config = CLUSTERS.replace("TEXT", "{{ cluster.name }}-new");
    let [of_a, of_b] = ["a", "b"]
        .map(|name| edits_of_cluster("{{ release }}", &[("fleetrun.yaml", &config)], name));
    assert_eq!(
        of_a[0].subject,
        Subject::Config(vec!["vars".into(), "text".into()])
    );
    assert_eq!(of_a, of_b);
}

#[test]
fn a_value_that_feeds_a_secret_is_not_shown() {
    let secret = ROOT.replace("{}", "{ sensitive = true }");
    let found = edits_of_cluster(
        "{{ release }}",
        &[("c/a.yaml", "release: hunter2"), ("tf/main.tf", &secret)],
        "a",
    );
    assert!(
        found.len() > 1 && found.iter().all(|edit| edit.after.shown.is_none()),
        "{found:?}"
    );
}

#[test]
fn the_same_argument_in_each_waves_copy_of_a_file_is_one_edit() {
    let config =
        "version: 1\nstacks: [{path: '{env}'}]\nwaves: [{name: dev, units: [dev]}, {name: prod}]";
    let root = |size: u8, version: u8| {
        format!(
            "terraform {{\n backend \"s3\" {{}}\n}}\nlocals {{\n size = {size}\n version = {version}\n}}\n"
        )
    };
    let dev = root(1, 1);
    let prod = root(9, 1);
    let new_dev = root(1, 2);
    let new_prod = root(9, 2);
    let before = [
        ("fleetrun.yaml", config),
        ("dev/main.tf", &dev),
        ("prod/main.tf", &prod),
    ];
    let after = [
        ("dev/main.tf", new_dev.as_str()),
        ("prod/main.tf", &new_prod),
    ];
    let [of_dev, of_prod] = ["dev", "prod"].map(|unit| edits(&before, &after, unit));
    let shared = of_dev
        .iter()
        .filter(|edit| of_prod.contains(edit))
        .map(|edit| &edit.subject)
        .collect_vec();
    assert_eq!(shared, [&Subject::Argument("locals.version".into())]);
}

#[test]
fn a_block_that_goes_with_its_change_is_obsolete() {
    let moved = "resource \"a\" \"new\" {}\nmoved {\n from = a.old\n to = a.new\n}\n";
    let imported = "resource \"a\" \"new\" {}\nimport {\n id = \"1\"\n to = a.new\n}\n";
    let fallback = "terraform {\n encryption {\n state {\n fallback {}\n }\n }\n}\n";
    for (before, after, expected) in [
        (moved, "resource \"a\" \"new\" {}", ShortHash::ABSENT),
        (moved, "resource \"a\" \"old\" {}", ShortHash::OBSOLETE),
        (moved, "resource \"a\" \"newer\" {}", ShortHash::ABSENT),
        (imported, "resource \"a\" \"new\" {}", ShortHash::ABSENT),
        (imported, "", ShortHash::OBSOLETE),
        (fallback, "", ShortHash::ABSENT),
    ] {
        let config = "version: 1\nstages: {s: {root: tf, scope: fleet}}";
        let found = edits(
            &[("fleetrun.yaml", config), ("tf/a.tf", before)],
            &[("tf/a.tf", after)],
            "s",
        );
        let block = found.iter().find(|edit| edit.subject.is_a_migration());
        assert_eq!(
            block.map(|edit| edit.after.hash),
            Some(expected),
            "{before} to {after}"
        );
    }
}

#[test]
fn an_argument_is_found_however_each_wave_wraps_it() {
    let config =
        "version: 1\nstacks: [{path: '{env}'}]\nwaves: [{name: dev, units: [dev]}, {name: prod}]";
    for (code, name, shown) in [
        (
            "locals { pools = [{ name = \"ENV\", version = \"VERSION\" }] }",
            "locals.pools.0.version",
            true,
        ),
        (
            "locals { all = merge({ a = \"ENV\" }, { version = \"VERSION\" }) }",
            "locals.all.version",
            true,
        ),
        (
            "module \"ENV\" {\n source = \"git::https://x/aks?ref=ENV\"\n pin = \"VERSION\"\n}",
            "module.aks.pin",
            false,
        ),
    ] {
        let root = |env, version| {
            let code = code.replace("ENV", env).replace("VERSION", version);
            format!("terraform {{\n backend \"s3\" {{}}\n}}\n{code}\n")
        };
        let [dev, prod] = ["dev", "prod"].map(|env| root(env, "1.30"));
        let [new_dev, new_prod] = ["dev", "prod"].map(|env| root(env, "1.31"));
        let before = [
            ("fleetrun.yaml", config),
            ("dev/main.tf", &dev),
            ("prod/main.tf", &prod),
        ];
        let after = [
            ("dev/main.tf", new_dev.as_str()),
            ("prod/main.tf", &new_prod),
        ];
        let [of_dev, of_prod] = ["dev", "prod"].map(|unit| edits(&before, &after, unit));
        let shared = of_dev.iter().filter(|edit| of_prod.contains(edit));
        let found = shared
            .map(|edit| (edit.subject.clone(), edit.after.shown.is_some()))
            .collect_vec();
        assert_eq!(found, [(Subject::Argument(name.into()), shown)]);
    }
}
