//! Which units differ between two versions of the fleet, and why.

pub mod edits;
pub mod filter;
mod reasons;
pub mod renames;
mod trace;
mod warnings;

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::fleet::{Fleet, graph::Along, unit::Unit};
use crate::model::{
    id::UnitId,
    key::KeyPath,
    problem::{Place, Problem, fold},
    secret::{Scrub, Scrubber},
    text::some_of,
};

pub use self::{reasons::Explainer, warnings::warnings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SelectedAs {
    Added,
    Changed,
    Removed,
    /// Runs only if an output that it consumes really changes.
    Downstream,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Selected {
    pub change: SelectedAs,
    pub reasons: Vec<String>,
}

pub type Selection = BTreeMap<UnitId, Selected>;

/// The fleet that is compared against.
pub enum Base {
    Fleet(Box<Fleet>),
    /// There was no fleetrun.yaml yet.
    Absent,
    /// Its fleetrun.yaml had errors.
    Broken,
}

impl Base {
    pub fn fleet(&self) -> Option<&Fleet> {
        match self {
            Self::Fleet(fleet) => Some(fleet),
            Self::Absent | Self::Broken => None,
        }
    }
}

impl Selected {
    pub fn new(change: SelectedAs, reason: impl Into<String>) -> Self {
        Self {
            change,
            reasons: vec![reason.into()],
        }
    }
}

impl Scrub for Selected {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.reasons.scrub(scrubber);
    }
}

/// Selects every unit, with no reasons attached.
pub fn everything(fleet: &Fleet) -> Selection {
    fleet
        .units
        .keys()
        .map(|id| {
            (
                id.clone(),
                Selected {
                    change: SelectedAs::Changed,
                    reasons: Vec::new(),
                },
            )
        })
        .collect()
}

pub fn compare(base: &Base, head: &Fleet) -> Selection {
    let explainer = base.fleet().map(|base| reasons::Explainer::new(base, head));
    let judge = |unit: &Unit| {
        let Some((base, explainer)) = base.fleet().zip(explainer.as_ref()) else {
            return Some(select_without_base(base, head));
        };
        match base.units.get(&unit.id) {
            None => {
                let moved = head
                    .moved_from(unit, base)
                    .map(|old| format!("moved from {}", old.id));
                Some(Selected::new(
                    SelectedAs::Added,
                    moved.unwrap_or_else(|| reasons::presence(unit, base, "added")),
                ))
            }
            Some(old) if old.broken => Some(Selected::new(
                SelectedAs::Changed,
                "its config has errors at the base",
            )),
            Some(old) if old.fingerprint == unit.fingerprint => None,
            Some(old) => Some(Selected {
                change: SelectedAs::Changed,
                reasons: explainer.reasons(old, unit),
            }),
        }
    };
    let mut selection: Selection = head
        .units
        .par_iter()
        .filter_map(|(id, unit)| Some((id.clone(), judge(unit)?)))
        .collect();
    add_downstream(head, &mut selection);
    if let Some(base) = base.fleet() {
        add_removed(base, head, &mut selection);
    }
    selection
}

/// How a unit is selected when the base has no fleet to compare with.
fn select_without_base(base: &Base, head: &Fleet) -> Selected {
    let file = &head.config.at.source.name;
    if matches!(base, Base::Broken) {
        Selected::new(
            SelectedAs::Changed,
            format!("{file} has errors at the base, so nothing can be ruled out"),
        )
    } else {
        Selected::new(SelectedAs::Added, format!("{file}: added"))
    }
}

fn add_removed(base: &Fleet, head: &Fleet, selection: &mut Selection) {
    for unit in base.units.values() {
        if head.has_removed(&unit.id) || head.excludes(&unit.id) {
            let reason = match head.moves.to(&unit.id) {
                Some(new) => format!("moved to {new}"),
                None => reasons::presence(unit, head, "removed"),
            };
            selection.insert(unit.id.clone(), Selected::new(SelectedAs::Removed, reason));
        }
    }
}

/// Adds every unit that consumes an output of a selected one, directly or through others.
pub fn add_downstream(fleet: &Fleet, selection: &mut Selection) {
    if selection.is_empty() {
        return;
    }
    for (unit, need) in fleet
        .graph()
        .downstream(selection.keys(), Along::ConsumedOutputs)
    {
        let names = some_of(need.used.names(), 4);
        let outputs = if names.is_empty() { "outputs" } else { &names };
        let reason = format!("needs {outputs} from {}", need.unit);
        selection.insert(
            unit.id.clone(),
            Selected::new(SelectedAs::Downstream, reason),
        );
    }
}
