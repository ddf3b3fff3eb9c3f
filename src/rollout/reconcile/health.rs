//! When a wave's `health` is asked: at each wake-up in a bake or soak, when one ends, and after the last batch.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    candidates::{Candidate, Candidates, WaitProgress},
    trials::TrialState,
};
use crate::{
    model::{
        id::{ReservationId, UnitId},
        reason::Reason,
    },
    rollout::ledger::Ending,
};

pub fn checks_to_run(
    candidates: &Candidates<'_>,
    waits: &BTreeMap<UnitId, Reason>,
) -> BTreeSet<usize> {
    let waves = 0..candidates.head.config.waves.len();
    waves
        .filter(|wave| candidates.wave(*wave).health.is_some() && is_due(candidates, waits, *wave))
        .collect()
}

fn is_due(candidates: &Candidates<'_>, waits: &BTreeMap<UnitId, Reason>, wave: usize) -> bool {
    let name = &candidates.wave(wave).name;
    let mut is_soaking = false;
    let mut is_watched = false;
    for reason in waits.values() {
        match reason {
            Reason::AwaitsHealth(awaited) if awaited == name => return true,
            Reason::Soaking(evidence, _) if evidence.wave == *name => is_soaking = true,
            Reason::Baking(evidence, _) if evidence.wave == *name => is_watched = true,
            Reason::Unhealthy(sick) if sick == name => is_watched = true,
            _ => {}
        }
    }
    let units = candidates
        .all
        .iter()
        .filter(|candidate| candidate.wave == wave);
    let mut is_time_up = false;
    let mut last_apply = None;
    if units.clone().any(|candidate| candidate.is_in_scope) {
        for trial in units.flat_map(|candidate| &candidate.trials) {
            let TrialState::Ran(stint) = trial.state else {
                continue;
            };
            if stint.has_changed && stint.end.is_none() {
                let progress = candidates.progress(&stint, candidates.bake(trial.edit, wave), wave);
                is_watched |= progress != WaitProgress::Served;
                is_time_up |= progress == WaitProgress::AwaitsHealth;
                last_apply = last_apply.max(Some(stint.reservation));
            }
        }
    }
    let last_check = candidates.ledger.health.get(name).map(|check| check.result);
    let first_number = Some(candidates.request.first_number);
    // A run does not ask about its own applies before their time is up, since a cluster may need a moment to settle.
    let is_a_wake_up =
        last_check.map(|check| check.number) < first_number && last_apply < first_number;
    let may_be_mended =
        last_check.is_some_and(|check| !check.has_passed && Some(check.number) < last_apply);
    // A rollback leaves no value to watch.
    let is_rolled_back = last_check.is_some_and(|check| {
        !check.has_passed && has_taken_off_since(candidates, wave, check.number)
    });
    is_time_up && !is_soaking
        || (is_watched || is_soaking) && (is_a_wake_up || may_be_mended)
        || is_rolled_back
}

/// Whether the wave has lost its aborted changes, the last of them after the check `number`.
fn has_taken_off_since(candidates: &Candidates<'_>, wave: usize, number: ReservationId) -> bool {
    let mut units = candidates
        .all
        .iter()
        .filter(|candidate| candidate.wave == wave && candidate.is_in_scope);
    let has_gone_back = |candidate: &Candidate<'_>| {
        candidate
            .record
            .last_end
            .is_some_and(|end| end.ending == Ending::Done && end.attempt.reservation > number)
            && candidate
                .trials
                .iter()
                .any(|trial| trial.is_aborted && trial.lacked_since.is_some())
    };
    units
        .clone()
        .all(|candidate| candidate.record.rollback_of.is_empty())
        && units.any(has_gone_back)
}
