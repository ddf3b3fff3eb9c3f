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
    /// Each is read with all that is below it.
    paths: BTreeSet<KeyPath>,
    /// The templates that go through `clusters`, whose reads of each doc are not known as paths.
    loops: Vec<Arc<str>>,
    /// Another check covers the keys of these maps.
    spread: BTreeSet<KeyPath>,
}

pub fn problems(fleet: &Fleet, reads: &DocReads) -> Vec<Problem> {
    let mut problems = Vec::new();
    let layers = fleet.clusters.values().flat_map(|cluster| cluster.merged_files());
    for layer in layers.unique_by(|layer| &layer.source.name) {
        reads.check(layer, &KeyPath::default(), &layer.value, &mut problems);
    }
    problems
}

impl DocReads {
    pub fn of(fleet: &Fleet) -> Self {
        let (config, mut reads) = (&fleet.config, Self::default());
        let stages = fleet.units.values().filter(|unit| unit.stage.is_some());
        stages.unique_by(|unit| Arc::as_ptr(&unit.config)).for_each(|unit| reads.add_variables(unit));
        for stage in &config.stages {
            let published = stage.publish.iter().flat_map(|own| own.environment.iter().chain([&own.name]));
            let settings = published.chain(&stage.workspace).chain([&stage.config.backend]);
            let conditions = stage.needs.iter().flat_map(|need| &need.of).chain(&stage.when);
            let conditions = conditions.chain(stage.publish.iter().flat_map(|own| &own.when));
            settings.flat_map(Setting::templates).chain(conditions).for_each(|written| reads.add(written));
            reads.spread.extend(stage.spread.iter().filter_map(doc_path));
        }
        for wave in &config.waves {
            let settings = [&wave.credentials, &wave.env].into_iter().flat_map(Setting::templates);
            settings.chain(&wave.when).for_each(|written| reads.add(written));
        }
        for rule in &config.rules {
            let tests = match &rule.test {
                Test::Assert(condition) => vec![condition],
                Test::Unique { value, per } => per.iter().chain([value]).collect(),
            };
            tests.into_iter().chain(&rule.when).for_each(|written| reads.add(written));
        }
        let derivations = config.clusters.iter().flat_map(|clusters| &clusters.derive);
        derivations.flat_map(|own| own.setting.templates()).for_each(|written| reads.add(written));
        reads.paths.extend(config.columns.iter().cloned().chain([KeyPath::dotted("cluster.region")]));
        reads
    }

    /// Whether this very path is read, or something below it. Reading all of a map above it does not count.
    pub fn names(&self, path: &KeyPath) -> bool {
        self.paths.range(path..).next().is_some_and(|read| read.starts_with(path))
    }

    fn add(&mut self, written: &WrittenTemplate) {
        for read in &written.template.reads {
            let own = read.path.starts("this").then(|| read.path.iter().skip(1).collect());
            self.paths.extend(own.or_else(|| doc_path(&read.path)));
        }
        self.loops.extend(written.template.reads_name("clusters").then(|| written.template.source.clone()));
    }

    /// Where a part of the doc is handed to a variable as it is, the code says what is read of it.
    fn add_variables(&mut self, unit: &Unit) {
        for (name, setting) in unit.config.vars.entries() {
            let plain = if let Setting::Template(written) = setting { written.template.path() } else { None };
            match plain.and_then(doc_path).zip(unit.variable(name).filter(|_| !unit.has_unseen_code())) {
                Some((start, variable)) => self.paths.extend(variable.uses.iter().map(|used| start.join(used))),
                None => setting.templates().into_iter().for_each(|written| self.add(written)),
            }
        }
    }

    fn check(&self, layer: &Layer, path: &KeyPath, value: &Value, problems: &mut Vec<Problem>) {
        if self.paths.contains(path) {
            return;
        }
        let below = self.paths.range(path..).take_while(|read| read.starts_with(path));
        let names: BTreeSet<&str> = below.map(|read| read[path.len()].as_str()).collect();
        for (key, inner) in value.entries() {
            if names.contains(key) {
                self.check(layer, &path.child(key), inner, problems);
            } else if !self.spread.contains(path)
                && let Some(meant) = nearest(key, names.iter().copied().filter(|name| value.get(name).is_none()))
                && !self.loops.iter().any(|source| source.contains(key))
            {
                let place = layer.source.place(&path.child(key));
                problems.push(place.warning("nothing reads this key", format!("did you mean `{meant}`?")));
            }
        }
    }
}
