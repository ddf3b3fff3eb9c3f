//! Which units are due: those that differ from what the ledger says was applied.

use super::{Event, Ledger, LeftDue, Record};
use crate::{
    model::{hash_key::Hashes, id::UnitId, time::Moment},
    repo::{
        affected::{Selected, SelectedAs, Selection, add_downstream, everything, filter::Filter},
        fleet::{
            Fleet,
            unit::{Published, Unit},
        },
    },
};

/// Why `unit` is due. `None` if it is current.
pub fn reason(unit: &Unit, ledger: &Ledger) -> Option<Selected> {
    reason_given(unit, ledger.get(&unit.id), ledger)
}

/// For a caller that has found the unit's record already. In a large fleet, finding it takes longer than the rest.
pub fn reason_given(unit: &Unit, record: Option<&Record>, ledger: &Ledger) -> Option<Selected> {
    let changed = |reason: String| Some(Selected::new(SelectedAs::Changed, reason));
    if let Some(record) = record.filter(|record| !record.unfinished.is_empty()) {
        let reason = match record.left_due {
            Some(LeftDue::ByExec) => "its state was changed with `fleetrun exec`",
            Some(LeftDue::ByTarget) => "only some of its resources were applied, with --target",
            None => "its last apply did not finish",
        };
        return changed(reason.into());
    }
    let Some((record, applied)) =
        record.and_then(|record| Some((record, record.applied.as_ref()?)))
    else {
        return Some(Selected::new(SelectedAs::Added, "not yet in the ledger"));
    };
    if !record.rollback_of.is_empty() {
        return changed("an aborted change is to be taken off it".into());
    }
    if applied.fingerprint != unit.fingerprint {
        let when = applied
            .commit
            .as_ref()
            .map(|commit| format!(" at {}", commit.short()))
            .unwrap_or_default();
        return changed(format!("changed since it was applied{when}"));
    }
    if let Some(input) = &record.changed_input {
        return changed(format!("{input} has changed since it was applied"));
    }
    let is_lacking = |entry: &&Published| {
        applied.unshared_outputs.contains(&entry.output) && applied.to_publish(entry).is_none()
    };
    if let Some(Published { output, .. }) = unit.publishes.iter().find(is_lacking) {
        return changed(format!(
            "it is to publish {output}, which the ledger does not have"
        ));
    }
    if let Some(upstream) = changed_upstreams(unit, record, ledger).next() {
        return changed(format!(
            "outputs of {upstream} changed since it was applied"
        ));
    }
    if record
        .open_request()
        .is_some_and(|request| request.is_by_hand)
    {
        return changed("an apply of it was asked for".into());
    }
    None
}

/// An upstream whose outputs have changed since `unit` consumed them, as when a run stopped between the two.
pub fn changed_upstream<'a>(unit: &Unit, ledger: &'a Ledger) -> Option<&'a UnitId> {
    changed_upstreams(unit, ledger.get(&unit.id)?, ledger).next()
}

pub fn changed_upstreams<'a>(
    unit: &Unit,
    record: &'a Record,
    ledger: &'a Ledger,
) -> impl Iterator<Item = &'a UnitId> {
    let has_changed = move |(upstream, consumed): &(&UnitId, &Hashes)| {
        let is_used = |name: &str| {
            unit.needs
                .iter()
                .any(|need| need.unit == **upstream && need.used.has(name))
        };
        let now = ledger
            .applied(upstream)
            .map(|applied| &applied.output_hashes);
        now.is_some_and(|now| !now.iter().filter(|(name, _)| is_used(name)).eq(*consumed))
    };
    let consumed = record
        .applied
        .iter()
        .flat_map(|applied| &applied.consumed_hashes);
    consumed.filter(has_changed).map(|(upstream, _)| upstream)
}

/// The due units that `counts`, all that is downstream of them, and the removed units.
pub fn units(fleet: &Fleet, ledger: &Ledger, counts: impl Fn(&Unit) -> bool) -> Selection {
    let units = fleet.units.values().filter(|unit| counts(unit));
    let mut selection: Selection = units
        .filter_map(|unit| Some((unit.id.clone(), reason(unit, ledger)?)))
        .collect();
    add_downstream(fleet, &mut selection);
    selection.extend(removed(fleet, ledger));
    selection
}

/// What a plan or an apply runs: the due units, or if `filter` names any, the named units, due or not.
pub fn or_named(
    fleet: &Fleet,
    ledger: &Ledger,
    filter: &Filter,
    counts: impl Fn(&Unit) -> bool,
) -> Selection {
    if filter.is_everything() {
        return units(fleet, ledger, counts);
    }
    everything(fleet)
        .into_iter()
        .chain(removed(fleet, ledger))
        .filter(|(id, _)| filter.takes(id))
        .collect()
}

/// How a person has named the units of a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    AllOrBase,
    Only,
    /// In Actions, where the job that takes the request cannot see whether a secret has changed.
    ManualRun,
}

/// Asks for an apply of each unit of `named`, unless it is only for a commit that the unit lacks. A unit that is downstream runs only if
/// its inputs change, however it was asked for.
pub fn requesting(
    fleet: &Fleet,
    ledger: &Ledger,
    named: &Selection,
    naming: Naming,
) -> Option<Event> {
    let is_asked_for = |id: &&UnitId| {
        let may_run = |unit: &Unit| {
            unit.why_it_never_runs().is_none()
                && (naming != Naming::AllOrBase || !unit.config.is_manual)
        };
        let may_have_a_new_secret = |record: &Record| {
            record.applied.is_some()
                && (naming == Naming::ManualRun || record.changed_input.is_some())
        };
        let has_a_change = |record: &Record| {
            record.wanted() != record.fingerprint() && !may_have_a_new_secret(record)
        };
        named[*id].change != SelectedAs::Downstream
            && fleet.units.get(id).is_some_and(may_run)
            && !ledger.get(id).is_some_and(has_a_change)
    };
    let units: Vec<UnitId> = named.keys().filter(is_asked_for).cloned().collect();
    (!units.is_empty()).then_some(Event::Requested(units))
}

/// A removed unit whose wave has gone too falls to the last.
pub fn wave_of(head: &Fleet, unit: Option<&Unit>, record: Option<&Record>) -> usize {
    let named = || head.config.position_of(record?.last_wave.as_ref()?);
    unit.and_then(|unit| unit.wave)
        .or_else(named)
        .unwrap_or(head.config.waves.len() - 1)
}

/// The units that a promotion of the wave at `position` covers. A frozen one must not pass the queue when it thaws.
pub fn to_promote(fleet: &Fleet, ledger: &Ledger, position: usize, now: Moment) -> Vec<UnitId> {
    let is_promoted = |id: &UnitId| {
        let unit = fleet.units.get(id);
        wave_of(fleet, unit, ledger.get(id)) == position
            && unit.is_none_or(|unit| fleet.freeze(unit, now).is_none())
    };
    units(fleet, ledger, |_| true)
        .into_keys()
        .filter(is_promoted)
        .collect()
}

pub fn removed(fleet: &Fleet, ledger: &Ledger) -> Selection {
    let records = ledger.units.iter();
    records
        .filter_map(|(id, record)| Some((id.clone(), removal(fleet, id, record)?)))
        .collect()
}

/// Why the unit of `record` is to be destroyed or moved, if it is.
pub fn removal(fleet: &Fleet, id: &UnitId, record: &Record) -> Option<Selected> {
    if !record.has_run() || !fleet.has_removed(id) {
        return None;
    }
    let reason = match fleet.moves.to(id) {
        Some(new) => format!("moved to {new}"),
        None => "it is in the ledger, and no longer in the config".into(),
    };
    Some(Selected::new(SelectedAs::Removed, reason))
}

pub fn ever_applied(fleet: &Fleet, ledger: &Ledger) -> Selection {
    everything(fleet)
        .into_iter()
        .filter(|(id, _)| ledger.applied(id).is_some())
        .collect()
}

/// How each unit is planned in a search for drift. A change that is merged and not yet applied is no drift.
#[derive(Default)]
pub struct DriftSearch {
    /// These are planned as they are.
    pub current: Selection,
    /// These are planned from the commit that they were applied at.
    pub behind: Vec<UnitId>,
    /// These may be half applied, or would be planned on inputs that they were not applied with.
    pub unsettled: Vec<UnitId>,
}

impl DriftSearch {
    pub fn of(fleet: &Fleet, ledger: &Ledger, selection: &Selection) -> Self {
        let mut search = Self::default();
        for (id, selected) in selection {
            let Some((unit, record)) = fleet.units.get(id).zip(ledger.get(id)) else {
                continue;
            };
            let is_only_asked_for =
                || record.is_current(unit.fingerprint) && changed_upstream(unit, ledger).is_none();
            if reason(unit, ledger).is_none()
                || record
                    .open_request()
                    .is_some_and(|request| request.is_by_hand)
                    && is_only_asked_for()
            {
                search.current.insert(id.clone(), selected.clone());
            } else if !record.unfinished.is_empty() || changed_upstream(unit, ledger).is_some() {
                search.unsettled.push(id.clone());
            } else {
                search.behind.push(id.clone());
            }
        }
        search
    }
}
