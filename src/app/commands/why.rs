//! `fleetrun why`.

use anyhow::{Context, Result};

use crate::{
    app::{
        Exit, Format,
        applied_configs::AppliedConfigs,
        ledger_location::LedgerLocation,
        new_commits, outside_inputs, print_blocks,
        project::{Project, refuse_errors},
        standings,
    },
    formats::v1::json,
    repo::{affected::filter, check},
    report,
    rollout::why::Why,
    system::{secrets, terminal::print_json},
    worker::RunOptions,
};

pub fn run(
    project: &Project,
    wanted: &str,
    location: &LedgerLocation,
    options: &RunOptions,
    format: Format,
) -> Result<Exit> {
    let fleet = project.fleet(None)?;
    refuse_errors(check::before_selecting(&fleet))?;
    let mut ledger = outside_inputs::read_and_compare(project, &fleet, location, options)?;
    new_commits::catch_up(project, &mut ledger, &fleet)?;
    let decisions = standings::look(&fleet, &mut ledger);
    let rows = standings::rows(project, &fleet, &ledger, &decisions, &[]);
    let id = filter::one_unit(wanted, rows.iter().map(|row| &row.id))?.clone();
    let applied = ledger.applied(&id).map(|applied| applied.fingerprint);
    let has_changed =
        applied.is_some() && applied != fleet.units.get(&id).map(|unit| unit.fingerprint);
    let configs = AppliedConfigs::load(project, &ledger, has_changed.then_some(&id));
    let why = Why::of(&id, &fleet, &ledger, &decisions, rows, configs.unit(&id));
    let why = secrets::scrubbed(why.with_context(|| format!("there is no unit `{id}`"))?);
    match format {
        Format::Json => print_json(&json::why(&why))?,
        _ => print_blocks(&report::unit::why(&why), format)?,
    }
    Ok(Exit::Success)
}
