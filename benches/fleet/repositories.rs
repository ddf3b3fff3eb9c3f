//! The tests' fleets, at any size.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::json;

use crate::support::{Ran, Repo, platform, things::LOCAL, tool};

const SLOTS: usize = 16;

/// A script that stands for OpenTofu, which would take hours at this size. A state is one file with the release in it.
const TOOL: &str = r#"read -r found 2>/dev/null <"$FLEET_STATE/$TF_WORKSPACE" || found=0
for word; do case $word in -out=*) plan=${word#*=} ;; -var-file=*) read -r wanted <"${word#*=}" ;; esac; last=$word; done
case $1 in
plan) wanted=${wanted#*:}; echo "${wanted%\}}" >"$plan" ;;
show) read -r wanted <"$last"; test "$found" = "$wanted" && action=no-op || action=update
  echo '{"format_version":"1.2","resource_changes":[{"address":"pool.main","mode":"managed","type":"pool","change":{"actions":["'$action'"],"before":{"release":'$found'},"after":{"release":'$wanted'}}}]}' ;;
apply) read -r wanted <"$last"; echo "$wanted" >"$FLEET_STATE/$TF_WORKSPACE" ;;
state) test "$found" = 0 || echo '{"version":4,"lineage":"'$TF_WORKSPACE'","serial":'$found',"outputs":{},"resources":[{"mode":"managed","type":"pool","instances":[{"attributes":{"id":"'$TF_WORKSPACE'"}}]}]}' ;;
output) echo '{}' ;;
esac"#;

pub fn use_a_script_for_the_tool(repo: &mut Repo) {
    repo.script("../bin/tofu", TOOL);
    repo.set(
        "PATH",
        format!("{}:{}", repo.beside("bin").display(), repo.env["PATH"]),
    );
}

/// Commits all files, and puts the objects in a pack, as a clone has them.
fn packed(repo: Repo) -> Repo {
    repo.commit();
    repo.git(&["repack", "-adq"]);
    repo
}

/// One management cluster, and the rest in nonprod and prod by turns.
pub fn clusters(count: usize) -> Repo {
    let repo = Repo::fixture("clusters");
    for region in [
        "nonprod/eastus",
        "nonprod/westeurope",
        "prod/eastus",
        "prod/westeurope",
    ] {
        repo.remove(&format!("clusters/{region}"));
    }
    let mut regions = BTreeSet::from([("mgmt", "eastus".to_owned())]);
    for number in 0..count - 1 {
        let env = ["nonprod", "prod"][number % 2];
        let nth = number / 2;
        let region = format!("region{:03}", nth / SLOTS);
        let name = format!("aks-{env}-{:02}", nth + 1);
        let text = format!(
            "cluster:\n  role: workload\n  resource_group: rg-{name}\nnetworking:\n  subnet_slot: {}\n",
            nth % SLOTS
        );
        repo.write(
            &format!("clusters/{env}/{region}/{name}/cluster.yaml"),
            text,
        );
        repo.write(&format!("clusters/{env}/{region}/_defaults.yaml"), "{}\n");
        regions.insert((env, region));
    }
    let mut fleet = repo
        .read("clusters/_fleet.yaml")
        .split("networking:")
        .next()
        .unwrap()
        .to_owned()
        + "networking:\n  envs:\n";
    for (env, regions_of_env) in &regions.iter().enumerate().chunk_by(|(_, (env, _))| *env) {
        fleet += &format!("    {env}:\n      regions:\n");
        for (n, (_, region)) in regions_of_env {
            fleet += &format!(
                "        {region}:\n          address_space: [\"10.{}.{}.0/20\"]\n",
                n / 16,
                n % 16 * 16
            );
        }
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
        format!(
            "  - {{name: {name}, when: cluster.env == '{name}', batches: [1, 10%, 100%], soak: 1h{bake}}}\n"
        )
    };
    let config = format!(
        "version: 1\nclusters: {{path: 'c/{{env}}/{{name}}/cluster.yaml', defaults: _defaults.yaml}}\n\
         promotion: per-change\nstages:\n{}waves:\n{}",
        [
            stage("network", ""),
            stage("cluster", "network"),
            stage("addons", "cluster")
        ]
        .concat(),
        waves.map(wave).concat()
    );
    let root = "terraform {\n  backend \"local\" {}\n}\nvariable \"doc\" {}\n";
    let files = [
        ("fleetrun.yaml", &*config),
        ("tf/main.tf", root),
        ("c/_defaults.yaml", "release: 0\n"),
    ];
    let repo = Repo::of(&files);
    let doc = |number: usize| format!("c/{}/c{number}/cluster.yaml", waves[number % 3]);
    for number in 0..count {
        repo.write(&doc(number), "size: 0\n");
    }
    let repo = packed(repo);
    // A promotion stores the commits that it has loaded, and runs no tool.
    let store_commits = || {
        repo.run("rollout promote dev --only dev/c0 --reason benchmark")
            .exits(0)
    };
    store_commits();
    for number in 1..=commits {
        if number % 10 == 0 {
            repo.write("c/_defaults.yaml", format!("release: {number}\n"));
        } else {
            repo.write(&doc(number), "size: 1\n");
        }
        repo.commit();
    }
    store_commits();
    repo
}

/// Clusters of one stage, which has these `settings` and is given the `release` of their defaults.
fn of_one_stage(count: usize, settings: &str, code: &str) -> Repo {
    let config = format!(
        "version: 1\ntool: tofu\nclusters: {{path: 'c/{{name}}/cluster.yaml', defaults: _defaults.yaml}}\n\
         stages:\n  main: {{root: tf, vars: {{release: '{{{{ release }}}}'}}, {settings}}}\n"
    );
    let code = format!(
        "{code}variable \"release\" {{ type = string }}\nresource \"terraform_data\" \"pool\" {{ input = var.release }}\n"
    );
    let repo = Repo::of(&[
        ("fleetrun.yaml", &config),
        ("tf/main.tf", &code),
        ("c/_defaults.yaml", "release: 0\n"),
    ]);
    for number in 0..count {
        repo.write(&format!("c/c{number:04}/cluster.yaml"), "{}\n");
    }
    repo
}

pub fn loading_azurerm(count: usize) -> Repo {
    let backend = "backend: {path: '{{ env.FLEET_STATE }}/{{ cluster.name }}'}";
    let mut repo = of_one_stage(count, backend, LOCAL);
    load_azurerm(&mut repo, &["tf"]);
    repo
}

/// Each of these folders requires the provider and has no resource of it. So it is loaded, and never configured.
pub fn load_azurerm(repo: &mut Repo, folders: &[&str]) {
    let requires = "terraform {\n  required_providers {\n    azurerm = { source = \"example.com/test/azurerm\" }\n  }\n}\n";
    let file = format!(
        "../mirror/example.com/test/azurerm/1.0.0/{}/terraform-provider-azurerm",
        platform()
    );
    repo.link(&file, &tool("terraform-provider-azurerm").to_string_lossy());
    let mirror = format!(
        "provider_installation {{\n  filesystem_mirror {{ path = {:?} }}\n}}\n",
        repo.beside("mirror")
    );
    repo.write("../cli.tfrc", mirror);
    repo.set("TF_CLI_CONFIG_FILE", repo.beside("cli.tfrc").display());
    for folder in folders {
        repo.write(&format!("{folder}/azurerm.tf"), requires);
        let mut lock = repo.command("tofu");
        lock.args([&format!("-chdir={folder}"), "init", "-backend=false"])
            .env("TF_DATA_DIR", repo.beside("data"));
        Ran::from(lock.output().unwrap()).exits(0);
    }
    repo.commit();
    repo.git(&["repack", "-adq"]);
}

/// Clusters with a folder each, for which the script stands in. A tenth are in dev, and a tenth in staging.
pub fn scripted(count: usize) -> Repo {
    let mut repo = of_one_stage(
        count,
        "workspace: '{{ cluster.name }}'",
        "terraform {\n  backend \"http\" {}\n}\n",
    );
    repo.write("c/_defaults.yaml", "release: 1\n");
    repo.append("fleetrun.yaml", "waves:\n  - {name: dev, units: ['*0:*']}\n  - {name: staging, units: ['*1:*']}\n  - {name: prod}\n");
    use_a_script_for_the_tool(&mut repo);
    packed(repo)
}

pub fn pin_release(repo: &Repo, cluster: usize, release: usize) {
    repo.write(
        &format!("c/c{cluster:04}/cluster.yaml"),
        format!("release: {release}\n"),
    );
    repo.commit();
}

/// Each commit changes every cluster, and was applied to an equal share of them. The clusters have the docs of `clusters`.
pub fn applied_at(count: usize, commits: usize) -> Repo {
    let mut repo = of_one_stage(
        0,
        "workspace: '{{ cluster.name }}'",
        "terraform {\n  backend \"http\" {}\n}\n",
    );
    repo.remove("c");
    std::fs::rename(clusters(count).path("clusters"), repo.path("clusters")).unwrap();
    repo.replace(
        "fleetrun.yaml",
        "clusters: {path: 'c/{name}/cluster.yaml', defaults: _defaults.yaml}",
        "preset: aks-fleet",
    );
    repo.append("clusters/_defaults.yaml", "release: 0\n");
    use_a_script_for_the_tool(&mut repo);
    let repo = packed(repo);
    let ids = repo.statuses("status", 0).into_keys().collect_vec();
    for (before, share) in ids.chunks(count / commits).enumerate() {
        for id in share {
            repo.write(
                &format!("../state/{}", id.rsplit(['/', ':']).nth(1).unwrap()),
                "0\n",
            );
        }
        repo.replace(
            "clusters/_defaults.yaml",
            &format!("release: {before}\n"),
            &format!("release: {}\n", before + 1),
        );
        repo.commit();
        repo.run(&format!("apply --yes --only {}", share.join(" --only ")))
            .exits(0);
    }
    repo
}

/// The last commit breaks the file that all units include.
pub fn with_a_typo(units: usize) -> Repo {
    let repo = terragrunt(units / 2);
    repo.append("tf/deployment/root.hcl", "locals {\n");
    packed(repo)
}

/// Three stacks for each of `size`. The last commit renames the folder above them.
pub fn renamed(size: usize) -> Repo {
    let repo = Repo::of(&[(
        "fleetrun.yaml",
        "version: 1\nstacks: [{path: 'live/{env}/{name}'}]\n",
    )]);
    let root = |number| {
        format!("terraform {{\n  backend \"local\" {{ path = \"/states/{number}\" }}\n}}\n")
    };
    for number in 0..size * 3 {
        repo.write(&format!("live/old/s{number}/main.tf"), root(number));
    }
    repo.commit();
    repo.git(&["mv", "live/old", "live/new"]);
    packed(repo)
}

/// The last commit gives each cluster a stage that needs its peer.
pub fn peers(count: usize) -> Repo {
    let repo = of_one_stage(0, "backend: {path: '{{ cluster.name }}'}", LOCAL);
    for number in 0..count {
        repo.write(
            &format!("c/c{number}/cluster.yaml"),
            format!("peer: c{}\n", number ^ 1),
        );
    }
    repo.commit();
    let link = "  link:\n    root: tf\n    needs: [{stage: main, of: 'cluster.name == this.peer', as: peer}]\n    \
                vars: {release: 0}\n    backend: {path: '{{ cluster.name }}.link'}\n";
    repo.append("fleetrun.yaml", link);
    packed(repo)
}

/// Two units for each cluster, of which the second depends on the first.
pub fn terragrunt(count: usize) -> Repo {
    let repo = Repo::fixture("terragrunt");
    let units = ["talos", "dns"].map(|stack| {
        (
            stack,
            repo.read(&format!("tf/deployment/prod/c01-{stack}/terragrunt.hcl")),
        )
    });
    for (number, (stack, text)) in (0..count).cartesian_product(&units) {
        let env = ["staging", "prod"][number % 2];
        let name = format!("c{:02}", number / 2 + 1);
        repo.write(
            &format!("tf/deployment/{env}/{name}-{stack}/terragrunt.hcl"),
            text.replace("c01", &name),
        );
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
