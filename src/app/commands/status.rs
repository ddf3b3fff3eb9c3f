//! `fleetrun status`.

use anyhow::Result;

use crate::{
    app::{
        Exit, Format,
        ledger_location::LedgerLocation,
        new_commits, outside_inputs, print_blocks,
        project::{Project, refuse_errors},
        standings,
    },
    formats::v1::json,
    model::key::KeyPath,
    repo::check,
    report,
    system::terminal::print_json,
    worker::RunOptions,
};

pub fn run(
    project: &Project,
    location: &LedgerLocation,
    columns: &[String],
    options: &RunOptions,
    format: Format,
) -> Result<Exit> {
    let fleet = project.fleet(None)?;
    refuse_errors(check::before_selecting(&fleet))?;
    let mut ledger = outside_inputs::read_and_compare(project, &fleet, location, options)?;
    new_commits::catch_up(project, &mut ledger, &fleet)?;
    let decisions = standings::look(&fleet, &mut ledger);
    let columns: Vec<KeyPath> = fleet
        .config
        .columns
        .iter()
        .cloned()
        .chain(columns.iter().map(|path| KeyPath::dotted(path)))
        .collect();
    let rows = standings::rows(project, &fleet, &ledger, &decisions, &columns);
    match format {
        Format::Json => print_json(&json::status(&rows, &columns))?,
        _ => print_blocks(&report::status::table(&rows, &columns, usize::MAX), format)?,
    }
    Ok(Exit::Success)
}
