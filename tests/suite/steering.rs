//! Hotfixes and aborts with real git, and how people are told. `rollout/reconcile/steering_tests.rs` has their rules.

use std::sync::{Arc, Mutex};

use axum::{Json as JsonBody, Router, extract::State, http::StatusCode, routing::post};
use itertools::Itertools;
use serde_json::{Value as Json, json};

use crate::{
    rollout_on_github::{comment, release, team},
    support::{Repo, actions::Actions, assert_has, assert_lacks},
};

/// Stands in for a chat's incoming webhook.
struct Webhook {
    url: String,
    inbox: Arc<Mutex<Inbox>>,
    _runtime: tokio::runtime::Runtime,
}

#[derive(Default)]
struct Inbox {
    is_down: bool,
    taken: Vec<Json>,
}

impl Webhook {
    fn start() -> Self {
        async fn take(
            State(inbox): State<Arc<Mutex<Inbox>>>,
            JsonBody(body): JsonBody<Json>,
        ) -> StatusCode {
            let mut inbox = inbox.lock().unwrap();
            if inbox.is_down {
                return StatusCode::SERVICE_UNAVAILABLE;
            }
            if !body["text"].is_string() {
                return StatusCode::BAD_REQUEST;
            }
            inbox.taken.push(body);
            StatusCode::OK
        }
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .unwrap();
        let url = format!(
            "http://{}/hooks/canary-path",
            listener.local_addr().unwrap()
        );
        let inbox = Arc::<Mutex<Inbox>>::default();
        let router = Router::new()
            .route("/hooks/canary-path", post(take))
            .with_state(inbox.clone());
        runtime.spawn(async { axum::serve(listener, router).await });
        Self {
            url,
            inbox,
            _runtime: runtime,
        }
    }

    /// `EVENT WAVE` for each notice so far.
    fn events(&self) -> String {
        let inbox = self.inbox.lock().unwrap();
        inbox
            .taken
            .iter()
            .map(|body| format!("{} {}", body["event"], body["wave"]).replace('"', ""))
            .join(", ")
    }
}

fn log_of(repo: &Repo, arguments: &str) -> Vec<Json> {
    repo.run(&format!("log {arguments} --format json"))
        .exits(0)
        .json()["events"]
        .as_array()
        .unwrap()
        .clone()
}

#[test]
fn a_hotfix_that_git_cannot_merge_alone_is_refused_with_the_change_that_it_depends_on() {
    let repo = Repo::promoting("per-change", "bake: 48h", "");
    let upgrade = repo.set_default("release", 2);
    repo.run("apply --yes").exits(0);
    let hotfix = repo.set_default("size", 9);
    let refused = repo
        .run(&format!(
            "rollout promote prod --change {hotfix} --reason now"
        ))
        .exits(2);
    assert_has(
        &refused.stderr,
        &[&format!("depends on {upgrade}"), "c/_defaults.yaml"],
    );
    let unknown = repo.run("rollout abort #7 --reason now").exits(2);
    assert_has(
        &unknown.stderr,
        &["no change that is under way", &upgrade, &hotfix],
    );
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.live(), "2/9 1/1 1/1");
}

#[test]
fn a_picked_commit_outlasts_git_s_tidying_and_is_no_drift() {
    let repo = Repo::promoting("per-change", "bake: 48h", "");
    repo.set_default("release", 2);
    repo.set_cluster("prod/b", "size: 9\n");
    repo.run("rollout promote prod --change HEAD --reason now")
        .exits(0);
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.live(), "2/1 1/1 1/9");
    repo.git(&["gc", "--quiet", "--prune=now"]);
    assert_eq!(repo.statuses("drift", 0)["prod/b:s"], "no-changes");
    let by_size = repo.run("status --by size --format json").exits(0).json();
    assert_eq!(
        by_size["values"],
        json!([{"value": 1, "clusters": ["prod/a", "staging/s"]}, {"value": 9, "clusters": ["prod/b"]}])
    );
    assert_has(
        &repo.run("status --by sise").exits(2).stderr,
        &["no cluster has a value"],
    );
}

#[test]
fn a_failed_verify_is_rolled_back_in_the_same_apply_and_is_told_once_the_webhook_is_up() {
    let webhook = Webhook::start();
    let mut repo = Repo::promoting("per-change", "", "batches: [1, 100%], on_failure: rollback");
    repo.set("CHAT_URL", &webhook.url);
    let verify = r#"    verify: echo $CHAT_URL; test $FLEETRUN_WAVE = staging || ! grep -q 2/1 $FLEETRUN_OUTPUTS"#;
    repo.replace(
        "fleetrun.yaml",
        "    root: tf\n",
        &format!("    root: tf\n{verify}\n"),
    );
    repo.append("fleetrun.yaml", "notify: [{url_secret: CHAT_URL}]\n");
    repo.commit();
    repo.run("apply --yes").exits(0);
    webhook.inbox.lock().unwrap().taken.clear();

    webhook.inbox.lock().unwrap().is_down = true;
    repo.write("c/_defaults.yaml", "release: 2\nsize: 1\n");
    repo.git(&[
        "commit",
        "--quiet",
        "--all",
        "--message",
        "Release <!channel> (#7)",
    ]);
    let failed = repo.run("apply --yes -v").exits(1);
    assert_has(
        &failed.all(),
        &[
            "verify failed in prod/a:s",
            "1 unit failed",
            "a notice is not sent yet",
        ],
    );
    assert_lacks(&failed.all(), &["canary-path"]);
    assert_eq!(repo.live(), "1/1 1/1 1/1");

    webhook.inbox.lock().unwrap().is_down = false;
    for _ in 0..2 {
        repo.run("apply --yes").exits(0);
    }
    assert_eq!(webhook.events(), "failed prod");
    let notice = webhook.inbox.lock().unwrap().taken[0].clone();
    assert_eq!(notice["change"], "#7");
    assert_has(
        notice["text"].as_str().unwrap(),
        &["Release &lt;!channel&gt;", "rolled back"],
    );

    repo.set_default("release", 3);
    repo.run("apply --yes").exits(0);
    assert_eq!(webhook.events(), "failed prod, done null");
    let aborts = log_of(&repo, "prod/*")
        .into_iter()
        .filter(|event| event["kind"] == "abort")
        .collect_vec();
    assert_eq!(
        aborts
            .iter()
            .map(|event| (&event["actor"], &event["pulls"]))
            .collect_vec(),
        [(&json!("fleetrun"), &json!([7]))]
    );
    assert_eq!(log_of(&repo, "--until 2020-01-01"), [Json::Null; 0]);
}

#[test]
fn on_github_a_hotfix_goes_alone_on_its_own_review_and_the_ledger_keeps_its_commit() {
    let team = team("bake: 48h", "");
    let mut actions = Actions::of(&team);
    let upgrade = release(&team, &mut actions, 2);
    let rival = team.propose(|repo| repo.write("c/prod/b/cluster.yaml", "size: 5\n"));
    let hotfix = team.propose(|repo| repo.write("c/prod/b/cluster.yaml", "size: 9\n"));
    let plan = team.github.state().comments.last().unwrap().1.clone();
    assert_has(
        &plan,
        &[
            &format!("- #{upgrade} `Change"),
            &format!("- #{rival} `Change"),
            "could be in all of `prod` by",
        ],
    );

    actions.start(team.merge(hotfix), "author");
    let offer = "To ship this change alone now: `/fleetrun promote prod --reason TEXT`";
    assert_has(&team.github.rollout_comment(hotfix), &[offer]);
    assert_lacks(&team.github.rollout_comment(hotfix), &["baking", "prod/a"]);
    comment(
        &team,
        &mut actions,
        "lead",
        hotfix,
        "/fleetrun promote prod --reason out of room",
    );
    assert_eq!(team.repo.live(), "2/1 1/1 1/9");
    assert_has(
        &team.github.rollout_comment(hotfix),
        &["Nothing is left to roll out"],
    );
    assert_has(
        &team.ledger_file("README.md"),
        &[
            "| cluster | status | `size` | `release` |",
            "| `prod/b` | behind | `9` | `1` |",
        ],
    );
    let picked = team.repo.run("why prod/b --format json").exits(0).json()["commit"].clone();
    team.repo
        .git(&["fetch", "--quiet", "origin", "fleetrun-ledger"]);
    team.repo.git(&[
        "merge-base",
        "--is-ancestor",
        picked.as_str().unwrap(),
        "FETCH_HEAD",
    ]);

    comment(
        &team,
        &mut actions,
        "lead",
        upgrade,
        "/fleetrun abort --reason errors",
    );
    assert_eq!(team.repo.live(), "1/1 1/1 1/9");
    assert_has(
        &team.github.rollout_comment(upgrade),
        &["❌ Rollout: aborted", "`/fleetrun resume --change`"],
    );
}

#[test]
fn an_abort_takes_the_wave_from_a_run_that_waits_for_approval() {
    let team = team("", "environment: prod");
    let mut actions = Actions::of(&team);
    let number = release(&team, &mut actions, 2);
    assert_eq!(actions.waiting().len(), 1);
    comment(
        &team,
        &mut actions,
        "lead",
        number,
        "/fleetrun abort --reason errors",
    );
    assert_eq!(actions.waiting(), [""; 0]);
    assert_eq!(team.repo.live(), "1/1 1/1 1/1");
}

#[test]
fn without_a_webhook_a_failure_mentions_whoever_merged_once() {
    let team = team("", "");
    team.repo.write("../home/broken-a", "");
    let mut actions = Actions::of(&team);
    let number = release(&team, &mut actions, 2);
    comment(&team, &mut actions, "lead", number, "/fleetrun retry");
    let comments = team.github.state().comments.clone();
    let mentions = comments
        .iter()
        .filter(|(_, body, _)| body.starts_with("@author, "))
        .collect_vec();
    assert_eq!(mentions.len(), 1, "{comments:#?}");
    assert_has(&mentions[0].1, &["```", "prod/a:s failed"]);
    assert_has(
        &team.github.rollout_comment(number),
        &[
            "❌ Rollout: failed in `prod`",
            "`/fleetrun abort --reason TEXT`",
        ],
    );
}

#[test]
fn a_request_by_hand_is_accepted_once_and_passes_a_change_that_bakes() {
    let team = team(
        "bake: 48h",
        "gate: gate, environment: fleet-prod, batches: [1, 100%], clusters_per_job: 1",
    );
    team.github
        .state()
        .environments
        .insert("fleet-prod".into(), Default::default());
    let mut actions = Actions::of(&team);
    release(&team, &mut actions, 2);
    // Someone has changed each cluster by hand.
    for name in ["s", "a", "b"] {
        let file = format!("../state/{name}.tfstate");
        let mut state: Json = serde_json::from_str(&team.repo.read(&file)).unwrap();
        state["resources"][0]["instances"][0]["attributes"]["triggers_replace"]["value"][1] =
            json!(7);
        team.repo.write(&file, state.to_string());
    }
    actions.start(
        team.dispatch(json!({"apply": "true", "units": "*"})),
        "lead",
    );
    let rollout = team.repo.run("rollout --format json").exits(0).json();
    assert_eq!(rollout["changes"][1]["title"], "an apply by hand");
    let why = team.repo.run("why staging/s --format json").exits(0).json();
    let id = why["waits"].as_str().unwrap().split(' ').nth(1).unwrap();
    actions.start(team.dispatch(json!({"accept": id})), "lead");
    actions.approve("approver");
    assert_eq!(actions.waiting(), [""; 0]);
    assert_eq!(
        team.repo
            .statuses("drift", 0)
            .values()
            .unique()
            .collect_vec(),
        ["no-changes"]
    );
    assert_eq!(team.repo.live(), "2/1 1/1 1/1");
    let decisions = log_of(&team.repo, "--since 2020-01-01")
        .into_iter()
        .filter(|event| event["unit"].is_null());
    assert_eq!(
        decisions
            .map(|event| format!("{} {}", event["kind"], event["actor"]).replace('"', ""))
            .join(", "),
        "accept lead, approve approver"
    );
}
