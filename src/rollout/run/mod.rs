//! The one loop. A laptop, a job in Actions and the simulation each ask `next` what to do, do that, and ask again.
//!
//! A driver decides nothing. Whatever it learns while carrying out an action, it writes into the `Run`.

mod applier;
mod closer;
mod preparer;
pub mod takeover;

use std::rc::Rc;

use super::{
    ledger::{Attempt, Event, Ledger},
    reconcile::{self, Decisions, ReadyUnits},
    request::RunRequest,
    wave::WaveJob,
};
use crate::{
    model::{id::ReservationId, reason::Reason, time::Moment},
    repo::{affected::Selection, fleet::Fleet},
};

pub use self::{
    applier::{Applier, may_start},
    closer::Closer,
    preparer::{OtherJobs, Preparer, RunRefusal, WaveEnvironment},
};

/// What one process is there to do, and how far it has come.
#[derive(Clone, Copy)]
pub enum Run<'a> {
    /// Runs the tool: on a laptop, or as one job of a wave.
    Applier(&'a Applier),
    /// Reserves one wave for jobs.
    Preparer(&'a Preparer),
    /// Ends a run in Actions.
    Closer(&'a Closer),
}

/// The jobs that a workflow has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// A concurrency group is the job's lock, and nothing goes on after the job.
    OneJob,
    /// The generated workflow, with a matrix of jobs for each wave. It can also start and cancel runs.
    Matrix,
}

/// What has happened outside a run, since it began.
#[derive(Clone, Default)]
pub struct News {
    /// Main as it is now.
    pub newer: Option<Rc<Fleet>>,
    /// Nothing more may start.
    pub stop: Option<Reason>,
}

pub enum Action {
    /// Append these events, unless the ledger has changed meanwhile. The text is the subject of the ledger's commit.
    Record(String, Vec<Event>),
    /// The same for a reservation. If it is appended, call `note_reserved`.
    Reserve(String, Vec<Event>, Reserved),
    /// Apply the units, or if they are removed, destroy them. Then call `Applier::note_applied`.
    Apply(Attempt, ReadyUnits),
    /// Run the `health` of the wave at this position, and record the result.
    CheckHealth(usize),
    /// Wait for this wave's soak to end, or for a command. Then call `Applier::note_waited`.
    Wait(String, Moment),

    /// Ask GitHub about the wave's environments, and call `Preparer::note_environments`.
    CheckEnvironments,
    /// Ask GitHub about this run's jobs for the wave, and call `Preparer::note_other_jobs`.
    LookAtRun(u64),
    /// Find out which of these removed units are to be destroyed, record the others, and call `Preparer::note_removals`.
    DecideRemovals(Selection),
    /// Then call `Preparer::note_cancelled`.
    CancelRun(u64),
    /// The preparer is done. The job is empty if its wave has nothing to do, and `None` if no later wave has either.
    HandOver(Option<WaveJob>),
    /// Have a run started for this request, once the time has passed. Then call `Closer::note_asked`.
    StartRun(RunRequest, Moment),
    Refuse(RunRefusal),

    Finish(Finish),
}

/// What a reservation is for.
pub enum Reserved {
    Batch(ReservationId, ReadyUnits),
    Job(WaveJob),
}

pub struct Finish {
    /// What each unit that is left waits for.
    pub decisions: Decisions,
    /// Why the run ends although work may be ready.
    pub stop: Option<Reason>,
}

/// `head` is the fleet of the ledger's head.
pub fn next(head: &Fleet, ledger: &Ledger, run: Run<'_>, now: Moment) -> Action {
    match run {
        Run::Applier(applier) => applier.next(head, ledger, now),
        Run::Preparer(preparer) => {
            upkeep(head, ledger, now).unwrap_or_else(|| preparer.next(head, ledger, now))
        }
        Run::Closer(closer) => {
            upkeep(head, ledger, now).unwrap_or_else(|| closer.next(head, ledger, now))
        }
    }
}

fn upkeep(head: &Fleet, ledger: &Ledger, now: Moment) -> Option<Action> {
    let events = reconcile::upkeep(head, ledger, now);
    (!events.is_empty()).then(|| Action::Record("Note what is due".into(), events))
}

impl News {
    /// The first reason stands.
    pub fn stop_for(&mut self, reason: Reason) {
        self.stop.get_or_insert(reason);
    }
}
