//! One history from start to end: merges, clock jumps, commands and faults in a seeded order, and then calm.

use fastrand::Rng;
use itertools::Itertools;

use super::{
    Rule, Violation,
    history::{HOUR, History, Place, Values, WAVES, number_of},
    world::World,
};
use crate::{
    repo::affected::{Selection, filter::Filter},
    rollout::{
        ledger::{Command, CommandKind, Ledger, LedgerEvent, due},
        reconcile,
        reconcile::{Failures, Request, Wait},
    },
};

/// Once faults have stopped, this many runs must be enough. They are seven hours apart.
const RUNS_TO_CONVERGE: usize = 40;
/// No run takes as many turns, unless it goes round in a circle.
const MAX_TURNS: usize = 500;

pub struct Simulation<'a> {
    pub world: World<'a>,
    /// As it is stored.
    pub ledger: Ledger,
    pub rng: Rng,
    pub broken: Option<Rule>,
    /// The plans that were held, and that nobody has accepted yet.
    pub held: Vec<(Place, Values)>,
    has_faults: bool,
    last_run: u64,
}

pub trait Driver {
    /// The commit at the world's tip has been merged.
    fn note_merge(&mut self, sim: &mut Simulation<'_>);
    /// Starts a run, for the units that `only` names, or else for all that are due.
    fn start(&mut self, sim: &mut Simulation<'_>, only: Option<Filter>);
    /// Lets one run take one step. False if none is under way.
    fn turn(&mut self, sim: &mut Simulation<'_>) -> bool;
}

impl<'a> Simulation<'a> {
    pub fn new(history: &'a History, seed: u64, broken: Option<Rule>) -> Self {
        let (mut world, rng) = (World::new(history), Rng::with_seed(seed));
        world.tell(format!("seed {seed}: {:?}", history.settings));
        Self { world, ledger: Ledger::default(), rng, broken, held: Vec::new(), has_faults: false, last_run: 0 }
    }

    pub fn has_fault(&mut self, one_in: u8) -> bool {
        self.has_faults && self.rng.u8(..one_in) == 0
    }

    pub fn next_run(&mut self) -> u64 {
        self.last_run += 1;
        self.last_run
    }

    pub fn check_health(&mut self, ledger: &mut Ledger, wave: usize) {
        let (has_passed, now) = (!self.has_fault(4), self.world.now);
        self.world.tell(format!("  {} is healthy: {has_passed}", WAVES[wave]));
        self.world.healthy_at[wave].extend(has_passed.then_some(now));
        ledger.record(LedgerEvent::HealthChecked { wave: WAVES[wave], started_at: now, has_passed }, now);
    }

    pub fn run(mut self, mut driver: impl Driver) -> Result<(), Violation> {
        driver.note_merge(&mut self);
        self.converge(&mut driver);
        self.world.story.truncate(1);
        self.has_faults = self.rng.u8(..4) > 0;
        let (last, turns_per_event) = (self.world.history.commits.len() - 1, self.rng.usize(2..16));
        while self.world.tip < last && self.world.violation.is_none() {
            match self.rng.u8(..16) {
                0..=3 => {
                    self.world.merge();
                    driver.note_merge(&mut self);
                }
                4..=7 => self.world.now.0 += self.rng.u64(1..16 * HOUR),
                8 => self.give_command(),
                9 => {
                    let id = self.rng.choice(self.world.history.places.keys()).unwrap();
                    driver.start(&mut self, Some(Filter::new(&[id.to_string()]).unwrap()));
                }
                _ => driver.start(&mut self, None),
            }
            for _ in 0..self.rng.usize(..turns_per_event) {
                self.world.now.0 += 1;
                driver.turn(&mut self);
            }
        }
        self.has_faults = false;
        self.command(CommandKind::Resume, None);
        self.converge(&mut driver);
        self.world.violation.map_or(Ok(()), |rule| Err(Violation { rule, story: self.world.story.join("\n") }))
    }

    fn converge(&mut self, driver: &mut impl Driver) {
        for _ in 0..RUNS_TO_CONVERGE {
            driver.start(self, None);
            let has_ended = (0..MAX_TURNS).any(|_| !driver.turn(self));
            self.world.check(Rule::Converges, has_ended, || "a run does not end".into());
            let head = self.world.history.head(&self.ledger);
            let is_at_the_tip = number_of(&self.ledger, self.ledger.head_sequence()) == self.world.tip;
            if self.world.violation.is_some() || is_at_the_tip && due::units(head, &self.ledger, |_| true).is_empty() {
                break;
            }
            // Only a person can say that a change is right for one wave after it was reverted in an earlier one.
            let waits = self.waits().into_iter().filter(|(_, wait)| matches!(wait, Wait::RevertedEarlier { .. }));
            waits
                .map(|(place, _)| place.wave())
                .unique()
                .for_each(|wave| self.command(CommandKind::Promote, Some(wave)));
            self.world.now.0 += 7 * HOUR;
        }
        let (world, waits) = (&self.world, self.waits());
        let differs = |place: &&Place| world.live(**place) != world.wanted(**place, world.tip);
        let behind = world.history.places.values().filter(differs).map(|place| place.id()).collect_vec();
        self.world.check(Rule::Converges, behind.is_empty() && waits.is_empty(), || {
            format!("{behind:?} are behind: {waits:?}")
        });
    }

    fn waits(&self) -> Vec<(Place, Wait)> {
        let (history, ledger) = (self.world.history, &self.ledger);
        // As an apply sees it, since a unit's own failure would hide what else it waits for.
        let request = Request { failures: Failures::Retry, ..Request::of_a_reader(ledger) };
        let decisions = reconcile::reconcile(history.head(ledger), ledger, request, self.world.now);
        decisions.waits.into_iter().map(|(id, wait)| (history.places[&id], wait)).collect()
    }

    fn give_command(&mut self) {
        let wave = self.rng.usize(..WAVES.len());
        match self.rng.u8(..4) {
            _ if self.world.paused.contains(&true) => self.command(CommandKind::Resume, None),
            0 => self.command(CommandKind::Pause, None),
            1 => self.command(CommandKind::Pause, Some(wave)),
            _ => self.command(CommandKind::Promote, Some(wave)),
        }
    }

    fn command(&mut self, kind: CommandKind, wave: Option<usize>) {
        let (world, ledger) = (&mut self.world, &mut self.ledger);
        world.tell(format!("{kind:?} {:?}", wave.map(|wave| WAVES[wave])));
        let (head, sequence, mut promoted) = (world.history.head(ledger), ledger.head_sequence(), Vec::new());
        if let (CommandKind::Promote, Some(wave)) = (kind, wave) {
            ledger.record(LedgerEvent::Step { head, requested: &Selection::new() }, world.now);
            promoted = due::to_promote(head, ledger, wave, world.now);
            world.promote(wave, number_of(ledger, sequence));
        } else {
            let paused = world.paused.iter_mut().enumerate().filter(|(own, _)| wave.is_none_or(|wave| wave == *own));
            paused.for_each(|(_, is_paused)| *is_paused = kind == CommandKind::Pause);
        }
        let (wave, by) = (wave.map(|wave| WAVES[wave].to_owned()), "operator".to_owned());
        let command = Command { kind, wave, only: Vec::new(), reason: None, by, at: world.now, sequence };
        if self.broken != Some(Rule::NotPaused) || kind != CommandKind::Pause {
            ledger.record(LedgerEvent::Command(&command, &promoted), world.now);
        }
    }
}
