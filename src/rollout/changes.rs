//! The changes that are under way, and how far each has come in each wave.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{
        change_name::ChangeName,
        id::{CommitNumber, ReservationId, UnitId},
        secret::{Scrub, Scrubber},
        time::Moment,
    },
    repo::fleet::Fleet,
    rollout::ledger::{Ledger, MergedChange, Record, UnitChange, due},
};

/// What brings a unit an apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Commit(CommitNumber),
    /// With the number of a request by hand.
    Request(ReservationId),
}

pub struct ChangeProgress {
    pub name: ChangeName,
    pub causes: BTreeSet<Cause>,
    pub is_aborted: bool,
    /// Only those that it reaches.
    pub waves: Vec<WaveProgress>,
}

pub struct WaveProgress {
    pub name: String,
    pub units: usize,
    /// Those of its units that do not have the change yet.
    pub lacking: BTreeSet<UnitId>,
    /// When all of its units have the change. `None` until a forecast has found that they will.
    pub expected: Option<Moment>,
}

/// Which units of one wave have something, and which lack it.
#[derive(Default)]
struct Tally<'a> {
    all: BTreeSet<&'a UnitId>,
    lacking: BTreeSet<&'a UnitId>,
    last_applied: Moment,
}

impl WaveProgress {
    pub fn done(&self) -> usize {
        self.units - self.lacking.len()
    }
}

impl Scrub for ChangeProgress {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.name.scrub(scrubber);
    }
}

/// The merges that the ledger can still promote or abort, oldest first.
pub fn merged(ledger: &Ledger) -> Vec<MergedChange> {
    let changes = ledger.units.values().flat_map(|record| &record.changes);
    let mut left: BTreeSet<CommitNumber> = changes.map(|change| change.commit).collect();
    let mut merged = Vec::new();
    while let Some(commit) = left.pop_first() {
        let change = ledger.change_with(commit);
        left.retain(|other| !change.commits.contains(other));
        merged.push(change);
    }
    merged
}

pub fn name_of_a_request() -> ChangeName {
    ChangeName {
        title: "an apply by hand".into(),
        ..ChangeName::default()
    }
}

/// Whether the unit has yet to get the change.
pub fn is_lacked(record: &Record, change: &UnitChange) -> bool {
    change.commit > record.applied_commit && !change.is_had_alone()
}

/// The merges, and then the requests by hand, that some unit has yet to get.
pub fn under_way(head: &Fleet, ledger: &Ledger) -> Vec<ChangeProgress> {
    let tallies = tallies(head, ledger);
    let mut all = Vec::new();
    for MergedChange { name, commits } in merged(ledger) {
        let is_aborted = commits
            .iter()
            .any(|commit| ledger.abort_of(*commit).is_some());
        let causes = commits.into_iter().map(Cause::Commit).collect();
        all.push(ChangeProgress {
            name,
            causes,
            is_aborted,
            waves: Vec::new(),
        });
    }
    let requests: BTreeSet<_> = ledger
        .units
        .values()
        .filter_map(Record::request_by_hand)
        .collect();
    for number in requests {
        let causes = [Cause::Request(number)].into();
        all.push(ChangeProgress {
            name: name_of_a_request(),
            causes,
            is_aborted: false,
            waves: Vec::new(),
        });
    }
    for change in &mut all {
        for (position, wave) in head.config.waves.iter().enumerate() {
            let mut sum = Tally::default();
            for tally in change
                .causes
                .iter()
                .filter_map(|cause| tallies.get(&(*cause, position)))
            {
                sum.all.extend(&tally.all);
                sum.lacking.extend(&tally.lacking);
                sum.last_applied = sum.last_applied.max(tally.last_applied);
            }
            if !sum.all.is_empty() {
                change.waves.push(WaveProgress {
                    name: wave.name.clone(),
                    units: sum.all.len(),
                    expected: sum.lacking.is_empty().then_some(sum.last_applied),
                    lacking: sum.lacking.into_iter().cloned().collect(),
                });
            }
        }
    }
    all.retain(|change| change.waves.iter().any(|wave| !wave.lacking.is_empty()));
    all
}

/// By cause, and by the wave's position. A change that could reach a unit only through outputs counts while those differ.
fn tallies<'a>(head: &Fleet, ledger: &'a Ledger) -> BTreeMap<(Cause, usize), Tally<'a>> {
    let mut tallies: BTreeMap<_, Tally<'_>> = BTreeMap::new();
    for (id, record) in &ledger.units {
        let unit = head.units.get(id);
        let wave = due::wave_of(head, unit, Some(record));
        let mut add = |cause, is_lacked: bool, applied_at: Option<Moment>| {
            let tally = tallies.entry((cause, wave)).or_default();
            tally.all.insert(id);
            tally.lacking.extend(is_lacked.then_some(id));
            tally.last_applied = tally.last_applied.max(applied_at.unwrap_or_default());
        };
        let has_new_inputs = unit.is_some_and(|unit| due::changed_upstream(unit, ledger).is_some());
        let cancelled = cancelled_out(record);
        for change in record
            .changes
            .iter()
            .filter(|change| !cancelled.contains(&change.commit))
        {
            let is_lacked = is_lacked(record, change);
            // A unit passes an aborted change together with its revert, and runs neither.
            if !is_lacked
                && ledger.abort_of(change.commit).is_some()
                && !record
                    .applies
                    .last()
                    .is_some_and(|apply| change.is_in(apply.attempt))
            {
                continue;
            }
            if change.is_direct || is_lacked && has_new_inputs {
                let apply = record
                    .applies
                    .iter()
                    .find(|apply| apply.result.is_success() && change.is_in(apply.attempt));
                add(
                    Cause::Commit(change.commit),
                    is_lacked,
                    apply.map(|apply| apply.ended_at),
                );
            }
        }
        if let Some(request) = record.request.as_ref().filter(|request| request.is_by_hand) {
            add(
                Cause::Request(request.number),
                !request.is_done(),
                request.last_apply.map(|apply| apply.ended_at),
            );
        }
    }
    tallies
}

/// The pending commits that take the unit on a round trip, as a change and its revert do.
fn cancelled_out(record: &Record) -> Vec<CommitNumber> {
    // With picks or a rollback ahead, the unit's fingerprint is not that of the commit which it is at.
    let is_at_its_commit =
        record.rollback_of.is_empty() && record.picks_onto(record.applied_commit).is_empty();
    let mut way = vec![(
        record.applied_commit,
        record.fingerprint().filter(|_| is_at_its_commit),
    )];
    let mut cancelled = Vec::new();
    for change in record
        .pending()
        .iter()
        .filter(|change| change.is_direct && change.fingerprint.is_some())
    {
        way.push((change.commit, change.fingerprint));
        let start = way
            .iter()
            .position(|(_, fingerprint)| *fingerprint == change.fingerprint)
            .unwrap_or_default();
        cancelled.extend(way.drain(start + 1..).map(|(commit, _)| commit));
    }
    cancelled
}
