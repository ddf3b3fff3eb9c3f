//! The generated workflow: legs in jobs of their own, with outputs crossing as artifacts.

use serde_json::Value as Json;

use crate::support::{
    Pull, Ran, Repo, assert_has, assert_lacks,
    runner::{self, ACTION, ArtifactServer, KEY},
    tool,
};

const WORKFLOW: &str = ".github/workflows/fleetrun-plan.yml";
const CLUSTER_CODE: &str = "terraform/stages/1-cluster/main.tf";

/// An applied fleet whose workload cluster takes two outputs of the management cluster, one of them
/// sensitive, and a pull request that changes an output in each of the three waves.
fn three_waves() -> Pull {
    let repo = Repo::small_fleet();
    let needs = "needs: [fleet, {stage: cluster, of: \"cluster.role == 'management'\", as: mgmt}]\n    vars:\n      \
                 hub: \"{{ needs.mgmt.aks_host if needs.mgmt else none }}\"\n      hub_ca: \"{{ needs.mgmt.aks_ca if needs.mgmt else none }}\"";
    repo.replace("fleetrun.yaml", "needs: [fleet]\n    vars:", needs);
    let prod = "    plan_environment: prod-plan\n    secrets: {plan: {CLOUD_TOKEN: PROD_TOKEN}}\n    \
                setup: [{run: 'echo \"set up $WAVE\"', env: {WAVE: prod}}]\n";
    repo.append(
        "fleetrun.yaml",
        &format!("{prod}github: {{action: {ACTION}}}\n"),
    );
    let hub = "variable \"hub\" {}\nvariable \"hub_ca\" { sensitive = true }\n\
               resource \"terraform_data\" \"peer\" {\n  input = var.hub\n  triggers_replace = var.hub_ca\n}\n";
    repo.append(CLUSTER_CODE, hub);
    repo.run("apply --yes").exits(0);
    repo.run("workflows").exits(0);
    let pull = Pull::open(repo);
    pull.repo
        .replace("terraform/stages/0-fleet/main.tf", "/registries/", "/v2/");
    pull.repo
        .replace(CLUSTER_CODE, "https://api.", "https://k8s.");
    pull.push();
    pull
}

/// Each level's legs, from the select job.
fn select(pull: &Pull) -> Vec<Vec<Json>> {
    pull.job("select", 1, &[]).exits(0);
    pull.repo
        .read("../outputs")
        .lines()
        .filter(|line| line.starts_with("level-"))
        .map(|line| crate::support::matrix_entries(line.split_once('=').unwrap().1))
        .collect()
}

fn leg(pull: &Pull, id: &str, attempt: u64) -> Ran {
    pull.job("plan", attempt, &[("leg", id), ("handoff-key", KEY)])
}

#[test]
fn the_generated_workflow_runs_under_act() {
    let pull = three_waves();
    let repo = &pull.repo;
    repo.git(&[
        "remote",
        "add",
        "origin",
        "https://github.com/acme/fleet.git",
    ]);
    repo.git(&["clone", "--quiet", "--bare", ".", "../origin.git"]);
    let instead = format!("url.{}.insteadOf", repo.beside("origin.git").display());
    repo.git(&["config", &instead, "https://github.com/acme/fleet.git"]);
    let mut act = runner::act(
        repo,
        &pull.github,
        "pull_request",
        "plan",
        42,
        ArtifactServer::Acts,
    );
    let log = Ran::from(act.args(["-s", "PROD_TOKEN=canary-prod"]).output().unwrap())
        .exits(0)
        .all();

    assert_has(&log, &["plan fleet 1-1", "plan mgmt 2-1", "plan prod 3-1"]);
    assert_eq!(log.matches("| set up prod").count(), 1, "{log}");
    let comment = pull.github.only_comment();
    // The registry comes from the fleet's job, and the peer from the management cluster's.
    assert_has(
        &comment,
        &[
            "5 units change",
            "\"/v2/acracmeshared\"",
            "terraform_data.peer",
            "https://k8s.aks-mgmt-01.eastus.mgmt",
        ],
    );
    assert_lacks(&[log, comment].concat(), &["canary"]);
    // One looks for plans to keep, one for open pull requests, one for the comment, and one writes it.
    assert_eq!(pull.github.state().rest_calls.len(), 4);
}

#[test]
fn the_workflows_pass_actionlint_and_zizmor_and_a_stale_one_is_refused() {
    let repo = Repo::small_fleet();
    assert_has(
        &repo.run("workflows").exits(2).stderr,
        &["`github.action` is not set"],
    );
    let more = "    plan_environment: \"it's\"\n    secrets: {plan: {TOKEN: PROD}, apply: {TOKEN: WRITER}}\n    setup: [{run: echo one, if: \"${{ github.actor }}\"}]\n\
                stacks: [{path: none, setup: [{run: echo two}]}]\n";
    repo.append("fleetrun.yaml", &format!("{more}github: {{action: {ACTION}, runs_on: [self-hosted, linux], drift: '7 5 * * *', commands: true, app: {{id: 1}}}}\n"));
    repo.run("workflows --check").exits(1);
    repo.run("workflows").exits(0);
    repo.run("workflows --check").exits(0);
    let single =
        include_str!("../../workflows/single-job.yml").replace("OWNER/fleetrun@main", ACTION);
    repo.write(".github/workflows/single.yml", single);
    Ran::from(repo.command(tool("actionlint")).output().unwrap()).exits(0);
    Ran::from(
        repo.command(tool("zizmor"))
            .args(["--offline", ".github/workflows"])
            .output()
            .unwrap(),
    )
    .exits(0);

    let pull = Pull::open(repo);
    pull.repo.replace("fleetrun.yaml", "echo one", "echo other");
    pull.push();
    assert_has(
        &pull.job("select", 1, &[]).exits(2).stderr,
        &[WORKFLOW, "run `fleetrun workflows`"],
    );
    pull.job("report", 1, &[]).exits(2);
    assert_has(&pull.github.only_comment(), &["3 config errors"]);
}

#[test]
fn when_one_failed_leg_is_re_run_the_other_legs_results_stay() {
    let mut pull = three_waves();
    let levels = select(&pull);
    let environments: Vec<&Json> = levels
        .iter()
        .flatten()
        .map(|leg| &leg["environment"])
        .collect();
    assert_eq!(environments, ["", "", "prod-plan"]);
    leg(&pull, "1-1", 1).exits(0);
    leg(&pull, "2-1", 1).exits(0);
    pull.repo.set("TF_WORKSPACE", "left-behind");
    leg(&pull, "3-1", 1).exits(1);
    pull.job("report", 1, &[]).exits(1);
    assert_has(
        &pull.github.only_comment(),
        &["1 unit failed, 3 units change"],
    );

    pull.repo.env.remove("TF_WORKSPACE");
    leg(&pull, "3-1", 2).exits(0);
    pull.job("report", 2, &[]).exits(0);
    assert_has(
        &pull.github.only_comment(),
        &[
            "fleetrun: 5 units change",
            "`fleet`",
            "`mgmt/eastus/aks-mgmt-01:cluster`",
        ],
    );
    let artifacts: String = pull
        .github
        .state()
        .artifacts
        .iter()
        .map(|artifact| artifact.text())
        .collect();
    assert_has(&artifacts, &["\"encrypted\""]);
    assert_lacks(&artifacts, &["canary"]);
}

#[test]
fn a_missing_or_corrupt_result_and_a_missing_key_fail_their_units_by_name() {
    let pull = three_waves();
    leg(&pull, "1-1", 1).exits(0);
    pull.job("plan", 1, &[("leg", "2-1")]).exits(0);
    assert_has(
        &leg(&pull, "3-1", 1).exits(1).stdout,
        &["`aks_ca` cannot cross over", "FLEETRUN_HANDOFF_KEY"],
    );
    leg(&pull, "2-1", 2).exits(0);
    let other_key = pull.job(
        "plan",
        2,
        &[("leg", "3-1"), ("handoff-key", &KEY.replace('0', "1"))],
    );
    assert_has(&other_key.exits(1).stdout, &["key does not open it"]);

    pull.github.state().artifacts[0].blob[50] ^= 1;
    pull.github
        .state()
        .artifacts
        .retain(|artifact| !artifact.name.contains("-3-1-"));
    pull.job("report", 2, &[]).exits(1);
    assert_has(
        &pull.github.only_comment(),
        &[
            "3 units failed",
            "`fleet`:",
            "leg 1-1: it is corrupt",
            "aks-prod-01:kubernetes`:",
            "leg 3-1: it left none",
        ],
    );
}

#[test]
fn an_unselected_upstream_is_read_by_a_leg_of_its_own_wave() {
    let pull = three_waves();
    pull.repo.git(&["checkout", "main", "--", "."]);
    pull.repo
        .append("clusters/prod/_defaults.yaml", "  version: \"1.31\"\n");
    pull.push();
    let legs: Vec<Json> = select(&pull).concat();
    assert_eq!(
        legs.iter().map(|leg| &leg["wave"]).collect::<Vec<_>>(),
        ["fleet", "mgmt", "prod"]
    );
    for entry in legs {
        leg(&pull, entry["leg"].as_str().unwrap(), 1).exits(0);
    }
    pull.job("report", 1, &[]).exits(0);
    assert_has(
        &pull.github.only_comment(),
        &["1 unit changes (1 to update)"],
    );
}

#[test]
fn any_fleet_fits_the_matrix_and_an_empty_selection_passes() {
    let config = format!(
        "version: 1\ngithub: {{action: {ACTION}, clusters_per_leg: 1}}\nclusters: {{path: 'c/{{name}}/cluster.yaml'}}\n\
         stages:\n  s: {{root: tf, workspace: '{{{{ cluster.name }}}}'}}\n"
    );
    let repo = Repo::of(&[("fleetrun.yaml", &config), ("tf/main.tf", "")]);
    for number in 0..700 {
        repo.write(&format!("c/é {number}/cluster.yaml"), "");
    }
    repo.run("workflows").exits(0);
    let pull = Pull::open(repo);
    pull.push();
    assert!(select(&pull).is_empty());
    pull.job("report", 1, &[]).exits(0);
    pull.repo.write("tf/main.tf", "# changed\n");
    pull.push();
    assert_eq!(select(&pull)[0].len(), 234);
}
