//! A run in Actions, from one wave to the next: how far it has come, and what the next wave's jobs are to do.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    allowed,
    applied::Applied,
    inputs::identity::Phase,
    ledger::{
        Ledger, Record, Reservation,
        due::{self, DriftSearch},
    },
    reconcile::{BatchLimits, ReadyUnits},
    removal::{AsApplied, Removal, RemovalFacts},
    request::{RequestKind, RunRequest},
    split::JobPart,
    upstream::{self, OutputSource, RequiredOutputs, Upstream, Upstreams},
};
use crate::{
    model::{
        id::{CommitId, CommitNumber, HeldId, PullNumber, ReservationId, RunId, UnitId},
        outcome::Outcome,
        time::Moment,
    },
    plan::{
        approval::{Approval, Consent},
        review::ReviewedChanges,
    },
    repo::{
        affected::{Selection, filter::Filter},
        config::Wave,
        fleet::{
            Fleet,
            unit::{Link, Need, Unit},
        },
    },
};

/// The commit that a run has checked out.
pub struct RunCommit {
    pub commit: CommitId,
    pub number: CommitNumber,
}

/// How far a run has come. Each job passes this on to the next.
pub struct RunState {
    pub at: RunCommit,
    pub request: RunRequest,
    pub reviewed: BTreeMap<UnitId, ReviewedChanges>,
    /// The pull requests that get a comment about the rollout.
    pub pulls: BTreeSet<PullNumber>,
    /// The outcomes of the waves so far.
    pub outcomes: Vec<Outcome>,
    pub held_id: Option<HeldId>,
    /// `None` if the next wave has nothing to do.
    pub next_job: Option<WaveJob>,
    /// The reservations from this number on are the request's, in this run and in those that it goes on from.
    pub first_number: ReservationId,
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
    pub reservation: Option<ReservationId>,
    /// The newest commit that each unit may have.
    pub reserved_at: BTreeMap<UnitId, CommitNumber>,
    /// The run's attempt in which the job was prepared.
    pub attempt: u64,
    /// One for each job of the matrix. A workflow of one job has none.
    pub parts: Vec<JobPart>,
    /// Set if the units are one batch. Otherwise the job makes batches of them.
    pub shared_batch: Option<BatchLimits>,
    pub checks_health: bool,
    /// The commits that the job brings, which an approval at the wave's `gate` must cover.
    pub commits: BTreeSet<CommitNumber>,
    /// An approval of named units or of consent stands for that request alone, and no other stands for it. This is the
    /// first number of such a request.
    pub only_for: Option<ReservationId>,
    /// By each environment that prevents self-review, the logins that fleetrun must refuse as its approver.
    pub may_not_approve: BTreeMap<String, BTreeSet<String>>,
}

impl RunState {
    /// `ledger` is as it was before the run recorded its request.
    pub fn new(commit: CommitId, ledger: &Ledger, request: RunRequest) -> Self {
        let earlier = request.origin.earlier.as_ref();
        Self {
            at: RunCommit {
                commit,
                number: ledger.head_number(),
            },
            first_number: earlier.map_or(ledger.next_number(), |earlier| earlier.first_number),
            request,
            reviewed: BTreeMap::new(),
            pulls: BTreeSet::new(),
            outcomes: Vec::new(),
            held_id: None,
            next_job: None,
            has_progressed: false,
        }
    }

    pub fn add_outcomes(&mut self, wave: &str, outcomes: Vec<Outcome>) {
        self.outcomes
            .extend(outcomes.into_iter().map(|outcome| Outcome {
                wave: Some(wave.to_owned()),
                ..outcome
            }));
    }

    /// Works out what each unit of a job that has just been reserved may change.
    pub fn add_reviews(&mut self, job: &WaveJob, head: &Fleet, ledger: &Ledger) {
        for (id, at) in &job.reserved_at {
            self.reviewed
                .insert(id.clone(), self.reviews_of(head, ledger, id, *at));
        }
    }

    fn reviews_of(
        &self,
        head: &Fleet,
        ledger: &Ledger,
        id: &UnitId,
        at: CommitNumber,
    ) -> ReviewedChanges {
        allowed::changes(head, ledger, id, at, self.request.accept.as_ref())
    }

    /// What each unit of a batch may change, and whether it may destroy what is protected. A batch may stop short of the
    /// commits that its units were reserved at, and the reviews of the commits that it leaves out must not cover it.
    pub fn permission(
        &self,
        job: &WaveJob,
        ready: &ReadyUnits,
        head: &Fleet,
        ledger: &Ledger,
    ) -> (Approval, Consent) {
        let reviews_of = |id: &UnitId| {
            if job.reserved_at.get(id).is_some_and(|at| ready.commit < *at) {
                Some(self.reviews_of(head, ledger, id, ready.commit))
            } else {
                self.reviewed.get(id).cloned()
            }
        };
        let reviews = ready
            .units
            .keys()
            .filter_map(|id| Some((id.clone(), reviews_of(id)?)))
            .collect();
        // A removed unit is reserved only once consent has been found for it.
        let has_consent = |id: &UnitId| {
            !head.units.contains_key(id) || self.has_consent(ledger, id, ready.commit)
        };
        (
            Approval::Reviews(reviews),
            Consent::of_flag(ready.units.keys().all(has_consent)),
        )
    }

    /// Whether `allow-destroy` covers `id` at the commit `at`. It does not pass to what was merged after it was given.
    fn has_consent(&self, ledger: &Ledger, id: &UnitId, at: CommitNumber) -> bool {
        let mut pending = ledger.get(id).into_iter().flat_map(Record::pending);
        self.request.allow_destroy
            && !pending.any(|change| self.at.number < change.commit && change.commit <= at)
    }

    /// No state can be read while a wave is prepared, so the job decides again before it destroys anything.
    pub fn decide_removals(
        &self,
        head: &Fleet,
        ledger: &Ledger,
        as_applied: &AsApplied<'_>,
        removed: &Selection,
    ) -> Removal {
        let at = ledger.head_number();
        let has_consent = |id: &UnitId| {
            self.has_consent(ledger, id, at)
                || self.reviews_of(head, ledger, id, at).has_destroy_label
        };
        let facts = RemovalFacts {
            head,
            removed: as_applied,
            ledger,
            template_env: &Default::default(),
            states_read: &Default::default(),
            names_units: !self.request.only.is_empty(),
        };
        facts.decide(|id| removed.contains_key(id), has_consent)
    }

    pub fn is_applying(&self) -> bool {
        self.request.kind == RequestKind::Apply
    }
}

impl WaveJob {
    /// With nothing to do yet.
    pub fn new(wave: &Wave, run: RunId) -> Self {
        Self {
            wave: wave.name.clone(),
            attempt: run.attempt,
            ..Self::default()
        }
    }

    pub fn phase(&self) -> Phase {
        if self.reservation.is_some() {
            Phase::Apply
        } else {
            Phase::Plan
        }
    }

    pub fn is_needed(&self) -> bool {
        !self.units.is_empty() || !self.wanted.is_empty() || self.checks_health
    }

    /// How many jobs share the work.
    pub fn count(&self) -> usize {
        self.parts.len().max(1)
    }

    pub fn add<'a>(&mut self, ready: impl Iterator<Item = &'a ReadyUnits>) {
        for ReadyUnits { commit, units, .. } in ready {
            self.reserved_at
                .extend(units.keys().map(|id| (id.clone(), *commit)));
            self.units.extend(units.clone());
        }
    }

    pub fn retain(&mut self, is_kept: impl Fn(&UnitId) -> bool) {
        self.units.retain(|id, _| is_kept(id));
        self.reserved_at.retain(|id, _| is_kept(id));
    }

    /// What the job at `index` of the matrix is to do. The jobs take turns with the outputs that are only read.
    pub fn part(&self, index: usize) -> Self {
        let mut job = self.clone();
        if self.parts.len() <= 1 {
            return job;
        }
        let Some(part) = self.parts.get(index) else {
            return job;
        };
        job.retain(|id| part.units.contains(id));
        let mut turns = (0..self.parts.len()).cycle();
        for id in self.wanted.keys().filter(|id| !part.units.contains(id)) {
            let is_only_read = !self.units.contains_key(id);
            let is_this_jobs_turn = is_only_read && turns.next() == Some(index);
            if !is_this_jobs_turn {
                job.wanted.remove(id);
            }
        }
        job
    }

    /// Whether `other` already has all of these units, with all the changes that this job would bring them.
    pub fn adds_nothing_to(&self, other: &Reservation, ledger: &Ledger) -> bool {
        self.reserved_at.iter().all(|(id, our_commit)| {
            let Some(their_commit) = other.units.get(id) else {
                return false;
            };
            if ledger
                .get(id)
                .is_some_and(|record| record.has_a_pick_since(other.id))
            {
                return false;
            }
            let mut pending = ledger.get(id).into_iter().flat_map(Record::pending);
            !pending.any(|change| *their_commit < change.commit && change.commit <= *our_commit)
        })
    }

    /// Whether another run has taken the wave over, or is about to.
    pub fn is_replaced(&self, ledger: &Ledger) -> bool {
        let newest = ledger
            .reservations
            .get(&self.wave)
            .filter(|reservation| !reservation.is_cancelled);
        self.reservation.is_some() && newest.map(|reservation| reservation.id) != self.reservation
    }

    pub fn is_open(&self, ledger: &Ledger) -> bool {
        ledger
            .open_reservations()
            .any(|(_, reservation)| Some(reservation.id) == self.reservation)
    }

    /// Whether results that come late are still news. The reservation may have been ended for want of them.
    pub fn awaits_results(&self, ledger: &Ledger) -> bool {
        if self.is_open(ledger) {
            return true;
        }
        let Some(reservation) = self.reservation else {
            return false;
        };
        let mut ends = self.units.keys().filter_map(|id| ledger.get(id)?.last_end);
        !self.is_replaced(ledger) && !ends.any(|end| end.attempt.reservation == reservation)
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
    let is_ahead = |unit: &Unit| unit.wave >= Some(first) && unit.why_it_never_runs().is_none();
    // What an earlier wave applied is in the ledger by now. What it only planned is not.
    let counts = |unit: &Unit| {
        kind != RequestKind::Apply || is_ahead(unit) && fleet.freeze(unit, now).is_none()
    };
    let mut selection = match kind {
        RequestKind::Drift => due::ever_applied(fleet, ledger),
        _ => due::or_named(fleet, ledger, filter, counts),
    };
    selection.retain(|id, _| {
        filter.takes(id)
            && fleet
                .units
                .get(id)
                .is_none_or(|unit| is_ahead(unit) && counts(unit))
    });
    selection
}

/// Works out what one wave's job must plan or read. Before that, the caller loads the earlier commits that it needs.
pub struct NextWave<'a> {
    pub fleet: &'a Fleet,
    pub ledger: &'a Ledger,
    pub position: usize,
    pub remaining: Selection,
}

impl NextWave<'_> {
    /// The units that `wanted` must be given as they were last applied.
    pub fn needed_as_applied(&self, kind: RequestKind) -> Vec<UnitId> {
        match kind {
            RequestKind::Apply | RequestKind::Plan => {
                due::removed(self.fleet, self.ledger).into_keys().collect()
            }
            RequestKind::Drift => DriftSearch::of(self.fleet, self.ledger, &self.remaining).behind,
        }
    }

    /// A plan takes all that remains in the wave.
    pub fn units_to_plan(&self) -> Selection {
        self.remaining
            .clone()
            .into_iter()
            .filter(|(id, _)| self.wave_of(id) == self.position)
            .collect()
    }

    /// What later units need from the job that runs `running`: the outputs of its units, and any that the ledger lacks.
    pub fn wanted(&self, running: &Selection, as_applied: &AsApplied<'_>) -> RequiredOutputs {
        let later = self
            .remaining
            .keys()
            .filter(|id| self.wave_of(id) > self.position);
        let later = later.filter_map(|id| {
            as_applied
                .get(id)
                .map(|(_, unit)| *unit)
                .or(self.fleet.units.get(id))
        });
        let is_of_the_wave = |id: &UnitId| {
            self.fleet
                .units
                .get(id)
                .is_some_and(|unit| unit.wave == Some(self.position))
        };
        let mut all = upstream::wanted_by(later, is_of_the_wave);
        all.retain(|id, wanted| {
            let has_all = |applied: &Applied| {
                !applied
                    .unshared_outputs
                    .iter()
                    .any(|name| wanted.values.has(name))
            };
            running.contains_key(id)
                || !wanted.values.is_nothing() && !self.ledger.applied(id).is_some_and(has_all)
        });
        all
    }

    fn wave_of(&self, id: &UnitId) -> usize {
        due::wave_of(self.fleet, self.fleet.units.get(id), self.ledger.get(id))
    }
}

/// A job's identity cannot read the states of other waves. Their outputs come from this run, or else from the ledger.
pub fn upstreams_in_other_waves(
    fleet: &Fleet,
    consumers: &Selection,
    state: &RunState,
    ledger: &Ledger,
    from_this_run: impl Fn(&UnitId) -> Option<Upstream>,
) -> Upstreams {
    let mut needs_by_upstream: BTreeMap<&UnitId, Vec<&Need>> = BTreeMap::new();
    for consumer in consumers.keys().filter_map(|id| fleet.units.get(id)) {
        for need in &consumer.needs {
            if !need.used.is_nothing()
                && let Some(upstream) = fleet.units.get(&need.unit)
                && upstream.wave != consumer.wave
            {
                needs_by_upstream.entry(&need.unit).or_default().push(need);
            }
        }
    }
    let mut upstreams = Upstreams::new();
    for (id, needs) in needs_by_upstream {
        if !needs
            .iter()
            .any(|need| matches!(need.link, Link::Passed { .. }))
        {
            // A unit that reads the state itself needs to know only what is planned to change in it.
            if !state.is_applying()
                && let Some(upstream) = from_this_run(id)
            {
                upstreams.insert(id.clone(), upstream);
            }
            continue;
        }
        let unit = &fleet.units[id];
        let record = ledger.get(id);
        let mut upstream = from_this_run(id).unwrap_or_else(|| Upstream::from_ledger(unit, record));
        // The upstream may have been applied, or read, as of another commit.
        if let Upstream::Gave(given) = &mut upstream
            && state.is_applying()
            && !record.is_some_and(|record| record.is_current(unit.fingerprint))
        {
            given.source = OutputSource::Unknown;
        }
        upstreams.insert(id.clone(), upstream);
    }
    upstreams
}
