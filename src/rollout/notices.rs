//! The situations that people are told of, as the ledger shows them.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{
        change_name::ChangeName,
        id::{CommitNumber, UnitId},
    },
    repo::{config::schema::NoticeKind, fleet::Fleet},
    rollout::{
        changes,
        ledger::{CommandKind, Ledger, Record, Situation, StopReason, due},
    },
};

/// What there is to say of a situation.
#[derive(Default)]
pub struct SituationDetails {
    pub units: Vec<UnitId>,
    /// The end of what a failed health check has printed.
    pub health_output: Option<String>,
    pub has_lost_jobs: bool,
    /// Why `on_failure` has aborted the change.
    pub rollback_cause: Option<String>,
    /// The environment whose reviewers are waited for.
    pub environment: Option<String>,
    /// Who has done what from their own machine.
    pub by_hand: Option<String>,
    /// Who merged the change.
    pub merged_by: Option<String>,
}

pub struct SituationNews {
    pub present: BTreeSet<Situation>,
    /// Those that were entered, and the changes that are done.
    pub to_tell: Vec<(Situation, SituationDetails)>,
}

/// Compares how things stand with how they stood when people were last told. Only `kinds` are watched.
pub fn news(head: &Fleet, ledger: &Ledger, kinds: &BTreeSet<NoticeKind>) -> SituationNews {
    let mut found = Situations {
        ledger,
        all: BTreeMap::new(),
    };
    found.add_units(head);
    found.add_waves(head);
    if kinds.contains(&NoticeKind::Done) {
        for change in changes::under_way(head, ledger) {
            let is_uncommitted =
                change.name.commit.is_none() && change.name != changes::name_of_a_request();
            if !change.is_aborted && !is_uncommitted {
                found.entry(NoticeKind::Done, None, Some(change.name));
            }
        }
    }
    found
        .all
        .retain(|situation, _| kinds.contains(&situation.kind));
    let mut present: BTreeSet<Situation> = found.all.keys().cloned().collect();
    let mut to_tell = Vec::new();
    for (situation, details) in found.all {
        if situation.kind != NoticeKind::Done && !ledger.situations.contains(&situation) {
            to_tell.push((situation, details));
        }
    }
    for old in &ledger.situations {
        if old.kind == NoticeKind::Drift {
            present.insert(old.clone());
        } else if old.kind == NoticeKind::Done
            && !present.contains(old)
            && !was_aborted(ledger, old)
        {
            if is_in_trouble(&present, old) {
                present.insert(old.clone());
            } else {
                to_tell.push((old.clone(), SituationDetails::default()));
            }
        }
    }
    SituationNews { present, to_tell }
}

/// A change that every unit has is not done while a health check fails with it.
fn is_in_trouble(present: &BTreeSet<Situation>, under_way: &Situation) -> bool {
    present
        .iter()
        .any(|other| other.kind == NoticeKind::Failed && other.change == under_way.change)
}

fn was_aborted(ledger: &Ledger, situation: &Situation) -> bool {
    let commit = situation
        .change
        .as_ref()
        .and_then(|change| change.commit.as_ref());
    let last = ledger.commands.iter().rfind(|command| {
        command
            .change
            .as_ref()
            .is_some_and(|change| change.name.commit.as_ref() == commit)
    });
    last.is_some_and(|command| command.kind == CommandKind::Abort)
}

struct Situations<'a> {
    ledger: &'a Ledger,
    all: BTreeMap<Situation, SituationDetails>,
}

impl Situations<'_> {
    /// A change may have learned its title or its pull request since people were told, and is still the same one.
    fn entry(
        &mut self,
        kind: NoticeKind,
        wave: Option<&str>,
        change: Option<ChangeName>,
    ) -> &mut SituationDetails {
        let commit_of = |situation: &Situation| {
            situation
                .change
                .as_ref()
                .map(|change| change.commit.clone())
        };
        let new = Situation {
            kind,
            wave: wave.map(str::to_owned),
            change,
        };
        let is_the_same = |old: &&Situation| {
            old.kind == kind && old.wave == new.wave && commit_of(old) == commit_of(&new)
        };
        let merged_by = self
            .ledger
            .commits
            .iter()
            .rfind(|seen| Some(seen.commit.clone()) == commit_of(&new))
            .and_then(|seen| seen.pushed_by.clone());
        let situation = self
            .ledger
            .situations
            .iter()
            .find(is_the_same)
            .cloned()
            .unwrap_or(new);
        self.all
            .entry(situation)
            .or_insert_with(|| SituationDetails {
                merged_by,
                ..SituationDetails::default()
            })
    }

    /// The newest change that an apply at `commit` brings the unit.
    fn brought(&self, record: &Record, commit: CommitNumber) -> Option<ChangeName> {
        let brought = record
            .pending()
            .iter()
            .rfind(|change| change.is_brought_at(commit));
        match record
            .rollback_of
            .last()
            .copied()
            .or(brought.map(|change| change.commit))
        {
            Some(number) => Some(self.ledger.change_name(number)),
            None => record
                .request_by_hand()
                .map(|_| changes::name_of_a_request()),
        }
    }

    fn add_units(&mut self, head: &Fleet) {
        for (id, record) in &self.ledger.units {
            if let Some((failure, end)) = record.failure.as_ref().zip(record.last_end) {
                let wave = &head.config.waves[due::wave_of(head, head.units.get(id), Some(record))];
                let kind = if failure.is_held {
                    NoticeKind::Held
                } else {
                    NoticeKind::Failed
                };
                let change = self.brought(record, end.attempt.commit);
                self.entry(kind, Some(&wave.name), change)
                    .units
                    .push(id.clone());
            }
        }
    }

    fn add_waves(&mut self, head: &Fleet) {
        let ledger = self.ledger;
        for abort in ledger.commits.iter().filter_map(|seen| seen.abort.as_ref()) {
            if let Some(wave) = &abort.command.wave {
                let change = abort
                    .command
                    .change
                    .as_ref()
                    .map(|change| change.name.clone());
                self.entry(NoticeKind::Failed, Some(wave), change)
                    .rollback_cause
                    .clone_from(&abort.command.reason);
            }
        }
        for (position, wave) in head.config.waves.iter().enumerate() {
            let name = Some(wave.name.as_str());
            let sick = ledger
                .health
                .get(&wave.name)
                .filter(|check| wave.health.is_some() && !check.result.has_passed);
            let has_lost_jobs = ledger.stops.get(&wave.name) == Some(&StopReason::LostTwice);
            if sick.is_some() || has_lost_jobs {
                let change = self.suspect(head, position);
                let details = self.entry(NoticeKind::Failed, name, change);
                details.health_output = sick.map(|check| check.output.clone().unwrap_or_default());
                details.has_lost_jobs = has_lost_jobs;
            }
            if let Some(reservation) = ledger.reservations.get(&wave.name)
                && reservation.awaits.is_some()
                && !reservation.is_cancelled
                && let Some((id, commit)) =
                    reservation.units.iter().max_by_key(|(_, commit)| **commit)
            {
                let change = ledger
                    .get(id)
                    .and_then(|record| self.brought(record, *commit));
                let details = self.entry(NoticeKind::Approval, name, change);
                details.units.extend(reservation.units.keys().cloned());
                details.environment.clone_from(&reservation.awaits);
            }
        }
    }

    /// The change to name for trouble with a whole wave: the one that it was first told with, or else the newest there.
    fn suspect(&self, head: &Fleet, position: usize) -> Option<ChangeName> {
        let wave = &head.config.waves[position].name;
        let mut known = self.ledger.situations.iter().chain(self.all.keys());
        if let Some(told) =
            known.find(|old| old.kind == NoticeKind::Failed && old.wave.as_ref() == Some(wave))
        {
            return told.change.clone();
        }
        let records = self.ledger.units.iter().filter(|(id, _)| {
            head.units
                .get(id)
                .is_some_and(|unit| unit.wave == Some(position))
        });
        let tried = records.flat_map(|(_, record)| {
            record.changes.iter().filter(|change| {
                change.commit <= record.base_for_picks() || change.open_pick().is_some()
            })
        });
        Some(
            self.ledger
                .change_name(tried.map(|change| change.commit).max()?),
        )
    }
}
