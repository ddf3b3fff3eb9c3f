//! Splits a selection over matrix jobs. Every job of a run works the same split out for itself, so the
//! matrix needs to hold ids only.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;

use crate::{
    model::id::{LegId, UnitId},
    repo::{
        affected::Selection,
        config::{Config, Stage, StageScope},
        fleet::{
            Fleet,
            unit::{Link, Unit},
        },
    },
};

/// GitHub's limit on the jobs of one matrix.
const MAX_LEGS: usize = 256;
/// Of those, for removed units.
const MAX_REMOVAL_LEGS: usize = 64;

/// The units that one job runs. All are of one wave, and so of one identity.
pub struct Leg {
    pub id: LegId,
    /// From 1. A leg needs only legs of lower levels.
    pub level: usize,
    pub wave: usize,
    /// With those that are not selected, and are only read for another wave.
    pub units: Vec<UnitId>,
    /// Its units are the base's, and it plans the destruction of those that are removed.
    pub is_for_removals: bool,
}

/// `levels` is how many the workflow has. Where the code needs more, the units of a wave that consume each other's
/// outputs share a leg, so one level for each wave is always enough. `beside` are the other legs of the run.
pub fn split(fleet: &Fleet, selection: &Selection, levels: usize, beside: &[Leg]) -> Vec<Leg> {
    let taken = beside.iter().counts_by(|leg| leg.level).into_values().max().unwrap_or(0);
    split_into(fleet, selection, levels, MAX_LEGS.saturating_sub(taken))
}

/// Each leg gets the identity that its wave has at `head`. One that the workflow has no level for is left out.
pub fn split_removals(base: &Fleet, head: &Config, removed: &Selection, levels: usize) -> Vec<Leg> {
    if removed.is_empty() {
        return Vec::new();
    }
    let at_head = |leg: Leg| {
        let wave = base.config.waves.get(leg.wave).and_then(|wave| head.position_of(&wave.name));
        let (id, wave) = (LegId::new(format!("{}r", leg.id)), wave.unwrap_or(head.waves.len() - 1));
        Leg { id, wave, is_for_removals: true, ..leg }
    };
    split_into(base, removed, levels, MAX_REMOVAL_LEGS)
        .into_iter()
        .filter(|leg| leg.level <= levels)
        .map(at_head)
        .collect()
}

fn split_into(fleet: &Fleet, selection: &Selection, levels: usize, most: usize) -> Vec<Leg> {
    let legs = split_by(fleet, selection, &bundles(fleet, |unit| unit.stage.is_none()), most);
    match legs.iter().all(|leg| leg.level <= levels) {
        true => legs,
        false => split_by(fleet, selection, &bundles(fleet, |_| true), most),
    }
}

fn split_by(fleet: &Fleet, selection: &Selection, bundles: &BTreeMap<UnitId, String>, most: usize) -> Vec<Leg> {
    let selected = || selection.keys().filter_map(|id| fleet.units.get(id));
    // A job can read the states of its own wave. Those of another need that wave's identity.
    let read = selected().flat_map(|unit| {
        let passed =
            unit.needs.iter().filter(|need| matches!(need.link, Link::Passed { .. }) && !need.used.is_nothing());
        passed.filter_map(|need| fleet.units.get(&need.unit)).filter(|upstream| upstream.wave != unit.wave)
    });
    let active: BTreeMap<&UnitId, &Unit> = selected().chain(read).map(|unit| (&unit.id, unit)).collect();
    let upstreams = |unit: &Unit| -> Vec<&Unit> {
        let consumed = unit.needs.iter().filter(|need| selection.contains_key(&unit.id) && !need.used.is_nothing());
        consumed.filter_map(|need| active.get(&need.unit).copied()).collect()
    };
    let bundle = |unit: &Unit| (unit.wave, bundles.get(&unit.id));

    // `check` has ruled out cycles; the bound only keeps one from looping for ever.
    let mut levels: BTreeMap<&UnitId, usize> = active.keys().map(|id| (*id, 1)).collect();
    for _ in 0..active.len() {
        let mut is_settled = true;
        for (id, unit) in &active {
            let after = upstreams(unit)
                .into_iter()
                .map(|upstream| levels[&upstream.id] + usize::from(bundle(upstream) != bundle(unit)));
            let level = after.max().unwrap_or(1);
            is_settled &= levels.insert(id, level) == Some(level);
        }
        if is_settled {
            break;
        }
    }

    let mut grouped: BTreeMap<usize, Waves> = BTreeMap::new();
    for (id, unit) in &active {
        let wave = grouped.entry(levels[id]).or_default().entry(unit.wave.unwrap_or(0)).or_default();
        wave.entry(bundles.get(id).cloned().unwrap_or_default()).or_default().push((*id).clone());
    }
    grouped
        .into_iter()
        .flat_map(|(level, waves)| pack(level, &waves, fleet.config.github.clusters_per_leg, most))
        .collect()
}

/// How many levels the plan workflow gets. It depends on the config alone, so that no edit of code makes that stale.
pub fn levels(config: &Config) -> usize {
    let feeds_others =
        |stage: &&Arc<Stage>| stage.scope == StageScope::Fleet || stage.needs.iter().any(|need| need.of.is_some());
    config.waves.len() + config.stages.iter().filter(feeds_others).count()
}

/// By wave, then by bundle.
type Waves = BTreeMap<usize, BTreeMap<String, Vec<UnitId>>>;

fn pack(level: usize, waves: &Waves, wanted: usize, most: usize) -> Vec<Leg> {
    let legs_at = |size: usize| waves.values().map(|bundles| bundles.len().div_ceil(size)).sum::<usize>();
    let size = (wanted..).find(|size| legs_at(*size) <= most.max(waves.len())).unwrap_or(wanted);
    let chunks = waves.iter().flat_map(|(wave, bundles)| {
        let bundles = bundles.values().collect_vec();
        bundles.chunks(size).map(|chunk| (*wave, chunk.iter().copied().flatten().cloned().collect())).collect_vec()
    });
    chunks
        .zip(1..)
        .map(|((wave, units), number)| Leg {
            id: LegId::new(format!("{level}-{number}")),
            level,
            wave,
            units,
            is_for_removals: false,
        })
        .collect()
}

/// What stays together: a cluster's stages, and the units of one wave that `joins` picks, if they consume each other's
/// outputs.
fn bundles(fleet: &Fleet, joins: fn(&Unit) -> bool) -> BTreeMap<UnitId, String> {
    let dependents = fleet.dependents();
    let mut bundles = BTreeMap::new();
    for start in fleet.units.values() {
        let name = start.cluster.as_ref().map_or_else(|| start.id.to_string(), |cluster| cluster.id.to_string());
        let mut open = vec![start];
        while let Some(unit) = open.pop() {
            if bundles.contains_key(&unit.id) {
                continue;
            }
            bundles.insert(unit.id.clone(), name.clone());
            let above = unit.needs.iter().filter_map(|need| Some((fleet.units.get(&need.unit)?, need)));
            let linked = above
                .chain(dependents.get(&unit.id).into_iter().flatten().copied())
                .filter(|(_, need)| !need.used.is_nothing());
            open.extend(
                linked.map(|(other, _)| other).filter(|other| joins(other) && joins(unit) && other.wave == unit.wave),
            );
        }
    }
    bundles
}
