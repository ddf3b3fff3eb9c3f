//! What stands between a merge and a unit, and the edits of `waves` that take some of it away as a side effect.

use std::collections::BTreeSet;

use super::{Fleet, unit::Unit};
use crate::{
    model::time::Moment,
    repo::config::{Config, Wave, freeze::Freeze},
};

/// The guards of a wave.
#[derive(Clone, Debug, PartialEq)]
pub struct WavePlace {
    pub wave: String,
    /// The bake times of all earlier waves together.
    pub bake_seconds: u64,
    pub needs_approval: bool,
    /// The environment may have reviewers that the config does not know of.
    pub environment: Option<String>,
    pub freeze: Option<Freeze>,
}

/// A fleet's waves. Nothing bakes in a wave that has no units.
pub struct WavePlaces<'a> {
    config: &'a Config,
    with_units: BTreeSet<usize>,
}

impl<'a> WavePlaces<'a> {
    pub fn of(fleet: &'a Fleet) -> Self {
        Self {
            config: &fleet.config,
            with_units: fleet.units.values().filter_map(|unit| unit.wave).collect(),
        }
    }

    fn before(&self, position: usize) -> impl Iterator<Item = &'a Wave> {
        self.with_units
            .range(..position)
            .map(|earlier| &self.config.waves[*earlier])
    }

    /// The names of the waves that a change goes through, up to this one.
    fn way_to(&self, position: usize) -> impl Iterator<Item = &'a String> {
        self.before(position + 1).map(|wave| &wave.name)
    }

    fn at(&self, position: usize) -> WavePlace {
        let wave = &self.config.waves[position];
        WavePlace {
            wave: wave.name.clone(),
            bake_seconds: self
                .before(position)
                .map(|earlier| earlier.bake.as_secs())
                .fold(0, u64::saturating_add),
            needs_approval: wave.needs_reviewers_in().is_some(),
            environment: wave.environment.clone(),
            freeze: wave.freeze.clone(),
        }
    }

    /// Whether a unit that had the place `old` has lost a guard at `position`.
    pub fn is_weaker(&self, position: usize, old: &WavePlace, now: Moment) -> bool {
        let new = self.at(position);
        let is_brought_forward = self
            .config
            .position_of(&old.wave)
            .is_some_and(|there| position < there);
        let may_lose_reviewers =
            is_brought_forward && old.environment.is_some() && old.environment != new.environment;
        let is_frozen = |place: &WavePlace| {
            place
                .freeze
                .as_ref()
                .is_some_and(|freeze| freeze.holds_at(now))
        };
        new.bake_seconds < old.bake_seconds
            || !new.needs_approval && (old.needs_approval || may_lose_reviewers)
            || old.wave != new.wave && is_frozen(old) && !is_frozen(&new)
    }
}

/// The units that `after` has in another wave than `before`, or behind other waves, and that lose a guard by it. Each
/// comes with the place that it had. Whoever only edits `bake`, `approval` or `frozen` can see what that does.
pub fn moved_past_a_guard<'a>(
    before: &Fleet,
    after: &'a Fleet,
    now: Moment,
) -> Vec<(&'a Unit, WavePlace)> {
    let mut moved = Vec::new();
    if before.config.at.source.text == after.config.at.source.text {
        return moved;
    }
    let old_places = WavePlaces::of(before);
    let places = WavePlaces::of(after);
    for unit in after.units.values() {
        let old = before
            .units
            .get(&unit.id)
            .or_else(|| after.moved_from(unit, before));
        let Some((old_position, position)) = old.and_then(|old| old.wave).zip(unit.wave) else {
            continue;
        };
        let old_place = old_places.at(old_position);
        if !old_places.way_to(old_position).eq(places.way_to(position))
            && places.is_weaker(position, &old_place, now)
        {
            moved.push((unit, old_place));
        }
    }
    moved
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fleet;

    fn with_waves(waves: &str) -> Fleet {
        let config = format!("version: 1\nstacks: [{{path: '{{env}}'}}]\nwaves: [{waves}]");
        let root = "terraform {\n  backend \"s3\" {}\n}\n";
        fleet(&[
            ("fleetrun.yaml", &config),
            ("dev/main.tf", root),
            ("prod/main.tf", root),
        ])
    }

    #[test]
    fn a_unit_that_loses_a_guard_by_a_move_is_found_and_no_other() {
        let baked = "{name: dev, units: [dev], bake: 1h}, {name: prod}";
        let approved = "{name: dev, units: [dev]}, {name: prod, environment: p, approval: true}";
        let guarded = "{name: dev, units: [dev]}, {name: prod, environment: p}";
        for (before, after, expected) in [
            (
                baked,
                "{name: dev, units: ['*'], bake: 1h}, {name: prod}",
                "prod",
            ),
            (baked, "{name: prod, units: [prod]}, {name: dev}", "prod"),
            (baked, "{name: prod}", "prod"),
            (
                baked,
                "{name: early, units: [dev], bake: 1h}, {name: late}",
                "",
            ),
            (baked, "{name: dev, units: [dev]}, {name: prod}", ""),
            (
                baked,
                "{name: dev, units: [none], bake: 1h}, {name: prod}",
                "prod",
            ),
            (
                "{name: dev, units: [dev]}, {name: prod, frozen: true}",
                "{name: dev}, {name: prod, frozen: true}",
                "prod",
            ),
            (
                "{name: dev, units: [dev]}, {name: prod, frozen: true}",
                "{name: dev, units: [dev]}, {name: prod}",
                "",
            ),
            (approved, "{name: dev}", "prod"),
            (
                approved,
                "{name: dev, units: [dev]}, {name: live, gate: g}",
                "",
            ),
            (
                guarded,
                "{name: dev, units: ['*']}, {name: prod, environment: p}",
                "prod",
            ),
        ] {
            let fleet_after = with_waves(after);
            let moved = moved_past_a_guard(&with_waves(before), &fleet_after, Moment(0));
            assert_eq!(
                itertools::join(moved.iter().map(|(unit, _)| &unit.id), " "),
                expected,
                "{after}"
            );
        }
    }
}
