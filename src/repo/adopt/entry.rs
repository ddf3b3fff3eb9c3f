//! One entry of `stacks`, as `init` writes it.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{comment, list, scalar};
use crate::{
    model::{id::UnitId, path::RepoPath},
    repo::{
        config::{BLANK, Tool},
        fleet::unit::Unit,
    },
};

/// Where one state is, and what it is planned with. Files are named from the root.
#[derive(Clone, Default, PartialEq)]
pub struct ProposedState {
    /// Empty for a root's only state.
    pub name: String,
    pub var_files: Vec<String>,
    pub backend_files: Vec<String>,
    pub backend: BTreeMap<String, String>,
    pub workspace: Option<String>,
    pub vars: BTreeMap<String, String>,
}

impl ProposedState {
    pub fn address(&self) -> impl PartialEq {
        (&self.backend_files, &self.backend, &self.workspace)
    }

    pub fn has_blanks(&self) -> bool {
        self.yaml(0).contains(BLANK)
    }

    /// The state as a pattern, which makes a unit of each file that fits.
    fn as_a_pattern(&self) -> Self {
        let in_files = |files: &[String]| {
            files
                .iter()
                .map(|file| file.replace(&self.name, "{env}"))
                .collect()
        };
        let in_text = |text: &String| text.replace(&self.name, "{{ stack.env }}");
        let in_map = |map: &BTreeMap<String, String>| {
            map.iter()
                .map(|(key, text)| (key.clone(), in_text(text)))
                .collect()
        };
        Self {
            name: String::new(),
            var_files: in_files(&self.var_files),
            backend_files: in_files(&self.backend_files),
            backend: in_map(&self.backend),
            workspace: self.workspace.as_ref().map(in_text),
            vars: in_map(&self.vars),
        }
    }

    fn yaml(&self, indent: usize) -> String {
        let space = " ".repeat(indent);
        let mut text = String::new();
        for (key, files) in [
            ("var_files", &self.var_files),
            ("backend_files", &self.backend_files),
        ] {
            if !files.is_empty() {
                text += &format!("{space}{key}:{}\n", list(files, indent + 2));
            }
        }
        if let Some(name) = &self.workspace {
            text += &format!("{space}workspace: {}\n", scalar(name));
        }
        for (key, map) in [("backend", &self.backend), ("vars", &self.vars)] {
            if !map.is_empty() {
                text += &format!("{space}{key}:\n");
            }
            for (name, value) in map {
                text += &format!("{space}  {}: {}\n", scalar(name), scalar(value));
            }
        }
        text
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct StackEntry {
    pub folder: RepoPath,
    /// Whether the entry takes the folders below `folder` too.
    pub is_wildcard: bool,
    pub is_without_backend: bool,
    pub is_manual: bool,

    pub tool: Option<Tool>,
    pub tool_version: Option<String>,
    /// At least one.
    pub states: Vec<ProposedState>,
    /// Whether runs say what the states are.
    pub is_spelled_out: bool,
    /// Whether only the owner can say that each of the states is deployed.
    pub is_unsure: bool,
    /// Whether the team's runs would take a new var file for a new state.
    pub may_grow: bool,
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
            states: vec![ProposedState::default()],
            ..Self::default()
        }
    }

    /// The entry of a plain root's unit, and the position of the unit's state.
    pub fn of_unit<'a>(entries: &'a mut [Self], unit: &Unit) -> Option<(&'a mut Self, usize)> {
        let name = unit.captures.get("state").map_or("", String::as_str);
        let mut of_the_folder = entries.iter_mut().filter(|entry| entry.folder == unit.root);
        of_the_folder.find_map(|entry| {
            let position = entry.states.iter().position(|state| state.name == name)?;
            Some((entry, position))
        })
    }

    pub fn id_of(&self, state: &ProposedState, home: &RepoPath) -> UnitId {
        UnitId::new(
            [self.folder.seen_from(home), state.name.clone()]
                .iter()
                .filter(|part| !part.is_empty())
                .join(":"),
        )
    }

    /// Replaces the rows by one pattern, if they differ in their names alone.
    pub fn fold(&mut self) {
        if self.may_grow
            && self.states.len() > 1
            && let Ok(pattern) = self
                .states
                .iter()
                .map(ProposedState::as_a_pattern)
                .all_equal_value()
        {
            self.states = vec![pattern];
        }
    }

    /// Whether an entry with a wildcard would do as well.
    pub fn is_plain(&self) -> bool {
        Self {
            evidence: Vec::new(),
            is_spelled_out: false,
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
        let lists = [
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
        match &self.states[..] {
            [only] if only.name.is_empty() => text + &only.yaml(4),
            rows => {
                let row = |state: &ProposedState| {
                    format!("      - name: {}\n{}", scalar(&state.name), state.yaml(8))
                };
                text + "    states:\n" + &rows.iter().map(row).join("")
            }
        }
    }

    /// Makes this entry run after the units of `folder`, or only after that folder's unit `variant`.
    pub fn follow(&mut self, home: &RepoPath, folder: &RepoPath, variant: Option<&str>) {
        let mut path = folder.seen_from(home);
        // `after` takes a path that starts with a dot to be from the stack's own folder.
        if path.starts_with('.') && path != "." {
            path = format!("./{}", folder.seen_from(&self.folder));
        }
        let mut glob = globset::escape(&path);
        if let Some(variant) = variant {
            glob += &format!(":{variant}");
        }
        self.after.insert(glob);
    }
}
