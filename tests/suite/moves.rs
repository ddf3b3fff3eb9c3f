//! `moved`: a unit keeps its state and its record under a new id.

use crate::support::{
    Repo,
    actions::Actions,
    assert_has, assert_lacks,
    team::Team,
    things::{HttpBackend, TERRAGRUNT, THING, remote_state},
};

/// Its `label` stays, so nothing in its state changes.
fn rename(repo: &Repo, from: &str, to: &str) {
    repo.git(&["mv", &format!("clusters/{from}"), &format!("clusters/{to}")]);
}

fn add_entry(repo: &Repo, from: &str, to: &str) {
    let start = if repo.read("fleetrun.yaml").contains("\nmoved:") {
        ""
    } else {
        "moved:\n"
    };
    repo.append(
        "fleetrun.yaml",
        &format!("{start}  - {{from: {from}, to: {to}}}\n"),
    );
}

#[track_caller]
fn assert_kept(repo: &Repo, made: &[&str]) {
    assert_eq!(
        (repo.events("made"), repo.events("destroyed")),
        (made.iter().map(|name| (*name).into()).collect(), vec![])
    );
}

/// Cluster `a` was applied from another checkout, and is now `b`.
fn moved_without_a_ledger() -> Repo {
    let repo = Repo::with_clusters(&["a"], THING);
    repo.run("apply --yes").exits(0);
    repo.remove(".fleetrun");
    rename(&repo, "a", "b");
    add_entry(&repo, "a", "b");
    repo.commit();
    repo
}

#[test]
fn a_plan_reads_the_old_state_and_an_apply_copies_it_with_its_lineage() {
    for tool in ["tofu", "terraform"] {
        let backend = HttpBackend::start();
        let repo = Repo::on_http(&backend, &["a"]);
        repo.append("fleetrun.yaml", &format!("tool: {tool}\n"));
        repo.commit();
        repo.run("apply --yes").exits(0);
        rename(&repo, "a", "b");
        add_entry(&repo, "a", "b");
        repo.write("root/terraform.tfvars", "size = 2\n");
        repo.commit();
        let planned = repo.run("plan --format json").exits(0);
        let counts = &planned.unit("b:main")["counts"];
        assert_eq!([&counts["create"], &counts["update"]], [0, 1]);
        assert_eq!(backend.store().states.len(), 1);

        repo.run("apply --yes --allow-destroy").exits(0);
        let state = |name: &str| {
            serde_json::from_slice::<serde_json::Value>(&backend.store().states[name]).unwrap()
        };
        let old = state("/a.tfstate");
        let new = state("/b.tfstate");
        assert_eq!(old["lineage"], new["lineage"]);
        assert_eq!(
            [
                &old["outputs"]["size"]["value"],
                &new["outputs"]["size"]["value"]
            ],
            [1, 2]
        );
        assert_eq!(
            repo.statuses("status", 0),
            [("b:main".into(), "current".into())].into()
        );
        assert_eq!(
            repo.status_line("apply --yes --all --allow-destroy", 0),
            "no-changes"
        );
        assert_has(
            &repo.run("log b:main").exits(0).stdout,
            &["a:main", "now belongs to b:main"],
        );
        assert_kept(&repo, &["a"]);
    }
}

#[test]
fn a_state_is_never_copied_over_another() {
    let repo = Repo::with_clusters(&["a", "b"], THING);
    repo.run("apply --yes").exits(0);
    repo.remove("clusters/b");
    repo.commit();
    repo.run("forget b").exits(0);
    let before = repo.states();
    rename(&repo, "a", "b");
    add_entry(&repo, "a", "b");
    repo.commit();
    assert_has(
        &repo.run("apply --yes --allow-destroy").exits(1).stdout,
        &["its own address holds another state"],
    );
    assert_eq!(repo.states(), before);

    repo.remove("../state/b.tfstate");
    repo.run("apply --yes --allow-destroy").exits(0);
    assert_kept(&repo, &["a", "b"]);
}

#[test]
fn a_copy_that_the_backend_refuses_loses_nothing_and_is_made_by_the_next_apply() {
    let backend = HttpBackend::start();
    let repo = Repo::on_http(&backend, &["a"]);
    repo.run("apply --yes").exits(0);
    rename(&repo, "a", "b");
    add_entry(&repo, "a", "b");
    repo.commit();
    backend.store().refuses_writes = true;
    assert_eq!(
        repo.statuses("apply --yes --allow-destroy", 1)["b:main"],
        "failed"
    );
    backend.store().refuses_writes = false;
    assert_has(
        &repo.run("exec b:main -- state rm x.y").exits(1).stderr,
        &["still that of a:main"],
    );
    repo.run("apply --yes --allow-destroy").exits(0);
    assert_kept(&repo, &["a"]);
}

#[test]
fn renames_of_a_cluster_and_a_stage_add_up_even_without_a_ledger() {
    let repo = moved_without_a_ledger();
    rename(&repo, "b", "c");
    add_entry(&repo, "b", "c");
    repo.replace("fleetrun.yaml", "  main:", "  core:");
    add_entry(&repo, "main", "core");
    repo.commit();
    assert_eq!(
        repo.statuses("apply --yes --allow-destroy", 0)["c:core"],
        "no-changes"
    );
    assert_eq!(repo.output("c", "size"), 1);
    assert_kept(&repo, &["a"]);
}

#[test]
fn a_terragrunt_unit_moves_with_its_folder() {
    let repo = Repo::of(&[
        ("fleetrun.yaml", TERRAGRUNT),
        ("root.hcl", &remote_state("${path_relative_to_include()}")),
    ]);
    repo.add_terragrunt_unit(
        "a",
        "include \"root\" { path = find_in_parent_folders(\"root.hcl\") }\n",
    );
    repo.commit();
    repo.run("apply --yes").exits(0);
    repo.git(&["mv", "live/a", "live/b"]);
    let advice = repo.run("affected --base HEAD").exits(0).stderr;
    assert_has(&advice, &["add `moved: [{from: live/a, to: live/b}]`"]);
    add_entry(&repo, "live/a", "live/b");
    assert_eq!(repo.statuses("plan --base HEAD", 0)["live/b"], "no-changes");
    repo.commit();
    repo.run("apply --yes --allow-destroy").exits(0);
    assert_eq!(repo.output("live/b", "size"), 1);
    assert_kept(&repo, &["a"]);
}

#[test]
fn a_plan_that_is_confirmed_at_a_terminal_copies_nothing_until_it_is() {
    let repo = Repo::with_clusters(&["a"], THING);
    repo.run("apply --yes").exits(0);
    rename(&repo, "a", "b");
    add_entry(&repo, "a", "b");
    repo.write("root/terraform.tfvars", "size = 2\n");
    repo.commit();
    assert_eq!(
        (
            repo.at_a_terminal(&["apply"], &[("Apply these", "no\n")]).0,
            repo.states().len()
        ),
        (Some(1), 1)
    );
    let (code, screen) = repo.at_a_terminal(&["apply"], &[("Apply these", "yes\n")]);
    assert_eq!(
        (code, repo.output("b", "size")),
        (Some(0), 2.into()),
        "{screen}"
    );
    assert_kept(&repo, &["a"]);
}

#[test]
fn an_entry_with_a_typo_is_refused_before_anything_is_built() {
    let repo = Repo::with_clusters(&["alpha", "other"], THING);
    let config = repo.read("fleetrun.yaml");
    rename(&repo, "alpha", "omega");
    for (from, to, said) in [
        ("alpha", "omgea", "did you mean `omega`?"),
        ("alhpa", "omega", "did you mean `alpha`?"),
        ("other", "omega", "`other` is still there"),
        ("omega", "omega/", "this moves nothing"),
    ] {
        repo.write("fleetrun.yaml", &config);
        add_entry(&repo, from, to);
        assert_has(
            &repo.run("plan --base HEAD").exits(2).all(),
            &["fleetrun.yaml:9", said],
        );
    }
}

#[test]
fn a_pull_request_suggests_the_entry_and_its_review_covers_the_apply_on_the_old_state() {
    let team = Team::adopt(Repo::with_clusters(&["a", "z"], THING), "").recorded();
    team.plan(team.open(|repo| rename(repo, "a", "b"))).exits(1);
    assert_has(
        &team.github.only_comment(),
        &[
            "a seems to have moved to b",
            "moved: [{from: \"a\", to: \"b\"}]",
        ],
    );

    team.github.state().comments.clear();
    let number = team.propose(|repo| {
        rename(repo, "a", "b");
        add_entry(repo, "a", "b");
        repo.write("root/terraform.tfvars", "size = 2\n");
    });
    assert_lacks(
        &team.github.only_comment(),
        &[
            "to create",
            "to delete",
            "seems to have",
            "fleetrun:destroy",
        ],
    );
    assert!(!team.repo.beside("state/b.tfstate").exists());
    let mut actions = Actions::of(&team);
    actions.start(team.merge(number), "author");
    assert_eq!(
        team.status(),
        ["b:main current", "z:main current"],
        "{}",
        actions.log
    );
    assert_eq!(team.repo.output("b", "size"), 2);
    assert_kept(&team.repo, &["a", "z"]);
}

#[test]
fn a_new_name_does_not_take_a_change_past_its_bake() {
    let repo = Repo::promoting("per-change", "bake: 1h", "");
    repo.set_default("release", 2);
    repo.run("apply --yes").exits(0);
    repo.git(&["mv", "c/prod/b", "c/prod/c"]);
    add_entry(&repo, "prod/b", "prod/c");
    repo.commit();
    let applied = repo
        .run("apply --yes --allow-destroy --format json")
        .exits(0);
    assert_has(
        applied.unit("prod/c:s")["cause"].as_str().unwrap(),
        &["has run in staging"],
    );
    assert_eq!(
        (repo.live(), repo.states().len()),
        ("2/1 1/1 1/1".into(), 3)
    );
}

#[test]
fn names_that_shift_or_meet_are_refused_or_held_and_change_nothing() {
    let repo = Repo::with_clusters(&["a", "b"], THING);
    repo.run("apply --yes").exits(0);
    let config = repo.read("fleetrun.yaml");
    rename(&repo, "b", "c");
    rename(&repo, "a", "b");
    for (from, to) in [("b", "c"), ("a", "b")] {
        add_entry(&repo, from, to);
    }
    assert_has(
        &repo.run("apply --yes --allow-destroy").exits(2).all(),
        &["`b` is still there"],
    );

    for (left, entries) in [("b", &[("a", "b")][..]), ("c", &[("a", "c"), ("b", "c")])] {
        repo.remove("clusters");
        repo.write(&format!("clusters/{left}/cluster.yaml"), "label: new\n");
        repo.write("fleetrun.yaml", &config);
        for (from, to) in entries {
            add_entry(&repo, from, to);
        }
        assert_has(
            &repo.run("check --base HEAD").exits(1).stdout,
            &["each have a state"],
        );
        assert_has(
            &repo.run("apply --yes --allow-destroy").exits(1).stdout,
            &["holds another state"],
        );
    }
    assert_kept(&repo, &["a", "b"]);
}

#[test]
fn without_a_ledger_neither_exec_nor_a_shallow_clone_builds_a_moved_unit_again() {
    let repo = moved_without_a_ledger();
    assert_has(
        &repo
            .run("exec b:main -- apply -auto-approve")
            .exits(1)
            .stderr,
        &["still that of a:main"],
    );
    repo.git(&[
        "clone",
        "--quiet",
        "--depth=1",
        &format!("file://{}", repo.path("").display()),
        "../shallow",
    ]);
    assert_has(
        &repo.run("-C ../shallow apply --yes").exits(1).stdout,
        &["git fetch --unshallow"],
    );
    assert_kept(&repo, &["a"]);
}
