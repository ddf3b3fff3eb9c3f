//! `fleetrun drift`.

use anyhow::{Result, ensure};

use crate::{
    app::{
        Exit, Format,
        checkout::Checkout,
        driver::{Driver, recorder::Recorder},
        ledger_location::LedgerLocation,
        notices::Messenger,
        open_ledger::OpenLedger,
        print_report,
        project::Project,
    },
    model::hash_key::HashKey,
    repo::affected::filter::Filter,
    report::{
        RepairBy, Report,
        workflows::{self, WorkflowKind},
    },
    rollout::{history::Actor, ledger::due, result, upstream::RequiredOutputs},
    system::store::journal::Journal,
    worker::RunOptions,
};

pub async fn run(
    project: &Project,
    location: &LedgerLocation,
    only: &[String],
    options: &RunOptions,
    format: Format,
) -> Result<Exit> {
    let checkout = Checkout::load(project, None, options)?;
    let open = OpenLedger::open(project, location)?;
    let fleet = &checkout.fleet;
    let worker = project.worker(fleet, options)?;
    let ledger = open.read()?;
    let filter = Filter::new(only)?.checked(fleet.units.keys())?;
    let mut selection = due::ever_applied(fleet, &ledger);
    ensure!(
        !selection.is_empty() || fleet.units.is_empty(),
        "the ledger holds no applied unit\n  fix: apply first"
    );
    selection.retain(|id, _| filter.takes(id));

    let journal = Journal::default();
    let recorder = Recorder::new(&journal, ledger, Actor::default());
    let driver = Driver::new(project, &worker, recorder, HashKey::from_handoff_key(None));
    let results = driver
        .find_drift(&selection, RequiredOutputs::new())
        .await?;
    let outcomes = result::outcomes(results.units);
    if !fleet.config.notify.is_empty() {
        let recorder = open.recorder(Actor::default())?;
        let messenger = Messenger::on_a_laptop(fleet, &options.env);
        messenger.note_drift(&recorder, &result::drifted(&outcomes), only.is_empty());
        messenger.send(&recorder).await;
    }
    let repair = Some(match location.branch() {
        Some(_) => RepairBy::Workflow(workflows::name(&project.home, WorkflowKind::Apply)),
        None => RepairBy::Terminal,
    });
    print_report(
        Report {
            is_drift: true,
            repair,
            ..checkout.report(project, outcomes)
        },
        format,
    )
}
