//! Canaries, batches, the failure budget and time limits.

use itertools::Itertools;

use crate::support::{Repo, assert_has};

#[test]
fn a_failing_canary_leaves_the_rest_untouched_and_the_next_run_verifies_it_and_finishes() {
    let verify = "    verify: echo $FLEETRUN_CLUSTER >>$HOME/verified; test ! -e $HOME/sick\n";
    let repo = Repo::with_regions(
        &["e/b", "e/c", "e/d", "w/e"],
        verify,
        "waves: [{name: all, batches: [1, 50%, 100%], soak: 1ms, max_failures: 3}]\n",
    );
    repo.write("../home/sick", "");
    assert_eq!(
        repo.status_line("apply --yes", 1),
        "failed skipped skipped skipped"
    );
    assert_eq!(repo.states().len(), 1);
    assert_eq!(repo.status_line("status", 0), "failed behind behind behind");

    repo.remove("../home/sick");
    repo.write("c/e/a/cluster.yaml", "");
    let resumed = repo.run("apply --yes --format json").exits(0);
    assert_eq!(
        resumed.field("status").values().join(" "),
        "applied no-changes applied applied applied"
    );
    assert!(
        repo.read("../home/verified")
            .replace("e/a\n", "")
            .starts_with("e/b\ne/b\n")
    );
    assert_has(&resumed.stderr, &["Waiting 1ms before the next batch"]);
}

#[test]
fn a_wave_bears_failures_within_its_budget_and_takes_one_cluster_of_a_region_at_a_time() {
    // `mkdir` fails if another cluster of the region is between its two hooks.
    let hooks = "    hooks:\n      before_plan: mkdir $HOME/${FLEETRUN_CLUSTER%/*}\n      after_apply: rmdir $HOME/${FLEETRUN_CLUSTER%/*}\n    \
                 verify: case $FLEETRUN_CLUSTER in */bad*) exit 1; esac\n";
    let clusters = ["e/a", "e/bad1", "e/c", "w/bad2", "w/e"];
    let repo = Repo::with_regions(
        &clusters,
        hooks,
        "waves: [{name: all, batches: [1, 3, 4], per_region: 1, max_failures: 1}]\n",
    );
    assert_eq!(
        repo.status_line("apply --yes", 1),
        "applied failed applied failed skipped"
    );
}

#[test]
fn a_timeout_interrupts_the_tool_and_leaves_the_unit_due() {
    let repo = Repo::with_regions(&["e/a"], "", "");
    repo.replace("tf/main.tf", "test ! -e $FLEET_STATE/broken", "sleep 600");
    assert_has(
        &repo.run("apply --yes --timeout 2s").exits(1).all(),
        &["The time is up", "interrupted"],
    );
    assert_ne!(repo.status_line("status", 0), "current");
}
