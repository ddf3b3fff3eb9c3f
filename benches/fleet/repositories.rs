//! The tests' fleets, at any size.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::json;

use crate::support::Repo;

const SLOTS: usize = 16;

/// Committed, with its objects in a pack, as a clone has them.
fn packed(repo: Repo) -> Repo {
    repo.commit();
    repo.git(&["repack", "-adq"]);
    repo
}

/// One management cluster, and the rest in nonprod and prod by turns.
pub fn clusters(count: usize) -> Repo {
    let repo = Repo::fixture("clusters");
    ["nonprod/eastus", "nonprod/westeurope", "prod/eastus", "prod/westeurope"]
        .iter()
        .for_each(|region| repo.remove(&format!("clusters/{region}")));
    let mut regions = BTreeSet::from([("mgmt", "eastus".to_owned())]);
    for number in 0..count - 1 {
        let (env, nth) = (["nonprod", "prod"][number % 2], number / 2);
        let (region, name) = (format!("region{:03}", nth / SLOTS), format!("aks-{env}-{:02}", nth + 1));
        let text = format!(
            "cluster:\n  role: workload\n  resource_group: rg-{name}\nnetworking:\n  subnet_slot: {}\n",
            nth % SLOTS
        );
        repo.write(&format!("clusters/{env}/{region}/{name}/cluster.yaml"), text);
        repo.write(&format!("clusters/{env}/{region}/_defaults.yaml"), "{}\n");
        regions.insert((env, region));
    }
    let mut fleet =
        repo.read("clusters/_fleet.yaml").split("networking:").next().unwrap().to_owned() + "networking:\n  envs:\n";
    for (env, own) in &regions.iter().enumerate().chunk_by(|(_, (env, _))| *env) {
        fleet += &format!("    {env}:\n      regions:\n");
        fleet.extend(own.map(|(n, (_, region))| {
            format!("        {region}:\n          address_space: [\"10.{}.{}.0/20\"]\n", n / 16, n % 16 * 16)
        }));
    }
    repo.write("clusters/_fleet.yaml", fleet);
    packed(repo)
}

/// Three units for each cluster, in waves that bake and have batches, and a ledger that has seen `commits` commits that
/// no unit has yet. Every tenth of those changes all units, and each of the others one cluster.
pub fn waiting(count: usize, commits: usize) -> Repo {
    let stage = |name: &str, needs: &str| {
        format!(
            "  {name}: {{root: tf, needs: [{needs}], vars: {{doc: '{{{{ doc }}}}'}}, backend: {{path: '/state/{{{{ cluster.name }}}}-{name}'}}}}\n"
        )
    };
    let waves = ["dev", "staging", "prod"];
    let wave = |name: &str| {
        let bake = if name == "prod" { "" } else { ", bake: 24h" };
        format!("  - {{name: {name}, when: cluster.env == '{name}', batches: [1, 10%, 100%], soak: 1h{bake}}}\n")
    };
    let config = format!(
        "version: 1\nclusters: {{path: 'c/{{env}}/{{name}}/cluster.yaml', defaults: _defaults.yaml}}\n\
         promotion: per-change\nstages:\n{}waves:\n{}",
        [stage("network", ""), stage("cluster", "network"), stage("addons", "cluster")].concat(),
        waves.map(wave).concat()
    );
    let root = "terraform {\n  backend \"local\" {}\n}\nvariable \"doc\" {}\n";
    let files = [("fleetrun.yaml", &*config), ("tf/main.tf", root), ("c/_defaults.yaml", "release: 0\n")];
    let repo = Repo::of(&files);
    let doc = |number: usize| format!("c/{}/c{number}/cluster.yaml", waves[number % 3]);
    (0..count).for_each(|number| repo.write(&doc(number), "size: 0\n"));
    let repo = packed(repo);
    // A promotion stores the commits that it has loaded, and runs no tool.
    let store_commits = || repo.run("rollout promote dev --only dev/c0 --reason benchmark").exits(0);
    store_commits();
    for number in 1..=commits {
        match number % 10 {
            0 => repo.write("c/_defaults.yaml", format!("release: {number}\n")),
            _ => repo.write(&doc(number), "size: 1\n"),
        }
        repo.commit();
    }
    store_commits();
    repo
}

/// Two units for each cluster, of which the second depends on the first.
pub fn terragrunt(count: usize) -> Repo {
    let repo = Repo::fixture("terragrunt");
    let units =
        ["talos", "dns"].map(|stack| (stack, repo.read(&format!("tf/deployment/prod/c01-{stack}/terragrunt.hcl"))));
    for (number, (stack, text)) in (0..count).cartesian_product(&units) {
        let (env, name) = (["staging", "prod"][number % 2], format!("c{:02}", number / 2 + 1));
        repo.write(&format!("tf/deployment/{env}/{name}-{stack}/terragrunt.hcl"), text.replace("c01", &name));
    }
    packed(repo)
}

/// Plans that each update 300 resources, whose values hold the cluster's name.
pub fn plans(count: usize) -> Repo {
    let repo = Repo::empty();
    for cluster in (0..count).map(|number| format!("aks-{number:04}")) {
        let change = |number: usize| {
            let values = |version| json!({"id": format!("/clusters/{cluster}/pools/{number}"), "name": format!("{cluster}-{number}"), "version": version, "zones": [1, 2, 3], "tags": {"cluster": cluster}});
            let change = json!({"actions": ["update"], "before": values("1.30"), "after": values("1.31"), "after_unknown": {}, "before_sensitive": {}, "after_sensitive": {}});
            json!({"address": format!("node_pool.this[{number}]"), "mode": "managed", "type": "node_pool", "change": change})
        };
        repo.write(
            &format!("{cluster}.json"),
            json!({"format_version": "1.2", "resource_changes": (0..300).map(change).collect_vec()}).to_string(),
        );
    }
    repo
}
