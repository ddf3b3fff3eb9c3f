//! `fleetrun log`.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::{
    app::{Exit, Format, ledger_location::LedgerLocation, print_blocks, project::Project},
    formats::v1::json,
    model::{id::UnitId, text::visible, time::Moment},
    repo::{
        affected::filter::{self, Filter},
        fleet::Fleet,
    },
    report,
    rollout::history::{self, HistoryEvent},
    system::{
        secrets,
        terminal::{self, print_json},
        workdir::storage,
    },
};

pub struct LogRequest {
    /// A unit, a cluster or a glob.
    pub units: Option<String>,
    pub since: Option<Moment>,
    pub until: Option<Moment>,
    pub wants_output: bool,
}

pub fn run(
    project: &Project,
    location: &LedgerLocation,
    request: &LogRequest,
    format: Format,
) -> Result<Exit> {
    let mut events = history::with_ledger(location.history(project)?, &location.read(project)?);
    if let Some(wanted) = &request.units {
        // What happened must be readable while the config is broken.
        let fleet = project.fleet(None).ok();
        let ids = named(wanted, fleet.as_ref(), &events, request.wants_output)?;
        let earlier: BTreeSet<&UnitId> = ids
            .iter()
            .flat_map(|id| fleet.iter().flat_map(|fleet| fleet.moves.from(id)))
            .collect();
        let waves = ids
            .iter()
            .filter_map(|id| {
                fleet
                    .as_ref()
                    .and_then(|fleet| fleet.wave_name(fleet.units.get(id)?))
            })
            .collect();
        history::keep_of_units(
            &mut events,
            |id| ids.contains(id) || earlier.contains(id),
            &waves,
        );
        if request.wants_output
            && let Some(id) = ids.first()
        {
            let output = match location.branch() {
                Some(_) => kept_on_the_branch(id, &events)?,
                None => kept_here(project, id)?,
            };
            terminal::print(&secrets::scrubbed(output).lines().map(visible).join("\n"))?;
            return Ok(Exit::Success);
        }
    }
    events.retain(|event| {
        request.since.is_none_or(|since| since <= event.at)
            && request.until.is_none_or(|until| event.at <= until)
    });
    let events = secrets::scrubbed(events);
    match format {
        Format::Json => print_json(&json::log(&events))?,
        _ => print_blocks(&[report::unit::log(&events)], format)?,
    }
    Ok(Exit::Success)
}

/// The units of the config or of the log that `text` names.
fn named(
    text: &str,
    fleet: Option<&Fleet>,
    events: &[HistoryEvent],
    needs_one: bool,
) -> Result<BTreeSet<UnitId>> {
    let current = fleet.into_iter().flat_map(|fleet| fleet.units.keys());
    let all = current
        .clone()
        .chain(events.iter().filter_map(|event| event.unit.as_ref()));
    let one = filter::one_unit(text, all.clone());
    if needs_one {
        let id = one.or_else(|error| filter::one_unit(text, current).or(Err(error)))?;
        return Ok([id.clone()].into());
    }
    let filter = Filter::new(&[text.to_owned()])?;
    let matching: BTreeSet<UnitId> = all.filter(|id| filter.takes(id)).cloned().collect();
    if matching.is_empty() {
        Ok([one?.clone()].into())
    } else {
        Ok(matching)
    }
}

fn kept_here(project: &Project, id: &UnitId) -> Result<String> {
    fs::read_to_string(storage::output_file(&project.scratch_folder(), id)).with_context(|| {
        format!("no output of {id} is kept in this checkout\n  fix: plan or apply it here")
    })
}

/// Every job fetches the branch, so the branch holds only the errors, and where the rest of the output is.
fn kept_on_the_branch(id: &UnitId, events: &[HistoryEvent]) -> Result<String> {
    let last = events.iter().rfind(|event| event.result.is_some());
    let last = last.with_context(|| {
        format!("the ledger has no run of {id}\n  fix: see `fleetrun why` for what it waits for")
    })?;
    let place = match &last.actor.run {
        Some(run) => format!("The ledger keeps only errors. The rest is in the log of {run}"),
        None => "The ledger keeps only errors. The rest is on the machine that ran it.".to_owned(),
    };
    Ok(last.errors.iter().chain([&place]).join("\n"))
}
