//! A workflow as the repository has it. Only its meaning counts: not its comments, quotes, layout or order of keys.

use serde_json::Value as Json;

use super::{Workflow, WorkflowKind, path};
use crate::{
    model::problem::Problem,
    repo::{
        config::{Config, yaml},
        fleet::Fleet,
    },
};

const HEADER: &str = "# Written by `fleetrun workflows`";
const CHECKOUT: &str = "actions/checkout@";
const CHECKOUT_REF: &str = "de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2";

pub struct WrittenWorkflow {
    text: Option<String>,
    /// Null if it is absent or cannot be read.
    content: Json,
}

impl WrittenWorkflow {
    pub fn read(fleet: &Fleet, kind: WorkflowKind) -> Self {
        let text = fleet.tree.text(&path(&fleet.config.home, kind)).ok();
        Self { content: text.as_deref().map(meaning).unwrap_or_default(), text }
    }

    pub fn exists(&self) -> bool {
        self.text.is_some()
    }

    /// Of the plan workflow.
    pub fn levels(&self) -> usize {
        self.jobs().filter(|(name, _)| name.starts_with("plan-")).count().max(1)
    }

    /// Bots keep this pin up to date, and the config does not have it. So it stays as it is found, with its comment.
    pub(super) fn checkout(&self) -> String {
        let first = self.text.iter().flat_map(|text| text.lines()).find_map(|line| line.split_once(CHECKOUT));
        let is_plain = |found: &&str| found.chars().all(|c| c.is_ascii_alphanumeric() || " #.-_/".contains(c));
        first
            .map(|(_, found)| found.trim())
            .filter(|found| !found.is_empty())
            .filter(is_plain)
            .unwrap_or(CHECKOUT_REF)
            .to_owned()
    }

    pub(super) fn has_a_schedule(&self) -> bool {
        !self.content["on"]["schedule"].is_null()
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
            Json::Object(fields) => fields.into_iter().map(|(name, value)| (name, plain(value))).collect(),
            Json::Array(items) => items.into_iter().map(plain).collect(),
            Json::String(text) if text.starts_with(CHECKOUT) => CHECKOUT.into(),
            Json::Bool(_) | Json::Number(_) => value.to_string().into(),
            Json::String(_) | Json::Null => value,
        }
    }
    yaml::parse("", text).map(plain).unwrap_or_default()
}

/// A workflow of one job has neither a schedule nor the jobs for these.
pub fn keys_that_one_job_cannot_keep(config: &Config) -> Vec<Problem> {
    let keys = config.waves.iter().flat_map(|wave| {
        let set = [
            ("bake", !wave.bake.is_zero()),
            ("window", !wave.windows.is_empty()),
            ("health", wave.health.is_some()),
            ("gate", wave.gate.is_some()),
            ("clusters_per_job", wave.clusters_per_job.is_some()),
            ("runs_on", wave.runs_on.is_some()),
        ];
        set.into_iter().filter(|(_, is_set)| *is_set).map(|(key, _)| (key, wave.at.child(key)))
    });
    let fix = "run `fleetrun workflows`, and apply with the workflow that it writes; or remove the key";
    keys.map(|(key, at)| at.error(format!("this apply workflow cannot do what `{key}` asks"), fix)).collect()
}
