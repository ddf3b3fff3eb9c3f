//! Runs a person's own command for a unit, and notices what it does to the state.

use super::UnitTurn;
use crate::{
    model::{
        id::UnitId,
        outcome::{Diagnostic, Outcome, Status, Stop},
        state::StateSummary,
    },
    repo::fleet::unit::Unit,
    rollout::{inputs::command::ToolCommand, ledger::UnitEvent, upstream::Upstreams},
    system::{progress::ProgressDisplay, terminal, tool::session::Session},
    worker::{Executed, run::Work, unsaved},
};

impl<'a> Work<'a> {
    pub async fn exec(&self, unit: &'a Unit, command: &ToolCommand) -> Result<Executed, Stop> {
        let (session, id) = (self.session_for(unit, command).await?, &unit.id);
        let address = self.access.address(unit)?;
        self.ensure_it_has_moved(id, command, &session).await?;
        session.ensure_the_plan_is_its_own(command)?;
        if !command.may_change_the_state() {
            return Ok(Executed { status: session.exec(command, &address).await?, has_changed_the_state: false });
        }
        // A state that cannot be read may be the very thing that the command is to mend.
        let pull = async || session.pull_state().await.ok().map(|state| state.map(|(summary, _)| summary));
        let before = pull().await;
        self.tell(id, UnitEvent::ExecStarted(self.access.worker.commit.clone()))?;
        let status = session.exec(command, &address).await?;
        let after = pull().await;
        let unsaved = self.note_unsaved_states(id, after.as_ref().and_then(Option::as_ref))?;
        unsaved.iter().for_each(|state| terminal::note(&unsaved::how_to_recover(unit, state).to_string()));
        if before.is_some() && before == after && unsaved.is_empty() {
            self.tell(id, UnitEvent::NotStarted)?;
            return Ok(Executed { status, has_changed_the_state: false });
        }
        self.tell(id, UnitEvent::ChangedByExec)?;
        self.update_state(id, |record| {
            // If the command began on another state than the unit's own, the next apply must still notice that.
            let is_own = |state: &Option<StateSummary>| {
                record.last_seen.as_ref().is_none_or(|was| was.fault_in(state.as_ref()).is_none())
            };
            if let Some(after) = after.filter(|_| before.as_ref().is_some_and(is_own)) {
                record.last_seen = after;
            }
        })?;
        Ok(Executed { status, has_changed_the_state: true })
    }

    /// What is written to the new address would be a second set of resources, and keep the state from being copied there.
    async fn ensure_it_has_moved(&self, id: &UnitId, command: &ToolCommand, session: &Session<'_>) -> Result<(), Stop> {
        let moved = self.assignment.moves.get(id).filter(|moved| !moved.is_blocked && command.name() != "init");
        let Some(moved) = moved else { return Ok(()) };
        let own = session.pull_whole_state().await?;
        if own.is_some_and(|own| !own.summary.is_blank()) || moved.has_found_nothing() {
            return Ok(());
        }
        let fix = "fix: apply the move first, or run this for the old id at a commit that has it";
        Err(Diagnostic::new(format!("its state is still that of {}", moved.from), fix).into())
    }

    /// Most commands need no variables, and must work while an upstream is broken.
    async fn session_for(&self, unit: &'a Unit, command: &ToolCommand) -> Result<Session<'a>, Stop> {
        let variables = match command.takes_variables() {
            true => Some(self.inputs(unit, &Upstreams::new()).await?.1),
            false => None,
        };
        let display = ProgressDisplay::new(1);
        let mut outcome = Outcome::new(unit.id.clone(), Status::Failed);
        outcome.wave = self.fleet.wave_name(unit).map(str::to_owned);
        let step = UnitTurn::new(self, unit, outcome, display.start(&unit.id));
        step.line.phase("init");
        let mut session = self.access.enter(unit, unit).await?;
        if command.name() == "init" {
            return Ok(session);
        }
        variables.iter().try_for_each(|variables| session.set_variables(variables))?;
        let mut session = self.access.init(session, unit).await?;
        if variables.is_some() {
            step.ensure_inputs_win(&session).await?;
            step.renew_tokens(&mut session, |_| true).await?;
            step.hook(&session, "before_plan", &unit.config.hooks.before_plan, None).await?;
        }
        Ok(session)
    }
}
