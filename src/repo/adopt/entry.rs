//! One entry of `stacks`, as `init` writes it.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{comment, list, scalar};
use crate::{model::path::RepoPath, repo::config::Tool};

#[derive(Clone, Default, PartialEq)]
pub struct StackEntry {
    pub folder: RepoPath,
    /// Whether the entry takes the folders below `folder` too.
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
        Self {
            folder: folder.clone(),
            ..Self::default()
        }
    }

    /// Whether an entry with a wildcard would do as well.
    pub fn is_plain(&self) -> bool {
        Self {
            evidence: Vec::new(),
            ..self.clone()
        } == Self::of(&self.folder)
    }

    pub fn yaml(&self, home: &RepoPath) -> String {
        let folder = self.folder.seen_from(home);
        let path = if self.is_wildcard {
            format!("{folder}/**").replace("./**", "**")
        } else {
            folder
        };
        let mut text = String::new();
        let evidence = self.evidence.join("; ");
        if !evidence.is_empty() {
            text += &format!("  # {}\n", comment(&evidence));
        }
        text += &format!("  - path: {}\n", scalar(&path));
        if self.is_without_backend {
            text += "    without_backend: true\n";
        }
        if self.is_manual {
            text += "    manual: true\n";
        }
        if let Some(tool) = self.tool {
            text += &format!("    tool: {tool}\n");
        }
        if let Some(version) = &self.tool_version {
            text += &format!("    tool_version: \"{version}\"\n");
        }
        if let [name] = &self.workspaces[..] {
            text += &format!("    workspace: {}\n", scalar(name));
        }
        if !self.backend.is_empty() {
            text += "    backend:\n";
            for (name, value) in &self.backend {
                text += &format!("      {}: {}\n", scalar(name), scalar(value));
            }
        }
        if self.workspaces.len() > 1 {
            text += &format!("    workspace:{}\n", list(&self.workspaces, 6));
        }
        let lists = [
            ("var_files", self.var_files.iter().collect_vec()),
            ("backend_files", self.backend_files.iter().collect_vec()),
            ("after", self.after.iter().collect_vec()),
            ("watch", self.watch.iter().collect_vec()),
            ("exclude", self.exclude.iter().collect_vec()),
            ("external_vars", self.external_vars.iter().collect_vec()),
        ];
        for (key, items) in lists {
            if !items.is_empty() {
                text += &format!("    {key}:{}\n", list(&items, 6));
            }
        }
        text
    }

    /// Makes this entry run after the units of `folder`, or only after that folder's unit `variant`.
    pub fn follow(&mut self, home: &RepoPath, folder: &RepoPath, variant: Option<&str>) {
        let mut path = folder.seen_from(home);
        // `after` takes a path that starts with a dot to be from the stack's own folder.
        if path.starts_with('.') {
            path = format!("./{}", folder.seen_from(&self.folder));
        }
        let mut glob = globset::escape(&path);
        if let Some(variant) = variant {
            glob += &format!(":{variant}");
        }
        self.after.insert(glob);
    }
}
