//! A plan that starts from nothing, for a unit that may exist.

use crate::support::{
    Repo, assert_has,
    team::{ROOT, Team},
    things::{BY_NAME, LOCAL, STACKS, THING},
};

#[test]
fn a_renamed_cluster_is_held_until_it_is_called_new_and_a_new_one_is_not() {
    let repo = Repo::with_clusters(&["a"], THING);
    repo.run("apply --yes").exits(0);
    repo.git(&["mv", "clusters/a", "clusters/b"]);
    repo.write("clusters/c/cluster.yaml", "label: c\n");
    repo.commit();
    assert_has(
        &repo.run("plan --base HEAD~ --only b").exits(1).stdout,
        &[r#"add `moved: [{from: "a", to: "b"}]`"#],
    );
    repo.run("apply --yes").exits(1);
    assert_eq!(repo.events("made"), ["a", "c"]);

    repo.append("fleetrun.yaml", "from_scratch: [b]\n");
    assert_eq!(
        repo.statuses("apply --yes --only b", 0)["b:main"],
        "applied"
    );
}

#[test]
fn a_root_from_before_the_config_or_with_a_guessed_address_is_held() {
    let root = |name: &str| {
        format!(
            "{LOCAL}{}",
            THING.replace("\"net\"", &format!("\"{name}\""))
        )
    };
    let repo = Repo::of(&[("live/old/main.tf", &root("old"))]);
    repo.write(
        "fleetrun.yaml",
        format!("{STACKS}{BY_NAME}to_confirm: ['the key of live/guessed is a guess']\n"),
    );
    repo.commit();
    repo.write("live/guessed/main.tf", root("guessed"));
    repo.write("live/new/main.tf", root("new"));
    repo.commit();
    let report = repo.run("apply --yes --allow-destroy").exits(1).stdout;
    assert_has(
        &report,
        &[
            "it was in the repository before fleetrun.yaml",
            "`to_confirm` still says",
        ],
    );
    assert_eq!(repo.events("made"), ["new"]);
}

#[test]
fn the_pull_request_that_adopts_a_root_at_the_wrong_address_fails_and_a_forced_merge_builds_nothing()
 {
    let team = Team::on_github(Repo::of(&[("live/old/main.tf", ROOT)]));
    let number = team.open(|repo| repo.write("fleetrun.yaml", format!("{STACKS}{BY_NAME}")));
    team.plan(number).exits(1);
    assert_has(
        &team.github.only_comment(),
        &["it would be built from nothing"],
    );
    team.merge(number).in_one_job().exits(1);
    assert_eq!(team.repo.states(), [""; 0]);
}

#[test]
fn without_a_ledger_a_rename_is_found_in_the_history() {
    let repo = Repo::with_clusters(&["a"], THING);
    repo.git(&["mv", "clusters/a", "clusters/b"]);
    repo.commit();
    assert_has(&repo.run("plan").exits(1).stdout, &["seems to be renamed"]);

    let repo = Repo::of(&[("terraform/db/main.tf", ROOT)]);
    repo.git(&["mv", "terraform", "live"]);
    repo.write("fleetrun.yaml", format!("{STACKS}{BY_NAME}"));
    repo.commit();
    assert_has(
        &repo.run("plan").exits(1).stdout,
        &["it was in the repository before fleetrun.yaml"],
    );
}
