//! Splits units over the jobs of a matrix, for a plan and for an apply alike.
//!
//! Units that must share a job form a bundle. A bundle's level is one above that of each other bundle which it needs. A
//! plan runs its levels one after the other. An apply takes the first, and leaves the rest to the next run.

mod apply_jobs;
mod plan_jobs;
#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    hash::Hash,
};

use itertools::Itertools;
use petgraph::unionfind::UnionFind;

use crate::{
    model::id::UnitId,
    repo::fleet::{Fleet, unit::Unit},
};

pub use self::{
    apply_jobs::{JobPart, fits_one_job, over_apply_jobs, over_jobs_that_plan},
    plan_jobs::{PlanJob, levels, over_plan_jobs, removals_over_plan_jobs},
};

/// GitHub's limit on the jobs of one matrix.
const MAX_JOBS: usize = 256;

struct Splitter<'a> {
    /// Each comes after the units that it needs.
    units: Vec<&'a Unit>,
    /// By position in `units`: a unit, and one that must wait for it. They are ordered by the second.
    links: Vec<(usize, usize)>,
}

/// All of its units are of one wave.
struct Bundle<'a> {
    /// From 1.
    level: usize,
    units: Vec<&'a Unit>,
}

impl<'a> Splitter<'a> {
    /// `waits_for` names the units that a unit must wait for. Only those among `units` count.
    fn new(
        fleet: &'a Fleet,
        units: &[&'a Unit],
        waits_for: impl Fn(&'a Unit) -> Vec<&'a UnitId>,
    ) -> Self {
        let order: HashMap<&UnitId, usize> = fleet
            .graph()
            .in_order()
            .into_iter()
            .map(|unit| &unit.id)
            .zip(0..)
            .collect();
        let units = units
            .iter()
            .copied()
            .sorted_by_key(|unit| order[&unit.id])
            .collect_vec();
        let positions: HashMap<&UnitId, usize> =
            units.iter().map(|unit| &unit.id).zip(0..).collect();
        let mut links = Vec::new();
        for (position, unit) in units.iter().enumerate() {
            links.extend(
                waits_for(unit)
                    .into_iter()
                    .filter_map(|id| Some((*positions.get(id)?, position))),
            );
        }
        Self { units, links }
    }

    /// The units of one wave with the same `group` stay together. So do the groups that are linked through units which
    /// `may_join`, if all of them together `fit`. The bundles come in the order of their first units' ids.
    fn bundles<K: Eq + Hash>(
        &self,
        group: impl Fn(&'a Unit) -> K,
        may_join: impl Fn(&Unit) -> bool,
        fit: impl Fn(&[&Unit]) -> bool,
    ) -> Vec<Bundle<'a>> {
        let units = &self.units;
        let mut groups = UnionFind::new(units.len());
        let mut first_of_group = HashMap::new();
        for (position, unit) in units.iter().enumerate() {
            let first = *first_of_group
                .entry((unit.wave, group(unit)))
                .or_insert(position);
            groups.union(first, position);
        }
        let mut linked = groups.clone();
        for (above, below) in &self.links {
            if units[*above].wave == units[*below].wave
                && may_join(units[*above])
                && may_join(units[*below])
            {
                linked.union(*above, *below);
            }
        }
        let together = (0..units.len())
            .map(|position| (linked.find(position), units[position]))
            .into_group_map();
        let fitting: HashMap<usize, bool> = together
            .iter()
            .map(|(root, units)| (*root, fit(units)))
            .collect();
        let bundle_of = |position: usize| {
            let root = linked.find(position);
            if fitting[&root] {
                root
            } else {
                groups.find(position)
            }
        };

        let mut levels = vec![1; units.len()];
        for (above, below) in &self.links {
            levels[*below] = levels[*below]
                .max(levels[*above] + usize::from(bundle_of(*above) != bundle_of(*below)));
        }
        let mut bundles: BTreeMap<(usize, usize), Vec<&Unit>> = BTreeMap::new();
        for position in (0..units.len()).sorted_by_key(|position| &units[*position].id) {
            bundles
                .entry((levels[position], bundle_of(position)))
                .or_default()
                .push(units[position]);
        }
        let bundles = bundles
            .into_iter()
            .map(|((level, _), units)| Bundle { level, units });
        bundles
            .sorted_by(|a, b| a.units[0].id.cmp(&b.units[0].id))
            .collect()
    }
}

/// Gives the bundles to at most that many `jobs`, the heaviest first, and each to the job that has least so far.
fn deal<'a>(
    mut bundles: Vec<Bundle<'a>>,
    jobs: usize,
    weight: impl Fn(&[&Unit]) -> usize,
) -> Vec<Vec<&'a Unit>> {
    bundles.sort_by_cached_key(|bundle| Reverse(weight(&bundle.units)));
    let mut dealt = vec![(0, Vec::new()); jobs.min(bundles.len())];
    for bundle in bundles {
        if let Some((load, units)) = dealt
            .iter_mut()
            .min_by_key(|(load, units)| (*load, units.len()))
        {
            *load += weight(&bundle.units);
            units.extend(bundle.units);
        }
    }
    dealt.into_iter().map(|(_, units)| units).collect()
}
