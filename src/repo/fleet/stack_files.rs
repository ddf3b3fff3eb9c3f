//! Adds to a tree the files that `terragrunt stack generate` would write, so that their units are read as any others.
//! The units then run on what Terragrunt itself generates.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;

use crate::{
    model::{path::RepoPath, problem::Problem},
    repo::{
        config::Config,
        hcl::{
            CodeCache, SourceLocation,
            partial::Partial,
            reader::Reader,
            terragrunt::{
                self,
                stack::{
                    AUTOINCLUDE_FILE, AUTOINCLUDE_STACK_FILE, Component, MAX_VALUE_DEPTH,
                    STACK_FILE, VALUES_FILE, components, is_a_pattern, spell,
                },
            },
        },
        tree::{Generated, Tree},
    },
};

const MAX_NESTING: usize = 8;

#[derive(Default)]
pub struct StackFiles {
    /// The folders that units and stacks are copied from, which are no units themselves.
    pub sources: BTreeSet<RepoPath>,
    /// The folders whose units may not all have been found.
    pub unreadable: BTreeSet<RepoPath>,
    pub problems: Vec<Problem>,
    files: BTreeMap<RepoPath, (RepoPath, Generated)>,
}

impl StackFiles {
    pub fn expand(real: &Arc<Tree>, config: &Config, cache: &CodeCache) -> (Arc<Tree>, Self) {
        let mut tops = Vec::new();
        for stack in &config.stacks {
            for file in real
                .under(&stack.path.fixed)
                .filter(|file| file.name() == STACK_FILE)
            {
                let is_hidden = file
                    .parts()
                    .skip(stack.path.fixed.parts().count())
                    .any(|part| part.starts_with('.'));
                if !is_hidden && !stack.exclude.iter().any(|glob| glob.covers(file)) {
                    tops.push(file);
                }
            }
        }
        let tops = tops
            .into_iter()
            .unique()
            .filter(|file| !is_a_pattern(&Reader::new(real, cache), file))
            .collect_vec();
        let (tree, all) = Self::of(real, &tops, cache);
        // A stack that another stack copies is only a pattern.
        let not_copied = tops
            .iter()
            .copied()
            .filter(|file| !all.sources.contains(&file.parent()))
            .collect_vec();
        if not_copied.len() == tops.len() {
            (tree, all)
        } else {
            Self::of(real, &not_copied, cache)
        }
    }

    fn of(real: &Arc<Tree>, tops: &[&RepoPath], cache: &CodeCache) -> (Arc<Tree>, Self) {
        let mut all = Self::default();
        let mut tree = real.clone();
        let mut open = tops
            .iter()
            .map(|file| (file.parent(), (*file).clone()))
            .collect_vec();
        for _ in 0..MAX_NESTING {
            if open.is_empty() {
                break;
            }
            open = open
                .iter()
                .flat_map(|(top, file)| all.add(real, Reader::new(&tree, cache), top, file))
                .collect();
            tree = Arc::new(real.with_generated(&all.files));
        }
        all.unreadable.extend(open.into_iter().map(|(top, _)| top));
        (tree, all)
    }

    /// Adds what the stack file `file` generates. Returns the stack files among that, each with `top`.
    fn add(
        &mut self,
        real: &Tree,
        reader: Reader<'_>,
        top: &RepoPath,
        file: &RepoPath,
    ) -> Vec<(RepoPath, RepoPath)> {
        let all = match components(reader, file) {
            Ok(all) => all,
            Err(problem) => {
                self.give_up(top, problem);
                return Vec::new();
            }
        };
        let mut inner = Vec::new();
        for component in &all {
            match files_of(real, component, &all, &file.parent()) {
                // What has been generated and committed is a unit like any other.
                Ok((folder, ..))
                    if terragrunt::config_file(real, &folder).is_some() && !is_hidden(&folder) => {}
                Ok((folder, source, files)) => {
                    if component.is_a_stack {
                        inner.push((top.clone(), folder.child(STACK_FILE)));
                    }
                    if let Some(source) = source {
                        self.sources.insert(source);
                    }
                    for (name, content) in files {
                        self.files
                            .insert(folder.child(&name), (top.clone(), content));
                    }
                }
                Err(problem) => self.give_up(top, problem),
            }
        }
        inner
    }

    fn give_up(&mut self, top: &RepoPath, problem: Problem) {
        let message = format!(
            "{}; so units of this stack are never selected",
            problem.message
        );
        self.problems
            .push(problem.place.warning(message, problem.fix));
        self.unreadable.insert(top.clone());
    }
}

fn is_hidden(folder: &RepoPath) -> bool {
    folder.parts().any(|part| part.starts_with('.'))
}

type GeneratedFiles = Vec<(String, Generated)>;

/// The component's folder, the folder that the component is copied from, and the component's files.
fn files_of(
    real: &Tree,
    component: &Component,
    all: &[Component],
    beside: &RepoPath,
) -> Result<(RepoPath, Option<RepoPath>, GeneratedFiles), Problem> {
    let refuse = |message: &str, fix: &str| component.place.clone().error(message, fix);
    let folder = component
        .folder
        .clone()
        .ok_or_else(|| refuse("this `path` is not known", "write it out"))?;
    let source = match terragrunt::source_location(&component.source, beside) {
        Some(SourceLocation::Exact(source)) if real.is_folder(&source) => Some(source),
        Some(_) => {
            return Err(refuse(
                "this `source` is no folder of the repository",
                "start it with `get_repo_root()`",
            ));
        }
        None if component.is_a_stack => {
            return Err(refuse(
                "a remote stack cannot be read",
                "copy its terragrunt.stack.hcl into the repository",
            ));
        }
        None => None,
    };
    let mut files = match &source {
        Some(source) => copies_of(real, source),
        None => vec![(
            "terragrunt.hcl".into(),
            Generated::Text(stand_in(real, component, &folder, all, beside)),
        )],
    };
    let values = component.values.pairs().unwrap_or_default().into_iter();
    let is_name = |name: &&str| {
        name.chars()
            .all(|c| c.is_alphanumeric() || "_-".contains(c))
    };
    let line = |(name, value): (Partial, Partial)| {
        Some(format!(
            "{} = {}\n",
            name.exact().filter(is_name)?,
            spell(&value, MAX_VALUE_DEPTH)
        ))
    };
    let mut text = format!(
        "# {}\n{}",
        component.digest.short(),
        values.filter_map(line).join("")
    );
    // Terragrunt leaves the catalog's own file where the stack gives no values.
    if component.values == Partial::Null
        && let Some(source) = &source
        && let Some(file) = real.file(&source.child(VALUES_FILE))
    {
        text += &real.text(&file)?;
    }
    if let Some(included) = &component.autoinclude {
        let name = if component.is_a_stack {
            AUTOINCLUDE_STACK_FILE
        } else {
            AUTOINCLUDE_FILE
        };
        files.push((name.into(), Generated::Text(included.clone())));
    }
    files.push((VALUES_FILE.into(), Generated::Text(text)));
    Ok((folder, source, files))
}

fn copies_of(real: &Tree, source: &RepoPath) -> GeneratedFiles {
    let cache = CodeCache::default();
    let listed = Reader::new(real, &cache).list(source);
    listed
        .into_iter()
        .filter_map(|(name, file)| Some((name, Generated::CopyOf(real.file(&file)?))))
        .collect()
}

/// A terragrunt.hcl for a unit whose real config is remote. The unit is taken to read the files beside and above its
/// stack file, and to depend on each unit that one of its values leads to.
fn stand_in(
    real: &Tree,
    component: &Component,
    folder: &RepoPath,
    all: &[Component],
    beside: &RepoPath,
) -> String {
    let quoted = |value: Partial| spell(&value, 0);
    let values = component.values.pairs().unwrap_or_default().into_iter();
    let paths = values
        .filter_map(|(_, value)| folder.join(value.exact().filter(|path| path.starts_with('.'))?));
    let needed = paths.filter(|path| {
        path != folder && all.iter().any(|other| other.folder.as_ref() == Some(path))
    });
    let dependency = |(number, path)| {
        format!(
            "dependency \"d{number}\" {{ config_path = {} }}\n",
            quoted(Partial::absolute(&path))
        )
    };
    let is_config = |file: &&RepoPath| {
        [".hcl", ".yaml", ".json"]
            .iter()
            .any(|end| file.name().ends_with(end))
    };
    let above = beside
        .ancestors()
        .skip(1)
        .flat_map(|above| real.inside(&above).filter(is_config).cloned().collect_vec());
    let read = real.under(beside).cloned().chain(above);
    let read =
        read.filter(|file| ![STACK_FILE, "fleetrun.yaml", "README.md"].contains(&file.name()));
    format!(
        "terraform {{ source = \"git::remote\" }}\n{}locals {{ read = [dependency, {}] }}\n",
        needed.enumerate().map(dependency).join(""),
        read.map(|file| format!("mark_as_read({})", quoted(Partial::absolute(&file))))
            .join(", ")
    )
}
