//! The steps by which one wave is reserved for jobs in Actions.
//!
//! A wave that fits one job gets all of its batches at once, so it asks for approval once. Of a larger one, a run takes
//! only the batch whose turn it is. Its jobs cannot wait for each other, since an approval releases only those that wait
//! at that moment.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{Action, Layout, Reserved};
use crate::{
    model::{
        id::{CommitNumber, ReservationId, RunId, UnitId},
        time::Moment,
    },
    repo::{
        affected::Selection,
        fleet::{Fleet, unit::Unit},
        setup::Environment,
    },
    rollout::{
        gate,
        ledger::{Event, Holder, Ledger, Reservation, due},
        reconcile::{self, BatchLimits, Batching, Decisions, ReadyUnits, ReconcileRequest},
        request::{RunRequest, Trigger},
        split::{self, JobPart},
        wave::{RunState, WaveJob},
    },
};

pub struct Preparer {
    request: RunRequest,
    first_number: ReservationId,
    run: RunId,
    layout: Layout,
    /// The wave's position.
    wave: usize,
    /// Whether the run's workflow has the jobs, variables and secrets that the ledger's head needs.
    pub can_apply_the_head: bool,
    environments: Option<Vec<WaveEnvironment>>,
    other_jobs: Option<OtherJobsSeen>,
    has_cancelled: bool,
    /// For each removed unit that has been decided on, whether it is to be destroyed.
    removals: BTreeMap<UnitId, bool>,
    reserved: Option<WaveJob>,
}

/// A wave's gate, or the environment of its jobs.
pub struct WaveEnvironment {
    pub name: String,
    pub rules: Environment,
    /// Whether someone has approved this run there. It is known only for a workflow of one job.
    pub is_approved: bool,
}

/// The jobs of one wave, in another run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OtherJobs {
    Waiting {
        have_any_run: bool,
    },
    /// Or about to run, or about to be recorded, or not known.
    Running,
    /// Their run is over.
    Over,
}

/// What GitHub said of another run's jobs, and how their reservation stood before GitHub was asked.
#[derive(Clone, Copy)]
struct OtherJobsSeen {
    run: u64,
    reservation: ReservationId,
    was_cancelled: bool,
    jobs: OtherJobs,
}

pub enum RunRefusal {
    /// A newer commit has changed the waves or the workflow, and no later run starts by itself.
    WorkflowChanged,
    /// A run that names units or gives consent cannot leave its work to this other run.
    WaveIsBeingApplied(u64),
    /// One job cannot wait half-way for the reviewers of this environment.
    NotApproved(String),
}

/// What the wave's jobs could be given now.
struct Prospect {
    job: WaveJob,
    /// Whether a later wave has anything to do.
    is_more_ahead: bool,
}

impl Preparer {
    pub fn new(state: &RunState, run: RunId, layout: Layout, wave: usize) -> Self {
        Self {
            request: state.request.clone(),
            first_number: state.first_number,
            run,
            layout,
            wave,
            can_apply_the_head: true,
            environments: None,
            other_jobs: None,
            has_cancelled: false,
            removals: BTreeMap::new(),
            reserved: None,
        }
    }

    pub fn note_environments(&mut self, environments: Vec<WaveEnvironment>) {
        self.environments = Some(environments);
    }

    /// `ledger` is the one that was read before GitHub was asked.
    pub fn note_other_jobs(&mut self, ledger: &Ledger, run: u64, wave: &str, jobs: OtherJobs) {
        let reservation = ledger.reservations.get(wave);
        self.other_jobs = reservation.map(|other| OtherJobsSeen {
            run,
            reservation: other.id,
            was_cancelled: other.is_cancelled,
            jobs,
        });
    }

    pub fn note_cancelled(&mut self) {
        self.has_cancelled = true;
    }

    pub fn note_removals(&mut self, asked: &Selection, to_destroy: &[UnitId]) {
        self.removals
            .extend(asked.keys().map(|id| (id.clone(), to_destroy.contains(id))));
    }

    pub fn note_reserved(&mut self, reserved: Reserved) {
        if let Reserved::Job(job) = reserved {
            self.reserved = Some(job);
        }
    }

    pub(super) fn next(&self, head: &Fleet, ledger: &Ledger, now: Moment) -> Action {
        if let Some(job) = &self.reserved {
            return Action::HandOver(Some(job.clone()));
        }
        if !self.can_apply_the_head {
            return match self.layout {
                // The next run has the workflow for that commit.
                Layout::Matrix => Action::HandOver(None),
                Layout::OneJob => Action::Refuse(RunRefusal::WorkflowChanged),
            };
        }
        if let Some(action) = self.take_over(head, ledger, now) {
            return action;
        }
        let Prospect {
            mut job,
            is_more_ahead,
        } = self.prospect(head, ledger, None, now);
        job.retain(|id| self.removals.get(id) != Some(&false));
        if job.units.is_empty() {
            let has_work = is_more_ahead || job.checks_health || !self.removals.is_empty();
            return Action::HandOver(has_work.then_some(job));
        }
        let Some(environments) = &self.environments else {
            return Action::CheckEnvironments;
        };
        let mut undecided = job.units.clone();
        undecided.retain(|id, _| !head.units.contains_key(id));
        if undecided.keys().any(|id| !self.removals.contains_key(id)) {
            return Action::DecideRemovals(undecided);
        }
        let is_waiting = |environment: &&WaveEnvironment| {
            environment.rules.has_reviewers() && !environment.is_approved
        };
        if self.layout == Layout::OneJob
            && let Some(environment) = environments.iter().find(is_waiting)
        {
            return Action::Refuse(RunRefusal::NotApproved(environment.name.clone()));
        }
        self.reserve(head, ledger, job, environments)
    }

    /// Takes the wave from a run that still waits for its reviewers, so that they are asked once, for all that is due.
    /// If the other run is applying, it keeps the wave, and starts the next run when it is done.
    fn take_over(&self, head: &Fleet, ledger: &Ledger, now: Moment) -> Option<Action> {
        let wave = &head.config.waves[self.wave].name;
        let Some(other) = ledger
            .reservations
            .get(wave)
            .filter(|other| other.is_open())
        else {
            let seen = self.other_jobs?;
            let is_left_waiting =
                seen.was_cancelled && matches!(seen.jobs, OtherJobs::Waiting { .. });
            return (is_left_waiting && !self.has_cancelled).then_some(Action::CancelRun(seen.run));
        };
        if self.layout != Layout::Matrix || self.request.origin.trigger == Trigger::WakeUp {
            return None;
        }
        let run = other.run()?;
        let job = self.prospect(head, ledger, Some(other.id), now).job;
        let is_plain = self.request.is_plain();
        let has_more = !job.units.is_empty()
            && (!is_plain || other.is_cancelled || !job.adds_nothing_to(other, ledger));
        // After a revert or an abort, its reviewers would be asked to approve nothing.
        let is_pointless = || {
            let due = due::units(head, ledger, |_| true);
            let is_aborted = |(id, commit): (&UnitId, &CommitNumber)| {
                ledger
                    .get(id)
                    .is_some_and(|record| ledger.abort_since(other.id, record, *commit).is_some())
            };
            is_plain
                && (other.units.keys().all(|id| !due.contains_key(id))
                    || other.units.iter().any(is_aborted))
        };
        if !has_more && !is_pointless() {
            return None;
        }
        let record = |what: &str, events| {
            Some(Action::Record(
                format!("{what} wave {wave} of run {run}"),
                events,
            ))
        };
        // A job that starts after the cancellation reads it, and does nothing. So only what GitHub says after the
        // cancellation is final.
        let seen = self.other_jobs.filter(|seen| {
            seen.reservation == other.id && seen.was_cancelled == other.is_cancelled
        });
        match seen.map(|seen| seen.jobs) {
            None => Some(Action::LookAtRun(run)),
            Some(OtherJobs::Over) => record("End", ledger.abandoning(other)),
            Some(OtherJobs::Running) => {
                (!is_plain).then_some(Action::Refuse(RunRefusal::WaveIsBeingApplied(run)))
            }
            Some(OtherJobs::Waiting { have_any_run: true }) if other.is_cancelled => {
                record("Take over", ledger.abandoning(other))
            }
            Some(OtherJobs::Waiting { .. }) if other.is_cancelled => {
                record("Take over", vec![Event::Released(other.id)])
            }
            Some(OtherJobs::Waiting { .. }) => match &self.environments {
                None => Some(Action::CheckEnvironments),
                // A new job would wait from the start again, and with frequent merges for ever.
                Some(all)
                    if is_plain
                        && all
                            .iter()
                            .any(|environment| environment.rules.wait_minutes > 0) =>
                {
                    None
                }
                Some(_) => record("Cancel", vec![Event::Cancelled(other.id)]),
            },
        }
    }

    fn prospect(
        &self,
        head: &Fleet,
        ledger: &Ledger,
        ignored_reservation: Option<ReservationId>,
        now: Moment,
    ) -> Prospect {
        let named = self.request.named(head, ledger);
        let request = self
            .request
            .to_reconcile(ledger, named.as_ref(), self.first_number);
        let decide = |batching| {
            reconcile::reconcile(
                head,
                ledger,
                ReconcileRequest {
                    batching,
                    ignored_reservation,
                    ..request
                },
                now,
            )
        };
        let wave = &head.config.waves[self.wave];
        let mut job = WaveJob::new(wave, self.run);
        if self.layout == Layout::OneJob {
            let whole = decide(Batching::LeftToTheJob);
            job.add(self.of_the_wave(whole.all_ready()));
            return Prospect {
                job,
                is_more_ahead: self.is_more_ahead(head, ledger, &whole),
            };
        }

        job.parts = vec![JobPart::default()];
        let batch = decide(Batching::OneAtATime);
        let is_more_ahead = self.is_more_ahead(head, ledger, &batch);
        job.checks_health = batch.health_checks.contains(&self.wave);
        if job.checks_health || self.of_the_wave(batch.all_ready()).next().is_none() {
            return Prospect { job, is_more_ahead };
        }
        let units_of = |decisions: &Decisions| -> Vec<&Unit> {
            let ids = self
                .of_the_wave(decisions.ready.iter())
                .flat_map(|ready| ready.units.keys());
            ids.filter_map(|id| head.units.get(id)).collect()
        };
        let whole = decide(Batching::LeftToTheJob);
        if split::fits_one_job(wave, &units_of(&whole)) {
            job.add(self.of_the_wave(whole.all_ready()));
        } else if units_of(&batch).is_empty() {
            job.add(self.of_the_wave(batch.removals.iter()));
        } else {
            job.parts = split::over_apply_jobs(head, wave, &units_of(&batch));
            let mut limits = BatchLimits {
                max_failures: wave.max_failures,
                ..BatchLimits::default()
            };
            for ready in self.of_the_wave(batch.ready.iter()) {
                limits.max_failures = limits.max_failures.min(ready.limits.max_failures);
                limits
                    .only_if_empty
                    .extend(ready.limits.only_if_empty.iter().cloned());
            }
            job.shared_batch = Some(limits);
            job.add(self.of_the_wave(batch.ready.iter()));
            let taken: BTreeSet<UnitId> = job
                .parts
                .iter()
                .flat_map(|part| part.units.clone())
                .collect();
            job.retain(|id| taken.contains(id));
        }
        Prospect { job, is_more_ahead }
    }

    fn of_the_wave<'r>(
        &self,
        ready: impl Iterator<Item = &'r ReadyUnits>,
    ) -> impl Iterator<Item = &'r ReadyUnits> {
        ready.filter(|ready| ready.wave == self.wave)
    }

    fn is_more_ahead(&self, head: &Fleet, ledger: &Ledger, decisions: &Decisions) -> bool {
        let mut waves = decisions
            .all_ready()
            .map(|ready| ready.wave)
            .chain(decisions.health_checks.iter().copied())
            .collect_vec();
        // Nothing is ready in a wave that another run has, and yet this run may take it over.
        if self.request.origin.trigger != Trigger::WakeUp {
            waves.extend(
                ledger
                    .open_reservations()
                    .filter_map(|(wave, _)| head.config.position_of(wave)),
            );
        }
        waves.into_iter().any(|wave| wave > self.wave)
    }

    fn reserve(
        &self,
        head: &Fleet,
        ledger: &Ledger,
        mut job: WaveJob,
        environments: &[WaveEnvironment],
    ) -> Action {
        let wave = &head.config.waves[self.wave];
        let id = ledger.next_number();
        job.reservation = Some(id);
        job.commits = gate::commits_of(&job, head, ledger);
        let by_hand = gate::request_of(&job, ledger);
        job.only_for = if by_hand.is_some()
            && !self.request.allow_destroy
            && self.request.resources.is_empty()
        {
            by_hand
        } else if self.request.is_plain() {
            None
        } else {
            Some(self.first_number)
        };
        let is_asked = |environment: &&WaveEnvironment| {
            let is_passed =
                wave.gate.as_ref() == Some(&environment.name) && gate::is_passed(&job, ledger);
            self.layout == Layout::Matrix && environment.rules.has_reviewers() && !is_passed
        };
        let asked = environments.iter().filter(is_asked).collect_vec();
        let people = gate::may_not_approve(&job, &self.request.origin, ledger);
        for environment in &asked {
            if environment.rules.prevents_self_review && !people.is_empty() {
                job.may_not_approve
                    .insert(environment.name.clone(), people.clone());
            }
        }
        let sees_to_the_rest = self.layout == Layout::Matrix || self.request.only.is_empty();
        let reservation = Reservation {
            id,
            units: job.reserved_at.clone(),
            holder: Holder::Jobs(sees_to_the_rest.then_some(self.run.run)),
            awaits: asked.first().map(|environment| environment.name.clone()),
            is_cancelled: false,
        };
        let events = vec![Event::Reserved(wave.name.clone(), reservation)];
        Action::Reserve(
            format!("Begin wave {}", wave.name),
            events,
            Reserved::Job(job),
        )
    }
}
