//! Before an apply or a destroy: whether the state that the plan was made on is this unit's own.

use tracing::info;

use super::{Halt, Saved, Step};
use crate::{
    model::{memo::lock, outcome::Cause, state::StateSummary},
    rollout::{gate::Stop, ownership::Claim},
    system::tool::session::Session,
};

impl Step<'_, '_> {
    pub(super) async fn ask_state(&self, session: &Session<'_>) -> Result<Option<StateSummary>, Halt> {
        let id = &self.unit.id;
        let state = session.pull_state().await?.map(|(summary, _)| summary);
        match &state {
            Some(state) => info!("{id}: its state has the lineage {}, at serial {}", state.lineage, state.serial),
            None => info!("{id}: it has no state yet"),
        }
        self.run.asked.note(id, state.clone());
        self.run.note_unsaved(id, state.as_ref())?;
        Ok(state)
    }

    pub(super) fn claim<T>(&self, saved: &Saved<'_>, judge: impl FnOnce(&Claim<'_>) -> T) -> T {
        let (live, ledger, address) = (self.run.job.live, &lock(&self.run.ledger), self.run.written_address(self.unit));
        judge(&Claim {
            live,
            ledger,
            id: &self.unit.id,
            state: saved.state.as_ref(),
            address,
            changes: &saved.plan.changes,
        })
    }

    /// Records the intent to apply. Nothing can come between this last look at the ledger and that record.
    pub(super) fn begin(&self, saved: &Saved<'_>) -> Result<(), Halt> {
        let (asked, id) = (&self.run.asked, &self.unit.id);
        // Two new units on one backend without locks have no lineage yet to tell them by.
        let backend = saved.session.backend().filter(|_| saved.state.is_none());
        let rival = || backend.and_then(|backend| asked.first_on(backend, id)).map(Cause::StateIsOwned);
        match self.claim(saved, |claim| claim.objection()).or_else(rival) {
            Some(cause) => Err(Halt::Stop(Stop::held(cause))),
            None => Ok(self.run.begin(self.unit, saved.state.as_ref())?),
        }
    }

    /// It may leave the session parked.
    pub(super) async fn doubt_about_state(&self, saved: &mut Saved<'_>) -> Result<Option<Cause>, Halt> {
        let run = self.run;
        if let Some(cause) = self.claim(saved, |claim| claim.objection()) {
            return Ok(Some(cause));
        }
        let others = self.claim(saved, |claim| claim.possible_owners(run.job.base, || run.addresses()));
        if others.is_empty() {
            return Ok(None);
        }
        // They may be asking for this one's state at the same time.
        saved.session.park()?;
        let others: Vec<_> = others.iter().map(|id| &run.job.live.units[id]).collect();
        let answers = run.ask_states(&others, Some(self.unit)).await;
        run.note_answers(&answers)?;
        Ok(self.claim(saved, |claim| claim.objection_among(&answers, || run.addresses())))
    }
}
