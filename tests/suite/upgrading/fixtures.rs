//! Has a release write the fixtures, once. They are never rewritten.

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use serde_json::{Value as Json, json};

use super::{HALF_DONE_RUN, MERGED, OPEN, READERS, Release, app_key, fingerprints};
use crate::support::{
    Ran, Repo, copy_folder, github::APP, runner::ACTION, team::Team, things::HttpBackend,
};

fn released(name: &str) -> PathBuf {
    Release(&std::env::var("RELEASE").expect("RELEASE")).path(name)
}

fn save(name: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(released(name).parent().unwrap()).unwrap();
    fs::write(released(name), content).unwrap();
}

fn save_json(name: &str, json: Json) {
    save(name, format!("{json:#}\n"));
}

fn save_branches(repo: &Repo, name: &str) {
    repo.git(&["bundle", "create", "--quiet", "../bundle", "--branches"]);
    save(name, fs::read(repo.beside("bundle")).unwrap());
}

fn save_states(repo: &Repo, name: &str) {
    let files = fs::read_dir(repo.beside("state"))
        .unwrap()
        .map(|file| file.unwrap().path());
    for file in files.filter(|file| {
        file.extension()
            .is_some_and(|extension| extension == "tfstate")
    }) {
        save(
            &format!("{name}/{}", file.file_name().unwrap().display()),
            fs::read(&file).unwrap(),
        );
    }
}

fn run_by(binary: &Path, mut repo: Repo) -> Repo {
    repo.binary = binary.to_owned();
    repo
}

/// The examples and the tests' own repositories, each as a branch.
fn layouts(binary: &Path) {
    let all = Repo::empty();
    let mut pinned = BTreeMap::new();
    for name in [
        "aks-fleet",
        "demo",
        "flat-module",
        "one-state",
        "terragrunt-envs",
        "clusters",
        "terragrunt",
    ] {
        let repo = run_by(binary, Repo::empty());
        if ["clusters", "terragrunt"].contains(&name) {
            copy_folder(&crate::support::fixture(name), &repo.path(""));
            repo.append("fleetrun.yaml", &format!("github: {{action: {ACTION}}}\n"));
            repo.run("workflows").exits(0);
        } else {
            repo.run(&format!("init --example {name}")).exits(0);
        }
        repo.commit();
        all.git(&[
            "fetch",
            "--quiet",
            &repo.path("").to_string_lossy(),
            &format!("main:{name}"),
        ]);
        pinned.insert(name, fingerprints(repo));
    }
    save_branches(&all, "layouts.bundle");
    save_json("fingerprints.json", json!(pinned));
}

/// All that a checkout keeps: its branches, its states, and the store and unsaved states of `.fleetrun`.
fn save_checkout(repo: &Repo, name: &str) {
    for folder in ["store", "unsaved"] {
        let top = repo.path(".fleetrun").join(folder);
        let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
        for entry in walkdir::WalkDir::new(&top)
            .into_iter()
            .flatten()
            .filter(|entry| entry.path().is_file())
        {
            let inside = entry.path().strip_prefix(&top).unwrap();
            zip.start_file(inside.display(), zip::write::SimpleFileOptions::default())
                .unwrap();
            zip.write_all(&fs::read(entry.path()).unwrap()).unwrap();
        }
        if top.exists() {
            save(
                &format!("{name}/{folder}.zip"),
                zip.finish().unwrap().into_inner(),
            );
        }
    }
    save_branches(repo, &format!("{name}/repository.bundle"));
    save_states(repo, &format!("{name}/states"));
}

/// What the release itself reads from its ledger.
fn save_readings(repo: &Repo, name: &str, flags: &str) {
    for command in READERS {
        let reading = repo
            .run(&format!("{command} --format json{flags}"))
            .exits(0)
            .json();
        save_json(&format!("{name}/{command}.json"), reading);
    }
}

fn laptop(binary: &Path) {
    let repo = run_by(binary, Repo::hub_and_spoke());
    repo.append(
        "fleetrun.yaml",
        &format!("github: {{app: {{id: {APP}}}}}\n"),
    );
    repo.commit();
    repo.run("apply --yes").exits(0);
    save_checkout(&repo, "laptop");
}

/// A release bakes in staging, one cluster of prod has been promoted, and prod is then paused.
fn baking(binary: &Path) {
    let repo = run_by(binary, Repo::promoting("per-change", "bake: 90years", ""));
    // This build has made the store so far.
    repo.remove(".fleetrun");
    repo.replace("fleetrun.yaml", "bake: 90years", "");
    repo.commit();
    repo.run("apply --yes").exits(0);
    repo.replace("fleetrun.yaml", "'staging', ", "'staging', bake: 90years");
    repo.set_default("release", 2);
    repo.run("apply --yes").exits(0);
    repo.run("rollout promote prod --only prod/a --reason urgent")
        .exits(0);
    repo.run("apply --yes").exits(0);
    repo.run("rollout pause prod --reason incident").exits(0);
    save_readings(&repo, "baking", "");
    save_checkout(&repo, "baking");
}

/// The backend has refused the state of `a`.
fn unsaved(binary: &Path) {
    let backend = HttpBackend::start();
    let mut repo = run_by(binary, Repo::on_http(&backend, &["a"]));
    repo.write(
        "fleetrun.yaml",
        repo.read("fleetrun.yaml")
            .replace(&backend.url, "{{ env.BACKEND }}"),
    );
    repo.set("BACKEND", &backend.url);
    repo.commit();
    backend.store().refuses_writes = true;
    repo.run("apply --yes").exits(1);
    save_checkout(&repo, "unsaved");
}

fn plan_in_legs(team: &Team, number: u64) {
    team.plan_job(number, &[("step", "select")]).exits(0);
    for level in team
        .repo
        .read("../outputs")
        .lines()
        .filter(|line| line.starts_with("level-"))
    {
        for leg in serde_json::from_str::<Vec<Json>>(level.split_once('=').unwrap().1).unwrap() {
            team.plan_job(
                number,
                &[("step", "plan"), ("leg", leg["leg"].as_str().unwrap())],
            )
            .exits(0);
        }
    }
    team.plan_job(number, &[("step", "report")]).exits(0);
}

fn actions(binary: &Path) {
    let settings = format!("  app: {{id: {APP}}}\n  commands: true\n  drift: 17 5 * * *\n");
    let team = Team::adopt(run_by(binary, Repo::hub_and_spoke()), &settings);
    let mut first = team.push_run();
    first.inputs.push(("app-key", app_key()));
    first.in_one_job().exits(0);

    assert_eq!(
        team.open(|repo| repo.replace(
            "terraform/stages/1-cluster/main.tf",
            "https://api.",
            "https://k8s."
        )),
        MERGED
    );
    plan_in_legs(&team, MERGED);
    let mut run = team.merge(MERGED);
    assert_eq!(run.run, HALF_DONE_RUN);
    run.inputs.push(("app-key", app_key()));
    run.prepare(1).exits(0);
    run.prepare(2).exits(0);
    Ran::from(run.wave(2).output().unwrap()).exits(0);

    assert_eq!(
        team.open(|repo| repo.replace("clusters/_defaults.yaml", "1.30", "1.31")),
        OPEN
    );
    plan_in_legs(&team, OPEN);

    team.repo.git(&["switch", "--quiet", "main"]);
    save_readings(&team.repo, "actions", " --remote");
    team.repo.git(&[
        "fetch",
        "--quiet",
        "origin",
        "fleetrun-ledger:fleetrun-ledger",
    ]);
    save_branches(&team.repo, "actions/repository.bundle");
    save_states(&team.repo, "actions/states");
    let github = team.github.state();
    let mut artifacts = Vec::new();
    // The others live for one run.
    for artifact in github
        .artifacts
        .iter()
        .filter(|artifact| artifact.name.starts_with("fleetrun-review-"))
    {
        save(
            &format!("actions/artifacts/{}-{}.zip", artifact.run, artifact.name),
            &artifact.blob,
        );
        artifacts.push((artifact.run, &artifact.name));
    }
    save_json(
        "actions/github.json",
        json!({"artifacts": artifacts, "comments": github.comments}),
    );
}

#[test]
#[ignore = "run once for a release, with RELEASE naming its commit and RELEASED_BINARY its fleetrun"]
fn write_the_fixtures_of_a_release() {
    assert!(
        !released("").exists(),
        "the fixtures of a release are never rewritten"
    );
    let binary = std::env::var_os("RELEASED_BINARY").expect("RELEASED_BINARY");
    for write in [layouts, laptop, baking, unsaved, actions] {
        write(binary.as_ref());
    }
}
