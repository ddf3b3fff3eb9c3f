//! Turns fleetrun.yaml as written into a [`Config`], or into every problem that it has.

mod cron;
mod github;
mod times;
mod units;
mod waves;

use std::sync::Arc;

use globset::GlobMatcher;
use indexmap::IndexMap;
use serde_json::Value as Json;

use super::{
    Clusters, Config, Derivation, GuardedPath, Rule, Stage, StageScope, Test,
    moved::Moved,
    pattern::{self, Pattern},
    protect::Protect,
    schema::{self, RawConfig},
    setting::{Setting, WrittenTemplate},
    source::{At, SourceFile},
    template::RUN_TIME,
};
use crate::model::{
    digest::Digest,
    key::KeyPath,
    path::RepoPath,
    plan::Hiding,
    problem::{Problem, Refusal, fold},
};

impl Config {
    pub fn parse(source: &Arc<SourceFile>, home: &RepoPath) -> Result<Self, Refusal> {
        let mut compiler = Compiler {
            home,
            problems: Vec::new(),
        };
        let config = source
            .read(&mut compiler.problems)
            .map(|file| compiler.config(&file, At::top(source)));
        match config {
            Some(config) if compiler.problems.is_empty() => Ok(config),
            _ => Err(Refusal(fold(compiler.problems))),
        }
    }
}

struct Compiler<'a> {
    home: &'a RepoPath,
    problems: Vec<Problem>,
}

/// Each item of the list under `key`, with the item's place in the file.
fn numbered<'a, T>(
    items: &'a [T],
    at: &At,
    key: &str,
) -> impl Iterator<Item = (&'a T, At)> + use<'a, T> {
    let at = at.child(key);
    items
        .iter()
        .enumerate()
        .map(move |(position, item)| (item, at.child(position)))
}

impl Compiler<'_> {
    /// Gives the value, or records the problem so that compiling can go on.
    fn keep<T>(&mut self, result: Result<T, Problem>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(problem) => {
                self.problems.push(problem);
                None
            }
        }
    }

    fn required<'a>(&mut self, value: &'a Option<String>, at: &At, key: &str) -> Option<&'a str> {
        self.keep(
            value
                .as_deref()
                .ok_or_else(|| at.error(format!("`{key}` is missing"), format!("add `{key}`"))),
        )
    }

    fn pattern<T>(&mut self, made: Result<T, String>, at: &At) -> Option<T> {
        self.keep(made.map_err(|cause| {
            at.error(
                format!("not a usable pattern: {cause}"),
                "correct the pattern",
            )
        }))
    }

    fn wildcards(&mut self, texts: &[String], at: &At, key: &str) -> Vec<GlobMatcher> {
        numbered(texts, at, key)
            .filter_map(|(text, at)| self.pattern(pattern::wildcard(text), &at))
            .collect()
    }

    fn path(&mut self, text: &str, at: &At) -> Option<RepoPath> {
        let outside = || {
            at.error(
                format!("`{text}` is outside the repository"),
                "write the path from this file's folder",
            )
        };
        self.keep(self.home.join(text).ok_or_else(outside))
    }

    fn forbid(&mut self, written: &WrittenTemplate, names: &[&str]) {
        for name in names
            .iter()
            .filter(|name| written.template.reads_name(name))
        {
            let message =
                format!("`{name}` is not available here, as it is known only when a unit runs");
            self.problems.push(written.at.error(
                message,
                format!("use it in `vars`; for a doc's own key, write `doc.{name}`"),
            ));
        }
    }

    fn setting(&mut self, value: &Json, at: &At, forbidden: &[&str]) -> Option<Setting> {
        let setting = self.keep(Setting::new(value, at))?;
        for written in setting.templates() {
            self.forbid(written, forbidden);
        }
        Some(setting)
    }

    fn settings(
        &mut self,
        entries: &IndexMap<String, Json>,
        at: &At,
        forbidden: &[&str],
    ) -> Setting {
        let mut settings = Vec::new();
        for (key, value) in entries {
            if let Some(setting) = self.setting(value, &at.child(key), forbidden) {
                settings.push((key.clone(), setting));
            }
        }
        Setting::Map(settings)
    }

    fn expression(&mut self, source: Option<&String>, at: At) -> Option<WrittenTemplate> {
        let written = self.keep(WrittenTemplate::expression(source?, at))?;
        self.forbid(&written, &RUN_TIME);
        Some(written)
    }

    fn config(&mut self, file: &RawConfig, at: At) -> Config {
        match file.version {
            Some(1) => {}
            None => self
                .problems
                .push(at.error("`version` is missing", "start the file with `version: 1`")),
            Some(other) => self.problems.push(at.child("version").error(
                format!("this fleetrun reads version 1, not {other}"),
                "write `version: 1`, or upgrade fleetrun",
            )),
        }
        let preset = file.preset.and_then(|preset| {
            let source = SourceFile::new(preset.name(), preset.text());
            Some((source.read(&mut self.problems)?, At::top(&source)))
        });
        let layers: Vec<(&RawConfig, &At)> = preset
            .iter()
            .map(|(file, at)| (file, at))
            .chain([(file, &at)])
            .collect();
        let clusters = self.clusters(&layers, Digest::of(&at.source.text));
        let stage = |(name, stage): (&String, _)| {
            self.stage(name, stage, file, at.child("stages").child(name))
        };
        let stages: Vec<Arc<Stage>> = file.stages.iter().filter_map(stage).map(Arc::new).collect();
        let has_clusters = layers.iter().any(|(file, _)| file.clusters.path.is_some());
        if !has_clusters {
            self.report_missing_clusters(file, &stages, &at);
        }
        let rules = layers
            .iter()
            .flat_map(|(file, at)| numbered(&file.rules, at, "rules"));
        let protect = Protect {
            globs: self.wildcards(&file.protect, &at, "protect"),
        };
        let from_scratch = self.wildcards(&file.from_scratch, &at, "from_scratch");
        let immutable = layers
            .iter()
            .flat_map(|(file, at)| numbered(&file.immutable, at, "immutable"));
        let stepwise = layers
            .iter()
            .flat_map(|(file, at)| numbered(&file.stepwise, at, "stepwise"));
        let hiding = Hiding {
            attributes: self.wildcards(&file.report.hide, &at.child("report"), "hide"),
            all: file.report.hide_values,
        };
        Config {
            home: self.home.clone(),
            wrapper: file.wrapper.clone(),
            clusters,
            stages,
            stacks: numbered(&file.stacks, &at, "stacks")
                .filter_map(|(stack, at)| self.stack(stack, file, at))
                .collect(),
            to_confirm: file.to_confirm.clone(),
            moved: numbered(&file.moved, &at, "moved")
                .filter_map(|(entry, at)| self.moved(entry, at))
                .collect(),
            waves: self.waves(file, &at),
            promotion: file.promotion,
            notify: self.webhooks(file, &at),
            immutable: immutable
                .map(|(path, at)| GuardedPath {
                    at,
                    path: KeyPath::dotted(path),
                })
                .collect(),
            stepwise: stepwise
                .map(|(path, at)| GuardedPath {
                    at,
                    path: KeyPath::dotted(path),
                })
                .collect(),
            rules: rules.filter_map(|(rule, at)| self.rule(rule, at)).collect(),
            protect,
            from_scratch,
            hiding,
            credentials: self.credentials(&[(&file.credentials, &at)]),
            policies: numbered(&file.policies, &at, "policies")
                .filter_map(|(text, at)| self.path(text, &at))
                .collect(),
            unreviewed: file.unreviewed,
            lock_plans: file.lock_plans,
            columns: file
                .status
                .columns
                .iter()
                .map(|path| KeyPath::dotted(path))
                .collect(),
            github: self.github(&file.github, &file.waves, &at.child("github")),
            at: at.clone(),
        }
    }

    /// Reports the keys that need clusters, in a config that has none.
    fn report_missing_clusters(&mut self, file: &RawConfig, stages: &[Arc<Stage>], at: &At) {
        for stage in stages
            .iter()
            .filter(|stage| stage.scope == StageScope::Cluster)
        {
            let fix = "set `clusters.path` or a `preset`, or give the stage `scope: fleet`";
            self.problems.push(stage.config.at.error(
                "this stage runs per cluster, and no clusters are configured",
                fix,
            ));
        }
        if file.clusters.schema.is_some() {
            let fix = "set `clusters.path` or a `preset`, or remove this key";
            self.problems.push(
                at.child("clusters")
                    .child("schema")
                    .error("no clusters are configured", fix),
            );
        }
    }

    /// A later layer overrides an earlier one key by key. An overriding template is evaluated in the position of the
    /// one that it replaces.
    fn clusters(&mut self, layers: &[(&RawConfig, &At)], digest: Digest) -> Option<Clusters> {
        let layers: Vec<_> = layers
            .iter()
            .map(|(file, at)| (&file.clusters, at.child("clusters")))
            .collect();
        let mut include = IndexMap::new();
        let mut lets = IndexMap::new();
        let mut derive = IndexMap::new();
        for (layer, at) in &layers {
            for (key, file) in &layer.include {
                if let Some(file) = self.path(file, &at.child("include").child(key)) {
                    include.insert(key.clone(), file);
                }
            }
            let let_at = at.child("let");
            for (name, value) in &layer.lets {
                if let Some(setting) = self.setting(value, &let_at.child(name), &RUN_TIME) {
                    lets.insert(KeyPath::from_iter(["let", name]), (setting, let_at.clone()));
                }
            }
            let derive_at = at.child("derive");
            for key in layer
                .derive
                .keys()
                .filter(|key| key.split('.').any(str::is_empty))
            {
                let fix = "write a name, or names joined by dots";
                self.problems.push(
                    derive_at
                        .child(key)
                        .error("this key names no place in the doc", fix),
                );
            }
            let settings = self.settings(&layer.derive, &derive_at, &RUN_TIME);
            flatten(settings, KeyPath::default(), &derive_at, &mut derive);
        }
        let (path, at) = layers
            .iter()
            .rev()
            .find_map(|(layer, at)| Some((layer.path.as_ref()?, at.child("path"))))?;
        let derive: Vec<_> = lets
            .into_iter()
            .chain(derive)
            .map(|(target, (setting, at))| Derivation {
                target,
                setting,
                at,
            })
            .collect();
        let schema = layers
            .iter()
            .rev()
            .find_map(|(layer, at)| Some((layer.schema.as_ref()?, at.child("schema"))));
        Some(Clusters {
            schema: schema.and_then(|(text, at)| Some((self.path(text, &at)?, at))),
            path: self.pattern(Pattern::new(self.home, path), &at)?,
            named_by_folder: !path
                .rsplit('/')
                .next()
                .is_some_and(|name| name.contains('{') || name.starts_with('*')),
            defaults: layers
                .iter()
                .rev()
                .find_map(|(layer, _)| layer.defaults.clone()),
            include: include.into_iter().collect(),
            derive_keys: super::cluster::keys_touched(&derive),
            derive,
            digest,
            at,
        })
    }

    fn moved(&mut self, raw: &schema::RawMoved, at: At) -> Option<Moved> {
        // A shell adds `./` and `/` when it completes a folder's name.
        let trim = |id: &str| id.trim_start_matches("./").trim_end_matches('/').to_owned();
        let from = trim(&raw.from);
        let to = trim(&raw.to);
        if from.is_empty() || to.is_empty() || from == to {
            self.problems.push(at.error(
                "this moves nothing",
                "give the old id in `from`, and the new one in `to`",
            ));
            return None;
        }
        Some(Moved { at, from, to })
    }

    fn rule(&mut self, raw: &schema::RawRule, at: At) -> Option<Rule> {
        let test = match (&raw.assert, &raw.unique) {
            (Some(_), None) if raw.per.is_empty() => {
                Test::Assert(self.expression(raw.assert.as_ref(), at.child("assert"))?)
            }
            (None, Some(_)) => Test::Unique {
                per: numbered(&raw.per, &at, "per")
                    .filter_map(|(per, at)| self.expression(Some(per), at))
                    .collect(),
                value: self.expression(raw.unique.as_ref(), at.child("unique"))?,
            },
            _ => {
                let fix = "give it exactly one of the two";
                self.problems
                    .push(at.error("a rule is either `assert`, or `unique` with `per`", fix));
                return None;
            }
        };
        Some(Rule {
            test,
            when: self.expression(raw.when.as_ref(), at.child("when")),
            message: raw.message.clone(),
            at,
        })
    }
}

fn steps(raw: &[schema::RawSetupStep]) -> Vec<Json> {
    raw.iter().cloned().map(Json::Object).collect()
}

/// Nested maps and dotted keys both become one entry per leaf.
fn flatten(
    setting: Setting,
    target: KeyPath,
    at: &At,
    into: &mut IndexMap<KeyPath, (Setting, At)>,
) {
    match setting {
        Setting::Map(entries) if !entries.is_empty() || target.is_empty() => {
            for (key, item) in entries {
                // In a nested map, a dot is part of the key, as in `kubernetes.io/role`.
                let below = if target.is_empty() {
                    KeyPath::dotted(&key)
                } else {
                    target.child(key)
                };
                flatten(item, below, at, into);
            }
        }
        leaf => {
            into.insert(target, (leaf, at.clone()));
        }
    }
}
