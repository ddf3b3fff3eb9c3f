//! `fleetrun status`.

use anyhow::{Result, ensure};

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
    repo::{check, fleet::Fleet},
    report,
    rollout::{cluster_values, ledger::Ledger, reconcile::Decisions},
    system::{secrets, terminal::print_json},
    worker::RunOptions,
};

pub fn run(
    project: &Project,
    location: &LedgerLocation,
    columns: &[String],
    options: &RunOptions,
    format: Format,
) -> Result<Exit> {
    let (fleet, ledger, decisions) = look(project, location, options)?;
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

/// `status --by PATH`.
pub fn by(
    project: &Project,
    location: &LedgerLocation,
    path: &str,
    options: &RunOptions,
    format: Format,
) -> Result<Exit> {
    let (fleet, ledger, decisions) = look(project, location, options)?;
    let paths = [KeyPath::dotted(path)];
    let rows = standings::rows(project, &fleet, &ledger, &decisions, &paths);
    let clusters = secrets::scrubbed(cluster_values::of_clusters(&fleet, &ledger, &rows, &paths));
    let groups = cluster_values::by_value(&clusters);
    ensure!(
        !groups.is_empty()
            || fleet
                .clusters
                .values()
                .any(|cluster| cluster.doc.at(&paths[0]).is_some()),
        "no cluster has a value at `{path}`\n  fix: see `fleetrun render CLUSTER` for the paths of a cluster"
    );
    match format {
        Format::Json => print_json(&json::values(&groups))?,
        _ => print_blocks(&[report::status::values(&paths[0], &groups)], format)?,
    }
    Ok(Exit::Success)
}

fn look(
    project: &Project,
    location: &LedgerLocation,
    options: &RunOptions,
) -> Result<(Fleet, Ledger, Decisions)> {
    let fleet = project.fleet(None)?;
    refuse_errors(check::before_selecting(&fleet))?;
    let mut ledger = outside_inputs::read_and_compare(project, &fleet, location, options)?;
    new_commits::catch_up(project, &mut ledger, &fleet)?;
    let decisions = standings::look(&fleet, &mut ledger);
    Ok((fleet, ledger, decisions))
}
