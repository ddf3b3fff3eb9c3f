//! Waves that follow the environments, wherever those stand in the units' ids.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{list, scalar, shell::Variables, words};
use crate::{
    model::{id::UnitId, path::RepoPath},
    repo::{config::pattern::wildcard, fleet::Fleet},
};

/// In the order in which they are usually rolled out. The first word of each is the name of its wave.
const ENVIRONMENTS: [&[&str]; 7] = [
    &["shared", "global", "mgmt", "management", "hub"],
    &["sandbox", "sbox", "sbx", "playground"],
    &["dev", "develop", "development"],
    &[
        "test",
        "testing",
        "tst",
        "qa",
        "int",
        "intg",
        "integration",
        "perftest",
    ],
    &[
        "staging",
        "stage",
        "stg",
        "uat",
        "preprod",
        "nonprod",
        "preproduction",
        "nonproduction",
        "acceptance",
    ],
    &["others"],
    &["prod", "production", "prd"],
];
const PROD: usize = ENVIRONMENTS.len() - 1;
/// A unit whose id names no environment may be as important as production.
const UNNAMED: usize = PROD - 1;

/// The position in `ENVIRONMENTS` of the latest environment that `name`, one part of a path, names.
pub fn rank(name: &str) -> Option<usize> {
    let words = words(name)
        .into_iter()
        .coalesce(|first, second| match first.as_str() {
            "non" | "pre" => Ok(first + &second),
            _ => Err((first, second)),
        });
    let ranks = words.filter_map(|word| {
        ENVIRONMENTS
            .iter()
            .position(|names| names.contains(&word.as_str()))
    });
    // Many names merely contain `hub` or `shared`, so the first rank takes a clearer sign than the others.
    let may_be_shared = name.chars().all(char::is_alphabetic) || name.starts_with("global");
    ranks.max().filter(|rank| *rank > 0 || may_be_shared)
}

pub fn is_earlier(folder: &RepoPath, other: &RepoPath) -> bool {
    let [folder_rank, other_rank] =
        [folder, other].map(|folder| folder.parts().filter_map(rank).max().unwrap_or(UNNAMED));
    folder_rank < other_rank && other_rank != UNNAMED
}

/// Each part of an id that names an environment, as the start of the id before that part, its rank and its end.
fn named_parts(id: &str) -> impl DoubleEndedIterator<Item = (&str, usize, usize)> {
    let ends = id
        .match_indices(['/', ':'])
        .map(|(end, _)| end)
        .chain([id.len()]);
    let parts = id
        .split(['/', ':'])
        .zip(ends)
        .filter_map(|(part, end)| Some((&id[..end - part.len()], rank(part)?, end)));
    parts.collect_vec().into_iter()
}

/// The rank of a unit's environment, and a glob for the unit and the units beside it. `beside` has the ranks that
/// follow each start of an id.
fn rank_and_glob(id: &str, beside: &BTreeMap<&str, BTreeSet<usize>>) -> (usize, String) {
    // A folder called `test` or `dev-tools` is an environment only beside another. In doubt, the later one wins.
    let is_an_environment = |(start, rank, _): &(&str, usize, usize)| {
        [0, PROD].contains(rank) || beside[start].len() > 1
    };
    let deciding = named_parts(id)
        .filter(is_an_environment)
        .rev()
        .max_by_key(|(_, rank, _)| *rank);
    let (rank, end) = deciding.map_or((UNNAMED, id.len()), |(_, rank, end)| (rank, end));
    let glob = if end < id.len() {
        format!("{}*", globset::escape(&id[..=end]))
    } else if let Some((_, variant)) = id.rsplit_once(':') {
        format!("*:{}", globset::escape(variant))
    } else {
        globset::escape(id)
    };
    (rank, glob)
}

/// For each unit, the rank of its wave and the glob by which that wave takes it.
type RankedUnits<'a> = BTreeMap<&'a UnitId, (usize, String)>;

/// Ranks each unit by its environment, and then moves units until none comes before a unit that it needs.
fn rank_units<'a>(fleet: &'a Fleet, production: Option<&BTreeSet<UnitId>>) -> RankedUnits<'a> {
    let mut beside: BTreeMap<&str, BTreeSet<usize>> = BTreeMap::new();
    for (start, rank, _) in fleet.units.keys().flat_map(|id| named_parts(id.as_str())) {
        beside.entry(start).or_default().insert(rank);
    }
    let as_named = |id: &UnitId| {
        let (rank, glob) = rank_and_glob(id.as_str(), &beside);
        match production.map(|production| production.contains(id)) {
            Some(true) if rank != PROD => (PROD, globset::escape(id.as_str())),
            Some(false) if rank == PROD => (UNNAMED, globset::escape(id.as_str())),
            _ => (rank, glob),
        }
    };
    let mut units: RankedUnits<'_> = fleet.units.keys().map(|id| (id, as_named(id))).collect();
    let needs = fleet
        .units
        .values()
        .flat_map(|unit| unit.needs.iter().map(|need| (&unit.id, &need.unit)))
        .collect_vec();
    let rank_in = |units: &RankedUnits<'_>, id: &UnitId| units.get(id).map_or(0, |(rank, _)| *rank);
    let mut moved = BTreeSet::new();
    while let Some(&(id, upstream)) = needs
        .iter()
        .find(|(id, upstream)| rank_in(&units, id) < rank_in(&units, upstream))
    {
        // An upstream that names no environment is a shared one.
        if as_named(upstream).0 == UNNAMED && !moved.contains(upstream) {
            moved.insert(upstream);
            units.insert(upstream, (0, globset::escape(upstream.as_str())));
        } else {
            let rank = rank_in(&units, upstream);
            units.insert(id, (rank, globset::escape(id.as_str())));
        }
    }
    units
}

/// Globs that take the units of `wave_rank`, and no unit of a later rank.
fn globs_of_wave(units: &RankedUnits<'_>, wave_rank: usize) -> Vec<String> {
    let later = units
        .iter()
        .filter(|(_, (rank, _))| *rank > wave_rank)
        .map(|(id, _)| *id)
        .collect_vec();
    let in_wave = units.iter().filter(|(_, (rank, _))| *rank == wave_rank);
    let ids_by_glob = in_wave.map(|(id, (_, glob))| (glob, *id)).into_group_map();
    let mut globs = Vec::new();
    for (glob, ids) in ids_by_glob {
        let takes_a_later_unit =
            wildcard(glob).is_ok_and(|glob| later.iter().any(|id| glob.is_match(id.as_str())));
        if takes_a_later_unit {
            globs.extend(ids.iter().map(|id| globset::escape(id.as_str())));
        } else {
            globs.push(glob.clone());
        }
    }
    globs.sort();
    globs
}

pub struct Waves<'a> {
    units: RankedUnits<'a>,
    /// Whether the owner has said which units are production.
    is_answered: bool,
}

impl<'a> Waves<'a> {
    pub fn of(fleet: &'a Fleet, production: Option<&BTreeSet<UnitId>>) -> Self {
        Self {
            units: rank_units(fleet, production),
            is_answered: production.is_some(),
        }
    }

    pub fn production(&self) -> BTreeMap<UnitId, bool> {
        self.units
            .iter()
            .map(|(id, (rank, _))| ((*id).clone(), *rank == PROD))
            .collect()
    }

    /// A number that is equal for the units of one wave.
    pub fn rank_of(&self, id: &UnitId) -> usize {
        self.units.get(id).map_or(PROD, |(rank, _)| *rank)
    }

    /// The last wave takes whatever is left, so that a new unit is behind the last gate. `env` is by rank.
    pub fn yaml(&self, env: &BTreeMap<usize, Variables>) -> String {
        let ranks = self
            .units
            .values()
            .map(|(rank, _)| *rank)
            .sorted()
            .dedup()
            .collect_vec();
        let mut text = HEADING.to_owned();
        for &rank in &ranks {
            let name = if ranks == [UNNAMED] {
                "all"
            } else {
                ENVIRONMENTS[rank][0]
            };
            text += &format!("  - name: {name}\n");
            if ranks.last() != Some(&rank) {
                text += &format!("    units:{}\n", list(&globs_of_wave(&self.units, rank), 6));
            }
            text += &environments_yaml(name, rank == PROD || rank == UNNAMED && !self.is_answered);
            if let Some(env) = env.get(&rank) {
                let entries = env
                    .iter()
                    .map(|(name, value)| format!("{}: {}", scalar(name), scalar(value)))
                    .join(", ");
                text += &format!("    env: {{{entries}}}\n");
            }
        }
        text
    }
}

/// Plans get an environment of their own, so that they can have an identity that only reads.
pub fn environments_yaml(wave: &str, may_be_production: bool) -> String {
    let [for_applies, for_plans] = ["", "-plan"].map(|end| scalar(&format!("fleet-{wave}{end}")));
    let approval = if may_be_production {
        "    approval: true\n"
    } else {
        ""
    };
    format!("    environment: {for_applies}\n{approval}    plan_environment: {for_plans}\n")
}

const HEADING: &str = "\n# Applied in this order, each behind its GitHub Environment. A unit joins the first that takes it.\nwaves:\n";

/// The `waves` YAML for clusters, with one wave for each value of `cluster.env`. `first` is the YAML of a wave that
/// comes before those.
pub fn waves_of_clusters<'a>(
    first: Option<String>,
    environments: impl Iterator<Item = &'a str>,
) -> String {
    let mut text = format!("{HEADING}{}", first.unwrap_or_default());
    for name in environments
        .unique()
        .sorted_by_key(|name| (rank(name).unwrap_or(UNNAMED), *name))
    {
        let condition = format!("cluster.env == {}", serde_json::json!(name));
        text += &format!("  - name: {}\n    when: {condition}\n", scalar(name));
        text += &environments_yaml(name, rank(name).unwrap_or(UNNAMED) >= UNNAMED);
    }
    text
}
