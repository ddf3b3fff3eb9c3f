//! If origin has the ledger's branch, every command uses that, also while origin is out of reach.

use std::{fs, process::Stdio};

use crate::support::{
    Ran, Repo, assert_has,
    team::Team,
    things::{CLUSTERS, THING},
    wait_until,
};

fn resize(size: u32) -> impl FnOnce(&Repo) {
    move |repo| repo.write("prod/terraform.tfvars", format!("size = {size}\n"))
}

/// Runs `work` while origin is out of reach.
fn without_origin(team: &Team, work: impl FnOnce()) {
    let [origin, away] = ["origin.git", "away"].map(|name| team.repo.beside(name));
    fs::rename(&origin, &away).unwrap();
    work();
    fs::rename(&away, &origin).unwrap();
}

#[test]
fn a_pause_without_a_flag_stops_actions() {
    let team = Team::with_two_waves();
    team.repo
        .run("rollout pause prod --reason incident")
        .exits(0);
    assert_has(
        &team.land(resize(2)).in_one_job().exits(0).stdout,
        &["was paused by"],
    );
    assert_eq!(team.repo.status_line("status", 0), "current behind");
}

#[test]
fn a_plain_apply_needs_a_reason_the_tip_of_main_and_no_other_code() {
    let team = Team::with_two_waves();
    let repo = &team.repo;
    team.land(resize(2)).in_one_job().exits(0);
    assert_has(&repo.run("apply --yes").exits(2).stderr, &["--reason"]);
    repo.git(&["switch", "--quiet", "--detach", "main~"]);
    assert_has(
        &repo.run("apply --yes --reason old").exits(2).stderr,
        &["only what is on main is applied"],
    );

    team.push(resize(3));
    repo.write(".git/info/exclude", "override.tf\n");
    repo.write(
        "prod/override.tf",
        "variable \"zone\" { default = \"trial\" }\n",
    );
    assert_has(
        &repo.run("apply --yes --reason now").exits(2).stderr,
        &["code that git ignores", "prod/override.tf"],
    );
    repo.remove("prod/override.tf");
    repo.run("apply --yes --reason now").exits(0);
    assert_eq!(team.status(), ["dev current", "prod current"]);
}

#[test]
fn without_origin_main_is_applied_on_the_last_copy_and_a_pause_fails() {
    let team = Team::with_two_waves();
    let repo = &team.repo;
    team.push(resize(2));
    repo.run("status").exits(0);
    without_origin(&team, || {
        assert_has(
            &repo.run("status").exits(0).all(),
            &["out of reach", "last copy, which is", "1 behind"],
        );
        assert_has(
            &repo.run("rollout pause --reason incident").exits(2).stderr,
            &["nothing has changed"],
        );
        repo.run("apply --yes --reason outage").exits(0);
        assert_eq!(repo.status_line("status", 0), "current current");
    });
    assert_has(
        &repo.run("log").exits(0).all(),
        &["Sent to origin's ledger", "outage"],
    );
    repo.remove(".fleetrun");
    assert_eq!(team.status(), ["dev current", "prod current"]);
    assert_eq!(
        repo.run("log prod")
            .exits(0)
            .stdout
            .matches("outage")
            .count(),
        1
    );
}

#[test]
fn a_fix_without_origin_is_sent_later_and_keeps_what_actions_did_meanwhile() {
    let team = Team::with_two_waves();
    let repo = &team.repo;
    // This checkout has never run fleetrun, so all that it has is what git has fetched.
    repo.git(&["fetch", "--quiet"]);
    without_origin(&team, || {
        let fix = "prod -- apply -auto-approve -var zone=hotfix";
        assert_has(
            &repo.run(&format!("exec {fix}")).exits(2).stderr,
            &["--reason"],
        );
        repo.run(&format!("exec --reason outage {fix}")).exits(0);
    });
    team.land(|repo| repo.write("dev/terraform.tfvars", "size = 2\n"))
        .in_one_job()
        .exits(0);
    assert_eq!(team.status(), ["dev current", "prod behind"]);
    assert_has(
        &team.push_run().in_one_job().exits(1).stdout,
        &["only a review made since counts"],
    );
    assert_eq!(team.input("prod", "pool")["zone"], "hotfix");
}

#[test]
fn exec_does_not_wait_for_a_soak_and_the_apply_goes_on_after_it() {
    let repo = Repo::promoting("per-change", "", "batches: [1, 100%], soak: 1h");
    repo.set_default("release", 2);
    let log = fs::File::create(repo.beside("log")).unwrap();
    let apply = repo
        .fleetrun(&["apply", "--yes"])
        .stdout(Stdio::piped())
        .stderr(log)
        .spawn()
        .unwrap();
    wait_until("the canary soaks", || {
        repo.read("../log").contains("before the next batch")
    });
    assert_eq!(
        repo.run("exec prod/a:s -- output -raw live")
            .exits(0)
            .stdout,
        "2/1"
    );
    repo.run("rollout promote prod --reason fine").exits(0);
    Ran::from(apply.wait_with_output().unwrap()).exits(0);
    assert_eq!(repo.live(), "2/1 2/1 2/1");
}

#[test]
fn a_unit_is_due_when_an_input_from_outside_git_is_seen_to_differ() {
    let repo = Repo::with_clusters(&["a"], THING);
    repo.write(
        "fleetrun.yaml",
        CLUSTERS.replace("{{ label }}", "{{ vars.NAME }}"),
    );
    repo.write(".gitignore", "*.auto.tfvars\n");
    repo.commit();
    repo.run("apply --yes --var NAME=one").exits(0);
    assert_eq!(repo.status_line("status", 0), "current");
    assert_has(
        &repo.run("apply --yes --var NAME=two").exits(0).stdout,
        &["vars.NAME has changed"],
    );
    assert_eq!(repo.events("made"), ["one", "two"]);

    repo.write("root/secrets.auto.tfvars", "size = 2\n");
    assert_has(
        &repo.run("why a:main").exits(0).stdout,
        &["root/secrets.auto.tfvars has changed"],
    );
}

#[test]
fn a_canary_whose_run_was_killed_still_soaks() {
    let repo = Repo::promoting("per-change", "", "batches: [1, 100%], soak: 1h");
    let verify = "test $FLEETRUN_WAVE = staging || test ! -e ~/pid || kill -9 $(cat ~/pid)";
    repo.replace(
        "fleetrun.yaml",
        "    root: tf\n",
        &format!("    root: tf\n    verify: {verify}\n"),
    );
    repo.set_default("release", 2);
    let mut doomed = repo.command("sh");
    doomed
        .args(["-c", "echo $$ >~/pid; exec \"$0\" apply --yes --no-wait"])
        .arg(&repo.binary)
        .output()
        .unwrap();
    repo.remove("../home/pid");
    repo.run("apply --yes --no-wait").exits(0);
    assert_eq!(repo.live(), "2/1 2/1 1/1");
}

#[test]
fn a_new_ledger_on_origin_does_not_leave_a_pause_behind() {
    let repo = Repo::with_clusters(&["a"], THING);
    repo.append("fleetrun.yaml", "waves: [{name: prod}]\n");
    repo.commit();
    repo.run("apply --yes").exits(0);
    repo.run("rollout pause prod --reason wait").exits(0);
    let team = Team::on_github(repo);
    let refused = team.repo.run("apply --yes --remote --reason down").exits(2);
    assert_has(&refused.stderr, &["origin has no ledger yet", "paused"]);
    team.repo.run("rollout resume prod").exits(0);
    team.repo.run("apply --yes --remote --reason down").exits(0);
}
