//! `fleetrun recover`.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

use crate::{
    app::{
        Exit,
        past::Past,
        project::{Project, refuse_errors},
    },
    model::{id::UnitId, state::is_state_file, text::suggest},
    repo::{affected::Selection, check},
    rollout::{identity::Phase, legs::result::Cipher},
    system::terminal,
    worker::{Job, Run, RunOptions},
};

const KEY_VARIABLE: &str = "FLEETRUN_HANDOFF_KEY";

pub async fn run(project: &Project, id: &UnitId, file: &Path, remote: bool, options: &RunOptions) -> Result<Exit> {
    let fleet = project.fleet(None)?;
    refuse_errors(check::before_selecting(&fleet))?;
    let store = project.store()?;
    // This also moves a state that a killed run left to where `file` may name it.
    let (setup, nothing) = (project.setup(&fleet, options)?, Selection::new());
    let state = read(file, options)?;
    let ledger = if remote { project.branch()?.read()?.units } else { store.ledger()? };
    let job = setup.job(&fleet, &nothing, &options.template_env, &store.key);
    // The branch is written by jobs alone, and the next one sees that the backend has the state.
    let job = Job { phase: Phase::Apply, store: Some(&store).filter(|_| !remote), ..job };
    let push = async |run: &Run<'_>| Ok(Some(vec![run.recover(&run.job().fleet.units[id], &state).await]));
    let pushed = match fleet.units.contains_key(id) {
        true => push(&Run::new(job, ledger)).await?,
        false => Past::load(project, &ledger, [id]).run(&job, &ledger, &[id], &push).await?,
    };
    let known = || suggest(id.as_str(), fleet.units.keys().map(UnitId::as_str));
    match pushed.into_iter().flatten().next().with_context(|| format!("there is no unit `{id}`\n  fix: {}", known()))? {
        Ok(()) => terminal::print(&format!("Pushed the state of {id}. Its next apply does what is left."))
            .map(|()| Exit::Success),
        Err(errors) => {
            terminal::note(&format!(
                "{}\nThe state was not pushed, and {} is as it was.",
                itertools::join(errors, "\n"),
                file.display()
            ));
            Ok(Exit::Failure)
        }
    }
}

fn read(file: &Path, options: &RunOptions) -> Result<Vec<u8>> {
    let mut content = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    if file.extension().is_some_and(|extension| extension == "age") {
        let fix = format!("set {KEY_VARIABLE} to the value of the repository's secret of that name");
        let key =
            options.env.get(KEY_VARIABLE).with_context(|| format!("{} is encrypted\n  fix: {fix}", file.display()))?;
        content = Cipher::open(&key.trim().into(), &content)
            .with_context(|| format!("this key does not open {}\n  fix: {fix}", file.display()))?;
    }
    ensure!(
        is_state_file(&content),
        "{} is not a state\n  fix: give the file that the failed apply names",
        file.display()
    );
    Ok(content)
}
