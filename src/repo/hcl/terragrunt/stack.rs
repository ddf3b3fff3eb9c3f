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
    /// Where it is generated. `None` if that is not known.
    pub folder: Option<RepoPath>,
    /// Null if it gives none.
    pub values: Partial,
    /// What its `autoinclude` block becomes.
    pub autoinclude: Option<String>,
    /// Changes whenever its source or values may, although they are known only in part.
    pub digest: Digest,
}

/// Whether `file` reads `values` and has none beside it, so that it works only where a stack copies it to.
pub fn is_a_pattern(reader: &Reader<'_>, file: &RepoPath) -> bool {
    let mut uses = Vec::new();
    reader.parse(file).iter().for_each(|body| body.references("values", &mut uses));
    !uses.is_empty() && reader.tree.file(&file.parent().child(VALUES_FILE)).is_none()
}

pub fn components(reader: Reader<'_>, file: &RepoPath) -> Result<Vec<Component>, Problem> {
    let (body, folder) = (reader.parse(file)?, file.parent());
    let shared = SharedTerragruntReads::new(&reader, &folder);
    let own = TerragruntFile::new(&shared, file, &body, &folder, Vec::new());
    let code =
        |block: &HclBlock| block.body.attributes.iter().map(|own| format!("{} {:?}", own.name, own.value)).join("\n");
    let locals = body.blocks_of("locals").map(code).join("\n");
    let component = |block: &HclBlock| {
        let mut values = own.eval().attributes(&block.body);
        let mut take = |name: &str| values.remove(name).unwrap_or(Partial::Null);
        let start = match take("no_dot_terragrunt_stack").truth() {
            Some(true) => folder.clone(),
            _ => folder.child(GENERATED_FOLDER),
        };
        let (code, path) = (code(block), take("path"));
        Component {
            place: Place::line(file, block.line),
            is_a_stack: block.kind == "stack",
            source: take("source"),
            folder: path.exact().and_then(|path| start.join(path)),
            values: take("values"),
            autoinclude: None,
            digest: Hasher::default().add(if code.contains("\"local\"") { &locals } else { "" }).add(code).finish(),
        }
    };
    // A block that the stack above includes takes the place of one with its name.
    let from_above = folder.child(AUTOINCLUDE_STACK_FILE);
    let from_above =
        if reader.tree.file(&from_above).is_some() { reader.parse(&from_above)? } else { Default::default() };
    let is_replaced = |block: &&HclBlock| from_above.blocks_of(&block.kind).any(|other| other.labels == block.labels);
    let blocks = body.blocks.iter().filter(|block| !is_replaced(block)).chain(&from_above.blocks);
    let blocks = blocks.filter(|block| ["unit", "stack"].contains(&block.kind.as_str()));
    let mut components = blocks.clone().map(component).collect_vec();
    let paths = blocks.clone().zip(&components).filter_map(|(block, component)| {
        Some(((block.kind.as_str(), block.label()), Partial::absolute(component.folder.as_ref()?)))
    });
    let paths: BTreeMap<(&str, &str), Partial> = paths.collect();
    // Terragrunt fills in what only the stack file knows, and leaves the rest to the unit.
    let known_here = |expression: &Expr| {
        let Expr::Get(base, steps) = expression else { return None };
        match (&**base, steps.as_slice()) {
            (Expr::Name(name), _) if name == "local" || name == "values" => Some(own.eval().value(expression)),
            (Expr::Name(kind), [Accessor::Key(name), Accessor::Key(key)]) if key == "path" => {
                paths.get(&(kind.as_str(), name.as_str())).cloned()
            }
            _ => None,
        }
    };
    for (block, component) in blocks.zip(&mut components) {
        if let Some(included) = block.body.blocks_of("autoinclude").next() {
            let text =
                printer::body(&included.body, &|expression| Some(spell(&known_here(expression)?, MAX_VALUE_DEPTH)));
            // A local that is known only in part may change without showing in the text.
            let mut used = Vec::new();
            included.body.references("local", &mut used);
            component.digest = Hasher::default()
                .add(component.digest)
                .add(&text)
                .add(if used.is_empty() { "" } else { &locals })
                .finish();
            component.autoinclude = Some(text);
        }
    }
    let (reads, _) = reader.finish();
    components.iter_mut().for_each(|own| own.digest = Hasher::default().add(own.digest).add(reads.digest).finish());
    Ok(components)
}

/// An expression that evaluates to `value` again.
pub fn spell(value: &Partial, depth: usize) -> String {
    let inner = |item: &Partial| spell(item, depth.saturating_sub(1));
    match value {
        Partial::Null => "null".into(),
        Partial::Bool(_) | Partial::Number(_) => value.spelled().to_string(),
        Partial::Text(text) => quoted(text),
        Partial::List(items) | Partial::Set(items) if depth > 0 => format!("[{}]", items.iter().map(inner).join(", ")),
        Partial::Map(fields) if depth > 0 => {
            format!("{{{}}}", fields.iter().map(|(key, item)| format!("{} = {}", quoted(key), inner(item))).join(", "))
        }
        Partial::OneOf(choices) if depth > 0 && choices.len() < 8 => {
            format!("[{}][unknown]", choices.iter().map(inner).join(", "))
        }
        _ => "unknown".into(),
    }
}
