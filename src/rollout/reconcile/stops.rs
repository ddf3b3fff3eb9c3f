//! The commits that a unit cannot skip.

use super::{
    candidates::Candidate,
    proof::Proofs,
    trials::{Trial, TrialState},
};
use crate::{
    model::edit::{ShortHash, Subject},
    rollout::stepwise::Version,
};

/// The first edit that the unit must be applied with before the commit that replaces it. `trials` are those of the
/// commits that the unit has yet to get.
pub fn first<'a>(
    proofs: &Proofs<'_>,
    candidate: &Candidate<'_>,
    trials: impl Iterator<Item = &'a Trial> + Clone,
) -> Option<&'a Trial> {
    // A unit that is yet to be built has no state to carry along.
    if !candidate.record.has_run() && candidate.record.applies.is_empty() {
        return None;
    }
    let table = &proofs.candidates.table;
    let is_a_stop = |trial: &&Trial| {
        let later = trials
            .clone()
            .filter(|other| other.subject == trial.subject && other.commit > trial.commit);
        match table.subject(trial) {
            Subject::Block(_) | Subject::Fallback(_) if trial.value != ShortHash::PRESENT => false,
            Subject::Block(_) => {
                later
                    .last()
                    .is_some_and(|last| last.value == ShortHash::ABSENT)
                    && !has_only_failed(proofs, trial)
            }
            // If all else of its commit is reverted, the state has never had the new key.
            Subject::Fallback(_) => trials.clone().any(|other| {
                other.commit == trial.commit && other.edit != trial.edit && !other.is_gone_back_on
            }),
            _ => {
                table.edits[trial.edit].is_stepwise
                    && is_a_needed_step(proofs, candidate, trial, later)
            }
        }
    };
    let is_replaced = |trial: &&Trial| {
        trial.is_direct
            && trial.lacked_since.is_some()
            && trial.replaced_at.is_some()
            && !trial.is_gone_back_on
    };
    trials
        .clone()
        .filter(is_replaced)
        .filter(is_a_stop)
        .min_by_key(|trial| trial.replaced_at)
}

/// Then no state has been through the block, and whoever deleted it has seen what the plans do without it.
fn has_only_failed(proofs: &Proofs<'_>, trial: &Trial) -> bool {
    let waves = 0..proofs.candidates.head.config.waves.len();
    let mut states = waves
        .flat_map(|wave| &proofs.get(trial.edit, wave).witnesses)
        .map(|(_, trial)| trial.state);
    states.clone().any(|state| state == TrialState::Failed)
        && states.all(|state| state.stint().is_none())
}

/// `later` are the edits that give the setting its next values.
fn is_a_needed_step<'a>(
    proofs: &Proofs<'_>,
    candidate: &Candidate<'_>,
    trial: &Trial,
    later: impl Iterator<Item = &'a Trial> + Clone,
) -> bool {
    let version = |trial: &Trial| {
        Version::parse(
            proofs.candidates.table.edits[trial.edit]
                .edit
                .value
                .shown
                .as_ref()?,
        )
    };
    let Some(step) = version(trial) else {
        return true;
    };
    if later
        .clone()
        .last()
        .and_then(version)
        .is_some_and(|last| step.is_above(last))
    {
        return false;
    }
    // A later patch of the same minor is as good a step, and this one will never be proven.
    let has_a_stand_in = later
        .filter_map(version)
        .any(|other| other.has_the_minor_of(step));
    !(has_a_stand_in
        && (0..=candidate.wave).any(|wave| proofs.get(trial.edit, wave).proof.is_hopeless()))
}
