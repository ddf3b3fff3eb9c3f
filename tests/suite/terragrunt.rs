//! Terragrunt units: what selects them, and that no mock is ever applied.

use crate::support::{Repo, assert_has, assert_lacks};

const NOTHING: [&str; 0] = [];
const TALOS: [&str; 2] = [
    "tf/deployment/prod/c01-talos",
    "tf/deployment/staging/c01-talos",
];
const DNS: [&str; 2] = [
    "tf/deployment/prod/c01-dns",
    "tf/deployment/staging/c01-dns",
];
const CONFIG: (&str, &str) = (
    "fleetrun.yaml",
    "version: 1\ntool: terragrunt\nstacks: [{path: 'live/**'}]\n",
);

#[test]
fn modules_includes_and_the_files_that_they_read_select_their_units() {
    let repo = Repo::fixture("terragrunt");
    let ran = repo.affected_by(|| repo.append("tf/shared/modules/talos/main.tf", "# more\n"));
    assert_eq!(
        (ran.selected(), ran.with("change", "downstream")),
        (TALOS.map(String::from).into(), DNS.map(String::from).into())
    );
    assert_eq!(
        repo.selected_by(|| repo.append("tf/shared/modules/dns/main.tf", "# more\n")),
        DNS
    );
    assert_eq!(
        repo.selected_by(|| repo.replace(&format!("{}/terragrunt.hcl", TALOS[0]), "1.30", "1.31")),
        [TALOS[0]]
    );
    assert_eq!(
        repo.selected_by(|| repo.append("tf/deployment/root.hcl", "# more\n"))
            .len(),
        4
    );
    assert_eq!(
        repo.selected_by(|| repo.write("tf/deployment/common.yaml", "domain: new.example\n"))
            .len(),
        4
    );
    assert_eq!(
        repo.selected_by(|| repo.write("tf/shared/modules/README.md", "x")),
        NOTHING
    );
    assert_eq!(
        repo.selected_by(|| repo.write(&format!("{}/README.md", DNS[0]), "x")),
        NOTHING
    );
}

#[test]
fn a_version_file_selects_the_units_to_which_it_is_nearest() {
    let repo = Repo::fixture("terragrunt");
    let pin = |file: &str, text: &str| repo.selected_by(|| repo.write(file, text));
    assert_eq!(
        pin(&format!("{}/.opentofu-version", DNS[0]), "1.9.0"),
        [DNS[0]]
    );
    assert_eq!(
        pin("tf/deployment/prod/.opentofu-version", "1.10.0"),
        [TALOS[0]]
    );
    assert_eq!(pin(".opentofu-version", "1.11.0"), [DNS[1], TALOS[1]]);
    assert_eq!(
        pin(&format!("{}/mise.toml", DNS[1]), "opentofu = '1.8.0'"),
        [DNS[1]]
    );
    assert_eq!(pin(".tool-versions", "nodejs 22"), NOTHING);
}

#[test]
fn a_source_is_evaluated_and_both_arms_of_an_open_choice_count() {
    let source = |expression: &str| {
        format!(
            "locals {{\n  base = \"${{get_repo_root()}}/modules\"\n}}\nterraform {{\n  source = {expression}\n}}\n"
        )
    };
    let repo = Repo::of(&[
        CONFIG,
        ("modules/a/main.tf", ""),
        ("modules/b/main.tf", ""),
        (
            "live/decided/terragrunt.hcl",
            &source(
                "basename(get_terragrunt_dir()) == \"decided\" ? \"${local.base}//a\" : \"${local.base}//b\"",
            ),
        ),
        (
            "live/open/terragrunt.hcl",
            &source("get_env(\"X\", \"\") == \"\" ? \"../../modules//a\" : \"../../modules/b\""),
        ),
        (
            "live/command/terragrunt.hcl",
            &source("\"${local.base}/${run_cmd(\"touch\", \"${get_repo_root()}/ran\")}\""),
        ),
    ]);
    assert_eq!(
        repo.selected_by(|| repo.write("modules/a/main.tf", "# a\n")),
        ["live/command", "live/decided", "live/open"]
    );
    assert_eq!(
        repo.selected_by(|| repo.write("modules/b/main.tf", "# b\n")),
        ["live/command", "live/open"]
    );
    assert!(!repo.path("ran").exists());
}

#[test]
fn a_pinned_source_is_selected_by_its_ref_and_not_by_the_module() {
    let unit = "locals {\n  pins = read_terragrunt_config(find_in_parent_folders(\"pins.hcl\"))\n}\n\
                terraform {\n  source = \"git::https://example.com/this.git//modules/a?ref=${local.pins.locals.ref}\"\n}\n";
    let pins = "locals {\n  ref = trimspace(file(\"VERSION\"))\n}\n";
    let repo = Repo::of(&[
        CONFIG,
        ("modules/a/main.tf", ""),
        ("live/pins.hcl", pins),
        ("live/VERSION", "v1"),
        ("live/app/terragrunt.hcl", unit),
    ]);
    assert_eq!(
        repo.selected_by(|| repo.write("modules/a/main.tf", "# a\n")),
        NOTHING
    );
    assert_eq!(
        repo.selected_by(|| repo.write("live/VERSION", "v2")),
        ["live/app"]
    );
}

#[test]
fn an_included_config_is_no_unit_and_may_hold_the_source_and_dependencies() {
    let shared = "terraform {\n  source = \"${get_parent_terragrunt_dir()}/../modules//${basename(path_relative_to_include())}\"\n}\n";
    let include = "include {\n  path = find_in_parent_folders()\n}\n";
    let needs = "dependency \"net\" {\n  config_path = \"../net\"\n}\ninputs = { id = dependency.net.outputs.id }\n";
    let repo = Repo::of(&[
        CONFIG,
        ("live/terragrunt.hcl", shared),
        ("common/needs.hcl", needs),
        ("live/prod/net/terragrunt.hcl", include),
        (
            "live/prod/app/terragrunt.hcl",
            &format!("{include}include \"needs\" {{\n  path = \"../../../common/needs.hcl\"\n}}\n"),
        ),
        (
            "live/prod/last/terragrunt.hcl",
            &format!("{include}dependencies {{\n  paths = [\"../net\"]\n}}\n"),
        ),
        (
            "modules/net/main.tf",
            "locals {\n  rules = file(\"rules.json\")\n}\n",
        ),
    ]);
    assert_eq!(
        repo.selected_by(|| repo.append("live/terragrunt.hcl", "# more\n")),
        ["live/prod/app", "live/prod/last", "live/prod/net"]
    );
    // The module runs in a copy that the unit's own files are laid over.
    let ran = repo.affected_by(|| repo.write("live/prod/net/rules.json", "{}"));
    assert_eq!(
        ran.field("change"),
        [
            ("live/prod/app".into(), "downstream".into()),
            ("live/prod/net".into(), "changed".into())
        ]
        .into()
    );
}

#[test]
fn var_files_in_arguments_and_generated_module_calls_count() {
    let unit = r#"
        terraform {
          source = "../../module"
          extra_arguments "files" {
            arguments = ["-var-file=${get_terragrunt_dir()}/${get_env("E")}.tfvars", "-var-file=shared.tfvars"]
          }
        }
        generate "call" {
          contents = "module \"m\" {\n  source = \"${get_repo_root()}/called\"\n}"
        }
        inputs = read_tfvars_file(find_in_parent_folders("./envs/${get_env("E")}.tfvars"))
    "#;
    let repo = Repo::of(&[
        CONFIG,
        ("module/main.tf", ""),
        ("live/app/terragrunt.hcl", unit),
    ]);
    for file in [
        "live/app/prod.tfvars",
        "module/shared.tfvars",
        "called/main.tf",
        "envs/prod.tfvars",
    ] {
        assert_eq!(
            repo.selected_by(|| repo.write(file, "")),
            ["live/app"],
            "{file}"
        );
    }
    assert_eq!(
        repo.selected_by(|| repo.write("other/prod.tfvars", "")),
        NOTHING
    );
}

#[test]
fn a_stack_file_is_named_in_a_warning() {
    let repo = Repo::of(&[
        CONFIG,
        ("live/prod/terragrunt.stack.hcl", "unit \"a\" {}\n"),
    ]);
    assert_has(
        &repo.run("affected --base HEAD").exits(0).stderr,
        &["warning: live/prod/terragrunt.stack.hcl", "never selected"],
    );
}

fn applies_without_mocks(tool: &str) {
    let mut repo = Repo::fixture("terragrunt");
    repo.set("TG_TF_PATH", crate::support::tool(tool).display());
    let planned = repo.run("plan --format json").exits(0);
    assert_eq!(
        (
            planned.with("status", "changes"),
            planned.with("status", "deferred")
        ),
        (TALOS.map(String::from).into(), DNS.map(String::from).into())
    );
    // Alone, a dependent has only mocks to go on.
    assert_eq!(
        repo.statuses(&format!("apply --yes --only {}", DNS[0]), 1)[DNS[0]],
        "deferred"
    );
    assert_eq!(
        repo.run("apply --yes --format json")
            .exits(0)
            .with("status", "applied")
            .len(),
        4
    );

    repo.replace(
        &format!("{}/terragrunt.hcl", TALOS[0]),
        "name = \"c01\"",
        "name = \"renamed\"",
    );
    repo.commit();
    assert_eq!(
        repo.statuses("plan", 0),
        [
            (DNS[0].into(), "deferred".into()),
            (TALOS[0].into(), "changes".into())
        ]
        .into()
    );
    repo.run("apply --yes").exits(0);
    let states: Vec<String> = repo
        .states()
        .iter()
        .map(|state| state.replace(' ', ""))
        .collect();
    assert_eq!(states.len(), 4);
    assert_has(
        &states.concat(),
        &[
            "\"target\":\"renamed.int.acme.example\"",
            "\"target\":\"c01.int.acme.example\"",
        ],
    );
    assert_lacks(&states.concat(), &["MOCK"]);
    repo.assert_clean();
}

#[test]
fn units_apply_with_no_mock_under_tofu() {
    applies_without_mocks("tofu");
}

#[test]
fn units_apply_with_no_mock_under_terraform() {
    applies_without_mocks("terraform");
}

#[test]
fn mocks_that_would_stand_in_for_good_are_never_applied() {
    let repo = Repo::fixture("terragrunt");
    let [merging, skipping] = DNS.map(|unit| format!("{unit}/terragrunt.hcl"));
    repo.replace(
        &merging,
        "mock_outputs = { endpoint = \"MOCK\" }",
        "mock_outputs = { other = \"MOCK\" }\n  mock_outputs_merge_strategy_with_state = \"shallow\"",
    );
    repo.replace(&merging, "outputs.endpoint", "outputs.other");
    repo.replace(
        &skipping,
        "  mock_outputs =",
        "  skip_outputs = true\n  mock_outputs =",
    );
    let ran = repo.run("apply --yes --format json").exits(1);
    assert_eq!(
        [&ran.unit(DNS[0])["status"], &ran.unit(DNS[1])["status"]],
        ["deferred", "failed"]
    );
    assert_lacks(&repo.states().concat(), &["MOCK"]);
}

#[test]
fn a_dependency_that_is_left_out_must_have_real_outputs_too() {
    let repo = Repo::fixture("terragrunt");
    repo.write(
        "../dns.yaml",
        repo.read("fleetrun.yaml") + "    exclude: ['**/*-talos', tf/deployment/staging]\n",
    );
    assert_eq!(
        repo.statuses("plan --config ../dns.yaml", 0),
        [(DNS[0].into(), "deferred".into())].into()
    );
    repo.run(&format!("apply --yes --only {}", TALOS[0]))
        .exits(0);
    assert_eq!(
        repo.statuses("apply --yes --config ../dns.yaml", 0)[DNS[0]],
        "applied"
    );
    assert_lacks(&repo.states().concat(), &["MOCK"]);
}
