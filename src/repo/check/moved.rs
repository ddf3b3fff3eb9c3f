//! Checks `moved`. An entry with a typo would let the new name be built from nothing.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::{
    model::{id::UnitId, problem::Problem, text::nearest},
    repo::{
        config::moved::{Moved, earlier_ids},
        fleet::Fleet,
    },
};

/// What one entry does.
#[derive(Clone, Copy, Default)]
struct Effect {
    names_a_unit: bool,
    moves_a_unit: bool,
    adds_a_unit: bool,
    comes_from_the_base: bool,
}

pub fn problems(fleet: &Fleet, base: Option<&Fleet>) -> Vec<Problem> {
    let entries = &fleet.config.moved;
    let mut problems = Vec::new();
    for (entry, effect) in entries.iter().zip(effects(fleet, base)) {
        if let Some(problem) = mistake(fleet, base, entry, effect) {
            problems.push(problem);
        }
    }
    for entry in entries.iter().duplicates_by(|entry| &entry.from) {
        let message = format!("`{}` is moved twice", entry.from);
        problems.push(
            entry
                .at
                .child("from")
                .error(message, "keep one of the entries"),
        );
    }
    if let Some(base) = base {
        problems.extend(merges(fleet, base));
    }
    problems
}

/// The effect of each entry, in the order of the entries.
fn effects(fleet: &Fleet, base: Option<&Fleet>) -> Vec<Effect> {
    let entries = &fleet.config.moved;
    if entries.is_empty() {
        return Vec::new();
    }
    let is_at_base = |id: &UnitId| base.is_some_and(|base| base.units.contains_key(id));
    let mut effects = vec![Effect::default(); entries.len()];
    for new in fleet.units.keys() {
        for (old, used) in earlier_ids(entries, new, |id| fleet.units.contains_key(id)) {
            for position in used
                .iter()
                .filter_map(|entry| entries.element_offset(entry))
            {
                let effect = &mut effects[position];
                effect.names_a_unit = true;
                effect.moves_a_unit |= !fleet.units.contains_key(&old);
                effect.adds_a_unit |= !is_at_base(new);
                effect.comes_from_the_base |= is_at_base(&old);
            }
        }
    }
    effects
}

fn mistake(fleet: &Fleet, base: Option<&Fleet>, entry: &Moved, effect: Effect) -> Option<Problem> {
    if !effect.names_a_unit {
        return Some(
            entry.at.child("to").error(
                format!("there is no cluster, stack, stage or unit `{}`", entry.to),
                close_name(fleet, &entry.to)
                    .unwrap_or("correct it; or if that has been removed, remove this entry".into()),
            ),
        );
    }
    if !effect.moves_a_unit {
        return Some(entry.at.child("from").error(
            format!("`{}` is still there", entry.from),
            "remove it; or to use its name again, first let the move be applied, and then remove this entry",
        ));
    }
    let base = base?;
    let is_new_entry = base
        .config
        .moved
        .iter()
        .all(|base_entry| base_entry.from != entry.from);
    if is_new_entry && effect.adds_a_unit && !effect.comes_from_the_base {
        return Some(
            entry.at.child("from").error(
                format!(
                    "the base has no `{}` that `{}` could come from",
                    entry.from, entry.to
                ),
                close_name(base, &entry.from)
                    .unwrap_or("give the id that `fleetrun affected` lists as removed".into()),
            ),
        );
    }
    None
}

/// A unit can take over only one state.
fn merges<'a>(fleet: &'a Fleet, base: &'a Fleet) -> impl Iterator<Item = Problem> {
    fleet.units.keys().filter_map(|new| {
        let ids = fleet.moves.from(new).iter().chain([new]);
        let (first, second) = ids.filter(|id| base.units.contains_key(*id)).next_tuple()?;
        Some(fleet.config.at.child("moved").error(
            format!("{first} and {second} each have a state, and both would become {new}"),
            "remove one of them in an earlier change, or merge the states with `fleetrun exec UNIT -- state mv`",
        ))
    })
}

fn close_name(fleet: &Fleet, name: &str) -> Option<String> {
    let ids = fleet.units.keys().map(|id| id.as_str());
    let parts = ids.flat_map(|id| {
        id.match_indices(['/', ':'])
            .map(|(end, _)| &id[..end])
            .chain([id])
    });
    let names: BTreeSet<&str> = parts
        .chain(fleet.config.stages.iter().map(|stage| stage.name.as_str()))
        .collect();
    nearest(name, names).map(|close| format!("did you mean `{close}`?"))
}
