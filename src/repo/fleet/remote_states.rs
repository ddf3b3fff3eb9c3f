//! Puts a unit after each unit whose state it reads through `terraform_remote_state`.
//!
//! This order is no part of a fingerprint, and never an error: an order that cannot hold is left out, with a warning.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;
use rayon::prelude::*;

use super::{
    backend::StatePlace,
    code::Analyser,
    unit::{Link, Need, Unit},
};
use crate::{
    model::{id::UnitId, output::OutputNames, problem::Problem},
    repo::{
        config::pattern::{fill, wildcard},
        hcl::{
            partial::{Fields, Partial},
            terraform,
        },
    },
};

type UnitsById = BTreeMap<UnitId, Unit>;

pub fn connect(analyser: &Analyser<'_>, units: &mut UnitsById) -> Vec<Problem> {
    // A stage that has `needs` has been given its order.
    let is_reader = |unit: &&Unit| {
        unit.code.reads_remote_state && (unit.stage.is_none() || unit.needs.is_empty())
    };
    let readers = units.values().filter(is_reader).collect_vec();
    if readers.is_empty() {
        return Vec::new();
    }
    let places: Vec<_> = units
        .par_iter()
        .filter_map(|(id, unit)| Some((StatePlace::of(unit)?, id)))
        .collect();
    let by_name = places.iter().into_group_map_by(|(place, _)| &place.name);
    let owner = |read: Option<StatePlace>| {
        let read = read?;
        let alike = by_name
            .get(&read.name)?
            .iter()
            .filter(|(place, _)| place.may_be(&read));
        alike.exactly_one().ok().map(|(_, id)| (*id).clone())
    };
    let owners = |unit: &&Unit| {
        (
            unit.id.clone(),
            states_read(analyser, unit)
                .into_iter()
                .map(owner)
                .collect_vec(),
        )
    };
    let found: Vec<_> = readers.par_iter().map(owners).collect();

    let mut problems = Vec::new();
    for (id, owners) in found {
        let is_known = !owners.is_empty() && owners.iter().all(Option::is_some);
        let unit = &units[&id];
        let by_hand = unit
            .needs
            .iter()
            .filter(|need| !owners.contains(&Some(need.unit.clone())));
        let explained = by_hand.count() + unit.config.not_after.len();
        let unknown = owners.iter().filter(|owner| owner.is_none()).count();
        let reads_without_an_order = explained < unknown || owners.is_empty() && explained == 0;
        for owner in owners
            .into_iter()
            .flatten()
            .unique()
            .filter(|owner| *owner != id)
        {
            let unit = &units[&id];
            if unit.needs.iter().any(|need| need.unit == owner) || is_not_after(unit, &owner) {
                continue;
            }
            let place = unit.config.at.place();
            match obstacle(units, unit, &units[&owner]) {
                Some(cause) => problems.push(place.warning(
                    format!("{id} reads the state of {owner}, and is not planned again when that changes, {cause}"),
                    format!("if that is right, give {id} `not_after: [{}]`", serde_json::json!(owner)),
                )),
                None => {
                    let need = Need { unit: owner, used: OutputNames::All, link: Link::State, place: Arc::new(place) };
                    if let Some(unit) = units.get_mut(&id) {
                        Arc::make_mut(&mut unit.0).draft.needs.push(need);
                    }
                }
            }
        }
        if let Some(unit) = units.get_mut(&id) {
            let unit = Arc::make_mut(&mut unit.0);
            unit.reads_unknown_state = !is_known;
            unit.reads_without_an_order = reads_without_an_order;
        }
    }
    problems
}

fn is_not_after(unit: &Unit, other: &UnitId) -> bool {
    let mut globs = unit
        .config
        .not_after
        .iter()
        .filter_map(|text| wildcard(&fill(text, &unit.captures)).ok());
    let folder = other.as_str().rsplit_once(':').map(|(folder, _)| folder);
    globs.any(|glob| {
        glob.is_match(other.as_str()) || folder.is_some_and(|folder| glob.is_match(folder))
    })
}

/// Why `reader` cannot come after `owner`.
fn obstacle(units: &UnitsById, reader: &Unit, owner: &Unit) -> Option<&'static str> {
    // Needs are still being added, so the fleet's graph cannot be used yet.
    let mut open = vec![owner];
    let mut seen = BTreeSet::new();
    while let Some(next) = open.pop() {
        if next.id == reader.id {
            return Some("since they would need each other in a cycle");
        }
        for need in &next.needs {
            if seen.insert(&need.unit)
                && let Some(needed) = units.get(&need.unit)
            {
                open.push(needed);
            }
        }
    }
    (owner.wave > reader.wave).then_some("since that is in a later wave")
}

/// The place of each state that `unit` reads. `None` stands for a state whose place cannot be worked out.
fn states_read(analyser: &Analyser<'_>, unit: &Unit) -> Vec<Option<StatePlace>> {
    let unknown = unit
        .passed_variables()
        .chain(unit.config.external_vars.iter().map(String::as_str));
    let mut variables: Fields = unit
        .code
        .terragrunt
        .iter()
        .flat_map(|settings| settings.inputs.clone())
        .collect();
    variables.extend(unknown.map(|name| (name.into(), Partial::Unknown)));
    let in_files = unit.code.auto_variables.iter().chain(&unit.assigned);
    variables.extend(in_files.map(|(name, (value, _))| (name.as_str().into(), value.clone())));
    variables.extend(
        unit.variables
            .entries()
            .map(|(name, value)| (name.into(), value.into())),
    );
    let workspace = unit
        .settings
        .get("workspace")
        .filter(|name| !name.is_null());
    let workspace = workspace.map_or(Partial::text("default"), Partial::from);
    let of_source = |source| {
        terraform::remote_states(
            &analyser.reader(),
            source,
            unit.tool,
            &variables,
            workspace.clone(),
        )
    };
    unit.code
        .sources
        .iter()
        .flat_map(of_source)
        .map(|state| StatePlace::read_by(&state, &unit.root))
        .collect()
}
