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
    /// With override files merged in.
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
    /// The parts of `value` that the module can read. `None` if it never uses the variable.
    pub fn visible(&self, value: &Value) -> Option<Value> {
        let paths: Vec<&[String]> = self.uses.iter().map(|path| &**path).collect();
        (!paths.is_empty()).then(|| self.kind.project(value, &paths))
    }
}

fn is_evaluated_early(block: &HclBlock) -> bool {
    let mut found = Vec::new();
    for name in ["var", "local"] {
        let keys: &[&str] = match block.kind.as_str() {
            "module" => &["source", "version"],
            "provider" => &["for_each"],
            _ => &[],
        };
        keys.iter().filter_map(|key| block.body.get(key)).for_each(|value| value.references(name, &mut found));
        block
            .body
            .blocks
            .iter()
            .filter(|_| block.kind == "terraform")
            .for_each(|own| own.body.references(name, &mut found));
    }
    !found.is_empty()
}

impl Module {
    /// Parses the module without counting its files as read.
    pub fn peek(reader: &Reader<'_>, folder: &RepoPath, tool: Tool) -> Arc<Self> {
        let tree = reader.tree;
        let folders = reader.candidates(folder).filter_map(|folder| tree.resolve(&folder).path);
        let mut files: Vec<RepoPath> = folders.flat_map(|folder| code_files(tree, &folder, tool)).collect();
        let is_override = |file: &RepoPath| {
            file.name().split('.').next().is_some_and(|stem| stem == "override" || stem.ends_with("_override"))
        };
        files.sort_by_key(|file| (is_override(file), file.name().to_owned()));
        files.dedup_by(|later, earlier| later.name() == earlier.name());
        let mut key = Hasher::default();
        for file in &files {
            key.add(file.as_str()).add(tree.file(file).and_then(|real| tree.digest(&real)).unwrap_or_default());
        }
        reader.cache.modules.get((key.finish(), tool), || {
            let mut module = Self::default();
            let mut places = BTreeMap::new();
            for file in files.iter().filter(|file| tree.file(file).is_some()) {
                match reader.parse(file) {
                    Ok(body) => {
                        places.extend(
                            body.blocks_of("variable")
                                .map(|block| (block.label().to_owned(), Place::line(file, block.line))),
                        );
                        module.add(&body, is_override(file));
                    }
                    Err(problem) => module.problems.push(problem),
                }
            }
            module.files = files;
            let mut used = Vec::new();
            module.blocks.iter().for_each(|block| block.body.references("terraform", &mut used));
            module.reads_workspace = used.iter().any(|path| path.starts("workspace"));
            module.evaluates_early = module.blocks.iter().any(is_evaluated_early);
            module.declare(&Reader::new(tree, reader.cache), places);
            Arc::new(module)
        })
    }

    pub fn load(reader: &Reader<'_>, folder: &RepoPath, tool: Tool) -> Arc<Self> {
        let module = Self::peek(reader, folder, tool);
        reader.follow(folder);
        module.files.iter().for_each(|file| drop(reader.content(file)));
        module.problems.iter().for_each(|problem| reader.unreadable(problem.clone()));
        module
    }

    fn add(&mut self, body: &Body, overrides: bool) {
        for block in &body.blocks {
            if block.kind == "locals" {
                self.locals.extend(block.body.attributes.iter().map(|local| (local.name.clone(), local.value.clone())));
            }
            match self
                .blocks
                .iter_mut()
                .take_while(|_| overrides)
                .find(|base| base.kind == block.kind && base.labels == block.labels)
            {
                Some(base) => {
                    base.body.attributes.extend(block.body.attributes.iter().cloned());
                    base.body.blocks.extend(block.body.blocks.iter().cloned());
                }
                None => self.blocks.push(block.clone()),
            }
        }
    }

    fn declare(&mut self, reader: &Reader<'_>, mut places: BTreeMap<String, Place>) {
        let top = RepoPath::default();
        let mut constants = Eval::new(reader, &NoNames, &top);
        let mut references = Vec::new();
        self.blocks.iter().for_each(|block| block.body.references("var", &mut references));
        let declare = |block: &HclBlock| {
            let (name, body) = (block.label(), &block.body);
            let own = references.iter().filter(|path| path.is_empty() || path.starts(name));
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
                uses: own.map(|path| path.iter().skip(1).collect()).collect(),
            };
            (name.to_owned(), variable)
        };
        self.variables = self.blocks.iter().filter(|block| block.kind == "variable").map(declare).collect();
    }

    pub fn blocks_of<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a HclBlock> {
        self.blocks.iter().filter(move |block| block.kind == kind)
    }

    pub fn outputs(&self) -> impl Iterator<Item = &str> {
        self.blocks_of("output").map(HclBlock::label)
    }

    /// False where the code shows that the output has a value: a string, a collection or a resource's attribute.
    pub fn output_may_be_null(&self, name: &str) -> bool {
        match self.blocks_of("output").find(|output| output.label() == name).and_then(|output| output.body.get("value"))
        {
            Some(Expr::Get(base, _)) => {
                matches!(&**base, Expr::Name(name) if ["var", "local", "module"].contains(&name.as_str()))
            }
            other => matches!(other, Some(Expr::Null | Expr::If(_) | Expr::Call(..))),
        }
    }

    /// The resource's attribute that an output is, such as `aws_vpc.main.tags.team`, if it is no more than that.
    pub fn output_attribute(&self, name: &str) -> Option<KeyPath> {
        let value = self.blocks_of("output").find(|output| output.label() == name)?.body.get("value")?;
        let Expr::Get(base, steps) = value else { return None };
        let Expr::Name(first) = &**base else { return None };
        let key = |step: &Accessor| match step {
            Accessor::Index(Expr::Number(position)) => Some(position.to_string()),
            Accessor::Index(Expr::Text(key)) | Accessor::Key(key) => Some(key.clone()),
            _ => None,
        };
        [Some(first.clone())].into_iter().chain(steps.iter().map(key)).collect()
    }

    pub fn is_hosted(&self) -> bool {
        self.backend().is_some_and(|block| block.kind == "cloud" || block.label() == "remote")
    }

    /// The `backend` or `cloud` block.
    pub fn backend(&self) -> Option<&HclBlock> {
        let settings = self.blocks_of("terraform").flat_map(|block| &block.body.blocks);
        settings.filter(|block| block.kind == "backend" || block.kind == "cloud").last()
    }
}
