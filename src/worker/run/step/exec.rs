//! Runs a person's own command for a unit, and notices what it does to the state.

use super::UnitTurn;
use crate::{
    model::{
        id::UnitId,
        outcome::{Diagnostic, Outcome, Status, Stop},
    },
    repo::fleet::unit::Unit,
    rollout::{
        inputs::{command::ToolCommand, sets},
        ledger::UnitEvent,
        upstream::Upstreams,
    },
    system::{progress::ProgressDisplay, terminal, tool::session::Session},
    worker::{Executed, run::Work, unsaved},
};

impl<'a> Work<'a> {
    pub async fn exec(&self, unit: &'a Unit, command: &ToolCommand) -> Result<Executed, Stop> {
        let session = self.session_for(unit, command).await?;
        let id = &unit.id;
        let address = self.access.address(unit)?;
        self.ensure_it_has_moved(id, command, &session).await?;
        session.ensure_the_plan_is_for_this_unit(command)?;
        if !command.may_change_the_state() {
            return Ok(Executed {
                status: session.exec(command, &address).await?,
                has_changed_the_state: false,
            });
        }
        // A state that cannot be read may be the very thing that the command is to mend.
        let pull = async || {
            session
                .pull_state()
                .await
                .ok()
                .map(|state| state.map(|(summary, _)| summary))
        };
        let before = pull().await;
        self.tell(
            id,
            UnitEvent::ExecStarted(self.access.worker.commit.clone()),
        )?;
        let status = session.exec(command, &address).await?;
        let after = pull().await;
        let unsaved = self.note_unsaved_states(id, after.as_ref().and_then(Option::as_ref))?;
        for state in &unsaved {
            terminal::note(&unsaved::how_to_recover(unit, state).to_string());
        }
        if before.is_some() && before == after && unsaved.is_empty() {
            self.tell(id, UnitEvent::NotStarted)?;
            return Ok(Executed {
                status,
                has_changed_the_state: false,
            });
        }
        self.tell(id, UnitEvent::ChangedByExec)?;
        self.update_state(id, |record| {
            // If the command began on another state than the unit's own, the next apply must still notice that.
            if let Some(before) = &before
                && record
                    .last_seen
                    .as_ref()
                    .is_none_or(|was| was.fault_in(before.as_ref()).is_none())
                && let Some(after) = after
            {
                record.last_seen = after;
            }
        })?;
        Ok(Executed {
            status,
            has_changed_the_state: true,
        })
    }

    /// What is written to the new address would be a second set of resources, and keep the state from being copied there.
    async fn ensure_it_has_moved(
        &self,
        id: &UnitId,
        command: &ToolCommand,
        session: &Session<'_>,
    ) -> Result<(), Stop> {
        let Some(moved) = self.assignment.moves.get(id) else {
            return Ok(());
        };
        if moved.is_blocked || command.name() == "init" {
            return Ok(());
        }
        let at_new_address = session.pull_whole_state().await?;
        if at_new_address.is_some_and(|state| !state.summary.is_blank())
            || moved.has_found_nothing()
        {
            return Ok(());
        }
        let fix = "fix: apply the move first, or run this for the old id at a commit that has it";
        Err(Diagnostic::new(format!("its state is still that of {}", moved.from), fix).into())
    }

    /// Most commands need no variables, and must work while an upstream is broken.
    async fn session_for(
        &self,
        unit: &'a Unit,
        command: &ToolCommand,
    ) -> Result<Session<'a>, Stop> {
        let inputs = if command.takes_variables() {
            Some(self.inputs(unit, &Upstreams::new()).await?)
        } else {
            None
        };
        let display = ProgressDisplay::new(1);
        let mut outcome = Outcome::new(unit.id.clone(), Status::Failed);
        outcome.wave = self.fleet.wave_name(unit).map(str::to_owned);
        let turn = UnitTurn::new(self, unit, outcome, display.start(&unit.id));
        turn.line.phase("init");
        let mut session = match &inputs {
            Some(_) => self.access.enter(unit, unit).await?,
            None => self.access.enter_for_its_state(unit, unit).await?,
        };
        if command.name() == "init" {
            return Ok(session);
        }
        if let Some((given, variables)) = &inputs {
            session.set_variables(variables)?;
            session.set_variable_types(&sets::types(unit, given))?;
        }
        self.access.init(&mut session, unit).await?;
        if inputs.is_some() {
            turn.ensure_inputs_win(&session).await?;
            self.access
                .renew_tokens(unit, &mut session, |_| true)
                .await?;
            turn.hook(
                &session,
                "before_plan",
                &unit.config.hooks.before_plan,
                None,
            )
            .await?;
        }
        Ok(session)
    }
}
