use super::{KEEPS_PLAN, connected, record_plan};
use crate::support::{Ran, Repo, assert_has, assert_lacks, team::Team};

const PASSWORD: &str = "Zq81xK4mPw77";
const PROVIDERS: &str = r#"
terraform {
  backend "local" {}
}
variable "host" { default = "https://127.0.0.1:6443" }
provider "kubernetes" {
  host     = var.host
  token    = "made-up-admin-token"
  insecure = true
}
provider "helm" {
  kubernetes = { host = var.host, token = "made-up-admin-token", insecure = true }
}
"#;
const SHOP: &str = r#"
variable "password" { sensitive = true }
locals {
  replicas = 1

  tag = "v1"
}
resource "helm_release" "web" {
  name   = "web"
  chart  = "../chart"
  values = [yamlencode({ replicas = local.replicas, port = 80, tag = local.tag })]
}
resource "helm_release" "metrics" {
  name   = "metrics"
  chart  = "../chart"
  values = [yamlencode({ replicas = 3, password = var.password })]
}
resource "kubernetes_secret_v1" "database" {
  metadata { name = "database" }
  data = { user = "payments", tls = "false", password = var.password }
}
resource "kubernetes_manifest" "version" {
  manifest = { apiVersion = "v1", kind = "ConfigMap", metadata = { name = "version", namespace = "default" }, data = { tag = local.tag } }
}
resource "kubernetes_config_map_v1" "team" {
  for_each = toset(["payments", "search"])
  metadata { name = "team-${each.key}" }
}
"#;

fn with_addons(code: &str) -> Repo {
    let config = format!(
        "version: 1\nexternal_vars: [password]\nstacks: [{{path: addons, backend: {{path: '{{{{ env.FLEET_STATE }}}}/addons.tfstate'}}, {KEEPS_PLAN}}}]\n"
    );
    let template = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: {{ .Release.Name }}}\ndata: {values: {{ toJson .Values | quote }}}\n";
    let mut repo = connected(Repo::of(&[
        ("fleetrun.yaml", &config),
        ("addons/providers.tf", PROVIDERS),
        ("addons/main.tf", code),
        (
            "chart/Chart.yaml",
            "apiVersion: v2\nname: app\nversion: 1.0.0\n",
        ),
        ("chart/templates/values.yaml", template),
    ]));
    repo.set("TF_VAR_password", PASSWORD);
    repo
}

#[track_caller]
fn kubectl(repo: &Repo, context: &str, line: &str) -> String {
    let ran = repo
        .command("kubectl")
        .args(["--context", context])
        .args(line.split(' '))
        .output();
    Ran::from(ran.unwrap()).exits(0).stdout
}

#[test]
#[ignore = "needs the servers of scripts/test-real"]
fn the_example_builds_a_kind_and_its_objects_on_each_context() {
    let mut repo = connected(Repo::empty());
    repo.run("init --example kubeconfig-addons").exits(0);
    repo.commit();
    repo.set("KUBE_TOKEN", "made-up-reader-token");
    let planned = repo.run("plan --format markdown").exits(0).stdout;
    assert_has(
        &planned,
        &[
            "2 units deferred",
            "Cannot be planned yet",
            "CRD may not be installed",
        ],
    );
    repo.env.remove("KUBE_TOKEN");
    repo.run("apply --yes").exits(0);

    repo.replace("clusters/_defaults.yaml", "  search: {tier: silver}\n", "");
    repo.append(
        "clusters/prod/prod-01/cluster.yaml",
        "greeter: {greeting: welcome}\n",
    );
    repo.commit();
    assert_has(
        &repo.run("plan").exits(0).stdout,
        &["manifest.metadata.name: \"search\""],
    );
    repo.run("apply --yes").exits(0);
    for (context, greeting) in [("staging", "hello"), ("prod", "welcome")] {
        assert_eq!(
            kubectl(&repo, context, "get teams -o jsonpath={..name}"),
            "payments"
        );
        assert_eq!(
            kubectl(
                &repo,
                context,
                "get -n platform configmap greeter -o jsonpath={.data.greeting}"
            ),
            greeting
        );
    }
}

#[test]
#[ignore = "needs the servers of scripts/test-real"]
fn two_pull_requests_on_one_release_are_readable_and_both_land() {
    let team = Team::adopt(with_addons(SHOP), "").recorded();
    let first = team.propose(|repo| repo.replace("addons/main.tf", "replicas = 1", "replicas = 3"));
    record_plan(&team.repo, "helm-first");
    let second = team.propose(|repo| {
        repo.replace("addons/main.tf", "tag = \"v1\"", "tag = \"v2\"");
        repo.replace("addons/main.tf", "\"payments\", \"search\"", "\"search\"");
    });
    record_plan(&team.repo, "helm-second");
    team.merge(first);
    let applied = team.merge(second).in_one_job().exits(0).all();
    record_plan(&team.repo, "helm-both");

    let values = kubectl(
        &team.repo,
        "staging",
        "get configmap web -o jsonpath={.data.values}",
    );
    assert_eq!(values, r#"{"port":80,"replicas":3,"tag":"v2"}"#);
    assert_has(&applied, &["\"replicas\": 3", "team-payments"]);
    assert_lacks(&(applied + &team.ledger_history()), &[PASSWORD]);
}

#[test]
#[ignore = "needs the servers of scripts/test-real"]
fn a_release_stays_in_the_state_while_its_cluster_is_down_and_comes_back_once_uninstalled() {
    let mut repo = with_addons(
        "resource \"helm_release\" \"alone\" {\n  name  = \"alone\"\n  chart = \"../chart\"\n}\n",
    );
    repo.run("apply --yes").exits(0);
    repo.set("TF_VAR_host", "https://127.0.0.1:1");
    repo.run("apply --yes").exits(1);
    assert_has(&repo.states().concat(), &["first_deployed"]);

    repo.write("addons/main.tf", "");
    repo.run("plan").exits(0);
    record_plan(&repo, "helm-unreachable");
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["helm_release.alone seems to be gone"],
    );
    assert_has(&repo.states().concat(), &["first_deployed"]);

    repo.git(&["checkout", "."]);
    repo.set("TF_VAR_host", "https://127.0.0.1:6443");
    kubectl(
        &repo,
        "staging",
        "delete secret/sh.helm.release.v1.alone.v1 configmap/alone",
    );
    repo.run("apply --yes").exits(0);
    kubectl(&repo, "staging", "get configmap alone");
}
