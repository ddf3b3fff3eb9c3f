//! What really exists and has happened, and the checks on each apply. Nothing here reads the ledger.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Rule,
    history::{Cluster, HOUR, History, OPEN_HOURS, Place, START, Values, WAVES},
};
use crate::model::time::Moment;

/// What a unit's state holds. For `app`, `input` is the output of `net` that it was given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Live {
    pub values: Values,
    pub input: Option<usize>,
}

#[derive(Default)]
struct Unit {
    live: Option<Live>,
    /// When each apply finished, and with which values.
    finished: Vec<(Moment, Values)>,
    /// The newest commit at which an apply changed it, or tried to.
    tried: Option<usize>,
    /// It was frozen, or did not exist, before it had tried these commits.
    excused: BTreeSet<usize>,
    /// The head at its last promotion.
    promoted: Option<usize>,
    /// The run that is at work on it.
    taken_by: Option<u64>,
}

/// The first apply of a commit's value to one cluster.
struct Begun {
    commit: usize,
    cluster: Cluster,
    run: u64,
    /// From this turn on, other runs can know how it ended.
    recorded: Option<usize>,
}

/// What a run could know when it began a batch.
#[derive(Clone, Copy)]
pub struct Known {
    pub run: u64,
    /// The turn in which it last read the ledger.
    pub turn: usize,
    pub head: usize,
    pub is_named: bool,
}

pub struct World<'a> {
    pub history: &'a History,
    pub now: Moment,
    /// The newest commit that is merged.
    pub tip: usize,
    pub paused: [bool; WAVES.len()],
    /// By wave, when its health checks passed.
    pub healthy_at: [Vec<Moment>; WAVES.len()],
    /// The values that a person has seen in a plan, each with its position. `None` where nobody reviews.
    pub reviewed: Option<BTreeSet<(Place, usize, usize)>>,
    pub story: Vec<String>,
    pub violation: Option<Rule>,
    units: BTreeMap<Place, Unit>,
    begun: Vec<Begun>,
}

impl<'a> World<'a> {
    pub fn new(history: &'a History) -> Self {
        let units = history.places.values().map(|place| (*place, Unit::default())).collect();
        let (paused, healthy_at, reviewed, story, violation, begun) = Default::default();
        Self { history, now: START, tip: 0, paused, healthy_at, reviewed, story, violation, units, begun }
    }

    pub fn tell(&mut self, what: String) {
        if self.violation.is_none() {
            self.story.push(format!("{:>4}h {what}", (self.now.0 - START.0) / HOUR));
        }
    }

    pub fn check(&mut self, rule: Rule, holds: bool, what: impl FnOnce() -> String) {
        if !holds {
            self.tell(format!("{rule:?} IS BROKEN: {}", what()));
            self.violation.get_or_insert(rule);
        }
    }

    fn unit(&mut self, place: Place) -> &mut Unit {
        self.units.get_mut(&place).unwrap()
    }

    pub fn live(&self, place: Place) -> Option<Live> {
        self.units[&place].live
    }

    /// What the commit asks for, once all that the unit needs is applied.
    pub fn wanted(&self, place: Place, commit: usize) -> Option<Live> {
        let commit = &self.history.commits[commit];
        Some(Live {
            values: commit.values(place)?,
            input: commit.values(place.net()).filter(|_| place.is_app).map(|net| net[0]),
        })
    }

    pub fn merge(&mut self) {
        self.tip += 1;
        let (number, commit) = (self.tip, &self.history.commits[self.tip]);
        self.tell(format!("{} {number}: {}", if commit.is_reviewed { "merge" } else { "push" }, commit.title));
        for (place, unit) in &mut self.units {
            if commit.values(*place).is_none() {
                unit.excused.extend(0..=number);
            } else if commit.freezes(*place, self.now) {
                unit.excused.extend(unit.tried.map_or(0, |tried| tried + 1)..=number);
            }
        }
    }

    pub fn show(&mut self, place: Place, values: Values) {
        self.reviewed.iter_mut().for_each(|seen| seen.extend([(place, 0, values[0]), (place, 1, values[1])]));
    }

    pub fn promote(&mut self, wave: usize, head: usize) {
        self.units
            .iter_mut()
            .filter(|(place, _)| place.wave() == wave)
            .for_each(|(_, unit)| unit.promoted = Some(head));
    }

    /// The results that `run` has so far have reached the ledger.
    pub fn note_recorded(&mut self, run: u64) {
        let turn = self.story.len();
        self.begun.iter_mut().filter(|own| own.run == run).for_each(|own| own.recorded = own.recorded.or(Some(turn)));
    }

    /// A batch begins.
    pub fn take(&mut self, place: Place, run: u64) {
        let is_frozen = self.history.commits[self.tip].freezes(place, self.now);
        self.check(Rule::NotFrozen, !is_frozen, || format!("{} is frozen", place.id()));
        let other = self.unit(place).taken_by.replace(run);
        self.check(Rule::OneAtATime, other.is_none(), || format!("{other:?} is at work on {}", place.id()));
    }

    pub fn release(&mut self, run: u64) {
        self.units.values_mut().filter(|unit| unit.taken_by == Some(run)).for_each(|unit| unit.taken_by = None);
    }

    /// An apply that changes something begins. `new` is `None` for a destroy.
    pub fn begin(&mut self, place: Place, commit: usize, new: Option<Live>, known: Known, is_paused: bool) {
        let (id, settings, unit) = (place.id(), &self.history.settings, &self.units[&place]);
        let (old, tried, promoted) = (unit.live, unit.tried, unit.promoted);
        let values = new.iter().flat_map(|new| new.values.into_iter().enumerate());
        let changed: Vec<_> = values.filter(|(key, value)| old.is_none_or(|old| old.values[*key] != *value)).collect();
        // A value that comes back has been through the waves before, and a new cluster is only a copy of another.
        let brought = changed.iter().map(|(_, value)| *value).filter(|value| old.is_some() && Some(*value) > tried);
        let brought: Vec<usize> = brought.filter(|value| self.is_changed_by(place, *value)).collect();

        self.check(Rule::Forward, Some(commit) >= tried, || format!("{id} has had {tried:?}"));
        self.check(Rule::NotPaused, !is_paused, || format!("{id} is paused"));
        let is_open = OPEN_HOURS.contains(&(self.now.0 / HOUR % 24)) || !settings.has_window || place.wave() < 2;
        let is_waived = promoted.is_some() && promoted >= brought.iter().copied().max();
        self.check(Rule::InWindow, is_open || is_waived, || format!("the window of {id} is closed"));
        for (key, value) in changed {
            let is_seen = self.reviewed.as_ref().is_none_or(|seen| seen.contains(&(place, key, value)));
            self.check(Rule::Reviewed, is_seen, || format!("nobody has seen {value} for {id}"));
        }
        for value in brought {
            if promoted < Some(value) {
                self.check_earlier_waves(place, value, known);
                self.check_canary(place, value, known);
            }
            self.begun.push(Begun { commit: value, cluster: place.cluster, run: known.run, recorded: None });
        }
        self.unit(place).tried = Some(commit);
    }

    /// A failed apply may have changed everything, or nothing.
    pub fn set(&mut self, place: Place, live: Option<Live>, has_finished: bool) {
        let (now, unit) = (self.now, self.unit(place));
        unit.live = live;
        unit.finished.extend(live.filter(|_| has_finished).map(|live| (now, live.values)));
    }

    fn is_changed_by(&self, place: Place, commit: usize) -> bool {
        let values = |commit: usize| self.history.commits[commit].values(place);
        commit > 0 && values(commit - 1).zip(values(commit)).is_some_and(|(before, after)| before != after)
    }

    /// Since when the unit has been as `commit` or a later one asks.
    fn has_had(&self, place: Place, commit: usize) -> Option<Moment> {
        let is_asked_for =
            |values: Values| (commit..=self.tip).any(|own| self.history.commits[own].values(place) == Some(values));
        self.units[&place].finished.iter().find(|(_, values)| is_asked_for(*values)).map(|(at, _)| *at)
    }

    fn check_earlier_waves(&mut self, place: Place, commit: usize, known: Known) {
        let (history, settings) = (self.history, &self.history.settings);
        for &earlier in history.places.values().filter(|other| other.wave() < place.wave()) {
            let unit = &self.units[&earlier];
            // Naming a unit is a person's way to go ahead of units that have not tried the change.
            let is_passed_over = known.is_named
                && settings.bake == 0
                && unit.tried < Some(commit)
                && (!settings.is_per_change || unit.finished.is_empty());
            if !self.is_changed_by(earlier, commit) || unit.excused.contains(&commit) || is_passed_over {
                continue;
            }
            // A change that is reverted in one wave before it gets there is a change to the other waves alone.
            let values = |commit: usize| history.commits[commit].values(earlier);
            let got_there = self.begun.iter().any(|own| own.commit == commit && own.cluster == earlier.cluster);
            if !got_there && (commit..=self.tip).any(|later| values(later) == values(commit - 1)) {
                continue;
            }
            let baked_at = self.has_had(earlier, commit).map(|at| Moment(at.0 + settings.bake));
            let is_healthy =
                !settings.has_health || self.healthy_at[earlier.wave()].iter().any(|at| Some(*at) > baked_at);
            let what = || format!("{} gets {commit} too soon after {}", place.id(), earlier.id());
            self.check(Rule::Baked, baked_at.is_some_and(|at| at <= self.now), what);
            self.check(Rule::Healthy, is_healthy, what);
        }
    }

    fn check_canary(&mut self, place: Place, commit: usize, known: Known) {
        let Some(soak) = self.history.settings.soak.filter(|_| place.wave() == 2) else { return };
        let at = |cluster: Cluster| Place { cluster, ..place };
        let keeps_it = |cluster: Cluster| {
            let has_it =
                |own: usize| self.history.commits[own].values(at(cluster)).is_some_and(|own| own.contains(&commit));
            (commit..=known.head).all(has_it) && self.units[&at(cluster)].promoted < Some(commit)
        };
        let is_known = |own: &&Begun| own.run == known.run || own.recorded.is_some_and(|turn| turn < known.turn);
        let others = self.begun.iter().filter(|own| own.commit == commit && own.cluster.0 == place.wave());
        let has_a_canary = others.clone().filter(is_known).any(|own| keeps_it(own.cluster));
        // A cluster that was built with the change counts too, and so does one for which a later commit overrides it.
        let has_had_that_or_newer = |other: &&Place| {
            let mut finished = self.units[other].finished.iter();
            let position = finished.position(|(_, values)| values.iter().any(|own| *own >= commit));
            other.wave() == place.wave() && position.is_some_and(|at| at == 0 || self.is_changed_by(**other, commit))
        };
        let others_with_it = self.units.keys().filter(has_had_that_or_newer).map(|other| other.cluster);
        let mut clusters = others.map(|own| own.cluster).chain(others_with_it);
        let has_soaked = clusters.any(|own| self.has_had(at(own), commit).is_some_and(|at| at.0 + soak <= self.now.0));
        self.check(Rule::CanaryFirst, !has_a_canary || has_soaked, || {
            format!("{} does not wait for the canary of {commit}", place.id())
        });
    }
}
