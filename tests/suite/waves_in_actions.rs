//! Whole stories under act, and what crosses from wave to wave.

use std::fs;

use serde_json::json;

use crate::support::{
    Ran, Repo, assert_has, assert_lacks,
    github::{APP, Environment, app_key},
    runner::{self, ArtifactServer},
    team::{Rollout, Team},
};

const CLUSTER_CODE: &str = "terraform/stages/1-cluster/main.tf";

fn fleet(app: &str) -> Team {
    Team::adopt(
        Repo::hub_and_spoke(),
        &format!("  app: {{id: {APP}{app}}}\n"),
    )
}

fn act(team: &Team, event: &str, workflow: &str, run: u64) -> Ran {
    let mut act = runner::act(
        &team.repo,
        &team.github,
        event,
        workflow,
        run,
        ArtifactServer::Ours,
    );
    act.args([
        "-s",
        &format!("FLEETRUN_APP_KEY={}", app_key()),
        "-s",
        "PROD_TOKEN=canary-prod",
    ])
    .output()
    .unwrap()
    .into()
}

fn act_on_main(team: &Team, event: &str, rollout: &Rollout<'_>) -> Ran {
    rollout.write_event();
    act(team, event, "apply", rollout.run)
}

#[test]
fn under_act_a_pull_request_is_merged_and_rolled_out_in_waves_to_a_published_variable() {
    let team = fleet("");
    team.github.state().environments.insert(
        "fleet-prod".into(),
        Environment {
            has_reviewers: true,
            is_approved: true,
        },
    );
    let number = team.open(|repo| repo.replace(CLUSTER_CODE, "https://api.", "https://k8s."));
    let planned = act(&team, "pull_request", "plan", number).exits(0).all();
    team.github.state().rest_calls.clear();

    // There is no ledger yet, so every unit is pending, and the fleet stage is only recorded.
    let applied = act_on_main(&team, "push", &team.merge(number))
        .exits(0)
        .all();
    let comment = team.github.rollout_comment(number);
    assert_has(
        &comment,
        &[
            "4 units applied",
            "`fleet`: 1 unchanged",
            "`mgmt`: 2 applied",
            "`prod`: 2 applied",
        ],
    );
    let host = team.input("aks-prod-01.cluster", "peer");
    assert!(
        host.as_str()
            .unwrap()
            .starts_with("https://k8s.aks-mgmt-01"),
        "{host}"
    );
    let variables = team.github.state().variables.clone();
    assert_eq!(variables["HOST_MGMT"], host);
    assert!(variables["fleet-prod/HOST"].starts_with("https://k8s.aks-prod-01"));
    assert!(team.status().iter().all(|line| line.ends_with(" current")));
    assert_has(
        &team.ledger_file("README.md"),
        &["5 units, 5 current", "`kubernetes.version`", "| `1.30` |"],
    );
    let record = team.ledger_file("units/prod%2Feastus%2Faks-prod-01%3Acluster.json");
    assert_has(
        &record,
        &[
            "\"approver\": \"approver\"",
            "\"first_at\": 1",
            &team.repo.git(&["rev-parse", "main"]),
        ],
    );

    let artifacts: String = team
        .github
        .state()
        .artifacts
        .iter()
        .map(|artifact| artifact.text())
        .collect();
    assert_has(&artifacts, &["\"encrypted\"", "\"sealed\""]);
    assert_lacks(
        &[planned, applied, comment, artifacts, team.ledger_history()].concat(),
        &["canary", "PRIVATE KEY"],
    );
    let calls = team.github.state().rest_calls.clone();
    assert!(calls.len() < 35, "{calls:#?}");
}

#[test]
fn under_act_a_direct_push_is_held_until_its_plan_is_accepted() {
    let team = Team::with_two_waves();
    let pushed = team.push(|repo| repo.write("prod/terraform.tfvars", "size = 2\n"));
    let log = act_on_main(&team, "push", &pushed).exits(1).all();
    assert_has(
        &log,
        &[
            "1 unit held",
            "update terraform_data.pool: in no review",
            "input.size: 1 → 2",
        ],
    );
    assert_eq!(team.status(), ["dev current", "prod held"]);

    let id = &log.split_once("accept: ").unwrap().1[..16];
    act_on_main(
        &team,
        "workflow_dispatch",
        &team.dispatch(json!({"accept": id})),
    )
    .exits(0);
    assert_eq!(team.input("prod", "pool")["size"], 2);
    assert_eq!(team.status(), ["dev current", "prod current"]);
}

#[test]
fn an_idle_wave_gives_its_outputs_from_the_ledger_or_is_read_without_approval() {
    let mut team = fleet(", key_vault: 'https://VAULT/secrets/app-key'");
    runner::federate(&mut team.repo, &team.github);
    team.repo.set("AZURE_CLIENT_ID", "client");
    team.repo.set("AZURE_TENANT_ID", "tenant");
    let vault = team.github.secure_url.clone();
    team.push(|repo| repo.replace("fleetrun.yaml", "https://VAULT", &vault))
        .in_one_job()
        .exits(0);
    assert_eq!(team.github.state().variables.len(), 2);

    // The fleet stage's outputs are in the ledger. One of the management cluster's is sensitive.
    let number =
        team.open(|repo| repo.append("clusters/prod/_defaults.yaml", "  version: \"1.31\"\n"));
    team.plan(number).exits(0);
    let mut run = team.merge(number);
    fs::rename(
        team.repo.beside("state/fleet.tfstate"),
        team.repo.beside("unreadable"),
    )
    .unwrap();
    for (number, phase) in [(1, ""), (2, "plan"), (3, "apply")] {
        run.prepare(number).exits(0);
        assert_eq!(run.output("phase"), phase);
        if !phase.is_empty() {
            Ran::from(run.wave(number).output().unwrap()).exits(0);
        }
    }
    assert_has(
        &run.prepare(4).exits(0).stdout,
        &["1 unit applied", "mgmt: nothing to do"],
    );
    assert!(team.status().iter().all(|line| line.ends_with(" current")));
}

#[test]
fn a_new_cluster_that_was_deferred_at_review_is_built_whole() {
    let team = Team::adopt(Repo::small_fleet(), "").recorded();
    let cluster = "cluster: {resource_group: rg}\nnetworking: {subnet_slot: 5}\n";
    let number = team.propose(|repo| {
        repo.write("clusters/prod/eastus/new/cluster.yaml", cluster);
        repo.replace(
            CLUSTER_CODE,
            "https://api.",
            "${terraform_data.dns_zone.id}.",
        );
    });
    assert_has(
        &team.github.only_comment(),
        &[
            "1 unit deferred",
            "merging allows any create, and the updates that follow",
        ],
    );
    let log = team.merge(number).from(1).exits(0).all();
    assert_has(
        &log,
        &["as it was deferred at review, in prod/eastus/new:kubernetes"],
    );
    assert!(team.status().iter().all(|line| line.ends_with(" current")));
}

#[test]
fn a_wave_that_holds_deferred_units_applies_them_once_their_plans_are_accepted() {
    let repo = Repo::small_fleet();
    repo.replace(
        "fleetrun.yaml",
        "  - name: prod\n",
        "  - name: prod\n    deferred: hold\n",
    );
    let team = Team::adopt(repo, "").recorded();
    let cluster = "cluster: {resource_group: rg}\nnetworking: {subnet_slot: 5}\n";
    let number = team.propose(|repo| {
        repo.write("clusters/prod/eastus/new/cluster.yaml", cluster);
        repo.replace(
            CLUSTER_CODE,
            "https://api.",
            "${terraform_data.dns_zone.id}.",
        );
    });
    assert_has(
        &team.github.only_comment(),
        &["their plans are held until someone accepts them"],
    );
    let log = team.merge(number).from(1).exits(1).all();
    assert!(
        team.status()
            .contains(&"prod/eastus/new:kubernetes held".to_owned()),
        "{log}"
    );
    team.dispatch(json!({"accept": &log.split_once("accept: ").unwrap().1[..16]}))
        .from(1)
        .exits(0);
    assert!(team.status().iter().all(|line| line.ends_with(" current")));
}

#[test]
fn a_revert_that_was_reviewed_before_prod_had_the_change_is_not_held_there() {
    let team = Team::with_two_waves();
    let mut change = team.land(|repo| repo.write("prod/terraform.tfvars", "zone = \"b\"\n"));
    let revert = team.propose(|repo| repo.remove("prod/terraform.tfvars"));
    change.from(1).exits(0);
    assert_eq!(team.input("prod", "pool")["zone"], "b");
    team.merge(revert).from(1).exits(0);
    assert_eq!(team.input("prod", "pool")["zone"], "a");
}

#[test]
fn a_sensitive_output_or_a_name_taken_twice_cannot_be_published() {
    let repo = Repo::small_fleet();
    repo.replace(
        "fleetrun.yaml",
        "needs: [fleet]\n",
        "needs: [fleet]\n    publish: [{name: CA, output: aks_ca}]\n",
    );
    assert_has(
        &repo.run("check").exits(1).stdout,
        &[
            "`aks_ca` is sensitive",
            "two or more units publish CA",
            "set `github.app`",
        ],
    );
}

/// A fleet stage whose output `conn` is as given, and one in a later wave that takes it.
fn across_waves(output: &str, variable: &str) -> Team {
    let stage = |name: &str, more: &str| {
        format!(
            "  {name}: {{root: {name}, scope: fleet, backend: {{path: '{{{{ env.FLEET_STATE }}}}/{name}.tfstate'}}{more}}}\n"
        )
    };
    let config = format!(
        "version: 1\nunreviewed: warn\nwaves: [{{name: one, stages: [up]}}, {{name: two}}]\nstages:\n{}{}",
        stage("up", ""),
        stage("down", ", needs: [up]")
    );
    let backend = "terraform {\n  backend \"local\" {}\n}\n";
    let up = format!(
        "{backend}variable \"pw\" {{\n  sensitive = true\n  default = \"canary-pw\"\n}}\noutput \"conn\" {{\n{output}\n}}\n"
    );
    let down = format!(
        "{backend}variable \"conn\" {{ {variable} }}\nresource \"terraform_data\" \"a\" {{ triggers_replace = var.conn }}\n"
    );
    Team::adopt(
        Repo::of(&[
            ("fleetrun.yaml", &config),
            ("up/main.tf", &up),
            ("down/main.tf", &down),
        ]),
        "",
    )
}

#[test]
fn an_output_that_hides_a_secret_stays_out_of_the_ledger_when_it_is_only_read() {
    let team = across_waves("value = nonsensitive(\"db://${var.pw}\")", "").recorded();
    team.push(|repo| repo.append("down/main.tf", "# edited\n"))
        .from(1)
        .exits(0);
    let artifacts: String = team
        .github
        .state()
        .artifacts
        .iter()
        .map(|artifact| artifact.text())
        .collect();
    assert_lacks(&(artifacts + &team.ledger_history()), &["canary"]);
}

#[test]
fn without_a_key_a_plain_output_for_a_sensitive_variable_settles() {
    let team = across_waves("value = \"plain-value\"", "sensitive = true");
    team.repo
        .run("apply --remote --yes --reason first")
        .exits(0);
    assert_eq!(team.status(), ["down current", "up current"]);
}

#[test]
fn without_a_key_a_changed_secret_reaches_a_terragrunt_dependent_in_a_later_wave() {
    let repo = Repo::fixture("terragrunt");
    repo.remove("tf/deployment/staging");
    repo.append(
        "fleetrun.yaml",
        "unreviewed: warn\nwaves: [{name: one, when: \"'talos' in stack.name\"}, {name: two}]\n",
    );
    repo.replace(
        "tf/shared/modules/talos/main.tf",
        "output \"endpoint\" {",
        "output \"endpoint\" {\n  sensitive = true",
    );
    let team = Team::adopt(repo, "");
    let apply = || {
        team.repo
            .run("apply --remote --yes --reason outage")
            .exits(0)
            .stdout
    };
    apply();
    team.push(|repo| {
        repo.replace(
            "tf/deployment/prod/c01-talos/terragrunt.hcl",
            "\"c01\"",
            "\"other\"",
        )
    });
    assert_has(&apply(), &["2 units applied"]);
    assert!(team.status().iter().all(|line| line.ends_with(" current")));
}

#[test]
fn freezing_a_cluster_stops_the_run_that_waits_to_apply_it() {
    let team = Team::adopt(Repo::small_fleet(), "").recorded();
    let mut waiting =
        team.land(|repo| repo.append("clusters/prod/_defaults.yaml", "  version: \"1.31\"\n"));
    for number in 1..=4 {
        waiting.prepare(number).exits(0);
    }
    team.github.state().waiting_runs.push(waiting.run);
    let mut frozen = team.push(|repo| {
        repo.append(
            "clusters/prod/eastus/aks-prod-01/cluster.yaml",
            "frozen: true\n",
        )
    });
    assert_has(&frozen.from(1).exits(0).stdout, &["frozen"]);
    let states = team.repo.states();
    assert_has(
        &Ran::from(waiting.wave(4).output().unwrap()).exits(0).stdout,
        &["2 units frozen"],
    );
    assert_eq!(team.repo.states(), states);
}
