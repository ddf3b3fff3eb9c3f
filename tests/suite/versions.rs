//! What is downloaded: a pinned version of the tool, and the host action's fleetrun. And the image.

use std::{fs, io::Write, path::Path, process::Command};

use sha2::{Digest, Sha256};

use crate::support::{Pull, Ran, Repo, assert_has, github::GitHub, team::ROOT, tool};

const CONFIG: &str =
    "version: 1\nstacks: [{path: '*', backend: {path: '{{ env.FLEET_STATE }}/a.tfstate'}}]\n";

#[test]
fn a_pinned_version_that_is_not_at_hand_is_downloaded_once_and_verified() {
    let mut repo = Repo::of(&[("fleetrun.yaml", CONFIG), ("app/main.tf", ROOT)]);
    let site = GitHub::start();
    repo.set("FLEETRUN_RELEASES_MIRROR", format!("{}/releases", site.url));
    let at_hand = Ran::from(
        repo.command(tool("tofu"))
            .args(["version", "-json"])
            .output()
            .unwrap(),
    )
    .json();
    repo.write(
        ".opentofu-version",
        format!("{}\r\n", at_hand["terraform_version"].as_str().unwrap()),
    );
    repo.run("plan").exits(0);

    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file("tofu", zip::write::SimpleFileOptions::default())
        .unwrap();
    write!(
        zip,
        "#!/bin/sh\necho \"$1\" >>\"$HOME/pinned\"\nexec {} \"$@\"\n",
        tool("tofu").display()
    )
    .unwrap();
    let archive = zip.finish().unwrap().into_inner();
    let name = format!("tofu_1.0.99_{}.zip", crate::support::platform());
    let publish = |checksum: String| {
        let files = [
            (name.clone(), archive.clone()),
            (
                "tofu_1.0.99_SHA256SUMS".into(),
                format!("{checksum}  {name}\n").into(),
            ),
        ];
        site.state().releases.extend(files);
    };
    repo.write("app/.opentofu-version", "v1.0.99\n");
    publish("0".repeat(64));
    assert_has(
        &repo.run("plan").exits(1).stdout,
        &[
            ".opentofu-version asks for tofu 1.0.99",
            "does not have its published checksum",
        ],
    );
    publish(hex::encode(Sha256::digest(&archive)));
    repo.run("plan").exits(0);
    site.state().releases.clear();
    repo.run("plan").exits(0);
    assert_eq!(repo.read("../home/pinned"), "init\nplan\nshow\n".repeat(2));
}

#[test]
fn the_host_action_starts_the_release_that_is_pinned_and_no_other() {
    let repo = Repo::empty();
    let site = GitHub::start();
    for file in [
        "action.yml",
        "host/main.mjs",
        "host/release.json",
        "scripts/pin-release",
    ] {
        repo.write(
            file,
            fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).unwrap(),
        );
    }
    let start = || {
        Ran::from(
            repo.command(tool("node"))
                .arg("host/main.mjs")
                .env("PATH", "/usr/bin:/bin")
                .output()
                .unwrap(),
        )
    };
    let name = format!(
        "fleetrun-{}",
        crate::support::platform()
            .replace('_', "-")
            .replace("amd64", "x64")
    );
    repo.script(
        &format!("built/{name}"),
        &format!("exec {} \"$@\"", env!("CARGO_BIN_EXE_fleetrun")),
    );
    let pin = format!(
        "gzip built/* && bash scripts/pin-release built registry.example/fleetrun@sha256:0 {}/releases",
        site.url
    );
    Ran::from(repo.command("sh").args(["-c", &pin]).output().unwrap()).exits(0);
    assert_has(
        &repo.read("action.yml"),
        &["  image: docker://registry.example/fleetrun@sha256:0\n"],
    );
    let archive = fs::read(repo.path(&format!("built/{name}.gz"))).unwrap();
    site.state()
        .releases
        .insert(format!("{name}.gz"), [&archive[..], b"\0"].concat());
    assert_has(
        &start().exits(2).stdout,
        &["does not have its pinned checksum"],
    );
    site.state().releases.insert(format!("{name}.gz"), archive);
    site.state().kinds_seen.clear();
    site.state().first_time = Some(crate::support::github::Fault::Unavailable);
    assert_has(&start().exits(2).stderr, &["GITHUB_EVENT_NAME is not set"]);
}

#[test]
#[ignore = "scripts/test-image builds the image, and then runs this"]
fn the_image_plans_a_pull_request() {
    let container = std::env::var("FLEETRUN_CONTAINER").unwrap();
    let [run, container, entrypoint] = container.split('|').collect::<Vec<_>>()[..] else {
        panic!("{container}")
    };
    let pull = Pull::open(Repo::of(&[(
        "fleetrun.yaml",
        &CONFIG.replace("FLEET_STATE", "HOME"),
    )]));
    pull.repo.write("app/main.tf", ROOT);
    pull.push();
    let repo = &pull.repo;
    // The runner's user owns the checkout, and the container runs as root.
    Ran::from(
        repo.command("chown")
            .args(["-R", "1001", "../workspace"])
            .output()
            .unwrap(),
    )
    .exits(0);

    let mut buildah = Command::new("buildah");
    buildah
        .args(run.split(' '))
        .args(["--workingdir", "/github/workspace"]);
    let mounts = [
        ("workspace", "/github/workspace"),
        ("home", "/github/home"),
        ("", "/github/workflow"),
        ("", "/github/file_commands"),
    ];
    buildah.args(
        mounts.map(|(folder, mount)| format!("--volume={}:{mount}", repo.beside(folder).display())),
    );
    // It stands for the remote.
    buildah.arg(format!("--volume={0}:{0}", repo.path("").display()));
    let step = pull.step(1);
    let given = step
        .get_envs()
        .filter_map(|(name, value)| Some(format!("{}={}", name.to_str()?, value?.to_str()?)));
    let mounted = [
        "HOME=/github/home",
        "GITHUB_WORKSPACE=/github/workspace",
        "GITHUB_EVENT_PATH=/github/workflow/event.json",
        "GITHUB_OUTPUT=/github/file_commands/outputs",
        "GITHUB_STEP_SUMMARY=/github/file_commands/summary",
    ];
    let given = given.filter(|pair| {
        ["GITHUB_", "ACTIONS_", "INPUT_"]
            .iter()
            .any(|start| pair.starts_with(start))
    });
    buildah.args(
        given
            .chain(mounted.map(Into::into))
            .map(|pair| format!("--env={pair}")),
    );
    Ran::from(
        buildah
            .args([container, "--", entrypoint, "action"])
            .output()
            .unwrap(),
    )
    .exits(0);
    assert_has(
        &pull.github.only_comment(),
        &["1 unit changes (2 to create)"],
    );
    assert_has(&repo.read("../outputs"), &["result=changes"]);
}
