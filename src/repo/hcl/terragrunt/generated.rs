//! The files that `generate` blocks write, and what the code in them reads.

use itertools::Itertools;

use super::TerragruntSettings;
use crate::{
    model::{digest::Hasher, path::RepoPath},
    repo::{
        config::Tool,
        hcl::{
            eval::{Eval, NamedValues, constant_settings},
            location::{SourceLocation, locate},
            partial::{Partial, TOP},
            reader::Reader,
            syntax, terraform,
        },
    },
};

/// `block` has the attributes of a `generate` block.
pub(super) fn add(settings: &mut TerragruntSettings, label: &str, block: &Partial) {
    settings.generates_code = true;
    settings
        .generated_code
        .extend(block.get("contents").choices().iter().map(Partial::spelled));
    add_file(settings, label, block);
    // A block replaces an included one of the same name.
    settings.generated_backends.remove(label);
    let contents = block.get("contents");
    let names_a_backend = |choice: &Partial| choice.spelled().contains("backend \"");
    if contents.choices().iter().any(names_a_backend) && block.get("disable").truth() != Some(true)
    {
        settings
            .generated_backends
            .insert(label.to_owned(), backend_in(block));
    }
}

/// `None` unless the block is sure to write its file, and the code is sure to be one backend's.
fn backend_in(block: &Partial) -> Option<(Partial, Partial)> {
    let disable = block.get("disable");
    let is_enabled = disable == Partial::Failed || disable.truth() == Some(false);
    if !is_enabled || block.get("if_exists").exact()? == "skip" {
        return None;
    }
    let Partial::Text(code) = block.get("contents") else {
        return None;
    };
    let body = syntax::parse("generated.tf", &code).ok()?;
    let backend = body
        .blocks_of("terraform")
        .flat_map(|settings| settings.body.blocks_of("backend"))
        .exactly_one()
        .ok()?;
    Some((
        Partial::text(backend.label()),
        constant_settings(&backend.body),
    ))
}

pub(super) fn add_file(settings: &mut TerragruntSettings, label: &str, block: &Partial) {
    let known = |value: Partial| match value {
        Partial::Failed | Partial::Null => Some(String::new()),
        Partial::Bool(truth) => Some(truth.to_string()),
        text => text.exact().map(str::to_owned),
    };
    if let Some(earlier_files) = settings.generated_files
        && let Some(path) = known(block.get("path"))
        && let Some(is_disabled) = known(block.get("disable"))
    {
        settings.generated_files = Some(
            Hasher::default()
                .add(earlier_files)
                .add(label)
                .add(path)
                .add(is_disabled)
                .finish(),
        );
    } else {
        settings.generated_files = None;
    }
}

/// Counts the modules and files that the generated code names, for a unit whose code runs from `folder`.
pub fn read_generated(reader: &Reader<'_>, settings: &TerragruntSettings, folder: &RepoPath) {
    for code in &settings.generated_code {
        // Code with unknown parts may not parse, so module calls are found in its text.
        let sources = code.split("source").skip(1).filter_map(|rest| {
            let value = rest
                .trim_start_matches(['"', ' ', '\t'])
                .strip_prefix(['=', ':'])?;
            value.trim_start().strip_prefix('"')?.split('"').next()
        });
        for source in sources.filter(|source| source.starts_with([TOP, '.'])) {
            read_module(reader, source, folder);
        }
        if code.contains("file")
            && let Ok(body) = syntax::parse("generated.tf", code)
        {
            for block in &body.blocks {
                reader.through("`generate`", || {
                    Eval::new(reader, &Paths(folder), folder).block(&block.body, false)
                });
            }
        }
    }
}

fn read_module(reader: &Reader<'_>, source: &str, from: &RepoPath) {
    match locate(source, from) {
        SourceLocation::Exact(module) => {
            let called = terraform::analyse(
                Reader::new(reader.tree, reader.cache),
                &module,
                Tool::Terragrunt,
                None,
            );
            reader.through("`generate`", || {
                for file in called.reads.files.keys() {
                    reader.content(file);
                }
            });
        }
        SourceLocation::Somewhere { folder, .. } => {
            let step =
                format!("`generate` with a source that is not known, so all of {folder} counts");
            reader.guess(&step, || reader.folder(&folder, |_| true));
        }
        SourceLocation::Outside => {}
    }
}

/// Of the names in a root module, only `path` is known.
struct Paths<'a>(&'a RepoPath);

impl NamedValues for Paths<'_> {
    fn member(&self, name: &str, _: Option<&str>) -> Partial {
        if name == "path" {
            Partial::absolute(self.0)
        } else {
            Partial::Unknown
        }
    }
}
