//! What works with OpenTofu, Terraform or Terragrunt by hand works through fleetrun. `differential.rs` has the rest.

use serde_json::json;

use crate::support::{
    Ran, Repo, assert_has, assert_lacks, fixture,
    things::{HttpBackend, LOCAL, STACKS, TERRAGRUNT, THING, remote_state},
    wait_until,
};

fn two_stages(first: &str, second: &str) -> Repo {
    let repo = Repo::with_clusters(&["a"], first);
    repo.write("next/main.tf", format!("{LOCAL}{second}"));
    let next = "  next: {root: next, needs: [main], backend: {path: '{{ env.FLEET_STATE }}/next.tfstate'}}\n";
    repo.append("fleetrun.yaml", next);
    repo.commit();
    repo
}

#[test]
fn variables_that_the_backend_and_the_encryption_read_reach_every_command() {
    let early = "variable \"name\" {}\nvariable \"states\" {}\nterraform {\n  backend \"local\" { path = \"${var.states}/${var.name}.tfstate\" }\n  \
                 encryption {\n    key_provider \"pbkdf2\" \"k\" {\n      passphrase = \"only for this test, ${var.name}\"\n      iterations = 200000\n    }\n    \
                 method \"aes_gcm\" \"m\" { keys = key_provider.pbkdf2.k }\n    state { method = method.aes_gcm.m }\n    plan { method = method.aes_gcm.m }\n  }\n}\n\
                 output \"size\" { value = 4 }\n";
    let repo = two_stages("", THING);
    repo.write("root/main.tf", early);
    repo.replace(
        "fleetrun.yaml",
        "    backend: {path: '{{ env.FLEET_STATE }}/{{ cluster.name }}.tfstate'}\n",
        "",
    );
    repo.replace(
        "fleetrun.yaml",
        "vars: {",
        "vars: {states: '{{ env.FLEET_STATE }}', ",
    );
    repo.run("apply --yes --only a:main").exits(0);
    repo.run("apply --yes").exits(0);
    assert_has(&repo.read("../state/a.tfstate"), &["encrypted_data"]);
    assert_eq!(repo.output("next", "size"), 4);
    assert_eq!(
        repo.run("exec a:main -- output -raw size").exits(0).stdout,
        "4"
    );
}

#[test]
fn outputs_are_handed_on_with_their_types_and_a_null_attribute_defers_no_plan() {
    let first = "variable \"name\" {}\nresource \"terraform_data\" \"a\" { count = 1 }\noutput \"none\" { value = terraform_data.a[0].output }\n\
                 output \"all\" { value = { big = 123456789012345678901234567890, n = null, s = toset([\"b\", \"a\"]), t = \"$${x}\" } }\n";
    let second = "variable \"none\" {}\nvariable \"all\" { type = object({ big = number, n = string, s = set(string), t = string }) }\n\
                  output \"got\" { value = jsonencode([var.none, var.all]) }\n";
    let repo = two_stages(first, second);
    repo.run("apply --yes").exits(0);
    assert_eq!(
        repo.output("next", "got"),
        r#"[null,{"big":123456789012345678901234567890,"n":null,"s":["a","b"],"t":"${x}"}]"#
    );
    repo.remove(".fleetrun");
    repo.append("next/main.tf", "output \"more\" { value = 1 }\n");
    assert_eq!(repo.status_line("plan --base HEAD", 0), "changes");

    // An output that is merged and not yet applied is not taken for null.
    repo.replace("root/main.tf", "a[0].output", "a[0].id");
    repo.commit();
    repo.append("next/main.tf", "# edited\n");
    assert_eq!(repo.status_line("plan --base HEAD", 0), "deferred");
}

#[test]
fn a_lock_that_is_let_go_soon_is_waited_for() {
    let backend = HttpBackend::start();
    let repo = Repo::on_http(&backend, &["a"]);
    backend.lock("/a.tfstate", "a plan");
    let apply = repo
        .fleetrun(&["apply", "--yes"])
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    wait_until("the lock was refused", || backend.store().refused_locks > 0);
    backend.store().locks.clear();
    Ran::from(apply.wait_with_output().unwrap()).exits(0);
    assert_eq!(repo.events("made"), ["a"]);
}

#[test]
fn workspaces_of_a_local_backend_in_the_checkout_can_be_planned_again() {
    let config = format!("{STACKS}    workspace: [dev, prod]\n");
    let repo = Repo::of(&[
        ("fleetrun.yaml", &config),
        ("live/a/main.tf", &format!("{LOCAL}{THING}")),
        (".gitignore", "*.tfstate*\n"),
    ]);
    repo.run("apply --yes").exits(0);
    assert_eq!(
        repo.status_line("apply --yes --all", 0),
        "no-changes no-changes"
    );
}

#[test]
fn two_names_are_one_state_only_if_the_backend_makes_them_so() {
    let is_one = |kind: &str, first: &str, second: &str| {
        let config =
            format!("version: 1\nstacks:\n  - {{path: a, {first}}}\n  - {{path: b, {second}}}\n");
        let code = format!("terraform {{\n  backend \"{kind}\" {{}}\n}}\n");
        let repo = Repo::of(&[
            ("fleetrun.yaml", &config),
            ("a/main.tf", &code),
            ("b/main.tf", &code),
        ]);
        repo.run("check").stdout.contains("resolve to one state")
    };
    for (kind, first, second, expected) in [
        (
            "pg",
            "backend: {conn_str: x}",
            "backend: {conn_str: x, schema_name: terraform_remote_state}",
            true,
        ),
        (
            "pg",
            "backend: {conn_str: x}",
            "backend: {conn_str: x}, workspace: b",
            false,
        ),
        (
            "s3",
            "backend: {bucket: x, key: 'env:/w/k'}",
            "backend: {bucket: x, key: k}, workspace: w",
            true,
        ),
        (
            "s3",
            "backend: {bucket: x, key: k, workspace_key_prefix: p}",
            "backend: {bucket: x, key: k}",
            true,
        ),
        (
            "s3",
            "backend: {bucket: x, key: K}",
            "backend: {bucket: x, key: k}",
            false,
        ),
        (
            "s3",
            "backend: {bucket: x, key: \u{e9}}",
            "backend: {bucket: x, key: e\u{301}}",
            true,
        ),
        (
            "azurerm",
            "backend: {key: 'kenv:w'}",
            "backend: {key: k}, workspace: w",
            true,
        ),
        (
            "gcs",
            "backend: {bucket: x, prefix: p/}",
            "backend: {bucket: x, prefix: p}, workspace: default",
            true,
        ),
        ("gcs", "backend: {bucket: x}", "backend: {bucket: x}", true),
        (
            "local",
            "backend: {path: /s/a, workspace_dir: /w}, workspace: w",
            "backend: {path: /s/b, workspace_dir: /w/}, workspace: w",
            true,
        ),
        (
            "local",
            "backend: {workspace_dir: /a}, workspace: w",
            "backend: {workspace_dir: /b}, workspace: w",
            false,
        ),
        (
            "local",
            "backend: {path: ../s}",
            "backend: {path: .././s}",
            true,
        ),
        (
            "kubernetes",
            "backend: {secret_suffix: s, config_context: a}",
            "backend: {secret_suffix: s, config_context: b}",
            false,
        ),
    ] {
        assert_eq!(
            is_one(kind, first, second),
            expected,
            "{kind}: {first} and {second}"
        );
    }
}

#[test]
fn check_names_the_backend_that_cannot_save_a_plan() {
    let code = "terraform {\n  backend \"remote\" {}\n}\n";
    let repo = Repo::of(&[("fleetrun.yaml", STACKS), ("live/a/main.tf", code)]);
    assert_has(
        &repo.run("check").exits(0).stdout,
        &["`remote` backend cannot save a plan"],
    );
}

#[test]
fn the_report_has_the_tools_warnings_and_a_null_that_leaves_a_json_text() {
    let repo = Repo::with_stack(
        "resource \"terraform_data\" \"a\" { input = jsonencode({ n = 1, limit = null }) }\n",
        "",
    );
    repo.run("apply --yes").exits(0);
    repo.replace("live/a/main.tf", "n = 1, limit = null", "n = 2");
    repo.write("live/a/terraform.tfvars", "replcias = 3\n");
    let report = repo.run("plan").exits(0).stdout;
    assert_has(
        &report,
        &[
            "Warnings from the tool",
            "\"replcias\"",
            "input(json).n: 1 → 2",
            "input(json).limit: null",
        ],
    );
}

#[test]
fn an_action_is_a_change_and_an_ephemeral_resource_is_none() {
    let repo = Repo::empty();
    let line = format!("summarize {}", fixture("plan-with-actions.json").display());
    let summary = repo.run(&line).exits(0).stdout;
    assert_has(
        &summary,
        &[
            "2 to create, 1 to invoke",
            "invoke action.local_command.restart",
            "stdin: (sensitive)",
        ],
    );
    assert_lacks(&summary, &["canary"]);
    let opened = json!({"address": "ephemeral.a.b", "mode": "ephemeral", "type": "a", "change": {"actions": ["open"]}});
    repo.write(
        "plan.json",
        json!({"resource_changes": [opened]}).to_string(),
    );
    assert_eq!(repo.status_line("summarize plan.json", 0), "no-changes");
}

#[test]
fn ignore_holds_a_unit_back_from_a_shared_module_and_says_so() {
    let repo = Repo::with_stack(
        "module \"m\" { source = \"../../modules/m\" }\n",
        "    ignore: ['modules/**']\n",
    );
    repo.write("modules/m/main.tf", THING);
    repo.commit();
    let affected = repo.affected_by(|| repo.append("modules/m/main.tf", "# more\n"));
    assert!(affected.selected().is_empty());
    assert_has(
        &affected.stderr,
        &["`ignore` holds the change back", "live/a"],
    );
    assert_eq!(
        repo.selected_by(|| repo.append("live/a/main.tf", "# more\n")),
        ["live/a"]
    );
    assert_eq!(repo.status_line("apply --yes", 0), "applied");
}

#[test]
fn a_version_in_any_of_mises_files_selects_and_terragrunt_heeds_that_of_its_own_tool() {
    let mut repo = Repo::of(&[("fleetrun.yaml", TERRAGRUNT)]);
    repo.add_terragrunt_unit("a", &remote_state("a"));
    repo.commit();
    for file in [
        ".mise/config.toml",
        "live/.config/mise.toml",
        "live/a/mise/config.toml",
        ".config/mise/conf.d/x.toml",
    ] {
        assert_eq!(
            repo.selected_by(|| repo.write(file, "[tools]\nopentofu = '1.10.0'\n")),
            ["live/a"],
            "{file}"
        );
    }
    repo.write(".terraform-version", "1.5.7\n");
    let backend = HttpBackend::start();
    repo.set("FLEETRUN_RELEASES_MIRROR", &backend.url);
    repo.set("TG_TF_PATH", "terraform");
    assert_has(
        &repo.run("plan").exits(1).stdout,
        &[".terraform-version asks for terraform 1.5.7"],
    );
}

#[test]
fn terragrunt_retries_a_plan_and_its_detailed_exitcode_is_no_failure() {
    let repo = Repo::of(&[("fleetrun.yaml", TERRAGRUNT)]);
    let config = "errors {\n  retry \"busy\" {\n    retryable_errors = [\".*is busy.*\"]\n    max_attempts = 2\n    sleep_interval_sec = 0\n  }\n}\n\
                  terraform {\n  extra_arguments \"ci\" {\n    commands = [\"plan\"]\n    arguments = [\"-detailed-exitcode\"]\n  }\n  \
                  error_hook \"mend\" {\n    commands = [\"plan\"]\n    on_errors = [\".*\"]\n    execute = [\"sh\", \"-c\", \"touch $FLEET_STATE/tried\"]\n  }\n}\n\
                  inputs = { states = get_env(\"FLEET_STATE\") }\n";
    repo.add_terragrunt_unit("a", &format!("{}{config}", remote_state("a")));
    let busy = "variable \"states\" {}\noutput \"busy\" {\n  value = 1\n  precondition {\n    \
                condition = fileexists(\"${var.states}/tried\")\n    error_message = \"The service is busy.\"\n  }\n}\n";
    repo.write("live/a/busy.tf", busy);
    let planned = repo.run("plan -v").exits(0);
    assert_has(&planned.stdout, &["1 to create"]);
    assert!(repo.beside("state/tried").exists());
}

#[test]
fn a_mock_from_a_deep_include_is_never_applied_and_a_dependency_that_is_off_may_be_absent() {
    let shared = "dependency \"net\" {\n  config_path = \"unset\"\n  mock_outputs = jsondecode(run_cmd(\"echo\", \"{\\\"cidr\\\": 9}\"))\n  \
                  mock_outputs_merge_strategy_with_state = \"shallow\"\n}\n";
    let repo = Repo::of(&[("fleetrun.yaml", TERRAGRUNT), ("shared.hcl", shared)]);
    let app = "include \"shared\" {\n  path = \"../../shared.hcl\"\n  merge_strategy = \"deep\"\n}\ndependency \"net\" { config_path = \"../net\" }\n\
               dependency \"cache\" {\n  config_path = \"../cache\"\n  enabled = fileexists(\"../cache/terragrunt.hcl\")\n}\n\
               inputs = { size = dependency.net.outputs.cidr, name = try(dependency.cache.outputs.name, \"alone\") }\n";
    repo.add_terragrunt_unit("net", &remote_state("net"));
    repo.add_terragrunt_unit("app", &format!("{}{app}", remote_state("app")));
    assert_has(&repo.run("check").exits(0).stdout, &["no problems"]);
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["waits for cidr from live/net"],
    );
    repo.write("live/net/cidr.tf", "output \"cidr\" { value = 24 }\n");
    repo.run("apply --yes").exits(0);
    assert_eq!(
        (repo.output("app", "size"), repo.events("made")),
        (json!("24"), vec!["alone".into(), "net".into()])
    );
}

#[test]
fn the_first_target_of_an_overridden_dependency_is_needed_only_if_its_include_is_exposed() {
    let repo = Repo::of(&[
        ("fleetrun.yaml", TERRAGRUNT),
        (
            "shared.hcl",
            "dependency \"db\" { config_path = \"../usual\" }\n",
        ),
    ]);
    for name in ["usual", "own"] {
        repo.add_terragrunt_unit(name, &remote_state(name));
    }
    for (exposes, needs) in [
        (false, json!(["live/own"])),
        (true, json!(["live/own", "live/usual"])),
    ] {
        let include = format!(
            "include \"shared\" {{\n  path = \"../../shared.hcl\"\n  expose = {exposes}\n}}\n"
        );
        repo.add_terragrunt_unit(
            "app",
            &format!("{include}dependency \"db\" {{ config_path = \"../own\" }}\n"),
        );
        let mut found = repo.run("graph --format json").exits(0).unit("live/app")["needs"].clone();
        found
            .as_array_mut()
            .unwrap()
            .sort_by_key(ToString::to_string);
        assert_eq!(found, needs);
    }
}

#[test]
fn no_stage_of_a_cluster_shows_a_column_that_was_never_applied() {
    let repo = two_stages(THING, "");
    repo.replace("fleetrun.yaml", "needs: [main], ", "");
    repo.commit();
    repo.run("apply --yes").exits(0);
    repo.write("clusters/a/cluster.yaml", "label: new\n");
    repo.commit();
    let shown = || {
        ["a:main", "a:next"].map(|id| {
            repo.run("status --column label --format json").unit(id)["columns"]["label"].clone()
        })
    };
    assert_eq!(shown(), ["a", "a"]);
    repo.run("apply --yes").exits(0);
    assert_eq!(shown(), ["new", "new"]);
}
