use super::connected;
use crate::support::{Ran, Repo, assert_has, assert_lacks};

/// `entry` has the keys of the stage that say where a cluster's state is. The cluster `old` is applied, and `new` is not.
fn with_a_new_cluster(kind: &str, entry: &str) -> Repo {
    let config = format!(
        "version: 1\nclusters: {{path: 'clusters/{{name}}/cluster.yaml'}}\nstages:\n  app: {{root: app, {entry}}}\n"
    );
    let code = format!(
        "terraform {{\n  backend \"{kind}\" {{}}\n}}\nresource \"terraform_data\" \"app\" {{}}\n"
    );
    let mut repo = connected(Repo::of(&[
        ("fleetrun.yaml", &config),
        ("app/main.tf", &code),
        ("clusters/old/cluster.yaml", "{}"),
    ]));
    sign_in_to_postgres(&mut repo, "owner");
    repo.run("apply --yes").exits(0);
    repo.write("clusters/new/cluster.yaml", "{}");
    repo.commit();
    repo
}

fn sign_in_to_postgres(repo: &mut Repo, role: &str) {
    repo.set(
        "PG_CONN_STR",
        format!("postgres://{role}@127.0.0.1/postgres?sslmode=disable"),
    );
}

#[track_caller]
fn assert_plans(repo: &Repo) {
    let planned = repo.run("plan --all --format json").exits(0);
    assert_eq!(planned.unit("new:app")["counts"]["create"], 1);
    assert_eq!(planned.unit("old:app")["status"], "no-changes");
}

#[test]
#[ignore = "needs the servers of scripts/test-real"]
fn a_role_that_only_reads_plans_a_new_cluster_on_postgres() {
    for entry in [
        "backend: {schema_name: 'of_{{ cluster.name }}'}",
        "backend: {schema_name: of_all}, workspace: '{{ cluster.name }}'",
    ] {
        let mut repo = with_a_new_cluster("pg", entry);
        sign_in_to_postgres(&mut repo, "reader");
        assert_plans(&repo);
        sign_in_to_postgres(&mut repo, "nobody");
        assert_eq!(repo.statuses("plan", 1)["new:app"], "failed");
    }
}

#[test]
#[ignore = "needs the servers of scripts/test-real"]
fn many_workspaces_are_made_at_once_on_postgres() {
    let repo = with_a_new_cluster(
        "pg",
        "backend: {schema_name: crowded}, workspace: '{{ cluster.name }}'",
    );
    for number in 0..15 {
        repo.write(&format!("clusters/c{number}/cluster.yaml"), "{}");
    }
    let applied = repo.run("apply --yes --jobs 16 --format json").exits(0);
    assert_eq!(applied.with("status", "applied").len(), 16);
}

#[test]
#[ignore = "needs the servers of scripts/test-real"]
fn an_identity_that_only_reads_plans_a_new_cluster_on_kubernetes() {
    let backend = "backend: {secret_suffix: '{{ cluster.name }}', config_path: '{{ env.KUBECONFIG }}', config_context: prod}";
    let mut repo = with_a_new_cluster("kubernetes", backend);
    repo.set("KUBE_TOKEN", "made-up-reader-token");
    assert_plans(&repo);
    repo.set("KUBE_TOKEN", "a-token-that-nobody-has");
    assert_eq!(repo.statuses("plan", 1)["new:app"], "failed");
}

#[test]
#[ignore = "needs the servers of scripts/test-real"]
fn the_plan_of_a_new_workspace_writes_nothing_to_s3() {
    let entry = "backend: {bucket: states, key: app, use_path_style: true, use_lockfile: true}, workspace: '{{ cluster.name }}'";
    let repo = with_a_new_cluster("s3", entry);
    let keys = || {
        Ran::from(
            repo.command("curl")
                .args(["-s", "http://127.0.0.1:5000/states"])
                .output()
                .unwrap(),
        )
        .stdout
    };
    assert_plans(&repo);
    assert_lacks(&keys(), &["env:/new/"]);
    repo.run("apply --yes").exits(0);
    assert_has(&keys(), &["env:/new/app", "env:/old/app"]);
}
