//! The states of one plain root: those that the team's runs spell out, or else rows for a person to finish.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    deployments::Deployment,
    entry::{ProposedState, StackEntry},
    repo_scan::RepoScan,
    scripts::ScriptKind,
    setting_files::{ENDINGS, SettingFiles},
};
use crate::{
    model::{path::RepoPath, text::some_of},
    repo::{config::BLANK, fleet::backend, hcl::module::Module},
};

/// Also returns the questions that the files leave open.
pub fn entry(
    scan: &RepoScan<'_>,
    root: &RepoPath,
    files: &SettingFiles,
    deployments: &[Deployment<'_>],
) -> (StackEntry, Vec<String>) {
    let id = root.seen_from(scan.home);
    let mut entry = StackEntry::of(root);
    let mut questions = Vec::new();
    let (of_workspaces, of_plans): (Vec<_>, Vec<_>) = deployments
        .iter()
        .partition(|found| found.run.only_names_a_workspace);
    let reads_workspace = scan.module(root).reads_workspace;
    let mut chosen = surest(&of_plans);
    let [var_files, _] = files.inside(root);
    if reads_workspace
        && var_files.is_empty()
        && chosen
            .iter()
            .all(|found| found.state.workspace.is_none() || found.script.kind == ScriptKind::Doc)
    {
        // No plan says which workspace it is in, so those that are created or selected anywhere are all there is to go by.
        let named = surest(&of_workspaces);
        if !named.is_empty()
            && chosen.iter().all(|found| {
                found.state.var_files.is_empty()
                    && found.state.backend.is_empty()
                    && found.state.backend_files.is_empty()
            })
        {
            chosen = named;
        }
    }
    if chosen.is_empty() {
        entry.states = of_files(scan, root, files);
        entry.is_unsure = entry.states != [ProposedState::default()];
        if entry.is_unsure {
            entry.evidence.push("no run names its files".into());
        }
    } else {
        let sources = some_of(chosen.iter().map(|found| &found.script.file).unique(), 3);
        entry.states = chosen.iter().map(|found| found.state.clone()).collect();
        entry.is_unsure = entry.states != [ProposedState::default()]
            && chosen
                .iter()
                .any(|found| found.is_by_pattern || found.script.kind != ScriptKind::Workflow);
        entry.may_grow = chosen.iter().all(|found| found.is_by_pattern);
        entry.is_spelled_out = true;
        entry.evidence.push(format!("as run in {sources}"));
        if entry.states.iter().all(|state| state.workspace.is_none())
            && of_workspaces.iter().any(|found| {
                found.state.workspace.is_some()
                    && found.script.kind != ScriptKind::Doc
                    && !found.is_by_pattern
            })
        {
            entry
                .states
                .iter_mut()
                .for_each(|state| state.workspace = Some(BLANK.into()));
        }
        let lost = chosen
            .iter()
            .flat_map(|found| &found.lost)
            .unique()
            .collect_vec();
        if !lost.is_empty() {
            questions.push(format!(
                "how is {id} to get {}? It is given in {sources}, but its value cannot be read from the repository",
                some_of(lost, 10)
            ));
        }
    }
    name(&mut entry.states);
    (entry, questions)
}

/// The states of the kind of file that says most.
fn surest<'d, 'a>(deployments: &[&'d Deployment<'a>]) -> Vec<&'d Deployment<'a>> {
    // A bare `plan` is often a check of the code, and a doc's bare `apply` says nothing.
    let is_telling = |found: &&Deployment<'_>| {
        found.state != ProposedState::default()
            || found.run.applies
                && !found.is_by_pattern
                && found.script.kind == ScriptKind::Workflow
    };
    let mut by_kind: BTreeMap<ScriptKind, Vec<&Deployment<'_>>> = BTreeMap::new();
    for found in deployments.iter().copied().filter(is_telling) {
        by_kind.entry(found.script.kind).or_default().push(found);
    }
    let choices = by_kind.into_values().map(without_repeats);
    choices
        .min_by_key(|found| {
            (
                found.iter().all(|found| found.state.has_blanks()),
                found
                    .iter()
                    .all(|found| found.state == ProposedState::default()),
            )
        })
        .unwrap_or_default()
}

fn without_repeats<'d, 'a>(mut all: Vec<&'d Deployment<'a>>) -> Vec<&'d Deployment<'a>> {
    all.sort_by_key(|found| {
        (
            found.state.has_blanks(),
            !found.run.applies,
            found.is_by_pattern,
        )
    });
    let mut kept: Vec<&Deployment<'_>> = Vec::new();
    for found in all {
        let state = &found.state;
        let repeats = |other: &&Deployment<'_>| {
            let has_its_address = other.state.address() == state.address();
            let has_its_files = other.state.var_files == state.var_files;
            let says_no_more = state
                .var_files
                .iter()
                .all(|file| other.state.var_files.contains(file))
                && state
                    .vars
                    .iter()
                    .all(|(name, value)| other.state.vars.get(name) == Some(value));
            has_its_address
                && (says_no_more || has_its_files && other.run.applies && !found.run.applies)
                || state.has_blanks()
                    && !other.state.has_blanks()
                    && (has_its_files && !state.var_files.is_empty()
                        || !found.run.applies && !found.run.only_names_a_workspace)
        };
        if !kept.iter().any(repeats) {
            kept.push(found);
        }
    }
    kept
}

/// A row for each var file and backend file in the root's folder. Two files that have one name share a row.
fn of_files(scan: &RepoScan<'_>, root: &RepoPath, files: &SettingFiles) -> Vec<ProposedState> {
    let [var_files, mut backend_files] = files
        .inside(root)
        .map(|files| files.iter().map(|file| file.seen_from(root)).collect_vec());
    let module = scan.module(root);
    if module.backend().is_none() || !is_incomplete(&module) && backend_files.len() < 2 {
        backend_files.clear();
    }
    let row = |var_files: &[String], backend_files: &[String]| ProposedState {
        var_files: var_files.to_vec(),
        backend_files: backend_files.to_vec(),
        ..ProposedState::default()
    };
    match (var_files.len(), backend_files.len()) {
        (0..2, 0..2) => vec![row(&var_files, &backend_files)],
        (_, 0..2) => var_files
            .chunks(1)
            .map(|file| row(file, &backend_files))
            .collect(),
        (0..2, _) => backend_files
            .chunks(1)
            .map(|file| row(&var_files, file))
            .collect(),
        _ => {
            let mut rows: BTreeMap<String, ProposedState> = BTreeMap::new();
            let blank = || row(&[BLANK.into()], &[BLANK.into()]);
            for (name, file) in names_or_paths(&var_files).into_iter().zip(var_files) {
                rows.entry(name).or_insert_with(blank).var_files = vec![file];
            }
            for (name, file) in names_or_paths(&backend_files)
                .into_iter()
                .zip(backend_files)
            {
                rows.entry(name).or_insert_with(blank).backend_files = vec![file];
            }
            rows.into_iter()
                .map(|(name, row)| ProposedState {
                    name: name.replace('/', "-"),
                    ..row
                })
                .collect()
        }
    }
}

fn names_or_paths(files: &[String]) -> Vec<String> {
    differences(files, &['/', '.', '-', '_']).unwrap_or_else(|| files.to_vec())
}

/// Names several states by the first thing in which they all differ.
pub fn name(states: &mut [ProposedState]) {
    if states.len() < 2 || states.iter().all(|state| !state.name.is_empty()) {
        return;
    }
    let facets: [fn(&ProposedState) -> String; 7] = [
        |state| state.var_files.last().cloned().unwrap_or_default(),
        |state| state.workspace.clone().unwrap_or("default".into()),
        |state| state.backend_files.last().cloned().unwrap_or_default(),
        |state| state.var_files.join("/"),
        |state| {
            state
                .backend
                .iter()
                .rfind(|(name, _)| ["key", "prefix", "path"].contains(&name.as_str()))
                .map(|(_, value)| value.clone())
                .unwrap_or_default()
        },
        |state| state.backend.values().join("/"),
        |state| state.vars.values().join("/"),
    ];
    let names = facets
        .iter()
        .find_map(|facet| differences(&states.iter().map(facet).collect_vec(), &['/', '.']));
    for (position, state) in states.iter_mut().enumerate() {
        let name = names
            .as_ref()
            .map_or(format!("state-{}", position + 1), |names| {
                names[position].clone()
            });
        let name = name.replace(BLANK, "unknown");
        state.name = name.replace(|c: char| !c.is_alphanumeric() && !"._".contains(c), "-");
    }
    states.sort_by(|a, b| a.name.cmp(&b.name));
}

/// What is left of each text without the start and the end that all have. `None` unless that tells them apart.
fn differences(texts: &[String], separators: &[char]) -> Option<Vec<String>> {
    let stem = |text: &String| {
        ENDINGS
            .iter()
            .find_map(|end| text.strip_suffix(end))
            .unwrap_or(text)
            .to_owned()
            + "/"
    };
    let stems = texts.iter().map(stem).collect_vec();
    let mut parts = stems
        .iter()
        .map(|stem| stem.split_inclusive(separators).collect_vec())
        .collect_vec();
    let can_lose_one = |parts: &[Vec<&str>]| parts.iter().all(|parts| parts.len() > 1);
    while can_lose_one(&parts) && parts.iter().map(|parts| parts.first()).all_equal() {
        parts.iter_mut().for_each(|parts| drop(parts.drain(..1)));
    }
    while can_lose_one(&parts) && parts.iter().map(|parts| parts.last()).all_equal() {
        parts
            .iter_mut()
            .for_each(|parts| parts.truncate(parts.len() - 1));
    }
    let names = parts
        .iter()
        .map(|parts| parts.concat().trim_matches(separators).to_owned())
        .collect_vec();
    (names.iter().all_unique() && names.iter().all(|name| !name.is_empty())).then_some(names)
}

/// Whether the backend block leaves it to `init` to say where the state is.
pub fn is_incomplete(module: &Module) -> bool {
    module.backend().is_some_and(|block| {
        let writes = |name: &str| {
            block.body.get(name).is_some() || block.body.blocks_of(name).next().is_some()
        };
        let names_its_state = block
            .body
            .attributes
            .iter()
            .any(|attribute| backend::locates(&attribute.name))
            || writes("workspaces");
        !names_its_state
            || backend::required(block.label())
                .iter()
                .any(|name| !writes(name))
    })
}
