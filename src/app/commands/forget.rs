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
    rollout::{
        history::{Actor, EventKind, HistoryEvent},
        ledger::Event,
    },
    system::{clock, store::Entry, terminal},
};

pub fn run(
    project: &Project,
    location: &LedgerLocation,
    patterns: &[String],
    actor: Actor,
) -> Result<Exit> {
    location.ensure_it_is_heard(project)?;
    let open = OpenLedger::open(project, location)?;
    let recorder = open.recorder(actor)?;
    let filter = Filter::new(patterns)?.checked(recorder.ledger().units.keys())?;
    let ids = recorder
        .ledger()
        .units
        .keys()
        .filter(|id| filter.takes(id))
        .cloned()
        .collect_vec();
    let event = |id: &UnitId| {
        HistoryEvent::new(
            EventKind::Forget,
            Some(id.clone()),
            project.repository.head(),
            recorder.actor.clone(),
            clock::now(),
        )
    };
    let entry = Entry {
        history: ids.iter().map(event).collect(),
        ..Entry::new("Forget units", [Event::Forgotten(ids.clone())])
    };
    recorder.append_entry(|_| Ok(entry.clone()))?;
    let said = format!(
        "Forgot {}: {}. States and resources are as they were.",
        count(ids.len(), "unit"),
        some_of(&ids, 10)
    );
    terminal::print(&said)?;
    Ok(Exit::Success)
}
