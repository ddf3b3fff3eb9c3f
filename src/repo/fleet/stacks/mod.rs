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
            Stack, Tool,
            pattern::{Captures, Pattern, fill},
            setting::Setting,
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
    /// Whether its `stacks` entry can make several units from one folder, through workspaces or var files.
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
    let stacks = analyser.config.stacks.iter();
    let mut folders: Vec<Folder<'_>> =
        stacks.flat_map(|stack| folders(analyser, stack, problems, &mut left_out.unreadable)).collect();
    let is_copied = |folder: &mut Folder<'_>| {
        let is_unused = || stack::is_a_pattern(&analyser.reader(), &folder.path.child("terragrunt.hcl"));
        patterns.contains(&folder.path) || !patterns.is_empty() && folder.tool == Tool::Terragrunt && is_unused()
    };
    left_out.unreadable.extend(folders.extract_if(.., is_copied).map(|folder| folder.path));
    let settings = || folders.iter().filter_map(|folder| Some((folder, folder.code.terragrunt.as_ref()?)));
    let included: BTreeSet<&RepoPath> = settings().flat_map(|(_, settings)| &settings.includes).collect();
    let sources: BTreeSet<&RepoPath> = settings().flat_map(|(folder, _)| &folder.code.sources).collect();
    let is_unit = |folder: &&Folder<'_>| match terragrunt::config_file(analyser.tree, &folder.path) {
        Some(file) => !included.contains(&file),
        None => !sources.contains(&folder.path),
    };

    let mut by_folder: BTreeMap<&RepoPath, Vec<FoundStack<'_>>> = BTreeMap::new();
    for folder in folders.iter().filter(is_unit) {
        let taken = by_folder.entry(&folder.path).or_default();
        // The first entry that matches a folder wins, unless each names a variant of its own.
        if taken.iter().all(|other| other.variant.is_some()) {
            let mut new = variants(analyser, folder, problems);
            new.retain(|found| taken.iter().all(|other| found.variant.is_some() && other.variant != found.variant));
            taken.extend(new);
        }
    }
    let mut all = Vec::new();
    for group in by_folder.into_values() {
        let shared = group.len() > 1;
        for mut found in group {
            if let Some(variant) = found.variant.as_ref().filter(|_| shared || found.fans_out) {
                found.draft.id = UnitId::new(format!("{}:{variant}", found.draft.id));
            }
            if is_excluded(analyser, &found) {
                left_out.excluded.insert(found.draft.id);
            } else {
                all.push(found);
            }
        }
    }
    for stack in
        analyser.config.stacks.iter().filter(|stack| !all.iter().any(|found| std::ptr::eq(found.stack, *stack)))
    {
        let fix = "correct `path`: it must match folders that hold a terragrunt.hcl, or a `backend` or `cloud` block";
        problems.push(stack.config.at.child("path").place().warning("this entry finds no stack", fix));
    }
    needs::connect(analyser, &mut all, problems);
    all.into_iter().map(|found| found.draft).collect()
}

fn is_excluded(analyser: &Analyser<'_>, FoundStack { draft, stack, .. }: &FoundStack<'_>) -> bool {
    let home = &analyser.config.home;
    let files = draft.var_files.iter().chain(&draft.backend_files);
    let names = files.flat_map(|file| [Some(file.clone()), home.join(&file.seen_from(&draft.root))]);
    let mut names = names.chain([home.join(draft.id.as_str())]).flatten();
    !stack.exclude.is_empty() && names.any(|name| stack.exclude.iter().any(|glob| glob.matches(&name)))
}

/// The runnable folders that one `stacks` entry matches.
fn folders<'a>(
    analyser: &Analyser<'_>,
    stack: &'a Stack,
    problems: &mut Vec<Problem>,
    unreadable: &mut BTreeSet<RepoPath>,
) -> Vec<Folder<'a>> {
    let tree = analyser.tree;
    let is_hidden = |path: &RepoPath| {
        let mut parts = path.parts().skip(stack.path.fixed.parts().count());
        parts.any(|part| part.starts_with('.') && !(part == GENERATED_FOLDER && generated_in(analyser, path).is_some()))
    };
    let is_left_out = |path: &RepoPath| is_hidden(path) || stack.exclude.iter().any(|glob| glob.covers(path));
    let mut candidates = BTreeSet::new();
    for file in tree.under(&stack.path.fixed) {
        if [".tf", ".tofu", "terragrunt.hcl"].iter().any(|end| file.name().trim_end_matches(".json").ends_with(end)) {
            candidates.insert(file.parent());
        } else if !is_left_out(file) && links_to_a_stack(analyser, stack, file) {
            let fix = "move its files here, or give its target an entry in `stacks`";
            problems.push(
                Place::file(file).warning("this folder is a symbolic link, so it is not treated as a stack", fix),
            );
        }
    }
    let look = |path: RepoPath| {
        let is_stage = analyser.config.stages.iter().any(|stage| stage.root == path);
        let captures = stack.path.captures(&path).filter(|_| !is_stage && !is_left_out(&path))?;
        let folder = |tool| Folder { stack, code: analyser.code(&path, tool), path: path.clone(), captures, tool };
        let found = tool_for(analyser, stack, &path).map(|tool| tool.map(folder));
        let is_stack = matches!(&found, Some(Ok(folder)) if has_something_to_run(analyser, folder));
        let doubt = if is_stack { None } else { unreadable_file(analyser, stack, &path) };
        Some((found, is_stack, doubt.map(|problem| (path, problem))))
    };
    let (mut folders, mut skipped, mut sources) = (Vec::new(), Vec::new(), BTreeSet::new());
    for (found, is_stack, doubt) in candidates.into_par_iter().filter_map(look).collect::<Vec<_>>() {
        match found {
            Some(Ok(folder)) => {
                sources.extend(folder.code.sources.iter().map(RepoPath::to_string));
                folders.extend(is_stack.then_some(folder));
            }
            Some(Err(problem)) => skipped.push(problem),
            None => {}
        }
        if let Some((folder, problem)) = doubt {
            let message = format!("{}; so fleetrun cannot tell whether {folder} is a stack", problem.message);
            skipped.push(problem.place.warning(message, problem.fix).about(&folder));
            unreadable.insert(folder);
        }
    }
    problems
        .extend(skipped.into_iter().filter(|problem| problem.subjects.iter().all(|folder| !sources.contains(folder))));
    folders
}

fn generated_in(analyser: &Analyser<'_>, folder: &RepoPath) -> Option<RepoPath> {
    analyser.tree.entries().get(&terragrunt::config_file(analyser.tree, folder)?)?.generated_in.clone()
}

fn links_to_a_stack(analyser: &Analyser<'_>, stack: &Stack, link: &RepoPath) -> bool {
    let is_candidate = analyser.tree.kind(link) == Some(FileKind::Link) && stack.path.captures(link).is_some();
    is_candidate.then(|| analyser.tree.resolve(link).path).flatten().is_some_and(|target| {
        let is_found = analyser.config.stacks.iter().any(|stack| stack.path.captures(&target).is_some());
        !is_found && matches!(tool_for(analyser, stack, &target), Some(Ok(_)))
    })
}

/// Why some of a folder's code cannot be read.
fn unreadable_file(analyser: &Analyser<'_>, stack: &Stack, folder: &RepoPath) -> Option<Problem> {
    let (tree, tool) = (analyser.tree, stack.config.tool);
    let mut files = code_files(tree, folder, tool).into_iter().chain([folder.child("terragrunt.hcl")]);
    if let Some(link) = files.find(|file| tree.kind(file).is_some() && tree.file(file).is_none()) {
        return Some(Place::file(link).error("this link leads to no file in the repository", "correct its target"));
    }
    match terragrunt::config_file(tree, folder) {
        Some(_) => analyser.code(folder, Tool::Terragrunt).problems.iter().find(|problem| problem.is_error()).cloned(),
        None if tool == Tool::Terragrunt => None,
        None => Module::peek(&analyser.reader(), folder, tool).problems.first().cloned(),
    }
}

/// The tool that runs `folder`. `None` if it is a module and not a root.
fn tool_for(analyser: &Analyser<'_>, stack: &Stack, folder: &RepoPath) -> Option<Result<Tool, Problem>> {
    let tool = stack.config.tool;
    if terragrunt::config_file(analyser.tree, folder).is_some() {
        return Some(Ok(Tool::Terragrunt));
    }
    // Terragrunt's modules often hold an empty backend block, which does not make them roots.
    let module = (tool != Tool::Terragrunt).then(|| Module::peek(&analyser.reader(), folder, tool))?;
    let mentions_backend = |file: &RepoPath| {
        analyser.tree.text(file).is_ok_and(|text| text.contains("backend \"") || text.contains("cloud {"))
    };
    if stack.is_without_backend
        || module.backend().is_some()
        || !module.problems.is_empty() && module.files.iter().any(mentions_backend)
    {
        return Some(Ok(tool));
    }
    let fix = "if this folder is a root, add a backend or set `without_backend`; otherwise add it to `exclude`";
    let warning = stack
        .config
        .at
        .child("path")
        .place()
        .warning("a folder that configures a provider but no backend is not a stack", fix);
    module.blocks_of("provider").next().map(|_| Err(warning.about(folder)))
}

/// False for a terragrunt.hcl with no Terraform code, which exists only to be included.
fn has_something_to_run(analyser: &Analyser<'_>, folder: &Folder<'_>) -> bool {
    let tree = analyser.tree;
    let has_units_below =
        || tree.under(&folder.path).any(|file| file.name() == "terragrunt.hcl" && file.parent() != folder.path);
    folder.code.terragrunt.as_ref().is_none_or(|settings| {
        let may_have_code = settings.generates_code || !folder.code.problems.is_empty();
        settings.source.is_some()
            || !code_files(tree, &folder.path, Tool::Terragrunt).is_empty()
            || may_have_code && !has_units_below()
    })
}

fn variants<'a>(analyser: &Analyser<'_>, folder: &Folder<'a>, problems: &mut Vec<Problem>) -> Vec<FoundStack<'a>> {
    let stack = folder.stack;
    let workspaces: Vec<Option<&Setting>> =
        if stack.workspaces.is_empty() { vec![None] } else { stack.workspaces.iter().map(Some).collect() };
    let mut found = Vec::new();
    for workspace in &workspaces {
        let mut captures = folder.captures.clone();
        // In a list of workspaces, `{workspace}` names each one's var file.
        if let Some(Setting::Fixed(Value::Text(name))) = workspace.filter(|_| workspaces.len() > 1) {
            captures.insert("workspace".into(), name.to_string());
        }
        let with_var_files = file_sets(analyser, folder, ("var_files", &stack.var_files), captures, problems);
        let with_both = with_var_files.into_iter().flat_map(|(captures, var_files)| {
            let sets = file_sets(analyser, folder, ("backend_files", &stack.backend_files), captures, problems);
            sets.into_iter().map(move |(captures, backend_files)| (captures, var_files.clone(), backend_files))
        });
        for (captures, var_files, backend_files) in with_both {
            let scope = Scope::of(None).with(
                "stack",
                Value::map(captures.iter().map(|(name, value)| (name.as_str(), Value::text(value.as_str())))),
            );
            let workspace = workspace.map(|setting| match setting {
                Setting::Fixed(Value::Text(name)) => Setting::Fixed(Value::text(fill(name, &captures))),
                other => other.clone(),
            });
            let added = captures
                .iter()
                .filter(|(name, _)| !folder.captures.contains_key(*name))
                .map(|(_, value)| value)
                .join("-");
            let named =
                workspace.as_ref().and_then(|setting| setting.render(&scope).ok()?).map(|name| name.to_string());
            let stem = var_files
                .last()
                .or(backend_files.last())
                .map(|file| file.name().trim_end_matches(".json").trim_end_matches(".tfvars").to_owned());
            let draft = Draft {
                id: UnitId::new(folder.path.seen_from(&analyser.config.home)),
                stage: None,
                cluster: None,
                each: None,
                captures: Arc::new(captures),
                root: folder.path.clone(),
                tool: folder.tool,
                config: stack.config.clone(),
                scope,
                workspace,
                var_files,
                backend_files,
                generated_in: generated_in(analyser, &folder.path),
                code: folder.code.clone(),
                needs: Vec::new(),
            };
            let fans_out = !added.is_empty() || workspaces.len() > 1;
            found.push(FoundStack {
                draft,
                stack,
                variant: Some(added).filter(|added| !added.is_empty()).or(named).or(stem),
                fans_out,
            });
        }
    }
    found
}

/// Resolves a folder's `var_files` or `backend_files`. A pattern with a new capture, such as `{env}.tfvars`, gives one set of files for
/// each value of that capture.
fn file_sets(
    analyser: &Analyser<'_>,
    folder: &Folder<'_>,
    (key, patterns): (&str, &[String]),
    captures: Captures,
    problems: &mut Vec<Problem>,
) -> Vec<(Captures, Vec<RepoPath>)> {
    let tree = analyser.tree;
    let mut sets = vec![(captures, Vec::new())];
    for (position, written) in patterns.iter().enumerate() {
        let at = folder.stack.config.at.child(key).child(position);
        let mut extend = |(captures, files): (Captures, Vec<RepoPath>)| {
            let text = fill(written, &captures);
            let find = |from: &RepoPath| {
                let pattern = Pattern::new(from, &text).ok()?;
                let candidates =
                    tree.under(&pattern.fixed).cloned().chain(tree.file(&pattern.fixed).map(|_| pattern.fixed.clone()));
                let matches = candidates.filter_map(|file| Some((pattern.captures(&file)?, file))).into_group_map();
                (!matches.is_empty()).then_some(matches)
            };
            let Some(matches) = find(&folder.path).or_else(|| find(&analyser.config.home)) else {
                let problem = at.error(
                    format!("no file matches `{written}`"),
                    "create it, or give this folder an entry of its own",
                );
                let id = captures.values().map(|name| format!("{}:{name}", folder.path));
                let is_left_out =
                    id.map(RepoPath::from_clean).any(|id| folder.stack.exclude.iter().any(|glob| glob.matches(&id)));
                problems.extend((!is_left_out).then(|| problem.about(&folder.path)));
                return vec![(captures, files)];
            };
            let widen = |(added, more): (Captures, Vec<RepoPath>)| {
                (captures.clone().into_iter().chain(added).collect(), [files.clone(), more].concat())
            };
            matches.into_iter().sorted().map(widen).collect()
        };
        sets = sets.into_iter().flat_map(&mut extend).collect();
    }
    sets
}
