//! What a Terragrunt unit's config reads and depends on. `run_cmd` is never run: its result is unknown.

mod names;

use std::{cell::RefCell, sync::Arc};

use super::{
    eval::{Eval, Lazy, Names, NoNames},
    location::{Location, locate},
    partial::{Fields, HOLE, Partial, TOP},
    reader::Reader,
    syntax::{Block, Body},
    terraform,
};
use crate::{
    model::{output::OutputNames, path::RepoPath, problem::Place},
    repo::{config::Tool, tree::Tree},
};

const MAX_NESTING: usize = 16;

pub fn config_file(tree: &Tree, folder: &RepoPath) -> Option<RepoPath> {
    ["terragrunt.hcl.json", "terragrunt.hcl"]
        .iter()
        .map(|name| folder.child(name))
        .find(|file| tree.file(file).is_some())
}

/// A unit's config, with its includes merged in.
#[derive(Default)]
pub struct Settings {
    pub source: Option<Partial>,
    pub inputs: Fields,
    pub dependencies: Vec<Dependency>,
    pub includes: Vec<RepoPath>,
    /// The backend's name and settings.
    pub remote_state: Option<(Partial, Partial)>,
    /// Whether it generates files that may use or declare variables.
    pub generates_code: bool,
    pub generates_variables: bool,
    pub generated_modules: Vec<String>,
    /// Whether variables may also arrive in ways that `inputs` does not show.
    pub has_other_inputs: bool,
    /// Var files named by `extra_arguments` or hooks. A relative path may also refer to the copy of the source module.
    pub var_files: Vec<Partial>,
    /// Whether it is sure to be excluded from an apply, whatever the environment.
    pub excluded: bool,
    /// Whether `exclude` may apply, so that Terragrunt must be asked at run time. Likewise for the next two fields.
    pub has_exclude: bool,
    pub may_exclude_dependencies: bool,
    pub may_prevent_destroy: bool,
    /// Whether it sets `download_dir`.
    pub moves_cache: bool,
    pub constrains_version: bool,
    /// Whether a hook or `extra_arguments` names `show`.
    pub customises_show: bool,
}

/// An `exclude` block whose values are known.
#[derive(Clone, Default)]
pub struct Exclude {
    /// Empty if its condition is false.
    actions: Vec<String>,
    no_run: bool,
    pub covers_dependencies: bool,
}

impl Exclude {
    /// Reads the block from the JSON that `terragrunt find` prints.
    pub fn read(block: &serde_json::Value) -> Self {
        let actions = block["actions"].as_array().into_iter().flatten().filter(|_| block["if"] == true);
        Self {
            actions: actions.filter_map(|action| action.as_str()).map(str::to_owned).collect(),
            no_run: block["no_run"] == true,
            covers_dependencies: block["exclude_dependencies"] == true,
        }
    }

    /// Whether this excludes `action`, which is `apply` or `destroy`. fleetrun plans before either, so `no_run` on
    /// `plan` stops both.
    pub fn stops(&self, action: &str) -> bool {
        self.actions.iter().any(|own| own.starts_with("all") || own == action || self.no_run && own == "plan")
    }
}

pub struct Dependency {
    pub place: Place,
    /// `None` when the path is not known.
    pub folder: Option<RepoPath>,
    pub outputs: OutputNames,
    /// Whether `mock_outputs` stand in for the outputs whatever the state holds.
    pub always_mocked: bool,
    pub has_mocks: bool,
    /// The mocks that fill in for outputs which an applied state lacks.
    pub merged_mocks: Vec<String>,
}

pub fn read(reader: &Reader<'_>, unit: &RepoPath, file: &RepoPath) -> Settings {
    let shared = Shared {
        reader,
        unit,
        bodies: RefCell::default(),
        dependencies: RefCell::default(),
        nesting: RefCell::default(),
    };
    let mut settings = shared.whole(file, unit).0;
    reader.content(&unit.child("terragrunt.values.hcl"));
    let mut references = Vec::new();
    shared.bodies.borrow().iter().for_each(|body| body.references("dependency", &mut references));
    for (name, mut dependency) in shared.dependencies.take() {
        if let Some(name) = name {
            let own = references.iter().filter(|path| path.is_empty() || path.starts(&name));
            let names = own.map(|path| path.get(2).filter(|_| path[1] == "outputs").cloned());
            dependency.outputs =
                names.collect::<Option<_>>().map_or(OutputNames::All, |names| OutputNames::These(Arc::new(names)));
        }
        settings.dependencies.push(dependency);
    }
    settings
}

struct Shared<'a> {
    reader: &'a Reader<'a>,
    unit: &'a RepoPath,
    bodies: RefCell<Vec<Arc<Body>>>,
    /// Each with its block's label, if the uses of `dependency.LABEL` can be traced.
    dependencies: RefCell<Vec<(Option<String>, Dependency)>>,
    nesting: RefCell<Vec<RepoPath>>,
}

impl Shared<'_> {
    /// Evaluates `file` and its includes as the config of `folder`.
    fn whole(&self, file: &RepoPath, folder: &RepoPath) -> (Settings, Partial) {
        let mut settings = Settings::default();
        if self.nesting.borrow().contains(file) || self.nesting.borrow().len() > MAX_NESTING {
            return (settings, Partial::Unknown);
        }
        let Some(body) = self.reader.code(file) else { return (settings, Partial::Unknown) };
        self.nesting.borrow_mut().push(file.clone());
        let mut own = File::new(self, file, &body, folder, Vec::new());
        for block in body.blocks_of("include") {
            let path = own.eval().attribute(&block.body, "path").unwrap_or(Partial::Failed);
            let merges = own.eval().attribute(&block.body, "merge_strategy").as_ref().and_then(Partial::exact)
                != Some("no_merge");
            let mut found = None;
            let exposed = own.eval().each_file("include", &path, |included| {
                let Some(body) = self.reader.code(included) else { return Partial::Unknown };
                found = Some(included.parent());
                settings.includes.push(included.clone());
                let parent = File::new(
                    self,
                    included,
                    &body,
                    folder,
                    vec![(String::new(), included.parent(), Partial::Unknown)],
                );
                if merges { parent.run(&mut settings) } else { parent.run(&mut Settings::default()) }
            });
            own.includes.extend(found.map(|parent| (block.label().to_owned(), parent, exposed)));
        }
        let exposed = own.run(&mut settings);
        self.nesting.borrow_mut().pop();
        (settings, exposed)
    }
}

struct File<'a> {
    shared: &'a Shared<'a>,
    path: &'a RepoPath,
    body: &'a Arc<Body>,
    /// What `file()` paths are relative to: this file's own folder, even if it is included.
    beside: RepoPath,
    /// What `get_terragrunt_dir()` gives: for an included file, the folder of the one that includes it.
    folder: &'a RepoPath,
    /// Label, folder and exposed value.
    includes: Vec<(String, RepoPath, Partial)>,
    locals: Lazy,
}

impl<'a> File<'a> {
    fn new(
        shared: &'a Shared<'a>,
        path: &'a RepoPath,
        body: &'a Arc<Body>,
        folder: &'a RepoPath,
        includes: Vec<(String, RepoPath, Partial)>,
    ) -> Self {
        Self { shared, path, body, beside: path.parent(), folder, includes, locals: Lazy::default() }
    }

    fn eval(&self) -> Eval<'_> {
        Eval::new(self.shared.reader, self, &self.beside)
    }

    /// For paths that Terragrunt resolves itself.
    fn eval_in_unit(&self) -> Eval<'_> {
        Eval::new(self.shared.reader, self, self.folder)
    }

    /// Merges this file into `settings`. Returns the value that `include` and `read_terragrunt_config` expose for it.
    fn run(&self, settings: &mut Settings) -> Partial {
        self.shared.bodies.borrow_mut().push(self.body.clone());
        let mut seen = self.eval().attributes(self.body);
        seen.insert("locals".into(), self.member("local", None));
        settings.generates_code |= seen.contains_key("generate");
        settings.constrains_version |= seen.contains_key("terraform_version_constraint");
        settings.excluded = seen.get("skip").and_then(Partial::truth).unwrap_or(settings.excluded);
        for block in &self.body.blocks {
            if !["locals", "include"].contains(&block.kind.as_str()) {
                let values = self.block(block, settings);
                let unlabelled = block.labels.is_empty();
                seen.insert(
                    block.kind.as_str().into(),
                    if unlabelled { Partial::Map(Arc::new(values)) } else { Partial::Unknown },
                );
            }
        }
        let may_hold = |value: Partial| value != Partial::Failed && value.truth() != Some(false);
        if let Some(exclude) = seen.get("exclude").filter(|exclude| may_hold(exclude.get("if"))) {
            settings.has_exclude = true;
            settings.may_exclude_dependencies |= may_hold(exclude.get("exclude_dependencies"));
        }
        settings.may_prevent_destroy |= seen.get("prevent_destroy").cloned().is_some_and(may_hold);
        settings.moves_cache |= seen.contains_key("download_dir");
        if let Some(state) = seen.get("remote_state") {
            settings.remote_state = Some((state.get("backend"), state.get("config")));
        }
        for inputs in seen.get("inputs").into_iter().flat_map(Partial::choices) {
            let Partial::Map(fields) = inputs else {
                settings.inputs.insert(HOLE.to_string().into(), Partial::Unknown);
                continue;
            };
            for (name, value) in fields.iter() {
                // Keep the included value as a choice too: a deep merge keeps parts of both.
                let earlier = settings
                    .inputs
                    .remove(name)
                    .filter(|earlier| !matches!(earlier, Partial::Text(_)) || seen["inputs"].choices().len() > 1);
                settings.inputs.insert(name.clone(), Partial::one_of(earlier.into_iter().chain([value.clone()])));
            }
        }
        // Attributes that this file does not set may come from an include, or have a default.
        seen.insert(HOLE.to_string().into(), Partial::Unknown);
        Partial::Map(Arc::new(seen))
    }

    fn block(&self, block: &Block, settings: &mut Settings) -> Fields {
        let values = self.eval().attributes(&block.body);
        let truth = |name: &str| values.get(name).and_then(Partial::truth);
        match block.kind.as_str() {
            "terraform" => {
                settings.source = values.get("source").cloned().or(settings.source.take());
                block.body.blocks.iter().for_each(|inner| self.command_block(inner, settings));
                return values;
            }
            "generate" => {
                settings.generates_code = true;
                // Generated code may call a local module.
                let contents = values.get("contents").map(Partial::spelled).unwrap_or_default();
                for source in contents.lines().filter_map(|line| line.trim().strip_prefix("source")?.split('"').nth(1))
                {
                    settings
                        .generated_modules
                        .extend((source.starts_with(TOP) || source.starts_with('.')).then(|| source.to_owned()));
                }
                settings.generates_variables |=
                    values.get("path").and_then(Partial::exact).is_none_or(|path| path.contains(".tfvars"));
            }
            "exclude" => {
                let actions = values.get("actions").and_then(Partial::items).unwrap_or_default();
                let stops_apply = actions
                    .iter()
                    .filter_map(Partial::exact)
                    .any(|action| action.starts_with("all") || action == "apply");
                settings.excluded = stops_apply && truth("if") == Some(true);
            }
            "dependency" if truth("enabled") != Some(false) => {
                let own = self.folder == self.shared.unit;
                let label = own.then(|| block.label().to_owned());
                if let Some(path) = values.get("config_path") {
                    // A later block of the same name overrides an included one.
                    self.shared.dependencies.borrow_mut().retain(|(name, _)| name.is_none() || *name != label);
                    self.depend(block, label, path, OutputNames::All, &values);
                }
            }
            "dependencies" if self.folder == self.shared.unit => {
                for paths in values.get("paths").into_iter().flat_map(Partial::choices) {
                    for path in paths.items().unwrap_or(&[Partial::Unknown]) {
                        self.depend(block, None, path, OutputNames::nothing(), &values);
                    }
                }
            }
            _ => {}
        }
        block.body.blocks.iter().for_each(|inner| self.eval().block(&inner.body, false));
        values
    }

    /// A hook or `extra_arguments`: whatever file it names may shape the plan.
    fn command_block(&self, block: &Block, settings: &mut Settings) {
        settings.has_other_inputs = true;
        for (name, value) in self.eval().attributes(&block.body) {
            let words = value.choices().iter().flat_map(|choice| choice.items().unwrap_or_default());
            if &*name == "commands" {
                settings.customises_show |= words.flat_map(Partial::choices).any(|word| word.exact() == Some("show"));
            } else if name.ends_with("var_files") {
                settings.var_files.extend(words.cloned());
            } else if block.kind != "error_hook" && ["arguments", "execute"].contains(&&*name) {
                for word in words.flat_map(Partial::choices).map(Partial::spelled) {
                    settings.var_files.extend(word.strip_prefix("-var-file=").map(Partial::text));
                    for piece in word.split([' ', '=']).chain([&*word]) {
                        if let Location::Exact(file) = locate(piece, self.folder) {
                            self.shared.reader.through(&block.kind, || self.shared.reader.content(&file));
                        } else if piece.ends_with(".tfvars") && !piece.starts_with('-') {
                            settings.var_files.push(Partial::text(piece));
                        }
                    }
                }
            }
        }
    }

    fn depend(&self, block: &Block, label: Option<String>, path: &Partial, outputs: OutputNames, values: &Fields) {
        let mocks = values.get("mock_outputs");
        let may_be = |name: &str| {
            values.get(name).is_some_and(|value| value.truth() != Some(false) && value.exact() != Some("no_merge"))
        };
        let merges = may_be("mock_outputs_merge_strategy_with_state") || may_be("mock_outputs_merge_with_state");
        let names = mocks.filter(|_| merges).and_then(Partial::pairs).unwrap_or_default();
        let merged_mocks: Vec<String> = names.iter().filter_map(|(name, _)| Some(name.exact()?.to_owned())).collect();
        let always_mocked = mocks.is_some() && may_be("skip_outputs");
        for choice in path.choices().iter().filter(|choice| **choice != Partial::Failed) {
            let folder = match locate(&choice.spelled(), self.folder) {
                Location::Exact(path) if self.shared.reader.tree.file(&path).is_some() => Some(path.parent()),
                Location::Exact(path) => self.shared.reader.follow(&path),
                _ => None,
            };
            let place = Place::line(self.path, block.line);
            let dependency = Dependency {
                place,
                folder,
                outputs: outputs.clone(),
                has_mocks: mocks.is_some(),
                always_mocked,
                merged_mocks: merged_mocks.clone(),
            };
            self.shared.dependencies.borrow_mut().push((label.clone(), dependency));
        }
    }
}

/// Counts the var files and generated module calls of a unit whose code runs from `folder`.
pub fn read_arguments(reader: &Reader<'_>, settings: &Settings, folder: &RepoPath) {
    let eval = Eval::new(reader, &NoNames, folder);
    for path in &settings.var_files {
        eval.each_file("`extra_arguments`", path, |file| {
            reader.content(file).map_or(Partial::Failed, |_| Partial::Unknown)
        });
    }
    for source in &settings.generated_modules {
        if let Location::Exact(module) = locate(source, folder) {
            let called = terraform::analyse(Reader::new(reader.tree, reader.cache), &module, Tool::Terragrunt, None);
            reader.through("`generate`", || called.reads.files.keys().for_each(|file| drop(reader.content(file))));
        }
    }
}

/// Where one choice of `terraform.source` leads. `None` is a remote module.
pub fn source_location(source: &Partial, unit: &RepoPath) -> Option<Location> {
    let Partial::Text(text) = source else { return None };
    let text = text.strip_prefix("file://").unwrap_or(text);
    let first = text.split('/').next().unwrap_or_default();
    let is_host = first.contains([':', '@']) || first.contains('.') && !first.starts_with('.');
    let is_pinned = text.contains("?ref=") || text.contains("::");
    (!is_host && !is_pinned && !text.is_empty() && !text.starts_with(HOLE)).then(|| locate(text, unit))
}
