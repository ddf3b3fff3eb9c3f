//! The facts about each unit that the rules go by.

use std::{borrow::Cow, sync::LazyLock, time::Duration};

use foldhash::HashMap;
use itertools::{
    EitherOrBoth::{Both, Left, Right},
    Itertools,
};
use rayon::prelude::*;

use super::{
    Failures, ReconcileRequest,
    edit_table::EditTable,
    holds,
    trials::{EditId, Stint, Trial, TrialState},
};
use crate::{
    model::{
        id::{CommitNumber, UnitId},
        reason::{Evidence, Reason},
        time::Moment,
    },
    repo::{
        affected::Selected,
        config::Wave,
        fleet::{Fleet, unit::Unit},
    },
    rollout::{
        ledger::{ApplyResult, CheckResult, End, Ending, Ledger, Record, UnitChange, Verdict, due},
        queue::cluster_or_stack,
    },
};

static NO_RECORD: LazyLock<Record> = LazyLock::new(Record::default);

pub struct Candidates<'a> {
    pub head: &'a Fleet,
    pub ledger: &'a Ledger,
    pub request: ReconcileRequest<'a>,
    pub now: Moment,
    pub table: EditTable<'a>,
    /// The head's units by id, and then those that only the ledger has.
    pub all: Vec<Candidate<'a>>,
    pub positions: HashMap<&'a UnitId, usize>,
}

pub struct Candidate<'a> {
    pub id: &'a UnitId,
    /// `None` if the head lacks it.
    pub unit: Option<&'a Unit>,
    pub record: &'a Record,
    pub wave: usize,
    /// What batches count it as. A fleet stage has none, and runs as soon as it can.
    pub cluster: Option<&'a str>,
    /// The candidates that it needs, by position, each with whether it consumes any of their outputs.
    pub needs: Vec<(usize, bool)>,
    /// Why it is to run. `None` if it is current, or if this run is done with it.
    pub due: Option<Selected>,
    pub has_new_inputs: bool,
    /// The newest commit that an upstream with new outputs has had.
    pub inputs_from: CommitNumber,
    pub is_in_scope: bool,
    /// It is frozen, excluded or manual, so others do not wait for it.
    pub set_aside: Option<Reason>,
    /// The commit at which another run has reserved it.
    pub reserved_at: Option<CommitNumber>,
    /// How it ended, if it is not to be tried again at that commit.
    pub ended: Option<End>,
    /// The changes that an apply could bring it.
    pub pending: &'a [UnitChange],
    pub trials: Vec<Trial>,
}

/// How far a stint has come with a bake or a soak. The worst is last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitProgress {
    Served,
    AwaitsHealth,
    /// Since then.
    Running(Moment),
    /// The value was replaced before its time was up, or before a check had passed.
    CutShort,
    Unhealthy,
}

impl<'a> Candidates<'a> {
    pub fn of(
        head: &'a Fleet,
        ledger: &'a Ledger,
        request: ReconcileRequest<'a>,
        now: Moment,
    ) -> Self {
        let is_of_interest = |record: &Record| {
            record.has_run() || !record.changes.is_empty() || record.request.is_some()
        };
        // Both maps are in the order of the ids, so one pass pairs them.
        let pairs = head
            .units
            .iter()
            .merge_join_by(&ledger.units, |(id, _), (other, _)| id.cmp(other));
        let mut found = Vec::new();
        let mut gone = Vec::new();
        for pair in pairs {
            match pair {
                Both((id, unit), (_, record)) => found.push((id, Some(unit), record)),
                Left((id, unit)) => found.push((id, Some(unit), &*NO_RECORD)),
                Right((id, record)) if is_of_interest(record) => gone.push((id, None, record)),
                Right(_) => {}
            }
        }
        found.extend(gone);
        let positions = found.iter().map(|(id, ..)| *id).zip(0..).collect();
        let table = EditTable::of(&head.config, ledger);
        let mut candidates = Self {
            head,
            ledger,
            request,
            now,
            table,
            all: Vec::new(),
            positions,
        };
        candidates.all = found
            .into_par_iter()
            .map(|(id, unit, record)| candidates.candidate(id, unit, record))
            .collect();
        candidates
    }

    fn candidate(
        &self,
        id: &'a UnitId,
        unit: Option<&'a Unit>,
        record: &'a Record,
    ) -> Candidate<'a> {
        let Self {
            head,
            ledger,
            request,
            ..
        } = self;
        let reason = match unit {
            Some(unit) => due::reason_given(unit, Some(record), ledger),
            None => due::removal(head, id, record),
        };
        let wave = due::wave_of(head, unit, Some(record));
        let named = request.named.and_then(|named| named.get(id));
        let needs = unit.iter().flat_map(|unit| &unit.needs);
        let ended = record.last_end.filter(|end| {
            self.is_final(unit, end) && !record.has_a_pick_since(end.attempt.reservation)
        });
        let succeeded = ended.filter(|end| end.ending.is_success());
        let passed = succeeded
            .map(|end| end.attempt.commit)
            .unwrap_or_default()
            .max(record.applied_commit);
        let pending = &record.changes[record
            .changes
            .partition_point(|change| change.commit <= passed)..];
        let changed_upstreams = unit
            .into_iter()
            .flat_map(|unit| due::changed_upstreams(unit, record, ledger));
        let inputs_from = changed_upstreams
            .map(|upstream| ledger.units[upstream].applied_commit)
            .max();
        let has_new_inputs = inputs_from.is_some();
        let is_over = succeeded.is_some()
            && !pending
                .iter()
                .any(|change| change.is_direct || has_new_inputs);
        let reservation = ledger
            .reservation_of(id)
            .filter(|other| Some(other.id) != request.ignored_reservation);
        let has_reported = |reservation| {
            record
                .last_end
                .is_some_and(|end| end.attempt.reservation == reservation)
        };
        Candidate {
            id,
            unit,
            record,
            wave,
            cluster: unit.map_or_else(|| Some(head.cluster_of_removed(id)), cluster_or_stack),
            needs: needs
                .filter_map(|need| {
                    Some((*self.positions.get(&need.unit)?, !need.used.is_nothing()))
                })
                .collect(),
            due: reason
                .filter(|_| !is_over)
                .map(|reason| named.cloned().unwrap_or(reason)),
            has_new_inputs,
            inputs_from: inputs_from.unwrap_or_default(),
            is_in_scope: named.is_some() || request.named.is_none(),
            set_aside: holds::set_aside(
                head,
                ledger,
                request.newer,
                request.names_units,
                id,
                unit,
                self.now,
            ),
            reserved_at: reservation
                .filter(|other| !has_reported(other.id))
                .map(|other| other.units[id]),
            ended,
            pending,
            trials: self.trials(id, record, wave, succeeded, passed),
        }
    }

    fn is_final(&self, unit: Option<&Unit>, end: &End) -> bool {
        let is_of_this_run = end.attempt.reservation >= self.request.first_number;
        let has_news_from_upstream = || {
            let needs = unit.iter().flat_map(|unit| &unit.needs);
            let mut ends = needs.filter_map(|need| self.ledger.get(&need.unit)?.last_end);
            ends.any(|other| {
                other.ending == Ending::Done && other.attempt.reservation > end.attempt.reservation
            })
        };
        match end.ending {
            Ending::HasChanges => {
                Some(end.attempt.reservation) == self.request.ignored_reservation
                    && matches!(self.request.batching, super::Batching::Shared(_))
            }
            _ if is_of_this_run => true,
            Ending::Deferred | Ending::Skipped if has_news_from_upstream() => false,
            Ending::Done | Ending::Targeted => false,
            _ => self.request.failures == Failures::Leave,
        }
    }

    fn trials(
        &self,
        id: &UnitId,
        record: &Record,
        wave: usize,
        succeeded: Option<End>,
        passed: CommitNumber,
    ) -> Vec<Trial> {
        let mut applies = Cow::Borrowed(&record.applies[..]);
        if succeeded.is_some_and(|end| end.ending == Ending::Targeted)
            && let Some(last) = applies.to_mut().last_mut()
        {
            last.result = if record.has_begun_changes {
                ApplyResult::Changed
            } else {
                ApplyResult::Empty
            };
        }
        let mut trials = self.table.trials(record, &applies, passed);
        // Forgetting a unit does not clear its failure.
        for trial in trials.iter_mut().filter(|trial| trial.is_inherited) {
            let verdict = self.table.edits[trial.edit]
                .edit
                .verdicts
                .get(&self.wave(wave).name);
            if matches!(verdict, Some(Verdict::Failed(unit)) if unit == id) {
                trial.is_inherited = false;
                if trial.state == TrialState::Due {
                    trial.state = TrialState::Failed;
                }
            }
        }
        trials
    }

    pub fn wave(&self, position: usize) -> &'a Wave {
        &self.head.config.waves[position]
    }

    pub fn evidence(&self, edit: EditId, wave: usize) -> Evidence {
        Evidence {
            edit: self.table.name(edit),
            wave: self.wave(wave).name.clone(),
        }
    }

    /// A request does not bake, since it changes no value.
    pub fn bake(&self, edit: EditId, wave: usize) -> Duration {
        if self.table.edits[edit].commit == CommitNumber::NONE {
            Duration::ZERO
        } else {
            self.wave(wave).bake
        }
    }

    /// How far `stint`, of a unit in `wave`, has come with a wait of `length`.
    pub fn progress(&self, stint: &Stint, length: Duration, wave: usize) -> WaitProgress {
        let settings = self.wave(wave);
        let last_check = self
            .ledger
            .health
            .get(&settings.name)
            .map(|check| check.result);
        let (at, check) = stint.end.unwrap_or((self.now, last_check));
        let is_up_at = |time: Moment| length.is_zero() || time > stint.since.plus(length);
        let came_after =
            |check: &CheckResult| check.number > stint.reservation && check.at >= stint.since;
        let check = check.filter(|check| settings.health.is_some() && came_after(check));
        if check.is_some_and(|check| !check.has_passed) {
            WaitProgress::Unhealthy
        } else if is_up_at(at)
            && (settings.health.is_none() || check.is_some_and(|check| is_up_at(check.at)))
        {
            WaitProgress::Served
        } else if stint.end.is_some() {
            WaitProgress::CutShort
        } else if is_up_at(at) {
            WaitProgress::AwaitsHealth
        } else {
            WaitProgress::Running(stint.since)
        }
    }
}

impl<'a> Candidate<'a> {
    /// What the failure budget counts it as.
    pub fn member(&self) -> &'a str {
        self.cluster.unwrap_or(self.id.as_str())
    }

    /// Whether the run is waiting for it.
    pub fn counts(&self) -> bool {
        self.due.is_some() && self.is_in_scope && self.set_aside.is_none()
    }

    /// Whether the unit has yet to be applied for the sake of this edit.
    pub fn is_to_get(&self, trial: &Trial) -> bool {
        trial.state == TrialState::Due
            && self.due.is_some()
            && (trial.is_direct || self.has_new_inputs)
    }

    pub fn is_promoted(&self, trial: &Trial) -> bool {
        if trial.commit == CommitNumber::NONE {
            self.record
                .request
                .as_ref()
                .is_some_and(|request| request.is_promoted)
        } else {
            trial.commit <= self.record.promoted_to
        }
    }

    /// Whether the edit gives the unit back the value that it had before its present one.
    pub fn is_going_back(&self, trial: &Trial) -> bool {
        self.record.had_before(trial.subject, trial.value)
    }

    /// Whether its last plan with this edit was held or deferred.
    pub fn is_stuck_on(&self, trial: &Trial) -> bool {
        let is_stuck = |end: End| matches!(end.ending, Ending::Held | Ending::Deferred);
        self.record
            .last_end
            .is_some_and(|end| is_stuck(end) && trial.commit <= end.attempt.commit)
    }

    /// The units that a removed unit needed.
    pub fn stood_on(&self) -> impl Iterator<Item = &'a UnitId> + use<'a> {
        let consumed = self
            .record
            .applied
            .iter()
            .flat_map(|applied| applied.consumed_hashes.keys());
        self.record.stood_on.iter().chain(consumed)
    }
}
