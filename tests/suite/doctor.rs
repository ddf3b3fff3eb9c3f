//! `fleetrun doctor`.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

use crate::support::{
    Ran, Repo, assert_has, assert_lacks,
    github::{GitHub, TOKEN},
    runner::ACTION,
};

const WAVES: &str = "waves:\n  - {name: prod, gate: ask, environment: prod, plan_environment: read, secrets: {apply: {TOKEN: WRITER}}}\n";

fn repository() -> (Repo, GitHub) {
    let config = format!("version: 1\n{WAVES}github: {{action: {ACTION}}}\n");
    let mut repo = Repo::of(&[("fleetrun.yaml", &config)]);
    let github = GitHub::start();
    repo.git(&["remote", "add", "origin", "git@github.com:acme/fleet.git"]);
    assert_has(&repo.run("doctor").exits(2).stderr, &["there is no token"]);
    repo.set("GH_TOKEN", TOKEN);
    repo.set("GITHUB_API_URL", format!("{}/api/v3", github.url));
    github.state().settings.insert(
        String::new(),
        json!({"default_branch": "main", "owner": {"type": "Organization"}}),
    );
    (repo, github)
}

fn secrets(names: &[&str]) -> serde_json::Value {
    json!({"total_count": names.len(), "secrets": names.iter().map(|name| json!({"name": name})).collect::<Vec<_>>()})
}

#[test]
fn each_fault_comes_with_its_command_and_a_sound_repository_has_none() {
    let (repo, github) = repository();
    let set = |path: &str, reply| github.state().settings.insert(path.into(), reply);
    let limited = json!({"protected_branches": false, "custom_branch_policies": true});
    let only = |name: &str| json!({"total_count": 1, "branch_policies": [{"name": name, "type": "branch"}]});
    let reviewers = json!([{"type": "required_reviewers", "prevent_self_review": true, "reviewers": [{"type": "Team", "reviewer": {"id": 5}}]}]);
    set("environments/prod", json!({"protection_rules": reviewers}));
    set(
        "environments/read",
        json!({"deployment_branch_policy": limited}),
    );
    set("environments/read/deployment-branch-policies", only("main"));
    for path in [
        "actions/secrets",
        "actions/organization-secrets",
        "environments/prod/secrets",
    ] {
        set(path, secrets(&[]));
    }
    set(
        "rules/branches/fleetrun-ledger",
        json!([{"type": "update"}]),
    );
    let said = repo.run("doctor").exits(1).stdout;
    assert_has(
        &said,
        &[
            "the environment `ask` does not exist",
            "gh api repos/acme/fleet/environments/ask/deployment-branch-policies -f name=main",
            "any branch may use `prod`",
            r#""reviewers":[{"type":"Team","id":5}],"prevent_self_review":true"#,
            "`prod` has reviewers too",
            "`read` is limited to some branches",
            "gh secret set WRITER --repo acme/fleet --env prod",
            "gh secret set FLEETRUN_HANDOFF_KEY",
            "`fleetrun-plan` is not a required check on main",
            "refuse the pushes that write the ledger: update",
            "gh label create fleetrun:destroy",
            "run `fleetrun workflows`",
        ],
    );
    for fix in said
        .lines()
        .filter_map(|line| line.trim().strip_prefix("fix: "))
        .filter(|fix| fix.contains("gh "))
    {
        assert!(
            repo.command("sh")
                .args(["-nc", fix])
                .status()
                .unwrap()
                .success(),
            "{fix}"
        );
    }

    repo.run("workflows").exits(0);
    set(
        "environments/ask",
        json!({"protection_rules": reviewers, "deployment_branch_policy": limited}),
    );
    set(
        "environments/prod",
        json!({"deployment_branch_policy": limited}),
    );
    set("environments/ask/deployment-branch-policies", only("main"));
    set("environments/prod/deployment-branch-policies", only("main"));
    set("environments/read", json!({}));
    set("environments/prod/secrets", secrets(&["WRITER"]));
    set(
        "actions/organization-secrets",
        secrets(&["FLEETRUN_HANDOFF_KEY"]),
    );
    set(
        "branches/main",
        json!({"protection": {"required_status_checks": {"contexts": ["fleetrun-plan"]}}}),
    );
    set(
        "rules/branches/fleetrun-ledger",
        json!([{"type": "deletion"}, {"type": "non_fast_forward"}]),
    );
    set(
        "labels/fleetrun%3Adestroy",
        json!({"name": "fleetrun:destroy"}),
    );
    assert_eq!(
        repo.run("doctor").exits(0).stdout,
        "Checked acme/fleet: no problems.\n"
    );
    assert!(
        github
            .state()
            .rest_calls
            .iter()
            .all(|call| call.starts_with("GET "))
    );
}

#[test]
fn what_the_token_cannot_see_is_not_called_missing() {
    let (repo, _github) = repository();
    let said = repo.run("doctor").exits(1).stdout;
    assert_has(&said, &["this token may not list secrets"]);
    assert_lacks(&said, &["is not set"]);
    assert_has(
        &repo.run("doctor --repo acme/other").exits(2).stderr,
        &["cannot read acme/other"],
    );
}

/// Runs the fixes that call the API through the real `gh`, and returns what `doctor` says then.
fn after_the_fixes(repo: &Repo, github: &GitHub) -> String {
    let said = repo.run("doctor").exits(1).stdout;
    let fixes = said
        .lines()
        .filter_map(|line| line.trim().strip_prefix("fix: "));
    for fix in fixes.filter(|fix| fix.contains("gh api")) {
        let api = format!("{}/api/v3", github.url);
        let fix = fix
            .replace(" repos/", &format!(" {api}/repos/"))
            .replace("api user", &format!("api {api}/user"));
        let mut shell = repo.command("sh");
        shell
            .args(["-ec", &fix])
            .env("GH_ENTERPRISE_TOKEN", TOKEN)
            .env("GH_HOST", github.url.trim_start_matches("http://"));
        Ran::from(
            shell
                .env("GH_NO_UPDATE_NOTIFIER", "1")
                .env("GH_TELEMETRY", "false")
                .output()
                .unwrap(),
        )
        .exits(0);
    }
    repo.run("doctor").stdout
}

#[test]
fn the_fixes_keep_all_but_main_out_and_work_without_enterprise() {
    let (repo, github) = repository();
    github.state().login = "admin".into();
    let set = |path: &str, reply| github.state().settings.insert(path.into(), reply);
    let policy = |protected: bool| json!({"deployment_branch_policy": {"protected_branches": protected, "custom_branch_policies": !protected}});
    let patterns = |name: &str, kind: &str| json!({"total_count": 1, "branch_policies": [{"id": 1, "name": name, "type": kind}]});
    set("environments/prod", policy(false));
    set(
        "environments/prod/deployment-branch-policies",
        patterns("*", "branch"),
    );
    set("environments/read", policy(false));
    set(
        "environments/read/deployment-branch-policies",
        patterns("refs/pull/*/merge", "branch"),
    );
    assert_has(
        &repo.run("doctor").stdout,
        &["`prod` also lets in `*`", "`read` refuses main"],
    );
    let faults = ["`ask`", "`prod`", "`read`", "required check", "no ruleset"];
    assert_lacks(&after_the_fixes(&repo, &github), &faults);

    github.state().lacks_enterprise = true;
    set("environments/prod", policy(true));
    github
        .state()
        .settings
        .remove("environments/prod/deployment-branch-policies");
    github.state().settings.remove("environments/read");
    assert_has(&repo.run("doctor").stdout, &["any branch may use `prod`"]);
    assert_lacks(&after_the_fixes(&repo, &github), &faults);
}

#[test]
fn it_gives_the_true_subjects_and_says_when_jobs_compile() {
    let (mut repo, github) = repository();
    repo.set("GH_HOST", "acme.ghe.com");
    repo.replace("fleetrun.yaml", ACTION, "acme/fleetrun@v1");
    let set = |path: &str, reply| github.state().settings.insert(path.into(), reply);
    set(
        "actions/oidc/customization/sub",
        json!({"use_default": true, "sub_claim_prefix": "repo:acme@1/fleet@2"}),
    );
    set(
        "release.json",
        json!({"type": "file", "encoding": "base64", "content": STANDARD.encode(include_str!("../../host/release.json"))}),
    );
    assert_has(
        &repo.run("doctor").all(),
        &[
            "https://token.actions.acme.ghe.com",
            "repo:acme@1/fleet@2:environment:prod",
            "jobs compile fleetrun",
        ],
    );
}
