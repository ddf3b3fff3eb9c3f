//! The steps of a process that runs the tool.

use std::{collections::BTreeMap, time::Duration};

use super::{Action, Finish, Layout, News, Reserved, upkeep};
use crate::{
    model::{
        id::{CommitNumber, ReservationId, UnitId},
        outcome::Outcome,
        reason::Reason,
        time::Moment,
    },
    repo::{affected::Selection, fleet::Fleet},
    rollout::{
        failures::FailureCount,
        ledger::{Attempt, Event, Holder, Ledger, Reservation},
        reconcile::{self, Batching, Decisions, Failures, ReadyUnits, ReconcileRequest},
        wave::{RunState, WaveJob},
    },
};

pub struct Applier {
    /// `None` stands for all that is due.
    named: Option<Selection>,
    /// Whether a person chose those units.
    pub names_units: bool,
    /// The reservations from this number on are the run's.
    pub first_number: ReservationId,
    failures: Failures,
    /// The ledger's head when the run began. Its files are the ones that the run has.
    head: CommitNumber,
    place: ApplierPlace,
    batch: BatchState,
    pub news: News,
}

enum ApplierPlace {
    /// The applier reserves each batch for itself.
    Laptop {
        holder: Holder,
        waits_out_soaks: bool,
    },
    /// All of the job's batches are reserved already.
    Job(Box<JobLimits>),
}

/// What stops a job from starting further units.
struct JobLimits {
    job: WaveJob,
    layout: Layout,
    deadline: Option<Moment>,
    started: BTreeMap<UnitId, Moment>,
    /// The longest that a unit has taken so far. Nothing else tells how long the next unit will take.
    slowest: Duration,
    failures: FailureCount,
    /// How many clusters have failed in the other jobs of a shared batch.
    failed_elsewhere: usize,
}

enum BatchState {
    None,
    Reserved(ReservationId, ReadyUnits),
    Applied(ReservationId, ReadyUnits),
}

impl Applier {
    pub fn on_a_laptop(
        ledger: &Ledger,
        named: Option<Selection>,
        names_units: bool,
        holder: Holder,
        waits_out_soaks: bool,
    ) -> Self {
        Self {
            named,
            names_units,
            first_number: ledger.next_number(),
            failures: Failures::Retry,
            head: ledger.head_number(),
            place: ApplierPlace::Laptop {
                holder,
                waits_out_soaks,
            },
            batch: BatchState::None,
            news: News::default(),
        }
    }

    /// It tries nothing again that has failed.
    pub fn for_a_forecast(ledger: &Ledger) -> Self {
        Self {
            failures: Failures::Leave,
            ..Self::on_a_laptop(ledger, None, false, Holder::Process, false)
        }
    }

    pub fn in_a_job(
        head: &Fleet,
        ledger: &Ledger,
        state: &RunState,
        job: &WaveJob,
        layout: Layout,
        deadline: Option<Moment>,
    ) -> Self {
        let max_failures = job
            .shared_batch
            .as_ref()
            .and_then(|limits| limits.max_failures);
        let limits = JobLimits {
            job: job.clone(),
            layout,
            deadline,
            started: BTreeMap::new(),
            slowest: Duration::ZERO,
            failures: FailureCount::new(
                max_failures,
                job.units.keys().filter_map(|id| head.units.get(id)),
            ),
            failed_elsewhere: 0,
        };
        Self {
            named: Some(job.units.clone()),
            names_units: !state.request.only.is_empty(),
            first_number: state.first_number,
            failures: state.request.origin.failures(),
            head: ledger.head_number(),
            place: ApplierPlace::Job(Box::new(limits)),
            batch: BatchState::None,
            news: News::default(),
        }
    }

    fn job_limits(&mut self) -> Option<&mut JobLimits> {
        if let ApplierPlace::Job(limits) = &mut self.place {
            Some(limits)
        } else {
            None
        }
    }

    pub fn note_reserved(&mut self, reserved: Reserved) {
        if let Reserved::Batch(id, ready) = reserved {
            self.batch = BatchState::Reserved(id, ready);
        }
    }

    /// How many clusters have failed in this job. `None` if the other jobs of its batch need not know.
    pub fn failures_to_share(&self) -> Option<usize> {
        let ApplierPlace::Job(limits) = &self.place else {
            return None;
        };
        let has_a_budget = limits.job.shared_batch.as_ref()?.max_failures.is_some();
        let failures = limits.failures.failures();
        (has_a_budget || failures > 0).then_some(failures)
    }

    /// `None` if the count could not be learned.
    pub fn note_failures_elsewhere(&mut self, count: Option<usize>) {
        match (self.job_limits(), count) {
            (Some(limits), Some(count)) => limits.failed_elsewhere = count,
            _ => self.news.stop_for(Reason::FailuresUnknown),
        }
    }

    pub fn note_applied(&mut self, attempt: Attempt, ready: ReadyUnits) {
        self.batch = BatchState::Applied(attempt.reservation, ready);
    }

    pub fn note_waited(&mut self) {
        self.batch = BatchState::None;
    }

    /// Call this when `may_start` has let the unit through.
    pub fn note_start(&mut self, id: &UnitId, now: Moment) {
        if let Some(limits) = self.job_limits() {
            limits.started.entry(id.clone()).or_insert(now);
        }
    }

    pub fn note_end(&mut self, head: &Fleet, outcome: &Outcome, now: Moment) {
        let Some(limits) = self.job_limits() else {
            return;
        };
        if let Some(started) = limits.started.remove(&outcome.id) {
            limits.slowest = limits
                .slowest
                .max(Duration::from_secs(now.0.saturating_sub(started.0)));
        }
        if let Some(unit) = head.units.get(&outcome.id) {
            limits.failures.note_end(unit, outcome.status);
        }
    }

    pub(super) fn next(&self, head: &Fleet, ledger: &Ledger, now: Moment) -> Action {
        if let Some(action) = self.go_on_with_the_batch(head, ledger) {
            return action;
        }
        let stop = self.stop(ledger);
        // A newer commit's changes would pass for done, if they were held against this fleet.
        if ledger.head_number() == self.head
            && let Some(action) = upkeep(head, ledger, now)
        {
            return action;
        }
        let decisions = reconcile::reconcile(head, ledger, self.request(), now);
        if stop.is_some() {
            return Action::Finish(Finish { decisions, stop });
        }
        // A job that applies lacks the identity for a health check.
        if matches!(self.place, ApplierPlace::Laptop { .. })
            && let Some(wave) = decisions.health_checks.first()
        {
            return Action::CheckHealth(*wave);
        }
        let Some(ready) = decisions.all_ready().next().cloned() else {
            return self.wait_or_finish(head, decisions, now);
        };
        // A worker refuses only what `reconcile` then refuses too. A mistake in that must not become a loop.
        if matches!(&self.batch, BatchState::Applied(_, last) if *last == ready) {
            return Action::Finish(Finish {
                decisions,
                stop: None,
            });
        }
        match &self.place {
            ApplierPlace::Laptop { holder, .. } => reserve(head, ledger, holder, ready),
            ApplierPlace::Job(limits) => match limits.stop(now) {
                Some(stop) => Action::Finish(Finish {
                    decisions,
                    stop: Some(stop),
                }),
                None => {
                    let reservation = limits.job.reservation.unwrap_or_default();
                    Action::Apply(
                        Attempt {
                            reservation,
                            commit: ready.commit,
                        },
                        ready,
                    )
                }
            },
        }
    }

    fn go_on_with_the_batch(&self, head: &Fleet, ledger: &Ledger) -> Option<Action> {
        match &self.batch {
            BatchState::Reserved(id, ready) => Some(Action::Apply(
                Attempt {
                    reservation: *id,
                    commit: ready.commit,
                },
                ready.clone(),
            )),
            BatchState::Applied(id, ready)
                if matches!(self.place, ApplierPlace::Laptop { .. }) && is_open(ledger, *id) =>
            {
                let wave = &head.config.waves[ready.wave].name;
                Some(Action::Record(
                    format!("End wave {wave}"),
                    vec![Event::Released(*id)],
                ))
            }
            _ => None,
        }
    }

    fn wait_or_finish(&self, head: &Fleet, decisions: Decisions, now: Moment) -> Action {
        let waits_out = |(until, wave): &(Moment, &str)| match &self.place {
            ApplierPlace::Laptop {
                waits_out_soaks, ..
            } => *waits_out_soaks,
            // One job has nothing that would go on after it.
            ApplierPlace::Job(limits) => {
                limits.layout == Layout::OneJob
                    || head.config.has_a_short_soak(wave) && limits.has_time_after(*until.max(&now))
            }
        };
        match decisions.next_soak().filter(waits_out) {
            Some((until, wave)) => Action::Wait(wave.to_owned(), until),
            None => Action::Finish(Finish {
                decisions,
                stop: None,
            }),
        }
    }

    fn request(&self) -> ReconcileRequest<'_> {
        let job = if let ApplierPlace::Job(limits) = &self.place {
            Some(&limits.job)
        } else {
            None
        };
        ReconcileRequest {
            named: self.named.as_ref(),
            names_units: self.names_units,
            first_number: self.first_number,
            failures: self.failures,
            batching: job
                .and_then(|job| job.shared_batch.as_ref())
                .map_or(Batching::OneAtATime, Batching::Shared),
            ignored_reservation: job.and_then(|job| job.reservation),
            ceilings: job.map(|job| &job.reserved_at),
            newer: self.news.newer.as_deref(),
        }
    }

    fn stop(&self, ledger: &Ledger) -> Option<Reason> {
        let has_lost_its_wave = match (&self.place, &self.batch) {
            (ApplierPlace::Job(limits), _) => limits.job.is_replaced(ledger),
            (_, BatchState::Reserved(id, _)) => !is_open(ledger, *id),
            _ => false,
        };
        if let Some(stop) = &self.news.stop {
            return Some(stop.clone());
        }
        let is_replaced = has_lost_its_wave || ledger.head_number() != self.head;
        is_replaced.then_some(Reason::Superseded)
    }
}

/// Why a unit of the batch that is being applied may not start. A worker asks before each plan, and again before each
/// apply.
pub fn may_start(
    head: &Fleet,
    ledger: &Ledger,
    applier: &Applier,
    id: &UnitId,
    commit: CommitNumber,
    now: Moment,
) -> Result<(), Reason> {
    if let Some(stop) = applier.stop(ledger) {
        return Err(stop);
    }
    if let ApplierPlace::Job(limits) = &applier.place {
        // The time of a unit that has been planned was allowed for then.
        let is_planned = limits.started.contains_key(id);
        let stop = if is_planned {
            limits.over_budget()
        } else {
            limits.stop(now)
        };
        if let Some(stop) = stop {
            return Err(stop);
        }
    }
    match reconcile::veto(head, ledger, applier.news.newer.as_deref(), id, commit, now) {
        Some(reason) => Err(reason),
        None => Ok(()),
    }
}

impl JobLimits {
    fn stop(&self, now: Moment) -> Option<Reason> {
        if self.has_time_after(now) {
            return self.over_budget();
        }
        Some(match self.layout {
            Layout::Matrix => Reason::OutOfTime,
            // No later run starts by itself, so this one must fail.
            Layout::OneJob => Reason::Interrupted,
        })
    }

    /// A job that has the wave to itself learns this from `reconcile`, before each batch.
    fn over_budget(&self) -> Option<Reason> {
        let is_over =
            self.job.shared_batch.is_some() && self.failures.is_stopped(self.failed_elsewhere);
        is_over.then(|| Reason::BatchStopped(self.job.wave.clone()))
    }

    /// Whether a unit that starts at `start` can be expected to finish.
    fn has_time_after(&self, start: Moment) -> bool {
        self.deadline
            .is_none_or(|deadline| start.plus(self.slowest.mul_f32(1.5)) < deadline)
    }
}

fn is_open(ledger: &Ledger, id: ReservationId) -> bool {
    ledger
        .open_reservations()
        .any(|(_, reservation)| reservation.id == id)
}

fn reserve(head: &Fleet, ledger: &Ledger, holder: &Holder, ready: ReadyUnits) -> Action {
    let wave = &head.config.waves[ready.wave].name;
    let id = ledger.next_number();
    let units = ready
        .units
        .keys()
        .map(|unit| (unit.clone(), ready.commit))
        .collect();
    let reservation = Reservation {
        id,
        units,
        holder: holder.clone(),
        awaits: None,
        is_cancelled: false,
    };
    Action::Reserve(
        format!("Begin wave {wave}"),
        vec![Event::Reserved(wave.clone(), reservation)],
        Reserved::Batch(id, ready),
    )
}
