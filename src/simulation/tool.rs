//! Stands in for the worker and the tool. An apply takes two turns, so that other things can happen in between.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    Guarantee,
    operator::Simulation,
    process::Process,
    repository::{UnitPlace, UnitValues, commit_id, index_of},
    world::Live,
};
use crate::{
    model::{
        digest::Digest,
        hash_key::HashKey,
        id::UnitId,
        outcome::{Diagnostic, Outcome, Status, Stop},
        output::{Output, OutputNames, Outputs},
        plan::ChangeAction,
        reason::Reason,
    },
    plan::{
        approval::Approval,
        review::{PlannedChange, PlannedChanges, PlannedValue},
    },
    repo::affected::SelectedAs,
    rollout::{
        applied::Applied,
        failures::FailureCount,
        ledger::{Attempt, Ledger, UnitEvent},
        reconcile::ReadyUnits,
        removal::RemovalFacts,
        result::{UnitResult, UnreviewedPlan},
        upstream::{self, OutputSource, Upstream, UpstreamOutputs, Upstreams},
    },
};

/// The units of one `Action::Apply`.
pub struct Batch {
    pub attempt: Attempt,
    pub ready: ReadyUnits,
    approval: Approval,
    /// Of the attempt's commit, which the ledger may drop meanwhile.
    commit: usize,
    picks: Vec<usize>,
    /// The last is next.
    left: Vec<UnitId>,
    under_way: Option<UnitUnderWay>,
    failures: FailureCount,
    upstreams: Upstreams,
}

struct UnitUnderWay {
    id: UnitId,
    old: Option<Live>,
    new: Option<Live>,
    is_under_review: bool,
}

pub fn key() -> HashKey {
    HashKey::from_handoff_key(None)
}

/// What the tool would plan.
pub fn plan(old: Option<Live>, new: Live) -> PlannedChanges {
    let flat = |live: Live| {
        [
            ("a", Some(live.values[0])),
            ("b", Some(live.values[1])),
            ("input", live.input),
        ]
    };
    let mut values = BTreeMap::new();
    for (name, value) in flat(new)
        .into_iter()
        .filter(|entry| old.is_none_or(|old| !flat(old).contains(entry)))
    {
        values.extend(value.map(|value| {
            (
                name.to_owned(),
                PlannedValue::Known {
                    value: value.into(),
                    is_secret: false,
                },
            )
        }));
    }
    let change = PlannedChange {
        address: "thing".into(),
        action: if old.is_some() {
            ChangeAction::Update
        } else {
            ChangeAction::Create
        },
        is_output: false,
        deposed: false,
        reason: None,
        values,
        pieces: BTreeMap::new(),
        replaced: None,
        before: Digest::of(format!("{:?}", old.map(flat))),
        awaited: vec!["input".to_owned()],
    };
    PlannedChanges(
        [change]
            .into_iter()
            .filter(|change| !change.values.is_empty())
            .collect(),
    )
}

fn outputs(network: usize) -> Outputs {
    [("subnet".to_owned(), Output::unchanged(network.into()))].into()
}

/// As in the shipped code, it depends on the unit's values alone.
fn fingerprint(id: &UnitId, values: UnitValues, sim: &Simulation<'_>) -> Digest {
    let repository = sim.world.repository;
    let mut with_the_values = repository
        .commits
        .iter()
        .filter(|commit| commit.values(repository.places[id]) == Some(values));
    let of_main = with_the_values.find_map(|commit| commit.fleet.units.get(id));
    of_main.map_or(Digest::of(format!("{values:?}")), |unit| unit.fingerprint)
}

impl Batch {
    pub fn new(
        attempt: Attempt,
        ready: ReadyUnits,
        approval: Approval,
        sim: &Simulation<'_>,
    ) -> Self {
        let repository = sim.world.repository;
        let commit = index_of(attempt.commit);
        let mut picks = ready.picks.iter().copied().map(index_of).collect_vec();
        if sim.broken == Some(Guarantee::Alone)
            && let Some(last) = picks.pop()
        {
            picks = (commit + 1..=last).collect();
        }

        let turn = |id: &UnitId| {
            let place = repository.places[id];
            (
                place.cluster,
                place.is_app != (ready.units[id].change == SelectedAs::Removed),
            )
        };
        let units = ready
            .units
            .keys()
            .filter_map(|id| repository.commits[commit].fleet.units.get(id));
        Self {
            left: ready
                .units
                .keys()
                .cloned()
                .sorted_by_key(turn)
                .rev()
                .collect(),
            failures: FailureCount::new(ready.limits.max_failures, units),
            picks,
            attempt,
            ready,
            approval,
            commit,
            under_way: None,
            upstreams: Upstreams::new(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.left.is_empty() && self.under_way.is_none()
    }

    pub fn turn(&mut self, process: &mut Process, sim: &mut Simulation<'_>) {
        let result = match self.under_way.take() {
            Some(unit) => self.finish(unit, process, sim),
            None => {
                let id = self.left.pop().unwrap();
                let Err(result) = self.start(&id, process, sim) else {
                    return;
                };
                *result
            }
        };
        let Outcome {
            id, status, cause, ..
        } = &result.outcome;
        sim.world.tell(format!(
            "  process {}: {id} at {} {:?}: {status:?} {cause:?}",
            process.known.process, self.commit, self.picks
        ));
        if let Some(unit) = sim.world.repository.commits[self.commit]
            .fleet
            .units
            .get(id)
        {
            self.failures.note_end(unit, *status);
        }
        process.note_end(result, self.attempt, sim);
    }

    fn stop(&mut self, id: &UnitId, stop: Stop) -> UnitResult {
        self.upstreams
            .insert(id.clone(), Upstream::of_stopped(id, &stop));
        Outcome::stopped(id.clone(), stop).into()
    }

    /// Fails with the result of a unit that is not applied.
    fn start(
        &mut self,
        id: &UnitId,
        process: &mut Process,
        sim: &mut Simulation<'_>,
    ) -> Result<(), Box<UnitResult>> {
        let place = sim.world.repository.places[id];
        let old = sim.world.live(place);
        let mut new = None;
        if self.ready.units[id].change == SelectedAs::Removed {
            decide_removal(id, process.ledger(sim), sim)?;
        } else {
            new = Some(
                self.wanted(id, place, sim)
                    .map_err(|stop| self.stop(id, stop))?,
            );
        }
        if self.failures.is_stopped(0) {
            return Err(self
                .stop(id, Stop::Skipped(Reason::BatchStopped(String::new())))
                .into());
        }
        process
            .may_start(id, self.attempt, sim)
            .map_err(|reason| self.stop(id, Stop::of_wait(reason)))?;
        let mut is_under_review = false;
        if let Some(new) = new.filter(|_| old != new) {
            is_under_review = self.check_plan(id, plan(old, new), new, sim)?;
        }
        let commit = new.map(|_| commit_id(self.commit));
        process.tell(id, UnitEvent::Started(commit), self.attempt, sim);
        if old != new {
            process.tell(id, UnitEvent::ChangesBegun, self.attempt, sim);
        }
        sim.world
            .begin(place, self.commit, &self.picks, new, process.known);
        if sim.rng.bool() {
            sim.world.set(place, new);
        }
        self.under_way = Some(UnitUnderWay {
            id: id.clone(),
            old,
            new,
            is_under_review,
        });
        Ok(())
    }

    fn wanted(&self, id: &UnitId, place: UnitPlace, sim: &Simulation<'_>) -> Result<Live, Stop> {
        let commit = &sim.world.repository.commits[self.commit];
        upstream::may_run(
            &commit.fleet.units[id],
            Some(self.ready.units[id].change),
            &self.upstreams,
            true,
        )?;
        let input = sim
            .world
            .live(place.net())
            .filter(|_| place.is_app)
            .map(|net| net.values[0]);
        if place.is_app && input.is_none() {
            return Err(Stop::Deferred(Reason::WaitsFor(
                commit.id(place.net()),
                Vec::new(),
            )));
        }
        Ok(Live {
            values: sim.world.picked_values(place, self.commit, &self.picks),
            input,
        })
    }

    /// For a plan that has changes. Returns whether it was held against reviews.
    fn check_plan(
        &mut self,
        id: &UnitId,
        planned: PlannedChanges,
        new: Live,
        sim: &mut Simulation<'_>,
    ) -> Result<bool, Box<UnitResult>> {
        if self.ready.limits.only_if_empty.contains(id) {
            return Err(self.stop(id, Stop::Skipped(Reason::WaitsForCanary)).into());
        }
        let Approval::Reviews(reviews) = &self.approval else {
            return Ok(false);
        };
        if reviews[id].unreviewed(&planned, &key()).is_empty()
            || sim.broken == Some(Guarantee::Reviewed)
        {
            return Ok(true);
        }
        let repository = sim.world.repository;
        sim.held.push((repository.places[id], new.values));
        let fingerprint = fingerprint(id, new.values, sim);
        let unreviewed = Some(UnreviewedPlan {
            fingerprint,
            changes: planned.review(&key()),
        });
        Err(UnitResult {
            unreviewed,
            ..self.stop(id, Stop::Held(Reason::Unreviewed))
        }
        .into())
    }

    fn finish(
        &mut self,
        unit: UnitUnderWay,
        process: &Process,
        sim: &mut Simulation<'_>,
    ) -> UnitResult {
        let UnitUnderWay {
            id,
            old,
            new,
            is_under_review,
        } = unit;
        let place = sim.world.repository.places[&id];
        let undo = new
            .filter(|_| is_under_review)
            .map(|new| plan(old, new).undo());
        let has_failed = old != new
            && sim.has_fault(if sim.broken == Some(Guarantee::WithinBudget) {
                3
            } else {
                10
            });
        sim.world.end(place, has_failed);
        if has_failed {
            return UnitResult {
                undo,
                ..self.stop(&id, Diagnostic::new("the cloud said no", "").into())
            };
        }
        sim.world.set(place, new);
        let Some(new) = new else {
            return Outcome::new(id, Status::Destroyed).into();
        };

        let commit = &sim.world.repository.commits[self.commit];
        let unit = &commit.fleet.units[&id];
        let ledger = process.ledger(sim);
        let mut applied = Applied {
            fingerprint: fingerprint(&id, new.values, sim),
            commit: Some(commit_id(self.commit)),
            at: sim.world.now,
            ..Applied::default()
        };
        if let Some(input) = new.input {
            let net = commit.id(place.net());
            applied.set_consumed(unit, &net, &outputs(input), ledger.applied(&net), &key());
        } else {
            let mut outputs = outputs(new.values[0]);
            outputs.get_mut("subnet").unwrap().changed =
                old.is_none_or(|old| old.values[0] != new.values[0]);
            if let Some(last) = ledger.applied(&id) {
                last.mark_changed(&mut outputs, &key());
            }
            applied.set_outputs(&outputs, &OutputNames::All, &key());
            self.upstreams.insert(
                id.clone(),
                Upstream::Gave(UpstreamOutputs::new(outputs, OutputSource::Current)),
            );
        }
        let outcome = Outcome::new(
            id,
            if old == Some(new) {
                Status::NoChanges
            } else {
                Status::Applied
            },
        );
        UnitResult {
            applied: Some(applied),
            undo,
            ..outcome.into()
        }
    }
}

/// Fails with the result of a unit that is not to be destroyed.
fn decide_removal(
    id: &UnitId,
    ledger: &Ledger,
    sim: &Simulation<'_>,
) -> Result<(), Box<UnitResult>> {
    let repository = sim.world.repository;
    let facts = RemovalFacts {
        head: repository.head(ledger),
        removed: &repository.removed(ledger),
        ledger,
        template_env: &Default::default(),
        states_read: &Default::default(),
        names_units: false,
    };
    match facts
        .decide(|asked| asked == id, |_| true)
        .not_destroyed
        .pop()
    {
        Some(outcome) => Err(Box::new(outcome.into())),
        None => Ok(()),
    }
}
