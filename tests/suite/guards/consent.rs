//! What is not destroyed or hurried without consent, and what not even with it.

use crate::support::{Repo, assert_has, things::THING};

const NO_DELETES: &str = r#"package main
import rego.v1
deny contains "nothing is deleted here" if {
  some change in input.resource_changes
  "delete" in change.change.actions
}
"#;

#[test]
fn a_freeze_and_a_policy_each_keep_a_removed_cluster() {
    let repo = Repo::with_clusters(&["a", "b"], THING);
    repo.append("clusters/a/cluster.yaml", "frozen: false\n");
    repo.commit();
    repo.run("apply --yes").exits(0);
    repo.replace("clusters/a/cluster.yaml", "false", "true");
    repo.commit();
    repo.run("apply --yes").exits(0);
    repo.remove("clusters/a");
    repo.commit();
    assert_has(&repo.run("apply --yes --allow-destroy").all(), &["frozen"]);

    repo.write("clusters/c/cluster.yaml", "label: c\nzone: far\nsize: 3\n");
    repo.remove("clusters/b");
    repo.write("policy/keep.rego", NO_DELETES);
    repo.append("fleetrun.yaml", "policies: [policy]\n");
    repo.commit();
    assert_has(
        &repo.run("apply --yes --allow-destroy").exits(1).stdout,
        &["nothing is deleted here"],
    );
    assert_eq!(repo.events("destroyed"), [""; 0]);
}

#[test]
fn an_edit_of_the_waves_that_takes_prod_past_a_bake_needs_consent() {
    let repo = Repo::promoting("per-change", "bake: 1h", "");
    repo.run("apply --yes").exits(0);
    repo.replace(
        "fleetrun.yaml",
        "cluster.env == 'staging'",
        "cluster.name != 'b'",
    );
    repo.set_default("release", 2);
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["has moved it past a bake, an approval or a freeze"],
    );
    assert_eq!(repo.live(), "2/1 1/1 1/1");
    repo.run("apply --yes --allow-destroy").exits(0);
    assert_eq!(repo.live(), "2/1 2/1 1/1");
}

#[test]
fn the_newest_policy_and_verify_hold_for_a_commit_that_has_baked() {
    let policy = |repo: &Repo| {
        repo.write(
            "policy/keep.rego",
            NO_DELETES.replace("if {", "if {\n  data.fleetrun.wave == \"prod\""),
        );
        repo.append("fleetrun.yaml", "policies: [policy]\n");
    };
    let verify = |repo: &Repo| {
        repo.script(
            "verify",
            "test \"$FLEETRUN_WAVE\" = staging || { echo prod is unwell >&2; exit 1; }",
        );
        repo.replace(
            "fleetrun.yaml",
            "    root: tf\n",
            "    root: tf\n    verify: ./verify\n",
        );
    };
    for (add_guard, refusal) in [
        (&policy as &dyn Fn(&Repo), "nothing is deleted here"),
        (&verify, "prod is unwell"),
    ] {
        let repo = Repo::promoting("per-change", "bake: 1h", "");
        let baked = repo.set_default("release", 2);
        repo.run("apply --yes").exits(0);
        repo.run("rollout promote prod --reason baked").exits(0);
        add_guard(&repo);
        repo.set_default("release", 3);
        assert_has(&repo.run("apply --yes").exits(1).all(), &[refusal, &baked]);
    }
}

#[test]
fn what_exec_has_imported_is_not_deleted_by_an_apply_that_nobody_reads() {
    let repo = Repo::with_clusters(&["a"], THING);
    repo.run("apply --yes").exits(0);
    repo.append("root/main.tf", "resource \"terraform_data\" \"found\" {}\n");
    repo.run("exec a:main -- import terraform_data.found pool-7")
        .exits(0);
    repo.git(&["restore", "root"]);
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["perhaps what was imported"],
    );
    assert_eq!(
        repo.status_line("apply --yes --allow-destroy", 0),
        "applied"
    );
}
