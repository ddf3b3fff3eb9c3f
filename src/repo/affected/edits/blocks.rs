//! The blocks that tell the tool how to get from an old state to a new one. A unit that is never applied with such a
//! block loses a resource, or cannot read its state.

use std::collections::{BTreeMap, BTreeSet};

use super::ChangedFile;
use crate::{
    model::{
        digest::Digest,
        edit::{ShortHash, Subject, ValueChange},
        path::RepoPath,
    },
    repo::hcl::syntax::{self, Accessor, Body, Expr, HclBlock},
};

/// What the changed files of one folder hold on one side of a commit.
#[derive(Default)]
struct Declarations {
    blocks: BTreeMap<Subject, Migration>,
    /// Addresses of resources and modules.
    declared: BTreeSet<String>,
}

#[derive(Default)]
struct Migration {
    from: Option<String>,
    to: Option<String>,
}

pub fn edits(changed: &[ChangedFile<'_>]) -> Vec<ValueChange> {
    let mut folders: BTreeMap<RepoPath, [Declarations; 2]> = BTreeMap::new();
    for file in changed {
        if [".tf", ".tofu", ".tf.json", ".tofu.json"]
            .iter()
            .any(|suffix| file.path.name().ends_with(suffix))
        {
            let sides = folders.entry(file.path.parent()).or_default();
            for (side, text) in sides.iter_mut().zip([&file.before, &file.after]) {
                side.add(&syntax::parse(file.path.as_str(), text).unwrap_or_default());
            }
        }
    }
    let mut edits = Vec::new();
    for [before, after] in folders.values() {
        for name in after
            .blocks
            .keys()
            .filter(|name| !before.blocks.contains_key(*name))
        {
            edits.push(ValueChange::appears(name.clone()));
        }
        for (name, migration) in before
            .blocks
            .iter()
            .filter(|(name, _)| !after.blocks.contains_key(*name))
        {
            let mut edit = ValueChange::disappears(name.clone());
            if migration.is_undone(before, after) {
                edit.after = ShortHash::OBSOLETE.into();
            }
            edits.push(edit);
        }
    }
    edits
}

impl Declarations {
    fn add(&mut self, body: &Body) {
        for block in &body.blocks {
            match (block.kind.as_str(), block.labels.as_slice()) {
                ("resource", [kind, name]) => {
                    self.declared.insert(format!("{kind}.{name}"));
                }
                ("module", [name]) => {
                    self.declared.insert(format!("module.{name}"));
                }
                ("moved" | "removed" | "import", _) => {
                    let migration = Migration {
                        from: address(block, "from"),
                        to: address(block, "to"),
                    };
                    let target = migration
                        .to
                        .as_ref()
                        .or(migration.from.as_ref())
                        .cloned()
                        .unwrap_or_default();
                    let ends = ["from", "to"].map(|name| argument(block, name));
                    // Instances of one resource may each have a block.
                    let tag = Digest::of(format!("{ends:?}")).short();
                    let name = format!("the `{}` block {} of {target}", block.kind, &tag[..6]);
                    self.blocks.insert(Subject::Block(name), migration);
                }
                ("terraform", _) => {
                    for encryption in block
                        .body
                        .blocks
                        .iter()
                        .filter(|inner| inner.kind == "encryption")
                    {
                        if has_a_fallback(encryption) {
                            let tag =
                                Digest::of(syntax::printer::body(&encryption.body, &|_| None))
                                    .short();
                            let name = format!("the encryption fallback {}", &tag[..6]);
                            self.blocks
                                .insert(Subject::Fallback(name), Migration::default());
                        }
                    }
                }
                _ => {}
            }
        }
    }
}

impl Migration {
    /// Whether the commit that drops the block also takes back what the block was for.
    fn is_undone(&self, before: &Declarations, after: &Declarations) -> bool {
        match (&self.from, &self.to) {
            (Some(from), _) => after.declared.contains(from) && !before.declared.contains(from),
            (None, Some(to)) => {
                let moves_on = after
                    .blocks
                    .values()
                    .any(|other| other.from.as_ref() == Some(to));
                before.declared.contains(to) && !after.declared.contains(to) && !moves_on
            }
            (None, None) => false,
        }
    }
}

fn has_a_fallback(block: &HclBlock) -> bool {
    block.kind == "fallback" || block.body.blocks.iter().any(has_a_fallback)
}

fn argument<'a>(block: &'a HclBlock, name: &str) -> Option<&'a Expr> {
    block
        .body
        .attributes
        .iter()
        .find(|attribute| attribute.name == name)
        .map(|attribute| &attribute.value)
}

/// The resource or module call of this folder that an address starts with.
fn address(block: &HclBlock, name: &str) -> Option<String> {
    if let Expr::Get(start, accessors) = argument(block, name)?
        && let (Expr::Name(first), Some(Accessor::Key(second))) = (&**start, accessors.first())
    {
        return Some(format!("{first}.{second}"));
    }
    None
}
