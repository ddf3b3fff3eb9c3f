//! `fleetrun recover`.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

use crate::{
    app::{
        Exit,
        applied_configs::AppliedConfigs,
        driver::recorder::Recorder,
        ledger_location::LedgerLocation,
        open_ledger::{KEY_VARIABLE, OpenLedger},
        project::{Project, refuse_errors},
    },
    formats::v1::handoff,
    model::{
        id::UnitId,
        outcome::Diagnostic,
        state::{StateSummary, is_state_file},
    },
    repo::{affected::filter, check},
    rollout::{
        history::{Actor, EventKind},
        ledger::UnitEvent,
    },
    system::{store::journal::Journal, terminal},
    worker::RunOptions,
};

pub async fn run(
    project: &Project,
    wanted: &str,
    file: &Path,
    location: &LedgerLocation,
    options: &RunOptions,
    actor: Actor,
) -> Result<Exit> {
    let fleet = project.fleet(None)?;
    refuse_errors(check::before_selecting(&fleet))?;
    let open = OpenLedger::open(project, location)?;
    // Opening the worker also moves a state that a killed run left to where `file` may name it.
    let worker = project.worker(&fleet, options)?;
    let state = read(file, options)?;
    // The branch needs no write, as the next apply sees that the backend has the state.
    let journal = Journal::default();
    let recorder = match &open {
        OpenLedger::Branch(_) => Recorder::new(&journal, open.read()?, actor),
        OpenLedger::Store(_) => open.recorder(actor)?,
    };
    let id = &filter::one_unit(
        wanted,
        fleet.units.keys().chain(recorder.ledger().units.keys()),
    )?
    .clone();
    let pushed = match fleet.units.get(id) {
        Some(unit) => worker.push_state(unit, &state).await,
        None => {
            let configs = AppliedConfigs::load(project, &recorder.ledger(), [id]);
            let (earlier, unit) = configs.required(id)?;
            worker.at(earlier)?.push_state(unit, &state).await
        }
    };
    match pushed
        .and_then(|now| record(project, &recorder, id, &state, now).map_err(|error| vec![error]))
    {
        Ok(()) => {
            terminal::print(&format!(
                "Pushed the state of {id}. Its next apply does what is left."
            ))?;
            Ok(Exit::Success)
        }
        Err(errors) => {
            let errors = itertools::join(errors, "\n");
            terminal::note(&format!(
                "{errors}\nThe state was not pushed, and {} is as it was.",
                file.display()
            ));
            Ok(Exit::Failure)
        }
    }
}

/// The unit stays due, as its apply did not finish.
fn record(
    project: &Project,
    recorder: &Recorder<'_>,
    id: &UnitId,
    pushed: &[u8],
    now: StateSummary,
) -> Result<(), Diagnostic> {
    let mut state = recorder
        .ledger()
        .get(id)
        .map(|record| record.state.clone())
        .unwrap_or_default();
    let pushed = StateSummary::read(pushed);
    state.unsaved.retain(
        |unsaved| match unsaved.summary.as_ref().zip(pushed.as_ref()) {
            Some((kept, pushed)) => !kept.is_same_version_as(pushed),
            None => unsaved.summary != pushed,
        },
    );
    state.last_seen = Some(now);
    recorder.record(id, &UnitEvent::Started(None))?;
    recorder.record(id, &UnitEvent::StateSeen(state))?;
    recorder
        .add_to_history(EventKind::Recover, id, project.repository.head(), None)
        .map_err(Diagnostic::of_error)
}

fn read(file: &Path, options: &RunOptions) -> Result<Vec<u8>> {
    let mut content = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    if file.extension().is_some_and(|extension| extension == "age") {
        let fix =
            format!("set {KEY_VARIABLE} to the value of the repository's secret of that name");
        let key = options
            .env
            .get(KEY_VARIABLE)
            .with_context(|| format!("{} is encrypted\n  fix: {fix}", file.display()))?;
        content = handoff::decrypt(&key.trim().into(), &content)
            .with_context(|| format!("this key does not open {}\n  fix: {fix}", file.display()))?;
    }
    ensure!(
        is_state_file(&content),
        "{} is not a state\n  fix: give the file that the failed apply names",
        file.display()
    );
    Ok(content)
}
