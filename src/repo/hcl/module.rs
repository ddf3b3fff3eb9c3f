//! One folder of Terraform code, and what it declares.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    code_files::code_files,
    eval::{Eval, NoNames},
    partial::Partial,
    reader::Reader,
    syntax::{Accessor, Body, Expr, HclBlock},
    types::Type,
};
use crate::{
    model::{
        digest::Hasher,
        key::KeyPath,
        path::RepoPath,
        problem::{Place, Problem},
        value::Value,
    },
    repo::config::Tool,
};

#[derive(Default)]
pub struct Module {
    pub files: Vec<RepoPath>,
    /// The module's blocks, with override files merged in.
    pub blocks: Vec<HclBlock>,
    pub locals: BTreeMap<String, Expr>,
    pub variables: BTreeMap<String, Variable>,
    /// Whether something that `init` evaluates may read a variable.
    pub evaluates_early: bool,
    pub reads_workspace: bool,
    pub problems: Vec<Problem>,
}

pub struct Variable {
    pub place: Place,
    pub kind: Type,
    pub default: Option<Partial>,
    pub sensitive: bool,
    pub ephemeral: bool,
    pub nullable: bool,
    /// The static paths by which the module uses the variable: `a.b` for `var.x.a.b`. An empty path is the whole value.
    pub uses: BTreeSet<KeyPath>,
}

impl Variable {
    /// The parts of `value` that the module can read. `None` if the module never uses the variable.
    pub fn visible(&self, value: &Value) -> Option<Value> {
        let paths: Vec<&[String]> = self.uses.iter().map(|path| &**path).collect();
        (!paths.is_empty()).then(|| self.kind.project(value, &paths))
    }
}

/// Whether a part of `block` that `init` evaluates refers to a variable, a local or the workspace.
fn is_evaluated_early(block: &HclBlock) -> bool {
    let early_keys: &[&str] = match block.kind.as_str() {
        "module" => &["source", "version"],
        "provider" => &["for_each"],
        _ => &[],
    };
    let mut found = Vec::new();
    for name in ["var", "local", "terraform", "tofu"] {
        for value in early_keys.iter().filter_map(|key| block.body.get(key)) {
            value.references(name, &mut found);
        }
        if block.kind == "terraform" {
            for inner in &block.body.blocks {
                inner.body.references(name, &mut found);
            }
        }
    }
    !found.is_empty()
}

fn is_override(file: &RepoPath) -> bool {
    file.name()
        .split('.')
        .next()
        .is_some_and(|stem| stem == "override" || stem.ends_with("_override"))
}

impl Module {
    /// Parses the module without counting its files as read.
    pub fn peek(reader: &Reader<'_>, folder: &RepoPath, tool: Tool) -> Arc<Self> {
        let tree = reader.tree;
        let folders = reader
            .candidates(folder)
            .filter_map(|folder| tree.resolve(&folder).path);
        let mut files: Vec<RepoPath> = folders
            .flat_map(|folder| code_files(tree, &folder, tool))
            .collect();
        files.sort_by_key(|file| (is_override(file), file.name().to_owned()));
        files.dedup_by(|later, earlier| later.name() == earlier.name());
        let mut key = Hasher::default();
        for file in &files {
            key.add(file.as_str()).add(
                tree.file(file)
                    .and_then(|real| tree.digest(&real))
                    .unwrap_or_default(),
            );
        }
        reader.cache.modules.get((key.finish(), tool), || {
            Arc::new(Self::parse(reader, files))
        })
    }

    /// `files` must have the override files last.
    fn parse(reader: &Reader<'_>, files: Vec<RepoPath>) -> Self {
        let mut module = Self::default();
        let mut places = BTreeMap::new();
        for file in files.iter().filter(|file| reader.tree.file(file).is_some()) {
            match reader.parse(file) {
                Ok(body) => {
                    for block in body.blocks_of("variable") {
                        places.insert(block.label().to_owned(), Place::line(file, block.line));
                    }
                    module.add(&body, is_override(file));
                }
                Err(problem) => module.problems.push(problem),
            }
        }
        module.files = files;
        module.reads_workspace = ["terraform", "tofu"]
            .into_iter()
            .flat_map(|name| module.references(name))
            .any(|path| path.starts("workspace"));
        module.evaluates_early = module.blocks.iter().any(is_evaluated_early);
        module.declare(&Reader::new(reader.tree, reader.cache), places);
        module
    }

    /// Every reference to `name` in the module, as far as its path is static.
    fn references(&self, name: &str) -> Vec<KeyPath> {
        let mut found = Vec::new();
        for block in &self.blocks {
            block.body.references(name, &mut found);
        }
        found
    }

    pub fn load(reader: &Reader<'_>, folder: &RepoPath, tool: Tool) -> Arc<Self> {
        let module = Self::peek(reader, folder, tool);
        reader.follow(folder);
        for file in &module.files {
            reader.content(file);
        }
        for problem in &module.problems {
            reader.unreadable(problem.clone());
        }
        module
    }

    fn add(&mut self, body: &Body, overrides: bool) {
        for block in &body.blocks {
            if block.kind == "locals" {
                self.locals.extend(
                    block
                        .body
                        .attributes
                        .iter()
                        .map(|local| (local.name.clone(), local.value.clone())),
                );
            }
            let is_same_block =
                |base: &HclBlock| base.kind == block.kind && base.labels == block.labels;
            if overrides && let Some(base) = self.blocks.iter_mut().find(|base| is_same_block(base))
            {
                base.body
                    .attributes
                    .extend(block.body.attributes.iter().cloned());
                base.body.blocks.extend(block.body.blocks.iter().cloned());
            } else {
                self.blocks.push(block.clone());
            }
        }
    }

    fn declare(&mut self, reader: &Reader<'_>, mut places: BTreeMap<String, Place>) {
        let top = RepoPath::default();
        let mut constants = Eval::new(reader, &NoNames, &top);
        let references = self.references("var");
        for block in self.blocks.iter().filter(|block| block.kind == "variable") {
            let name = block.label();
            let body = &block.body;
            let uses = references
                .iter()
                .filter(|path| path.is_empty() || path.starts(name));
            let variable = Variable {
                place: places.remove(name).unwrap_or_default(),
                kind: body
                    .get("type")
                    .map(|kind| Type::new(kind, &mut |default| constants.value(default)))
                    .unwrap_or_default(),
                default: constants.attribute(body, "default"),
                sensitive: body.is_true("sensitive"),
                ephemeral: body.is_true("ephemeral"),
                nullable: body.get("nullable").is_none() || body.is_true("nullable"),
                uses: uses.map(|path| path.iter().skip(1).collect()).collect(),
            };
            self.variables.insert(name.to_owned(), variable);
        }
    }

    pub fn blocks_of<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a HclBlock> {
        self.blocks.iter().filter(move |block| block.kind == kind)
    }

    pub fn outputs(&self) -> impl Iterator<Item = &str> {
        self.blocks_of("output").map(HclBlock::label)
    }

    /// False where the code shows that the output has a value: a string, a collection or a resource's attribute.
    pub fn output_may_be_null(&self, name: &str) -> bool {
        let output = self
            .blocks_of("output")
            .find(|output| output.label() == name);
        match output.and_then(|output| output.body.get("value")) {
            Some(Expr::Get(base, _)) => {
                matches!(&**base, Expr::Name(name) if ["var", "local", "module"].contains(&name.as_str()))
            }
            other => matches!(other, Some(Expr::Null | Expr::If(_) | Expr::Call(..))),
        }
    }

    /// The resource's attribute that an output is, such as `aws_vpc.main.tags.team`, if the output is nothing more.
    pub fn output_attribute(&self, name: &str) -> Option<KeyPath> {
        let value = self
            .blocks_of("output")
            .find(|output| output.label() == name)?
            .body
            .get("value")?;
        let Expr::Get(base, steps) = value else {
            return None;
        };
        let Expr::Name(first) = &**base else {
            return None;
        };
        let key = |step: &Accessor| match step {
            Accessor::Index(Expr::Number(position)) => Some(position.to_string()),
            Accessor::Index(Expr::Text(key)) | Accessor::Key(key) => Some(key.clone()),
            _ => None,
        };
        [Some(first.clone())]
            .into_iter()
            .chain(steps.iter().map(key))
            .collect()
    }

    pub fn is_hosted(&self) -> bool {
        self.backend()
            .is_some_and(|block| block.kind == "cloud" || block.label() == "remote")
    }

    /// The `backend` or `cloud` block.
    pub fn backend(&self) -> Option<&HclBlock> {
        let settings = self
            .blocks_of("terraform")
            .flat_map(|block| &block.body.blocks);
        settings
            .filter(|block| block.kind == "backend" || block.kind == "cloud")
            .last()
    }
}
