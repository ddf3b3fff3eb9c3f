//! Where each unit stands: the ledger against the config.

use std::collections::BTreeSet;

use super::{
    ledger::{Holder, Ledger, Record, due},
    moves,
    reconcile::Decisions,
};
use crate::{
    model::{
        id::{CommitId, UnitId},
        key::KeyPath,
        reason::Reason,
        secret::{MASK, Scrub, Scrubber},
        time::Moment,
        value::Value,
    },
    repo::{
        affected::Selected,
        fleet::{Fleet, unit::Unit},
    },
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
    pub reason: Option<RowReason>,
    /// As last applied.
    pub columns: Vec<Option<Value>>,
}

pub enum RowReason {
    Waits(Reason),
    /// Nothing holds the unit back, so this says what has made it due.
    IsDue(String),
}

impl Row {
    pub fn wait(&self) -> Option<&Reason> {
        if let Some(RowReason::Waits(reason)) = &self.reason {
            Some(reason)
        } else {
            None
        }
    }
}

impl Scrub for Row {
    fn scrub(&mut self, scrubber: &Scrubber) {
        match &mut self.reason {
            Some(RowReason::Waits(reason)) => reason.scrub(scrubber),
            Some(RowReason::IsDue(text)) => text.scrub(scrubber),
            None => {}
        }
        mask_secrets(&mut self.columns, scrubber);
    }
}

pub fn mask_secrets(values: &mut [Option<Value>], scrubber: &Scrubber) {
    for value in values.iter_mut().flatten() {
        if scrubber.finds(&serde_json::json!(value)) {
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
        ledger
            .applied(id)
            .is_some_and(|applied| Some(applied.fingerprint) != wanted)
    };
    let cluster = |id: &UnitId| Some(&fleet.units.get(id)?.cluster.as_ref()?.id);
    let clusters: BTreeSet<_> = ledger
        .units
        .keys()
        .filter(has_changed)
        .filter_map(cluster)
        .collect();
    let is_beside = |id: &UnitId| {
        ledger.applied(id).is_some()
            && cluster(id).is_some_and(|cluster| clusters.contains(cluster))
    };
    ledger
        .units
        .keys()
        .filter(|id| has_changed(id) || is_beside(id))
        .collect()
}

/// `as_applied` gives the docs of the units `with_a_newer_doc`.
pub fn rows<'a>(
    fleet: &'a Fleet,
    ledger: &Ledger,
    decisions: &Decisions,
    columns: &[KeyPath],
    as_applied: impl Fn(&UnitId) -> Option<&'a Value>,
) -> Vec<Row> {
    let mut removed = due::removed(fleet, ledger);
    let unknown = Record::default();
    let ids: BTreeSet<UnitId> = fleet.units.keys().chain(removed.keys()).cloned().collect();
    let mut rows = Vec::new();
    for id in ids {
        let unit = fleet.units.get(&id);
        let record = ledger.get(&id).unwrap_or(&unknown);
        let due = match unit {
            Some(unit) => due::reason(unit, ledger),
            None => removed.remove(&id),
        };
        let reason = row_reason(fleet, ledger, decisions, &id, due);
        let (state, since) = match (&reason, &record.failure) {
            (None, _) => (
                UnitState::Current,
                record.applied.as_ref().map(|applied| applied.at),
            ),
            (Some(_), Some(failure)) if failure.is_held => (UnitState::Held, Some(failure.since)),
            (Some(_), Some(failure)) => (UnitState::Failed, Some(failure.since)),
            (Some(_), None) => {
                let oldest = record
                    .pending()
                    .iter()
                    .find_map(|change| ledger.commit(change.commit));
                (UnitState::Behind, oldest.map(|seen| seen.seen_at))
            }
        };
        let is_as_applied = |unit: &&Unit| record.fingerprint() == Some(unit.fingerprint);
        let doc =
            as_applied(&id).or_else(|| Some(&unit.filter(is_as_applied)?.cluster.as_ref()?.doc));
        rows.push(Row {
            id,
            state,
            since,
            commit: record
                .applied
                .as_ref()
                .and_then(|applied| applied.commit.clone()),
            wave: unit
                .and_then(|unit| fleet.wave_name(unit))
                .map(str::to_owned),
            reason,
            columns: columns.iter().map(|path| doc?.at(path).cloned()).collect(),
        });
    }
    rows
}

/// `None` for a unit that is current. `due` says why the unit is due, if it is.
fn row_reason(
    fleet: &Fleet,
    ledger: &Ledger,
    decisions: &Decisions,
    id: &UnitId,
    due: Option<Selected>,
) -> Option<RowReason> {
    let Some(due) = due else {
        // A job may be applying the unit at this moment.
        let is_reserved = ledger
            .reservation_of(id)
            .is_some_and(|reservation| matches!(reservation.holder, Holder::Jobs(_)));
        return is_reserved.then_some(RowReason::Waits(Reason::Reserved));
    };
    let wait = decisions
        .waits
        .get(id)
        .filter(|wait| !matches!(wait, Reason::LastAttemptFailed | Reason::LastPlanHeld));
    let held_plan = ledger.get(id).and_then(Record::held_plan);
    Some(match (wait, held_plan) {
        (Some(wait @ (Reason::Frozen { .. } | Reason::Excluded)), _) | (Some(wait), None) => {
            RowReason::Waits(wait.clone())
        }
        (_, Some(held)) => RowReason::Waits(Reason::AwaitsAcceptance(held.id.clone())),
        (None, None) => match moves::pending_from(fleet, ledger, id) {
            Some(old) => RowReason::IsDue(format!("moved from {old}")),
            None => RowReason::IsDue(due.reasons.concat()),
        },
    })
}
