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

/// Caches a derived doc and its `let` values, by a hash of the derivations' inputs. Most changes touch none of those.
pub type Derived = Memo<Digest, Option<(Value, Value)>>;

pub struct Cluster {
    pub id: ClusterId,
    pub file: RepoPath,
    /// Incomplete if there are `problems`.
    pub doc: Value,
    pub problems: Vec<Problem>,
    /// Doc paths that a problem left without their value.
    pub unresolved: Vec<KeyPath>,
    /// The longest that any of its files or `derive` gives it. Unlike other keys, `frozen` is never overridden.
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
        let (doc, lets) = (Value::empty_map(), Value::empty_map());
        let mut cluster =
            Self { id, file, doc, problems: vec![], unresolved: vec![], freeze: None, lets, captures, layers: vec![] };
        for (key, layer) in layers {
            match layer {
                Ok(layer) => cluster.lay(key, layer),
                Err(problem) => cluster.problems.push(problem),
            }
        }
        for (name, value) in cluster.captures.iter() {
            cluster.doc.set(&["cluster".into(), name.clone()], Value::text(value.as_str()));
        }
        if cluster.problems.is_empty() {
            cluster.derive_all(config, derived);
        } else {
            cluster.unresolved.push(KeyPath::default());
        }
        let layers = cluster.merged_files().map(|layer| &layer.value);
        cluster.freeze = freeze::longest(layers.chain([&cluster.doc]).filter_map(Freeze::of_doc));
        cluster
    }

    fn lay(&mut self, key: Option<String>, layer: Arc<Layer>) {
        match (&key, &layer.value) {
            (Some(key), Value::Null) => self.doc.set(std::slice::from_ref(key), Value::empty_map()),
            (Some(key), value) => self.doc.set(std::slice::from_ref(key), value.clone()),
            (None, Value::Null) => {}
            (None, value @ Value::Map(_)) => self.doc.merge(value),
            (None, other) => {
                let message = format!("holds {}, where a map of settings belongs", other.kind());
                self.problems.push(Place::line(&layer.source.name, 1).error(message, "write it as `key: value` lines"));
            }
        }
        self.layers.push((key, layer));
    }

    fn derive_all(&mut self, config: &Clusters, derived: &Derived) {
        let Some(keys) = &config.derive_keys else {
            return config.derive.iter().for_each(|derivation| self.derive(derivation));
        };
        let mut inputs = Hasher::default();
        inputs.add(config.digest);
        keys.iter()
            .filter_map(|key| Some((key, self.doc.get(key)?)))
            .for_each(|(key, value)| value.feed(inputs.add(key)));
        let mut is_own = false;
        let made = derived.get(inputs.finish(), || {
            is_own = true;
            config.derive.iter().for_each(|derivation| self.derive(derivation));
            self.unresolved.is_empty().then(|| (self.doc.clone(), self.lets.clone()))
        });
        match made {
            _ if is_own => {}
            Some((doc, lets)) => {
                let values = keys.iter().filter_map(|key| Some((key, doc.get(key)?)));
                values.for_each(|(key, value)| self.doc.set(std::slice::from_ref(key), value.clone()));
                self.lets = lets;
            }
            // Failures are not cached, since each problem must name this cluster's own files.
            None => config.derive.iter().for_each(|derivation| self.derive(derivation)),
        }
    }

    fn derive(&mut self, derivation: &Derivation) {
        let Derivation { target, setting, .. } = derivation;
        let rendered = setting.render(&self.scope());
        let problem = match rendered {
            Ok(None) => return,
            Ok(Some(value)) if value.size().bytes > MAX_DERIVED_BYTES || value.size().depth > MAX_DEPTH => {
                let message =
                    format!("`{target}` grows past the limit of {} MiB or {MAX_DEPTH} levels", MAX_DERIVED_BYTES >> 20);
                Some(derivation.place().error(message, "derive less").about(&self.id))
            }
            Ok(Some(value)) if target.starts("let") => return self.lets.set(&target[1..], value),
            Ok(Some(value)) => return self.doc.set(target, value),
            Err(failure) => {
                // One cause gets one message, not another for each value that builds on it.
                let mut reads = failure.written.template.reads.iter();
                let follows = reads.any(|read| self.unresolved.iter().any(|failed| read.path.starts_with(failed)));
                (!follows).then(|| self.blame(failure))
            }
        };
        self.problems.extend(problem);
        self.unresolved.push(target.clone());
    }

    /// The doc's value at `path`, or a `let` value if `path` starts with `let`.
    pub fn value(&self, path: &KeyPath) -> Option<&Value> {
        if path.starts("let") { self.lets.at(&path[1..]) } else { self.doc.at(path) }
    }

    fn scope(&self) -> Scope {
        Scope::of(Some(&self.doc)).with("let", self.lets.clone())
    }

    /// Reports a template's failure in the file that is most likely at fault.
    pub fn blame(&self, failure: RenderFailure<'_>) -> Problem {
        let at = &failure.written.at;
        let Some(key) = &failure.error.key else { return failure.problem().about(&self.id) };
        let message = match failure.error.message.strip_suffix("is not set") {
            Some(_) => format!("{}, and {} reads it", failure.error.message, at.place()),
            None => failure.error.message.clone(),
        };
        self.place(key).error(message, failure.error.fix.clone()).about(&self.id)
    }

    /// The file that sets `path`, else the one in which it belongs.
    pub fn place(&self, path: &KeyPath) -> Place {
        let included = || self.files().find(|(key, _)| key.is_some_and(|key| path.starts(key)));
        let own = || self.files().find(|(_, layer)| layer.source.name == self.file.as_str());
        match self.setter(path) {
            Some((layer, key)) => layer.source.place(&key),
            None => match included().or_else(own) {
                Some((key, layer)) => layer.source.place(&path.iter().skip(key.iter().count()).collect()),
                None => Place { key: path.clone(), ..Place::file(&self.file) },
            },
        }
    }

    /// The text of the cluster's own file, without any defaults.
    pub fn own_text(&self) -> Option<&str> {
        self.files()
            .find(|(_, layer)| layer.source.name == self.file.as_str())
            .map(|(_, layer)| layer.source.text.as_str())
    }

    /// Its own file and its defaults.
    pub fn merged_files(&self) -> impl Iterator<Item = &Layer> {
        self.files().filter(|(key, _)| key.is_none()).map(|(_, layer)| layer)
    }

    /// From the highest layer to the lowest.
    fn files(&self) -> impl Iterator<Item = (Option<&str>, &Layer)> {
        self.layers.iter().rev().map(|(key, layer)| (key.as_deref(), &**layer))
    }

    /// Each file's own value at `path`, with the path inside that file, from the highest layer down.
    pub fn written_at<'a>(&'a self, path: &KeyPath) -> impl Iterator<Item = (&'a Layer, KeyPath, Option<&'a Value>)> {
        self.files().filter(|(key, _)| key.is_none_or(|key| path.starts(key))).map(|(key, layer)| {
            let inner: KeyPath = path.iter().skip(key.iter().count()).collect();
            let value = layer.value.at(&inner);
            (layer, inner, value)
        })
    }

    fn setter(&self, path: &KeyPath) -> Option<(&Layer, KeyPath)> {
        self.written_at(path).find(|(.., value)| value.is_some()).map(|(layer, key, _)| (layer, key))
    }

    pub fn origin<'a>(&'a self, path: &KeyPath, config: &'a Clusters) -> Option<ValueOrigin<'a>> {
        let written = self.written_at(path).find(|(.., value)| value.is_some());
        let derived = config.derive.iter().rfind(|derivation| path.starts_with(&derivation.target));
        match (derived, written) {
            _ if matches!(&**path, [top, name] if top == "cluster" && self.captures.contains_key(name)) => {
                Some(ValueOrigin::Path)
            }
            (Some(_), Some((layer, key, value))) if value == self.doc.at(path) => Some(ValueOrigin::File(layer, key)),
            (Some(derivation), _) => Some(ValueOrigin::Derived(derivation)),
            (None, written) => written.map(|(layer, key, _)| ValueOrigin::File(layer, key)),
        }
    }

    /// Where a person would change `path`. For a derived value, that is the first of its inputs that the cluster's
    /// files set.
    pub fn place_to_edit(&self, path: &KeyPath, config: &Clusters) -> Place {
        let mut paths = vec![path.clone()];
        for derivation in config.derive.iter().rev() {
            if paths.iter().any(|path| path.starts_with(&derivation.target)) {
                paths.extend(derivation.reads());
            }
        }
        let own =
            |path: &&KeyPath| matches!(self.origin(path, config), Some(ValueOrigin::File(_, key)) if key == **path);
        let Some(found) = paths.iter().find(own) else { return self.place(path) };
        // `networking | dig('slot')` reads all of `networking`. The last key of `path` shows which part was meant.
        let named = path.last().map(|name| found.child(name)).filter(|named| self.setter(named).is_some());
        self.place(named.as_ref().unwrap_or(found))
    }
}

/// The doc's top-level keys that `derivations` read or write. `None` if one reads the whole doc.
pub fn keys_touched(derivations: &[Derivation]) -> Option<Vec<String>> {
    let reads = derivations
        .iter()
        .flat_map(|derivation| derivation.setting.templates())
        .flat_map(|written| &written.template.reads);
    let read = reads.map(|read| read.path.get(usize::from(read.path.starts("doc"))));
    let keys: Option<BTreeSet<&String>> =
        read.chain(derivations.iter().map(|derivation| derivation.target.first())).collect();
    Some(keys?.into_iter().cloned().collect())
}

impl Derivation {
    pub fn place(&self) -> Place {
        let whole = || self.at.source.place(&self.at.key.join(&self.target));
        self.setting.templates().first().map_or_else(whole, |written| written.at.place())
    }

    /// The doc paths and `let` values that it reads.
    pub fn reads(&self) -> Vec<KeyPath> {
        let reads = self.setting.templates().into_iter().flat_map(|written| &written.template.reads);
        reads
            .filter_map(|read| if read.path.starts("let") { Some(read.path.clone()) } else { doc_path(&read.path) })
            .collect()
    }
}
