//! The units that `stacks` finds by path.

mod needs;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;
use rayon::prelude::*;

use super::{
    code::{Analyser, Code},
    unit::Draft,
};
use crate::{
    model::{
        id::UnitId,
        path::RepoPath,
        problem::{Place, Problem},
        value::Value,
    },
    repo::{
        config::{
            Stack, StackState, Tool,
            pattern::{Captures, Pattern, fill},
            setting::Setting,
            source::At,
            template::Scope,
        },
        hcl::{
            code_files::code_files,
            module::Module,
            terragrunt::{
                self,
                stack::{self, GENERATED_FOLDER},
            },
        },
        tree::FileKind,
    },
};

/// A stack's unit, before its final id and its needs are set.
pub struct FoundStack<'a> {
    pub draft: Draft,
    pub stack: &'a Stack,
    /// Tells units of one folder apart.
    pub variant: Option<String>,
    /// Whether the unit's `stacks` entry can make several units from one folder, through workspaces or var files.
    fans_out: bool,
}

struct Folder<'a> {
    stack: &'a Stack,
    path: RepoPath,
    captures: Captures,
    tool: Tool,
    code: Arc<Code>,
}

/// What is no unit, and must not be taken for one that was removed.
#[derive(Default)]
pub struct LeftOut {
    /// Folders that may be stacks, but cannot be read well enough to tell.
    pub unreadable: BTreeSet<RepoPath>,
    /// The units that `exclude` names by their id or their var file.
    pub excluded: BTreeSet<UnitId>,
}

/// `patterns` are the folders that stack files copy.
pub fn drafts(
    analyser: &Analyser<'_>,
    patterns: &BTreeSet<RepoPath>,
    problems: &mut Vec<Problem>,
    left_out: &mut LeftOut,
) -> Vec<Draft> {
    let mut folders = Vec::new();
    let mut warnings = Vec::new();
    for stack in &analyser.config.stacks {
        folders.extend(runnable_folders(
            analyser,
            stack,
            &mut warnings,
            &mut left_out.unreadable,
        ));
    }
    // What one entry passes over, another may take.
    let is_taken = |subject: &String| folders.iter().any(|folder| folder.path.as_str() == subject);
    warnings.retain(|warning| !warning.subjects.iter().any(is_taken));
    problems.extend(warnings);
    let copied = folders.extract_if(.., |folder| is_copied(analyser, folder, patterns));
    left_out.unreadable.extend(copied.map(|folder| folder.path));

    let mut all = Vec::new();
    for group in units_by_folder(analyser, &folders, problems).into_values() {
        let shares_folder = group.len() > 1;
        for mut found in group {
            if let Some(variant) = &found.variant
                && (shares_folder || found.fans_out)
            {
                found.draft.id = UnitId::new(format!("{}:{variant}", found.draft.id));
            }
            if is_excluded(analyser, &found) {
                left_out.excluded.insert(found.draft.id);
            } else {
                all.push(found);
            }
        }
    }
    for stack in &analyser.config.stacks {
        if !all.iter().any(|found| std::ptr::eq(found.stack, stack)) {
            let fix = "correct `path`: it must match folders that hold a terragrunt.hcl, or a `backend` or `cloud` block";
            problems.push(
                stack
                    .config
                    .at
                    .child("path")
                    .place()
                    .warning("this entry finds no stack", fix),
            );
        }
    }
    needs::connect(analyser, &mut all, problems);
    all.into_iter().map(|found| found.draft).collect()
}

/// Whether `folder` is one of the `patterns` that stack files copy, or is written as such a pattern and not yet used.
fn is_copied(analyser: &Analyser<'_>, folder: &Folder<'_>, patterns: &BTreeSet<RepoPath>) -> bool {
    if patterns.contains(&folder.path) {
        return true;
    }
    !patterns.is_empty()
        && folder.tool == Tool::Terragrunt
        && stack::is_a_pattern(&analyser.reader(), &folder.path.child("terragrunt.hcl"))
}

/// The units that each folder makes. A folder that a Terragrunt config includes, or has as its source, makes none.
fn units_by_folder<'a, 'f>(
    analyser: &Analyser<'_>,
    folders: &'f [Folder<'a>],
    problems: &mut Vec<Problem>,
) -> BTreeMap<&'f RepoPath, Vec<FoundStack<'a>>> {
    let mut included: BTreeSet<&RepoPath> = BTreeSet::new();
    let mut sources: BTreeSet<&RepoPath> = BTreeSet::new();
    for folder in folders {
        if let Some(settings) = &folder.code.terragrunt {
            included.extend(&settings.includes);
            sources.extend(&folder.code.sources);
        }
    }
    let is_unit = |folder: &&Folder<'_>| match terragrunt::config_file(analyser.tree, &folder.path)
    {
        Some(file) => !included.contains(&file),
        None => !sources.contains(&folder.path),
    };

    let mut by_folder: BTreeMap<&RepoPath, Vec<FoundStack<'_>>> = BTreeMap::new();
    for folder in folders.iter().filter(is_unit) {
        let taken = by_folder.entry(&folder.path).or_default();
        // The first entry that matches a folder wins, unless each names a variant of its own.
        if taken.iter().all(|other| other.variant.is_some()) {
            let mut new = Vec::new();
            for state in &folder.stack.states {
                new.extend(variants(analyser, folder, state, problems));
            }
            new.retain(|found| {
                taken
                    .iter()
                    .all(|other| found.variant.is_some() && other.variant != found.variant)
            });
            taken.extend(new);
        }
    }
    by_folder
}

/// Whether `exclude` names the unit's id, or one of its var files or backend files.
fn is_excluded(analyser: &Analyser<'_>, FoundStack { draft, stack, .. }: &FoundStack<'_>) -> bool {
    if stack.exclude.is_empty() {
        return false;
    }
    let home = &analyser.config.home;
    let files = draft.var_files.iter().chain(&draft.backend_files);
    let file_names =
        files.flat_map(|file| [Some(file.clone()), home.join(&file.seen_from(&draft.root))]);
    let mut names = file_names.chain([home.join(draft.id.as_str())]).flatten();
    names.any(|name| stack.exclude.iter().any(|glob| glob.matches(&name)))
}

/// The runnable folders that one `stacks` entry matches.
fn runnable_folders<'a>(
    analyser: &Analyser<'_>,
    stack: &'a Stack,
    problems: &mut Vec<Problem>,
    unreadable: &mut BTreeSet<RepoPath>,
) -> Vec<Folder<'a>> {
    let candidates = folders_with_code(analyser, stack, problems);
    let inspections: Vec<_> = candidates
        .into_par_iter()
        .filter_map(|path| inspect(analyser, stack, path))
        .collect();
    let mut folders = Vec::new();
    let mut warnings = Vec::new();
    let mut sources = BTreeSet::new();
    for FolderInspection {
        path,
        root,
        is_stack,
        read_problem,
    } in inspections
    {
        match root {
            Some(Ok(folder)) => {
                let others = folder.code.sources.iter().filter(|source| **source != path);
                sources.extend(others.map(RepoPath::to_string));
                if is_stack {
                    folders.push(folder);
                }
            }
            Some(Err(warning)) => warnings.push(warning),
            None => {}
        }
        if let Some(problem) = read_problem {
            let message = format!(
                "{}; so fleetrun cannot tell whether {path} is a stack",
                problem.message
            );
            warnings.push(problem.place.warning(message, problem.fix).about(&path));
            unreadable.insert(path);
        }
    }
    warnings.retain(|warning| {
        warning
            .subjects
            .iter()
            .all(|folder| !sources.contains(folder))
    });
    problems.extend(warnings);
    folders
}

/// The folders below the entry's path that hold Terraform or Terragrunt code. Warns of each link to a stack.
fn folders_with_code(
    analyser: &Analyser<'_>,
    stack: &Stack,
    problems: &mut Vec<Problem>,
) -> BTreeSet<RepoPath> {
    let mut folders = BTreeSet::new();
    for file in analyser.tree.under(&stack.path.fixed) {
        if [".tf", ".tofu", "terragrunt.hcl"]
            .iter()
            .any(|end| file.name().trim_end_matches(".json").ends_with(end))
        {
            folders.insert(file.parent());
        } else if !is_left_out(analyser, stack, file) && links_to_a_stack(analyser, stack, file) {
            let message = "this folder is a symbolic link, so it is not treated as a stack";
            let fix = "move its files here, or give its target an entry in `stacks`";
            problems.push(Place::file(file).warning(message, fix));
        }
    }
    folders
}

/// Whether `path` is hidden, or covered by the entry's `exclude`.
fn is_left_out(analyser: &Analyser<'_>, stack: &Stack, path: &RepoPath) -> bool {
    let is_generated =
        |part: &str| part == GENERATED_FOLDER && generated_in(analyser, path).is_some();
    let mut parts = path.parts().skip(stack.path.fixed.parts().count());
    let is_hidden = parts.any(|part| part.starts_with('.') && !is_generated(part));
    is_hidden || stack.exclude.iter().any(|glob| glob.covers(path))
}

/// What a folder that a `stacks` entry matches turns out to be.
struct FolderInspection<'a> {
    path: RepoPath,
    /// `None` for a module, and a warning for a folder that looks like a root but has no backend.
    root: Option<Result<Folder<'a>, Problem>>,
    /// Whether the folder is a root with something to run.
    is_stack: bool,
    /// Why some code cannot be read, in a folder that was not found to be a stack.
    read_problem: Option<Problem>,
}

/// `None` if the entry does not match `path`, or if a stage has that root.
fn inspect<'a>(
    analyser: &Analyser<'_>,
    stack: &'a Stack,
    path: RepoPath,
) -> Option<FolderInspection<'a>> {
    let captures = stack.path.captures(&path)?;
    let is_stage = analyser
        .config
        .stages
        .iter()
        .any(|stage| stage.root == path);
    if is_stage || is_left_out(analyser, stack, &path) {
        return None;
    }
    let folder = |tool| Folder {
        stack,
        code: analyser.code(&path, tool),
        path: path.clone(),
        captures,
        tool,
    };
    let root = tool_for(analyser, stack, &path).map(|tool| tool.map(folder));
    let is_stack = matches!(&root, Some(Ok(folder)) if has_something_to_run(analyser, folder));
    let read_problem = if is_stack {
        None
    } else {
        unreadable_file(analyser, stack, &path)
    };
    Some(FolderInspection {
        path,
        root,
        is_stack,
        read_problem,
    })
}

fn generated_in(analyser: &Analyser<'_>, folder: &RepoPath) -> Option<RepoPath> {
    analyser
        .tree
        .entries()
        .get(&terragrunt::config_file(analyser.tree, folder)?)?
        .generated_in
        .clone()
}

fn links_to_a_stack(analyser: &Analyser<'_>, stack: &Stack, link: &RepoPath) -> bool {
    if analyser.tree.kind(link) != Some(FileKind::Link) || stack.path.captures(link).is_none() {
        return false;
    }
    let Some(target) = analyser.tree.resolve(link).path else {
        return false;
    };
    let has_entry = analyser
        .config
        .stacks
        .iter()
        .any(|stack| stack.path.captures(&target).is_some());
    !has_entry && matches!(tool_for(analyser, stack, &target), Some(Ok(_)))
}

/// Why some of a folder's code cannot be read.
fn unreadable_file(analyser: &Analyser<'_>, stack: &Stack, folder: &RepoPath) -> Option<Problem> {
    let tree = analyser.tree;
    let tool = stack.config.tool;
    let mut files = code_files(tree, folder, tool)
        .into_iter()
        .chain([folder.child("terragrunt.hcl")]);
    if let Some(link) = files.find(|file| tree.kind(file).is_some() && tree.file(file).is_none()) {
        return Some(Place::file(link).error(
            "this link leads to no file in the repository",
            "correct its target",
        ));
    }
    match terragrunt::config_file(tree, folder) {
        Some(file) => {
            let code = analyser.code(folder, Tool::Terragrunt);
            if let Some(error) = code.problems.iter().find(|problem| problem.is_error()) {
                return Some(error.clone());
            }
            // The file that is not found may be the one with the `source`.
            code.terragrunt.as_ref()?.has_unread_include.then(|| {
                Place::file(&file).error(
                    "the file that this includes is not found",
                    "correct the `path` of the `include`, or add the folder to `exclude`",
                )
            })
        }
        None if tool == Tool::Terragrunt => None,
        None => Module::peek(&analyser.reader(), folder, tool)
            .problems
            .first()
            .cloned(),
    }
}

/// The tool that runs `folder`. `None` if the folder is a module and not a root.
fn tool_for(
    analyser: &Analyser<'_>,
    stack: &Stack,
    folder: &RepoPath,
) -> Option<Result<Tool, Problem>> {
    let tool = stack.config.tool;
    if terragrunt::config_file(analyser.tree, folder).is_some() {
        return Some(Ok(Tool::Terragrunt));
    }
    // Terragrunt's modules often hold an empty backend block, which does not make them roots.
    if tool == Tool::Terragrunt {
        return None;
    }
    let module = Module::peek(&analyser.reader(), folder, tool);
    let mentions_backend = |file: &RepoPath| {
        analyser
            .tree
            .text(file)
            .is_ok_and(|text| text.contains("backend \"") || text.contains("cloud {"))
    };
    if stack.is_without_backend
        || module.backend().is_some()
        || !module.problems.is_empty() && module.files.iter().any(mentions_backend)
    {
        return Some(Ok(tool));
    }
    if module.blocks_of("provider").next().is_some() {
        let message = "a folder that configures a provider but no backend is not a stack";
        let fix = "if this folder is a root, add a backend or set `without_backend`; otherwise add it to `exclude`";
        return Some(Err(stack
            .config
            .at
            .child("path")
            .place()
            .warning(message, fix)
            .about(folder)));
    }
    None
}

/// False for a terragrunt.hcl with no Terraform code, which exists only to be included.
fn has_something_to_run(analyser: &Analyser<'_>, folder: &Folder<'_>) -> bool {
    let tree = analyser.tree;
    let has_units_below = || {
        tree.under(&folder.path)
            .any(|file| file.name() == "terragrunt.hcl" && file.parent() != folder.path)
    };
    folder.code.terragrunt.as_ref().is_none_or(|settings| {
        let may_have_code = settings.generates_code || !folder.code.problems.is_empty();
        settings.source.is_some()
            || !code_files(tree, &folder.path, Tool::Terragrunt).is_empty()
            || may_have_code && !has_units_below()
    })
}

/// One unit for each workspace, set of var files and set of backend files.
fn variants<'a>(
    analyser: &Analyser<'_>,
    folder: &Folder<'a>,
    state: &StackState,
    problems: &mut Vec<Problem>,
) -> Vec<FoundStack<'a>> {
    let workspaces: Vec<Option<&Setting>> = if state.workspaces.is_empty() {
        vec![None]
    } else {
        state.workspaces.iter().map(Some).collect()
    };
    let mut found = Vec::new();
    for workspace in workspaces {
        let mut captures = folder.captures.clone();
        captures.extend(state.name.clone().map(|name| ("state".into(), name)));
        // In a list of workspaces, `{workspace}` names each one's var file.
        if state.workspaces.len() > 1
            && let Some(Setting::Fixed(Value::Text(name))) = workspace
        {
            captures.insert("workspace".into(), name.to_string());
        }
        for (captures, var_files) in
            file_sets(analyser, folder, &state.var_files, captures, problems)
        {
            for (captures, backend_files) in
                file_sets(analyser, folder, &state.backend_files, captures, problems)
            {
                found.push(variant(
                    analyser,
                    folder,
                    state,
                    workspace,
                    captures,
                    [var_files.clone(), backend_files],
                ));
            }
        }
    }
    found
}

fn variant<'a>(
    analyser: &Analyser<'_>,
    folder: &Folder<'a>,
    state: &StackState,
    workspace: Option<&Setting>,
    captures: Captures,
    [var_files, backend_files]: [Vec<RepoPath>; 2],
) -> FoundStack<'a> {
    let stack = folder.stack;
    let captured = Value::map(
        captures
            .iter()
            .map(|(name, value)| (name.as_str(), Value::text(value.as_str()))),
    );
    let scope = Scope::of(None).with("stack", captured);
    let workspace = workspace.map(|setting| match setting {
        Setting::Fixed(Value::Text(name)) => Setting::Fixed(Value::text(fill(name, &captures))),
        other => other.clone(),
    });

    let added_captures = captures
        .iter()
        .filter(|(name, _)| !folder.captures.contains_key(*name))
        .map(|(_, value)| value)
        .join("-");
    let workspace_name = workspace
        .as_ref()
        .and_then(|setting| setting.render(&scope).ok()?)
        .map(|name| name.to_string());
    let last_file = var_files.last().or(backend_files.last());
    let file_stem = last_file.map(|file| {
        file.name()
            .trim_end_matches(".json")
            .trim_end_matches(".tfvars")
            .to_owned()
    });
    let fans_out = !added_captures.is_empty() || state.workspaces.len() > 1;
    let variant = if added_captures.is_empty() {
        workspace_name.or(file_stem)
    } else {
        Some(added_captures)
    };

    let draft = Draft {
        id: UnitId::new(folder.path.seen_from(&analyser.config.home)),
        stage: None,
        cluster: None,
        each: None,
        captures: Arc::new(captures),
        root: folder.path.clone(),
        tool: folder.tool,
        config: state.config.clone(),
        scope,
        workspace,
        var_files,
        backend_files,
        generated_in: generated_in(analyser, &folder.path),
        code: folder.code.clone(),
        needs: Vec::new(),
    };
    FoundStack {
        draft,
        stack,
        variant,
        fans_out,
    }
}

/// Some files, with the captures that picked them.
type FileSet = (Captures, Vec<RepoPath>);

/// Resolves a folder's `var_files` or `backend_files`. A pattern with a new capture, such as
/// `{env}.tfvars`, gives one set of files for each value of that capture.
fn file_sets(
    analyser: &Analyser<'_>,
    folder: &Folder<'_>,
    patterns: &[(String, At)],
    captures: Captures,
    problems: &mut Vec<Problem>,
) -> Vec<FileSet> {
    let mut sets = vec![(captures, Vec::new())];
    for (written, at) in patterns {
        let mut widened = Vec::new();
        for (captures, files) in sets {
            let pattern = fill(written, &captures);
            let find = |from: &RepoPath| matching_files(analyser, from, &pattern);
            if let Some(matches) = find(&folder.path).or_else(|| find(&analyser.config.home)) {
                for (added_captures, added_files) in matches {
                    let all_captures = captures.clone().into_iter().chain(added_captures).collect();
                    widened.push((all_captures, [files.clone(), added_files].concat()));
                }
                continue;
            }
            if !is_variant_excluded(folder, &captures) {
                let fix = "create it, or give this folder an entry of its own";
                problems.push(
                    at.error(format!("no file matches `{written}`"), fix)
                        .about(&folder.path),
                );
            }
            widened.push((captures, files));
        }
        sets = widened;
    }
    sets
}

/// The files that match `pattern`, grouped and sorted by what they capture. `None` if there are none.
fn matching_files(analyser: &Analyser<'_>, from: &RepoPath, pattern: &str) -> Option<Vec<FileSet>> {
    let tree = analyser.tree;
    let pattern = Pattern::new(from, pattern).ok()?;
    let exact_file = tree.file(&pattern.fixed).map(|_| pattern.fixed.clone());
    let candidates = tree.under(&pattern.fixed).cloned().chain(exact_file);
    let matches = candidates
        .filter_map(|file| Some((pattern.captures(&file)?, file)))
        .into_group_map();
    if matches.is_empty() {
        None
    } else {
        Some(matches.into_iter().sorted().collect())
    }
}

/// Whether `exclude` names `FOLDER:VALUE`, for one of the captured values.
fn is_variant_excluded(folder: &Folder<'_>, captures: &Captures) -> bool {
    let mut ids = captures
        .values()
        .map(|name| RepoPath::from_clean(format!("{}:{name}", folder.path)));
    ids.any(|id| folder.stack.exclude.iter().any(|glob| glob.matches(&id)))
}
