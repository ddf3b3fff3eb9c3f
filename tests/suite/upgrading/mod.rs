//! An upgrade loses nothing and makes nothing due: this build takes over from what a release stored.

mod fixtures;

use std::{collections::BTreeMap, fs, fs::File, path::PathBuf};

use serde_json::{Value as Json, json};

use crate::support::{
    Ran, Repo, assert_has, copy_folder, fixture,
    github::{Environment, PullRequest, app_key},
    runner::{self, ArtifactServer},
    team::Team,
};

const RELEASE: &str = "48395f4";
/// In the release's repository: the merged pull request, its run on main, and the pull request that is still open.
const MERGED: u64 = 2;
const HALF_DONE_RUN: u64 = 3;
const OPEN: u64 = 4;

fn released(name: &str) -> PathBuf {
    fixture("released").join(RELEASE).join(name)
}

fn read_json(name: &str) -> Json {
    serde_json::from_slice(&fs::read(released(name)).unwrap()).unwrap()
}

/// Every branch of the bundle, with `branch` checked out as main.
fn clone(bundle: &str, branch: &str) -> Repo {
    let repo = Repo::empty();
    repo.git(&[
        "fetch",
        "--quiet",
        "--update-head-ok",
        &released(bundle).to_string_lossy(),
        "refs/heads/*:refs/heads/*",
    ]);
    repo.git(&["reset", "--quiet", "--hard", branch]);
    repo
}

/// GitHub as the release left it: one rollout is half done, and another pull request is planned.
fn team_in_mid_rollout() -> Team {
    let team = Team::on_github(clone("actions/repository.bundle", "main"));
    copy_folder(&released("actions/states"), &team.repo.beside("state"));
    team.last_number.set(OPEN);
    let saved = read_json("actions/github.json");
    team.repo.write("../event.json", saved["event"].to_string());
    let mut github = team.github.state();
    github.comments = serde_json::from_value(saved["comments"].clone()).unwrap();
    for (run, name) in serde_json::from_value::<Vec<(u64, String)>>(saved["artifacts"].clone()).unwrap() {
        github.add_artifact(run, &name, fs::read(released(&format!("actions/artifacts/{run}-{name}.zip"))).unwrap());
    }
    for number in [MERGED, OPEN] {
        let head = team.repo.git(&["rev-parse", &format!("topic-{number}")]);
        github.runs.insert(number, head.clone());
        github.pulls.insert(number, PullRequest { head, ..PullRequest::default() });
    }
    drop(github);
    team.note_merge(MERGED, [team.repo.git(&["rev-parse", "main"]).as_str()]);
    team
}

/// What the first job of a rollout notes in a new ledger, which is the only place where a release shows them.
fn fingerprints(repo: Repo) -> BTreeMap<String, Json> {
    let team = Team::on_github(repo);
    let gate = |name: &str| (name.to_owned(), Environment { has_reviewers: true, is_approved: true });
    team.github.state().environments.extend(["staging", "production", "prod", "fleet-prod"].map(gate));
    team.push_run().prepare(1).exits(0);
    let files = team.repo.git(&["-C", "../origin.git", "ls-tree", "-r", "--name-only", "fleetrun-ledger:units"]);
    let wanted = |file: &str| {
        let record: Json = serde_json::from_str(&team.ledger_file(&format!("units/{file}"))).unwrap();
        (file.to_owned(), record["changes"][0]["fingerprint"].clone())
    };
    files.lines().map(|file| wanted(&file[3..])).collect()
}

#[test]
fn fingerprints_and_generated_workflows_are_what_they_were() {
    let pinned = read_json("fingerprints.json");
    assert_eq!(pinned.as_object().unwrap().len(), 7);
    for (name, pinned) in pinned.as_object().unwrap() {
        let repo = clone("layouts.bundle", name);
        repo.run("workflows --check").exits(0);
        assert_eq!(json!(fingerprints(repo)), *pinned, "{name}");
    }
}

#[test]
fn a_laptops_store_has_nothing_due_and_takes_the_next_change() {
    let repo = clone("laptop/repository.bundle", "main");
    copy_folder(&released("laptop/states"), &repo.beside("state"));
    let mut store = zip::ZipArchive::new(File::open(released("laptop/store.zip")).unwrap()).unwrap();
    store.extract(repo.path(".fleetrun/store")).unwrap();
    assert_eq!(repo.run("status --format json").exits(0).with("status", "current").len(), 5);

    repo.replace("terraform/stages/1-cluster/main.tf", "https://api.", "https://k8s.");
    let applied = repo.run("apply --yes --format json").exits(0);
    assert_eq!(applied.with("status", "applied").len(), 4);
    assert_eq!(applied.field("status").len(), 4);
    assert_eq!(repo.run("status --format json").exits(0).with("status", "current").len(), 5);
}

#[test]
fn a_rollout_that_the_release_began_is_finished_and_a_change_that_it_reviewed_goes_out_through_its_workflows() {
    let team = team_in_mid_rollout();
    let mut run = team.push_run();
    run.run = HALF_DONE_RUN;
    run.inputs.push(("app-key", app_key()));
    run.prepared_earlier(2, read_json("actions/github.json")["baton"].as_str().unwrap());
    run.from(3).exits(0);
    assert_has(&team.github.rollout_comment(MERGED), &["4 units applied", "`mgmt`: 2 applied", "`prod`: 2 applied"]);
    assert!(team.input("aks-prod-01.cluster", "peer").as_str().unwrap().starts_with("https://k8s.aks-mgmt-01"));
    assert_eq!(team.github.state().comments.len(), 3, "the release's comment is updated");

    let next = team.merge(OPEN);
    next.write_event();
    let mut act = runner::act(&team.repo, &team.github, "push", "apply", next.run, ArtifactServer::Ours);
    act.args(["-s", &format!("FLEETRUN_APP_KEY={}", app_key()), "-s", "PROD_TOKEN=canary-prod"]);
    Ran::from(act.output().unwrap()).exits(0);
    assert_has(&team.github.rollout_comment(OPEN), &["2 units applied"]);
    assert_eq!(team.input("aks-prod-01.cluster", "cluster")["version"], "1.31");
    assert!(team.status().iter().all(|line| line.ends_with(" current")));
}

#[test]
fn the_legs_that_the_release_planned_give_the_same_comment() {
    let team = team_in_mid_rollout();
    let comment = |team: &Team| {
        let comments = team.github.state().comments.clone();
        let bodies: Vec<_> = comments.into_iter().filter(|(.., pull)| *pull == OPEN).map(|(_, body, _)| body).collect();
        assert_eq!(bodies.len(), 1);
        // The link to the report's artifact is new.
        bodies[0].split_once("[Full report]").unwrap().0.to_owned()
    };
    // That release promised an approval wherever a wave had an environment.
    let before = comment(&team).replace(", approval in `fleet-mgmt`", "").replace(", approval in `fleet-prod`", "");
    team.github.state().comments.iter_mut().for_each(|(_, body, _)| *body = body.replace("1.31", "stale"));
    team.plan_job(OPEN, &[("step", "report")]).exits(0);
    assert_eq!(comment(&team), before);
}

#[test]
fn a_store_from_before_the_release_has_nothing_due() {
    let repo = Repo::small_fleet();
    let mut store = zip::ZipArchive::new(File::open(fixture("stored/store-1.zip")).unwrap()).unwrap();
    store.extract(repo.path(".fleetrun")).unwrap();
    assert_eq!(repo.run("status --format json").exits(0).with("status", "current").len(), 5);
}

#[test]
fn a_ledger_branch_keeps_its_held_plan() {
    let repo = Repo::small_fleet();
    repo.git(&["clone", "--quiet", "--bare", &fixture("stored/ledger-1.bundle").to_string_lossy(), "../origin.git"]);
    repo.git(&["remote", "add", "origin", "../origin.git"]);
    repo.replace("clusters/_defaults.yaml", "1.30", "1.31");
    assert_has(
        &repo.run("status --remote").exits(0).stdout,
        &["5 units, 1 held, 1 behind, 3 current", "awaits acceptance"],
    );
}
