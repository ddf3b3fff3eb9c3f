//! What stands between a merge and a unit, and the edits of `waves` that take some of it away as a side effect.

use super::{Fleet, unit::Unit};
use crate::repo::config::Config;

/// The guards of a wave.
#[derive(Clone, Debug, PartialEq)]
pub struct WavePlace {
    pub wave: String,
    /// Of all earlier waves together.
    pub bake_seconds: u64,
    pub needs_approval: bool,
    /// It may have reviewers that the config does not know of.
    pub environment: Option<String>,
}

impl WavePlace {
    pub fn of(config: &Config, position: usize) -> Self {
        let wave = &config.waves[position];
        let bakes = config.waves[..position].iter().map(|earlier| earlier.bake.as_secs());
        Self {
            wave: wave.name.clone(),
            bake_seconds: bakes.fold(0, u64::saturating_add),
            needs_approval: wave.needs_reviewers_in().is_some(),
            environment: wave.environment.clone(),
        }
    }

    /// Whether a unit that had the place `old` has lost a guard at `position`.
    pub fn is_weaker_at(old: &Self, config: &Config, position: usize) -> bool {
        let new = Self::of(config, position);
        let is_brought_forward = config.position_of(&old.wave).is_some_and(|there| position < there);
        let may_lose_reviewers = is_brought_forward && old.environment.is_some() && old.environment != new.environment;
        new.bake_seconds < old.bake_seconds || !new.needs_approval && (old.needs_approval || may_lose_reviewers)
    }
}

/// The units that `after` has in another wave than `before`, or behind other waves, and that lose a guard by it. Each
/// comes with the place that it had. Whoever only edits `bake` or `approval` can see what that does.
pub fn moved_past_a_guard<'a>(before: &Fleet, after: &'a Fleet) -> Vec<(&'a Unit, WavePlace)> {
    let mut moved = Vec::new();
    if before.config.at.source.text == after.config.at.source.text {
        return moved;
    }
    for unit in after.units.values() {
        let old = before.units.get(&unit.id).or_else(|| after.moved_from(unit, before));
        let Some((old_position, position)) = old.and_then(|old| old.wave).zip(unit.wave) else { continue };
        let old_way = before.config.waves[..=old_position].iter().map(|wave| &wave.name);
        let way = after.config.waves[..=position].iter().map(|wave| &wave.name);
        let old_place = WavePlace::of(&before.config, old_position);
        if !old_way.eq(way) && WavePlace::is_weaker_at(&old_place, &after.config, position) {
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
        fleet(&[("fleetrun.yaml", &config), ("dev/main.tf", root), ("prod/main.tf", root)])
    }

    #[test]
    fn a_unit_that_loses_a_guard_by_a_move_is_found_and_no_other() {
        let baked = "{name: dev, units: [dev], bake: 1h}, {name: prod}";
        let approved = "{name: dev, units: [dev]}, {name: prod, environment: p, approval: true}";
        let guarded = "{name: dev, units: [dev]}, {name: prod, environment: p}";
        for (before, after, expected) in [
            (baked, "{name: dev, units: ['*'], bake: 1h}, {name: prod}", "prod"),
            (baked, "{name: prod, units: [prod]}, {name: dev}", "prod"),
            (baked, "{name: prod}", "prod"),
            (baked, "{name: early, units: [dev], bake: 1h}, {name: late}", ""),
            (baked, "{name: dev, units: [dev]}, {name: prod}", ""),
            (baked, "{name: dev, units: [none], bake: 1h}, {name: prod}", ""),
            (approved, "{name: dev}", "prod"),
            (approved, "{name: dev, units: [dev]}, {name: live, gate: g}", ""),
            (guarded, "{name: dev, units: ['*']}, {name: prod, environment: p}", "prod"),
        ] {
            let after_it = with_waves(after);
            let moved = moved_past_a_guard(&with_waves(before), &after_it);
            assert_eq!(itertools::join(moved.iter().map(|(unit, _)| &unit.id), " "), expected, "{after}");
        }
    }
}
