//! The ledger is the rollout: what each unit has, which commits it has yet to get, and what operators have asked.
//!
//! A laptop keeps it in sled, and Actions on a branch. Both change it only through `Ledger::record`.

mod commands;
mod commits;
pub mod due;
mod pruning;
mod unit;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use self::{
    commands::{Command, CommandKind},
    commits::{NewCommit, SeenCommit},
    unit::{Attempt, Done, End, Ending, Failure, Record, Undo, UnitChange},
};
use super::{
    applied::Applied,
    result::Event,
    reviews::{Merge, Merges},
};
use crate::{
    model::{
        id::{AssignmentId, CommitId, UnitId},
        time::Moment,
    },
    repo::{
        affected::{Change, Selection},
        fleet::Fleet,
    },
};

#[derive(Clone, Default, PartialEq)]
pub struct Ledger {
    pub units: BTreeMap<UnitId, Record>,
    /// The commits that are still being rolled out, oldest first. The last is the head.
    pub commits: Vec<SeenCommit>,
    /// The reviews of those commits. Only Actions has any.
    pub merges: Merges,
    pub last_assignment: AssignmentId,
    /// By the wave's name, its newest assignment.
    pub assignments: BTreeMap<String, WaveAssignment>,
    /// By the wave's name, its last health check.
    pub health: BTreeMap<String, HealthCheck>,
    /// Oldest first.
    pub commands: Vec<Command>,
}

/// While it stands, it is the wave's lock: no other unit of the wave is assigned.
#[derive(Clone, Debug, PartialEq)]
pub struct WaveAssignment {
    pub id: AssignmentId,
    /// Empty once the assignment is over.
    pub units: BTreeSet<UnitId>,
    /// In Actions, the run whose job has it, if that run goes on to apply all else that is due.
    pub run: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HealthCheck {
    /// Checks are numbered along with assignments, which tells in which run one was made.
    pub number: AssignmentId,
    pub at: Moment,
    pub has_passed: bool,
}

pub enum LedgerEvent<'a> {
    Commit(&'a NewCommit<'a>),
    /// What the pull request behind a commit showed.
    Reviewed(&'a CommitId, Arc<Merge>),
    /// The wave that a removed unit was in.
    LastWave(&'a UnitId, &'a str),
    /// These units are to be applied, even if they are current.
    Requested(&'a Selection),
    /// Comes before each `reconcile`. It drops what needs no more work. `requested` are the units that the run names.
    Step {
        head: &'a Fleet,
        requested: &'a Selection,
    },
    /// Gets the number `Ledger::next_assignment`, and takes the place of the wave's last assignment.
    Assigned {
        wave: &'a str,
        units: BTreeSet<UnitId>,
        run: Option<u64>,
    },
    /// Changes the record of this unit, and nothing else.
    Unit(&'a UnitId, Event<'a>, Attempt),
    /// Its results are in, or its run is known to be over.
    AssignmentOver(AssignmentId),
    HealthChecked {
        wave: &'a str,
        started_at: Moment,
        has_passed: bool,
    },
    /// With the units that it promotes.
    Command(&'a Command, &'a [UnitId]),
}

impl Ledger {
    pub fn get(&self, id: &UnitId) -> Option<&Record> {
        self.units.get(id)
    }

    pub fn applied(&self, id: &UnitId) -> Option<&Applied> {
        self.get(id)?.applied.as_ref()
    }

    pub fn next_assignment(&self) -> AssignmentId {
        AssignmentId(self.last_assignment.0.saturating_add(1))
    }

    /// The assignments that are not over, each with its wave's name.
    pub fn standing(&self) -> impl Iterator<Item = (&str, &WaveAssignment)> {
        self.assignments.iter().filter(|(_, own)| !own.units.is_empty()).map(|(wave, own)| (wave.as_str(), own))
    }

    /// For when no run is left that could report on them.
    pub fn end_all_assignments(&mut self, now: Moment) {
        let ids: Vec<AssignmentId> = self.standing().map(|(_, own)| own.id).collect();
        ids.into_iter().for_each(|id| self.record(LedgerEvent::AssignmentOver(id), now));
    }

    /// Ends the wave's assignment and returns it, so that `reconcile` can say what the wave would be given afresh.
    pub fn set_aside_assignment(&mut self, wave: &str, now: Moment) -> Option<WaveAssignment> {
        let standing = self.assignments.get(wave).filter(|own| !own.units.is_empty())?.clone();
        self.record(LedgerEvent::AssignmentOver(standing.id), now);
        Some(standing)
    }

    pub fn record(&mut self, event: LedgerEvent<'_>, now: Moment) {
        match event {
            LedgerEvent::Commit(new) => self.note_commit(new, now),
            LedgerEvent::Reviewed(commit, merge) => drop(self.merges.insert(commit.clone(), merge)),
            LedgerEvent::LastWave(id, wave) => {
                self.units.get_mut(id).into_iter().for_each(|record| record.last_wave = Some(wave.to_owned()));
            }
            LedgerEvent::Requested(units) => self.note_request(units),
            LedgerEvent::Step { head, requested } => self.prune(head, requested, now),
            LedgerEvent::Assigned { wave, units, run } => {
                self.last_assignment = self.next_assignment();
                self.assignments.insert(wave.to_owned(), WaveAssignment { id: self.last_assignment, units, run });
            }
            LedgerEvent::Unit(id, event, attempt) => {
                self.last_assignment = self.last_assignment.max(attempt.assignment);
                let record = self.units.entry(id.clone()).or_default();
                record.note(event, attempt, now);
                if record.is_unused() {
                    self.units.remove(id);
                }
            }
            LedgerEvent::AssignmentOver(id) => {
                self.assignments.values_mut().filter(|own| own.id == id).for_each(|own| own.units.clear());
            }
            LedgerEvent::HealthChecked { wave, started_at, has_passed } => {
                self.last_assignment = self.next_assignment();
                self.health
                    .insert(wave.to_owned(), HealthCheck { number: self.last_assignment, at: started_at, has_passed });
            }
            LedgerEvent::Command(command, units) => self.note_command(command, units),
        }
    }

    /// A unit that is downstream runs only if its inputs change, however it was asked for.
    fn note_request(&mut self, units: &Selection) {
        for (id, _) in units.iter().filter(|(_, selected)| selected.change != Change::Downstream) {
            self.units.entry(id.clone()).or_default().ensure_pending();
        }
    }
}
