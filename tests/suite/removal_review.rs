//! The destruction of a removed unit is planned, reviewed, and only then consented to.

use serde_json::json;

use crate::support::{
    Repo,
    actions::Actions,
    assert_has,
    team::Team,
    things::{TERRAGRUNT, THING, remote_state},
};

fn consent(team: &Team, number: u64) {
    team.github
        .state()
        .pulls
        .get_mut(&number)
        .unwrap()
        .labels
        .push("fleetrun:destroy");
}

#[test]
fn a_plan_counts_what_a_removal_would_destroy_and_destroys_nothing() {
    let terragrunt = Repo::of(&[("fleetrun.yaml", TERRAGRUNT)]);
    for name in ["a", "b"] {
        terragrunt.add_terragrunt_unit(name, &remote_state(name));
    }
    terragrunt.commit();
    for (repo, folder, id) in [
        (
            Repo::with_clusters(&["a", "b"], THING),
            "clusters/a",
            "a:main",
        ),
        (terragrunt, "live/a", "live/a"),
    ] {
        repo.run("apply --yes").exits(0);
        repo.remove(folder);
        for line in ["plan --format json", "plan --base HEAD --format json"] {
            assert_eq!(repo.run(line).exits(0).unit(id)["counts"]["delete"], 1);
        }
        assert_has(
            &repo.run("plan").exits(0).stdout,
            &["1 to delete", "delete terraform_data.thing[\"a\"]"],
        );
        assert!(repo.events("destroyed").is_empty());
    }
}

#[test]
fn the_legs_plan_a_removal_and_the_label_then_destroys_it() {
    let team = Team::adopt(Repo::with_clusters(&["a", "b"], THING), "").recorded();
    let number = team.open(|repo| repo.remove("clusters/a"));
    team.plan_job(number, &[("step", "select")]).exits(0);
    let legs = crate::support::matrix_entries(
        team.repo
            .read("../outputs")
            .lines()
            .find_map(|line| line.strip_prefix("level-1="))
            .unwrap(),
    );
    team.plan_job(
        number,
        &[("step", "plan"), ("leg", legs[0]["leg"].as_str().unwrap())],
    )
    .exits(0);
    team.plan_job(number, &[("step", "report")]).exits(0);
    assert_has(
        &team.github.only_comment(),
        &[
            "1 to delete",
            "terraform_data.thing[\"a\"]",
            "fleetrun:destroy",
        ],
    );

    let mut actions = Actions::of(&team);
    actions.start(team.merge(number), "author");
    assert!(team.repo.events("destroyed").is_empty());
    consent(&team, number);
    actions.start(team.dispatch(json!({"apply": "true"})), "author");
    assert_eq!(
        (team.repo.events("destroyed"), team.status()),
        (vec!["a".into()], vec!["b:main current".into()])
    );
}

#[test]
fn consent_does_not_destroy_what_the_review_did_not_show() {
    let team = Team::adopt(Repo::with_clusters(&["a", "b"], THING), "").recorded();
    let number = team.propose(|repo| repo.remove("clusters/a"));
    team.repo.git(&["switch", "--quiet", "main"]);
    team.repo
        .run("exec a:main -- state mv terraform_data.thing terraform_data.other")
        .exits(0);
    consent(&team, number);
    let held = team.merge(number).in_one_job().exits(1).stdout;
    assert_has(&held, &["delete terraform_data.other[\"a\"]: in no review"]);
    assert_eq!(team.status(), ["a:main held", "b:main current"]);

    let id = &held.split_once("accept: ").unwrap().1[..16];
    team.dispatch(json!({"accept": id})).in_one_job().exits(0);
    assert_eq!(team.status(), ["b:main current"]);
}

#[test]
fn a_removal_that_cannot_be_planned_can_be_merged_and_its_review_covers_nothing() {
    let mut team = Team::adopt(Repo::with_clusters(&["a", "b"], THING), "").recorded();
    team.repo.set("TF_CLI_ARGS_plan", "-parallelism=none");
    let number = team.propose(|repo| repo.remove("clusters/a"));
    assert_has(&team.github.only_comment(), &["parallelism"]);
    team.repo.env.remove("TF_CLI_ARGS_plan");
    consent(&team, number);
    assert_has(
        &team.merge(number).in_one_job().exits(1).stdout,
        &["in no review"],
    );
    assert!(team.repo.events("destroyed").is_empty());
}
