//! `fleetrun status` and `fleetrun forget`.

use anyhow::Result;

use crate::{
    app::{
        Exit, Format,
        past::Past,
        print_blocks, print_json,
        project::{Project, refuse_errors},
    },
    model::{
        id::UnitId,
        key::KeyPath,
        text::{count, some_of},
    },
    repo::{affected::filter::Filter, check, fleet::Fleet},
    report,
    rollout::{
        book::Book,
        record::Ledger,
        status::{self, Row},
    },
    system::{secrets, terminal},
};

pub fn status(project: &Project, remote: bool, columns: &[String], format: Format) -> Result<Exit> {
    let fleet = project.fleet(None)?;
    refuse_errors(check::before_selecting(&fleet))?;
    let ledger = if remote { project.branch()?.read()?.units } else { project.store()?.ledger()? };
    let columns: Vec<KeyPath> =
        fleet.config.columns.iter().cloned().chain(columns.iter().map(|path| KeyPath::dotted(path))).collect();
    let rows = rows(project, &fleet, &ledger, &columns);
    match format {
        Format::Json => print_json(&report::json::status(&rows, &columns)),
        _ => print_blocks(&report::status::table(&rows, &columns, usize::MAX), format),
    }
    .map(|()| Exit::Success)
}

/// Columns show what was applied, so a unit that is behind takes them from the commit that it is at.
pub fn rows(project: &Project, fleet: &Fleet, ledger: &Ledger, columns: &[KeyPath]) -> Vec<Row> {
    let is_behind = |id: &&UnitId| {
        let applied = ledger[*id].applied.as_ref().map(|applied| applied.fingerprint);
        applied.is_some() && applied != fleet.units.get(*id).map(|unit| unit.fingerprint)
    };
    let past = Past::load(project, ledger, ledger.keys().filter(|_| !columns.is_empty()).filter(is_behind));
    secrets::scrubbed(status::rows(fleet, ledger, columns, |id| past.unit(id).map(|(_, unit)| unit)))
}

pub fn forget(project: &Project, remote: bool, patterns: &[String]) -> Result<Exit> {
    let matching = |ledger: &Ledger| {
        let filter = Filter::new(patterns)?.checked(ledger.keys())?;
        anyhow::Ok(ledger.keys().filter(|id| filter.takes(id)).cloned().collect::<Vec<_>>())
    };
    let ids = if remote {
        let change = |book: &mut Book| {
            let ids = matching(&book.units)?;
            book.units.retain(|id, _| !ids.contains(id));
            Ok(ids)
        };
        project.branch()?.update("Forget units", change, |_| None)?.1
    } else {
        let store = project.store()?;
        let ids = matching(&store.ledger()?)?;
        ids.iter().try_for_each(|id| store.write(id, None))?;
        ids
    };
    let said =
        format!("Forgot {}: {}. States and resources are as they were.", count(ids.len(), "unit"), some_of(&ids, 10));
    terminal::print(&said).map(|()| Exit::Success)
}
