//! Problems that are found before any plan.

use crate::support::{Repo, assert_has, assert_lacks};

const PROD: &str = "clusters/prod/eastus/aks-prod-01/cluster.yaml";

#[test]
fn rules_uniqueness_and_immutability_are_reported_together() {
    let repo = Repo::fixture("clusters");
    repo.append("fleetrun.yaml", "immutable: [node_pools.*.vm_size]\nrules:\n  - assert: node_pools.system.min_count % (node_pools.system.zones | length) == 0\n    message: min_count must divide evenly\n");
    repo.commit();
    repo.replace(PROD, "subnet_slot: 0", "subnet_slot: \"01\"\nkubernetes: {version: 1.30}\nnode_pools:\n  system: {min_count: 4, vm_size: big}\n  gpu: {vm_size: new}");
    let stdout = repo.run("check --base main").exits(1).stdout;
    assert_has(
        &stdout,
        &[
            "cluster.yaml:5: networking.subnet_slot: 1 is also used by prod/eastus/aks-prod-03",
            "cluster.yaml:5: networking.subnet_slot: derived.networking.subnet_slot is immutable, and would change: 0 → 1",
            "cluster.yaml:6: kubernetes.version: kubernetes.version must be quoted",
            "cluster.yaml:8: node_pools.system.min_count: min_count must divide evenly",
            "node_pools.system.vm_size is immutable, and would change: Standard_D4s_v5 → big",
        ],
    );
    assert_lacks(&stdout, &["gpu"]);
    assert_lacks(&repo.run("check").exits(1).stdout, &["immutable"]);
    assert_has(
        &repo.run("plan --base main").exits(2).stderr,
        &["is immutable"],
    );
    assert!(repo.states().is_empty());
}

#[test]
fn a_broken_base_does_not_block_the_change_that_mends_it() {
    for broken in ["subnet_slot: 1", "subnet_slot: 99", "subnet_slot: ["] {
        let repo = Repo::fixture("clusters");
        repo.replace(PROD, "subnet_slot: 0", broken);
        repo.commit();
        repo.run("check").exits(1);
        repo.replace(PROD, broken, "subnet_slot: 7");
        repo.run("check --base main").exits(0);
    }
}

#[test]
fn an_order_that_cannot_be_run_is_refused() {
    let problems = |old: &str, new: &str| {
        let repo = Repo::small_fleet();
        repo.replace("fleetrun.yaml", old, new);
        repo.run("check").exits(1).stdout
    };
    assert_has(
        &problems("needs: [fleet]", "needs: [kubernetes]"),
        &["in a cycle: cluster → kubernetes → cluster"],
    );
    assert_has(
        &problems("cluster.env == 'prod'", "cluster.env == 'production'"),
        &["in no wave", "prod/eastus/aks-prod-01:cluster"],
    );
    let later = problems(
        "needs: [fleet]",
        "needs: [fleet, {stage: cluster, of: \"cluster.env == 'prod'\"}]",
    );
    assert_has(
        &later,
        &["wave `mgmt` needs a unit of the later wave `prod`"],
    );
    assert_has(
        &problems("{{ cluster.name }}.cluster", "{{ cluster.region }}.cluster"),
        &["resolve to one state", "aks-mgmt-01:cluster, prod/"],
    );
    assert_has(
        &problems("{{ cluster.name }}.kubernetes", "{{cluster.name}}.cluster"),
        &["resolve to one state", "aks-mgmt-01:cluster, mgmt/"],
    );
    assert_has(
        &problems(
            "needs: [cluster]",
            "needs: [cluster, {stage: cluster, of: 'cluster.name == this.nothing', as: x}]",
        ),
        &["`this.nothing` is not set"],
    );
}

#[test]
fn variables_are_checked_against_what_they_will_be_fed() {
    let config = r#"version: 1
external_vars: [from_wrapper]
clusters: {path: "c/{name}/cluster.yaml"}
stages:
  main:
    root: tf
    vars: {pool: "{{ pool }}", zones: "{{ zones }}", regoin: x, later: "{{ env.ANY }}"}
"#;
    let code = r#"variable "pool" {
  type = object({ size = string, min = number, max_count = optional(number, 3), taints = optional(list(string)) })
}
variable "zones" { type = list(number) }
variable "region" { default = "" }
variable "later" { type = map(bool) }
variable "unfed" {}
variable "from_wrapper" {}
variable "from_env" {}
variable "from_file" { type = bool }
"#;
    let cluster = "zones: [1, two]\npool:\n  min: \"3\"\n  max_cuont: 9\n  note: fine\n";
    let mut repo = Repo::of(&[
        ("fleetrun.yaml", config),
        ("tf/main.tf", code),
        ("tf/a.auto.tfvars", "from_file = []\n"),
        ("c/a/cluster.yaml", cluster),
    ]);
    repo.set("TF_VAR_from_env", "1");
    assert_has(
        &repo.run("check").exits(1).stdout,
        &[
            "c/a/cluster.yaml:1: zones[1]: var.zones[1] is a string, where a number is needed (tf/main.tf:4)",
            "c/a/cluster.yaml:2: pool.size: var.pool.size is required and not set",
            "c/a/cluster.yaml:4: pool.max_cuont: var.pool.max_cuont is not in the variable's type, so Terraform would drop it (tf/main.tf:1)\n  fix: did you mean `max_count`?",
            "fleetrun.yaml:7: stages.main.vars.regoin: tf declares no variable `regoin` (for a)\n  fix: did you mean `region`?",
            "tf/a.auto.tfvars:1: var.from_file is a list, where a bool is needed",
            "tf/main.tf:7: nothing feeds the required variable `unfed`",
            "warning: fleetrun.yaml:5: stages.main: a state is kept in the checkout",
            "6 errors, 1 warning",
        ],
    );
}

#[test]
fn what_is_probably_a_mistake_gets_a_warning() {
    let repo = Repo::small_fleet();
    for file in [
        "clusters/prod/eastus/new/cluster.yml",
        "clusters/prod/shallow/cluster.yaml",
    ] {
        repo.write(file, "");
    }
    repo.append(
        "terraform/stages/0-fleet/main.tf",
        "data \"terraform_remote_state\" \"other\" {}\n",
    );
    assert_has(
        &repo.run("check").exits(0).stdout,
        &[
            "new/cluster.yml: this file is not read",
            "reads another state",
            "0 errors, 3 warnings",
        ],
    );
}

#[test]
fn problems_come_as_json_too_and_one_that_clusters_share_comes_once() {
    let repo = Repo::fixture("clusters");
    repo.replace("clusters/_defaults.yaml", "\"1.30\"", "1.30");
    let problems = repo.run("check --format json").exits(1).json()["problems"].clone();
    assert_eq!(problems.as_array().unwrap().len(), 1);
    assert_eq!(
        (&problems[0]["file"], &problems[0]["line"]),
        (&"clusters/_defaults.yaml".into(), &2.into())
    );
    assert_eq!(problems[0]["subjects"].as_array().unwrap().len(), 7);
}
