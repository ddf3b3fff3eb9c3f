//! Applies that a person steers: `--target`, `--replace`, `manual` and `apply --remote`.

use serde_json::json;

use crate::support::{
    Repo, actions::Actions, assert_has, assert_lacks, github::Environment, team::Team,
    things::THING,
};

const TWO: &str = "variable \"name\" {}\nvariable \"size\" { default = 1 }\n\
                   resource \"terraform_data\" \"a\" { input = var.size }\nresource \"terraform_data\" \"b\" { input = var.size }\n\
                   output \"live\" { value = \"${terraform_data.a.output}/${terraform_data.b.output}\" }\n";

#[test]
fn a_target_is_applied_alone_and_leaves_its_unit_due_and_a_typo_in_it_fails() {
    let repo = Repo::with_clusters(&["x"], TWO);
    repo.run("apply --yes").exits(0);
    repo.write("root/terraform.tfvars", "size = 2\n");
    repo.commit();
    let counts = |line: &str| {
        repo.run(&format!("{line} --format json"))
            .exits(0)
            .unit("x:main")["counts"]
            .clone()
    };
    assert_eq!(counts("plan --target terraform_data.a")["update"], 1);
    assert_has(
        &repo
            .run("apply --yes --target terraform_dta.a")
            .exits(1)
            .stdout,
        &["did you mean `terraform_data.a`?"],
    );
    assert_eq!(counts("apply --yes --target terraform_data.a")["update"], 1);
    assert_eq!(repo.status_line("status", 0), "behind");
    assert_has(&repo.run("why x:main").exits(0).stdout, &["target"]);
    assert_eq!(counts("apply --yes")["update"], 1);
    assert_eq!(
        (repo.status_line("status", 0), repo.output("x", "live")),
        ("current".into(), json!("2/2"))
    );
}

#[test]
fn a_replacement_needs_named_units_and_still_needs_consent_for_a_protected_type() {
    let repo = Repo::with_clusters(&["a", "b"], THING);
    repo.append("fleetrun.yaml", "protect: [terraform_data]\n");
    repo.run("apply --yes").exits(0);
    let replace = "apply --yes --replace terraform_data.thing[\"a\"]";
    assert_has(&repo.run(replace).exits(2).stderr, &["--only"]);
    assert_eq!(repo.status_line(&format!("{replace} --only a"), 1), "held");
    assert_eq!(
        repo.status_line(&format!("{replace} --only a --allow-destroy"), 0),
        "applied"
    );
    assert_eq!(repo.events("made"), ["a", "a", "b"]);
    assert_eq!(repo.status_line("status", 0), "current current");
    assert_has(
        &repo.run(&format!("{replace} --only b")).exits(1).stdout,
        &["matches no resource"],
    );
}

#[test]
fn the_manual_run_replaces_and_targets_and_applies_no_more_than_was_asked_or_reviewed() {
    let team = Team::adopt(Repo::with_clusters(&["x"], TWO), "").recorded();
    let mut actions = Actions::of(&team);
    let before = team.repo.states();
    actions.start(
        team.dispatch(json!({"apply": "true", "units": "x", "replace": "terraform_data.b"})),
        "author",
    );
    assert!(
        !actions.runs[0].has_failed() && team.repo.states() != before,
        "{}",
        actions.log
    );
    assert_eq!(team.status(), ["x:main current"]);

    team.push(|repo| repo.write("root/terraform.tfvars", "size = 2\n"));
    let targeted = json!({"apply": "true", "units": "x", "target": "terraform_data.a"});
    let held = team.dispatch(targeted.clone()).in_one_job().exits(1).stdout;
    assert_has(&held, &["update terraform_data.a: in no review"]);
    assert_lacks(&held, &["terraform_data.b"]);

    team.push(|repo| repo.remove("root/terraform.tfvars"))
        .in_one_job()
        .exits(0);
    team.land(|repo| repo.write("root/terraform.tfvars", "size = 3\n"));
    team.dispatch(targeted).in_one_job().exits(0);
    assert_eq!([team.input("x", "a"), team.input("x", "b")], [3, 1]);
    assert_eq!(team.status(), ["x:main behind"]);
    team.push_run().in_one_job().exits(0);
    assert_eq!(team.repo.output("x", "live"), "3/3");
}

#[test]
fn a_manual_unit_is_reviewed_stays_behind_and_holds_back_no_later_wave() {
    let team = Team::with_two_waves();
    let number = team.propose(|repo| {
        let entry = "backend: {path: '{{ env.FLEET_STATE }}/dev.tfstate'}";
        repo.replace(
            "fleetrun.yaml",
            "stacks: [",
            &format!("stacks: [{{path: '{{env}}', exclude: [prod], manual: true, {entry}}}, "),
        );
        for env in ["dev", "prod"] {
            repo.write(&format!("{env}/terraform.tfvars"), "size = 2\n");
        }
    });
    assert_has(
        &team.github.only_comment(),
        &[
            "2 units change",
            "a manual unit is planned, and not applied",
        ],
    );
    let mut actions = Actions::of(&team);
    actions.start(team.merge(number), "author");
    assert_eq!(
        team.status(),
        ["dev behind", "prod current"],
        "{}",
        actions.log
    );
    assert_has(
        &team.repo.run("why --remote dev").exits(0).stdout,
        &["it is manual"],
    );
    actions.start(
        team.dispatch(json!({"apply": "true", "units": "dev"})),
        "author",
    );
    assert_eq!(
        team.status(),
        ["dev current", "prod current"],
        "{}",
        actions.log
    );
    assert!(!actions.runs.iter().any(|run| run.has_failed()));
}

#[test]
fn on_a_laptop_not_even_all_names_a_manual_unit() {
    let repo = Repo::with_stack(THING, "    manual: true\n");
    assert_eq!(repo.status_line("plan", 0), "changes");
    for line in ["apply --yes", "apply --yes --all"] {
        assert_eq!(repo.status_line(line, 0), "skipped");
    }
    assert_eq!(repo.status_line("apply --yes --only live/a", 0), "applied");
}

#[test]
fn apply_remote_takes_a_wave_from_a_run_that_waits_and_records_who_and_why() {
    let team = Team::with_two_waves();
    let repo = &team.repo;
    let mut actions = Actions::of(&team);
    team.github.state().environments.insert(
        "prod".into(),
        Environment {
            has_reviewers: true,
            is_approved: false,
        },
    );
    actions.start(
        team.land(|repo| repo.write("prod/terraform.tfvars", "size = 2\n")),
        "author",
    );
    assert_eq!(actions.waiting().len(), 1);
    repo.git(&["switch", "--quiet", "main"]);
    assert_has(
        &repo.run("apply --yes --remote").exits(2).stderr,
        &["--reason"],
    );
    let apply = "apply --yes --remote --reason outage";
    repo.write("prod/terraform.tfvars", "size = 3\n");
    assert_has(
        &repo.run(apply).exits(2).stderr,
        &["this checkout has edits"],
    );
    repo.commit();
    assert_has(&repo.run(apply).exits(2).stderr, &["only what is on main"]);
    repo.git(&["push", "--quiet", "origin", "main"]);
    assert_has(
        &repo.run(apply).exits(2).stderr,
        &["wave prod is taken by run", "--take-over"],
    );

    repo.run(&format!("{apply} --take-over")).exits(0);
    assert_eq!(team.status(), ["dev current", "prod current"]);
    let events = repo.run("log --remote prod --format json").exits(0).json()["events"].clone();
    let last = events.as_array().unwrap().last().unwrap();
    assert_eq!([&last["result"], &last["reason"]], ["applied", "outage"]);
    assert_has(last["actor"].as_str().unwrap(), &["test"]);
    // The older run is approved too late.
    actions.approve("approver");
    assert_eq!(team.input("prod", "pool")["size"], 3);
    assert_eq!(
        team.status(),
        ["dev current", "prod current"],
        "{}",
        actions.log
    );
}

#[test]
fn a_run_in_actions_leaves_a_wave_alone_while_a_laptop_applies_it() {
    let team = Team::adopt(Repo::promoting("per-change", "", ""), "").recorded();
    let repo = &team.repo;
    let pushed = team.land(|repo| repo.write("c/prod/a/cluster.yaml", "size: 2\n"));
    let laptop = repo.start_as_far_as("a", &["apply", "--yes", "--remote", "--reason", "outage"]);
    let mut actions = Actions::of(&team);
    actions.start(pushed, "author");
    assert!(
        !actions.ran.iter().any(|job| job.starts_with("prod")),
        "{:?}",
        actions.ran
    );
    repo.remove("../home/hold-a");
    crate::support::Ran::from(laptop.wait_with_output().unwrap()).exits(0);
    assert_eq!(repo.live(), "1/1 1/2 1/1");
    assert!(team.status().iter().all(|line| line.ends_with(" current")));
}
