//! `fleetrun doctor`.

use serde_json::json;

use crate::support::{
    Repo, assert_has, assert_lacks,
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
            "-f 'reviewers[][type]=Team' -F \"reviewers[][id]=5\" -F prevent_self_review=true",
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
    set("environments/ask/deployment-branch-policies", only("ma*"));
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
