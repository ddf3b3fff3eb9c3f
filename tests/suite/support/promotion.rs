//! A fleet in the waves staging and prod, for stories about how a change gets from one to the other.

use std::{
    process::{Child, Stdio},
    sync::LazyLock,
};

use itertools::Itertools;
use serde_json::Value as Json;

use super::{Repo, Snapshot, wait_until};

pub const CLUSTERS: [&str; 3] = ["staging/s", "prod/a", "prod/b"];

/// An apply fails while `~/broken-NAME` exists, and waits while `~/hold-NAME` does.
const ROOT: &str = r#"terraform {
  backend "local" {}
}
variable "name" {}
variable "release" {}
variable "size" {}
resource "terraform_data" "it" {
  triggers_replace = [var.release, var.size]
  provisioner "local-exec" {
    command = "cd; touch began-${var.name}; while test -e hold-${var.name}; do sleep 0.05; done; test ! -e broken-${var.name}"
  }
}
output "live" { value = join("/", terraform_data.it.triggers_replace) }
"#;

impl Repo {
    fn applied_clusters() -> Self {
        let config = "version: 1\ntool: terraform\nclusters: {path: 'c/{env}/{name}/cluster.yaml', defaults: _defaults.yaml}\n\
                      stages:\n  s:\n    root: tf\n    \
                      vars: {name: '{{ cluster.name }}', release: '{{ release }}', size: '{{ size }}'}\n    \
                      backend: {path: '{{ env.FLEET_STATE }}/{{ cluster.name }}.tfstate'}\n";
        let files = [
            ("fleetrun.yaml", config),
            ("tf/main.tf", ROOT),
            ("c/_defaults.yaml", "release: 1\nsize: 1\n"),
        ];
        let repo = Self::of(&files);
        for id in CLUSTERS {
            repo.write(&format!("c/{id}/cluster.yaml"), "");
        }
        repo.commit();
        repo.run("apply --yes").exits(0);
        repo
    }

    /// `CLUSTERS` at release 1 and size 1, applied. `staging` and `prod` are keys of those waves, in flow style.
    pub fn promoting(promotion: &str, staging: &str, prod: &str) -> Self {
        static APPLIED: LazyLock<Snapshot> =
            LazyLock::new(|| Snapshot::of(&Repo::applied_clusters()));
        let repo = APPLIED.copy();
        let waves = format!(
            "promotion: {promotion}\nwaves:\n  - {{name: staging, when: cluster.env == 'staging', {staging}}}\n  \
             - {{name: prod, {prod}}}\n"
        );
        repo.append("fleetrun.yaml", &waves);
        repo.commit();
        repo
    }

    /// Commits a default for all clusters, and returns the commit as messages name it.
    pub fn set_default(&self, key: &str, value: usize) -> String {
        let defaults = self.read("c/_defaults.yaml");
        let old = defaults.lines().find(|line| line.starts_with(key)).unwrap();
        self.replace("c/_defaults.yaml", old, &format!("{key}: {value}"));
        self.commit()[..7].to_owned()
    }

    pub fn set_cluster(&self, id: &str, text: &str) {
        self.write(&format!("c/{id}/cluster.yaml"), text);
        self.commit();
    }

    /// Each cluster's `RELEASE/SIZE`, from its state, in the order of `CLUSTERS`.
    pub fn live(&self) -> String {
        let live = |id: &str| {
            self.output(id.split_once('/').unwrap().1, "live")
                .as_str()
                .unwrap()
                .to_owned()
        };
        CLUSTERS.into_iter().map(live).join(" ")
    }

    /// The rows of `fleetrun rollout`.
    pub fn waves(&self) -> Vec<Json> {
        self.run("rollout --format json").exits(0).json()["waves"]
            .as_array()
            .unwrap()
            .clone()
    }

    pub fn wave_states(&self) -> String {
        self.waves()
            .iter()
            .map(|wave| wave["state"].as_str().unwrap())
            .join(" ")
    }

    /// Starts an apply, and returns once it is inside the cluster `name`. It stays there until `~/hold-NAME` is removed.
    pub fn apply_as_far_as(&self, name: &str) -> Child {
        self.start_as_far_as(name, &["apply", "--yes"])
    }

    pub fn start_as_far_as(&self, name: &str, arguments: &[&str]) -> Child {
        let began = format!("../home/began-{name}");
        self.remove(&began);
        self.write(&format!("../home/hold-{name}"), "");
        let apply = self
            .fleetrun(arguments)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        wait_until("the apply has begun", || self.path(&began).exists());
        apply
    }
}
