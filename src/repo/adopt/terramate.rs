//! The order of Terramate's stacks.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{entry::StackEntry, environments, repo_scan::RepoScan};
use crate::{
    model::path::RepoPath,
    repo::hcl::syntax::{Body, Expr},
};

pub struct TerramateStacks(BTreeMap<RepoPath, Body>);

fn texts<'a>(stack: &'a Body, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let items = if let Some(Expr::List(items)) = stack.get(key) {
        items.as_slice()
    } else {
        &[]
    };
    items.iter().filter_map(|item| {
        if let Expr::Text(text) = item {
            Some(text.as_str())
        } else {
            None
        }
    })
}

fn path_from(folder: &RepoPath, path: &str) -> Option<RepoPath> {
    match path.strip_prefix('/') {
        Some(from_top) => RepoPath::default().join(from_top),
        None => folder.join(path),
    }
}

impl TerramateStacks {
    pub fn read(scan: &RepoScan<'_>) -> Self {
        let files = scan
            .files()
            .filter(|file| file.name().ends_with(".tm.hcl") || file.name().ends_with(".tm"));
        let stack = |file: &RepoPath| {
            Some((
                file.parent(),
                scan.reader
                    .parse(file)
                    .ok()?
                    .blocks_of("stack")
                    .next()?
                    .body
                    .clone(),
            ))
        };
        Self(files.filter_map(stack).collect())
    }

    /// Whether the stack in `folder` names the stack in `other` in its list `key`. A path covers the stacks below it.
    /// Tags that are joined by `:` must all be there, and `,` gives a choice.
    fn names(&self, folder: &RepoPath, key: &str, other: &RepoPath) -> bool {
        texts(&self.0[folder], key).any(|item| match item.strip_prefix("tag:") {
            // Every environment has the same tags, and an earlier one cannot wait for a later one.
            Some(_) if key == "after" && environments::is_earlier(folder, other) => false,
            Some(query) => query.split(',').any(|all| {
                all.split(':')
                    .all(|tag| texts(&self.0[other], "tags").contains(&tag))
            }),
            None => path_from(folder, item).is_some_and(|path| other.ancestors().contains(&path)),
        })
    }

    pub fn add_to(&self, entry: &mut StackEntry, scan: &RepoScan<'_>) {
        let folder = entry.folder.clone();
        let Some(stack) = self.0.get(&folder) else {
            return;
        };
        let is_another_root = |other: &RepoPath| {
            *other != folder && scan.roots.contains_key(other) && self.0.contains_key(other)
        };
        for other in self.0.keys() {
            let is_named =
                self.names(&folder, "after", other) || self.names(other, "before", &folder);
            if is_named && is_another_root(other) && other.below(&folder).is_none() {
                entry.follow(scan.home, other, None);
            }
        }
        if let Some(parent) = folder.ancestors().find(is_another_root) {
            entry.follow(scan.home, &parent, None);
        }
        entry.watch.extend(
            texts(stack, "watch")
                .filter_map(|path| path_from(&folder, path))
                .map(|file| file.seen_from(scan.home)),
        );
        entry.evidence.push("a stack of Terramate".into());
    }
}
