use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;

use super::NewCommit;
use crate::{
    model::{id::CommitId, path::RepoPath, problem::Problem, time::Moment},
    repo::{
        affected::edits::EditFinder,
        check,
        config::{Config, source::SourceFile},
        fleet::{Fleet, FleetCache, cluster_edits},
        tree::Tree,
    },
    rollout::ledger::Ledger,
};

const CONFIG: &str = "version: 1
clusters: {path: 'c/{name}.yaml'}
rules: [{unique: slot}, {assert: size < 9}]
immutable: [pinned]
stages:
  net: {root: net, workspace: '{{ space }}', vars: {size: '{{ size }}'}}
  app:
    root: app
    workspace: '{{ cluster.name }}'
    when: has_app
    needs: [net, {stage: net, of: 'slot == this.hub', as: hub}]
    vars: {tag: '{{ tag }}', hub: '{{ needs.hub.id if needs.hub else none }}'}
waves: [{name: first, when: slot < 3}, {name: last}]
";
const NET: &str = "terraform {\n  backend \"local\" { path = \"/net\" }\n}\nvariable \"size\" {}\noutput \"id\" { value = var.size }\n";
const APP: &str = "terraform {\n  backend \"local\" { workspace_dir = \"/app\" }\n}\nvariable \"tag\" {}\nvariable \"hub\" {}\nvariable \"id\" {}\noutput \"all\" { value = [var.tag, var.hub, var.id] }\n";
const CLUSTERS: usize = 8;

fn commit<'a>(number: usize, fleet: &'a Fleet, previous: Option<&'a Fleet>) -> NewCommit<'a> {
    NewCommit {
        commit: Some(CommitId::new(format!("{number:040}"))),
        is_uncommitted: false,
        follows_head: true,
        skipped: Vec::new(),
        fleet,
        previous,
    }
}

#[test]
fn a_series_of_edits_to_clusters_leaves_the_ledger_as_loading_each_commit_does() {
    let config = Arc::new(
        Config::parse(
            &SourceFile::new("fleetrun.yaml", CONFIG),
            &RepoPath::default(),
        )
        .ok()
        .unwrap(),
    );
    let is_sound = |fleet: &Fleet| {
        !check::before_running(fleet, None, &Default::default())
            .iter()
            .any(Problem::is_error)
    };
    let mut taken = 0;
    for seed in 0..120 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let cache = FleetCache::default();
        let first = |number: usize| {
            [
                ("size", 1),
                ("tag", 1),
                ("slot", number),
                ("hub", 0),
                ("space", number + 10),
                ("has_app", 1),
            ]
            .into_iter()
            .collect()
        };
        let mut docs: Vec<BTreeMap<&str, usize>> = (0..CLUSTERS).map(first).collect();
        docs[0].insert("pinned", 1);
        let load = |docs: &[BTreeMap<&str, usize>]| {
            let files = docs
                .iter()
                .enumerate()
                .map(|(number, doc)| {
                    (
                        format!("c/c{number}.yaml"),
                        serde_json::json!(doc).to_string(),
                    )
                })
                .collect_vec();
            let files = files
                .iter()
                .map(|(path, text)| (path.as_str(), text.as_str()));
            let tree = Tree::of(
                &files
                    .chain([("net/main.tf", NET), ("app/main.tf", APP)])
                    .collect_vec(),
            );
            Fleet::load(&Arc::new(tree), config.clone(), &cache)
        };
        let mut fleets = vec![load(&docs)];
        let mut files = Vec::new();
        for cluster in rng
            .choose_multiple(0..CLUSTERS, 4)
            .into_iter()
            .sorted_by_cached_key(|_| rng.u8(..))
        {
            let keys = if rng.usize(..5) == 0 {
                &["slot", "hub", "space", "has_app", "pinned"][..]
            } else {
                &["size", "tag"]
            };
            let key = keys[rng.usize(..keys.len())];
            if key != "pinned" || docs[cluster].remove(key).is_none() {
                docs[cluster].insert(key, rng.usize(..10) + if key == "space" { 10 } else { 0 });
            }
            files.push(vec![RepoPath::from_clean(format!("c/c{cluster}.yaml"))]);
            fleets.push(load(&docs));
        }
        let [before, .., after] = &fleets[..] else {
            unreachable!()
        };
        assert!(is_sound(before));
        let Some(units) =
            cluster_edits::units_by_commit(before, after, &files).filter(|_| is_sound(after))
        else {
            continue;
        };
        taken += 1;
        let now = Moment(1);
        let mut slow = Ledger::default();
        slow.record_all(&commit(0, before, None).events(&slow, now), now);
        let mut quick = slow.clone();
        let finder = EditFinder::new(before, after);
        for (number, units) in (1..).zip(units) {
            assert!(is_sound(&fleets[number]), "seed {seed}");
            slow.record_all(
                &commit(number, &fleets[number], Some(&fleets[number - 1])).events(&slow, now),
                now,
            );
            quick.record_all(
                &commit(number, after, Some(before))
                    .events_in_a_series(&quick, &finder, &units, now),
                now,
            );
            assert!(slow == quick, "seed {seed}, commit {number}");
        }
    }
    assert!((30..110).contains(&taken), "{taken}");
}
