//! The loop of an apply, one turn at a time so that other things can happen in between, with a stand-in for the tool.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{
    Rule,
    history::{Place, WAVES, commit_id, number_of},
    operator::Simulation,
    world::{Known, Live},
};
use crate::{
    model::{
        digest::Digest,
        hash_key::HashKey,
        id::{CommitId, CommitNumber, ReservationId, UnitId},
        outcome::{Diagnostic, Outcome, Status, Stop},
        output::{Output, OutputNames, Outputs},
        plan::Action,
        reason::Reason,
    },
    plan::review::{PlannedChange, PlannedChanges, PlannedValue, ReviewedChange, ReviewedChanges},
    repo::affected::{SelectedAs, Selection},
    rollout::{
        applied::Applied,
        ledger::{Attempt, Ending, Ledger, LedgerEvent},
        reconcile::{self, BatchLimits, Decisions, Failures, Next, Offer, Request, Scope},
        result::{Event, UnitResult, UnreviewedPlan},
        run_results::RunResults,
        upstream::{self, OutputSource, Upstream, UpstreamOutputs, Upstreams},
    },
};

pub fn key() -> HashKey {
    HashKey::from_handoff_key(None)
}

pub struct Apply {
    pub known: Known,
    /// `None` for all that is due.
    pub named: Option<Selection>,
    pub first_assignment: ReservationId,
    pub assigned_at: BTreeMap<UnitId, CommitNumber>,
    /// `None` on a laptop, where nothing is reviewed.
    pub reviews: Option<BTreeMap<UnitId, ReviewedChanges>>,
    pub waits_out_soaks: bool,
    pub checks_health: bool,
    pub shared_batch: Option<BatchLimits>,
    /// Why it is to start nothing more.
    pub stop: Option<Reason>,
    /// The pauses that it can know of.
    pub paused: [bool; WAVES.len()],
    pub results: RunResults,
    pub decisions: Decisions,
    /// The apply that began in the last turn.
    pub started: Option<(UnitId, Option<CommitId>, Attempt)>,
    batch: Option<Batch>,
    upstreams: BTreeMap<CommitNumber, Upstreams>,
}

struct Batch {
    attempt: Attempt,
    /// Of its commit, which a command may drop from the ledger meanwhile.
    number: usize,
    /// The last is next.
    units: Vec<(Place, SelectedAs)>,
    limits: BatchLimits,
    failed: BTreeSet<(usize, usize)>,
}

/// What the tool would plan.
pub fn plan(old: Option<Live>, new: Live) -> PlannedChanges {
    let flat = |live: Live| [("a", Some(live.values[0])), ("b", Some(live.values[1])), ("input", live.input)];
    let changed = flat(new).into_iter().filter(|own| old.is_none_or(|old| !flat(old).contains(own)));
    let known = |(name, value): (&str, Option<usize>)| {
        Some((name.to_owned(), PlannedValue::Known { value: value?.into(), is_secret: false }))
    };
    let (values, action): (BTreeMap<_, _>, _) =
        (changed.filter_map(known).collect(), if old.is_some() { Action::Update } else { Action::Create });
    let change = PlannedChange {
        address: "thing".into(),
        action,
        is_output: false,
        deposed: false,
        reason: None,
        values,
        replaced: None,
        before: Digest::of(format!("{:?}", old.map(flat))),
        awaited: vec!["input".to_owned()],
    };
    PlannedChanges([change].into_iter().filter(|change| !change.values.is_empty()).collect())
}

fn outputs(net: Live) -> Outputs {
    [("subnet".to_owned(), Output::unchanged(net.values[0].into()))].into()
}

impl Apply {
    pub fn new(known: Known, named: Option<Selection>, first_assignment: ReservationId) -> Self {
        let (assigned_at, reviews, paused, results, decisions, started, batch, upstreams) = Default::default();
        Self {
            known,
            named,
            first_assignment,
            assigned_at,
            reviews,
            waits_out_soaks: true,
            checks_health: true,
            shared_batch: None,
            stop: None,
            paused,
            results,
            decisions,
            started,
            batch,
            upstreams,
        }
    }

    pub fn is_between_batches(&self) -> bool {
        self.batch.is_none()
    }

    /// Returns whether there is more to do.
    pub fn turn(&mut self, ledger: &mut Ledger, sim: &mut Simulation<'_>) -> bool {
        self.started = None;
        let Some(mut batch) = self.batch.take() else { return self.decide(ledger, sim) };
        let (place, change) = batch.units.pop().unwrap();
        let (id, mut undo, mut unreviewed) = (place.id(), None, None);
        let ran = match change {
            SelectedAs::Removed => self.destroy(place, &batch, ledger, sim),
            _ => self.apply(place, change, &batch, ledger, sim, (&mut undo, &mut unreviewed)),
        };
        let result = ran.unwrap_or_else(|stop| {
            let upstream = Upstream::of_stopped(&id, &stop);
            self.upstreams.entry(batch.attempt.sequence).or_default().insert(id.clone(), upstream);
            Outcome::stopped(id.clone(), stop).into()
        });
        let result = UnitResult { undo, unreviewed, ..result };
        let (commit, Outcome { status, cause, .. }) = (batch.number, &result.outcome);
        sim.world.tell(format!("  run {}: {id} at {commit}: {status:?} {cause:?}", self.known.run));
        batch.failed.extend((Ending::of(&result) == Some(Ending::Failed)).then_some(place.cluster));
        ledger.record(LedgerEvent::Unit(&id, Event::Ended(&result), batch.attempt), sim.world.now);
        self.results.add(result);
        if batch.units.is_empty() {
            ledger.record(LedgerEvent::AssignmentOver(batch.attempt.assignment), sim.world.now);
            self.upstreams.values_mut().for_each(|own| own.retain(|_, given| matches!(given, Upstream::Gave(_))));
            sim.world.release(self.known.run);
        } else {
            self.batch = Some(batch);
        }
        true
    }

    fn decide(&mut self, ledger: &mut Ledger, sim: &mut Simulation<'_>) -> bool {
        let (history, now) = (sim.world.history, sim.world.now);
        let (head, scope) = (history.head(ledger), self.named.as_ref().map_or(Scope::Due, Scope::Named));
        ledger.record(LedgerEvent::Step { head, requested: scope.named() }, now);
        let request = Request {
            scope,
            first_assignment: self.first_assignment,
            failures: Failures::Retry,
            assigned_at: &self.assigned_at,
            shared_batch: self.shared_batch.as_ref(),
            newer: (sim.world.tip > self.known.head).then(|| &history.commits[sim.world.tip].fleet),
            ..Request::of_a_reader(ledger)
        };
        self.decisions = reconcile::reconcile(head, ledger, request, now);
        self.decisions.health_checks.retain(|_| self.checks_health);
        match self.decisions.next() {
            _ if self.stop.is_some() => return false,
            Next::CheckHealth(wave) => sim.check_health(ledger, wave),
            Next::Assign(offers) => self.batch = Some(assign(offers, ledger, sim, self.known.run)),
            Next::Soak { until, .. } if self.waits_out_soaks => sim.world.now.0 = until.0 + 1,
            Next::Soak { .. } | Next::End => return false,
        }
        true
    }

    fn veto(&self, place: Place, batch: &Batch, ledger: &Ledger, sim: &Simulation<'_>) -> Result<(), Stop> {
        let wait =
            reconcile::veto(sim.world.history.head(ledger), ledger, &place.id(), batch.attempt.sequence, sim.world.now);
        wait.map_or(Ok(()), |wait| Err(wait.into_stop()))
    }

    fn destroy(
        &mut self,
        place: Place,
        batch: &Batch,
        ledger: &mut Ledger,
        sim: &mut Simulation<'_>,
    ) -> Result<UnitResult, Stop> {
        self.veto(place, batch, ledger, sim)?;
        self.change(place, None, batch, ledger, sim)?;
        Ok(Outcome::new(place.id(), Status::Destroyed).into())
    }

    fn apply(
        &mut self,
        place: Place,
        change: SelectedAs,
        batch: &Batch,
        ledger: &mut Ledger,
        sim: &mut Simulation<'_>,
        (undo, unreviewed): (&mut Option<Vec<ReviewedChange>>, &mut Option<UnreviewedPlan>),
    ) -> Result<UnitResult, Stop> {
        let (id, net, number) = (place.id(), place.net().id(), batch.number);
        let (commit, old) = (&sim.world.history.commits[number], sim.world.live(place));
        let (unit, input) = (&commit.fleet.units[&id], sim.world.live(place.net()).filter(|_| place.is_app));
        upstream::may_run(unit, Some(change), self.upstreams.entry(batch.attempt.sequence).or_default(), true)?;
        if place.is_app && input.is_none() {
            return Err(Stop::Deferred(Reason::WaitsFor(net, Vec::new())));
        }
        if batch.limits.max_failures.is_some_and(|most| batch.failed.len() > most) {
            return Err(Stop::Skipped(Reason::BatchStopped(WAVES[place.wave()].into())));
        }
        self.veto(place, batch, ledger, sim)?;
        let new = Live { values: commit.values(place).unwrap(), input: input.map(|net| net.values[0]) };
        let planned = plan(old, new);
        let has_changes = !planned.0.is_empty();
        if has_changes && batch.limits.only_if_empty.contains(&id) {
            return Err(Stop::Skipped(Reason::WaitsForCanary));
        }
        if let Some(reviews) = self.reviews.as_ref().filter(|_| has_changes && sim.broken != Some(Rule::Reviewed)) {
            if !reviews[&id].unreviewed(&planned, &key()).is_empty() {
                *unreviewed = Some(UnreviewedPlan { fingerprint: unit.fingerprint, changes: planned.review(&key()) });
                sim.held.push((place, new.values));
                return Err(Stop::Held(Reason::Unreviewed));
            }
            *undo = Some(planned.undo());
        }
        if has_changes {
            self.change(place, Some(new), batch, ledger, sim)?;
        }
        sim.world.set(place, Some(new), true);

        let (fingerprint, commit, at) = (unit.fingerprint, Some(commit_id(number)), sim.world.now);
        let mut applied = Applied { fingerprint, commit, at, ..Applied::default() };
        if let Some(input) = input {
            applied.set_consumed(unit, &net, &outputs(input), ledger.applied(&net), &key());
        } else {
            let mut own = outputs(new);
            own.values_mut().for_each(|output| output.changed = old.is_none_or(|old| old.values[0] != new.values[0]));
            ledger.applied(&id).into_iter().for_each(|last| last.mark_changed(&mut own, &key()));
            applied.set_outputs(&own, &OutputNames::All, &key());
            let given = Upstream::Gave(UpstreamOutputs::new(own, OutputSource::Current));
            self.upstreams.entry(batch.attempt.sequence).or_default().insert(id.clone(), given);
        }
        let outcome = Outcome::new(id, if has_changes { Status::Applied } else { Status::NoChanges });
        Ok(UnitResult { applied: Some(applied), ..outcome.into() })
    }

    fn change(
        &mut self,
        place: Place,
        new: Option<Live>,
        batch: &Batch,
        ledger: &mut Ledger,
        sim: &mut Simulation<'_>,
    ) -> Result<(), Stop> {
        let Batch { attempt, number, .. } = *batch;
        let commit = new.map(|_| commit_id(number));
        ledger.record(LedgerEvent::Unit(&place.id(), Event::Started(commit.as_ref()), attempt), sim.world.now);
        self.started = Some((place.id(), commit, attempt));
        if sim.world.live(place) != new {
            sim.world.begin(place, number, new, self.known, self.paused[place.wave()]);
        }
        let has_failed = sim.has_fault(8);
        if !has_failed || sim.rng.bool() {
            sim.world.set(place, new, false);
        }
        if has_failed { Err(Diagnostic::new("the cloud said no", "").into()) } else { Ok(()) }
    }
}

fn assign(offers: &[Offer], ledger: &mut Ledger, sim: &mut Simulation<'_>, run: u64) -> Batch {
    let attempt = Attempt { assignment: ledger.next_assignment(), sequence: offers[0].sequence };
    let units = offers.iter().flat_map(|offer| &offer.units);
    let ids = units.clone().map(|(id, _)| id.clone()).collect();
    ledger.record(LedgerEvent::Assigned { wave: WAVES[offers[0].wave], units: ids, run: None }, sim.world.now);
    let units = units.map(|(id, selected)| (sim.world.history.places[id], selected.change));
    let is_first =
        |(place, change): &(Place, SelectedAs)| (place.cluster, place.is_app != (*change == SelectedAs::Removed));
    let units = units.sorted_by_key(is_first).rev().collect_vec();
    units.iter().for_each(|(place, _)| sim.world.take(*place, run));
    Batch {
        attempt,
        number: number_of(ledger, attempt.sequence),
        units,
        limits: offers[0].limits.clone(),
        failed: BTreeSet::new(),
    }
}
