//! The ledger that runs share, and the rules by which they take turns. This is a stored format: see
//! docs/architecture.md before changing it.
//!
//! A run *observes* its commit, *claims* a wave's units with a ticket, is *admitted* once its job holds the
//! wave's lock, and *settles* the result. Only a wave's newest ticket is admitted, so applies happen in
//! the order of their tickets. A claim stays until an apply at or after it is known to have finished.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    baton::WaveResult,
    record::{Applied, HeldPlan, Ledger, Pending, Provenance, Record, Ticket},
};
use crate::{
    model::{
        digest::Digest,
        id::{CommitId, UnitId},
        outcome::{Cause, Outcome, Status},
        state::StateRecord,
        time::Moment,
    },
    repo::{
        affected::{Change, Selection},
        fleet::Fleet,
    },
};

pub const VERSION: u32 = 1;
/// How many commits are remembered for a pending unit.
pub const MAX_COMMITS: usize = 300;

#[derive(Clone, Default, PartialEq)]
pub struct Book {
    pub front: Front,
    pub units: Ledger,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Front {
    version: u32,
    /// The newest commit that a run has seen.
    pub commit: Option<CommitId>,
    /// Counts those commits.
    pub sequence: u64,
    last_ticket: Ticket,
    /// By wave.
    turns: BTreeMap<String, Turn>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Turn {
    /// `None` once a newer commit wants something else of one of its units.
    ticket: Option<Ticket>,
    sequence: u64,
}

/// A run's commit, and its place among those that the ledger has seen.
#[derive(Clone, Serialize, Deserialize)]
pub struct Standpoint {
    pub commit: CommitId,
    pub sequence: u64,
}

/// What a wave's job reported, and what is known of the run around it.
pub struct Settlement<'a> {
    pub ticket: Ticket,
    pub result: &'a WaveResult,
    /// The commits whose reviews the run had.
    pub commits: &'a BTreeSet<CommitId>,
    pub provenance: &'a dyn Fn(&UnitId) -> Provenance,
    pub now: Moment,
}

pub struct Superseded;

impl Default for Front {
    fn default() -> Self {
        Self { version: VERSION, commit: None, sequence: 0, last_ticket: Ticket::default(), turns: BTreeMap::new() }
    }
}

/// Freezing a cluster need not change its fingerprint, and must stop a run that waits to apply it.
fn wanted(fleet: &Fleet, id: &UnitId) -> Option<Digest> {
    fleet.units.get(id).map(|unit| if unit.is_frozen() { Digest::default() } else { unit.fingerprint })
}

impl Book {
    /// Notes what `commit`, which must not be older than the last, asks for. `arrived` are the commits since.
    pub fn observe(
        &mut self,
        fleet: &Fleet,
        commit: &CommitId,
        arrived: &[CommitId],
        due: &Selection,
        now: Moment,
    ) -> Standpoint {
        let front = &mut self.front;
        front.sequence += u64::from(front.commit.replace(commit.clone()).as_ref() != Some(commit));
        for id in due.keys() {
            self.units.entry(id.clone()).or_default();
        }
        for (id, record) in &mut self.units {
            let (wanted, old) = (wanted(fleet, id), record.pending.take());
            if old.as_ref().is_none_or(|old| old.wanted != wanted) {
                for turn in front.turns.values_mut() {
                    turn.ticket.take_if(|ticket| record.claims.contains(ticket));
                }
            }
            if !due.contains_key(id) {
                record.trouble = None;
                continue;
            }
            let mut pending = old.unwrap_or(Pending { wanted, since: now, commits: Vec::new() });
            pending.commits.extend_from_slice(arrived);
            pending.commits.drain(..pending.commits.len().saturating_sub(MAX_COMMITS));
            record.pending = Some(Pending { wanted, ..pending });
        }
        self.units.retain(|_, record| record.has_run() || record.pending.is_some());
        Standpoint { commit: commit.clone(), sequence: front.sequence }
    }

    /// Drops from each pending unit the commits that are known not to have changed it.
    pub fn prune(&mut self, is_beside_the_point: impl Fn(&CommitId, &UnitId) -> bool) {
        for (id, record) in &mut self.units {
            record
                .pending
                .iter_mut()
                .for_each(|pending| pending.commits.retain(|commit| !is_beside_the_point(commit, id)));
        }
    }

    /// Records the intent to apply `units`.
    pub fn claim(
        &mut self,
        fleet: &Fleet,
        from: &Standpoint,
        wave: &str,
        units: &Selection,
    ) -> Result<Ticket, Superseded> {
        let is_still_wanted = |id: &UnitId| {
            let pending = self.units.get(id).and_then(|record| record.pending.as_ref());
            pending.is_some_and(|pending| pending.wanted == wanted(fleet, id))
        };
        let is_overtaken = self.front.turns.get(wave).is_some_and(|turn| turn.sequence > from.sequence);
        if is_overtaken || from.sequence != self.front.sequence && !units.keys().all(is_still_wanted) {
            return Err(Superseded);
        }
        self.front.last_ticket.0 += 1;
        let ticket = self.front.last_ticket;
        self.front.turns.insert(wave.to_owned(), Turn { ticket: Some(ticket), sequence: from.sequence });
        for (id, selected) in units {
            let record = self.units.entry(id.clone()).or_default();
            record.claims.insert(ticket);
            record.begun = true;
            if selected.change != Change::Removed {
                record.attempted = Some(from.commit.clone());
            }
        }
        Ok(ticket)
    }

    /// Of the units claimed with `ticket`, those that are still to be done.
    pub fn admit(&self, wave: &str, ticket: Ticket, units: &Selection) -> Result<Selection, Superseded> {
        if self.front.turns.get(wave).and_then(|turn| turn.ticket) != Some(ticket) {
            return Err(Superseded);
        }
        let is_open = |id: &UnitId| self.units.get(id).is_some_and(|record| record.claims.contains(&ticket));
        Ok(units.iter().filter(|(id, _)| is_open(id)).map(|(id, selected)| (id.clone(), selected.clone())).collect())
    }

    /// A unit that the result does not speak for keeps its claim, and so stays due.
    pub fn settle(&mut self, settlement: &Settlement<'_>) {
        let Settlement { ticket, result, now, .. } = *settlement;
        let held_id = result.held_id();
        for outcome in &result.outcomes {
            let id = &outcome.id;
            let Some(record) = self.units.get_mut(id) else { continue };
            if !record.claims.contains(&ticket) {
                // A later ticket is settled. If a workflow lacks the wave's lock, this apply may have come after it.
                let last_run = record.applied.as_ref().and_then(|applied| applied.by.as_ref()).map(|by| by.run);
                if matches!(outcome.status, Status::Applied | Status::Failed)
                    && last_run != Some((settlement.provenance)(id).run)
                {
                    record.claims.insert(ticket);
                    record.begun = true;
                }
                continue;
            }
            match (outcome.status, &outcome.cause, result.applied.get(id)) {
                (Status::Destroyed, ..) | (_, Some(Cause::StateTakenOver(_)), _) => {
                    (record.applied, record.state) = Default::default();
                    finish(record, None, settlement);
                }
                (Status::Applied | Status::NoChanges, _, Some(applied)) => {
                    let by = Some((settlement.provenance)(id));
                    record.applied = Some(Applied { by, handed: BTreeMap::new(), ..applied.clone() });
                    finish(record, Some(applied.fingerprint), settlement);
                }
                // It was not touched, which says nothing of the claims before this one.
                (Status::Skipped, Some(Cause::InputsUnchanged), _) => {
                    record.claims.remove(&ticket);
                    record.begun = !record.claims.is_empty();
                }
                (Status::Failed | Status::Held, ..) => {
                    let held = result.held.get(id).zip(held_id.clone());
                    let plan = held.map(|((fingerprint, changes), id)| HeldPlan {
                        id,
                        fingerprint: *fingerprint,
                        changes: changes.clone(),
                    });
                    record.note_trouble(outcome.status == Status::Held, plan, now);
                }
                _ => {}
            }
        }
        self.units.retain(|_, record| record.has_run() || record.pending.is_some());
    }

    /// For the removed units that no job is to run.
    pub fn note_decided(&mut self, decided: &[Outcome], now: Moment) {
        for outcome in decided {
            match (&outcome.cause, self.units.get_mut(&outcome.id)) {
                (Some(Cause::StateTakenOver(_)), _) => drop(self.units.remove(&outcome.id)),
                (_, Some(record)) if matches!(outcome.status, Status::Held | Status::Failed) => {
                    record.note_trouble(outcome.status == Status::Held, None, now);
                }
                _ => {}
            }
        }
    }

    /// Takes over what the job saw of states, and the outputs of units that it only read, unless the ledger has newer.
    pub fn refresh(&mut self, result: &WaveResult) {
        for (id, seen) in &result.states {
            let is_older = |own: &StateRecord| {
                let both = own.last_seen.as_ref().zip(seen.last_seen.as_ref());
                both.is_some_and(|(own, seen)| own.lineage == seen.lineage && own.serial > seen.serial)
            };
            let own = self.units.get_mut(id).map(|record| &mut record.state).filter(|own| !is_older(own));
            own.into_iter().for_each(|own| own.clone_from(seen));
        }
        for (id, read) in &result.applied {
            let applied = self.units.get_mut(id).and_then(|record| record.applied.as_mut());
            if let Some(applied) = applied.filter(|own| (own.at, own.fingerprint) == (read.at, read.fingerprint)) {
                applied.seals.clone_from(&read.seals);
                applied.outputs.clone_from(&read.outputs);
                applied.withheld.clone_from(&read.withheld);
                applied.secret.clone_from(&read.secret);
            }
        }
    }
}

fn finish(record: &mut Record, reached: Option<Digest>, settlement: &Settlement<'_>) {
    record.claims.retain(|claim| *claim > settlement.ticket);
    record.begun = !record.claims.is_empty();
    record.trouble = None;
    record.attempted.take_if(|_| !record.begun);
    record.pending.iter_mut().for_each(|pending| pending.commits.retain(|commit| !settlement.commits.contains(commit)));
    record.pending.take_if(|pending| pending.wanted == reached && pending.commits.is_empty() && !record.begun);
}
