//! When a removed unit's turn has come. Whether it is then destroyed depends on consent, and on whose state it has.

use std::collections::{BTreeMap, HashMap};

use super::{Batching, Offer, Wait, candidates::Candidate, decide::Decider};
use crate::{
    model::id::{CommitNumber, UnitId},
    repo::config::Promotion,
    rollout::ledger::UnitChange,
};

impl<'a> Decider<'a> {
    /// Removed units are few and go after the others, so they have neither batches nor a budget.
    pub fn decide_removals(&mut self) {
        let all = &self.candidates.all;
        let removed = all.iter().filter(|own| own.unit.is_none() && own.is_in_scope && own.due.is_some());
        if removed.clone().next().is_none() {
            return;
        }
        let (blockers, mut offers) = (self.blockers(), BTreeMap::<usize, Offer>::new());
        for candidate in removed {
            match self.wait_to_remove(candidate, &blockers) {
                Some(wait) => {
                    if let Wait::HealthCheck(wave, _) = wait {
                        self.decisions.health_checks.insert(wave);
                    }
                    self.decisions.waits.insert(candidate.id.clone(), wait);
                }
                None => {
                    let (wave, sequence) = (candidate.wave, self.candidates.ledger.head_sequence());
                    let offer = offers.entry(wave).or_insert_with(|| Offer { wave, sequence, ..Offer::default() });
                    offer.units.extend(candidate.due.clone().map(|selected| (candidate.id.clone(), selected)));
                }
            }
        }
        self.decisions.removals = offers.into_values().collect();
    }

    fn wait_to_remove(&self, candidate: &Candidate<'_>, blockers: &Blockers<'_>) -> Option<Wait> {
        // Only the commit that removes it matters. It never gets the earlier ones.
        let change = candidate.open(false).next_back().cloned().unwrap_or(UnitChange::WITHOUT_COMMIT);
        let is_left_to_the_job = self.candidates.request.batching == Batching::LeftToTheJob;
        let goes_first = |position: &usize| {
            is_left_to_the_job
                && self.offered[*position].is_some()
                && self.candidates.all[*position].wave == candidate.wave
        };
        let same_commit = (0..=candidate.wave).filter_map(|wave| blockers.by_commit.get(&(wave, change.sequence)));
        let mut staying = same_commit.chain(blockers.consumers.get(candidate.id)).flatten().chain(&blockers.failed);
        (candidate.set_aside.clone())
            .or_else(|| self.hold(candidate))
            .or_else(|| (change.sequence > self.ceiling(candidate)).then_some(Wait::ConfigChanged))
            .or_else(|| {
                staying.find(|own| !goes_first(own)).map(|own| Wait::StayingUnit(self.candidates.all[*own].id.clone()))
            })
            .or_else(|| self.wait_to_enter(candidate, &change, self.closed_window(candidate.wave).as_ref()))
            .or_else(|| self.wave_is_taken(candidate.wave))
    }

    fn blockers(&self) -> Blockers<'a> {
        let (mut blockers, request) = (Blockers::default(), self.candidates.request);
        let is_in_order = self.candidates.head.config.promotion == Promotion::InOrder;
        let staying = self.candidates.all.iter().enumerate().filter(|(_, own)| own.unit.is_some() && own.is_in_scope);
        for (position, candidate) in staying.filter(|(_, own)| own.due.is_some()) {
            for upstream in candidate.record.applied.iter().flat_map(|applied| applied.consumed_hashes.keys()) {
                blockers.consumers.entry(upstream).or_default().push(position);
            }
            for change in candidate.open(false).filter(|_| candidate.counts()) {
                blockers.by_commit.entry((candidate.wave, change.sequence)).or_default().push(position);
            }
            if is_in_order
                && candidate
                    .ended
                    .is_some_and(|end| end.attempt.assignment >= request.first_assignment && !end.ending.is_success())
            {
                blockers.failed.push(position);
            }
        }
        blockers
    }
}

/// The units that stay and are due, by position. Nothing that stays may still use what goes.
#[derive(Default)]
struct Blockers<'a> {
    /// By wave and commit.
    by_commit: HashMap<(usize, CommitNumber), Vec<usize>>,
    /// By the unit whose outputs they were last applied with. Frozen ones count here too.
    consumers: HashMap<&'a UnitId, Vec<usize>>,
    /// Under `in-order`, those that this run has left undone.
    failed: Vec<usize>,
}
