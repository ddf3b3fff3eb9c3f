//! What the config and the code declare to be secret. All of it is known before any tool runs.

use std::{collections::BTreeSet, sync::Arc};

use itertools::Itertools;
use serde_json::json;

use super::{
    Fleet,
    backend::{is_credential, may_be_url},
    unit::Unit,
};
use crate::{
    model::{key::KeyPath, plain_words::PlainWords, secret::Scrubber, value::Value},
    repo::{
        config::{
            setting::Setting,
            template::{TemplateEnv, doc_path},
        },
        hcl::module::Variable,
    },
};

impl Unit {
    pub fn secret_variables(&self) -> impl Iterator<Item = (&String, &Variable)> {
        let variables = self.code.module.iter().flat_map(|module| &module.variables);
        variables.filter(|(_, variable)| variable.sensitive || variable.ephemeral)
    }

    /// `None` for a setting that cannot be rendered yet. Its secrets are added when the unit runs.
    fn render_early(&self, setting: &Setting, template_env: &TemplateEnv) -> Option<Value> {
        setting
            .render(&self.scope.clone().within(template_env))
            .ok()
            .flatten()
    }

    fn add_variable_secrets(&self, template_env: &TemplateEnv, scrubber: &mut Scrubber) {
        for (name, variable) in self.secret_variables() {
            let assignments = [&self.assigned, &self.code.auto_variables];
            let in_files = assignments
                .into_iter()
                .filter_map(|assignments| Some(&assignments.get(name)?.0));
            let inputs = self
                .code
                .terragrunt
                .iter()
                .filter_map(|settings| settings.inputs.get(name.as_str()));
            for value in in_files.chain(inputs).chain(&variable.default) {
                scrubber.add_json(&json!(value.to_value(32)));
            }
            if let Some(setting) = self.config.vars.get(name)
                && let Some(value) = self.render_early(setting, template_env)
            {
                scrubber.add_json(&json!(value));
            }
            if let Some(text) = template_env.env(&format!("TF_VAR_{name}")) {
                scrubber.add(text);
                scrubber.add_json(&serde_json::from_str(text).unwrap_or_default());
            }
        }
    }

    fn add_backend_secrets(&self, template_env: &TemplateEnv, scrubber: &mut Scrubber) {
        for (name, (value, _)) in &self.backend_assigned {
            if is_credential(name)
                && let Some(text) = value.exact()
            {
                scrubber.add(text);
            }
        }
        for (name, setting) in self.config.backend.entries() {
            if !is_credential(name) && !may_be_url(name) {
                continue;
            }
            let Some(value) = self.render_early(setting, template_env) else {
                continue;
            };
            add_url_secrets(value.as_str().unwrap_or_default(), scrubber);
            if is_credential(name) {
                scrubber.add_json(&json!(value));
                add_env_parts(setting, template_env, scrubber);
            }
        }
    }
}

fn add_url_secrets(url: &str, scrubber: &mut Scrubber) {
    scrubber.add_password_in(url);
    // A signed URL has its key in the query. Short values, as in `sslmode=require`, are not secrets.
    let Some((_, query)) = url.split_once('?') else {
        return;
    };
    for pair in query.split('&') {
        if let Some((_, value)) = pair.split_once('=')
            && value.len() >= 12
        {
            scrubber.add(value);
        }
    }
}

/// An error may quote just one of the environment variables that a secret setting is built from.
fn add_env_parts(setting: &Setting, template_env: &TemplateEnv, scrubber: &mut Scrubber) {
    for read in setting
        .templates()
        .into_iter()
        .flat_map(|written| &written.template.reads)
    {
        if read.path.starts("env")
            && let Some(name) = read.path.get(1)
            && let Some(part) = template_env.env(name)
            && part.len() >= 8
        {
            scrubber.add(part);
        }
    }
}

impl Fleet {
    /// The words of the clusters' config and of the files that units read. Git has a filtered file encrypted, so its
    /// words are not among them.
    pub fn plain_words(&self) -> PlainWords {
        let mut words = PlainWords::default();
        words.add(&self.config.at.source.text);
        let reads = self.units.values().flat_map(|unit| &unit.reads);
        let code = reads
            .unique_by(|reads| reads.digest)
            .flat_map(|reads| reads.files.keys());
        for cluster in self.clusters.values() {
            words.add(cluster.file.as_str());
            if self
                .tree
                .entries()
                .get(&cluster.file)
                .is_some_and(|entry| !entry.is_filtered)
            {
                words.add(&json!(cluster.doc).to_string());
            }
        }
        for file in code.unique() {
            words.add(file.as_str());
            let is_in_clear = self
                .tree
                .entries()
                .get(file)
                .is_some_and(|entry| !entry.is_filtered);
            if is_in_clear && let Ok(text) = self.tree.text(file) {
                words.add(&text);
            }
        }
        words
    }

    /// Adds the secrets of every unit, selected or not: a value that one unit marks sensitive may be unmarked in another.
    pub fn add_secrets(&self, template_env: &TemplateEnv, scrubber: &mut Scrubber) {
        for name in self
            .config
            .waves
            .iter()
            .flat_map(|wave| wave.secret_variables())
        {
            if let Some(value) = template_env.env(name) {
                scrubber.add(value);
            }
        }
        for unit in self.units.values() {
            unit.add_variable_secrets(template_env, scrubber);
            unit.add_backend_secrets(template_env, scrubber);
            // An `env` that cannot be rendered is reported when the unit runs.
            let env = self.wave_env(unit, template_env).unwrap_or_default();
            scrubber.add_env(&env);
            if env.is_empty() {
                continue;
            }
            for (name, _) in unit.secret_variables() {
                if let Some(text) = env.get(&format!("TF_VAR_{name}")) {
                    scrubber.add(text);
                }
            }
        }
    }

    /// The doc paths that feed a sensitive variable or a backend credential, or are linked to such a path by `derive`.
    pub fn secret_doc_paths(&self) -> BTreeSet<KeyPath> {
        let one_unit_per_config = self
            .units
            .values()
            .unique_by(|unit| Arc::as_ptr(&unit.config));
        let settings = one_unit_per_config.flat_map(|unit| {
            let variables = unit
                .secret_variables()
                .filter_map(|(name, _)| unit.config.vars.get(name));
            let credentials = unit
                .config
                .backend
                .entries()
                .filter(|(name, _)| is_credential(name));
            variables.chain(credentials.map(|(_, setting)| setting))
        });
        let reads = settings
            .flat_map(Setting::templates)
            .flat_map(|written| &written.template.reads);
        let mut paths: BTreeSet<KeyPath> = reads.filter_map(|read| doc_path(&read.path)).collect();
        let derivations = || {
            self.config
                .clusters
                .iter()
                .flat_map(|clusters| &clusters.derive)
        };
        for derivation in derivations().rev() {
            if paths.iter().any(|path| path.overlaps(&derivation.target)) {
                paths.extend(derivation.reads());
            }
        }
        for derivation in derivations() {
            if derivation
                .reads()
                .iter()
                .any(|read| paths.iter().any(|path| path.overlaps(read)))
            {
                paths.insert(derivation.target.clone());
            }
        }
        paths
    }
}
