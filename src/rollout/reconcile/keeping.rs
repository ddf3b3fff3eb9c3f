//! Nobody starves. A value that is replaced before its time is up is never proven, so with frequent merges none would
//! be. Once later units have waited a whole bake or soak for a setting or a file, the wave keeps the value that it has.

use std::{ops::Range, time::Duration};

use super::{
    candidates::{Candidate, WaitProgress},
    proof::Proofs,
    trials::{Stint, Trial},
};
use crate::model::{id::CommitNumber, reason::Reason};

/// The first commit that would take from the unit a value that it is to keep, and why it keeps that.
pub fn kept_value(
    proofs: &Proofs<'_>,
    candidate: &Candidate<'_>,
) -> Option<(CommitNumber, Reason)> {
    let kept = |trial: &Trial| {
        trial.replaced_at?;
        let stint = trial.state.stint().filter(|stint| stint.end.is_none())?;
        let reason = keeps(proofs, candidate, trial, &stint)?;
        Some((replacement(proofs, candidate, trial)?, reason))
    };
    candidate
        .trials
        .iter()
        .filter_map(kept)
        .min_by_key(|(commit, _)| *commit)
}

/// The values that others of its wave are keeping for a later wave, and that the unit has yet to get: for each, the commits
/// that have it. If the unit went on to a newer value, as that one's canary, the clusters could take turns for ever, and
/// never all have run the same.
pub fn values_to_join(
    proofs: &Proofs<'_>,
    candidate: &Candidate<'_>,
) -> Vec<(Range<CommitNumber>, Reason)> {
    let wave = candidate.wave;
    let to_join = |trial: &Trial| {
        let is_kept = trial.replaced_at.is_some()
            && candidate.is_to_get(trial)
            && proofs.get(trial.edit, wave).is_running
            && has_a_later_wave_waited(proofs, trial, wave);
        if !is_kept {
            return None;
        }
        let reason = Reason::KeepsValue(proofs.candidates.evidence(trial.edit, wave), None);
        Some((trial.commit..replacement(proofs, candidate, trial)?, reason))
    };
    candidate.trials.iter().filter_map(to_join).collect()
}

/// The commit that replaces the value. `None` if there is no use in keeping it, or no time.
fn replacement(
    proofs: &Proofs<'_>,
    candidate: &Candidate<'_>,
    trial: &Trial,
) -> Option<CommitNumber> {
    let found = proofs.get(trial.edit, candidate.wave);
    if candidate.record.failure.is_some()
        || found.proof.is_hopeless()
        || found.has_left((candidate, trial))
    {
        return None;
    }
    let is_a_successor =
        |other: &&Trial| other.subject == trial.subject && other.commit > trial.commit;
    let mut successors = candidate
        .trials
        .iter()
        .filter(is_a_successor)
        .filter(|other| other.lacked_since.is_some());
    let is_urgent =
        |successor: &Trial| candidate.is_promoted(successor) || candidate.is_going_back(successor);
    if trial.is_inherited
        || trial.is_taken_back
        || trial.is_gone_back_on
        || successors.clone().any(is_urgent)
    {
        return None;
    }
    successors
        .find(|successor| successor.value != trial.value)
        .map(|successor| successor.commit)
}

fn keeps(
    proofs: &Proofs<'_>,
    candidate: &Candidate<'_>,
    trial: &Trial,
    stint: &Stint,
) -> Option<Reason> {
    let candidates = proofs.candidates;
    let wave = candidate.wave;
    let settings = candidates.wave(wave);
    let soak = if stint.has_changed {
        settings.soak
    } else {
        Duration::ZERO
    };
    let length = if has_a_later_wave_waited(proofs, trial, wave) {
        soak.max(settings.bake)
    } else if has_waited(proofs, trial, wave, soak) {
        soak
    } else {
        return None;
    };
    match candidates.progress(stint, length, wave) {
        WaitProgress::Running(since) => Some(Reason::KeepsValue(
            candidates.evidence(trial.edit, wave),
            Some(since.plus(length)),
        )),
        WaitProgress::AwaitsHealth if !length.is_zero() => {
            Some(Reason::AwaitsHealth(settings.name.clone()))
        }
        _ => None,
    }
}

fn has_waited(proofs: &Proofs<'_>, trial: &Trial, wave: usize, length: Duration) -> bool {
    let since = proofs.get(trial.edit, wave).awaited_since;
    !length.is_zero() && since.is_some_and(|since| since.plus(length) <= proofs.candidates.now)
}

fn has_a_later_wave_waited(proofs: &Proofs<'_>, trial: &Trial, wave: usize) -> bool {
    let settings = proofs.candidates.wave(wave);
    let length = settings.bake.max(settings.soak);
    let mut later = wave + 1..proofs.candidates.head.config.waves.len();
    !proofs.get(trial.edit, wave).proof.lets_through()
        && later.any(|later| has_waited(proofs, trial, later, length))
}
