//! A workflow as the repository has it. Only its meaning counts: not its comments, quotes, layout or order of keys.

use serde_json::Value as Json;

use super::{Workflow, WorkflowKind, path};
use crate::{
    model::problem::Problem,
    repo::{
        config::{Config, schema::OnFailure, yaml},
        fleet::Fleet,
    },
};

const HEADER: &str = "# Written by `fleetrun workflows`";
const CHECKOUT: &str = "actions/checkout@";
const CHECKOUT_REF: &str = "de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2";

pub struct WrittenWorkflow {
    text: Option<String>,
    /// Null if the file is absent or cannot be read.
    content: Json,
}

impl WrittenWorkflow {
    pub fn read(fleet: &Fleet, kind: WorkflowKind) -> Self {
        let text = fleet.tree.text(&path(&fleet.config.home, kind)).ok();
        Self {
            content: text.as_deref().map(meaning).unwrap_or_default(),
            text,
        }
    }

    pub fn exists(&self) -> bool {
        self.text.is_some()
    }

    /// How many levels of plan jobs the plan workflow has.
    pub fn levels(&self) -> usize {
        self.jobs()
            .filter(|(name, _)| name.starts_with("plan-"))
            .count()
            .max(1)
    }

    /// The version that `actions/checkout` is pinned to. Bots keep the pin up to date, and the config does not have it.
    /// So the pin stays as it is found, with its comment.
    pub(super) fn checkout(&self) -> String {
        let first_use = self
            .text
            .iter()
            .flat_map(|text| text.lines())
            .find_map(|line| line.split_once(CHECKOUT));
        let pin = first_use.map_or("", |(_, pin)| pin.trim());
        let is_plain = pin
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || " #.-_/".contains(c));
        if !pin.is_empty() && is_plain {
            pin.to_owned()
        } else {
            CHECKOUT_REF.to_owned()
        }
    }

    pub fn means(&self, workflow: &Workflow) -> bool {
        match (&self.text, &workflow.text) {
            (Some(_), Some(text)) => self.content == meaning(text),
            (Some(found), None) => !found.starts_with(HEADER),
            (None, text) => text.is_none(),
        }
    }

    pub fn means_the_same_as(&self, other: &Self) -> bool {
        self.content == other.content
    }

    fn jobs(&self) -> impl Iterator<Item = (&String, &Json)> {
        self.content["jobs"].as_object().into_iter().flatten()
    }
}

fn meaning(text: &str) -> Json {
    fn plain(value: Json) -> Json {
        match value {
            Json::Object(fields) => fields
                .into_iter()
                .map(|(name, value)| (name, plain(value)))
                .collect(),
            Json::Array(items) => items.into_iter().map(plain).collect(),
            Json::String(text) if text.starts_with(CHECKOUT) => CHECKOUT.into(),
            Json::Bool(_) | Json::Number(_) => value.to_string().into(),
            Json::String(_) | Json::Null => value,
        }
    }
    yaml::parse("", text).map(plain).unwrap_or_default()
}

/// An error for each wave key that needs a schedule or more jobs, which a workflow of one job does not have.
pub fn keys_that_one_job_cannot_keep(config: &Config) -> Vec<Problem> {
    let fix =
        "run `fleetrun workflows`, and apply with the workflow that it writes; or remove the key";
    let mut problems = Vec::new();
    for wave in &config.waves {
        let keys = [
            ("bake", !wave.bake.is_zero()),
            ("window", !wave.windows.is_empty()),
            ("health", wave.health.is_some()),
            ("on_failure", wave.on_failure == OnFailure::Rollback),
            ("gate", wave.gate.is_some()),
            ("clusters_per_job", wave.clusters_per_job.is_some()),
            ("runs_on", wave.runs_on.is_some()),
        ];
        for (key, is_set) in keys {
            if is_set {
                problems.push(wave.at.child(key).error(
                    format!("this apply workflow cannot do what `{key}` asks"),
                    fix,
                ));
            }
        }
    }
    problems
}
