//! The states that the team's runs spell out, by root.
//!
//! A variable that its file gives no value takes one from each folder or file that fits. `workspace select $ENV`, with
//! `-var-file=envs/$ENV.tfvars`, is a state for each of those files. Whatever is then still unknown is a blank.

use std::collections::BTreeMap;

use super::{
    entry::ProposedState,
    jobs,
    repo_scan::RepoScan,
    runs::{self, ToolRun, joined},
    scaffolding::is_scaffolding,
    scripts::{Script, ScriptKind},
    setting_files::{SettingFiles, is_loaded_by_the_tool},
    shell::{self, Matcher, TOP, Variables},
    words,
};
use crate::{
    model::path::RepoPath,
    repo::{config::BLANK, fleet::backend},
};

#[derive(Clone)]
pub struct Deployment<'a> {
    pub script: &'a Script,
    pub state: ProposedState,
    pub run: ToolRun,
    /// The run would take any such file or folder, so nothing says that this one is deployed.
    pub is_by_pattern: bool,
    /// The var files and variables that the run gives, and that the repository does not have.
    pub lost: Vec<String>,
}

/// By root.
pub type Deployments<'a> = BTreeMap<RepoPath, Vec<Deployment<'a>>>;

pub fn read<'a>(
    scan: &RepoScan<'_>,
    files: &SettingFiles,
    scripts: &'a [Script],
) -> Deployments<'a> {
    let mut by_root = Deployments::new();
    for script in scripts {
        let reader = RunReader {
            scan,
            files,
            script,
        };
        let jobs = jobs::read(script);
        let folder = script.file.parent();
        let starts = match script.kind {
            ScriptKind::Workflow => vec![RepoPath::default()],
            ScriptKind::Makefile | ScriptKind::Doc => vec![folder.clone()],
            ScriptKind::Pipeline | ScriptKind::Shell => folder.ancestors().collect(),
        };
        let runs_from = |start| runs::read(scan.reader.tree, script, &jobs, start);
        let in_roots = |start| {
            runs_from(start)
                .iter()
                .flat_map(|run| reader.in_its_folder(run))
                .collect::<Vec<_>>()
        };
        let found = starts.iter().map(in_roots).find(|found| !found.is_empty());
        let by_files = || {
            runs_from(&starts[0])
                .iter()
                .flat_map(|run| reader.in_the_root_with_its_files(run))
                .collect()
        };
        for (root, deployment) in found.unwrap_or_else(by_files) {
            by_root.entry(root).or_default().push(deployment);
        }
    }
    by_root
}

struct RunReader<'r, 'a> {
    scan: &'r RepoScan<'r>,
    files: &'r SettingFiles,
    script: &'a Script,
}

fn is_a_file(backend_argument: &str) -> bool {
    shell::assignment(backend_argument).is_none()
}

/// `values`, and what the files set that the run then loads.
fn with_sourced(run: &ToolRun, values: &Variables) -> Variables {
    let mut all = values.clone();
    for file in &run.sourced {
        if file
            .when
            .iter()
            .all(|(name, value)| values.get(name) == Some(value))
        {
            all.extend(file.sets.clone());
        }
    }
    all
}

impl<'a> RunReader<'_, 'a> {
    fn in_its_folder(&self, run: &ToolRun) -> Vec<(RepoPath, Deployment<'a>)> {
        let Some(matcher) = Matcher::new(run.folder.as_str(), ".+") else {
            return Vec::new();
        };
        let mut found = Vec::new();
        for root in self.scan.roots.keys() {
            if let Some(values) = matcher.values_in(root.as_str()) {
                // A run that fits many folders is for those that have its files.
                let is_exact = values.is_empty();
                let deployments = self.in_root(run, root, values, is_exact);
                found.extend(
                    deployments
                        .into_iter()
                        .map(|deployment| (root.clone(), deployment)),
                );
            }
        }
        found
    }

    /// For a run that does not say where it starts.
    fn in_the_root_with_its_files(&self, run: &ToolRun) -> Vec<(RepoPath, Deployment<'a>)> {
        let roots = self
            .scan
            .roots
            .keys()
            .filter(|_| !run.var_files.is_empty() || self.scan.roots.len() == 1);
        let mut fitting = roots
            .map(|root| (root, self.in_root(run, root, Variables::new(), false)))
            .filter(|(_, found)| !found.is_empty());
        match (fitting.next(), fitting.next()) {
            (Some((root, found)), None) => found
                .into_iter()
                .map(|deployment| {
                    (
                        root.clone(),
                        Deployment {
                            is_by_pattern: true,
                            ..deployment
                        },
                    )
                })
                .collect(),
            _ => Vec::new(),
        }
    }

    fn in_root(
        &self,
        run: &ToolRun,
        root: &RepoPath,
        values: Variables,
        may_lack_files: bool,
    ) -> Vec<Deployment<'a>> {
        let backend_files = run.backend.iter().flatten().filter(|word| is_a_file(word));
        let paths = backend_files
            .map(|path| (path, true))
            .chain(run.var_files.iter().map(|path| (path, false)));
        let mut choices = vec![values];
        for (path, is_for_a_backend) in paths {
            let widen = |values| {
                self.with_each_file(run, root, path, is_for_a_backend, values, may_lack_files)
            };
            choices = choices.into_iter().flat_map(widen).collect();
        }
        choices
            .iter()
            .map(|values| self.deployment(run, root, values))
            .collect()
    }

    /// `values`, with those of each file that `path` fits.
    fn with_each_file(
        &self,
        run: &ToolRun,
        root: &RepoPath,
        path: &str,
        is_for_a_backend: bool,
        values: Variables,
        may_lack_files: bool,
    ) -> Vec<Variables> {
        let tree = self.scan.reader.tree;
        let mut choices = Vec::new();
        let pattern = joined(root, &shell::expanded(path, &values)).unwrap_or_default();
        if tree.file(&pattern).is_some() {
            return vec![values];
        }
        let is_fixed = |file: &RepoPath| {
            run.var_files
                .iter()
                .any(|path| joined(root, path).as_ref() == Some(file))
        };
        let could_be_meant = |file: &RepoPath| match self.files.0.get(file) {
            Some(known) => known.is_for_a_backend == is_for_a_backend && !is_fixed(file),
            None => !pattern.name().ends_with('›') && !is_loaded_by_the_tool(self.scan, file),
        };
        let is_a_pattern = |found: &Variables| {
            found
                .values()
                .flat_map(|value| words(value))
                .any(|word| is_scaffolding(&word))
        };
        for (file, found) in shell::files_that_fit(tree, &pattern) {
            if could_be_meant(file) && !is_a_pattern(&found) {
                choices.push(values.clone().into_iter().chain(found).collect());
            }
        }
        if choices.is_empty() && may_lack_files {
            choices.push(values);
        }
        choices
    }

    fn deployment(&self, run: &ToolRun, root: &RepoPath, values: &Variables) -> Deployment<'a> {
        let is_by_pattern = !values.is_empty();
        let values = &with_sourced(run, values);
        let file = |path: &str| {
            let file = joined(root, &shell::expanded(path, values))?;
            self.scan
                .reader
                .tree
                .file(&file)
                .map(|_| file.seen_from(root))
        };
        let text = |text: &str| {
            let of_github = |name: &str| {
                name.starts_with("vars.")
                    .then(|| format!("{{{{ {name} }}}}"))
            };
            let known = shell::filled(&shell::expanded(text, values), of_github);
            shell::filled(&known, |_| Some(BLANK.into())).replace(TOP, BLANK)
        };
        let mut state = ProposedState {
            workspace: run.workspace.as_deref().map(text),
            ..ProposedState::default()
        };
        let mut lost = Vec::new();
        for path in &run.var_files {
            match file(path) {
                Some(file) => state.var_files.push(file),
                None if text(path).contains(BLANK) => state.var_files.push(BLANK.into()),
                None => lost.push(text(path)),
            }
        }
        for argument in run.backend.iter().flatten() {
            match shell::assignment(argument).map(|(name, value)| (name, text(value))) {
                None => state
                    .backend_files
                    .push(file(argument).unwrap_or(BLANK.into())),
                // The tool takes those from the environment too.
                Some((name, value))
                    if backend::is_credential(name)
                        || value.contains(BLANK) && !backend::locates(name) => {}
                Some((name, value)) => drop(state.backend.insert(name.into(), value)),
            }
        }
        let module = self.scan.module(root);
        for (name, value) in &run.vars {
            let value = text(value);
            match module.variables.get(name) {
                Some(variable)
                    if variable.sensitive
                        || value.contains(BLANK)
                        || value.starts_with(['[', '{']) && !value.starts_with("{{") =>
                {
                    lost.push(format!("var.{name}"))
                }
                Some(_) => drop(state.vars.insert(name.clone(), value)),
                None => {}
            }
        }
        if state.workspace.as_deref() == Some("default") && !module.reads_workspace {
            state.workspace = None;
        }
        Deployment {
            script: self.script,
            state,
            run: run.clone(),
            is_by_pattern,
            lost,
        }
    }
}
