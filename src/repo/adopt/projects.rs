//! The projects of an atlantis.yaml or a digger.yml, which have much the same shape.

use itertools::Itertools;
use serde_json::Value as Json;

use super::{entry::StackEntry, scripts};
use crate::{
    model::{path::RepoPath, text::is_exact_version},
    repo::{
        config::{Tool, pattern::Glob, yaml},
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
    /// Those of its workflow's `init` and `plan`.
    arguments: Vec<String>,
    watch: Vec<String>,
    depends_on: Vec<String>,
    group: i64,
}

fn texts(value: &Json) -> Vec<String> {
    value.as_array().into_iter().flatten().filter_map(|item| Some(item.as_str()?.to_owned())).collect()
}

pub fn read(tree: &Tree, home: &RepoPath) -> Vec<ListedProject> {
    let of_file = |file: RepoPath| {
        let config: Json = yaml::parse(file.as_str(), &tree.text(&file).ok()?).ok()?;
        let projects = config["projects"].as_array()?.iter().filter_map(|own| ListedProject::new(&file, own, &config));
        Some(projects.flat_map(|project| project.in_each_folder(tree)).collect_vec())
    };
    FILES.iter().find_map(|name| of_file(home.child(name))).unwrap_or_default()
}

/// A doubt for each of these files that is there and cannot be read.
pub fn unreadable(tree: &Tree, home: &RepoPath) -> Vec<String> {
    let doubt = |file: RepoPath| {
        let problem = yaml::parse(file.as_str(), &tree.text(&file).ok()?).err()?;
        Some(format!("the projects of {file} are left out, with their workspaces and order: {}", problem.message))
    };
    FILES.iter().filter_map(|name| doubt(home.child(name))).collect()
}

impl ListedProject {
    fn new(file: &RepoPath, own: &Json, config: &Json) -> Option<Self> {
        let text = |key: &str| own[key].as_str().map(str::to_owned);
        let folder = file.parent().join(own["dir"].as_str()?)?;
        let steps = config["workflows"][own["workflow"].as_str().unwrap_or("default")]["plan"]["steps"].as_array();
        let arguments = steps.into_iter().flatten().flat_map(|step| {
            let extra = ["init", "plan"].iter().flat_map(|name| texts(&step[name]["extra_args"]));
            extra.chain(step["run"].as_str().or(step["run"]["command"].as_str()).map(str::to_owned)).collect_vec()
        });
        let value = |name: &str| match name {
            "WORKSPACE" => text("workspace").unwrap_or("default".into()),
            "PROJECT_NAME" => text("name").unwrap_or_default(),
            "DIR" => ".".into(),
            "REPO_REL_DIR" => folder.to_string(),
            _ => format!("‹{name}›"),
        };
        let near = texts(&own["autoplan"]["when_modified"]).into_iter().filter(|pattern| !pattern.starts_with('!'));
        let far = texts(&own["include_patterns"]).into_iter().filter_map(|pattern| file.parent().join(&pattern));
        let watch = near
            .filter_map(|pattern| folder.join(&pattern))
            .chain(far)
            .map(|pattern| pattern.seen_from(&file.parent()));
        let is_tofu = own["opentofu"] == true || own["terraform_distribution"] == "opentofu";
        Some(Self {
            file: file.clone(),
            tool: if is_tofu { Tool::Tofu } else { Tool::Terraform },
            version: text("terraform_version")
                .map(|own| own.trim_start_matches('v').to_owned())
                .filter(|own| is_exact_version(own)),
            name: text("name"),
            workspace: text("workspace").filter(|name| name != "default"),
            arguments: arguments
                .flat_map(|line| scripts::split(&line))
                .map(|word| scripts::filled(&word, value))
                .collect(),
            watch: watch.filter(|pattern| !CODE.iter().any(|end| pattern.ends_with(end))).collect(),
            depends_on: texts(&own["depends_on"]),
            group: own["execution_order_group"].as_i64().unwrap_or_default(),
            folder,
        })
    }

    /// `dir` may be a glob.
    fn in_each_folder(self, tree: &Tree) -> Vec<Self> {
        let Some(glob) =
            Glob::new(&RepoPath::default(), self.folder.as_str()).ok().filter(|glob| glob.fixed != self.folder)
        else {
            return vec![self];
        };
        let folders = tree.under(&glob.fixed).map(RepoPath::parent).unique().filter(|folder| glob.matches(folder));
        folders.map(|folder| Self { folder, ..self.clone() }).collect()
    }

    /// With what could not be carried over. Its order is added by `add_order`.
    pub fn entry(&self, tree: &Tree, is_terragrunt: bool) -> (StackEntry, Option<String>) {
        let exists = |path: &String| self.folder.join(path).is_some_and(|file| tree.file(&file).is_some());
        let (var_files, lost): (Vec<_>, Vec<_>) =
            scripts::values_of(&self.arguments, "var-file").unique().partition(exists);
        let (backend_files, settings): (Vec<_>, Vec<_>) =
            scripts::values_of(&self.arguments, "backend-config").unique().partition(exists);
        let (settings, open): (Vec<_>, Vec<_>) =
            settings.into_iter().partition(|word| word.contains('=') && !word.contains('‹'));
        // Atlantis adds this file by itself.
        let own = Some(format!("env/{}.tfvars", self.workspace.as_deref().unwrap_or("default")));
        let own =
            own.filter(|path| exists(path) && self.file.name().starts_with("atlantis") && !var_files.contains(path));
        // For Terragrunt, a workspace mostly just lets Atlantis plan in parallel.
        let (workspace, watch) =
            (self.workspace.clone().filter(|_| !is_terragrunt), self.watch.iter().cloned().collect());
        let entry = StackEntry {
            workspaces: workspace.into_iter().collect(),
            var_files: var_files.into_iter().chain(own).collect(),
            backend_files,
            backend: settings
                .iter()
                .filter_map(|word| word.split_once('='))
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            tool_version: self.version.clone(),
            tool: Some(self.tool),
            watch,
            evidence: vec![format!("a project of {}", self.file.name())],
            ..StackEntry::of(&self.folder)
        };
        let lost = lost
            .iter()
            .chain(&open)
            .chain(self.arguments.iter().filter(|word| word.split('=').next() == Some("-var")))
            .join(", ");
        (
            entry,
            (!lost.is_empty()).then(|| {
                format!("{} gives {} arguments that were not carried over: {lost}", self.file.name(), self.folder)
            }),
        )
    }

    /// Gives `entry`, which is this project's, the order that it has among `all`.
    pub fn add_order(&self, entry: &mut StackEntry, home: &RepoPath, all: &[Self]) {
        let group = all.iter().map(|other| other.group).filter(|group| *group < self.group).max();
        let is_named = |other: &Self| other.name.as_ref().is_some_and(|name| self.depends_on.contains(name));
        for other in all.iter().filter(|other| is_named(other) || Some(other.group) == group) {
            let has_siblings = all.iter().filter(|own| own.folder == other.folder).count() > 1;
            entry.follow(home, &other.folder, other.workspace.as_deref().filter(|_| has_siblings));
        }
    }
}
