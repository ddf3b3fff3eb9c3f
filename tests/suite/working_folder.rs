//! Each unit runs in a copy of its own, of the files that were fingerprinted.

use std::process::Stdio;

use serde_json::json;

use crate::support::{
    Ran, Repo, assert_has, assert_lacks,
    team::Team,
    things::{LOCAL, STACKS, TERRAGRUNT, THING},
    wait_until,
};

fn output_of(expression: &str) -> String {
    format!("output \"seen\" {{ value = {expression} }}\n")
}

#[test]
fn what_a_unit_writes_reaches_its_own_later_runs_and_no_other_unit() {
    let code = r#"
        variable "name" {}
        resource "terraform_data" "a" {
          provisioner "local-exec" {
            command = "for f in new ignored ../shared/tracked; do echo ${var.name} >>$f; done; echo saw $(cat new ignored ../shared/tracked) >>$FLEET_STATE/events"
          }
        }
        output "seen" { value = fileexists("new") ? file("new") : "" }
    "#;
    let repo = Repo::with_clusters(&["a", "b"], code);
    for (path, text) in [
        (".gitignore", "ignored\n"),
        ("root/ignored", "i\n"),
        ("shared/tracked", "t\n"),
    ] {
        repo.write(path, text);
    }
    repo.commit();
    repo.run("apply --yes --jobs 1").exits(0);
    assert_eq!(repo.events("saw"), ["a i a t a", "b i b t b"]);
    repo.run("apply --yes --all").exits(0);
    assert_eq!(
        [repo.output("a", "seen"), repo.output("b", "seen")],
        ["a\n", "b\n"]
    );
    assert_eq!(repo.read("root/ignored"), "i\n");
    repo.assert_clean();
}

#[test]
fn a_stage_gets_the_file_that_its_own_clusters_earlier_stage_wrote() {
    let run = |command: &str| {
        format!(
            "variable \"name\" {{}}\nresource \"terraform_data\" \"a\" {{\n  provisioner \"local-exec\" {{ command = \"{command}\" }}\n}}\n"
        )
    };
    let repo = Repo::with_clusters(&["a", "b"], &run("echo ${var.name} >../kubeconfig"));
    repo.append("fleetrun.yaml", "  addons: {root: addons, needs: [main], vars: {name: '{{ label }}'}, backend: {path: '{{ env.FLEET_STATE }}/{{ label }}2.tfstate'}}\n");
    repo.write(
        "addons/main.tf",
        LOCAL.to_owned() + &run("echo used ${var.name} $(cat ../kubeconfig) >>$FLEET_STATE/events"),
    );
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.events("used"), ["a a", "b b"]);
}

#[test]
fn what_the_bare_tool_applied_in_the_checkout_is_neither_built_again_nor_replaced_unasked() {
    let repo = Repo::of(&[("fleetrun.yaml", TERRAGRUNT)]);
    repo.add_terragrunt_unit("a", "inputs = { here = get_terragrunt_dir() }\n");
    repo.append(
        "live/a/main.tf",
        "variable \"here\" {}\nresource \"terraform_data\" \"path\" { triggers_replace = var.here }\n",
    );
    let mut bare = repo.command(crate::support::tool("terragrunt"));
    Ran::from(
        bare.args(["apply", "-auto-approve"])
            .current_dir(repo.path("live/a"))
            .output()
            .unwrap(),
    )
    .exits(0);
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["1 unit held", "replace terraform_data.path (protected)"],
    );
    repo.run("apply --yes --allow-destroy").exits(0);
    assert_eq!(repo.events("made"), ["a"]);
}

#[test]
fn a_branch_switch_or_an_edit_in_mid_run_changes_nothing() {
    let gate = "resource \"terraform_data\" \"gate\" {\n  provisioner \"local-exec\" { command = \"touch $HOME/begun; until test -e $HOME/go; do sleep 0.05; done\" }\n}\n";
    let repo = Repo::with_stack(
        gate,
        "    hooks: {before_apply: sh hook.sh}\nwaves: [{name: first, when: stack.name == 'a'}, {name: last}]\n",
    );
    repo.write(
        "live/b/main.tf",
        LOCAL.to_owned() + &output_of("\"committed ${file(\"note\")}\""),
    );
    repo.write("hook.sh", "echo hook committed >>$FLEET_STATE/events");
    repo.commit();
    repo.git(&["switch", "--quiet", "--create", "other"]);
    for file in ["live/b/main.tf", "hook.sh"] {
        repo.replace(file, "committed", "unfinished");
    }
    repo.commit();
    repo.git(&["switch", "--quiet", "main"]);
    repo.write("live/b/note", "early");
    let running = repo
        .fleetrun(&["apply", "--yes"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until("the first wave has begun", || {
        repo.beside("home/begun").exists()
    });
    repo.git(&["switch", "--quiet", "other"]);
    repo.write("live/b/note", "late");
    repo.write("../home/go", "");
    Ran::from(running.wait_with_output().unwrap()).exits(0);
    assert_eq!(repo.output("b", "seen"), "committed early");
    assert_eq!(repo.events("hook"), ["committed"; 2]);
}

#[test]
fn paths_are_as_for_the_bare_tool_also_out_of_the_repository() {
    let remote = Repo::of(&[("main.tf", &output_of("path.module"))]);
    let code = format!(
        "module \"far\" {{ source = \"git::file://{}\" }}\nmodule \"beside\" {{ source = \"../../../beside\" }}\n{}",
        remote.path("").display(),
        output_of("[module.far.seen, module.beside.seen, path.root, basename(abspath(\"../..\"))]")
    );
    let repo = Repo::with_stack(&code, "");
    repo.write("../beside/main.tf", output_of("path.module"));
    repo.run("apply --yes").exits(0);
    assert_eq!(
        repo.output("a", "seen"),
        json!([".terraform/modules/far", "../../../beside", ".", "repo"])
    );

    repo.append("live/a/main.tf", "output \"here\" { value = path.cwd }\n");
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.statuses("plan --all", 0)["live/a"], "no-changes");
}

#[test]
fn a_local_state_is_where_the_bare_tool_has_it_and_is_read_and_destroyed_there() {
    let backend = |path: &str| LOCAL.replace("{}", &format!("{{ path = \"{path}\" }}"));
    let reads = "data \"terraform_remote_state\" \"a\" {\n  backend = \"local\"\n  config = { path = \"../a/terraform.tfstate\" }\n}\n";
    let repo = Repo::of(&[
        ("fleetrun.yaml", &format!("{STACKS}    after: [a]\n")),
        (".gitignore", "*.tfstate*\n"),
        ("live/a/main.tf", &format!("{LOCAL}{THING}")),
        (
            "live/b/main.tf",
            &(backend("../../../new/b.json")
                + reads
                + &output_of("data.terraform_remote_state.a.outputs.size")),
        ),
    ]);
    repo.run("apply --yes").exits(0);
    repo.write("live/a/terraform.tfvars", "size = 7\n");
    repo.commit();
    repo.run("apply --yes").exits(0);
    assert_has(
        &repo.read("../new/b.json").replace(' ', ""),
        &["\"seen\":{\"value\":7"],
    );

    repo.git(&["rm", "--quiet", "-r", "live"]);
    repo.commit();
    assert_eq!(
        repo.run("apply --yes --allow-destroy --format json")
            .exits(0)
            .with("status", "destroyed")
            .len(),
        2
    );
    assert_eq!(
        [repo.events("made"), repo.events("destroyed")],
        [["net"], ["net"]]
    );
    assert_lacks(&repo.read("live/a/terraform.tfstate"), &["terraform_data"]);
}

#[test]
fn terragrunt_finds_a_dependencys_state_wherever_that_is_kept() {
    let beside = "remote_state {\n  backend = \"local\"\n  generate = { path = \"b.tf\", if_exists = \"overwrite\" }\n  \
                  config = { path = \"${get_repo_root()}/states/beside.tfstate\" }\n}\n";
    let config = "version: 1\ntool: terragrunt\nstacks:\n  - {path: live/given, backend: {path: '{{ env.FLEET_STATE }}/given.tfstate'}}\n  - path: live/{name}\n";
    let repo = Repo::of(&[("fleetrun.yaml", config), (".gitignore", "states\n")]);
    let mut app = "inputs = { name = \"app-${dependency.cached.outputs.size}${dependency.beside.outputs.size}${dependency.given.outputs.size}\" }\n".to_owned();
    for (name, unit_config) in [("cached", ""), ("beside", beside), ("given", "")] {
        repo.add_terragrunt_unit(name, unit_config);
        app += &format!(
            "dependency \"{name}\" {{\n  config_path = \"../{name}\"\n  mock_outputs = {{ size = 0 }}\n}}\n"
        );
    }
    repo.append("live/given/main.tf", LOCAL);
    repo.add_terragrunt_unit("app", &app);
    repo.commit();
    repo.run("apply --yes").exits(0);
    assert_eq!(
        repo.statuses("plan --only live/app", 0)["live/app"],
        "no-changes"
    );
    assert_eq!(
        repo.events("made"),
        ["app-111", "beside", "cached", "given"]
    );
    assert!(repo.path("states/beside.tfstate").exists());
    repo.assert_clean();
}

#[test]
fn what_a_hook_writes_after_the_plan_reaches_the_checkout() {
    let hooks = "    hooks: {before_plan: 'echo size = 4 >live/a/x.auto.tfvars; touch early', after_plan: 'echo cheap >cost.txt', \
                 after_apply: 'echo $FLEETRUN_UNIT >>$FLEETRUN_CHECKOUT/applied.log'}\n";
    let repo = Repo::with_stack(THING, hooks);
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.output("a", "size"), 4);
    assert_eq!(
        repo.git(&["status", "--porcelain"]),
        "?? applied.log\n?? cost.txt"
    );
}

#[test]
fn a_job_runs_what_is_committed_with_the_files_that_its_set_up_steps_add() {
    let repo = Repo::with_stack(
        &format!("{THING}{}", output_of("\"first\"")),
        "unreviewed: warn\n",
    );
    let team = Team::adopt(repo, "").recorded();
    let mut job = team
        .push(|repo| repo.replace("live/a/main.tf", "first", "second"))
        .job(&[]);
    team.repo
        .replace("../workspace/live/a/main.tf", "second", "edited");
    team.repo
        .write("../workspace/live/a/job.auto.tfvars", "size = 5\n");
    assert_has(
        &Ran::from(job.output().unwrap()).exits(0).stderr,
        &["an earlier step edited live/a/main.tf"],
    );
    assert_eq!(
        [team.repo.output("a", "seen"), team.repo.output("a", "size")],
        [json!("second"), json!(5)]
    );
    assert!(!team.repo.beside("workspace/.fleetrun").exists());
}

#[test]
fn an_error_names_the_checkouts_files_and_not_the_copys() {
    let repo = Repo::of(&[("fleetrun.yaml", TERRAGRUNT)]);
    repo.add_terragrunt_unit(
        "a",
        "inputs = { name = file(\"${get_terragrunt_dir()}/absent\") }\n",
    );
    let ran = repo.run("plan").exits(1);
    assert_has(&ran.stdout, &["live/a/terragrunt.hcl"]);
    assert_lacks(&ran.stdout, &[".fleetrun/work"]);
}
