//! Waves that follow the environments, wherever those stand in the units' ids.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{list, scalar, words};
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

/// Whether `name` names an environment other than the shared one.
pub fn names_an_environment(name: &str) -> bool {
    rank(name).is_some_and(|rank| rank > 0)
}

pub fn is_earlier(folder: &RepoPath, other: &RepoPath) -> bool {
    let folder_rank = rank_and_glob(folder.as_str()).0;
    let other_rank = rank_and_glob(other.as_str()).0;
    folder_rank < other_rank && other_rank != UNNAMED
}

/// The rank of a unit's environment, and a glob for the unit and the units beside it.
fn rank_and_glob(id: &str) -> (usize, String) {
    let ends = id
        .match_indices(['/', ':'])
        .map(|(end, _)| end)
        .chain([id.len()]);
    let parts = id
        .split(['/', ':'])
        .zip(ends)
        .filter_map(|(part, end)| Some((rank(part)?, part, end)))
        .collect_vec();
    // In `dev/prod-mirror`, the folder that has an environment's exact name decides. In doubt, production wins.
    let is_exact_name =
        |rank: usize, part: &str| rank > 0 && ENVIRONMENTS[rank].contains(&&*words(part).concat());
    let deciding = parts
        .iter()
        .rev()
        .max_by_key(|(rank, part, _)| (is_exact_name(*rank, part), *rank));
    let (rank, end) = deciding.map_or((UNNAMED, id.len()), |(rank, _, end)| (*rank, *end));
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
fn rank_units(fleet: &Fleet) -> RankedUnits<'_> {
    let mut units: RankedUnits<'_> = fleet
        .units
        .keys()
        .map(|id| (id, rank_and_glob(id.as_str())))
        .collect();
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
        if rank_and_glob(upstream.as_str()).0 == UNNAMED && !moved.contains(upstream) {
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

/// The `waves` YAML. The last wave takes whatever is left, so that a new unit is behind the last gate.
pub fn waves(fleet: &Fleet) -> String {
    let units = rank_units(fleet);
    let ranks = units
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
            text += &format!("    units:{}\n", list(&globs_of_wave(&units, rank), 6));
        }
        text += &format!("    environment: fleet-{name}\n");
    }
    text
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
        let wave = scalar(name);
        let gate = scalar(&format!("fleet-{name}"));
        text += &format!(
            "  - name: {wave}\n    when: cluster.env == {}\n    environment: {gate}\n",
            serde_json::json!(name)
        );
    }
    text
}
