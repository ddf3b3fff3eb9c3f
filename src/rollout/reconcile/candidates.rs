//! The facts about each unit that the rules go by.

use std::{collections::HashMap, sync::LazyLock};

use rayon::prelude::*;

use super::{Failures, Request, Scope, Wait};
use crate::{
    model::{
        id::{CommitNumber, UnitId},
        time::Moment,
    },
    repo::{
        affected::Selected,
        config::Wave,
        fleet::{
            Fleet,
            unit::{Need, Unit},
        },
    },
    rollout::ledger::{Done, End, Ending, Ledger, LeftDue, Record, SeenCommit, UnitChange, WaveAssignment, due},
};

pub struct Candidates<'a> {
    pub head: &'a Fleet,
    pub ledger: &'a Ledger,
    pub request: Request<'a>,
    pub now: Moment,
    /// The head's units by id, and then the removed ones.
    pub all: Vec<Candidate<'a>>,
}

pub struct Candidate<'a> {
    pub id: &'a UnitId,
    /// `None` if it is removed.
    pub unit: Option<&'a Unit>,
    pub record: &'a Record,
    pub wave: usize,
    /// The candidates that it needs, by position, each with whether it consumes any of their outputs.
    pub needs: Vec<(usize, bool)>,
    /// Why it is to run. `None` if it is current, or if this run is done with it.
    pub due: Option<Selected>,
    pub has_new_inputs: bool,
    pub is_in_scope: bool,
    /// It is frozen, excluded or manual, so others do not wait for it.
    pub set_aside: Option<Wait>,
    pub is_assigned: bool,
    /// How it ended, if it is not to be tried again at that commit.
    pub ended: Option<End>,
}

impl<'a> Candidates<'a> {
    pub fn of(head: &'a Fleet, ledger: &'a Ledger, request: Request<'a>, now: Moment) -> Self {
        let mut own = Self { head, ledger, request, now, all: Vec::new() };
        let positions: HashMap<&UnitId, usize> = head.units.keys().zip(0..).collect();
        let staying = head.units.par_iter().map(|(id, unit)| {
            let need = |need: &Need| Some((*positions.get(&need.unit)?, !need.used.is_nothing()));
            let needs = unit.needs.iter().filter_map(need).collect();
            Candidate { needs, ..own.candidate(id, Some(unit), due::reason(unit, ledger)) }
        });
        let mut all: Vec<Candidate<'a>> = staying.collect();
        for (id, selected) in due::removed(head, ledger) {
            all.extend(ledger.units.get_key_value(&id).map(|(id, _)| own.candidate(id, None, Some(selected))));
        }
        own.all = all;
        own
    }

    fn candidate(&self, id: &'a UnitId, unit: Option<&'a Unit>, reason: Option<Selected>) -> Candidate<'a> {
        static NO_RECORD: LazyLock<Record> = LazyLock::new(Record::default);
        let Self { head, ledger, request, .. } = self;
        let record = ledger.get(id).unwrap_or(&NO_RECORD);
        let wave = due::wave_of(head, unit, Some(record));
        let named = request.scope.named().get(id);
        let is_requested = record.pending().next().is_some_and(|change| change.sequence == CommitNumber::NONE);
        let has_news_from_upstream = |end: &End| {
            let ends = unit.iter().flat_map(|unit| &unit.needs).filter_map(|need| ledger.get(&need.unit)?.last_end);
            { ends }.any(|own| own.ending == Ending::Done && own.attempt.assignment > end.attempt.assignment)
        };
        let is_final = |end: &End| match end.ending {
            Ending::HasChanges => request.shared_batch.is_some() && end.attempt.assignment >= request.first_assignment,
            _ if end.attempt.assignment >= request.first_assignment => true,
            Ending::Deferred | Ending::Skipped if has_news_from_upstream(end) => false,
            Ending::Done | Ending::Targeted => false,
            _ => request.failures == Failures::Leave,
        };
        let has_yet_to_end = |own: &WaveAssignment| record.last_end.is_none_or(|end| end.attempt.assignment != own.id);
        let mut candidate = Candidate {
            id,
            unit,
            record,
            wave,
            needs: Vec::new(),
            due: named.filter(|_| is_requested || reason.is_some()).cloned().or(reason),
            has_new_inputs: unit.is_some_and(|unit| due::changed_upstream(unit, ledger).is_some()),
            is_in_scope: named.is_some() || matches!(request.scope, Scope::Due),
            set_aside: self.set_aside(id, unit, wave),
            is_assigned: ledger.standing().any(|(_, own)| own.units.contains(id) && has_yet_to_end(own)),
            ended: record.last_end.filter(is_final),
        };
        if candidate.ended.is_some() && candidate.open(false).next().is_none() {
            candidate.due = None;
        }
        candidate
    }

    fn set_aside(&self, id: &UnitId, unit: Option<&Unit>, wave: usize) -> Option<Wait> {
        let name = &self.head.config.waves[wave].name;
        let freeze = |fleet: &Fleet| match fleet.units.get(id) {
            Some(unit) => fleet.freeze(unit, self.now),
            None => fleet.freeze_of_removed(id, name, self.now),
        };
        let from_before = self.ledger.get(id).and_then(|record| record.last_freeze.clone());
        let from_before = from_before.filter(|freeze| unit.is_none() && freeze.holds_at(self.now));
        let frozen =
            freeze(self.head).or_else(|| freeze(self.request.newer?)).or(from_before.map(|freeze| ("removal", freeze)));
        frozen
            .map(|(on, freeze)| Wait::Frozen(on, freeze))
            .or(unit.filter(|unit| unit.is_excluded()).map(|_| Wait::Excluded))
            .or(unit.filter(|unit| unit.config.is_manual && !self.request.names_units).map(|_| Wait::Manual))
    }

    pub fn wave(&self, position: usize) -> &'a Wave {
        &self.head.config.waves[position]
    }

    /// A commit as messages name it.
    pub fn name_of(&self, sequence: CommitNumber) -> String {
        match self.ledger.known_as(sequence) {
            Some(SeenCommit { commit: Some(commit), has_edits: false, .. }) => commit.short().to_owned(),
            Some(_) => "an uncommitted change".into(),
            None => "this apply".into(),
        }
    }
}

impl<'a> Candidate<'a> {
    /// The changes that an apply would bring it. `follows` says that an upstream is applied along with it.
    pub fn open(&self, follows: bool) -> impl DoubleEndedIterator<Item = &'a UnitChange> + Clone {
        self.record.changes.iter().filter(move |change| self.is_open(change, follows))
    }

    pub fn is_open(&self, change: &UnitChange, follows: bool) -> bool {
        let is_over = |end: End| end.ending.is_success() && change.sequence <= end.attempt.sequence;
        change.done.is_none()
            && (follows || self.due.is_some() && (change.is_direct || self.has_new_inputs))
            && !self.ended.is_some_and(is_over)
    }

    /// When it got `change`, or as much of it as this run's `--target` asks for.
    pub fn done(&self, change: &UnitChange) -> Option<Done> {
        let is_targeted = |end: End| end.ending == Ending::Targeted && change.sequence <= end.attempt.sequence;
        match self.record.left_due {
            Some(LeftDue::ByTarget(done)) if self.ended.is_some_and(is_targeted) => change.done.or(Some(done)),
            _ => change.done,
        }
    }

    /// Whether an apply of it with this change has failed, or may have begun.
    pub fn has_tried(&self, change: &UnitChange) -> bool {
        change.has_failed || change.sequence != CommitNumber::NONE && change.sequence <= self.record.begun_at()
    }

    /// Whether its last plan with this change was held or deferred.
    pub fn is_stuck_on(&self, change: &UnitChange) -> bool {
        let is_stuck = |end: End| matches!(end.ending, Ending::Held | Ending::Deferred);
        self.record.last_end.is_some_and(|end| is_stuck(end) && change.sequence <= end.attempt.sequence)
    }

    /// Whether the run is waiting for it.
    pub fn counts(&self) -> bool {
        self.due.is_some() && self.is_in_scope && self.set_aside.is_none()
    }
}
