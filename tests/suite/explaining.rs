//! `render`, `why`, `log`, and the help with ids.

use serde_json::{Value as Json, json};

use crate::support::{
    Ran, Repo,
    actions::Actions,
    assert_has, assert_lacks,
    team::Team,
    things::{LOCAL, TERRAGRUNT, THING, remote_state},
};

const SPOKE: &str = "prod/eastus/aks-prod-01:cluster";

fn column(events: &Json, name: &str) -> Vec<Json> {
    events["events"]
        .as_array()
        .unwrap()
        .iter()
        .map(|event| event[name].clone())
        .collect()
}

#[test]
fn render_shows_what_a_unit_is_given_and_masks_what_is_secret() {
    let repo = Repo::hub_and_spoke();
    let before = repo.run(&format!("render {SPOKE}")).exits(0).json();
    assert_eq!(before["variables"]["doc"]["cluster"]["name"], "aks-prod-01");
    repo.run("apply --yes").exits(0);
    let shown = repo.run(&format!("render {SPOKE}")).exits(0);
    assert_lacks(&shown.all(), &["canary"]);
    let shown = shown.json();
    assert_has(
        shown["variables"]["hub"].as_str().unwrap(),
        &["https://api.aks-mgmt-01"],
    );
    assert_eq!(
        [&shown["variables"]["hub_ca"], &shown["workspace"]],
        ["(sensitive)", "default"]
    );
    assert_has(
        shown["backend"]["path"].as_str().unwrap(),
        &["aks-prod-01.cluster.tfstate"],
    );

    let mut repo = Repo::of(&[("fleetrun.yaml", TERRAGRUNT)]);
    repo.add_terragrunt_unit(
        "a",
        &format!(
            "{}inputs = {{ size = 3, name = \"x\" }}\n",
            remote_state("a")
        ),
    );
    repo.write("live/a/more.tf", "variable \"key\" { sensitive = true }\n");
    repo.write("live/a/terraform.tfvars", "size = 4\n");
    repo.set("TF_VAR_key", "canary-key");
    let shown = repo.run("render live/a").exits(0).json();
    assert_eq!(
        shown["variables"],
        json!({"key": "(sensitive)", "name": "x", "size": 4})
    );
}

#[test]
fn why_gives_the_cause_the_wait_the_files_and_both_sides_of_the_graph() {
    let repo = Repo::hub_and_spoke();
    repo.commit();
    repo.run("apply --yes").exits(0);
    let why = || {
        repo.run(&format!("why {SPOKE} --format json"))
            .exits(0)
            .json()
    };
    assert_eq!(
        (&why()["status"], &why()["due"]),
        (&json!("current"), &json!([]))
    );
    repo.append("clusters/prod/_defaults.yaml", "  version: \"1.31\"\n");
    repo.commit();
    repo.fleetrun(&["rollout", "pause", "prod", "--reason", "a storm"])
        .output()
        .unwrap();
    let text = |name: &str| why()[name].to_string();
    assert_has(
        &text("due"),
        &["clusters/prod/_defaults.yaml", "kubernetes.version"],
    );
    assert_has(&text("waits"), &["a storm"]);
    assert_has(
        &text("reads"),
        &[
            "terraform/stages/1-cluster/main.tf",
            "clusters/prod/eastus/aks-prod-01/cluster.yaml",
        ],
    );
    assert_has(
        &text("needs"),
        &["\"fleet\"", "aks-mgmt-01:cluster", "aks_ca"],
    );
    assert_has(&text("needed_by"), &["aks-prod-01:kubernetes"]);
}

#[test]
fn the_log_has_failures_and_destroys_and_the_output_has_no_secret() {
    let leak = "variable \"key\" { sensitive = true }\nvariable \"seen\" {}\nresource \"terraform_data\" \"leak\" {\n  \
                provisioner \"local-exec\" { command = \"echo key is ${var.seen}; test -e $FLEET_STATE/mended\" }\n}\n";
    let mut repo = Repo::with_clusters(&["a", "b"], &format!("{THING}{leak}"));
    for name in ["TF_VAR_key", "TF_VAR_seen"] {
        repo.set(name, "canary-key");
    }
    assert_has(
        &repo.run("log").exits(0).stdout,
        &["Nothing has been recorded"],
    );
    let first = repo.commit();
    repo.run("apply --yes --only a").exits(1);
    let output = repo.run("log a:main --output").exits(0).stdout;
    assert_has(&output, &["key is (sensitive)"]);
    repo.write("../state/mended", "");
    repo.run("apply --yes --reason again").exits(0);
    repo.remove("clusters/a");
    let second = repo.commit();
    repo.run("apply --yes --allow-destroy").exits(0);

    let log = repo.run("log a:main --format json").exits(0).json();
    assert_eq!(column(&log, "result"), ["failed", "applied", "destroyed"]);
    assert_eq!(
        column(&log, "commit"),
        [json!(first), json!(first), json!(second)]
    );
    assert_eq!(
        (
            &log["events"][1]["reason"],
            &log["events"][2]["counts"]["delete"]
        ),
        (&json!("again"), &json!(2))
    );
    assert_eq!(
        column(&repo.run("log --format json").exits(0).json(), "kind").len(),
        5
    );
    assert_lacks(&repo.leftovers(), &["canary"]);
}

#[test]
fn the_log_of_actions_names_the_pull_request_the_people_and_the_run() {
    let team = Team::with_two_waves();
    let reviewed = crate::support::github::Environment {
        has_reviewers: true,
        is_approved: false,
    };
    team.github
        .state()
        .environments
        .insert("prod".into(), reviewed);
    team.repo.write("../state/broken", "");
    let mut actions = Actions::of(&team);
    let number = team.propose(|repo| repo.write("prod/terraform.tfvars", "size = 2\n"));
    actions.start(team.merge(number), "author");
    actions.approve("approver");
    team.repo.git(&["switch", "--quiet", "main"]);
    let link = format!("/actions/runs/{}", actions.runs[0].rollout.run);
    let log = team.repo.run("log prod --remote").exits(0).stdout;
    assert_has(
        &log,
        &[
            "failed",
            &format!("#{number}"),
            "author, approved by approver",
            &link,
        ],
    );
    assert_has(
        &team.repo.run("log prod --remote --output").exits(0).stdout,
        &["local-exec provisioner error", &link],
    );
}

#[test]
fn every_command_that_takes_an_id_suggests_the_right_one() {
    let repo = Repo::with_clusters(&["alpha"], THING);
    repo.run("apply --yes").exits(0);
    repo.write("x", &repo.states()[0]);
    for line in [
        "exec ID -- output",
        "render ID",
        "why ID",
        "log ID",
        "forget ID",
        "plan --only ID",
        "recover ID x",
    ] {
        let said = repo.run(&line.replace("ID", "alhpa:main")).exits(2).stderr;
        assert_has(&said, &["did you mean `alpha:main`?"]);
    }
}

#[test]
fn bash_completes_ids_where_they_belong_and_flags_elsewhere() {
    let repo = Repo::with_clusters(&["alpha", "beta"], THING);
    repo.write(
        "../completions",
        repo.run("completions bash").exits(0).stdout,
    );
    repo.write(
        "../other.yaml",
        "version: 1\nstages: {other: {root: other, scope: fleet}}\n",
    );
    repo.write("other/main.tf", LOCAL);
    repo.write(
        "inner/fleetrun.yaml",
        "version: 1\nstacks: [{path: 'live/{name}'}]\n",
    );
    repo.write("inner/live/net/main.tf", LOCAL);
    repo.write("inner/live/net;work/main.tf", LOCAL);
    // bash hands the function only what follows the last space, `:` or `=`.
    let script = r#"source ../completions; COMP_LINE=$1 COMP_POINT=${#1}; fleetrun() { "$BINARY" "$@"; }
                    _fleetrun fleetrun "${1##*[ :=]}"; echo "${COMPREPLY[*]}""#;
    for (line, expected) in [
        ("fleetrun wh", "why"),
        ("fleetrun apply --allow", "--allow-destroy"),
        ("fleetrun why al", "alpha alpha:main"),
        ("fleetrun exec --remote beta:", "main"),
        ("fleetrun forget alpha:main beta:m", "main"),
        (
            "fleetrun apply --only alpha:main --only b",
            "beta beta:main",
        ),
        (
            "fleetrun rollout promote prod --reason 'a fix' --only=b",
            "beta beta:main",
        ),
        ("fleetrun apply --reason al", ""),
        ("fleetrun exec --only alpha -- al", ""),
        ("fleetrun -C inner why li", "live/net"),
        ("fleetrun why --config ../other.yaml ot", "other"),
    ] {
        let mut bash = repo.command("bash");
        bash.env("BINARY", &repo.binary)
            .args(["-c", script, "bash", line]);
        assert_eq!(
            Ran::from(bash.output().unwrap()).exits(0).stdout.trim_end(),
            expected,
            "{line}"
        );
    }
}

#[test]
fn what_a_template_takes_out_of_a_sensitive_output_is_masked_too() {
    let login = "variable \"name\" {}\noutput \"login\" {\n  value = jsonencode({ word = \"canary-word\" })\n  sensitive = true\n}\n";
    let repo = Repo::with_clusters(&["a"], login);
    repo.write("next/main.tf", format!("{LOCAL}{THING}"));
    let next = "  next:\n    root: next\n    needs: [main]\n    vars: {size: '{{ (needs.main.login | fromjson).word }}'}\n    \
                backend: {path: '{{ env.FLEET_STATE }}/next.tfstate'}\n";
    repo.append("fleetrun.yaml", next);
    let said = repo.run("apply --yes").exits(0).all() + &repo.run("render a:next").exits(0).all();
    assert_lacks(&said, &["canary"]);
    assert_eq!(repo.output("next", "size"), "canary-word");
}
