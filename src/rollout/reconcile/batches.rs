//! Batches, soaks and the failure budget within one wave.
//!
//! Each commit has batches of its own, so one can soak on the canary while an older one goes on to the rest. Nothing
//! about them is stored: a batch is over when enough clusters have been changed, and its soak runs from the last of those.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;

use super::{
    Batching, Request, Wait,
    candidates::{Candidate, Candidates},
    promotion,
};
use crate::{
    model::time::Moment,
    repo::config::{BatchSize, FAILURES_WITHOUT_SUCCESS, Promotion},
    rollout::{ledger::UnitChange, queue::cluster_or_stack},
};

pub struct Batches<'a> {
    candidates: &'a Candidates<'a>,
    wave: usize,
    /// By `keys`. Empty if nothing can be stopped or held back by them.
    tallies: Vec<Tally>,
    /// For each commit's slot, that of the first commit that was seen together with it.
    arrivals: Vec<usize>,
    /// By cluster or stack, the tallies in which it has a place already.
    places: HashMap<&'a str, BTreeSet<usize>>,
    failed: HashMap<&'a str, BTreeSet<usize>>,
    /// Under `in-order`, the failures of any commit stop the whole wave.
    is_wave_stopped: bool,
}

/// The clusters that one commit changes.
#[derive(Clone, Default)]
struct Tally {
    clusters: usize,
    /// Those that were changed, have failed, or are under way.
    touched: usize,
    /// When each of those was done.
    finished: Vec<Moment>,
    failed: usize,
    succeeded: usize,
    /// Those whose plans were empty. They prove nothing, so they take no place.
    empty: usize,
    free_places: usize,
    /// Why a cluster that finds no place must wait.
    wait: Option<Wait>,
    is_first_batch: bool,
    is_stopped: bool,
    /// Most plans so far were empty, so taking one batch at a time would be slow.
    may_search: bool,
}

/// One cluster in one tally.
#[derive(Clone, Copy, Default)]
struct Standing {
    changed_at: Option<Moment>,
    failed_at: Option<Moment>,
    is_under_way: bool,
    has_more_to_do: bool,
}

/// What batches and the budget count: a cluster, a stack, or else the unit itself.
pub fn member<'a>(candidate: &Candidate<'a>) -> &'a str {
    candidate.unit.and_then(cluster_or_stack).unwrap_or(candidate.id.as_str())
}

/// A fleet stage runs as soon as it can.
fn takes_a_place(candidate: &Candidate<'_>) -> bool {
    candidate.unit.and_then(cluster_or_stack).is_some()
}

/// How many clusters are done after each batch. Those beyond the last make one more.
fn ends(batches: &[BatchSize], clusters: usize) -> Vec<usize> {
    let size = |batch: &BatchSize| match batch {
        BatchSize::Clusters(number) => *number,
        BatchSize::Percent(percent) => (clusters * percent).div_ceil(100).max(1),
    };
    let grow = |most: &mut usize, size: usize| {
        *most = size.max(*most);
        Some(*most)
    };
    batches.iter().map(size).scan(0, grow).dedup().collect()
}

impl<'a> Batches<'a> {
    /// `own` are the positions of the wave's candidates that stay.
    pub fn of(candidates: &'a Candidates<'a>, wave: usize, own: &[usize]) -> Self {
        let (ledger, settings) = (candidates.ledger, candidates.wave(wave));
        let mut first_seen: HashMap<u64, usize> = HashMap::new();
        let arrivals =
            ledger.commits.iter().zip(1..).map(|(seen, slot)| *first_seen.entry(seen.seen_at.0).or_insert(slot));
        let arrivals = [0].into_iter().chain(arrivals).collect_vec();
        let (tallies, places, failed) = Default::default();
        let mut batches = Self { candidates, wave, tallies, arrivals, places, failed, is_wave_stopped: false };
        let Request { batching, shared_batch, .. } = candidates.request;
        let needs_tallies = match settings.max_failures {
            Some(_) => batching == Batching::OneAtATime && shared_batch.is_none(),
            None => {
                let failed = own.iter().filter(|position| candidates.all[**position].record.failure.is_some());
                batching == Batching::OneAtATime && failed.count() >= FAILURES_WITHOUT_SUCCESS
            }
        };
        if !needs_tallies {
            return batches;
        }
        batches.tallies = vec![Tally::default(); 4 * batches.arrivals.len()];
        let waiting = waiting_for_others(candidates, own);
        let members = own.iter().copied().into_group_map_by(|position| member(&candidates.all[*position]));
        members.iter().for_each(|(name, units)| batches.count(name, units, &waiting));
        for key in 0..batches.tallies.len() {
            batches.open_batch(key);
        }
        let in_scope = own.iter().map(|position| &candidates.all[*position]).filter(|candidate| candidate.counts());
        let failed = in_scope.filter(|own| own.open(false).any(|change| change.has_failed)).map(member).unique();
        let failed = failed.filter_map(|name| batches.failed.get(name)).collect_vec();
        batches.is_wave_stopped = candidates.head.config.promotion == Promotion::InOrder
            && settings.max_failures.is_some_and(|most| {
                failed.len() > most || failed.into_iter().flatten().any(|key| batches.tallies[*key].is_stopped)
            });
        batches
    }

    /// The tallies that `change` counts in. Under `in-order`, the commits that arrived together also share one. What is
    /// promoted is counted apart, since it must not wait for the rest.
    fn keys(&self, change: &UnitChange) -> impl Iterator<Item = usize> + use<> {
        let (slot, promoted) =
            (promotion::slot(self.candidates.ledger, change.sequence), usize::from(change.is_promoted));
        let is_in_order = self.candidates.head.config.promotion == Promotion::InOrder;
        let keys = [4 * slot + promoted, 4 * self.arrivals[slot] + 2 + promoted];
        keys.into_iter().take(if self.tallies.is_empty() { 0 } else { 1 + usize::from(is_in_order) })
    }

    fn count(&mut self, name: &'a str, units: &[usize], waiting: &BTreeSet<usize>) {
        let mut standings: BTreeMap<usize, Standing> = BTreeMap::new();
        for (position, candidate) in units.iter().map(|position| (position, &self.candidates.all[*position])) {
            for change in &candidate.record.changes {
                let is_open = candidate.is_open(change, false);
                let has_failed = is_open && change.has_failed;
                if change.done.is_none()
                    && !has_failed
                    && (candidate.set_aside.is_some() || change.is_undone && !is_open)
                {
                    continue;
                }
                for key in self.keys(change) {
                    let own = standings.entry(key).or_default();
                    own.changed_at =
                        own.changed_at.max(candidate.done(change).filter(|done| done.had_changes).map(|done| done.at));
                    let since = candidate.record.failure.as_ref().map_or(Moment(0), |failure| failure.since);
                    own.failed_at = own.failed_at.max(has_failed.then_some(since));
                    // One that is to be tried again must find a place anew, or several could all go as the canary.
                    let is_stuck = candidate.is_stuck_on(change) && candidate.ended.is_some();
                    own.is_under_way |= is_open && (candidate.is_assigned || is_stuck);
                    own.has_more_to_do |= is_open && !waiting.contains(position);
                }
            }
        }
        let takes_a_place = units.iter().any(|position| takes_a_place(&self.candidates.all[*position]));
        for (key, Standing { changed_at, failed_at, is_under_way, has_more_to_do }) in standings {
            let tally = &mut self.tallies[key];
            if failed_at.is_some() {
                tally.failed += 1;
                self.failed.entry(name).or_default().insert(key);
            }
            if !takes_a_place {
                continue;
            }
            tally.clusters += 1;
            if changed_at.is_none() && failed_at.is_none() && !is_under_way {
                tally.empty += usize::from(!has_more_to_do && units.iter().all(|position| !waiting.contains(position)));
                continue;
            }
            tally.touched += 1;
            tally.succeeded += usize::from(failed_at.is_none() && changed_at.is_some() && !has_more_to_do);
            tally.finished.extend(failed_at.or(changed_at.filter(|_| !has_more_to_do && !is_under_way)));
            self.places.entry(name).or_default().insert(key);
        }
    }

    /// Works out which batch's turn it is, and how many places that has left.
    fn open_batch(&mut self, key: usize) {
        let (candidates, settings, tally) = (self.candidates, self.candidates.wave(self.wave), &mut self.tallies[key]);
        let (ends, wave) = (ends(&settings.batches, tally.clusters), &settings.name);
        let (is_promoted, mut allowed) = (key % 2 == 1, usize::MAX);
        tally.finished.sort();
        for end in ends.iter().copied() {
            tally.wait = match tally.finished.get(end - 1).map(|last| last.plus(settings.soak)) {
                None => Some(Wait::EarlierBatch(wave.clone())),
                Some(_) if settings.soak.is_zero() || is_promoted || tally.clusters <= end => None,
                Some(until) if candidates.now <= until => Some(Wait::Soaking { wave: wave.clone(), until }),
                Some(until) => promotion::health(candidates, self.wave, until),
            };
            if tally.wait.is_some() {
                allowed = end;
                break;
            }
        }
        tally.free_places = allowed.saturating_sub(tally.touched);
        tally.is_first_batch = ends.first().is_some_and(|end| tally.finished.len().saturating_sub(tally.failed) < *end);
        tally.is_stopped = match settings.max_failures {
            Some(most) => tally.failed > 0 && tally.is_first_batch || tally.failed > most,
            None => tally.failed >= FAILURES_WITHOUT_SUCCESS && tally.succeeded == 0,
        };
        tally.may_search = tally.free_places > 0 && tally.empty > 0 && tally.empty >= tally.touched;
    }

    fn lacks_a_place(&self, candidate: &Candidate<'_>, key: usize) -> bool {
        takes_a_place(candidate) && !self.places.get(member(candidate)).is_some_and(|own| own.contains(&key))
    }

    /// Why the failures so far keep `change` from `candidate`. The clusters that failed may always try again.
    pub fn over_budget(&self, candidate: &Candidate<'_>, change: &UnitChange) -> Option<Wait> {
        let failed = self.failed.get(member(candidate));
        let is_stopped = |key: usize| self.tallies[key].is_stopped && !failed.is_some_and(|own| own.contains(&key));
        let is_over = self.keys(change).take(1).any(is_stopped)
            || self.is_wave_stopped && failed.is_none() && !change.is_promoted;
        is_over.then(|| Wait::OverBudget(self.candidates.wave(self.wave).name.clone()))
    }

    /// Why there is no place for `change`, and whether the unit may still be planned, in case its plan is empty.
    pub fn no_place(&self, candidate: &Candidate<'_>, change: &UnitChange) -> Option<(Wait, bool)> {
        let is_full = |key: &usize| self.tallies[*key].free_places == 0 && self.lacks_a_place(candidate, *key);
        let mut full = self.keys(change).filter(is_full).map(|key| &self.tallies[key]).peekable();
        let wait = full.peek()?.wait.clone()?;
        Some((wait, full.all(|tally| tally.may_search)))
    }

    /// Returns how many more clusters may fail before any of these changes is stopped.
    pub fn take_places<'c>(
        &mut self,
        candidate: &Candidate<'a>,
        changes: impl Iterator<Item = &'c UnitChange>,
    ) -> Option<usize> {
        let mut budget = self.candidates.wave(self.wave).max_failures;
        for key in changes.flat_map(|change| self.keys(change)).collect_vec() {
            let needs_a_place = self.tallies[key].wait.is_some() && self.lacks_a_place(candidate, key);
            let tally = &mut self.tallies[key];
            let most = if tally.is_first_batch { Some(0) } else { self.candidates.wave(self.wave).max_failures };
            budget = budget.min(most.map(|most| most.saturating_sub(tally.failed)));
            if needs_a_place {
                tally.free_places = tally.free_places.saturating_sub(1);
                self.places.entry(member(candidate)).or_default().insert(key);
            }
        }
        budget
    }
}

/// The units that need a due unit of another cluster of their wave. They do not keep their own cluster's batch open, or
/// two clusters that each need a stage of the other would wait for ever.
fn waiting_for_others(candidates: &Candidates<'_>, own: &[usize]) -> BTreeSet<usize> {
    let (all, mut dependents) = (&candidates.all, HashMap::<usize, Vec<usize>>::new());
    let (mut waiting, mut open) = (BTreeSet::new(), Vec::new());
    for (position, needed) in own.iter().flat_map(|own| all[*own].needs.iter().map(move |(needed, _)| (*own, *needed)))
    {
        dependents.entry(needed).or_default().push(position);
        if all[needed].wave == all[position].wave
            && all[needed].counts()
            && member(&all[needed]) != member(&all[position])
        {
            open.push(position);
        }
    }
    while let Some(position) = open.pop() {
        if waiting.insert(position) {
            open.extend(dependents.remove(&position).unwrap_or_default());
        }
    }
    waiting
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_grow_and_none_is_empty() {
        let batches = [BatchSize::Clusters(2), BatchSize::Percent(25), BatchSize::Percent(100)];
        assert_eq!(ends(&batches, 40), [2, 10, 40]);
        assert_eq!(ends(&batches, 9), [2, 3, 9]);
        assert_eq!(ends(&batches, 3), [2, 3]);
    }
}
