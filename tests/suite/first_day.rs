//! Where GitHub does otherwise than one would think.

use std::{fs, path::Path};

use serde_json::json;

use crate::support::{
    Ran, Repo,
    actions::Actions,
    assert_has, assert_lacks,
    github::{GitHub, Job},
    runner::{self, ACTION, KEY},
    team::Team,
    tool,
};

fn resize(size: usize) -> impl FnOnce(&Repo) {
    move |repo| repo.write("prod/terraform.tfvars", format!("size = {size}\n"))
}

#[test]
fn a_merge_is_applied_while_the_lookup_of_its_pull_request_lags() {
    let team = Team::with_two_waves();
    let run = team.land(resize(2));
    team.github.state().lag = 100;
    assert_lacks(&run.in_one_job().exits(0).all(), &["trying again"]);

    // Of a rebase, the pull request names only the last commit.
    let number = team.propose(|repo| {
        resize(3)(repo);
        repo.commit();
        repo.write("dev/terraform.tfvars", "size = 3\n");
    });
    let before = team.repo.git(&["rev-parse", "main"]);
    team.repo
        .git(&["branch", "--force", "main", &format!("topic-{number}")]);
    team.repo.git(&["push", "--quiet", "origin", "main"]);
    team.note_merge(
        number,
        team.repo
            .git(&["rev-list", "--reverse", &format!("{before}..main")])
            .lines(),
    );
    team.github.state().lag = 2;
    assert_has(
        &team.push_run().in_one_job().exits(0).all(),
        &["trying again in 2s", "2 units applied"],
    );
}

#[test]
fn the_review_of_another_pull_request_for_the_same_commit_does_not_count_and_410_is_an_expiry() {
    let team = Team::with_two_waves();
    let number = team.open(resize(2));
    let other = team.next_number();
    let event = team.repo.read("../event.json");
    team.repo.write(
        "../event.json",
        event.replace(
            &format!("\"number\":{number}"),
            &format!("\"number\":{other}"),
        ),
    );
    let head = team.github.state().runs[&number].clone();
    team.github.state().runs.insert(other, head);
    team.plan(other).exits(0);
    let run = team.merge(number);
    assert_has(
        &run.in_one_job().exits(1).all(),
        &["belongs to another pull request", "1 unit held"],
    );
    team.github.state().has_expired_downloads = true;
    assert_has(
        &run.in_one_job().exits(1).all(),
        &["it has expired", "1 unit held"],
    );
}

#[test]
fn a_result_outlasts_an_outage_of_the_artifact_service() {
    let team = Team::with_two_waves();
    let mut actions = Actions::of(&team);
    actions.hold = Some("prod");
    actions.start(team.land(resize(2)), "author");
    // One more than the tries of any other request.
    team.github.state().outage = 5;
    actions.release();
    assert_eq!(
        (actions.runs.len(), team.status()),
        (1, vec!["dev current".to_owned(), "prod current".into()])
    );
}

#[test]
fn without_an_artifact_service_and_behind_a_proxy_a_reviewed_merge_is_applied() {
    let team = Team::with_two_waves();
    let on_the_server = |mut step: std::process::Command| {
        step.env_remove("ACTIONS_RESULTS_URL")
            .env("INPUT_HANDOFF-KEY", KEY)
            .env("HTTP_PROXY", &team.github.url);
        Ran::from(
            step.env("GITHUB_API_URL", "http://github.invalid/api/v3")
                .output()
                .unwrap(),
        )
    };
    let plan = |number| {
        runner::check_out(&team.repo, &team.repo.path(""), "merge");
        on_the_server(runner::step(
            &team.repo,
            &team.github,
            "pull_request",
            number,
        ))
        .exits(0);
    };
    let number = team.open(resize(2));
    plan(number);
    assert_has(
        &on_the_server(team.merge(number).job(&[])).exits(0).stdout,
        &["1 unit applied"],
    );

    let number = team.open(resize(3));
    let event = team.repo.read("../event.json");
    let run = team.merge(number);
    team.repo.write("../event.json", event);
    plan(number);
    assert_has(
        &on_the_server(run.job(&[])).exits(1).all(),
        &["was not planned before the merge"],
    );
}

#[test]
fn a_plan_that_is_run_again_is_of_the_merge_into_todays_main() {
    let team = Team::with_two_waves();
    let number = team.propose(resize(2));
    let event = team.repo.read("../event.json");
    team.land(|repo| repo.write("prod/zone.auto.tfvars", "zone = \"b\"\n"));
    let main = team.repo.git(&["rev-parse", "main"]);
    team.repo.write("../event.json", event);
    let head = format!("topic-{number}");
    team.repo
        .git(&["switch", "--quiet", "--force-create", "merge", "main~1"]);
    team.repo
        .git(&["merge", "--quiet", "--no-ff", "--no-edit", &head]);
    team.repo
        .git(&["update-ref", &format!("refs/pull/{number}/merge"), "merge"]);
    let job = |inputs: &[(&str, &str)]| {
        runner::check_out(&team.repo, &team.repo.path(""), "merge");
        let mut step = runner::step(&team.repo, &team.github, "pull_request", number);
        step.envs(runner::inputs(inputs.iter().copied()));
        Ran::from(step.env("GITHUB_RUN_ATTEMPT", "2").output().unwrap()).exits(0)
    };
    job(&[("step", "select")]);
    assert_has(&team.repo.read("../outputs"), &[&format!("base={main}")]);
    job(&[("step", "plan"), ("leg", "1-1"), ("base", &main)]);
    assert_has(
        &job(&[("step", "report"), ("base", &main)]).stdout,
        &["\"a\" → \"b\"", "1 → 2"],
    );
}

#[test]
fn a_workflow_is_stale_only_if_it_means_something_else() {
    let repo = Repo::small_fleet();
    repo.append("fleetrun.yaml", &format!("github: {{action: {ACTION}}}\n"));
    repo.run("workflows").exits(0);
    let file = ".github/workflows/fleetrun-apply.yml";
    let bumped = format!("checkout@{} # v6.0.9", "1a".repeat(20));
    repo.replace(
        file,
        "checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2",
        &bumped,
    );
    repo.replace(
        file,
        "fetch-depth: 2\n",
        "fetch-depth: '2'   # with its parent\r\n",
    );
    repo.append(
        "clusters/prod/_defaults.yaml",
        "frozen: {until: 2099-01-01}\n",
    );
    repo.run("workflows --check").exits(0);
    repo.run("workflows").exits(0);
    assert_has(&repo.read(file), &[&bumped]);
    assert_has(
        &repo.read(".github/workflows/fleetrun-wake-up.yml"),
        &["schedule:"],
    );
    repo.replace(file, "contents: read", "contents: write");
    repo.run("workflows --check").exits(1);
}

#[test]
fn code_that_needs_more_levels_than_the_workflow_has_is_planned_in_larger_legs() {
    let stage = |name: &str, more: &str| {
        format!("  {name}: {{root: {name}, workspace: '{{{{ cluster.name }}}}'{more}}}\n")
    };
    let config = format!(
        "version: 1\ngithub: {{action: {ACTION}, clusters_per_leg: 1}}\nclusters: {{path: 'c/{{name}}/cluster.yaml'}}\nstages:\n{}",
        stage(
            "s",
            ", needs: [{stage: s, of: 'cluster.name == this.after', as: before}]"
        )
    );
    let repo = Repo::of(&[("fleetrun.yaml", &config), ("s/main.tf", "")]);
    for (name, after) in [("a", "none"), ("b", "a"), ("c", "b"), ("d", "c")] {
        repo.write(
            &format!("c/{name}/cluster.yaml"),
            format!("after: {after}\n"),
        );
    }
    repo.run("workflows").exits(0);
    let pull = crate::support::Pull::open(repo);
    pull.repo.write(
        "s/main.tf",
        "variable \"id\" { default = 0 }\noutput \"id\" { value = var.id }\n",
    );
    pull.push();
    pull.job("select", 1, &[]).exits(0);
    assert_eq!(
        pull.repo
            .read("../outputs")
            .matches("\\u0022leg\\u0022")
            .count(),
        1
    );
}

#[test]
fn a_job_gets_the_variables_that_it_reads_however_many_the_repository_has() {
    let team = Team::with_two_waves();
    let mut actions = Actions::of(&team);
    actions.variables =
        json!({"ZONE": "from \"GitHub\"", "PROD_ZONE": "$HOME\nEND", "LARGE": "x".repeat(200_000)});
    let run = team.push(|repo| {
        let vars =
            "vars: {zone: '{{ vars.zone }}', size: '{{ vars.UNSET | default(1) }}'}, backend:";
        repo.replace("fleetrun.yaml", "backend:", vars);
        repo.append("fleetrun.yaml", "unreviewed: warn\n");
        repo.run("workflows").exits(0);
    });
    assert_lacks(
        &team.repo.read(".github/workflows/fleetrun-apply.yml"),
        &["toJSON(vars)"],
    );
    actions.start(run, "author");
    assert_eq!(
        team.input("prod", "pool"),
        json!({"size": 1, "zone": "from \"GitHub\""}),
        "{}",
        actions.log
    );

    let run = team.push(|repo| {
        repo.replace(
            "fleetrun.yaml",
            "vars.zone",
            "vars[stack.env ~ \"_zone\"] | default(\"a\")",
        );
        repo.run("workflows").exits(0);
    });
    actions.start(run, "author");
    assert_eq!(
        team.input("prod", "pool")["zone"],
        "$HOME\nEND",
        "{}",
        actions.log
    );
    Ran::from(
        team.repo
            .command(tool("zizmor"))
            .args(["--offline", ".github/workflows"])
            .output()
            .unwrap(),
    )
    .exits(0);
}

#[test]
fn a_bad_cron_line_and_a_time_limit_that_github_would_not_keep_are_refused() {
    let check = |github: &str| {
        Repo::of(&[(
            "fleetrun.yaml",
            &format!("version: 1\ngithub: {{{github}}}\n"),
        )])
        .run("check")
    };
    let said = check("drift: '0 25 * * *', apply_timeout_minutes: 361")
        .exits(2)
        .all();
    assert_has(
        &said,
        &["`25` is no hour from 0 to 23", "killed after 360 minutes"],
    );
    check("apply_timeout_minutes: 1000, runs_on: [self-hosted]").exits(0);
}

#[test]
fn in_old_workflows_a_wave_that_was_evicted_has_not_failed() {
    let team = Team::with_two_waves();
    let number = team.propose(resize(2));
    let mut run = team.merge(number);
    for number in 1..=2 {
        run.prepare(number).exits(0);
    }
    let evicted = Job {
        name: "prod".into(),
        attempt: 1,
        status: "completed",
        conclusion: Some("cancelled"),
        has_started: false,
    };
    team.github.state().jobs.insert(run.run, vec![evicted]);
    assert_has(
        &run.prepare(3).exits(0).stdout,
        &["was rejected or cancelled"],
    );
    assert_lacks(&team.github.rollout_comment(number), &["❌", "failed"]);
}

#[test]
fn one_job_whose_time_is_up_starts_no_wave_and_fails() {
    let team = Team::with_two_waves();
    let started = (std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - 600).to_string();
    let mut job = team
        .land(resize(2))
        .job(&[("timeout-minutes", "10"), ("job-started", &started)]);
    assert_has(
        &Ran::from(job.output().unwrap()).exits(1).stdout,
        &["interrupted"],
    );
    assert_eq!(team.input("prod", "pool")["size"], 1);
}

/// A crate of a few lines stands for the sources, since fleetrun's own take a quarter of an hour.
#[test]
fn a_commit_with_no_release_is_built_by_one_job_and_fetched_by_the_others() {
    let repo = Repo::empty();
    let github = GitHub::start();
    for file in ["host/main.mjs", "host/release.json", "scripts/binary"] {
        fs::create_dir_all(repo.path(file).parent().unwrap()).unwrap();
        fs::copy(
            Path::new(env!("CARGO_MANIFEST_DIR")).join(file),
            repo.path(file),
        )
        .unwrap();
    }
    let manifest = format!(
        "[package]\nname = \"fleetrun\"\nversion = \"0.1.0\"\nrust-version = \"{}\"\n",
        env!("CARGO_PKG_RUST_VERSION")
    );
    repo.write("Cargo.toml", manifest);
    repo.write(
        "Cargo.lock",
        "version = 4\n\n[[package]]\nname = \"fleetrun\"\nversion = \"0.1.0\"\n",
    );
    repo.write(
        "build.rs",
        "fn main() { assert!(std::env::var(\"ACTIONS_RUNTIME_TOKEN\").is_err()) }",
    );
    for file in ["examples/none", "workflows/none"] {
        repo.write(file, "");
    }
    let source = |said: &str| {
        repo.write(
            "src/main.rs",
            format!(
                "fn main() {{ println!(\"{said} {{:?}}\", std::env::var(\"INPUT_APP-KEY\")) }}"
            ),
        )
    };
    let job = |number: usize| {
        let mut node = repo.command(tool("node"));
        node.arg("host/main.mjs")
            .env("RUNNER_TEMP", repo.beside(&format!("job-{number}")))
            .env("INPUT_APP-KEY", "k");
        node.env(
            "PATH",
            format!(
                "{}:/usr/local/bin:/usr/bin:/bin",
                Path::new(env!("CARGO")).parent().unwrap().display()
            ),
        );
        node.env("ACTIONS_RESULTS_URL", format!("{}/", github.url))
            .env("ACTIONS_RUNTIME_TOKEN", "token");
        let ran = Ran::from(node.output().unwrap()).exits(0);
        (
            ran.stdout.trim().to_owned(),
            ran.stderr.contains("this job builds it"),
        )
    };
    source("one");
    assert_eq!(
        [job(1), job(2)],
        [true, false].map(|builds| ("one Ok(\"k\")".to_owned(), builds))
    );
    source("two");
    assert_eq!(job(3), ("two Ok(\"k\")".to_owned(), true));
}
