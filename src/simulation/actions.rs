//! Runs in GitHub Actions. They overlap, wait for reviewers, take waves from each other, and lose jobs.

use std::{mem, sync::Arc};

use itertools::Itertools;

use super::{
    Guarantee,
    operator::{RunKind, SimulatedDriver, Simulation},
    process::Process,
    repository::{HOUR, PROD, WAVES, commit_id, index_of},
    tool,
    world::Knowledge,
};
use crate::{
    formats::artifacts::held_id,
    model::{
        id::{PullNumber, RunId},
        time::Moment,
    },
    plan::review::Review,
    repo::setup::Environment,
    rollout::{
        applied::AppliedBy,
        gate,
        job::{self, EndedJobs, JobReport, JobResults},
        ledger::{Event, Ledger},
        request::{RequestKind, RunOrigin, RunRequest, Trigger},
        reviews::{Merge, Reviews},
        run::{
            self, Action, Applier, Closer, Layout, OtherJobs, Preparer, Run, WaveEnvironment,
            takeover,
        },
        wave::{RunState, WaveJob},
    },
};

pub struct Actions {
    layout: Layout,
    /// Each with its commit, and the time before which it does not start.
    queued: Vec<(RunRequest, usize, Moment)>,
    runs: Vec<WorkflowRun>,
    /// By commit.
    merges: Vec<Option<Arc<Merge>>>,
}

struct WorkflowRun {
    id: u64,
    state: RunState,
    wave: usize,
    stage: RunStage,
    /// Its jobs wait for a reviewer or a runner until then.
    waits_until: Moment,
}

enum RunStage {
    Preparing(Box<Preparer>),
    /// It has the ledger as it was when the wave was reserved.
    AtTheGate(WaveJob, Box<Ledger>),
    InJobs(WaveJob, Box<Ledger>, Vec<JobStage>),
    Closing(Closer),
    Over,
}

enum JobStage {
    Waiting,
    Running(Box<Process>),
    /// With its process, if it had one.
    Ended(JobReport, u64),
}

impl Actions {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            queued: Vec::new(),
            runs: Vec::new(),
            merges: Vec::new(),
        }
    }

    fn begin(&mut self, request: RunRequest, commit: usize, sim: &mut Simulation<'_>) {
        let id = sim.next_number();
        let first_new = sim
            .ledger
            .head()
            .map_or(0, |head| index_of(head.number) + 1);
        if commit + 1 < first_new {
            return;
        }
        if !request.is_plain() {
            sim.world.tell(format!(
                "run {id} is for {:?}, accepting {:?}",
                request.only, request.accept
            ));
        }
        sim.catch_up(commit);
        let reviews = (first_new..=commit).map(|index| match self.merges[index].clone() {
            Some(merge) => Event::Reviewed(commit_id(index), merge),
            None => Event::Unreviewed(commit_id(index), None),
        });
        sim.record(reviews);
        let mut live = takeover::runs_to_ask_about(&sim.ledger, self.layout, id);
        live.retain(|run| {
            self.runs.iter().any(|other| other.id == *run)
                || sim.broken == Some(Guarantee::Converges)
        });
        sim.record(takeover::in_actions(
            &sim.ledger,
            &sim.ledger,
            &live,
            sim.world.now,
        ));
        let state = RunState::new(
            commit_id(commit),
            &sim.ledger,
            request.at(&commit_id(commit)),
        );
        sim.record(
            state
                .request
                .opening_events(sim.world.repository.head(&sim.ledger), &sim.ledger),
        );
        let stage = self.preparing(&state, id, 0);
        self.runs.push(WorkflowRun {
            id,
            state,
            wave: 0,
            stage,
            waits_until: sim.world.now,
        });
    }

    fn preparing(&self, state: &RunState, id: u64, wave: usize) -> RunStage {
        if wave == WAVES.len() {
            return self.closing(state, true);
        }
        RunStage::Preparing(Box::new(Preparer::new(
            state,
            RunId {
                run: id,
                attempt: 1,
            },
            self.layout,
            wave,
        )))
    }

    fn closing(&self, state: &RunState, may_go_on: bool) -> RunStage {
        RunStage::Closing(Closer::new(
            state,
            may_go_on && self.layout == Layout::Matrix,
        ))
    }

    fn next_wave(&self, run: &mut WorkflowRun) -> RunStage {
        run.wave += 1;
        self.preparing(&run.state, run.id, run.wave)
    }

    fn prepare(
        &mut self,
        run: &mut WorkflowRun,
        mut preparer: Box<Preparer>,
        sim: &mut Simulation<'_>,
    ) -> RunStage {
        let repository = sim.world.repository;
        let head = repository.head(&sim.ledger);
        let wave = &head.config.waves[run.wave];
        match run::next(head, &sim.ledger, Run::Preparer(&preparer), sim.world.now) {
            Action::Record(_, events) => sim.record(events),
            Action::Reserve(_, events, reserved) => {
                sim.record(events);
                preparer.note_reserved(reserved);
            }
            Action::CheckEnvironments => {
                let gate = |name: &String| WaveEnvironment {
                    name: name.clone(),
                    rules: Environment {
                        reviewers: vec![("User".into(), 1)],
                        ..Environment::default()
                    },
                    is_approved: true,
                };
                preparer.note_environments(wave.gate.iter().map(gate).collect());
            }
            Action::LookAtRun(other) => {
                preparer.note_other_jobs(&sim.ledger, other, &wave.name, self.jobs_of(other, sim))
            }
            Action::DecideRemovals(removed) => {
                let removal = run.state.decide_removals(
                    head,
                    &sim.ledger,
                    &repository.removed(&sim.ledger),
                    &removed,
                );
                sim.record(job::decided_events(&sim.ledger, &removal.not_destroyed));
                run.state.has_progressed |= !removal.not_destroyed.is_empty();
                preparer.note_removals(&removed, &removal.to_destroy);
            }
            Action::CancelRun(other) => {
                // A run that could not be cancelled must apply nothing all the same.
                if sim.rng.bool() {
                    self.end_run(other, sim);
                }
                preparer.note_cancelled();
            }
            Action::HandOver(Some(job)) if job.is_needed() => {
                let units = job
                    .reserved_at
                    .iter()
                    .map(|(id, at)| format!("{id} at {}", index_of(*at)))
                    .join(", ");
                sim.world
                    .tell(format!("run {} has {}: {units}", run.id, wave.name));
                if sim.has_fault(3) {
                    run.waits_until = Moment(sim.world.now.0 + sim.rng.u64(..40 * HOUR));
                }
                run.state.add_reviews(&job, head, &sim.ledger);
                return RunStage::AtTheGate(job, Box::new(sim.ledger.clone()));
            }
            Action::HandOver(Some(_)) => return self.next_wave(run),
            Action::HandOver(None) => return self.closing(&run.state, true),
            Action::Refuse(_) => return self.closing(&run.state, false),
            _ => panic!("a preparer was asked to run the tool"),
        }
        RunStage::Preparing(preparer)
    }

    fn jobs_of(&self, id: u64, sim: &Simulation<'_>) -> OtherJobs {
        let Some(run) = self.runs.iter().find(|run| run.id == id) else {
            return if sim.broken == Some(Guarantee::Converges) {
                OtherJobs::Running
            } else {
                OtherJobs::Over
            };
        };
        let is_waiting = |job: &JobStage| matches!(job, JobStage::Waiting);
        let is_running = |job: &JobStage| matches!(job, JobStage::Running(_));
        match &run.stage {
            _ if sim.broken == Some(Guarantee::OneAtATime) => OtherJobs::Waiting {
                have_any_run: false,
            },
            RunStage::AtTheGate(..) => OtherJobs::Waiting {
                have_any_run: false,
            },
            RunStage::InJobs(.., jobs)
                if jobs.iter().any(is_waiting) && !jobs.iter().any(is_running) =>
            {
                OtherJobs::Waiting {
                    have_any_run: !jobs.iter().all(is_waiting),
                }
            }
            _ => OtherJobs::Running,
        }
    }

    fn end_run(&mut self, id: u64, sim: &mut Simulation<'_>) {
        for run in self.runs.extract_if(.., |run| run.id == id) {
            sim.world.tell(format!("run {id} dies"));
            let RunStage::InJobs(.., jobs) = run.stage else {
                continue;
            };
            for job in jobs {
                if let JobStage::Running(process) = job {
                    sim.world.release(process.known.process);
                }
            }
        }
    }

    fn pass_the_gate(
        &self,
        run: &WorkflowRun,
        job: WaveJob,
        then: Box<Ledger>,
        sim: &mut Simulation<'_>,
    ) -> RunStage {
        if sim.world.now < run.waits_until && !sim.is_calm() {
            return RunStage::AtTheGate(job, then);
        }
        let has_a_gate = sim.world.repository.settings.has_a_gate
            && run.wave == PROD
            && job.reservation.is_some();
        let mut is_rejected = false;
        if has_a_gate && !gate::is_passed(&job, &sim.ledger) {
            is_rejected = sim.has_fault(8);
            if !is_rejected {
                sim.record(gate::approving(&job, &sim.ledger, None));
            }
            if !is_rejected && sim.broken != Some(Guarantee::Approved) {
                sim.world.approved_up_to = sim
                    .world
                    .approved_up_to
                    .max(Some(index_of(then.head_number())));
            }
        }
        let stage = |_| {
            if is_rejected {
                JobStage::Ended(JobReport::NeverStarted, 0)
            } else {
                JobStage::Waiting
            }
        };
        let jobs = (0..job.count()).map(stage).collect();
        RunStage::InJobs(job, then, jobs)
    }

    fn start_job(
        &self,
        run: &WorkflowRun,
        job: WaveJob,
        then: &Ledger,
        sim: &mut Simulation<'_>,
    ) -> JobStage {
        let ledger = if sim.ignores_other_runs() {
            then.clone()
        } else {
            sim.ledger.clone()
        };
        let head = sim.world.repository.head(&ledger);
        let wave = &head.config.waves[run.wave];
        if let Some(reason) = gate::refusal(&job, wave, &ledger, &[]) {
            return JobStage::Ended(
                JobReport::Results(JobResults::of_a_refusal(&job, &reason)),
                0,
            );
        }
        if job.checks_health {
            return JobStage::Ended(
                JobReport::Results(JobResults {
                    health: Some(sim.check_health(run.wave)),
                    ..JobResults::default()
                }),
                0,
            );
        }
        let deadline = sim.has_fault(8).then_some(Moment(sim.world.now.0 + 20));
        let applier = Applier::in_a_job(head, &ledger, &run.state, &job, self.layout, deadline);
        let known = Knowledge {
            process: sim.next_number(),
            head: index_of(ledger.head_number()),
            needs_approval: wave.gate.is_some(),
        };
        sim.world.tell(format!(
            "process {} is a job of run {}",
            known.process, run.id
        ));
        JobStage::Running(Box::new(Process::new(applier, known, Some((job, ledger)))))
    }

    fn run_a_job(
        &self,
        run: &mut WorkflowRun,
        job: WaveJob,
        then: Box<Ledger>,
        mut jobs: Vec<JobStage>,
        sim: &mut Simulation<'_>,
    ) -> RunStage {
        let open = jobs
            .iter()
            .positions(|job| !matches!(job, JobStage::Ended(..)))
            .collect_vec();
        let Some(index) = sim.rng.choice(open) else {
            return self.collect(run, &job, jobs, sim);
        };
        match &mut jobs[index] {
            JobStage::Running(process) if sim.has_fault(80) => {
                sim.world.tell(format!(
                    "process {} loses its runner",
                    process.known.process
                ));
                sim.world.release(process.known.process);
                jobs[index] = JobStage::Ended(JobReport::Lost, 0);
            }
            JobStage::Running(process) => {
                if let Some(results) = process.turn(Some(&run.state), sim) {
                    jobs[index] =
                        JobStage::Ended(JobReport::Results(results), process.known.process);
                }
            }
            _ => jobs[index] = self.start_job(run, job.part(index), &then, sim),
        }
        RunStage::InJobs(job, then, jobs)
    }

    fn collect(
        &self,
        run: &mut WorkflowRun,
        job: &WaveJob,
        jobs: Vec<JobStage>,
        sim: &mut Simulation<'_>,
    ) -> RunStage {
        let mut reports = Vec::new();
        for stage in jobs {
            let JobStage::Ended(report, process) = stage else {
                continue;
            };
            sim.world.note_told(process);
            reports.push(report);
        }
        let results = reports.iter().filter_map(JobReport::results);
        run.state.has_progressed |= results.clone().any(JobResults::has_progressed);
        let held_id = held_id(results.flat_map(|results| &results.units));
        let applied_by = &|_: &_| AppliedBy {
            run: run.id,
            ..AppliedBy::default()
        };
        let ended = EndedJobs {
            job,
            reports: &reports,
            is_cancelled: false,
            layout: self.layout,
            applied_by,
            held_id: held_id.as_ref(),
        };
        sim.record_at(&ended.events(&sim.ledger, sim.world.now));
        sim.record_moves();
        sim.world
            .tell(format!("run {} has recorded {}", run.id, job.wave));
        if job.is_replaced(&sim.ledger) {
            self.closing(&run.state, false)
        } else {
            self.next_wave(run)
        }
    }

    fn close(&mut self, mut closer: Closer, sim: &mut Simulation<'_>) -> RunStage {
        match run::next(
            sim.world.repository.head(&sim.ledger),
            &sim.ledger,
            Run::Closer(&closer),
            sim.world.now,
        ) {
            Action::Record(_, events) => sim.record(events),
            Action::StartRun(request, after) => {
                self.queued.push((request, sim.world.tip(), after));
                closer.note_asked();
            }
            Action::Finish(_) => return RunStage::Over,
            _ => panic!("a closer was asked to go on"),
        }
        RunStage::Closing(closer)
    }

    /// Plans the tip against what exists, as its pull request did.
    fn review(sim: &mut Simulation<'_>) -> Merge {
        let tip = sim.world.tip();
        let commits = &sim.world.repository.commits;
        let mut reviews = Reviews::new();
        for place in commits[tip]
            .places()
            .chain(commits[tip.saturating_sub(1)].places())
            .sorted()
            .dedup()
        {
            let wanted = sim.world.wanted(place, tip);
            let id = commits[tip].id(place);
            let is_unchanged = tip > 0
                && wanted == sim.world.wanted(place, tip - 1)
                && id == commits[tip - 1].id(place);
            match wanted {
                _ if is_unchanged => {}
                Some(new) => {
                    sim.world.show(place, new.values);
                    reviews.insert(
                        id,
                        Review::Planned(
                            tool::plan(sim.world.live(place), new).review(&tool::key()),
                        ),
                    );
                }
                None => {
                    reviews.insert(id, Review::Removed);
                }
            }
        }
        Merge {
            number: PullNumber(tip as u64 + 1),
            has_destroy_label: true,
            reviews,
        }
    }
}

fn request(trigger: Trigger) -> RunRequest {
    let person = (trigger != Trigger::WakeUp).then(|| "operator".to_owned());
    RunRequest {
        kind: RequestKind::Apply,
        origin: RunOrigin {
            trigger,
            person,
            earlier: None,
        },
        ..RunRequest::default()
    }
}

impl SimulatedDriver for Actions {
    fn note_merge(&mut self, sim: &mut Simulation<'_>) {
        sim.world.reviewed.get_or_insert_default();
        let is_reviewed = sim.world.repository.commits[sim.world.tip()].is_reviewed;
        self.merges
            .push(is_reviewed.then(|| Arc::new(Self::review(sim))));
        self.queued
            .push((request(Trigger::Push), sim.world.tip(), sim.world.now));
    }

    fn start(&mut self, kind: RunKind, sim: &mut Simulation<'_>) {
        let request = match kind {
            RunKind::WakeUp => request(Trigger::WakeUp),
            RunKind::Named(id) => RunRequest {
                only: vec![id.to_string()],
                ..request(Trigger::Manual)
            },
            RunKind::ByHand => {
                for (place, values) in mem::take(&mut sim.held) {
                    sim.world.show(place, values);
                }
                let held = sim.ledger.units.values().filter(|record| {
                    record
                        .failure
                        .as_ref()
                        .is_some_and(|failure| failure.is_held)
                });
                let ids = held
                    .clone()
                    .filter_map(|record| Some(record.held_plan()?.id.clone()))
                    .collect_vec();
                RunRequest {
                    allow_destroy: held.count() > ids.len(),
                    accept: sim.rng.choice(ids),
                    ..request(Trigger::Manual)
                }
            }
        };
        self.queued.push((request, sim.world.tip(), sim.world.now));
    }

    fn turn(&mut self, sim: &mut Simulation<'_>) -> bool {
        // A workflow of one job has a concurrency group.
        let may_begin = !self.queued.is_empty()
            && (self.runs.is_empty() || self.layout == Layout::Matrix && sim.rng.u8(..4) == 0);
        if may_begin {
            let (request, commit, after) = self.queued.remove(0);
            sim.pass(after);
            self.begin(request, commit, sim);
            return true;
        }
        let Some(position) = sim.rng.choice(0..self.runs.len()) else {
            return false;
        };
        if sim.has_fault(250) {
            self.end_run(self.runs[position].id, sim);
            return true;
        }
        let mut run = self.runs.remove(position);
        run.stage = match mem::replace(&mut run.stage, RunStage::Over) {
            RunStage::Preparing(preparer) => self.prepare(&mut run, preparer, sim),
            RunStage::AtTheGate(job, then) => self.pass_the_gate(&run, job, then, sim),
            RunStage::InJobs(job, then, jobs) => self.run_a_job(&mut run, job, then, jobs, sim),
            RunStage::Closing(closer) => self.close(closer, sim),
            RunStage::Over => RunStage::Over,
        };
        if !matches!(run.stage, RunStage::Over) {
            self.runs.push(run);
        }
        true
    }

    fn may_exec(&self) -> bool {
        let is_running = |job: &JobStage| matches!(job, JobStage::Running(_));
        !self.runs.iter().any(
            |run| matches!(&run.stage, RunStage::InJobs(.., jobs) if jobs.iter().any(is_running)),
        )
    }
}
