//! `fleetrun exec`: the tool itself, in a unit's context.

use crate::support::{
    Repo, assert_has,
    team::Team,
    things::{HttpBackend, TERRAGRUNT, THING, remote_state},
};

#[test]
fn a_command_sees_the_units_state_and_variables_and_its_exit_status_is_passed_on() {
    for tool in ["tofu", "terraform"] {
        let repo = Repo::with_clusters(&["a", "b"], THING);
        repo.replace(
            "fleetrun.yaml",
            "root: root\n",
            &format!("root: root\n    tool: {tool}\n    workspace: '{{{{ label }}}}'\n"),
        );
        repo.replace(
            "fleetrun.yaml",
            "backend: {path:",
            "backend: {workspace_dir:",
        );
        repo.commit();
        repo.run("apply --yes").exits(0);
        assert_eq!(
            repo.run("exec b:main -- state list").exits(0).stdout,
            "terraform_data.thing[\"b\"]\n"
        );
        repo.run("exec b:main -- plan -detailed-exitcode").exits(0);
        let planned = repo
            .run("exec b:main -- plan -no-color -detailed-exitcode -var size=7")
            .exits(2);
        assert_has(&planned.stdout, &["1 -> \"7\""]);
        repo.run("exec b:main -- state show nothing.here").exits(1);
        assert_eq!(repo.status_line("status", 0), "current current");
        repo.assert_clean();
    }
}

#[test]
fn only_a_command_that_changes_the_state_makes_the_unit_due() {
    let repo = Repo::with_clusters(
        &["a"],
        "variable \"name\" {}\nresource \"terraform_data\" \"old\" {}\n",
    );
    repo.run("apply --yes").exits(0);
    repo.run("exec a:main -- state mv terraform_data.none terraform_data.new")
        .exits(1);
    assert_eq!(repo.status_line("status", 0), "current");

    let moved = repo
        .run("exec a:main --reason renamed -- state mv terraform_data.old terraform_data.new")
        .exits(0);
    assert_has(&moved.stderr, &["The state of a:main has changed"]);
    assert_eq!(repo.status_line("status", 0), "behind");
    assert_has(
        &repo.run("log a:main").exits(0).stdout,
        &["exec", "state mv; renamed"],
    );
    repo.replace("root/main.tf", "\"old\"", "\"new\"");
    assert_eq!(repo.status_line("apply --yes", 0), "no-changes");

    // A state that is emptied on purpose is not held as one that was lost.
    repo.run("exec a:main -- state rm terraform_data.new")
        .exits(0);
    repo.run("exec a:main -- import terraform_data.new kept")
        .exits(0);
    assert_eq!(repo.status_line("apply --yes", 0), "no-changes");
    assert_has(&repo.states()[0], &["\"kept\""]);
}

#[test]
fn the_console_has_the_terminal_and_the_outputs_of_upstream_units() {
    let repo = Repo::hub_and_spoke();
    repo.run("apply --yes").exits(0);
    let arguments = ["exec", "prod/eastus/aks-prod-01:cluster", "--", "console"];
    let (code, screen) = repo.at_a_terminal(
        &arguments,
        &[("> ", "upper(var.hub)\n"), ("MGMT", "exit\n")],
    );
    assert_eq!(code, Some(0), "{screen}");
    assert_has(&screen, &["HTTPS://API.AKS-MGMT-01"]);
}

#[test]
fn over_many_units_it_goes_on_after_a_failure_and_names_it() {
    let repo = Repo::with_clusters(&["a", "b", "c"], THING);
    repo.run("apply --yes").exits(0);
    let ran = repo
        .run("exec --only * -- state show -no-color terraform_data.thing[\"b\"]")
        .exits(1);
    assert_has(
        &ran.stderr,
        &[
            "# a:main",
            "# c:main",
            "2 of 3 did not exit with 0: a:main (1)",
        ],
    );
    assert_eq!(ran.stdout.matches("resource \"terraform_data\"").count(), 1);
    assert_eq!(
        repo.run("exec --only [ab] -- output -raw size")
            .exits(0)
            .stdout,
        "11"
    );
}

#[test]
fn a_stuck_lock_is_opened_with_the_id_that_the_error_gives() {
    let backend = HttpBackend::start();
    let mut repo = Repo::on_http(&backend, &["a"]);
    repo.set("TF_CLI_ARGS_plan", "-lock-timeout=0s");
    repo.run("apply --yes").exits(0);
    backend.lock("/a.tfstate", "stuck-7");
    repo.write("root/terraform.tfvars", "size = 2\n");
    let failed = repo.run("apply --yes").exits(1).stdout;
    assert_has(
        &failed,
        &[
            "Error acquiring the state lock",
            "stuck-7",
            "fleetrun exec UNIT -- force-unlock ID",
        ],
    );
    repo.run("exec a:main -- force-unlock -force stuck-7")
        .exits(0);
    assert_eq!(repo.status_line("apply --yes", 0), "applied");
}

#[test]
fn a_terragrunt_unit_gets_its_generated_backend_and_its_inputs() {
    let repo = Repo::of(&[("fleetrun.yaml", TERRAGRUNT)]);
    repo.add_terragrunt_unit(
        "a",
        &format!("{}inputs = {{ size = 3 }}\n", remote_state("a")),
    );
    repo.commit();
    repo.run("apply --yes").exits(0);
    assert_eq!(
        repo.run("exec live/a -- output -raw size").exits(0).stdout,
        "3"
    );
    repo.run("exec live/a -- plan -detailed-exitcode").exits(0);
    repo.run("exec live/a -- state rm terraform_data.thing")
        .exits(0);
    assert_eq!(repo.status_line("apply --yes", 0), "applied");
    repo.assert_clean();
}

#[test]
fn the_ledger_of_actions_learns_that_the_state_changed() {
    let team = Team::with_two_waves();
    let repo = &team.repo;
    repo.git(&["switch", "--quiet", "main"]);
    repo.run("exec prod -- state rm nothing.here").exits(1);
    assert_eq!(team.status(), ["dev current", "prod current"]);
    repo.run("exec prod --reason broken -- state rm terraform_data.late")
        .exits(0);
    assert_eq!(team.status(), ["dev current", "prod behind"]);
    let events = repo.run("log prod --remote --format json").exits(0).json()["events"].clone();
    let last = events.as_array().unwrap().last().unwrap();
    assert_eq!(
        [&last["kind"], &last["detail"], &last["reason"]],
        ["exec", "state rm", "broken"]
    );
    // No review covers putting it back.
    assert_has(
        &team.push_run().in_one_job().exits(1).stdout,
        &["create terraform_data.late: in no review"],
    );
}

#[test]
fn a_saved_plan_stays_with_its_unit_although_the_root_is_shared() {
    let repo = Repo::with_clusters(&["a", "b"], THING);
    repo.run("apply --yes").exits(0);
    repo.run("exec --only * -- plan -destroy -out saved")
        .exits(0);
    repo.run("exec a:main -- apply saved").exits(0);
    assert_eq!(
        (repo.events("destroyed"), repo.status_line("status", 0)),
        (vec!["a".into()], "behind current".into())
    );
    repo.assert_clean();
}
