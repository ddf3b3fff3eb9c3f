//! Between two waves: records what the last one did, and gives the next its order.

use anyhow::{Result, ensure};

use super::{Progress, Rollout};
use crate::{
    app::past::Past,
    model::{
        id::UnitId,
        outcome::{Cause, Diagnostic, Outcome},
    },
    repo::config::Wave,
    rollout::{
        baton::{Baton, Task, WaveResult},
        book::{Book, Settlement, Superseded},
        order::{Draft, Order, Outlook, superseded},
        record::{Ledger, Provenance},
        removal,
    },
    system::{clock, github::environments, terminal},
};

impl Rollout<'_> {
    /// `position` is the next wave's, and past the last at the end.
    pub(super) async fn prepare(
        &self,
        baton: &mut Baton,
        result: Option<Result<WaveResult>>,
        position: usize,
    ) -> Result<Progress> {
        let is_applying = baton.request.task == Task::Apply;
        let mut is_stopped = false;
        if let Some((order, result)) = baton.order.take().zip(result) {
            let result = self.complete(&order, result);
            if is_applying {
                self.settle(baton, &order, &result).await?;
            }
            // A removal that waits for a later wave's must not keep that wave from running.
            let waits = |cause: &Cause| matches!(cause, Cause::StillNeededBy(_) | Cause::StateMayBeTakenOver(_));
            let stops = |outcome: &Outcome| outcome.is_trouble(true) && !outcome.cause.as_ref().is_some_and(waits);
            is_stopped = is_applying && result.outcomes.iter().any(stops);
            baton.held_id = result.held_id();
            baton.outcomes.extend(
                result.outcomes.into_iter().map(|outcome| Outcome { wave: Some(order.wave.clone()), ..outcome }),
            );
            baton.exports.extend(result.exports);
        }
        let mut book = self.branch.read()?;
        if is_applying {
            self.let_moved_units_go(baton, &mut book)?;
        }
        let mut failure = if is_applying { self.publish_variables(&book).await.err() } else { None };
        let wave = self.fleet.config.waves.get(position).filter(|_| !is_stopped && failure.is_none());
        if let Some(wave) = wave {
            match self.order(baton, &mut book, wave, position).await {
                Ok(Ok(())) => {}
                Ok(Err(Superseded)) => is_stopped = true,
                Err(error) => failure = Some(error),
            }
        }
        let is_over = wave.is_none() || is_stopped || failure.is_some();
        let failure = failure.map(|error| format!("{error:#}"));
        let exit = self.announce(baton, &book.units, position, is_over, failure).await?;
        Ok(if is_over { Progress::Over(exit) } else { Progress::GoesOn })
    }

    /// A removal that was left open turns out to be a move once the unit that has its state is applied.
    fn let_moved_units_go(&self, baton: &mut Baton, book: &mut Book) -> Result<()> {
        let is_open = |outcome: &&mut Outcome| {
            matches!(
                outcome.cause,
                Some(
                    Cause::Removed
                        | Cause::RemovalNeedsConsent
                        | Cause::StateAwaitsApply(_)
                        | Cause::StateMayBeTakenOver(_)
                )
            )
        };
        let open: Vec<&mut Outcome> = baton.outcomes.iter_mut().filter(is_open).collect();
        let past = Past::load(&self.step.project, &book.units, open.iter().map(|outcome| &outcome.id));
        let moved = removal::moved(&self.fleet, &past.units(), &book.units, &Default::default());
        for outcome in open {
            let new = moved.iter().find(|new| new.id == outcome.id);
            new.into_iter().for_each(|new| *outcome = Outcome { wave: outcome.wave.take(), ..new.clone() });
        }
        if !moved.is_empty() {
            let note = |book: &mut Book| {
                book.note_decided(&moved, clock::now());
                Ok(())
            };
            *book = self.update("Record moved units", note)?.0;
        }
        Ok(())
    }

    /// Silence is never success.
    fn complete(&self, order: &Order, result: Result<WaveResult>) -> WaveResult {
        result.unwrap_or_else(|cause| {
            let error = Diagnostic::new(
                format!("no result from wave {}: {cause:#}", order.wave),
                "Its job was rejected, cancelled or failed early.\nfix: see that job, and re-run it; the next merge picks these units up too",
            );
            let ids = if order.units.is_empty() { order.demands.keys().collect::<Vec<_>>() } else { order.units.keys().collect() };
            WaveResult::new(self.step.commit.clone(), ids.into_iter().map(|id| Outcome::failed(id.clone(), error.clone())).collect())
        })
    }

    async fn settle(&self, baton: &Baton, order: &Order, result: &WaveResult) -> Result<()> {
        let run = self.step.runner.run_id().run;
        let gate = self
            .fleet
            .config
            .waves
            .iter()
            .find(|wave| wave.name == order.wave)
            .and_then(|wave| wave.environment.as_ref());
        let approver = match gate.filter(|_| order.ticket.is_some() && !result.applied.is_empty()) {
            Some(gate) => environments::approver(&self.api, run, gate).await,
            None => Ok(None),
        };
        // What was applied must be recorded even so.
        let approver = approver
            .map_err(|error| terminal::note(&format!("The approver is not known: {error}")))
            .unwrap_or_default();
        let provenance = |id: &UnitId| {
            let pulls = baton.warrants.get(id).map(|warrant| warrant.pulls.clone()).unwrap_or_default();
            Provenance { run, pulls, approver: approver.clone() }
        };
        let record = |book: &mut Book| {
            book.refresh(result);
            if let Some(ticket) = order.ticket {
                book.settle(&Settlement {
                    ticket,
                    result,
                    commits: &baton.commits,
                    provenance: &provenance,
                    now: clock::now(),
                });
            }
            Ok(())
        };
        self.update(&format!("Record wave {}", order.wave), record).map(drop)
    }

    async fn order(
        &self,
        baton: &mut Baton,
        book: &mut Book,
        wave: &Wave,
        position: usize,
    ) -> Result<Result<(), Superseded>> {
        let mut draft = self.draft(baton, &book.units, position);
        if baton.request.task == Task::Apply && !(draft.order.units.is_empty() && draft.decided.is_empty()) {
            if !draft.order.units.is_empty() {
                self.ensure_gate_passed(wave).await?;
            }
            let claim = |book: &mut Book| {
                let mut draft = self.draft(baton, &book.units, position);
                book.note_decided(&draft.decided, clock::now());
                let units = &draft.order.units;
                match (!units.is_empty())
                    .then(|| book.claim(&self.fleet, &baton.standpoint, &wave.name, units))
                    .transpose()
                {
                    Ok(ticket) => draft.order.ticket = ticket,
                    Err(Superseded) => draft.decided.extend(superseded(&std::mem::take(&mut draft.order.units))),
                }
                Ok(draft)
            };
            (*book, draft) = self.update(&format!("Begin wave {}", wave.name), claim)?;
        }
        let is_superseded = draft.decided.iter().any(|outcome| outcome.cause == Some(Cause::Superseded));
        baton
            .outcomes
            .extend(draft.decided.into_iter().map(|outcome| Outcome { wave: Some(wave.name.clone()), ..outcome }));
        let has_work = !(draft.order.units.is_empty() && draft.order.demands.is_empty());
        baton.order = Some(draft.order).filter(|_| has_work && !is_superseded);
        Ok(if is_superseded { Err(Superseded) } else { Ok(()) })
    }

    /// One job cannot wait at a gate half-way, so it must have passed it before it started.
    async fn ensure_gate_passed(&self, wave: &Wave) -> Result<()> {
        let Some(gate) = wave.environment.as_ref().filter(|_| self.is_one_job) else { return Ok(()) };
        let run = self.step.runner.run_id().run;
        ensure!(
            !environments::verify(&self.api, wave).await?
                || environments::approver(&self.api, run, gate).await?.is_some(),
            "wave {} waits for the reviewers of `{gate}`, who have not approved this job\n  fix: give the job that environment, or use the workflows that `fleetrun workflows` writes",
            wave.name
        );
        Ok(())
    }

    fn draft(&self, baton: &Baton, ledger: &Ledger, position: usize) -> Draft {
        let outlook = Outlook::new(&self.fleet, ledger, baton, &self.filter, position);
        let past = Past::load(&self.step.project, ledger, &outlook.as_applied());
        outlook.draft(&past.units(), &past.lost, self.step.runner.run_id().attempt)
    }
}
