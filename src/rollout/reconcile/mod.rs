//! Decides what may be applied now, and why everything else waits. Every such rule is in this folder.
//!
//! A unit may be applied at a commit when each edit that it lacks there is proven in every earlier wave that the edit
//! reaches, and in the earlier batches of its own. It gets the newest such commit.

mod aborts;
mod alone;
mod batches;
mod candidates;
mod decide;
mod edit_table;
mod health;
mod holds;
mod keeping;
mod obstacles;
mod proof;
mod removals;
mod replay;
#[cfg(test)]
mod steering_tests;
mod stops;
mod target;
#[cfg(test)]
mod tests;
mod trials;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet};

use self::{candidates::Candidates, decide::Decider, proof::Proofs};
use super::ledger::Ledger;
use crate::{
    model::{
        id::{CommitNumber, ReservationId, UnitId},
        reason::Reason,
        time::Moment,
    },
    repo::{affected::Selection, fleet::Fleet},
};

pub use self::{
    aborts::keeps_the_change,
    holds::{pause, veto},
    upkeep::upkeep,
};

/// What a run asks for.
#[derive(Clone, Copy)]
pub struct ReconcileRequest<'a> {
    /// `None` stands for all that is due.
    pub named: Option<&'a Selection>,
    /// Whether a person chose those units, with `--only` or `units`. Only then are manual ones applied.
    pub names_units: bool,
    /// The reservations from this number on are the run's. A unit that ended in one of them is not tried again.
    pub first_number: ReservationId,
    pub failures: Failures,
    pub batching: Batching<'a>,
    /// A reservation that is not in the way: the job's own, or one that the run may take over.
    pub ignored_reservation: Option<ReservationId>,
    /// In a job, the newest commit that each unit was reserved at.
    pub ceilings: Option<&'a BTreeMap<UnitId, CommitNumber>>,
    /// The config as it is now, if it has changed since the run began. It can stop units, and never starts one.
    pub newer: Option<&'a Fleet>,
}

/// What becomes of the units that failed or were held in earlier runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failures {
    Retry,
    Leave,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Batching<'a> {
    /// Only the batch whose turn it is gets ready.
    OneAtATime,
    /// Every batch gets ready, for a job that decides again before each.
    LeftToTheJob,
    /// Several jobs share one batch, whose units have been chosen already.
    Shared(&'a BatchLimits),
}

#[derive(Clone, Default)]
pub struct Decisions {
    /// By wave, and then by commit.
    pub ready: Vec<ReadyUnits>,
    /// By wave: the removed units that may go.
    pub removals: Vec<ReadyUnits>,
    /// The waves whose `health` is to be run.
    pub health_checks: BTreeSet<usize>,
    /// For the units that are due, and for those that may become due once what they need is applied.
    pub waits: BTreeMap<UnitId, Reason>,
}

#[derive(Clone, Default, PartialEq)]
pub struct ReadyUnits {
    pub wave: usize,
    /// The commit to apply.
    pub commit: CommitNumber,
    /// The later commits to pick onto it, oldest first.
    pub picks: Vec<CommitNumber>,
    pub units: Selection,
    pub limits: BatchLimits,
}

/// What a worker must keep to within one batch.
#[derive(Clone, Default, PartialEq)]
pub struct BatchLimits {
    /// Once more clusters than this have failed, no further unit starts. With `None`, see `FailureCount`.
    pub max_failures: Option<usize>,
    /// These have no place in the batch. They are recorded if their plans are empty, and are otherwise left.
    pub only_if_empty: BTreeSet<UnitId>,
}

impl Decisions {
    pub fn all_ready(&self) -> impl Iterator<Item = &ReadyUnits> + Clone {
        self.ready.iter().chain(&self.removals)
    }

    pub fn has_work(&self) -> bool {
        !self.health_checks.is_empty() || self.all_ready().next().is_some()
    }

    /// The soak that ends first, with its wave.
    pub fn next_soak(&self) -> Option<(Moment, &str)> {
        let soaks = self.waits.values().filter_map(|reason| match reason {
            Reason::Soaking(evidence, countdown) => Some((countdown.until, evidence.wave.as_str())),
            _ => None,
        });
        soaks.min()
    }
}

impl ReconcileRequest<'_> {
    /// For showing how things stand.
    pub fn of_a_reader(ledger: &Ledger) -> Self {
        Self {
            named: None,
            names_units: false,
            first_number: ledger.next_number(),
            failures: Failures::Leave,
            batching: Batching::OneAtATime,
            ignored_reservation: None,
            ceilings: None,
            newer: None,
        }
    }
}

/// `head` is the fleet of the ledger's head, and the ledger has had its `upkeep`.
pub fn reconcile(
    head: &Fleet,
    ledger: &Ledger,
    request: ReconcileRequest<'_>,
    now: Moment,
) -> Decisions {
    let candidates = Candidates::of(head, ledger, request, now);
    let proofs = Proofs::of(&candidates);
    let mut decider = Decider::new(&proofs);
    for wave in 0..head.config.waves.len() {
        decider.decide_wave(wave);
    }
    let mut decisions = removals::decide(decider);
    decisions.health_checks = health::checks_to_run(&candidates, &decisions.waits);
    decisions
}
