//! The order of Terramate's stacks.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{entry::StackEntry, environments, survey::RepoScan};
use crate::{
    model::path::RepoPath,
    repo::hcl::syntax::{Body, Expr},
};

pub struct TerramateStacks(BTreeMap<RepoPath, Body>);

fn texts<'a>(stack: &'a Body, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let items = if let Some(Expr::List(items)) = stack.get(key) { items.as_slice() } else { &[] };
    items.iter().filter_map(|item| if let Expr::Text(text) = item { Some(text.as_str()) } else { None })
}

fn path_from(folder: &RepoPath, path: &str) -> Option<RepoPath> {
    path.strip_prefix('/').map_or_else(|| folder.join(path), |path| RepoPath::default().join(path))
}

impl TerramateStacks {
    pub fn read(survey: &RepoScan<'_>) -> Self {
        let files = survey.files().filter(|file| file.name().ends_with(".tm.hcl") || file.name().ends_with(".tm"));
        let stack = |file: &RepoPath| {
            Some((file.parent(), survey.reader.parse(file).ok()?.blocks_of("stack").next()?.body.clone()))
        };
        Self(files.filter_map(stack).collect())
    }

    /// Whether an item of the `key` of the stack in `folder` stands for `other`. A path covers the stacks below it. Of
    /// tags, those joined by `:` must all be there, and `,` gives a choice.
    fn names(&self, folder: &RepoPath, key: &str, other: &RepoPath) -> bool {
        texts(&self.0[folder], key).any(|item| match item.strip_prefix("tag:") {
            // Every environment has the same tags, and an earlier one cannot wait for a later one.
            Some(_) if key == "after" && environments::is_earlier(folder, other) => false,
            Some(query) => {
                query.split(',').any(|all| all.split(':').all(|tag| texts(&self.0[other], "tags").contains(&tag)))
            }
            None => path_from(folder, item).is_some_and(|path| other.ancestors().contains(&path)),
        })
    }

    pub fn add_to(&self, entry: &mut StackEntry, survey: &RepoScan<'_>) {
        let folder = entry.folder.clone();
        let Some(own) = self.0.get(&folder) else { return };
        let is_a_root =
            |other: &RepoPath| *other != folder && survey.roots.contains_key(other) && self.0.contains_key(other);
        let parent = folder.ancestors().find(is_a_root);
        let is_earlier = |other: &&RepoPath| {
            let is_named = self.names(&folder, "after", other) || self.names(other, "before", &folder);
            is_a_root(other) && is_named && other.below(&folder).is_none()
        };
        self.0.keys().filter(is_earlier).chain(&parent).for_each(|other| entry.follow(survey.home, other, None));
        entry.watch.extend(
            texts(own, "watch").filter_map(|path| path_from(&folder, path)).map(|file| file.seen_from(survey.home)),
        );
        entry.evidence.push("a stack of Terramate".into());
    }
}
