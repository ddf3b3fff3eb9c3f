//! Takes the units wave by wave, each after those that it needs, and finds the newest commit that each may have.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;

use super::{
    BatchLimits, Batching, Decisions, Offer, Scope, Wait,
    batches::{Batches, member},
    candidates::{Candidate, Candidates},
    promotion::{self, Promotions},
};
use crate::{
    model::id::CommitNumber,
    repo::{
        affected::{Selected, SelectedAs, Selection},
        config::Promotion,
        fleet::{Fleet, unit::Unit},
    },
    rollout::ledger::{End, Ending, Halt, SeenCommit, UnitChange, WaveAssignment},
};

static WITHOUT_COMMIT: UnitChange = UnitChange::WITHOUT_COMMIT;

pub struct Decider<'a> {
    pub candidates: &'a Candidates<'a>,
    pub promotions: Promotions<'a>,
    pub decisions: Decisions,
    /// By position: what each unit that has been decided on means for those that need it.
    upstreams: Vec<Option<Upstreams>>,
    /// By position: the commit that each unit is offered at.
    pub offered: Vec<Option<CommitNumber>>,
    offers: BTreeMap<(usize, CommitNumber), Offer>,
    /// Under `in-order`, the first wave that the later ones wait for.
    unfinished_wave: Option<(usize, Wait)>,
}

/// How far the units that one needs have come, directly or through others.
#[derive(Clone, Default)]
struct Upstreams {
    /// The oldest commit that one of them lacks, and is not offered.
    behind: Option<(CommitNumber, Wait)>,
    offered: Option<Offered>,
}

#[derive(Clone, Copy)]
struct Offered {
    position: usize,
    at: CommitNumber,
    /// The oldest commit that it lacks until then.
    lacks: CommitNumber,
}

/// The first commit that a unit may not have, and why. The wait is `None` if nothing limits it.
struct Limit(CommitNumber, Option<Wait>);

impl Limit {
    /// Of two causes for the same commit the first is kept, unless it says little.
    fn lower(&mut self, sequence: CommitNumber, wait: Wait) {
        let is_vague = matches!(self.1, Some(Wait::Upstream(_) | Wait::HealthCheck(..)));
        if sequence < self.0 || sequence == self.0 && is_vague {
            *self = Self(sequence, Some(wait));
        }
    }
}

impl Upstreams {
    fn add_behind(&mut self, sequence: CommitNumber, wait: Wait) {
        let rank = |sequence: CommitNumber, wait: &Wait| (sequence, !matches!(wait, Wait::UpstreamFailed(_)));
        if self.behind.as_ref().is_none_or(|(own, old)| rank(sequence, &wait) < rank(*own, old)) {
            self.behind = Some((sequence, wait));
        }
    }
}

impl<'a> Decider<'a> {
    pub fn new(candidates: &'a Candidates<'a>) -> Self {
        Self {
            candidates,
            promotions: Promotions::of(candidates),
            decisions: Decisions::default(),
            upstreams: vec![None; candidates.all.len()],
            offered: vec![None; candidates.all.len()],
            offers: BTreeMap::new(),
            unfinished_wave: None,
        }
    }

    pub fn decide_wave(&mut self, wave: usize) {
        let all = &self.candidates.all;
        let own = all.iter().positions(|candidate| candidate.wave == wave && candidate.unit.is_some()).collect_vec();
        // The canary that failed last time goes first again. A new cluster says little about an upgrade, and one that
        // may have nothing to do goes last.
        let rank = |Candidate { record, due, .. }: &Candidate<'_>| match record.last_end.map(|end| end.ending) {
            _ if due.as_ref().is_none_or(|due| due.change == SelectedAs::Downstream) => 5,
            _ if record.failure.is_some() => 0,
            _ if record.begun_at() != CommitNumber::NONE => 1,
            Some(Ending::HasChanges | Ending::Deferred) => 2,
            _ if record.applied.is_some() => 3,
            _ => 4,
        };
        let ranks: HashMap<&str, u8> =
            own.iter().map(|own| (member(&all[*own]), rank(&all[*own]))).into_grouping_map().min();
        let mut batches = Batches::of(self.candidates, wave, &own);
        let closed = self.closed_window(wave);
        for position in own.iter().sorted_by_cached_key(|position| ranks[member(&all[**position])]) {
            self.decide(*position, wave, &mut batches, closed.as_ref());
        }
        if self.candidates.head.config.promotion == Promotion::InOrder && self.unfinished_wave.is_none() {
            self.unfinished_wave = self.in_order_wait(wave).map(|wait| (wave, wait));
        }
    }

    pub fn finish(mut self) -> Decisions {
        self.decisions.offers = self.offers.into_values().collect();
        self.decisions
    }

    /// A wave that only waits for a bake, a window or a pause holds back no unrelated change.
    fn in_order_wait(&self, wave: usize) -> Option<Wait> {
        let name = || self.candidates.wave(wave).name.clone();
        let of_one = |(position, candidate): (usize, &Candidate<'_>)| {
            let is_of_this_run = |end: &End| end.attempt.assignment >= self.candidates.request.first_assignment;
            match (self.decisions.waits.get(candidate.id), candidate.unit) {
                // A removal that is held may turn out to be a move to a later wave. And a laptop removes units last, so one
                // that failed must not stop its next apply.
                (_, None) => {
                    let failed = candidate.ended.filter(|end| is_of_this_run(end) && end.ending == Ending::Failed);
                    failed.map(|_| (0, Wait::WaveFailed(name())))
                }
                _ if self.offered[position].is_some() || candidate.is_assigned => Some((2, Wait::WaveUnderWay(name()))),
                _ if candidate.record.failure.is_some() => Some((0, Wait::WaveFailed(name()))),
                (Some(Wait::Ended(Ending::Deferred)), _) => Some((1, Wait::WaveDeferred(name()))),
                (Some(Wait::Soaking { .. } | Wait::Declined(_) | Wait::JobsLost(_)), _) => {
                    Some((2, Wait::WaveUnderWay(name())))
                }
                _ => None,
            }
        };
        let own = self.candidates.all.iter().enumerate().filter(|(_, own)| own.wave == wave && own.counts());
        own.filter_map(of_one).min_by_key(|(rank, _)| *rank).map(|(_, wait)| wait)
    }

    pub fn closed_window(&self, wave: usize) -> Option<Wait> {
        let (candidates, own) = (self.candidates, self.candidates.wave(wave));
        let newer = candidates.request.newer.and_then(|newer| newer.config.wave_named(&own.name));
        [own].into_iter().chain(newer).find_map(|wave| promotion::closed_window(wave, candidates.now))
    }

    fn decide(&mut self, position: usize, wave: usize, batches: &mut Batches<'a>, closed: Option<&Wait>) {
        let candidate = &self.candidates.all[position];
        if self.upstreams[position].is_some() || candidate.wave != wave {
            return;
        }
        // `check` refuses a cycle, and `status` must still end on one.
        self.upstreams[position] = Some(Upstreams::default());
        candidate.needs.iter().for_each(|(needed, _)| self.decide(*needed, wave, batches, closed));
        let mut upstreams = self.upstreams_of(candidate);
        let is_fed = |(needed, consumes): &(usize, bool)| {
            *consumes && self.offered[*needed].is_some() && self.candidates.all[*needed].wave == wave
        };
        let follows = candidate.needs.iter().any(is_fed);
        let wait = match &candidate.set_aside {
            _ if !candidate.is_in_scope => None,
            Some(wait) => Some(wait.clone()),
            None if candidate.due.is_none() && !follows => upstreams.behind.clone().map(|(_, wait)| wait),
            None => {
                let mut open = candidate.open(follows).collect_vec();
                if open.is_empty() {
                    open.push(&WITHOUT_COMMIT);
                }
                let decided = self.try_to_offer(position, &open, &upstreams, batches, closed);
                let lacks = upstreams.offered.map_or(open[0].sequence, |offered| offered.lacks.min(open[0].sequence));
                upstreams.offered = decided.as_ref().ok().map(|at| Offered { position, at: *at, lacks });
                decided
                    .as_ref()
                    .err()
                    .into_iter()
                    .for_each(|wait| upstreams.add_behind(lacks, passed_on(candidate, wait)));
                decided.err()
            }
        };
        self.upstreams[position] = Some(upstreams);
        self.decisions.waits.extend(wait.map(|wait| (candidate.id.clone(), wait)));
    }

    /// Only the upstreams of its own wave, all offered at one commit, can be applied along with a unit.
    fn upstreams_of(&self, candidate: &Candidate<'_>) -> Upstreams {
        let (all, mut joined) = (&self.candidates.all, Upstreams::default());
        let is_left_to_the_job = self.candidates.request.batching == Batching::LeftToTheJob;
        for (needed, upstreams) in
            candidate.needs.iter().filter_map(|(own, _)| Some((&all[*own], self.upstreams[*own].as_ref()?)))
        {
            if let Some((sequence, wait)) = &upstreams.behind {
                let is_telling = needed.wave == candidate.wave
                    || matches!(wait, Wait::UpstreamFailed(_) | Wait::UpstreamDeferred(_));
                joined.add_behind(*sequence, if is_telling { wait.clone() } else { Wait::Upstream(needed.id.clone()) });
            }
            let Some(offered) = upstreams.offered else { continue };
            let is_at_the_same = is_left_to_the_job || joined.offered.is_none_or(|other| other.at == offered.at);
            if all[offered.position].wave == candidate.wave && is_at_the_same {
                let other = joined.offered.unwrap_or(offered);
                joined.offered =
                    Some(Offered { at: other.at.min(offered.at), lacks: other.lacks.min(offered.lacks), ..other });
            } else {
                joined.add_behind(offered.lacks, Wait::Upstream(all[offered.position].id.clone()));
            }
        }
        joined
    }

    /// Why nothing at all may be done with the unit now.
    pub fn hold(&self, candidate: &Candidate<'_>) -> Option<Wait> {
        let Candidates { head, ledger, request, .. } = self.candidates;
        let wave = self.candidates.wave(candidate.wave);
        let fingerprint = |unit: Option<&Unit>| unit.map(|unit| unit.fingerprint);
        let has_changed = |newer: &Fleet| fingerprint(newer.units.get(candidate.id)) != fingerprint(candidate.unit);
        let has_nothing_new = |end: &End| candidate.open(false).all(|change| change.sequence <= end.attempt.sequence);
        // Its state is about to be copied, and must not change meanwhile.
        let had_it = |(_, own): &(&str, &WaveAssignment)| {
            head.moves.from(candidate.id).iter().any(|old| own.units.contains(old))
        };
        if candidate.is_assigned {
            Some(Wait::Assigned)
        } else if let Some(end) = candidate.ended.filter(|end| candidate.due.is_some() && has_nothing_new(end)) {
            Some(Wait::Ended(end.ending))
        } else if let Some((wave, _)) = ledger.standing().find(had_it) {
            Some(Wait::OtherAssignment(wave.to_owned()))
        } else if request.newer.is_some_and(has_changed) {
            Some(Wait::ConfigChanged)
        } else {
            promotion::pause(&self.candidates.head.config, ledger, wave)
        }
    }

    /// Why the wave can take no assignment.
    pub fn wave_is_taken(&self, wave: usize) -> Option<Wait> {
        let name = &self.candidates.wave(wave).name;
        let Candidates { ledger, request, .. } = self.candidates;
        match ledger.halts.get(name).filter(|_| matches!(request.scope, Scope::Due)) {
            _ if ledger.standing().any(|(own, _)| own == name) => Some(Wait::OtherAssignment(name.clone())),
            Some(Halt::Declined) => Some(Wait::Declined(name.clone())),
            Some(Halt::LostTwice) => Some(Wait::JobsLost(name.clone())),
            Some(Halt::LostOnce) | None => None,
        }
    }

    /// Why `change` may not enter the unit's wave. This is all that `rollout promote` waives, apart from soaks.
    pub fn wait_to_enter(&self, candidate: &Candidate<'_>, change: &UnitChange, closed: Option<&Wait>) -> Option<Wait> {
        if change.is_promoted {
            return None;
        }
        let in_order = self.unfinished_wave.as_ref().filter(|(wave, _)| *wave < candidate.wave).map(|(_, wait)| wait);
        let promotion = self.promotions.wait(candidate, change);
        let rank = |wait: &&Wait| match wait {
            Wait::FailedEarlier { .. } => 0,
            Wait::WaveFailed(_) | Wait::WaveDeferred(_) => 1,
            Wait::HealthCheck(..) => 3,
            _ => 2,
        };
        promotion.iter().chain(in_order).chain(closed).min_by_key(rank).cloned()
    }

    fn try_to_offer(
        &mut self,
        position: usize,
        open: &[&UnitChange],
        upstreams: &Upstreams,
        batches: &mut Batches<'a>,
        closed: Option<&Wait>,
    ) -> Result<CommitNumber, Wait> {
        let (all, candidate) = (&self.candidates.all, &self.candidates.all[position]);
        self.hold(candidate).map_or(Ok(()), Err)?;
        let mut limit = Limit(self.ceiling(candidate).next(), None);
        upstreams.behind.iter().for_each(|(sequence, wait)| limit.lower(*sequence, wait.clone()));
        let upstream = upstreams.offered.map(|offered| (offered.at, Wait::Upstream(all[offered.position].id.clone())));
        upstream.iter().for_each(|(at, wait)| limit.lower(at.next(), wait.clone()));
        let stopped = open.iter().find_map(|change| {
            let wait = self.wait_to_enter(candidate, change, closed).or_else(|| batches.over_budget(candidate, change));
            Some((change.sequence, wait?))
        });
        stopped.into_iter().for_each(|(sequence, wait)| limit.lower(sequence, wait));

        let without_batches = self.target(candidate, open, &limit);
        let no_place = open.iter().find_map(|change| Some((change.sequence, batches.no_place(candidate, change)?)));
        let may_search = no_place.as_ref().is_some_and(|(_, (_, may_search))| *may_search)
            && !candidate.record.last_end.is_some_and(|end| end.ending == Ending::HasChanges);
        no_place.into_iter().for_each(|(sequence, (wait, _))| limit.lower(sequence, wait));
        if let Some(Wait::HealthCheck(wave, _)) = limit.1 {
            self.decisions.health_checks.insert(wave);
        }
        let (at, only_if_empty) = match (self.target(candidate, open, &limit), without_batches) {
            (Ok(at), _) => (at, false),
            (Err(_), Ok(at)) if may_search => (at, true),
            (Err(wait), _) => return Err(wait),
        };
        let is_one_assignment = self.candidates.request.batching == Batching::OneAtATime;
        upstream.filter(|(theirs, _)| *theirs != at && is_one_assignment).map_or(Ok(()), |(_, wait)| Err(wait))?;
        self.wave_is_taken(candidate.wave).map_or(Ok(()), Err)?;

        let shared_batch = self.candidates.request.shared_batch;
        let only_if_empty = only_if_empty || shared_batch.is_some_and(|own| own.only_if_empty.contains(candidate.id));
        let taken = open.iter().copied().filter(|change| change.sequence <= at && !only_if_empty);
        let max_failures = batches.take_places(candidate, taken);
        self.offer(position, at, max_failures, only_if_empty);
        Ok(at)
    }

    /// The newest commit that the run may apply to the unit.
    pub fn ceiling(&self, candidate: &Candidate<'_>) -> CommitNumber {
        let Candidates { ledger, request, .. } = self.candidates;
        request.assigned_at.get(candidate.id).copied().unwrap_or(ledger.head_sequence())
    }

    /// The newest commit before `limit` that brings the unit something, and leaves it with no change that is undone.
    fn target(&self, candidate: &Candidate<'_>, open: &[&UnitChange], limit: &Limit) -> Result<CommitNumber, Wait> {
        let (ledger, record) = (self.candidates.ledger, candidate.record);
        let (mut before, mut wait) = (limit.0, limit.1.clone());
        let at = loop {
            let earlier = ledger.commits[..ledger.commits.partition_point(|seen| seen.sequence < before)].iter();
            let is_usable = |seen: &&SeenCommit| seen.sequence == ledger.head_sequence() || seen.loadable().is_some();
            let Some(at) = earlier.rev().find(is_usable).map(|seen| seen.sequence) else { break None };
            let Some(next) = record.pending().find(|change| change.sequence > at) else { break Some(at) };
            let undone = record.pending().take_while(|change| change.sequence <= at).find_map(|change| {
                Some((change.sequence, ledger.commit(change.sequence)?.undone_by.filter(|by| *by >= next.sequence)?))
            });
            let Some((sequence, by)) = undone else { break Some(at) };
            before = sequence;
            wait = wait
                .or(Some(Wait::Undone { commit: self.candidates.name_of(sequence), by: self.candidates.name_of(by) }));
        };
        let stuck = candidate.ended.filter(|end| !end.ending.is_success());
        let brings_something = |at: &CommitNumber| {
            let is_forward = *at >= record.applied_sequence.max(record.begun_at());
            let last = record.pending().take_while(|change| change.sequence <= *at).last();
            let exists_there =
                last.is_none_or(|last| last.sequence == CommitNumber::NONE || last.fingerprint.is_some());
            let is_new = |change: &&UnitChange| match change.sequence {
                CommitNumber::NONE => {
                    *at == self.ceiling(candidate) && stuck.is_none_or(|end| *at > end.attempt.sequence)
                }
                sequence => sequence <= *at && candidate.ended.is_none_or(|end| sequence > end.attempt.sequence),
            };
            is_forward && exists_there && open.iter().any(is_new)
        };
        let ended = stuck.map(|end| Wait::Ended(end.ending));
        at.filter(brings_something).ok_or_else(|| ended.or(wait).unwrap_or(Wait::ConfigChanged))
    }

    fn offer(&mut self, position: usize, sequence: CommitNumber, max_failures: Option<usize>, only_if_empty: bool) {
        let (all, candidate) = (&self.candidates.all, &self.candidates.all[position]);
        let as_follower = || {
            let fed_by = candidate.needs.iter().find(|(needed, consumes)| *consumes && self.offered[*needed].is_some());
            let reasons = fed_by.map(|(needed, _)| format!("needs outputs from {}", all[*needed].id));
            Selected { change: SelectedAs::Downstream, reasons: reasons.into_iter().collect() }
        };
        let selected = candidate.due.clone().unwrap_or_else(as_follower);
        let offer = self.offers.entry((candidate.wave, sequence)).or_insert_with(|| {
            let limits = BatchLimits { max_failures, ..BatchLimits::default() };
            Offer { wave: candidate.wave, sequence, units: Selection::new(), limits }
        });
        offer.units.insert(candidate.id.clone(), selected);
        offer.limits.max_failures = offer.limits.max_failures.min(max_failures);
        offer.limits.only_if_empty.extend(only_if_empty.then(|| candidate.id.clone()));
        self.offered[position] = Some(sequence);
    }
}

/// What the units that need `upstream` wait for, when it waits for `wait`.
fn passed_on(upstream: &Candidate<'_>, wait: &Wait) -> Wait {
    match wait {
        Wait::Ended(Ending::Deferred) | Wait::UpstreamDeferred(_) => Wait::UpstreamDeferred(upstream.id.clone()),
        Wait::Ended(_) => Wait::UpstreamFailed(upstream.id.clone()),
        Wait::Assigned | Wait::ConfigChanged | Wait::HealthCheck(..) => Wait::Upstream(upstream.id.clone()),
        other => other.clone(),
    }
}
