//! Brings a moved unit's state to its new address.

use super::{SavedPlan, UnitTurn};
use crate::{
    model::{outcome::Stop, reason::Reason},
    rollout::ledger::UnitEvent,
    system::tool::session::Session,
    worker::run::Pass,
};

impl<'a> UnitTurn<'_, 'a> {
    /// Only a pass that applies writes to the new address. Any other pass gets a private copy of the state.
    /// Returns whether the session works on such a copy.
    pub(super) async fn follow_move(
        &self,
        session: &mut Session<'_>,
        pass: Pass,
    ) -> Result<bool, Stop> {
        let run = self.run;
        let unit = self.unit;
        let Some(moved) = run.assignment.moves.get(&unit.id) else {
            return Ok(false);
        };
        let at_new_address = session.pull_whole_state().await?;
        let old_record = run.assignment.states.record_of(&moved.from);
        let Some(state) = moved.to_copy(at_new_address.as_ref(), &old_record)? else {
            return Ok(false);
        };
        if !pass.applies() {
            session
                .work_on_a_copy(unit, &run.access.address(unit)?, state)
                .await?;
            return Ok(true);
        }
        self.line.phase("move");
        run.tell(
            &unit.id,
            UnitEvent::Started(run.access.worker.commit.clone()),
        )?;
        session.copy_state(state).await?;
        // From here on the new address counts, whatever becomes of the plan.
        let copied = session.pull_state().await?.map(|(summary, _)| summary);
        run.update_state(&unit.id, |record| record.last_seen = copied)?;
        self.line.detail(&format!(
            "copied the state of {}, which stays at its old address too",
            moved.from
        ));
        Ok(false)
    }

    /// For a plan that a person has confirmed. It is made again on the real state, and must come out the same.
    pub(super) async fn plan_after_the_move(
        &self,
        confirmed: SavedPlan<'a>,
    ) -> Result<SavedPlan<'a>, Stop> {
        let SavedPlan {
            session,
            variables,
            given,
            planned,
            ..
        } = confirmed;
        drop(session);
        let saved = self.plan(variables, given, Pass::ApplySaved).await?;
        if !saved.planned.changes.is_same_as(&planned.changes) {
            return Err(Stop::Deferred(Reason::PlanChanged));
        }
        Ok(saved)
    }
}
