//! The environment variables that Terragrunt's configs read, which may say where a state is.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{
    deployments::Deployments,
    environments::Waves,
    scripts::ScriptKind,
    shell::{self, Variables},
};
use crate::{
    model::text::some_of,
    repo::fleet::{Fleet, backend, unit::Unit},
};

/// By the rank of a wave, the values that the workflows give to all of its units. Also returns questions about the rest.
pub fn of_waves(
    fleet: &Fleet,
    waves: &Waves<'_>,
    deployments: &Deployments<'_>,
) -> (BTreeMap<usize, Variables>, Vec<String>) {
    let mut values: BTreeMap<(usize, String), BTreeSet<&String>> = BTreeMap::new();
    let mut may_pick_a_state = BTreeSet::new();
    for unit in fleet
        .units
        .values()
        .filter(|unit| unit.code.terragrunt.is_some() && !unit.config.is_manual)
    {
        let runs = deployments
            .get(&unit.root)
            .into_iter()
            .flatten()
            .filter(|found| found.script.kind == ScriptKind::Workflow);
        let is_placed = backend::address_hash(unit, &fleet.config, &Default::default()).is_some();
        for (name, has_a_default, sets_the_backend) in variables_read(fleet, unit) {
            if !has_a_default {
                let given = runs.clone().filter_map(|found| found.run.env.get(&name));
                values
                    .entry((waves.rank_of(&unit.id), name.clone()))
                    .or_default()
                    .extend(given);
            } else if sets_the_backend && !is_placed {
                may_pick_a_state.insert(name);
            }
        }
    }
    let mut env: BTreeMap<usize, Variables> = BTreeMap::new();
    let mut unset = BTreeSet::new();
    for ((rank, name), values) in values {
        match values.into_iter().exactly_one() {
            Ok(value) if !shell::has_variables(value) && !value.contains(shell::TOP) => {
                drop(env.entry(rank).or_default().insert(name, value.clone()))
            }
            _ => drop(unset.insert(name)),
        }
    }
    let mut questions = Vec::new();
    if !unset.is_empty() {
        questions.push(format!("what are {}? Terragrunt needs them in the environment, so give them to each wave, in `env` or `secrets`. If one picks among several states, only one has a unit", some_of(unset, 20)));
    }
    if !may_pick_a_state.is_empty() {
        questions.push(format!("does one of {} pick among several states? The config that sets the backend reads them, and only one state has a unit", some_of(may_pick_a_state, 20)));
    }
    (env, questions)
}

/// Each name that the unit's configs pass to `get_env`, whether it has a default, and whether its file sets a backend.
fn variables_read(fleet: &Fleet, unit: &Unit) -> Vec<(String, bool, bool)> {
    let includes = unit
        .code
        .terragrunt
        .iter()
        .flat_map(|terragrunt| terragrunt.includes.iter().cloned());
    let mut found = Vec::new();
    for file in includes.chain([unit.root.child("terragrunt.hcl")]) {
        let text = fleet.tree.text(&file).unwrap_or_default();
        let sets_the_backend = ["remote_state", "backend \""]
            .iter()
            .any(|sign| text.contains(sign));
        for (name, rest) in text
            .split("get_env(\"")
            .skip(1)
            .filter_map(|call| call.split_once('"'))
        {
            found.push((
                name.to_owned(),
                rest.trim_start().starts_with(','),
                sets_the_backend,
            ));
        }
    }
    found
}
