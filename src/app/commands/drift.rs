//! `fleetrun drift`.

use anyhow::{Result, ensure};

use crate::{
    app::{
        Exit, Format,
        checkout::Checkout,
        driver::{Driver, recorder::Recorder},
        print_report,
        project::Project,
    },
    model::hash_key::HashKey,
    repo::affected::filter::Filter,
    report::Report,
    rollout::{ledger::due, result, upstream::Wanted},
    worker::RunOptions,
};

pub async fn run(
    project: &Project,
    remote: bool,
    only: &[String],
    options: &RunOptions,
    format: Format,
) -> Result<Exit> {
    let checkout = Checkout::load(project, None, options)?;
    let (fleet, worker) = (&checkout.fleet, project.worker(&checkout.fleet, options)?);
    let ledger = if remote { project.branch()?.read()? } else { checkout.store.ledger()? };
    let filter = Filter::new(only)?.checked(fleet.units.keys())?;
    let mut selection = due::ever_applied(fleet, &ledger);
    ensure!(
        !selection.is_empty() || fleet.units.is_empty(),
        "the ledger holds no applied unit\n  fix: pass --remote for the ledger that Actions keeps, or apply first"
    );
    selection.retain(|id, _| filter.takes(id));

    let driver = Driver::new(project, &worker, Recorder::in_memory(ledger), HashKey::from_handoff_key(None));
    let results = driver.find_drift(&selection, Wanted::new()).await?;
    print_report(Report { is_drift: true, ..checkout.report(project, result::outcomes(results.units)) }, format)
}
