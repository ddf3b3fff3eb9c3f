//! A rollout in Actions, from one wave to the next: what was asked for, and what the next wave's job is to do.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{
    allowed,
    applied::Applied,
    inputs::identity::Phase,
    ledger::{
        Ledger, Record,
        due::{self, DriftSearch},
    },
    reconcile::{BatchLimits, Decisions},
    removal::{AsApplied, Removal, RemovalFacts},
    request::{RequestKind, RunRequest},
    spread::JobPart,
    upstream::{self, OutputSource, RequiredOutputs, Upstream, Upstreams},
};
use crate::{
    model::{
        id::{CommitId, CommitNumber, HeldId, PullNumber, ReservationId, UnitId},
        outcome::Outcome,
        time::Moment,
    },
    plan::review::ReviewedChanges,
    repo::{
        affected::{Selection, filter::Filter},
        fleet::{
            Fleet,
            unit::{Link, Need, Unit},
        },
    },
};

/// The commit that a run has checked out.
pub struct RunCommit {
    pub commit: CommitId,
    pub sequence: CommitNumber,
}

/// How far a rollout has come. Each job passes this on to the next.
pub struct RunState {
    pub at: RunCommit,
    pub request: RunRequest,
    pub reviewed: BTreeMap<UnitId, ReviewedChanges>,
    /// The pull requests that get a comment about the rollout.
    pub pulls: BTreeSet<PullNumber>,
    /// Of the waves so far.
    pub outcomes: Vec<Outcome>,
    pub held_id: Option<HeldId>,
    /// `None` if the next wave has nothing to do.
    pub next_job: Option<WaveJob>,
    /// As in `reconcile::Request`.
    pub first_assignment: Option<ReservationId>,
    /// Whether any unit or health check has come to an end in this run.
    pub has_progressed: bool,
}

/// What the job of one wave is to do, or its jobs together.
#[derive(Clone, Default)]
pub struct WaveJob {
    pub wave: String,
    pub units: Selection,
    /// What later waves take from these units, and from others of the wave that are only read.
    pub wanted: RequiredOutputs,
    /// `None` for a job that only plans or reads, which needs no approval.
    pub assignment: Option<ReservationId>,
    /// The newest commit that each unit may have.
    pub assigned_at: BTreeMap<UnitId, CommitNumber>,
    /// The run's attempt in which the job was prepared.
    pub attempt: u64,
    /// One for each job of the matrix. A workflow of one job has none.
    pub parts: Vec<JobPart>,
    /// Set if the units are one batch. Otherwise the job makes batches of them.
    pub shared_batch: Option<BatchLimits>,
    pub checks_health: bool,
    /// The commits that it brings, which an approval at the wave's `gate` must cover.
    pub commits: BTreeSet<CommitNumber>,
    /// By each environment that prevents self-review, the logins that fleetrun must refuse as its approver.
    pub may_not_approve: BTreeMap<String, BTreeSet<String>>,
}

impl RunState {
    pub fn new(at: RunCommit, request: RunRequest) -> Self {
        Self {
            at,
            request,
            reviewed: BTreeMap::new(),
            pulls: BTreeSet::new(),
            outcomes: Vec::new(),
            held_id: None,
            next_job: None,
            first_assignment: None,
            has_progressed: false,
        }
    }

    pub fn add_outcomes(&mut self, wave: &str, outcomes: Vec<Outcome>) {
        self.outcomes.extend(outcomes.into_iter().map(|outcome| Outcome { wave: Some(wave.to_owned()), ..outcome }));
    }

    /// What an apply of `id` at the commit `at` may do.
    pub fn reviews_of(&self, head: &Fleet, ledger: &Ledger, id: &UnitId, at: CommitNumber) -> ReviewedChanges {
        allowed::changes(head, ledger, id, at, self.request.accept.as_ref())
    }

    /// Whether `allow-destroy` covers `id` at the commit `at`. It does not pass to what was merged after it was given.
    pub fn has_consent(&self, ledger: &Ledger, id: &UnitId, at: CommitNumber) -> bool {
        let mut pending = ledger.get(id).into_iter().flat_map(Record::pending);
        self.request.allow_destroy && !pending.any(|change| self.at.sequence < change.sequence && change.sequence <= at)
    }

    pub fn is_applying(&self) -> bool {
        self.request.kind == RequestKind::Apply
    }
}

impl WaveJob {
    pub fn phase(&self) -> Phase {
        if self.assignment.is_some() { Phase::Apply } else { Phase::Plan }
    }

    pub fn is_needed(&self) -> bool {
        !self.units.is_empty() || !self.wanted.is_empty() || self.checks_health
    }

    /// How many jobs share it.
    pub fn count(&self) -> usize {
        self.parts.len().max(1)
    }

    /// What the job at `index` of the matrix is to do. The jobs take turns with the outputs that are only read.
    pub fn part(&self, index: usize) -> Self {
        let Some(own) = self.parts.get(index).filter(|_| self.parts.len() > 1) else { return self.clone() };
        let mut part = self.clone();
        part.units.retain(|id, _| own.units.contains(id));
        part.assigned_at.retain(|id, _| own.units.contains(id));
        let mut turns = (0..self.parts.len()).cycle();
        part.wanted
            .retain(|id, _| own.units.contains(id) || !self.units.contains_key(id) && turns.next() == Some(index));
        part
    }
}

/// The units that are left to run once the waves before `first` are done.
pub fn remaining(
    fleet: &Fleet,
    ledger: &Ledger,
    kind: RequestKind,
    filter: &Filter,
    first: usize,
    now: Moment,
) -> Selection {
    let is_ahead = |unit: &Unit| unit.wave >= Some(first) && !unit.is_excluded();
    // What an earlier wave applied is in the ledger by now. What it only planned is not.
    let counts = |unit: &Unit| kind != RequestKind::Apply || is_ahead(unit) && fleet.freeze(unit, now).is_none();
    let mut selection = match kind {
        RequestKind::Drift => due::ever_applied(fleet, ledger),
        _ => due::or_named(fleet, ledger, filter, counts),
    };
    selection.retain(|id, _| filter.takes(id) && fleet.units.get(id).is_none_or(|unit| is_ahead(unit) && counts(unit)));
    selection
}

/// Works out one wave's job, in two steps. Between them the caller loads the earlier commits that it needs.
pub struct NextWave<'a> {
    pub fleet: &'a Fleet,
    pub ledger: &'a Ledger,
    pub progress: &'a RunState,
    pub position: usize,
    pub remaining: Selection,
}

impl NextWave<'_> {
    /// The units that `job` must be given as they were last applied.
    pub fn needed_as_applied(&self) -> Vec<UnitId> {
        match self.progress.request.kind {
            RequestKind::Apply | RequestKind::Plan => due::removed(self.fleet, self.ledger).into_keys().collect(),
            RequestKind::Drift => DriftSearch::of(self.fleet, self.ledger, &self.remaining).behind,
        }
    }

    /// Also returns the outcomes of the wave's units that need no job. The job is not assigned yet. An apply takes what
    /// `decisions` offers, and a plan all that remains.
    pub fn job(
        &self,
        decisions: &Decisions,
        as_applied: &AsApplied<'_>,
        not_found: &[Outcome],
        attempt: u64,
    ) -> (WaveJob, Vec<Outcome>) {
        let (fleet, waves) = (self.fleet, &self.fleet.config.waves);
        let wave_of = |id: &UnitId| due::wave_of(fleet, fleet.units.get(id), self.ledger.get(id));
        let offers = decisions.offers.iter().chain(&decisions.removals).filter(|offer| offer.wave == self.position);
        let own: Selection = match self.progress.is_applying() {
            true => offers.clone().flat_map(|offer| offer.units.clone()).collect(),
            false => self.remaining.clone().into_iter().filter(|(id, _)| wave_of(id) == self.position).collect(),
        };
        let (mut units, removed): (Selection, Selection) =
            own.into_iter().partition(|(id, _)| fleet.units.contains_key(id));
        let decided = if self.progress.is_applying() {
            let removal = self.decide_removal(as_applied, &removed);
            units.extend(removal.to_destroy.into_iter().filter_map(|id| Some((id.clone(), removed.get(&id)?.clone()))));
            let not_found = not_found.iter().filter(|outcome| removed.contains_key(&outcome.id)).cloned();
            removal.not_destroyed.into_iter().chain(not_found).collect()
        } else {
            units.extend(removed);
            Vec::new()
        };
        let assigned_at = offers.flat_map(|offer| offer.units.keys().map(|id| (id.clone(), offer.sequence)));
        let assigned_at = assigned_at.filter(|(id, _)| units.contains_key(id)).collect();
        let later = self.remaining.keys().filter(|id| wave_of(id) > self.position);
        let later = later.filter_map(|id| as_applied.get(id).map(|(_, unit)| *unit).or(fleet.units.get(id)));
        let (wave, wanted) = (waves[self.position].name.clone(), self.wanted(&units, later));
        (WaveJob { wave, units, wanted, assigned_at, attempt, ..WaveJob::default() }, decided)
    }

    /// No state can be read here, so the job decides again before it destroys anything.
    fn decide_removal(&self, as_applied: &AsApplied<'_>, removed: &Selection) -> Removal {
        let reviews = |id: &UnitId| self.progress.reviews_of(self.fleet, self.ledger, id, self.ledger.head_sequence());
        let has_consent = |id: &UnitId| {
            self.progress.has_consent(self.ledger, id, self.ledger.head_sequence()) || reviews(id).has_destroy_label
        };
        let (template_env, states_read) = &Default::default();
        let (head, names_units) = (self.fleet, !self.progress.request.only.is_empty());
        let facts =
            RemovalFacts { head, removed: as_applied, ledger: self.ledger, template_env, states_read, names_units };
        facts.decide(|id| removed.contains_key(id), has_consent)
    }

    /// What `later` units need from this wave's job: the outputs of what it runs, and those that the ledger lacks.
    fn wanted<'u>(&self, running: &Selection, later: impl Iterator<Item = &'u Unit>) -> RequiredOutputs {
        let is_own = |id: &UnitId| self.fleet.units.get(id).is_some_and(|unit| unit.wave == Some(self.position));
        let mut all = upstream::wanted_by(later, is_own);
        all.retain(|id, wanted| {
            let has_all = |applied: &Applied| !applied.unshared_outputs.iter().any(|name| wanted.values.has(name));
            running.contains_key(id) || !wanted.values.is_nothing() && !self.ledger.applied(id).is_some_and(has_all)
        });
        all
    }
}

/// A job's identity cannot read the states of other waves. Their outputs come from this run, or else from the ledger.
pub fn upstreams_in_other_waves(
    fleet: &Fleet,
    consumers: &Selection,
    progress: &RunState,
    ledger: &Ledger,
    from_this_run: impl Fn(&UnitId) -> Option<Upstream>,
) -> Upstreams {
    let needs = consumers.keys().filter_map(|id| fleet.units.get(id)).flat_map(|unit| {
        let is_elsewhere = move |id: &UnitId| fleet.units.get(id).is_some_and(|upstream| upstream.wave != unit.wave);
        unit.needs.iter().filter(move |need| !need.used.is_nothing() && is_elsewhere(&need.unit))
    });
    let upstream = |(id, needs): (&UnitId, Vec<&Need>)| {
        let upstream = match needs.iter().any(|need| matches!(need.link, Link::Passed { .. })) {
            true => {
                let (unit, record) = (fleet.units.get(id)?, ledger.get(id));
                let mut upstream = from_this_run(id).unwrap_or_else(|| Upstream::from_ledger(unit, record));
                // It may have been applied, or read, as of another commit.
                let is_behind =
                    progress.is_applying() && !record.is_some_and(|record| record.is_current(unit.fingerprint));
                if let (Upstream::Gave(given), true) = (&mut upstream, is_behind) {
                    given.source = OutputSource::Unknown;
                }
                upstream
            }
            // A unit that reads the state itself needs to know only what is planned to change in it.
            false if progress.is_applying() => return None,
            false => from_this_run(id)?,
        };
        Some((id.clone(), upstream))
    };
    needs.into_group_map_by(|need| &need.unit).into_iter().filter_map(upstream).collect()
}
