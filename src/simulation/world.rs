//! What really exists and has happened, and the checks on each apply. Nothing here reads the ledger.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{
    Guarantee,
    repository::{
        HOUR, KEYS, OPEN_HOURS, PROD, START, SeededRepository, UnitPlace, UnitValues, WAVES,
    },
};
use crate::model::time::Moment;

/// What a unit's state holds. For `app`, `input` is the output of `net` that it was given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Live {
    pub values: UnitValues,
    pub input: Option<usize>,
}

#[derive(Default)]
struct UnitPast {
    live: Option<Live>,
    /// Oldest first.
    applies: Vec<RealApply>,
    /// The tips of main at which it was frozen.
    frozen_at: BTreeSet<usize>,
    /// The head at its last promotion.
    promoted_to: Option<usize>,
    /// The commits that were promoted alone for it.
    promoted_alone: BTreeSet<usize>,
    /// The process that is at work on it.
    taken_by: Option<u64>,
}

struct RealApply {
    commit: usize,
    /// For each value, the commit that gave it to the unit.
    origins: UnitValues,
    /// `None` for a destroy.
    values: Option<UnitValues>,
    began_at: Moment,
    /// `None` if it has not succeeded.
    finished_at: Option<Moment>,
    has_failed: bool,
    process: u64,
    /// Whether other processes can know of it.
    is_told: bool,
}

/// One value that a unit is about to run.
#[derive(Clone, Copy)]
struct NewValue {
    place: UnitPlace,
    /// A position in `UnitValues`.
    key: usize,
    value: usize,
    /// The commit that gave it to the unit.
    origin: usize,
}

/// What a process could know when it began an apply.
#[derive(Clone, Copy)]
pub struct Knowledge {
    pub process: u64,
    pub head: usize,
    pub needs_approval: bool,
}

pub struct World<'a> {
    pub repository: &'a SeededRepository,
    pub now: Moment,
    /// When each commit so far was merged.
    pub merged_at: Vec<Moment>,
    pub is_paused: [bool; WAVES.len()],
    /// By wave, when its health checks passed.
    pub healthy_at: [Vec<Moment>; WAVES.len()],
    /// The values that a person has seen in a plan, each with its position. `None` where nobody reviews.
    pub reviewed: Option<BTreeSet<(UnitPlace, usize, usize)>>,
    /// The newest commit that was merged when someone approved at the gate.
    pub approved_up_to: Option<usize>,
    /// The commits that are aborted now, and those that have ever been.
    pub aborted: BTreeSet<usize>,
    pub ever_aborted: BTreeSet<usize>,
    pub story: Vec<String>,
    pub violation: Option<Guarantee>,
    units: BTreeMap<UnitPlace, UnitPast>,
}

impl<'a> World<'a> {
    pub fn new(repository: &'a SeededRepository) -> Self {
        Self {
            repository,
            now: START,
            merged_at: vec![START],
            is_paused: Default::default(),
            healthy_at: Default::default(),
            reviewed: None,
            approved_up_to: None,
            aborted: BTreeSet::new(),
            ever_aborted: BTreeSet::new(),
            story: Vec::new(),
            violation: None,
            units: repository
                .places
                .values()
                .map(|place| (*place, UnitPast::default()))
                .collect(),
        }
    }

    /// The newest commit that is merged.
    pub fn tip(&self) -> usize {
        self.merged_at.len() - 1
    }

    pub fn tell(&mut self, what: String) {
        if self.violation.is_none() {
            self.story
                .push(format!("{:>4}h {what}", (self.now.0 - START.0) / HOUR));
        }
    }

    pub fn check(&mut self, rule: Guarantee, holds: bool, what: impl FnOnce() -> String) {
        if !holds {
            self.tell(format!("{rule:?} IS BROKEN: {}", what()));
            self.violation.get_or_insert(rule);
        }
    }

    fn unit(&mut self, place: UnitPlace) -> &mut UnitPast {
        self.units.get_mut(&place).unwrap()
    }

    pub fn live(&self, place: UnitPlace) -> Option<Live> {
        self.units[&place].live
    }

    /// What the commit asks for, once all that the unit needs is applied.
    pub fn wanted(&self, place: UnitPlace, commit: usize) -> Option<Live> {
        let commit = &self.repository.commits[commit];
        let input = commit
            .values(place.net())
            .filter(|_| place.is_app)
            .map(|net| net[0]);
        Some(Live {
            values: commit.values(place)?,
            input,
        })
    }

    pub fn merge(&mut self) {
        self.merged_at.push(self.now);
        let tip = self.tip();
        let commit = &self.repository.commits[tip];
        self.tell(format!(
            "{} {tip}: {}",
            if commit.is_reviewed { "merge" } else { "push" },
            commit.title
        ));
        for (place, unit) in &mut self.units {
            if commit.freezes(*place, self.now) {
                unit.frozen_at.insert(tip);
            }
        }
    }

    pub fn show(&mut self, place: UnitPlace, values: UnitValues) {
        if let Some(reviewed) = &mut self.reviewed {
            reviewed.extend([(place, 0, values[0]), (place, 1, values[1])]);
        }
    }

    pub fn promote(&mut self, wave: usize, head: usize) {
        for (_, unit) in self
            .units
            .iter_mut()
            .filter(|(place, _)| place.wave() == wave)
        {
            unit.promoted_to = Some(head);
        }
    }

    pub fn promote_alone(&mut self, place: UnitPlace, commit: usize) {
        self.unit(place).promoted_alone.insert(commit);
    }

    /// For each of the unit's values at `commit` with `picks` on top, the commit that gives it.
    fn origins(&self, place: UnitPlace, commit: usize, picks: &[usize]) -> UnitValues {
        let included = (1..=commit).chain(picks.iter().copied());
        [0, 1].map(|key| {
            let changes_it = |commit: &usize| {
                self.value_at(commit - 1, place, key) != self.value_at(*commit, place, key)
            };
            included.clone().rfind(changes_it).unwrap_or(0)
        })
    }

    pub fn picked_values(&self, place: UnitPlace, commit: usize, picks: &[usize]) -> UnitValues {
        let origins = self.origins(place, commit, picks);
        [0, 1].map(|key| self.value_at(origins[key], place, key).unwrap())
    }

    /// The units that got a value from an aborted commit in their last apply or an earlier one, and still run it.
    pub fn running_aborted(&self) -> Vec<(UnitPlace, usize)> {
        let mut found = Vec::new();
        for (place, unit) in &self.units {
            for key in 0..2 {
                let stint = unit.applies.iter().rev().take_while(|apply| {
                    apply.values.map(|values| values[key]) == unit.live.map(|live| live.values[key])
                });
                let is_wanted_again = |origin| {
                    self.origins(*place, self.tip(), &[])[key] != origin
                        && self.value_at(self.tip(), *place, key)
                            == self.value_at(origin, *place, key)
                };
                let mut origins = stint.map(|apply| apply.origins[key]).dedup();
                let has_had_another = unit.applies.iter().any(|apply| {
                    apply.finished_at.is_some()
                        && apply.values.map(|values| values[key])
                            != unit.live.map(|live| live.values[key])
                });
                if has_had_another
                    && let Some(origin) = origins
                        .next()
                        .filter(|origin| self.aborted.contains(origin))
                    && origins.next().is_none()
                    && !is_wanted_again(origin)
                {
                    found.push((*place, origin));
                }
            }
        }
        found
    }

    /// What the process has done so far has reached the ledger.
    pub fn note_told(&mut self, process: u64) {
        for apply in self.units.values_mut().flat_map(|unit| &mut unit.applies) {
            apply.is_told |= apply.process == process;
        }
    }

    pub fn release(&mut self, process: u64) {
        for unit in self.units.values_mut() {
            unit.taken_by.take_if(|taker| *taker == process);
        }
    }

    /// Someone changes the unit with `exec`.
    pub fn meddle(&mut self, place: UnitPlace) {
        if let Some(live) = &mut self.unit(place).live {
            live.values[1] = 0;
        }
    }

    /// An apply begins, with or without changes. `new` is `None` for a destroy.
    pub fn begin(
        &mut self,
        place: UnitPlace,
        commit: usize,
        picks: &[usize],
        new: Option<Live>,
        known: Knowledge,
    ) {
        let origins = self.origins(place, commit, picks);
        if self.live(place) != new {
            self.check_apply(place, commit, origins, new, known);
        }
        let apply = RealApply {
            commit,
            origins,
            values: new.map(|new| new.values),
            began_at: self.now,
            finished_at: None,
            has_failed: false,
            process: known.process,
            is_told: false,
        };
        self.unit(place).taken_by = Some(known.process);
        self.unit(place).applies.push(apply);
    }

    /// An apply that fails, or whose process dies, may have changed everything or nothing.
    pub fn set(&mut self, place: UnitPlace, live: Option<Live>) {
        self.unit(place).live = live;
    }

    pub fn end(&mut self, place: UnitPlace, has_failed: bool) {
        let now = self.now;
        let unit = self.unit(place);
        let apply = unit.applies.last_mut().unwrap();
        apply.has_failed = has_failed;
        apply.finished_at = (!has_failed).then_some(now);
        unit.taken_by = None;
    }

    /// The units that run none of the commits which main has had since `time`.
    pub fn behind(&self, time: Moment) -> Vec<UnitPlace> {
        let first = self
            .merged_at
            .iter()
            .rposition(|at| *at <= time)
            .unwrap_or(0);
        let is_recent = |place: UnitPlace| {
            (first..=self.tip()).any(|commit| self.wanted(place, commit) == self.live(place))
        };
        self.units
            .keys()
            .copied()
            .filter(|place| !is_recent(*place))
            .collect()
    }

    fn value_at(&self, commit: usize, place: UnitPlace, key: usize) -> Option<usize> {
        Some(self.repository.commits[commit].values(place)?[key])
    }

    fn check_apply(
        &mut self,
        place: UnitPlace,
        commit: usize,
        origins: UnitValues,
        new: Option<Live>,
        known: Knowledge,
    ) {
        let settings = &self.repository.settings;
        let unit = &self.units[&place];
        let is_void = |had: &usize| {
            self.ever_aborted
                .range(commit + 1..)
                .next()
                .is_some_and(|aborted| aborted <= had)
        };
        let newest = unit
            .applies
            .iter()
            .map(|apply| apply.commit)
            .filter(|had| !is_void(had))
            .max();
        let promoted_alone = unit.promoted_alone.clone();
        let last_origins = unit
            .applies
            .iter()
            .rfind(|apply| apply.finished_at.is_some())
            .map(|apply| apply.origins);
        let was_steered = !promoted_alone.is_empty() || !self.ever_aborted.is_empty();
        let promoted_to = unit.promoted_to;
        let taken_by = unit.taken_by;
        let is_frozen = self.repository.commits[self.tip()].freezes(place, self.now);
        let is_open = OPEN_HOURS.contains(&(self.now.0 / HOUR % 24))
            || !settings.has_window
            || place.wave() < PROD;
        let mut new_values = new
            .map(|new| self.new_values(place, origins, new.values))
            .unwrap_or_default();
        if let Some(last_origins) = last_origins.filter(|_| new.is_some()) {
            self.check_steering(place, commit, last_origins, &new_values);
            // A rollback waits for nothing, and was reviewed and approved along with what it takes off.
            new_values.retain(|new| new.origin > last_origins[new.key]);
        }
        let newest_origin = new_values.iter().map(|new| new.origin).max();

        self.check(Guarantee::OneAtATime, taken_by.is_none(), || {
            format!("{taken_by:?} is at work on {place:?}")
        });
        self.check(Guarantee::Forward, Some(commit) >= newest, || {
            format!("{place:?} has had {newest:?}")
        });
        self.check(Guarantee::NotFrozen, !is_frozen, || {
            format!("{place:?} is frozen")
        });
        self.check(Guarantee::NotPaused, !self.is_paused[place.wave()], || {
            format!("{place:?} is paused")
        });
        let is_promoted = |new: &NewValue| {
            promoted_to >= Some(new.origin) || promoted_alone.contains(&new.origin)
        };
        let is_waived =
            (promoted_to.is_some() || was_steered) && new_values.iter().all(is_promoted);
        self.check(Guarantee::InWindow, is_open || is_waived, || {
            format!("the window of {place:?} is closed")
        });
        let is_approved = !known.needs_approval || self.approved_up_to >= newest_origin;
        self.check(Guarantee::Approved, is_approved, || {
            format!("nobody has approved {newest_origin:?}")
        });
        if new.is_none() && promoted_to.is_none() {
            self.check_removal(place, known);
        }
        for new in new_values {
            let is_seen = self
                .reviewed
                .as_ref()
                .is_none_or(|seen| seen.contains(&(place, new.key, new.value)));
            self.check(Guarantee::Reviewed, is_seen, || {
                format!("nobody has seen {}", new.words())
            });
            if !is_promoted(&new) {
                self.check_earlier_waves(new, known);
                self.check_batches(new, known);
            }
        }
    }

    /// `before` has the commits that gave the unit the values of its last apply.
    fn check_steering(
        &mut self,
        place: UnitPlace,
        commit: usize,
        before: UnitValues,
        new_values: &[NewValue],
    ) {
        for new in new_values {
            let unit = &self.units[&place];
            let is_a_hotfix = |origin| unit.promoted_alone.contains(&origin);
            let has_run_it = unit.applies.iter().any(|apply| {
                apply.finished_at.is_some()
                    && apply
                        .values
                        .is_some_and(|values| values[new.key] == new.value)
            });
            let is_alone = new.origin <= commit || is_a_hotfix(new.origin) || has_run_it;
            // With no abort or hotfix, only an older commit can take a value away.
            let is_steered = !self.ever_aborted.is_empty() || is_a_hotfix(before[new.key]);
            let rule = if is_steered {
                Guarantee::Alone
            } else {
                Guarantee::Forward
            };
            // A change that came in the same apply as an aborted one may go with it.
            let may_go_back =
                has_run_it && self.ever_aborted.range(new.origin + 1..).next().is_some();
            let is_back = new.origin < before[new.key];
            self.check(Guarantee::Alone, is_alone, || {
                format!("{} has come along", new.words())
            });
            self.check(rule, !is_back || may_go_back, || {
                format!(
                    "{} takes the place of commit {}",
                    new.words(),
                    before[new.key]
                )
            });
            let is_aborted = self.aborted.contains(&new.origin) && !is_back;
            self.check(Guarantee::NotAborted, !is_aborted, || {
                format!("{} is aborted", new.words())
            });
        }
    }

    /// Those that a commit has changed. The values with which a unit is built, or has been tried, are not new to it.
    fn new_values(
        &self,
        place: UnitPlace,
        origins: UnitValues,
        values: UnitValues,
    ) -> Vec<NewValue> {
        let applies = &self.units[&place].applies;
        let Some(last_success) = applies
            .iter()
            .rposition(|apply| apply.finished_at.is_some())
        else {
            return Vec::new();
        };
        let new_value = |key: usize| {
            let value = values[key];
            let is_tried = applies[last_success..]
                .iter()
                .any(|apply| apply.values.is_some_and(|tried| tried[key] == value));
            let origin = origins[key];
            (!is_tried).then_some(NewValue {
                place,
                key,
                value,
                origin,
            })
        };
        (0..values.len()).filter_map(new_value).collect()
    }

    /// The other units of `wave` to which the same commit gave the same value.
    fn sharers(&self, new: NewValue, wave: usize) -> Vec<UnitPlace> {
        let is_changed = |other: &UnitPlace| {
            self.value_at(new.origin, *other, new.key) == Some(new.value)
                && self
                    .value_at(new.origin - 1, *other, new.key)
                    .is_some_and(|before| before != new.value)
        };
        let others = self
            .units
            .keys()
            .filter(|other| other.wave() == wave && other.is_app == new.place.is_app);
        others
            .copied()
            .filter(|other| *other != new.place && is_changed(other))
            .collect()
    }

    /// Whether nothing excuses `other` from running the value: main has kept it there, and has not frozen the unit.
    fn is_bound(&self, other: UnitPlace, new: NewValue, known: Knowledge) -> bool {
        self.units[&other].frozen_at.is_empty()
            && (new.origin..=known.head)
                .all(|commit| self.value_at(commit, other, new.key) == Some(new.value))
    }

    /// Whether `other` has run the value for `length` without a break, and still had it when the value was merged.
    fn has_run(&self, other: UnitPlace, new: NewValue, length: u64, with_health: bool) -> bool {
        let applies = &self.units[&other].applies;
        let has_it = |apply: &RealApply| {
            apply
                .values
                .is_some_and(|values| values[new.key] == new.value)
        };
        applies
            .iter()
            .enumerate()
            .filter(|(_, apply)| has_it(apply))
            .any(|(position, apply)| {
                let Some(since) = apply.finished_at else {
                    return false;
                };
                let until = applies[position..]
                    .iter()
                    .find(|later| !has_it(later))
                    .map_or(self.now, |later| later.began_at);
                let time_is_up = Moment(since.0 + length);
                let is_healthy = self.healthy_at[other.wave()]
                    .iter()
                    .any(|at| (time_is_up..=until).contains(at));
                time_is_up <= until
                    && self.merged_at[new.origin] <= until
                    && (is_healthy || !with_health)
            })
    }

    /// Whether the unit had the value before the one that it has now.
    fn is_going_back(&self, new: NewValue) -> bool {
        let finished = self.units[&new.place]
            .applies
            .iter()
            .filter(|apply| apply.finished_at.is_some());
        finished
            .filter_map(|apply| Some(apply.values?[new.key]))
            .dedup()
            .collect_vec()
            .iter()
            .nth_back(1)
            == Some(&new.value)
    }

    fn check_earlier_waves(&mut self, new: NewValue, known: Knowledge) {
        let settings = &self.repository.settings;
        let is_going_back = self.is_going_back(new);
        let bake = if is_going_back { 0 } else { settings.bake };
        for (wave, name) in WAVES.iter().enumerate().take(new.place.wave()) {
            let sharers = self.sharers(new, wave);
            for (rule, with_health) in [
                (Guarantee::Proven, false),
                (Guarantee::Healthy, settings.has_health && !is_going_back),
            ] {
                let has_run = |other: &UnitPlace| self.has_run(*other, new, bake, with_health);
                let mut of_the_wave = self
                    .units
                    .keys()
                    .filter(|other| other.wave() == wave && other.is_app == new.place.is_app);
                let needs_evidence = !sharers.is_empty() && (bake > 0 || with_health);
                let holds = sharers
                    .iter()
                    .filter(|other| self.is_bound(**other, new, known))
                    .all(has_run)
                    && (!needs_evidence || of_the_wave.any(has_run));
                self.check(rule, holds, || {
                    format!("{} too soon after {name}", new.words())
                });
            }
        }
    }

    fn check_batches(&mut self, new: NewValue, known: Knowledge) {
        // A rollback has taken the value off its canary, and the next unit to get it is the new one.
        if self.ever_aborted.range(new.origin..).next().is_some() {
            return;
        }
        let settings = &self.repository.settings;
        let wave = new.place.wave();
        let mut tries = Vec::new();
        for other in self
            .sharers(new, wave)
            .into_iter()
            .filter(|other| self.is_bound(*other, new, known))
        {
            let unit = &self.units[&other];
            let is_known = |apply: &&RealApply| apply.is_told || apply.process == known.process;
            let had_it = unit.applies.iter().rfind(|apply| apply.commit < new.origin);
            if had_it.is_some_and(|apply| {
                apply
                    .values
                    .is_some_and(|values| values[new.key] != new.value)
            }) && unit.promoted_to < Some(new.origin)
                && !unit.promoted_alone.contains(&new.origin)
            {
                tries.push(
                    unit.applies
                        .iter()
                        .filter(|apply| apply.commit >= new.origin)
                        .filter(is_known)
                        .collect_vec(),
                );
            }
        }
        let has_a_canary = tries
            .iter()
            .flatten()
            .any(|apply| apply.has_failed || apply.finished_at.is_some());
        let has_a_failure = tries.iter().any(|tries| {
            tries.iter().any(|apply| apply.has_failed)
                && tries
                    .iter()
                    .all(|apply| apply.is_told && apply.finished_at.is_none())
        });
        if let Some(soak) = settings.soak.filter(|_| wave > 0 && has_a_canary) {
            let soak = if self.is_going_back(new) { 0 } else { soak };
            let mut of_the_wave = self
                .units
                .keys()
                .filter(|other| other.wave() == wave && other.is_app == new.place.is_app);
            let has_soaked = of_the_wave.any(|other| self.has_run(*other, new, soak, false));
            self.check(Guarantee::CanaryFirst, has_soaked, || {
                format!("{} before its canary has soaked", new.words())
            });
        }
        let is_over_budget = settings.has_a_budget && wave == PROD && has_a_failure;
        self.check(Guarantee::WithinBudget, !is_over_budget, || {
            format!("{} although it has failed", new.words())
        });
    }

    fn check_removal(&mut self, place: UnitPlace, known: Knowledge) {
        let commits = &self.repository.commits;
        let removed_at = |place: UnitPlace| {
            commits[..=known.head]
                .iter()
                .rposition(|commit| commit.values(place).is_some())
        };
        let is_left = |other: &&UnitPlace| {
            let unit = &self.units[other];
            other.wave() < place.wave()
                && other.is_app == place.is_app
                && removed_at(**other) == removed_at(place)
                && unit.frozen_at.is_empty()
                && unit.live.is_some()
        };
        let left = self.units.keys().find(is_left).copied();
        self.check(Guarantee::RemovedInOrder, left.is_none(), || {
            format!("{place:?} goes before {left:?}")
        });
    }
}

impl NewValue {
    fn words(self) -> String {
        let key = KEYS[2 * usize::from(self.place.is_app) + self.key];
        format!(
            "{key} {} of commit {} for {:?}",
            self.value, self.origin, self.place.cluster
        )
    }
}
