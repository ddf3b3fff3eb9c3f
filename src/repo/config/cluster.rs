//! One cluster: its layers merged and derived into a doc, and the way back from a value to its file.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    Clusters, Derivation,
    freeze::{self, Freeze},
    pattern::Captures,
    setting::RenderFailure,
    source::SourceFile,
    template::{Scope, doc_path},
    yaml::MAX_DEPTH,
};
use crate::model::{
    digest::{Digest, Hasher},
    id::ClusterId,
    key::KeyPath,
    memo::Memo,
    path::RepoPath,
    problem::{Place, Problem},
    value::Value,
};

const MAX_DERIVED_BYTES: usize = 32 << 20;

/// A YAML file that goes into docs.
pub struct Layer {
    pub source: Arc<SourceFile>,
    pub value: Value,
}

/// A loaded layer. The key is the doc key under which an `include` file goes, and `None` for a file that is merged.
pub type Placed = (Option<String>, Result<Arc<Layer>, Problem>);

/// Caches a derived doc and its `let` values, by a hash of the derivations' inputs. Most changes touch no such input.
pub type Derived = Memo<Digest, Option<(Value, Value)>>;

pub struct Cluster {
    pub id: ClusterId,
    pub file: RepoPath,
    /// Incomplete if there are `problems`.
    pub doc: Value,
    pub problems: Vec<Problem>,
    /// Doc paths that a problem left without their value.
    pub unresolved: Vec<KeyPath>,
    /// The longest freeze that any of the cluster's files or `derive` sets. Unlike other keys, `frozen` is never
    /// overridden.
    pub freeze: Option<Freeze>,
    lets: Value,
    pub captures: Arc<Captures>,
    /// From the lowest precedence to the highest, each with its `include` key if it has one.
    layers: Vec<(Option<String>, Arc<Layer>)>,
}

/// Where a value of the doc comes from.
pub enum ValueOrigin<'a> {
    File(&'a Layer, KeyPath),
    Path,
    Derived(&'a Derivation),
}

impl Cluster {
    pub fn new(
        id: ClusterId,
        file: RepoPath,
        captures: Arc<Captures>,
        layers: Vec<Placed>,
        config: &Clusters,
        derived: &Derived,
    ) -> Self {
        let mut cluster = Self {
            id,
            file,
            doc: Value::empty_map(),
            problems: Vec::new(),
            unresolved: Vec::new(),
            freeze: None,
            lets: Value::empty_map(),
            captures,
            layers: Vec::new(),
        };
        for (key, layer) in layers {
            match layer {
                Ok(layer) => cluster.add_layer(key, layer),
                Err(problem) => cluster.problems.push(problem),
            }
        }
        for (name, value) in cluster.captures.iter() {
            cluster.doc.set(
                &["cluster".into(), name.clone()],
                Value::text(value.as_str()),
            );
        }
        if cluster.problems.is_empty() {
            cluster.derive_with_cache(config, derived);
        } else {
            cluster.unresolved.push(KeyPath::default());
        }
        let layers = cluster.merged_files().map(|layer| &layer.value);
        cluster.freeze = freeze::longest(layers.chain([&cluster.doc]).filter_map(Freeze::of_doc));
        cluster
    }

    fn add_layer(&mut self, key: Option<String>, layer: Arc<Layer>) {
        match (&key, &layer.value) {
            (Some(key), Value::Null) => self.doc.set(std::slice::from_ref(key), Value::empty_map()),
            (Some(key), value) => self.doc.set(std::slice::from_ref(key), value.clone()),
            (None, Value::Null) => {}
            (None, value @ Value::Map(_)) => self.doc.merge(value),
            (None, other) => {
                let message = format!("holds {}, where a map of settings belongs", other.kind());
                self.problems.push(
                    Place::line(&layer.source.name, 1)
                        .error(message, "write it as `key: value` lines"),
                );
            }
        }
        self.layers.push((key, layer));
    }

    fn derive_with_cache(&mut self, config: &Clusters, cache: &Derived) {
        let Some(keys) = &config.derive_keys else {
            self.derive_all(config);
            return;
        };
        let mut inputs = Hasher::default();
        inputs.add(config.digest);
        for key in keys {
            if let Some(value) = self.doc.get(key) {
                value.feed(inputs.add(key));
            }
        }
        let mut was_derived_here = false;
        let cached = cache.get(inputs.finish(), || {
            was_derived_here = true;
            self.derive_all(config);
            self.unresolved
                .is_empty()
                .then(|| (self.doc.clone(), self.lets.clone()))
        });
        if was_derived_here {
            return;
        }
        let Some((doc, lets)) = cached else {
            // Failures are not cached, since each problem must name this cluster's own files.
            self.derive_all(config);
            return;
        };
        for key in keys {
            if let Some(value) = doc.get(key) {
                self.doc.set(std::slice::from_ref(key), value.clone());
            }
        }
        self.lets = lets;
    }

    fn derive_all(&mut self, config: &Clusters) {
        for derivation in &config.derive {
            self.derive(derivation);
        }
    }

    fn derive(&mut self, derivation: &Derivation) {
        let Derivation {
            target, setting, ..
        } = derivation;
        let rendered = setting.render(&self.scope());
        match rendered {
            Ok(None) => {}
            Ok(Some(value))
                if value.size().bytes > MAX_DERIVED_BYTES || value.size().depth > MAX_DEPTH =>
            {
                let message = format!(
                    "`{target}` grows past the limit of {} MiB or {MAX_DEPTH} levels",
                    MAX_DERIVED_BYTES >> 20
                );
                self.problems.push(
                    derivation
                        .place()
                        .error(message, "derive less")
                        .about(&self.id),
                );
                self.unresolved.push(target.clone());
            }
            Ok(Some(value)) if target.starts("let") => self.lets.set(&target[1..], value),
            Ok(Some(value)) => self.doc.set(target, value),
            Err(failure) => {
                // One cause gets one message, not another for each value that builds on the failed value.
                let reads = &failure.written.template.reads;
                let follows_a_failure = reads.iter().any(|read| {
                    self.unresolved
                        .iter()
                        .any(|failed| read.path.starts_with(failed))
                });
                if !follows_a_failure {
                    self.problems.push(self.blame(failure));
                }
                self.unresolved.push(target.clone());
            }
        }
    }

    /// The doc's value at `path`, or a `let` value if `path` starts with `let`.
    pub fn value(&self, path: &KeyPath) -> Option<&Value> {
        if path.starts("let") {
            self.lets.at(&path[1..])
        } else {
            self.doc.at(path)
        }
    }

    fn scope(&self) -> Scope {
        Scope::of(Some(&self.doc)).with("let", self.lets.clone())
    }

    /// Reports a template's failure in the file that is most likely at fault.
    pub fn blame(&self, failure: RenderFailure<'_>) -> Problem {
        let at = &failure.written.at;
        let Some(key) = &failure.error.key else {
            return failure.problem().about(&self.id);
        };
        let message = if failure.error.message.ends_with("is not set") {
            format!("{}, and {} reads it", failure.error.message, at.place())
        } else {
            failure.error.message.clone()
        };
        self.place(key)
            .error(message, failure.error.fix.clone())
            .about(&self.id)
    }

    /// The file that sets `path`, or else the file in which `path` belongs.
    pub fn place(&self, path: &KeyPath) -> Place {
        if let Some((layer, key)) = self.setter(path) {
            return layer.source.place(&key);
        }
        let included = self
            .files()
            .find(|(key, _)| key.is_some_and(|key| path.starts(key)));
        match included.or_else(|| self.cluster_file()) {
            Some((key, layer)) => layer.source.place(&path_in_file(path, key)),
            None => Place {
                key: path.clone(),
                ..Place::file(&self.file)
            },
        }
    }

    /// The text of the cluster's own file, without any defaults.
    pub fn file_text(&self) -> Option<&str> {
        self.cluster_file()
            .map(|(_, layer)| layer.source.text.as_str())
    }

    /// The entry of `files` for the file that defines the cluster.
    fn cluster_file(&self) -> Option<(Option<&str>, &Layer)> {
        self.files()
            .find(|(_, layer)| layer.source.name == self.file.as_str())
    }

    /// The cluster's own file and its defaults files.
    pub fn merged_files(&self) -> impl Iterator<Item = &Layer> {
        self.files()
            .filter(|(key, _)| key.is_none())
            .map(|(_, layer)| layer)
    }

    /// From the highest layer to the lowest.
    fn files(&self) -> impl Iterator<Item = (Option<&str>, &Layer)> {
        self.layers
            .iter()
            .rev()
            .map(|(key, layer)| (key.as_deref(), &**layer))
    }

    /// Each file's own value at `path`, with the path inside that file, from the highest layer down.
    pub fn written_at<'a>(
        &'a self,
        path: &KeyPath,
    ) -> impl Iterator<Item = (&'a Layer, KeyPath, Option<&'a Value>)> {
        self.files()
            .filter(|(key, _)| key.is_none_or(|key| path.starts(key)))
            .map(|(key, layer)| {
                let inner = path_in_file(path, key);
                let value = layer.value.at(&inner);
                (layer, inner, value)
            })
    }

    fn setter(&self, path: &KeyPath) -> Option<(&Layer, KeyPath)> {
        self.written_at(path)
            .find(|(.., value)| value.is_some())
            .map(|(layer, key, _)| (layer, key))
    }

    pub fn origin<'a>(&'a self, path: &KeyPath, config: &'a Clusters) -> Option<ValueOrigin<'a>> {
        if matches!(&**path, [top, name] if top == "cluster" && self.captures.contains_key(name)) {
            return Some(ValueOrigin::Path);
        }
        let written = self.written_at(path).find(|(.., value)| value.is_some());
        let derived = config
            .derive
            .iter()
            .rfind(|derivation| path.starts_with(&derivation.target));
        match (derived, written) {
            (Some(_), Some((layer, key, value))) if value == self.doc.at(path) => {
                Some(ValueOrigin::File(layer, key))
            }
            (Some(derivation), _) => Some(ValueOrigin::Derived(derivation)),
            (None, written) => written.map(|(layer, key, _)| ValueOrigin::File(layer, key)),
        }
    }

    /// Where a person would change `path`. For a derived value, that is the first of its inputs that the cluster's
    /// files set.
    pub fn place_to_edit(&self, path: &KeyPath, config: &Clusters) -> Place {
        let mut paths = vec![path.clone()];
        for derivation in config.derive.iter().rev() {
            if paths
                .iter()
                .any(|path| path.starts_with(&derivation.target))
            {
                paths.extend(derivation.reads());
            }
        }
        let is_set_in_a_merged_file = |path: &&KeyPath| matches!(self.origin(path, config), Some(ValueOrigin::File(_, key)) if key == **path);
        let Some(found) = paths.iter().find(is_set_in_a_merged_file) else {
            return self.place(path);
        };
        // `networking | dig('slot')` reads all of `networking`. The last key of `path` shows which part was meant.
        let named = path
            .last()
            .map(|name| found.child(name))
            .filter(|named| self.setter(named).is_some());
        self.place(named.as_ref().unwrap_or(found))
    }
}

/// Where a doc path is in a layer's file. An `include` file's content starts below its key.
fn path_in_file(path: &KeyPath, include_key: Option<&str>) -> KeyPath {
    path.iter()
        .skip(usize::from(include_key.is_some()))
        .collect()
}

/// The doc's top-level keys that `derivations` read or write. `None` if a derivation reads the whole doc.
pub fn keys_touched(derivations: &[Derivation]) -> Option<Vec<String>> {
    let mut keys = BTreeSet::new();
    for derivation in derivations {
        for read in derivation
            .setting
            .templates()
            .into_iter()
            .flat_map(|written| &written.template.reads)
        {
            let key = if read.path.starts("doc") {
                read.path.get(1)
            } else {
                read.path.first()
            };
            keys.insert(key?);
        }
        keys.insert(derivation.target.first()?);
    }
    Some(keys.into_iter().cloned().collect())
}

impl Derivation {
    pub fn place(&self) -> Place {
        match self.setting.templates().first() {
            Some(written) => written.at.place(),
            None => self.at.source.place(&self.at.key.join(&self.target)),
        }
    }

    /// The doc paths and `let` values that the derivation reads.
    pub fn reads(&self) -> Vec<KeyPath> {
        let reads = self
            .setting
            .templates()
            .into_iter()
            .flat_map(|written| &written.template.reads);
        reads
            .filter_map(|read| {
                if read.path.starts("let") {
                    Some(read.path.clone())
                } else {
                    doc_path(&read.path)
                }
            })
            .collect()
    }
}
