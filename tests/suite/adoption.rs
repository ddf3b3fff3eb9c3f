//! The examples, and `init`.

use std::{fs, path::Path};

use itertools::Itertools;

use crate::support::{Ran, Repo, assert_has, assert_lacks, runner::ACTION, team::ROOT, tool};

fn example(name: &str) -> Repo {
    let repo = Repo::empty();
    repo.run(&format!("init --example {name}")).exits(0);
    repo.commit();
    repo
}

fn selected(repo: &Repo, file: &str, old: &str, new: &str) -> String {
    repo.selected_by(|| repo.replace(file, old, new)).join(" ")
}

#[test]
fn every_example_passes_check_and_actionlint_and_has_the_workflows_that_it_calls_for() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples");
    for folder in fs::read_dir(&examples).unwrap().map(Result::unwrap) {
        let name = folder.file_name().into_string().unwrap();
        let repo = example(&name);
        assert_has(&repo.run("check").exits(0).stdout, &["no problems"]);
        Ran::from(repo.command(tool("actionlint")).output().unwrap()).exits(0);
        Ran::from(
            repo.command("diff")
                .args(["-r", ".github"])
                .arg(folder.path().join(".github"))
                .output()
                .unwrap(),
        )
        .exits(0);
        assert_has(
            &repo.run(&format!("init --example {name}")).exits(2).stderr,
            &["exists, so nothing was written"],
        );
    }
}

#[test]
fn the_azure_roots_are_valid_and_pass_their_tests_on_rendered_docs() {
    let mut repo = example("aks-fleet");
    for (name, version) in [("azurerm", "4.74.0"), ("helm", "3.1.2")] {
        let folder = format!(
            "../mirror/registry.opentofu.org/hashicorp/{name}/{version}/{}",
            crate::support::platform()
        );
        let program = tool(&format!("terraform-provider-{name}"));
        repo.script(
            &format!("{folder}/terraform-provider-{name}_v{version}"),
            &format!("exec {} \"$@\"", program.display()),
        );
    }
    repo.write(
        "../cli.tfrc",
        format!(
            "provider_installation {{\n  filesystem_mirror {{ path = {:?} }}\n}}\n",
            repo.beside("mirror")
        ),
    );
    repo.set("TF_CLI_CONFIG_FILE", repo.beside("cli.tfrc").display());
    let [mgmt, prod] = ["mgmt/eastus/aks-mgmt-01", "prod/eastus/aks-prod-01"]
        .map(|id| repo.run(&format!("render {id}")).exits(0).stdout);
    let roots = [
        ("stages/0-fleet", vec![&prod]),
        ("stages/1-cluster", vec![&mgmt, &prod]),
        ("stages/2-kubernetes", vec![&prod]),
        ("bootstrap", vec![&prod]),
    ];
    for (root, docs) in roots {
        let tofu = |line: &str, doc: &str| {
            repo.write(
                &format!("terraform/{root}/doc.auto.tfvars.json"),
                format!("{{\"doc\": {doc}}}"),
            );
            let mut command = repo.command(tool("tofu"));
            Ran::from(
                command
                    .arg(format!("-chdir=terraform/{root}"))
                    .args(line.split(' '))
                    .output()
                    .unwrap(),
            )
            .exits(0)
        };
        tofu("init -backend=false -no-color", "{}");
        assert_lacks(&tofu("validate -no-color", "{}").stdout, &["Warning"]);
        for doc in &docs {
            assert_has(&tofu("test -no-color", doc).stdout, &["1 passed, 0 failed"]);
        }
    }
    repo.write(
        "../plan.json",
        r#"{"resource_changes": [{"address": "a", "type": "azurerm_kubernetes_cluster", "change": {"after": {}}}]}"#,
    );
    assert_has(
        &Ran::from(
            repo.command(tool("conftest"))
                .args(["test", "../plan.json"])
                .output()
                .unwrap(),
        )
        .exits(1)
        .stdout,
        &["private API server"],
    );
}

#[test]
fn terragrunt_environments_apply_in_order_under_their_wrapper_and_leave_dev_out() {
    let repo = example("terragrunt-envs");
    let applied = repo.run("apply --yes").exits(0);
    let done = applied.stderr.lines().filter_map(|line| {
        line.trim()
            .strip_prefix("applied deployment/")?
            .split(':')
            .next()
    });
    assert_eq!(
        done.collect_vec(),
        ["staging/cluster", "staging/dns", "prod/cluster", "prod/dns"]
    );
    assert_has(&applied.stdout, &["Configured the nodes of"]);
    assert_eq!(
        selected(
            &repo,
            "deployment/dev/cluster/clusters.auto.tfvars",
            "1.34",
            "1.35"
        ),
        ""
    );
    assert_eq!(
        selected(
            &repo,
            "deployment/prod/cluster/clusters.auto.tfvars",
            "nodes = 5",
            "nodes = 6"
        ),
        "deployment/prod/cluster"
    );
    assert_has(
        &repo.run("plan").exits(0).stdout,
        &["1 unit changes (1 to create"],
    );
}

#[test]
fn flat_variables_are_spread_to_their_layers_and_an_existing_cluster_skips_one() {
    let repo = example("flat-module");
    let applied = repo
        .run("apply --yes --only prod/* --jobs 1")
        .exits(0)
        .stderr;
    let done = applied
        .lines()
        .filter_map(|line| {
            line.trim()
                .strip_prefix("applied prod/")?
                .split(": ")
                .next()
        })
        .join(" ");
    let layers = "legacy:rbac legacy:node-groups legacy:core-config prod-01:cluster prod-01:rbac prod-01:node-groups prod-01:core-config";
    assert_eq!(done, layers);
    let file = "clusters/prod/prod-01/cluster.yaml";
    let affected = repo.affected_by(|| repo.replace(file, "[support]", "[support, audit]"));
    assert_eq!(affected.selected(), ["prod/prod-01:rbac"]);
    assert_has(
        &affected.reasons("prod/prod-01:rbac")[0],
        &[file, "inputs.viewer_groups"],
    );
    assert_has(
        &repo.run("plan --only prod/prod-01:rbac").exits(0).stdout,
        &["1 unit changes (1 to create"],
    );

    repo.replace(file, "min_capacity: 0", "min_capacity: 4");
    repo.append(
        file,
        "  cni: kubenet\n  ingres_replicas: 2\n  private_api: [yes]\n",
    );
    let problems = [
        "must divide evenly",
        "inputs.cni is immutable",
        "did you mean `ingress_replicas`?",
        "var.private_api",
    ];
    assert_has(&repo.run("check --base HEAD").exits(1).stdout, &problems);
    repo.replace(
        "fleetrun.yaml",
        "not inputs.use_existing_cluster",
        "inputs.is_nwe",
    );
    repo.append(file, "frozen: no\n");
    assert_has(
        &repo.run("check").exits(1).stdout,
        &[
            "no cluster has `inputs.is_nwe`",
            "frozen: this is a text, which counts as true",
        ],
    );
}

#[test]
fn clusters_in_one_state_each_get_their_own_kubeconfig_and_the_comment_speaks_per_cluster() {
    let repo = example("one-state");
    repo.run("apply --yes").exits(0);
    let state = repo.read("../home/.local/state/fleetrun-one-state/bravo.tfstate");
    assert_has(&state, &["https://bravo."]);
    assert_lacks(&state, &["alpha", "charlie"]);
    repo.replace("clusters/_defaults.yaml", "1.34", "1.35");
    let comment = repo.run("plan --format markdown").exits(0).stdout;
    assert_has(
        &comment,
        &[
            "3 clusters get this change",
            "`clusters[\"alpha\"]`",
            "\"1.34\" → \"1.35\"",
            "3 dependent units skipped",
        ],
    );
}

#[test]
fn init_finds_every_unit_of_both_layouts_and_overwrites_nothing() {
    for fixture in ["clusters", "terragrunt"] {
        let repo = Repo::fixture(fixture);
        let graph = repo.run("graph --format json").exits(0).json();
        let needs = |graph: &serde_json::Value| {
            graph["units"]
                .as_array()
                .unwrap()
                .iter()
                .map(|unit| (unit["id"].clone(), unit["needs"].clone()))
                .collect_vec()
        };
        repo.remove("fleetrun.yaml");
        repo.write(".github/workflows/fleetrun-apply.yml", "mine");
        repo.git(&["remote", "add", "origin", "git@github.com:acme/fleet.git"]);
        let said = repo.run(&format!("init --action {ACTION}")).exits(0).stdout;
        assert_has(
            &said,
            &[
                "Wrote .github/workflows/fleetrun-plan.yml",
                "repo:acme/fleet:environment:fleet-prod  (applies)",
                "repo:acme/fleet:environment:fleet-prod-plan",
            ],
        );
        assert_eq!(
            needs(&repo.run("graph --format json").exits(0).json()),
            needs(&graph)
        );
        assert_eq!(repo.read(".github/workflows/fleetrun-apply.yml"), "mine");
        assert_has(
            &repo.run("check").exits(0).stdout,
            &["0 errors", "to_confirm[0]"],
        );
        assert_eq!(
            repo.read("fleetrun.yaml").contains("path: FILL-IN"),
            fixture == "clusters"
        );
        assert_has(&repo.run("init").exits(0).stdout, &["Kept fleetrun.yaml"]);
    }
}

#[test]
fn init_finds_plain_roots_and_says_what_to_do_in_an_empty_folder() {
    let repo = Repo::empty();
    assert_has(&repo.run("init").exits(2).stderr, &["init --example demo"]);
    assert_has(
        &repo.run("init --example flat").exits(2).stderr,
        &["flat-module"],
    );
    for root in ["live/prod/dns", "live/dev/dns", "global iam"] {
        repo.write(&format!("{root}/main.tf"), ROOT);
    }
    repo.write("modules/m/main.tf", "");
    repo.run("init").exits(0);
    let waves = repo.run("graph --format json").exits(0).field("wave");
    assert_eq!(
        waves
            .iter()
            .map(|(id, wave)| format!("{id}={wave}"))
            .join(" "),
        "global iam=shared live/dev/dns=dev live/prod/dns=prod"
    );
    assert_has(
        &repo.run("completions zsh").exits(0).stdout,
        &["FLEETRUN_COMPLETE"],
    );
}

#[test]
fn a_cluster_that_was_applied_before_any_commit_can_still_be_destroyed() {
    let repo = Repo::empty();
    repo.run("init --example flat-module").exits(0);
    repo.run("apply --yes --only prod/legacy:rbac").exits(0);
    repo.commit();
    repo.remove("clusters/prod/legacy");
    repo.commit();
    assert_eq!(
        repo.statuses("apply --yes --allow-destroy --only legacy", 0)["prod/legacy:rbac"],
        "destroyed"
    );
}
