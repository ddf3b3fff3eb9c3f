//! The projects of an atlantis.yaml or a digger.yml, which have much the same shape.

use itertools::Itertools;
use serde_json::Value as Json;

use super::{
    entry::{ProposedState, StackEntry},
    shell,
};
use crate::{
    model::{path::RepoPath, text::is_exact_version},
    repo::{
        config::{BLANK, Tool, pattern::Glob, yaml},
        fleet::backend,
        tree::Tree,
    },
};

const FILES: [&str; 4] = ["atlantis.yaml", "atlantis.yml", "digger.yml", "digger.yaml"];
/// Selection finds the files of these kinds by itself, and more exactly.
const CODE: [&str; 6] = [".tf", ".tf*", ".hcl", ".tfvars", ".tofu", ".tf.json"];

#[derive(Clone)]
pub struct ListedProject {
    pub file: RepoPath,
    pub folder: RepoPath,
    pub tool: Tool,
    pub version: Option<String>,
    name: Option<String>,
    workspace: Option<String>,
    /// The arguments that the project's workflow gives to `init` and `plan`.
    arguments: Vec<String>,
    watch: Vec<String>,
    depends_on: Vec<String>,
    group: i64,
    /// Atlantis plans it only when someone asks.
    pub is_manual: bool,
}

fn texts(value: &Json) -> Vec<String> {
    value
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|item| Some(item.as_str()?.to_owned()))
        .collect()
}

pub fn read(tree: &Tree, home: &RepoPath) -> Vec<ListedProject> {
    let of_file = |file: RepoPath| {
        let config: Json = yaml::parse(file.as_str(), &tree.text(&file).ok()?).ok()?;
        let projects = config["projects"]
            .as_array()?
            .iter()
            .filter_map(|project| ListedProject::new(&file, project, &config));
        Some(
            projects
                .flat_map(|project| project.in_each_folder(tree))
                .collect_vec(),
        )
    };
    FILES
        .iter()
        .find_map(|name| of_file(home.child(name)))
        .unwrap_or_default()
}

/// A doubt for each of `FILES` that exists and cannot be parsed.
pub fn unreadable(tree: &Tree, home: &RepoPath) -> Vec<String> {
    let doubt = |file: RepoPath| {
        let problem = yaml::parse(file.as_str(), &tree.text(&file).ok()?).err()?;
        Some(format!(
            "the projects of {file} are left out, with their workspaces and order: {}",
            problem.message
        ))
    };
    FILES
        .iter()
        .filter_map(|name| doubt(home.child(name)))
        .collect()
}

/// The extra arguments and the commands in the `plan` steps of the project's workflow.
fn command_lines(project: &Json, config: &Json) -> Vec<String> {
    let workflow = &config["workflows"][project["workflow"].as_str().unwrap_or("default")];
    let mut lines = Vec::new();
    for step in workflow["plan"]["steps"].as_array().into_iter().flatten() {
        lines.extend(texts(&step["init"]["extra_args"]));
        lines.extend(texts(&step["plan"]["extra_args"]));
        if let Some(command) = step["run"].as_str().or(step["run"]["command"].as_str()) {
            lines.push(command.to_owned());
        }
    }
    lines
}

/// The patterns that the project in `folder` watches, from `home`, without the patterns for code.
fn watched_patterns(project: &Json, home: &RepoPath, folder: &RepoPath) -> Vec<String> {
    let of_atlantis = texts(&project["autoplan"]["when_modified"])
        .into_iter()
        .filter(|pattern| !pattern.starts_with('!'))
        .filter_map(|pattern| folder.join(&pattern));
    let of_digger = texts(&project["include_patterns"])
        .into_iter()
        .filter_map(|pattern| home.join(&pattern));
    let patterns = of_atlantis
        .chain(of_digger)
        .map(|pattern| pattern.seen_from(home));
    patterns
        .filter(|pattern| !CODE.iter().any(|end| pattern.ends_with(end)))
        .collect()
}

impl ListedProject {
    fn new(file: &RepoPath, project: &Json, config: &Json) -> Option<Self> {
        let text = |key: &str| project[key].as_str().map(str::to_owned);
        let home = file.parent();
        let folder = home.join(project["dir"].as_str()?)?;
        let value_of_variable = |name: &str| match name {
            "WORKSPACE" => text("workspace").or(Some("default".into())),
            "PROJECT_NAME" => text("name").or(Some(String::new())),
            "DIR" => Some(".".into()),
            "REPO_REL_DIR" => Some(folder.to_string()),
            _ => None,
        };
        let words = command_lines(project, config)
            .into_iter()
            .flat_map(|line| shell::words(&shell::marked(&line)));
        let version =
            text("terraform_version").map(|version| version.trim_start_matches('v').to_owned());
        let is_tofu =
            project["opentofu"] == true || project["terraform_distribution"] == "opentofu";
        Some(Self {
            file: file.clone(),
            tool: if is_tofu { Tool::Tofu } else { Tool::Terraform },
            version: version.filter(|version| is_exact_version(version)),
            name: text("name"),
            workspace: text("workspace").filter(|name| name != "default"),
            arguments: words
                .map(|word| shell::filled(&word, value_of_variable))
                .collect(),
            watch: watched_patterns(project, &home, &folder),
            depends_on: texts(&project["depends_on"]),
            is_manual: project["autoplan"]["enabled"] == false,
            group: project["execution_order_group"]
                .as_i64()
                .unwrap_or_default(),
            folder,
        })
    }

    /// A copy of the project for each folder that it stands for, since its `dir` may be a glob.
    fn in_each_folder(self, tree: &Tree) -> Vec<Self> {
        let glob = match Glob::new(&RepoPath::default(), self.folder.as_str()) {
            Ok(glob) if glob.fixed != self.folder => glob,
            _ => return vec![self],
        };
        let folders = tree
            .under(&glob.fixed)
            .map(RepoPath::parent)
            .unique()
            .filter(|folder| glob.matches(folder));
        folders
            .map(|folder| Self {
                folder,
                ..self.clone()
            })
            .collect()
    }

    /// The project's entry, and a doubt about the arguments that could not be carried over. `add_order` adds the
    /// entry's order.
    pub fn entry(
        &self,
        tree: &Tree,
        all: &[Self],
        is_terragrunt: bool,
    ) -> (StackEntry, Option<String>) {
        let exists = |path: &str| {
            self.folder
                .join(path)
                .is_some_and(|file| tree.file(&file).is_some())
        };
        let mut entry = StackEntry {
            tool_version: self.version.clone(),
            tool: Some(self.tool),
            is_manual: self.is_manual,
            watch: self.watch.iter().cloned().collect(),
            evidence: vec![format!("a project of {}", self.file.name())],
            ..StackEntry::of(&self.folder)
        };
        let mut state = ProposedState {
            name: self.state_name(all),
            // For Terragrunt, a workspace mostly just lets Atlantis plan in parallel.
            workspace: self.workspace.clone().filter(|_| !is_terragrunt),
            ..ProposedState::default()
        };
        let mut lost = Vec::new();
        for path in shell::values_of(&self.arguments, "var-file").unique() {
            if exists(&path) {
                state.var_files.push(path);
            } else {
                lost.push(path);
            }
        }
        // Atlantis adds this file by itself.
        let of_workspace = format!(
            "env/{}.tfvars",
            self.workspace.as_deref().unwrap_or("default")
        );
        if exists(&of_workspace)
            && self.file.name().starts_with("atlantis")
            && !state.var_files.contains(&of_workspace)
        {
            state.var_files.push(of_workspace);
        }
        for word in shell::values_of(&self.arguments, "backend-config").unique() {
            match shell::assignment(&word) {
                Some((name, _)) if backend::is_credential(name) => {}
                Some((name, value)) => drop(
                    state
                        .backend
                        .insert(name.into(), shell::filled(value, |_| Some(BLANK.into()))),
                ),
                None if exists(&word) => state.backend_files.push(word),
                None => state.backend_files.push(BLANK.into()),
            }
        }
        lost.extend(shell::values_of(&self.arguments, "var").unique());
        entry.is_spelled_out = !state.var_files.is_empty();
        if is_terragrunt {
            state.name.clear();
        }
        entry.states = vec![state];
        let lost = lost.join(", ");
        if lost.is_empty() {
            return (entry, None);
        }
        let doubt = format!(
            "{} gives {} arguments that were not carried over: {lost}",
            self.file.name(),
            self.folder
        );
        (entry, Some(doubt))
    }

    /// Empty if no other project has its folder.
    fn state_name(&self, all: &[Self]) -> String {
        let siblings = all
            .iter()
            .filter(|project| project.folder == self.folder)
            .collect_vec();
        let name = if siblings.len() == 1 {
            String::new()
        } else if siblings
            .iter()
            .map(|project| &project.workspace)
            .all_unique()
        {
            self.workspace.clone().unwrap_or("default".into())
        } else {
            let position = siblings
                .iter()
                .position(|project| std::ptr::eq(*project, self))
                .unwrap_or_default();
            self.name
                .clone()
                .unwrap_or(format!("state-{}", position + 1))
        };
        name.replace([':', '/'], "-")
    }

    /// Gives `entry`, which is this project's, the order that the project has among `all`. `is_terragrunt` has no
    /// answer for a folder that is no root.
    pub fn add_order(
        &self,
        entry: &mut StackEntry,
        home: &RepoPath,
        all: &[Self],
        is_terragrunt: impl Fn(&RepoPath) -> Option<bool>,
    ) {
        let previous_group = all
            .iter()
            .map(|other| other.group)
            .filter(|group| *group < self.group)
            .max();
        for other in all {
            let is_a_dependency = other
                .name
                .as_ref()
                .is_some_and(|name| self.depends_on.contains(name));
            if (is_a_dependency || Some(other.group) == previous_group)
                && let Some(is_terragrunt) = is_terragrunt(&other.folder)
            {
                let name =
                    Some(other.state_name(all)).filter(|name| !name.is_empty() && !is_terragrunt);
                entry.follow(home, &other.folder, name.as_deref());
            }
        }
    }
}
