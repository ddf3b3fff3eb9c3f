//! One entry of `stacks`, as `init` writes it.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{comment, list, scalar};
use crate::{model::path::RepoPath, repo::config::Tool};

#[derive(Clone, Default, PartialEq)]
pub struct StackEntry {
    pub folder: RepoPath,
    /// Whether it takes the folders below `folder` too.
    pub is_wildcard: bool,
    pub is_without_backend: bool,
    pub is_manual: bool,
    pub tool: Option<Tool>,
    pub tool_version: Option<String>,
    pub workspaces: Vec<String>,
    pub var_files: Vec<String>,
    pub backend_files: Vec<String>,
    pub backend: Vec<(String, String)>,
    pub after: BTreeSet<String>,
    pub watch: BTreeSet<String>,
    pub exclude: BTreeSet<String>,
    pub external_vars: BTreeSet<String>,
    pub evidence: Vec<String>,
}

impl StackEntry {
    pub fn of(folder: &RepoPath) -> Self {
        Self { folder: folder.clone(), ..Self::default() }
    }

    /// Whether an entry with a wildcard would do as well.
    pub fn is_plain(&self) -> bool {
        Self { evidence: Vec::new(), ..self.clone() } == Self::of(&self.folder)
    }

    pub fn yaml(&self, home: &RepoPath) -> String {
        let folder = self.folder.seen_from(home);
        let path = if self.is_wildcard { format!("{folder}/**").replace("./**", "**") } else { folder };
        let texts = |set: &BTreeSet<String>| set.iter().cloned().collect_vec();
        let lists = [
            ("workspace", if self.workspaces.len() > 1 { self.workspaces.clone() } else { Vec::new() }),
            ("var_files", self.var_files.clone()),
            ("backend_files", self.backend_files.clone()),
            ("after", texts(&self.after)),
            ("watch", texts(&self.watch)),
            ("exclude", texts(&self.exclude)),
            ("external_vars", texts(&self.external_vars)),
        ];
        let backend = self.backend.iter().map(|(name, value)| format!("\n      {}: {}", scalar(name), scalar(value)));
        let keys = [
            self.is_without_backend.then(|| "without_backend: true".to_owned()),
            self.is_manual.then(|| "manual: true".to_owned()),
            self.tool.map(|tool| format!("tool: {tool}")),
            self.tool_version.as_ref().map(|version| format!("tool_version: \"{version}\"")),
            self.workspaces.iter().exactly_one().ok().map(|name| format!("workspace: {}", scalar(name))),
            (!self.backend.is_empty()).then(|| format!("backend:{}", backend.collect::<String>())),
        ];
        let lists =
            lists.iter().filter(|(_, items)| !items.is_empty()).map(|(key, items)| format!("{key}:{}", list(items, 6)));
        let why =
            Some(self.evidence.join("; ")).filter(|why| !why.is_empty()).map(|why| format!("  # {}\n", comment(&why)));
        let keys = keys.into_iter().flatten().chain(lists).map(|line| format!("    {line}\n")).join("");
        format!("{}  - path: {}\n{keys}", why.unwrap_or_default(), scalar(&path))
    }

    /// Makes it run after the units of `folder`, or only after its unit `variant`.
    pub fn follow(&mut self, home: &RepoPath, folder: &RepoPath, variant: Option<&str>) {
        // `after` takes a path that starts with a dot to be from the stack's own folder.
        let from_home = Some(folder.seen_from(home)).filter(|path| !path.starts_with('.'));
        let path = globset::escape(&from_home.unwrap_or_else(|| format!("./{}", folder.seen_from(&self.folder))));
        self.after.insert(variant.map_or(path.clone(), |variant| format!("{path}:{variant}")));
    }
}
