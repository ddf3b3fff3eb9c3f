//! The keys of `waves`, and the `credentials` that each wave signs in with.

use indexmap::IndexMap;
use serde_json::{Value as Json, json};

use super::{Compiler, numbered, steps};
use crate::{
    model::{id::StageName, text::is_word},
    repo::config::{
        BatchSize, OURS_TO_SET, Wave,
        schema::{self, RawConfig, RawCredentials},
        setting::Setting,
        source::At,
    },
};

impl Compiler<'_> {
    pub(super) fn waves(&mut self, file: &RawConfig, top: &At) -> Vec<Wave> {
        let everything = [schema::RawWave {
            name: Some("all".into()),
            ..schema::RawWave::default()
        }];
        let mut waves: Vec<Wave> = Vec::new();
        let raw_waves = if file.waves.is_empty() {
            everything.as_slice()
        } else {
            file.waves.as_slice()
        };
        for (raw, at) in numbered(raw_waves, top, "waves") {
            for (stage, at) in numbered(&raw.stages, &at, "stages") {
                self.known_stage(stage, file, &at);
            }
            let Some(name) = self.required(&raw.name, &at, "name") else {
                continue;
            };
            if waves.iter().any(|wave| wave.name == name) {
                self.problems
                    .push(at.error(format!("two waves are called `{name}`"), "rename one"));
            }
            self.check_wave(raw, &at);
            waves.push(Wave {
                name: name.to_owned(),
                stages: raw
                    .stages
                    .iter()
                    .map(|stage| StageName::new(stage.as_str()))
                    .collect(),
                when: self.expression(raw.when.as_ref(), at.child("when")),
                environment: raw.environment.clone(),
                plan_environment: raw.plan_environment.clone(),
                gate: raw.gate.clone(),
                clusters_per_job: raw.clusters_per_job,
                plan_secrets: self.secrets(&raw.secrets.plan, &at.child("secrets").child("plan")),
                apply_secrets: self
                    .secrets(&raw.secrets.apply, &at.child("secrets").child("apply")),
                setup: steps(&raw.setup),
                parallel: raw.parallel,
                approval: raw.approval,
                batches: numbered(&raw.batches, &at, "batches")
                    .filter_map(|(raw, at)| self.batch(raw, &at))
                    .collect(),
                soak: self.duration(raw.soak.as_deref(), &at.child("soak")),
                bake: self.duration(raw.bake.as_deref(), &at.child("bake")),
                health: raw.health.clone(),
                windows: self.windows(raw.window.as_ref(), &at.child("window")),
                freeze: self.freeze(raw.frozen.as_ref(), &at.child("frozen")),
                deferred: raw.deferred,
                max_failures: if raw.batches.is_empty() {
                    raw.max_failures
                } else {
                    raw.max_failures.or(Some(0))
                },
                on_failure: raw.on_failure,
                per_region: raw.per_region,
                credentials: self.credentials(&[(&file.credentials, top), (&raw.credentials, &at)]),
                env: self.env(&raw.env, &at.child("env")),
                units: self.wildcards(&raw.units, &at, "units"),
                wrapper: raw.wrapper.clone(),
                runs_on: raw.runs_on.clone(),
                at,
            });
        }
        waves
    }

    /// The name of a secret becomes part of the workflow, and an address that is written in its place must not be printed.
    pub(super) fn webhooks(&mut self, file: &RawConfig, top: &At) -> Vec<schema::Webhook> {
        for (webhook, at) in numbered(&file.notify, top, "notify") {
            if !is_word(&webhook.url_secret) {
                let fix =
                    "keep the address in a secret, and write that secret's name, such as CHAT_URL";
                self.problems.push(
                    at.child("url_secret")
                        .error("this is not the name of a secret", fix),
                );
            }
            if webhook.events.is_empty() {
                self.problems.push(at.child("events").error(
                    "nothing would be sent",
                    "list some events, or remove the key",
                ));
            }
        }
        file.notify.clone()
    }

    fn check_wave(&mut self, raw: &schema::RawWave, at: &At) {
        if raw
            .health
            .as_ref()
            .is_some_and(|command| command.trim().is_empty())
        {
            self.problems.push(
                at.child("health")
                    .error("this command is empty", "write one, or remove the key"),
            );
        }
        let is_the_gate = |name: &String| {
            raw.gate
                .as_ref()
                .is_some_and(|gate| gate.eq_ignore_ascii_case(name))
        };
        if raw
            .environment
            .iter()
            .chain(&raw.plan_environment)
            .any(is_the_gate)
        {
            let fix = "give the reviewers an environment of their own, and name that here";
            self.problems.push(
                at.child("gate")
                    .error("the wave's jobs run in this environment too", fix),
            );
        }
        if raw.approval && raw.environment.is_none() && raw.gate.is_none() {
            let fix = "name a GitHub Environment with required reviewers in `environment`";
            self.problems.push(
                at.child("approval")
                    .error("there is nowhere to ask for approval", fix),
            );
        }
    }

    fn env(&mut self, raw: &IndexMap<String, Json>, at: &At) -> Setting {
        for (name, value) in raw {
            let (cause, fix) = if !is_word(name) {
                (
                    "this is not the name of a variable",
                    "use letters, digits and `_`",
                )
            } else if name == "TF_WORKSPACE" {
                (
                    "fleetrun sets this itself",
                    "use the `workspace` of a stage or a stack",
                )
            } else if OURS_TO_SET.contains(&name.as_str()) {
                ("fleetrun sets this itself", "remove it")
            } else if value.is_null() {
                ("this has no value", "write one, or \"\" for an empty text")
            } else {
                continue;
            };
            self.problems.push(at.child(name).error(cause, fix));
        }
        self.settings(raw, at, &["needs"])
    }

    /// The names of variables and secrets become part of the workflow's expressions, so each must be one word.
    fn secrets(&mut self, raw: &IndexMap<String, String>, at: &At) -> Vec<(String, String)> {
        for (variable, _) in raw
            .iter()
            .filter(|(variable, secret)| !is_word(variable) || !is_word(secret))
        {
            self.problems.push(at.child(variable).error(
                "this is not a variable with a secret's name",
                "use letters, digits and `_`",
            ));
        }
        raw.clone().into_iter().collect()
    }

    fn batch(&mut self, raw: &schema::RawBatch, at: &At) -> Option<BatchSize> {
        let text = match raw {
            schema::RawBatch::Clusters(number) => return Some(BatchSize::Clusters(number.get())),
            schema::RawBatch::Share(text) => text,
        };
        let percent = text
            .strip_suffix('%')
            .and_then(|number| number.trim().parse().ok());
        let unusable = || {
            at.error(
                format!("`{text}` is no batch size"),
                "write a number, or a share from 1% to 100%",
            )
        };
        self.keep(
            percent
                .filter(|percent| (1..=100).contains(percent))
                .map(BatchSize::Percent)
                .ok_or_else(unusable),
        )
    }

    /// A later layer overrides an earlier one key by key.
    pub(super) fn credentials(&mut self, layers: &[(&RawCredentials, &At)]) -> Setting {
        let present = |map: Json| {
            map.as_object()
                .cloned()
                .into_iter()
                .flatten()
                .filter(|(_, value)| !value.is_null())
        };
        let mut clouds: IndexMap<String, IndexMap<String, Setting>> = IndexMap::new();
        for (layer, at) in layers {
            for (cloud, keys) in present(json!(layer)) {
                let at = at.child("credentials").child(&cloud);
                let settings = clouds.entry(cloud).or_default();
                for (key, value) in present(keys) {
                    if let Some(setting) = self.setting(&value, &at.child(&key), &["needs"]) {
                        settings.insert(key, setting);
                    }
                }
            }
        }
        Setting::Map(
            clouds
                .into_iter()
                .map(|(cloud, keys)| (cloud, Setting::Map(keys.into_iter().collect())))
                .collect(),
        )
    }
}
