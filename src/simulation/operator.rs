//! One history from start to end: merges, clock jumps, commands and faults in a seeded order, and then calm.

use fastrand::Rng;
use itertools::Itertools;

use super::{
    Guarantee, Violation,
    repository::{
        HOUR, KEYS, PROD, SeededRepository, UnitPlace, UnitValues, WAVES, commit_id, index_of,
    },
    store,
    world::World,
};
use crate::{
    model::{
        edit::Subject,
        id::{CommitNumber, ReservationId, UnitId},
        reason::Reason,
        time::Moment,
    },
    rollout::{
        job,
        ledger::{
            Attempt, CheckResult, Command, CommandKind, Event, HealthCheck, Ledger, UnitEvent, due,
        },
        new_commit::NewCommit,
        reconcile::{self, Failures, ReconcileRequest},
        removal,
    },
};

/// Once faults have stopped, this many runs must be enough. They are seven hours apart.
const RUNS_TO_CONVERGE: usize = 40;
/// No runs take as many turns, unless they go round in a circle.
const MAX_TURNS: usize = 2000;

pub struct Simulation<'a> {
    pub world: World<'a>,
    /// As it is stored.
    pub ledger: Ledger,
    pub rng: Rng,
    pub broken: Option<Guarantee>,
    /// The plans that were held, and that nobody has looked at yet.
    pub held: Vec<(UnitPlace, UnitValues)>,
    has_faults: bool,
    last_number: u64,
}

pub enum RunKind {
    WakeUp,
    /// It tries again what has failed, and accepts what was held.
    ByHand,
    Named(UnitId),
}

pub trait SimulatedDriver {
    /// The commit at the world's tip has been merged.
    fn note_merge(&mut self, sim: &mut Simulation<'_>);
    fn start(&mut self, kind: RunKind, sim: &mut Simulation<'_>);
    /// Lets one run take one step. False if none is under way.
    fn turn(&mut self, sim: &mut Simulation<'_>) -> bool;
    /// False while the tool may hold a state's lock.
    fn may_exec(&self) -> bool;
}

impl<'a> Simulation<'a> {
    pub fn new(repository: &'a SeededRepository, seed: u64, broken: Option<Guarantee>) -> Self {
        let mut world = World::new(repository);
        world.tell(format!("seed {seed}: {:?}", repository.settings));
        Self {
            world,
            ledger: Ledger::default(),
            rng: Rng::with_seed(seed),
            broken,
            held: Vec::new(),
            has_faults: false,
            last_number: 0,
        }
    }

    pub fn has_fault(&mut self, one_in: u8) -> bool {
        self.has_faults && self.rng.u8(..one_in) == 0
    }

    pub fn is_calm(&self) -> bool {
        !self.has_faults
    }

    /// Whether jobs act on the ledger as it was when their wave was reserved.
    pub fn ignores_other_runs(&self) -> bool {
        self.broken == Some(Guarantee::OneAtATime)
    }

    /// For a run or a process.
    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Lets the time go by until `moment` is past.
    pub fn pass(&mut self, moment: Moment) {
        self.world.now = self.world.now.max(Moment(moment.0 + 1));
    }

    pub fn record(&mut self, events: impl IntoIterator<Item = Event>) {
        self.record_at(
            &events
                .into_iter()
                .map(|event| (self.world.now, event))
                .collect_vec(),
        );
    }

    pub fn record_at(&mut self, events: &[(Moment, Event)]) {
        if !events.is_empty() {
            store::append(&mut self.ledger, events);
        }
    }

    /// Tells the ledger of the commits up to `tip`.
    pub fn catch_up(&mut self, tip: usize) {
        let commits = &self.world.repository.commits;
        for index in self
            .ledger
            .head()
            .map_or(0, |head| index_of(head.number) + 1)..=tip
        {
            let new = NewCommit {
                commit: Some(commit_id(index)),
                is_uncommitted: false,
                follows_head: true,
                skipped: Vec::new(),
                fleet: &commits[index].fleet,
                previous: index
                    .checked_sub(1)
                    .map(|previous| &*commits[previous].fleet),
            };
            // Nobody seems ever to have waited for a commit that is dated in the future.
            let seen_at = if self.broken == Some(Guarantee::KeepsUp) {
                Moment(self.world.now.0 + 10_000 * HOUR)
            } else {
                self.world.now
            };
            let mut events = new.events(&self.ledger, seen_at);
            for event in events
                .iter_mut()
                .filter(|_| self.broken == Some(Guarantee::RemovedInOrder))
            {
                if let Event::Removed { wave, .. } = event {
                    *wave = WAVES[if wave == WAVES[PROD] { 0 } else { PROD }].to_owned();
                }
            }
            self.record(events);
        }
    }

    pub fn record_moves(&mut self) {
        let repository = self.world.repository;
        let moved = removal::moved(
            repository.head(&self.ledger),
            &repository.removed(&self.ledger),
            &self.ledger,
            &Default::default(),
        );
        self.record(job::decided_events(&self.ledger, &moved));
    }

    pub fn check_health(&mut self, wave: usize) -> HealthCheck {
        let has_passed = !self.has_fault(5);
        let at = self.world.now;
        self.world
            .tell(format!("  {} is healthy: {has_passed}", WAVES[wave]));
        self.world.healthy_at[wave].extend(has_passed.then_some(at));
        HealthCheck {
            result: CheckResult {
                number: ReservationId::default(),
                at,
                has_passed,
            },
            output: None,
        }
    }

    pub fn run_with_faults(mut self, driver: &mut dyn SimulatedDriver) -> Result<(), Violation> {
        self.build_the_fleet(driver);
        self.has_faults = self.rng.u8(..4) > 0;
        let steers = match self.broken {
            Some(rule) => matches!(rule, Guarantee::Alone | Guarantee::NotAborted),
            None => self.rng.bool(),
        };
        let turns_per_event = self.rng.usize(4..40);
        while self.has_more_to_merge() {
            match self.rng.u8(..20) {
                0..=4 => self.merge(driver),
                5..=9 => self.world.now.0 += self.rng.u64(1..16 * HOUR),
                10 => self.give_command(),
                11 => {
                    let id = self.any_unit();
                    driver.start(RunKind::Named(id), &mut self);
                }
                12 if driver.may_exec() && self.has_fault(2) => self.exec(),
                16 | 17 if steers => self.steer(),
                13..=15 => driver.start(RunKind::ByHand, &mut self),
                _ => driver.start(RunKind::WakeUp, &mut self),
            }
            for _ in 0..self.rng.usize(..turns_per_event) {
                self.turn(driver);
            }
        }
        self.has_faults = false;
        self.command(CommandKind::Resume, None);
        self.end_the_aborts(driver);
        self.converge(driver);
        self.verdict()
    }

    /// Nothing goes wrong, nobody steps in, and a run starts every few hours.
    pub fn run_steadily(mut self, driver: &mut dyn SimulatedDriver) -> Result<(), Violation> {
        const BETWEEN_RUNS: u64 = 3 * HOUR;
        self.build_the_fleet(driver);
        let settings = &self.world.repository.settings;
        // A wave waits for one bake or soak before it keeps a value, and then for as long again.
        let waits = [settings.bake; 2]
            .into_iter()
            .chain(settings.soak.into_iter().cycle().take(2));
        let longest_lag: u64 = waits.map(|wait| 2 * (wait + BETWEEN_RUNS)).sum();
        while self.has_more_to_merge() {
            self.world.now.0 += BETWEEN_RUNS;
            if self.rng.u8(..4) > 0 {
                self.merge(driver);
            }
            driver.start(RunKind::WakeUp, &mut self);
            self.finish_runs(driver);
            let behind = self.world.behind(Moment(self.world.now.0 - longest_lag));
            self.world.check(Guarantee::KeepsUp, behind.is_empty(), || {
                format!("{behind:?} are {} h behind", longest_lag / HOUR)
            });
        }
        self.verdict()
    }

    fn build_the_fleet(&mut self, driver: &mut dyn SimulatedDriver) {
        driver.note_merge(self);
        self.converge(driver);
        if self.world.violation.is_none() {
            self.world.story.truncate(1);
        }
        self.world.now.0 += self.rng.u64(..24 * HOUR);
    }

    fn has_more_to_merge(&self) -> bool {
        self.world.tip() + 1 < self.world.repository.commits.len() && self.world.violation.is_none()
    }

    fn merge(&mut self, driver: &mut dyn SimulatedDriver) {
        self.world.merge();
        driver.note_merge(self);
    }

    fn turn(&mut self, driver: &mut dyn SimulatedDriver) -> bool {
        self.world.now.0 += 1;
        driver.turn(self)
    }

    pub(super) fn finish_runs(&mut self, driver: &mut dyn SimulatedDriver) {
        let has_ended = (0..MAX_TURNS).any(|_| !self.turn(driver));
        self.world.check(Guarantee::Converges, has_ended, || {
            "a run does not end".into()
        });
    }

    fn verdict(self) -> Result<(), Violation> {
        self.world.violation.map_or(Ok(()), |rule| {
            Err(Violation {
                rule,
                story: self.world.story.join("\n"),
            })
        })
    }

    fn converge(&mut self, driver: &mut dyn SimulatedDriver) {
        self.finish_runs(driver);
        for _ in 0..RUNS_TO_CONVERGE {
            driver.start(RunKind::ByHand, self);
            self.finish_runs(driver);
            let head = self.world.repository.head(&self.ledger);
            if self.world.violation.is_some() || due::units(head, &self.ledger, |_| true).is_empty()
            {
                break;
            }
            let stranded = self
                .waits()
                .into_iter()
                .filter(|(_, reason)| self.needs_a_person(reason));
            for wave in stranded
                .map(|(place, _)| place.wave())
                .unique()
                .collect_vec()
            {
                self.command(CommandKind::Promote, Some(wave));
            }
            self.world.now.0 += 7 * HOUR;
        }
        let waits = self.waits();
        let behind = self.world.behind(self.world.now);
        self.world.check(
            Guarantee::Converges,
            behind.is_empty() && waits.is_empty(),
            || format!("{behind:?} are behind: {waits:?}"),
        );
    }

    /// Only a person can say that a value is right for one wave, once main has taken it from the wave that was to prove it.
    fn needs_a_person(&self, reason: &Reason) -> bool {
        if let Reason::BatchStopped(_) | Reason::FailedHealth(_) = reason {
            return self
                .ledger
                .units
                .values()
                .all(|record| record.failure.is_none());
        }
        let (Reason::TakenBack(evidence, unit)
        | Reason::Replaced(evidence, unit)
        | Reason::Untried(evidence, unit)
        | Reason::FailedEarlier(evidence, unit)) = reason
        else {
            return false;
        };
        let witness = self.world.repository.places[unit];
        let Subject::Setting(path) = &evidence.edit.subject else {
            return self.world.wanted(witness, self.world.tip()).is_none();
        };
        let key = KEYS.iter().position(|key| *key == path[0]).unwrap();
        let origin: usize = evidence
            .edit
            .commit
            .as_ref()
            .unwrap()
            .as_str()
            .parse()
            .unwrap();
        let value_at = |commit| {
            self.world
                .wanted(
                    UnitPlace {
                        is_app: key >= 2,
                        ..witness
                    },
                    commit,
                )
                .map(|wanted| wanted.values[key % 2].to_string())
        };
        (origin..=self.world.tip()).any(|commit| value_at(commit) != evidence.edit.value)
    }

    fn waits(&self) -> Vec<(UnitPlace, Reason)> {
        let repository = self.world.repository;
        // As an apply sees it, since a unit's own failure would hide what else it waits for.
        let request = ReconcileRequest {
            failures: Failures::Retry,
            ..ReconcileRequest::of_a_reader(&self.ledger)
        };
        let decisions = reconcile::reconcile(
            repository.head(&self.ledger),
            &self.ledger,
            request,
            self.world.now,
        );
        decisions
            .waits
            .into_iter()
            .map(|(id, reason)| (repository.places[&id], reason))
            .collect()
    }

    fn any_unit(&mut self) -> UnitId {
        let units = &self.world.repository.commits[self.world.tip()].fleet.units;
        self.rng.choice(units.keys()).unwrap().clone()
    }

    fn exec(&mut self) {
        let id = self.any_unit();
        if self.ledger.applied(&id).is_none() {
            return;
        }
        self.world.tell(format!("exec on {id}"));
        self.world.meddle(self.world.repository.places[&id]);
        let attempt = Attempt {
            reservation: self.ledger.next_number(),
            commit: CommitNumber::NONE,
        };
        self.record(
            [UnitEvent::ExecStarted(None), UnitEvent::ChangedByExec]
                .map(|event| Event::Unit(id.clone(), event, attempt)),
        );
    }

    fn give_command(&mut self) {
        let wave = self.rng.usize(..WAVES.len());
        match self.rng.u8(..4) {
            _ if self.world.is_paused.contains(&true) => self.command(CommandKind::Resume, None),
            0 => self.command(CommandKind::Pause, None),
            1 => self.command(CommandKind::Pause, Some(wave)),
            _ => self.command(CommandKind::Promote, Some(wave)),
        }
    }

    fn command(&mut self, kind: CommandKind, wave: Option<usize>) {
        let name = wave.map(|wave| WAVES[wave].to_owned());
        self.world.tell(format!("{kind:?} {name:?}"));
        let now = self.world.now;
        let head = self.ledger.head_number();
        let mut promoted = Vec::new();
        if let (CommandKind::Promote, Some(wave)) = (kind, wave) {
            let fleet = self.world.repository.head(&self.ledger);
            self.record(reconcile::upkeep(fleet, &self.ledger, now));
            promoted = due::to_promote(fleet, &self.ledger, wave, now);
            self.world.promote(wave, index_of(head));
        } else {
            for position in wave.map_or(0..WAVES.len(), |wave| wave..wave + 1) {
                self.world.is_paused[position] = kind == CommandKind::Pause;
            }
        }
        let command = Command {
            kind,
            wave: name,
            change: None,
            only: Vec::new(),
            reason: None,
            by: "operator".into(),
            at: now,
            head,
        };
        if self.broken != Some(Guarantee::NotPaused) || kind != CommandKind::Pause {
            self.record([Event::Command(command, promoted)]);
        }
    }
}
