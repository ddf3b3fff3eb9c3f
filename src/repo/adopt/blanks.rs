//! Puts a blank wherever the proposed config does not say which state a unit has, or which variables.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{entry::StackEntry, setting_files::SettingFiles, states};
use crate::{
    model::path::RepoPath,
    repo::{
        check,
        config::BLANK,
        fleet::{Fleet, backend, unit::Unit},
    },
};

/// `fleet` is what `entries` make. Returns the questions that no blank asks.
pub fn add(entries: &mut [StackEntry], fleet: &Fleet, files: &SettingFiles) -> Vec<String> {
    let mut questions = Vec::new();
    let address = |unit| backend::address_hash(unit, &fleet.config, &Default::default());
    let units_by_address = fleet
        .units
        .values()
        .filter_map(|unit| Some((&unit.root, address(unit)?)))
        .counts();
    let unread = unread_var_files(fleet, files);
    for unit in fleet
        .units
        .values()
        .filter(|unit| unit.code.terragrunt.is_none())
    {
        let (Some(module), Some((entry, position))) = (
            unit.code.module.as_deref(),
            StackEntry::of_unit(entries, unit),
        ) else {
            continue;
        };
        let has_siblings = entry.states.len() > 1;
        let is_spelled_out = entry.is_spelled_out;
        let state = &mut entry.states[position];
        let is_given = !state.backend.is_empty() || !state.backend_files.is_empty();
        let missing = backend::missing(unit);
        state.backend.extend(
            missing
                .iter()
                .map(|name| ((*name).to_owned(), BLANK.to_owned())),
        );

        let block = module.backend();
        let picks_by_workspace = block.is_some_and(|block| {
            block
                .body
                .blocks_of("workspaces")
                .any(|block| block.body.get("name").is_none())
        });
        if !is_given
            && missing.is_empty()
            && states::is_incomplete(module)
            && backend::kind(unit) != Some("local")
            && !module.is_hosted()
        {
            state.backend_files.push(BLANK.into());
        }
        let is_like_a_sibling = match address(unit) {
            Some(address) => units_by_address[&(&unit.root, address)] > 1,
            None => has_siblings && !is_given && !state.has_blanks(),
        };
        let lacks_a_workspace =
            state.workspace.is_none() && unit.code.reads_workspace && !module.is_hosted();
        if is_like_a_sibling || state.workspace.is_none() && picks_by_workspace {
            state.workspace = Some(BLANK.into());
        } else if lacks_a_workspace && is_spelled_out {
            state.workspace = Some("default".into());
        }
        if lacks_a_workspace && !state.has_blanks() {
            let id = unit.root.seen_from(&fleet.config.home);
            questions.push(format!("which workspaces does `{id}` have? Its code reads the name, and no run was found that selects one; `init --verify` lists them"));
        }
        if !is_spelled_out
            && state.var_files.is_empty()
            && unread.values().any(|names| would_take(fleet, unit, names))
        {
            state.var_files.push(BLANK.into());
        }
    }
    questions
}

/// With the variables that each sets. Those of folders that are left out do not count.
pub fn unread_var_files<'a>(
    fleet: &Fleet,
    files: &'a SettingFiles,
) -> BTreeMap<&'a RepoPath, &'a BTreeSet<String>> {
    let roots: BTreeSet<&RepoPath> = fleet
        .units
        .values()
        .filter(|unit| unit.code.terragrunt.is_none())
        .map(|unit| &unit.root)
        .collect();
    let is_near_a_unit = |owner: &Option<RepoPath>| {
        owner
            .as_ref()
            .map_or(!roots.is_empty(), |owner| roots.contains(owner))
    };
    let unread = files.0.iter().filter(|(path, file)| {
        !file.is_for_a_backend
            && is_near_a_unit(&file.owner)
            && fleet.unread_var_files.contains_key(*path)
    });
    unread.map(|(path, file)| (path, &file.names)).collect()
}

/// Whether a var file that sets `names` seems to be written for the unit.
fn would_take(fleet: &Fleet, unit: &Unit, names: &BTreeSet<String>) -> bool {
    let declared = unit
        .code
        .module
        .iter()
        .flat_map(|module| module.variables.keys())
        .filter(|name| names.contains(*name))
        .count();
    let feeds_a_required_one = || {
        check::unfed(fleet, unit, &Default::default())
            .iter()
            .any(|(name, _)| names.contains(*name))
    };
    declared > 0
        && (declared == names.len() || 2 * declared > names.len() && feeds_a_required_one())
}
