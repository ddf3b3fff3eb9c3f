//! Which stages an edit selects, and why.

use crate::support::{Ran, Repo, assert_has};

const NOTHING: [&str; 0] = [];
const DEFAULTS: &str = "clusters/_defaults.yaml";
const CLUSTER_ROOT: &str = "terraform/stages/1-cluster";
const CLUSTERS: [&str; 2] = [
    "mgmt/eastus/aks-mgmt-01:cluster",
    "prod/eastus/aks-prod-01:cluster",
];
const KUBERNETES: [&str; 2] = [
    "mgmt/eastus/aks-mgmt-01:kubernetes",
    "prod/eastus/aks-prod-01:kubernetes",
];

#[test]
fn a_default_selects_the_stage_that_reads_it_and_lists_its_dependents() {
    let repo = Repo::small_fleet();
    let ran = repo.affected_by(|| repo.replace(DEFAULTS, "1.30", "1.31"));
    assert_eq!(ran.selected(), CLUSTERS);
    assert_eq!(ran.with("change", "downstream"), KUBERNETES);
    assert_eq!(
        ran.reasons(CLUSTERS[1]),
        ["clusters/_defaults.yaml: kubernetes.version 1.30 → 1.31"]
    );
    assert_eq!(
        ran.reasons(KUBERNETES[1]),
        ["needs aks_ca, aks_cluster_id, aks_host from prod/eastus/aks-prod-01:cluster"]
    );
    assert_eq!(
        repo.selected_by(|| repo.replace(DEFAULTS, "9.5.0", "9.6.0")),
        KUBERNETES
    );
    let ran =
        repo.affected_by(|| repo.append("clusters/prod/_defaults.yaml", "  version: \"1.32\"\n"));
    assert_eq!(
        ran.reasons(CLUSTERS[1]),
        ["clusters/prod/_defaults.yaml: kubernetes.version 1.31 → 1.32"]
    );
}

#[test]
fn spelling_overridden_defaults_and_unread_files_select_nothing() {
    let repo = Repo::small_fleet();
    let edits: [&dyn Fn(); 9] = [
        &|| {
            repo.replace(
                DEFAULTS,
                "  version: \"1.30\"\n  sku_tier: Standard",
                "  # note\n  sku_tier: 'Standard'\n  version: '1.30'",
            )
        },
        &|| repo.append("clusters/_fleet.yaml", "# note\n"),
        &|| repo.append(DEFAULTS, "owner: platform\n"),
        &|| repo.append(DEFAULTS, "networking: {subnet_slot: 9}\n"),
        &|| repo.append("README.md", "more\n"),
        &|| repo.append("terraform/modules/aks/README.md", "more\n"),
        &|| repo.append("terraform/modules/unused/main.tf", "# more\n"),
        &|| repo.append("clusters/_template/cluster.yaml", "more: 1\n"),
        &|| repo.replace("fleetrun.yaml", "parallel: 1", "parallel: 2 # faster"),
    ];
    for (number, edit) in edits.iter().enumerate() {
        assert_eq!(
            repo.affected_by(edit).field("change").len(),
            0,
            "edit {number}"
        );
    }
}

#[test]
fn an_address_space_selects_its_region_and_the_root_that_reads_the_file() {
    let repo = Repo::fixture("clusters");
    let ran =
        repo.affected_by(|| repo.replace("clusters/_fleet.yaml", "10.0.64.0/20", "10.9.64.0/20"));
    assert_eq!(
        ran.selected(),
        ["fleet", "prod/westeurope/aks-prod-02:cluster"]
    );
    assert_eq!(
        ran.reasons("prod/westeurope/aks-prod-02:cluster"),
        [
            "clusters/_fleet.yaml: networking.envs.prod.regions.westeurope.address_space [\"10.0.64.0/20\"] → [\"10.9.64.0/20\"], \
         so derived.networking.snet_aks_nodes_cidr 10.0.66.0/25 → 10.9.66.0/25"
        ]
    );
}

#[test]
fn any_other_use_of_a_variable_counts_all_of_it() {
    let repo = Repo::small_fleet();
    repo.selected_by(|| {
        repo.write(
            &format!("{CLUSTER_ROOT}/all.tf"),
            "locals {\n  team = lookup(var.doc, \"x\", null)\n}\n",
        )
    });
    assert_eq!(
        repo.selected_by(|| repo.append(DEFAULTS, "owner: platform\n")),
        CLUSTERS
    );
}

#[test]
fn a_module_two_calls_deep_selects_its_callers_with_the_chain() {
    let repo = Repo::small_fleet();
    let ran = repo.affected_by(|| {
        repo.replace(
            "terraform/modules/node-pool/main.tf",
            "AzureLinux",
            "Ubuntu",
        )
    });
    assert_eq!(ran.selected(), CLUSTERS);
    assert_eq!(
        ran.reasons(CLUSTERS[0]),
        [
            "terraform/modules/node-pool/main.tf: changed, through module.aks (terraform/modules/aks) → module.pool (terraform/modules/node-pool)"
        ]
    );
}

#[test]
fn what_the_tool_loads_from_a_root_selects_its_units() {
    let repo = Repo::small_fleet();
    let files = [
        (".terraform.lock.hcl", "# lock\n"),
        ("a.auto.tfvars", ""),
        ("terraform.tfvars.json", "{}"),
        ("b.tofu", ""),
        ("c.tf.json", "{}"),
        (".opentofu-version", "1.11.5"),
    ];
    for (name, text) in files {
        assert_eq!(
            repo.selected_by(|| repo.write(&format!("{CLUSTER_ROOT}/{name}"), text)),
            CLUSTERS,
            "{name}"
        );
    }
    for name in ["README.md", "prod.tfvars", "b.tf", "tests/a.tftest.hcl"] {
        assert_eq!(
            repo.selected_by(|| repo.write(&format!("{CLUSTER_ROOT}/{name}"), "")),
            NOTHING,
            "{name}"
        );
    }
    assert_eq!(
        repo.selected_by(|| repo.write(".tool-versions", "nodejs 22\n")),
        NOTHING
    );
    assert_eq!(
        repo.selected_by(|| repo.append(".tool-versions", "opentofu 1.11.5\n"))
            .len(),
        5
    );
}

#[test]
fn a_template_file_and_a_fileset_select_their_readers() {
    let repo = Repo::small_fleet();
    assert_eq!(
        repo.selected_by(|| repo.replace("terraform/templates/argocd.yaml.tftpl", "2", "3")),
        KUBERNETES
    );
    // The fleet stage lists the cluster files without reading them.
    assert_eq!(
        repo.selected_by(|| repo.append(
            "clusters/prod/eastus/aks-prod-01/cluster.yaml",
            "teams: [web]\n"
        )),
        [KUBERNETES[1]]
    );
    let ran = repo.affected_by(|| {
        repo.write(
            "clusters/prod/eastus/née 2/cluster.yaml",
            "networking: {subnet_slot: 5}\n",
        )
    });
    assert_eq!(
        ran.with("change", "added"),
        ["prod/eastus/née 2:cluster", "prod/eastus/née 2:kubernetes"]
    );
    assert_eq!(
        ran.reasons("fleet"),
        [
            "clusters/prod/eastus/née 2/cluster.yaml: added, through terraform_data.vault → fileset()"
        ]
    );
}

#[test]
fn a_path_built_from_the_doc_selects_only_the_cluster_that_it_belongs_to() {
    let repo = Repo::small_fleet();
    let code = "locals {\n  extra = file(\"${path.module}/../../../extra/${var.doc.cluster.name}.txt\")\n}\n";
    repo.selected_by(|| repo.write(&format!("{CLUSTER_ROOT}/extra.tf"), code));
    assert_eq!(
        repo.selected_by(|| repo.write("extra/aks-prod-01.txt", "x")),
        [CLUSTERS[1]]
    );
    assert_eq!(
        repo.selected_by(|| repo.write("extra/other.txt", "x")),
        NOTHING
    );
}

#[test]
fn run_time_templates_count_by_their_text_and_the_doc_but_not_the_environment() {
    let mut repo = Repo::small_fleet();
    let ran = repo.affected_by(|| {
        repo.replace(
            "fleetrun.yaml",
            "{{ cluster.name }}.kubernetes",
            "{{ cluster.resource_group }}.kubernetes",
        )
    });
    assert_eq!(
        ran.reasons(KUBERNETES[0]),
        ["fleetrun.yaml: stages.kubernetes.backend.path changed"]
    );
    repo.env.remove("FLEET_STATE");
    assert_eq!(
        repo.selected_by(|| repo.replace(
            "clusters/prod/eastus/aks-prod-01/cluster.yaml",
            "rg-aks",
            "rg-new"
        )),
        [KUBERNETES[1]]
    );
}

#[test]
fn one_file_among_four_thousand_is_found() {
    let repo = Repo::small_fleet();
    let edit = || {
        for number in 0..4000 {
            repo.write(&format!("docs/{number}.md"), "x");
        }
        repo.append("terraform/templates/argocd.yaml.tftpl", "x: 1\n");
    };
    assert_eq!(repo.selected_by(edit), KUBERNETES);
}

#[test]
fn a_moved_cluster_is_removed_and_added_with_a_warning() {
    let repo = Repo::small_fleet();
    let ran = repo.affected_by(|| {
        drop(repo.git(&[
            "mv",
            "clusters/prod/eastus/aks-prod-01",
            "clusters/prod/eastus/renamed",
        ]))
    });
    assert_eq!(ran.with("change", "removed"), [CLUSTERS[1], KUBERNETES[1]]);
    assert_eq!(
        ran.with("change", "added"),
        [
            "prod/eastus/renamed:cluster",
            "prod/eastus/renamed:kubernetes"
        ]
    );
    assert_has(
        &ran.stderr,
        &[
            "prod/eastus/aks-prod-01 seems to have moved to prod/eastus/renamed",
            "orphaned",
            "add `moved:",
        ],
    );
}

#[test]
fn the_base_is_where_the_branch_was_cut() {
    let repo = Repo::small_fleet();
    repo.git(&["branch", "topic"]);
    repo.replace(DEFAULTS, "1.30", "1.31");
    repo.commit();
    repo.git(&["switch", "--quiet", "topic"]);
    repo.replace(DEFAULTS, "9.5.0", "9.6.0");
    let before_force_push = repo.commit();
    assert_eq!(
        repo.run("affected --base main --format json")
            .exits(0)
            .selected(),
        KUBERNETES
    );
    repo.git(&["commit", "--quiet", "--amend", "--message", "reworded"]);
    assert_eq!(
        repo.run(&format!(
            "affected --base {before_force_push} --format json"
        ))
        .exits(0)
        .selected(),
        KUBERNETES
    );
}

#[test]
fn a_missing_base_is_an_error_that_says_what_to_set() {
    let repo = Repo::small_fleet();
    assert_has(
        &repo
            .run(&format!("affected --base {}", "0".repeat(40)))
            .exits(2)
            .stderr,
        &["new branch", "default branch"],
    );
    assert_has(
        &repo.run("affected --base nowhere").exits(2).stderr,
        &["`nowhere` is not in this repository"],
    );
    repo.git(&["switch", "--quiet", "--create", "topic"]);
    repo.commit();
    repo.git(&[
        "clone",
        "--quiet",
        "--depth=1",
        "--no-single-branch",
        &format!("file://{}", repo.path("").display()),
        "../shallow",
    ]);
    for base in ["HEAD~2", "origin/main~1"] {
        assert_has(
            &repo
                .run(&format!("-C ../shallow affected --base {base}"))
                .exits(2)
                .stderr,
            &["fetch-depth: 0"],
        );
    }
    repo.commit();
    repo.git(&[
        "clone",
        "--quiet",
        "--depth=1",
        "--no-single-branch",
        &format!("file://{}", repo.path("").display()),
        "../apart",
    ]);
    assert_has(
        &repo
            .run("-C ../apart affected --base origin/main")
            .exits(2)
            .stderr,
        &["no common ancestor", "fetch-depth: 0"],
    );
}

#[test]
fn a_broken_or_absent_base_selects_what_it_cannot_rule_out() {
    let repo = Repo::small_fleet();
    let after_breaking = |file: &str, broken: Option<&str>| -> Ran {
        let good = repo.read(file);
        broken.map_or_else(|| repo.remove(file), |text| repo.write(file, text));
        repo.commit();
        repo.affected_by(|| repo.write(file, good))
    };
    assert_eq!(
        after_breaking(
            "clusters/prod/eastus/aks-prod-01/cluster.yaml",
            Some("a: [")
        )
        .selected(),
        [CLUSTERS[1], KUBERNETES[1]]
    );
    assert_eq!(
        after_breaking("fleetrun.yaml", Some("a: ["))
            .with("change", "changed")
            .len(),
        5
    );
    assert_eq!(
        after_breaking("fleetrun.yaml", None)
            .with("change", "added")
            .len(),
        5
    );
}

#[test]
fn line_endings_that_git_converts_are_no_change() {
    let repo = Repo::small_fleet();
    repo.git(&["config", "core.autocrlf", "true"]);
    let file = format!("{CLUSTER_ROOT}/main.tf");
    repo.write(&file, repo.read(&file).replace('\n', "\r\n"));
    assert_eq!(
        repo.run("affected --base HEAD --format json")
            .exits(0)
            .selected(),
        NOTHING
    );
}
