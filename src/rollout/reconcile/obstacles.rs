//! Why one edit may not be given to one unit yet.

use super::{
    batches::Batches,
    candidates::Candidate,
    proof::{Proof, Proofs},
    trials::Trial,
};
use crate::model::{edit::Subject, reason::Reason};

#[derive(Clone, Copy)]
pub enum Obstacle<'a> {
    GoneBack,
    Aborted,
    /// What this wave has shown of the edit.
    Unproven(usize, Proof<'a>),
    /// The unit's addition still bakes in this wave, where every plan was empty.
    Adopted(usize, Proof<'a>),
    OverBudget,
    NoPlace {
        may_search: bool,
        is_hopeless: bool,
    },
}

impl<'a> Obstacle<'a> {
    /// For an edit that the unit lacks.
    pub fn of(
        proofs: &'a Proofs<'a>,
        batches: &mut Batches<'a>,
        candidate: &Candidate<'a>,
        trial: &Trial,
    ) -> Option<Self> {
        if trial.is_gone_back_on {
            return Some(Self::GoneBack);
        }
        trial.lacked_since?;
        if trial.is_aborted {
            return Some(Self::Aborted);
        }
        let unproven = Self::in_the_waves(proofs, candidate, trial);
        if unproven.is_some_and(|obstacle| !obstacle.may_search()) {
            return unproven;
        }
        if batches.is_over_budget(candidate, trial) {
            return Some(Self::OverBudget);
        }
        unproven.or_else(|| {
            let (reason, may_search) = batches.no_place(candidate, trial)?;
            Some(Self::NoPlace {
                may_search,
                is_hopeless: matches!(reason, Reason::Replaced(..) | Reason::Unhealthy(_)),
            })
        })
    }

    /// This is what `rollout promote` waives, along with soaks and the window.
    fn in_the_waves(
        proofs: &'a Proofs<'a>,
        candidate: &Candidate<'a>,
        trial: &Trial,
    ) -> Option<Self> {
        if candidate.is_promoted(trial) {
            return None;
        }
        let is_going_back = candidate.is_going_back(trial);
        let in_wave = |wave: usize| {
            let found = proofs.get(trial.edit, wave);
            (
                if is_going_back {
                    found.order
                } else {
                    found.proof
                },
                wave,
            )
        };
        let has_a_canary = !proofs.candidates.wave(candidate.wave).batches.is_empty();
        let of_the_canary = Some(in_wave(candidate.wave))
            .filter(|(proof, _)| has_a_canary && matches!(proof, Proof::TakenBack(_)));
        // A unit of a later wave waits for the earlier one, and the earlier one says why.
        let mut unproven = (0..candidate.wave)
            .map(in_wave)
            .chain(of_the_canary)
            .filter(|(proof, _)| !proof.lets_through());
        let first = unproven.clone().next()?;
        let (proof, wave) = unproven
            .clone()
            .find(|(proof, _)| proof.is_hopeless())
            .unwrap_or(first);
        let is_adopted = candidate.record.applied.is_none()
            && *proofs.candidates.table.subject(trial) == Subject::Presence
            && unproven.all(|(proof, wave)| {
                matches!(proof, Proof::Baking(_) | Proof::AwaitsHealth)
                    && proofs.get(trial.edit, wave).is_all_empty
            });
        Some(if is_adopted {
            Self::Adopted(wave, proof)
        } else {
            Self::Unproven(wave, proof)
        })
    }

    /// Whether the unit may be planned all the same, and be recorded if its plan is empty.
    pub fn may_search(self) -> bool {
        matches!(
            self,
            Self::Adopted(..)
                | Self::NoPlace {
                    may_search: true,
                    ..
                }
        )
    }

    /// Whether waiting will not end it.
    pub fn is_hopeless(self) -> bool {
        match self {
            Self::GoneBack | Self::Aborted | Self::OverBudget => true,
            Self::Unproven(_, proof) => proof.is_hopeless(),
            Self::Adopted(..) => false,
            Self::NoPlace { is_hopeless, .. } => is_hopeless,
        }
    }

    /// Whether the value is known to be bad, or is no longer wanted. A value that merely lacks proof is neither.
    pub fn speaks_against_the_value(self) -> bool {
        matches!(
            self,
            Self::GoneBack
                | Self::Aborted
                | Self::Unproven(_, Proof::Failed(_) | Proof::TakenBack(_) | Proof::Unhealthy)
        )
    }

    pub fn reason(
        self,
        proofs: &'a Proofs<'a>,
        batches: &mut Batches<'a>,
        candidate: &Candidate<'a>,
        trial: &Trial,
    ) -> Option<Reason> {
        match self {
            Self::GoneBack => Some(Reason::GoneBack(proofs.candidates.table.name(trial.edit))),
            Self::Unproven(wave, proof) | Self::Adopted(wave, proof) => {
                proofs.reason(trial.edit, wave, proof)
            }
            Self::Aborted => {
                let (_, abort) = proofs.candidates.table.abort_of(trial, &candidate.trials)?;
                Some(abort.reason())
            }
            Self::OverBudget => Some(Reason::BatchStopped(
                proofs.candidates.wave(candidate.wave).name.clone(),
            )),
            Self::NoPlace { .. } => batches
                .no_place(candidate, trial)
                .map(|(reason, _)| reason.clone()),
        }
    }
}

/// Of several reasons to wait, the lowest rank says most. A health check is worth running only if nothing else is in
/// the way.
pub fn rank(reason: &Reason) -> u8 {
    match reason {
        Reason::UpstreamStopped(_) | Reason::WaitsFor(..) => 0,
        Reason::Aborted { .. }
        | Reason::FailedEarlier(..)
        | Reason::FailedHealth(_)
        | Reason::TakenBack(..) => 1,
        Reason::WaveStopped(_)
        | Reason::WaitsForWave(_)
        | Reason::Unhealthy(_)
        | Reason::Untried(..) => 2,
        Reason::WindowClosed { .. } | Reason::WaveUnderWay(_) => 4,
        Reason::BatchStopped(_) => 5,
        Reason::EarlierBatch(_) | Reason::Soaking(..) => 6,
        Reason::AwaitsUnit(_) => 7,
        Reason::AwaitsHealth(_) => 8,
        _ => 3,
    }
}
