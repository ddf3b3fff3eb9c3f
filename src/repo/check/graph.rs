//! Whether the units can be run: an order exists, waves respect it, and no state is shared.

use itertools::Itertools;
use rayon::prelude::*;

use crate::{
    model::problem::Problem,
    repo::{
        config::{BLANK, template::TemplateEnv},
        fleet::{Fleet, backend, unit::Unit},
    },
};

pub fn problems(fleet: &Fleet, template_env: &TemplateEnv) -> Vec<Problem> {
    let mut problems = cycles(fleet);
    problems.extend(
        fleet
            .units
            .values()
            .filter(|unit| !unit.broken)
            .flat_map(|unit| waves(fleet, unit)),
    );
    problems.extend(fleet.units.values().flat_map(warnings));
    problems.extend(shared_states(fleet, template_env));
    problems
}

fn cycles(fleet: &Fleet) -> Vec<Problem> {
    let name = |unit: &Unit| {
        unit.stage
            .as_ref()
            .map_or(unit.id.to_string(), |stage| stage.name.to_string())
    };
    let mut problems = Vec::new();
    for cycle in fleet.graph().cycles() {
        let (first, need) = cycle[0];
        let chain = cycle
            .iter()
            .map(|(unit, _)| name(unit))
            .chain([name(first)])
            .join(" → ");
        let message = format!("these need each other in a cycle: {chain}");
        problems.push(
            (*need.place)
                .clone()
                .error(message, "remove one of the needs")
                .about(&first.id),
        );
    }
    problems
}

fn waves(fleet: &Fleet, unit: &Unit) -> Vec<Problem> {
    let config = &fleet.config;
    let Some(wave) = unit.wave else {
        let message = "a unit is in no wave, so it would never be applied";
        let fix = "widen a wave's `when` or `stages`, or add a last wave with neither";
        return vec![config.at.child("waves").error(message, fix).about(&unit.id)];
    };
    let name = |position: usize| config.waves.get(position).map_or("", |wave| &wave.name);
    let mut problems = Vec::new();
    for need in &unit.needs {
        if let Some(needed) = fleet.units.get(&need.unit)
            && let Some(needed_wave) = needed.wave
            && needed_wave > wave
        {
            let message = format!(
                "wave `{}` needs a unit of the later wave `{}`",
                name(wave),
                name(needed_wave)
            );
            let problem = (*need.place)
                .clone()
                .error(message, "put the needed unit's wave first");
            problems.push(problem.about(format!("{} needs {}", unit.id, need.unit)));
        }
    }
    problems
}

fn warnings(unit: &Unit) -> Vec<Problem> {
    let warning =
        |message: &str, fix: &str| unit.config.at.place().warning(message, fix).about(&unit.id);
    let mut problems = Vec::new();
    if unit.reads_without_an_order {
        problems.push(warning(
            "this root reads another state, and is not planned again when that state changes",
            "if that state is a unit's, name it in `after` or `needs`; a stack may name any other in `not_after`",
        ));
    }
    if !unit.config.blanks.is_empty() {
        let keys = unit.config.blanks.join("`, `");
        problems.push(warning(
            &format!("`{keys}` is still {BLANK}, so this is neither planned nor applied"),
            "write where the state is, as you give it to the tool today; delete a row that is not deployed",
        ));
    } else if backend::is_beside_the_code(unit) {
        problems.push(warning(
            "a state is kept in the checkout or in Terragrunt's cache, where it is easily lost",
            "give the root a backend, or an absolute `path`",
        ));
    }
    problems
}

fn shared_states(fleet: &Fleet, template_env: &TemplateEnv) -> Vec<Problem> {
    let addresses: Vec<_> = fleet
        .units
        .par_iter()
        .filter(|(_, unit)| !unit.broken)
        .filter_map(|(_, unit)| {
            Some((
                backend::address_hash(unit, &fleet.config, template_env)?,
                unit,
            ))
        })
        .collect();
    let mut problems = Vec::new();
    for units in addresses.into_iter().into_group_map().into_values() {
        let [_, .., last] = units.as_slice() else {
            continue;
        };
        let fix = if backend::has_block(last) {
            "make the backend's key or the workspace differ for each unit".to_owned()
        } else {
            format!(
                "add a `backend` block to {}, and give each unit its own key in `backend`",
                last.root
            )
        };
        let problem = last
            .config
            .at
            .child("backend")
            .error("two or more units resolve to one state", fix);
        problems.push(
            units
                .iter()
                .fold(problem, |problem, unit| problem.about(&unit.id)),
        );
    }
    problems
}
