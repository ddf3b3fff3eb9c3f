//! What a Terragrunt unit's config reads and depends on. `run_cmd` is never run: its result is unknown.

mod dependencies;
mod generated;
mod names;
pub mod stack;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;

use super::{
    eval::{Eval, Lazy, NamedValues, NoNames},
    location::{SourceLocation, locate},
    partial::{Fields, HOLE, Partial},
    reader::Reader,
    syntax::{Body, HclBlock},
};
use crate::{
    model::{digest::Digest, key::KeyPath, output::OutputNames, path::RepoPath},
    repo::tree::Tree,
};

pub use self::{dependencies::Dependency, generated::read_generated};

const MAX_NESTING: usize = 16;

pub fn config_file(tree: &Tree, folder: &RepoPath) -> Option<RepoPath> {
    ["terragrunt.hcl.json", "terragrunt.hcl"]
        .iter()
        .map(|name| folder.child(name))
        .find(|file| tree.file(file).is_some())
}

/// A unit's config, with its includes merged in.
#[derive(Default)]
pub struct TerragruntSettings {
    pub source: Option<Partial>,
    pub inputs: Fields,
    pub dependencies: Vec<Dependency>,
    /// The files that the config is made of, if the unit has any dependencies.
    pub configs: Vec<Arc<Body>>,
    pub includes: Vec<RepoPath>,
    /// Whether an `include` names a file that is missing, or that is known only at run time.
    pub has_unread_include: bool,
    /// The backend's name and settings.
    pub remote_state: Option<(Partial, Partial)>,
    /// The same for each `generate` block that may write a backend, by its label. `None` if that backend is not known.
    generated_backends: BTreeMap<String, Option<(Partial, Partial)>>,
    /// Whether a hook or `extra_arguments` may give the backend more settings, or choose a workspace.
    may_steer_backend: bool,
    /// Whether the config generates files that may use or declare variables.
    pub generates_code: bool,
    pub generates_variables: bool,
    /// What `generate` blocks write, as far as it is known.
    pub generated_code: Vec<Arc<str>>,
    /// Equal as long as the same files are generated. `None` if the files are decided at run time.
    pub generated_files: Option<Digest>,
    /// The config's `terraform_binary`.
    pub binary: Option<String>,
    /// Whether variables may also arrive in ways that `inputs` does not show.
    pub has_other_inputs: bool,
    /// Var files named by `extra_arguments` or hooks. A relative path may also refer to the copy of the source module.
    pub var_files: Vec<Partial>,
    /// Whether the unit is sure to be excluded from an apply, whatever the environment.
    pub excluded: bool,
    /// Whether `exclude` may apply, so that Terragrunt must be asked at run time. Likewise for the next two fields.
    pub has_exclude: bool,
    pub may_exclude_dependencies: bool,
    pub may_prevent_destroy: bool,
    /// Whether the config sets `download_dir`.
    pub moves_cache: bool,
    pub constrains_version: bool,
    /// Whether a hook or `extra_arguments` names `show`.
    pub customises_show: bool,
}

impl TerragruntSettings {
    /// The backend's name and settings, from `remote_state` or else from the code that is generated.
    pub fn backend(&self) -> Option<&(Partial, Partial)> {
        if self.remote_state.is_some() || self.may_steer_backend {
            return self.remote_state.as_ref();
        }
        self.generated_backends
            .values()
            .exactly_one()
            .ok()?
            .as_ref()
    }
}

/// An `exclude` block whose values are known.
#[derive(Clone, Default)]
pub struct Exclude {
    /// Empty if the block's condition is false.
    actions: Vec<String>,
    no_run: bool,
    pub covers_dependencies: bool,
}

impl Exclude {
    /// Reads the block from the JSON that `terragrunt find` prints.
    pub fn read(block: &serde_json::Value) -> Self {
        let mut actions = Vec::new();
        if block["if"] == true
            && let Some(listed) = block["actions"].as_array()
        {
            actions = listed
                .iter()
                .filter_map(|action| action.as_str())
                .map(str::to_owned)
                .collect();
        }
        Self {
            actions,
            no_run: block["no_run"] == true,
            covers_dependencies: block["exclude_dependencies"] == true,
        }
    }

    /// Whether the block excludes `action`, which is `apply` or `destroy`. fleetrun plans before either, so `no_run`
    /// on `plan` stops both.
    pub fn stops(&self, action: &str) -> bool {
        self.actions.iter().any(|excluded| {
            excluded.starts_with("all") || excluded == action || self.no_run && excluded == "plan"
        })
    }
}

pub fn read(reader: &Reader<'_>, unit: &RepoPath, file: &RepoPath) -> TerragruntSettings {
    let shared = SharedTerragruntReads::new(reader, unit);
    let (mut settings, _) = shared.whole(file, unit);
    // Terragrunt merges the autoinclude file over the unit's own config.
    let included = unit.child(stack::AUTOINCLUDE_FILE);
    if reader.tree.file(&included).is_some()
        && let Some(body) = reader.code(&included)
    {
        TerragruntFile::new(&shared, &included, &body, unit, Vec::new()).run(&mut settings);
    }
    reader.content(&unit.child(stack::VALUES_FILE));
    let mut references = Vec::new();
    for body in shared.bodies.borrow().iter() {
        body.references("dependency", &mut references);
    }
    for mut dependency in shared.dependencies.take() {
        if let Some(label) = &dependency.label {
            dependency.outputs = outputs_used(label, &references);
        }
        settings.dependencies.push(dependency);
    }
    if !settings.dependencies.is_empty() {
        settings.configs = shared.bodies.take();
    }
    settings
}

/// The outputs of the dependency called `label` that are used, given all `references` to `dependency`.
fn outputs_used(label: &str, references: &[KeyPath]) -> OutputNames {
    let mut names = BTreeSet::new();
    for path in references
        .iter()
        .filter(|path| path.is_empty() || path.starts(label))
    {
        match &**path {
            [_, attribute, name, ..] if attribute == "outputs" => {
                names.insert(name.clone());
            }
            _ => return OutputNames::All,
        }
    }
    OutputNames::These(Arc::new(names))
}

struct SharedTerragruntReads<'a> {
    reader: &'a Reader<'a>,
    unit: &'a RepoPath,
    bodies: RefCell<Vec<Arc<Body>>>,
    dependencies: RefCell<Vec<Dependency>>,
    exposes_includes: Cell<bool>,
    /// Set while the code of a `generate` block is worked out.
    is_generating: Cell<bool>,
    nesting: RefCell<Vec<RepoPath>>,
}

impl<'a> SharedTerragruntReads<'a> {
    fn new(reader: &'a Reader<'a>, unit: &'a RepoPath) -> Self {
        Self {
            reader,
            unit,
            bodies: RefCell::default(),
            dependencies: RefCell::default(),
            exposes_includes: Cell::default(),
            is_generating: Cell::default(),
            nesting: RefCell::default(),
        }
    }

    /// Evaluates `file` and its includes as the config of `folder`.
    fn whole(&self, file: &RepoPath, folder: &RepoPath) -> (TerragruntSettings, Partial) {
        let mut settings = TerragruntSettings {
            generated_files: Some(Digest::default()),
            ..TerragruntSettings::default()
        };
        if self.nesting.borrow().contains(file) || self.nesting.borrow().len() > MAX_NESTING {
            return (settings, Partial::Unknown);
        }
        let Some(body) = self.reader.code(file) else {
            return (settings, Partial::Unknown);
        };
        self.nesting.borrow_mut().push(file.clone());
        let mut config = TerragruntFile::new(self, file, &body, folder, Vec::new());
        for block in body.blocks_of("include") {
            let path = config
                .eval()
                .attribute(&block.body, "path")
                .unwrap_or(Partial::Failed);
            let strategy = config.eval().attribute(&block.body, "merge_strategy");
            let merges = strategy.as_ref().and_then(Partial::exact) != Some("no_merge");
            if block.body.is_true("expose") {
                self.exposes_includes.set(true);
            }
            let mut included_folder = None;
            let exposed = config.eval().each_file("include", &path, |included| {
                let Some(body) = self.reader.code(included) else {
                    return Partial::Unknown;
                };
                included_folder = Some(included.parent());
                settings.includes.push(included.clone());
                let includes = vec![(String::new(), included.parent(), Partial::Unknown)];
                let parent = TerragruntFile::new(self, included, &body, folder, includes);
                if merges {
                    parent.run(&mut settings)
                } else {
                    parent.run(&mut TerragruntSettings::default())
                }
            });
            settings.has_unread_include |= included_folder.is_none();
            if let Some(included_folder) = included_folder {
                config
                    .includes
                    .push((block.label().to_owned(), included_folder, exposed));
            }
        }
        let exposed = config.run(&mut settings);
        self.nesting.borrow_mut().pop();
        (settings, exposed)
    }
}

struct TerragruntFile<'a> {
    shared: &'a SharedTerragruntReads<'a>,
    path: &'a RepoPath,
    body: &'a Arc<Body>,
    /// What `file()` paths are relative to: this file's own folder, even if it is included.
    beside: RepoPath,
    /// What `get_terragrunt_dir()` gives: for an included file, the folder of the including file.
    folder: &'a RepoPath,
    /// The label, folder and exposed value of each `include`.
    includes: Vec<(String, RepoPath, Partial)>,
    locals: Lazy,
}

impl<'a> TerragruntFile<'a> {
    fn new(
        shared: &'a SharedTerragruntReads<'a>,
        path: &'a RepoPath,
        body: &'a Arc<Body>,
        folder: &'a RepoPath,
        includes: Vec<(String, RepoPath, Partial)>,
    ) -> Self {
        Self {
            shared,
            path,
            body,
            beside: path.parent(),
            folder,
            includes,
            locals: Lazy::default(),
        }
    }

    fn eval(&self) -> Eval<'_> {
        Eval::new(self.shared.reader, self, &self.beside)
    }

    /// For paths that Terragrunt resolves itself.
    fn eval_in_unit(&self) -> Eval<'_> {
        Eval::new(self.shared.reader, self, self.folder)
    }

    /// Merges this file into `settings`. Returns the value that `include` and `read_terragrunt_config` expose for it.
    fn run(&self, settings: &mut TerragruntSettings) -> Partial {
        self.shared.bodies.borrow_mut().push(self.body.clone());
        let mut seen = self.eval().attributes(self.body);
        seen.insert("locals".into(), self.member("local", None));
        if let Some(generate) = seen.get("generate") {
            for (label, values) in generate
                .pairs()
                .unwrap_or(vec![(Partial::Unknown, Partial::Unknown)])
            {
                generated::add(settings, &label.spelled(), &values);
            }
        }
        if let Some(binary) = seen.get("terraform_binary") {
            settings.binary = binary.exact().map(Into::into);
        }
        settings.constrains_version |= seen.contains_key("terraform_version_constraint");
        if let Some(skips) = seen.get("skip").and_then(Partial::truth) {
            settings.excluded = skips;
        }
        for block in &self.body.blocks {
            if !["locals", "include"].contains(&block.kind.as_str()) {
                let values = self.block(block, settings);
                let exposed = if block.labels.is_empty() {
                    Partial::Map(Arc::new(values))
                } else {
                    Partial::Unknown
                };
                seen.insert(block.kind.as_str().into(), exposed);
            }
        }
        let may_hold = |value: Partial| value != Partial::Failed && value.truth() != Some(false);
        if let Some(exclude) = seen.get("exclude")
            && may_hold(exclude.get("if"))
        {
            settings.has_exclude = true;
            settings.may_exclude_dependencies |= may_hold(exclude.get("exclude_dependencies"));
        }
        settings.may_prevent_destroy |= seen.get("prevent_destroy").cloned().is_some_and(may_hold);
        settings.moves_cache |= seen.contains_key("download_dir");
        if let Some(state) = seen.get("remote_state") {
            generated::add_file(settings, "remote_state", &state.get("generate"));
            settings.remote_state = Some((state.get("backend"), state.get("config")));
        }
        if let Some(inputs) = seen.get("inputs") {
            merge_inputs(&mut settings.inputs, inputs);
        }
        // Attributes that this file does not set may come from an include, or have a default.
        seen.insert(HOLE.to_string().into(), Partial::Unknown);
        Partial::Map(Arc::new(seen))
    }

    fn block(&self, block: &HclBlock, settings: &mut TerragruntSettings) -> Fields {
        let values = self.eval().attributes(&block.body);
        let truth = |name: &str| values.get(name).and_then(Partial::truth);
        match block.kind.as_str() {
            "terraform" => {
                if let Some(source) = values.get("source") {
                    settings.source = Some(source.clone());
                }
                for inner in &block.body.blocks {
                    self.command_block(inner, settings);
                }
                return values;
            }
            "generate" => {
                self.shared.is_generating.set(true);
                let values = self.eval().attributes(&block.body);
                self.shared.is_generating.set(false);
                settings.generates_variables |= values
                    .get("path")
                    .and_then(Partial::exact)
                    .is_none_or(|path| path.contains(".tfvars"));
                generated::add(settings, block.label(), &Partial::Map(Arc::new(values)));
            }
            "exclude" => {
                let actions = values
                    .get("actions")
                    .and_then(Partial::items)
                    .unwrap_or_default();
                let stops_apply = actions
                    .iter()
                    .filter_map(Partial::exact)
                    .any(|action| action.starts_with("all") || action == "apply");
                settings.excluded = stops_apply && truth("if") == Some(true);
            }
            "dependency" => self.dependency(block, &values),
            "dependencies" if self.folder == self.shared.unit => self.order(block, &values),
            _ => {}
        }
        for inner in &block.body.blocks {
            self.eval().block(&inner.body, false);
        }
        values
    }

    /// A hook or `extra_arguments`: whatever file it names may shape the plan.
    fn command_block(&self, block: &HclBlock, settings: &mut TerragruntSettings) {
        settings.has_other_inputs = true;
        for (name, value) in self.eval().attributes(&block.body) {
            let words = value
                .choices()
                .iter()
                .flat_map(|choice| choice.items().unwrap_or_default());
            settings.may_steer_backend |= &*name == "env_vars";
            if &*name == "commands" {
                settings.customises_show |= words
                    .flat_map(Partial::choices)
                    .any(|word| word.exact() == Some("show"));
            } else if name.ends_with("var_files") {
                settings.var_files.extend(words.cloned());
            } else if block.kind != "error_hook" && ["arguments", "execute"].contains(&&*name) {
                for word in words.flat_map(Partial::choices).map(Partial::spelled) {
                    settings.may_steer_backend |=
                        word.contains("backend-config") || word.contains("workspace");
                    if let Some(path) = word.strip_prefix("-var-file=") {
                        settings.var_files.push(Partial::text(path));
                    }
                    for piece in word.split([' ', '=']).chain([&*word]) {
                        if let SourceLocation::Exact(file) = locate(piece, self.folder) {
                            self.shared
                                .reader
                                .through(&block.kind, || self.shared.reader.content(&file));
                        } else if piece.ends_with(".tfvars") && !piece.starts_with('-') {
                            settings.var_files.push(Partial::text(piece));
                        }
                    }
                }
            }
        }
    }
}

/// Merges the `inputs` of one file over the inputs of the files that were `merged` before.
fn merge_inputs(merged: &mut Fields, inputs: &Partial) {
    let has_several_choices = inputs.choices().len() > 1;
    for choice in inputs.choices() {
        let Partial::Map(fields) = choice else {
            merged.insert(HOLE.to_string().into(), Partial::Unknown);
            continue;
        };
        for (name, value) in fields.iter() {
            // Keep the included value as a choice too: a deep merge keeps parts of both.
            let earlier = merged
                .remove(name)
                .filter(|earlier| has_several_choices || !matches!(earlier, Partial::Text(_)));
            merged.insert(
                name.clone(),
                Partial::one_of(earlier.into_iter().chain([value.clone()])),
            );
        }
    }
}

/// Counts the var files of a unit whose code runs from `folder`.
pub fn read_arguments(reader: &Reader<'_>, settings: &TerragruntSettings, folder: &RepoPath) {
    let eval = Eval::new(reader, &NoNames, folder);
    for path in &settings.var_files {
        eval.each_file("`extra_arguments`", path, |file| {
            reader
                .content(file)
                .map_or(Partial::Failed, |_| Partial::Unknown)
        });
    }
}

/// Where one choice of `terraform.source` leads. `None` is a remote module.
pub fn source_location(source: &Partial, unit: &RepoPath) -> Option<SourceLocation> {
    let Partial::Text(text) = source else {
        return None;
    };
    let text = text.strip_prefix("file://").unwrap_or(text);
    let first = text.split('/').next().unwrap_or_default();
    let is_host = first.contains([':', '@']) || first.contains('.') && !first.starts_with('.');
    let is_pinned = text.contains("?ref=") || text.contains("::");
    (!is_host && !is_pinned && !text.is_empty() && !text.starts_with(HOLE))
        .then(|| locate(text, unit))
}
