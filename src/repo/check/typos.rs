//! Warns of a key in a cluster's files that nothing reads, and that is close to one which is read.

use std::{collections::BTreeSet, sync::Arc};

use itertools::Itertools;

use crate::{
    model::{key::KeyPath, problem::Problem, text::nearest, value::Value},
    repo::{
        config::{
            Test,
            cluster::Layer,
            setting::{Setting, WrittenTemplate},
            template::doc_path,
        },
        fleet::{Fleet, unit::Unit},
    },
};

/// What the config and the code read of docs.
#[derive(Default)]
pub struct DocReads {
    /// Each of these paths is read with all that is below it.
    paths: BTreeSet<KeyPath>,
    /// The templates that go through `clusters`, whose reads of each doc are not known as paths.
    loops: Vec<Arc<str>>,
    /// Another check covers the keys of these maps.
    spread: BTreeSet<KeyPath>,
}

pub fn problems(fleet: &Fleet, reads: &DocReads) -> Vec<Problem> {
    let mut problems = Vec::new();
    let layers = fleet
        .clusters
        .values()
        .flat_map(|cluster| cluster.merged_files());
    for layer in layers.unique_by(|layer| &layer.source.name) {
        reads.check(layer, &KeyPath::default(), &layer.value, &mut problems);
    }
    problems
}

impl DocReads {
    pub fn of(fleet: &Fleet) -> Self {
        let config = &fleet.config;
        let mut reads = Self::default();
        let stage_units = fleet.units.values().filter(|unit| unit.stage.is_some());
        for unit in stage_units.unique_by(|unit| Arc::as_ptr(&unit.config)) {
            reads.add_variables(unit);
        }
        for stage in &config.stages {
            let published = stage
                .publish
                .iter()
                .flat_map(|entry| entry.environment.iter().chain([&entry.name]));
            for setting in published
                .chain(&stage.workspace)
                .chain([&stage.config.backend])
            {
                reads.add_setting(setting);
            }
            let of_needs = stage.needs.iter().flat_map(|need| &need.of);
            let of_publish = stage.publish.iter().flat_map(|entry| &entry.when);
            for condition in of_needs.chain(&stage.when).chain(of_publish) {
                reads.add(condition);
            }
            if let Some(path) = stage.spread.as_ref().and_then(doc_path) {
                reads.spread.insert(path);
            }
        }
        for wave in &config.waves {
            reads.add_setting(&wave.credentials);
            reads.add_setting(&wave.env);
            if let Some(when) = &wave.when {
                reads.add(when);
            }
        }
        for rule in &config.rules {
            let tests = match &rule.test {
                Test::Assert(condition) => vec![condition],
                Test::Unique { value, per } => per.iter().chain([value]).collect(),
            };
            for written in tests.into_iter().chain(&rule.when) {
                reads.add(written);
            }
        }
        for derivation in config.clusters.iter().flat_map(|clusters| &clusters.derive) {
            reads.add_setting(&derivation.setting);
        }
        reads.paths.extend(
            config
                .columns
                .iter()
                .cloned()
                .chain([KeyPath::dotted("cluster.region")]),
        );
        reads
    }

    /// Whether this very path is read, or something below it. Reading all of a map above it does not count.
    pub fn names(&self, path: &KeyPath) -> bool {
        self.paths
            .range(path..)
            .next()
            .is_some_and(|read| read.starts_with(path))
    }

    fn add(&mut self, written: &WrittenTemplate) {
        for read in &written.template.reads {
            if read.path.starts("this") {
                self.paths.insert(read.path.iter().skip(1).collect());
            } else if let Some(path) = doc_path(&read.path) {
                self.paths.insert(path);
            }
        }
        if written.template.reads_name("clusters") {
            self.loops.push(written.template.source.clone());
        }
    }

    fn add_setting(&mut self, setting: &Setting) {
        for written in setting.templates() {
            self.add(written);
        }
    }

    /// Where a part of the doc is handed to a variable unchanged, the code says what is read of that part.
    fn add_variables(&mut self, unit: &Unit) {
        for (name, setting) in unit.config.vars.entries() {
            if !unit.has_unseen_code()
                && let Setting::Template(written) = setting
                && let Some(start) = written.template.path().and_then(doc_path)
                && let Some(variable) = unit.variable(name)
            {
                self.paths
                    .extend(variable.uses.iter().map(|used| start.join(used)));
            } else {
                self.add_setting(setting);
            }
        }
    }

    fn check(&self, layer: &Layer, path: &KeyPath, value: &Value, problems: &mut Vec<Problem>) {
        if self.paths.contains(path) {
            return;
        }
        let below = self
            .paths
            .range(path..)
            .take_while(|read| read.starts_with(path));
        let names: BTreeSet<&str> = below.map(|read| read[path.len()].as_str()).collect();
        for (key, inner) in value.entries() {
            if names.contains(key) {
                self.check(layer, &path.child(key), inner, problems);
            } else if !self.spread.contains(path)
                && let Some(meant) = nearest(
                    key,
                    names
                        .iter()
                        .copied()
                        .filter(|name| value.get(name).is_none()),
                )
                && !self.loops.iter().any(|source| source.contains(key))
            {
                let place = layer.source.place(&path.child(key));
                problems.push(
                    place.warning("nothing reads this key", format!("did you mean `{meant}`?")),
                );
            }
        }
    }
}
