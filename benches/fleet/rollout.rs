//! One change to a large fleet, through the generated apply workflow, against the fake GitHub.

use std::time::Instant;

use itertools::Itertools;

use crate::{
    repositories,
    support::{Repo, actions::Actions, assert_has, github::Environment, team::Team},
    table::verdict,
};

const WAVES: &str = "promotion: per-change\nwaves:\n  - {name: dev, when: stack.env == 'dev'}\n  \
                     - {name: staging, when: stack.env == 'staging', bake: 24h}\n  \
                     - {name: prod, environment: prod, batches: [1, 10%, 100%]}\n";

/// A tenth of the clusters are in dev, a tenth in staging, and the rest in prod. Each is a workspace of its wave's root,
/// since the time that a unit takes grows with the repository's files.
fn team(count: usize) -> Team {
    let root = "terraform {\n  backend \"http\" {}\n}\nvariable \"release\" {}\n\
                resource \"terraform_data\" \"pool\" { input = var.release }\n";
    let mut repo = Repo::empty();
    let mut config = "version: 1\nstacks:\n".to_owned();
    for (env, numbers) in [
        ("dev", 0..count / 10),
        ("staging", count / 10..count / 5),
        ("prod", count / 5..count),
    ] {
        for number in numbers.clone() {
            repo.write(&format!("../state/c{number}"), "1\n");
        }
        let workspaces = numbers.map(|number| format!("c{number}")).join(", ");
        config += &format!(
            "  - {{path: '{env}/{{env}}', vars: {{release: 1}}, workspace: [{workspaces}]}}\n"
        );
        repo.write(&format!("{env}/{env}/main.tf"), root);
    }
    repo.write("fleetrun.yaml", config);
    repositories::use_a_script_for_the_tool(&mut repo);
    repo.commit();
    let team = Team::on_github(repo).recorded();
    team.push(|repo| {
        repo.append(
            "fleetrun.yaml",
            &format!(
                "{WAVES}github: {{action: {}}}\n",
                crate::support::runner::ACTION
            ),
        );
        repo.run("workflows").exits(0);
    });
    // This is the costliest way to approve: each job must ask who did.
    team.github.state().environments.insert(
        "prod".into(),
        Environment {
            has_reviewers: true,
            is_approved: false,
        },
    );
    team.github.state().prevents_self_review = true;
    team
}

pub fn run() {
    let count = std::env::var("CLUSTERS").map_or(10_000, |count| count.parse().unwrap());
    let team = team(count);
    let mut actions = Actions::of(&team);
    let start = Instant::now();
    let calls = || team.github.state().rest_calls.len();
    team.github.state().rest_calls.clear();
    let number = team.propose(|repo| repo.replace("fleetrun.yaml", "release: 1", "release: 2"));
    actions.start(team.merge(number), "author");

    let jobs_before = actions.ran.len();
    let calls_before = calls();
    actions.wake_up();
    let idle_jobs = actions.ran.len() - jobs_before;
    let idle_calls = calls() - calls_before;
    assert_has(
        &team.github.rollout_comment(number),
        &[
            "has run in staging for 0 h of 24",
            &format!("0 of {}", count / 10 * 8),
        ],
    );

    let promote = serde_json::json!({"command": "promote", "wave": "prod", "reason": "a benchmark has no day to wait"});
    actions.start(team.dispatch(promote), "author");
    while !actions.waiting().is_empty() {
        actions.approve("approver");
    }
    assert!(
        (0..count).all(|number| team.repo.read(&format!("../state/c{number}")) == "2\n"),
        "{}",
        actions.log
    );
    assert_has(
        &team.github.rollout_comment(number),
        &["Nothing is left to roll out"],
    );
    let files = team.repo.git(&[
        "-C",
        "../origin.git",
        "ls-tree",
        "-rt",
        "--name-only",
        "fleetrun-ledger",
    ]);
    let folders = files
        .lines()
        .map(|file| file.rsplit_once('/').map(|(folder, _)| folder))
        .counts();

    let row = |work: &str, result: String, goal: &str, holds: bool| {
        println!("| {work} | | | {result} | {goal} | {} |", verdict(holds));
    };
    let jobs = actions.ran.len();
    let runs = actions.runs.len();
    let clicks = actions.clicks;
    let result = format!(
        "{} REST calls, in {jobs} jobs of {runs} runs, with {clicks} approvals",
        calls()
    );
    row(
        &format!("a change to {count} clusters"),
        result,
        &format!("at most {}", count / 20),
        calls() <= count / 20,
    );
    row(
        "an idle wake-up during it",
        format!("{idle_jobs} job, {idle_calls} REST calls"),
        "1 job, at most 5",
        idle_jobs == 1 && idle_calls <= 5,
    );
    let widest = folders.into_values().max().unwrap();
    row(
        "its ledger's widest folder",
        format!("{widest} entries"),
        "at most 1,000",
        widest <= 1000,
    );
    eprintln!("The rollout took {:.0?}, a job at a time.", start.elapsed());
}
