//! The ledger is the rollout: what each unit has, which commits it has yet to get, and what operators have asked.
//!
//! A laptop keeps it in sled, and Actions on a branch. Both change it only through `Ledger::record`.

mod commands;
mod commits;
pub mod due;
mod pruning;
mod unit;
mod waves;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    applied::Applied,
    result::Event,
    reviews::{Merge, Merges},
};
use crate::{
    model::{
        id::{CommitId, PullNumber, ReservationId, UnitId},
        time::Moment,
    },
    repo::{
        affected::{SelectedAs, Selection},
        config::freeze::Freeze,
        fleet::{Fleet, wave_places::WavePlace},
    },
};

pub use self::{
    commands::{Command, CommandKind, TypedCommand},
    commits::{NewCommit, SeenCommit},
    unit::{Attempt, Done, End, Ending, Failure, LeftDue, Record, Undo, UnitChange},
    waves::{GateApproval, Halt, HealthCheck, JobsEnd, Laptop, WaveAssignment},
};

#[derive(Clone, Default, PartialEq)]
pub struct Ledger {
    pub units: BTreeMap<UnitId, Record>,
    /// The commits that are still being rolled out, oldest first. The last is the head.
    pub commits: Vec<SeenCommit>,
    /// The reviews of those commits. Only Actions has any.
    pub merges: Merges,
    /// The commits for which no review was found, each with its pull request if it has one.
    pub unreviewed: BTreeMap<CommitId, Option<PullNumber>>,
    pub last_assignment: ReservationId,
    /// By the wave's name, its newest assignment.
    pub assignments: BTreeMap<String, WaveAssignment>,
    /// By the wave's name, its last health check.
    pub health: BTreeMap<String, HealthCheck>,
    /// By the wave's name, the last approval at its `gate`.
    pub approvals: BTreeMap<String, GateApproval>,
    /// By the wave's name, what became of its last jobs, if they did not run to their end.
    pub halts: BTreeMap<String, Halt>,
    /// Oldest first.
    pub commands: Vec<Command>,
}

#[derive(Clone)]
pub enum LedgerEvent<'a> {
    Commit(&'a NewCommit<'a>),
    /// What the pull request behind a commit showed.
    Reviewed(&'a CommitId, Arc<Merge>),
    Unreviewed(&'a CommitId, Option<PullNumber>),
    /// By this login.
    Pushed(&'a CommitId, &'a str),
    /// The wave that a removed unit was in.
    LastWave(&'a UnitId, &'a str),
    /// The freeze that was deleted along with a removed unit.
    LastFreeze(&'a UnitId, &'a Freeze),
    /// An edit of `waves` has moved the unit from this place, past a bake, an approval or a freeze.
    LeftPlace(&'a UnitId, &'a WavePlace),
    /// This input from outside git differs from the one that the unit was applied with.
    InputChanged(&'a UnitId, &'a str),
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
    /// The wave's assignment was taken by an `apply` on a laptop.
    RunsOn {
        wave: &'a str,
        laptop: &'a Laptop,
    },
    /// The jobs of the wave's assignment wait for the reviewers of this environment.
    AwaitsApproval {
        wave: &'a str,
        environment: &'a str,
    },
    Approved {
        wave: &'a str,
        approval: GateApproval,
    },
    /// No job of this assignment may start from now on. It stands until it is known whether one has.
    Withdrawn(ReservationId),
    /// No job of this assignment has started, and none will. This ends it.
    NeverStarted(ReservationId),
    JobsEnded {
        wave: &'a str,
        how: JobsEnd,
    },
    /// A person has started a run, so the waves that were halted may be tried again.
    Retried,
    /// Changes the record of this unit, and nothing else.
    Unit(&'a UnitId, Event<'a>, Attempt),
    /// Its results are in, or its run is known to be over.
    AssignmentOver(ReservationId),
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

    pub fn next_assignment(&self) -> ReservationId {
        ReservationId(self.last_assignment.0.saturating_add(1))
    }

    /// The assignments that are not over, each with its wave's name.
    pub fn standing(&self) -> impl Iterator<Item = (&str, &WaveAssignment)> {
        self.assignments.iter().filter(|(_, own)| !own.units.is_empty()).map(|(wave, own)| (wave.as_str(), own))
    }

    /// For when no run is left that could report on them.
    pub fn end_all_assignments(&mut self, now: Moment) {
        let ids: Vec<ReservationId> = self.standing().map(|(_, own)| own.id).collect();
        ids.into_iter().for_each(|id| self.record(LedgerEvent::AssignmentOver(id), now));
    }

    /// Ends the wave's assignment and returns it, so that `reconcile` can say what the wave would be given afresh. That of
    /// a laptop is left, since no concurrency group keeps a job from running beside it.
    pub fn set_aside_assignment(&mut self, wave: &str, now: Moment) -> Option<WaveAssignment> {
        let standing = self.assignments.get(wave).filter(|own| !own.units.is_empty() && own.laptop.is_none())?.clone();
        self.record(LedgerEvent::AssignmentOver(standing.id), now);
        Some(standing)
    }

    pub fn record(&mut self, event: LedgerEvent<'_>, now: Moment) {
        match event {
            LedgerEvent::Commit(new) => self.note_commit(new, now),
            LedgerEvent::Reviewed(commit, merge) => {
                self.unreviewed.remove(commit);
                self.merges.insert(commit.clone(), merge);
            }
            LedgerEvent::Unreviewed(commit, pull) => drop(self.unreviewed.insert(commit.clone(), pull)),
            LedgerEvent::Pushed(commit, login) => {
                let own = self.commits.iter_mut().filter(|seen| seen.commit.as_ref() == Some(commit));
                own.for_each(|seen| seen.pushed_by = Some(login.to_owned()));
            }
            LedgerEvent::LastWave(id, wave) => {
                self.units.get_mut(id).into_iter().for_each(|record| record.last_wave = Some(wave.to_owned()));
            }
            LedgerEvent::LastFreeze(id, freeze) => {
                if let Some(record) = self.units.get_mut(id) {
                    record.last_freeze = Some(freeze.clone());
                }
            }
            LedgerEvent::LeftPlace(id, place) => {
                if let Some(record) = self.units.get_mut(id) {
                    record.left_place.get_or_insert_with(|| place.clone());
                }
            }
            LedgerEvent::InputChanged(id, name) => {
                if let Some(record) = self.units.get_mut(id) {
                    record.changed_input = Some(name.to_owned());
                }
            }
            LedgerEvent::Requested(units) => self.note_request(units),
            LedgerEvent::Step { head, requested } => self.prune(head, requested, now),
            LedgerEvent::Assigned { wave, units, run } => {
                self.last_assignment = self.next_assignment();
                let assignment = WaveAssignment { id: self.last_assignment, units, run, ..WaveAssignment::default() };
                self.assignments.insert(wave.to_owned(), assignment);
            }
            LedgerEvent::RunsOn { wave, laptop } => {
                self.assignments.get_mut(wave).into_iter().for_each(|own| own.laptop = Some(laptop.clone()));
            }
            LedgerEvent::AwaitsApproval { wave, environment } => {
                self.assignments.get_mut(wave).into_iter().for_each(|own| own.awaits = Some(environment.to_owned()));
            }
            LedgerEvent::Approved { wave, approval } => {
                self.assignments.get_mut(wave).into_iter().for_each(|own| own.awaits = None);
                self.approvals.insert(wave.to_owned(), approval);
            }
            LedgerEvent::Withdrawn(id) => {
                self.assignments.values_mut().filter(|own| own.id == id).for_each(|own| own.is_withdrawn = true);
            }
            LedgerEvent::NeverStarted(id) => {
                self.units.values_mut().for_each(|record| record.unfinished.retain(|own, _| *own != id));
                self.record(LedgerEvent::AssignmentOver(id), now);
            }
            LedgerEvent::JobsEnded { wave, how } => self.note_jobs_end(wave, how),
            LedgerEvent::Retried => self.halts.clear(),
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
        for (id, _) in units.iter().filter(|(_, selected)| selected.change != SelectedAs::Downstream) {
            self.units.entry(id.clone()).or_default().ensure_pending();
        }
    }
}
