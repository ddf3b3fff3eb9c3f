//! The job that runs one wave. It reads the ledger, and never writes it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::Rollout;
use crate::{
    app::{action::handoff, past::Past, removal::Request},
    model::{id::UnitId, outcome::Status},
    repo::affected::{Change, Selection},
    rollout::{
        baton::{Baton, Task, WaveResult},
        drift::Survey,
        order::{Order, handed, superseded},
        record::{Applied, Record},
        removal,
    },
    system::secrets,
    worker::{Job, Mode, Purpose, Run},
};

impl Rollout<'_> {
    pub(super) async fn wave(&self, baton: &Baton, order: &Order) -> Result<WaveResult> {
        let mut result = self.run_wave(baton, order).await;
        // Whatever else went wrong, as the runner's disk is about to go.
        self.send_unsaved_states(order, result.as_mut().ok()).await;
        result
    }

    async fn run_wave(&self, baton: &Baton, order: &Order) -> Result<WaveResult> {
        let (step, fleet, task) = (self.step, &self.fleet, baton.request.task);
        let book = self.branch.read()?;
        // This job holds the wave's lock by now, so no other apply can come between this look and its own.
        let Ok(mut units) =
            order.ticket.map_or(Ok(order.units.clone()), |ticket| book.admit(&order.wave, ticket, &order.units))
        else {
            return Ok(WaveResult::new(step.commit.clone(), superseded(&order.units)));
        };
        let mut ledger = book.units;
        for (id, selected) in units.iter_mut().filter(|(_, selected)| selected.change == Change::Downstream) {
            match ledger.get_mut(id) {
                // An earlier attempt may have changed its inputs, or begun to apply it.
                _ if step.runner.run_id().attempt != order.attempt => selected.change = Change::Changed,
                // But for this run's own claim, it is current.
                Some(record) if order.ticket.is_some() => record.begun = false,
                _ => {}
            }
        }
        let survey = if task == Task::Drift { Survey::of(fleet, &ledger, &units) } else { Survey::default() };
        let (live, removed): (Selection, Selection) =
            units.into_iter().partition(|(id, _)| fleet.units.contains_key(id));
        let past = Past::load(&step.project, &ledger, removed.keys().chain(&survey.behind));
        let live = if task == Task::Drift { survey.current.clone() } else { live };

        let (cipher, key) = (step.cipher()?, step.hash_key()?);
        let consumers = live.keys().map(|id| (fleet, &fleet.units[id])).chain(past.units().into_values());
        let setup = step.project.setup(fleet, &step.options)?;
        let job = Job {
            purpose: if task == Task::Drift { Purpose::Drift } else { Purpose::Change },
            phase: order.phase(),
            handed: handed(consumers, baton, &ledger, &cipher),
            allow_destroy: baton.request.allow_destroy,
            warrants: Some(&baton.warrants),
            ..setup.job(fleet, &live, &step.options.template_env, &key)
        };
        let run = Run::new(job.clone(), ledger.clone());
        let mut outcomes = run.walk(if order.ticket.is_some() { Mode::Apply } else { Mode::Plan }).await;
        let exports = handoff::export(&run, &order.demands, &cipher, &mut outcomes).await?;
        let mut after = run.ledger();
        match task {
            Task::Drift => outcomes.extend(past.drift(&job, &ledger, &survey).await?),
            _ if removed.is_empty() || outcomes.iter().any(|outcome| outcome.is_trouble(true)) => {
                outcomes.extend(removal::listed(&removed))
            }
            // Decided again, since only this job can ask the states.
            _ => {
                let apply = async |run: &Run<'_>| Ok(Some(run.walk(Mode::Apply).await));
                let request = Request { units: removed.keys().collect(), has_consent: true };
                if let Some((gone, last)) = crate::app::removal::run(&run, &past, &request, &apply).await? {
                    after = run.ledger();
                    after.extend(last.into_iter().filter(|(id, _)| removed.contains_key(id)));
                    outcomes.extend(gone);
                }
            }
        }

        let is_news = |(id, new): &(&UnitId, &Record)| ledger.get(*id).is_some_and(|old| old.state != new.state);
        let states = after.iter().filter(is_news).map(|(id, record)| (id.clone(), record.state.clone())).collect();
        let done = outcomes.iter().filter(|outcome| matches!(outcome.status, Status::Applied | Status::NoChanges));
        let done: BTreeSet<_> = done.map(|outcome| &outcome.id).collect();
        let changed = after.into_iter().filter_map(|(id, record)| {
            let before = ledger.get(&id).and_then(|old| old.applied.as_ref());
            let applied = record.applied.filter(|applied| Some(applied) != before || done.contains(&id))?;
            Some((id, Applied { handed: BTreeMap::new(), ..applied }))
        });
        let applied = secrets::scrubbed(changed.collect());
        let mut result = WaveResult::new(step.commit.clone(), secrets::scrubbed(outcomes));
        result.held =
            run.held().into_iter().map(|(id, changes)| (id.clone(), (fleet.units[&id].fingerprint, changes))).collect();
        (result.applied, result.exports, result.states) = (applied, exports, states);
        Ok(result)
    }
}
