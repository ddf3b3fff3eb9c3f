//! `fleetrun plan`.

use anyhow::Result;

use crate::{
    app::{
        Exit, Format,
        checkout::{Checkout, UnitChoice},
        driver::{Driver, recorder::Recorder},
        ledger_location::LedgerLocation,
        new_commits,
        open_ledger::OpenLedger,
        outside_inputs, print_report,
        project::Project,
    },
    model::{hash_key::HashKey, id::CommitId, problem::fold},
    repo::affected,
    report::Report,
    rollout::{
        assignment::{OtherUnits, Task},
        history::Actor,
        result,
        reviews::{self, Reviews},
        upstream::RequiredOutputs,
    },
    system::{clock, store::journal::Journal},
    worker::RunOptions,
};

pub async fn run(
    project: &Project,
    choice: &UnitChoice,
    options: &RunOptions,
    format: Format,
) -> Result<Exit> {
    print_report(report(project, choice, options).await?, format)
}

pub async fn report(
    project: &Project,
    choice: &UnitChoice,
    options: &RunOptions,
) -> Result<Report> {
    let checkout = Checkout::load(project, choice.base.as_ref(), options)?;
    let others = if choice.base.is_some() && choice.only.is_empty() {
        OtherUnits::Applied
    } else {
        OtherUnits::Unknown
    };
    let location = LedgerLocation::choose(project, false)?;
    let open = OpenLedger::open(project, &location)?;
    let mut ledger = open.read()?;
    let changed = outside_inputs::changes(
        project,
        &checkout.fleet,
        &options.template_env,
        &open.key(options),
        &ledger,
    );
    ledger.record_all(&changed, clock::now());
    // Catching up may take long, and is needed only to say what a unit runs.
    if choice.base.is_some()
        && !checkout.fleet.config.stepwise.is_empty()
        && ledger.head().is_some()
    {
        new_commits::catch_up(project, &mut ledger, &checkout.fleet)?;
    }
    let journal = Journal::default();
    let worker = project.worker(&checkout.fleet, options)?;
    let driver = Driver::new(
        project,
        &worker,
        Recorder::new(&journal, ledger, Actor::default()),
        open.key(options),
    );
    let (report, _) = plan(&checkout, driver, choice, Task::Plan(others)).await?;
    Ok(report)
}

/// Plans a whole pull request in one job.
pub async fn for_review(
    project: &Project,
    base: &CommitId,
    options: &RunOptions,
    key: HashKey,
) -> Result<(Report, Reviews)> {
    let checkout = Checkout::load(project, Some(base), options)?;
    let worker = project.worker(&checkout.fleet, options)?;
    // What this checkout once applied is no concern of a pull request's.
    let journal = Journal::default();
    let driver = Driver::new(
        project,
        &worker,
        Recorder::open(&journal, Actor::default())?,
        key,
    );
    plan(
        &checkout,
        driver,
        &UnitChoice {
            base: Some(base.clone()),
            ..UnitChoice::default()
        },
        Task::Review,
    )
    .await
}

async fn plan<'a>(
    checkout: &'a Checkout,
    mut driver: Driver<'a>,
    choice: &UnitChoice,
    task: Task,
) -> Result<(Report, Reviews)> {
    driver.base = checkout.base.fleet();
    driver.resources = choice.resources.clone();
    let selection = checkout.select(choice, &driver.recorder.ledger())?;
    let mut results = driver
        .run(task, selection.clone(), RequiredOutputs::new())
        .await?
        .units;
    results.extend(driver.plan_removals(&selection).await?);
    let reviews = reviews::of_results(&results);
    let warnings = affected::warnings(&checkout.base, &checkout.fleet, &selection, clock::now());
    let problems = fold([checkout.warnings.clone(), warnings].concat());
    let deferred = checkout.fleet.config.deferred_by_wave();
    let report = checkout.report(driver.project, result::outcomes(results));
    let failure = choice.resources.failure(&checkout.fleet, &report.outcomes);
    Ok((
        Report {
            problems,
            deferred,
            failure,
            ..report
        },
        reviews,
    ))
}
