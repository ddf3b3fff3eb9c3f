//! What the jobs of a wave report, and what the ledger makes of it.
//!
//! The jobs may wait days for approval, and never write the ledger. Each works on a copy, and hands its events over. A
//! job goes on only while its reservation is the wave's newest, and has not been cancelled. A run replaces a reservation
//! only once it has cancelled it, and has then seen that none of its jobs is running. In a workflow of one job, its
//! concurrency group does that work. Applies therefore happen in the order of their reservations.

use std::collections::BTreeMap;

use super::{
    applied::AppliedBy,
    ledger::{Attempt, Ending, Event, HealthCheck, JobsEnd, Ledger, UnitEnd, UnitEvent},
    result::{HeldPlan, UnitResult},
    run::Layout,
    wave::WaveJob,
};
use crate::model::{
    id::{CommitNumber, HeldId, UnitId},
    outcome::{Outcome, Stop},
    reason::Reason,
    secret::{Scrub, Scrubber},
    time::Moment,
};

/// All that one job has to tell.
#[derive(Default)]
pub struct JobResults {
    pub units: Vec<UnitResult>,
    /// Oldest first.
    pub events: Vec<JobEvent>,
    pub health: Option<HealthCheck>,
    /// The job did not take the approval that it was given.
    pub is_declined: bool,
}

#[derive(Clone)]
pub struct JobEvent {
    pub at: Moment,
    pub unit: UnitId,
    pub event: UnitEvent,
    pub attempt: Attempt,
}

/// What is known of one job once all of the wave's jobs have ended.
pub enum JobReport {
    Results(JobResults),
    NeverStarted,
    /// The job left no result, and may have done anything.
    Lost,
}

/// The jobs of one wave, once they have ended.
pub struct EndedJobs<'a> {
    pub job: &'a WaveJob,
    /// By the job's place in the matrix.
    pub reports: &'a [JobReport],
    /// A person has cancelled one of the jobs.
    pub is_cancelled: bool,
    pub layout: Layout,
    pub applied_by: &'a dyn Fn(&UnitId) -> AppliedBy,
    pub held_id: Option<&'a HeldId>,
}

impl JobResults {
    /// Of a job that starts nothing.
    pub fn of_a_refusal(job: &WaveJob, reason: &Reason) -> Self {
        let skipped =
            |id: &UnitId| Outcome::stopped(id.clone(), Stop::Skipped(reason.clone())).into();
        Self {
            units: job.units.keys().map(skipped).collect(),
            is_declined: *reason != Reason::Superseded,
            ..Self::default()
        }
    }

    /// Whether any unit or health check has come to an end.
    pub fn has_progressed(&self) -> bool {
        self.health.is_some() || self.units.iter().any(|unit| Ending::of(unit).is_some())
    }
}

impl Scrub for JobResults {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.units.scrub(scrubber);
        for event in &mut self.events {
            event.event.scrub(scrubber);
        }
    }
}

impl JobReport {
    pub fn results(&self) -> Option<&JobResults> {
        if let Self::Results(results) = self {
            Some(results)
        } else {
            None
        }
    }
}

/// The events by which a job's `copy` of the ledger learns what concerns the job on the `branch`.
pub fn news(job: &WaveJob, copy: &Ledger, branch: &Ledger) -> Vec<Event> {
    // The copy may have an abort of its own, which `on_failure` gave.
    let known = copy
        .commands
        .iter()
        .filter(|command| branch.commands.contains(command))
        .count();
    let commands = branch.commands.iter().skip(known);
    let mut events: Vec<Event> = commands
        .map(|command| Event::Command(command.clone(), Vec::new()))
        .collect();
    for (id, record) in branch
        .units
        .iter()
        .filter(|(id, _)| job.units.contains_key(id))
    {
        for exec in &record.execs {
            let is_known = copy.get(id).is_some_and(|known| known.execs.contains(exec));
            if Some(*exec) > job.reservation && !is_known {
                let attempt = Attempt {
                    reservation: *exec,
                    commit: CommitNumber::NONE,
                };
                events.push(Event::Unit(
                    id.clone(),
                    UnitEvent::ExecStarted(None),
                    attempt,
                ));
            }
        }
    }
    if let Some(reservation) = job.reservation
        && job.is_replaced(branch)
    {
        events.push(Event::Cancelled(reservation));
    }
    events
}

impl EndedJobs<'_> {
    /// The events that end the reservation. Each comes with the time at which it happened.
    pub fn events(&self, ledger: &Ledger, now: Moment) -> Vec<(Moment, Event)> {
        let job = self.job;
        let open_reservation = ledger
            .reservations
            .get(&job.wave)
            .filter(|reservation| job.is_open(ledger) && reservation.is_open());
        let mut events = Vec::new();
        for (index, report) in self.reports.iter().enumerate() {
            let part = job.part(index);
            match (report, open_reservation) {
                (JobReport::Results(results), _) => {
                    self.add_results(&part, results, ledger, now, &mut events)
                }
                (JobReport::NeverStarted, _) => {
                    self.add_results(&part, &JobResults::default(), ledger, now, &mut events)
                }
                (JobReport::Lost, Some(reservation)) => {
                    events.extend(
                        part.units
                            .keys()
                            .map(|id| (now, ledger.may_have_started(reservation, id))),
                    );
                }
                (JobReport::Lost, None) => {}
            }
        }
        if let Some(id) = job.reservation {
            if self.layout == Layout::Matrix && !job.is_replaced(ledger) {
                events.push((
                    now,
                    Event::JobsEnded(job.wave.clone(), self.how_they_ended()),
                ));
            }
            events.push((now, Event::Released(id)));
        }
        events
    }

    /// The commit at which the unit had its last turn, or else was to have it.
    pub fn commit_of(&self, id: &UnitId) -> Option<CommitNumber> {
        let mut events = self
            .reports
            .iter()
            .filter_map(JobReport::results)
            .flat_map(|results| &results.events);
        let end = events.rfind(|job_event| {
            job_event.unit == *id && matches!(job_event.event, UnitEvent::Ended(_))
        });
        end.map(|end| end.attempt.commit)
            .or(self.job.reserved_at.get(id).copied())
    }

    pub fn how_they_ended(&self) -> JobsEnd {
        let is_declined = |report: &JobReport| match report {
            JobReport::Results(results) => results.is_declined,
            JobReport::NeverStarted => true,
            JobReport::Lost => false,
        };
        if self.is_cancelled || self.reports.iter().any(is_declined) {
            JobsEnd::Declined
        } else if self
            .reports
            .iter()
            .any(|report| matches!(report, JobReport::Lost))
        {
            JobsEnd::Lost
        } else {
            JobsEnd::Reported
        }
    }

    fn add_results(
        &self,
        part: &WaveJob,
        results: &JobResults,
        ledger: &Ledger,
        now: Moment,
        events: &mut Vec<(Moment, Event)>,
    ) {
        let reservation = part.reservation.unwrap_or_default();
        let is_open = part.is_open(ledger);
        // The reservation was given up for lost, which marked each of its units as started.
        let is_marked = |id: &UnitId| {
            part.reservation.is_some()
                && ledger
                    .get(id)
                    .is_some_and(|record| record.unfinished.contains_key(&reservation))
        };
        let without_a_commit = Attempt {
            reservation,
            commit: CommitNumber::NONE,
        };
        for id in part.units.keys().filter(|id| is_marked(id)) {
            events.push((
                now,
                Event::Unit(id.clone(), UnitEvent::NotStarted, without_a_commit),
            ));
        }
        let held: BTreeMap<_, _> = results
            .units
            .iter()
            .filter_map(|unit| Some((&unit.outcome.id, unit.unreviewed.as_ref()?)))
            .collect();
        for JobEvent {
            at,
            unit,
            event,
            attempt,
        } in &results.events
        {
            let by = (self.applied_by)(unit);
            let mut event = event.clone();
            let mut attempt = *attempt;
            match &mut event {
                UnitEvent::StateSeen(_) | UnitEvent::OutputsRead(_) => {}
                UnitEvent::Ended(end) if is_open || is_marked(unit) => {
                    if let Some(applied) = &mut end.applied {
                        applied.by = Some(by);
                    }
                    if end.ending == Ending::Held
                        && let Some(plan) = held.get(unit)
                        && let Some(id) = self.held_id
                    {
                        let changes = plan.changes.clone();
                        end.held_plan = Some(HeldPlan {
                            id: id.clone(),
                            fingerprint: plan.fingerprint,
                            changes,
                        });
                    }
                }
                _ if is_open || is_marked(unit) => {}
                // A later reservation has finished. If a workflow lacks the wave's lock, this apply may have come after it.
                UnitEvent::Started(commit)
                    if ledger
                        .applied(unit)
                        .and_then(|last| last.by.as_ref())
                        .is_none_or(|last| last.run != by.run) =>
                {
                    *commit = None;
                    attempt = without_a_commit;
                }
                _ => continue,
            }
            events.push((*at, Event::Unit(unit.clone(), event, attempt)));
        }
        if let Some(check) = &results.health {
            events.push((now, Event::HealthChecked(part.wave.clone(), check.clone())));
        }
    }
}

/// For the removed units that are decided on without running the tool.
pub fn decided_events(ledger: &Ledger, decided: &[Outcome]) -> Vec<Event> {
    let attempt = Attempt {
        reservation: ledger.next_number(),
        commit: ledger.head_number(),
    };
    let ended = |outcome: &Outcome| {
        let end = UnitEnd::of(&outcome.clone().into())?;
        Some(Event::Unit(
            outcome.id.clone(),
            UnitEvent::Ended(end),
            attempt,
        ))
    };
    decided.iter().filter_map(ended).collect()
}
