//! The generated apply workflow, with approvals, permissions, and runs that meet.

use std::sync::LazyLock;

use serde_json::json;

use crate::support::{
    Repo, Snapshot, actions::Actions, assert_has, assert_lacks, github::Environment, team::Team,
    things::LOCAL,
};

/// The clusters staging/s, prod/a and prod/b, where the environments `prod` and `gate` have reviewers.
pub fn team(staging: &str, prod: &str) -> Team {
    static RECORDED: LazyLock<Snapshot> = LazyLock::new(|| {
        Snapshot::of(
            &Team::adopt(Repo::promoting("per-change", "", ""), "  commands: true\n")
                .recorded()
                .repo,
        )
    });
    let team = Team::copy_of(&RECORDED);
    let reviewed = Environment {
        has_reviewers: true,
        is_approved: false,
    };
    team.github
        .state()
        .environments
        .extend([("prod".into(), reviewed), ("gate".into(), reviewed)]);
    team.push(|repo| {
        repo.replace(
            "fleetrun.yaml",
            "== 'staging', ",
            &format!("== 'staging', {staging}"),
        );
        repo.replace(
            "fleetrun.yaml",
            "name: prod, ",
            &format!("name: prod, {prod}"),
        );
        repo.run("workflows").exits(0);
    });
    team
}

/// Merges a release for all clusters as `author`, and returns the pull request's number.
pub fn release<'a>(team: &'a Team, actions: &mut Actions<'a>, release: usize) -> u64 {
    let number = team
        .propose(|repo| repo.write("c/_defaults.yaml", format!("release: {release}\nsize: 1\n")));
    actions.start(team.merge(number), "author");
    number
}

pub fn comment<'a>(
    team: &'a Team,
    actions: &mut Actions<'a>,
    login: &str,
    number: u64,
    text: &str,
) {
    team.github
        .state()
        .permissions
        .insert(login.into(), "write");
    let event = json!({"issue": {"number": number, "pull_request": {}}, "comment": {"id": 9, "user": {"login": login}, "body": text}});
    crate::support::Ran::from(
        team.start("issue_comment", event)
            .job(&[])
            .output()
            .unwrap(),
    )
    .exits(0);
    actions.settle();
}

#[test]
fn one_click_releases_all_the_jobs_of_a_wave_and_a_merge_of_docs_asks_for_no_other() {
    let team = team("", "environment: prod, clusters_per_job: 1");
    let mut actions = Actions::of(&team);
    let number = release(&team, &mut actions, 2);
    assert_eq!(
        (actions.waiting(), team.repo.live()),
        (vec!["prod 1/2", "prod 2/2"], "2/1 1/1 1/1".into())
    );
    let link = format!("/actions/runs/{}", actions.runs[0].rollout.run);
    for page in [
        team.github.rollout_comment(number),
        team.ledger_file("README.md"),
    ] {
        assert_has(
            &page,
            &[
                "██████████ 1 of 1",
                "░░░░░░░░░░ 0 of 2 | waiting",
                "approve `prod`",
                &link,
            ],
        );
    }

    actions.start(team.land(|repo| repo.write("notes.md", "")), "author");
    actions.approve("approver");
    assert_eq!(
        (actions.waiting().len(), team.repo.live()),
        (0, "2/1 2/1 2/1".into())
    );
    assert!(
        actions.runs.len() == 2 && !actions.runs.iter().any(|run| run.has_failed()),
        "{}",
        actions.log
    );
    assert_has(
        &team.github.rollout_comment(number),
        &["Nothing is left to roll out", "`prod/a:s`, `prod/b:s`"],
    );
    assert_has(
        &team.ledger_history(),
        &["+++ b/history/0/", "\"approver\": \"approver\""],
    );
}

#[test]
fn a_gate_is_asked_once_for_all_batches_of_a_change_and_again_for_the_next() {
    let team = team(
        "",
        "gate: gate, approval: true, clusters_per_job: 1, batches: [1, 100%], soak: 1s",
    );
    let mut actions = Actions::of(&team);
    release(&team, &mut actions, 2);
    assert_eq!(actions.waiting(), ["approve prod"]);
    actions.approve("approver");
    assert_eq!(
        (actions.clicks, actions.runs.len(), team.repo.live()),
        (1, 2, "2/1 2/1 2/1".into()),
        "{}",
        actions.log
    );

    release(&team, &mut actions, 3);
    actions.reject();
    assert_eq!(
        (actions.waiting().len(), team.repo.live()),
        (0, "3/1 2/1 2/1".into())
    );
}

#[test]
fn a_newer_merge_takes_over_from_a_run_that_waits_and_every_comment_ends_well() {
    let team = team("", "environment: prod");
    let mut actions = Actions::of(&team);
    let numbers = [2, 3, 4, 5].map(|next| release(&team, &mut actions, next));
    assert_eq!(actions.waiting(), ["prod 1/1"]);
    assert!(actions.runs[..3].iter().all(|run| run.is_cancelled));
    assert_eq!(
        team.status(),
        ["prod/a:s behind", "prod/b:s behind", "staging/s:s current"]
    );
    actions.approve("approver");
    assert_eq!(
        (actions.runs.len(), team.repo.live()),
        (4, "5/1 5/1 5/1".into())
    );
    assert_has(
        &team.github.rollout_comment(numbers[0]),
        &["Later merges have joined"],
    );
    // The last run has brought staging only the last change.
    for (number, applied) in numbers[1..].iter().zip([2, 2, 3]) {
        assert_has(
            &team.github.rollout_comment(*number),
            &[
                "Nothing is left to roll out",
                &format!("{applied} units applied"),
            ],
        );
    }
}

#[test]
fn a_revert_while_prod_waits_leaves_nothing_to_approve() {
    let team = team("", "environment: prod");
    let mut actions = Actions::of(&team);
    let [first, _] = [2, 1].map(|next| release(&team, &mut actions, next));
    assert_eq!(
        (actions.waiting().len(), team.repo.live()),
        (0, "1/1 1/1 1/1".into()),
        "{}",
        actions.log
    );
    assert!(team.status().iter().all(|line| line.ends_with(" current")));
    assert_lacks(&team.github.rollout_comment(first), &["waiting"]);
}

#[test]
fn a_job_that_is_running_keeps_its_wave_and_its_run_starts_the_next() {
    let team = team("", "");
    let mut actions = Actions::of(&team);
    actions.hold = Some("prod");
    for next in [2, 3] {
        release(&team, &mut actions, next);
    }
    assert_has(
        &actions.log,
        &["is applying wave prod, and will start the next run"],
    );
    assert_eq!(team.repo.live(), "3/1 1/1 1/1");
    actions.release();
    assert_eq!(
        (actions.runs.len(), team.repo.live()),
        (3, "3/1 3/1 3/1".into()),
        "{}",
        actions.log
    );
}

#[test]
fn a_rejected_wave_has_not_failed_and_is_asked_for_again_only_by_a_person() {
    let team = team(
        "",
        "environment: prod, window: {days: [mon, tue, wed, thu, fri, sat, sun]}",
    );
    let mut actions = Actions::of(&team);
    let number = release(&team, &mut actions, 2);
    actions.reject();
    actions.wake_up();
    assert_eq!(actions.waiting().len(), 0);
    assert_eq!(
        team.status(),
        ["prod/a:s behind", "prod/b:s behind", "staging/s:s current"]
    );
    let said = team.github.rollout_comment(number);
    assert_has(
        &said,
        &[
            "was rejected or cancelled",
            "start it again with `/fleetrun retry`",
        ],
    );
    assert_lacks(&said, &["❌"]);

    actions.runs.pop();
    actions.run_failed_jobs_again();
    actions.approve("approver");
    assert_eq!(
        (actions.clicks, team.repo.live()),
        (1, "2/1 2/1 2/1".into())
    );
}

#[test]
fn who_merged_through_a_queue_cannot_approve_that_change() {
    let team = team("", "environment: prod");
    team.github.state().prevents_self_review = true;
    let mut actions = Actions::of(&team);
    actions.start(
        team.land(|repo| repo.write("c/prod/a/cluster.yaml", "size: 2\n")),
        "github-merge-queue[bot]",
    );
    actions.approve("author");
    assert_has(
        &actions.log,
        &["author approved a change that they merged or asked for"],
    );
    assert_eq!(team.repo.live(), "1/1 1/1 1/1");
}

#[test]
fn the_jobs_of_a_batch_pass_on_a_good_approval_and_each_refuses_a_bad_one() {
    let team = team("", "environment: prod, clusters_per_job: 1");
    team.github.state().prevents_self_review = true;
    let mut actions = Actions::of(&team);
    let number = release(&team, &mut actions, 2);
    actions.reject();
    // The job that closes the batch asks too, to record who approved it.
    for (login, times_asked, live) in [("author", 3, "2/1 1/1 1/1"), ("approver", 2, "2/1 2/1 2/1")]
    {
        comment(&team, &mut actions, "commenter", number, "/fleetrun retry");
        assert_eq!(actions.waiting().len(), 2);
        team.github.state().rest_calls.clear();
        actions.approve(login);
        let calls = team.github.state().rest_calls.clone();
        let asked = calls.iter().filter(|call| call.contains("/approvals"));
        assert_eq!(asked.count(), times_asked, "{calls:#?}");
        assert_eq!(team.repo.live(), live);
    }
}

#[test]
fn neither_who_merged_nor_who_commented_can_approve_a_run_that_a_bot_started() {
    for prod in ["environment: prod", "gate: gate"] {
        let team = team("", prod);
        team.github.state().prevents_self_review = true;
        let mut actions = Actions::of(&team);
        let number = release(&team, &mut actions, 2);
        actions.reject();
        for login in ["Author", "commenter"] {
            comment(&team, &mut actions, "commenter", number, "/fleetrun retry");
            actions.approve(login);
            assert_has(
                &actions.log,
                &[&format!(
                    "{login} approved a change that they merged or asked for"
                )],
            );
            assert_eq!(
                (actions.waiting().len(), team.repo.live()),
                (0, "2/1 1/1 1/1".into())
            );
        }
        comment(&team, &mut actions, "commenter", number, "/fleetrun retry");
        actions.approve("approver");
        assert_eq!(team.repo.live(), "2/1 2/1 2/1");
    }
}

#[test]
fn a_bake_holds_no_job_and_comments_pause_promote_and_resume() {
    let team = team("bake: 24h", "");
    let mut actions = Actions::of(&team);
    let number = release(&team, &mut actions, 2);
    assert_has(
        &team.github.rollout_comment(number),
        &[
            "release 2 (#3) has run in staging for 0 h of 24, until",
            "/fleetrun promote prod --reason",
        ],
    );
    let ledger = team.ledger_history();
    let jobs = actions.ran.len();
    team.github.state().rest_calls.clear();
    actions.wake_up();
    assert_eq!(
        (
            actions.ran.len() - jobs,
            team.github.state().rest_calls.len()
        ),
        (1, 0)
    );
    assert_eq!(team.ledger_history(), ledger);

    comment(
        &team,
        &mut actions,
        "oncall",
        number,
        "/fleetrun pause prod --reason it's late",
    );
    comment(
        &team,
        &mut actions,
        "oncall",
        number,
        "/fleetrun promote prod --only prod/a --reason urgent",
    );
    assert_has(
        &team.github.rollout_comment(number),
        &["paused by oncall: it's late", "/fleetrun resume prod"],
    );
    assert_eq!(team.repo.live(), "2/1 1/1 1/1");
    actions.start(
        team.dispatch(json!({"command": "resume", "wave": "prod"})),
        "oncall",
    );
    assert_eq!(team.repo.live(), "2/1 2/1 1/1");
}

#[test]
fn the_schedule_runs_the_health_check_without_approval_and_goes_on_only_if_it_passes() {
    let team = team(
        "bake: 1s, health: test ! -e $HOME/sick, environment: prod",
        "",
    );
    let mut actions = Actions::of(&team);
    team.repo.write("../home/sick", "");
    let number = release(&team, &mut actions, 2);
    actions.approve("approver");
    // The bake began with the approval.
    std::thread::sleep(std::time::Duration::from_secs(2));
    for _ in 0..2 {
        actions.wake_up();
        assert_has(
            &team.github.rollout_comment(number),
            &["the health check of wave staging failed"],
        );
        assert!(actions.runs.last().unwrap().has_failed());
        assert_eq!(team.repo.live(), "2/1 1/1 1/1");
    }
    team.repo.remove("../home/sick");
    actions.wake_up();
    assert!(
        !actions.runs.last().unwrap().has_failed(),
        "{}",
        actions.log
    );
    assert_eq!(
        (actions.clicks, team.repo.live()),
        (1, "2/1 2/1 2/1".into()),
        "{}",
        actions.log
    );
}

#[test]
fn a_long_soak_ends_the_run() {
    let team = team("", "batches: [1, 100%], soak: 2h");
    let mut actions = Actions::of(&team);
    let number = release(&team, &mut actions, 2);
    actions.wake_up();
    assert_eq!(
        (actions.runs.len(), team.repo.live()),
        (2, "2/1 2/1 1/1".into())
    );
    assert_has(
        &team.github.rollout_comment(number),
        &["Rollout: soaking in `prod`", "█████░░░░░ 1 of 2"],
    );
}

#[test]
fn a_job_that_dies_is_tried_once_more() {
    let team = team("", "");
    let mut actions = Actions::of(&team);
    actions.hold = Some("staging");
    let number = release(&team, &mut actions, 2);
    actions.lose_runner();
    actions.lose_runner();
    assert_eq!(
        (actions.runs.len(), team.repo.live()),
        (2, "1/1 1/1 1/1".into())
    );
    assert_has(
        &team.github.rollout_comment(number),
        &["has twice ended without a result"],
    );
    actions.hold = None;
    comment(&team, &mut actions, "oncall", number, "/fleetrun retry");
    assert_eq!(team.repo.live(), "2/1 2/1 2/1");
}

#[test]
fn a_failure_in_one_job_uses_up_the_budget_of_the_others() {
    let team = team("", "clusters_per_job: 1, max_failures: 0");
    let mut actions = Actions::of(&team);
    team.repo.write("../home/broken-a", "");
    team.repo.remove("../home/began-b");
    release(&team, &mut actions, 2);
    assert!(
        actions.ran.contains(&"prod 2/2".to_owned()) && !team.repo.path("../home/began-b").exists()
    );
    assert_eq!(
        team.status(),
        ["prod/a:s failed", "prod/b:s behind", "staging/s:s current"]
    );
    assert_eq!(actions.runs.len(), 1);
}

#[test]
fn a_job_starts_no_unit_that_it_has_no_time_for_and_the_next_run_takes_it() {
    let team = team("", "parallel: 1");
    let mut actions = Actions::of(&team);
    team.push(|repo| {
        repo.replace(
            "fleetrun.yaml",
            "    root: tf\n",
            "    root: tf\n    verify: test $FLEETRUN_CLUSTER != prod/a || sleep 12\n",
        )
    });
    actions.hold = Some("prod");
    release(&team, &mut actions, 2);
    let started = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - 30;
    actions.wave_inputs = vec![
        ("timeout-minutes", "1".into()),
        ("job-started", started.to_string()),
    ];
    actions.hold = Some("finish");
    actions.settle();
    assert_has(&actions.log, &["its job had too little time left"]);
    assert_eq!(team.repo.live(), "2/1 2/1 1/1");
    actions.wave_inputs.clear();
    actions.release();
    assert_eq!(
        (actions.runs.len(), team.repo.live()),
        (2, "2/1 2/1 2/1".into())
    );
}

#[test]
fn the_requests_of_a_run_do_not_grow_with_what_waits() {
    let team = team("", "");
    let mut actions = Actions::of(&team);
    actions.start(
        team.dispatch(json!({"command": "pause", "reason": "a freeze"})),
        "oncall",
    );
    let calls = [2, 3, 4, 5, 6, 7].map(|size| {
        actions.start(
            team.push(|repo| repo.write("c/prod/b/cluster.yaml", format!("size: {size}\n"))),
            "author",
        );
        let number =
            team.propose(|repo| repo.write("c/prod/a/cluster.yaml", format!("size: {size}\n")));
        team.github.state().rest_calls.clear();
        actions.start(team.merge(number), "author");
        team.github.state().rest_calls.len()
    });
    assert_eq!(calls[3..], [calls[3]; 3], "{calls:?}");
}

#[test]
fn the_results_of_a_wave_outlive_the_job_that_was_to_record_them() {
    let team = team("", "");
    let mut actions = Actions::of(&team);
    actions.hold = Some("prepare prod");
    release(&team, &mut actions, 2);
    actions.hold = None;
    actions.lose_runner();
    assert_eq!(
        (actions.runs.len(), team.repo.live()),
        (2, "2/1 2/1 2/1".into()),
        "{}",
        actions.log
    );
    assert_eq!(
        actions
            .ran
            .iter()
            .filter(|name| name.starts_with("staging"))
            .count(),
        1
    );
}

#[test]
fn a_run_for_named_units_that_takes_over_leaves_nobody_out() {
    let team = team("", "environment: prod");
    let mut actions = Actions::of(&team);
    release(&team, &mut actions, 2);
    actions.start(
        team.dispatch(json!({"units": "prod/b", "apply": "true"})),
        "oncall",
    );
    actions.approve("approver");
    assert_eq!(
        (actions.waiting(), team.repo.live()),
        (vec!["prod 1/1"], "2/1 1/1 2/1".into())
    );
}

#[test]
fn neither_consent_nor_a_promotion_passes_to_a_later_commit() {
    let team = team("environment: prod", "");
    let mut actions = Actions::of(&team);
    team.land(|repo| repo.write("c/staging/s/cluster.yaml", "size: 2\n"));
    actions.start(
        team.dispatch(json!({"apply": "true", "allow-destroy": "true"})),
        "oncall",
    );
    actions.hold = Some("prepare prod");
    actions.start(team.land(|repo| repo.remove("c/prod/b")), "author");
    actions.approve("approver");
    actions.release();
    assert_eq!(
        (team.repo.live(), &*team.status()[1]),
        ("1/2 1/1 1/1".into(), "prod/b:s held")
    );

    let mut again =
        team.dispatch(json!({"command": "promote", "wave": "prod", "reason": "last week"}));
    again.attempt = 2;
    actions.start(again, "oncall");
    assert_has(
        &actions.log,
        &["`promote` was for the rollout as it stood then"],
    );
}

#[test]
fn a_gates_approval_survives_a_wake_up_and_covers_no_commit_that_arrives_through_an_output() {
    let stage = |name: &str, more: &str| {
        format!(
            "  {name}: {{root: {name}, scope: fleet, backend: {{path: '{{{{ env.FLEET_STATE }}}}/{name}.tfstate'}}{more}}}\n"
        )
    };
    let stages = [
        stage("one", ""),
        stage("two", ", needs: [one]"),
        stage("three", ", needs: [two]"),
    ]
    .concat();
    let config = format!(
        "version: 1\nwaves: [{{name: dev, stages: [one]}}, {{name: prod, gate: prod, window: {{}}}}]\nstages:\n{stages}"
    );
    let root = |input: &str, output: &str, increment: usize| {
        format!(
            "{LOCAL}variable \"{input}\" {{ default = 0 }}\noutput \"{output}\" {{ value = var.{input} + {increment} }}\n"
        )
    };
    let roots = [root("a", "b", 1), root("b", "c", 1), root("c", "d", 1)];
    let files = [
        ("fleetrun.yaml", &*config),
        ("one/main.tf", &roots[0]),
        ("two/main.tf", &roots[1]),
        ("three/main.tf", &roots[2]),
    ];
    let team = Team::adopt(Repo::of(&files), "");
    team.github.state().environments.insert(
        "prod".into(),
        Environment {
            has_reviewers: true,
            is_approved: false,
        },
    );
    let mut actions = Actions::of(&team);
    actions.start(team.push_run(), "author");
    actions.approve("approver");

    let approve_and_hold = |actions: &mut Actions<'_>| {
        actions.hold = Some("prod");
        actions.approve("approver");
    };
    actions.start(
        team.land(|repo| repo.write("two/main.tf", root("b", "c", 10))),
        "author",
    );
    approve_and_hold(&mut actions);
    actions.wake_up();
    actions.release();
    assert_eq!(team.repo.output("three", "d"), 12, "{}", actions.log);

    actions.start(
        team.land(|repo| repo.write("two/main.tf", root("b", "c", 20))),
        "author",
    );
    approve_and_hold(&mut actions);
    team.repo
        .run("rollout pause prod --reason wait --remote")
        .exits(0);
    actions.release();
    actions.start(
        team.land(|repo| repo.write("one/main.tf", root("a", "b", 2))),
        "author",
    );
    actions.start(team.dispatch(json!({"command": "resume"})), "oncall");
    assert_eq!(
        (actions.waiting(), team.repo.output("two", "c")),
        (vec!["approve prod"], json!(11))
    );
}
