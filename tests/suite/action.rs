//! The action in one job, against a fake GitHub.

use serde_json::json;

use crate::support::{
    Pull, Ran, Repo, assert_has, assert_lacks,
    github::{BOT, Fault, PULL},
};

const DEFAULTS: &str = "clusters/_defaults.yaml";

/// A pull request that changes one small root.
fn small_pull() -> Pull {
    let config =
        "version: 1\nstacks: [{path: '*', backend: {path: '{{ env.FLEET_STATE }}/a.tfstate'}}]\n";
    let pull = Pull::open(Repo::of(&[
        ("fleetrun.yaml", config),
        ("app/main.tf", "terraform {\n  backend \"local\" {}\n}\n"),
    ]));
    pull.repo
        .write("app/new.tf", "resource \"terraform_data\" \"a\" {}\n");
    pull.push();
    pull
}

#[test]
fn pushes_leave_one_comment_that_always_describes_the_last() {
    let repo = Repo::small_fleet();
    repo.replace(
        "fleetrun.yaml",
        "environment: fleet-prod",
        "approval: true\n    environment: fleet-prod",
    );
    repo.run("apply --yes").exits(0);
    let pull = Pull::open(repo);
    let repo = &pull.repo;

    repo.replace(DEFAULTS, "1.30", "1.31");
    let head = pull.push();
    let first = pull.run(1).exits(0);
    assert_has(
        &pull.github.only_comment(),
        &[
            &format!("2 units change (2 to update) at `{}`", &head[..7]),
            "input.version: \"1.30\" → \"1.31\"",
            "`mgmt` (1 unit) → `prod` (1 unit, approval in `fleet-prod`)",
            "clusters/_defaults.yaml: kubernetes.version 1.30 → 1.31",
            "[Full report](<https://github.com/acme/fleet/actions/runs/1>)",
            "actions/runs/1/artifacts/899",
            "`fleetrun plan --base ",
        ],
    );
    assert_has(&repo.read("../summary"), &["2 clusters get this change"]);
    assert_has(
        &repo.read("../outputs"),
        &[
            "result=changes\n",
            "destroys=false\n",
            "{\"id\":\"prod/eastus/aks-prod-01:cluster\",\"status\":\"changes\"}",
            "comment-url=https://",
        ],
    );
    assert_eq!(pull.github.state().rest_calls.len(), 3);
    assert!(!repo.beside("workspace/.fleetrun").exists());

    repo.replace(
        "terraform/stages/1-cluster/main.tf",
        "canary-${",
        "canary-new-${",
    );
    pull.push();
    let second = pull.run(2).exits(0);
    assert_has(
        &pull.github.only_comment(),
        &[
            "**replace** `terraform_data.argocd`",
            "(sensitive) → (sensitive)",
        ],
    );
    let artifact = pull
        .github
        .state()
        .artifacts
        .iter()
        .map(|artifact| artifact.text())
        .collect::<String>();
    assert_has(&artifact, &["terraform_data.argocd", "\"replace\":1"]);
    assert_lacks(
        &[
            first.all(),
            second.all(),
            pull.github.only_comment(),
            artifact,
            repo.read("../summary"),
            repo.read("../outputs"),
        ]
        .concat(),
        &["canary"],
    );

    repo.git(&["checkout", "main", "--", "."]);
    let reverted = pull.push();
    pull.run(3).exits(0);
    assert_has(
        &pull.github.only_comment(),
        &[&format!("no unit is affected at `{}`", &reverted[..7])],
    );
}

#[test]
fn what_main_gained_since_the_event_is_not_the_pull_requests_change() {
    let pull = Pull::open(Repo::small_fleet());
    let repo = &pull.repo;
    repo.git(&["switch", "--quiet", "main"]);
    repo.replace(DEFAULTS, "1.30", "1.31");
    repo.commit();
    repo.git(&["switch", "--quiet", "topic"]);
    repo.append("terraform/templates/argocd.yaml.tftpl", "x: 1\n");
    pull.push();
    // Workflows check out the merge commit, or else the branch itself.
    for (run, branch) in [(1, "merge"), (2, "topic")] {
        pull.check_out(branch);
        pull.run(run).exits(0);
        assert_has(&repo.read("../outputs"), &[":kubernetes"]);
        assert_lacks(&repo.read("../outputs"), &[":cluster"]);
    }
}

#[test]
fn a_base_that_cannot_be_fetched_fails_the_run_and_replaces_the_comment() {
    let pull = small_pull();
    pull.run(1).exits(0);
    pull.push();
    pull.repo
        .git(&["-C", "../workspace", "remote", "remove", "origin"]);
    pull.run(2).exits(2);
    assert_has(
        &pull.github.only_comment(),
        &["the run failed", "fetch-depth: 0"],
    );
}

#[test]
fn an_older_run_that_ends_later_leaves_the_newer_comment() {
    let pull = small_pull();
    pull.run(20).exits(0);
    let newer = pull.github.only_comment();
    assert_has(
        &pull.run(19).exits(0).stdout,
        &["A newer run has commented"],
    );
    assert_eq!(pull.github.only_comment(), newer);
}

#[test]
fn our_comment_is_found_on_page_three_and_a_forged_one_is_left_alone() {
    for login in [BOT, "deploy-user", "fleet-app[bot]"] {
        let pull = small_pull();
        pull.github.state().login = login.into();
        pull.run(1).exits(0);
        let ours = pull.github.only_comment();
        let forged = (
            "stranger".to_owned(),
            ours.replace("run=1.1", "run=999.1"),
            PULL,
        );
        pull.github
            .state()
            .comments
            .splice(..0, std::iter::repeat_n(forged.clone(), 230));
        pull.run(2).exits(0);
        let comments = pull.github.state().comments.clone();
        assert_eq!(comments.len(), 231, "{login}");
        assert!(
            comments[..230].iter().all(|comment| *comment == forged)
                && comments[230].1.contains("run=2.1"),
            "{login}"
        );
    }
}

#[test]
fn limits_and_a_lost_reply_are_waited_out_without_a_second_comment() {
    let pull = small_pull();
    pull.github.state().faults.extend([
        Fault::Limited(403),
        Fault::Limited(429),
        Fault::BadGatewayAfterWrite,
    ]);
    assert_has(&pull.run(1).exits(0).stderr, &["trying again in 1s"]);
    assert_has(&pull.github.only_comment(), &["1 to create"]);
    assert!(pull.github.state().faults.is_empty());
}

#[test]
fn a_read_only_token_leaves_the_report_in_the_summary_and_says_why() {
    let pull = small_pull();
    pull.github.state().read_only = true;
    assert_has(
        &pull.run(1).exits(0).stdout,
        &["::warning title=fleetrun::No comment was posted, because the token is read-only"],
    );
    assert_has(&pull.repo.read("../summary"), &["create terraform_data.a"]);
}

#[test]
fn errors_become_annotations_and_the_tools_words_stay_text() {
    let pull = small_pull();
    let code = "resource \"terraform_data\" \"a\" {\n  lifecycle {\n    precondition {\n      condition = path.module == \"\"\n      \
                error_message = \"no\\n::set-output name=a::b\\n##[error]c @octocat\"\n    }\n  }\n}\n";
    pull.repo.write("app/new.tf", code);
    pull.push();
    let log = pull.run(1).exits(1).all();
    assert_has(
        &log,
        &["\n::error file=app/new.tf,line=4,title=Resource precondition failed::"],
    );
    assert!(
        !log.contains("##[")
            && !log
                .lines()
                .any(|line| line.trim_start().starts_with("::set-output")),
        "{log}"
    );
    assert_has(&pull.repo.read("../outputs"), &["result=failed"]);

    pull.repo.append("fleetrun.yaml", "wavs: []\n");
    pull.push();
    assert_has(
        &pull.run(2).exits(2).stdout,
        &[
            "::error file=fleetrun.yaml,line=3,title=fleetrun::wavs: unknown key `wavs`%0Afix: did you mean `waves`?",
        ],
    );
    assert_has(
        &pull.github.only_comment(),
        &["1 config error, so nothing was planned"],
    );
}

#[test]
fn the_tool_gets_github_variables_and_none_of_our_tokens() {
    let pull = small_pull();
    pull.repo.script("wrap", "env >\"$HOME/env\"; exec \"$@\"");
    pull.repo.replace(
        "fleetrun.yaml",
        "stacks: [{",
        "wrapper: [./wrap]\nstacks: [{vars: {zone: '{{ vars.dns_zone }}'}, ",
    );
    pull.repo.write(
        "app/new.tf",
        "variable \"zone\" {}\noutput \"zone\" { value = var.zone }\n",
    );
    pull.push();
    Ran::from(
        pull.step(1)
            .env("INPUT_VARS", "{\"DNS_ZONE\": \"example.com\"}")
            .env("GH_TOKEN", crate::support::github::TOKEN)
            .output()
            .unwrap(),
    )
    .exits(0);
    assert_has(&pull.github.only_comment(), &["\"example.com\""]);
    assert_lacks(
        &pull.repo.read("../home/env"),
        &[
            "canarytoken",
            "ACTIONS_RUNTIME_TOKEN",
            "INPUT_",
            "GITHUB_OUTPUT",
        ],
    );
}

#[test]
fn a_merge_group_is_planned_without_a_comment_and_other_events_are_refused() {
    let pull = small_pull();
    pull.repo.write(
        "../event.json",
        json!({"merge_group": {"base_sha": pull.repo.git(&["rev-parse", "main"])}}).to_string(),
    );
    let on = |event: &str| {
        Ran::from(
            pull.step(1)
                .env("GITHUB_EVENT_NAME", event)
                .output()
                .unwrap(),
        )
    };
    assert_has(&on("merge_group").exits(0).stdout, &["1 unit changes"]);
    assert_has(
        &on("pull_request_target").exits(2).stderr,
        &["a fork's Terraform with your secrets"],
    );
    assert!(pull.github.state().rest_calls.is_empty());
}

#[test]
fn a_secret_with_a_lone_brace_is_not_masked_so_the_runner_keeps_the_json_outputs() {
    let pull = small_pull();
    pull.repo.write(
        "app/new.tf",
        "output \"key\" {\n  value = \"{\\ncanary-line\\n}\"\n  sensitive = true\n}\n",
    );
    pull.push();
    assert_lacks(&pull.run(1).exits(0).all(), &["add-mask", "canary"]);
    assert_has(&pull.repo.read("../outputs"), &["units=[{\"id\":\"app\""]);
}
