//! What keeps a unit from starting, whatever its edits have shown: freezes, pauses, windows and a newer config.

use crate::{
    model::{
        id::{CommitNumber, UnitId},
        reason::Reason,
        time::Moment,
    },
    repo::{
        config::{Config, Wave, freeze::Freeze, window},
        fleet::{Fleet, unit::Unit},
    },
    rollout::ledger::{Abort, Command, Ledger, Record, due},
};

/// Why a unit whose batch is under way may not start after all. A worker asks before each plan and each apply.
pub fn veto(
    head: &Fleet,
    ledger: &Ledger,
    newer: Option<&Fleet>,
    id: &UnitId,
    commit: CommitNumber,
    now: Moment,
) -> Option<Reason> {
    let wave = wave_of(head, ledger, id);
    let unit = head.units.get(id);
    let has_new_inputs = unit.is_some_and(|unit| due::changed_upstream(unit, ledger).is_some());
    let is_promoted = ledger
        .get(id)
        .is_some_and(|record| commit < first_unpromoted(record, has_new_inputs));
    let abort = || ledger.abort_since(ledger.reservation_of(id)?.id, ledger.get(id)?, commit);
    // Only a unit that a person has named is reserved although it is manual.
    set_aside(head, ledger, newer, true, id, unit, now)
        .or_else(|| hold(head, ledger, newer, id))
        .or_else(|| abort().map(Abort::reason))
        .or_else(|| closed_window(wave, newer, now).filter(|_| !is_promoted))
}

/// Why nothing at all may be done with the unit now. Others wait for it.
pub(super) fn hold(
    head: &Fleet,
    ledger: &Ledger,
    newer: Option<&Fleet>,
    id: &UnitId,
) -> Option<Reason> {
    changed_config(head, newer, id)
        .or_else(|| pause(&head.config, ledger, wave_of(head, ledger, id)))
}

/// Why no other unit waits for this one. `unit` is `None` if the head lacks it.
pub(super) fn set_aside(
    head: &Fleet,
    ledger: &Ledger,
    newer: Option<&Fleet>,
    names_units: bool,
    id: &UnitId,
    unit: Option<&Unit>,
    now: Moment,
) -> Option<Reason> {
    if let Some(frozen) = freeze(head, ledger, newer, id, unit, now) {
        return Some(frozen);
    }
    let unit = unit?;
    let is_left_to_people = unit.config.is_manual && !names_units;
    unit.why_it_never_runs()
        .or(is_left_to_people.then_some(Reason::Manual))
}

fn freeze(
    head: &Fleet,
    ledger: &Ledger,
    newer: Option<&Fleet>,
    id: &UnitId,
    unit: Option<&Unit>,
    now: Moment,
) -> Option<Reason> {
    let in_fleet = |fleet: &Fleet, unit: Option<&Unit>| match unit {
        Some(unit) => fleet.freeze(unit, now),
        None => fleet.freeze_of_removed(id, &wave_of(head, ledger, id).name, now),
    };
    let deleted = || {
        if unit.is_some() {
            return None;
        }
        let freeze = ledger.get(id)?.last_freeze.clone()?;
        freeze.holds_at(now).then_some(("removal", freeze))
    };
    let (on, Freeze { until, reason }) = in_fleet(head, unit)
        .or_else(|| in_fleet(newer?, newer?.units.get(id)))
        .or_else(deleted)?;
    Some(Reason::Frozen {
        on: on.to_owned(),
        until,
        why: reason,
    })
}

fn changed_config(head: &Fleet, newer: Option<&Fleet>, id: &UnitId) -> Option<Reason> {
    let fingerprint = |fleet: &Fleet| fleet.units.get(id).map(|unit| unit.fingerprint);
    (fingerprint(newer?) != fingerprint(head)).then_some(Reason::ConfigChanged)
}

pub fn pause(config: &Config, ledger: &Ledger, wave: &Wave) -> Option<Reason> {
    let Command {
        wave: named,
        by,
        reason,
        ..
    } = ledger.pause_of(&wave.name, |name| config.position_of(name).is_none())?;
    let wave = named.as_ref().unwrap_or(&wave.name).clone();
    Some(Reason::Paused {
        wave,
        by: by.clone(),
        why: reason.clone().unwrap_or_default(),
    })
}

pub(super) fn closed_window(wave: &Wave, newer: Option<&Fleet>, now: Moment) -> Option<Reason> {
    let as_it_is_now = newer.and_then(|newer| newer.config.wave_named(&wave.name));
    let opens = [wave]
        .into_iter()
        .chain(as_it_is_now)
        .find_map(|wave| window::closed_until(&wave.windows, now))?;
    Some(Reason::WindowClosed {
        wave: wave.name.clone(),
        opens,
    })
}

/// The oldest commit for which no promotion waives the window. It is `CommitNumber::NONE` if nothing is promoted.
pub(super) fn first_unpromoted(record: &Record, counts_outputs: bool) -> CommitNumber {
    let mut commits = record
        .pending()
        .iter()
        .filter(|change| change.is_direct || counts_outputs);
    let is_promoted = commits
        .clone()
        .any(|change| change.commit <= record.promoted_to)
        || record
            .open_request()
            .is_some_and(|request| request.is_promoted);
    let promoted_to = if record.is_being_steered() {
        record.promoted_to.max(record.base_for_picks())
    } else if is_promoted {
        record.promoted_to
    } else {
        return CommitNumber::NONE;
    };
    commits
        .find(|change| change.commit > promoted_to)
        .map_or(CommitNumber::LAST, |change| change.commit)
}

fn wave_of<'a>(head: &'a Fleet, ledger: &Ledger, id: &UnitId) -> &'a Wave {
    &head.config.waves[due::wave_of(head, head.units.get(id), ledger.get(id))]
}
