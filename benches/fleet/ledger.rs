//! Commands that read a ledger with a long past.

use itertools::Itertools;

use crate::{
    repositories,
    table::{measure, row, row_without_memory},
};

/// The time is the one that `-v` logs, which leaves out loading the fleet and the ledger.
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
    for (work, runs, line) in [
        ("`status --column`", 3, "$FLEETRUN status --column release"),
        ("`drift`", 1, drift),
    ] {
        let [cost] = measure(runs, [(&repo, line)]);
        let work = format!("{work}, 1,000 units applied at 100 commits");
        row(
            &work,
            cost,
            String::new(),
            "under 200 MiB",
            cost.mebibytes < 200.0,
        );
    }
}
