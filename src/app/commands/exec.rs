//! `fleetrun exec`.

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::{
    app::{
        Exit,
        applied_configs::AppliedConfigs,
        driver::Driver,
        ledger_location::LedgerLocation,
        notices::Messenger,
        open_ledger::OpenLedger,
        project::{Project, refuse_errors},
    },
    model::{id::UnitId, outcome::Outcome, text::some_of},
    repo::{
        affected::filter::{self, Filter},
        check,
        fleet::Fleet,
    },
    rollout::{
        history::{Actor, EventKind},
        inputs::command::ToolCommand,
        ledger::{Ledger, due},
    },
    system::terminal,
    worker::{Executed, RunOptions},
};

pub enum ExecUnits {
    One(String),
    Matching(Vec<String>),
}

pub async fn run(
    project: &Project,
    units: &ExecUnits,
    command: &ToolCommand,
    location: &LedgerLocation,
    actor: Actor,
    options: &RunOptions,
) -> Result<Exit> {
    let fleet = project.fleet(None)?;
    refuse_errors(check::before_selecting(&fleet))?;
    ensure!(
        actor.reason.is_some()
            || !command.may_change_the_state()
            || !matches!(location, LedgerLocation::LastCopy(_)),
        "origin is out of reach, so nobody else will learn of this until later\n  fix: say why with --reason"
    );
    let open = OpenLedger::open(project, location)?;
    let worker = project.worker(&fleet, options)?;
    let recorder = open.recorder(actor)?;
    let ids = chosen(&fleet, &recorder.ledger(), units)?;
    let driver = Driver::new(project, &worker, recorder, open.key(options));
    if location.branch().is_some() && command.may_change_the_state() {
        let messenger = Messenger::on_a_laptop(&fleet, &options.env);
        messenger.note_by_hand(
            &driver.recorder,
            &format!("exec {} -- {}", some_of(&ids, 3), command.name()),
        );
        messenger.send(&driver.recorder).await;
    }
    let mut failed = Vec::new();
    for id in &ids {
        if matches!(units, ExecUnits::Matching(_)) {
            terminal::note(&format!("# {id}"));
        }
        let status = exec(&driver, id, command).await?;
        if status != 0 {
            failed.push((id, status));
        }
        if worker.interrupt().is_raised() && Some(id) != ids.last() {
            terminal::note("Interrupted, so the other units were left alone.");
            return Ok(Exit::Failure);
        }
    }
    if ids.len() > 1 && !failed.is_empty() {
        let each = failed.iter().map(|(id, status)| format!("{id} ({status})"));
        terminal::note(&format!(
            "{} of {} did not exit with 0: {}",
            failed.len(),
            ids.len(),
            some_of(each, 10)
        ));
    }
    // With `-detailed-exitcode`, 1 is an error and 2 only a change.
    Ok(Exit::Passed(
        failed
            .into_iter()
            .map(|(_, status)| status)
            .min()
            .unwrap_or(0),
    ))
}

/// The units to run, in the order of their waves. A removed unit counts only if it is named by itself.
fn chosen(fleet: &Fleet, ledger: &Ledger, units: &ExecUnits) -> Result<Vec<UnitId>> {
    match units {
        ExecUnits::One(text) => {
            let removed = due::removed(fleet, ledger);
            let id = filter::one_unit(text, fleet.units.keys())
                .or_else(|error| filter::one_unit(text, removed.keys()).or(Err(error)))?;
            Ok(vec![id.clone()])
        }
        ExecUnits::Matching(patterns) => {
            let filter = Filter::new(patterns)?.checked(fleet.units.keys())?;
            let units = fleet.units.values().filter(|unit| filter.takes(&unit.id));
            Ok(units
                .sorted_by_key(|unit| unit.wave)
                .map(|unit| unit.id.clone())
                .collect())
        }
    }
}

/// Returns the tool's exit status, or 1 if it could not be run.
async fn exec(driver: &Driver<'_>, id: &UnitId, command: &ToolCommand) -> Result<u8> {
    let project = driver.project;
    let worker = driver.worker;
    let executed = match worker.fleet.units.get(id) {
        Some(unit) => driver.exec(worker, unit, command).await,
        None => {
            let configs = AppliedConfigs::load(project, &driver.recorder.ledger(), [id]);
            let (earlier, unit) = configs.required(id)?;
            driver.exec(&worker.at(earlier)?, unit, command).await
        }
    };
    let Executed {
        status,
        has_changed_the_state,
    } = match executed {
        Ok(executed) => executed,
        Err(stop) => {
            let problem = Outcome::stopped(id.clone(), stop).problem();
            terminal::note(&format!(
                "error: cannot run the command for {id}: {problem}"
            ));
            return Ok(1);
        }
    };
    if has_changed_the_state || (command.name() == "force-unlock" && status == 0) {
        driver.recorder.add_to_history(
            EventKind::Exec,
            id,
            project.repository.head(),
            Some(command.name()),
        )?;
    }
    if has_changed_the_state {
        terminal::note(&format!(
            "The state of {id} has changed, so the unit is due."
        ));
    }
    Ok(status)
}
