//! Follows a job's commands, to see with which folder, backend, workspace and var files each plan or apply is run.
//!
//! What a job calls is not followed, be it a script, a target of make or another workflow. A file that it loads with
//! `source` is read for its variables alone.

use std::{collections::BTreeMap, sync::LazyLock};

use itertools::Itertools;
use regex::Regex;

use super::{
    jobs::{ScriptJob, ScriptStep},
    scripts::{Script, ScriptKind},
    shell::{self, TOP, UNKNOWN, Variables},
};
use crate::{model::path::RepoPath, repo::tree::Tree};

const COMMANDS: [&str; 4] = ["init", "workspace", "plan", "apply"];

/// One plan or apply. Any part of it may hold variables.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct ToolRun {
    pub folder: RepoPath,
    /// Each is a file, or `NAME=VALUE`. `None` if the job has no `init`.
    pub backend: Option<Vec<String>>,
    pub workspace: Option<String>,
    pub var_files: Vec<String>,
    pub vars: Vec<(String, String)>,
    pub applies: bool,
    /// It only creates or selects its workspace.
    pub only_names_a_workspace: bool,
    pub env: Variables,
    pub sourced: Vec<SourcedFile>,
}

/// One of the files that `source envs/$ENV.sh` may load.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SourcedFile {
    /// The values that make the path this file's.
    pub when: Variables,
    pub sets: Variables,
}

/// What a job has told the tool about one folder, with `init` or with `workspace`.
#[derive(Default)]
struct Told<T> {
    value: Option<T>,
    is_used: bool,
    /// It was told two things with no run between. So they are branches, and either may hold.
    is_in_doubt: bool,
}

impl<T: Clone + PartialEq> Told<T> {
    fn set(&mut self, value: T) {
        self.is_in_doubt |= !self.is_used && self.value.as_ref().is_some_and(|old| *old != value);
        self.value = Some(value);
        self.is_used = false;
    }

    fn take(&mut self, unknown: T) -> Option<T> {
        self.is_used = true;
        if self.is_in_doubt {
            Some(unknown)
        } else {
            self.value.clone()
        }
    }
}

struct Shell<'a> {
    tree: &'a Tree,
    script: &'a Script,
    start: &'a RepoPath,
    variables: Variables,
    /// The last is the current one. `None` is outside the repository.
    folders: Vec<Option<RepoPath>>,
    /// How many conditions and loops the current command is in.
    depth: usize,
    told: BTreeMap<RepoPath, (Told<Vec<String>>, Told<String>)>,
    sourced: Vec<SourcedFile>,
    runs: Vec<ToolRun>,
}

/// `start` is the folder in which the script is taken to be started.
pub fn read(tree: &Tree, script: &Script, jobs: &[ScriptJob], start: &RepoPath) -> Vec<ToolRun> {
    let mut runs = Vec::new();
    let mut backends = Vec::new();
    let mut workspaces = Vec::new();
    for job in jobs {
        let mut shell = Shell {
            tree,
            script,
            start,
            variables: job.variables.clone(),
            folders: Vec::new(),
            depth: 0,
            told: BTreeMap::new(),
            sourced: Vec::new(),
            runs: Vec::new(),
        };
        for step in &job.steps {
            shell.run_step(step);
        }
        runs.extend(shell.runs);
        for (folder, (mut backend, mut workspace)) in shell.told {
            backends.extend(
                backend
                    .take(vec![UNKNOWN.into()])
                    .map(|backend| (folder.clone(), backend)),
            );
            workspaces.extend(workspace.take(UNKNOWN.into()).map(|name| (folder, name)));
        }
    }
    // A workflow's jobs share no folder. Elsewhere, `init` is often a job of its own.
    if script.kind != ScriptKind::Workflow {
        for run in &mut runs {
            run.backend = run
                .backend
                .take()
                .or(only(&backends, &run.folder, vec![UNKNOWN.into()]));
            run.workspace = run
                .workspace
                .take()
                .or(only(&workspaces, &run.folder, UNKNOWN.into()));
        }
    }
    runs.into_iter().unique().collect()
}

/// What all jobs tell the tool about `folder`, or `unknown` if they differ.
fn only<T: Clone + PartialEq>(told: &[(RepoPath, T)], folder: &RepoPath, unknown: T) -> Option<T> {
    let values = told
        .iter()
        .filter(|(other, _)| other == folder)
        .map(|(_, value)| value.clone());
    values.reduce(|first, second| {
        if first == second {
            first
        } else {
            unknown.clone()
        }
    })
}

/// `path` may start from the top of the repository.
pub fn joined(folder: &RepoPath, path: &str) -> Option<RepoPath> {
    match path.strip_prefix(TOP) {
        Some(rest) => RepoPath::default().join(rest.trim_start_matches('/')),
        None => folder.join(path),
    }
}

fn is_the_tool(word: &str) -> bool {
    let name = word.rsplit('/').next().unwrap_or(word).to_lowercase();
    ["terraform", "tofu", "terragrunt", "terraform.exe"]
        .contains(&name.split(':').next().unwrap_or_default())
        || shell::variables(&name).any(|name| {
            ["terraform", "tofu", "tf"]
                .iter()
                .any(|start| name.starts_with(start))
        })
}

impl Shell<'_> {
    fn run_step(&mut self, step: &ScriptStep) {
        let outer = step
            .variables
            .keys()
            .map(|name| (name, self.variables.get(name).cloned()))
            .collect_vec();
        for (name, value) in &step.variables {
            self.variables
                .insert(name.clone(), shell::expanded(value, &self.variables));
        }
        self.folders = vec![joined(
            self.start,
            &shell::expanded(&step.folder, &self.variables),
        )];
        self.depth = step.is_conditional.into();
        for line in &shell::lines(&step.text) {
            let folders = self.folders.clone();
            let is_a_doc = self.script.kind == ScriptKind::Doc;
            let line = line
                .split_once("$ ")
                .filter(|_| is_a_doc)
                .map_or(line.as_str(), |(_prompt, rest)| rest)
                .trim();
            self.run_line(line, &step.id);
            if line.starts_with('(') && line.contains(')') {
                self.folders = folders;
            }
        }
        for (name, value) in outer {
            self.set(name, value);
        }
    }

    fn set(&mut self, name: &str, value: Option<String>) {
        for file in &mut self.sourced {
            file.sets.remove(name);
        }
        match value {
            Some(value) => self.variables.insert(name.to_owned(), value),
            None => self.variables.remove(name),
        };
    }

    fn run_line(&mut self, line: &str, step_id: &str) {
        static OWN_FOLDER: LazyLock<Option<Regex>> = LazyLock::new(|| {
            Regex::new(r#"\$\( *(cd +(-\S* +)*"?)?\$?\(? *dirname [^)]*(\$\{?0|BASH_SOURCE)[^)]*\)([^)&;]*(&&|;)[^)]*\))?"#).ok()
        });
        if line.starts_with('#') {
            return;
        }
        let own_folder = |found: &regex::Captures<'_>| {
            format!(
                "{TOP}/{}{}",
                self.script.file.parent().as_str(),
                "/..".repeat(found[0].matches("/..").count())
            )
        };
        let line = OWN_FOLDER
            .as_ref()
            .map_or(line.into(), |regex| regex.replace_all(line, own_folder));
        let line = shell::marked(&line);
        let commands = line
            .split(['&', '|', ';', '(', ')'])
            .filter(|command| !command.trim().is_empty());
        let is_guarded =
            line.contains("||") || line.starts_with(['[', '*']) || line.starts_with("test ");
        self.depth += usize::from(is_guarded);
        for command in commands {
            self.run_command(&shell::words(&shell::expanded(command, &self.variables)));
        }
        let outputs = format!("steps.{step_id}.outputs.");
        for (file, prefix) in [("GITHUB_ENV", ""), ("GITHUB_OUTPUT", &outputs)] {
            if line.contains(file) {
                let words = shell::words(&line);
                for (name, value) in words.iter().filter_map(|word| shell::assignment(word)) {
                    let value = shell::expanded(value, &self.variables);
                    self.assign(&format!("{prefix}{name}"), &value);
                }
            }
        }
        self.depth = self.depth.saturating_sub(is_guarded.into());
    }

    fn assign(&mut self, name: &str, value: &str) {
        let is_sure = self.depth == 0 && !value.contains(['$', '`']) && !value.ends_with('=');
        let is_read_by_the_tool = name == "TF_WORKSPACE";
        let unknown = is_read_by_the_tool.then(|| UNKNOWN.to_owned());
        // One variable that stands for another still ties a file's name to a state's.
        self.set(name, is_sure.then(|| value.to_owned()).or(unknown));
    }

    fn run_command(&mut self, words: &[String]) {
        let is_a_keyword = |word: &&String| {
            ["then", "else", "do", "{", "export", "local", "readonly"].contains(&word.as_str())
        };
        let words = &words[words.iter().take_while(is_a_keyword).count()..];
        let assignments = words
            .iter()
            .map_while(|word| shell::assignment(word))
            .collect_vec();
        for (name, value) in &assignments {
            self.assign(name, value);
        }
        let words = &words[assignments.len()..];
        match words.first().map_or("", String::as_str) {
            "if" | "case" | "while" => self.depth += 1,
            "for" | "read" => {
                self.depth += usize::from(words[0] == "for");
                for name in &words[1..] {
                    self.set(name, None);
                }
            }
            "fi" | "esac" | "done" => self.depth = self.depth.saturating_sub(1),
            "cd" | "pushd" | "popd" => self.change_folder(words.get(1).map_or("-", String::as_str)),
            "source" | "." if words.len() > 1 => self.source(&words[1]),
            "echo" | "printf" => return,
            _ => {}
        }
        let most = if self.script.kind == ScriptKind::Doc {
            1
        } else {
            words.len()
        };
        for position in words.iter().take(most).positions(|word| is_the_tool(word)) {
            self.run_tool(&words[position + 1..]);
        }
    }

    fn source(&mut self, path: &str) {
        let folder = self.folders.last().and_then(Option::as_ref);
        let Some(pattern) = folder.and_then(|folder| joined(folder, path)) else {
            return;
        };
        let mut sourced = Vec::new();
        for (file, when) in shell::files_that_fit(self.tree, &pattern) {
            let assigned = shell::assigned_in(&self.tree.text(file).unwrap_or_default());
            let mut sets = Variables::new();
            for (name, value) in assigned {
                // It is set, but to what depends on the file.
                self.set(&name, Some(format!("‹{name}›")));
                match value.filter(|_| self.depth == 0) {
                    Some(value) if when.is_empty() => self.assign(&name, &value),
                    Some(value) => drop(sets.insert(name, value)),
                    None => {}
                }
            }
            sourced.push(SourcedFile { when, sets });
        }
        self.sourced.extend(sourced);
    }

    fn change_folder(&mut self, path: &str) {
        if path == "-" {
            self.folders
                .truncate(self.folders.len().saturating_sub(1).max(1));
            return;
        }
        let from = |folder: &RepoPath| joined(folder, path);
        let next = self
            .folders
            .last()
            .and_then(|folder| from(folder.as_ref()?));
        // Each example of a doc may start afresh, in a clone that has any name.
        if self.script.kind == ScriptKind::Doc && !shell::has_variables(path) {
            let choices = [next, from(self.start), from(&RepoPath::default())];
            self.folders.push(
                choices
                    .into_iter()
                    .flatten()
                    .find(|folder| self.tree.is_folder(folder))
                    .or(Some(self.start.clone())),
            );
        } else {
            self.folders.push(next);
        }
    }

    fn run_tool(&mut self, words: &[String]) {
        let Some(position) = words.iter().position(|word| {
            !word.starts_with('-') && !["run", "run-all"].contains(&word.as_str())
        }) else {
            return;
        };
        let has_var_files = shell::values_of(words, "var-file").next().is_some();
        let command = match words[position].as_str() {
            command if COMMANDS.contains(&command) => command,
            command if shell::has_variables(command) && has_var_files => "apply",
            _ => return,
        };
        let flags = ["chdir", "working-dir", "terragrunt-working-dir"];
        let mut chdir = flags
            .iter()
            .find_map(|flag| shell::values_of(words, flag).next())
            .unwrap_or(".".into());
        if words
            .iter()
            .any(|word| word == "run-all" || word == "--all")
        {
            chdir += "/‹unit›";
        }
        let Some(folder) = self
            .folders
            .last()
            .and_then(|folder| joined(folder.as_ref()?, &chdir))
        else {
            return;
        };
        let from_env = ["TF_CLI_ARGS".to_owned(), format!("TF_CLI_ARGS_{command}")]
            .map(|name| shell::words(&self.value(&name).unwrap_or_default()));
        let arguments = [&from_env.concat(), &words[position + 1..]].concat();
        let (backend, workspace) = self.told.entry(folder.clone()).or_default();
        match command {
            "init" if arguments.iter().any(|word| word == "-backend=false") => {}
            "init" => backend.set(shell::values_of(&arguments, "backend-config").collect()),
            "workspace" => {
                if let [verb, name, ..] = arguments
                    .iter()
                    .filter(|word| !word.starts_with('-'))
                    .collect_vec()[..]
                    && ["select", "new"].contains(&verb.as_str())
                {
                    workspace.set(name.clone());
                    // Workspaces are often created one after the other, and then one is selected.
                    workspace.is_used |= verb == "new";
                    self.runs.push(ToolRun {
                        folder,
                        workspace: Some(name.clone()),
                        only_names_a_workspace: true,
                        ..ToolRun::default()
                    });
                }
            }
            _ if arguments.iter().any(|word| word == "-destroy") => {}
            _ => self.plan(folder, &arguments, command == "apply"),
        }
    }

    fn value(&self, name: &str) -> Option<String> {
        Some(shell::expanded(self.variables.get(name)?, &self.variables))
    }

    fn plan(&mut self, folder: RepoPath, arguments: &[String], applies: bool) {
        let var_files = shell::values_of(arguments, "var-file").collect_vec();
        let given = shell::values_of(arguments, "var").collect_vec();
        let names_a_saved_plan = arguments
            .iter()
            .any(|word| !word.starts_with(['-', '>']) && !word.starts_with("2>"));
        if applies && var_files.is_empty() && given.is_empty() && names_a_saved_plan {
            if let Some(planned) = self
                .runs
                .iter_mut()
                .rfind(|run| run.folder == folder && !run.only_names_a_workspace)
            {
                planned.applies = true;
            }
            return;
        }
        let mut vars: Variables = self
            .variables
            .keys()
            .filter_map(|name| Some((name.strip_prefix("TF_VAR_")?.to_owned(), self.value(name)?)))
            .collect();
        vars.extend(
            given
                .iter()
                .filter_map(|word| shell::assignment(word))
                .map(|(name, value)| (name.into(), value.into())),
        );
        let from_env = self.value("TF_WORKSPACE").filter(|name| !name.is_empty());
        let (backend, workspace) = self.told.entry(folder.clone()).or_default();
        self.runs.push(ToolRun {
            backend: backend.take(vec![UNKNOWN.into()]),
            workspace: from_env.or(workspace.take(UNKNOWN.into())),
            folder,
            var_files,
            vars: vars.into_iter().collect(),
            applies,
            only_names_a_workspace: false,
            sourced: self.sourced.clone(),
            env: self
                .variables
                .keys()
                .filter_map(|name| Some((name.clone(), self.value(name)?)))
                .collect(),
        });
    }
}
