//! What one wave's job is to do.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{
    baton::{Baton, Task},
    drift::Survey,
    due,
    gate::Upstream,
    identity::Phase,
    inputs::Handed,
    legs::{self, Demand, result::Cipher},
    record::{Ledger, Ticket},
    removal::{self, Evidence, Removed},
};
use crate::{
    model::{
        id::UnitId,
        outcome::{Cause, Outcome, Status},
    },
    repo::{
        affected::{self, Change, Selection, filter::Filter},
        fleet::{
            Fleet,
            unit::{Link, Unit},
        },
    },
};

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub wave: String,
    pub units: Selection,
    /// What later waves take from these units, and from others of the wave that are only read.
    pub demands: BTreeMap<UnitId, Demand>,
    /// Set where anything is to be applied.
    pub ticket: Option<Ticket>,
    /// The run's attempt in which the order was given.
    pub attempt: u64,
}

impl Order {
    /// Reading needs no approval.
    pub fn phase(&self) -> Phase {
        if self.ticket.is_some() { Phase::Apply } else { Phase::Plan }
    }
}

/// What is left of a task once the waves before `first` are done.
pub fn ahead(fleet: &Fleet, ledger: &Ledger, task: Task, filter: &Filter, first: usize) -> Selection {
    // What an earlier wave applied is in the ledger by now. What it only planned is not.
    let counts =
        |unit: &Unit| task != Task::Apply || unit.wave >= Some(first) && !unit.is_frozen() && !unit.is_excluded();
    let mut selection = match task {
        Task::Drift => due::ever_applied(fleet, ledger),
        _ if filter.is_everything() => due::among(fleet, ledger, counts),
        _ => affected::everything(fleet).into_iter().chain(due::removed(fleet, ledger)).collect(),
    };
    let is_ahead = |unit: &Unit| unit.wave >= Some(first) && counts(unit) && !unit.is_excluded();
    selection.retain(|id, _| filter.takes(id) && fleet.units.get(id).is_none_or(is_ahead));
    selection
}

/// A wave's order before it is claimed, and the units that need no job.
pub struct Draft {
    pub order: Order,
    pub decided: Vec<Outcome>,
}

/// A rollout that has come to one wave.
pub struct Outlook<'a> {
    fleet: &'a Fleet,
    ledger: &'a Ledger,
    baton: &'a Baton,
    filter: &'a Filter,
    wave: usize,
    ahead: Selection,
}

impl<'a> Outlook<'a> {
    pub fn new(fleet: &'a Fleet, ledger: &'a Ledger, baton: &'a Baton, filter: &'a Filter, wave: usize) -> Self {
        let mut ahead = ahead(fleet, ledger, baton.request.task, filter, wave);
        ahead.retain(|id, selected| {
            selected.change != Change::Removed || baton.request.task != Task::Apply || is_unwanted(ledger, id)
        });
        Self { fleet, ledger, baton, filter, wave, ahead }
    }

    /// The units that `draft` needs as they were last applied.
    pub fn as_applied(&self) -> Vec<UnitId> {
        match self.baton.request.task {
            Task::Apply => {
                due::removed(self.fleet, self.ledger).into_keys().filter(|id| is_unwanted(self.ledger, id)).collect()
            }
            Task::Drift => Survey::of(self.fleet, self.ledger, &self.ahead).behind,
            Task::Plan => Vec::new(),
        }
    }

    /// `lost` are those of them that were not found.
    pub fn draft(&self, past: &Removed<'_>, lost: &[Outcome], attempt: u64) -> Draft {
        let (fleet, waves, request) = (self.fleet, &self.fleet.config.waves, &self.baton.request);
        // A removed unit whose wave has gone too falls to the last.
        let wave_of = |id: &UnitId| {
            let name = past.get(id).and_then(|(old, unit)| old.wave_name(unit));
            let named = || waves.iter().position(|wave| Some(wave.name.as_str()) == name);
            fleet.units.get(id).and_then(|unit| unit.wave).or_else(named).unwrap_or(waves.len() - 1)
        };
        let own = self.ahead.clone().into_iter().filter(|(id, _)| wave_of(id) == self.wave);
        let (mut units, removed): (Selection, Selection) = own.partition(|(id, _)| fleet.units.contains_key(id));
        let decided = if request.task == Task::Apply {
            let has_consent = |id: &UnitId| {
                request.allow_destroy || self.baton.warrants.get(id).is_some_and(|warrant| warrant.is_labelled)
            };
            let (template_env, answers) = &Default::default();
            let evidence = Evidence { live: fleet, removed: past, ledger: self.ledger, template_env, answers };
            let removal = removal::decide(&evidence, |id| removed.contains_key(id), has_consent);
            units.extend(removal.doomed.into_iter().filter_map(|id| Some((id.clone(), removed.get(&id)?.clone()))));
            let lost = lost.iter().filter(|lost| removed.contains_key(&lost.id)).cloned();
            let is_frozen_here =
                |unit: &Unit| unit.is_frozen() && unit.wave == Some(self.wave) && self.filter.takes(&unit.id);
            let frozen = due::frozen(fleet, &due::among(fleet, self.ledger, is_frozen_here));
            removal.spared.into_iter().chain(lost).chain(frozen).collect()
        } else {
            removal::listed(&removed).collect()
        };
        let later = self.ahead.keys().filter(|id| wave_of(id) > self.wave);
        let demands =
            self.demands(&units, later.filter_map(|id| past.get(id).map(|(_, unit)| *unit).or(fleet.units.get(id))));
        Draft { order: Order { wave: waves[self.wave].name.clone(), units, demands, ticket: None, attempt }, decided }
    }

    /// What `consumers`, of later waves, need this wave's job to hand on. It runs `running`.
    fn demands<'u>(&self, running: &Selection, consumers: impl Iterator<Item = &'u Unit>) -> BTreeMap<UnitId, Demand> {
        let mut demands =
            legs::demands(consumers, |id| self.fleet.units.get(id).is_some_and(|unit| unit.wave == Some(self.wave)));
        demands.retain(|id, demand| {
            let applied = self.ledger.get(id).and_then(|record| record.applied.as_ref());
            let is_in_ledger =
                applied.is_some_and(|applied| !applied.withheld.iter().any(|name| demand.values.has(name)));
            running.contains_key(id) || !demand.values.is_nothing() && !is_in_ledger
        });
        demands
    }
}

/// What a newer commit added is in the ledger too, and is not this run's to remove.
fn is_unwanted(ledger: &Ledger, id: &UnitId) -> bool {
    ledger.get(id).and_then(|record| record.pending.as_ref()).is_some_and(|pending| pending.wanted.is_none())
}

pub fn superseded(units: &Selection) -> Vec<Outcome> {
    units.keys().map(|id| Outcome::stopped(id.clone(), Status::Skipped, Cause::Superseded)).collect()
}

/// A job's identity cannot read the states of other waves. Their outputs come from this run, or else the ledger.
pub fn handed<'a>(
    consumers: impl Iterator<Item = (&'a Fleet, &'a Unit)>,
    baton: &Baton,
    ledger: &Ledger,
    cipher: &Cipher,
) -> BTreeMap<UnitId, Handed> {
    let is_apply = baton.request.task == Task::Apply;
    let needs = consumers.flat_map(|(fleet, unit)| {
        let is_elsewhere = move |id: &UnitId| fleet.units.get(id).is_some_and(|upstream| upstream.wave != unit.wave);
        unit.needs.iter().filter(move |need| !need.used.is_nothing() && is_elsewhere(&need.unit))
    });
    // A unit that reads a state itself cares only for what is planned to change in it.
    let needs = needs
        .filter(|need| matches!(need.link, Link::Passed { .. }) || !is_apply && baton.exports.contains_key(&need.unit));
    let one = |id: &UnitId| {
        let applied = ledger.get(id).and_then(|record| record.applied.as_ref());
        let mut handed =
            baton.exports.get(id).map_or_else(|| Handed::from_ledger(id, applied), |export| cipher.import(id, export));
        if let (Upstream::Planned(outputs), true) = (&handed.upstream, is_apply) {
            handed.upstream = Upstream::Applied(outputs.clone());
        }
        (id.clone(), handed)
    };
    needs.map(|need| &need.unit).unique().map(one).collect()
}
