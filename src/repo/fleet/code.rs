//! The code behind a unit, analysed once however many units share it.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    model::{digest::Digest, memo::Memo, path::RepoPath, problem::Problem},
    repo::{
        config::{Config, Tool, pattern::Glob},
        hcl::{
            CodeCache, SourceLocation,
            code_files::code_files,
            module::Module,
            note_paths_in,
            partial::{Fields, HOLE, Partial, TOP},
            pins,
            reader::Reader,
            reads::Reads,
            terraform::{self, Assignments, LOCK_FILE, Root},
            terragrunt::{self, TerragruntSettings},
            version_files,
        },
        tree::Tree,
    },
};

#[derive(Default)]
pub struct Code {
    pub reads: Vec<Arc<Reads>>,
    /// `None` when the root module is remote, or could be one of several.
    pub module: Option<Arc<Module>>,
    /// The folders of the Terraform code that runs.
    pub sources: Vec<RepoPath>,
    pub auto_variables: Assignments,
    /// One set for each of `sources`.
    pub resource_types: Vec<Arc<BTreeSet<String>>>,
    pub reads_remote_state: bool,
    /// Whether `init` needs variables.
    pub evaluates_early: bool,
    pub reads_workspace: bool,
    /// Whether a remote module is on a branch or in a range of versions, so that two downloads may differ.
    pub has_unpinned_modules: bool,
    pub wants_variables: bool,
    pub problems: Vec<Problem>,
    pub terragrunt: Option<TerragruntSettings>,
}

pub struct Analyser<'a> {
    pub tree: &'a Tree,
    pub config: &'a Config,
    cache: &'a CodeCache,
    roots: Memo<(RepoPath, Tool), Arc<Root>>,
    codes: Memo<(RepoPath, Tool, Option<Digest>), Arc<Code>>,
    watched: Memo<(RepoPath, String), Arc<Reads>>,
    version_files: Memo<(RepoPath, Tool), Arc<Reads>>,
    wrappers: Memo<usize, Arc<Reads>>,
    ignored: Memo<(Digest, RepoPath, Vec<String>), SplitReads>,
    nothing: Arc<Reads>,
}

type SplitReads = (Arc<Reads>, Arc<Reads>);

impl<'a> Analyser<'a> {
    pub fn new(tree: &'a Tree, cache: &'a CodeCache, config: &'a Config) -> Self {
        Self {
            tree,
            config,
            cache,
            roots: Memo::default(),
            codes: Memo::default(),
            watched: Memo::default(),
            version_files: Memo::default(),
            wrappers: Memo::default(),
            ignored: Memo::default(),
            nothing: Arc::default(),
        }
    }

    pub fn reader(&self) -> Reader<'a> {
        Reader::new(self.tree, self.cache)
    }

    /// Analyses `folder` with every variable unknown.
    pub fn code(&self, folder: &RepoPath, tool: Tool) -> Arc<Code> {
        self.codes.get((folder.clone(), tool, None), || {
            Arc::new(self.analyse(folder, tool, None))
        })
    }

    /// Analyses `folder` with one unit's variables. `key` is a hash of their values, for the cache.
    pub fn code_with(
        &self,
        folder: &RepoPath,
        tool: Tool,
        key: Digest,
        variables: impl FnOnce() -> Fields,
    ) -> Arc<Code> {
        self.codes.get((folder.clone(), tool, Some(key)), || {
            Arc::new(self.analyse(folder, tool, Some(&variables())))
        })
    }

    fn analyse(&self, folder: &RepoPath, tool: Tool, variables: Option<&Fields>) -> Code {
        if tool == Tool::Terragrunt
            && let Some(file) = terragrunt::config_file(self.tree, folder)
        {
            return self.terragrunt(folder, &file, variables);
        }
        let mut code = Code::default();
        if variables.is_some() {
            code.add(
                folder,
                &terraform::analyse(self.reader(), folder, tool, variables),
            );
        } else {
            code.add(folder, &self.root(folder, tool));
        }
        code
    }

    fn root(&self, folder: &RepoPath, tool: Tool) -> Arc<Root> {
        self.roots.get((folder.clone(), tool), || {
            Arc::new(terraform::analyse(self.reader(), folder, tool, None))
        })
    }

    fn terragrunt(&self, unit: &RepoPath, file: &RepoPath, variables: Option<&Fields>) -> Code {
        let reader = self.reader();
        let settings = terragrunt::read(&reader, unit, file);
        let mut code = Code::default();
        let source = settings.source.clone().unwrap_or(Partial::Null);
        let choices = source.choices();
        for choice in choices {
            let location = match choice {
                Partial::Null => Some(SourceLocation::Exact(unit.clone())),
                other => terragrunt::source_location(other, unit),
            };
            match location {
                Some(SourceLocation::Exact(folder)) => code.add(
                    &folder,
                    &self.source_root(&folder, unit, &settings, variables),
                ),
                Some(SourceLocation::Somewhere { folder, .. }) => {
                    reader.through(
                        &format!("a source that is not known, so all of {folder} counts"),
                        || reader.folder(&folder, |_| true),
                    );
                }
                // `get_env` may name another source, but the environment is no part of a fingerprint.
                None if !is_remote(choice)
                    && choices.iter().all(|other| other.exact().is_none()) =>
                {
                    reader.everything("a source that is not known")
                }
                _ => {
                    code.has_unpinned_modules |= !pins::is_pinned(&choice.spelled(), "");
                    self.remote_source(&reader, unit, &settings)
                }
            }
        }
        if choices.len() > 1 {
            code.module = None;
        }
        for folder in [unit].into_iter().chain(&code.sources) {
            terragrunt::read_arguments(&reader, &settings, folder);
            terragrunt::read_generated(&reader, &settings, folder);
        }
        reader.content(&unit.child(LOCK_FILE));
        code.auto_variables
            .extend(terraform::auto_variables(&reader, unit));
        let (reads, problems) = reader.finish();
        code.reads.insert(0, reads);
        code.problems.extend(problems);
        code.wants_variables &= variables.is_none();
        Code {
            terragrunt: Some(settings),
            ..code
        }
    }

    /// Analyses a Terragrunt unit's source module. Units that cannot change what the module reads share one analysis.
    fn source_root(
        &self,
        folder: &RepoPath,
        unit: &RepoPath,
        settings: &TerragruntSettings,
        variables: Option<&Fields>,
    ) -> Arc<Root> {
        let shared = self.root(folder, Tool::Terragrunt);
        let adds_code = folder != unit && !code_files(self.tree, unit, Tool::Terragrunt).is_empty();
        let hands_paths = settings.inputs.values().any(|input| holds_path(input, 8));
        if !(shared.names_files || shared.wants_variables || adds_code || hands_paths) {
            return shared;
        }
        let mut given = settings.inputs.clone();
        let has_unknown_inputs =
            settings.has_other_inputs || given.keys().any(|name| name.contains(HOLE));
        if has_unknown_inputs {
            for (name, variable) in &shared.module.variables {
                let known = given.remove(name.as_str()).or(variable.default.clone());
                given.insert(
                    name.as_str().into(),
                    Partial::one_of(known.into_iter().chain([Partial::Unknown])),
                );
            }
        }
        let mut reader = self.reader();
        if folder != unit {
            reader.overlay = Some((folder.clone(), unit.clone()));
        }
        // Terragrunt passes `inputs` as `TF_VAR_` variables, which every var file overrides.
        for name in terraform::auto_variables(&reader, folder).keys() {
            given.remove(name.as_str());
        }
        if let Some(variables) = variables {
            given.extend(variables.clone());
        }
        Arc::new(terraform::analyse(
            reader,
            folder,
            Tool::Terragrunt,
            Some(&given),
        ))
    }

    /// A remote module may read any file that Terragrunt copies beside it, and any path in its inputs.
    fn remote_source(&self, reader: &Reader<'_>, unit: &RepoPath, settings: &TerragruntSettings) {
        let in_other_unit = |name: &str| {
            let mut folders = unit
                .child(name)
                .parent()
                .ancestors()
                .take_while(|folder| folder != unit);
            folders.any(|folder| terragrunt::config_file(self.tree, &folder).is_some())
        };
        reader.folder(unit, |name| {
            !name.starts_with('.') && !name.ends_with(".md") && !in_other_unit(name)
        });
        reader.through("inputs", || note_paths_in(reader, unit, &settings.inputs));
    }

    /// The files that pick the tool's version, and those that the wrapper names.
    pub fn version_files(&self, folder: &RepoPath, tool: Tool) -> Arc<Reads> {
        self.version_files.get((folder.clone(), tool), || {
            // A folder that pins no version uses its parent's result, which thousands of stacks can share.
            if !folder.is_top() && !version_files::may_pin_version(self.tree, folder) {
                return self.version_files(&folder.parent(), tool);
            }
            let reader = self.reader();
            version_files::count(&reader, folder, tool);
            self.read_files_of(&self.config.wrapper, &reader);
            reader.finish().0
        })
    }

    /// The files that the wrapper of the wave at `position` names, if that wave has a wrapper of its own.
    pub fn files_of_wrapper(&self, position: usize) -> Arc<Reads> {
        self.wrappers.get(position, || {
            let reader = self.reader();
            if let Some(wrapper) = &self.config.waves[position].wrapper {
                self.read_files_of(wrapper, &reader);
            }
            reader.finish().0
        })
    }

    fn read_files_of(&self, wrapper: &[String], reader: &Reader<'_>) {
        for file in wrapper
            .iter()
            .flat_map(|word| word.split('='))
            .filter_map(|word| self.config.home.join(word))
        {
            reader.through("the wrapper", || reader.content(&file));
        }
    }

    /// The files that match one of `patterns`, from fleetrun.yaml or from `root`, and the others.
    pub fn split_ignored(
        &self,
        reads: Arc<Reads>,
        root: &RepoPath,
        patterns: &[String],
    ) -> SplitReads {
        if patterns.is_empty() {
            return (self.nothing.clone(), reads);
        }
        self.ignored
            .get((reads.digest, root.clone(), patterns.to_vec()), || {
                let globs = itertools::iproduct!([&self.config.home, root], patterns);
                let globs: Vec<Glob> = globs
                    .filter_map(|(from, pattern)| Glob::new(from, pattern).ok())
                    .collect();
                let (ignored, others) = reads
                    .files
                    .clone()
                    .into_iter()
                    .partition(|(file, _)| globs.iter().any(|glob| glob.covers(file)));
                (Arc::new(Reads::new(ignored)), Arc::new(Reads::new(others)))
            })
    }

    pub fn watched(&self, from: &RepoPath, pattern: &str) -> Arc<Reads> {
        self.watched.get((from.clone(), pattern.to_owned()), || {
            let reader = self.reader();
            if let Ok(glob) = Glob::new(from, pattern) {
                reader.through(&format!("`watch: {pattern}`"), || {
                    reader.content(&glob.fixed);
                    reader.folder(&glob.fixed, |name| glob.covers(&glob.fixed.child(name)));
                });
            }
            reader.finish().0
        })
    }
}

impl Code {
    fn add(&mut self, folder: &RepoPath, root: &Root) {
        self.reads.push(root.reads.clone());
        self.module = Some(root.module.clone())
            .filter(|module| !module.files.is_empty() && module.problems.is_empty());
        self.sources.push(folder.clone());
        self.auto_variables.extend(root.auto_variables.clone());
        self.resource_types.push(root.resource_types.clone());
        self.reads_remote_state |= root.reads_remote_state;
        self.reads_workspace |= root.reads_workspace;
        self.has_unpinned_modules |= root.has_unpinned_modules;
        self.evaluates_early |= root.evaluates_early;
        self.wants_variables |= root.wants_variables;
        self.problems.extend(root.problems.iter().cloned());
    }
}

/// Whether a source is clearly not a local folder, even if part of it is unknown.
fn is_remote(source: &Partial) -> bool {
    matches!(source, Partial::Text(text) if !text.starts_with(HOLE) || text.contains("?ref=") || text.contains("?version="))
}

fn holds_path(value: &Partial, depth: usize) -> bool {
    match value {
        Partial::Text(text) => {
            text.contains(TOP) || text.starts_with("./") || text.starts_with("../")
        }
        Partial::List(items) | Partial::Set(items) | Partial::OneOf(items) => {
            depth > 0 && items.iter().any(|item| holds_path(item, depth - 1))
        }
        Partial::Map(fields) => {
            depth > 0 && fields.values().any(|item| holds_path(item, depth - 1))
        }
        _ => false,
    }
}
