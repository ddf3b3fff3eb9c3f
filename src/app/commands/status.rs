//! `fleetrun status`.

use anyhow::Result;

use crate::{
    app::{
        Exit, Format,
        applied_configs::AppliedConfigs,
        print_blocks,
        project::{Project, refuse_errors},
    },
    formats::v1::json,
    model::{id::UnitId, key::KeyPath},
    repo::{check, fleet::Fleet},
    report,
    rollout::{ledger::Ledger, status, status::Row},
    system::{secrets, terminal::print_json},
};

pub fn run(project: &Project, remote: bool, columns: &[String], format: Format) -> Result<Exit> {
    let fleet = project.fleet(None)?;
    refuse_errors(check::before_selecting(&fleet))?;
    let ledger = if remote { project.branch()?.read()? } else { project.store()?.ledger()? };
    let columns: Vec<KeyPath> =
        fleet.config.columns.iter().cloned().chain(columns.iter().map(|path| KeyPath::dotted(path))).collect();
    let rows = rows(project, &fleet, &ledger, &columns);
    match format {
        Format::Json => print_json(&json::status(&rows, &columns)),
        _ => print_blocks(&report::status::table(&rows, &columns, usize::MAX), format),
    }
    .map(|()| Exit::Success)
}

/// Columns show what was applied, so a unit that is behind takes them from the commit that it is at.
pub fn rows(project: &Project, fleet: &Fleet, ledger: &Ledger, columns: &[KeyPath]) -> Vec<Row> {
    let is_behind = |id: &&UnitId| {
        let wanted = fleet.units.get(id).map(|unit| unit.fingerprint);
        ledger.applied(id).is_some_and(|applied| Some(applied.fingerprint) != wanted)
    };
    let configs =
        AppliedConfigs::load(project, ledger, ledger.units.keys().filter(|_| !columns.is_empty()).filter(is_behind));
    secrets::scrubbed(status::rows(fleet, ledger, columns, |id| configs.unit(id).map(|(_, unit)| unit)))
}
