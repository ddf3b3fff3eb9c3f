//! Takes the units wave by wave, each after those that it needs, and gets each ready or says why it waits.

use std::{cmp::Reverse, collections::BTreeMap};

use foldhash::{HashMap, HashMapExt};
use itertools::Itertools;

use super::{
    BatchLimits, Batching, ReadyUnits, alone,
    batches::Batches,
    candidates::{Candidate, Candidates},
    holds, keeping,
    proof::Proofs,
    target::{self, Limit, Search, Target},
    trials::{Trial, TrialState},
};
use crate::{
    model::{
        id::{CommitNumber, UnitId},
        reason::Reason,
    },
    repo::{
        affected::{Selected, SelectedAs, Selection},
        config::Promotion,
    },
    rollout::ledger::{Ending, StopReason},
};

pub struct Decider<'a> {
    pub proofs: &'a Proofs<'a>,
    pub candidates: &'a Candidates<'a>,
    /// By wave.
    pub batches: Vec<Batches<'a>>,
    pub waits: BTreeMap<UnitId, Reason>,
    /// By wave, commit and picks.
    pub ready: BTreeMap<(usize, CommitNumber, Vec<CommitNumber>), ReadyUnits>,
    /// By position: the commit that each unit is ready at.
    pub ready_at: Vec<Option<CommitNumber>>,
    /// By each unit that a removed one needed, the positions of those that are yet to be destroyed.
    pub removed_dependents: HashMap<&'a UnitId, Vec<usize>>,
    /// By position: what each unit that has been decided on means for those that need it.
    upstreams: Vec<Option<UpstreamProgress>>,
    /// By wave.
    closed_windows: Vec<Option<Reason>>,
    /// Under `in-order`, the first wave that the later ones wait for.
    unfinished_wave: Option<(usize, Reason)>,
}

/// The lowest goes first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct CanaryRank {
    kind: u8,
    /// How many edits the cluster would try for others.
    covered: Reverse<usize>,
    /// How many values it has missed. An early batch is the quickest way for a straggler to catch up.
    missed: Reverse<usize>,
}

/// How far the units that one needs have come, directly or through others.
#[derive(Clone, Default)]
struct UpstreamProgress {
    /// The oldest commit that one of them lacks, and is not ready for.
    behind: Option<(CommitNumber, Reason)>,
    ready: Option<ReadyUpstream>,
}

#[derive(Clone, Copy)]
struct ReadyUpstream {
    position: usize,
    at: CommitNumber,
    /// The oldest commit that it lacks until then.
    lacks: CommitNumber,
}

impl UpstreamProgress {
    fn add_behind(&mut self, commit: CommitNumber, reason: Reason) {
        let rank = |commit: CommitNumber, reason: &Reason| {
            (commit, !matches!(reason, Reason::UpstreamStopped(_)))
        };
        if self
            .behind
            .as_ref()
            .is_none_or(|(known, old)| rank(commit, &reason) < rank(*known, old))
        {
            self.behind = Some((commit, reason));
        }
    }
}

impl<'a> Decider<'a> {
    pub fn new(proofs: &'a Proofs<'a>) -> Self {
        let candidates = proofs.candidates;
        let waves = &candidates.head.config.waves;
        let mut removed_dependents: HashMap<_, Vec<usize>> = HashMap::new();
        for (position, removed) in candidates.all.iter().enumerate() {
            let is_moved = candidates.head.moves.to(removed.id).is_some();
            if removed.unit.is_none() && removed.due.is_some() && !is_moved {
                for needed in removed.stood_on().unique() {
                    removed_dependents.entry(needed).or_default().push(position);
                }
            }
        }
        let closed_window =
            |wave| holds::closed_window(wave, candidates.request.newer, candidates.now);
        Self {
            proofs,
            candidates,
            batches: (0..waves.len())
                .map(|wave| Batches::of(proofs, wave))
                .collect(),
            waits: BTreeMap::new(),
            ready: BTreeMap::new(),
            ready_at: vec![None; candidates.all.len()],
            removed_dependents,
            upstreams: vec![None; candidates.all.len()],
            closed_windows: waves.iter().map(closed_window).collect(),
            unfinished_wave: None,
        }
    }

    pub fn decide_wave(&mut self, wave: usize) {
        let all = &self.candidates.all;
        let positions = all
            .iter()
            .positions(|candidate| candidate.wave == wave && candidate.unit.is_some());
        for position in self.canaries_first(positions.collect()) {
            self.decide(position, wave);
        }
        if self.candidates.head.config.promotion == Promotion::InOrder
            && self.unfinished_wave.is_none()
        {
            self.unfinished_wave = self.in_order_wait(wave).map(|reason| (wave, reason));
        }
    }

    /// The canary that failed last time goes first again, and then one that is part of the way through an upgrade. A new
    /// cluster says little, and one that may have nothing to do goes last. Otherwise, the best canary covers most edits.
    pub fn canaries_first(&self, mut positions: Vec<usize>) -> Vec<usize> {
        let Candidates {
            head, all, table, ..
        } = self.candidates;
        let is_part_way = |trial: &Trial| {
            let is_a_step =
                table.edits[trial.edit].is_stepwise || table.subject(trial).is_a_migration();
            is_a_step
                && trial.replaced_at.is_some()
                && matches!(trial.state, TrialState::Ran(stint) if stint.end.is_none())
        };
        let mut ranks: HashMap<&str, CanaryRank> = HashMap::new();
        for candidate in positions.iter().map(|position| &all[*position]) {
            let Candidate {
                record,
                due,
                trials,
                ..
            } = candidate;
            let rank = match record.last_end.map(|end| end.ending) {
                _ if due
                    .as_ref()
                    .is_none_or(|due| due.change == SelectedAs::Downstream) =>
                {
                    6
                }
                _ if record.failure.is_some() => 0,
                _ if record.begun_at() != CommitNumber::NONE => 1,
                Some(Ending::HasChanges | Ending::Deferred) => 2,
                _ if trials.iter().any(is_part_way) => 3,
                _ if record.applied.is_some() || !head.moves.from(candidate.id).is_empty() => 4,
                _ => 5,
            };
            let of_cluster = ranks.entry(candidate.member()).or_insert(CanaryRank {
                kind: rank,
                ..CanaryRank::default()
            });
            of_cluster.kind = of_cluster.kind.min(rank);
            for trial in trials
                .iter()
                .filter(|trial| trial.is_direct && trial.lacked_since.is_some())
            {
                if trial.replaced_at.is_some() {
                    of_cluster.missed.0 += 1;
                } else if self.proofs.get(trial.edit, candidate.wave).witnesses.len() > 1 {
                    of_cluster.covered.0 += 1;
                }
            }
        }
        positions.sort_by_cached_key(|position| ranks[all[*position].member()]);
        positions
    }

    /// A wave that only waits for a bake, a window or a pause holds back no unrelated change.
    fn in_order_wait(&self, wave: usize) -> Option<Reason> {
        let name = || self.candidates.wave(wave).name.clone();
        let mut found = Vec::new();
        for (position, candidate) in self.candidates.all.iter().enumerate() {
            if candidate.wave != wave || !candidate.counts() {
                continue;
            }
            // A removal that is held may turn out to be a move to a later wave.
            if candidate.unit.is_none() {
                if candidate
                    .ended
                    .is_some_and(|end| end.ending == Ending::Failed)
                {
                    found.push((0, Reason::WaveStopped(name())));
                }
            } else if self.ready_at[position].is_some() || candidate.reserved_at.is_some() {
                found.push((2, Reason::WaveUnderWay(name())));
            } else if candidate.record.failure.is_some() {
                found.push((0, Reason::WaveStopped(name())));
            } else if self.waits.get(candidate.id) == Some(&Reason::LastPlanDeferred) {
                found.push((1, Reason::WaitsForWave(name())));
            }
        }
        found
            .into_iter()
            .min_by_key(|(rank, _)| *rank)
            .map(|(_, reason)| reason)
    }

    fn decide(&mut self, position: usize, wave: usize) {
        let all = &self.candidates.all;
        let candidate = &all[position];
        if self.upstreams[position].is_some() || candidate.wave != wave {
            return;
        }
        // `check` refuses a cycle, and `status` must still end on one.
        self.upstreams[position] = Some(UpstreamProgress::default());
        for (needed, _) in &candidate.needs {
            self.decide(*needed, wave);
        }
        let mut upstreams = self.upstreams_of(candidate);
        let is_fed_by = |(needed, consumes): &(usize, bool)| {
            *consumes && self.ready_at[*needed].is_some() && all[*needed].wave == wave
        };
        let follows = candidate.needs.iter().any(is_fed_by);
        let wait = if !candidate.is_in_scope {
            None
        } else if candidate.set_aside.is_some() {
            candidate.set_aside.clone()
        } else if candidate.due.is_none() && !follows {
            upstreams.behind.clone().map(|(_, reason)| reason)
        } else {
            let counts_outputs = follows || candidate.has_new_inputs;
            let decided = self.get_ready(position, counts_outputs, &upstreams);
            let first_pending = candidate
                .pending
                .iter()
                .find(|change| change.is_direct || counts_outputs);
            let lacks = first_pending.map_or(CommitNumber::NONE, |change| change.commit);
            let lacks = upstreams
                .ready
                .map_or(lacks, |ready| ready.lacks.min(lacks));
            upstreams.ready = decided.as_ref().ok().map(|at| ReadyUpstream {
                position,
                at: *at,
                lacks,
            });
            if let Err(reason) = &decided {
                upstreams.add_behind(lacks, passed_on(candidate, reason));
            }
            decided.err()
        };
        self.upstreams[position] = Some(upstreams);
        if let Some(reason) = wait {
            self.waits.insert(candidate.id.clone(), reason);
        }
    }

    /// Only the upstreams of its own wave, all ready at one commit, can be applied along with a unit.
    fn upstreams_of(&self, candidate: &Candidate<'_>) -> UpstreamProgress {
        let all = &self.candidates.all;
        let is_left_to_the_job = self.candidates.request.batching == Batching::LeftToTheJob;
        let mut joined = UpstreamProgress::default();
        for (position, _) in &candidate.needs {
            let needed = &all[*position];
            let Some(upstreams) = &self.upstreams[*position] else {
                continue;
            };
            if let Some((commit, reason)) = &upstreams.behind {
                let is_telling = needed.wave == candidate.wave
                    || matches!(
                        reason,
                        Reason::UpstreamStopped(_)
                            | Reason::WaitsFor(..)
                            | Reason::AwaitsRemoval(_)
                    );
                joined.add_behind(
                    *commit,
                    if is_telling {
                        reason.clone()
                    } else {
                        Reason::AwaitsUnit(needed.id.clone())
                    },
                );
            }
            let Some(ready) = upstreams.ready else {
                continue;
            };
            let other = joined.ready.unwrap_or(ready);
            if all[ready.position].wave == candidate.wave
                && (is_left_to_the_job || self.go_together(other, ready.position, ready.at))
            {
                joined.ready = Some(ReadyUpstream {
                    at: other.at.min(ready.at),
                    lacks: other.lacks.min(ready.lacks),
                    ..other
                });
            } else {
                joined.add_behind(
                    ready.lacks,
                    Reason::AwaitsUnit(all[ready.position].id.clone()),
                );
            }
        }
        joined
    }

    /// Whether the unit at `position` would be applied at `commit` from the same files as `upstream`.
    fn go_together(&self, upstream: ReadyUpstream, position: usize, commit: CommitNumber) -> bool {
        let picks = |position: usize| self.candidates.all[position].record.picks_onto(commit);
        upstream.at == commit && picks(upstream.position) == picks(position)
    }

    fn get_ready(
        &mut self,
        position: usize,
        counts_outputs: bool,
        upstreams: &UpstreamProgress,
    ) -> Result<CommitNumber, Reason> {
        let all = &self.candidates.all;
        let candidate = &all[position];
        self.ensure_it_is_not_held(candidate)?;
        for (position, _) in &candidate.needs {
            let needed = &all[*position];
            let goes_along = self.ready_at[*position].is_some() && needed.wave == candidate.wave;
            if !goes_along && alone::goes_first(needed, candidate) {
                return Err(Reason::AwaitsUnit(needed.id.clone()));
            }
        }
        let mut limit = self.limit(candidate, counts_outputs);
        if let Some((commit, reason)) = &upstreams.behind {
            limit.lower(*commit, reason.clone());
        }
        let awaits =
            |upstream: ReadyUpstream| Reason::AwaitsUnit(all[upstream.position].id.clone());
        if let Some(upstream) = upstreams.ready {
            limit.lower(upstream.at.next(), awaits(upstream));
        }
        if let Some((commit, reason)) = keeping::kept_value(self.proofs, candidate) {
            limit.lower(commit, reason);
        }
        if let Some((commit, reason)) = self.awaited_removal(candidate) {
            limit.lower(commit, reason);
        }
        let batches = &mut self.batches[candidate.wave];
        let alone = alone::target(self.proofs, batches, candidate, &limit);
        let search = Search {
            proofs: self.proofs,
            batches,
            candidate,
            counts_outputs,
        };
        let target = match alone {
            // A request by hand comes along with whatever else the unit may have.
            Some(alone) if !candidate.record.is_being_steered() => {
                search.run(limit).or_else(|reason| alone.or(Err(reason)))?
            }
            Some(Ok(target)) => target,
            Some(Err(reason)) => search.run(limit).or(Err(reason))?,
            None => search.run(limit)?,
        };
        if let Some(upstream) = upstreams.ready
            && !self.go_together(upstream, position, target.commit)
            && self.candidates.request.batching != Batching::LeftToTheJob
        {
            return Err(awaits(upstream));
        }
        self.ensure_the_wave_is_free(candidate.wave)?;
        let commit = target.commit;
        let key = (candidate.wave, commit, candidate.record.picks_onto(commit));
        let mut ready = self.ready.remove(&key);
        self.add(&mut ready, position, target);
        self.ready.extend(ready.map(|ready| (key, ready)));
        Ok(commit)
    }

    /// Fails with why nothing at all may be done with the unit now.
    pub fn ensure_it_is_not_held(&self, candidate: &Candidate<'_>) -> Result<(), Reason> {
        let Candidates {
            head,
            ledger,
            request,
            ..
        } = self.candidates;
        if candidate.reserved_at.is_some() {
            return Err(Reason::Reserved);
        }
        if let Some(end) = candidate.ended.filter(|end| !end.ending.is_success())
            && candidate.due.is_some()
            && candidate
                .pending
                .iter()
                .all(|change| change.commit <= end.attempt.commit)
        {
            return Err(target::after(end.ending));
        }
        // Nobody has approved the job for a change that was promoted since.
        if request.ceilings.is_some()
            && request
                .ignored_reservation
                .is_some_and(|id| candidate.record.has_a_pick_since(id))
        {
            return Err(Reason::ConfigChanged);
        }
        // Its state is about to be copied, and must not change meanwhile.
        for (wave, reservation) in ledger.open_reservations() {
            let has_its_old_id = head
                .moves
                .from(candidate.id)
                .iter()
                .any(|old| reservation.units.contains_key(old));
            if has_its_old_id && Some(reservation.id) != request.ignored_reservation {
                return Err(Reason::WaveReserved(wave.to_owned()));
            }
        }
        match holds::hold(head, ledger, request.newer, candidate.id) {
            Some(reason) => Err(reason),
            None => Ok(()),
        }
    }

    pub fn ensure_the_wave_is_free(&self, wave: usize) -> Result<(), Reason> {
        let name = &self.candidates.wave(wave).name;
        let Candidates {
            ledger, request, ..
        } = self.candidates;
        if ledger
            .reservations
            .get(name)
            .is_some_and(|other| other.is_open() && Some(other.id) != request.ignored_reservation)
        {
            return Err(Reason::WaveReserved(name.clone()));
        }
        match ledger.stops.get(name).filter(|_| request.named.is_none()) {
            Some(StopReason::Declined) => Err(Reason::Declined(name.clone())),
            Some(StopReason::LostTwice) => Err(Reason::JobsLost(name.clone())),
            Some(StopReason::LostOnce) | None => Ok(()),
        }
    }

    /// As far as the job's reservation, the window and `in-order` let the unit go.
    pub fn limit(&self, candidate: &Candidate<'_>, counts_outputs: bool) -> Limit {
        let reserved_at = self
            .candidates
            .request
            .ceilings
            .and_then(|ceilings| ceilings.get(candidate.id));
        let first_beyond =
            reserved_at.and_then(|at| candidate.pending.iter().find(|change| change.commit > *at));
        let mut limit = Limit(
            first_beyond.map_or(CommitNumber::LAST, |change| change.commit),
            None,
        );
        let unfinished = self
            .unfinished_wave
            .iter()
            .filter(|(wave, _)| *wave < candidate.wave)
            .map(|(_, reason)| reason);
        for reason in unfinished.chain(&self.closed_windows[candidate.wave]) {
            limit.lower(
                holds::first_unpromoted(candidate.record, counts_outputs),
                reason.clone(),
            );
        }
        limit
    }

    /// A removal comes before the edits that may take away what the removed unit stands on. If the removal cannot go
    /// ahead by itself, only the edits of its own commit wait.
    fn awaited_removal(&self, candidate: &Candidate<'_>) -> Option<(CommitNumber, Reason)> {
        let awaited = |position: &usize| {
            let removed = &self.candidates.all[*position];
            let removed_at = removed.pending.last()?.commit;
            let is_on_its_way = removed.counts() && removed.ended.is_none();
            let is_left_open = removed
                .ended
                .is_some_and(|end| end.ending == Ending::Deferred);
            if is_on_its_way
                && removed.wave == candidate.wave
                && self.candidates.request.batching == Batching::LeftToTheJob
            {
                return None;
            }
            let mut edited = candidate
                .pending
                .iter()
                .filter(|change| change.is_direct)
                .map(|change| change.commit);
            let commit = edited
                .find(|commit| *commit == removed_at || *commit > removed_at && is_on_its_way)?;
            (!is_left_open).then(|| (commit, Reason::AwaitsRemoval(removed.id.clone())))
        };
        self.removed_dependents
            .get(candidate.id)?
            .iter()
            .filter_map(awaited)
            .min_by_key(|(commit, _)| *commit)
    }

    /// Gives the unit its places in the batches, and adds it to `ready`.
    pub fn add(&mut self, ready: &mut Option<ReadyUnits>, position: usize, target: Target<'a>) {
        let all = &self.candidates.all;
        let candidate = &all[position];
        let only_if_empty = target.only_if_empty
            || match self.candidates.request.batching {
                Batching::Shared(limits) => limits.only_if_empty.contains(candidate.id),
                _ => false,
            };
        let max_failures = self.batches[candidate.wave].take_places(candidate, &target.edits);
        let as_follower = || {
            let fed_by = candidate
                .needs
                .iter()
                .find(|(needed, consumes)| *consumes && self.ready_at[*needed].is_some());
            let reasons =
                fed_by.map(|(needed, _)| format!("needs outputs from {}", all[*needed].id));
            Selected {
                change: SelectedAs::Downstream,
                reasons: reasons.into_iter().collect(),
            }
        };
        let ready = ready.get_or_insert_with(|| ReadyUnits {
            wave: candidate.wave,
            commit: target.commit,
            picks: candidate.record.picks_onto(target.commit),
            units: Selection::new(),
            limits: BatchLimits {
                max_failures,
                ..BatchLimits::default()
            },
        });
        ready.units.insert(
            candidate.id.clone(),
            candidate.due.clone().unwrap_or_else(as_follower),
        );
        ready.limits.max_failures = ready.limits.max_failures.min(max_failures);
        if only_if_empty {
            ready.limits.only_if_empty.insert(candidate.id.clone());
        }
        self.ready_at[position] = Some(target.commit);
    }
}

/// What the units that need `upstream` wait for, when it waits for `reason`.
fn passed_on(upstream: &Candidate<'_>, reason: &Reason) -> Reason {
    let id = upstream.id.clone();
    match reason {
        Reason::LastPlanDeferred | Reason::WaitsFor(..) => Reason::WaitsFor(id, Vec::new()),
        Reason::LastAttemptFailed | Reason::LastPlanHeld => Reason::UpstreamStopped(id),
        Reason::Reserved
        | Reason::ConfigChanged
        | Reason::AwaitsHealth(_)
        | Reason::WaitsForCanary => Reason::AwaitsUnit(id),
        other => other.clone(),
    }
}
