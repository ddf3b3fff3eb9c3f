//! What a Terraform root reads: its modules at any depth, and the files that they name.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    eval::{Eval, Lazy, NamedValues, NoNames},
    location::{SourceLocation, locate},
    module::Module,
    partial::{Fields, HOLE, Partial},
    pins,
    reader::Reader,
    reads::Reads,
    syntax::HclBlock,
};
use crate::{
    model::{
        path::RepoPath,
        problem::{Place, Problem},
    },
    repo::config::Tool,
};

pub const LOCK_FILE: &str = ".terraform.lock.hcl";
const READ_A_STATE: [&str; 2] = ["terraform_remote_state", "tfe_outputs"];

pub struct Root {
    pub module: Arc<Module>,
    pub reads: Arc<Reads>,
    pub problems: Vec<Problem>,
    /// What terraform.tfvars and *.auto.tfvars set.
    pub auto_variables: Assignments,
    /// The types of the resources in the root and in its local modules.
    pub resource_types: Arc<BTreeSet<String>>,
    pub reads_remote_state: bool,
    pub evaluates_early: bool,
    pub reads_workspace: bool,
    pub has_unpinned_modules: bool,
    /// Whether analysing again with the variables' values could give a more exact result.
    pub wants_variables: bool,
    pub names_files: bool,
}

/// Variables as a var file sets them.
pub type Assignments = BTreeMap<String, (Partial, Place)>;

/// With no `variables`, all are unknown. Otherwise the variables left out take their defaults.
pub fn analyse(
    reader: Reader<'_>,
    folder: &RepoPath,
    tool: Tool,
    variables: Option<&Fields>,
) -> Root {
    let folder = &reader.follow(folder).unwrap_or_else(|| folder.clone());
    let module = Module::load(&reader, folder, tool);
    reader.content(&folder.child(LOCK_FILE));
    let auto_variables = auto_variables(&reader, folder);
    let argument = |name: &str| match variables {
        Some(given) => given
            .get(name)
            .or(auto_variables.get(name).map(|(value, _)| value))
            .cloned(),
        None => Some(Partial::Unknown),
    };
    let shared = SharedModuleReads::new(&reader, folder, tool);
    ModuleInstance::new(&shared, &module, folder, None, &argument).run();
    let wants_variables = reader.wants_variables.get();
    let names_files = reader.names_files.get();
    let reads_remote_state = shared.reads_remote_state.get();
    let evaluates_early = shared.evaluates_early.get();
    let reads_workspace = shared.reads_workspace.get();
    let has_unpinned_modules = shared.has_unpinned_modules.get();
    let resource_types = Arc::new(shared.resource_types.take());
    let (reads, problems) = reader.finish();
    Root {
        resource_types,
        module,
        reads,
        problems,
        auto_variables,
        reads_remote_state,
        evaluates_early,
        reads_workspace,
        has_unpinned_modules,
        wants_variables,
        names_files,
    }
}

/// What a `terraform_remote_state` or `tfe_outputs` names.
#[derive(Clone)]
pub struct RemoteState {
    pub backend: Partial,
    pub config: Partial,
    pub workspace: Partial,
}

/// The states that a root reads with these `variables`, in this `workspace`.
pub fn remote_states(
    reader: &Reader<'_>,
    folder: &RepoPath,
    tool: Tool,
    variables: &Fields,
    workspace: Partial,
) -> Vec<RemoteState> {
    let module = Module::peek(reader, folder, tool);
    let auto_variables = auto_variables(reader, folder);
    let argument = |name: &str| {
        variables
            .get(name)
            .or(auto_variables.get(name).map(|(value, _)| value))
            .cloned()
    };
    let shared = SharedModuleReads {
        workspace,
        remote_states: Some(RefCell::default()),
        ..SharedModuleReads::new(reader, folder, tool)
    };
    ModuleInstance::new(&shared, &module, folder, None, &argument).run();
    shared.remote_states.unwrap_or_default().take()
}

pub fn auto_variables(reader: &Reader<'_>, folder: &RepoPath) -> Assignments {
    let folders: Vec<RepoPath> = reader.candidates(folder).collect();
    let mut files: Vec<&RepoPath> = folders
        .iter()
        .rev()
        .flat_map(|folder| reader.tree.inside(folder))
        .collect();
    let stem = |file: &RepoPath| file.name().trim_end_matches(".json").to_owned();
    files.retain(|file| stem(file) == "terraform.tfvars" || stem(file).ends_with(".auto.tfvars"));
    files.sort_by_key(|file| (stem(file) != "terraform.tfvars", file.name()));
    files
        .into_iter()
        .flat_map(|file| var_file(reader, file))
        .collect()
}

pub fn var_file(reader: &Reader<'_>, file: &RepoPath) -> Assignments {
    let mut assignments = Assignments::new();
    if reader.content(file).is_none() {
        return assignments;
    }
    match reader.parse(file) {
        Ok(body) => {
            let mut constants = Eval::new(reader, &NoNames, file);
            for attribute in &body.attributes {
                let value = constants.value(&attribute.value);
                assignments.insert(
                    attribute.name.clone(),
                    (value, Place::line(file, attribute.line)),
                );
            }
        }
        // A var file cannot read other files, so a var file that cannot be parsed (it may be encrypted) makes no other
        // file count.
        Err(problem) => reader.report(problem),
    }
    assignments
}

struct SharedModuleReads<'a> {
    reader: &'a Reader<'a>,
    root: &'a RepoPath,
    tool: Tool,
    workspace: Partial,
    resource_types: RefCell<BTreeSet<String>>,
    reads_remote_state: Cell<bool>,
    evaluates_early: Cell<bool>,
    reads_workspace: Cell<bool>,
    has_unpinned_modules: Cell<bool>,
    /// `Some` if the analysis looks only for remote states, which it collects here.
    remote_states: Option<RefCell<Vec<RemoteState>>>,
}

impl<'a> SharedModuleReads<'a> {
    fn new(reader: &'a Reader<'a>, root: &'a RepoPath, tool: Tool) -> Self {
        Self {
            reader,
            root,
            tool,
            workspace: Partial::Unknown,
            resource_types: RefCell::default(),
            reads_remote_state: Cell::default(),
            evaluates_early: Cell::default(),
            reads_workspace: Cell::default(),
            has_unpinned_modules: Cell::default(),
            remote_states: None,
        }
    }
}

/// One call of a module.
struct ModuleInstance<'a> {
    shared: &'a SharedModuleReads<'a>,
    module: &'a Module,
    folder: &'a RepoPath,
    caller: Option<&'a ModuleInstance<'a>>,
    variables: Fields,
    locals: Lazy,
    calls: Lazy,
}

impl<'a> ModuleInstance<'a> {
    fn new(
        shared: &'a SharedModuleReads<'a>,
        module: &'a Module,
        folder: &'a RepoPath,
        caller: Option<&'a ModuleInstance<'a>>,
        argument: &dyn Fn(&str) -> Option<Partial>,
    ) -> Self {
        let variables = module.variables.iter().map(|(name, variable)| {
            let default = || variable.default.clone().unwrap_or_default();
            let given = argument(name).unwrap_or_else(default);
            let given = given.each(|choice| {
                if *choice == Partial::Null && !variable.nullable {
                    default()
                } else {
                    choice.clone()
                }
            });
            (name.as_str().into(), variable.kind.convert(&given))
        });
        Self {
            shared,
            module,
            folder,
            caller,
            variables: variables.collect(),
            locals: Lazy::default(),
            calls: Lazy::default(),
        }
    }

    fn eval(&self) -> Eval<'_> {
        Eval::new(self.shared.reader, self, self.shared.root)
    }

    /// Visits every expression, and returns the outputs.
    fn run(&self) -> Partial {
        let remote_states = self.shared.remote_states.as_ref();
        if remote_states.is_none() {
            for name in self.module.locals.keys() {
                self.local(name);
            }
        }
        self.shared
            .reads_workspace
            .update(|already| already || self.module.reads_workspace);
        self.shared
            .evaluates_early
            .update(|already| already || self.module.evaluates_early);
        let mut outputs = Fields::new();
        for block in &self.module.blocks {
            if block.kind == "resource" {
                self.shared
                    .resource_types
                    .borrow_mut()
                    .insert(block.label().to_owned());
            }
            match (block.kind.as_str(), block.label()) {
                ("locals", _) => {}
                ("module", name) => {
                    self.called(name);
                }
                ("output", name) => {
                    outputs.insert(
                        name.into(),
                        self.eval()
                            .attribute(&block.body, "value")
                            .unwrap_or_default(),
                    );
                    for condition in &block.body.blocks {
                        self.eval().block(&condition.body, false);
                    }
                }
                (kind, resource) if let Some(found) = remote_states => {
                    if kind == "data" && READ_A_STATE.contains(&resource) {
                        let states = self.states_of(block);
                        found.borrow_mut().extend(states);
                    }
                }
                // These resources write the file that they name.
                ("resource", "local_file" | "local_sensitive_file")
                    if block.body.get("source").is_none() =>
                {
                    self.eval().block(&block.body, false)
                }
                (kind, resource) => {
                    if READ_A_STATE.contains(&resource) {
                        self.shared.reads_remote_state.set(true);
                    }
                    if (kind, resource) == ("data", "external") {
                        let reader = self.shared.reader;
                        let step = format!(
                            "`data \"external\"`, whose program may read any file in {}",
                            self.folder
                        );
                        reader.guess(&step, || {
                            reader.folder(self.folder, |name| !name.ends_with(".md"))
                        });
                    }
                    let hands_over =
                        ["resource", "data", "ephemeral", "provider", "check"].contains(&kind);
                    let step = if block.labels.is_empty() {
                        kind.to_owned()
                    } else {
                        block.labels.join(".")
                    };
                    self.shared
                        .reader
                        .through(&step, || self.eval().block(&block.body, hands_over));
                }
            }
        }
        Partial::Map(Arc::new(outputs))
    }

    /// One state for each instance of the block.
    fn states_of(&self, block: &HclBlock) -> Vec<RemoteState> {
        if self.eval().attribute(&block.body, "count") == Some(Partial::Number(0.0)) {
            return Vec::new();
        }
        let pairs = self
            .eval()
            .attribute(&block.body, "for_each")
            .and_then(|collection| collection.pairs());
        let state = |(key, value)| {
            let mut eval = self.eval();
            eval.bound.push((
                "each".into(),
                Partial::map([("key", key), ("value", value)]),
            ));
            let mut get = |name: &str| eval.attribute(&block.body, name).unwrap_or(Partial::Null);
            if block.label() == "tfe_outputs" {
                let workspaces = Partial::map([("name", get("workspace"))]);
                let config = Partial::map([("workspaces", workspaces)]);
                return RemoteState {
                    backend: Partial::text("remote"),
                    config,
                    workspace: Partial::Null,
                };
            }
            RemoteState {
                backend: get("backend"),
                config: get("config"),
                workspace: get("workspace"),
            }
        };
        pairs
            .unwrap_or(vec![(Partial::Unknown, Partial::Unknown)])
            .into_iter()
            .map(state)
            .collect()
    }

    fn local(&self, name: &str) -> Partial {
        self.locals.get(name, || {
            self.module
                .locals
                .get(name)
                .map_or(Partial::Unknown, |value| self.eval().value(value))
        })
    }

    /// The attributes of a resource that writes a file. Only its path is known, which code often passes to a hash
    /// function.
    fn written(&self, kind: &str, name: &str) -> Partial {
        self.calls.get(&format!("{kind}.{name}"), || {
            let block = self
                .module
                .blocks
                .iter()
                .find(|block| block.labels == [kind, name]);
            let path = |key: &'static str| {
                Some((key.to_owned(), self.eval().attribute(&block?.body, key)?))
            };
            Partial::map(
                ["filename", "output_path"]
                    .into_iter()
                    .filter_map(path)
                    .chain([(HOLE.to_string(), Partial::Unknown)]),
            )
        })
    }

    fn called(&self, name: &str) -> Partial {
        let block = self
            .module
            .blocks_of("module")
            .find(|block| block.label() == name);
        self.calls.get(name, || {
            block.map_or(Partial::Unknown, |block| self.call(block))
        })
    }

    fn call(&self, block: &HclBlock) -> Partial {
        let reader = self.shared.reader;
        let mut eval = self.eval();
        if let Some(collection) = eval.attribute(&block.body, "for_each") {
            eval.bind_each("each", &collection);
        }
        let mut arguments = eval.attributes(&block.body);
        let source = arguments.remove("source").unwrap_or(Partial::Failed);
        let outputs = source.each(|source| {
            let text = source.spelled();
            let is_local = text.starts_with("./")
                || text.starts_with("../")
                || text.contains(super::partial::TOP)
                || &*text == ".."
                || &*text == ".";
            match locate(&text, self.folder) {
                SourceLocation::Exact(folder) if is_local => reader
                    .through(&format!("module.{} ({folder})", block.label()), || {
                        self.enter(&folder, &arguments)
                    }),
                // OpenTofu lets a variable choose the source.
                SourceLocation::Somewhere { folder, .. }
                    if is_local || text.starts_with(HOLE) && *source != Partial::Failed =>
                {
                    reader.wants_variables.set(true);
                    let step = format!(
                        "module.{} with a source that is not known, so all of {folder} counts",
                        block.label()
                    );
                    reader.through(&step, || reader.folder(&folder, |_| true));
                    Partial::Unknown
                }
                _ => {
                    let version = arguments
                        .get("version")
                        .map(Partial::spelled)
                        .unwrap_or_default();
                    if !is_local && !text.starts_with('/') && !pins::is_pinned(&text, &version) {
                        self.shared.has_unpinned_modules.set(true);
                    }
                    let step = format!("module.{}", block.label());
                    reader.through(&step, || {
                        for (name, value) in &arguments {
                            eval.note_paths_in(name, value);
                        }
                    });
                    Partial::Unknown
                }
            }
        });
        if ["for_each", "count"]
            .iter()
            .any(|name| block.body.get(name).is_some())
        {
            Partial::map([(HOLE.to_string(), outputs)])
        } else {
            outputs
        }
    }

    fn enter(&self, folder: &RepoPath, arguments: &Fields) -> Partial {
        let reader = self.shared.reader;
        let Some(folder) = reader.follow(folder) else {
            return Partial::Unknown;
        };
        let mut callers = std::iter::successors(Some(self), |instance| instance.caller);
        if callers.any(|caller| *caller.folder == folder) {
            return Partial::Unknown;
        }
        let module = Module::load(reader, &folder, self.shared.tool);
        if module.files.is_empty() {
            return Partial::Unknown;
        }
        reader.nested(|| {
            ModuleInstance::new(self.shared, &module, &folder, Some(self), &|name| {
                arguments.get(name).cloned()
            })
            .run()
        })
    }
}

impl NamedValues for ModuleInstance<'_> {
    fn member(&self, name: &str, key: Option<&str>) -> Partial {
        match (name, key) {
            ("var", Some(key)) => self.variables.get(key).cloned().unwrap_or_default(),
            ("local", Some(key)) => self.local(key),
            ("module", Some(key)) => self.called(key),
            ("local_file" | "local_sensitive_file" | "archive_file", Some(key)) => {
                self.written(name, key)
            }
            ("data", Some(kind @ "archive_file")) => {
                let archives = self
                    .module
                    .blocks_of("data")
                    .filter(|block| block.label() == kind)
                    .filter_map(|block| block.labels.get(1));
                Partial::map(archives.map(|name| (name.as_str(), self.written(kind, name))))
            }
            ("terraform" | "tofu", Some("workspace")) => self.shared.workspace.clone(),
            ("path", Some("module")) => Partial::absolute(self.folder),
            ("path", Some("root" | "cwd")) => Partial::absolute(self.shared.root),
            _ => Partial::Unknown,
        }
    }
}
