//! `fleetrun plan`, and what `fleetrun apply` shares with it.

use std::{collections::BTreeMap, io::IsTerminal};

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::apply;
use crate::{
    app::{
        Exit, Format, block_on, print_report,
        project::{Project, refuse_errors},
    },
    model::{
        hash_key::HashKey,
        id::{CommitId, UnitId},
        problem::fold,
    },
    plan::review::Review,
    repo::{
        affected::{self, Base, Selection, filter::Filter},
        check,
        fleet::Fleet,
    },
    report::Report,
    rollout::{due, identity::Phase, record::Ledger, removal},
    system::terminal,
    worker::{Job, Mode, Run, RunOptions},
};

pub struct Request {
    pub base: Option<CommitId>,
    pub all: bool,
    pub only: Vec<String>,
    pub task: Task,
    pub options: RunOptions,
}

pub enum Task {
    Plan,
    /// Plan for a pull request, and keep what it shows under this key.
    Review(HashKey),
    Apply {
        confirmed: bool,
        allow_destroy: bool,
    },
}

pub struct Ran {
    pub report: Report,
    pub reviews: BTreeMap<UnitId, Review>,
}

pub fn run(project: &Project, request: Request, format: Format) -> Result<Exit> {
    let asks = matches!(request.task, Task::Apply { confirmed: false, .. });
    ensure!(
        !asks || std::io::stdin().is_terminal(),
        "there is no terminal at which to confirm the apply\n  fix: pass --yes"
    );
    let Some(Ran { report, .. }) = block_on(execute(project, request))? else {
        terminal::note("Nothing more was applied.");
        return Ok(Exit::Failure);
    };
    print_report(report, format)
}

/// `None` if the user declines to apply.
pub async fn execute(project: &Project, request: Request) -> Result<Option<Ran>> {
    let (base, fleet) = match &request.base {
        Some(base) => project.both(base, None)?,
        None => (Base::Absent, project.fleet(None)?),
    };
    let template_env = &request.options.template_env;
    let warnings = refuse_errors(check::before_running(&fleet, base.fleet(), template_env))?;
    // Dropped last, so that the litter of a run is gone before the next process gets the store.
    let store = project.store()?;
    let setup = project.setup(&fleet, &request.options)?;
    let ledger = store.ledger()?;
    let selection = select(&request, &base, &fleet, &ledger)?;
    let job =
        Job { store: Some(&store), base: base.fleet(), ..setup.job(&fleet, &selection, template_env, &store.key) };
    let (mut outcomes, reviews) = match &request.task {
        Task::Apply { confirmed, allow_destroy } => {
            let job = Job { phase: Phase::Apply, allow_destroy: *allow_destroy, ..job };
            let Some(outcomes) = apply::run(project, job, ledger, *confirmed).await? else { return Ok(None) };
            (outcomes, BTreeMap::new())
        }
        task => {
            let key = if let Task::Review(key) = task { Some(key) } else { None };
            let rest_is_unchanged = request.base.is_some() && request.only.is_empty();
            let job = Job { rest_is_unchanged, keeps_reviews: key.is_some(), key: key.unwrap_or(job.key), ..job };
            // What this checkout once applied is no concern of a pull request's.
            let run = Run::new(job, if key.is_some() { Ledger::new() } else { ledger });
            let outcomes = run.walk(Mode::Plan).await.into_iter().chain(removal::listed(&selection)).collect_vec();
            let reviews = run.reviews(&outcomes);
            (outcomes, reviews)
        }
    };
    outcomes.sort_by(|a, b| a.id.cmp(&b.id));
    let applied = matches!(request.task, Task::Apply { .. });
    let orphans = if applied { Vec::new() } else { affected::warnings(&base, &fleet, &selection) };
    let problems = fold([warnings, orphans].concat());
    Ok(Some(Ran { report: Report { outcomes, problems, applied, ..project.report(&fleet) }, reviews }))
}

fn select(request: &Request, base: &Base, fleet: &Fleet, ledger: &Ledger) -> Result<Selection> {
    let mut selection: Selection = match request {
        Request { base: Some(_), .. } => affected::compare(base, fleet),
        Request { only, .. } if !only.is_empty() => {
            affected::everything(fleet).into_iter().chain(due::removed(fleet, ledger)).collect()
        }
        Request { all: true, .. } => affected::everything(fleet),
        _ => due::selection(fleet, ledger),
    };
    let filter = Filter::new(&request.only)?.checked(fleet.units.keys().chain(selection.keys()))?;
    selection.retain(|id, _| filter.takes(id));
    Ok(selection)
}
