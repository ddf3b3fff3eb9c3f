//! Counts the clusters that fail within one batch, and says when no more may start.

use std::collections::{BTreeMap, BTreeSet};

use super::queue::{cluster_or_stack, member};
use crate::{
    model::outcome::Status,
    repo::{config::FAILURES_WITHOUT_SUCCESS, fleet::unit::Unit},
};

pub struct FailureCount {
    max_failures: Option<usize>,
    /// By cluster or stack, how many of its units have yet to end.
    open: BTreeMap<String, usize>,
    begun: BTreeSet<String>,
    changed: BTreeSet<String>,
    failed: BTreeSet<String>,
    has_a_success: bool,
}

impl FailureCount {
    pub fn new<'a>(max_failures: Option<usize>, units: impl Iterator<Item = &'a Unit>) -> Self {
        let mut open = BTreeMap::new();
        for unit in units {
            *open.entry(member(unit).to_owned()).or_default() += 1;
        }
        Self {
            max_failures,
            open,
            begun: BTreeSet::new(),
            changed: BTreeSet::new(),
            failed: BTreeSet::new(),
            has_a_success: false,
        }
    }

    pub fn note_start(&mut self, unit: &Unit) {
        self.begun.insert(member(unit).to_owned());
    }

    /// A cluster is a success once it has been changed, and all of its units have ended well.
    pub fn note_end(&mut self, unit: &Unit, status: Status) {
        let name = member(unit);
        if status == Status::Failed {
            self.failed.insert(name.to_owned());
        } else if status == Status::Applied && cluster_or_stack(unit).is_some() {
            self.changed.insert(name.to_owned());
        }
        let open = self.open.entry(name.to_owned()).or_default();
        *open = open.saturating_sub(1);
        if *open == 0 {
            self.begun.remove(name);
            self.has_a_success |= self.changed.contains(name) && !self.failed.contains(name);
        }
    }

    /// The failures that count towards a stop.
    pub fn failures(&self) -> usize {
        if self.max_failures.is_none() && self.has_a_success {
            0
        } else {
            self.failed.len()
        }
    }

    /// `elsewhere` are the failures of the other jobs that share the batch. Without `max_failures` they count only once
    /// this job has one too.
    pub fn is_stopped(&self, elsewhere: usize) -> bool {
        match self.max_failures {
            Some(most) => self.failures() + elsewhere > most,
            None => self.failures() > 0 && self.failures() + elsewhere >= FAILURES_WITHOUT_SUCCESS,
        }
    }

    /// Whether the clusters that are under way must end before `unit` may begin another: if they fail too, that is the stop.
    pub fn must_wait(&self, unit: &Unit) -> bool {
        let may_fail = self.failed.union(&self.begun).count();
        self.max_failures.is_none()
            && self.failures() > 0
            && !self.is_stopped(0)
            && may_fail >= FAILURES_WITHOUT_SUCCESS
            && !self.begun.contains(member(unit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::id::UnitId, testing::fleet};

    /// Each step is a cluster, one of its stages `x` and `y`, and whether that has begun, applied, failed or had no changes.
    fn check(max_failures: Option<usize>, steps: &str, expected: &str) {
        let config =
            "version: 1\nclusters: {path: 'c/{name}.yaml'}\nstages: {x: {root: r}, y: {root: r}}";
        let names = ["a", "b", "c", "d", "e"].map(|name| format!("c/{name}.yaml"));
        let mut files = vec![("fleetrun.yaml", config), ("r/main.tf", "")];
        files.extend(names.iter().map(|name| (name.as_str(), "")));
        let fleet = fleet(&files);
        let mut count = FailureCount::new(max_failures, fleet.units.values());
        for step in steps.split("; ") {
            let (id, event) = step.split_once(' ').unwrap();
            let unit = &fleet.units[&UnitId::new(id)];
            count.note_start(unit);
            match event {
                "begun" => {}
                "applied" => count.note_end(unit, Status::Applied),
                "failed" => count.note_end(unit, Status::Failed),
                _ => count.note_end(unit, Status::NoChanges),
            }
        }
        let verdict = if count.is_stopped(0) {
            "stops"
        } else if count.must_wait(&fleet.units[&UnitId::new("e:x")]) {
            "waits"
        } else {
            "goes on"
        };
        assert_eq!(verdict, expected, "{steps}");
    }

    #[test]
    fn three_failures_stop_a_change_that_has_succeeded_nowhere() {
        let three = "a:x failed; b:x failed; c:x failed";
        check(None, three, "stops");
        check(None, "a:x failed; a:y failed; b:x failed", "goes on");
        check(None, &format!("d:x applied; d:y empty; {three}"), "goes on");
        check(None, &format!("d:x empty; d:y empty; {three}"), "stops");
        check(None, &format!("d:x applied; {three}"), "stops");
        check(Some(3), three, "goes on");
        check(Some(0), "d:x applied; d:y applied; a:x failed", "stops");
    }

    #[test]
    fn after_a_failure_no_more_clusters_begin_than_may_fail() {
        check(None, "a:x begun; b:x begun; c:x begun", "goes on");
        check(None, "a:x failed; b:x begun", "goes on");
        check(None, "a:x failed; b:x begun; c:x begun", "waits");
    }
}
