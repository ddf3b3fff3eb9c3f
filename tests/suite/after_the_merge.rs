//! After the merge: what is applied, what is held, and which run may do it.

use serde_json::json;

use crate::support::{
    Ran, Repo, assert_has, assert_lacks,
    github::Environment,
    team::{ROOT, Team},
};

fn set(env: &str, values: &str) -> impl FnOnce(&Repo) {
    move |repo| repo.write(&format!("{env}/terraform.tfvars"), format!("{values}\n"))
}

fn held_id(comment: &str) -> &str {
    &comment.split_once("accept: ").unwrap().1[..16]
}

#[test]
fn a_merge_whose_run_was_evicted_is_applied_by_the_next() {
    let team = Team::with_two_waves();
    team.land(|repo| repo.write("a.md", ""))
        .in_one_job()
        .exits(0);
    let evicted = team.propose(set("prod", "size = 2"));
    team.merge(evicted);
    let third = team.land(|repo| repo.write("b.md", ""));
    assert_has(&third.in_one_job().exits(0).stdout, &["1 unit applied"]);
    assert_eq!(team.input("prod", "pool")["size"], 2);
    assert_has(
        &team.github.rollout_comment(evicted),
        &["`dev`: nothing to do", "`prod`: 1 applied"],
    );
    assert_eq!(team.status(), ["dev current", "prod current"]);
}

#[test]
fn an_apply_that_fails_half_way_stops_the_next_wave_and_is_made_again_after_a_revert() {
    let team = Team::with_two_waves();
    team.repo.write("../state/broken", "");
    let both = |repo: &Repo| {
        for env in ["dev", "prod"] {
            set(env, "size = 2")(repo);
        }
    };
    assert_has(
        &team.land(both).from(1).exits(1).stdout,
        &["1 unit failed", "prod: not started, 1 unit pending"],
    );
    assert_eq!(
        [
            &team.input("dev", "pool")["size"],
            &team.input("prod", "pool")["size"]
        ],
        [2, 1]
    );
    assert_eq!(team.status(), ["dev failed", "prod behind"]);

    team.repo.remove("../state/broken");
    let mut reverted = team.land(|repo| {
        for env in ["dev", "prod"] {
            repo.remove(&format!("{env}/terraform.tfvars"));
        }
    });
    assert_has(
        &reverted.from(1).exits(0).stdout,
        &["1 unit applied", "prod: nothing to do"],
    );
    assert_eq!(team.input("dev", "pool")["size"], 1);
}

#[test]
fn a_cancelled_wave_stops_the_next_and_only_a_new_run_finishes_the_rollout() {
    let team = Team::with_two_waves();
    let mut run = team.land(|repo| {
        for env in ["dev", "prod"] {
            set(env, "size = 2")(repo);
        }
    });
    run.prepare(1).exits(0);
    assert_has(
        &run.prepare(2).exits(1).stdout,
        &["no result from wave dev"],
    );
    assert_eq!(run.output("state"), "");
    run.attempt = 2;
    assert_has(
        &Ran::from(run.wave(1).output().unwrap()).exits(2).stdout,
        &["not run again in the same run"],
    );
    assert_has(
        &team
            .dispatch(json!({"apply": "true"}))
            .from(1)
            .exits(0)
            .stdout,
        &["2 units applied"],
    );
}

#[test]
fn a_run_that_waited_at_the_gate_is_refused_once_a_newer_one_is_applied() {
    let team = Team::with_two_waves();
    team.github.state().environments.insert(
        "prod".into(),
        Environment {
            has_reviewers: true,
            is_approved: true,
        },
    );
    let number = team.propose(set("prod", "size = 2"));
    let mut older = team.merge(number);
    older.prepare(1).exits(0);
    assert_eq!(older.output("phase"), "");
    older.prepare(2).exits(0);
    assert_eq!(older.output("phase"), "apply");
    assert_has(
        &team.repo.read("../summary"),
        &[
            "Approving `prod` allows",
            "**replace** `terraform_data.late` in `prod`",
            &format!("#{number}"),
        ],
    );
    assert_has(
        &team.github.rollout_comment(number),
        &["**waiting for approval** in `prod`, 1 unit"],
    );

    team.land(set("prod", "size = 3")).in_one_job().exits(0);
    assert_has(
        &Ran::from(older.wave(2).output().unwrap()).exits(1).stdout,
        &["superseded"],
    );
    older.prepare(3).exits(1);
    older.attempt = 2;
    assert_has(
        &older.prepare(1).exits(0).stdout,
        &["A newer commit has been seen, and its run goes on"],
    );
    assert_eq!(team.input("prod", "pool")["size"], 3);
    assert_eq!(team.status(), ["dev current", "prod current"]);
}

#[test]
fn two_pull_requests_from_one_base_both_count() {
    let team = Team::with_two_waves();
    let numbers = [
        team.propose(set("prod", "size = 2")),
        team.propose(|repo| repo.write("prod/zone.auto.tfvars", "zone = \"b\"\n")),
    ];
    team.merge(numbers[0]);
    team.merge(numbers[1]).in_one_job().exits(0);
    assert_eq!(team.input("prod", "pool"), json!({"size": 2, "zone": "b"}));
    let record: serde_json::Value =
        serde_json::from_str(&team.ledger_file("units/prod.json")).unwrap();
    assert_eq!(record["applied"]["by"]["pulls"], json!(numbers));
}

#[test]
fn the_same_changes_written_otherwise_are_covered_and_another_value_is_held() {
    let team = Team::with_two_waves();
    team.land(set("prod", "size = 2\nzone = \"b\""));
    team.push(set("prod", "zone=\"b\"\nsize=2.0"))
        .in_one_job()
        .exits(0);

    let number = team.propose(set("prod", "size = 2\nzone = \"c\""));
    team.merge(number);
    team.push(set("prod", "size = 2\nzone = \"d\""))
        .in_one_job()
        .exits(1);
    let comment = team.github.rollout_comment(number);
    assert_has(
        &comment,
        &[
            "1 unit held",
            "input.zone of terraform_data.pool: not the value reviewed",
            "\"b\" → \"d\"",
        ],
    );
    assert_eq!(team.input("prod", "pool")["zone"], "b");

    // Neither a plain manual run, nor accepting a plan that has since changed, applies it.
    assert_has(
        &team
            .dispatch(json!({"units": "pro*"}))
            .in_one_job()
            .exits(0)
            .stdout,
        &["1 unit changes"],
    );
    team.push(set("prod", "size = 2\nzone = \"e\""));
    team.dispatch(json!({"accept": held_id(&comment)}))
        .in_one_job()
        .exits(1);
    assert_eq!(team.input("prod", "pool")["zone"], "b");

    let relaxed = team
        .push(|repo| repo.append("fleetrun.yaml", "unreviewed: warn\n"))
        .in_one_job()
        .exits(0);
    assert_has(
        &relaxed.stdout,
        &["⚠️ fleetrun: 1 unit applied", "not the value reviewed"],
    );
}

#[test]
fn an_input_from_the_clock_is_held_and_a_fresh_acceptance_releases_it() {
    let team = Team::with_two_waves();
    let number = team.propose(|repo| {
        repo.write(
            "prod/stamp.tf",
            "resource \"terraform_data\" \"stamp\" { input = plantimestamp() }\n",
        )
    });
    std::thread::sleep(std::time::Duration::from_secs(1));
    team.merge(number).in_one_job().exits(1);
    let comment = team.github.rollout_comment(number);
    assert_has(
        &comment,
        &["input of terraform_data.stamp: differs in every plan"],
    );
    assert_has(
        &team
            .dispatch(json!({"accept": "0123"}))
            .in_one_job()
            .exits(2)
            .stdout,
        &["no held plan has the id"],
    );
    team.dispatch(json!({"accept": held_id(&comment)}))
        .in_one_job()
        .exits(0);
    assert!(team.input("prod", "stamp").is_string());
}

#[test]
fn a_review_counts_only_if_it_is_the_last_commits_own_from_before_the_merge_and_has_not_expired() {
    let team = Team::with_two_waves();
    let number = team.propose(set("prod", "size = 2"));
    let run = team.merge(number);
    let is_held = |why: &str| assert_has(&run.in_one_job().exits(1).all(), &["1 unit held", why]);
    let expire = |is_expired| {
        for artifact in &mut team.github.state().artifacts {
            artifact.is_expired = is_expired;
        }
    };
    expire(true);
    is_held("it has expired");
    expire(false);
    let head = team
        .github
        .state()
        .runs
        .insert(number, "another".into())
        .unwrap();
    is_held("was not planned before the merge");
    team.github.state().runs.insert(number, head);
    let merged_at = team
        .github
        .state()
        .pulls
        .get_mut(&number)
        .unwrap()
        .merged_at
        .replace("2025-01-01T00:00:00Z".into());
    is_held("was not planned before the merge");
    team.github
        .state()
        .pulls
        .get_mut(&number)
        .unwrap()
        .merged_at = merged_at;
    run.in_one_job().exits(0);
}

#[test]
fn nothing_is_applied_past_a_gate_that_is_missing_unguarded_or_not_passed() {
    let team = Team::with_two_waves();
    let mut run = team.land(|repo| {
        repo.replace(
            "fleetrun.yaml",
            "environment: prod",
            "environment: prod, approval: true",
        );
        for env in ["dev", "prod"] {
            set(env, "size = 2")(repo);
        }
    });
    let gate = |environment| {
        team.github
            .state()
            .environments
            .insert("prod".into(), environment)
    };
    team.github.state().environments.remove("prod");
    assert_has(
        &run.prepare(1).exits(2).stdout,
        &["`prod`, which does not exist"],
    );
    gate(Environment::default());
    assert_has(
        &run.prepare(1).exits(2).stdout,
        &["has no required reviewers"],
    );
    assert_has(
        &Ran::from(
            run.job(&[])
                .env("GITHUB_REF", "refs/heads/topic")
                .output()
                .unwrap(),
        )
        .exits(2)
        .stdout,
        &["only main is applied"],
    );
    assert_eq!(team.input("dev", "pool")["size"], 1);

    gate(Environment {
        has_reviewers: true,
        is_approved: false,
    });
    assert_has(
        &run.in_one_job().exits(1).stdout,
        &["have not approved this job"],
    );
    assert_eq!(team.input("prod", "pool")["size"], 1);
    gate(Environment {
        has_reviewers: true,
        is_approved: true,
    });
    run.in_one_job().exits(0);
    assert_has(
        &team.ledger_file("units/prod.json"),
        &["\"approver\": \"approver\""],
    );
}

#[test]
fn removing_a_unit_or_replacing_a_protected_type_takes_the_label() {
    let team = Team::with_two_waves();
    let label = |number| {
        team.github
            .state()
            .pulls
            .get_mut(&number)
            .unwrap()
            .labels
            .push("fleetrun:destroy")
    };
    let replacing = team.propose(|repo| {
        repo.append("fleetrun.yaml", "protect: [terraform_data]\n");
        set("dev", "size = 2")(repo);
    });
    let run = team.merge(replacing);
    assert_has(
        &run.in_one_job().exits(1).stdout,
        &["would destroy a protected resource"],
    );
    label(replacing);
    run.in_one_job().exits(0);

    team.github.state().environments.insert(
        "prod".into(),
        Environment {
            has_reviewers: true,
            is_approved: true,
        },
    );
    let removing = team.propose(|repo| repo.remove("prod"));
    let mut run = team.merge(removing);
    let held = run.from(1).exits(1);
    assert_has(&held.stdout, &["prod: 1 held", "to destroy it"]);
    assert_lacks(&held.all(), &["waiting for approval"]);
    label(removing);
    run.attempt = 2;
    assert_has(
        &run.from(1).exits(0).all(),
        &[
            "waiting for approval in prod",
            "delete terraform_data.pool in prod",
            "1 unit destroyed (2 deleted)",
        ],
    );
    assert!(team.input("prod", "pool").is_null());

    team.land(|repo| repo.remove("dev")).in_one_job().exits(1);
    team.dispatch(json!({"units": "dev", "forget": "true"}))
        .in_one_job()
        .exits(0);
    assert_eq!(team.status(), [""; 0]);
    assert_eq!(team.input("dev", "pool")["size"], 2);
}

#[test]
fn a_newer_or_damaged_ledger_stops_the_run() {
    let team = Team::with_two_waves();
    let repo = &team.repo;
    let run = team.land(set("dev", "size = 2"));
    repo.git(&[
        "clone",
        "--quiet",
        "--branch=fleetrun-ledger",
        "../origin.git",
        "../ledger",
    ]);
    let record = repo.git(&["-C", "../ledger", "ls-files", "units/*/dev.json"]);
    for (file, text, said) in [
        (&*record, "{", &*record),
        ("ledger.json", "{\"version\": 4}", "it has format 4"),
    ] {
        repo.write(&format!("../ledger/{file}"), text);
        repo.git(&[
            "-C",
            "../ledger",
            "commit",
            "--quiet",
            "--all",
            "--message=edit",
        ]);
        repo.git(&["-C", "../ledger", "push", "--quiet"]);
        assert_has(
            &run.in_one_job().exits(2).stdout,
            &["cannot read the ledger", said],
        );
    }
    assert_eq!(team.input("dev", "pool")["size"], 1);
}

#[test]
fn on_a_laptop_an_older_commit_is_refused_and_a_moved_folder_keeps_its_state() {
    let config =
        "version: 1\nstacks: [{path: '*', backend: {path: '{{ env.FLEET_STATE }}/one.tfstate'}}]\n";
    let repo = Repo::of(&[("fleetrun.yaml", config), ("app/main.tf", ROOT)]);
    set("app", "size = 2")(&repo);
    repo.commit();
    repo.run("apply --yes").exits(0);
    repo.git(&["switch", "--quiet", "--detach", "HEAD~1"]);
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["1 unit held", "superseded by a newer commit"],
    );

    repo.git(&["switch", "--quiet", "main"]);
    repo.git(&["mv", "app", "renamed"]);
    assert_has(
        &repo.run("apply --yes --allow-destroy").exits(0).stdout,
        &["its state now belongs to renamed"],
    );
    assert_has(&repo.states()[0], &["\"pool\""]);
    assert_eq!(
        repo.run("status --format json")
            .exits(0)
            .with("status", "current"),
        ["renamed"]
    );
}

#[test]
fn on_a_laptop_a_removed_cluster_is_destroyed_from_its_last_config_dependents_first() {
    let repo = Repo::small_fleet();
    repo.run("apply --yes").exits(0);
    repo.replace(
        "terraform/stages/2-kubernetes/main.tf",
        "terraform {",
        "# applied at another commit\nterraform {",
    );
    repo.append("terraform/templates/argocd.yaml.tftpl", "x: 1\n");
    repo.commit();
    repo.run("apply --yes").exits(0);
    repo.remove("clusters/prod");
    repo.commit();
    assert_eq!(
        repo.run("apply --yes --format json")
            .exits(1)
            .with("status", "held")
            .len(),
        2
    );
    let destroyed = repo
        .run("apply --yes --allow-destroy --format json")
        .exits(0);
    assert_eq!(destroyed.with("status", "destroyed").len(), 2);
    let order = ["kubernetes", "cluster"].map(|stage| {
        destroyed
            .stderr
            .find(&format!("aks-prod-01:{stage}"))
            .unwrap()
    });
    assert!(order.is_sorted(), "{}", destroyed.stderr);
    assert_has(
        &repo.read("../state/aks-prod-01.cluster.tfstate"),
        &["\"resources\":[]"],
    );
    assert_eq!(repo.statuses("status", 0).len(), 3);
    repo.assert_clean();
}

#[test]
fn a_review_is_found_after_a_merge_commit_and_after_a_rebase() {
    let team = Team::with_two_waves();
    for (size, how) in [(2, "--no-ff"), (3, "--ff-only")] {
        let number = team.propose(|repo| {
            set("dev", &format!("size = {size}"))(repo);
            repo.commit();
            repo.write("notes.md", how);
        });
        let before = team.repo.git(&["rev-parse", "main"]);
        team.repo.git(&["switch", "--quiet", "main"]);
        team.repo.git(&[
            "merge",
            "--quiet",
            "--no-edit",
            how,
            &format!("topic-{number}"),
        ]);
        team.repo.git(&["push", "--quiet", "origin", "main"]);
        team.note_merge(
            number,
            team.repo
                .git(&["rev-list", "--first-parent", &format!("{before}..main")])
                .lines(),
        );
        assert_has(
            &team.push_run().in_one_job().exits(0).stdout,
            &["1 unit applied"],
        );
    }
}
