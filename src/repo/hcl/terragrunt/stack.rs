//! The `unit` and `stack` blocks of a terragrunt.stack.hcl.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{SharedTerragruntReads, TerragruntFile};
use crate::{
    model::{
        digest::{Digest, Hasher},
        path::RepoPath,
        problem::{Place, Problem},
    },
    repo::hcl::{
        partial::Partial,
        reader::Reader,
        syntax::{
            Accessor, Expr, HclBlock,
            printer::{self, quoted},
        },
    },
};

pub const STACK_FILE: &str = "terragrunt.stack.hcl";
pub const VALUES_FILE: &str = "terragrunt.values.hcl";
pub const AUTOINCLUDE_FILE: &str = "terragrunt.autoinclude.hcl";
pub const AUTOINCLUDE_STACK_FILE: &str = "terragrunt.autoinclude.stack.hcl";
pub const GENERATED_FOLDER: &str = ".terragrunt-stack";
pub const MAX_VALUE_DEPTH: usize = 16;

pub struct Component {
    pub place: Place,
    pub is_a_stack: bool,
    pub source: Partial,
    /// Where the component is generated. `None` if the folder is not known.
    pub folder: Option<RepoPath>,
    /// Null if the block gives no values.
    pub values: Partial,
    /// What the component's `autoinclude` block becomes.
    pub autoinclude: Option<String>,
    /// Changes whenever the source or the values may change, although they are known only in part.
    pub digest: Digest,
}

/// Whether `file` reads `values` and has no values file beside it. Such a file works only where a stack copies it to.
pub fn is_a_pattern(reader: &Reader<'_>, file: &RepoPath) -> bool {
    let mut uses = Vec::new();
    if let Ok(body) = reader.parse(file) {
        body.references("values", &mut uses);
    }
    !uses.is_empty()
        && reader
            .tree
            .file(&file.parent().child(VALUES_FILE))
            .is_none()
}

pub fn components(reader: Reader<'_>, file: &RepoPath) -> Result<Vec<Component>, Problem> {
    let body = reader.parse(file)?;
    let folder = file.parent();
    let shared = SharedTerragruntReads::new(&reader, &folder);
    let stack = TerragruntFile::new(&shared, file, &body, &folder, Vec::new());
    let locals_code = body.blocks_of("locals").map(code_of).join("\n");
    // A block that the stack above includes replaces the block of the same name.
    let from_above = folder.child(AUTOINCLUDE_STACK_FILE);
    let from_above = if reader.tree.file(&from_above).is_some() {
        reader.parse(&from_above)?
    } else {
        Default::default()
    };
    let is_replaced = |block: &&HclBlock| {
        from_above
            .blocks_of(&block.kind)
            .any(|other| other.labels == block.labels)
    };
    let blocks = body
        .blocks
        .iter()
        .filter(|block| !is_replaced(block))
        .chain(&from_above.blocks);
    let blocks = blocks.filter(|block| ["unit", "stack"].contains(&block.kind.as_str()));
    let mut components = blocks
        .clone()
        .map(|block| read_component(&stack, block, &locals_code))
        .collect_vec();

    let mut paths = ComponentPaths::new();
    for (block, component) in blocks.clone().zip(&components) {
        if let Some(folder) = &component.folder {
            paths.insert(
                (block.kind.as_str(), block.label()),
                Partial::absolute(folder),
            );
        }
    }
    for (block, component) in blocks.zip(&mut components) {
        if let Some(included) = block.body.blocks_of("autoinclude").next() {
            let text = printer::body(&included.body, &|expression| {
                let value = known_to_stack(&stack, &paths, expression)?;
                Some(spell(&value, MAX_VALUE_DEPTH))
            });
            // A local that is known only in part may change without showing in the text.
            let mut references = Vec::new();
            included.body.references("local", &mut references);
            let used_locals = if references.is_empty() {
                ""
            } else {
                &locals_code
            };
            component.digest = Hasher::default()
                .add(component.digest)
                .add(&text)
                .add(used_locals)
                .finish();
            component.autoinclude = Some(text);
        }
    }

    let (reads, _) = reader.finish();
    for component in &mut components {
        component.digest = Hasher::default()
            .add(component.digest)
            .add(reads.digest)
            .finish();
    }
    Ok(components)
}

/// The absolute path of each component, by the kind and the label of its block.
type ComponentPaths<'a> = BTreeMap<(&'a str, &'a str), Partial>;

/// A block's attributes as text, for hashing.
fn code_of(block: &HclBlock) -> String {
    block
        .body
        .attributes
        .iter()
        .map(|attribute| format!("{} {:?}", attribute.name, attribute.value))
        .join("\n")
}

/// Evaluates a `unit` or `stack` block, apart from its `autoinclude`.
fn read_component(stack: &TerragruntFile<'_>, block: &HclBlock, locals_code: &str) -> Component {
    let mut values = stack.eval().attributes(&block.body);
    let mut take = |name: &str| values.remove(name).unwrap_or(Partial::Null);
    let start = if take("no_dot_terragrunt_stack").truth() == Some(true) {
        stack.folder.clone()
    } else {
        stack.folder.child(GENERATED_FOLDER)
    };
    let path = take("path");
    let code = code_of(block);
    let used_locals = if code.contains("\"local\"") {
        locals_code
    } else {
        ""
    };
    Component {
        place: Place::line(stack.path, block.line),
        is_a_stack: block.kind == "stack",
        source: take("source"),
        folder: path.exact().and_then(|path| start.join(path)),
        values: take("values"),
        autoinclude: None,
        digest: Hasher::default().add(used_locals).add(code).finish(),
    }
}

/// The value of an expression in an `autoinclude`, if only the stack file knows it. Terragrunt fills in such values,
/// and leaves the other expressions to the unit.
fn known_to_stack(
    stack: &TerragruntFile<'_>,
    paths: &ComponentPaths<'_>,
    expression: &Expr,
) -> Option<Partial> {
    let Expr::Get(base, steps) = expression else {
        return None;
    };
    match (&**base, steps.as_slice()) {
        (Expr::Name(name), _) if name == "local" || name == "values" => {
            Some(stack.eval().value(expression))
        }
        (Expr::Name(kind), [Accessor::Key(name), Accessor::Key(key)]) if key == "path" => {
            paths.get(&(kind.as_str(), name.as_str())).cloned()
        }
        _ => None,
    }
}

/// An expression that evaluates to `value` again.
pub fn spell(value: &Partial, depth: usize) -> String {
    let inner = |item: &Partial| spell(item, depth.saturating_sub(1));
    match value {
        Partial::Null => "null".into(),
        Partial::Bool(_) | Partial::Number(_) => value.spelled().to_string(),
        Partial::Text(text) => quoted(text),
        Partial::List(items) | Partial::Set(items) if depth > 0 => {
            format!("[{}]", items.iter().map(inner).join(", "))
        }
        Partial::Map(fields) if depth > 0 => {
            format!(
                "{{{}}}",
                fields
                    .iter()
                    .map(|(key, item)| format!("{} = {}", quoted(key), inner(item)))
                    .join(", ")
            )
        }
        Partial::OneOf(choices) if depth > 0 && choices.len() < 8 => {
            format!("[{}][unknown]", choices.iter().map(inner).join(", "))
        }
        _ => "unknown".into(),
    }
}
