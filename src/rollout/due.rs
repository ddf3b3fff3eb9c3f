//! Which units differ from what the ledger says was applied.

use super::record::{Applied, Ledger};
use crate::{
    model::{
        id::UnitId,
        outcome::{Cause, Outcome, Status},
    },
    repo::{
        affected::{Change, Selected, Selection, add_downstream, everything},
        fleet::{Fleet, unit::Unit},
    },
};

pub fn selection(fleet: &Fleet, ledger: &Ledger) -> Selection {
    among(fleet, ledger, |_| true)
}

/// The due units that `counts`, all that is downstream of those, and the removed ones.
pub fn among(fleet: &Fleet, ledger: &Ledger, counts: impl Fn(&Unit) -> bool) -> Selection {
    let units = fleet.units.values().filter(|unit| counts(unit));
    let mut selection: Selection = units.filter_map(|unit| Some((unit.id.clone(), due(unit, ledger)?))).collect();
    add_downstream(fleet, &mut selection);
    selection.extend(removed(fleet, ledger));
    selection
}

pub fn removed(fleet: &Fleet, ledger: &Ledger) -> Selection {
    let gone = ledger.iter().filter(|(id, record)| record.has_run() && fleet.has_removed(id));
    gone.map(|(id, _)| (id.clone(), Selected::new(Change::Removed, "it is in the ledger, and no longer in the config")))
        .collect()
}

/// Gives a record to each removed unit that the ledger lacks, as if it had been applied at the base.
pub fn presume_applied(base: &Fleet, selection: &Selection, ledger: &mut Ledger) {
    let removed = selection.iter().filter(|(_, selected)| selected.change == Change::Removed);
    for unit in removed.filter_map(|(id, _)| base.units.get(id)) {
        let record = ledger.entry(unit.id.clone()).or_default();
        if !record.has_run() {
            let commit = base.tree.commit.clone();
            record.applied = Some(Applied { fingerprint: unit.fingerprint, commit, ..Applied::default() });
        }
    }
}

pub fn ever_applied(fleet: &Fleet, ledger: &Ledger) -> Selection {
    let mut selection = everything(fleet);
    selection.retain(|id, _| ledger.get(id).is_some_and(|record| record.applied.is_some()));
    selection
}

/// The outcomes, in an apply, of the selected units whose cluster is frozen.
pub fn frozen(fleet: &Fleet, selection: &Selection) -> Vec<Outcome> {
    let units = selection.keys().filter_map(|id| fleet.units.get(id)).filter(|unit| unit.is_frozen());
    units.map(|unit| Outcome::stopped(unit.id.clone(), Status::Skipped, Cause::Frozen)).collect()
}

pub fn due(unit: &Unit, ledger: &Ledger) -> Option<Selected> {
    let changed = |reason: String| Some(Selected::new(Change::Changed, reason));
    let applied = match ledger.get(&unit.id) {
        Some(record) if record.begun && !record.claims.is_empty() => {
            return changed("a run has taken it on, and has not finished it".into());
        }
        Some(record) if record.begun => return changed("its last apply did not finish".into()),
        Some(record) => record.applied.as_ref(),
        None => None,
    };
    let Some(applied) = applied else { return Some(Selected::new(Change::Added, "not yet in the ledger")) };
    if applied.fingerprint != unit.fingerprint {
        let when = applied.commit.as_ref().map(|commit| format!(" at {}", commit.short())).unwrap_or_default();
        return changed(format!("changed since it was applied{when}"));
    }
    if let Some((_, output)) = unit.publishes.iter().find(|(_, output)| applied.withheld.contains(output)) {
        return changed(format!("it is to publish {output}, which the ledger does not have"));
    }
    stale_upstream(unit, ledger)
        .and_then(|upstream| changed(format!("outputs of {upstream} changed since it was applied")))
}

/// One that was applied in a run that stopped before this unit.
pub fn stale_upstream<'a>(unit: &Unit, ledger: &'a Ledger) -> Option<&'a UnitId> {
    let stale = ledger.get(&unit.id)?.applied.as_ref()?.consumed.iter().find(|(upstream, consumed)| {
        let is_used = |name: &str| unit.needs.iter().any(|need| need.unit == **upstream && need.used.has(name));
        let current = ledger.get(upstream).and_then(|record| record.applied.as_ref()).map(|applied| &applied.seals);
        current.is_some_and(|seals| !seals.iter().filter(|(name, _)| is_used(name)).eq(*consumed))
    });
    stale.map(|(upstream, _)| upstream)
}
