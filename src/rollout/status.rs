//! Where each unit stands: the ledger against the config.

use std::collections::BTreeSet;

use super::{
    ledger::{Ending, Ledger, Record, due},
    moves,
    reconcile::{Decisions, Wait},
};
use crate::{
    model::{
        id::{CommitId, UnitId},
        key::KeyPath,
        secret::{MASK, Scrub, Scrubber},
        time::Moment,
        value::Value,
    },
    repo::fleet::{Fleet, unit::Unit},
};

/// The worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum UnitState {
    Failed,
    Held,
    Behind,
    Current,
}

pub struct Row {
    pub id: UnitId,
    pub state: UnitState,
    pub since: Option<Moment>,
    pub commit: Option<CommitId>,
    pub wave: Option<String>,
    pub reason: Option<String>,
    /// When its wait ends by itself.
    pub until: Option<Moment>,
    /// As last applied.
    pub columns: Vec<Option<Value>>,
}

impl Scrub for Row {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.reason.iter_mut().for_each(|reason| reason.scrub(scrubber));
        for value in self.columns.iter_mut().flatten().filter(|value| scrubber.finds(&serde_json::json!(value))) {
            *value = Value::text(MASK);
        }
    }
}

impl UnitState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Held => "held",
            Self::Behind => "behind",
            Self::Current => "current",
        }
    }
}

/// The units whose doc may hold values that were never applied: those whose config has changed since, and the other
/// stages of their clusters.
pub fn with_a_newer_doc<'a>(fleet: &Fleet, ledger: &'a Ledger) -> Vec<&'a UnitId> {
    let has_changed = |id: &&UnitId| {
        let wanted = fleet.units.get(id).map(|unit| unit.fingerprint);
        ledger.applied(id).is_some_and(|applied| Some(applied.fingerprint) != wanted)
    };
    let cluster = |id: &UnitId| Some(&fleet.units.get(id)?.cluster.as_ref()?.id);
    let clusters: BTreeSet<_> = ledger.units.keys().filter(has_changed).filter_map(cluster).collect();
    let is_beside = |id: &UnitId| ledger.applied(id).is_some() && cluster(id).is_some_and(|own| clusters.contains(own));
    ledger.units.keys().filter(|id| has_changed(id) || is_beside(id)).collect()
}

/// `as_applied` gives the docs of those `with_a_newer_doc`.
pub fn rows<'a>(
    fleet: &'a Fleet,
    ledger: &Ledger,
    decisions: &Decisions,
    columns: &[KeyPath],
    as_applied: impl Fn(&UnitId) -> Option<&'a Value>,
) -> Vec<Row> {
    let (mut removed, unknown) = (due::removed(fleet, ledger), Record::default());
    let ids: BTreeSet<UnitId> = fleet.units.keys().chain(removed.keys()).cloned().collect();
    let row = |id: UnitId| {
        let (unit, record) = (fleet.units.get(&id), ledger.get(&id).unwrap_or(&unknown));
        let due = unit.map_or_else(|| removed.remove(&id), |unit| due::reason(unit, ledger));
        let (state, since) = match (&due, &record.failure) {
            (None, _) => (UnitState::Current, record.applied.as_ref().map(|applied| applied.at)),
            (Some(_), Some(failure)) => {
                (if failure.is_held { UnitState::Held } else { UnitState::Failed }, Some(failure.since))
            }
            (Some(_), None) => (
                UnitState::Behind,
                record.pending().find_map(|own| ledger.commit(own.sequence)).map(|seen| seen.seen_at),
            ),
        };
        let wait = decisions
            .waits
            .get(&id)
            .filter(|wait| due.is_some() && !matches!(wait, Wait::Ended(Ending::Failed | Ending::Held)));
        let reason = due.map(|due| match (wait, record.held_plan()) {
            (Some(wait @ (Wait::Frozen(..) | Wait::Excluded)), _) | (Some(wait), None) => wait.to_string(),
            (_, Some(held)) => format!("plan {} awaits acceptance", held.id),
            (None, None) => {
                moves::pending_from(fleet, ledger, &id).map_or(due.reasons.concat(), |old| format!("moved from {old}"))
            }
        });
        let is_as_applied =
            |unit: &&Unit| record.applied.as_ref().is_some_and(|applied| applied.fingerprint == unit.fingerprint);
        let doc = as_applied(&id).or_else(|| Some(&unit.filter(is_as_applied)?.cluster.as_ref()?.doc));
        Row {
            state,
            since,
            commit: record.applied.as_ref().and_then(|applied| applied.commit.clone()),
            wave: unit.and_then(|unit| fleet.wave_name(unit)).map(str::to_owned),
            reason,
            until: wait.and_then(Wait::until),
            columns: columns.iter().map(|path| doc?.at(path).cloned()).collect(),
            id,
        }
    };
    ids.into_iter().map(row).collect()
}
