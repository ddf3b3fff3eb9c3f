//! Docs, templates, and the errors of fleetrun.yaml.

use serde_json::{Value as Json, json};

use crate::support::{Repo, assert_has};

const CLUSTERS: &str = "version: 1\nclusters:\n  path: clusters/{env}/{name}/cluster.yaml\n  defaults: _defaults.yaml\n";

#[test]
fn the_preset_renders_the_reference_docs_and_refuses_the_rest() {
    let repo = Repo::fixture("loader");
    let expected: Json = serde_json::from_str(&repo.read("expected.json")).unwrap();
    for (cluster, doc) in expected.as_object().unwrap() {
        let ran = repo.run(&format!("render {cluster}"));
        match doc {
            Json::Null => assert_has(&ran.exits(2).stderr, &["error: clusters/", "fix: "]),
            doc => assert_eq!(ran.exits(0).json(), *doc, "{cluster}"),
        }
    }
}

#[test]
fn files_as_editors_save_them_read_like_clean_ones() {
    let repo = Repo::of(&[
        (
            "fleetrun.yaml",
            &format!("\u{feff}{}stages:\r\n", CLUSTERS.replace('\n', "\r\n")),
        ),
        (
            "clusters/_defaults.yaml",
            "\u{feff}size: 3\r\nnote: |\r\n  a\r\n  b\r\n",
        ),
        ("clusters/prod/_defaults.yaml", "# nothing yet\r\n"),
        ("clusters/prod/a/cluster.yaml", ""),
    ]);
    let doc = json!({"cluster": {"env": "prod", "name": "a"}, "size": 3, "note": "a\nb\n"});
    assert_eq!(repo.run("render prod/a").exits(0).json(), doc);
}

#[test]
fn every_bad_key_is_reported_at_once_with_its_line_and_a_suggestion() {
    let config = "version: 1\ntool: tofo\nstages:\n  a:\n    root: a\n    scope: fleet\n    need: [b]\n    needs: [aa]\nwavs: []\n";
    let stderr = Repo::of(&[("fleetrun.yaml", config)])
        .run("check")
        .exits(2)
        .stderr;
    assert_has(
        &stderr,
        &[
            "fleetrun.yaml:2: tool: unknown value `tofo`\n  fix: did you mean `tofu`?",
            "fleetrun.yaml:7: stages.a.need: unknown key `need`\n  fix: did you mean `needs`?",
            "fleetrun.yaml:8: stages.a.needs[0]: no stage is called `aa`\n  fix: did you mean `a`?",
            "fleetrun.yaml:9: wavs: unknown key `wavs`\n  fix: did you mean `waves`?",
        ],
    );
}

#[test]
fn a_broken_cluster_file_is_named_and_does_not_stop_another_cluster() {
    let repo = Repo::of(&[
        ("fleetrun.yaml", CLUSTERS),
        ("clusters/prod/good/cluster.yaml", "a: 1\n"),
        ("clusters/prod/twice/cluster.yaml", "a: 1\na: 2\n"),
        ("clusters/prod/list/cluster.yaml", "- a\n"),
    ]);
    repo.write("clusters/prod/latin/cluster.yaml", b"owner: Zo\xeb\n");
    repo.run("render prod/good").exits(0);
    assert_has(
        &repo.run("render twice").exits(2).stderr,
        &[
            "clusters/prod/twice/cluster.yaml:2: duplicate key `a`",
            "keep one",
        ],
    );
    assert_has(
        &repo.run("render prod/goof").exits(2).stderr,
        &["did you mean `prod/good`?"],
    );
    assert_has(
        &repo.run("check").exits(1).stdout,
        &[
            "list/cluster.yaml:1: holds a list",
            "latin/cluster.yaml:1: a value is not UTF-8",
            "3 errors",
        ],
    );
}

#[test]
fn a_template_that_reads_an_unset_value_names_it() {
    let config = format!(
        "{CLUSTERS}  derive:\n    fqdn: \"{{{{ cluster.name }}}}.{{{{ dns.domain }}}}\"\n    url: \"https://{{{{ fqdn }}}}\"\n"
    );
    let repo = Repo::of(&[
        ("fleetrun.yaml", &config),
        ("clusters/prod/a/cluster.yaml", "dns:\n  domian: x\n"),
    ]);
    assert_eq!(
        repo.run("render prod/a").exits(2).stderr,
        "error: clusters/prod/a/cluster.yaml:1: dns.domain: `dns.domain` is not set, and fleetrun.yaml:6: clusters.derive.fqdn reads it\n  \
         fix: set it, or did you mean `domian`?\n"
    );
}

#[test]
fn keys_beside_a_preset_extend_it() {
    let repo = Repo::small_fleet();
    repo.append("fleetrun.yaml", "clusters:\n  derive:\n    derived.dns_zone_fqdn: \"{{ cluster.name }}.own\"\n    derived.extra: \"{{ cidrhost(derived.networking.snet_aks_api_cidr, 4) }}\"\n");
    let derived = &repo.run("render aks-mgmt-01").exits(0).json()["derived"];
    assert_eq!(
        [
            &derived["cluster_domain"],
            &derived["extra"],
            &derived["keyvault_name"]
        ],
        ["aks-mgmt-01.own", "10.0.1.4", "kv-aks-mgmt-01"]
    );
}

#[test]
fn explain_shows_the_file_behind_each_value() {
    let explained = Repo::small_fleet()
        .run("render prod/eastus/aks-prod-01 --explain")
        .exits(0)
        .stdout;
    let origin = |key: &str| {
        explained
            .lines()
            .find(|line| line.starts_with(key))
            .unwrap()
            .split("# ")
            .nth(1)
            .unwrap()
    };
    assert_eq!(origin("kubernetes.version:"), "clusters/_defaults.yaml:2");
    assert_eq!(
        origin("kubernetes.sku_tier:"),
        "clusters/prod/_defaults.yaml:2"
    );
    assert_eq!(origin("fleet.acr.sku:"), "clusters/_fleet.yaml:6");
    assert_eq!(
        origin("cluster.env:"),
        "the path of clusters/prod/eastus/aks-prod-01/cluster.yaml"
    );
    assert!(origin("derived.keyvault_name:").starts_with("preset aks-fleet:"));
}

#[test]
fn a_project_may_lie_in_a_subfolder_or_outside_git() {
    let repo = Repo::of(&[
        ("infra/fleetrun.yaml", CLUSTERS),
        ("infra/clusters/prod/a/cluster.yaml", "a: 1\n"),
    ]);
    repo.run("-C infra/clusters/prod render prod/a").exits(0);
    assert_has(
        &repo.run("check").exits(2).stderr,
        &["fleetrun.yaml: not found", "-C DIR"],
    );
    repo.remove(".git");
    repo.run("-C infra render prod/a").exits(0);
    assert_has(
        &repo.run("-C infra affected --base main").exits(2).stderr,
        &["not in a git repository"],
    );
}

#[test]
fn the_published_schema_is_current() {
    let printed = Repo::empty().run("schema").exits(0).stdout;
    assert!(
        printed == include_str!("../../docs/fleetrun.schema.json"),
        "run `cargo run -- schema > docs/fleetrun.schema.json`"
    );
}
