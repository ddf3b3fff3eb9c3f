//! Batches, soaks and the failure budget within one wave.
//!
//! Each edit has batches of its own, so one can soak on the canary while an older one goes on to the rest. A cluster
//! that does not get an edit is no canary for it.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};
use itertools::Itertools;

use super::{
    Batching,
    candidates::{Candidate, Candidates, WaitProgress},
    proof::{Proof, Proofs, Witness},
    trials::{EditId, Trial, TrialState},
};
use crate::{
    model::{
        id::UnitId,
        reason::{Countdown, Reason},
    },
    repo::{
        config::{BatchSize, FAILURES_WITHOUT_SUCCESS},
        fleet::graph::Along,
    },
};

pub struct Batches<'a> {
    proofs: &'a Proofs<'a>,
    wave: usize,
    /// False if nothing can be stopped or held back here.
    is_counted: bool,
    /// By edit, and by whether it is promoted. What is promoted must not wait for the rest.
    counts: HashMap<(EditId, bool), BatchCount<'a>>,
    waiting_for_other_clusters: HashSet<&'a UnitId>,
    /// The clusters in which an edit has failed.
    failing: HashSet<&'a str>,
    /// The units of other clusters that have yet to get such an edit.
    behind_a_failure: HashSet<&'a UnitId>,
}

/// The clusters that get one edit.
struct BatchCount<'a> {
    /// Those that were changed, have failed, or are under way.
    placed: HashSet<&'a str>,
    failed: HashSet<&'a str>,
    turn: Turn,
    /// For a cluster that is promoted or going back, and so waits for no soak.
    quick_turn: Turn,
    is_first_batch: bool,
    is_stopped: bool,
    /// A cluster of the batch may not be able to finish until a failure elsewhere is mended.
    awaits_a_repair: bool,
    /// Most plans so far were empty, so taking one batch at a time would be slow.
    may_search: bool,
}

/// How many clusters may have an edit by now, and why the others wait. `None` if all may.
type Turn = Option<(usize, Reason)>;

/// One cluster, with one edit.
#[derive(Default)]
struct ClusterProgress<'a> {
    /// The worst of its units that the edit has changed.
    progress: Option<(WaitProgress, &'a UnitId)>,
    has_failed: bool,
    has_failed_and_left: bool,
    is_under_way: bool,
    has_more_to_do: bool,
    is_empty: bool,
    takes_a_place: bool,
}

/// How many clusters are done after each batch. Those beyond the last make one more.
fn ends(batches: &[BatchSize], clusters: usize) -> Vec<usize> {
    let mut ends = Vec::new();
    for batch in batches {
        let end = match batch {
            BatchSize::Clusters(number) => *number,
            BatchSize::Percent(percent) => (clusters * percent).div_ceil(100).max(1),
        };
        if ends.last().is_none_or(|last| *last < end) {
            ends.push(end);
        }
    }
    ends
}

impl<'a> Batches<'a> {
    pub fn of(proofs: &'a Proofs<'a>, wave: usize) -> Self {
        let candidates = proofs.candidates;
        let failed = candidates
            .all
            .iter()
            .filter(|other| other.wave == wave && other.record.failure.is_some());
        let is_counted = match candidates.wave(wave).max_failures {
            Some(_) => candidates.request.batching == Batching::OneAtATime,
            None => {
                candidates.request.batching != Batching::LeftToTheJob
                    && failed.count() >= FAILURES_WITHOUT_SUCCESS
            }
        };
        let waiting = if is_counted {
            waiting_for_other_clusters(candidates, wave)
        } else {
            HashSet::new()
        };
        let units = candidates
            .all
            .iter()
            .filter(|candidate| is_counted && candidate.wave == wave);
        let has_failed = |candidate: &&Candidate<'_>| {
            candidate
                .trials
                .iter()
                .any(|trial| trial.state == TrialState::Failed)
        };
        let failing: HashSet<&str> = units
            .clone()
            .filter(has_failed)
            .map(Candidate::member)
            .collect();
        let is_behind = |candidate: &&Candidate<'_>| {
            let has_failed =
                |trial: &Trial| matches!(proofs.get(trial.edit, wave).proof, Proof::Failed(_));
            !failing.is_empty()
                && !failing.contains(candidate.member())
                && candidate
                    .trials
                    .iter()
                    .any(|trial| candidate.is_to_get(trial) && has_failed(trial))
        };
        let behind_a_failure = units
            .filter(is_behind)
            .map(|candidate| candidate.id)
            .collect();
        Self {
            proofs,
            wave,
            is_counted,
            counts: HashMap::new(),
            waiting_for_other_clusters: waiting,
            failing,
            behind_a_failure,
        }
    }

    fn count(&mut self, candidate: &Candidate<'_>, trial: &Trial) -> Option<&mut BatchCount<'a>> {
        if !self.is_counted {
            return None;
        }
        let key = (trial.edit, candidate.is_promoted(trial));
        if !self.counts.contains_key(&key) {
            self.counts.insert(key, self.new_count(key.0, key.1));
        }
        self.counts.get_mut(&key)
    }

    fn new_count(&self, edit: EditId, is_promoted: bool) -> BatchCount<'a> {
        let settings = self.proofs.candidates.wave(self.wave);
        let mut clusters: BTreeMap<&str, ClusterProgress<'_>> = BTreeMap::new();
        for witness @ (candidate, trial) in &self.proofs.get(edit, self.wave).witnesses {
            let is_left_out = candidate.set_aside.is_some() && trial.state == TrialState::Due;
            if candidate.is_promoted(trial) == is_promoted && !is_left_out {
                self.note(clusters.entry(candidate.member()).or_default(), *witness);
            }
        }
        let is_finished =
            |cluster: &ClusterProgress<'_>| !cluster.has_more_to_do && !cluster.is_under_way;
        let succeeded = clusters.values().filter(|cluster| {
            cluster.takes_a_place
                && cluster.progress.is_some()
                && !cluster.has_failed
                && is_finished(cluster)
        });
        let finished = succeeded
            .filter_map(|cluster| cluster.progress)
            .sorted()
            .collect_vec();
        // A pin alone is no way round a canary that has failed. It takes a promotion too.
        let is_pin_enough = is_promoted || !finished.is_empty();
        let has_failed = |cluster: &ClusterProgress<'_>| {
            cluster.has_failed || cluster.has_failed_and_left && !is_pin_enough
        };
        let failed: HashSet<&str> = clusters
            .iter()
            .filter(|(_, cluster)| has_failed(cluster))
            .map(|(name, _)| *name)
            .collect();
        clusters.retain(|_, cluster| cluster.takes_a_place);
        let is_placed = |cluster: &ClusterProgress<'_>| {
            cluster.progress.is_some() || cluster.is_under_way || has_failed(cluster)
        };
        let placed: HashSet<&str> = clusters
            .iter()
            .filter(|(_, cluster)| is_placed(cluster))
            .map(|(name, _)| *name)
            .collect();
        let empty = clusters
            .values()
            .filter(|cluster| cluster.is_empty && is_finished(cluster) && !is_placed(cluster))
            .count();

        let ends = ends(&settings.batches, clusters.len());
        let is_first_batch = ends.first().is_some_and(|end| finished.len() < *end);
        let failures = clusters
            .keys()
            .filter(|name| failed.contains(*name))
            .count();
        let ends = ends.into_iter().filter(|end| *end < clusters.len());
        let earlier_batch =
            || Reason::EarlierBatch(self.proofs.candidates.evidence(edit, self.wave));
        let quick_turn = ends
            .clone()
            .find(|end| finished.len() + failures < *end)
            .map(|end| (end, earlier_batch()));
        let wait_after = |end: usize| {
            let needed = end.checked_sub(failures + 1)?;
            match finished.get(needed) {
                _ if finished
                    .last()
                    .is_some_and(|(progress, _)| *progress == WaitProgress::Unhealthy) =>
                {
                    Some(Reason::Unhealthy(settings.name.clone()))
                }
                Some((progress, unit)) => self.wait_for(edit, *progress, unit),
                None => Some(earlier_batch()),
            }
        };
        let turn = ends.clone().find_map(|end| Some((end, wait_after(end)?)));
        let has_room = turn.as_ref().is_none_or(|(end, _)| placed.len() < *end);
        let is_held_up = |(candidate, trial): &Witness<'_>| {
            candidate.is_to_get(trial)
                && placed.contains(candidate.member())
                && self.behind_a_failure.contains(candidate.id)
        };
        BatchCount {
            awaits_a_repair: !self.failing.is_empty()
                && self
                    .proofs
                    .get(edit, self.wave)
                    .witnesses
                    .iter()
                    .any(is_held_up),
            is_stopped: match settings.max_failures {
                Some(most) => !failed.is_empty() && is_first_batch || failed.len() > most,
                None => failed.len() >= FAILURES_WITHOUT_SUCCESS && finished.is_empty(),
            },
            may_search: has_room && empty > 0 && empty >= placed.len(),
            placed,
            failed,
            turn,
            quick_turn,
            is_first_batch,
        }
    }

    fn note(&self, cluster: &mut ClusterProgress<'a>, witness: Witness<'a>) {
        let (candidate, trial) = witness;
        let candidates = self.proofs.candidates;
        let has_left = self.proofs.get(trial.edit, self.wave).has_left(witness);
        let is_open = candidate.is_to_get(trial) || trial.state == TrialState::Begun;
        cluster.takes_a_place |= candidate.cluster.is_some();
        match trial.state {
            TrialState::Failed if has_left => cluster.has_failed_and_left = true,
            TrialState::Failed => cluster.has_failed = true,
            TrialState::Ran(stint) if stint.has_changed => {
                let progress =
                    candidates.progress(&stint, candidates.wave(self.wave).soak, self.wave);
                if !has_left || progress == WaitProgress::Served && !trial.is_taken_back {
                    cluster.progress = cluster.progress.max(Some((progress, candidate.id)));
                }
            }
            TrialState::Ran(_) => cluster.is_empty = true,
            TrialState::NotNeeded => {
                cluster.is_empty |= trial.commit <= candidate.record.applied_commit
            }
            _ if is_open && !has_left => {
                // A unit that is to be tried again must find a place anew, or several could all go as the canary.
                cluster.is_under_way |= candidate
                    .reserved_at
                    .is_some_and(|commit| trial.commit <= commit)
                    || candidate.is_stuck_on(trial) && candidate.ended.is_some()
                    || trial.state == TrialState::Begun && candidate.record.has_begun_changes;
                cluster.has_more_to_do |= !self.waiting_for_other_clusters.contains(candidate.id);
            }
            TrialState::Due | TrialState::Begun | TrialState::Skipped => {}
        }
    }

    fn wait_for(&self, edit: EditId, progress: WaitProgress, unit: &UnitId) -> Option<Reason> {
        let candidates = self.proofs.candidates;
        let evidence = candidates.evidence(edit, self.wave);
        Some(match progress {
            WaitProgress::Served => return None,
            WaitProgress::AwaitsHealth => Reason::AwaitsHealth(evidence.wave),
            WaitProgress::Running(since) => {
                let until = since.plus(candidates.wave(self.wave).soak);
                Reason::Soaking(
                    evidence,
                    Countdown {
                        since,
                        now: candidates.now,
                        until,
                    },
                )
            }
            WaitProgress::CutShort => Reason::Replaced(evidence, unit.clone()),
            WaitProgress::Unhealthy => Reason::Unhealthy(evidence.wave),
        })
    }

    /// Whether the failures so far keep the edit from `candidate`. The clusters that failed may always try again.
    pub fn is_over_budget(&mut self, candidate: &Candidate<'_>, trial: &Trial) -> bool {
        self.count(candidate, trial)
            .is_some_and(|count| count.is_stopped && !count.failed.contains(candidate.member()))
    }

    /// Why there is no place for the edit, and whether the unit may still be planned, in case its plan is empty.
    pub fn no_place(
        &mut self,
        candidate: &Candidate<'_>,
        trial: &Trial,
    ) -> Option<(&Reason, bool)> {
        let cluster = candidate.cluster?;
        let is_failing = self.failing.contains(cluster);
        let count = self.count(candidate, trial)?;
        let is_quick = candidate.is_promoted(trial) || candidate.is_going_back(trial);
        let (end, reason) = if is_quick {
            &count.quick_turn
        } else {
            &count.turn
        }
        .as_ref()?;
        // Or each would wait for the other.
        if is_failing && count.awaits_a_repair && matches!(reason, Reason::EarlierBatch(_)) {
            return None;
        }
        let is_full = count.placed.len() >= *end || matches!(reason, Reason::Unhealthy(_));
        (is_full && !count.placed.contains(cluster)).then_some((reason, count.may_search))
    }

    /// Returns how many more clusters may fail before any of these edits is stopped.
    pub fn take_places(&mut self, candidate: &Candidate<'a>, trials: &[&Trial]) -> Option<usize> {
        let max_failures = self.proofs.candidates.wave(self.wave).max_failures;
        let mut budget = max_failures;
        for trial in trials {
            let Some(count) = self.count(candidate, trial) else {
                break;
            };
            let most = if count.is_first_batch {
                Some(0)
            } else {
                max_failures
            };
            budget = budget.min(most.map(|most| most.saturating_sub(count.failed.len())));
            count.placed.extend(candidate.cluster);
        }
        budget
    }
}

/// The units that need a due unit of another cluster of their wave. They do not keep their own cluster's batch open, or
/// two clusters that each need a stage of the other would wait for ever.
fn waiting_for_other_clusters<'a>(
    candidates: &'a Candidates<'a>,
    wave: usize,
) -> HashSet<&'a UnitId> {
    let waits = |candidate: &&Candidate<'_>| {
        let mut needed = candidate
            .needs
            .iter()
            .map(|(position, _)| &candidates.all[*position]);
        candidate.wave == wave
            && needed.any(|other| {
                other.wave == wave && other.counts() && other.member() != candidate.member()
            })
    };
    let mut waiting: HashSet<&UnitId> = candidates
        .all
        .iter()
        .filter(waits)
        .map(|candidate| candidate.id)
        .collect();
    if !waiting.is_empty() {
        let downstream = candidates
            .head
            .graph()
            .downstream(waiting.iter().copied(), Along::EveryNeed);
        waiting.extend(downstream.into_iter().map(|(unit, _)| &unit.id));
    }
    waiting
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_grow_and_none_is_empty() {
        let batches = [
            BatchSize::Clusters(2),
            BatchSize::Percent(25),
            BatchSize::Percent(100),
        ];
        assert_eq!(ends(&batches, 40), [2, 10, 40]);
        assert_eq!(ends(&batches, 9), [2, 3, 9]);
        assert_eq!(ends(&batches, 3), [2, 3]);
    }
}
