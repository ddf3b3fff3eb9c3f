//! Visits every unit once: after those that it needs, and when applying, wave by wave and batch by batch.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tracing::{debug, info};

use self::batches::{FailureBudget, Position};
use super::{
    Pass, Run, Visit, Visits,
    step::{SavedPlan, Step},
};
use crate::{
    model::{
        cause::Cause,
        id::UnitId,
        outcome::{Status, Stop},
    },
    repo::fleet::unit::{Need, Unit},
    rollout::{
        batches,
        queue::Queue,
        result::Event,
        upstream,
        upstream::{Upstream, Upstreams},
    },
    system::{progress::ProgressDisplay, terminal},
};

impl<'a> Run<'a> {
    /// `earlier` is how the last walk left the units.
    pub(super) async fn walk(&self, pass: Pass, mut earlier: Visits<'a>) -> Visits<'a> {
        let (fleet, config) = (self.fleet, &self.fleet.config);
        let is_open =
            |id: &&UnitId| fleet.units.contains_key(id) && !earlier.get(id).is_some_and(|visit| visit.is_final);
        let display = &ProgressDisplay::new(self.assignment.units.keys().filter(is_open).count());
        // Removed units are few and go last, so they have neither batches nor a budget.
        let is_rolling_out = pass.applies() && !self.is_destroying();
        let batches = if is_rolling_out { self.batches(&earlier) } else { BTreeMap::new() };
        let mut queue = Queue::new(fleet, self.access.worker.jobs, pass.applies().then_some(batches));
        let (mut running, mut visits, mut budget) = (FuturesUnordered::new(), Visits::new(), FailureBudget::default());
        let mut not_yet_soaked: Option<Position> = None;
        loop {
            while let Some((unit, position)) = queue.start() {
                let upstream = |need: &Need| Some((need.unit.clone(), visits.get(&need.unit)?.upstream.clone()));
                let upstreams: Upstreams = unit.needs.iter().filter_map(upstream).collect();
                let stop = budget.reason_to_stop(config, position).filter(|_| is_rolling_out);
                let last_batch = not_yet_soaked.take_if(|last| *last < position);
                if last_batch.is_some_and(|last| last.wave == position.wave) && stop.is_none() {
                    self.soak(config.waves[position.wave].soak).await;
                }
                let before = earlier.remove(&unit.id);
                running.push(async move {
                    let visit = match before {
                        Some(visit) if visit.is_final => visit,
                        _ => {
                            let saved = before.and_then(|visit| visit.saved).filter(|_| pass == Pass::ApplySaved);
                            self.visit(unit, &upstreams, stop, saved, pass, display).await
                        }
                    };
                    (unit, position, visit)
                });
            }
            let Some((unit, position, visit)) = running.next().await else { return visits };
            if let Some(outcome) = visit.outcome() {
                budget.note(config, unit, position, outcome.status);
                not_yet_soaked = (outcome.status == Status::Applied).then_some(position).or(not_yet_soaked);
            }
            queue.finish(&unit.id);
            visits.insert(unit.id.clone(), visit);
        }
    }

    fn batches(&self, earlier: &Visits<'_>) -> BTreeMap<UnitId, usize> {
        let failed = earlier.values().filter_map(Visit::outcome).filter(|outcome| outcome.is_failed_or_held());
        let failed = failed.map(|outcome| &outcome.id).chain(&self.assignment.failed_before);
        batches::assign(self.fleet, &self.assignment.units, &failed.cloned().collect())
    }

    async fn soak(&self, time: Duration) {
        if !time.is_zero() {
            terminal::note(&format!("Waiting {} before the next batch.", humantime::format_duration(time)));
            tokio::time::timeout(time, self.interrupt().raised()).await.ok();
        }
    }

    /// `over_budget` is set if earlier failures have stopped the unit's batch or wave.
    async fn visit(
        &self,
        unit: &'a Unit,
        upstreams: &Upstreams,
        over_budget: Option<Stop>,
        saved: Option<SavedPlan<'a>>,
        pass: Pass,
        display: &ProgressDisplay,
    ) -> Visit<'a> {
        let selected = self.assignment.units.get(&unit.id);
        let interrupted = self.interrupt().is_raised().then_some(Stop::Skipped(Cause::Interrupted));
        let refused =
            upstream::may_run(unit, selected.map(|selected| selected.change), upstreams, pass.applies()).err();
        let stop = refused.or(interrupted).or(over_budget);
        if selected.is_none() {
            return Visit::new(None, stop.map_or(Upstream::Untouched, |stop| Upstream::of_stopped(&unit.id, &stop)));
        }
        let mut outcome = self.new_outcome(unit);
        debug!("{}: fingerprint {:?}, wave {}", unit.id, unit.fingerprint, outcome.wave.as_deref().unwrap_or("none"));
        let mut visit = match stop {
            Some(stop) => {
                let upstream = Upstream::of_stopped(&unit.id, &stop);
                outcome.stop(stop);
                outcome.cause.iter().for_each(|cause| info!("{}: does not run: {cause}", unit.id));
                Visit::new(Some(outcome.into()), upstream)
            }
            None => {
                let reasons = Some(outcome.reasons.join("; ")).filter(|reasons| !reasons.is_empty());
                info!("{}: runs: {}", unit.id, reasons.as_deref().unwrap_or("it was asked for"));
                Step::new(self, unit, outcome, display.start(&unit.id)).run(upstreams, saved, pass).await
            }
        };
        let Some(result) = &mut visit.result else { return visit };
        if self.assignment.task.changes_anything()
            && let Err(error) = self.tell(&unit.id, Event::Ended(result))
        {
            if result.is_done() {
                (result.outcome.status, result.applied) = (Status::Failed, None);
                visit.upstream = Upstream::Stopped(unit.id.clone());
            }
            result.outcome.errors.push(error);
        }
        display.finished(&result.outcome);
        // A plan that failed is not tried again in the next walk.
        let status = result.outcome.status;
        visit.is_final = pass.applies() && status != Status::Deferred || status == Status::Failed;
        visit
    }
}
