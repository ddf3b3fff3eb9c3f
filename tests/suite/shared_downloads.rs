//! What units share so that it is fetched or started once: providers, modules, and Terragrunt's work.

use std::{fs, io::Write};

use sha2::{Digest, Sha256};

use crate::support::{Repo, assert_has, assert_lacks, path, platform, tool};

const BACKEND: &str = "terraform {\n  backend \"local\" {}\n}\n";
const DNS: &str = "tf/deployment/prod/c01-dns";

/// Each with one stage of this code.
fn clusters(tool_name: &str, count: usize, code: &str) -> Repo {
    let config = format!(
        "version: 1\ntool: {tool_name}\nclusters: {{path: 'c/{{name}}/cluster.yaml'}}\nstages:\n  s: {{root: tf, backend: {{path: '{{{{ env.FLEET_STATE }}}}/{{{{ cluster.name }}}}.tfstate'}}}}\n"
    );
    let repo = Repo::of(&[("fleetrun.yaml", &config), ("tf/main.tf", code)]);
    for number in 0..count {
        repo.write(&format!("c/n{number}/cluster.yaml"), "");
    }
    repo.commit();
    repo
}

/// From now on, each call of these programs is noted before the real one runs.
fn watch(repo: &mut Repo, programs: &[&str]) {
    for name in programs {
        let body = format!(
            "echo \"{name} $*\" >>\"$HOME/calls\"; exec {} \"$@\"",
            tool(name).display()
        );
        repo.script(&format!("../bin/{name}"), &body);
    }
    repo.set(
        "PATH",
        format!("{}:{}", repo.beside("bin").display(), path()),
    );
    repo.write("../home/calls", "");
}

fn calls(repo: &Repo, start: &str) -> usize {
    repo.read("../home/calls")
        .lines()
        .filter(|line| line.starts_with(start))
        .count()
}

/// Only a packed mirror makes each init unpack into the cache, which is where concurrent ones collide.
fn sixteen_inits_share_a_cold_cache(tool_name: &str, has_user_cache: bool, has_lock_file: bool) {
    let code = format!(
        "{BACKEND}terraform {{\n  required_providers {{\n    random = {{ source = \"example.com/test/random\" }}\n  }}\n}}\nresource \"random_pet\" \"a\" {{}}\n"
    );
    let mut repo = clusters(tool_name, 16, &code);

    let platform = crate::support::platform();
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    let options = zip::write::SimpleFileOptions::default()
        .compression_method(zip::CompressionMethod::Stored)
        .unix_permissions(0o755);
    zip.start_file("terraform-provider-random_v1.0.0", options)
        .unwrap();
    zip.write_all(&fs::read(tool("terraform-provider-random")).unwrap())
        .unwrap();
    let archive = zip.finish().unwrap().into_inner();
    repo.write(
        &format!(
            "../mirror/example.com/test/random/terraform-provider-random_1.0.0_{platform}.zip"
        ),
        &archive,
    );
    if has_lock_file {
        // It has the checksum of each platform's archive, and that of what is unpacked only for its own.
        let hashes = format!(
            "\"h1:{}=\", \"zh:{}\"",
            "A".repeat(43),
            hex::encode(Sha256::digest(&archive))
        );
        let entry = |name| {
            format!(
                "provider \"example.com/test/{name}\" {{\n  version = \"1.0.0\"\n  hashes = [{hashes}]\n}}\n"
            )
        };
        repo.write("tf/.terraform.lock.hcl", entry("random") + &entry("unused"));
        repo.commit();
    }
    repo.write(
        "../cli.tfrc",
        format!(
            "provider_installation {{\n  filesystem_mirror {{ path = {:?} }}\n}}\n",
            repo.beside("mirror")
        ),
    );
    repo.set("TF_CLI_CONFIG_FILE", repo.beside("cli.tfrc").display());
    if has_user_cache {
        repo.set("TF_PLUGIN_CACHE_DIR", repo.beside("cache").display());
    }
    assert_eq!(
        repo.run("plan --jobs 16 --format json")
            .exits(0)
            .with("status", "changes")
            .len(),
        16
    );
    assert!(
        repo.path(if has_user_cache {
            "../cache/example.com"
        } else {
            ".fleetrun/plugins/example.com"
        })
        .exists()
    );
    repo.assert_clean();
}

#[test]
fn sixteen_units_init_at_once_under_terraform() {
    sixteen_inits_share_a_cold_cache("terraform", false, false);
}

#[test]
fn sixteen_units_init_at_once_in_the_users_own_cache() {
    sixteen_inits_share_a_cold_cache("tofu", true, false);
}

#[test]
fn a_lock_file_from_another_platform_with_a_provider_too_many_serves_and_is_not_edited() {
    sixteen_inits_share_a_cold_cache("tofu", false, true);
}

fn a_remote_module_is_downloaded_once(tool_name: &str) {
    let writes = "resource \"terraform_data\" \"a\" {\n  input = [path.module, fileexists(\"${path.module}/left\")]\n  \
                  provisioner \"local-exec\" { command = \"touch ${path.module}/left\" }\n}\n";
    let remote = Repo::of(&[
        ("main.tf", "module \"inner\" { source = \"./inner\" }\n"),
        ("inner/main.tf", writes),
    ]);
    let call = format!(
        "{BACKEND}module \"m\" {{ source = \"git::file://{}\" }}\n",
        remote.path("").display()
    );
    let mut repo = clusters(tool_name, 3, &call);
    watch(&mut repo, &["git"]);
    // One at a time, the first unit has written into its module before the next starts.
    repo.run("apply --yes --jobs 1").exits(0);
    assert_eq!(calls(&repo, "git clone"), 1);
    assert_lacks(&repo.states().concat().replace(' ', ""), &["inner\",true"]);

    // A unit that downloads for itself arrives at the same paths, and so at the same plan.
    repo.remove(".fleetrun/files");
    assert_eq!(repo.statuses("plan --only n2", 0)["n2:s"], "no-changes");
    assert_eq!(calls(&repo, "git clone"), 2);
    repo.assert_clean();
}

#[test]
fn a_remote_module_is_downloaded_once_under_tofu() {
    a_remote_module_is_downloaded_once("tofu");
}

#[test]
fn a_remote_module_is_downloaded_once_under_terraform() {
    a_remote_module_is_downloaded_once("terraform");
}

#[test]
fn terragrunt_starts_once_for_most_plans_and_learns_the_version_once() {
    let mut repo = Repo::fixture("terragrunt");
    watch(&mut repo, &["terragrunt", "tofu"]);
    let relayed = repo.run("plan --jobs 1 --format json").exits(0);
    assert_eq!(relayed.with("status", "changes").len(), 2);
    assert_eq!(
        ["terragrunt", "tofu show", "tofu -version"].map(|start| calls(&repo, start)),
        [3, 2, 1]
    );

    // A whole path goes past the relay.
    watch(&mut repo, &["terragrunt", "tofu"]);
    repo.set("TG_TF_PATH", tool("tofu").display());
    assert_eq!(
        repo.run("plan --jobs 1 --format json").exits(0).stdout,
        relayed.stdout
    );
    assert_eq!(calls(&repo, "terragrunt"), 5);
}

#[test]
fn a_terragrunt_unit_with_a_provider_plans_at_the_first_try_in_a_kept_cache() {
    let mut repo = Repo::fixture("terragrunt");
    let file = format!(
        "../mirror/example.com/test/random/1.0.0/{}/terraform-provider-random",
        platform()
    );
    repo.link(&file, &tool("terraform-provider-random").to_string_lossy());
    let mirror = format!(
        "provider_installation {{\n  filesystem_mirror {{ path = {:?} }}\n}}\n",
        repo.beside("mirror")
    );
    repo.write("../cli.tfrc", mirror);
    repo.set("TF_CLI_CONFIG_FILE", repo.beside("cli.tfrc").display());
    repo.write(
        "tf/shared/modules/talos/random.tf",
        "terraform {\n  required_providers {\n    random = { source = \"example.com/test/random\" }\n  }\n}\n",
    );
    repo.commit();
    repo.run("plan").exits(0);

    watch(&mut repo, &["terragrunt", "tofu"]);
    repo.run("plan").exits(0);
    assert_eq!(
        ["terragrunt", "tofu plan"].map(|start| calls(&repo, start)),
        [3, 2]
    );
}

#[test]
fn only_brief_commands_inherit_the_gogc_that_terragrunt_is_given() {
    let mut repo = Repo::fixture("terragrunt");
    repo.env.remove("GOGC");
    watch(&mut repo, &["terragrunt", "tofu"]);
    for name in ["terragrunt", "tofu"] {
        repo.replace(&format!("../bin/{name}"), "$*", "$1 GOGC=$GOGC.");
    }
    repo.run("apply --yes --only */prod/c01-talos").exits(0);
    let calls = repo.read("../home/calls");
    assert_has(
        &calls,
        &[
            "tofu init GOGC=400.",
            "tofu plan GOGC=.",
            "tofu apply GOGC=.",
        ],
    );
    assert_lacks(&calls, &["terragrunt run GOGC=."]);
}

#[test]
fn a_hook_on_show_still_runs() {
    let repo = Repo::fixture("terragrunt");
    let hook = "terraform {\n  after_hook \"note\" {\n    commands = [\"show\"]\n    execute = [\"touch\", \"${get_env(\"HOME\")}/shown\"]\n  }\n}\n";
    repo.append("tf/deployment/root.hcl", hook);
    repo.run("plan --only */prod/c01-talos").exits(0);
    assert!(repo.beside("home/shown").exists());
}

#[test]
fn a_version_constraint_is_held_to_the_units_own_tool() {
    let mut repo = Repo::fixture("terragrunt");
    watch(&mut repo, &["tofu"]);
    // As a version manager would, it answers by folder.
    let chooses =
        "case \"$* $PWD\" in '-version '*/staging/*) echo OpenTofu v9.0.0; exit ;; esac\nexec ";
    repo.replace("../bin/tofu", "exec ", chooses);
    repo.append(
        "tf/deployment/staging/c01-talos/terragrunt.hcl",
        "terraform_version_constraint = \">= 9\"\n",
    );
    assert_eq!(
        repo.run("plan --jobs 1 --format json")
            .exits(0)
            .with("status", "changes")
            .len(),
        2
    );
}

#[test]
fn the_relay_passes_on_any_environment_and_a_failed_plan() {
    let repo = Repo::fixture("terragrunt");
    let narrow = "terraform {\n  extra_arguments \"path\" {\n    commands = [\"plan\"]\n    env_vars = { PATH = \"/nowhere\" }\n  }\n";
    repo.replace(&format!("{DNS}/terragrunt.hcl"), "terraform {\n", narrow);
    repo.replace(
        &format!("{DNS}/terragrunt.hcl"),
        "inputs = {",
        "inputs = { \"with-dash\" = \"given\",",
    );
    let check = "variable \"with-dash\" { default = \"lost\" }\noutput \"o\" {\n  value = 1\n  \
                 precondition {\n    condition = var.with-dash == \"\"\n    error_message = \"It is ${var.with-dash}.\"\n  }\n}\n";
    repo.append("tf/shared/modules/dns/main.tf", check);
    let ran = repo.run("apply --yes --only */prod/*").exits(1);
    assert_has(
        &ran.stdout,
        &["1 unit failed, 1 unit applied", "It is given."],
    );
}

#[test]
fn a_signal_to_the_relay_reaches_the_tool_which_is_waited_for() {
    let mut repo = Repo::fixture("terragrunt");
    watch(&mut repo, &["tofu"]);
    let slow = "if [ \"$1\" = plan ]; then\n  trap 'echo \"Error: stopped in good order\" >&2; exit 1' INT\n  \
                kill -TERM $PPID; for _ in $(seq 600); do sleep 0.1; done\nfi\nexec ";
    repo.replace("../bin/tofu", "exec ", slow);
    assert_has(
        &repo.run("plan --only */prod/c01-talos").exits(1).stdout,
        &["stopped in good order"],
    );
}

#[test]
fn a_root_is_initialised_once_each_unit_keeps_its_own_state_and_an_empty_plan_is_not_shown() {
    for name in ["tofu", "terraform"] {
        let code = format!(
            "{BACKEND}resource \"terraform_data\" \"a\" {{}}\noutput \"id\" {{ value = terraform_data.a.id }}\n"
        );
        let mut repo = clusters(name, 3, &code);
        watch(&mut repo, &[name]);
        let count = |repo: &Repo, command: &str| {
            repo.read("../home/calls")
                .lines()
                .filter(|line| line.split(' ').any(|word| word == command))
                .count()
        };
        repo.run("apply --yes").exits(0);
        assert_eq!(count(&repo, "init"), 1);
        assert_eq!(
            repo.states()
                .iter()
                .collect::<std::collections::BTreeSet<_>>()
                .len(),
            3
        );

        repo.write("../home/calls", "");
        assert_eq!(
            repo.run("plan --all --format json")
                .exits(0)
                .with("status", "no-changes")
                .len(),
            3
        );
        assert_eq!(
            ["plan", "show"].map(|command| count(&repo, command)),
            [3, 0]
        );
    }
}
