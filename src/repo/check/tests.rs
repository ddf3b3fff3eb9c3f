use itertools::Itertools;

use crate::testing::try_fleet;

const CONFIG: &str = "version: 1
clusters: {path: 'c/{env}/{name}/cluster.yaml', defaults: _defaults.yaml}
stages: {app: {root: app, vars: {doc: '{{ doc }}'}, backend: {key: '{{ cluster.name }}', bucket: b}, STAGE}}
";
const ROOT: &str = r#"terraform {
  backend "s3" {}
}
variable "doc" {}
module "m" { source = "./m" }
locals { read = [var.doc.size, var.doc.freezer] }
"#;

/// The errors of a fleet of one cluster, with more lines in fleetrun.yaml, more keys in its stage, and more files.
fn errors(config: &str, stage: &str, files: &[(&str, &str)]) -> String {
    let config = CONFIG.replace("STAGE", stage) + config;
    let usual = [
        ("fleetrun.yaml", config.as_str()),
        ("app/main.tf", ROOT),
        ("app/m/main.tf", r#"resource "aws_route53_zone" "main" {}"#),
        ("c/prod/a/cluster.yaml", "size: 1\npools: {apps: {disk: 1}}"),
    ];
    let problems = match try_fleet(&[&usual, files].concat()) {
        Ok(fleet) => super::all(&fleet, None, &Default::default()),
        Err(refusal) => refusal.0,
    };
    problems
        .iter()
        .filter(|problem| problem.is_error())
        .map(|problem| &problem.message)
        .join("\n")
}

#[track_caller]
fn expect(found: &str, expected: &str, input: &str) {
    assert!(
        found.contains(expected) && found.is_empty() == expected.is_empty(),
        "{input}: {found:?}"
    );
}

#[test]
fn a_key_of_a_wave_that_would_guard_nothing_is_an_error() {
    for (keys, expected) in [
        ("bake: 1h, health: ok", ""),
        ("batches: [1, 10%, 5, 100%], soak: 30m, health: ok", ""),
        ("health: ok", ""),
        ("soak: 1h", "`soak` has no effect"),
        ("batches: [100%], soak: 1h", "`soak` has no effect"),
        ("batches: [1, 1, 1]", "must grow"),
        ("batches: [50%, 2, 25%]", "must grow"),
        ("batches: [1, 100%, 5]", "must grow"),
        ("bake: 30M", "minutes or months"),
        ("bake: 1h 30M", "minutes or months"),
        ("bake: 30min", ""),
    ] {
        expect(
            &errors(
                &format!("waves: [{{name: a, {keys}}}, {{name: b}}]"),
                "",
                &[],
            ),
            expected,
            keys,
        );
    }
    expect(
        &errors("waves: [{name: a, bake: 1h}]", "", &[]),
        "on the last wave",
        "a bake at the end",
    );
}

#[test]
fn protect_and_immutable_must_be_able_to_match() {
    for (config, expected) in [
        (
            "protect: [aws_route53_zone, 'aws_iam_*', in_a_remote_module, '*']",
            "",
        ),
        ("protect: [aws_route53_zone.main]", "no resource type"),
        ("protect: ['module.m.*']", "no resource type"),
        ("protect: [main]", "no resource type"),
        ("protect: [aws_route53_zones]", "no resource has the type"),
        ("protect: [aws_route53]", "no resource has the type"),
        ("protect: ['aws_route53_zones*']", ""),
        ("immutable: [size, 'pools.*.disk']", ""),
        ("immutable: [sise]", "no cluster has `sise`"),
        ("immutable: ['pools.*.disc']", "no cluster has"),
        ("immutable: [doc.size]", "no cluster has"),
    ] {
        expect(&errors(config, "", &[]), expected, config);
    }
}

#[test]
fn a_near_miss_of_a_freeze_is_an_error_unless_the_key_is_read() {
    for (text, expected) in [
        ("frozen: true", ""),
        ("broken: true", ""),
        ("freezer: cold", ""),
        ("frozn: true", "freezes nothing"),
        ("Frozen: true", "freezes nothing"),
        ("freeze: true", "freezes nothing"),
        ("frozen_until: 2030-01-01", "freezes nothing"),
        ("change_freeze: true", "freezes nothing"),
        ("network: {frozen: true}", "freezes nothing"),
        ("cluster: {frozen: true}", "freezes nothing"),
    ] {
        expect(
            &errors("", "", &[("c/prod/_defaults.yaml", text)]),
            expected,
            text,
        );
    }
}

#[test]
fn a_near_miss_of_the_defaults_file_is_an_error() {
    for (name, expected) in [
        ("_defaults.yaml", ""),
        ("_fleet.yaml", ""),
        ("defaults.md", ""),
        ("_template/defaults.yaml", ""),
        ("a/helm/defaults.yaml", ""),
        ("_defaults.ymal", "not read as defaults"),
        ("_defaults", "not read as defaults"),
        ("_defaults.yaml.txt", "not read as defaults"),
        ("_defaults.yml", "not read as defaults"),
        ("_default.yaml", "not read as defaults"),
        ("defaults.yaml", "not read as defaults"),
        ("_Defualts.yaml", "not read as defaults"),
    ] {
        expect(
            &errors("", "", &[(&format!("c/prod/{name}"), "size: 2")]),
            expected,
            name,
        );
    }
}

#[test]
fn a_stage_that_would_get_other_values_than_meant_is_an_error() {
    for (stage, defaults, expected) in [
        ("spread: pols", "", "no cluster has `pols`"),
        ("when: mesh", "mesh: 'no'", "counts as true"),
        ("when: \"mesh != 'off'\"", "mesh: 'off'", ""),
    ] {
        expect(
            &errors("", stage, &[("c/_defaults.yaml", defaults)]),
            expected,
            stage,
        );
    }
}
