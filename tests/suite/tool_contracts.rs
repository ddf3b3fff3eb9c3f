//! What the tools need of whoever runs them: variables and a workspace for every command, types, and a clean folder.

use crate::support::{Repo, assert_has, assert_lacks, team::Team};

const BACKEND: &str = "terraform {\n  backend \"local\" {}\n}\n";

/// Each root is a stage of the whole fleet, and needs the one before it.
fn chain(roots: &[(&str, &str)]) -> Repo {
    let repo = Repo::of(&[("fleetrun.yaml", "version: 1\nstages:\n")]);
    let mut needed = "";
    for (name, code) in roots {
        let backend = format!("{{path: '{{{{ env.FLEET_STATE }}}}/{name}.tfstate'}}");
        repo.append(
            "fleetrun.yaml",
            &format!(
                "  {name}: {{root: {name}, scope: fleet, needs: [{needed}], backend: {backend}}}\n"
            ),
        );
        repo.write(&format!("{name}/main.tf"), format!("{BACKEND}{code}\n"));
        needed = name;
    }
    repo.commit();
    repo
}

fn holding(text: &str) -> String {
    format!("resource \"terraform_data\" \"it\" {{ input = \"{text}\" }}\n")
}

#[test]
fn a_token_from_a_data_source_is_fresh_for_a_provider_and_holds_no_review() {
    let cluster = r#"
        variable "cloud" {}
        data "terraform_remote_state" "cloud" {
          backend = "local"
          config  = { path = var.cloud }
        }
        output "token" {
          value     = data.terraform_remote_state.cloud.outputs.token
          sensitive = true
        }
        resource "terraform_data" "nodes" { input = "v1" }"#;
    let addons = r#"
        variable "token" { ephemeral = true }
        resource "terraform_data" "chart" {
          triggers_replace = "v1"
          provisioner "local-exec" { command = "echo ${var.token} >$FLEET_STATE/used" }
        }"#;
    let mut repo = chain(&[("cluster", cluster), ("addons", addons)]);
    repo.append("fleetrun.yaml", "external_vars: [cloud]\n");
    repo.set("TF_VAR_cloud", repo.beside("cloud.json").display());
    let issue = |repo: &Repo, token: &str| {
        let outputs = serde_json::json!({"token": {"value": token, "type": "string"}});
        let state =
            serde_json::json!({"version": 4, "serial": 1, "lineage": "cloud", "outputs": outputs});
        repo.write("../cloud.json", state.to_string());
    };
    issue(&repo, "token-one");
    let team = Team::adopt(repo, "").recorded();

    let pull = team.propose(|repo| repo.replace("addons/main.tf", "v1", "v2"));
    issue(&team.repo, "token-two");
    assert_lacks(
        &team.merge(pull).in_one_job().exits(0).all(),
        &["token-two"],
    );
    assert_eq!(team.repo.read("../state/used"), "token-two\n");

    let pull = team.propose(|repo| repo.replace("cluster/main.tf", "v1", "v2"));
    issue(&team.repo, "token-three");
    team.merge(pull).in_one_job().exits(0);
    assert_eq!(team.status(), ["addons current", "cluster current"]);
}

#[test]
fn a_plan_that_fails_is_deferred_only_while_a_unit_above_it_has_changes() {
    let repo = chain(&[("first", &holding("v1")), ("second", ""), ("third", "")]);
    repo.run("apply --yes").exits(0);
    repo.append("third/main.tf", &holding("${tonumber(\"no number\")}"));
    assert_eq!(repo.statuses("plan", 1)["third"], "failed");
    repo.replace("first/main.tf", "v1", "v2");
    assert_has(
        &repo.run("plan").exits(0).stdout,
        &["Cannot be planned yet", "cannot convert"],
    );
    assert_eq!(repo.statuses("apply --yes", 1)["third"], "failed");
}

#[test]
fn a_set_stays_a_set_and_an_upstreams_key_opens_a_state() {
    let keys = "output \"key\" {\n  value = \"a passphrase for this test\"\n  sensitive = true\n}";
    let network = r#"
        variable "key" { sensitive = true }
        terraform {
          encryption {
            key_provider "pbkdf2" "main" {
              passphrase = var.key
              iterations = 200000
            }
            method "aes_gcm" "main" { keys = key_provider.pbkdf2.main }
            state { method = method.aes_gcm.main }
          }
        }
        output "zones" { value = toset(["a", "b"]) }"#;
    let pools =
        "variable \"zones\" {}\nresource \"terraform_data\" \"pool\" { for_each = var.zones }";
    let repo = chain(&[("keys", keys), ("network", network), ("pools", pools)]);
    repo.run("apply --yes").exits(0);
    repo.append("pools/main.tf", &holding("more"));
    assert_eq!(repo.statuses("plan", 0)["pools"], "changes");
    assert_has(
        &repo.run("exec network -- output").exits(0).stdout,
        &["toset"],
    );
}

#[test]
fn a_source_may_read_the_workspace() {
    let config = "version: 1\nstacks: [{path: app, workspace: [dev, test, prod], backend: {workspace_dir: '{{ env.FLEET_STATE }}'}}]\n";
    let root =
        format!("{BACKEND}module \"it\" {{ source = \"../modules/${{terraform.workspace}}\" }}\n");
    let repo = Repo::of(&[("fleetrun.yaml", config), ("app/main.tf", &root)]);
    for name in ["dev", "test", "prod"] {
        repo.write(
            &format!("modules/{name}/main.tf"),
            holding(&format!("for {name}")),
        );
    }
    repo.run("apply --yes --jobs 1").exits(0);
    for name in ["dev", "test", "prod"] {
        assert_has(
            &repo.read(&format!("../state/{name}/terraform.tfstate")),
            &[&format!("for {name}")],
        );
    }
}

#[test]
fn a_module_on_a_branch_is_one_commit_in_a_run_and_the_newest_in_the_next() {
    let module = Repo::of(&[("main.tf", &holding("first commit"))]);
    let folder = module.path("").display().to_string();
    let call = format!("module \"it\" {{ source = \"git::file://{folder}?ref=main\" }}\n");
    let moves_the_branch = format!(
        "{call}resource \"terraform_data\" \"push\" {{\n  provisioner \"local-exec\" {{ command = \"git -C {folder} commit -qam more\" }}\n}}"
    );
    let repo = chain(&[("early", &moves_the_branch), ("late", &call)]);
    module.write("main.tf", holding("second commit"));
    repo.run("apply --yes").exits(0);
    assert_lacks(&repo.states().concat(), &["second commit"]);
    repo.run("apply --yes --all").exits(0);
    assert_lacks(&repo.states().concat(), &["first commit"]);
}

#[test]
fn terragrunts_cache_loses_the_file_that_its_module_has_dropped() {
    let remote_state = "remote_state {\n  backend = \"local\"\n  config = { path = \"${get_env(\"FLEET_STATE\")}/app.tfstate\" }\n}\n";
    for state in [remote_state, ""] {
        let repo = Repo::of(&[
            (
                "fleetrun.yaml",
                "version: 1\ntool: terragrunt\nstacks: [{path: app}]\n",
            ),
            (
                "app/terragrunt.hcl",
                &format!("terraform {{ source = \"../module\" }}\n{state}"),
            ),
            (
                "module/main.tf",
                &format!("{BACKEND}resource \"terraform_data\" \"stays\" {{}}\n"),
            ),
            ("module/more.tf", &holding("dropped")),
        ]);
        repo.run("apply --yes").exits(0);
        repo.remove("module/more.tf");
        let counts = &repo.run("plan --format json").exits(0).unit("app")["counts"];
        assert_eq!([&counts["delete"], &counts["create"]], [1, 0]);
    }
}

#[test]
fn an_apply_that_lacks_the_secret_of_the_last_one_does_not_wipe_it() {
    let code = "variable \"token\" {\n  default = null\n  sensitive = true\n}\nresource \"terraform_data\" \"it\" { input = var.token }";
    let mut repo = chain(&[("app", code)]);
    repo.set("TF_VAR_token", "the-token");
    repo.run("apply --yes").exits(0);
    repo.env.remove("TF_VAR_token");
    assert_has(
        &repo.run("apply --yes --all").exits(1).stdout,
        &["its last apply was given TF_VAR_token"],
    );
    repo.run("apply --yes --all --allow-destroy").exits(0);
}
