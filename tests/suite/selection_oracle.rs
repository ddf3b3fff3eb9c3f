//! Selection against brute force: after random edits, every unit is planned by real tofu.

use std::collections::BTreeSet;

use crate::support::{Repo, seeds};

const CLUSTER: &str = "clusters/prod/eastus/aks-prod-01/cluster.yaml";

/// More ways for code to depend on files and on the doc than the fixture has.
const EXTRA: &str = r#"
locals {
  extra = "${path.module}/../../../extra"
  own   = "${local.extra}/${var.doc.cluster.name}.txt"
}
resource "terraform_data" "extra" {
  input = {
    own    = fileexists(local.own) ? file(local.own) : null
    listed = fileset(local.extra, "listed/*")
    read   = { for name in fileset(local.extra, "read/*.yaml") : name => yamldecode(file("${local.extra}/${name}")) }
    label  = try(var.doc.labels.team, "none")
    linked = file("${path.module}/linked.txt")
  }
}
"#;

fn edit(repo: &Repo, rng: &mut fastrand::Rng) -> String {
    let n = rng.u32(2..60);
    let layer = *rng
        .choice(&[
            "clusters/_defaults.yaml",
            "clusters/prod/_defaults.yaml",
            "clusters/mgmt/eastus/_defaults.yaml",
            CLUSTER,
        ])
        .unwrap();
    let set = |key: &str, value: serde_json::Value| {
        let mut content: serde_json::Value = serde_yaml::from_str(&repo.read(layer)).unwrap();
        *key.split('.')
            .fold(&mut content, |holder, key| &mut holder[key]) = value;
        repo.write(layer, content.to_string());
        format!("{layer}: {key}")
    };
    let swap = |file: &str, pattern: &str, new: String| {
        repo.write(
            file,
            regex::Regex::new(pattern)
                .unwrap()
                .replace(&repo.read(file), regex::NoExpand(&new))
                .as_bytes(),
        );
        format!("{file}: {new}")
    };
    let toggle = |file: String| {
        if repo.path(&file).exists() && n.is_multiple_of(2) {
            repo.remove(&file)
        } else {
            repo.write(&file, format!("n: {n}\n"))
        }
        file
    };
    match rng.usize(..16) {
        0 => set("kubernetes.version", format!("1.{n}").into()),
        1 => set("platform.argocd.helm_version", format!("9.{n}").into()),
        2 => set("teams", serde_json::json!([format!("t{n}")])),
        3 => set("node_pools.system.max_count", n.into()),
        4 => set(["labels.team", "labels.other"][n as usize % 2], n.into()),
        5 => swap(
            "clusters/_fleet.yaml",
            r"fleet_root: \S+",
            format!("fleet_root: n{n}.example"),
        ),
        6 => swap(
            "clusters/_fleet.yaml",
            r"name: acme\d*",
            format!("name: acme{n}"),
        ),
        7 => swap(
            "clusters/_fleet.yaml",
            r"10\.\d+\.48\.0",
            format!("10.{n}.48.0"),
        ),
        8 => swap(
            "terraform/modules/node-pool/main.tf",
            r#"os = "\w+""#,
            format!("os = \"os{n}\""),
        ),
        9 => swap(
            "terraform/templates/argocd.yaml.tftpl",
            r"replicas: \d+",
            format!("replicas: {n}"),
        ),
        10 => swap(
            "terraform/stages/1-cluster/main.tf",
            r"https://\w+",
            format!("https://api{n}"),
        ),
        11 => toggle("extra/aks-prod-01.txt".into()),
        12 => toggle(format!("extra/listed/{}", n % 3)),
        13 => toggle(format!("extra/read/{}.yaml", n % 3)),
        14 => swap("extra/target.txt", r"\d+", n.to_string()),
        _ => toggle("extra/README.md".into()),
    }
}

fn compare_with_brute_force(seed: u64) {
    let repo = Repo::small_fleet();
    repo.write("terraform/stages/1-cluster/extra.tf", EXTRA);
    repo.write("extra/target.txt", "1");
    repo.link(
        "terraform/stages/1-cluster/linked.txt",
        "../../../extra/target.txt",
    );
    repo.run("apply --yes").exits(0);
    repo.commit();
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut changed_plans = 0;
    for _ in 0..9 {
        let edits: Vec<String> = (0..rng.usize(1..3))
            .map(|_| edit(&repo, &mut rng))
            .collect();
        let really_changed: BTreeSet<String> = repo
            .run("plan --all --format json")
            .exits(0)
            .with("status", "changes")
            .into_iter()
            .collect();
        // A downstream unit counts only if the run then finds that it must be planned.
        let found: BTreeSet<String> = repo
            .run("plan --base HEAD --format json")
            .exits(0)
            .with("status", "changes")
            .into_iter()
            .collect();
        assert_eq!(found, really_changed, "seed {seed}, after {edits:?}");
        changed_plans += really_changed.len();
        repo.git(&["reset", "--quiet", "--hard"]);
        repo.git(&["clean", "--quiet", "-fd"]);
    }
    assert!(changed_plans > 5, "the edits changed almost nothing");
}

#[test]
fn no_unit_with_a_changed_plan_is_ever_unselected() {
    for seed in 1..=seeds(1) {
        compare_with_brute_force(seed);
    }
}
