//! Where GitHub is less kind than its documentation: a passing 403, full storage, no free runner, and minutes that cost.

use serde_json::json;

use crate::support::{
    Repo,
    actions::Actions,
    assert_has,
    github::Fault,
    team::{ROOT, Team},
};

/// The stacks `dev/a`, `prod/a` and `prod/b`. `dev` and `prod` are more keys of their waves.
fn team(dev: &str, prod: &str) -> Team {
    let config = format!(
        "version: 1\nstacks: [{{path: '{{env}}/{{name}}', backend: {{path: '{{{{ env.FLEET_STATE }}}}/{{{{ stack.env }}}}-{{{{ stack.name }}}}.tfstate'}}}}]\n\
         waves:\n  - {{name: dev, when: stack.env == 'dev', {dev}}}\n  - {{name: prod, {prod}}}\n"
    );
    let module =
        "terraform {\n  backend \"local\" {}\n}\nmodule \"it\" { source = \"../../module\" }\n";
    let code = ROOT.replace("backend \"local\" {}", "");
    let repo = Repo::of(&[
        ("fleetrun.yaml", &config),
        ("module/main.tf", &code),
        ("dev/a/main.tf", module),
        ("prod/a/main.tf", module),
        ("prod/b/main.tf", module),
    ]);
    let team = Team::adopt(repo, "  drift: '17 5 * * *'\n");
    Actions::of(&team).start(team.push_run(), "author");
    team
}

fn resize(repo: &Repo) {
    repo.replace("module/main.tf", "default = 1", "default = 2");
}

fn sizes(team: &Team) -> [serde_json::Value; 3] {
    ["dev-a", "prod-a", "prod-b"].map(|state| team.input(state, "pool")["size"].clone())
}

#[test]
fn a_passing_403_loses_nothing_and_artifacts_expire_but_for_the_review() {
    let team = Team::with_two_waves();
    team.github.state().first_time = Some(Fault::Intermediary);
    let mut actions = Actions::of(&team);
    actions.start(
        team.land(|repo| repo.replace("dev/main.tf", "default = 1", "default = 2")),
        "author",
    );
    assert_has(&actions.log, &["Error from intermediary"]);
    assert!(!actions.runs[0].has_failed());
    assert_eq!(team.status(), ["dev current", "prod current"]);
    for artifact in &team.github.state().artifacts {
        assert_eq!(
            artifact.expires_at.is_none(),
            artifact.name.contains("-review-"),
            "{}",
            artifact.name
        );
    }
}

#[test]
fn a_review_that_is_not_stored_fails_the_check() {
    let team = Team::with_two_waves();
    team.github.state().is_storage_full = true;
    let pull = team.open(|repo| repo.replace("dev/main.tf", "default = 1", "default = 2"));
    team.plan(pull).exits(1);
    assert_has(&team.github.only_comment(), &["the review was not stored"]);
}

#[test]
fn a_job_makes_way_for_a_pause_of_its_wave_that_has_no_runner() {
    let team = team("", "");
    team.github.state().queued = vec!["pause prod"];
    let mut actions = Actions::of(&team);
    actions.start(team.land(resize), "author");
    assert_eq!(sizes(&team), [2, 1, 1]);
    assert_has(&actions.log, &["was waiting for a runner"]);

    team.github.state().queued.clear();
    actions.start(team.dispatch(json!({"apply": true})), "author");
    assert_eq!(sizes(&team), [2, 2, 2]);
}

#[test]
fn the_schedule_is_on_only_while_something_waits_for_a_time() {
    let team = team("", "");
    let mut actions = Actions::of(&team);
    let add_a_bake = |repo: &Repo| {
        repo.replace("fleetrun.yaml", "'dev', ", "'dev', bake: 48h");
        repo.run("workflows").exits(0);
    };
    actions.start(team.push(add_a_bake), "author");
    actions.ran.clear();
    for _ in 0..3 {
        actions.wake_up();
    }
    assert_eq!(actions.ran, ["wake-up"], "{}", actions.log);

    actions.start(team.land(resize), "author");
    actions.ran.clear();
    for _ in 0..2 {
        actions.wake_up();
    }
    assert_eq!(actions.ran, ["wake-up", "wake-up"], "{}", actions.log);
    assert_eq!(sizes(&team), [2, 1, 1]);
}

#[test]
fn the_schedule_stays_on_for_a_held_unit_while_a_later_commit_bakes() {
    let team = team("bake: 48h", "");
    let mut actions = Actions::of(&team);
    actions.start(
        team.dispatch(json!({"command": "promote", "wave": "prod", "reason": "it is new"})),
        "author",
    );
    actions.start(team.land(resize), "author");
    assert_has(&actions.log, &["2 units held"]);
    actions.wake_up();
    assert!(!team.github.state().is_wake_up_off);
}

#[test]
fn a_short_window_has_wake_ups_of_its_own_in_summer_and_winter() {
    let config = "version: 1\nwaves: [{name: prod, window: {from: '02:10', to: '02:30', zone: Europe/Oslo}}]\ngithub: {action: acme/fleetrun@v1}\n";
    let repo = Repo::of(&[("fleetrun.yaml", config)]);
    repo.run("workflows").exits(0);
    assert_has(
        &repo.read(".github/workflows/fleetrun-wake-up.yml"),
        &["\"10 1 * * *\"", "\"10 0 * * *\""],
    );
}

#[test]
fn a_manual_plan_is_spread_over_jobs() {
    let team = team("", "clusters_per_job: 1");
    let mut actions = Actions::of(&team);
    actions.start(team.dispatch(json!({"units": "prod/*"})), "author");
    assert_eq!(
        actions.ran,
        [
            "prepare dev",
            "prepare prod",
            "prod 1/2",
            "prod 2/2",
            "finish"
        ]
    );
    assert_has(&actions.log, &["2 units"]);
    assert!(!actions.runs[0].has_failed());
}

#[test]
fn check_knows_how_many_waves_and_variables_github_takes() {
    let waves: String = (0..150)
        .map(|number| format!("  - {{name: w{number}, when: \"cluster.name == 'c{number}'\"}}\n"))
        .collect();
    let config = format!(
        "version: 1\nclusters: {{path: 'c/{{name}}/cluster.yaml'}}\ngithub: {{action: acme/fleetrun@v1}}\nwaves:\n{waves}\
         stages: {{app: {{root: app, publish: [{{name: 'HOST_{{{{ cluster.name }}}}', output: host, environment: prod}}]}}}}\n"
    );
    let repo = Repo::of(&[
        ("fleetrun.yaml", &config),
        ("app/main.tf", "output \"host\" { value = 1 }\n"),
    ]);
    for number in 0..101 {
        repo.write(&format!("c/c{number}/cluster.yaml"), "{}");
    }
    assert_has(
        &repo.run("check").exits(1).stdout,
        &[
            "expression of over 21000",
            "the environment `prod` holds 100",
        ],
    );
}
