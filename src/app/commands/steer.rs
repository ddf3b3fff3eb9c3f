//! Checks a promotion, an abort or the end of one before it is recorded, and says what will come of it.

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;

use crate::{
    app::{picks, project::Project},
    model::{
        id::UnitId,
        reason::Reason,
        text::{count, some_of, suggest},
    },
    repo::{affected::filter::Filter, config::Config, fleet::Fleet},
    rollout::{
        ledger::{Command, CommandKind, Event, Ledger, MergedChange},
        reconcile, steering,
    },
};

const MAX_NAMES: usize = 5;

pub struct Steering<'a> {
    pub project: &'a Project,
    pub head: &'a Fleet,
    /// As it is before the command.
    pub ledger: &'a Ledger,
    pub command: &'a Command,
    /// What will carry the command out, at the start of a sentence.
    pub next: &'a str,
}

pub fn position_of(config: &Config, wave: &str) -> Result<usize> {
    let known = || suggest(wave, config.waves.iter().map(|wave| wave.name.as_str()));
    config
        .position_of(wave)
        .with_context(|| format!("there is no wave `{wave}`\n  fix: {}", known()))
}

impl Steering<'_> {
    /// Returns the units that the command promotes, and what to tell the operator.
    pub fn check(&self) -> Result<(Vec<UnitId>, String)> {
        match (self.command.kind, &self.command.change) {
            (CommandKind::Abort, Some(change)) => Ok((Vec::new(), self.abort(change))),
            (CommandKind::Resume, Some(change)) => {
                ensure!(
                    steering::is_aborted(self.ledger, change),
                    "{} is not aborted\n  fix: to end a pause, leave out --change",
                    change.name
                );
                Ok((
                    Vec::new(),
                    format!(
                        "Resumed {}. {} starts it again, from the first wave.",
                        change.name, self.next
                    ),
                ))
            }
            _ => self.promote(),
        }
    }

    fn promote(&self) -> Result<(Vec<UnitId>, String)> {
        let Self {
            head,
            ledger,
            command,
            next,
            ..
        } = self;
        let wave = command.wave.as_deref().unwrap_or_default();
        let position = position_of(&head.config, wave)?;
        let filter =
            Filter::new(&command.only)?.checked(head.units.keys().chain(ledger.units.keys()))?;
        let promoted = steering::to_promote(
            head,
            ledger,
            position,
            &filter,
            command.change.as_ref(),
            command.at,
        )?;
        if promoted.is_empty() {
            let what = command
                .change
                .as_ref()
                .map(|change| format!(" of {}", change.name))
                .unwrap_or_default();
            return Ok((
                promoted,
                format!("Nothing{what} is due in wave {wave}, so nothing was promoted."),
            ));
        }
        let after = self.ledger_after(&promoted);
        if let Some((_, error)) = self.cannot_be_picked(&after, &promoted).into_iter().next() {
            return Err(anyhow!(
                "{error:#}\n  fix: promote that first, or merge the fix as a change that stands alone"
            ));
        }
        let units = count(promoted.len(), "unit");
        let mut lines = vec![match reconcile::pause(
            &head.config,
            ledger,
            &head.config.waves[position],
        ) {
            Some(_) => format!("Promoted {units} in wave {wave}. It is paused, so resume it too."),
            None => format!(
                "Promoted {units} in wave {wave}. {next} waits for no earlier wave, bake, soak or window."
            ),
        }];
        match &command.change {
            Some(change) => lines.push(format!(
                "They get {} alone, on top of what they run.",
                change.name
            )),
            None => {
                let carried = steering::lacked_by(ledger, promoted.iter());
                lines.extend(
                    carried
                        .iter()
                        .map(|change| format!("It carries {}.", change.name)),
                );
            }
        }
        Ok((promoted, lines.join("\n")))
    }

    fn abort(&self, change: &MergedChange) -> String {
        let after = self.ledger_after(&[]);
        let mut going_back = Vec::new();
        let mut keeping = Vec::new();
        for (id, record) in &after.units {
            let had = record.changes.iter().filter(|had| {
                change.commits.contains(&had.commit)
                    && had.is_direct
                    && (had.commit <= record.base_for_picks() || had.is_had_alone())
            });
            let is_kept = had.clone().any(|had| {
                reconcile::keeps_the_change(&self.head.config, &after, record, had.commit)
            });
            if !record.rollback_of.is_disjoint(&change.commits) {
                going_back.push(id.clone());
            } else if is_kept {
                keeping.push(id);
            }
        }
        let mut lines = vec![match going_back.len() {
            0 => format!("Aborted {}. No more units get it.", change.name),
            units => format!(
                "Aborted {}. {} takes it off {}.",
                change.name,
                self.next,
                count(units, "unit")
            ),
        }];
        if !keeping.is_empty() {
            lines.push(format!(
                "It stays on {}, since a stepwise value, a moved block, or a unit that is added, renamed or removed is never taken back.",
                some_of(keeping, MAX_NAMES)
            ));
        }
        for (units, error) in self.cannot_be_picked(&after, &going_back) {
            lines.push(format!(
                "It cannot be taken off {}, so merge a revert: {error:#}",
                some_of(units, MAX_NAMES)
            ));
        }
        let mut waves = self.head.config.waves.iter();
        if !going_back.is_empty()
            && waves.any(|wave| reconcile::pause(&self.head.config, &after, wave).is_some())
        {
            lines.push("A wave that is paused keeps it until you resume that wave.".to_owned());
        }
        lines.push("Revert it on main, or replace its values. Until then, its units get no later change unless you promote that.".to_owned());
        lines.join("\n")
    }

    fn ledger_after(&self, promoted: &[UnitId]) -> Ledger {
        let now = self.command.at;
        let mut after = self.ledger.clone();
        after.record(
            &Event::Command(self.command.clone(), promoted.to_vec()),
            now,
        );
        after.record_all(&reconcile::upkeep(self.head, &after, now), now);
        after
    }

    /// Those of `units` for which git cannot make the commit that they are due for, each group with the cause.
    fn cannot_be_picked<'u>(
        &self,
        after: &Ledger,
        units: &'u [UnitId],
    ) -> Vec<(Vec<&'u UnitId>, anyhow::Error)> {
        let recipe = |id: &'u UnitId| {
            let record = after.get(id).filter(|record| record.is_being_steered())?;
            let base = after.bases_for_picks(record).pop();
            Some((base.map(|base| (base, record.picks_onto(base))), id))
        };
        let mut failures = Vec::new();
        for (recipe, units) in units
            .iter()
            .filter_map(recipe)
            .into_group_map()
            .into_iter()
            .sorted()
        {
            let error = match recipe {
                None => Some(anyhow!(
                    "{}: {}",
                    some_of(&units, MAX_NAMES),
                    Reason::NoCommitToStartFrom
                )),
                Some((_, picked)) if picked.is_empty() => None,
                Some((base, picked)) => {
                    picks::fleet(self.project, after, base, &picked, units.iter().copied()).err()
                }
            };
            failures.extend(error.map(|error| (units, error)));
        }
        failures
    }
}
