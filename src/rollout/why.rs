//! All that `fleetrun why` says of one unit.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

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
    /// Empty if it is current.
    pub due: Vec<String>,
    pub waits: Option<Reason>,
    pub reads: BTreeSet<RepoPath>,
    pub needs: Vec<LinkedUnit>,
    pub needed_by: Vec<LinkedUnit>,
}

/// A unit that it needs, or that needs it.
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
        let states: BTreeMap<&UnitId, UnitState> = rows.iter().map(|row| (&row.id, row.state)).collect();
        let joined = |links: Vec<(&UnitId, &OutputNames)>| {
            let by_unit =
                links.into_iter().into_grouping_map().fold(OutputNames::nothing(), |all, _, own| all.and(own));
            let dependency = |(unit, outputs): (&UnitId, _)| {
                Some(LinkedUnit { state: *states.get(unit)?, unit: unit.clone(), outputs })
            };
            by_unit.into_iter().sorted_by_key(|(unit, _)| *unit).filter_map(dependency).collect_vec()
        };
        let needs = joined(unit.iter().flat_map(|unit| &unit.needs).map(|need| (&need.unit, &need.used)).collect());
        let needed_by = joined(head.graph().dependents(id).map(|(other, need)| (&other.id, &need.used)).collect());

        let mut due = match unit {
            Some(unit) => due::reason(unit, ledger).map(|due| due.reasons),
            None => due::removed(head, ledger).remove(id).map(|due| due.reasons),
        }
        .unwrap_or_default();
        if let Some(old) = moves::pending_from(head, ledger, id) {
            due = vec![format!("moved from {old}")];
        } else if let Some((unit, (then, old))) =
            unit.zip(as_applied).filter(|(unit, (_, old))| unit.fingerprint != old.fingerprint)
        {
            due.extend(Explainer::new(then, head).reasons(old, unit));
        }
        let held = ledger.get(id).and_then(|record| record.held_plan());
        let held = held.map(|held| Reason::AwaitsAcceptance(held.id.clone()));
        let waits = held.or(decisions.waits.get(id).cloned()).filter(|_| !due.is_empty());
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

fn files_read(head: &Fleet, unit: &Unit) -> BTreeSet<RepoPath> {
    let merged = unit.cluster.iter().flat_map(|cluster| cluster.merged_files());
    let included = unit.cluster.iter().flat_map(|_| &head.config.clusters).flat_map(|own| &own.include);
    let docs = merged.map(|layer| RepoPath::from_clean(layer.source.name.as_str()));
    let others = unit.reads.iter().flat_map(|reads| reads.files.keys()).chain(included.map(|(_, file)| file));
    docs.chain(others.chain(unit.each.iter().map(|file| &file.path)).cloned()).collect()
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
