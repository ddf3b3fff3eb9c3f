use fastrand::Rng;

use super::*;
use crate::{
    model::path::RepoPath,
    repo::{
        config::{Config, source::SourceFile},
        fleet::FleetCache,
        tree::Tree,
    },
    rollout::queue::{member, region},
};

/// One wave. Some of its clusters need the first stage of an earlier one.
fn fleet(clusters: usize, limits: &str, rng: &mut Rng) -> Fleet {
    let config = format!(
        "version: 1\nclusters: {{path: 'c/{{region}}/{{name}}/cluster.yaml'}}\nwaves: [{{name: all, {limits}}}]\nstages:\n  \
         one: {{root: tf, workspace: 'one-{{{{ cluster.name }}}}'}}\n  \
         two: {{root: tf, workspace: 'two-{{{{ cluster.name }}}}', needs: [one, {{stage: one, of: cluster.name == this.hub, as: hub}}]}}\n"
    );
    let cluster = |number: usize| {
        let hub = if number > 0 && rng.u8(..4) == 0 {
            rng.usize(..number.min(3))
        } else {
            clusters
        };
        (
            format!("c/r{}/c{number}/cluster.yaml", rng.u8(..4)),
            format!("hub: c{hub}\n"),
        )
    };
    let files = (0..clusters)
        .map(cluster)
        .chain([("tf/main.tf".into(), String::new())])
        .collect_vec();
    let tree = Tree::of(
        &files
            .iter()
            .map(|(path, text)| (path.as_str(), text.as_str()))
            .collect_vec(),
    );
    let config = Config::parse(
        &SourceFile::new("fleetrun.yaml", config),
        &RepoPath::default(),
    )
    .unwrap();
    Fleet::load(&tree.into(), config.into(), &FleetCache::default())
}

#[test]
fn no_job_waits_for_another_and_the_waves_limits_hold_over_all_of_them() {
    let mut were_split = 0;
    let mut were_left = 0;
    for seed in 0..150 {
        let rng = &mut Rng::with_seed(seed);
        let limits = ["", "parallel: 3, ", "per_region: 1, "][rng.usize(..3)];
        let fleet = fleet(
            rng.usize(1..20),
            &format!("{limits}clusters_per_job: {}", rng.usize(1..6)),
            rng,
        );
        let wave = &fleet.config.waves[0];
        let mut due = Vec::new();
        for unit in fleet.units.values() {
            if rng.u8(..5) > 0 {
                due.push(unit);
            }
        }
        while !due.is_empty() {
            let parts = over_apply_jobs(&fleet, wave, &due);
            let job_of = |id: &UnitId| {
                parts
                    .iter()
                    .positions(|part| part.units.contains(id))
                    .at_most_one()
                    .ok()
                    .unwrap()
            };
            let taken = due
                .iter()
                .filter(|unit| job_of(&unit.id).is_some())
                .collect_vec();
            assert!(
                parts.iter().all(|part| !part.units.is_empty()),
                "seed {seed}"
            );
            for (unit, other) in taken.iter().cartesian_product(&due) {
                let needs_it = unit.needs.iter().any(|need| need.unit == other.id);
                let is_near = member(unit) == member(other)
                    || wave.per_region.is_some() && region(unit) == region(other);
                if needs_it || is_near && job_of(&other.id).is_some() {
                    assert_eq!(
                        job_of(&unit.id),
                        job_of(&other.id),
                        "seed {seed}: {} and {}",
                        unit.id,
                        other.id
                    );
                }
            }
            let parallel = parts
                .iter()
                .map(|part| part.parallel.filter(|limit| *limit > 0))
                .sum::<Option<usize>>();
            assert_eq!(parallel, wave.parallel.map(usize::from), "seed {seed}");
            due.retain(|unit| job_of(&unit.id).is_none());
            were_split += usize::from(parts.len() > 1);
            were_left += usize::from(!due.is_empty());
        }
    }
    assert!(
        were_split > 50 && were_left > 20,
        "{were_split} and {were_left}"
    );
}

#[test]
fn jobs_grow_to_fit_one_matrix() {
    let fleet = fleet(300, "clusters_per_job: 1", &mut Rng::with_seed(1));
    let units = fleet
        .units
        .values()
        .filter(|unit| unit.needs.is_empty())
        .collect_vec();
    let sizes = over_apply_jobs(&fleet, &fleet.config.waves[0], &units)
        .iter()
        .map(|part| part.units.len())
        .counts();
    assert_eq!(sizes, [(2, 44), (1, 212)].into());
}
