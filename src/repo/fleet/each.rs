//! The files that a stage's `each` matches. Each makes one unit.

use std::sync::Arc;

use itertools::Itertools;

use crate::{
    model::{
        id::{StageName, UnitId},
        path::RepoPath,
        problem::{Place, Problem},
        value::Value,
    },
    repo::{
        config::{
            Stage,
            cluster::Layer,
            discover,
            pattern::{Captures, Pattern},
        },
        tree::Tree,
    },
};

pub struct EachFile {
    /// What the file's path captured, which tells the file from the stage's other files.
    pub name: Arc<str>,
    pub path: RepoPath,
    pub captures: Captures,
    /// `None` if the file cannot be read.
    pub layer: Option<Arc<Layer>>,
}

impl EachFile {
    pub fn unit_id(&self, stage: &StageName) -> UnitId {
        UnitId::new(format!("{stage}:{}", self.name))
    }

    pub fn doc(&self) -> Value {
        self.layer
            .iter()
            .map(|layer| layer.value.clone())
            .find(|doc| !doc.is_null())
            .unwrap_or_else(Value::empty_map)
    }

    /// What templates see as `each`.
    pub fn value(&self) -> Value {
        let captures = self
            .captures
            .iter()
            .map(|(name, value)| (name.as_str(), Value::text(value.as_str())));
        Value::map(captures.chain([("doc", self.doc())]))
    }
}

/// As with clusters, a name that starts with `_` is left out.
fn matched(pattern: &Pattern, path: &RepoPath) -> Option<EachFile> {
    let captures = pattern.captures(path)?;
    if captures.values().any(|name| name.starts_with('_')) {
        return None;
    }
    let name = pattern
        .names()
        .filter_map(|name| captures.get(name))
        .join("/")
        .into();
    Some(EachFile {
        name,
        path: path.clone(),
        captures,
        layer: None,
    })
}

/// The files that would match if their letter case and extension were right, each as it would then be found.
pub fn misnamed<'a>(
    tree: &'a Tree,
    pattern: &'a Pattern,
) -> impl Iterator<Item = (&'a RepoPath, EachFile)> {
    let others = tree
        .under(&pattern.fixed)
        .filter(|path| pattern.captures(path).is_none());
    others.filter_map(|path| {
        Some((
            path,
            discover::spellings(path).find_map(|meant| matched(pattern, &meant))?,
        ))
    })
}

/// Empty for a stage without `each`.
pub fn files(
    tree: &Tree,
    stage: &Stage,
    cache: &discover::ClusterCache,
    problems: &mut Vec<Problem>,
) -> Vec<Arc<EachFile>> {
    let Some(pattern) = &stage.each else {
        return Vec::new();
    };
    let mut files = Vec::new();
    for mut file in tree
        .under(&pattern.fixed)
        .filter_map(|path| matched(pattern, path))
    {
        let digest = tree.file(&file.path).and_then(|real| tree.digest(&real));
        match cache.layer(tree, &file.path, digest) {
            Ok(layer) => file.layer = Some(layer),
            Err(problem) => problems.push(problem),
        }
        files.push(Arc::new(file));
    }
    for (path, meant) in misnamed(tree, pattern) {
        problems.push(Place::file(path).warning(
            "this file is not read",
            format!("call it {}", meant.path.name()),
        ));
    }
    if files.is_empty() {
        problems.push(
            stage
                .config
                .at
                .child("each")
                .place()
                .warning("no file matches", "add one, or correct the path"),
        );
    }
    files
}
