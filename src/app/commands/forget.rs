//! `fleetrun forget`.

use anyhow::Result;
use itertools::Itertools;

use crate::{
    app::{Exit, ledger_location::LedgerLocation, open_ledger::OpenLedger, project::Project},
    model::{
        id::UnitId,
        text::{count, some_of},
    },
    repo::affected::filter::Filter,
    rollout::history::{Actor, EventKind, HistoryEvent},
    system::{clock, terminal},
};

pub fn run(project: &Project, location: &LedgerLocation, patterns: &[String], actor: Actor) -> Result<Exit> {
    location.ensure_it_is_heard(project)?;
    let open = OpenLedger::open(project, location)?;
    let recorder = open.recorder(project, actor)?;
    let filter = Filter::new(patterns)?.checked(recorder.ledger().units.keys())?;
    let ids = recorder.ledger().units.keys().filter(|id| filter.takes(id)).cloned().collect_vec();
    let event = |id: &UnitId| {
        HistoryEvent::new(
            EventKind::Forget,
            Some(id.clone()),
            project.repository.head(),
            recorder.actor.clone(),
            clock::now(),
        )
    };
    recorder.update("Forget units", &ids.iter().map(event).collect_vec(), |ledger| {
        ledger.units.retain(|id, _| !filter.takes(id));
        Ok(())
    })?;
    let said =
        format!("Forgot {}: {}. States and resources are as they were.", count(ids.len(), "unit"), some_of(&ids, 10));
    terminal::print(&said).map(|()| Exit::Success)
}
