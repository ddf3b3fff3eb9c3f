//! Commands that read a ledger with a long past.

use itertools::Itertools;

use crate::{
    repositories,
    table::{Cost, beside, growth, measure, row, row_without_memory},
};

/// The time is the one that `-v` logs, which leaves out loading the fleet, and the ledger and its upkeep.
pub fn reconcile() {
    let repo = repositories::waiting(10_000, 200);
    let once = |_| {
        let ran = repo.run("-v rollout --format json").exits(0);
        let due = ran.json()["waves"]
            .as_array()
            .unwrap()
            .iter()
            .map(|wave| wave["due"].as_u64().unwrap())
            .sum::<u64>();
        assert_eq!(due, 30_000);
        let time = ran
            .stderr
            .split_once("reconciled 30000 units with 201 commits in ")
            .unwrap()
            .1
            .lines()
            .next()
            .unwrap();
        let (number, unit) = time.split_at(time.find(char::is_alphabetic).unwrap());
        number.parse::<f64>().unwrap() / if unit == "ms" { 1000.0 } else { 1.0 }
    };
    let seconds = (0..3).map(once).sorted_by(f64::total_cmp).nth(1).unwrap();
    row_without_memory(
        "`reconcile`, 30,000 units and 200 commits",
        seconds,
        String::new(),
        "at most 1 s",
        seconds <= 1.0,
    );
}

pub fn applied_at_many_commits() {
    let repo = repositories::applied_at(1_000, 100);
    let status = repo
        .run("status --column release --format json")
        .exits(0)
        .json();
    let releases = status["units"]
        .as_array()
        .unwrap()
        .iter()
        .map(|unit| unit["columns"].to_string());
    assert_eq!(releases.counts().into_values().collect_vec(), [10; 100]);
    // The tool plans a change for a unit that is given any release but its own.
    let drift = "$FLEETRUN drift --format json >../drift; test $(grep -o '\"no-changes\"' ../drift | wc -l) -ge 1000";
    let [status] = measure(3, [(&repo, "$FLEETRUN status --column release")]);
    let work = "`status --column`, 1,000 units applied at 100 commits";
    row(
        work,
        status,
        String::new(),
        "under 200 MiB",
        status.mebibytes < 200.0,
    );
    let [at_many, at_one] = measure(
        1,
        [(&repo, drift), (&repositories::applied_at(1_000, 1), drift)],
    );
    beside(
        "`drift`, those units",
        at_many,
        "the same at one commit",
        at_one,
        2.0,
    );
}

pub fn new_commits() {
    let status = "$FLEETRUN status --format json >../status";
    let behind = |count: usize, commits: usize| {
        let repo = repositories::scripted(count);
        repo.run("apply --yes --only c000*").exits(0);
        for cluster in 0..commits {
            repositories::pin_release(&repo, cluster, 2);
        }
        repo
    };
    let [one, many] = [1, 100].map(|commits| behind(1_000, commits));
    let [one, many] = measure(5, [(&one, status), (&many, status)]).map(Cost::by_the_processor);
    beside(
        "`status` behind 100 commits that each change one of 1,000 clusters",
        many,
        "behind one",
        one,
        4.0,
    );
    let large = behind(10_000, 200);
    let [cost] = measure(3, [(&large, status)]);
    let holds = cost.seconds <= 10.0 && cost.mebibytes < 500.0;
    row(
        "`status` behind 200 such commits, 10,000 clusters",
        cost,
        String::new(),
        "at most 10 s, under 500 MiB",
        holds,
    );
}

pub fn applies() {
    let afresh =
        |only: &str| format!("rm -rf .fleetrun $FLEET_STATE/*; $FLEETRUN apply --yes {only}");
    let [small, large, huge] = [100, 1_000, 10_000].map(repositories::scripted);
    let [small, large] =
        measure(3, [(&small, &afresh("")), (&large, &afresh(""))]).map(Cost::by_the_processor);
    growth("`apply`, 1,000 clusters", large, "100", small);
    let [fewer, more] = measure(
        1,
        [
            (&huge, &afresh("--only 'c00*'")),
            (&huge, &afresh("--only 'c0[0-4]*'")),
        ],
    );
    let seconds = (more.processor_seconds - fewer.processor_seconds) / 400.0;
    row_without_memory(
        "one more unit's apply, among 10,000 folders",
        seconds,
        String::new(),
        "at most 0.1 s",
        seconds <= 0.1,
    );
}
