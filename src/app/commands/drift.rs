//! `fleetrun drift`.

use anyhow::Result;

use crate::{
    app::{
        Exit, Format,
        past::Past,
        print_report,
        project::{Project, refuse_errors},
    },
    model::hash_key::HashKey,
    repo::{affected::filter::Filter, check},
    report::Report,
    rollout::{drift::Survey, due},
    worker::{Job, Mode, Purpose, Run, RunOptions},
};

pub async fn run(
    project: &Project,
    remote: bool,
    only: &[String],
    options: &RunOptions,
    format: Format,
) -> Result<Exit> {
    let fleet = project.fleet(None)?;
    let problems = refuse_errors(check::before_running(&fleet, None, &options.template_env))?;
    let store = project.store()?;
    let setup = project.setup(&fleet, options)?;
    let ledger = if remote { project.branch()?.read()?.units } else { store.ledger()? };
    let filter = Filter::new(only)?.checked(fleet.units.keys())?;
    let mut selection = due::ever_applied(&fleet, &ledger);
    anyhow::ensure!(
        !selection.is_empty() || fleet.units.is_empty(),
        "the ledger holds no applied unit\n  fix: pass --remote for the ledger that Actions keeps, or apply first"
    );
    selection.retain(|id, _| filter.takes(id));

    let (survey, key) = (Survey::of(&fleet, &ledger, &selection), HashKey::shared(None));
    let job = Job { purpose: Purpose::Drift, ..setup.job(&fleet, &survey.current, &options.template_env, &key) };
    let mut outcomes = Run::new(job.clone(), ledger.clone()).walk(Mode::Plan).await;
    outcomes.extend(Past::load(project, &ledger, &survey.behind).drift(&job, &ledger, &survey).await?);
    outcomes.sort_by(|a, b| a.id.cmp(&b.id));
    let report = Report { outcomes, problems, is_drift: true, ..project.report(&fleet) };
    print_report(report, format)
}
