//! GitHub Actions: runs that race, gates that wait or reject, and jobs whose results come late or never.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use super::{
    Rule,
    apply::{Apply, key, plan},
    history::{WAVES, commit_id, number_of},
    operator::{Driver, Simulation},
    world::Known,
};
use crate::{
    model::{
        id::{HeldId, PullNumber, ReservationId, UnitId},
        reason::Reason,
    },
    plan::review::{Review, ReviewedChanges},
    repo::affected::{Selection, filter::Filter},
    rollout::{
        allowed,
        applied::AppliedBy,
        job::WaveRun,
        ledger::{Ledger, LedgerEvent, Record, due},
        reconcile::{self, Batching, Decisions, Failures, Request, Scope},
        result::WaveResults,
        reviews::{Merge, Reviews},
        run_results::RunResults,
        spread::{self, Choice, JobPart},
        wave::WaveJob,
    },
};

/// More than this many runs would only wait for each other.
const MAX_RUNS: usize = 4;
const MAX_EARLIER_RUNS: usize = 5;

#[derive(Default)]
pub struct Actions {
    /// The generated workflow has that. Without it, a concurrency group keeps applies apart, as in one job.
    has_a_matrix: bool,
    runs: Vec<Run>,
    /// By commit.
    merges: BTreeMap<usize, Arc<Merge>>,
}

struct Run {
    id: u64,
    only: Option<Filter>,
    accept: Option<HeldId>,
    first_assignment: ReservationId,
    has_a_matrix: bool,
    /// The runs in a row that an earlier one started for it.
    earlier_runs: usize,
    /// Its reviewers take their time, so that newer runs overtake it.
    is_slow: bool,
    wave: usize,
    stage: Stage,
}

enum Stage {
    Prepare,
    AtGate(Box<Job>),
    Working(Box<(Job, Work)>),
    /// `None` if no result came.
    Record(Box<Job>, Option<Box<WaveResults>>),
}

struct Job {
    job: WaveJob,
    reviews: BTreeMap<UnitId, ReviewedChanges>,
    /// The ledger just after the assignment, for a job that breaks the rule to read it again.
    stale: Option<Ledger>,
}

struct Work {
    before: Ledger,
    ledger: Ledger,
    apply: Apply,
    /// The jobs of a matrix take turns. This is the place of the one at work, and what those before it reported.
    index: usize,
    results: WaveResults,
}

impl Actions {
    pub fn with_a_matrix() -> Self {
        Self { has_a_matrix: true, ..Self::default() }
    }

    /// Ends the run that waits at the gate of this one's wave, if this one has more for that wave.
    fn take_over(&mut self, run: &Run, sim: &mut Simulation<'_>) {
        if sim.ledger.standing().all(|(wave, _)| wave != WAVES[run.wave]) {
            return;
        }
        let mut trial = sim.ledger.clone();
        let Some(standing) = trial.set_aside_assignment(WAVES[run.wave], sim.world.now) else { return };
        let (job, _) = run.choose(&mut trial, sim);
        let is_covered = job.units.is_empty() || run.is_plain() && job.adds_nothing_to(&standing, &trial);
        let waits = |other: &Run| Some(other.id) == standing.run && matches!(other.stage, Stage::AtGate(_));
        if !is_covered && self.runs.extract_if(.., |other| waits(other)).next().is_some() {
            sim.world.tell(format!("  run {} takes over from {:?}", run.id, standing.run));
            sim.ledger.record(LedgerEvent::Withdrawn(standing.id), sim.world.now);
            sim.ledger.record(LedgerEvent::NeverStarted(standing.id), sim.world.now);
        }
    }
}

impl Driver for Actions {
    fn note_merge(&mut self, sim: &mut Simulation<'_>) {
        let (world, mut reviews) = (&mut sim.world, Reviews::new());
        let (tip, commit) = (world.tip, &world.history.commits[world.tip]);
        world.reviewed.get_or_insert_default();
        for &place in world.history.places.values().filter(|_| commit.is_reviewed) {
            let before = |place| tip.checked_sub(1).and_then(|before| world.wanted(place, before));
            let is_selected = [place, place.net()].into_iter().any(|own| before(own) != world.wanted(own, tip));
            let review = match world.wanted(place, tip) {
                _ if !is_selected => continue,
                None => Review::RemovalPlanned(Vec::new()),
                Some(_) if place.is_app && world.live(place.net()).is_none() => {
                    Review::Deferred(commit.fleet.units[&place.id()].fingerprint)
                }
                Some(new) => Review::Planned(plan(world.live(place), new).review(&key())),
            };
            commit.values(place).into_iter().for_each(|values| world.show(place, values));
            reviews.insert(place.id(), review);
        }
        let merge = Merge { number: PullNumber(tip as u64), has_destroy_label: true, reviews };
        self.merges.extend(commit.is_reviewed.then(|| (tip, Arc::new(merge))));
        self.start(sim, None);
    }

    fn start(&mut self, sim: &mut Simulation<'_>, only: Option<Filter>) {
        if self.runs.len() >= MAX_RUNS {
            return;
        }
        let (id, history, now) = (sim.next_run(), sim.world.history, sim.world.now);
        let held = sim.ledger.units.values().filter(|record| record.held_plan().is_some());
        let held =
            held.max_by_key(|record| record.last_end.map(|end| end.attempt.assignment)).and_then(Record::held_plan);
        let accept = held.map(|held| held.id.clone()).filter(|_| !sim.has_fault(2));
        if accept.is_some() {
            mem::take(&mut sim.held).into_iter().for_each(|(place, values)| sim.world.show(place, values));
        }
        let (is_slow, ledger) = (sim.has_fault(4), &mut sim.ledger);
        for number in history.catch_up(ledger, sim.world.tip, now) {
            let merge = self.merges.get(&number).cloned();
            merge.into_iter().for_each(|merge| ledger.record(LedgerEvent::Reviewed(&commit_id(number), merge), now));
        }
        ledger.record(LedgerEvent::Step { head: history.head(ledger), requested: &Selection::new() }, now);
        let ended = ledger.standing().filter(|(_, own)| self.runs.iter().all(|run| Some(run.id) != own.run));
        let ended: Vec<ReservationId> = ended.map(|(_, own)| own.id).collect();
        ended.into_iter().for_each(|id| ledger.record(LedgerEvent::AssignmentOver(id), now));
        let named = only.as_ref().map(|only| history.places.keys().find(|id| only.takes(id)));
        sim.world.tell(format!("run {id} starts for {named:?}, accepting {accept:?}"));
        self.runs.push(Run {
            id,
            only,
            accept,
            first_assignment: ledger.next_assignment(),
            has_a_matrix: self.has_a_matrix,
            earlier_runs: 0,
            is_slow,
            wave: 0,
            stage: Stage::Prepare,
        });
    }

    fn turn(&mut self, sim: &mut Simulation<'_>) -> bool {
        if self.runs.is_empty() {
            return false;
        }
        let mut run = self.runs.remove(sim.rng.usize(..self.runs.len()));
        let is_taken = |other: &Run| other.wave == run.wave && matches!(other.stage, Stage::Working(_));
        let has_the_group =
            self.has_a_matrix || !self.runs.iter().any(is_taken) || sim.broken == Some(Rule::OneAtATime);
        if sim.has_fault(60) {
            sim.world.tell(format!("  run {} is cancelled", run.id));
            sim.world.release(run.id);
            return true;
        }
        let stage = match mem::replace(&mut run.stage, Stage::Prepare) {
            Stage::Prepare => {
                if self.has_a_matrix {
                    self.take_over(&run, sim);
                }
                run.prepare(sim)
            }
            Stage::AtGate(job) if !has_the_group || run.is_slow && sim.rng.u8(..12) > 0 => Some(Stage::AtGate(job)),
            Stage::AtGate(job) if sim.has_fault(10) => {
                let rejected =
                    self.has_a_matrix.then(|| job.job.left(&sim.ledger, &Reason::Waiting("rejected".into())));
                Some(Stage::Record(job, rejected.map(Box::new)))
            }
            Stage::AtGate(job) => Some(run.begin_job(*job, 0, WaveResults::default(), sim)),
            Stage::Working(working) => Some(run.work(working, sim)),
            Stage::Record(job, results) => run.record(&job.job, results, sim),
        };
        let stage = stage.or_else(|| run.start_again(sim));
        self.runs.extend(stage.map(|stage| Run { stage, ..run }));
        true
    }
}

impl Run {
    fn next_wave(&mut self) -> Option<Stage> {
        self.wave += 1;
        (self.wave < WAVES.len()).then_some(Stage::Prepare)
    }

    fn is_plain(&self) -> bool {
        self.only.is_none() && self.accept.is_none()
    }

    /// It stands for the run that this one starts when work is ready.
    fn start_again(&mut self, sim: &mut Simulation<'_>) -> Option<Stage> {
        self.wave = WAVES.len();
        let mut ledger = (self.has_a_matrix && self.earlier_runs < MAX_EARLIER_RUNS).then(|| sim.ledger.clone())?;
        let named = self.note_named(&mut ledger, sim);
        let is_ready = !self.decide(&ledger, named.as_ref(), Batching::OneAtATime, sim).offers.is_empty();
        (self.id, self.wave, self.earlier_runs) = (sim.next_run(), 0, self.earlier_runs + 1);
        is_ready.then_some(Stage::Prepare)
    }

    /// Also returns the waves whose health is to be checked first.
    fn choose(&self, ledger: &mut Ledger, sim: &Simulation<'_>) -> (WaveJob, BTreeSet<usize>) {
        let named = self.note_named(ledger, sim);
        let decide = |batching| self.decide(ledger, named.as_ref(), batching, sim);
        let Choice { decisions, shared_batch, .. } = match self.has_a_matrix {
            true => spread::choose(sim.world.history.head(ledger), self.wave, decide),
            false => Choice { decisions: decide(Batching::LeftToTheJob), ..Choice::default() },
        };
        let offers = decisions.offers.iter().chain(&decisions.removals).filter(|offer| offer.wave == self.wave);
        let (shared_batch, parts) = shared_batch.unzip();
        let job = WaveJob {
            wave: WAVES[self.wave].to_owned(),
            units: offers.clone().flat_map(|offer| offer.units.clone()).collect(),
            assigned_at: offers.flat_map(|offer| offer.units.keys().map(|id| (id.clone(), offer.sequence))).collect(),
            attempt: 1,
            parts: parts.unwrap_or(vec![JobPart::default(); usize::from(self.has_a_matrix)]),
            shared_batch,
            ..WaveJob::default()
        };
        (job, decisions.health_checks)
    }

    fn note_named(&self, ledger: &mut Ledger, sim: &Simulation<'_>) -> Option<Selection> {
        let (head, now) = (sim.world.history.head(ledger), sim.world.now);
        let named = self.only.as_ref().map(|only| due::or_named(head, ledger, only, |_| true));
        let mut requested = named.clone().unwrap_or_default();
        ledger.record(LedgerEvent::Step { head, requested: &requested }, now);
        requested.retain(|id, _| head.units.get(id).is_some_and(|unit| unit.wave >= Some(self.wave)));
        ledger.record(LedgerEvent::Requested(&requested), now);
        named
    }

    fn decide(
        &self,
        ledger: &Ledger,
        named: Option<&Selection>,
        batching: Batching,
        sim: &Simulation<'_>,
    ) -> Decisions {
        let (scope, first_assignment) = (named.map_or(Scope::Due, Scope::Named), self.first_assignment);
        let request =
            Request { scope, first_assignment, failures: Failures::Retry, batching, ..Request::of_a_reader(ledger) };
        reconcile::reconcile(sim.world.history.head(ledger), ledger, request, sim.world.now)
    }

    fn prepare(&mut self, sim: &mut Simulation<'_>) -> Option<Stage> {
        let (mut ledger, now, name) = (mem::take(&mut sim.ledger), sim.world.now, WAVES[self.wave]);
        let standing = if self.has_a_matrix { None } else { ledger.set_aside_assignment(name, now) };
        let mut job = loop {
            let (job, health_checks) = self.choose(&mut ledger, sim);
            let Some(wave) = health_checks.first() else { break job };
            sim.check_health(&mut ledger, *wave);
        };
        let run = (self.has_a_matrix || self.only.is_none()).then_some(self.id);
        job.assign_unless_covered(&mut ledger, standing, self.is_plain(), run, now);
        let head = sim.world.history.head(&ledger);
        let review =
            |(id, at): (&UnitId, &_)| (id.clone(), allowed::changes(head, &ledger, id, *at, self.accept.as_ref()));
        let reviews = job.assigned_at.iter().map(review).collect();
        let stale = (sim.broken == Some(Rule::Forward)).then(|| ledger.clone());
        let assigned: Vec<_> =
            job.assigned_at.iter().map(|(id, at)| format!("{id} at {}", number_of(&ledger, *at))).collect();
        sim.ledger = ledger;
        if job.units.is_empty() {
            return self.next_wave();
        }
        sim.world.tell(format!("  run {} assigns {}", self.id, assigned.join(", ")));
        Some(Stage::AtGate(Box::new(Job { job, reviews, stale })))
    }

    fn begin_job(&self, job: Job, index: usize, results: WaveResults, sim: &mut Simulation<'_>) -> Stage {
        let mut ledger = job.stale.clone().unwrap_or_else(|| sim.ledger.clone());
        sim.world.tell(format!("  run {} passes the gate of {}", self.id, job.job.wave));
        if job.job.is_superseded(&ledger) {
            let results = job.job.left(&ledger, &Reason::Superseded);
            return Stage::Record(Box::new(job), Some(Box::new(results)));
        }
        let (start, head) =
            (job.job.part(index).start(&mut ledger, sim.world.now), number_of(&ledger, ledger.head_sequence()));
        let known = Known { run: self.id, turn: sim.world.story.len(), head, is_named: self.only.is_some() };
        let mut apply = Apply::new(known, Some(start.units), self.first_assignment);
        (apply.assigned_at, apply.reviews) = (start.assigned_at, Some(BTreeMap::new()));
        (apply.checks_health, apply.shared_batch) = (!self.has_a_matrix, job.job.shared_batch.clone());
        apply.waits_out_soaks = !self.has_a_matrix || sim.rng.bool();
        Stage::Working(Box::new((job, Work { before: ledger.clone(), ledger, apply, index, results })))
    }

    fn work(&self, mut working: Box<(Job, Work)>, sim: &mut Simulation<'_>) -> Stage {
        let (Job { job, reviews, stale }, Work { ledger, apply, .. }) = &mut *working;
        if apply.is_between_batches() {
            apply.stop = (stale.is_none() && job.is_superseded(&sim.ledger)).then_some(Reason::Superseded);
            (ledger.commands, apply.paused) = (sim.ledger.commands.clone(), sim.world.paused);
        }
        let was_between_batches = apply.is_between_batches();
        if apply.turn(ledger, sim) {
            if let Some(offer) = apply.decisions.offers.first().filter(|_| was_between_batches) {
                let head = sim.world.history.head(ledger);
                apply.reviews = Some(job.reviews_for(offer, reviews, head, ledger, self.accept.as_ref()));
            }
            return Stage::Working(working);
        }
        let (job, Work { before, ledger, apply, index, results: mut all }) = *working;
        let (head, mut results): (_, RunResults) = (sim.world.history.head(&ledger), apply.results);
        results.account_for(apply.named.as_ref().unwrap(), head, &apply.decisions, apply.stop);
        all.extend(job.job.part(index).results(&before, &ledger, results.into_units()));
        match index + 1 < job.job.count() {
            true => self.begin_job(job, index + 1, all, sim),
            false => Stage::Record(Box::new(job), Some(Box::new(all)).filter(|_| !sim.has_fault(10))),
        }
    }

    fn record(&mut self, job: &WaveJob, results: Option<Box<WaveResults>>, sim: &mut Simulation<'_>) -> Option<Stage> {
        sim.world.tell(format!(
            "  run {} records {}: {}",
            self.id,
            job.wave,
            if results.is_some() { "results" } else { "no result" }
        ));
        results.iter().for_each(|_| sim.world.note_recorded(self.id));
        let held_id = HeldId::new(format!("{}-{}", self.id, job.wave));
        let run =
            WaveRun { applied_by: &|_| AppliedBy { run: self.id, ..AppliedBy::default() }, held_id: Some(&held_id) };
        job.record(&mut sim.ledger, &results.unwrap_or_default(), &run, sim.world.now);
        self.next_wave().filter(|_| !job.is_superseded(&sim.ledger))
    }
}
