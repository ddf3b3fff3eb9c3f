//! Bakes, soaks, windows, freezes and health, with the real tool and clock. `rollout::reconcile` has a test for each rule.

use jiff::{SignedDuration, Timestamp};

use crate::support::{Repo, assert_has, wait_until};

fn wait_until_prod_is_due(repo: &Repo) {
    wait_until("the wait is over", || repo.waves()[1]["state"] == "due");
}

#[test]
fn a_change_bakes_in_staging_while_a_hotfix_to_a_cluster_without_it_goes_out() {
    let repo = Repo::promoting("per-change", "bake: 24h", "");
    repo.set_cluster("prod/b", "release: 1\n");
    let commit = repo.set_default("release", 2);
    let waiting = format!("release 2 ({commit}) has run in staging for");
    assert_has(&repo.run("apply --yes").exits(0).stdout, &[&waiting]);
    assert_eq!(
        (repo.live(), repo.wave_states()),
        ("2/1 1/1 1/1".into(), "baking waiting".into())
    );
    let until: Timestamp = repo.waves()[1]["until"].as_str().unwrap().parse().unwrap();
    assert_eq!(
        until
            .duration_since(Timestamp::now())
            .as_mins()
            .div_euclid(10),
        143
    );
    assert_has(&repo.run("status").exits(0).stdout, &[&waiting]);

    repo.set_cluster("prod/b", "release: 1\nsize: 5\n");
    repo.set_cluster("prod/a", "size: 5\n");
    repo.run("apply --yes").exits(0);
    assert_has(
        &repo.run("apply --yes --only prod/a").exits(0).stdout,
        &[&waiting],
    );
    assert_eq!(repo.live(), "2/1 1/1 1/5");
}

#[test]
fn a_bake_that_has_ended_lets_the_change_through_once_staging_is_healthy() {
    let repo = Repo::promoting(
        "per-change",
        "bake: 3s, health: 'echo $FLEETRUN_WAVE >>~/asked; test ! -e ~/sick'",
        "",
    );
    repo.write("../home/sick", "");
    repo.set_default("release", 2);
    repo.run("apply --yes --only staging/s").exits(0);
    wait_until_prod_is_due(&repo);
    assert_has(
        &repo.run("apply --yes").exits(1).all(),
        &["the health check of wave staging failed"],
    );
    assert_eq!(
        (repo.live(), repo.wave_states()),
        ("2/1 1/1 1/1".into(), "failed waiting".into())
    );

    repo.remove("../home/sick");
    repo.run("apply --yes").exits(0);
    assert_eq!(
        (repo.live(), repo.wave_states()),
        ("2/1 2/1 2/1".into(), "current current".into())
    );
    assert_eq!(repo.read("../home/asked"), "staging\nstaging\n");
}

#[test]
fn prod_gets_the_newest_commit_that_staging_has_passed() {
    let repo = Repo::promoting("per-change", "", "");
    let good = repo.set_default("release", 2);
    repo.run("apply --yes --only staging/s").exits(0);
    repo.write("../home/broken-s", "");
    repo.set_default("size", 2);
    let log = repo.run("apply --yes").exits(1).all();
    assert_has(
        &log,
        &[
            &format!("Wave prod gets {good}"),
            "2 units waiting",
            "Applied from an earlier commit: 2 units",
        ],
    );
    assert!(repo.live().ends_with(" 2/1 2/1"), "{}", repo.live());
    assert_eq!(repo.status_line("status", 0), "behind behind failed");
}

#[test]
fn a_soak_outlasts_the_run_and_a_canary_that_changed_nothing_is_none() {
    let repo = Repo::promoting("per-change", "", "batches: [1, 100%], soak: 6h");
    repo.set_cluster("prod/a", "release: 1\n");
    repo.write("c/prod/c/cluster.yaml", "");
    repo.commit();
    repo.run("apply --yes --no-wait").exits(0);
    // Every unit's code changes, and the plan of prod/a stays empty.
    repo.append("tf/main.tf", "locals { unused = 1 }\n");
    repo.set_default("release", 2);
    for _ in 0..2 {
        assert_has(
            &repo.run("apply --yes --no-wait").exits(0).stdout,
            &["has run in an earlier batch of prod for"],
        );
        assert_eq!(
            (repo.live(), repo.output("c", "live")),
            ("2/1 1/1 2/1".into(), "1/1".into())
        );
    }
    assert_eq!(repo.wave_states(), "current soaking");
}

#[test]
fn nothing_starts_outside_a_window_or_during_a_freeze() {
    let hour = |offset| {
        (Timestamp::now() + SignedDuration::from_hours(offset))
            .strftime("%H:00")
            .to_string()
    };
    // Tokyo is nine hours ahead all year.
    let closed = format!(
        "window: {{from: '{}', to: '{}', zone: Asia/Tokyo}}",
        hour(12),
        hour(14)
    );
    let repo = Repo::promoting("per-change", "", &closed);
    repo.set_default("release", 2);
    assert_has(
        &repo.run("apply --yes").exits(0).stdout,
        &["the window of wave prod opens at"],
    );
    assert_eq!(repo.live(), "2/1 1/1 1/1");

    repo.replace(
        "fleetrun.yaml",
        &closed,
        "frozen: {until: 2999-01-04, reason: year end}",
    );
    repo.commit();
    assert_has(
        &repo.run("apply --yes").exits(0).stdout,
        &["its wave is frozen until 2999-01-04", "year end"],
    );
    assert_eq!(repo.live(), "2/1 1/1 1/1");

    repo.replace("fleetrun.yaml", "2999", "2020");
    repo.set_cluster("prod/b", "frozen: {until: 2999-01-04, reason: audit}\n");
    assert_has(
        &repo.run("apply --yes").exits(0).stdout,
        &["its cluster is frozen until 2999-01-04", "audit"],
    );
    assert_eq!(repo.live(), "2/1 2/1 1/1");

    repo.write(
        "c/prod/_defaults.yaml",
        "frozen: {until: 2020-01-04, reason: old}\n",
    );
    repo.set_cluster("prod/b", "frozen: {reason: incident}\n");
    assert_has(
        &repo.run("apply --yes").exits(0).stdout,
        &["its cluster is frozen", "incident"],
    );
}

#[test]
fn check_refuses_times_that_cannot_work_and_names_keys_that_do_nothing() {
    let repo = Repo::with_regions(&["e/a"], "", "");
    let config = repo.read("fleetrun.yaml");
    for (keys, code, message) in [
        (
            "window: {days: []}",
            2,
            "this window never opens, because it has no days",
        ),
        (
            "window: []",
            2,
            "this window never opens, because the list is empty",
        ),
        (
            "window: {from: '09:00', to: '09:00'}",
            2,
            "this window never opens, because it closes as it opens",
        ),
        (
            "window: {zone: Europe/Olso}",
            2,
            "did you mean `Europe/Oslo`?",
        ),
        ("window: {days: [mo]}", 2, "`mo` is not a day"),
        ("window: {from: 9am}", 2, "`9am` is not a time of day"),
        ("frozen: {until: soon}", 2, "`soon` is not a date"),
        ("bake: long", 2, "`long` is no length of time"),
        ("soak: 1h", 1, "`soak` has no effect without `batches`"),
        ("bake: 1h", 1, "`bake` has no effect on the last wave"),
    ] {
        repo.write(
            "fleetrun.yaml",
            format!("{config}waves: [{{name: all, {keys}}}]\n"),
        );
        assert_has(
            &repo.run("check").exits(code).all(),
            &["fleetrun.yaml:", message],
        );
    }
}

#[test]
fn an_output_that_is_still_baking_does_not_ride_on_an_older_commit() {
    let repo = Repo::promoting("per-change", "", "");
    repo.write(
        "hub/main.tf",
        "terraform {\n  backend \"local\" {}\n}\noutput \"size\" { value = 1 }\n",
    );
    let hub = "stages:\n  hub: {root: hub, scope: fleet, backend: {path: '{{ env.FLEET_STATE }}/hub.tfstate'}}\n";
    repo.replace("fleetrun.yaml", "stages:\n", hub);
    repo.replace(
        "fleetrun.yaml",
        ", size: '{{ size }}'}",
        "}\n    needs: [hub]",
    );
    repo.replace(
        "fleetrun.yaml",
        "waves:\n",
        "waves:\n  - {name: fleet, stages: [hub]}\n",
    );
    repo.commit();
    repo.run("apply --yes").exits(0);
    repo.set_default("release", 2);
    repo.run("apply --yes --only staging/s").exits(0);

    repo.replace("fleetrun.yaml", "'staging', ", "'staging', bake: 24h");
    repo.replace("hub/main.tf", "value = 1", "value = 5");
    repo.commit();
    assert_has(
        &repo.run("apply --yes").exits(0).stdout,
        &["has run in staging"],
    );
    assert_eq!(repo.live(), "2/5 1/1 1/1");
}
