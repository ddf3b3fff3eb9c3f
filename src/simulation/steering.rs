//! An operator who ships hotfixes and aborts changes.

use itertools::Itertools;

use super::{
    Guarantee,
    operator::{RunKind, SimulatedDriver, Simulation},
    repository::{WAVES, index_of},
};
use crate::{
    model::id::{CommitNumber, UnitId},
    repo::affected::filter::Filter,
    rollout::{
        changes,
        ledger::{Command, CommandKind, Event, MergedChange},
        reconcile, steering,
    },
};

/// Each held plan takes a run of its own to accept.
const RUNS_TO_ROLL_BACK: usize = 6;

impl Simulation<'_> {
    pub fn steer(&mut self) {
        let head = self.world.repository.head(&self.ledger);
        self.record(reconcile::upkeep(head, &self.ledger, self.world.now));
        let Some(change) = self.rng.choice(changes::merged(&self.ledger)) else {
            return;
        };
        if steering::is_aborted(&self.ledger, &change) {
            self.end_the_abort(change);
        } else if self.rng.bool() {
            self.abort(change);
        } else {
            self.promote_alone(change);
        }
    }

    /// Checks that the aborted changes have been taken off, and then lets them roll out again.
    pub fn end_the_aborts(&mut self, driver: &mut dyn SimulatedDriver) {
        if self.world.aborted.is_empty() {
            return;
        }
        self.finish_runs(driver);
        for _ in 0..RUNS_TO_ROLL_BACK {
            driver.start(RunKind::ByHand, self);
            self.finish_runs(driver);
        }
        let repository = self.world.repository;
        let tip = &repository.commits[self.world.tip()];
        let mut left = self.world.running_aborted();
        // A unit keeps a change if it has been added or renamed since.
        left.retain(|(place, commit)| {
            let before = &repository.commits[commit - 1];
            before.values(*place).is_some()
                && tip.values(*place).is_some()
                && before.id(*place) == tip.id(*place)
        });
        self.world
            .check(Guarantee::NotAborted, left.is_empty(), || {
                format!("{left:?} still run aborted values")
            });
        for commit in self.world.aborted.clone() {
            let number = CommitNumber(commit as u64 + 1);
            if self.ledger.commit(number).is_some() {
                self.end_the_abort(self.ledger.change_with(number));
            }
        }
        self.world.aborted.clear();
    }

    fn abort(&mut self, change: MergedChange) {
        let commits = change.commits.iter().copied().map(index_of);
        self.world.aborted.extend(commits.clone());
        self.world.ever_aborted.extend(commits);
        if self.broken != Some(Guarantee::NotAborted) {
            self.give(CommandKind::Abort, None, change, Vec::new());
        }
    }

    fn end_the_abort(&mut self, change: MergedChange) {
        for commit in &change.commits {
            self.world.aborted.remove(&index_of(*commit));
        }
        self.give(CommandKind::Resume, None, change, Vec::new());
    }

    /// The stand-in for git cannot pick a change onto a commit that lacks the unit, nor one that renames or removes it.
    fn promote_alone(&mut self, change: MergedChange) {
        let repository = self.world.repository;
        let wave = self.rng.usize(..WAVES.len());
        let head = repository.head(&self.ledger);
        let commit = index_of(*change.commits.first().unwrap());
        let Ok(mut units) = steering::to_promote(
            head,
            &self.ledger,
            wave,
            &Filter::default(),
            Some(&change),
            self.world.now,
        ) else {
            // Refused, since the wave has a unit that was never applied.
            return;
        };
        units.retain(|id| {
            let record = &self.ledger.units[id];
            let since = index_of(record.applied_commit.max(CommitNumber(1)));
            record.applied.is_some()
                && repository.commits[since..=self.world.tip()]
                    .iter()
                    .all(|commit| commit.fleet.units.contains_key(id))
        });
        for id in &units {
            self.world.promote_alone(repository.places[id], commit);
        }
        self.give(CommandKind::Promote, Some(WAVES[wave]), change, units);
    }

    fn give(
        &mut self,
        kind: CommandKind,
        wave: Option<&str>,
        change: MergedChange,
        units: Vec<UnitId>,
    ) {
        let commits = change.commits.iter().copied().map(index_of).collect_vec();
        self.world
            .tell(format!("{kind:?} {commits:?} {}", units.iter().join(" ")));
        let command = Command {
            kind,
            wave: wave.map(str::to_owned),
            change: Some(change),
            only: Vec::new(),
            reason: None,
            by: "operator".into(),
            at: self.world.now,
            head: self.ledger.head_number(),
        };
        self.record([Event::Command(command, units)]);
    }
}
