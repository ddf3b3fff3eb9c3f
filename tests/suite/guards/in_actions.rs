//! What would lose a state, or pass a reviewer by, on a runner.

use crate::support::{
    Pull, Ran, Repo, assert_has, assert_lacks,
    github::Environment,
    team::{ROOT, Team},
    things::{HttpBackend, STACKS, THING},
    tool,
};

#[test]
fn a_state_that_would_land_in_the_workspace_fails_the_plan() {
    let pull = Pull::open(Repo::of(&[("fleetrun.yaml", STACKS)]));
    pull.repo.write("live/a/main.tf", ROOT);
    pull.push();
    assert_has(
        &pull.run(1).exits(1).all(),
        &["its state would be kept in the job's workspace"],
    );
}

#[test]
fn a_remote_state_is_not_taken_for_a_local_one_under_a_wrapper_with_its_own_data_folder() {
    let backend = HttpBackend::start();
    let repo = Repo::on_http(&backend, &["a"]);
    repo.script("wrap", "TF_DATA_DIR=$HOME/data exec \"$@\"");
    repo.append("fleetrun.yaml", "wrapper: [./wrap]\n");
    let pull = Pull::open(repo);
    pull.repo.write("clusters/b/cluster.yaml", "label: b\n");
    pull.push();
    pull.run(1).exits(0);
    assert_has(&pull.github.only_comment(), &["1 unit changes"]);
}

#[test]
fn nothing_is_applied_without_the_key_or_behind_a_gate_without_reviewers() {
    let team = Team::with_two_waves();
    let run = team.land(|repo| repo.replace("dev/main.tf", "default = 1", "default = 2"));
    let without_key = Ran::from(run.job(&[("handoff-key", "")]).output().unwrap());
    assert_has(
        &without_key.exits(1).all(),
        &["there is no FLEETRUN_HANDOFF_KEY"],
    );

    team.github
        .state()
        .environments
        .insert("open".into(), Environment::default());
    let mut run = team.push(|repo| {
        repo.replace("fleetrun.yaml", "name: dev,", "name: dev, gate: open,");
        repo.run("workflows").exits(0);
    });
    assert_has(&run.prepare(1).all(), &["open", "reviewers"]);
    assert_eq!(
        (
            run.output("phase"),
            team.input("dev", "pool")["size"].clone()
        ),
        ("", 1.into())
    );
}

#[test]
fn the_script_that_a_setup_action_puts_in_the_tools_place_is_passed_by() {
    let mut repo = Repo::with_clusters(&["a"], THING);
    repo.link("../bin/tofu-bin", tool("tofu").to_str().unwrap());
    repo.script(
        "../bin/tofu",
        "echo '[command]tofu-bin'; tofu-bin \"$@\"; echo '::debug::stdout: twice'",
    );
    repo.set(
        "PATH",
        format!("{}:{}", repo.beside("bin").display(), repo.env["PATH"]),
    );
    let ran = repo.run("apply --yes -v").exits(0);
    assert_lacks(&ran.all(), &["::debug::"]);
    assert_eq!(repo.events("made"), ["a"]);
}

#[test]
fn a_review_from_before_a_fix_by_hand_does_not_undo_it() {
    for ledger_learns_of_it in [true, false] {
        let team = Team::with_two_waves();
        let number =
            team.propose(|repo| repo.replace("prod/main.tf", "default = \"a\"", "default = \"b\""));
        team.repo.git(&["switch", "--quiet", "main"]);
        if !ledger_learns_of_it {
            team.repo.git(&["remote", "rename", "origin", "hidden"]);
        }
        team.repo
            .run("exec prod -- apply -auto-approve -var zone=hotfix")
            .exits(0);
        if !ledger_learns_of_it {
            team.repo.git(&["remote", "rename", "hidden", "origin"]);
        }
        assert_has(
            &team.merge(number).in_one_job().exits(1).all(),
            &["only a review made since counts"],
        );
        assert_eq!(team.input("prod", "pool")["zone"], "hotfix");
    }
}

#[test]
fn a_change_that_failed_and_was_taken_back_by_hand_is_not_applied_again() {
    let team = Team::with_two_waves();
    team.repo.write("../state/broken", "");
    team.land(|repo| repo.write("prod/terraform.tfvars", "size = 2\n"))
        .in_one_job()
        .exits(1);
    team.repo.remove("../state/broken");
    team.repo
        .run("exec --remote prod -- apply -auto-approve -var size=1 -target terraform_data.pool")
        .exits(0);
    let report = team
        .land(|repo| repo.write("notes.md", ""))
        .in_one_job()
        .exits(1)
        .stdout;
    assert_has(
        &report,
        &["terraform_data.pool", "only a review made since counts"],
    );
    assert_eq!(team.input("prod", "pool")["size"], "1");
}
