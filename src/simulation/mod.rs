//! Drives the shipped loop, `run::next`, through seeded histories, and checks every apply that it leads to.
//!
//! `repository` makes the commits, `laptop` and `actions` carry out what `next` asks, and `tool` stands in for the
//! worker. `world` judges by what each cluster ran, and when. It never looks at the ledger.

mod actions;
mod laptop;
mod operator;
mod process;
mod repository;
mod steering;
mod store;
mod tool;
mod world;

use itertools::Itertools;
use rayon::prelude::*;

use self::{
    actions::Actions,
    laptop::SimulatedLaptop,
    operator::{SimulatedDriver, Simulation},
    repository::SeededRepository,
};
use crate::{report::workflows::keys_that_one_job_cannot_keep, rollout::run::Layout};

/// `FLEETRUN_REPOSITORIES=400 cargo test --lib simulation` searches further.
const REPOSITORIES: u64 = 24;
/// Each repository is rolled out this many times, with other faults and in another order.
const SCHEDULES: u64 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Guarantee {
    /// No unit starts to run a value before the earlier waves have run it for their bake.
    Proven,
    Healthy,
    /// No second cluster of a wave gets a value before the first has run it for the length of the soak.
    CanaryFirst,
    WithinBudget,
    /// No unit is destroyed before the earlier waves have lost theirs.
    RemovedInOrder,
    Reviewed,
    Approved,
    NotFrozen,
    NotPaused,
    InWindow,
    Forward,
    OneAtATime,
    /// A hotfix brings no other change, and a unit loses no value but an aborted one.
    Alone,
    /// No unit starts to run an aborted value, and those that run one lose it.
    NotAborted,
    /// However often merges come, no unit falls further behind than a few bakes and soaks.
    KeepsUp,
    Converges,
}

struct Violation {
    rule: Guarantee,
    story: String,
}

fn driver(schedule: u64, repository: &SeededRepository) -> Box<dyn SimulatedDriver> {
    let fits_one_job =
        keys_that_one_job_cannot_keep(&repository.commits[0].fleet.config).is_empty();
    match schedule % 3 {
        0 => Box::new(SimulatedLaptop::default()),
        1 if fits_one_job => Box::new(Actions::new(Layout::OneJob)),
        _ => Box::new(Actions::new(Layout::Matrix)),
    }
}

/// `broken` is a rule that is kept from the engine, or that the driver ignores.
fn in_troubled_times(seed: u64, broken: Option<Guarantee>) -> impl Iterator<Item = Violation> {
    let repository = SeededRepository::with_all_kinds_of_commits(seed, broken);
    (0..SCHEDULES).filter_map(move |schedule| {
        Simulation::new(&repository, seed * SCHEDULES + schedule, broken)
            .run_with_faults(&mut *driver(schedule, &repository))
            .err()
    })
}

fn while_merges_keep_coming(seed: u64, broken: Option<Guarantee>) -> Option<Violation> {
    let repository = SeededRepository::with_a_stream_of_releases(seed);
    // One job would sit out each soak, and see no merge meanwhile.
    Simulation::new(&repository, seed, broken)
        .run_steadily(&mut *driver(seed % 2 * 2, &repository))
        .err()
}

fn repositories() -> u64 {
    std::env::var("FLEETRUN_REPOSITORIES").map_or(REPOSITORIES, |number| number.parse().unwrap())
}

/// Tells the shortest story of each rule.
fn assert_none(violations: Vec<Violation>) {
    let mut stories = Vec::new();
    for (rule, all) in &violations
        .iter()
        .sorted_by_key(|violation| violation.rule)
        .chunk_by(|violation| violation.rule)
    {
        let all = all.map(|violation| &violation.story).collect_vec();
        stories.push(format!(
            "{rule:?}, {} times:\n{}",
            all.len(),
            all.iter().min_by_key(|story| story.len()).unwrap()
        ));
    }
    assert!(stories.is_empty(), "{}", stories.join("\n\n"));
}

#[test]
fn every_rule_holds_in_troubled_times() {
    assert_none(
        (0..repositories())
            .into_par_iter()
            .flat_map_iter(|seed| in_troubled_times(seed, None))
            .collect(),
    );
}

#[test]
fn every_unit_keeps_up_while_merges_keep_coming() {
    assert_none(
        (0..repositories() / 4)
            .into_par_iter()
            .filter_map(|seed| while_merges_keep_coming(seed, None))
            .collect(),
    );
}

#[test]
fn each_check_fails_when_its_rule_is_broken() {
    use Guarantee::*;
    let rules = [
        Proven,
        Healthy,
        CanaryFirst,
        WithinBudget,
        RemovedInOrder,
        Reviewed,
        Approved,
        NotFrozen,
        NotPaused,
        InWindow,
        Forward,
        OneAtATime,
        Alone,
        NotAborted,
        KeepsUp,
        Converges,
    ];
    let is_caught = |rule: Guarantee, seed| match rule {
        KeepsUp => while_merges_keep_coming(seed, Some(rule))
            .is_some_and(|violation| violation.rule == rule),
        _ => in_troubled_times(seed, Some(rule)).any(|violation| violation.rule == rule),
    };
    let unnoticed: Vec<Guarantee> = rules
        .into_par_iter()
        .filter(|rule| !(0..REPOSITORIES).any(|seed| is_caught(*rule, seed)))
        .collect();
    assert_eq!(unnoticed, []);
}
