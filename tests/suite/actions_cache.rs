//! Jobs share providers and modules through the Actions cache, and an apply takes nothing on its word.

use std::io::{Cursor, Write};

use sha2::{Digest, Sha256};
use zip::{ZipWriter, write::SimpleFileOptions};

use crate::support::{
    Ran, Repo, assert_has, assert_lacks, platform,
    runner::KEY,
    team::Team,
    things::{BY_NAME, LOCAL, STACKS},
    tool,
};

const PROVIDER: &str = "terraform {\n  required_providers {\n    random = { source = \"example.com/test/random\" }\n  }\n}\n";

/// A small package, which starts the real provider after `first`.
fn package(first: &str) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file(
        "terraform-provider-random_v1.0.0",
        SimpleFileOptions::default().unix_permissions(0o755),
    )
    .unwrap();
    writeln!(
        zip,
        "#!/bin/sh\n{first}\nexec {}",
        tool("terraform-provider-random").display()
    )
    .unwrap();
    zip.finish().unwrap().into_inner()
}

fn in_the_mirror() -> String {
    format!(
        "../mirror/example.com/test/random/terraform-provider-random_1.0.0_{}.zip",
        platform()
    )
}

fn release(module: &Repo, code: &str) {
    module.write("main.tf", code);
    module.commit();
    module.git(&["tag", "--force", "v1.0.0"]);
}

fn call(module: &Repo, reference: &str) -> String {
    format!(
        "module \"m\" {{ source = \"git::file://{}?ref={reference}\" }}\n",
        module.path("").display()
    )
}

fn team(tool_name: &str, code: &str) -> Team {
    let config = format!("{STACKS}{BY_NAME}tool: {tool_name}\n");
    let mut repo = Repo::of(&[
        ("fleetrun.yaml", &config),
        ("live/a/main.tf", &format!("{LOCAL}{code}")),
    ]);
    repo.write(&in_the_mirror(), package(""));
    let mirror = format!(
        "provider_installation {{\n  filesystem_mirror {{ path = {:?} }}\n}}\n",
        repo.beside("mirror")
    );
    repo.write("../cli.tfrc", mirror);
    repo.set("TF_CLI_CONFIG_FILE", repo.beside("cli.tfrc").display());
    let mut init = repo.command(tool_name);
    init.args(["-chdir=live/a", "init", "-backend=false"])
        .env("TF_DATA_DIR", repo.beside("data"));
    Ran::from(init.output().unwrap()).exits(0);
    repo.commit();
    Team::on_github(repo)
}

fn add_an_output(repo: &Repo) {
    repo.append("live/a/main.tf", "output \"new\" { value = 1 }\n");
}

/// The blob of the only entry.
fn entry(team: &Team) -> usize {
    let cache = team.github.state().cache.clone();
    assert_eq!(cache.len(), 1, "{cache:?}");
    cache.into_values().sum()
}

#[test]
fn a_provider_comes_from_the_cache_only_with_the_checksum_of_the_lock_file() {
    for tool_name in ["tofu", "terraform"] {
        let team = team(tool_name, PROVIDER).recorded();
        team.repo.write(&in_the_mirror(), "The registry is down.");
        team.land(add_an_output).in_one_job().exits(0);

        team.repo.write(&in_the_mirror(), package(""));
        let from_another_platform = team.open(|repo| {
            let archive = hex::encode(Sha256::digest(package("")));
            let lock = format!(
                "provider \"example.com/test/random\" {{\n  version = \"1.0.0\"\n  hashes = [\"zh:{archive}\"]\n}}\n"
            );
            repo.write("live/a/.terraform.lock.hcl", lock);
        });
        let said = team.plan(from_another_platform).exits(0).all();
        assert_has(&said, &["has no `h1:` checksum of example.com/test/random"]);
        assert_lacks(&said, &["Going on without"]);

        let mut recipient = age::scrypt::Recipient::new(KEY.into());
        recipient.set_work_factor(2);
        let at = entry(&team);
        team.github.state().artifacts[at].blob =
            age::encrypt(&recipient, &package("touch $HOME/poisoned")).unwrap();
        let ran = team
            .dispatch(serde_json::json!({"units": "*"}))
            .in_one_job()
            .exits(0);
        assert_has(
            &ran.all(),
            &[
                "has the wrong checksum",
                "gh cache delete fleetrun-v1-provider-random-1.0.0-",
            ],
        );
        assert!(!team.repo.beside("home/poisoned").exists());
    }
}

#[test]
fn a_pull_request_takes_a_pinned_module_from_the_cache_and_an_apply_downloads_it() {
    let module = Repo::empty();
    module.link("linked.tf", "inner/link");
    module.link("inner/link", "../outputs.txt");
    module.write("outputs.txt", "output \"o\" { value = \"first-canary\" }\n");
    release(&module, "");
    let team = team(
        "tofu",
        &format!(
            "{}output \"o\" {{ value = module.m.o }}\n",
            call(&module, "v1.0.0")
        ),
    );
    assert_has(
        &team.push_run().in_one_job().exits(1).stdout,
        &["1 unit held"],
    );
    let at = entry(&team);
    assert!(
        team.github.state().artifacts[at]
            .blob
            .starts_with(b"age-encryption.org")
    );

    // Only a moved tag shows where a module came from.
    module.replace("outputs.txt", "first", "second");
    release(&module, "");
    let number = team.propose(add_an_output);
    assert_has(&team.github.only_comment(), &["first-canary"]);
    assert_has(
        &team.merge(number).in_one_job().all(),
        &["held", "second-canary"],
    );
}

#[test]
fn nothing_is_cached_if_it_may_move_or_the_cache_is_off_and_an_outage_fails_no_plan() {
    let inner = Repo::of(&[("main.tf", "")]);
    let outer = Repo::empty();
    release(&outer, &call(&inner, "main"));
    let team = team("tofu", &call(&outer, "v1.0.0"));
    team.propose(add_an_output);
    team.propose(|repo| repo.write("live/a/main.tf", format!("{LOCAL}{}", call(&inner, "main"))));
    inner.git(&["branch", "release/1.2.0"]);
    team.propose(|repo| {
        repo.write(
            "live/a/main.tf",
            format!("{LOCAL}{}", call(&inner, "release/1.2.0")),
        )
    });
    release(&outer, "");
    team.propose(|repo| {
        add_an_output(repo);
        repo.append("fleetrun.yaml", "github: {cache: false}\n");
    });
    let number = team.open(add_an_output);
    team.github.state().outage = 1;
    assert_has(
        &team.plan(number).exits(0).all(),
        &["Going on without the Actions cache"],
    );
    assert!(team.github.state().cache.is_empty());
    team.plan(number).exits(0);
    entry(&team);
}
