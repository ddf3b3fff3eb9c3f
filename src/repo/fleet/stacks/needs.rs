//! The order among stacks: Terragrunt's `dependency` and `dependencies`, and `after`.

use std::{collections::BTreeMap, sync::Arc};

use super::FoundStack;
use crate::{
    model::{
        id::UnitId,
        output::OutputNames,
        path::RepoPath,
        problem::{Place, Problem},
    },
    repo::{
        config::{
            StageScope,
            pattern::{Glob, fill},
        },
        fleet::{
            code::Analyser,
            unit::{Link, Need},
        },
        hcl::terragrunt::{self, Dependency},
    },
};

/// The units of each folder, each with its variant.
type ByFolder = BTreeMap<RepoPath, Vec<(UnitId, Option<String>)>>;

pub fn connect(analyser: &Analyser<'_>, all: &mut [FoundStack<'_>], problems: &mut Vec<Problem>) {
    let mut by_folder = ByFolder::new();
    for found in all.iter() {
        by_folder
            .entry(found.draft.root.clone())
            .or_default()
            .push((found.draft.id.clone(), found.variant.clone()));
    }
    for stage in analyser
        .config
        .stages
        .iter()
        .filter(|stage| stage.scope == StageScope::Fleet)
    {
        by_folder
            .entry(stage.root.clone())
            .or_default()
            .push((UnitId::of_stage(None, &stage.name), None));
    }
    for found in all {
        let code = found.draft.code.clone();
        // A dependency that only sets the order consumes no outputs, unless the root reads remote state.
        let ordered = if code.reads_remote_state {
            OutputNames::All
        } else {
            OutputNames::nothing()
        };
        for dependency in code
            .terragrunt
            .iter()
            .flat_map(|settings| &settings.dependencies)
        {
            let used = if dependency.outputs == OutputNames::nothing() {
                &ordered
            } else {
                &dependency.outputs
            };
            match dependency
                .folder
                .as_ref()
                .filter(|folder| by_folder.contains_key(*folder))
            {
                Some(folder) => add(
                    found,
                    units_in(&by_folder, folder, found),
                    used,
                    &dependency.place,
                ),
                None => {
                    if let Some(problem) = unmanaged(analyser, dependency) {
                        problems.push(problem.about(&found.draft.id));
                    }
                }
            }
        }
        for (position, pattern) in found.stack.after.iter().enumerate() {
            let place = found.stack.config.at.child("after").child(position).place();
            let units = after(
                analyser,
                &by_folder,
                &fill(pattern, &found.draft.captures),
                found,
            );
            if units.is_empty() {
                let message = format!("`{pattern}` matches no unit");
                // With a capture it may match for the entry's other folders.
                let problem = if fill(pattern, &found.draft.captures) == *pattern {
                    place.clone().error(message, "correct it, or remove it")
                } else {
                    place.clone().warning(message, "correct the pattern")
                };
                problems.push(problem.about(&found.draft.id));
            }
            add(found, units, &ordered, &place);
        }
    }
}

fn add(found: &mut FoundStack<'_>, units: Vec<UnitId>, used: &OutputNames, place: &Place) {
    let place = Arc::new(place.clone());
    for unit in units.into_iter().filter(|unit| *unit != found.draft.id) {
        match found.draft.needs.iter_mut().find(|need| need.unit == unit) {
            Some(need) => need.used = need.used.and(used),
            None => found.draft.needs.push(Need {
                unit,
                used: used.clone(),
                link: Link::State,
                place: place.clone(),
            }),
        }
    }
}

/// The units of `folder` that `needer` waits for. A unit of the same variant is the only one: `app:prod` needs
/// `net:prod`.
fn units_in(by_folder: &ByFolder, folder: &RepoPath, needer: &FoundStack<'_>) -> Vec<UnitId> {
    let units = by_folder.get(folder).map_or(&[][..], Vec::as_slice);
    let has_twin = units.iter().any(|(_, variant)| *variant == needer.variant);
    units
        .iter()
        .filter(|(_, variant)| !has_twin || *variant == needer.variant)
        .map(|(id, _)| id.clone())
        .collect()
}

/// Resolves an `after` pattern. It names a fleet stage, or folders relative to fleetrun.yaml or else to the stack's
/// parent folder. `.` is the root beside fleetrun.yaml, and any other pattern that starts with `.` is relative to the
/// stack's own folder.
fn after(
    analyser: &Analyser<'_>,
    by_folder: &ByFolder,
    pattern: &str,
    needer: &FoundStack<'_>,
) -> Vec<UnitId> {
    let stages = analyser.config.stages.iter();
    let named =
        stages.filter(|stage| stage.scope == StageScope::Fleet && stage.name.as_str() == pattern);
    let units: Vec<UnitId> = named
        .map(|stage| UnitId::of_stage(None, &stage.name))
        .collect();
    if !units.is_empty() {
        return units;
    }

    let root = &needer.draft.root;
    let starts = if pattern == "." {
        vec![analyser.config.home.clone()]
    } else if pattern.starts_with('.') {
        vec![root.clone()]
    } else {
        vec![analyser.config.home.clone(), root.parent()]
    };
    for start in starts {
        let Ok(glob) = Glob::new(&start, pattern) else {
            continue;
        };
        let units: Vec<UnitId> = by_folder
            .range(glob.fixed.clone()..)
            .map(|(folder, _)| folder)
            .take_while(|folder| folder.as_str().starts_with(glob.fixed.as_str()))
            .filter(|folder| glob.matches(folder))
            .flat_map(|folder| units_in(by_folder, folder, needer))
            .collect();
        if !units.is_empty() {
            return units;
        }
    }

    // `FOLDERS:VARIANT` is tried last, since a folder's name may hold a colon too.
    let Some((folders, variant)) = pattern.rsplit_once(':') else {
        return Vec::new();
    };
    let as_variant = FoundStack {
        variant: Some(variant.to_owned()),
        draft: needer.draft.clone(),
        ..*needer
    };
    let mut units = after(analyser, by_folder, folders, &as_variant);
    units.retain(|id| {
        id.as_str()
            .rsplit_once(':')
            .is_some_and(|(_, suffix)| suffix == variant)
    });
    units
}

/// Checks a dependency that is not a unit. One that has a terragrunt.hcl is fine, as Terragrunt reads its state.
fn unmanaged(analyser: &Analyser<'_>, dependency: &Dependency) -> Option<Problem> {
    let place = dependency.place.clone();
    match &dependency.folder {
        None => Some(place.warning(
            "this dependency's path is not known without running Terragrunt",
            "write it out, or declare the order with `after`",
        )),
        Some(folder)
            if dependency.is_certain
                && terragrunt::config_file(analyser.tree, folder).is_none() =>
        {
            Some(place.warning(
                format!("this depends on {folder}, which holds no terragrunt.hcl"),
                "correct the path",
            ))
        }
        Some(_) => None,
    }
}
