//! When a commit may enter a wave: once the earlier waves have it, it has baked there, and they are healthy.

use std::cmp::Reverse;

use super::{
    Failures, Wait,
    candidates::{Candidate, Candidates},
};
use crate::{
    model::{
        id::{CommitNumber, UnitId},
        time::Moment,
    },
    repo::config::{Config, Promotion, Wave, window},
    rollout::ledger::{Command, Ending, HealthCheck, Ledger, UnitChange, due},
};

pub struct Promotions<'a> {
    candidates: &'a Candidates<'a>,
    /// By wave, and then by `slot`.
    progress: Vec<Vec<Progress<'a>>>,
    /// Likewise: why that commit may not enter that wave.
    waits: Vec<Vec<Option<Wait>>>,
}

/// How far one commit has come in one wave.
#[derive(Clone, Default)]
struct Progress<'a> {
    failed_in: Option<&'a UnitId>,
    pending_in: Option<&'a UnitId>,
    removal_pending: Option<&'a UnitId>,
    last_applied: Option<Moment>,
    is_running_somewhere: bool,
    withdrawn_in: Option<&'a UnitId>,
}

pub fn pause(config: &Config, ledger: &Ledger, wave: &Wave) -> Option<Wait> {
    let Command { wave: named, by, reason, .. } =
        ledger.pause_of(&wave.name, |name| config.position_of(name).is_none())?;
    let wave = named.as_ref().unwrap_or(&wave.name).clone();
    Some(Wait::Paused { wave, by: by.clone(), reason: reason.clone().unwrap_or_default() })
}

pub fn closed_window(wave: &Wave, now: Moment) -> Option<Wait> {
    window::closed_until(&wave.windows, now).map(|opens| Wait::Window { wave: wave.name.clone(), opens })
}

/// What is left to wait for once a soak or bake of this wave has ended at `ended`. The last check counts for all
/// commits, so one that fails stops everything that would go on from the wave.
pub fn health(candidates: &Candidates<'_>, position: usize, ended: Moment) -> Option<Wait> {
    let (wave, request) = (candidates.wave(position), candidates.request);
    wave.health.as_ref()?;
    let is_final =
        |check: &HealthCheck| check.number >= request.first_assignment || request.failures == Failures::Leave;
    match candidates.ledger.health.get(&wave.name) {
        Some(check) if check.has_passed && ended < check.at && check.at <= candidates.now => None,
        Some(check) if !check.has_passed && is_final(check) => Some(Wait::Unhealthy(wave.name.clone())),
        _ => Some(Wait::HealthCheck(position, wave.name.clone())),
    }
}

/// A commit's place in a table. The first is for work that no commit brought.
pub fn slot(ledger: &Ledger, sequence: CommitNumber) -> usize {
    ledger.position(sequence).map_or(0, |position| position + 1)
}

impl<'a> Promotions<'a> {
    pub fn of(candidates: &'a Candidates<'a>) -> Self {
        let (ledger, waves) = (candidates.ledger, candidates.head.config.waves.len());
        let mut progress = vec![vec![Progress::default(); ledger.commits.len() + 1]; waves];
        for candidate in &candidates.all {
            for change in &candidate.record.changes {
                progress[candidate.wave][slot(ledger, change.sequence)].add(candidates, candidate, change);
            }
        }
        // The record of a destroyed unit stays until its removal has baked.
        for (id, record) in
            ledger.units.iter().filter(|(id, own)| !own.has_run() && !candidates.head.units.contains_key(id))
        {
            for (change, done) in record.changes.iter().filter_map(|change| Some((change, change.done?))) {
                let own =
                    &mut progress[due::wave_of(candidates.head, None, Some(record))][slot(ledger, change.sequence)];
                own.last_applied = own.last_applied.max(Some(done.at));
                own.withdrawn_in = own.withdrawn_in.or(change.is_withdrawn().then_some(id));
            }
        }
        let mut own = Self { candidates, progress, waits: Vec::new() };
        own.waits = (0..waves).map(|wave| own.waits_of(wave)).collect();
        own
    }

    /// Newest first, because a commit that is undone waits for as long as the commit that undoes it.
    fn waits_of(&self, wave: usize) -> Vec<Option<Wait>> {
        let ledger = self.candidates.ledger;
        let mut waits = vec![None; ledger.commits.len() + 1];
        for (position, seen) in ledger.commits.iter().enumerate().rev() {
            let undoing = seen.undone_by.and_then(|by| waits[slot(ledger, by)].clone());
            let all = (0..wave).filter_map(|earlier| self.wait_in(earlier, seen.sequence)).chain(undoing);
            // A health check is worth running only when nothing else is in the way. Of the rest, the longest is told.
            let end = |wait: &Wait| Reverse(wait.until().unwrap_or(Moment(u64::MAX)));
            waits[position + 1] = all.min_by_key(|wait| (matches!(wait, Wait::HealthCheck(..)), end(wait)));
        }
        waits[0] = (0..wave).find_map(|earlier| self.wait_in(earlier, CommitNumber::NONE));
        waits
    }

    fn wait_in(&self, position: usize, sequence: CommitNumber) -> Option<Wait> {
        let (candidates, own) = (self.candidates, &self.progress[position][slot(self.candidates.ledger, sequence)]);
        let (settings, commit) = (candidates.wave(position), candidates.name_of(sequence));
        let wave = settings.name.clone();
        if let Some(unit) = own.failed_in {
            return Some(Wait::FailedEarlier { wave, commit, unit: unit.clone() });
        }
        if let Some(unit) = own.pending_in {
            return Some(Wait::EarlierWave { wave, commit, unit: unit.clone() });
        }
        let bakes = !settings.bake.is_zero() && sequence != CommitNumber::NONE;
        let until = own.last_applied.filter(|_| bakes)?.plus(settings.bake);
        if candidates.now <= until {
            Some(Wait::Baking { wave, commit, until })
        } else {
            health(candidates, position, until)
        }
    }

    /// Why `change` may not be applied to `candidate` yet.
    pub fn wait(&self, candidate: &Candidate<'_>, change: &UnitChange) -> Option<Wait> {
        let (candidates, slot) = (self.candidates, slot(self.candidates.ledger, change.sequence));
        let earlier = || (0..candidate.wave).map(|wave| (wave, &self.progress[wave][slot]));
        let names = |wave: usize| (candidates.wave(wave).name.clone(), candidates.name_of(change.sequence));
        // In its own wave, that counts only for a canary.
        let has_a_canary = !candidates.wave(candidate.wave).batches.is_empty();
        let tried = (0..candidate.wave + usize::from(has_a_canary)).map(|wave| (wave, &self.progress[wave][slot]));
        let mut withdrawn = tried.filter(|(_, own)| !own.is_running_somewhere);
        let is_as_it_was = slot > 0 && change.is_direct && !change.is_undone && !change.is_overridden;
        if let Some((wave, unit)) =
            withdrawn.find_map(|(wave, own)| Some((wave, own.withdrawn_in?))).filter(|_| is_as_it_was)
        {
            let (wave, commit) = names(wave);
            return Some(Wait::RevertedEarlier { wave, commit, unit: unit.clone() });
        }
        let removal = || {
            let (wave, unit) = earlier().find_map(|(wave, own)| Some((wave, own.removal_pending?.clone())))?;
            let (wave, commit) = names(wave);
            Some(Wait::EarlierWave { wave, commit, unit })
        };
        self.waits[candidate.wave][slot].clone().or_else(|| candidate.unit.is_none().then(removal).flatten())
    }
}

impl<'a> Progress<'a> {
    fn add(&mut self, candidates: &Candidates<'_>, candidate: &Candidate<'a>, change: &UnitChange) {
        self.withdrawn_in = self.withdrawn_in.or(change.is_withdrawn().then_some(candidate.id));
        if !candidate.is_open(change, false) {
            // A unit that needs no apply has had the change since its last one.
            let last_apply = || candidate.record.applied.as_ref().map(|applied| applied.at);
            self.last_applied = self.last_applied.max(candidate.done(change).map(|done| done.at).or_else(last_apply));
            self.is_running_somewhere |= change.done.is_some_and(|done| done.had_changes)
                && change.is_direct
                && !change.is_undone
                && !change.is_withdrawn();
            return;
        }
        let (has_tried, is_a_commit) = (candidate.has_tried(change), change.sequence != CommitNumber::NONE);
        let has_bake = !candidates.wave(candidate.wave).bake.is_zero();
        let is_per_change = candidates.head.config.promotion == Promotion::PerChange;
        let holder = match () {
            _ if !candidate.is_in_scope && !is_a_commit => return,
            // Freezing a unit does not clear its failure.
            _ if change.has_failed || has_tried && candidate.set_aside.is_some() => &mut self.failed_in,
            _ if candidate.set_aside.is_some() => return,
            // A removal may have to wait for units of later waves, so it holds back only their removals.
            _ if candidate.unit.is_none() => {
                match has_bake && !candidate.ended.is_some_and(|end| end.ending == Ending::Deferred) {
                    true => &mut self.removal_pending,
                    false => return,
                }
            }
            _ if candidate.is_in_scope || has_tried || has_bake || candidate.is_stuck_on(change) => {
                &mut self.pending_in
            }
            // A unit that the ledger has never applied may well have the change already.
            _ if is_per_change && candidate.record.applied.is_some() => &mut self.pending_in,
            _ => return,
        };
        holder.get_or_insert(candidate.id);
    }
}
