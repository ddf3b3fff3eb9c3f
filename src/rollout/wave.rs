//! A rollout in Actions, from one wave to the next: what was asked for, and what the next wave's job is to do.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{
    applied::Applied,
    due,
    due::DriftSearch,
    inputs::identity::Phase,
    ledger::{Ledger, SeenCommit, Superseded},
    removal,
    removal::{AsApplied, Removal, RemovalFacts},
    result::{UnitResult, WaveResults},
    upstream,
    upstream::{Upstream, Upstreams, Wanted},
};
use crate::{
    model::{
        cause::Cause,
        id::{AssignmentId, CommitId, HeldId, PullNumber, UnitId},
        outcome::{Outcome, Stop},
    },
    plan::review::ReviewedChanges,
    repo::{
        affected::{Change, Selection, filter::Filter},
        fleet::{
            Fleet,
            unit::{Link, Need, Unit},
        },
    },
};

/// What a push, a schedule or a person asked for.
#[derive(Clone, Default)]
pub struct Request {
    pub kind: RequestKind,
    pub only: Vec<String>,
    pub allow_destroy: bool,
    pub accept: Option<HeldId>,
    /// Where a plan is to be posted.
    pub pull: Option<PullNumber>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum RequestKind {
    Apply,
    #[default]
    Plan,
    Drift,
}

/// How far a rollout has come. Each job passes this on to the next.
pub struct Progress {
    pub at: SeenCommit,
    pub request: Request,
    pub reviewed: BTreeMap<UnitId, ReviewedChanges>,
    /// The commits whose reviews were looked for.
    pub commits: BTreeSet<CommitId>,
    /// The pull requests that get a comment about the rollout.
    pub pulls: BTreeSet<PullNumber>,
    /// Of the waves so far.
    pub outcomes: Vec<Outcome>,
    pub held_id: Option<HeldId>,
    /// `None` if the next wave has nothing to do.
    pub next_job: Option<WaveJob>,
}

pub struct WaveJob {
    pub wave: String,
    pub units: Selection,
    /// What later waves take from these units, and from others of the wave that are only read.
    pub wanted: Wanted,
    /// `None` for a job that only plans or reads, which needs no approval.
    pub assignment: Option<AssignmentId>,
    /// The run's attempt in which the job was prepared.
    pub attempt: u64,
}

impl Progress {
    pub fn new(at: SeenCommit, request: Request) -> Self {
        let (reviewed, commits, pulls, outcomes, held_id, next_job) = Default::default();
        Self { at, request, reviewed, commits, pulls, outcomes, held_id, next_job }
    }

    pub fn add_outcomes(&mut self, wave: &str, outcomes: Vec<Outcome>) {
        self.outcomes.extend(outcomes.into_iter().map(|outcome| Outcome { wave: Some(wave.to_owned()), ..outcome }));
    }

    pub fn is_applying(&self) -> bool {
        self.request.kind == RequestKind::Apply
    }
}

impl WaveJob {
    pub fn phase(&self) -> Phase {
        if self.assignment.is_some() { Phase::Apply } else { Phase::Plan }
    }

    /// The units that the job is still to run, when it starts in the run's `attempt`. `ledger` is the job's own copy.
    pub fn units_at_start(&self, ledger: &mut Ledger, attempt: u64) -> Result<Selection, Superseded> {
        let mut units = match self.assignment {
            Some(assignment) => ledger.still_assigned(&self.wave, assignment, &self.units)?,
            None => self.units.clone(),
        };
        for (id, selected) in &mut units {
            if attempt != self.attempt && selected.change == Change::Downstream {
                // An earlier attempt may have changed its inputs, or begun to apply it.
                selected.change = Change::Changed;
            }
            if let Some(record) =
                ledger.units.get_mut(id).filter(|_| attempt == self.attempt && selected.change != Change::Removed)
            {
                // The ledger counts it as begun, and this job knows better.
                record.unfinished.retain(|assignment| Some(*assignment) != self.assignment);
            }
        }
        Ok(units)
    }
}

/// The units that are left to run once the waves before `first` are done.
pub fn remaining(fleet: &Fleet, ledger: &Ledger, kind: RequestKind, filter: &Filter, first: usize) -> Selection {
    let is_ahead = |unit: &Unit| unit.wave >= Some(first) && !unit.is_excluded();
    // What an earlier wave applied is in the ledger by now. What it only planned is not.
    let counts = |unit: &Unit| kind != RequestKind::Apply || is_ahead(unit) && !unit.is_frozen();
    let mut selection = match kind {
        RequestKind::Drift => due::ever_applied(fleet, ledger),
        _ => due::or_named(fleet, ledger, filter, counts),
    };
    selection.retain(|id, _| filter.takes(id) && fleet.units.get(id).is_none_or(|unit| is_ahead(unit) && counts(unit)));
    selection
}

/// Works out one wave's job, in two steps. Between them the caller loads the earlier commits that it needs.
pub struct NextWave<'a> {
    fleet: &'a Fleet,
    ledger: &'a Ledger,
    progress: &'a Progress,
    filter: &'a Filter,
    position: usize,
    remaining: Selection,
}

impl<'a> NextWave<'a> {
    pub fn new(
        fleet: &'a Fleet,
        ledger: &'a Ledger,
        progress: &'a Progress,
        filter: &'a Filter,
        position: usize,
    ) -> Self {
        let mut remaining = remaining(fleet, ledger, progress.request.kind, filter, position);
        remaining.retain(|id, selected| {
            selected.change != Change::Removed || !progress.is_applying() || is_removed_at_head(ledger, id)
        });
        Self { fleet, ledger, progress, filter, position, remaining }
    }

    /// The units that `job` must be given as they were last applied.
    pub fn needed_as_applied(&self) -> Vec<UnitId> {
        match self.progress.request.kind {
            RequestKind::Apply => {
                let removed = due::removed(self.fleet, self.ledger).into_keys();
                removed.filter(|id| is_removed_at_head(self.ledger, id)).collect()
            }
            RequestKind::Drift => DriftSearch::of(self.fleet, self.ledger, &self.remaining).behind,
            RequestKind::Plan => Vec::new(),
        }
    }

    /// Also returns the outcomes of the wave's units that need no job. The job is not assigned yet.
    pub fn job(&self, as_applied: &AsApplied<'_>, not_found: &[Outcome], attempt: u64) -> (WaveJob, Vec<Outcome>) {
        let (fleet, waves) = (self.fleet, &self.fleet.config.waves);
        // A removed unit whose wave has gone too falls to the last.
        let wave_of = |id: &UnitId| {
            let name = as_applied.get(id).and_then(|(old, unit)| old.wave_name(unit));
            let named = || waves.iter().position(|wave| Some(wave.name.as_str()) == name);
            fleet.units.get(id).and_then(|unit| unit.wave).or_else(named).unwrap_or(waves.len() - 1)
        };
        let own = self.remaining.clone().into_iter().filter(|(id, _)| wave_of(id) == self.position);
        let (mut units, removed): (Selection, Selection) = own.partition(|(id, _)| fleet.units.contains_key(id));
        let decided = if self.progress.is_applying() {
            let removal = self.decide_removal(as_applied, &removed);
            units.extend(removal.to_destroy.into_iter().filter_map(|id| Some((id.clone(), removed.get(&id)?.clone()))));
            let not_found = not_found.iter().filter(|outcome| removed.contains_key(&outcome.id)).cloned();
            removal.not_destroyed.into_iter().chain(not_found).chain(self.frozen()).collect()
        } else {
            removal::listed(&removed).collect()
        };
        let later = self.remaining.keys().filter(|id| wave_of(id) > self.position);
        let later = later.filter_map(|id| as_applied.get(id).map(|(_, unit)| *unit).or(fleet.units.get(id)));
        let wanted = self.wanted(&units, later);
        (WaveJob { wave: waves[self.position].name.clone(), units, wanted, assignment: None, attempt }, decided)
    }

    /// No state can be read here, so the job decides again before it destroys anything.
    fn decide_removal(&self, as_applied: &AsApplied<'_>, removed: &Selection) -> Removal {
        let Progress { request, reviewed, .. } = self.progress;
        let has_consent =
            |id: &UnitId| request.allow_destroy || reviewed.get(id).is_some_and(|reviews| reviews.has_destroy_label);
        let (template_env, states_read) = &Default::default();
        let facts =
            RemovalFacts { head: self.fleet, removed: as_applied, ledger: self.ledger, template_env, states_read };
        facts.decide(|id| removed.contains_key(id), has_consent)
    }

    fn frozen(&self) -> Vec<Outcome> {
        let is_own = |unit: &Unit| unit.is_frozen() && unit.wave == Some(self.position) && self.filter.takes(&unit.id);
        due::frozen(self.fleet, &due::units(self.fleet, self.ledger, is_own))
    }

    /// What `later` units need from this wave's job: the outputs of what it runs, and those that the ledger lacks.
    fn wanted<'u>(&self, running: &Selection, later: impl Iterator<Item = &'u Unit>) -> Wanted {
        let is_own = |id: &UnitId| self.fleet.units.get(id).is_some_and(|unit| unit.wave == Some(self.position));
        let mut all = upstream::wanted_by(later, is_own);
        all.retain(|id, wanted| {
            let has_all = |applied: &Applied| !applied.unshared_outputs.iter().any(|name| wanted.values.has(name));
            running.contains_key(id) || !wanted.values.is_nothing() && !self.ledger.applied(id).is_some_and(has_all)
        });
        all
    }
}

/// A unit that a newer commit added is in the ledger too, and is not this run's to remove.
fn is_removed_at_head(ledger: &Ledger, id: &UnitId) -> bool {
    ledger.get(id).and_then(|record| record.pending.as_ref()).is_some_and(|pending| pending.wanted.is_none())
}

/// What a wave's job reports. `before` and `after` are the job's own copy of the ledger.
pub fn results(before: &Ledger, after: &Ledger, mut units: Vec<UnitResult>) -> WaveResults {
    let done: BTreeSet<_> = units.iter().filter(|unit| unit.is_done()).map(|unit| unit.outcome.id.clone()).collect();
    let (mut states_seen, mut outputs_read) = (BTreeMap::new(), BTreeMap::new());
    for (id, old, new) in after.units.iter().filter_map(|(id, new)| Some((id, before.get(id)?, new))) {
        let is_gone = done.contains(id) && new.applied.is_none();
        if new.state != old.state && !is_gone {
            states_seen.insert(id.clone(), new.state.clone());
        }
        if new.applied != old.applied && !done.contains(id) {
            outputs_read.extend(new.applied.clone().map(|applied| (id.clone(), applied)));
        }
    }
    // Anyone who can read the repository can read the branch.
    units.iter_mut().flat_map(|unit| &mut unit.applied).for_each(|applied| applied.consumed_values.clear());
    WaveResults { units, states_seen, outputs_read }
}

/// A removal that waits for a later wave's must not keep that wave from running.
pub fn stops_later_waves(outcome: &Outcome) -> bool {
    outcome.fails_the_run(true)
        && !matches!(outcome.cause, Some(Cause::StillNeededBy(_) | Cause::StateMayBeTakenOver(_)))
}

pub fn superseded(units: &Selection) -> impl Iterator<Item = Outcome> {
    units.keys().map(|id| Outcome::stopped(id.clone(), Stop::Skipped(Cause::Superseded)))
}

/// A job's identity cannot read the states of other waves. Their outputs come from this run, or else from the ledger.
pub fn upstreams_in_other_waves<'a>(
    consumers: impl Iterator<Item = (&'a Fleet, &'a Unit)>,
    progress: &Progress,
    ledger: &Ledger,
    from_this_run: impl Fn(&UnitId) -> Option<Upstream>,
) -> Upstreams {
    let needs = consumers.flat_map(|(fleet, unit)| {
        let is_elsewhere = move |id: &UnitId| fleet.units.get(id).is_some_and(|upstream| upstream.wave != unit.wave);
        unit.needs.iter().filter(move |need| !need.used.is_nothing() && is_elsewhere(&need.unit))
    });
    let upstream = |(id, needs): (&UnitId, Vec<&Need>)| {
        let upstream = match needs.iter().any(|need| matches!(need.link, Link::Passed { .. })) {
            true => from_this_run(id).unwrap_or_else(|| Upstream::from_ledger(id, ledger.applied(id))),
            // A unit that reads the state itself needs to know only what is planned to change in it.
            false if progress.is_applying() => return None,
            false => from_this_run(id)?,
        };
        Some((id.clone(), upstream))
    };
    needs.into_group_map_by(|need| &need.unit).into_iter().filter_map(upstream).collect()
}
