//! All that `fleetrun why` says of one unit.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    ledger::{Ledger, due},
    moves,
    reconcile::Decisions,
    status::{Row, UnitState},
};
use crate::{
    model::{
        id::UnitId,
        output::OutputNames,
        path::RepoPath,
        reason::Reason,
        secret::{Scrub, Scrubber},
    },
    repo::{
        affected::Explainer,
        fleet::{Fleet, unit::Unit},
    },
};

pub struct Why {
    pub row: Row,
    /// Why the unit is due. Empty if it is current.
    pub due: Vec<String>,
    pub waits: Option<Reason>,
    pub reads: BTreeSet<RepoPath>,
    pub needs: Vec<LinkedUnit>,
    pub needed_by: Vec<LinkedUnit>,
}

/// An upstream or a dependent of the unit that is explained.
pub struct LinkedUnit {
    pub unit: UnitId,
    pub state: UnitState,
    pub outputs: OutputNames,
}

impl Why {
    /// `rows` are those of `status`, and `as_applied` is the unit at its last apply. `None` if `rows` lack `id`.
    pub fn of(
        id: &UnitId,
        head: &Fleet,
        ledger: &Ledger,
        decisions: &Decisions,
        mut rows: Vec<Row>,
        as_applied: Option<(&Fleet, &Unit)>,
    ) -> Option<Self> {
        let unit = head.units.get(id);
        let states: BTreeMap<&UnitId, UnitState> =
            rows.iter().map(|row| (&row.id, row.state)).collect();
        let upstreams = unit
            .iter()
            .flat_map(|unit| &unit.needs)
            .map(|need| (&need.unit, &need.used));
        let needs = linked_units(upstreams, &states);
        let graph = head.graph();
        let needed_by = linked_units(
            graph
                .dependents(id)
                .map(|(other, need)| (&other.id, &need.used)),
            &states,
        );

        let selected = match unit {
            Some(unit) => due::reason(unit, ledger),
            None => due::removed(head, ledger).remove(id),
        };
        let mut due = selected
            .map(|selected| selected.reasons)
            .unwrap_or_default();
        if let Some(old) = moves::pending_from(head, ledger, id) {
            due = vec![format!("moved from {old}")];
        } else if let Some(unit) = unit
            && let Some((then, old)) = as_applied
            && unit.fingerprint != old.fingerprint
        {
            due.extend(Explainer::new(then, head).reasons(old, unit));
        }
        let waits = if due.is_empty() {
            None
        } else if let Some(held) = ledger.get(id).and_then(|record| record.held_plan()) {
            Some(Reason::AwaitsAcceptance(held.id.clone()))
        } else {
            decisions.waits.get(id).cloned()
        };
        let row = rows.swap_remove(rows.iter().position(|row| row.id == *id)?);
        Some(Self {
            row,
            due,
            waits,
            reads: unit.map(|unit| files_read(head, unit)).unwrap_or_default(),
            needs,
            needed_by,
        })
    }
}

/// One entry for each unit, in the order of their ids, with the outputs of all the links to that unit.
fn linked_units<'a>(
    links: impl Iterator<Item = (&'a UnitId, &'a OutputNames)>,
    states: &BTreeMap<&UnitId, UnitState>,
) -> Vec<LinkedUnit> {
    let mut by_unit = BTreeMap::new();
    for (id, used) in links {
        let outputs = by_unit.entry(id).or_insert_with(OutputNames::nothing);
        *outputs = outputs.and(used);
    }
    let mut linked = Vec::new();
    for (id, outputs) in by_unit {
        if let Some(state) = states.get(id) {
            linked.push(LinkedUnit {
                unit: id.clone(),
                state: *state,
                outputs,
            });
        }
    }
    linked
}

fn files_read(head: &Fleet, unit: &Unit) -> BTreeSet<RepoPath> {
    let mut files = BTreeSet::new();
    if let Some(cluster) = &unit.cluster {
        for layer in cluster.merged_files() {
            files.insert(RepoPath::from_clean(layer.source.name.as_str()));
        }
        for (_, file) in head
            .config
            .clusters
            .iter()
            .flat_map(|clusters| &clusters.include)
        {
            files.insert(file.clone());
        }
    }
    files.extend(
        unit.reads
            .iter()
            .flat_map(|reads| reads.files.keys())
            .cloned(),
    );
    if let Some(file) = &unit.each {
        files.insert(file.path.clone());
    }
    files
}

impl Scrub for Why {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.row.scrub(scrubber);
        self.due.scrub(scrubber);
        if let Some(reason) = &mut self.waits {
            reason.scrub(scrubber);
        }
    }
}
