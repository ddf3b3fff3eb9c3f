//! `affected` and `check`.

use itertools::Itertools;

use crate::{
    repositories,
    support::{Ran, Repo, assert_has},
    table::{beside, growth, measure, peer, row},
};

pub fn ordinary() {
    let stacks = repositories::terragrunt(500);
    stacks.git(&["switch", "--quiet", "--create", "topic"]);
    stacks.replace(
        "tf/deployment/prod/c01-talos/terragrunt.hcl",
        "1.30",
        "1.31",
    );
    stacks.commit();
    let [small, large] = [1_000, 10_000].map(|count| {
        let repo = repositories::clusters(count);
        repo.git(&["switch", "--quiet", "--create", "topic"]);
        repo.replace("clusters/_defaults.yaml", "1.30", "1.31");
        repo.commit();
        assert_eq!(
            repo.run("affected --base main --format json")
                .exits(0)
                .selected()
                .len(),
            count
        );
        repo
    });
    let find = "terragrunt find --filter '...[main...HEAD]'";
    let theirs = Ran::from(stacks.command("sh").args(["-c", find]).output().unwrap()).exits(0);
    let ours = stacks
        .run("affected --base main --format json")
        .exits(0)
        .field("change");
    assert_eq!(
        theirs.stdout.lines().sorted().collect_vec(),
        ours.keys().collect_vec()
    );
    assert_has(
        &large.run("check").exits(0).stdout,
        &["10000 clusters and 20001 units: no problems"],
    );

    let affected = "$FLEETRUN affected --base main --format json";
    let lines = [
        (&stacks, find),
        (&stacks, affected),
        (&small, affected),
        (&large, affected),
        (&large, "$FLEETRUN check"),
    ];
    let [find, stacks, small, all, check] = measure(5, lines);
    peer("`terragrunt find`, 1,000 units", find);
    for (work, cost, goal) in [
        ("`affected`, those units", stacks, 50.0),
        ("`affected`, 1,000 clusters", small, 10.0),
    ] {
        let ratio = find.seconds / cost.seconds;
        row(
            work,
            cost,
            format!("{ratio:.1} times as fast"),
            &format!("{goal} times"),
            ratio >= goal,
        );
    }
    growth("`affected`, 10,000 clusters", all, "the 1,000", small);
    beside("`check`, 10,000 clusters", check, "`affected`", all, 2.0);
}

/// Everyday accidents, in which each unit could cost as much as the whole repository.
pub fn accidents() {
    type Make = fn(usize) -> Repo;
    let kinds: [(&str, Make, usize); 3] = [
        (
            "a typo in `root.hcl`, 2,000 units",
            repositories::with_a_typo,
            2_000,
        ),
        (
            "the folder above 6,000 stacks renamed",
            repositories::renamed,
            12_000,
        ),
        (
            "`of:` that reads `this`, 2,000 clusters",
            repositories::peers,
            2_000,
        ),
    ];
    for (work, make, selected) in kinds {
        let [small, large] = [200, 2_000].map(make);
        let line = "affected --base HEAD^ --format json";
        assert_eq!(
            large.run(line).exits(0).field("change").len(),
            selected,
            "{work}"
        );
        let line = format!("$FLEETRUN {line}");
        let [small, large] = measure(5, [(&small, &line), (&large, &line)]);
        beside(
            &format!("`affected`, {work}"),
            large,
            "a tenth of them",
            small,
            15.0,
        );
    }
}
