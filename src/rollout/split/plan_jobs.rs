//! The jobs that plan a pull request. Every job of a run works the same split out for itself, so the matrix needs to
//! hold ids only.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;

use super::{Bundle, MAX_JOBS, Splitter, deal};
use crate::{
    model::id::{PlanJobId, UnitId},
    repo::{
        affected::Selection,
        config::{Config, Stage, StageScope},
        fleet::{
            Fleet,
            unit::{Link, Unit},
        },
    },
};

/// How many jobs of one level may be for removed units.
const MAX_REMOVAL_JOBS: usize = 64;

/// The units that one job plans. All are of one wave, and so of one identity.
pub struct PlanJob {
    pub id: PlanJobId,
    /// From 1. A job needs only jobs of lower levels.
    pub level: usize,
    pub wave: usize,
    /// With the units that are not selected, and are only read for another wave.
    pub units: Vec<UnitId>,
    /// The job's units are the base's, and it plans the destruction of those that are removed.
    pub is_for_removals: bool,
}

/// How many levels the plan workflow gets. It depends on the config alone, so that no edit of code makes that stale.
pub fn levels(config: &Config) -> usize {
    let feeds_others = |stage: &&Arc<Stage>| {
        stage.scope == StageScope::Fleet || stage.needs.iter().any(|need| need.of.is_some())
    };
    config.waves.len() + config.stages.iter().filter(feeds_others).count()
}

/// `levels` is how many the workflow has, and `beside` are the other jobs of the run.
pub fn over_plan_jobs(
    fleet: &Fleet,
    selection: &Selection,
    levels: usize,
    beside: &[PlanJob],
) -> Vec<PlanJob> {
    let taken = beside
        .iter()
        .counts_by(|job| job.level)
        .into_values()
        .max()
        .unwrap_or(0);
    split(fleet, selection, levels, MAX_JOBS.saturating_sub(taken))
}

/// Each job gets the identity that its wave has at `head`. A job that the workflow has no level for is left out.
pub fn removals_over_plan_jobs(
    base: &Fleet,
    head: &Config,
    removed: &Selection,
    levels: usize,
) -> Vec<PlanJob> {
    if removed.is_empty() {
        return Vec::new();
    }
    let at_head = |job: PlanJob| {
        let wave = base
            .config
            .waves
            .get(job.wave)
            .and_then(|wave| head.position_of(&wave.name));
        let id = PlanJobId::new(format!("{}r", job.id));
        PlanJob {
            id,
            wave: wave.unwrap_or(head.waves.len() - 1),
            is_for_removals: true,
            ..job
        }
    };
    split(base, removed, levels, MAX_REMOVAL_JOBS)
        .into_iter()
        .filter(|job| job.level <= levels)
        .map(at_head)
        .collect()
}

fn split(
    fleet: &Fleet,
    selection: &Selection,
    levels: usize,
    most_per_level: usize,
) -> Vec<PlanJob> {
    let selected = selection.keys().filter_map(|id| fleet.units.get(id));
    // A job can read the states of its own wave. The states of another wave need that wave's identity.
    let only_read = selected.clone().flat_map(|unit| {
        let passed = unit
            .needs
            .iter()
            .filter(|need| matches!(need.link, Link::Passed { .. }) && !need.used.is_nothing());
        passed
            .filter_map(|need| fleet.units.get(&need.unit))
            .filter(|upstream| upstream.wave != unit.wave)
    });
    let units = selected
        .chain(only_read)
        .unique_by(|unit| &unit.id)
        .collect_vec();
    let splitter = Splitter::new(fleet, &units, |unit| {
        if !selection.contains_key(&unit.id) {
            return Vec::new();
        }
        unit.needs
            .iter()
            .filter(|need| !need.used.is_nothing())
            .map(|need| &need.unit)
            .collect()
    });
    fn cluster(unit: &Unit) -> &str {
        unit.cluster
            .as_ref()
            .map_or(unit.id.as_str(), |cluster| cluster.id.as_str())
    }
    let mut bundles = splitter.bundles(cluster, |unit| unit.stage.is_none(), |_| true);
    // If all units of a wave that consume each other's outputs share a job, one level for each wave is always enough.
    if bundles.iter().any(|bundle| bundle.level > levels) {
        bundles = splitter.bundles(cluster, |_| true, |_| true);
    }

    let mut by_level: BTreeMap<usize, BTreeMap<usize, Vec<Bundle<'_>>>> = BTreeMap::new();
    for bundle in bundles {
        by_level
            .entry(bundle.level)
            .or_default()
            .entry(bundle.units[0].wave.unwrap_or(0))
            .or_default()
            .push(bundle);
    }
    let mut jobs = Vec::new();
    for (level, waves) in by_level {
        let jobs_at = |size: usize| {
            waves
                .values()
                .map(|bundles| bundles.len().div_ceil(size))
                .sum::<usize>()
        };
        let wanted = fleet.config.github.clusters_per_leg;
        let size = (wanted..)
            .find(|size| jobs_at(*size) <= most_per_level.max(waves.len()))
            .unwrap_or(wanted);
        let mut number = 0;
        for (wave, bundles) in waves {
            let count = bundles.len().div_ceil(size);
            for units in deal(bundles, count, |_| 1) {
                number += 1;
                let units = units.into_iter().map(|unit| unit.id.clone()).collect();
                jobs.push(PlanJob {
                    id: PlanJobId::new(format!("{level}-{number}")),
                    level,
                    wave,
                    units,
                    is_for_removals: false,
                });
            }
        }
    }
    jobs
}
