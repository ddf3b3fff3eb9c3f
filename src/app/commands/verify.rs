//! `fleetrun init --verify`: a config describes the states that exist only if each plan is empty.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;

use super::{init, plan};
use crate::{
    app::{Exit, Format, checkout::UnitChoice, print_blocks, print_report, project::Project},
    model::{
        outcome::{Outcome, Status},
        reason::Reason,
        text::{count, some_of},
    },
    repo::fleet::{Fleet, unit::Unit},
    report::{
        document::{Block, Line, words},
        workflows::WorkflowKind,
    },
    system::terminal,
    worker::RunOptions,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum UnitProof {
    Empty,
    TurnedOff,
    HasChanges,
    BuildsEverything,
    HasBlanks,
    NotPlanned,
}

impl UnitProof {
    fn of(outcome: &Outcome) -> Self {
        match (&outcome.plan, &outcome.cause) {
            (Some(plan), _) if plan.starts_from_nothing => Self::BuildsEverything,
            _ if outcome.status == Status::NoChanges => Self::Empty,
            (Some(_), _) => Self::HasChanges,
            (_, Some(Reason::Excluded)) => Self::TurnedOff,
            (_, Some(Reason::HasBlanks)) => Self::HasBlanks,
            _ => Self::NotPlanned,
        }
    }

    fn words(self) -> &'static str {
        match self {
            Self::Empty => "plans empty",
            Self::TurnedOff => "is turned off",
            Self::HasChanges => "has changes",
            Self::BuildsEverything => "would build everything",
            Self::HasBlanks => "has a blank to fill",
            Self::NotPlanned => "could not be planned",
        }
    }
}

pub async fn run(project: &Project, mut options: RunOptions, format: Format) -> Result<Exit> {
    forbid_writes(&mut options);
    let all = UnitChoice {
        all: true,
        ..UnitChoice::default()
    };
    let mut report = plan::report(project, &all, &options).await?;
    let fleet = project.fleet(None)?;
    let proofs = report
        .outcomes
        .iter()
        .map(|outcome| (UnitProof::of(outcome), outcome.id.clone()))
        .sorted()
        .collect_vec();
    let unproven = proofs
        .iter()
        .filter(|(proof, _)| *proof > UnitProof::TurnedOff)
        .map(|(_, id)| id)
        .collect_vec();
    let mut said = workspaces_without_a_unit(project, &fleet, &options).await?;
    if unproven.is_empty() && Exit::of(&report) == Exit::Success {
        said.push("The config is proven.".into());
        said.extend(init::write_workflows(
            project,
            &fleet,
            &WorkflowKind::FOR_APPLYING,
        )?);
    } else if !unproven.is_empty() {
        report.failure = Some(format!(
            "{} did not plan empty: {}\nfix: compare `fleetrun render UNIT` with how you run it today; if the changes are real, `fleetrun workflows` writes the workflow that applies",
            count(unproven.len(), "unit"),
            some_of(unproven, 20)
        ));
    }
    let exit = print_report(report, format)?;
    if format == Format::Json {
        said.iter().for_each(|line| terminal::note(line));
        return Ok(exit);
    }
    let rows = proofs
        .iter()
        .map(|(proof, id)| vec![Line::default().code(id), words(proof.words())]);
    let table = Block::Table(
        [vec![words("unit"), words("proof")]]
            .into_iter()
            .chain(rows)
            .collect(),
    );
    let blocks = [table]
        .into_iter()
        .chain(said.into_iter().map(|line| Block::Paragraph(words(line))))
        .collect_vec();
    print_blocks(&blocks, format)?;
    Ok(exit)
}

/// A lock is a write too. PostgreSQL is told to refuse any, since its backend creates each state that it is asked for.
fn forbid_writes(options: &mut RunOptions) {
    for (name, flag) in [
        ("TF_CLI_ARGS_plan", "-lock=false"),
        ("PGOPTIONS", "-c default_transaction_read_only=on"),
    ] {
        let value = options.env.entry(name.into()).or_default();
        *value = format!("{value} {flag}").trim().to_owned();
    }
    for object in ["SCHEMA", "TABLE", "INDEX"] {
        options
            .env
            .insert(format!("PG_SKIP_{object}_CREATION"), "true".into());
    }
}

async fn workspaces_without_a_unit(
    project: &Project,
    fleet: &Fleet,
    options: &RunOptions,
) -> Result<Vec<String>> {
    let may_have_workspaces =
        |unit: &&Unit| unit.code.terragrunt.is_none() || unit.workspace.is_some();
    let backend = |unit: &Unit| {
        (
            unit.root.clone(),
            unit.backend_files.clone(),
            unit.settings
                .get("backend")
                .map(|settings| settings.digest()),
        )
    };
    let units = fleet
        .units
        .values()
        .filter(may_have_workspaces)
        .into_group_map_by(|unit| backend(unit));
    let firsts = units
        .values()
        .map(|units| units[0])
        .sorted_by_key(|unit| &unit.id)
        .collect_vec();
    let mut lines = Vec::new();
    for (unit, mut names) in project.worker(fleet, options)?.workspaces(&firsts).await {
        let known: BTreeSet<String> = units[&backend(unit)]
            .iter()
            .filter_map(|unit| Some(unit.settings.get("workspace")?.to_name()))
            .collect();
        names.retain(|name| !name.is_empty() && name != "default" && !known.contains(name));
        if !names.is_empty() {
            lines.push(format!(
                "The backend of {} has workspaces that no unit has: {}",
                unit.id,
                some_of(names, 50)
            ));
        }
    }
    Ok(lines)
}
