//! How runs in Actions take turns. A laptop needs none of this, since one process has its store at a time.
//!
//! 1. A run notes its commit, and with it what each due unit is to become.
//! 2. Before each wave it assigns that wave's due units to the wave's job. They count as begun from then on.
//! 3. The job may wait days for approval. Once it holds the wave's lock, it asks which units are still its own.
//! 4. The run records the job's results.
//!
//! Only a wave's newest assignment gets past step 3, so applies happen in the order of their assignments.

use std::collections::BTreeSet;

use super::{HeldPlan, Ledger, Pending};
use crate::{
    model::{
        digest::Digest,
        id::{AssignmentId, CommitId, HeldId, UnitId},
        outcome::{Outcome, Status},
        time::Moment,
    },
    repo::{
        affected::{Change, Selection},
        fleet::Fleet,
    },
    rollout::{
        applied::AppliedBy,
        result::{Event, UnitResult, UnreviewedPlan, WaveResults},
    },
};

/// How many commits are remembered for a due unit.
pub const MAX_COMMITS: usize = 300;

#[derive(Clone, PartialEq)]
pub struct SeenCommit {
    pub commit: CommitId,
    /// Counts the commits that the ledger has seen, so a newer one has a higher number.
    pub sequence: u64,
}

#[derive(Clone, PartialEq)]
pub struct WaveTurn {
    /// `None` once a newer commit wants something else of one of its units.
    pub assignment: Option<AssignmentId>,
    /// That of the run's commit.
    pub sequence: u64,
}

/// What is known of the run in which a wave's job worked.
pub struct WaveRun<'a> {
    /// `None` if the job only read.
    pub assignment: Option<AssignmentId>,
    /// The commits whose reviews the run looked for.
    pub commits: &'a BTreeSet<CommitId>,
    pub applied_by: &'a dyn Fn(&UnitId) -> AppliedBy,
    pub held_id: Option<&'a HeldId>,
}

/// A newer commit or run has taken over.
pub struct Superseded;

/// Freezing a cluster need not change its fingerprint, and must still stop a run that waits to apply it.
fn wanted(fleet: &Fleet, id: &UnitId) -> Option<Digest> {
    fleet.units.get(id).map(|unit| if unit.is_frozen() { Digest::default() } else { unit.fingerprint })
}

impl Ledger {
    pub fn sequence(&self) -> u64 {
        self.head.as_ref().map_or(0, |head| head.sequence)
    }

    /// `commit` must not be older than the last one noted. `arrived` are the commits since then.
    pub fn note_commit(
        &mut self,
        fleet: &Fleet,
        commit: &CommitId,
        arrived: &[CommitId],
        due: &Selection,
        now: Moment,
    ) -> SeenCommit {
        let is_new = self.head.as_ref().is_none_or(|head| head.commit != *commit);
        let head = SeenCommit { commit: commit.clone(), sequence: self.sequence() + u64::from(is_new) };
        for id in due.keys() {
            self.units.entry(id.clone()).or_default();
        }
        for (id, record) in &mut self.units {
            let (wanted, old) = (wanted(fleet, id), record.pending.take());
            if old.as_ref().is_none_or(|old| old.wanted != wanted) {
                for turn in self.turns.values_mut() {
                    turn.assignment.take_if(|assignment| record.unfinished.contains(assignment));
                }
            }
            if !due.contains_key(id) {
                record.failure = None;
                continue;
            }
            let mut pending = old.unwrap_or(Pending { wanted, since: now, commits: Vec::new() });
            pending.commits.extend_from_slice(arrived);
            pending.commits.drain(..pending.commits.len().saturating_sub(MAX_COMMITS));
            record.pending = Some(Pending { wanted, ..pending });
        }
        self.drop_unused_records();
        self.head.insert(head).clone()
    }

    /// Drops from each due unit the commits that are known to have left it alone.
    pub fn drop_commits(&mut self, left_alone: impl Fn(&CommitId, &UnitId) -> bool) {
        for (id, pending) in self.units.iter_mut().filter_map(|(id, record)| Some((id, record.pending.as_mut()?))) {
            pending.commits.retain(|commit| !left_alone(commit, id));
        }
    }

    /// Gives `units` to the job of `wave`, in the run for the commit `at`.
    pub fn assign(
        &mut self,
        fleet: &Fleet,
        at: &SeenCommit,
        wave: &str,
        units: &Selection,
        now: Moment,
    ) -> Result<AssignmentId, Superseded> {
        let is_still_wanted = |id: &UnitId| {
            let pending = self.get(id).and_then(|record| record.pending.as_ref());
            pending.is_some_and(|pending| pending.wanted == wanted(fleet, id))
        };
        let is_overtaken = self.turns.get(wave).is_some_and(|turn| turn.sequence > at.sequence);
        if is_overtaken || at.sequence != self.sequence() && !units.keys().all(is_still_wanted) {
            return Err(Superseded);
        }
        let assignment = self.next_assignment();
        self.turns.insert(wave.to_owned(), WaveTurn { assignment: Some(assignment), sequence: at.sequence });
        for (id, selected) in units {
            let commit = Some(&at.commit).filter(|_| selected.change != Change::Removed);
            self.record(id, Event::Started(commit), assignment, now);
        }
        Ok(assignment)
    }

    /// Those of the assignment's `units` that no run has finished since.
    pub fn still_assigned(
        &self,
        wave: &str,
        assignment: AssignmentId,
        units: &Selection,
    ) -> Result<Selection, Superseded> {
        if self.turns.get(wave).and_then(|turn| turn.assignment) != Some(assignment) {
            return Err(Superseded);
        }
        let is_open = |id: &UnitId| self.get(id).is_some_and(|record| record.unfinished.contains(&assignment));
        Ok(units.clone().into_iter().filter(|(id, _)| is_open(id)).collect())
    }

    /// A unit of which the results say nothing stays unfinished, and so stays due.
    pub fn record_wave(&mut self, results: &WaveResults, run: &WaveRun<'_>, now: Moment) {
        let states = results.states_seen.iter().map(|(id, state)| (id, Event::StateSeen(state)));
        let outputs = results.outputs_read.iter().map(|(id, applied)| (id, Event::OutputsRead(applied)));
        states.chain(outputs).for_each(|(id, event)| self.record(id, event, run.assignment.unwrap_or_default(), now));
        if let Some(assignment) = run.assignment {
            results.units.iter().for_each(|result| self.record_result(result, assignment, run, now));
        }
        self.drop_unused_records();
    }

    fn record_result(&mut self, result: &UnitResult, assignment: AssignmentId, run: &WaveRun<'_>, now: Moment) {
        let (id, by) = (&result.outcome.id, (run.applied_by)(&result.outcome.id));
        let Some(record) = self.units.get_mut(id) else { return };
        if !record.unfinished.contains(&assignment) {
            // A later assignment has finished. If a workflow lacks the wave's lock, this apply may have come after it.
            let last_run = record.applied.as_ref().and_then(|applied| applied.by.as_ref()).map(|by| by.run);
            if matches!(result.outcome.status, Status::Applied | Status::Failed) && last_run != Some(by.run) {
                record.unfinished.insert(assignment);
            }
            return;
        }
        if let Some(pending) = record.pending.as_mut().filter(|_| result.is_done()) {
            pending.commits.retain(|commit| !run.commits.contains(commit));
        }
        record.note_end(result, assignment, now);
        if let Some(applied) = record.applied.as_mut().filter(|_| result.is_done()) {
            applied.by = Some(by);
        }
        if let (Some(failure), Some(plan), Some(id)) = (&mut record.failure, &result.unreviewed, run.held_id) {
            let UnreviewedPlan { fingerprint, changes } = plan.clone();
            failure.held_plan = Some(HeldPlan { id: id.clone(), fingerprint, changes });
        }
    }

    /// For the removed units that are decided on without a job.
    pub fn record_decided(&mut self, decided: &[Outcome], now: Moment) {
        for outcome in decided {
            if outcome.has_moved() {
                self.units.remove(&outcome.id);
            } else if let Some(record) = self.units.get_mut(&outcome.id) {
                record.note_end(&outcome.clone().into(), AssignmentId::default(), now);
            }
        }
    }

    fn drop_unused_records(&mut self) {
        self.units.retain(|_, record| record.has_run() || record.pending.is_some());
    }
}
