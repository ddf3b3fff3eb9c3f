//! A unit is current only once all of its code is applied, as the config has it.

use std::fs;

use crate::support::{
    Ran, Repo, assert_has, assert_lacks,
    github::GitHub,
    runner,
    things::{TERRAGRUNT, THING, remote_state},
};

const NONE: [&str; 0] = [];

fn apply_with(repo: &Repo, name: &str, value: &str) -> Ran {
    repo.fleetrun(&["apply", "--yes"])
        .env(name, value)
        .output()
        .unwrap()
        .into()
}

fn terragrunt(units: &[(&str, &str)]) -> Repo {
    let repo = Repo::of(&[("fleetrun.yaml", TERRAGRUNT)]);
    for (name, config) in units {
        repo.add_terragrunt_unit(name, &(remote_state(name) + config));
    }
    repo.commit();
    repo
}

#[test]
fn stray_arguments_are_dropped_or_refused_and_harmless_ones_pass() {
    let repo = Repo::with_stack(THING, "wrapper: [./wrap]\n");
    repo.script(
        "wrap",
        "echo \"$TF_CLI_ARGS_plan\" >$HOME/passed; exec \"$@\"",
    );
    for (name, value) in [
        ("TF_CLI_ARGS_plan", "-var size=9"),
        ("TF_CLI_ARGS", "-var-file=x"),
        ("TF_WORKSPACE", "other"),
    ] {
        assert_has(
            &apply_with(&repo, name, value).exits(1).stdout,
            &[name, "unset it"],
        );
    }
    let ran = apply_with(
        &repo,
        "TF_CLI_ARGS_plan",
        "-destroy -target 'a.b[\"c d\"]' -parallelism 3 --refresh-only",
    )
    .exits(0);
    assert_has(&ran.stderr, &["-destroy in TF_CLI_ARGS_plan is ignored"]);
    assert_eq!(
        (repo.read("../home/passed").as_str(), repo.events("made")),
        ("-parallelism 3\n", vec!["net".to_owned()])
    );
}

#[test]
fn a_backend_setting_from_the_environment_may_fill_a_gap_and_not_override_the_code() {
    let repo = Repo::with_stack(THING, "");
    repo.write("fleetrun.yaml", "version: 1\nstacks: [{path: live/a}]\n");
    let setting = format!(
        "-backend-config=path={}",
        repo.beside("state/given.tfstate").display()
    );
    apply_with(&repo, "TF_CLI_ARGS_init", &setting).exits(0);
    assert_eq!(repo.output("given", "size"), 1);
    repo.replace(
        "live/a/main.tf",
        "\"local\" {}",
        "\"local\" { path = \"own.tfstate\" }",
    );
    assert_has(
        &apply_with(&repo, "TF_CLI_ARGS_init", &setting)
            .exits(1)
            .stdout,
        &["would override the backend"],
    );
}

#[test]
fn a_backend_setting_is_never_read_as_a_template() {
    for tool in ["tofu", "terraform"] {
        let repo = Repo::with_stack(THING, &format!("tool: {tool}\n"));
        repo.replace("fleetrun.yaml", "stack.name", "env.KEY");
        apply_with(&repo, "KEY", "a${1+1}%{b$${c").exits(0);
        assert_eq!(repo.output("a${1+1}%{b$${c", "size"), 1);
    }
}

#[test]
fn leftover_cloud_keys_do_not_reach_a_tool_that_has_a_federated_identity() {
    let config = "wrapper: [./wrap]\ncredentials:\n  aws: {role_arn: 'arn:aws:iam::111111111111:role/a'}\n  azure: {client_id: c, tenant_id: t}\n\
                  waves: [{name: all, secrets: {plan: {ARM_ACCESS_KEY: KEY}}}]\n";
    let mut repo = Repo::with_stack("", config);
    let github = GitHub::start();
    repo.script("wrap", "env >$HOME/env; exec \"$@\"");
    for name in ["AWS_ACCESS_KEY_ID", "AWS_PROFILE", "ARM_CLIENT_SECRET"] {
        repo.set(name, "leftover");
    }
    for name in ["ARM_ACCESS_KEY", "GOOGLE_CREDENTIALS"] {
        repo.set(name, "meant");
    }
    repo.run("plan").exits(0);
    assert_has(&repo.read("../home/env"), &["AWS_PROFILE=leftover"]);
    runner::federate(&mut repo, &github);
    assert_has(
        &repo.run("plan").exits(0).stderr,
        &["AWS_ACCESS_KEY_ID is ignored"],
    );
    assert_has(
        &repo.read("../home/env"),
        &[
            "AWS_ROLE_ARN=",
            "ARM_ACCESS_KEY=meant",
            "GOOGLE_CREDENTIALS=meant",
        ],
    );
    assert_lacks(&repo.read("../home/env"), &["leftover"]);
}

#[test]
fn a_plan_that_a_wrapper_targets_leaves_the_unit_due() {
    for tool in ["tofu", "terraform"] {
        let repo = Repo::with_stack(
            &format!("{THING}resource \"terraform_data\" \"urgent\" {{}}\n"),
            &format!("wrapper: [./wrap]\ntool: {tool}\n"),
        );
        repo.script(
            "wrap",
            "test \"$3\" = plan && exec \"$@\" $ONLY; exec \"$@\"",
        );
        assert_has(
            &apply_with(&repo, "ONLY", "-target=terraform_data.urgent")
                .exits(1)
                .stdout,
            &["only part of the code"],
        );
        repo.run("apply --yes").exits(0);
        assert_eq!(repo.events("made"), ["net"]);
    }
}

#[test]
fn an_error_that_terragrunt_ignores_still_fails_the_plan_or_the_apply() {
    let repo = terragrunt(&[(
        "a",
        "errors {\n  ignore \"all\" {\n    ignorable_errors = [\".*\"]\n  }\n}\n",
    )]);
    let gate = "variable \"number\" { default = \"1\" }\nresource \"terraform_data\" \"gate\" {\n  input = tonumber(var.number)\n  \
                provisioner \"local-exec\" { command = \"test -z \\\"$BUSY\\\"\" }\n}\n";
    repo.append("live/a/main.tf", gate);
    assert_has(
        &apply_with(&repo, "TF_VAR_number", "one").exits(1).stdout,
        &["Invalid function argument"],
    );
    assert_has(
        &apply_with(&repo, "BUSY", "yes").exits(1).stdout,
        &["local-exec provisioner error"],
    );
    assert_eq!(repo.statuses("apply --yes", 0)["live/a"], "applied");
}

#[test]
fn an_empty_plan_is_applied_as_it_may_rewrite_the_state() {
    let repo = Repo::with_stack(THING, "");
    repo.run("apply --yes").exits(0);
    let encryption = "terraform {\n  encryption {\n    key_provider \"pbkdf2\" \"k\" {\n      passphrase = \"only for this test, and long\"\n      \
                      iterations = 200000\n    }\n    method \"aes_gcm\" \"new\" { keys = key_provider.pbkdf2.k }\n    method \"unencrypted\" \"old\" {}\n    \
                      state {\n      method = method.aes_gcm.new\n      fallback { method = method.unencrypted.old }\n    }\n  }\n}\n";
    repo.write("live/a/encryption.tf", encryption);
    assert_eq!(repo.statuses("apply --yes", 0)["live/a"], "no-changes");
    assert_has(&repo.states()[0], &["encrypted_data"]);
}

#[test]
fn a_store_that_was_cut_short_calls_nothing_current() {
    let repo = Repo::with_stack(THING, "");
    repo.run("apply --yes").exits(0);
    let earlier = fs::read(repo.path(".fleetrun/store/db")).unwrap();
    repo.write("live/a/terraform.tfvars", "size = 2\n");
    repo.run("apply --yes").exits(0);
    repo.remove("live/a/terraform.tfvars");
    repo.write(".fleetrun/store/db", earlier);
    let snapshots = fs::read_dir(repo.path(".fleetrun/store"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    for file in snapshots.filter(|file| file.to_string_lossy().contains("snap.")) {
        fs::remove_file(file).unwrap();
    }
    assert_has(
        &repo.run("status").exits(0).all(),
        &["has lost its last writes", "1 behind"],
    );
    repo.run("apply --yes").exits(0);
    assert_lacks(&repo.run("status").exits(0).all(), &["has lost", "behind"]);
    assert_eq!(repo.output("a", "size"), 1);
}

#[test]
fn a_dependency_that_terragrunt_reads_in_another_workspace_is_refused() {
    let needs = "dependency \"net\" {\n  config_path = \"../net\"\n  mock_outputs = { size = \"mock\" }\n}\ninputs = { name = dependency.net.outputs.size }\n";
    let repo = terragrunt(&[("net", ""), ("app", needs)]);
    repo.replace(
        "fleetrun.yaml",
        "stacks:\n",
        "stacks:\n  - {path: live/app, workspace: prod}\n",
    );
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["live/app/terragrunt.hcl", "in another workspace"],
    );
    assert_eq!(repo.events("made"), ["net"]);
}

#[test]
fn mocks_that_terragrunt_falls_back_on_for_any_other_reason_are_not_applied() {
    let needs = "dependency \"net\" {\n  config_path = \"../net\"\n  mock_outputs = { size = \"mock\" }\n}\ninputs = { name = dependency.net.outputs.size }\n";
    let repo = terragrunt(&[("net", ""), ("app", needs)]);
    // The dependent's own commands see another store than fleetrun read the outputs from.
    repo.append("fleetrun.yaml", "wrapper: [./wrap]\n");
    repo.script(
        "wrap",
        "case $4 in */app) export FLEET_STATE=$HOME ;; esac; exec \"$@\"",
    );
    assert_has(
        &apply_with(&repo, "TG_LOG_LEVEL", "error").exits(1).stdout,
        &["used `mock_outputs`"],
    );
    assert!(!repo.beside("home/events").exists());
}

#[test]
fn terragrunt_is_asked_whether_a_unit_and_its_dependencies_are_excluded() {
    let off = "dependencies {\n  paths = [\"../below\"]\n}\nexclude {\n  if = get_env(\"FREEZE\", \"\") != \"\"\n  actions = [\"all\"]\n  exclude_dependencies = true\n}\n";
    let repo = terragrunt(&[("on", ""), ("off", off), ("below", "")]);
    apply_with(&repo, "FREEZE", "yes").exits(0);
    assert_eq!(repo.events("made"), ["on"]);
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.events("made"), ["below", "off", "on"]);
}

#[test]
fn a_unit_that_terragrunt_would_not_destroy_is_held() {
    let guarded = "prevent_destroy = get_env(\"FORCE\", \"\") == \"\"\n";
    let repo = terragrunt(&[
        ("guarded", guarded),
        (
            "excluded",
            "exclude {\n  if = true\n  actions = [\"destroy\"]\n}\n",
        ),
    ]);
    repo.run("apply --yes").exits(0);
    repo.remove("live");
    assert_has(
        &repo.run("apply --yes --allow-destroy").exits(1).stdout,
        &["2 units held", "forbids destroying it"],
    );
    assert_eq!(repo.events("destroyed"), NONE);
}
