//! Decides what may be applied now, and says why everything else waits. Every such rule is in this folder.
//!
//! A unit has a list of pending changes, one for each commit. Each rule either lets a change through or names a `Wait`.
//! The unit is offered at the newest commit before the first change that waits.

mod batches;
mod candidates;
mod decide;
mod promotion;
mod removals;
mod wait;

use std::collections::{BTreeMap, BTreeSet};

use self::{candidates::Candidates, decide::Decider};
use super::ledger::{Ledger, Record, due};
use crate::{
    model::{
        id::{CommitNumber, ReservationId, UnitId},
        time::Moment,
    },
    repo::{affected::Selection, fleet::Fleet},
};

pub use self::{promotion::pause, wait::Wait};

/// What a run asks for.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub scope: Scope<'a>,
    /// Whether a person chose the units of `scope`, with `--only` or `units`. Only then are manual ones applied.
    pub names_units: bool,
    /// The assignments from this one on are the run's own. What ended in one of those is not tried again.
    pub first_assignment: ReservationId,
    pub failures: Failures,
    pub batching: Batching,
    /// In a job, the newest commit that each unit was assigned at.
    pub assigned_at: &'a BTreeMap<UnitId, CommitNumber>,
    /// In one of the jobs that share a batch: that batch's limits. Its units have been chosen already.
    pub shared_batch: Option<&'a BatchLimits>,
    /// The config as it is now, if it has changed since the run began. It can stop units, and never starts one.
    pub newer: Option<&'a Fleet>,
}

#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Due,
    /// Only these. For those that are current, the run has recorded `LedgerEvent::Requested`.
    Named(&'a Selection),
}

/// What becomes of the units that failed or were held in earlier runs, and of a health check that failed there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failures {
    Retry,
    Leave,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Batching {
    /// Offers only the batch whose turn it is.
    OneAtATime,
    /// Offers every batch, to a job that calls `reconcile` itself before each.
    LeftToTheJob,
}

#[derive(Clone, Default)]
pub struct Decisions {
    /// By wave, and then by commit. Only one of a wave's offers may be assigned at a time.
    pub offers: Vec<Offer>,
    /// By wave: the removed units that may go.
    pub removals: Vec<Offer>,
    /// The waves whose `health` is to be run.
    pub health_checks: BTreeSet<usize>,
    /// For the units that are due, and for those that may become due once what they need is applied.
    pub waits: BTreeMap<UnitId, Wait>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Offer {
    pub wave: usize,
    /// The commit to apply.
    pub sequence: CommitNumber,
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

/// What a run that takes one assignment at a time does next.
pub enum Next<'a> {
    CheckHealth(usize),
    /// One offer of applies, or all removals. Those go together, because a removed unit may need one of another wave.
    Assign(&'a [Offer]),
    Soak {
        wave: &'a str,
        until: Moment,
    },
    End,
}

impl Decisions {
    pub fn next(&self) -> Next<'_> {
        let offers = self.offers.get(..1).unwrap_or(&self.removals);
        let soak =
            |wait| if let &Wait::Soaking { ref wave, until } = wait { Some((until, wave.as_str())) } else { None };
        match self.health_checks.first() {
            Some(wave) => Next::CheckHealth(*wave),
            None if !offers.is_empty() => Next::Assign(offers),
            None => {
                self.waits.values().filter_map(soak).min().map_or(Next::End, |(until, wave)| Next::Soak { wave, until })
            }
        }
    }
}

impl Request<'_> {
    /// For showing how things stand.
    pub fn of_a_reader(ledger: &Ledger) -> Self {
        static NO_LIMITS: BTreeMap<UnitId, CommitNumber> = BTreeMap::new();
        Self {
            scope: Scope::Due,
            names_units: false,
            first_assignment: ledger.next_assignment(),
            failures: Failures::Leave,
            batching: Batching::OneAtATime,
            assigned_at: &NO_LIMITS,
            shared_batch: None,
            newer: None,
        }
    }
}

impl<'a> Scope<'a> {
    pub fn named(self) -> &'a Selection {
        static NONE: Selection = Selection::new();
        if let Self::Named(named) = self { named } else { &NONE }
    }
}

/// `head` is the fleet of the ledger's head.
pub fn reconcile(head: &Fleet, ledger: &Ledger, request: Request<'_>, now: Moment) -> Decisions {
    let candidates = Candidates::of(head, ledger, request, now);
    let mut decider = Decider::new(&candidates);
    (0..head.config.waves.len()).for_each(|wave| decider.decide_wave(wave));
    decider.decide_removals();
    decider.finish()
}

/// Why a unit that is assigned at `sequence` may not start after all. A worker asks before each plan and each apply.
pub fn veto(head: &Fleet, ledger: &Ledger, id: &UnitId, sequence: CommitNumber, now: Moment) -> Option<Wait> {
    let (unit, record) = (head.units.get(id), ledger.get(id));
    let wave = &head.config.waves[due::wave_of(head, unit, record)];
    let mut changes = record.into_iter().flat_map(Record::pending).filter(|change| change.sequence <= sequence);
    let has_new_inputs = unit.is_some_and(|unit| due::changed_upstream(unit, ledger).is_some());
    let is_promoted = changes.clone().any(|change| change.is_promoted)
        && changes.all(|change| change.is_promoted || !(change.is_direct || has_new_inputs));
    let closed = || promotion::closed_window(wave, now).filter(|_| !is_promoted);
    pause(&head.config, ledger, wave).or_else(closed)
}

/// The same, by a config that is newer than the run's.
pub fn veto_of_newer(newer: &Fleet, head: &Fleet, id: &UnitId, wave: &str, now: Moment) -> Option<Wait> {
    let fingerprint = |fleet: &Fleet| fleet.units.get(id).map(|unit| unit.fingerprint);
    let freeze = match newer.units.get(id) {
        Some(unit) => newer.freeze(unit, now),
        None => newer.freeze_of_removed(id, wave, now),
    };
    freeze
        .map(|(on, freeze)| Wait::Frozen(on, freeze))
        .or((fingerprint(newer) != fingerprint(head)).then_some(Wait::ConfigChanged))
}
