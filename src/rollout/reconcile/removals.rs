//! When a removed unit's turn has come. Whether it is then destroyed depends on consent, and on whose state it has.
//!
//! A removal is an edit, with waves, batches and a budget like any other.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::{
    Batching, Decisions, ReadyUnits,
    candidates::Candidate,
    decide::Decider,
    obstacles::{self, Obstacle},
    target::Target,
};
use crate::{
    model::{
        id::{CommitNumber, UnitId},
        reason::Reason,
    },
    repo::config::Promotion,
};

struct Remover<'a> {
    decider: Decider<'a>,
    /// By wave.
    ready: Vec<Option<ReadyUnits>>,
    decided: HashSet<usize>,
    /// The units that stay and are due, by each commit that they have yet to get.
    staying: HashMap<CommitNumber, Vec<usize>>,
    /// The same, by the unit whose outputs they were last applied with. Frozen ones count here too.
    consumers: HashMap<&'a UnitId, Vec<usize>>,
    /// Under `in-order`, a unit that stays and that this run has left undone.
    failed: Option<usize>,
    /// The removed units for which a unit that stays is waiting.
    awaited: HashSet<UnitId>,
}

/// Completes the decisions on the units that stay.
pub fn decide(decider: Decider<'_>) -> Decisions {
    let all = &decider.candidates.all;
    let removed = all.iter().positions(|candidate| {
        candidate.unit.is_none() && candidate.is_in_scope && candidate.due.is_some()
    });
    let removed = decider.canaries_first(removed.collect());
    let mut remover = Remover {
        ready: vec![None; decider.batches.len()],
        decider,
        decided: HashSet::new(),
        staying: HashMap::new(),
        consumers: HashMap::new(),
        failed: None,
        awaited: HashSet::new(),
    };
    if !removed.is_empty() {
        remover.note_staying_units();
    }
    for position in removed {
        remover.decide(position);
    }
    Decisions {
        ready: remover.decider.ready.into_values().collect(),
        removals: remover.ready.into_iter().flatten().collect(),
        waits: remover.decider.waits,
        ..Decisions::default()
    }
}

impl<'a> Remover<'a> {
    fn note_staying_units(&mut self) {
        let candidates = self.decider.candidates;
        for (position, candidate) in candidates.all.iter().enumerate() {
            if candidate.unit.is_none() || !candidate.is_in_scope || candidate.due.is_none() {
                continue;
            }
            for upstream in candidate
                .record
                .applied
                .iter()
                .flat_map(|applied| applied.consumed_hashes.keys())
            {
                self.consumers.entry(upstream).or_default().push(position);
            }
            if let Some(Reason::AwaitsRemoval(removed)) = self.decider.waits.get(candidate.id) {
                self.awaited.insert(removed.clone());
            } else if candidate.counts() {
                for change in candidate
                    .pending
                    .iter()
                    .filter(|change| change.is_direct || candidate.has_new_inputs)
                {
                    self.staying
                        .entry(change.commit)
                        .or_default()
                        .push(position);
                }
            }
            let is_undone = candidate.ended.is_some_and(|end| {
                end.attempt.reservation >= candidates.request.first_number
                    && !end.ending.is_success()
            });
            if is_undone && candidates.head.config.promotion == Promotion::InOrder {
                self.failed.get_or_insert(position);
            }
        }
    }

    fn decide(&mut self, position: usize) {
        let candidate = &self.decider.candidates.all[position];
        if !candidate.is_in_scope || !self.decided.insert(position) {
            return;
        }
        let dependents = self
            .decider
            .removed_dependents
            .get(candidate.id)
            .cloned()
            .unwrap_or_default();
        for dependent in &dependents {
            self.decide(*dependent);
        }
        match self.target(candidate, &dependents) {
            Ok(target) => self
                .decider
                .add(&mut self.ready[candidate.wave], position, target),
            Err(reason) => {
                self.decider.waits.insert(candidate.id.clone(), reason);
            }
        }
    }

    fn target(
        &mut self,
        candidate: &'a Candidate<'a>,
        dependents: &[usize],
    ) -> Result<Target<'a>, Reason> {
        let Decider {
            proofs, candidates, ..
        } = self.decider;
        if let Some(reason) = &candidate.set_aside {
            return Err(reason.clone());
        }
        self.decider.ensure_it_is_not_held(candidate)?;
        // Only the commit that removes the unit matters. It never gets the earlier ones.
        let removed_at = candidate
            .pending
            .last()
            .map_or(CommitNumber::NONE, |change| change.commit);
        if let Some(staying) = self.staying_unit_that_goes_first(candidate, removed_at) {
            return Err(Reason::AwaitsUnit(staying.clone()));
        }
        for position in dependents {
            let dependent = &candidates.all[*position];
            let goes_along =
                dependent.wave == candidate.wave && self.decider.ready_at[*position].is_some();
            if !goes_along && dependent.is_in_scope {
                return Err(Reason::AwaitsRemoval(dependent.id.clone()));
            }
        }
        let edits = candidate
            .trials
            .iter()
            .filter(|trial| trial.commit == removed_at)
            .collect_vec();
        let limit = self.decider.limit(candidate, false);
        let mut reasons = Vec::new();
        if limit.0 <= removed_at {
            reasons.push(limit.1.unwrap_or(Reason::ConfigChanged));
        }
        let batches = &mut self.decider.batches[candidate.wave];
        for trial in &edits {
            let obstacle = Obstacle::of(proofs, batches, candidate, trial);
            reasons.extend(
                obstacle.and_then(|obstacle| obstacle.reason(proofs, batches, candidate, trial)),
            );
        }
        if let Some(reason) = reasons.into_iter().min_by_key(obstacles::rank) {
            return Err(reason);
        }
        self.decider.ensure_the_wave_is_free(candidate.wave)?;
        Ok(Target {
            commit: candidates.ledger.head_number(),
            edits,
            only_if_empty: false,
        })
    }

    /// Nothing that stays may still use what goes, and a unit that is to take its place is built first.
    fn staying_unit_that_goes_first(
        &self,
        removed: &Candidate<'_>,
        removed_at: CommitNumber,
    ) -> Option<&'a UnitId> {
        let Decider {
            candidates,
            ready_at,
            waits,
            ..
        } = &self.decider;
        let all = &candidates.all;
        // A unit that waits for evidence may be waiting, by way of others, for this very removal.
        let is_sure_to_end = |position: &&usize| {
            let other = &all[**position];
            ready_at[**position].is_some()
                || other.reserved_at.is_some()
                || other.record.failure.is_some()
        };
        let of_its_commit =
            self.staying
                .get(&removed_at)
                .into_iter()
                .flatten()
                .filter(|position| {
                    all[**position].wave <= removed.wave
                        && (self.awaited.is_empty() || is_sure_to_end(position))
                });
        let consumers = self.consumers.get(removed.id).into_iter().flatten();
        let consumers = consumers.filter(|position| {
            !matches!(
                waits.get(all[**position].id),
                Some(Reason::AwaitsRemoval(_))
            )
        });
        let goes_first_in_the_job = |position: &&usize| {
            candidates.request.batching == Batching::LeftToTheJob
                && ready_at[**position].is_some()
                && all[**position].wave == removed.wave
        };
        let mut blockers = of_its_commit.chain(consumers).chain(&self.failed);
        blockers
            .find(|position| !goes_first_in_the_job(position))
            .map(|position| all[*position].id)
    }
}
