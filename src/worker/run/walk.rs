//! Visits every unit once, after those that it needs.

use futures_util::{StreamExt, stream::FuturesUnordered};
use tracing::{debug, info};

use super::{
    Pass, Upstream, Visit, Visits, Work,
    step::{SavedPlan, UnitTurn},
};
use crate::{
    model::{
        outcome::{Status, Stop},
        reason::Reason,
    },
    repo::fleet::unit::{Need, Unit},
    rollout::{
        failures::FailureCount,
        queue::Queue,
        result,
        upstream::{self, OutputSource, Upstreams},
    },
    system::progress::ProgressDisplay,
    worker::UnitId,
};

/// How the walk has left the units above one unit.
struct Above {
    upstreams: Upstreams,
    /// One of them, at any distance, whose changes are yet to be applied.
    unapplied: Option<UnitId>,
}

impl<'a> Work<'a> {
    /// `earlier` is how the last walk left the units.
    pub(super) async fn walk(&self, pass: Pass, mut earlier: Visits<'a>) -> Visits<'a> {
        let fleet = self.fleet;
        let worker = self.access.worker;
        let is_open = |id: &&UnitId| {
            fleet.units.contains_key(id) && !earlier.get(id).is_some_and(|visit| visit.is_final)
        };
        let display = &ProgressDisplay::new(self.assignment.units.keys().filter(is_open).count());
        let mut queue = Queue::new(
            fleet,
            worker.jobs,
            pass.applies().then_some(&worker.head.config),
        );
        let mut running = FuturesUnordered::new();
        let mut visits = Visits::new();
        let limits = if pass.applies() {
            self.batch_limits()
        } else {
            None
        };
        let max_failures = limits.and_then(|limits| limits.max_failures);
        let is_counted =
            |unit: &Unit| limits.is_some() && self.assignment.units.contains_key(&unit.id);
        let mut failures = FailureCount::new(
            max_failures,
            fleet.units.values().filter(|unit| is_counted(unit)),
        );
        // Where a team limits how much is applied at once, one cluster is finished before the next is begun.
        let is_limited = max_failures.is_some()
            || worker
                .head
                .config
                .waves
                .iter()
                .any(|wave| wave.parallel.is_some());
        if !(pass.applies() && is_limited)
            && self
                .assignment
                .units
                .keys()
                .any(|id| self.seconds_of_last_apply(id) >= 30)
        {
            queue.longest_first(|id| self.seconds_of_last_apply(id));
        }
        loop {
            while let Some(unit) =
                queue.start_unless(|unit| is_counted(unit) && failures.must_wait(unit))
            {
                if is_counted(unit) {
                    failures.note_start(unit);
                }
                let upstream = |need: &Need| {
                    Some((need.unit.clone(), visits.get(&need.unit)?.upstream.clone()))
                };
                let upstreams: Upstreams = unit.needs.iter().filter_map(upstream).collect();
                let stop = if failures.is_stopped(0) {
                    fleet
                        .wave_name(unit)
                        .map(|wave| Stop::Skipped(Reason::BatchStopped(wave.to_owned())))
                } else {
                    None
                };
                let mut above = unit.needs.iter().filter_map(|need| visits.get(&need.unit));
                let unapplied = above.find_map(|visit| visit.unapplied.clone());
                let before = earlier.remove(&unit.id);
                running.push(async move {
                    let saved = match before {
                        Some(mut visit) if visit.is_final => {
                            visit.unapplied = self.unapplied_after(unit, &visit, unapplied, pass);
                            return (unit, visit);
                        }
                        Some(visit) if pass == Pass::ApplySaved => visit.saved,
                        unused => {
                            // A saved plan that is not applied is given up before the unit is planned again.
                            drop(unused);
                            None
                        }
                    };
                    let above = Above {
                        upstreams,
                        unapplied: unapplied.clone(),
                    };
                    let mut visit = self.visit(unit, above, stop, saved, pass, display).await;
                    visit.unapplied = self.unapplied_after(unit, &visit, unapplied, pass);
                    (unit, visit)
                });
            }
            let Some((unit, visit)) = running.next().await else {
                return visits;
            };
            if is_counted(unit)
                && let Some(outcome) = visit.outcome()
            {
                failures.note_end(unit, outcome.status);
            }
            queue.finish(&unit.id);
            visits.insert(unit.id.clone(), visit);
        }
    }

    /// The unit, if it is known to have changes that this walk does not apply. Or else the one `above` it that has.
    fn unapplied_after(
        &self,
        unit: &Unit,
        visit: &Visit<'_>,
        above: Option<UnitId>,
        pass: Pass,
    ) -> Option<UnitId> {
        if pass.applies() || self.assignment.task.is_of_the_past() {
            return None;
        }
        let has_changes = match (visit.outcome(), self.assignment.last_applied(&unit.id)) {
            (Some(outcome), _) => matches!(outcome.status, Status::Changes | Status::Deferred),
            (None, Some(applied)) => applied.fingerprint != unit.fingerprint,
            (None, None) => {
                matches!(&visit.upstream, Upstream::Gave(given) if given.source == OutputSource::Planned)
            }
        };
        if has_changes {
            Some(unit.id.clone())
        } else {
            above
        }
    }

    /// 0 for a unit that is not assigned, or was never applied.
    fn seconds_of_last_apply(&self, id: &UnitId) -> u64 {
        match self.assignment.last_applied(id) {
            Some(applied) if self.assignment.units.contains_key(id) => applied.seconds,
            _ => 0,
        }
    }

    /// `over_budget` is set if earlier failures have stopped the batch.
    async fn visit(
        &self,
        unit: &'a Unit,
        Above {
            upstreams,
            unapplied,
        }: Above,
        over_budget: Option<Stop>,
        saved: Option<SavedPlan<'a>>,
        pass: Pass,
        display: &ProgressDisplay,
    ) -> Visit<'a> {
        let selected = self.assignment.units.get(&unit.id);
        let interrupted = self
            .interrupt()
            .is_raised()
            .then_some(Stop::Skipped(Reason::Interrupted));
        let refused = upstream::may_run(
            unit,
            selected.map(|selected| selected.change),
            &upstreams,
            pass.applies(),
        )
        .err();
        let stop = refused.or(interrupted).or(over_budget);
        if selected.is_none() {
            return Visit::new(
                None,
                stop.map_or(Upstream::Untouched, |stop| {
                    Upstream::of_stopped(&unit.id, &stop)
                }),
            );
        }
        let stop = stop.or_else(|| (self.listener.may_start)(&unit.id).err());
        let mut outcome = result::new_outcome(self.fleet, unit, selected);
        debug!(
            "{}: fingerprint {:?}, wave {}",
            unit.id,
            unit.fingerprint,
            outcome.wave.as_deref().unwrap_or("none")
        );
        let mut visit = match stop {
            Some(stop) => {
                let upstream = Upstream::of_stopped(&unit.id, &stop);
                outcome.stop(stop);
                if let Some(cause) = &outcome.cause {
                    info!("{}: does not run: {cause}", unit.id);
                }
                Visit::new(Some(outcome.into()), upstream)
            }
            None => {
                let reasons = outcome.reasons.join("; ");
                info!(
                    "{}: runs: {}",
                    unit.id,
                    if reasons.is_empty() {
                        "it was asked for"
                    } else {
                        &reasons
                    }
                );
                UnitTurn::new(self, unit, outcome, display.start(&unit.id))
                    .below_unapplied(unapplied)
                    .run(&upstreams, saved, pass)
                    .await
            }
        };
        let Some(result) = &mut visit.result else {
            return visit;
        };
        if self.assignment.task.changes_anything()
            && let Err(error) = self.tell_end(result)
        {
            if result.is_done() {
                result.outcome.status = Status::Failed;
                result.applied = None;
                visit.upstream = Upstream::Stopped(unit.id.clone());
            }
            result.outcome.errors.push(error);
        }
        display.finished(&result.outcome);
        // A plan that failed is not tried again in the next walk.
        let status = result.outcome.status;
        visit.is_final = (pass.applies() && status != Status::Deferred)
            || status == Status::Failed
            || result.outcome.cause == Some(Reason::WaitsForCanary);
        visit
    }
}
