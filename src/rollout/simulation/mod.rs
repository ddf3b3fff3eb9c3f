//! Drives `reconcile` and `Ledger::record` through seeded histories, and checks every apply that they lead to.
//!
//! `history` makes a repository's commits, `laptop` and `actions` act as the two drivers, and `apply` stands in for the
//! tool. `world` judges from what really happened, and never looks at the ledger.

mod actions;
mod apply;
mod history;
mod laptop;
mod operator;
mod world;

use itertools::Itertools;
use rayon::prelude::*;

use self::{actions::Actions, history::History, laptop::Laptop, operator::Simulation};

const REPOSITORIES: u64 = 500;
/// Each repository is rolled out this many times, with other faults and in another order.
const SCHEDULES: u64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    Reviewed,
    /// The earlier waves have the change, it did not fail there, and it has baked.
    Baked,
    Healthy,
    NotFrozen,
    NotPaused,
    InWindow,
    Forward,
    OneAtATime,
    /// No second cluster of a wave gets a change before the first has had it for the length of the soak.
    CanaryFirst,
    Converges,
}

#[derive(Debug)]
struct Violation {
    rule: Rule,
    story: String,
}

/// `broken` is a rule that is kept from the engine, or that the driver ignores.
fn violations(repository: u64, broken: Option<Rule>) -> impl Iterator<Item = Violation> {
    let history = History::new(repository, broken);
    (0..SCHEDULES).filter_map(move |schedule| {
        let simulation = Simulation::new(&history, repository * SCHEDULES + schedule, broken);
        let outcome = match schedule % 3 {
            0 => simulation.run(Laptop::default()),
            1 => simulation.run(Actions::default()),
            _ => simulation.run(Actions::with_a_matrix()),
        };
        outcome.err()
    })
}

#[test]
fn every_rule_holds_in_ten_thousand_histories() {
    let all: Vec<Violation> = (0..REPOSITORIES).into_par_iter().flat_map_iter(|seed| violations(seed, None)).collect();
    let by_rule = all.iter().into_group_map_by(|violation| format!("{:?}", violation.rule));
    let shortest = |own: &[&Violation]| own.iter().map(|own| own.story.clone()).min_by_key(String::len).unwrap();
    let stories = by_rule.iter().map(|(rule, own)| format!("{rule}, {} times:\n{}", own.len(), shortest(own)));
    assert!(all.is_empty(), "{}", stories.sorted().join("\n\n"));
}

#[test]
fn each_check_fails_when_its_rule_is_broken() {
    use Rule::*;
    for rule in [Reviewed, Baked, Healthy, NotFrozen, NotPaused, InWindow, Forward, OneAtATime, CanaryFirst, Converges]
    {
        let is_caught = |seed| violations(seed, Some(rule)).any(|violation| violation.rule == rule);
        assert!((0..REPOSITORIES).any(is_caught), "{rule:?} was broken, and no check noticed");
    }
}
