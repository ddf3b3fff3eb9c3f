//! An upgrade loses nothing and makes nothing due: this build takes over from what a release stored.

mod fixtures;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::PathBuf,
};

use itertools::Itertools;
use serde_json::{Value as Json, json};

use crate::support::{
    Ran, Repo, assert_has, copy_folder, fixture,
    github::{Environment, PullRequest, app_key},
    team::Team,
    things::HttpBackend,
};

/// A released commit, whose fixtures are in a folder of that name.
#[derive(Clone, Copy)]
struct Release<'a>(&'a str);

/// It wrote version 1 of the store and the branch.
const FIRST: Release<'_> = Release("48395f4");
/// It wrote version 2 of them, and the first histories and unsaved states.
const SECOND: Release<'_> = Release("39136cd");

const READERS: [&str; 3] = ["status", "rollout", "log"];
/// In a release's repository: the merged pull request, its run on main, and the pull request that is still open.
const MERGED: u64 = 2;
const HALF_DONE_RUN: u64 = 3;
const OPEN: u64 = 4;

impl Release<'_> {
    fn path(self, name: &str) -> PathBuf {
        fixture("released").join(self.0).join(name)
    }

    fn json(self, name: &str) -> Json {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// Every branch of the bundle, with `branch` checked out as main.
    fn clone_of(self, bundle: &str, branch: &str) -> Repo {
        let repo = Repo::empty();
        let bundle = self.path(bundle);
        repo.git(&[
            "fetch",
            "--quiet",
            "--update-head-ok",
            &bundle.to_string_lossy(),
            "refs/heads/*:refs/heads/*",
        ]);
        repo.git(&["reset", "--quiet", "--hard", branch]);
        repo
    }

    /// A checkout as the release left it.
    fn checkout(self, name: &str) -> Repo {
        let repo = self.clone_of(&format!("{name}/repository.bundle"), "main");
        let states = self.path(&format!("{name}/states"));
        if states.exists() {
            copy_folder(&states, &repo.beside("state"));
        }
        for folder in ["store", "unsaved"] {
            if let Ok(archive) = File::open(self.path(&format!("{name}/{folder}.zip"))) {
                zip::ZipArchive::new(archive)
                    .unwrap()
                    .extract(repo.path(".fleetrun").join(folder))
                    .unwrap();
            }
        }
        repo
    }

    /// GitHub as the release left it: one rollout is half done, and another pull request is planned.
    fn team_in_mid_rollout(self) -> Team {
        let team = Team::on_github(self.checkout("actions"));
        team.last_number.set(OPEN);
        let saved = self.json("actions/github.json");
        let mut github = team.github.state();
        github.comments = serde_json::from_value(saved["comments"].clone()).unwrap();
        for (run, name) in
            serde_json::from_value::<Vec<(u64, String)>>(saved["artifacts"].clone()).unwrap()
        {
            let archive =
                fs::read(self.path(&format!("actions/artifacts/{run}-{name}.zip"))).unwrap();
            github.add_artifact(run, &name, archive);
        }
        for number in [MERGED, OPEN] {
            let head = team.repo.git(&["rev-parse", &format!("topic-{number}")]);
            github.runs.insert(number, head.clone());
            github.pulls.insert(
                number,
                PullRequest {
                    head,
                    ..PullRequest::default()
                },
            );
        }
        drop(github);
        team.note_merge(MERGED, [team.repo.git(&["rev-parse", "main"]).as_str()]);
        team
    }

    /// This build reads from the ledger what the release itself read.
    #[track_caller]
    fn assert_is_read_alike(self, repo: &Repo, name: &str, flags: &str) {
        for command in READERS {
            let reading = repo
                .run(&format!("{command} --format json{flags}"))
                .exits(0)
                .json();
            let released = self.json(&format!("{name}/{command}.json"));
            assert_eq!(
                without_wording(reading),
                without_wording(released),
                "{command}"
            );
        }
    }
}

/// Keeps whether each row has a reason, since the words may change from one release to the next.
fn without_wording(mut reading: Json) -> Json {
    if let Some(fields) = reading.as_object_mut() {
        fields.remove("changes");
    }
    let lists = reading
        .as_object_mut()
        .unwrap()
        .values_mut()
        .filter_map(Json::as_array_mut);
    for row in lists.flatten().filter_map(Json::as_object_mut) {
        if row.contains_key("until") {
            row.remove("reason_code");
            row["reason"] = row["reason"].is_string().into();
        }
    }
    reading
}

/// What the first job of a rollout notes in a new ledger, which is the only place where a release shows them.
fn fingerprints(repo: Repo) -> BTreeMap<String, Json> {
    repo.run("workflows").exits(0);
    repo.commit();
    let team = Team::on_github(repo);
    let gate = |name: &str| {
        (
            name.to_owned(),
            Environment {
                has_reviewers: true,
                is_approved: true,
            },
        )
    };
    team.github
        .state()
        .environments
        .extend(["staging", "production", "prod", "fleet-prod"].map(gate));
    team.push_run().prepare(1).exits(0);
    let files = team.repo.git(&[
        "-C",
        "../origin.git",
        "ls-tree",
        "-r",
        "--name-only",
        "fleetrun-ledger:units",
    ]);
    let wanted = |file: &str| {
        let record: Json =
            serde_json::from_str(&team.ledger_file(&format!("units/{file}"))).unwrap();
        (file.to_owned(), record["changes"][0]["fingerprint"].clone())
    };
    files.lines().map(|file| wanted(&file[3..])).collect()
}

#[test]
fn fingerprints_are_what_they_were() {
    for release in [FIRST, SECOND] {
        let pinned = release.json("fingerprints.json");
        assert_eq!(pinned.as_object().unwrap().len(), 7);
        for (name, pinned) in pinned.as_object().unwrap() {
            assert_eq!(
                json!(fingerprints(release.clone_of("layouts.bundle", name))),
                *pinned,
                "{name}"
            );
        }
    }
}

#[test]
fn a_laptops_store_has_nothing_due_and_takes_the_next_change() {
    for release in [FIRST, SECOND] {
        let repo = release.checkout("laptop");
        assert_eq!(
            repo.run("status --format json")
                .exits(0)
                .with("status", "current")
                .len(),
            5
        );

        repo.replace(
            "terraform/stages/1-cluster/main.tf",
            "https://api.",
            "https://k8s.",
        );
        let applied = repo.run("apply --yes --format json").exits(0);
        assert_eq!(applied.with("status", "applied").len(), 4);
        assert_eq!(applied.field("status").len(), 4);
        assert_eq!(
            repo.run("status --format json")
                .exits(0)
                .with("status", "current")
                .len(),
            5
        );
    }
}

#[test]
fn a_store_keeps_its_bake_its_promotion_its_pause_and_its_history() {
    let repo = SECOND.checkout("baking");
    SECOND.assert_is_read_alike(&repo, "baking", "");
    repo.run("rollout resume prod").exits(0);
    assert_has(
        &repo.run("apply --yes").exits(0).stdout,
        &["has run in staging"],
    );
    assert_eq!(repo.live(), "2/1 2/1 1/1");
}

#[test]
fn an_unsaved_state_still_holds_its_unit_and_can_be_recovered() {
    let mut repo = SECOND.checkout("unsaved");
    let backend = HttpBackend::start();
    repo.set("BACKEND", &backend.url);
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["an earlier apply could not save its state"],
    );
    let files = walkdir::WalkDir::new(repo.path(".fleetrun/unsaved"))
        .into_iter()
        .flatten();
    let file = files
        .filter(|entry| entry.path().is_file())
        .exactly_one()
        .ok()
        .unwrap();
    repo.run(&format!("recover a:main {}", file.path().display()))
        .exits(0);
    assert_eq!(repo.status_line("apply --yes", 0), "no-changes");
}

#[test]
fn a_rollout_that_a_release_began_is_finished_and_a_change_that_it_reviewed_goes_out() {
    for release in [FIRST, SECOND] {
        let team = release.team_in_mid_rollout();
        if release.0 == SECOND.0 {
            release.assert_is_read_alike(&team.repo, "actions", " --remote");
        }
        let mut old_job = team.push_run().job(&[]);
        let refused = Ran::from(old_job.env("INPUT_STEP", "prepare").output().unwrap()).exits(2);
        assert_has(&refused.stderr, &["run `fleetrun workflows`"]);

        let mut run = team.push(|repo| drop(repo.run("workflows").exits(0)));
        run.inputs.push(("app-key", app_key()));
        run.from(1).exits(0);
        assert_has(&team.github.rollout_comment(MERGED), &["`prod`: 2 applied"]);
        assert!(
            team.input("aks-prod-01.cluster", "peer")
                .as_str()
                .unwrap()
                .starts_with("https://k8s.aks-mgmt-01")
        );
        assert_eq!(
            team.github.state().comments.len(),
            3,
            "the release's comment is updated"
        );

        let mut next = team.merge(OPEN);
        next.inputs.push(("app-key", app_key()));
        next.from(1).exits(0);
        assert_has(&team.github.rollout_comment(OPEN), &["2 units applied"]);
        assert_eq!(
            team.input("aks-prod-01.cluster", "cluster")["version"],
            "1.31"
        );
        assert!(team.status().iter().all(|line| line.ends_with(" current")));
    }
}

#[test]
fn a_store_from_before_the_release_has_nothing_due() {
    let repo = Repo::small_fleet();
    let mut store =
        zip::ZipArchive::new(File::open(fixture("stored/store-1.zip")).unwrap()).unwrap();
    store.extract(repo.path(".fleetrun")).unwrap();
    assert_eq!(
        repo.run("status --format json")
            .exits(0)
            .with("status", "current")
            .len(),
        5
    );
}

#[test]
fn a_ledger_branch_keeps_its_held_plan() {
    let repo = Repo::small_fleet();
    repo.git(&[
        "clone",
        "--quiet",
        "--bare",
        &fixture("stored/ledger-1.bundle").to_string_lossy(),
        "../origin.git",
    ]);
    repo.git(&["remote", "add", "origin", "../origin.git"]);
    repo.replace("clusters/_defaults.yaml", "1.30", "1.31");
    assert_has(
        &repo.run("status --remote").exits(0).stdout,
        &["5 units, 1 held, 1 behind, 3 current", "awaits acceptance"],
    );
}
