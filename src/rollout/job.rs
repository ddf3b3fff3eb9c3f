//! An assignment that goes to jobs in Actions, from its making to its results.
//!
//! The jobs may wait days for approval, and never write the ledger. So their units count as begun from the start. A job
//! goes on only while its assignment is the wave's newest, and has not been withdrawn. A run replaces an assignment only
//! once it has withdrawn it, and has then seen that none of its jobs is running. In a workflow of one job, its
//! concurrency group does that work. Applies therefore happen in the order of their assignments.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    allowed,
    applied::{Applied, AppliedBy},
    ledger::{Attempt, Ending, Ledger, LedgerEvent, WaveAssignment},
    reconcile::Offer,
    result::{Event, HealthResult, HeldPlan, UnitResult, WaveResults},
    wave::WaveJob,
};
use crate::{
    model::{
        id::{CommitNumber, HeldId, UnitId},
        outcome::{Outcome, Status, Stop},
        reason::Reason,
        time::Moment,
    },
    plan::review::ReviewedChanges,
    repo::{
        affected::{SelectedAs, Selection},
        fleet::Fleet,
    },
};

/// What is known of the run in which a wave's job worked.
pub struct WaveRun<'a> {
    pub applied_by: &'a dyn Fn(&UnitId) -> AppliedBy,
    pub held_id: Option<&'a HeldId>,
}

/// What a job has to do when it starts.
pub struct Start {
    pub units: Selection,
    pub assigned_at: BTreeMap<UnitId, CommitNumber>,
}

impl WaveJob {
    /// `standing` is the assignment that was set aside. It is put back and this job is emptied, if the job would add
    /// nothing to it: its reviewers need not be asked twice, and its run goes on to the later waves. A run that names
    /// units or gives consent is not `is_plain`, and always adds something. `run` is as in `WaveAssignment`.
    pub fn assign_unless_covered(
        &mut self,
        ledger: &mut Ledger,
        standing: Option<WaveAssignment>,
        is_plain: bool,
        run: Option<u64>,
        now: Moment,
    ) {
        match standing {
            Some(standing) if self.units.is_empty() || is_plain && self.adds_nothing_to(&standing, ledger) => {
                ledger.assignments.insert(self.wave.clone(), standing);
                (self.units, self.wanted, self.assigned_at) = Default::default();
            }
            _ if self.units.is_empty() => {}
            _ => self.assign(ledger, run, now),
        }
    }

    /// Whether `standing` already has all of these units, with all the changes that this job would bring them.
    pub fn adds_nothing_to(&self, standing: &WaveAssignment, ledger: &Ledger) -> bool {
        self.assigned_at.iter().all(|(id, at)| {
            let record = ledger.get(id).filter(|_| standing.units.contains(id));
            let theirs = record.and_then(|record| Some((record, record.unfinished.get(&standing.id)?)));
            theirs.is_some_and(|(record, theirs)| {
                record.pending().all(|own| own.sequence <= *theirs || own.sequence > *at)
            })
        })
    }

    fn assign(&mut self, ledger: &mut Ledger, run: Option<u64>, now: Moment) {
        let assignment = *self.assignment.insert(ledger.next_assignment());
        ledger
            .record(LedgerEvent::Assigned { wave: &self.wave, units: self.units.keys().cloned().collect(), run }, now);
        for (id, sequence) in &self.assigned_at {
            let is_removed = self.units.get(id).is_some_and(|selected| selected.change == SelectedAs::Removed);
            let commit = ledger.commit(*sequence).and_then(|seen| seen.commit.clone()).filter(|_| !is_removed);
            ledger.record(
                LedgerEvent::Unit(id, Event::Started(commit.as_ref()), Attempt { assignment, sequence: *sequence }),
                now,
            );
        }
    }

    pub fn is_superseded(&self, ledger: &Ledger) -> bool {
        let newest = ledger.assignments.get(&self.wave).filter(|own| !own.is_withdrawn);
        self.assignment.is_some() && newest.map(|own| own.id) != self.assignment
    }

    pub fn is_standing(&self, ledger: &Ledger) -> bool {
        ledger.standing().any(|(_, own)| Some(own.id) == self.assignment)
    }

    /// Whether results that come late are still news. Its assignment may have been ended for want of them.
    pub fn awaits_results(&self, ledger: &Ledger) -> bool {
        let mut ends = self.units.keys().filter_map(|id| ledger.get(id)?.last_end);
        self.is_standing(ledger)
            || self.assignment.is_some()
                && !self.is_superseded(ledger)
                && !ends.any(|end| Some(end.attempt.assignment) == self.assignment)
    }

    /// Makes `ledger`, the job's own copy, ready for the job to call `reconcile` on.
    pub fn start(&self, ledger: &mut Ledger, now: Moment) -> Start {
        let (assignment, head) = (self.assignment.unwrap_or_default(), ledger.head_sequence());
        let (mut units, mut assigned_at) = (Selection::new(), BTreeMap::new());
        for (id, selected) in &self.units {
            let Some(record) = ledger.units.get_mut(id).filter(|own| own.unfinished.contains_key(&assignment)) else {
                continue;
            };
            let at = self.assigned_at.get(id).copied().unwrap_or(head);
            assigned_at.insert(id.clone(), if record.pending().all(|own| own.sequence <= at) { head } else { at });
            if selected.change != SelectedAs::Removed {
                // `prepare` marked this unit as started, in case the job died. The job has not touched it yet.
                record.unfinished.remove(&assignment);
            }
            units.insert(id.clone(), selected.clone());
        }
        ledger.record(LedgerEvent::AssignmentOver(assignment), now);
        // A unit whose change has been reverted since is not to be applied for its own sake.
        let is_asked_for = |id: &UnitId| {
            ledger
                .get(id)
                .is_some_and(|record| record.pending().all(|own| own.sequence <= assigned_at[id] && !own.is_undone))
        };
        let requested: Selection = units.clone().into_iter().filter(|(id, _)| is_asked_for(id)).collect();
        ledger.record(LedgerEvent::Requested(&requested), now);
        Start { units, assigned_at }
    }

    /// `reviewed` is for the commits that the units were assigned at. A batch may stop short of those, and the reviews of
    /// the commits that it leaves out must not cover it.
    pub fn reviews_for(
        &self,
        offer: &Offer,
        reviewed: &BTreeMap<UnitId, ReviewedChanges>,
        head: &Fleet,
        ledger: &Ledger,
        accepted: Option<&HeldId>,
    ) -> BTreeMap<UnitId, ReviewedChanges> {
        let own = |id: &UnitId| match self.assigned_at.get(id).is_some_and(|at| offer.sequence < *at) {
            true => Some(allowed::changes(head, ledger, id, offer.sequence, accepted)),
            false => reviewed.get(id).cloned(),
        };
        offer.units.keys().filter_map(|id| Some((id.clone(), own(id)?))).collect()
    }

    /// What a job that starts nothing reports.
    pub fn left(&self, ledger: &Ledger, cause: &Reason) -> WaveResults {
        let skipped = |id: &UnitId| Outcome::stopped(id.clone(), Stop::Skipped(cause.clone())).into();
        self.results(ledger, ledger, self.units.keys().map(skipped).collect())
    }

    /// What the job reports. `before` and `after` are its own copy of the ledger.
    pub fn results(&self, before: &Ledger, after: &Ledger, mut units: Vec<UnitResult>) -> WaveResults {
        let done: BTreeSet<_> =
            units.iter().filter(|unit| unit.is_done()).map(|unit| unit.outcome.id.clone()).collect();
        let mut results = WaveResults::default();
        for (id, old, new) in after.units.iter().filter_map(|(id, new)| Some((id, before.get(id)?, new))) {
            let is_gone = done.contains(id) && new.applied.is_none();
            if new.state != old.state && !is_gone {
                results.states_seen.insert(id.clone(), new.state.clone());
            }
            if new.applied != old.applied && !done.contains(id) && new.fingerprint() == old.fingerprint() {
                results.outputs_read.extend(new.applied.clone().map(|applied| (id.clone(), applied)));
            }
            if let Some(end) = new.last_end.filter(|_| new.last_end != old.last_end) {
                results
                    .sequences
                    .insert(id.clone(), if done.contains(id) { new.applied_sequence } else { end.attempt.sequence });
            }
        }
        let is_left = |unit: &&UnitResult| {
            let begun = |ledger: &Ledger| {
                ledger.get(&unit.outcome.id).and_then(|record| record.unfinished.keys().next_back().copied())
            };
            unit.outcome.status == Status::Skipped && Ending::of(unit).is_none() && begun(after) <= begun(before)
        };
        results.not_started = units.iter().filter(is_left).map(|unit| unit.outcome.id.clone()).collect();
        units.iter_mut().flat_map(|unit| &mut unit.applied).for_each(Applied::drop_consumed_values);
        WaveResults { units, ..results }
    }

    /// Ends the assignment. A unit of which the results say nothing stays unfinished, and so stays due.
    pub fn record(&self, ledger: &mut Ledger, results: &WaveResults, run: &WaveRun<'_>, now: Moment) {
        let states = results.states_seen.iter().map(|(id, state)| (id, Event::StateSeen(state)));
        let outputs = results.outputs_read.iter().map(|(id, applied)| (id, Event::OutputsRead(applied)));
        states
            .chain(outputs)
            .for_each(|(id, event)| ledger.record(LedgerEvent::Unit(id, event, Attempt::default()), now));
        if let Some(HealthResult { started_at, has_passed }) = results.health {
            ledger.record(LedgerEvent::HealthChecked { wave: &self.wave, started_at, has_passed }, now);
        }
        let Some(assignment) = self.assignment else { return };
        for result in &results.units {
            let (id, by) = (&result.outcome.id, (run.applied_by)(&result.outcome.id));
            let claimed = ledger.get(id).and_then(|record| record.unfinished.get(&assignment)).copied();
            let sequence =
                results.sequences.get(id).or(self.assigned_at.get(id)).copied().or(claimed).unwrap_or_default();
            let last_run = ledger.applied(id).and_then(|applied| applied.by.as_ref()).map(|by| by.run);
            let mut tell = |event| ledger.record(LedgerEvent::Unit(id, event, Attempt { assignment, sequence }), now);
            let mut result = result.clone();
            if claimed.is_none() {
                // A later assignment has finished. If a workflow lacks the wave's lock, this apply may have come after it.
                if matches!(result.outcome.status, Status::Applied | Status::Failed)
                    && last_run.is_some_and(|last| last != by.run)
                {
                    tell(Event::Started(None));
                }
            } else if results.not_started.contains(id) {
                tell(Event::NotStarted);
            } else {
                result.applied.iter_mut().for_each(|applied| applied.by = Some(by.clone()));
                let held = result.unreviewed.take().zip(run.held_id);
                result.held_plan = held.map(|(plan, id)| HeldPlan {
                    id: id.clone(),
                    fingerprint: plan.fingerprint,
                    changes: plan.changes,
                });
                tell(Event::Ended(&result));
            }
        }
        ledger.record(LedgerEvent::AssignmentOver(assignment), now);
    }
}

/// For the removed units that are decided on without a job.
pub fn record_decided(ledger: &mut Ledger, decided: &[Outcome], now: Moment) {
    let attempt = Attempt { assignment: ledger.next_assignment(), sequence: ledger.head_sequence() };
    for outcome in decided {
        ledger.record(LedgerEvent::Unit(&outcome.id, Event::Ended(&outcome.clone().into()), attempt), now);
    }
}
