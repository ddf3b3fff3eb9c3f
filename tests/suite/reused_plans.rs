//! A pull request's later runs plan only what is not as it was.

use crate::support::{
    Pull, Repo, assert_has, assert_lacks,
    runner::ACTION,
    things::{BY_NAME, LOCAL, THING},
};

/// Returns the units that were planned, and the comment.
fn push(pull: &Pull, run: u64, branch: &str) -> (String, String) {
    let log = pull.run_the_workflow(run, pull.push(), branch);
    let planned = ["alpha", "bravo", "broken"]
        .into_iter()
        .filter(|id| log.contains(id));
    (
        planned.collect::<Vec<_>>().join(" "),
        pull.github.only_comment(),
    )
}

#[test]
fn a_second_push_plans_what_it_changes_and_what_failed_and_trusts_no_other_branch() {
    let config = format!(
        "version: 1\nstacks:\n  - path: '{{name}}'\n{BY_NAME}github: {{action: {ACTION}}}\n"
    );
    let repo = Repo::of(&[("fleetrun.yaml", &config)]);
    for id in ["alpha", "bravo", "broken"] {
        repo.write(&format!("{id}/main.tf"), LOCAL);
    }
    repo.run("workflows").exits(0);
    let pull = Pull::open(repo);
    for file in ["alpha/main.tf", "bravo/main.tf"] {
        pull.repo.append(file, THING);
    }
    pull.repo.append(
        "broken/main.tf",
        "output \"o\" { value = tonumber(\"x\") }\n",
    );
    let (planned, comment) = push(&pull, 1, "topic");
    assert_eq!(planned, "alpha bravo broken");
    assert_lacks(&comment, &["Not planned again"]);

    pull.repo.append(
        "bravo/main.tf",
        "resource \"terraform_data\" \"second\" {}\n",
    );
    let (planned, comment) = push(&pull, 2, "topic");
    assert_eq!(planned, "bravo broken");
    assert_has(
        &comment,
        &[
            "1 unit failed, 2 units change",
            "Not planned again",
            "1 unit, with plans up to",
            "terraform_data.second",
        ],
    );

    for branch in pull.github.state().branches_of_runs.values_mut() {
        *branch = "another".into();
    }
    pull.repo.write("README.md", "");
    assert_eq!(push(&pull, 3, "topic").0, "alpha bravo broken");
}
