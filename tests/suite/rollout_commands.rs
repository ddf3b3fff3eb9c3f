//! Pausing, resuming and promoting, and looking on while an apply runs.

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Ran, Repo, assert_has};

#[test]
fn a_pause_during_an_apply_lets_the_running_unit_finish_and_starts_no_other() {
    let repo = Repo::promoting("per-change", "", "");
    repo.set_default("release", 2);
    let apply = repo.apply_as_far_as("s");
    assert_eq!(repo.wave_states(), "running waiting");
    assert_has(
        &repo.run("status").exits(0).stdout,
        &["to reach staging/s:s in wave staging"],
    );
    repo.run("rollout pause prod --reason latency").exits(0);
    repo.remove("../home/hold-s");
    assert_has(
        &Ran::from(apply.wait_with_output().unwrap()).exits(0).stdout,
        &["wave prod was paused by", "latency"],
    );
    assert_eq!(
        (repo.live(), repo.wave_states()),
        ("2/1 1/1 1/1".into(), "current paused".into())
    );

    assert_has(
        &repo
            .run("rollout promote prod --reason urgent")
            .exits(0)
            .stdout,
        &["resume it too"],
    );
    repo.run("apply --yes --only prod/a").exits(0);
    assert_eq!(repo.live(), "2/1 1/1 1/1");
    repo.run("rollout resume prod").exits(0);
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.live(), "2/1 2/1 2/1");
}

#[test]
fn renaming_a_wave_does_not_end_its_pause() {
    let repo = Repo::with_regions(&["e/a"], "", "waves: [{name: prod}]\n");
    repo.run("rollout pause prod --reason incident").exits(0);
    repo.replace("fleetrun.yaml", "prod", "production");
    assert_has(
        &repo.run("apply --yes").exits(0).stdout,
        &["wave prod was paused by"],
    );
    assert_eq!(repo.wave_states(), "paused");
    repo.run("rollout resume prod").exits(0);
    assert_eq!(repo.wave_states(), "due");
}

#[test]
fn a_promotion_covers_what_is_due_when_it_is_given_and_no_later_commit() {
    let repo = Repo::promoting("per-change", "bake: 24h", "");
    repo.set_default("release", 2);
    repo.run("apply --yes").exits(0);
    assert_has(
        &repo
            .run("rollout promote prod --only prod/b --reason urgent")
            .exits(0)
            .stdout,
        &["Promoted 1 unit"],
    );
    repo.set_default("size", 2);
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.live(), "2/2 1/1 2/1");
}

#[test]
fn an_interrupt_in_one_wave_keeps_the_next_from_starting() {
    let repo = Repo::promoting("per-change", "", "");
    repo.set_cluster("staging/s", "size: 2\n");
    repo.set_cluster("prod/a", "size: 2\n");
    let apply = repo.apply_as_far_as("s");
    kill_process(Pid::from_child(&apply), Signal::INT).unwrap();
    let ran = Ran::from(apply.wait_with_output().unwrap());
    assert_ne!(ran.code, 0, "{}", ran.all());
    assert!(repo.live().ends_with(" 1/1 1/1"), "{}", repo.live());
}

#[test]
fn a_revert_that_is_committed_during_an_apply_keeps_the_change_from_prod() {
    let repo = Repo::promoting("per-change", "", "");
    repo.set_default("release", 2);
    let apply = repo.apply_as_far_as("s");
    repo.set_default("release", 1);
    repo.remove("../home/hold-s");
    Ran::from(apply.wait_with_output().unwrap()).exits(0);
    assert_eq!(repo.live(), "2/1 1/1 1/1");
    repo.run("apply --yes").exits(0);
    assert_eq!(
        (repo.live(), repo.wave_states()),
        ("1/1 1/1 1/1".into(), "current current".into())
    );
}

#[test]
fn a_command_that_cannot_be_meant_is_refused_and_changes_nothing() {
    let repo = Repo::with_regions(&["e/a"], "", "waves: [{name: prod}]\n");
    assert_has(
        &repo.run("rollout pause prdo --reason typo").exits(2).stderr,
        &["there is no wave `prdo`", "prod"],
    );
    assert_has(
        &repo.run("rollout pause prod").exits(2).stderr,
        &["--reason"],
    );
    assert_has(
        &repo
            .run("rollout promote prod --only w/* --reason none")
            .exits(2)
            .stderr,
        &["w/*"],
    );
    assert_eq!(repo.wave_states(), "due");
}
