//! One unit at a time, outside any rollout: its variables, and a person's own command.

use anyhow::Result;

use super::Driver;
use crate::{
    model::{
        id::{CommitNumber, UnitId},
        outcome::{Diagnostic, Stop},
        value::Value,
    },
    repo::{
        affected::{Selected, SelectedAs},
        fleet::unit::Unit,
    },
    rollout::{
        assignment::{Assignment, OtherUnits, Task},
        inputs::command::ToolCommand,
        ledger::UnitEvent,
        upstream::RequiredOutputs,
    },
    worker::{Executed, Listener, Worker},
};

impl Driver<'_> {
    pub async fn variables(&self, unit: &Unit) -> Result<Value, Stop> {
        let assignment = self.assignment_of_one(self.worker, unit, Task::Plan(OtherUnits::Applied));
        self.worker
            .variables(unit, &assignment, Listener::only_told(&|_, _| Ok(())))
            .await
    }

    /// `worker` must be the worker for the unit's fleet.
    pub async fn exec(
        &self,
        worker: &Worker<'_>,
        unit: &Unit,
        command: &ToolCommand,
    ) -> Result<Executed, Stop> {
        let others = if command.changes_resources() {
            OtherUnits::Unknown
        } else {
            OtherUnits::Applied
        };
        self.recorder.begin_unreserved(CommitNumber::NONE);
        let tell = |id: &UnitId, event: &UnitEvent| self.recorder.record(id, event);
        let listener = Listener::only_told(&tell);
        let mut assignment = self.assignment_of_one(worker, unit, Task::Exec(others));
        let moves = self.read_moved_states(worker, &assignment).await;
        assignment.moves = moves.map_err(Diagnostic::of_error)?;
        worker.exec(unit, command, &assignment, listener).await
    }

    fn assignment_of_one(&self, worker: &Worker<'_>, unit: &Unit, task: Task) -> Assignment {
        let units = [(
            unit.id.clone(),
            Selected {
                change: SelectedAs::Changed,
                reasons: Vec::new(),
            },
        )]
        .into();
        self.assignment(worker, task, units, RequiredOutputs::new())
    }
}
