//! Paths that are passed to a provider or a remote module, such as a chart's folder or an archive's source. The code
//! does not show whether they are read, so they count as read.

use std::collections::BTreeSet;

use super::{Eval, NoNames};
use crate::{
    model::path::RepoPath,
    repo::{
        config::Tool,
        hcl::{
            code_files::code_files,
            location::{SourceLocation, locate},
            partial::{Fields, HOLE, Partial, TOP},
            reader::Reader,
            syntax::{Body, Expr},
        },
    },
};

/// Whether an attribute's name suggests that it takes a path.
fn takes_path(name: &str) -> bool {
    let last = name.rsplit('_').next().unwrap_or(name);
    [
        "chart",
        "source",
        "context",
        "program",
        "dockerfile",
        "filename",
        "filepath",
        "repository",
        "pattern",
        "pip_requirements",
    ]
    .contains(&name)
        || [
            "path",
            "paths",
            "file",
            "files",
            "dir",
            "directory",
            "folder",
        ]
        .contains(&last)
}

/// Attributes whose paths are labels or destinations.
fn is_never_read(name: &str) -> bool {
    [
        "tags",
        "labels",
        "annotations",
        "description",
        "output_path",
    ]
    .contains(&name)
}

impl Eval<'_> {
    /// Evaluates all of a block. With `hands_over`, its values go to a provider, so the paths in them count as read.
    pub fn block(&mut self, body: &Body, hands_over: bool) {
        let outer = self.bound.len();
        if let Some(collection) = self.attribute(body, "for_each") {
            self.bind_each("each", &collection);
        }
        self.contents(body, hands_over);
        self.bound.truncate(outer);
    }

    fn contents(&mut self, body: &Body, hands_over: bool) {
        for attribute in body
            .attributes
            .iter()
            .filter(|attribute| attribute.name != "for_each")
        {
            let value = self.value(&attribute.value);
            if hands_over {
                self.note_paths_in(&attribute.name, &value);
            }
        }
        for block in &body.blocks {
            let outer = self.bound.len();
            if let Some(collection) = self.attribute(&block.body, "for_each") {
                let name = if let Some(Expr::Name(name)) = block.body.get("iterator") {
                    name
                } else {
                    block.label()
                };
                self.bind_each(
                    if block.kind == "dynamic" {
                        name
                    } else {
                        "each"
                    },
                    &collection,
                );
            }
            // What a provisioner runs is no part of a plan.
            self.contents(
                &block.body,
                hands_over && !["provisioner", "connection"].contains(&block.kind.as_str()),
            );
            self.bound.truncate(outer);
        }
    }

    pub fn note_paths_in(&self, name: &str, value: &Partial) {
        if is_never_read(name) {
            return;
        }
        match value {
            Partial::Text(text) if text.contains(TOP) => {
                // The path may hold spaces, or be one word of a command line.
                for word in text.split(|c: char| c.is_whitespace() || "\"';".contains(c)) {
                    if word.contains(TOP) {
                        self.note_path(name, word);
                    }
                }
                if text.starts_with(TOP) {
                    self.note_path(name, text);
                }
            }
            Partial::Text(text) if text.starts_with("./") || text.starts_with("../") => {
                self.note_path(name, text)
            }
            Partial::Text(text) if takes_path(name) && !text.contains(['\n', ':']) => {
                if let Some((known, _)) = text.split_once(HOLE)
                    && !known.contains('/')
                {
                    self.reader.wants_variables.set(true);
                } else if !text.is_empty() {
                    self.note_path(name, text);
                }
            }
            Partial::Unknown if takes_path(name) => self.reader.wants_variables.set(true),
            Partial::List(items) | Partial::Set(items) | Partial::OneOf(items) => {
                for item in items.iter() {
                    self.reader.nested(|| self.note_paths_in(name, item));
                }
            }
            Partial::Map(fields) => {
                for (key, item) in fields.iter() {
                    self.reader.nested(|| self.note_paths_in(key, item));
                }
            }
            _ => {}
        }
    }

    fn note_path(&self, name: &str, path: &str) {
        let path = path
            .replace("**/", "*")
            .replace(['*', '?'], &HOLE.to_string());
        let reader = self.reader;
        match locate(&path, self.folder) {
            SourceLocation::Outside => {}
            // `path.module` alone, in an attribute that takes no path, is a label or a `cd`.
            SourceLocation::Exact(folder)
                if !takes_path(name)
                    && (self.folder.below(&folder).is_some()
                        || !code_files(reader.tree, &folder, Tool::Terragrunt).is_empty()) => {}
            _ => {
                self.each_file(&format!("`{name}`"), &Partial::text(path), |found| {
                    with_neighbours(reader, found);
                    Partial::Unknown
                });
            }
        }
    }
}

/// Counts a file or folder, and the folders outside it that a chart or kustomization in it builds on.
fn with_neighbours(reader: &Reader<'_>, start: &RepoPath) {
    let mut open = vec![start.clone()];
    let mut seen = BTreeSet::new();
    while let Some(path) = open.pop() {
        if !seen.insert(path.clone()) {
            continue;
        }
        reader.content(&path);
        for (_, file) in reader.list(&path) {
            reader.content(&file);
            if ["Chart.yaml", "kustomization.yaml", "kustomization.yml"].contains(&file.name()) {
                let text = reader.tree.text(&file).unwrap_or_default();
                let words = text
                    .split(|c: char| c.is_whitespace() || "\"'[],=".contains(c))
                    .map(|word| word.trim_start_matches("file://"));
                open.extend(
                    words
                        .filter(|word| word.starts_with("../"))
                        .filter_map(|word| file.parent().join(word)),
                );
            }
        }
    }
}

/// Counts the paths among the inputs of a module that cannot be read.
pub fn note_paths_in(reader: &Reader<'_>, folder: &RepoPath, inputs: &Fields) {
    let eval = Eval::new(reader, &NoNames, folder);
    for (name, value) in inputs {
        eval.note_paths_in(name, value);
    }
}
