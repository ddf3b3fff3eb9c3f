//! The jobs that apply one batch of a wave, or that plan a wave on main.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{MAX_JOBS, Splitter, deal};
use crate::{
    model::id::UnitId,
    repo::{
        affected::Selection,
        config::Wave,
        fleet::{Fleet, unit::Unit},
    },
    rollout::queue::{cluster_or_stack, member, region},
};

const CLUSTERS_PER_JOB: usize = 25;

/// What one job of the matrix applies.
#[derive(Clone, Default)]
pub struct JobPart {
    /// Empty if the wave has only one job.
    pub units: BTreeSet<UnitId>,
    /// How many of its units may run at once, so that all jobs together keep to the wave's `parallel`.
    pub parallel: Option<usize>,
}

/// The units with the same group share a job.
#[derive(PartialEq, Eq, Hash)]
enum JobGroup<'a> {
    Region(&'a str),
    Member(&'a str),
}

pub fn fits_one_job(wave: &Wave, units: &[&Unit]) -> bool {
    clusters(units) <= size(wave)
}

/// A unit that would have to wait for another job is left out, for the next run.
pub fn over_apply_jobs(head: &Fleet, wave: &Wave, units: &[&Unit]) -> Vec<JobPart> {
    // A unit also waits for what it needs only by way of units that are not due.
    let waits_for = |unit: &Unit| {
        let upstream = head
            .graph()
            .upstream(&unit.id, |other| other.wave == unit.wave);
        upstream.into_iter().map(|other| &other.id).collect()
    };
    let units = units.iter().map(|unit| &head.units[&unit.id]).collect_vec();
    // Under `per_region` a whole region shares a job, which then keeps to the limit.
    let group = |unit| match region(unit) {
        Some(region) if wave.per_region.is_some() => JobGroup::Region(region),
        _ => JobGroup::Member(member(unit)),
    };
    let mut bundles = Splitter::new(head, &units, waits_for).bundles(
        group,
        |_| true,
        |units| fits_one_job(wave, units),
    );
    bundles.retain(|bundle| bundle.level == 1);

    let parallel = wave.parallel.map(usize::from);
    let total: usize = bundles.iter().map(|bundle| clusters(&bundle.units)).sum();
    let wanted = total
        .div_ceil(size(wave))
        .min(parallel.unwrap_or(MAX_JOBS))
        .clamp(1, MAX_JOBS);
    let dealt = deal(bundles, wanted, clusters);
    let jobs = dealt.len();
    let part = |(number, units): (usize, Vec<&Unit>)| JobPart {
        units: units.into_iter().map(|unit| unit.id.clone()).collect(),
        parallel: parallel.map(|most| most / jobs + usize::from(number < most % jobs)),
    };
    dealt.into_iter().enumerate().map(part).collect()
}

/// All of these jobs start at once, so units whose plans follow from each other share one. A search for drift
/// `is_on_present_outputs`, which any job can read. Removed units go to the first job.
pub fn over_jobs_that_plan(
    head: &Fleet,
    wave: &Wave,
    selection: &Selection,
    is_on_present_outputs: bool,
) -> Vec<JobPart> {
    let units = selection
        .keys()
        .filter_map(|id| head.units.get(id))
        .collect_vec();
    if fits_one_job(wave, &units) {
        return Vec::new();
    }
    let waits_for = |unit: &Unit| {
        let upstream = head
            .graph()
            .upstream(&unit.id, |other| other.wave == unit.wave);
        upstream
            .into_iter()
            .filter(|_| !is_on_present_outputs)
            .map(|other| &other.id)
            .collect()
    };
    let bundles = Splitter::new(head, &units, waits_for).bundles(member, |_| true, |_| true);
    let wanted = clusters(&units).div_ceil(size(wave)).min(MAX_JOBS);
    let mut removed: Vec<UnitId> = selection
        .keys()
        .filter(|id| !head.units.contains_key(id))
        .cloned()
        .collect();
    let part = |units: Vec<&Unit>| JobPart {
        units: units
            .into_iter()
            .map(|unit| unit.id.clone())
            .chain(removed.drain(..))
            .collect(),
        parallel: None,
    };
    deal(bundles, wanted, clusters)
        .into_iter()
        .map(part)
        .collect()
}

pub(super) fn size(wave: &Wave) -> usize {
    wave.clusters_per_job.map_or(CLUSTERS_PER_JOB, Into::into)
}

pub(super) fn clusters(units: &[&Unit]) -> usize {
    units
        .iter()
        .filter_map(|unit| cluster_or_stack(unit))
        .unique()
        .count()
}
