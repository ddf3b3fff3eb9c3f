//! What `status`, `drift` and `graph` show.

use itertools::Itertools;
use serde_json::json;

use crate::support::{Repo, assert_has, assert_lacks, team::Team};

/// Changes a state as a person at a portal would change the real thing.
fn tamper(repo: &Repo, name: &str) -> String {
    let file = format!("../state/{name}.tfstate");
    let state = repo.read(&file);
    repo.write(
        &file,
        state.replace("\"zone\":\"a\"", "\"zone\":\"tampered\""),
    );
    state
}

#[test]
fn a_frozen_cluster_is_behind_and_status_shows_what_each_really_runs() {
    let repo = Repo::with_regions(&["e/a", "e/b"], "", "");
    assert_eq!(repo.status_line("status", 0), "behind behind");
    repo.run("apply --yes").exits(0);
    let first = repo.git(&["rev-parse", "HEAD"]);
    repo.write("c/_defaults.yaml", "size: 2\n");
    repo.write("c/e/b/cluster.yaml", "frozen: true\n");
    repo.commit();
    assert_eq!(repo.status_line("apply --yes", 0), "applied skipped");
    let status = repo.run("status --column size --format json").exits(0);
    assert_eq!(status.unit("e/a:s")["columns"], json!({"size": 2}));
    let frozen = status.unit("e/b:s");
    assert_eq!(
        [
            &frozen["status"],
            &frozen["commit"],
            &frozen["columns"]["size"]
        ],
        [&json!("behind"), &json!(first), &json!(1)]
    );
    assert_has(
        &repo.run("status").exits(0).stdout,
        &["2 units, 1 behind, 1 current", "its cluster is frozen"],
    );

    // What is merged and not applied is no drift.
    assert_eq!(repo.status_line("drift", 0), "no-changes no-changes");
    tamper(&repo, "b");
    let drift = repo.run("drift").exits(0).stdout;
    assert_has(&drift, &["1 unit drifted", "\"tampered\" → \"a\""]);
    assert_lacks(&drift, &["size"]);
}

#[test]
fn a_state_edited_behind_our_back_opens_the_drift_issue_and_mending_it_closes_it() {
    let team = Team::adopt(
        Repo::with_regions(&["e/a", "e/b"], "", ""),
        "  drift: '7 5 * * *'\n",
    )
    .recorded();
    let look = || team.start("schedule", json!({})).from(1).exits(0);
    let issues = || team.github.state().issues.clone();
    team.push(|repo| repo.write("c/e/b/cluster.yaml", "size: 2\n"));
    look();
    assert_eq!(issues(), []);
    let sound = tamper(&team.repo, "a");
    look();
    assert_has(
        &issues()[0].1,
        &["1 unit drifted", "`e/a:s`", "\"tampered\" → \"a\""],
    );
    let other = tamper(&team.repo, "b");
    look();
    assert_has(&issues()[0].1, &["2 clusters need this change"]);
    team.repo.write("../state/a.tfstate", sound);
    team.repo.write("../state/b.tfstate", other);
    look();
    assert_eq!(
        issues().iter().map(|(state, _)| state).collect_vec(),
        ["closed"]
    );
}

#[test]
fn the_graph_draws_waves_and_folds_a_large_fleet() {
    let repo = Repo::small_fleet();
    let small = repo.run("graph --format markdown").exits(0).stdout;
    assert_has(
        &small,
        &[
            "```mermaid\nflowchart LR",
            "[\"wave prod, behind fleet-prod\"]",
            "n3[\"prod/eastus/aks-prod-01:cluster\"]",
            "n0 --> n3",
            "w1 -. then .-> w3",
        ],
    );
    let names = (0..40).map(|number| format!("e/n\"{number}")).collect_vec();
    let large = Repo::with_regions(
        &names.iter().map(String::as_str).collect_vec(),
        "",
        "waves: [{name: 'a\"b'}]\n",
    )
    .run("graph")
    .exits(0)
    .stdout;
    assert_eq!(
        large,
        "flowchart LR\n  subgraph w0[\"wave a#34;b\"]\n    n0[\"s: 40 units\"]\n  end\n"
    );
}
