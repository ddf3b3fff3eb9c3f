//! Has a release write the fixtures, once. They are never rewritten.

use std::{collections::BTreeMap, fs, io::Write, path::Path};

use serde_json::{Value as Json, json};

use super::{HALF_DONE_RUN, MERGED, OPEN, app_key, fingerprints, released};
use crate::support::{Ran, Repo, copy_folder, github::APP, runner::ACTION, team::Team};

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
    let files = fs::read_dir(repo.beside("state")).unwrap().map(|file| file.unwrap().path());
    for file in files.filter(|file| file.extension().is_some_and(|extension| extension == "tfstate")) {
        save(&format!("{name}/{}", file.file_name().unwrap().display()), fs::read(&file).unwrap());
    }
}

fn run_by(binary: &Path, mut repo: Repo) -> Repo {
    repo.binary = binary.to_owned();
    repo
}

/// The examples and the tests' own repositories, each as a branch.
fn layouts(binary: &Path) {
    let (all, mut pinned) = (Repo::empty(), BTreeMap::new());
    for name in ["aks-fleet", "demo", "flat-module", "one-state", "terragrunt-envs", "clusters", "terragrunt"] {
        let repo = run_by(binary, Repo::empty());
        if ["clusters", "terragrunt"].contains(&name) {
            copy_folder(&crate::support::fixture(name), &repo.path(""));
            repo.append("fleetrun.yaml", &format!("github: {{action: {ACTION}}}\n"));
            repo.run("workflows").exits(0);
        } else {
            repo.run(&format!("init --example {name}")).exits(0);
        }
        repo.commit();
        all.git(&["fetch", "--quiet", &repo.path("").to_string_lossy(), &format!("main:{name}")]);
        pinned.insert(name, fingerprints(repo));
    }
    save_branches(&all, "layouts.bundle");
    save_json("fingerprints.json", json!(pinned));
}

fn laptop(binary: &Path) {
    let repo = run_by(binary, Repo::hub_and_spoke());
    repo.append("fleetrun.yaml", &format!("github: {{app: {{id: {APP}}}}}\n"));
    repo.commit();
    repo.run("apply --yes").exits(0);
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for file in fs::read_dir(repo.path(".fleetrun/store")).unwrap().map(|file| file.unwrap().path()) {
        if file.is_file() {
            zip.start_file(file.file_name().unwrap().display(), zip::write::SimpleFileOptions::default()).unwrap();
            zip.write_all(&fs::read(file).unwrap()).unwrap();
        }
    }
    save("laptop/store.zip", zip.finish().unwrap().into_inner());
    save_branches(&repo, "laptop/repository.bundle");
    save_states(&repo, "laptop/states");
}

fn plan_in_legs(team: &Team, number: u64) {
    team.plan_job(number, &[("step", "select")]).exits(0);
    for level in team.repo.read("../outputs").lines() {
        for leg in serde_json::from_str::<Vec<Json>>(level.split_once('=').unwrap().1).unwrap() {
            team.plan_job(number, &[("step", "plan"), ("leg", leg["leg"].as_str().unwrap())]).exits(0);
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
        team.open(|repo| repo.replace("terraform/stages/1-cluster/main.tf", "https://api.", "https://k8s.")),
        MERGED
    );
    plan_in_legs(&team, MERGED);
    let mut run = team.merge(MERGED);
    assert_eq!(run.run, HALF_DONE_RUN);
    run.inputs.push(("app-key", app_key()));
    run.prepare(1).exits(0);
    run.prepare(2).exits(0);
    Ran::from(run.wave(2).output().unwrap()).exits(0);

    assert_eq!(team.open(|repo| repo.replace("clusters/_defaults.yaml", "1.30", "1.31")), OPEN);
    plan_in_legs(&team, OPEN);

    team.repo.git(&["fetch", "--quiet", "origin", "fleetrun-ledger:fleetrun-ledger"]);
    save_branches(&team.repo, "actions/repository.bundle");
    save_states(&team.repo, "actions/states");
    let github = team.github.state();
    let mut artifacts = Vec::new();
    for artifact in &github.artifacts {
        save(&format!("actions/artifacts/{}-{}.zip", artifact.run, artifact.name), &artifact.blob);
        artifacts.push((artifact.run, &artifact.name));
    }
    let event: Json = serde_json::from_str(&team.repo.read("../event.json")).unwrap();
    let saved =
        json!({"baton": run.output("baton"), "event": event, "artifacts": artifacts, "comments": github.comments});
    save_json("actions/github.json", saved);
}

#[test]
#[ignore = "run once for a release, with RELEASED_BINARY naming its fleetrun"]
fn write_the_fixtures_of_a_release() {
    assert!(!released("").exists(), "the fixtures of a release are never rewritten");
    let binary = std::env::var_os("RELEASED_BINARY").expect("RELEASED_BINARY");
    [layouts, laptop, actions].iter().for_each(|write| write(binary.as_ref()));
}
